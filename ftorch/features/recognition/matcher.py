"""`FeatureMatcher`: the search over patterns and pyramid levels, and the suppression of duplicates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ftorch.core.precision import FixedDtypeModule, disable_mixed_precision
from ftorch.core.records import Records
from ftorch.features.preprocessing import normalize_images, split_holes
from ftorch.features.recognition.config import DEFAULT_CONFIG, MatcherConfig
from ftorch.features.recognition.patterns import CONTOUR_POINT_COUNT, Pattern, build_patterns
from ftorch.features.recognition.references import prepare_reference
from ftorch.features.recognition.search import (
    VGA_PIXEL_COUNT,
    Candidates,
    ImageLevel,
    analyze_images,
    restart_alignment,
    search_pattern,
)
from ftorch.features.recognition.verifier import PatternVerifier
from ftorch.ops.groups import argsort_by_group
from ftorch.ops.nms import apply_nms
from ftorch.ops.similarity import compute_scales, transform_points

MAX_SCALE = 64.0
DEFAULT_MIN_SCORE = 0.5  # a false match in under 5% of VGA photos
_CHUNK_SIZE = 256  # matches, or pairs of them, that suppression compares at once


@dataclass(frozen=True, kw_only=True)
class PatternMatches(Records):
    """The patterns that were found, by image and best first.

    Attributes:
        labels: `(N,)` indices into the references.
        scores: `(N,)` the log-odds that each match is correct.
        boxes: `(N, 4)` as `(x0, y0, x1, y1)`, around the whole pattern, including any part that is hidden.
        transforms: `(N, 2, 3)` similarity transforms from the reference's pixels to the image's.
    """

    labels: Tensor
    scores: Tensor
    boxes: Tensor
    transforms: Tensor


@dataclass(frozen=True, kw_only=True)
class _ScoredContours(Records):
    """Matches before suppression, with `(N, M, 2)` contour points in image pixels and their `(N, M)` support."""

    labels: Tensor
    scores: Tensor
    transforms: Tensor
    points: Tensor
    support: Tensor
    spacings: Tensor


class FeatureMatcher(FixedDtypeModule):
    """Finds untextured planar patterns at any rotation and scale, partly hidden, from one reference image each.

    Geometric hashing of junctions, end-stops and blobs (Lamdan and Wolfson, ICCV 1988) and edge voting (Ballard, 1981)
    propose poses. The contour energy aligns them with the image, and a small network verifies them.

    Args:
        references: One `(C, H, W)` image for each pattern: gray or RGB, with an optional last channel of opacity. NaN
            is transparent too. Without transparency, a plain background is removed.
        names: What error messages call the references.
        scale: The smallest and the largest size to search, relative to the references.
        min_score: The log-odds that a match needs.
        config: The tuned values of each stage.

    >>> reference = torch.zeros(2, 50, 60)  # a gray level and an opacity
    >>> reference[:, :15], reference[:, :, :20], reference[:, 30:38, :45] = 1, 1, 1
    >>> image = torch.nn.functional.pad(reference[:1].rot90(1, (1, 2)), (30, 30, 20, 20))
    >>> matches = FeatureMatcher([reference])(image[None])
    >>> matches.transforms.round().int().tolist()
    [[[0, 1, 30], [-1, 0, 79]]]
    """

    def __init__(
        self,
        references: Sequence[Tensor],
        *,
        names: Sequence[str] | None = None,
        scale: tuple[float, float] = (0.5, 2.0),
        min_score: float = DEFAULT_MIN_SCORE,
        config: MatcherConfig = DEFAULT_CONFIG,
    ) -> None:
        super().__init__()
        self.names = [f"references[{index}]" for index in range(len(references))] if names is None else list(names)
        if not len(references) or len(self.names) != len(references):
            raise ValueError(f"references needs at least one image, and as many as names, not {len(references)}")
        if len(scale) != 2 or not 0 < scale[0] <= scale[1] <= MAX_SCALE:
            raise ValueError(f"scale must be (min, max) with 0 < min <= max <= {MAX_SCALE:g}, not {tuple(scale)}")
        if math.isnan(min_score):
            raise ValueError("min_score must be a number, not NaN")
        self.scale, self.min_score, self.config = tuple(scale), min_score, config
        self.patterns, self.pattern_labels, hulls = nn.ModuleList(), [], []
        for label, (image, name) in enumerate(zip(references, self.names, strict=True)):
            reference = prepare_reference(image, name)
            with disable_mixed_precision(image.device):
                patterns = build_patterns(reference, scale, config)
            self.patterns.extend(patterns)
            self.pattern_labels += [label] * len(patterns)
            hulls.append(reference.hull)
        self.hulls = nn.Buffer(torch.stack(hulls))
        self.verifier = PatternVerifier.from_shipped_weights().to(self.hulls.device)

    def forward(self, images: Tensor, mask: Tensor | None = None) -> PatternMatches:
        """Find every instance of every reference.

        Args:
            images: `(B, C, H, W)`, in any units; the channels are averaged. NaN and infinite values are holes.
            mask: `(B, 1, H, W)`, false or 0 at further holes.
        """
        images, valid = split_holes(images, mask)
        if images.device != self.hulls.device:
            raise ValueError(f"images are on {images.device}, and the matcher on {self.hulls.device}; call `.to`")
        with disable_mixed_precision(images.device):
            tables = [self._make_empty_table(len(images)), *self._search_images(images.mean(1, keepdim=True), valid)]
            contours = _ScoredContours.cat(tables)
            rows = (contours.scores >= self.min_score).nonzero()[:, 0]
            contours = contours[rows[argsort_by_group(contours.batch[rows], contours.scores[rows])]]
            contours = contours[_suppress_duplicates(contours, self.config)]
            hulls = self.hulls[contours.labels] @ contours.transforms[..., :2].mT + contours.transforms[:, None, :, 2]
        return PatternMatches(
            batch=contours.batch,
            batch_size=len(images),
            labels=contours.labels,
            scores=contours.scores,
            boxes=torch.cat([hulls.amin(1), hulls.amax(1)], 1),
            transforms=contours.transforms,
        )

    def extra_repr(self) -> str:
        return f"references={len(self.names)}, scale={self.scale}, min_score={self.min_score}"

    def _search_images(self, gray: Tensor, valid: Tensor) -> Iterator[_ScoredContours]:
        normalized = normalize_images(gray, valid, noise=None, config=self.config.features)
        log_prior = -math.log(max(1, gray.shape[2:].numel() / VGA_PIXEL_COUNT))  # one instance in each image
        patterns = [pattern for pattern in self.patterns if isinstance(pattern, Pattern)]
        for downsampling in sorted({pattern.downsampling for pattern in patterns}):
            for index, level in enumerate(analyze_images(normalized.downsample(downsampling), self.config)):
                for label, pattern in zip(self.pattern_labels, patterns, strict=True):
                    if pattern.downsampling == downsampling:
                        poses, support, scores = self._search_level(level, pattern)
                        yield self._make_table(pattern, poses, support, scores + log_prior, image=index, label=label)

    def _search_level(self, level: ImageLevel, pattern: Pattern) -> tuple[Tensor, Tensor, Tensor]:
        """The poses, support and scores of all verified hypotheses. One whose scale is out of range scores NaN."""

        def verify_chunks(chunks: Iterator[Candidates]) -> list[tuple[Tensor, Tensor, Tensor]]:
            return [
                (poses, support, self.verifier(evidence).where(is_valid, torch.nan))
                for poses, support, is_valid, evidence in chunks
            ]

        verified = verify_chunks(search_pattern(level, pattern, self.config))
        poses, _, scores = map(torch.cat, zip(*verified, strict=True))
        verified += verify_chunks(restart_alignment(level.maps, pattern, poses, scores, self.config))
        poses, support, scores = map(torch.cat, zip(*verified, strict=True))
        return poses, support, scores

    def _make_table(
        self, pattern: Pattern, poses: Tensor, support: Tensor, scores: Tensor, *, image: int, label: int
    ) -> _ScoredContours:
        return _ScoredContours(
            batch=torch.full_like(scores, image, dtype=torch.int64),
            batch_size=0,
            labels=torch.full_like(scores, label, dtype=torch.int64),
            scores=scores,
            transforms=pattern.to_transforms(poses),
            points=(transform_points(poses, pattern.points) + 0.5) * pattern.downsampling - 0.5,
            support=support,
            spacings=compute_scales(poses) * (max(2, pattern.spacing) * pattern.downsampling),
        )

    def _make_empty_table(self, batch_size: int) -> _ScoredContours:
        points = self.hulls.new_zeros(0, CONTOUR_POINT_COUNT, 2)
        indices, values = points[:, 0, 0].long(), points[:, 0, 0]
        return _ScoredContours(
            batch=indices,
            batch_size=batch_size,
            labels=indices,
            scores=values,
            transforms=points.new_zeros(0, 2, 3),
            points=points,
            support=points[..., 0],
            spacings=values,
        )


def _suppress_duplicates(contours: _ScoredContours, config: MatcherConfig) -> Tensor:
    """The mask of sorted matches that do not rest on the edges of a better one. Mere overlap is no conflict."""
    low, high = contours.points.amin(1), contours.points.amax(1)
    conflicts = [contours.batch.new_zeros(0, 2)]
    for start in range(0, len(contours), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        overlaps = ((low[rows, None] <= high) & (high[rows, None] >= low)).all(2)
        overlaps &= contours.batch[rows, None] == contours.batch
        for pairs in overlaps.triu(start + 1).nonzero().split(_CHUNK_SIZE):
            earlier, later = pairs[:, 0] + start, pairs[:, 1]
            origins, support = low[earlier, None], contours.support[later, : config.coarse_points]
            points = contours.points[later, : config.coarse_points]
            distances = torch.cdist(points - origins, contours.points[earlier] - origins).amin(2)
            shared = (support * (distances <= 1.25 * contours.spacings[earlier, None])).sum(1)
            conflicts.append(torch.stack([earlier, later], 1)[shared > config.max_shared_support * support.sum(1)])
    earlier, later = torch.cat(conflicts).unbind(1)
    return apply_nms(len(contours), earlier, later)
