"""Named scene configs, and overriding their fields from a mapping or a YAML file."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ftorch.core.checks import check_choice
from ftorch.core.files import PathLike
from ftorch.synthesis.scenes.config import SceneConfig

_BLOCK_MATCHING: dict[str, Any] = {
    "jitter": (0, 0.6),
    "blur": (0.5, 2.5),
    "dilation": (0, 2),
    "waviness": (0.3, 1.3),
    "edge_dropout": (0, 5),
    "bias": None,
}

SCENE_PRESETS = {
    "ground": SceneConfig(),
    "street": SceneConfig(
        street=True,
        size=(64, 512),
        pixel_angles=(math.radians(0.18), math.radians(0.42)),
        axis=(0.5, 0.1),
        distance=(4, 50),
        look_down_deg=(-1, 1),
        roll_deg=(-1.5, 1.5),
        objects=(0, 16),
        clutter=(4, 30),
        size_change=0.1,
        slope_deg=(0, 2),
        roughness=(0, 0.012),
        dark=0.45,
        glass=(0.4, 1),
        noise=(0.005, 0.04),
        quantum=(0, 0.01),
        dropout=(0, 0.06),
        patches=(0, 0.005),
        outliers=(0, 0.001),
        grazing_deg=(0, 3),
        mixed=(0, 0.15),
        jitter=(0, 0.4),
        baseline=(-0.05, 0.05),
        max_range=(60, 120),
    ),
    "table": SceneConfig(
        kind="table",
        projection="pinhole",
        size=(480, 640),
        pixel_angles=(1 / 575, 1 / 575),
        look_down_deg=(10, 75),
        roll_deg=(-30, 30),
        objects=(0, 8),
        clutter=(4, 26),
        spread=0.75,
        occluded=0.6,
        toppled=0.08,
        size_change=0.02,
        dropout=(0, 0.005),
        patches=(0, 0.015),
        outliers=(0, 0),
        grazing_deg=(2, 14),
        mixed=(0, 0.3),
        jitter=(0, 1),
    ),
    "paper": SceneConfig(
        size=(27, 64),  # 200 windows of 20 x 40, so that 250 scenes hold 50,000
        distance=(85, 85),
        look_down_deg=(0, 16),
        roll_deg=(-4, 4),
        objects=(1, 1),
        clutter=(0, 2),
        spread=0.35,
        occluded=0,
        size_change=0,
        slope_deg=(0, 0),
        roughness=(0, 0),
        dark=0,
        noise=(0, 0.2),
        dropout=(0, 0.02),
        patches=(0, 0),
        outliers=(0, 0),
        grazing_deg=(0, 0),
        mixed=(0, 0),
    ),
}
_DEPTH_CAMERA = replace(SCENE_PRESETS["table"], toppled=0, stable_poses=0.5, **_BLOCK_MATCHING)
SCENE_PRESETS["kinect"] = replace(_DEPTH_CAMERA, ripple=None, sinking=0.15, stacked=0.12)
SCENE_PRESETS["bin"] = replace(
    _DEPTH_CAMERA,
    kind="bin",
    look_down_deg=(65, 90),
    objects=(1, 30),
    clutter=(0, 2),
    spread=0.9,
    size_change=0.005,
    industrial=0.55,
    blur=(0, 2),
    waviness=(0, 1),
    edge_dropout=(0, 3),
)


def scene_config(source: SceneConfig | Mapping[str, Any] | PathLike) -> SceneConfig:
    """Resolve a scene config.

    Args:
        source: A config, a name in `SCENE_PRESETS`, or a mapping or YAML file that overrides fields of its `preset`.

    >>> scene_config({"preset": "street", "objects": [1, 3]}).objects
    (1, 3)
    """
    if isinstance(source, SceneConfig):
        return source
    if isinstance(source, Mapping):
        return _parse_mapping(source)
    if source in SCENE_PRESETS:
        return SCENE_PRESETS[str(source)]
    if not Path(source).exists():
        raise ValueError(f"{source}: no such file, nor one of the scene presets {', '.join(SCENE_PRESETS)}")
    return _read_yaml(Path(source))


def _parse_mapping(settings: Mapping[str, Any]) -> SceneConfig:
    changes = dict(settings)
    preset = changes.pop("preset", "street" if changes.get("street") else changes.get("kind", "ground"))
    check_choice(preset, "preset", tuple(SCENE_PRESETS))
    for name in changes:
        check_choice(name, "a scene setting", ["preset", *(field.name for field in fields(SceneConfig))])
    return replace(SCENE_PRESETS[preset], **changes)


def _read_yaml(path: Path) -> SceneConfig:
    import yaml

    try:
        settings = yaml.safe_load(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("expected settings such as `preset: table`, one on each line")
        return _parse_mapping(settings)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error
