"""Keeps the float32 precision that geometry needs, whatever the surrounding pipeline has set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn


class FixedDtypeModule(nn.Module):
    """Moves between devices like any module, but keeps its tensors' dtypes through `.half()` and `.double()`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_tensor(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_tensor, recurse)


@contextmanager
def disable_mixed_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast on `device`, and TF32 and bfloat16 in float32 matrix products, inside the block."""
    with (
        nullcontext() if torch.compiler.is_compiling() else _use_ieee_matmul(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def disable_tf32_convolutions() -> Iterator[None]:
    """cuDNN convolves float32 in TF32 by default, which makes results depend on the device and the batch size."""
    if torch.compiler.is_compiling():  # a graph cannot hold the setting
        yield
        return
    backend: Any = torch.backends.cudnn
    precision, backend.conv.fp32_precision = backend.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        backend.conv.fp32_precision = precision


@contextmanager
def _use_ieee_matmul() -> Iterator[None]:
    """PyTorch has a global and a per-backend setting, and raises if they disagree: change and restore both."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = {library.matmul: library.matmul.fp32_precision for library in libraries}
    if not {"tf32", "bf16"}.intersection(backends.values()):
        yield
        return
    try:
        global_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # only the per-backend setting is in use
        global_precision = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(global_precision)
        for backend, precision in backends.items():
            backend.fp32_precision = precision
