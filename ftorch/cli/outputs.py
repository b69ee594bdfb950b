"""The paths of the pictures that a command draws for its inputs."""

import os
from collections.abc import Sequence
from pathlib import Path

from ftorch.core.files import PathLike


def make_overlay_paths(images: Sequence[PathLike], directory: PathLike | None) -> dict[str, Path]:
    """Map each image's path, as a string, to a PNG file in `directory`. The mapping is empty without a `directory`.

    A picture is named after its image. If names would collide with each other or with an input, all of them keep the
    image's extension too.
    """
    if directory is None or not images:
        return {}
    sources = [Path(image).resolve() for image in images]
    root = os.path.commonpath([source.parent for source in sources])
    targets = [Path(directory, source.relative_to(root)).with_suffix(".png") for source in sources]
    source_keys, target_keys = ({str(path.resolve()).casefold() for path in paths} for paths in (sources, targets))
    if len(target_keys) < len(source_keys) or target_keys & source_keys:  # some file systems ignore case
        targets = [Path(directory, f"{source.relative_to(root)}.png") for source in sources]
    return {str(image): target for image, target in zip(images, targets, strict=True)}
