"""Pose hypotheses from edge elements, for patterns that show too few keypoints.

This is the generalized Hough transform (Ballard, 1981) in its gather form, so that each contour point casts at most
one vote for a pose, however many edges crowd around it.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ftorch.core.precision import FixedDtypeModule
from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.sampling import Edgels
from ftorch.ops.filters import box_mean, find_peaks, max_filter
from ftorch.ops.levels import Levels
from ftorch.ops.similarity import make_poses, rotate_vectors, transform_points
from ftorch.ops.sparse_correlation import max_sparse_correlation
from ftorch.ops.topk import stable_topk

_SECTOR_SIZE = 4  # rotations of which only the best is kept at each position
_MIN_ANGLE_COUNT = 32  # half a step must stay well within an orientation bin
_CHANCE_WINDOW = 9  # cells over which the vote that clutter gives by chance is averaged


class EdgeVoter(FixedDtypeModule):
    """The cell and orientation bin of a pattern's contour points at each rotation.

    Args:
        points: `(M, 2)` relative to the pattern's center.
        normals: `(M, 2)` unit vectors.
        diameter: The pattern's, in pixels.
        config: The tuned values.
    """

    def __init__(self, points: Tensor, normals: Tensor, diameter: float, config: MatcherConfig) -> None:
        super().__init__()
        self.cell_size, self.config = max(config.min_cell_size, diameter / config.cells_per_diameter), config
        self.radius = math.ceil(diameter / self.cell_size / 2)
        self.steps_per_radian = diameter / 2 / self.cell_size / config.max_rim_step
        angle_count = _SECTOR_SIZE * math.ceil(max(_MIN_ANGLE_COUNT, math.tau * self.steps_per_radian) / _SECTOR_SIZE)
        self.angles = nn.Buffer(torch.arange(angle_count, device=points.device) * (math.tau / angle_count))
        poses = make_poses(self.angles, 1 / self.cell_size, points.new_zeros(angle_count, 2))
        x, y = (transform_points(poses, points).round().int() + self.radius).clamp(0, 2 * self.radius).unbind(2)
        orientations = _quantize_orientations(rotate_vectors(poses, normals), config).int()
        self.taps = nn.Buffer((y * (2 * self.radius + 1) + x) * config.orientation_bins + orientations)
        self.tap_positions = nn.Buffer(torch.stack([orientations, y, x]).long())

    def forward(
        self, edgels: Edgels, size: torch.Size, scale_range: tuple[float, float], count: int
    ) -> tuple[Tensor, Tensor]:
        """The `(K, 4)` poses of up to `count` peaks at each scale in one image, and their `(K,)` votes."""
        low, high = scale_range
        step_count = max(1, round(math.log(high / low) * self.steps_per_radian * self.config.scale_step_ratio))
        scales = [low * (high / low) ** ((step + 0.5) / step_count) for step in range(step_count)]
        poses, votes = zip(*(self._vote_at_scale(edgels, size, scale, count) for scale in scales), strict=True)
        return torch.cat(poses), torch.cat(votes)

    def _vote_at_scale(self, edgels: Edgels, size: torch.Size, scale: float, count: int) -> tuple[Tensor, Tensor]:
        cell_size = self.cell_size * scale
        maps = F.pad(_rasterize_edgels(edgels, size, cell_size, self.config), (self.radius,) * 4)
        # Each sector of rotations has its own peaks: a nearly symmetric pattern has several at one position.
        taps = self.taps.unflatten(0, (-1, _SECTOR_SIZE))
        weights = maps.new_full(taps.shape, 1 / taps.shape[2])
        votes = max_sparse_correlation(Levels.from_images([maps[None]]), taps, weights, 2 * self.radius + 1).split()[0][
            0
        ]
        peaks = votes.masked_fill_(~find_peaks(votes), -torch.inf).flatten()
        indices, (height, width) = stable_topk(peaks, count), votes.shape[1:]
        sectors, y, x = indices // (height * width), indices // width % height, indices % width
        # The votes of the sector's rotations and of its two neighbors, which win if the peak is another sector's.
        rotations = sectors[:, None] * _SECTOR_SIZE + torch.arange(-1, _SECTOR_SIZE + 1, device=indices.device)
        rotations %= len(self.angles)
        channels, rows, columns = self.tap_positions
        offsets = (channels * maps.shape[1] + rows) * maps.shape[2] + columns
        best = maps.take(offsets[rotations] + (y * maps.shape[2] + x)[:, None, None]).sum(2).argmax(1)
        angles = self.angles[rotations.gather(1, best[:, None])[:, 0]]
        poses = make_poses(angles, scale, torch.stack([x, y], 1).to(votes) * cell_size)
        return poses, peaks[indices].masked_fill_((best == 0) | (best > _SECTOR_SIZE), -torch.inf)


def _quantize_orientations(normals: Tensor, config: MatcherConfig) -> Tensor:
    angles = normals[..., 1].atan2(normals[..., 0])
    return (angles * (config.orientation_bins / math.pi)).round().long() % config.orientation_bins


def _rasterize_edgels(edgels: Edgels, size: torch.Size, cell_size: float, config: MatcherConfig) -> Tensor:
    """The `(orientation_bins, h, w)` vote of each cell for each orientation, minus the vote expected by chance."""
    height, width = (round((side - 1) / cell_size) + 1 for side in size)
    x, y = (edgels.points / cell_size).round().long().unbind(1)
    cells = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    indices = _quantize_orientations(edgels.normals, config) * (height * width) + cells
    maps = edgels.points.new_zeros(config.orientation_bins * height * width)
    maps = maps.scatter_reduce_(0, indices, edgels.magnitudes / (edgels.magnitudes + config.half_vote_gradient), "amax")
    maps = maps.view(-1, height, width)
    maps = maps.maximum(config.neighbor_vote * max_filter(maps))
    maps = maps.maximum(config.neighbor_vote * maps.roll(1, 0).maximum(maps.roll(-1, 0)))
    return maps - config.chance_weight * box_mean(maps, _CHANCE_WINDOW)
