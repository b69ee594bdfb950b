"""The procedural meshes and scenes on which the shape verifier is trained."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import binary_fill_holes
from torch import Tensor

from ftorch.geometry.mesh import Mesh
from ftorch.synthesis import make_random_shape
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.training.shapes.compositor import MODALITIES, compose_scene
from ftorch.training.shapes.sprites import Sprite, render_sprite, sample_direction
from ftorch.training.shapes.textures import make_texture

_FAMILY_CYCLE = ("organic", "household", "machined", "vehicle", "figurine", "household", "vehicle")
_VEHICLE_MODALITIES, _OBJECT_MODALITIES = (0.25, 0.55, 0.12, 0.08), (0.72, 0.1, 0.07, 0.11)
_MAX_INSTANCES = 6
_SIZE_RATIO = 2.4  # of the largest instance to the smallest, so that the search also matches parts of instances
_FIRST_SHAPE_SEED, _SEEDS_PER_RUN = 5_000_000, 100_000
_DISTRACTOR_MESHES, _SPRITES_PER_DISTRACTOR, _TEXTURE_COUNT = 70, 5, 100


@dataclass(frozen=True)
class ShapeScene:
    """A `(1, 1, H, W)` image, the instances' `(N, H, W)` masks with their holes filled, and the sizes to search."""

    image: Tensor
    masks: Tensor
    size_range: tuple[float, float]
    modality: str


def make_training_mesh(index: int, *, seed: int) -> Mesh:
    """The procedural mesh with this index. Families alternate, so that every few consecutive meshes cover them all."""
    family = _FAMILY_CYCLE[index % len(_FAMILY_CYCLE)]
    return make_random_shape(_FIRST_SHAPE_SEED + seed * _SEEDS_PER_RUN + index, family=family)


def generate_scenes(
    mesh: Mesh,
    rng: np.random.Generator,
    *,
    seed: int,
    instance_range: tuple[int, int] = (2, _MAX_INSTANCES),
) -> Iterator[ShapeScene]:
    """Yield scenes of a mesh without end.

    Args:
        mesh: The object.
        rng: The source of randomness.
        seed: Determines the clutter's meshes and textures.
        instance_range: The minimum and maximum number of instances in a scene.
    """
    caster, is_vehicle = RayCaster(mesh), mesh.label.startswith("vehicle")
    family = mesh.label.rpartition("_")[0]
    clutter, textures = _make_clutter(seed)
    # Another can or carton cannot be told from the object. Blobs and figurines vary enough to stay.
    distractors = [sprite for name, sprite in clutter if name != family or name in ("blob", "figurine")]
    while True:
        modality = str(rng.choice(MODALITIES, p=_VEHICLE_MODALITIES if is_vehicle else _OBJECT_MODALITIES))
        min_size = float(np.clip(rng.lognormal(math.log(40), 0.4), 14, 90))
        size_range, resolution = (min_size, _SIZE_RATIO * min_size), round(np.clip(2 * min_size, 56, 110))
        # A vehicle's mesh stands for a class, and another object's is a scan or a drawing of the instance.
        model_error = rng.uniform(0.03, 0.13) if is_vehicle else 0.07 * rng.random() ** 2
        in_a_row, row_direction = rng.random() < (0.4 if is_vehicle else 0.08), sample_direction(rng)
        instance_count = rng.integers(instance_range[0], instance_range[1] + 1)
        directions = [row_direction if in_a_row else sample_direction(rng) for _ in range(instance_count)]
        image, masks = compose_scene(
            [
                render_sprite(caster, rng, direction=direction, resolution=resolution, model_error=model_error)
                for direction in directions
            ],
            distractors=distractors,
            textures=textures,
            modality=modality,
            image_size=(round(4.5 * min_size), round(6 * min_size)),
            size_range=size_range,
            in_a_row=in_a_row,
            rng=rng,
        )
        for mask in masks:
            mask[:] = binary_fill_holes(mask)
        image_tensor = torch.from_numpy(image).float()[None, None]
        yield ShapeScene(image_tensor, torch.from_numpy(masks), size_range, modality)


@cache
def _make_clutter(seed: int) -> tuple[list[tuple[str, Sprite]], list[NDArray]]:
    """Sprites of meshes that are never searched for, each with its type; and textures."""
    rng, sprites = np.random.default_rng([seed, _SEEDS_PER_RUN]), []
    for index in range(_DISTRACTOR_MESHES):
        caster = RayCaster(make_random_shape(_FIRST_SHAPE_SEED + (seed + 1) * _SEEDS_PER_RUN - 1 - index))
        name = caster.mesh.label.rpartition("_")[0]
        sprites += [
            (name, render_sprite(caster, rng, direction=sample_direction(rng), resolution=80))
            for _ in range(_SPRITES_PER_DISTRACTOR)
        ]
    return sprites, [make_texture(rng) for _ in range(_TEXTURE_COUNT)]
