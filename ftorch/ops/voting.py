"""Geometric hashing of oriented point pairs.

Drost, Ulrich, Navab and Ilic, "Model globally, match locally: efficient and robust 3D object recognition", CVPR 2010.
A reference point's accumulator has one cell for each rotation about its normal and each model point, numbered
`angle_bin * MODEL_POINT_COUNT + model_point`. Buckets have a fixed capacity, so that every shape is static and the
many pairs that lie in one plane cannot flood the vote.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.ops.backend import should_use_triton
from ftorch.ops.groups import compute_group_ranks
from ftorch.ops.registry import register_op

MODEL_POINT_COUNT = 512  # the last one pads buckets
ANGLE_BIN_COUNT = 32
BUCKET_CAPACITY = 32
DISTANCE_BIN_COUNT = 16
FEATURE_ANGLE_BIN_COUNT = 13  # centered on multiples of 15 degrees, which machined parts favor
INVALID_KEY = DISTANCE_BIN_COUNT * FEATURE_ANGLE_BIN_COUNT**3

_CELL_COUNT = ANGLE_BIN_COUNT * MODEL_POINT_COUNT
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 64, 4096  # reference points


def hash_point_pairs(offsets: Tensor, normals: Tensor, distance_step: float) -> tuple[Tensor, Tensor]:
    """Quantize the point pair feature: the distance, and the three angles between the two normals and the offset.

    Args:
        offsets: `(R, 3, P)` from each reference point to its partners, in a frame whose z is the reference's normal.
        normals: `(R, 3, P)` the partners' unit normals in that frame.
        distance_step: The width of a distance bin, in the units of `offsets`.

    Returns:
        `(R, P)` int32 keys, `INVALID_KEY` for a pair that is too close, too far or NaN; and `(R, P)` int16 bins of
        each offset's angle about z.

    >>> hash_point_pairs(torch.tensor([[[0.0], [2], [0]]]), torch.tensor([[[0.0], [0], [1]]]), 1.0)
    (tensor([[3289]], dtype=torch.int32), tensor([[8]], dtype=torch.int16))
    """
    distances = offsets.square().sum(1).sqrt_()
    distance_bins = (distances / distance_step).floor_().sub_(1)
    keys = distance_bins.clone()
    for cosines in (offsets[:, 2] / distances, (offsets * normals).sum(1).div_(distances), normals[:, 2].clone()):
        angle_bins = cosines.clamp_(-1, 1).acos_().mul_((FEATURE_ANGLE_BIN_COUNT - 1) / math.pi).round_()
        keys = angle_bins.add_(keys, alpha=FEATURE_ANGLE_BIN_COUNT)
    keys = keys.where((distance_bins >= 0) & (distance_bins < DISTANCE_BIN_COUNT), math.nan).nan_to_num_(INVALID_KEY)
    angles = torch.atan2(offsets[:, 1], offsets[:, 0]).nan_to_num_().mul_(ANGLE_BIN_COUNT / math.tau).round_()
    return keys.int(), angles.short() & (ANGLE_BIN_COUNT - 1)


def build_hash_table(keys: Tensor, angle_bins: Tensor) -> Tensor:
    """Collect a model's pairs in buckets. A full bucket keeps a fixed pseudo-random subset.

    Args:
        keys: `(M, P)` from `hash_point_pairs`, with `M < MODEL_POINT_COUNT`.
        angle_bins: `(M, P)` from `hash_point_pairs`.

    Returns:
        `(INVALID_KEY + 1, BUCKET_CAPACITY)` int16: the cell that each pair votes for when the scene's angle bin is 0.
    """
    model_points = torch.arange(len(keys), device=keys.device)[:, None]
    cells = (-angle_bins.long() % ANGLE_BIN_COUNT) * MODEL_POINT_COUNT + model_points
    entries = (keys.long() * _CELL_COUNT + cells)[keys != INVALID_KEY].unique()
    entry_keys = entries // _CELL_COUNT
    slots = compute_group_ranks(entry_keys, entries * 2654435761 % 4294967291)
    table = keys.new_full((INVALID_KEY + 1, BUCKET_CAPACITY), MODEL_POINT_COUNT - 1, dtype=torch.int16)
    fits = slots < BUCKET_CAPACITY
    table[entry_keys[fits], slots[fits]] = (entries[fits] % _CELL_COUNT).short()
    return table


def _vote_point_pairs(table: Tensor, keys: Tensor, angle_bins: Tensor, peak_count: int) -> Tensor:
    """Accumulate each reference point's votes, and return the best cell of each of its best model points.

    Args:
        table: From `build_hash_table`.
        keys: `(R, P)` the scene's, from `hash_point_pairs`.
        angle_bins: `(R, P)` the scene's.
        peak_count: The number of model points to return.

    Returns:
        `(3, R, peak_count)` long: the vote counts in descending order, the model points, and the angle bins. Ties go
        to the lowest model point and then the lowest angle bin. Where the count is 0, so are the other two.
    """
    if not keys.numel():
        return keys.new_zeros(3, len(keys), peak_count, dtype=torch.long)
    if should_use_triton(keys):
        from ftorch.kernels import voting as kernels

        chunks = zip(keys.split(_GPU_CHUNK_SIZE), angle_bins.split(_GPU_CHUNK_SIZE), strict=True)
        peaks = [
            kernels.vote_point_pairs(table, *chunk, peak_count, MODEL_POINT_COUNT, ANGLE_BIN_COUNT) for chunk in chunks
        ]
    else:
        chunk_size = _CPU_CHUNK_SIZE if keys.is_cpu else _GPU_CHUNK_SIZE
        chunks = zip(keys.split(chunk_size), angle_bins.split(chunk_size), strict=True)
        peaks = [_find_peaks(_accumulate_votes(table, *chunk), peak_count) for chunk in chunks]
    result = torch.cat(peaks, 1)
    return result * (result[0] > 0)


def _accumulate_votes(table: Tensor, keys: Tensor, angle_bins: Tensor) -> Tensor:
    """`(R, ANGLE_BIN_COUNT, MODEL_POINT_COUNT)` vote counts."""
    pairs, cell_count = (keys != INVALID_KEY).flatten().nonzero()[:, 0], len(keys) * _CELL_COUNT
    cells = table.index_select(0, keys.take(pairs)).add_(angle_bins.take(pairs)[:, None] * MODEL_POINT_COUNT)
    cells = cells.bitwise_and_(_CELL_COUNT - 1).long().add_(pairs[:, None] // keys.shape[1] * _CELL_COUNT).flatten()
    # A pair votes for a cell at most once. Only the padding point's count, which is ignored, can overflow.
    votes = table.new_zeros(cell_count, dtype=torch.uint8 if keys.shape[1] < 256 else torch.int16)
    votes.scatter_add_(0, cells, votes.new_ones(1).expand(len(cells)))
    return votes.view(len(keys), ANGLE_BIN_COUNT, MODEL_POINT_COUNT)


def _find_peaks(votes: Tensor, peak_count: int) -> Tensor:
    point_votes = pad(votes.amax(1)[:, :-1].int(), (0, 1))
    tie_breakers = torch.arange(MODEL_POINT_COUNT, dtype=torch.int32, device=votes.device)
    model_points = (point_votes * MODEL_POINT_COUNT - tie_breakers).topk(peak_count).indices
    angle_bins = votes.gather(2, model_points[:, None].expand(-1, ANGLE_BIN_COUNT, -1)).argmax(1)
    return torch.stack([point_votes.gather(1, model_points).long(), model_points, angle_bins])


vote_point_pairs = register_op(
    "vote_point_pairs",
    _vote_point_pairs,
    lambda table, keys, angle_bins, peak_count: keys.new_empty(3, keys.shape[0], peak_count, dtype=torch.long),
)
