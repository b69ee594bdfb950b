"""The pruning of one image's poses of one label in one program, in four phases over a scratch buffer."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import INF, square
from ftorch.kernels.launch import launch
from ftorch.kernels.vectors import add_scaled_vector, apply, dot, load_pose, load_rows, multiply, store

if TYPE_CHECKING:
    from ftorch.ops.detection.pruning import PoseSlots, PruningConfig

_BLOCK = 64
# The scratch buffer's rows: nine for the axes, and then these.
_CENTROID, _IS_DISTINCT, _SCORE, _KEY, _ROW_COUNT = (tl.constexpr(row) for row in (9, 12, 13, 14, 15))


def prune_poses(
    slots: "PoseSlots", shortlist: Tensor, moments: Tensor, radii: Tensor, config: "PruningConfig", pruned: "PoseSlots",
    max_crowding_distance: float, always_kept_count: int,
) -> None:  # fmt: skip
    """Fill `pruned` from the `(B, L, S)` best slots."""
    batch_size, label_count, length = shortlist.shape
    scratch = radii.new_empty(batch_size * label_count, _ROW_COUNT.value, length)
    launch(
        _prune_kernel, len(scratch), radii.device, slots, shortlist, moments, radii, scratch, pruned,
        float(config.min_score), float(config.min_distance), float(config.crowding_penalty), max_crowding_distance,
        always_kept_count, label_count, moments.shape[1], slots.scores.shape[2], length, pruned.scores.shape[2],
        BLOCK=_BLOCK, num_warps=16,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["always_kept_count", "label_count", "symmetry_count", "slot_count", "length", "kept_count"]
)
def _prune_kernel(
    slots: tl.tuple, shortlist: tl.tensor, moments: tl.tensor, radii: tl.tensor, scratch: tl.tensor, pruned: tl.tuple,
    min_score: float, min_distance: float, crowding_penalty: float, max_crowding_distance: float,
    always_kept_count: int, label_count: int, symmetry_count: int, slot_count: int, length: int, kept_count: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    shortlist, scratch, label = shortlist + group * length, scratch + group * _ROW_COUNT * length, group % label_count
    poses, radius = slots.poses + group * slot_count * 16, tl.load(radii + label)
    start = 0
    while start < length:
        rows = tl.minimum(start + tl.arange(0, BLOCK), length - 1)
        axes, centroid = _embed_poses(
            poses + tl.load(shortlist + rows) * 16, moments + label * symmetry_count * 16, symmetry_count
        )
        store(scratch + rows, length, axes[0] + axes[1] + axes[2] + centroid, None)
        start += BLOCK
    tl.debug_barrier()
    start = 0
    while start < length:
        rows = tl.minimum(start + tl.arange(0, BLOCK), length - 1)
        duplicate_counts = _count_earlier_neighbors(scratch, rows, length, min_distance * radius, 0)
        tl.store(scratch + _IS_DISTINCT * length + rows, (duplicate_counts == 0).to(tl.float32))
        start += BLOCK
    tl.debug_barrier()
    start = 0
    while start < length:
        rows = tl.minimum(start + tl.arange(0, BLOCK), length - 1)
        scores = tl.load(slots.scores + group * slot_count + tl.load(shortlist + rows))
        is_kept = (tl.load(scratch + _IS_DISTINCT * length + rows) > 0) & (
            (scores >= min_score) | (rows < always_kept_count)
        )
        neighbor_counts = _count_earlier_neighbors(scratch, rows, length, max_crowding_distance * radius, _CENTROID)
        scores = tl.where(is_kept & (scores == scores), scores, -INF)  # NaN would give two poses one rank
        store(scratch + _SCORE * length + rows, length, (scores, scores - crowding_penalty * neighbor_counts), None)
        start += BLOCK
    tl.debug_barrier()
    start = 0
    while start < length:
        rows = tl.minimum(start + tl.arange(0, BLOCK), length - 1)
        ranks, elements = _compute_ranks(scratch + _KEY * length, rows, length), tl.arange(0, 16)[None, :]
        targets, values = (
            group * kept_count + ranks,
            tl.load(poses + tl.load(shortlist + rows)[:, None] * 16 + elements),
        )
        tl.store(pruned.poses + targets[:, None] * 16 + elements, values, (ranks < kept_count)[:, None])
        tl.store(pruned.scores + targets, tl.load(scratch + _SCORE * length + rows), ranks < kept_count)
        start += BLOCK


@triton.jit
def _embed_poses(poses: tl.tensor, moments: tl.tensor, symmetry_count: tl.tensor) -> tuple:
    rotation, translation = load_pose(poses)
    max_alignment, best, symmetry = tl.full(poses.shape, -INF, tl.float32), tl.zeros(poses.shape, tl.int32), 0
    while symmetry < symmetry_count:
        columns = load_rows(moments + symmetry * 16, 1, 4)
        alignment = dot(rotation[0], columns[0]) + dot(rotation[1], columns[1]) + dot(rotation[2], columns[2])
        best = tl.where(alignment > max_alignment, symmetry, best)
        max_alignment = tl.where(alignment > max_alignment, alignment, max_alignment)
        symmetry += 1
    axes, centroid = load_pose(moments + best * 16)
    return multiply(rotation, axes), add_scaled_vector(translation, apply(rotation, centroid), 1.0)


@triton.jit
def _count_earlier_neighbors(
    scratch: tl.tensor, rows: tl.tensor, length: tl.tensor, max_distance: tl.tensor, first_dimension: tl.constexpr
) -> tl.tensor:
    """In all 12 dimensions; or from `_CENTROID` on, and then among the distinct poses only."""
    counts, start, end = tl.zeros(rows.shape, tl.float32), 0, tl.max(rows)
    while start < end:
        others = tl.minimum(start + tl.arange(0, rows.shape[0]), length - 1)
        squares = tl.zeros((rows.shape[0], rows.shape[0]), tl.float32)
        for dimension in range(first_dimension, 12):  # unrolled, it spills on Ampere
            values = scratch + dimension * length
            squares += square(tl.load(values + rows[:, None]) - tl.load(values + others[None, :]))
        is_counted = (squares < max_distance * max_distance) & (others[None, :] < rows[:, None])
        if first_dimension > 0:
            is_counted &= tl.load(scratch + _IS_DISTINCT * length + others[None, :]) > 0
        counts += tl.sum(is_counted.to(tl.float32), 1)
        start += rows.shape[0]
    return counts


@triton.jit
def _compute_ranks(keys: tl.tensor, rows: tl.tensor, length: tl.tensor) -> tl.tensor:
    """From 0 for the highest key. Ties go to the lowest index."""
    ranks, own, start = tl.zeros(rows.shape, tl.int32), tl.load(keys + rows[:, None]), 0
    while start < length:
        others = start + tl.arange(0, rows.shape[0])[None, :]
        other = tl.load(keys + others, others < length, -INF)
        ranks += tl.sum(((other > own) | ((other == own) & (others < rows[:, None]))).to(tl.int32), 1)
        start += rows.shape[0]
    return ranks
