"""Registration of ops with PyTorch, so that `torch.compile` treats each as one opaque call."""

from collections.abc import Callable

import torch

IMPLEMENTATIONS: dict[str, Callable] = {}  # by name, for a benchmark to compile what an op hides


def register_op[Op: Callable](name: str, function: Op, fake: Callable, *, schema: str | None = None) -> Op:
    """Make a type-annotated function the op `ftorch::name`, which has no gradient; `fake` gives its outputs' shapes.

    `torch.library.custom_op` does the same, but its first call spends seconds importing the compiler. A `schema`
    replaces the annotations.
    """
    IMPLEMENTATIONS[name] = function
    torch.library.define(f"ftorch::{name}", schema or torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"ftorch::{name}", "default", function)
    torch.library.register_fake(f"ftorch::{name}", fake)
    return getattr(torch.ops.ftorch, name).default
