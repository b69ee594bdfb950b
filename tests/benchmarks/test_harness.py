import importlib
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.harness import measure_call

CPU = torch.device("cpu")


def test_peak_memory_counts_memory_that_the_allocator_reuses():
    def allocate_16_mb():
        return [torch.ones(2**14) for _ in range(256)]

    peaks = [measure_call(allocate_16_mb, CPU, seconds=0).peak_mb for _ in range(3)]
    assert peaks[1:] == pytest.approx([16, 16], abs=6)


def test_peak_memory_of_a_child_process_is_unknown():
    command = [sys.executable, "-c", "sum(range(10**7))"]
    assert math.isnan(measure_call(lambda: subprocess.run(command, check=True), CPU, seconds=0).peak_mb)


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_each_benchmark_imports(path):
    """Nothing else runs the benchmarks, so a renamed function would break them unnoticed."""
    assert importlib.import_module(f"benchmarks.{path.stem}").__doc__
