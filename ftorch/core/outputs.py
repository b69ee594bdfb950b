"""The check that every command runs on all of its outputs before it starts work."""

import errno
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ftorch.core.files import PathLike

PNG_TAG = ("Software", "ftorch")
"""The key and value of the text chunk that identifies the pictures that ftorch draws."""

_HEADER_BYTES = 1 << 16


class OutputKind(NamedTuple):
    """A kind of file that a command writes.

    Attributes:
        description: The kind's name in an error message, with its article.
        matches: Given the path and first bytes of an existing file, whether it is of this kind and may be replaced.
    """

    description: str
    matches: Callable[[Path, bytes], bool]


def check_outputs(
    outputs: Mapping[OutputKind, Iterable[PathLike | None]], *, inputs: Iterable[PathLike | None] = ()
) -> None:
    """Raise unless every output can be written without destroying an input, another output or a file of another kind.

    Args:
        outputs: For each kind, every file that the command will write. None stands for an option that was not given.
        inputs: The files that the command reads. Links to them count as the same file.
    """
    input_ids = {_get_file_id(path) for path in inputs if path is not None and Path(path).is_file()}
    targets: dict[Path, PathLike] = {}
    for kind, paths in outputs.items():
        for path in paths:
            if path is None or _is_stream(Path(path)):
                continue
            _check_output(path, kind, input_ids)
            target = Path(str(Path(path).resolve()).casefold())  # some file systems ignore case
            if target in targets:
                raise ValueError(f"{path}: two outputs would be written to this path; give them different paths")
            targets[target] = path
    directories = {directory for target in targets for directory in target.parents}
    if conflicts := directories.intersection(targets):
        raise ValueError(f"{targets[min(conflicts)]}: is given both as an output file and as an output directory")


def _check_output(path: PathLike, kind: OutputKind, input_ids: set[tuple[int, int]]) -> None:
    target = Path(path).resolve()
    if target.is_dir():
        raise ValueError(f"{path}: is a directory; give the name of the file to write")
    directory = next(parent for parent in target.parents if parent.exists())
    if not directory.is_dir():
        raise ValueError(f"{path}: cannot be written, because {directory} is not a directory")
    if target.exists():
        if _get_file_id(target) in input_ids:
            raise ValueError(f"{path}: is one of the inputs; give another output path")
        with target.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if header and not kind.matches(target, header):
            raise ValueError(f"{path}: exists and is not {kind.description}; give another output path, or delete it")
    if not os.access(directory, os.W_OK | os.X_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which holds no data to lose."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _get_file_id(path: PathLike) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino


def _matches_results(path: Path, header: bytes) -> bool:
    if path.name.lower() == "truth.jsonl":
        return False
    try:
        record = json.loads(header.partition(b"\n")[0])
    except (ValueError, RecursionError):
        return path.suffix == ".jsonl" and b"{" not in header
    return isinstance(record, dict) and {"image", "score"} <= record.keys()


def _matches_model(path: Path, header: bytes) -> bool:
    """The first key of a model's pickle is its format. It is found even in a corrupt model, but not in a checkpoint."""
    is_torch_file = header.startswith((b"PK", b"\x80"))
    return b"ftorch_format" in header[:512] if is_torch_file else path.suffix == ".pt"


def _matches_picture(path: Path, header: bytes) -> bool:
    return header.startswith(b"\x89PNG") and "\0".join(PNG_TAG).encode() in header[:128]


RESULTS = OutputKind("a JSON Lines file of ftorch's results", _matches_results)
MODEL = OutputKind("an ftorch model", _matches_model)
PICTURE = OutputKind("a picture that ftorch drew", _matches_picture)
