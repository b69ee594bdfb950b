"""The greedy loop: search, test the best match, remove it from the residual, and repeat."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.inliers import find_inliers
from ftorch.pursuit.atoms import Atoms
from ftorch.pursuit.candidates import CandidateSearch
from ftorch.pursuit.config import PursuitConfig
from ftorch.pursuit.costs import COST, GAIN, OFFSET, CostFunction
from ftorch.pursuit.dictionary import Dictionary
from ftorch.pursuit.residual import Placements, Residual
from ftorch.pursuit.search import ExactSearch
from ftorch.pursuit.significance import SignificanceTest, apply_fits

_ROUNDING_ULPS = 64  # the error that a fit and its subtraction may leave
_MIN_STEP_GROUP, _MAX_STEP_GROUP = 4, 16  # steps between two synchronizations with a GPU


@dataclass(frozen=True, kw_only=True)
class PursuitOptions:
    """The options of `matching_pursuit`, with `second_look` as `rerank`."""

    cost: CostFunction
    steps: int | None
    rerank: bool
    exhaustive: bool
    config: PursuitConfig


class _Matches(NamedTuple):
    """`Placements`, with their scores and the `(B, h, w)` patches, fitted templates and log ratios."""

    positions: Tensor
    template_indices: Tensor
    fits: Tensor
    scores: Tensor
    patches: Tensor
    fitted: Tensor
    log_ratios: Tensor


class _Step(NamedTuple):
    """`Placements`, with their scores and their `(B, h, w)` terms of the reconstruction."""

    positions: Tensor
    template_indices: Tensor
    fits: Tensor
    scores: Tensor
    pixels: Tensor


def pursue_images(images: Tensor, dictionary: Dictionary, options: PursuitOptions) -> Atoms:
    """The atoms of `(B, H, W)` images, which are NaN where invalid."""
    if not len(images) or options.steps == 0:
        return _make_empty_atoms(dictionary, batch_size=len(images))
    chunk_size = _count_chunk_images(images, dictionary, options.config)
    tables = []
    for start in range(0, len(images), chunk_size):
        tables += _GreedyPursuit(images, slice(start, start + chunk_size), dictionary, options).run()
    if len(tables) == 1:
        return tables[0]
    atoms = Atoms.cat(tables)
    return atoms[atoms.batch.argsort(stable=True)]


class _GreedyPursuit:
    """The pursuit of one chunk of a batch.

    Every image takes every step, so shapes are static within a group of steps. After each group, the steps past an
    image's stopping point are discarded, and the images that have stopped leave the batch.
    """

    def __init__(self, images: Tensor, chunk: slice, dictionary: Dictionary, options: PursuitOptions) -> None:
        self.dictionary, self.options, self.batch_size = dictionary, options, len(images)
        self.residual = Residual(images[chunk], dictionary)
        self.image_indices = self.residual.batch + chunk.start
        row_count, column_count = (
            self.residual.pixels.shape[1 + dim] - self.residual.window_size[dim] + 1 for dim in (0, 1)
        )
        placement_count = row_count * column_count * len(dictionary.pixels)
        self.significance = SignificanceTest(placement_count, options.config, images.device)
        self.searches = self._make_searches()

    def run(self) -> list[Atoms]:
        """Take up to `options.steps` atoms from each image, or all that are significant: a table for each group."""
        max_step_count = self.options.steps or self.residual.image_size[0] * self.residual.image_size[1]
        tables, step_count, changed_positions = [], 0, None
        while True:
            steps = []
            for _ in range(min(self._get_group_size(step_count), max_step_count - step_count)):
                steps.append(self._take_step(changed_positions))
                changed_positions = steps[-1].positions
            group = _Step(*(torch.stack(column, 1) for column in zip(*steps, strict=True)))
            accepted = self._accept_steps(group)
            tables.append(self._collect_atoms(group, accepted, first_step=step_count))
            step_count += len(steps)
            if step_count == max_step_count or not len(rows := accepted[:, -1].nonzero()[:, 0]):
                return tables
            changed_positions = steps[-1].positions[rows]
            self._keep_images(rows)

    def _make_searches(self) -> list[ExactSearch | CandidateSearch]:
        """Each search offers one match in each step. Candidates complement an exact search when reranking."""
        cost, config, rerank = self.options.cost, self.options.config, self.options.rerank
        if not cost.supports_candidates or (self.options.exhaustive and not rerank):
            return [ExactSearch(self.residual, self.dictionary.groups, cost=cost)]
        searches: list[ExactSearch | CandidateSearch] = []
        exact_groups = []
        for size_class in self.dictionary.size_classes:
            is_exact = self.options.exhaustive or min(size_class.filters.min_size) < config.min_candidate_side
            if is_exact:
                exact_groups += size_class.groups
            if rerank or not is_exact:
                significance = self.significance if rerank else None
                searches.append(
                    CandidateSearch(self.residual, size_class, cost=cost, significance=significance, config=config)
                )
        return [ExactSearch(self.residual, exact_groups, cost=cost), *searches] if exact_groups else searches

    def _get_group_size(self, step_count: int) -> int:
        """On a GPU, a few discarded steps cost less than a synchronization after each."""
        if not should_use_triton(self.residual.pixels) or isinstance(self.searches[0], ExactSearch):
            return 1
        return _MAX_STEP_GROUP if self.options.steps else min(_MIN_STEP_GROUP + step_count, _MAX_STEP_GROUP)

    def _take_step(self, changed_positions: Tensor | None) -> _Step:
        if changed_positions is not None:
            for search in self.searches:
                search.update_window(changed_positions)
        matches = self._select_matches([self._score_placements(search.find_best()) for search in self.searches])
        pixels, remainders = _subtract_matches(matches) if self.options.cost.additive else self._mask_inliers(matches)
        self.residual.write_windows(matches.positions, remainders)
        return _Step(
            positions=matches.positions,
            template_indices=matches.template_indices,
            fits=matches.fits,
            scores=matches.scores,
            pixels=pixels,
        )

    def _score_placements(self, placements: Placements) -> _Matches:
        patches = self.residual.read_windows(placements.positions[:, None], self.residual.window_size)[:, 0]
        fitted = apply_fits(self.dictionary.pixels[placements.template_indices], placements.fits)
        scores, log_ratios = self.significance.score_matches(patches, fitted, subpixel=True)
        return _Matches(**placements._asdict(), scores=scores, patches=patches, fitted=fitted, log_ratios=log_ratios)

    def _select_matches(self, offers: list[_Matches]) -> _Matches:
        """The best of the searches' matches in each image."""
        if len(offers) == 1:
            return offers[0]
        stacked = _Matches(*(torch.stack(column, 1) for column in zip(*offers, strict=True)))
        ranks = stacked.fits[..., COST]
        if self.options.rerank:
            ranks = self.significance.rerank_costs(ranks, stacked.scores)
        best = self.residual.batch, ranks.argmin(1)
        return _Matches(*(column[best] for column in stacked))

    def _mask_inliers(self, matches: _Matches) -> tuple[Tensor, Tensor]:
        """The atoms' pixels and the remaining patches in an opaque scene, where inliers leave the residual."""
        config = self.options.config
        inliers = find_inliers(
            matches.patches,
            matches.fitted,
            matches.log_ratios,
            sigmas=config.inlier_sigmas,
            min_tolerance=config.min_inlier_tolerance,
            log_ratio_threshold=config.inlier_log_ratio,
        )
        return matches.fitted.masked_fill_(~inliers, torch.nan), matches.patches.masked_fill_(inliers, torch.nan)

    def _accept_steps(self, group: _Step) -> Tensor:
        """`(B, steps)`: whether each step precedes its image's stopping point."""
        accepted = group.scores >= 1
        if self.options.steps is not None:
            is_match = group.fits[..., COST] < self.options.cost.match_threshold
            accepted = is_match | accepted if self.options.rerank else is_match
        return accepted.cumprod(1)

    def _collect_atoms(self, group: _Step, accepted: Tensor, *, first_step: int) -> Atoms:
        rows, steps = indices = accepted.nonzero().unbind(1)
        positions, template_indices, fits, scores, pixels = (column[indices] for column in group)
        return Atoms(
            batch=self.image_indices[rows],
            batch_size=self.batch_size,
            steps=steps + first_step,
            templates=template_indices,
            xy=self.residual.convert_to_xy(positions),
            sizes=self.dictionary.sizes[template_indices],
            gains=fits[:, GAIN],
            offsets=fits[:, OFFSET],
            costs=fits[:, COST],
            scores=scores,
            pixels=pixels,
        )

    def _keep_images(self, rows: Tensor) -> None:
        if len(rows) < len(self.image_indices):
            self.image_indices = self.image_indices[rows]
            self.residual.keep_images(rows)
            for search in self.searches:
                search.keep_images(rows)


def _count_chunk_images(images: Tensor, dictionary: Dictionary, config: PursuitConfig) -> int:
    """How many images to process at once. Each holds its score maps, and several copies of its candidates' windows."""
    window_pixel_count = max(config.candidate_pixel_budget, config.min_candidate_count * dictionary.pixels[0].numel())
    return max(1, (2**27 if images.is_cuda else 2**20) // (images[0].numel() + 4 * window_pixel_count))


def _make_empty_atoms(dictionary: Dictionary, *, batch_size: int) -> Atoms:
    pairs, pixels = dictionary.sizes[:0], dictionary.pixels[:0]
    integers, floats = pairs[:, 0], pixels[:, 0, 0]
    return Atoms(
        batch=integers,
        batch_size=batch_size,
        steps=integers,
        templates=integers,
        xy=pairs,
        sizes=pairs,
        gains=floats,
        offsets=floats,
        costs=floats,
        scores=floats,
        pixels=pixels,
    )


def _subtract_matches(matches: _Matches) -> tuple[Tensor, Tensor]:
    """The atoms' pixels and the remaining patches in an additive scene. Rounding error is zeroed, or it would match."""
    filled = matches.fitted.nan_to_num()
    remainders = matches.patches - filled
    rounding_errors = _ROUNDING_ULPS * torch.finfo(filled.dtype).eps * filled.abs().amax((1, 2), keepdim=True)
    return matches.fitted, remainders.masked_fill_(remainders.abs() <= rounding_errors, 0)
