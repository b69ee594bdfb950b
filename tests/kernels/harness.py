"""Runs kernels on CUDA or in Triton's interpreter, and compiles them ahead of time for other GPU architectures."""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, namedtuple
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.runtime.jit import KernelInterface, create_function_from_signature

from ftorch.kernels import launch as launch_module
from ftorch.ops import use_backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARCHITECTURES = (80, 86, 90)
CONSUMER_SHARED_BYTES, HOPPER_SHARED_BYTES = 99 * 1024, 227 * 1024
INTERPRETER_BLOCK = 1 << 15  # its time goes to programs, not to elements


@contextmanager
def trace_launches(*, run=True):
    """Yield a list that receives (kernel, args, kwargs) for each launch. Without `run`, the launches are skipped."""
    launches, get_launcher = [], KernelInterface.__getitem__

    def get_tracing_launcher(kernel, grid):
        def launch(*args, **kwargs):
            launches.append((kernel, args, kwargs))
            with _cache_interpreter_patches() if DEVICE == "cpu" else nullcontext():
                return get_launcher(kernel, grid)(*args, **kwargs) if run else None

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", get_tracing_launcher):
        yield launches


@contextmanager
def record_launches(*, run=True):
    """Like `trace_launches`, but force the Triton path, and fill uninitialized tensors with invalid values."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN or the largest integer
    block = INTERPRETER_BLOCK if run and DEVICE == "cpu" else launch_module.ELEMENT_BLOCK
    try:
        with (
            use_backend("triton"),
            mock.patch.object(launch_module, "ELEMENT_BLOCK", block),
            trace_launches(run=run) as launches,
        ):
            yield launches
    finally:
        torch.use_deterministic_algorithms(False)


def get_kernel_names(launches):
    """The distinct kernels among `launches`, as `module.function`."""
    return {f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}" for kernel, *_ in launches}


def assert_compiles(launches, *, hopper_only=False, architectures=ARCHITECTURES):
    """Compile `launches` for each architecture. Require no register spills, and shared memory within the limit.

    Returns:
        For each distinct compilation, its `kernel`, `architecture`, `registers`, `spilled` and `shared` bytes, and
        whether it uses `tensor_cores`.
    """
    assert launches, "no kernel was launched"
    max_shared_bytes = HOPPER_SHARED_BYTES if hopper_only else CONSUMER_SHARED_BYTES
    architectures = (90,) if hopper_only else architectures
    reports = _run_worker(
        "compile", [[_describe_launch(*launch), number] for launch in launches for number in architectures]
    )
    for report in reports:
        assert report["spilled"] == 0, report
        assert report["shared"] <= max_shared_bytes, report
    return reports


def count_variants(launches):
    """For each kernel among `launches`, the number of times that Triton would compile it."""
    return Counter(
        report["kernel"] for report in _run_worker("list", [[_describe_launch(*launch), 90] for launch in launches])
    )


def _run_worker(task, requests):
    """The interpreter replaces `triton.jit`, so the compiler needs a process of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "tests.kernels.harness", task],
        input=json.dumps(requests),
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return [json.loads(line) for line in process.stdout.splitlines()]


def _cache_interpreter_patches():
    """The interpreter patches `triton.language` again at each call of a device function. Once per launch suffices."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    return mock.patch.object(interpreter, "_patch_lang", cache(interpreter._patch_lang))


def _describe_launch(kernel, args, kwargs):
    return kernel.fn.__module__, kernel.fn.__name__, _encode_argument(args), list(map(_encode_argument, kwargs.items()))


def _encode_argument(value):
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype).removeprefix("torch."), "is_aligned": value.data_ptr() % 16 == 0}
    if isinstance(value, tuple):
        return {"fields": getattr(value, "_fields", None), "items": list(map(_encode_argument, value))}
    return value


def _decode_argument(value):
    if not isinstance(value, dict):
        return value
    if "dtype" in value:
        return torch.empty(2, dtype=getattr(torch, value["dtype"]))[1 - value["is_aligned"] :]
    items = map(_decode_argument, value["items"])
    return namedtuple("Record", value["fields"])(*items) if value["fields"] else tuple(items)


def _specialize_launch(request, architecture):
    """The source, the target and the options that a real launch would compile."""
    module, name, args, kwargs = request
    kernel, kwargs = getattr(importlib.import_module(module), name), dict(map(_decode_argument, kwargs))
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    backend = triton.compiler.make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*_decode_argument(args), **kwargs)
    options, *specialization = kernel._pack_args(backend, kwargs, *bound)
    return triton.compiler.ASTSource(kernel, *specialization), target, options


def _compile_variant(source, target, options):
    compiled = triton.compile(source, target=target, options=options.__dict__)
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    variants = [_specialize_launch(*request) for request in json.load(sys.stdin)]
    for source, target, options in {(a.hash(), b.arch, c.hash()): (a, b, c) for a, b, c in variants}.values():
        usage = _compile_variant(source, target, options) if sys.argv[1] == "compile" else {}
        print(json.dumps({"kernel": source.name, "architecture": target.arch} | usage))
