"""Nearest neighbors of a few points of a cloud, at a cost that does not grow with the cloud's size."""

import numpy as np
from numpy.typing import NDArray

from ftorch.geometry.rasters import subsample

MIN_POINT_COUNT = 500
_PROBE_COUNT = 768


def sample_neighborhoods(points: NDArray, neighbor_count: int, *, tree_size: int) -> NDArray[np.float64]:
    """Sample points with their nearest neighbors.

    Args:
        points: `(N, 3)`, finite, with N at least `MIN_POINT_COUNT`.
        neighbor_count: K.
        tree_size: About how many points to search. A larger cloud is cut to a few slabs, which keep their density.

    Returns:
        `(P, 1 + K, 3)`: each sampled point, and then its neighbors in order of distance.
    """
    from scipy.spatial import KDTree

    if len(points) > tree_size:
        coordinate = points[:, 0] + 0.7 * points[:, 1]
        with np.errstate(all="ignore"):
            phase = coordinate / (np.subtract(*np.quantile(subsample(coordinate), [0.75, 0.25])) / 2)
            slabs = points[phase - np.floor(phase) < max(tree_size / len(points), 0.05)]
        points = slabs if len(slabs) >= MIN_POINT_COUNT else points
    points = points.astype(np.float64)
    probes = np.random.default_rng(0).choice(points, min(len(points), _PROBE_COUNT), replace=False)
    return points[KDTree(points, balanced_tree=False, compact_nodes=False).query(probes, k=1 + neighbor_count)[1]]
