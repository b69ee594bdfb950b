"""The one place that chooses between an op's reference implementation and its Triton kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["torch", "triton"]

_forced_backend: ContextVar[Backend | None] = ContextVar("backend", default=None)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Run the ops inside the block on one backend, whatever the device, to compare or time the two.

    Triton on CPU tensors needs `TRITON_INTERPRET=1`. Inputs that a kernel does not take, such as float64, still run
    in torch.
    """
    token = _forced_backend.set(backend)
    try:
        yield
    finally:
        _forced_backend.reset(token)


def should_use_triton(tensor: Tensor) -> bool:
    """Whether an op on `tensor` should launch its kernel. Call it inside the op, which `torch.compile` skips."""
    if forced := _forced_backend.get():
        return forced == "triton"
    return tensor.is_cuda and _supports_triton(tensor.device)


def should_use_float32_kernel(tensor: Tensor) -> bool:
    """`should_use_triton`, for a kernel that takes only float32 and needs at least one element."""
    return tensor.dtype == torch.float32 and tensor.numel() > 0 and should_use_triton(tensor)


@cache
def _supports_triton(device: torch.device) -> bool:
    # Triton has no Windows build, and its int8 products need Ampere or later.
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)
