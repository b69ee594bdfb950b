"""Timing, memory and tables, shared by every benchmark."""

import argparse
import ctypes
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftorch.ops import use_backend


@dataclass(frozen=True)
class Timing:
    """The cost of one call."""

    first_ms: float
    warm_ms: float
    peak_mb: float


@dataclass(frozen=True)
class Row:
    """The timing of one workload, and that of its peer if it has one."""

    work: str
    ours: Timing
    peer: str = ""
    theirs: Timing | None = None


class OpRecorder(TorchDispatchMode):
    """Keeps the first call of each `ftorch::` op in `calls`, as `name: (op, args)`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, tuple[Callable, tuple]] = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ftorch":
            self.calls.setdefault(op.overloadpacket.__name__, (op, args))
        return op(*args, **(kwargs or {}))


def measure_call(call: Callable[[], object], device: torch.device, *, seconds: float = 1.0) -> Timing:
    """Time the first call, then the median of as many more as fit in `seconds`.

    The peak is the most memory that any of these calls adds: PyTorch's allocations on a GPU, and the resident set on a
    CPU. It is NaN for a call that works in a child process.
    """
    initial_bytes = _reset_peak_bytes(device)
    first_ms = _time_call(call, device)
    child_seconds = os.times().children_user
    warm_ms = [_time_call(call, device)]
    while sum(warm_ms) < 1000 * seconds and len(warm_ms) < 200:
        warm_ms.append(_time_call(call, device))
    peak_mb = max(0, _get_peak_bytes(device) - initial_bytes) / 2**20
    return Timing(
        first_ms, statistics.median(warm_ms), peak_mb if os.times().children_user == child_seconds else math.nan
    )


def call_without_kernels(call: Callable[[], object]) -> object:
    """Call with each kernel replaced by its reference implementation."""
    with use_backend("torch"):
        return call()


def parse_arguments(description: str | None, *, tasks: list[str] | None = None) -> argparse.Namespace:
    """The options of every benchmark."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--data", type=Path, help="a directory of the public data sets named in docs/accuracy.md")
    parser.add_argument("--quick", action="store_true", help="skip the largest inputs")
    if tasks:
        parser.add_argument("--tasks", nargs="+", choices=tasks, help="run only these benchmarks")
        parser.add_argument("--print-only", action="store_true", help="do not update docs/performance.md")
    return parser.parse_args()


def format_table(rows: Iterable[Row]) -> str:
    """Rows as a Markdown table."""
    lines = ["| Work | Warm ms | First ms | Peak MB | Peer | Peer ms | Speed-up |", "|---|--:|--:|--:|---|--:|--:|"]
    for row in rows:
        peak = "" if math.isnan(row.ours.peak_mb) else f"{row.ours.peak_mb:,.1f}"
        ours = f"{row.ours.warm_ms:,.1f} | {row.ours.first_ms:,.0f} | {peak}"
        theirs = f"{row.theirs.warm_ms:,.1f} | {row.theirs.warm_ms / row.ours.warm_ms:.3g}x" if row.theirs else " | "
        lines.append(f"| {row.work} | {ours} | {row.peer} | {theirs} |")
    return "\n".join(lines)


def _time_call(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - start)


def _reset_peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        # Freed memory stays resident, and a call that reuses it would seem to need none.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _get_peak_bytes(device)


def _get_peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
