"""Pose hypotheses by geometric hashing of keypoint pairs.

Two keypoints are the basis of a similarity transform. Their widths, and their directions relative to the line that
joins them, do not change under it and form the hash key. See Lamdan and Wolfson, "Geometric hashing: a general and
efficient model-based recognition scheme", ICCV 1988.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ftorch.core.precision import FixedDtypeModule
from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.keypoints import Keypoints
from ftorch.ops.similarity import compute_scales, make_poses, quantize_poses, transform_points
from ftorch.ops.topk import stable_topk

_CHUNK_SIZE = 256  # image keypoints whose pairs are looked up at once
_MAX_SIZE_RATIO = 1.6  # between a keypoint's size and the one that the pose predicts
_MIN_LEVEL_STEP = 0.25  # of the contrast; two levels of a reference that differ by less have no order
_MAX_LEVEL_ERROR = 0.5  # of the contrast; two such levels may differ by this in the image


class PairTable(FixedDtypeModule):
    """The hash table of a pattern's keypoint pairs, stored in order of their keys.

    Args:
        keypoints: The pattern's, relative to its center. `levels` are NaN where the background decides them.
        diameter: The pattern's, in pixels.
        config: The tuned values.
    """

    def __init__(self, keypoints: Keypoints, diameter: float, config: MatcherConfig) -> None:
        super().__init__()
        self.diameter, self.config = diameter, config
        pairs = ((keypoints.xy[:, None] - keypoints.xy).norm(dim=2) >= config.min_baseline * diameter).nonzero()
        # Each pair is stored in the two nearest bins along each axis, so that a lookup reads one bucket.
        shifts = torch.cartesian_prod(*[keypoints.xy.new_tensor([-0.5, 0.5])] * 4).view(16, 1, 2, 2)
        keys = _compute_keys(keypoints, pairs, config, bin_shifts=shifts)
        rows = torch.arange(len(pairs), device=keys.device).expand_as(keys)
        keys, rows = torch.stack([keys.flatten(), rows.flatten()]).unique(dim=1) if len(pairs) else (keys[0], rows[0])
        key_count = ((config.width_bins + 1) * config.angle_bins) ** 2
        self.bucket_starts = nn.Buffer(
            torch.searchsorted(keys.contiguous(), torch.arange(key_count + 1, device=keys.device))
        )
        pairs = pairs[rows]
        self.xy = nn.Buffer(keypoints.xy[pairs])
        self.sizes = nn.Buffer(keypoints.sizes[pairs])
        self.ray_counts = nn.Buffer(keypoints.ray_counts[pairs])
        self.level_steps = nn.Buffer(_compute_level_steps(keypoints, pairs))

    def forward(self, keypoints: Keypoints, scale_range: tuple[float, float], count: int) -> Tensor:
        """The `(K, 4)` mean poses of the `count` largest clusters of votes from one image's keypoints, sorted by y."""
        config = self.config
        if not len(self.xy) or not len(keypoints):
            return self.xy.new_zeros(0, 4)
        min_length, max_length = config.min_baseline * self.diameter * scale_range[0], self.diameter * scale_range[1]
        pair_chunks = _list_pairs(keypoints.xy, min_length=min_length, max_length=max_length)
        poses = torch.cat([self._look_up_poses(keypoints, pairs, scale_range) for pairs in pair_chunks])
        poses, vote_counts = _cluster_poses(poses, self.diameter)
        return poses[stable_topk(vote_counts.float(), count)]

    def _look_up_poses(self, keypoints: Keypoints, pairs: Tensor, scale_range: tuple[float, float]) -> Tensor:
        """One pose for each entry that has the key of one of `(P, 2)` pairs and agrees with its attributes."""
        keys = _compute_keys(keypoints, pairs, self.config)
        starts, counts = self.bucket_starts[keys], self.bucket_starts[keys + 1] - self.bucket_starts[keys]
        rows = torch.repeat_interleave(counts)
        entries = torch.arange(len(rows), device=rows.device) + (starts + counts - counts.cumsum(0))[rows]
        pairs = pairs[rows]
        poses = _solve_poses(self.xy[entries], keypoints.xy[pairs])
        scales = compute_scales(poses)
        is_consistent = (scales >= scale_range[0]) & (scales <= scale_range[1])
        is_consistent &= (keypoints.ray_counts[pairs] >= self.ray_counts[entries]).all(1)
        # Comparisons with NaN are false, so an attribute that a keypoint lacks rejects nothing.
        size_errors = (keypoints.sizes[pairs] / (self.sizes[entries] * scales[:, None])).log().abs()
        is_consistent &= ~(size_errors > math.log(_MAX_SIZE_RATIO)).any(1)
        expected, actual = self.level_steps[entries], _compute_level_steps(keypoints, pairs)
        is_consistent &= ~((expected.abs() > _MIN_LEVEL_STEP) & (expected * actual < 0))
        is_consistent &= ~((expected.abs() < _MIN_LEVEL_STEP / 4) & (actual.abs() > _MAX_LEVEL_ERROR))
        return poses[is_consistent]


def _compute_keys(
    keypoints: Keypoints, pairs: Tensor, config: MatcherConfig, bin_shifts: Tensor | None = None
) -> Tensor:
    """The `(P,)` keys of `(P, 2)` pairs; or `(S, P)` after `(S, 1, 2, 2)` shifts of each keypoint's two bins."""
    dx, dy = keypoints.xy[pairs].diff(dim=1).unbind(2)
    widths = keypoints.widths[pairs] * (config.width_bins / math.tau)
    angles = (keypoints.directions[pairs] - dy.atan2(dx)) * (config.angle_bins / math.tau)
    if bin_shifts is not None:
        widths, angles = widths + bin_shifts[..., 0], angles + bin_shifts[..., 1]
    width_bins = widths.clamp(0, config.width_bins - 1).nan_to_num(config.width_bins).long()  # blobs have their own bin
    first, second = (width_bins * config.angle_bins + angles.nan_to_num().floor().long() % config.angle_bins).unbind(-1)
    return first * (config.width_bins + 1) * config.angle_bins + second


def _compute_level_steps(keypoints: Keypoints, pairs: Tensor) -> Tensor:
    """The `(P,)` difference in level within each pair, relative to its contrast: invariant to gain and offset."""
    return keypoints.levels[pairs, 0].diff()[:, 0] / keypoints.contrasts[pairs].amax(1)


def _list_pairs(xy: Tensor, *, min_length: float, max_length: float) -> Iterator[Tensor]:
    """Chunks of the `(P, 2)` unordered pairs whose length is in range, among points that are sorted by y."""
    stops = torch.searchsorted(xy[:, 1].contiguous(), xy[:, 1] + max_length, right=True).tolist()
    for start in range(0, len(xy), _CHUNK_SIZE):
        first, second = xy[start : start + _CHUNK_SIZE], xy[start : max(stops[start : start + _CHUNK_SIZE])]
        lengths = (first[:, :1] - second[:, 0]).hypot(first[:, 1:] - second[:, 1])
        yield ((lengths >= min_length) & (lengths <= max_length)).triu(1).nonzero() + start


def _solve_poses(source: Tensor, target: Tensor) -> Tensor:
    """The `(P, 4)` poses that map `(P, 2, 2)` pairs of points onto others."""
    (source_x, source_y), (target_x, target_y) = source.diff(dim=1)[:, 0].T, target.diff(dim=1)[:, 0].T
    angles = target_y.atan2(target_x) - source_y.atan2(source_x)
    poses = make_poses(angles, target_x.hypot(target_y) / source_x.hypot(source_y), target[:, 0])
    return torch.cat([poses[:, :2], transform_points(poses, -source[:, :1])[:, 0]], 1)


def _cluster_poses(poses: Tensor, diameter: float) -> tuple[Tensor, Tensor]:
    """The mean pose and the vote count of each occupied bin. Across a bin, the rim moves by a tenth of the diameter."""
    keys = quantize_poses(poses, radius=diameter / 2, bin_size=diameter / 10)
    _, clusters, vote_counts = keys.unique(return_inverse=True, return_counts=True)
    sums = poses.new_zeros(len(vote_counts), 4).index_put_((clusters,), poses, accumulate=True)
    return sums / vote_counts[:, None], vote_counts
