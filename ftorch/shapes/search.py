"""The shape search: preprocess -> propose -> align -> search views -> deform -> verify -> suppress."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ftorch.core.checks import check_choice, check_images
from ftorch.core.constants import make_constant
from ftorch.core.limits import check_limit
from ftorch.core.precision import disable_mixed_precision
from ftorch.geometry.sensors import Sensor
from ftorch.ops.affine import apply_affine
from ftorch.ops.topk import stable_topk
from ftorch.shapes.alignment import Aligner
from ftorch.shapes.beam import search_neighboring_views
from ftorch.shapes.coarse import propose_hypotheses
from ftorch.shapes.config import Energy, ShapeSearchConfig
from ftorch.shapes.contours import compute_boxes, compute_centroids
from ftorch.shapes.descent import descend_modes
from ftorch.shapes.gradients import GradientPyramid, convert_to_gray
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.matches import ShapeMatches
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.pose import estimate_poses
from ftorch.shapes.samples import ContourSamples, Deformation
from ftorch.shapes.scoring import Scorer
from ftorch.shapes.suppression import suppress_duplicates
from ftorch.shapes.templates import CoarseTemplates
from ftorch.shapes.verifier import ShapeVerifier, extract_features

METHODS = ("beam", "exhaustive", "paper")
DEFAULT_MIN_SCORE = 0.5
MIN_SIZE = 8

_BEAM_GROWTH, _PAPER_PEAK_DIVISOR = 4, 4
_MAX_CHANNELS = 16  # more suggests a (B, H, W, C) layout
_CPU_CHUNK_CELLS, _GPU_CHUNK_CELLS = 2**18, 2**24
_MIN_CELLS_PER_LABEL = 2**15  # the memory of a label's hypotheses, in cells


def search_shapes(
    images: Tensor,
    model: ShapeModel,
    *,
    sensor: Sensor | None = None,
    size: tuple[float, float] | None = None,
    turn: float = 0.0,
    top: int | None = None,
    min_score: float = DEFAULT_MIN_SCORE,
    method: str = "beam",
    inner: bool = True,
    energy: Energy | None = None,
    config: ShapeSearchConfig | None = None,
    verifier: ShapeVerifier | None = None,
) -> ShapeMatches:
    """Find a model's outlines in gray, thermal or range images, at any position and size, even if partly occluded.

    Prototype views are correlated with a coarse grid, and every view is scored at the peaks. The best hypotheses are
    aligned with the image, moved to neighboring views, deformed by perspective and along the shape modes, and scored
    by a learned verifier. For many calls with one model, `ShapeSearch` prepares it only once. The modes and the
    energies are from Geiger, Hummel, Baldwin, Liu and Parida, "The feature transform for ATR image
    decomposition".

    Args:
        images: `(B, C, H, W)` in any units. Channels are averaged. NaN is no return, and lies beyond every value.
        model: The outlines to find, on the same device.
        sensor: The camera. With it, and with a model of meshes, the matches have `poses`.
        size: The minimum and maximum of the longest side of an outline's box, in pixels, from 8. The default runs from
            a sixteenth of the image's longest side, or 16 if that is more, to four fifths of it.
        turn: The maximum in-plane rotation in either direction, in radians, beyond the rolls of the model's views.
        top: Return the best `top` of each label in each image, whatever their score. Labels then do not compete.
        min_score: Without `top`, the minimum score of a match. A score `s` means a probability of `1 - exp(-s)`.
        method: `"beam"`; `"exhaustive"`, the slow reference, which scores every view at every pixel; or `"paper"`,
            with the paper's landmark anchor and its descent along one mode at a time.
        inner: Also match the edges and the shading inside outlines. Inner edges have no polarity, so a signed energy
            omits them; shading needs the direction energy.
        energy: What counts as agreement. The default is the direction of the gradient, of either polarity.
        config: The tuned values.
        verifier: In place of the one that ftorch ships.

    Returns:
        The matches, without duplicates. A constant image has none.

    >>> masks = torch.zeros(1, 30, 40, dtype=torch.bool)
    >>> masks[0, :, :12] = masks[0, 18:] = True
    >>> images = F.pad(masks[None].float(), (20, 30, 10, 25))
    >>> search_shapes(images, ShapeModel.from_masks(masks), top=1).boxes.add(0.5).round()
    tensor([[20., 10., 60., 40.]])
    """
    search = ShapeSearch(
        model,
        size=size,
        turn=turn,
        top=top,
        min_score=min_score,
        method=method,
        inner=inner,
        energy=energy,
        config=config,
        verifier=verifier,
    )
    return search(images, sensor)


class ShapeSearch(nn.Module):
    """`search_shapes` with its model prepared once. It takes the same options, and is called on images and a sensor."""

    def __init__(
        self,
        model: ShapeModel,
        *,
        size: tuple[float, float] | None = None,
        turn: float = 0.0,
        top: int | None = None,
        min_score: float = DEFAULT_MIN_SCORE,
        method: str = "beam",
        inner: bool = True,
        energy: Energy | None = None,
        config: ShapeSearchConfig | None = None,
        verifier: ShapeVerifier | None = None,
    ) -> None:
        super().__init__()
        check_choice(method, "method", METHODS)
        if size is not None and not (len(size) == 2 and MIN_SIZE <= size[0] <= size[1] < math.inf):
            raise ValueError(f"size (--size) must be a minimum and a maximum, from {MIN_SIZE} pixels, not {size}")
        if not turn >= 0:
            raise ValueError(f"turn (--turn) must be 0 or more, not {turn}")
        if top is not None and top < 1:
            raise ValueError(f"top (--top) must be 1 or more, not {top}")
        if math.isnan(min_score):
            raise ValueError("min_score (--min-score) must be a number, not nan")
        self.model, self.size, self.turn, self.top, self.min_score = model, size, turn, top, min_score
        self.method, self.inner = method, inner
        self.energy, self.config = energy or Energy(), config or ShapeSearchConfig()
        self.verifier = verifier or ShapeVerifier.load().to(model.labels.device)
        self._prepare_model()
        self.register_load_state_dict_post_hook(ShapeSearch._prepare_model)

    @torch.no_grad()
    @torch.compiler.disable
    def forward(self, images: Tensor, sensor: Sensor | None = None) -> ShapeMatches:
        """Search `(B, C, H, W)` images. With their `sensor`, also estimate poses."""
        self._check_inputs(images, sensor)
        height, width = images.shape[2:]
        sizes = list_search_sizes(self.size, max(height, width), ratio=self.config.size_ratio)
        cell_count = self._count_cells(images, sizes)
        check_limit(cell_count, "pixels", "the image, enlarged for the minimum size (--size)")
        image_cost = max(max(_MIN_CELLS_PER_LABEL, cell_count) * len(self.model.names), images[:1].numel() // 4)
        chunk_size = max(1, (_CPU_CHUNK_CELLS if images.is_cpu else _GPU_CHUNK_CELLS) // image_cost)
        chunks = images.split(chunk_size) if len(images) else [images.new_zeros(1, 1, 1, 1)]
        with disable_mixed_precision(images.device):
            results = [self._search_chunk(chunk, sizes, sensor) for chunk in chunks]
        results[1:] = [
            replace(part, batch=part.batch + index * chunk_size) for index, part in enumerate(results[1:], 1)
        ]
        return replace(ShapeMatches.cat(results), batch_size=len(images), image_size=(height, width))

    def check_pose_support(self) -> None:
        """Require a model that has the 3D points that poses need."""
        if self.model.mesh_to_view is None:
            raise ValueError(
                "sensor (--sensor) needs a model of meshes, but this one has only outlines; "
                "make it with `ftorch templates` or ShapeModel.from_bank"
            )

    def verify_hypotheses(
        self,
        hypotheses: Hypotheses,
        *,
        pyramid: GradientPyramid,
        deformation: Deformation | None = None,
        prior_log_odds: Tensor | None = None,
    ) -> Hypotheses:
        """Replace the hypotheses' scores with the verifier's: minus the log of the probability that each is false.

        Args:
            hypotheses: `(B, L, N)`, with the scores of `Scorer`.
            pyramid: The images' gradients.
            deformation: The hypotheses' deformation, if it was fitted.
            prior_log_odds: Added to the log-odds.
        """
        log_odds = self.verifier(extract_features(hypotheses, self.samples, pyramid, deformation))
        return hypotheses.replace_scores(F.softplus(log_odds if prior_log_odds is None else log_odds + prior_log_odds))

    @torch.no_grad()
    def _prepare_model(self, *_: Any) -> None:
        with disable_mixed_precision(self.model.labels.device):
            self.samples = ContourSamples(
                self.model,
                use_inner_edges=self.inner and not self.energy.signed,
                use_shading=self.inner and self.energy.kind == "direction",
                config=self.config,
            )
            self.templates = CoarseTemplates(
                self.model,
                self.samples,
                max_rotation=self.turn,
                signed=self.energy.signed,
                method=self.method,
                config=self.config,
            )
            self.anchored = self.model.with_anchor("paper") if self.method == "paper" else None

    def _check_inputs(self, images: Tensor, sensor: Sensor | None) -> None:
        check_images(images)
        if 0 in images.shape[1:] or images.shape[1] > _MAX_CHANNELS:
            raise ValueError(
                f"images must be (B, C, H, W) with a pixel and 1 to {_MAX_CHANNELS} channels, not {tuple(images.shape)}"
            )
        if images.device != self.model.labels.device:
            raise ValueError(f"images are on {images.device}, but the model on {self.model.labels.device}; use .to()")
        if sensor is not None:
            self.check_pose_support()

    def _count_cells(self, images: Tensor, sizes: list[float]) -> int:
        return math.ceil(math.prod(images.shape[2:]) * sum((self.config.cells_per_size / size) ** 2 for size in sizes))

    def _search_chunk(self, images: Tensor, sizes: list[float], sensor: Sensor | None) -> ShapeMatches:
        config, cell_count, top = self.config, self._count_cells(images, sizes), self.top or 0
        min_peaks, max_peaks = config.peak_count_range
        peak_count = min(max(min_peaks, cell_count // config.cells_per_peak, 48 * top), max_peaks)
        beam_width = max(peak_count // config.peaks_per_beam_slot, 4 * top, 2)

        gray = convert_to_gray(images, energy=self.energy, config=config)
        pyramid = GradientPyramid(gray, max_size=sizes[-1], energy=self.energy, config=config)
        aligner, scorer = Aligner(self.model, self.samples, pyramid, config), Scorer(self.samples, pyramid, config)
        verify = partial(self.verify_hypotheses, pyramid=pyramid)

        proposals, coarse_count = self._propose_hypotheses(gray, sizes, peak_count)
        if self.anchored is None:
            proposals = proposals.select_top(math.ceil(config.aligned_fraction * peak_count))
            proposals = aligner.fit_affine(proposals, steps=config.initial_steps, stride=2)
            proposals = scorer.score_hypotheses(proposals, stride=2)
        while True:
            if self.anchored is None:
                hypotheses, pruned_score = search_neighboring_views(
                    proposals, aligner=aligner, scorer=scorer, verify=verify, beam_width=beam_width
                )
            else:
                hypotheses = descend_modes(
                    proposals, self.anchored, aligner=aligner, scorer=scorer, beam_width=beam_width
                )
                pruned_score = gray.new_full((), -math.inf)
            hypotheses, deformation = aligner.fit_deformation(hypotheses, steps=config.deformation_steps)
            hypotheses = scorer.score_hypotheses(hypotheses, deformation=deformation)
            prior_log_odds = self._compute_prior_log_odds(hypotheses, sizes=sizes, cell_count=cell_count)
            hypotheses = verify(hypotheses, deformation=deformation, prior_log_odds=prior_log_odds)
            columns = self._describe_hypotheses(hypotheses, deformation, scorer=scorer, sensor=sensor)
            is_kept = self._select_matches(hypotheses, columns["boxes"])
            # The only synchronization with the host.
            *match_counts, overflow = torch.cat([is_kept.sum((1, 2)), pruned_score[None] >= config.beam_score]).tolist()
            if top or not overflow:
                break
            beam_width *= _BEAM_GROWTH

        height, width = images.shape[2:]
        limits = make_constant(((-0.5,) * 4, (width - 0.5, height - 0.5) * 2), images.device)
        columns["boxes"] = columns["boxes"].clamp(limits[0], limits[1])
        batch, labels, slots = _list_best_first(hypotheses.discard(~is_kept).scores, match_counts)
        return ShapeMatches(
            batch=batch,
            batch_size=len(images),
            labels=labels,
            image_size=(height, width),
            hypotheses=coarse_count + aligner.evaluation_count + scorer.evaluation_count,
            **{name: column[batch, labels, slots].contiguous() for name, column in columns.items()},
        )

    def _compute_prior_log_odds(self, hypotheses: Hypotheses, *, sizes: list[float], cell_count: int) -> Tensor:
        """The `(B, L, N)` prior of each hypothesis, relative to one in the verifier's training scenes."""
        config = self.config
        area_term = min(math.log(max(1, cell_count / config.cells_per_object)), config.max_prior_correction)
        log_sizes = hypotheses.sizes.clamp(sizes[0], sizes[-1]).log()
        return config.size_prior_exponent * (log_sizes - math.log(sizes[0] * sizes[-1]) / 2) - area_term

    def _describe_hypotheses(
        self, hypotheses: Hypotheses, deformation: Deformation, *, scorer: Scorer, sensor: Sensor | None
    ) -> dict[str, Tensor]:
        """The `(B, L, N, ...)` columns of `ShapeMatches`, with boxes that are not yet clipped."""
        model, outlines = self.model, deformation.move_landmarks(self.model, hypotheses.views)
        contours = apply_affine(hypotheses.transforms, outlines)
        columns = hypotheses._asdict() | {
            "energies": scorer.compute_energies(hypotheses, contours),
            "weights": (outlines - model.mean[:, None]).flatten(3) @ model.modes.flatten(2).mT,
            "contours": contours,
            "centers": compute_centroids(contours),
            "boxes": compute_boxes(contours),
        }
        if sensor is not None and model.mesh_to_view is not None:
            columns["poses"] = estimate_poses(
                hypotheses,
                deformation,
                samples=self.samples,
                mesh_to_view=model.mesh_to_view,
                sensor=sensor,
                config=self.config,
            )
        return columns

    def _select_matches(self, hypotheses: Hypotheses, boxes: Tensor) -> Tensor:
        """The `(B, L, N)` mask of the hypotheses to report. Without `top`, the labels suppress each other."""
        if not self.top:
            scores = hypotheses.scores
            is_kept = suppress_duplicates(boxes.flatten(1, 2), scores.flatten(1), self.config).view_as(scores)
            return is_kept & (scores >= self.min_score)
        is_kept = suppress_duplicates(boxes, hypotheses.scores, self.config)
        best = stable_topk(hypotheses.discard(~is_kept).scores, self.top)
        return is_kept & torch.zeros_like(is_kept).scatter_(2, best, True)

    def _propose_hypotheses(self, gray: Tensor, sizes: list[float], peak_count: int) -> tuple[Hypotheses, int]:
        """The coarse level's hypotheses, and the number that it scored."""
        config = self.config
        peak_tolerance = config.peak_tolerance if self.method == "beam" else 0
        views_per_peak = min(1 if self.method == "paper" else config.views_per_peak, self.templates.views.shape[1])
        if self.method == "paper":  # its descent costs many alignments for each peak
            peak_count = math.ceil(peak_count / _PAPER_PEAK_DIVISOR)
        # The exhaustive search has one cell for each pixel, so each of its sizes has its own filters.
        grids = [([size], size) for size in sizes] if self.method == "exhaustive" else [(sizes, config.cells_per_size)]
        results = [
            propose_hypotheses(
                gray,
                self.templates,
                sizes=grid_sizes,
                cells_per_size=cells_per_size,
                peak_count=math.ceil(peak_count / len(grids)),
                peak_tolerance=peak_tolerance,
                views_per_peak=views_per_peak,
                prototypes_only=self.method == "paper",
                energy=self.energy,
                config=config,
            )
            for grid_sizes, cells_per_size in grids
        ]
        parts, counts = zip(*results, strict=True)
        if len(parts) == 1:
            return parts[0], counts[0]
        return Hypotheses(*(torch.cat(column, 2) for column in zip(*parts, strict=True))), sum(counts)


def _list_best_first(scores: Tensor, counts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The three indices of each image's `counts` highest `(B, L, N)` scores, image by image and best first."""
    batch_size, label_count, slot_count = scores.shape
    order = scores.flatten(1).argsort(dim=1, descending=True, stable=True)
    order += torch.arange(0, scores.numel(), label_count * slot_count, device=scores.device).view(batch_size, 1)
    indices = torch.cat([row[:count] for row, count in zip(order, counts, strict=True)])
    groups = indices // slot_count
    return groups // label_count, groups % label_count, indices % slot_count


def list_search_sizes(size: tuple[float, float] | None, image_side: int, *, ratio: float) -> list[float]:
    """Cover a range of sizes with equal intervals of at most `ratio`, and list their geometric means.

    Args:
        size: The range in pixels, or None for the default.
        image_side: The image's longest side.
        ratio: The maximum ratio of consecutive sizes.

    >>> [round(size) for size in list_search_sizes((40, 80), 640, ratio=1.19)]
    [44, 52, 62, 73]
    """
    low, high = size or (max(16, image_side / 16), max(16, 0.8 * image_side))
    low, high = (min(length, 4 * max(image_side, MIN_SIZE)) for length in (low, high))  # too little of more is visible
    size_count = max(1, math.ceil(math.log(high / low, ratio)))
    return [low * (high / low) ** ((index + 0.5) / size_count) for index in range(size_count)]
