"""The entry point: picks a subcommand, loads only that one, and turns bad input into one line on stderr."""

import argparse
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ftorch
from ftorch.core.errors import is_reportable, report_error

COMMANDS = {
    "demo": "find built-in vehicles in synthetic scenes, score the result and draw it",
    "templates": "render meshes into a model file",
    "detect": "find a model's objects in range images and point clouds",
    "evaluate": "detect in a data set, and print recall, AP and pose error",
    "scenes": "write synthetic scenes as a range folder",
    "features": "find junctions, corners, edges, bars, end-stops and blobs",
    "locate": "find reference patterns in images, at any rotation and scale",
    "pursue": "explain an image as a few shifted templates",
    "shapes": "find a model's silhouettes in gray, thermal or range images",
    "info": "describe a model, a mesh or a range file",
}
LIGHTNING_COMMANDS = {
    "fit": "train or fine-tune an indexer, and write a model file",
    "validate": "measure an indexer on validation scenes",
    "test": "measure an indexer on test scenes",
    "predict": "detect over many images, on one device or several",
}


class NoReadableInputError(Exception):
    """Every input was skipped and reported. Raising this leaves an existing output file unchanged."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 0 for success, 1 for bad input, 2 for bad usage, 130 for Ctrl-C."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if "--up" in arguments[:-1]:  # argparse would parse the -y of `--up -y` as an option
        index = arguments.index("--up")
        arguments[index : index + 2] = [f"--up={arguments[index + 1]}"]
    name = _make_main_parser().parse_args(arguments[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label is a file name, which may not be valid in any encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_on_termination():
            return _run_command(name, arguments)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except NoReadableInputError:
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not is_reportable(error):
            raise
        report_error(error)
        return 1


def _run_command(name: str, arguments: list[str]) -> int:
    if name in LIGHTNING_COMMANDS:
        return importlib.import_module("ftorch.training.cli").run(arguments)
    command = importlib.import_module(f"ftorch.cli.{name}")
    parser = argparse.ArgumentParser(f"ftorch {name}", description=command.__doc__)
    command.add_arguments(parser)
    return command.run(parser.parse_args(arguments[1:]))


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that the stack unwinds and temporary files are deleted."""
    signals = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]  # `nohup` ignores SIGHUP
    if threading.current_thread() is not threading.main_thread():
        signals = []
    for number in signals:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def _make_main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ftorch", description=ftorch.__doc__)
    parser.add_argument("--version", action="version", version=f"ftorch {ftorch.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in (COMMANDS | LIGHTNING_COMMANDS).items():
        commands.add_parser(name, help=summary)
    return parser
