"""Top-k selection that breaks ties the same way on every device."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from ftorch.ops.registry import register_op

_BLOCK_SIZE = 8
_MAX_SORTED_LENGTH = 1 << 16  # on a GPU, where one sort is faster than the launches of a selection


def stable_topk(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest scores along the last axis, best first. Ties go to the lowest index.

    >>> stable_topk(torch.tensor([-1.0, 3.0, 2.0, 3.0, -2.0]), 4)
    tensor([1, 3, 2, 0])
    """
    return _stable_topk_op(scores.detach(), count)


def _stable_topk(scores: Tensor, count: int) -> Tensor:
    length = scores.shape[-1]
    if not scores.is_cpu and length <= _MAX_SORTED_LENGTH:
        return scores.float().argsort(descending=True, stable=True)[..., :count].contiguous()
    if not scores.numel() or length <= 4 * _BLOCK_SIZE * max(1, count):
        return _topk_by_keys(scores, count)
    # The best lie in the blocks with the best maxima, and maxima cost far less than a selection.
    maxima = max_pool1d(scores.reshape(-1, 1, length), _BLOCK_SIZE, ceil_mode=True).view(*scores.shape[:-1], -1)
    blocks = _stable_topk(maxima, count).sort().values
    candidates = (blocks[..., None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device=scores.device)).flatten(-2)
    shortlist = scores.gather(-1, candidates.clamp(max=length - 1)).masked_fill_(candidates >= length, -torch.inf)
    return candidates.gather(-1, _topk_by_keys(shortlist, count))


def _topk_by_keys(scores: Tensor, count: int) -> Tensor:
    """`topk` breaks ties arbitrarily, so give it integers that order by score and then by descending index."""
    bits = scores.float().view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = torch.arange(0, -scores.shape[-1], -1, device=scores.device).add(ordered, alpha=1 << 32)
    return keys.topk(min(count, scores.shape[-1])).indices.contiguous()


_stable_topk_op = register_op(
    "stable_topk",
    _stable_topk,
    lambda scores, count: scores.new_empty(*scores.shape[:-1], min(count, scores.shape[-1]), dtype=torch.long),
)
