"""Check everything on a GPU: the tests, each pipeline against the CPU, a command, training, and the quick benchmarks.

Every job has a process of its own, so a failure stops nothing else. The benchmarks run last, one at a time. The other
jobs run concurrently, which inflates their times. Pipelines and commands start with an empty kernel cache.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.__main__ import TASKS
from tests.devices.pipelines import PIPELINES, has_datasets

ROOT = Path(__file__).parents[2]
PARTS = {
    "tests": ["all"],
    "pipelines": list(PIPELINES),
    "commands": ["detect"],
    "training": ["32-true", "bf16-mixed", "16-mixed"],
    "benchmarks": list(TASKS),
}
BENCHMARK_DATASETS = "bop/driller", "bop/lmo_photos", "ladar", "meshes/cars", "formats"
CPU_COUNT = len(os.sched_getaffinity(0))
INTERRUPT_TIMEOUT = 8  # seconds for an interrupted job to print its report or traceback


@dataclass(frozen=True)
class Result:
    """One row of the summary."""

    job: str
    status: str
    seconds: float
    details: str
    first_seconds: float | None = None
    warm_seconds: float | None = None
    deterministic: bool | None = None


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN, and would pass it on
    jobs = [(part, name) for part in PARTS for name in PARTS[part] if {part, f"{part}/{name}"} & {*arguments.parts}]
    arguments.output.mkdir(parents=True, exist_ok=True)
    for part, _ in jobs:
        (arguments.output / f"{part}.log").write_text("")
    start, run = time.monotonic(), partial(run_job, arguments=arguments)
    with ThreadPoolExecutor(arguments.jobs) as executor:
        results = list(executor.map(run, [job for job in jobs if job[0] != "benchmarks"]))
    results += [run(job) for job in jobs if job[0] == "benchmarks"]
    hardware = torch.cuda.get_device_name(arguments.device) if arguments.device.type == "cuda" else "CPU"
    footer = f"{hardware}, torch {torch.__version__}, {time.monotonic() - start:.0f} s. Logs: {arguments.output}"
    summary = f"{format_table(results)}\n\n{footer}\n"
    (arguments.output / "summary.md").write_text(summary)
    print(f"\n{summary}", end="")
    return int(any(result.status != "passed" for result in results))


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.devices", description=__doc__)
    choices = [*PARTS, *(f"{part}/{name}" for part in PARTS for name in PARTS[part])]
    add = parser.add_argument
    add("--parts", nargs="+", choices=choices, default=list(PARTS), metavar="PART", help=f"any of {', '.join(choices)}")
    add("--device", type=torch.device, default="cuda")
    add("--data", type=lambda text: Path(text).resolve(), help="a directory with any data sets of docs/accuracy.md")
    add("--output", type=Path, default=Path("out/test-gpu"), help="for the logs (default: %(default)s)")
    add("--jobs", type=int, default=CPU_COUNT, help="how many jobs run at once (default: %(default)s)")
    add("--timeout", type=float, default=170, help="seconds for each job (default: %(default)s)")
    add("--benchmark-timeout", type=float, default=45, help="seconds for each benchmark (default: %(default)s)")
    add("--tests", nargs="+", default=[], metavar="PATH", help="run only these test files or directories")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("CUDA is not available; --device cpu runs the same checks without it")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data {arguments.data} is not a directory")
    return arguments


def run_job(job, arguments):
    """Run a job to its end or its timeout, and append its output to the log of its part."""
    part, name = job
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        start = time.monotonic()
        exit_code, output = run_process(
            build_command(part, name, arguments),
            timeout=arguments.benchmark_timeout if part == "benchmarks" else arguments.timeout,
            cwd=ROOT if part == "tests" else directory,
            env=build_environment(part, arguments.device, directory),
        )
        result = parse_output(part, name, exit_code, output, time.monotonic() - start)
    with (arguments.output / f"{part}.log").open("a") as log:
        log.write(f"===== {result.job}: {result.status} =====\n{output}\n")
    print(f"{result.job}: {result.status} after {result.seconds:.0f} s", flush=True)
    return result


def build_command(part, name, arguments):
    device, data = ["--device", str(arguments.device)], ["--data", str(arguments.data)] if arguments.data else []
    if part == "tests":
        options = ["-q", "--tb=short", "--durations=15", "--continue-on-collection-errors", "--dist=worksteal"]
        words = ["pytest", *options, "-n", str(max(1, arguments.jobs * 5 // 8)), *arguments.tests]
    elif part == "benchmarks":
        data = data if has_datasets(arguments.data, *BENCHMARK_DATASETS) else []
        words = ["benchmarks", "--quick", "--print-only", "--tasks", name, *device, *data]
    else:
        words = ["tests.devices.checks", part, name, *device, *data]
    return [sys.executable, "-X", "faulthandler", "-m", *words]


def build_environment(part, device, directory):
    search_paths = [ROOT, *(Path(path).resolve() for path in os.getenv("PYTHONPATH", "").split(os.pathsep) if path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_paths)), "PYTHONUNBUFFERED": "1"}
    if part != "benchmarks":
        environment["OMP_NUM_THREADS"] = "1"
    if part in ("pipelines", "commands"):
        environment["TRITON_CACHE_DIR"] = str(Path(directory, "triton"))
    if device.type == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def run_process(command, *, timeout, **options):
    """The exit code, or None after a timeout, and the output of a command. Its children end with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, process_group=0, **options
        )
        try:
            exit_code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            exit_code = None
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(INTERRUPT_TIMEOUT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return exit_code, output.read()


def parse_output(part, name, exit_code, output, seconds):
    status = {0: "passed", None: "TIMEOUT"}.get(exit_code, "FAILED")
    lines = output.strip().splitlines() or [""]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    report = {"details": (errors or lines)[-1]}
    if part == "tests":
        report = {"details": ([line for line in lines if re.search(r"\d+ (passed|failed|error)", line)] or lines)[-1]}
    elif part == "benchmarks":
        report = {"details": "; ".join([f"{sum(line.startswith('| ') for line in lines)} rows", *errors[-1:]])}
    elif reports := [line for line in lines if line.startswith('{"passed"')]:
        report = json.loads(reports[-1])
        status = status if report.pop("passed") else "FAILED"
    return Result(f"{part}/{name}", status, seconds, **report)


def format_table(results):
    rows = [["Job", "Status", "Total s", "First ms", "Warm ms", "Deterministic", "Details"]]
    for result in results:
        times = [
            "" if value is None else f"{1000 * value:,.1f}" for value in (result.first_seconds, result.warm_seconds)
        ]
        deterministic = {True: "yes", False: "NO", None: ""}[result.deterministic]
        rows.append([result.job, result.status, f"{result.seconds:.0f}", *times, deterministic, result.details[:110]])
    widths = [*(max(map(len, column)) for column in list(zip(*rows, strict=True))[:-1]), 7]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
