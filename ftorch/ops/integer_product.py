"""Exact products of int8 matrices, with the fastest instructions that the processor has."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def make_int8_matmul(weights: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from `(M, K)` int8 counts, none negative, to their `(M, T)` int32 products with `(T, K)` weights.

    >>> make_int8_matmul(torch.tensor([[1, -2]], dtype=torch.int8))(torch.tensor([[3, 4]], dtype=torch.int8))
    tensor([[-5]], dtype=torch.int32)
    """
    # On other processors `_int_mm` is 25 times slower than float32. The strides of a lone column are ambiguous.
    if multiplies_column_major(weights) and weights.shape[1] > 1:
        return lambda counts: (
            torch._int_mm(counts, weights.T) if counts.is_contiguous() else torch._int_mm(weights, counts.T).T
        )
    # AVX2 adds pairs of terms in int16, which counts below 128 cannot overflow.
    if weights.is_cpu and _supports_instructions("avx2"):
        packed = torch.ops.onednn.qlinear_prepack(weights, None)
        scale, zero = weights.new_ones(1, dtype=torch.float32), weights.new_zeros(1, dtype=torch.long)
        unscaled: tuple = 1.0, 0, packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], ""
        return lambda counts: torch.ops.onednn.qlinear_pointwise(counts.view(torch.uint8), *unscaled).int()
    columns = weights.float().T  # float32 holds these sums exactly
    return torch.autocast(weights.device.type, enabled=False)(lambda counts: (counts.float() @ columns).int())


def multiplies_column_major(counts: Tensor) -> bool:
    """Whether `make_int8_matmul` takes transposed counts on their device without copying them."""
    return counts.is_cpu and _supports_instructions("avx512_vnni")


def sum_rows(terms: Tensor) -> Tensor:
    """The `(M,)` int32 sums of `(M, K)` int8 terms."""
    if terms.is_cpu and _supports_instructions("avx512_vnni"):
        return torch._int_mm(terms, terms.new_ones(1, terms.shape[1]).T)[:, 0]
    return terms.float().sum(1).int()


@cache
def _supports_instructions(instructions: str) -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get(instructions))
