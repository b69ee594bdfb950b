"""What every reader shares: text decoding, units, optional dependencies, and errors that name the file."""

import importlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ftorch.core.errors import is_out_of_memory
from ftorch.core.files import PathLike

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}

_MIN_CACHED_BYTES = 4096  # a smaller file is cheap to parse, and may be edited faster than its timestamp changes


@contextmanager
def wrap_parse_errors(source: PathLike, problem: str) -> Iterator[None]:
    """Turn whatever a parser raises on bad data into a `ValueError` that names `source` and `problem`."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, OSError) and error.filename):
            raise
        if isinstance(error, ValueError | ImportError) and str(error).startswith(str(source)):
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise ValueError(f"{source}: {problem} ({cause or type(error).__name__})") from error


def read_text(path: PathLike, *, errors: str = "strict") -> str:
    """Decode a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalize its line endings."""
    data = Path(path).read_bytes()
    with wrap_parse_errors(path, "cannot be read as text; save it as UTF-8"):
        return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")


def iter_numbered_lines(path: PathLike) -> Iterator[tuple[str, str]]:
    """Yield `(location, line)` for each line that is not blank. `location` names the file and the line number."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def read_json(path: PathLike) -> Any:
    """Parse a JSON file. The result is cached, since every image of a scene reads it, and must not be modified."""
    status = Path(path).stat()
    if status.st_size < _MIN_CACHED_BYTES:
        return _parse_json(path)
    return _parse_json_cached(str(path), version=(status.st_ino, status.st_mtime_ns, status.st_size))


def find_file(directory: Path, name: str) -> Path | None:
    """The file `name` in `directory`, which may also be capitalized or have an upper-case name or extension."""
    spellings = (name, Path(name).stem + Path(name).suffix.upper(), name.capitalize(), name.upper())
    return next((directory / spelling for spelling in spellings if (directory / spelling).is_file()), None)


def import_extra(module: str, extra: str, path: PathLike) -> ModuleType:
    """Import the optional dependency that `path` needs, or raise an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{path}: reading it needs {module}; run: pip install 'ftorch[{extra}]'") from error


def parse_length_unit(units: str | float, name: str) -> float:
    """The length in meters of a unit that is given by name or as a number. `name` is the parameter's, for errors.

    >>> parse_length_unit("mm", "units"), parse_length_unit("0.0002", "units")
    (0.001, 0.0002)
    """
    try:
        meters = METERS_PER_UNIT.get(str(units)) or float(units)
    except (TypeError, ValueError):
        meters = math.nan
    if not 0 < meters < math.inf:
        raise ValueError(f"{name} must be {', '.join(METERS_PER_UNIT)} or a positive number of meters, not {units!r}")
    return meters


@lru_cache(maxsize=64)
def _parse_json_cached(path: str, version: tuple[int, ...]) -> Any:
    return _parse_json(path)


def _parse_json(path: PathLike) -> Any:
    with wrap_parse_errors(path, "not valid JSON"):
        return json.loads(read_text(path))
