"""Small constant tensors that are copied to a device once, since each copy makes the host wait."""

from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=256)
def make_constant(values: tuple, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The tensor of nested tuples of numbers. It is shared between callers, which must not modify it.

    >>> make_constant((1, 2), torch.device("cpu")) is make_constant((1, 2), torch.device("cpu"))
    True
    """
    with torch.inference_mode(False):  # autograd refuses a tensor that was made in inference mode
        return torch.tensor(values, dtype=dtype, device=device)
