"""Declared symmetries, in the notation of BOP's models_info.json."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ftorch.core.files import PathLike
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.io.formats.parsing import read_json, wrap_parse_errors

_KEYS = ("symmetries_discrete", "symmetries_continuous")
_CONTINUOUS_STEP_COUNT = 315  # as in BOP: a step moves a point by at most 0.01 diameter
_MAX_SYMMETRY_COUNT = 100_000


def read_symmetries(path: PathLike) -> dict[str, Tensor]:
    """Read a JSON object that maps names to the entries of `parse_symmetries`, in meters."""
    with wrap_parse_errors(path, "not a valid list of symmetries"):
        entries = read_json(path)
        if keys := {key for entry in entries.values() for key in entry} - {*_KEYS}:
            raise ValueError(f"an entry may hold {' and '.join(_KEYS)}, not {min(keys)!r}")
        return {name: parse_symmetries(entry) for name, entry in entries.items()}


def parse_symmetries(entry: Mapping[str, Any], *, meters_per_unit: float = 1.0) -> Tensor:
    """List an object's symmetries as `(S, 4, 4)` float64 transforms in meters, with the identity first.

    Args:
        entry: May hold `symmetries_discrete`, a list of 4x4 matrices, and `symmetries_continuous`, a list of
            `{"axis": [x, y, z], "offset": [x, y, z]}`.
        meters_per_unit: The unit of the translations and offsets.

    >>> len(parse_symmetries({})), len(parse_symmetries({"symmetries_continuous": [{"axis": [0, 0, 1]}]}))
    (1, 315)
    """
    identity = torch.eye(4, dtype=torch.float64)
    matrices, axes = (entry.get(key, []) for key in _KEYS)
    if (1 + len(matrices)) * (1 + len(axes) * _CONTINUOUS_STEP_COUNT) > _MAX_SYMMETRY_COUNT:
        raise ValueError(f"an object may have at most {_MAX_SYMMETRY_COUNT:,} symmetries")
    discrete = torch.stack([identity, *(identity.new_tensor(matrix).reshape(4, 4) for matrix in matrices)])
    angles = torch.arange(1, _CONTINUOUS_STEP_COUNT, dtype=torch.float64)[:, None] * math.tau / _CONTINUOUS_STEP_COUNT
    continuous = [identity[None]]
    for axis in axes:
        direction, offset = (
            identity.new_tensor(vector).reshape(3) for vector in (axis["axis"], axis.get("offset", [0] * 3))
        )
        rotations = axis_angle_to_matrix(angles * direction / direction.norm())
        continuous.append(make_poses(rotations, offset - rotations @ offset))
    symmetries = (torch.cat(continuous)[:, None] @ discrete).flatten(0, 1)
    symmetries[:, :3, 3] *= meters_per_unit
    rotations = symmetries[:, :3, :3]
    is_rigid = (rotations @ rotations.mT).allclose(identity[:3, :3], atol=0.02) and symmetries[:, 3].allclose(
        identity[3]
    )
    if not is_rigid or not symmetries.isfinite().all():
        raise ValueError("each symmetry must be a rigid 4x4 transform in row-major order, or have a nonzero axis")
    return symmetries
