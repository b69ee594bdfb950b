"""Occlusion-tolerant template correlation, on features of local contrast that do not depend on the gain.

Each pixel has three feature sets of four channels, all bounded, so a high-contrast occluder cannot dominate a sum:

0. The signs of the differences between adjacent pixels, for fine texture.
1. The signs of the differences between 3x3 sums, for smooth structure in noise.
2. The cosine and sine of the relative contrast along x and y. Their correlation is a robust kernel on the difference
   in contrast, which separates edges that have the same signs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.ops.backend import should_use_triton
from ftorch.ops.fft_correlation import correlate_fft
from ftorch.ops.filters import box_mean, box_sum
from ftorch.ops.lp_bounds import indicate_finite

FEATURE_SET_COUNT = 3

_COARSE_DISTANCE = 3  # pixels between the operands of a difference in sets 1 and 2
_FEATURE_AMPLITUDE, _WEIGHT_AMPLITUDE = 7, 15  # small integers, whose sums survive the rounding of an FFT
_SIGN_DEAD_ZONE = 1e-4  # of a pixel's value; a smaller difference is rounding error
_SCORE_RESOLUTION = 2**12  # scores are truncated to integers
_OUTSIDE_PENALTY = 1e30  # exceeds any score
_MAX_KERNEL_AREA = 64 * 64  # the kernel's time is linear in the filter area, so larger filters use FFTs
_STRIP_AREA = 2**20  # pixels that are encoded at once


@dataclass(frozen=True, kw_only=True)
class ContrastEncoding:
    """The parameters of the features and the filters.

    Attributes:
        max_phase: Radians. A relative contrast r has the phase `max_phase * r / (|r| + half_phase_contrast)`.
        half_phase_contrast: See `max_phase`.
        flat_weight: How much of the agreement with a flat patch is subtracted in set 2.
        high_pass_weight: How much of the local mean is subtracted from the filters of sets 0 and 1.
        min_visible_fraction: Scores are normalized by the number of valid pixels, or this fraction of the window.
    """

    max_phase: float
    half_phase_contrast: float
    flat_weight: float
    high_pass_weight: float
    min_visible_fraction: float


@dataclass(frozen=True, kw_only=True)
class ContrastFilters:
    """Templates as correlation filters.

    Attributes:
        weights: `(3, T, h, w, 4)` int8. They are 0 wherever a feature depends on a pixel outside the template.
        scales: `(3, T)` the factors that make the templates' correlations comparable.
        sizes: `(T, 2)` each template's own height and width.
        min_size: The minimum height and the minimum width: the window in which valid pixels are counted.
        encoding: The parameters.
    """

    weights: Tensor
    scales: Tensor
    sizes: Tensor
    min_size: tuple[int, int]
    encoding: ContrastEncoding

    @classmethod
    def from_templates(cls, templates: Tensor, sizes: Tensor, encoding: ContrastEncoding) -> "ContrastFilters":
        """Encode `(T, h, w)` templates, which are NaN outside their masks and their `(T, 2)` sizes."""
        sign_weights = [_weight_differences(differences, encoding) for differences, _ in _list_differences(templates)]
        phases = _compute_phases(templates, encoding)
        phase_weights = torch.cat([phases.cos() - encoding.flat_weight, phases.sin()], 1).nan_to_num_()
        weights = torch.stack([*sign_weights, phase_weights]).mul_(_WEIGHT_AMPLITUDE).round_()
        # Set 2 is not normalized by its energy, so that of similar templates the identical one scores highest.
        energies = torch.cat([weights[:2].square().sum((2, 3, 4)), templates.isfinite().sum((1, 2))[None]])
        min_height, min_width = sizes.amin(0).tolist()
        return cls(
            weights=weights.permute(0, 1, 3, 4, 2).to(torch.int8).contiguous(),
            scales=(_SCORE_RESOLUTION * energies.clamp(min=1).rsqrt()).float(),
            sizes=sizes.contiguous(),
            min_size=(min_height, min_width),
            encoding=encoding,
        )

    @property
    def min_visible_count(self) -> float:
        """The lower limit on the pixel count that normalizes a score."""
        return max(1.0, self.encoding.min_visible_fraction * self.min_size[0] * self.min_size[1])


@dataclass(frozen=True, kw_only=True)
class ScoreMaps:
    """For each feature set and top-left position, the template with the highest correlation.

    Attributes:
        keys: `(B, 3, H, W)` int64 `score * 2^32 - position`, so `topk` gives ties to the lowest flat position. It is
            the lowest int64 where no template fits inside the image.
        template_indices: `(B, 3, H, W)` int32.
    """

    keys: Tensor
    template_indices: Tensor

    @classmethod
    def from_images(cls, images: Tensor) -> "ScoreMaps":
        """Maps for `(B, H, W)` images, with no position scored yet."""
        shape = (len(images), FEATURE_SET_COUNT, *images.shape[1:])
        return cls(
            keys=images.new_full(shape, torch.iinfo(torch.int64).min, dtype=torch.int64),
            template_indices=images.new_zeros(shape, dtype=torch.int32),
        )


def update_score_maps(
    maps: ScoreMaps,
    images: Tensor,
    filters: ContrastFilters,
    *,
    image_size: tuple[int, int],
    changed_size: tuple[int, int],
    changed_positions: Tensor | None = None,
) -> None:
    """Score, in place, every position at which a filter overlaps a changed window.

    Args:
        maps: The maps of `images`.
        images: `(B, H, W)`, contiguous, and NaN where invalid. They are padded with NaN at the bottom and the right,
            so that the filters fit wherever a template does.
        filters: The templates.
        image_size: The height and width before that padding. Templates must lie inside it.
        changed_size: The height and width of the changed window.
        changed_positions: `(B,)` the flat index of its top-left pixel in each image; by default 0.
    """
    filter_height, filter_width = filters.weights.shape[2:4]
    if should_use_triton(images) and images.dtype == torch.float32 and filter_height * filter_width <= _MAX_KERNEL_AREA:
        from ftorch.kernels import contrast_correlation as kernel

        return kernel.update_score_maps(
            keys=maps.keys,
            template_indices=maps.template_indices,
            images=images,
            weights=filters.weights,
            scales=filters.scales,
            sizes=filters.sizes,
            changed_positions=changed_positions,
            changed_size=changed_size,
            image_size=image_size,
            min_size=filters.min_size,
            min_visible_count=filters.min_visible_count,
            max_phase=filters.encoding.max_phase,
            half_phase_contrast=filters.encoding.half_phase_contrast,
            sign_dead_zone=_SIGN_DEAD_ZONE,
            feature_amplitude=_FEATURE_AMPLITUDE,
            coarse_distance=_COARSE_DISTANCE,
        )
    if changed_positions is None:
        changed_positions = images.new_zeros(len(images), dtype=torch.long)
    width = images.shape[2]
    row_count, column_count = image_size[0] - filters.min_size[0] + 1, image_size[1] - filters.min_size[1] + 1
    ys = list_overlapping(changed_positions // width, changed_size[0], filter_height, row_count)
    xs = list_overlapping(changed_positions % width, changed_size[1], filter_width, column_count)
    for strip_ys in ys.split(max(2 * filter_height, _STRIP_AREA // xs.numel()), 1):
        _score_region(maps, images, filters, ys=strip_ys, xs=xs, image_size=image_size)
    return None


def list_overlapping(starts: Tensor, changed_side: int, filter_side: int, position_count: int) -> Tensor:
    """`(B, n)` consecutive coordinates below `position_count` that include all that overlap the changed range."""
    length = min(changed_side + filter_side - 1, position_count)
    first = (starts - (filter_side - 1)).clamp_(0, position_count - length)
    return first[:, None] + torch.arange(length, device=starts.device)


def _score_region(
    maps: ScoreMaps, images: Tensor, filters: ContrastFilters, *, ys: Tensor, xs: Tensor, image_size: tuple[int, int]
) -> None:
    """Update the maps at the `(B, rows)` by `(B, columns)` consecutive coordinates."""
    row_count, column_count = ys.shape[1], xs.shape[1]
    filter_height, filter_width = filters.weights.shape[2:4]
    regions = images.unfold(1, row_count + filter_height - 1, 1).unfold(2, column_count + filter_width - 1, 1)
    crops = regions[torch.arange(len(images), device=images.device), ys[:, 0], xs[:, 0]]
    visible_counts = box_sum(indicate_finite(crops).float(), filters.min_size, padding="valid")
    normalizers = visible_counts[:, :row_count, :column_count].clamp(min=filters.min_visible_count).rsqrt_()
    positions = (ys[:, :, None] * images.shape[2] + xs[:, None]).flatten(1)
    row_penalties = torch.where(ys[:, None] + filters.sizes[:, :1] <= image_size[0], 0, -_OUTSIDE_PENALTY)[..., None]
    column_penalties = torch.where(xs[:, None] + filters.sizes[:, 1:] <= image_size[1], 0, -_OUTSIDE_PENALTY)[
        :, :, None
    ]
    for index, features in enumerate(_encode_images(crops, filters.encoding)):
        best_scores = torch.full_like(normalizers, -torch.inf)
        best_indices = torch.zeros_like(normalizers)
        for chunk, sums in correlate_fft(features, filters.weights[index].permute(0, 3, 1, 2)):
            scores = sums.round().mul_(filters.scales[index, chunk, None, None])
            if filters.min_size != (filter_height, filter_width):
                scores.add_(row_penalties[:, chunk]).add_(column_penalties[:, chunk])
            _update_maxima(best_scores, best_indices, scores, first_index=chunk.start)
        keys = best_scores.mul_(normalizers).flatten(1).clamp_(min=-(2**30)).long().mul_(2**32).sub_(positions)
        maps.keys[:, index].flatten(1).scatter_(1, positions, keys)
        maps.template_indices[:, index].flatten(1).scatter_(1, positions, best_indices.flatten(1).int())


def _update_maxima(maxima: Tensor, indices: Tensor, scores: Tensor, *, first_index: int) -> None:
    """Merge `(B, T, H, W)` scores into running `(B, H, W)` maxima and their float indices. Ties keep the lowest index.

    On a CPU, this arithmetic is several times faster than `max` with indices and `where`.
    """
    template_count, new_maxima = scores.shape[1], scores.amax(1)
    offsets = torch.arange(template_count, dtype=scores.dtype, device=scores.device)[:, None, None]
    new_indices = scores.sub_(new_maxima[:, None]).sign_().mul_(-template_count).add_(offsets + first_index).amin(1)
    indices.lerp_(new_indices, (new_maxima - maxima).sign_().clamp_(min=0))
    maxima.clamp_(min=new_maxima)


def _encode_images(images: Tensor, encoding: ContrastEncoding) -> list[Tensor]:
    """The three feature sets of `(B, H, W)` images: `(B, 4, H, W)` float32 integers, 0 where a pixel is invalid."""
    feature_sets = []
    for differences, centers in _list_differences(images):
        magnitudes = differences.abs().sub_(_SIGN_DEAD_ZONE * centers.abs()[:, None]).clamp_(min=0)
        feature_sets.append(magnitudes.mul_(differences.sign()).nan_to_num_().sign_().float())
    phases = _compute_phases(images, encoding)
    phasors = torch.cat([phases.cos(), phases.sin()], 1).nan_to_num_()
    return [*feature_sets, phasors.mul_(_FEATURE_AMPLITUDE).add_(0.5).floor_().float()]


def _list_differences(images: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For sets 0 and 1, the `(B, 4, H, W)` differences and the `(B, H, W)` values that they were taken of."""
    sums = box_sum(pad(images, (1, 1, 1, 1), value=torch.nan), (3, 3), padding="valid")
    return [(_compute_differences(images, 1), images), (_compute_differences(sums, _COARSE_DISTANCE), sums)]


def _compute_differences(images: Tensor, distance: int) -> Tensor:
    """`(B, 4, H, W)`: finite differences for d/dx, d/dy, d2/dy2 - d2/dx2 and d2/dxdy."""
    padded, span = pad(images, (distance,) * 4, value=torch.nan), 2 * distance
    above, below = padded[:, :-span, distance:-distance], padded[:, span:, distance:-distance]
    left, right = padded[:, distance:-distance, :-span], padded[:, distance:-distance, span:]
    dy = images - above
    return torch.stack([images - left, dy, above + below - left - right, dy - left + padded[:, :-span, :-span]], 1)


def _compute_phases(images: Tensor, encoding: ContrastEncoding) -> Tensor:
    """`(B, 2, H, W)`: the phases of the relative contrasts `r = (a - b) / (|a| + |b|)` along x and y."""
    distance = _COARSE_DISTANCE
    padded = pad(images, (distance, 0, distance, 0), value=torch.nan)
    neighbors = torch.stack([padded[:, distance:, :-distance], padded[:, :-distance, distance:]], 1)
    differences = images[:, None] - neighbors
    denominators = neighbors.abs_().add_(images.abs()[:, None]).mul_(encoding.half_phase_contrast)
    denominators = denominators.add_(differences.abs()).clamp_(min=torch.finfo(torch.float32).tiny)
    return differences.div_(denominators).mul_(encoding.max_phase)


def _weight_differences(differences: Tensor, encoding: ContrastEncoding) -> Tensor:
    """Filters for sign features. Small differences, whose signs noise can flip, get small weights.

    Signs are spatially correlated in photos, and the high-pass filter approximates the whitening of a matched filter.
    """
    weights = (differences / differences.square().nanmean((2, 3), keepdim=True).sqrt()).clamp_(-1, 1).nan_to_num_()
    return (weights - encoding.high_pass_weight * box_mean(weights, 5)) * indicate_finite(differences)
