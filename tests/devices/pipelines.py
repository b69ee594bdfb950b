"""The pipelines that `python -m tests.devices` runs, each as a module and its inputs.

Each uses real data if `data_directory` holds its data set, and synthetic data otherwise.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ftorch
from ftorch.io import collate_ranges, open_dataset, read_photo
from ftorch.synthesis import Scenes

VEHICLES = ["builtin:truck", "builtin:tank"]
LIDAR_SCENE = {"preset": "street", "size": (64, 2048), "pixel_angles": (math.tau / 2048, math.radians(0.42))}


@dataclass(frozen=True)
class Pipeline:
    """A module and its inputs.

    Attributes:
        max_mismatch_fraction: The fraction of rows that may differ between devices. Among thousands of features,
            rounding moves a few across a threshold.
    """

    source: str
    module: nn.Module
    images: Tensor
    arguments: tuple = ()
    max_mismatch_fraction: float = 0.0


def has_datasets(data_directory: Path | None, *names: str) -> bool:
    return data_directory is not None and all((data_directory / name).exists() for name in names)


def build_depth_pipeline(data_directory):
    if has_datasets(data_directory, "bop/driller"):
        return _load_detection(data_directory, "bop/driller", "bop/driller/models", "mm", "table", 5)
    return _synthesize_detection(VEHICLES[1:], "table", {"preset": "table", "distance": (0.7, 1.3)}, 2, length=0.2)


def build_lidar_pipeline(data_directory):
    if has_datasets(data_directory, "kitti", "meshes/cars"):
        return _load_detection(data_directory, "kitti", "meshes/cars", "m", "ground", 1)
    return _synthesize_detection(["builtin:car"], "ground", LIDAR_SCENE, 2)


def build_ladar_pipeline(data_directory, **options):
    if has_datasets(data_directory, "ladar/clear", "ladar/meshes"):
        return _load_detection(data_directory, "ladar/clear", "ladar/meshes", "m", "paper", 8, **options)
    return _synthesize_detection(VEHICLES, "paper", {"preset": "paper", "size": (32, 120)}, 8, **options)


def build_paper_pipeline(data_directory):
    return build_ladar_pipeline(data_directory, method="paper", min_score=0.0)


def build_features_pipeline(data_directory):
    source, images = _load_photo(data_directory)
    return Pipeline(source, ftorch.JunctionDetector(), images, max_mismatch_fraction=0.02)


def build_transform_pipeline(data_directory):
    source, images = _load_photo(data_directory)
    return Pipeline(source, ftorch.FeatureTransform(), images, max_mismatch_fraction=0.02)


def build_locate_pipeline(data_directory):
    source, images = _load_photo(data_directory)
    reference = torch.zeros(2, 75, 90)
    reference[:, :22], reference[:, :, :30], reference[:, 45:57, :68] = 1, 1, 1
    images[..., 100:175, 200:290].lerp_(reference[0], reference[1])
    return Pipeline(source, ftorch.FeatureMatcher([reference]), images)


def build_pursuit_pipeline(data_directory):
    source, images = _load_photo(data_directory)
    images = images[..., 100:228, 200:328]
    templates = F.interpolate(torch.rand(8, 1, 6, 6), size=16, mode="bilinear")[:, 0]
    for template, (x, y) in zip(templates, [(10, 20), (70, 30), (80, 38), (40, 90)], strict=False):
        images[..., y : y + 16, x : x + 16] = 0.8 * template
    return Pipeline(source, ftorch.MatchingPursuit(templates), images + 0.01 * torch.randn_like(images))


def build_shapes_pipeline(data_directory):
    model = ftorch.ShapeModel.from_bank(ftorch.render_templates(VEHICLES[1:], views="ground"))
    scenes = Scenes(VEHICLES[1:], {"preset": "paper", "size": (64, 128)}, count=2, seed=5)
    depth = torch.stack([scenes[index].depth for index in range(len(scenes))])
    images = F.interpolate(depth, scale_factor=2)
    return Pipeline("synthetic", ftorch.ShapeSearch(model, size=(30, 120), top=1), images)


PIPELINES = {
    "depth": build_depth_pipeline,
    "lidar": build_lidar_pipeline,
    "ladar": build_ladar_pipeline,
    "paper": build_paper_pipeline,
    "features": build_features_pipeline,
    "transform": build_transform_pipeline,
    "locate": build_locate_pipeline,
    "pursuit": build_pursuit_pipeline,
    "shapes": build_shapes_pipeline,
}


def _load_detection(data_directory, name, mesh_directory, units, views, image_count, **options):
    bank = ftorch.render_templates(sorted((data_directory / mesh_directory).glob("*.ply")), units=units, views=views)
    return _build_detection(name, bank, open_dataset(data_directory / name), image_count, options)


def _synthesize_detection(names, views, scene, image_count, length=None, **options):
    meshes = [ftorch.synthesis.vehicle(name.removeprefix("builtin:")) for name in names]
    if length:
        meshes = [ftorch.Mesh(mesh.label, mesh.vertices * (length / mesh.extents.max()), mesh.faces) for mesh in meshes]
    scenes = Scenes(meshes, scene, count=image_count, seed=11)
    return _build_detection("synthetic", ftorch.render_templates(meshes, views=views), scenes, image_count, options)


def _build_detection(source, bank, dataset, image_count, options):
    batch = collate_ranges(dataset[index] for index in range(min(image_count, len(dataset))))[0]
    return Pipeline(source, ftorch.RangeDetector(bank, **options), batch.depth, (batch.sensor,))


def _load_photo(data_directory):
    """A gray VGA photo, or random overlapping rectangles."""
    for pattern in ("bop/lmo_photos/test/*/gray/*.png", "corners/*.png"):
        if data_directory and (paths := sorted(data_directory.glob(pattern))):
            return paths[0].name, read_photo(paths[0])[None]
    images = torch.full((1, 1, 480, 640), 0.5)
    for x, y, width, height, level in torch.rand(150, 5).mul(torch.tensor([620, 460, 80, 80, 1])).tolist():
        images[..., int(y) : int(y + height) + 3, int(x) : int(x + width) + 3] = level
    images = F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    return "synthetic", images + 0.01 * torch.randn_like(images)
