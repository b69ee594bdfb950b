"""The default search: exact fits at the few positions that a robust correlation proposes."""

import math

from torch import Tensor

from ftorch.ops.contrast_correlation import ScoreMaps, update_score_maps
from ftorch.pursuit.config import PursuitConfig
from ftorch.pursuit.costs import COST, CostFunction
from ftorch.pursuit.dictionary import SizeClass
from ftorch.pursuit.residual import Placements, Residual
from ftorch.pursuit.significance import SignificanceTest, apply_fits


class CandidateSearch:
    """The best candidate among the templates of one size class. Its shapes are static, and it never synchronizes.

    Args:
        residual: The images. After each change to them, call `update_window`.
        size_class: The templates.
        cost: The patch norm with p <= 1.
        significance: Ranks significant candidates first. With None, they are ranked by cost alone.
        config: The tuned values.
    """

    def __init__(
        self,
        residual: Residual,
        size_class: SizeClass,
        *,
        cost: CostFunction,
        significance: SignificanceTest | None,
        config: PursuitConfig,
    ) -> None:
        self.residual, self.size_class, self.cost, self.significance = residual, size_class, cost, significance
        self.size = size_class.pixels.shape[1], size_class.pixels.shape[2]
        self.candidate_count = _count_candidates(size_class, residual.image_size, config)
        self.pixel_stride = max(1, size_class.min_opaque_count // config.max_fit_pixel_count)
        while math.gcd(self.pixel_stride, self.size[1]) > 1:  # otherwise some columns are never sampled
            self.pixel_stride += 1
        self.maps = ScoreMaps.from_images(residual.pixels)
        self._update_maps(changed_size=residual.image_size, changed_positions=None)

    def find_best(self) -> Placements:
        """The best candidate in each image."""
        positions = self.maps.keys.flatten(2).topk(self.candidate_count).indices
        members = self.maps.template_indices.flatten(2).gather(2, positions).flatten(1)
        positions = positions.flatten(1)
        patches = self.residual.read_windows(positions, self.size).flatten(0, 1)
        templates = self.size_class.pixels[members.flatten()]
        fits = self.cost.fit_pairs(
            patches.flatten(1)[:, :: self.pixel_stride], templates.flatten(1)[:, :: self.pixel_stride]
        )
        ranks = fits[:, COST].view(positions.shape)
        if self.significance is not None:
            scores, _ = self.significance.score_matches(patches, apply_fits(templates, fits), subpixel=False)
            ranks = self.significance.rerank_costs(ranks, scores.view(positions.shape))

        best = self.residual.batch, ranks.argmin(1)
        positions, members, fits = positions[best], members[best], fits.view(*ranks.shape, 3)[best]
        if self.pixel_stride > 1:
            patches, templates = (rows.view(*ranks.shape, -1)[best] for rows in (patches, templates))
            fits = self.cost.fit_pairs(patches, templates)
        return Placements(positions=positions, template_indices=self.size_class.indices[members], fits=fits)

    def update_window(self, positions: Tensor) -> None:
        """Score again the positions that overlap the changed window at one of `(B,)` positions in each image."""
        self._update_maps(changed_size=self.residual.window_size, changed_positions=positions)

    def keep_images(self, rows: Tensor) -> None:
        """Drop every image whose index is not in `rows`."""
        self.maps = ScoreMaps(keys=self.maps.keys[rows], template_indices=self.maps.template_indices[rows])

    def _update_maps(self, *, changed_size: tuple[int, int], changed_positions: Tensor | None) -> None:
        update_score_maps(
            self.maps,
            self.residual.pixels,
            self.size_class.filters,
            image_size=self.residual.image_size,
            changed_size=changed_size,
            changed_positions=changed_positions,
        )


def _count_candidates(size_class: SizeClass, image_size: tuple[int, int], config: PursuitConfig) -> int:
    """The number of positions that each feature set proposes. A template fits inside the image at that many."""
    height, width = image_size
    position_count = max((height - group.size[0] + 1) * (width - group.size[1] + 1) for group in size_class.groups)
    affordable_count = config.candidate_pixel_budget // size_class.min_opaque_count
    count = max(min(int(config.candidate_fraction * position_count), affordable_count), config.min_candidate_count)
    return min(count, config.max_candidate_count, position_count)
