"""Alignment of a pattern's pose hypotheses with the image's edges."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.patterns import Pattern
from ftorch.features.recognition.sampling import ImageMaps
from ftorch.ops.contour_alignment import Correspondences, find_correspondences, update_poses


def align_poses(
    maps: ImageMaps, pattern: Pattern, poses: Tensor, *, point_count: int, radii: Sequence[float], config: MatcherConfig
) -> tuple[Tensor, Correspondences]:
    """Refine `(K, 4)` poses with the first `point_count` points, once for each radius. Return their edges too."""
    points, normals, is_signed = (
        column[:point_count] for column in (pattern.points, pattern.normals, pattern.is_signed)
    )
    arguments = maps.gradients, maps.directions, points, normals, is_signed
    find_edges = partial(
        find_correspondences, *arguments, gradient_noise=config.gradient_noise, sigma=config.direction_sigma
    )
    for radius in radii:
        poses = update_poses(
            poses, points, find_edges(poses, radius=radius), radius=radius, rim_radius=pattern.diameter / 2
        )
    return poses, find_edges(poses, radius=config.search_radius)
