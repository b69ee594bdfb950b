"""Launches of kernels that take records, which they read as named tuples."""

from collections import namedtuple
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ftorch.core.records import Records

ELEMENT_BLOCK = 256


def launch(kernel: Any, program_count: int, device: torch.device, *args: object, **options: object) -> None:
    """Run `program_count` programs. Tensors become contiguous, so outputs must already be."""
    if program_count:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel[(program_count,)](*map(_pack_argument, args), **options)


def launch_elementwise(kernel: Any, element_count: int, device: torch.device, *args: object, **options: object) -> None:
    """Run a kernel whose programs each handle `BLOCK` elements, and whose last variable is `element_count`."""
    program_count = triton.cdiv(element_count, ELEMENT_BLOCK)
    launch(kernel, program_count, device, *args, element_count, BLOCK=ELEMENT_BLOCK, num_warps=8, **options)


def pack_record(record: Any, **extra_fields: object) -> tuple:
    """A dataclass or named tuple as a named tuple of tensors and numbers.

    Triton compiles a variant for an integer in a tuple that is 1 or a multiple of 16, so none may vary with the input.
    """
    if isinstance(record, Records):
        values: dict[str, Any] = record.columns()
    elif is_dataclass(record):
        values = {field.name: getattr(record, field.name) for field in fields(record)}
    else:
        values = record._asdict()
    values |= extra_fields
    return _make_tuple_type(tuple(values))(*map(_pack_argument, values.values()))


def _pack_argument(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.contiguous()
    if isinstance(value, bool):
        return float(value)
    if hasattr(value, "to_kernel_argument"):
        return value.to_kernel_argument()
    return pack_record(value) if is_dataclass(value) or hasattr(value, "_fields") else value


@cache
def _make_tuple_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Record", names)
