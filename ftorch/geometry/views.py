"""The viewpoints from which objects are rendered."""

import math

import torch
from torch import Tensor

from ftorch.core.checks import check_choice

VIEW_PRESETS = ("ground", "table", "sphere", "paper")
DEPTH_MAP_SPAN = 2.5
"""The side of a view's stored depth map, in radii of the mesh: the object and a margin."""


def sample_viewpoints(views: str) -> tuple[Tensor, Tensor]:
    """A preset's `(D, 2)` directions (azimuth, elevation) and `(R,)` rolls, in radians.

    Its views are every direction at every roll, with the roll varying fastest.

    >>> directions, rolls = sample_viewpoints("paper")
    >>> len(directions), len(rolls)
    (360, 5)
    """
    check_choice(views, "views", VIEW_PRESETS)
    if views == "paper":
        directions, rolls = _make_rings(5, [0, 4, 8, 12, 16]), [-4, -2, 0, 2, 4]
    elif views == "ground":
        directions, rolls = _make_rings(5, [0, 5, 10, 16, 24]), [-4, 0, 4]
    elif views == "table":
        directions, rolls = _make_spiral(160, min_height=0), list(range(-45, 46, 15))
    else:
        directions, rolls = _make_spiral(200, min_height=-1), list(range(-180, 180, 18))
    return directions, torch.tensor(rolls, dtype=torch.float32).deg2rad()


def _make_rings(step: int, elevations: list[int]) -> Tensor:
    return torch.cartesian_prod(torch.arange(0, 360, step), torch.tensor(elevations)).float().deg2rad()


def _make_spiral(count: int, *, min_height: float) -> Tensor:
    """Evenly spread directions on the unit sphere, from height `min_height` to the pole."""
    steps = torch.arange(count, dtype=torch.float64)
    heights = min_height + (1 - min_height) * (steps + 0.5) / count
    return torch.stack([steps * math.pi * (3 - math.sqrt(5)) % math.tau, heights.asin()], -1).float()
