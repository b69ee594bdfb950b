"""Run every speed benchmark, print all of its rows, and write the main ones to docs/performance.md."""

import importlib
import inspect
import platform
import re
from pathlib import Path

import torch

from benchmarks.harness import Row, format_table, parse_arguments
from ftorch.core.files import atomic_write

TASKS = {
    "detection": "Detection in range images",
    "matching": "Exact matching and templates",
    "scenes": "Synthetic scenes",
    "features": "Local features",
    "locate": "Pattern recognition",
    "pursuit": "Matching pursuit",
    "shapes": "Shape search",
}
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
# The page has the workloads of a typical size, and the commands.
MAIN_WORK = re.compile(r"640x480|64-beam|`ftorch |render_templates|best_matches")


def main() -> None:
    arguments = parse_arguments(__doc__, tasks=list(TASKS))
    device_kind = "gpu" if arguments.device.type == "cuda" else "cpu"
    for task in arguments.tasks or TASKS:
        rows = importlib.import_module(f"benchmarks.{task}").rows
        data = {"data": arguments.data} if "data" in inspect.signature(rows).parameters else {}
        measured: list[Row] = []
        for row in rows(arguments.device, arguments.quick, **data):
            measured.append(row)
            print(format_table([row]).splitlines()[-1], flush=True)
        if arguments.print_only:
            continue
        table = format_table(row for row in measured if MAIN_WORK.search(row.work))
        title = f"{TASKS[task]}, on a {device_kind.upper()}"
        _write_section(title, f"{_describe_hardware(arguments.device)}\n\n{table}")


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}."
    capabilities = torch.cpu.get_capabilities()
    instructions = "AVX512-VNNI" if capabilities.get("avx512_vnni") else torch.backends.cpu.get_cpu_capability()
    name = capabilities.get("cpu_name") or platform.machine()
    threads = "one thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    return f"{name} with {instructions}, {threads}, torch {torch.__version__}."


def _write_section(title: str, text: str) -> None:
    """Replace the page's section with this title, or append it."""
    introduction, *sections = PAGE.read_text().split("\n## ")
    bodies = dict(section.split("\n", 1) for section in sections) | {title: f"\n{text}\n"}
    with atomic_write(PAGE) as file:
        file.write("\n## ".join([introduction, *(f"{name}\n{body}" for name, body in bodies.items())]).encode())


if __name__ == "__main__":
    main()
