"""The method of Stevens, Anderson and Beveridge, as published: silhouettes at one scale, and no check of depth."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ftorch.core.precision import FixedDtypeModule
from ftorch.geometry.pixels import compute_pixel_angle
from ftorch.geometry.poses import make_poses
from ftorch.geometry.sensors import SphericalSensor
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.proposals.candidates import INDEXED_TEMPLATE_COUNT
from ftorch.matching.proposals.indexer import compute_singular_vectors, encode_windows
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.proposals.pyramid import LEVEL_RATIO
from ftorch.matching.templates.bank import PAPER_DISTANCE, TemplateBank
from ftorch.ops.cooccurrence import encode_image_pairs, list_window_origins
from ftorch.ops.correlation import correlate_pairs, correlate_windows, correlate_windows_max
from ftorch.ops.detection.spherical_image import SphericalImage, make_ray_frames
from ftorch.ops.groups import argsort_by_group
from ftorch.ops.topk import stable_topk

MATCH_COUNT = 25
MIN_SCORE = 0.6
HIDDEN_UNIT_COUNT = 5

_INPUT_GAIN = 0.07  # with bits of full size, the paper's learning rate saturates the hidden units permanently
_MAX_INITIAL_ACTIVATION = 0.3  # where tanh is still nearly linear
_MAX_ZOOM_LEVEL = 10  # levels, so about three times
_WINDOW_CHUNK_SIZE = 1 << 14  # each chunk quantizes and packs the hidden layer's weights
_CPU_PREDICTION_CHUNK_SIZE = 128  # windows whose predictions fit in the cache


class ScaledImages(NamedTuple):
    """The `(N,)` images of a batch that share a scale, their `(N, H, W)` ranges, and the directions of those pixels."""

    batch: Tensor
    ranges: Tensor
    grid: SphericalSensor


class PaperNetworks(FixedDtypeModule):
    """The paper's indexer: for each label, its pairs in use -> one hidden layer -> a predicted score for each view.

    Args:
        bank: The objects.
        hidden_unit_count: The width of each label's hidden layer. The paper's is 5.
    """

    in_use: Tensor

    def __init__(self, bank: TemplateBank, hidden_unit_count: int = HIDDEN_UNIT_COUNT) -> None:
        super().__init__()
        self.hidden_unit_count = hidden_unit_count
        labels, generator = len(bank.names), torch.Generator().manual_seed(0)
        in_use = bank.mask_bits()[0].unflatten(0, (labels, -1)).amax(1, keepdim=True)
        self.register_buffer("in_use", in_use, persistent=False)
        first = torch.rand(labels, hidden_unit_count, *in_use.shape[2:], generator=generator)
        second = torch.rand(labels, hidden_unit_count, bank.views_per_label, generator=generator)
        self.hidden, self.hidden_bias = (
            nn.Parameter((first - 0.5) / 2),
            nn.Parameter(torch.zeros(labels, hidden_unit_count)),
        )
        self.output = nn.Parameter(second - 0.5)
        self.output_bias = nn.Parameter(torch.zeros(labels, 1, bank.views_per_label))

    @torch.no_grad()
    def start_from_svd(self, bank: TemplateBank) -> None:
        """Initialize from a truncated SVD of each label's templates, in which the exact scores are linear."""
        bits, totals = (part.cpu().split(bank.views_per_label) for part in bank.mask_bits())
        for label, (label_bits, label_totals) in enumerate(zip(bits, totals, strict=True)):
            used = label_bits.flatten(1).amax(0).nonzero()[:, 0]
            templates = label_bits.flatten(1)[:, used] / label_totals[:, None]
            basis = compute_singular_vectors(templates, self.hidden_unit_count)
            gain = _MAX_INITIAL_ACTIVATION / (label_bits.flatten(1)[:, used].float() @ basis.T).abs().max()
            self.hidden[label].zero_().flatten(1)[:, used] = (basis * gain / _INPUT_GAIN).to(self.hidden.device)
            self.output[label] = 4 * basis @ templates.T / gain  # sigmoid(4 s - 2) is about s
        self.hidden_bias.zero_()
        self.output_bias.fill_(-2)

    def forward(self, planes: Tensor, origins: Tensor) -> Tensor:
        """`(M, T)` predicted scores in [0, 1], at `(M,)` windows laid out as in `ftorch.ops.correlation`."""
        return self._compute_logits(self._compute_hidden_units(planes, origins)).sigmoid()

    def select_templates(self, planes: Tensor, origins: Tensor) -> Tensor:
        """The `(M, 25)` templates that `forward` predicts best, ascending."""
        hidden = self._compute_hidden_units(planes, origins)
        parts = hidden.split(_CPU_PREDICTION_CHUNK_SIZE, 1) if hidden.is_cpu else [hidden]
        best = torch.cat([stable_topk(self._compute_logits(part), INDEXED_TEMPLATE_COUNT) for part in parts])
        return best.sort().values

    def _compute_hidden_units(self, planes: Tensor, origins: Tensor) -> Tensor:
        sums = encode_windows(planes, origins, (self.hidden * self.in_use).flatten(0, 1))
        return (_INPUT_GAIN * sums.unflatten(1, self.hidden_bias.shape) + self.hidden_bias).tanh().transpose(0, 1)

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        return torch.baddbmm(self.output_bias, hidden, self.output).transpose(0, 1).flatten(1)


class PaperMatcher:
    """Matches a bank's silhouettes: all of them or, with networks, the 25 that they predict best in each window."""

    def __init__(self, bank: TemplateBank, networks: PaperNetworks | None = None) -> None:
        self.bank, self.networks, self.size = bank, networks, (bank.masks.shape[1], bank.masks.shape[2])
        self.weights, self.totals = bank.mask_bits()

    def __call__(self, images: PreprocessedDepth) -> ScoredPoses:
        """Each image's 25 best matches, best first."""
        matches = ScoredPoses.cat(
            [self._match_images(scaled, len(images.depth)) for scaled in self.rescale_images(images)]
        )
        return matches[argsort_by_group(matches.batch, matches.scores)]

    def rescale_images(self, images: PreprocessedDepth) -> list[ScaledImages]:
        """Images scaled to the templates' pixel size, then smoothed; those of one scale together.

        Objects are taken to be at the paper's range for its views, and otherwise at the image's median range.
        """
        image = SphericalImage.from_depth(images.depth, images.sensor)
        pixel_angle = compute_pixel_angle(image.grid)
        medians = image.ranges.nan_to_num(math.nan, math.nan).flatten(1).nanmedian(1).values
        if self.bank.views == "paper":
            medians = torch.full_like(medians, PAPER_DISTANCE)
        zooms = (medians * pixel_angle / self.bank.mask_pixel).log() / math.log(LEVEL_RATIO)
        levels = zooms.nan_to_num().round().clamp(max=_MAX_ZOOM_LEVEL)
        scales = [
            ((levels == level).nonzero()[:, 0], pixel_angle / LEVEL_RATIO**level) for level in levels.unique().tolist()
        ]
        return [_resample_images(image, batch, angle, self.size[1]) for batch, angle in scales]

    def encode_windows(self, ranges: Tensor) -> tuple[Tensor, Tensor]:
        """The bit planes of prepared ranges, and their `(N, H', W')` windows. The step is the largest radius."""
        planes = encode_image_pairs(ranges, float(self.bank.radii.max()))
        return planes.flatten(0, 1), list_window_origins(planes, self.size)

    def score_templates(self, planes: Tensor, origins: Tensor) -> Tensor:
        """`(M, T)` the exact score of every template."""
        return correlate_windows(planes, origins, self.weights) / self.totals

    def find_best_templates(self, planes: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The `(M,)` best score and template among those tried in each window."""
        if self.networks is None:
            return correlate_windows_max(planes, origins, self.weights, self.totals)
        parts = origins.split(_WINDOW_CHUNK_SIZE)
        scores, templates = (
            torch.cat(column) for column in zip(*(self._score_indexed_templates(planes, p) for p in parts), strict=True)
        )
        best = scores.argmax(1, keepdim=True)
        return scores.gather(1, best)[:, 0], templates.gather(1, best)[:, 0]

    def _score_indexed_templates(self, planes: Tensor, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The `(M, K)` scores of the templates that are tried in each window, and those templates, ascending."""
        if self.networks is None:
            return self.score_templates(planes, origins), torch.arange(len(self.totals), device=origins.device).expand(
                len(origins), -1
            )
        templates = self.networks.select_templates(planes, origins)
        return correlate_pairs(planes, origins, self.weights, templates) / self.totals[templates], templates

    def _match_images(self, scaled: ScaledImages, batch_size: int) -> ScoredPoses:
        batch, ranges, grid = scaled
        planes, origins = self.encode_windows(ranges)
        # The best 25 pairs of window and template all lie in the best 25 windows.
        best = stable_topk(
            self.find_best_templates(planes, origins.flatten())[0].view_as(origins).flatten(1), MATCH_COUNT
        )
        origins = origins.flatten(1).gather(1, best)
        scores, templates = self._score_indexed_templates(planes, origins.flatten())
        indexed_count, shape = scores.shape[1], (len(batch), origins.shape[1] * scores.shape[1])
        kept = stable_topk(scores.view(shape), MATCH_COUNT)
        templates = templates.reshape(shape).gather(1, kept).flatten()
        return ScoredPoses(
            batch=batch.repeat_interleave(kept.shape[1]),
            batch_size=batch_size,
            labels=templates // self.bank.views_per_label,
            poses=self._estimate_poses(ranges, grid, origins.gather(1, kept // indexed_count).flatten(), templates),
            scores=scores.view(shape).gather(1, kept).flatten(),
        )

    def _estimate_poses(self, ranges: Tensor, grid: SphericalSensor, origins: Tensor, templates: Tensor) -> Tensor:
        """The view's rotation, on the window's central ray, a third of a radius behind the silhouette's median."""
        (height, width), (_, rows, columns), bank = self.size, ranges.shape, self.bank
        y, x = (torch.arange(n, device=ranges.device) for n in self.size)
        measured = ranges.take(origins[:, None, None] + y[:, None] * columns + x)
        surface = measured.where(bank.masks[templates] & measured.isfinite(), math.nan).flatten(1).nanmedian(1).values
        distances = (
            surface.nan_to_num(float(bank.mask_pixel) / grid.azimuth_step) + bank.radii[bank.labels[templates]] / 3
        )
        frames = make_ray_frames(
            (origins % columns + (width - 1) / 2 - grid.cx) * grid.azimuth_step,
            (origins // columns % rows + (height - 1) / 2 - grid.cy) * grid.elevation_step,
        )
        return make_poses(
            frames @ bank.rotations[templates % bank.views_per_label], frames[..., 2] * distances[:, None]
        )


def _resample_images(image: SphericalImage, batch: Tensor, angle: float, overlap: int) -> ScaledImages:
    """Images resampled to pixels of `angle`, through a 3x3 median. A full turn gains `overlap` columns."""
    (left, right), (top, bottom) = image.azimuths, image.elevations
    width = max(1, round((right - left) / angle)) + (overlap - 1) * image.grid.wraps(image.size[1])
    grid = SphericalSensor(angle, angle, -left / angle - 0.5, -top / angle - 0.5)
    counts = max(1, round((bottom - top) / angle)), width
    y, x = (torch.arange(-1, n + 1, device=batch.device).clamp(0, n - 1) for n in counts)
    rows = image.find_rows(batch[:, None], ((y - grid.cy) * angle).repeat(len(batch), 1))
    ranges = image.read_ranges(rows[..., None] + image.find_columns((x - grid.cx) * angle)).nan_to_num_(
        math.inf, math.inf
    )
    return ScaledImages(batch, ranges.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3).median(3).values, grid)
