"""Atomic writes, JSON Lines output, and the versioned model file."""

import json
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 2

_CORRUPT_MODEL_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
    RuntimeError,
    EOFError,
    OSError,
    ValueError,
    LookupError,
)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path`, with its permissions, once the block has ended without an error."""
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe must be written to, not replaced
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            copy_permissions(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the mode and, where that is permitted, the group of `source`, if `source` exists."""
    if source.exists():
        with suppress(OSError, LookupError):
            shutil.chown(destination, group=source.stat().st_gid)
        shutil.copymode(source, destination)


@contextmanager
def open_json_lines(path: PathLike | None) -> Iterator[Callable[[Iterable[dict[str, Any]]], None]]:
    """Yield a function that writes records as JSON Lines: to stdout, or to a file that appears when the block ends."""
    with nullcontext() if path is None else atomic_write(path) as file:

        def write_records(records: Iterable[dict[str, Any]]) -> None:
            text = "".join(json.dumps(record) + "\n" for record in records)
            if file is None:
                print(text, end="", flush=True)
            else:
                file.write(text.encode())

        yield write_records


def save_model(path: PathLike, **parts: dict[str, Any]) -> None:
    """Write a model file of named parts, each holding only tensors and plain Python values."""
    with atomic_write(path) as file:
        torch.save({"ftorch_format": FORMAT_VERSION, **parts}, file)


def load_model(path: PathLike) -> dict[str, Any]:
    """Verify the checksums of a model file and read its parts onto the CPU, without running any code from it."""
    with _open_verified(path) as file:
        parts = torch.load(file, map_location="cpu", weights_only=True)
    check_version(parts, path)
    return parts


def verify_model_file(path: PathLike) -> None:
    """Raise a `ValueError` if the checksums of a model file or checkpoint are wrong."""
    with _open_verified(path):
        pass


def check_version(parts: object, path: object) -> None:
    """Raise unless `parts` are the contents of a model file or checkpoint that this release can read."""
    version = parts.get("ftorch_format") if isinstance(parts, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path}: not an ftorch model; make one with `ftorch templates`")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path}: has format {version}, but this ftorch reads up to {FORMAT_VERSION}; upgrade ftorch")


@contextmanager
def _open_verified(path: PathLike) -> Iterator[BinaryIO]:
    with Path(path).open("rb") as file:
        try:
            _verify_checksums(file)
            yield file
        except _CORRUPT_MODEL_ERRORS as error:
            raise ValueError(f"{path}: damaged, or not an ftorch model; make one with `ftorch templates`") from error


def _verify_checksums(file: BinaryIO) -> None:
    """`torch.load` ignores the archive's CRCs. They are all 0 after `torch.serialization.set_crc32_options(False)`."""
    with zipfile.ZipFile(file) as archive:
        if any(member.CRC for member in archive.infolist()) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the CRC of {name} is wrong")
    file.seek(0)
