"""Detections as the CSV file of the BOP challenge."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from ftorch.core.outputs import OutputKind
from ftorch.io.datasets.bop import parse_image_id

BOP_HEADER = "scene_id,im_id,obj_id,score,R,t,time\n"
BOP_RESULTS = OutputKind("a BOP result file", lambda _, header: header.startswith(BOP_HEADER.strip().encode()))


def parse_object_ids(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """The `obj_id` of each label, from its name or else its class.

    >>> parse_object_ids(["obj_000008", "drill"], ["obj_000008", "obj_000015"])
    [8, 15]
    """
    object_ids = []
    for name, class_name in zip(names, classes, strict=True):
        match = re.fullmatch(r"obj_(\d+)", name) or re.fullmatch(r"obj_(\d+)", class_name)
        if match is None:
            raise ValueError(f"BOP's format needs labels or classes such as obj_000001, but the model has {name!r}")
        object_ids.append(int(match[1]))
    return object_ids


def parse_image_ids(paths: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The `(scene_id, im_id)` of each image. They must be distinct."""
    paths_by_id: dict[tuple[int, int], str] = {}
    for path in paths:
        if (image_id := parse_image_id(Path(path))) is None:
            raise ValueError(f"{path}: BOP's format needs numbered scenes and images, as in 000001/depth/000000.png")
        if image_id in paths_by_id:
            raise ValueError(f"{path}: has the scene and image numbers of {paths_by_id[image_id]}; give one split")
        paths_by_id[image_id] = path
    return {path: image_id for image_id, path in paths_by_id.items()}


def format_bop_rows(
    prediction: dict[str, Tensor], image_id: tuple[int, int], object_ids: Sequence[int], *, seconds: float = -1
) -> str:
    """The CSV rows of one image's detections.

    Args:
        prediction: An entry of `Detections.to_dicts()`.
        image_id: The image's `(scene_id, im_id)`.
        object_ids: The `obj_id` of each label.
        seconds: The time spent on the image, or -1 if it is unknown.
    """
    poses, lines = prediction["poses"].double(), []
    columns = prediction["labels"], prediction["scores"], poses[:, :3, :3].flatten(1), 1000 * poses[:, :3, 3]
    for label, score, *vectors in zip(*(column.tolist() for column in columns), strict=True):
        rotation, translation = (" ".join(f"{value:.9g}" for value in vector) for vector in vectors)
        lines.append(
            f"{image_id[0]},{image_id[1]},{object_ids[label]},{score:.8f},{rotation},{translation},{seconds:.6f}\n"
        )
    return "".join(lines)
