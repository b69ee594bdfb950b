"""Counts the operators and host synchronizations that a call would issue on a GPU. It needs no GPU."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.jit import KernelInterface

# These return a Python value, or a tensor whose shape depends on the data.
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING_OPERATORS = {"index", "index_put", "index_put_"}


@dataclass
class OperatorCounts:
    """Calls by operator name, and synchronizations by the name of the operator and its caller."""

    operators: Counter = field(default_factory=Counter)
    synchronizations: Counter = field(default_factory=Counter)

    @property
    def operator_count(self):
        return self.operators.total()

    @property
    def synchronization_count(self):
        return self.synchronizations.total()


@contextmanager
def count_operators(*, expand_custom_ops=True):
    """Yield the `OperatorCounts` of the block: every operator that is not a view, and one for each Triton launch.

    Enter `use_backend("triton")` or `record_launches()` first to count the GPU path. With `expand_custom_ops=False`,
    each `ftorch::` op counts as one and its body is not inspected, which suits inputs too large for the interpreter.
    """
    counts = OperatorCounts()
    get_launcher = KernelInterface.__getitem__

    def get_counting_launcher(kernel, grid):
        def launch(*args, **kwargs):
            counts.operators[kernel.fn.__name__] += 1
            with _disable_current_modes():  # the interpreter copies its arguments
                return get_launcher(kernel, grid)(*args, **kwargs)

        return launch

    def patch_host_copy(name):
        method = getattr(torch.Tensor, name)

        def copy_to_host(tensor, *args, **kwargs):
            if torch._C._len_torch_dispatch_stack():  # empty inside a launch or an unexpanded op
                counts.synchronizations[f"{name} in {_find_caller()}"] += 1
            return method(tensor, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, copy_to_host)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", get_counting_launcher))
        for name in ("tolist", "cpu"):  # on CPU tensors, these do not reach the dispatcher
            stack.enter_context(patch_host_copy(name))
        stack.enter_context(_CountingMode(counts, expand_custom_ops))
        yield counts


class _CountingMode(TorchDispatchMode):
    def __init__(self, counts, expand_custom_ops):
        super().__init__()
        self.counts, self.expand_custom_ops = counts, expand_custom_ops

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        expand = op.namespace == "ftorch" and self.expand_custom_ops
        key = DispatchKey.CompositeExplicitAutograd if expand else DispatchKey.CompositeImplicitAutograd
        if op.has_kernel_for_dispatch_key(key):
            with self:
                return op._op_dk(key, *args, **kwargs)
        if not (op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"):
            self.counts.operators[name] += 1
        if _is_synchronizing(op, name, args, kwargs):
            self.counts.synchronizations[f"{name} in {_find_caller()}"] += 1
        return op(*args, **kwargs)


def _is_synchronizing(op, name, args, kwargs):
    if name in INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "lift_fresh":  # `torch.tensor(list, device="cuda")` is a blocking copy
        return args[0].ndim > 0
    return not SYNCHRONIZING_TAGS.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _find_caller():
    frame = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("ftorch"):
        frame = frame.f_back
    return "the test" if frame is None else f"{frame.f_globals['__name__']}:{frame.f_lineno}"
