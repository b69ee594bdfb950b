"""Unlabeled shapes, which the layouts scale to any size."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.random import Generator

from ftorch.synthesis.assets.solids import Solid, make_box, make_cylinder, make_sphere, merge_solids, revolve_profile
from ftorch.synthesis.rendering.surfaces import Cube, MeshSurface, Surface

_VARIANT_COUNT = 8


def sample_clutter_surface(kind: str, rng: Generator) -> Surface:
    """One of `_VARIANT_COUNT` fixed shapes of `kind`, each built once per process."""
    return Cube() if kind == "box" else _make_variant(kind, int(_VARIANT_COUNT * rng.random()))


@cache
def _make_variant(kind: str, index: int) -> Surface:
    return MeshSurface(_GENERATORS[kind](np.random.default_rng(index)).to_mesh(kind))


def _make_drum(rng: Generator) -> Solid:
    return revolve_profile([(0, 1), (1, rng.choice([1, 1, 0.8, 1.2]))], side_count=20)


def _make_blob(rng: Generator) -> Solid:
    """A rock, a mound, a dense bush or a soft toy."""
    sphere = make_sphere(side_count=24)
    waves = np.sin(sphere.vertices @ rng.normal(0, 2.5, (3, 8)) + rng.uniform(0, 7, 8)).sum(1, keepdims=True)
    return Solid(sphere.vertices * np.exp(rng.uniform(0, 0.1) * waves), sphere.faces)


def _make_foliage(rng: Generator) -> Solid:
    """Disconnected triangles in a few clusters, through which some rays pass."""
    count = int(rng.integers(250, 1200))
    directions = rng.normal(size=(count, 3))
    centers = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.random((count, 1)) ** (1 / 3)
    centers += rng.normal(0, rng.uniform(0, 0.4), (4, 3))[rng.integers(4, size=count)]
    corners = centers[:, None] + rng.normal(0, 0.08, (count, 3, 3))
    return Solid(corners.reshape(-1, 3), np.arange(3 * count).reshape(-1, 3))


def _make_bottle(rng: Generator) -> Solid:
    shoulder, neck = rng.uniform(0.5, 0.75), rng.uniform(0.25, 0.6)
    return revolve_profile(
        [(0, rng.uniform(0.7, 1)), (0.1, 1), (shoulder, 1), (shoulder + 0.15, neck), (1, neck)], side_count=16
    )


def _make_cup(rng: Generator) -> Solid:
    foot = rng.uniform(0.5, 1)
    cup = revolve_profile([(0, foot), (1, 1), (1, 0.9), (0.1, 0.9 * foot)], side_count=16)
    handle = make_box((0.8, 1.5), (-0.12, 0.12), (0.7, 0.8)), make_box((1.4, 1.55), (-0.12, 0.12), (0.25, 0.8))
    return merge_solids([cup, *handle]) if foot > 0.75 else cup


def _make_assembly(rng: Generator) -> Solid:
    """A few overlapping boxes, cylinders and spheres: a tool, a toy or a machine."""
    parts = [
        make_box((-1, 1), (-1, 1), (-1, 1)),
        make_sphere(),
        *(make_cylinder((-1, 1), 1, axis=axis) for axis in range(3)),
    ]
    selected = [parts[index] for index in rng.integers(len(parts), size=rng.integers(3, 7))]
    return merge_solids(part.transform(rng.uniform(-0.5, 0.5, 3), scale=rng.uniform(0.15, 0.7, 3)) for part in selected)


def _make_stack(rng: Generator) -> Solid:
    """Two stacked boxes, as a hard negative for vehicles."""
    start, end = sorted(rng.uniform(0, 1, 2))
    top = make_box((start, end + 0.1), (0, rng.uniform(0.5, 1)), (0, rng.uniform(0.6, 1)))
    return merge_solids([make_box((0, 1.1), (0, 1), (0, rng.uniform(0.3, 0.7))), top])


def _make_fence(rng: Generator) -> Solid:
    count, fill_fraction = int(rng.integers(6, 40)), rng.uniform(0.1, 0.5)
    pickets = [make_box((x, x + fill_fraction), (0, 1), (0, 1)) for x in range(count)]
    return merge_solids([*pickets, *(make_box((0, count - 1), (0, 1), (z, z + 0.08)) for z in (0.25, 0.8))])


def _make_house(rng: Generator) -> Solid:
    """A block with protruding piers and bands on its long sides, which leave window recesses."""
    bay_count, pier_width = int(rng.integers(2, 7)), rng.uniform(0.3, 0.7)
    piers = [make_box((x, x + pier_width), (-1, 1), (0, 1)) for x in range(bay_count + 1)]
    bands = [
        make_box((0, bay_count + pier_width), (-1, 1), interval)
        for interval in ((0, rng.uniform(0.03, 0.2)), (0.35, 0.55), (0.8, 1))
    ]
    return merge_solids([make_box((0, bay_count + pier_width), (-0.95, 0.95), (0, 1)), *piers, *bands])


def _make_person(rng: Generator) -> Solid:
    torso = revolve_profile([(0.8, 0.17), (1.4, 0.22), (1.5, 0.07), (1.62, 0.11), (1.75, 0.05)], side_count=8)
    legs = [
        make_cylinder((0, 0.85), 0.08, side_count=6).transform((side * rng.uniform(0, 0.15), side * 0.1, 0))
        for side in (1, -1)
    ]
    return merge_solids([torso, *legs])


_GENERATORS: dict[str, Callable[[Generator], Solid]] = {
    "drum": _make_drum,
    "blob": _make_blob,
    "foliage": _make_foliage,
    "bottle": _make_bottle,
    "cup": _make_cup,
    "assembly": _make_assembly,
    "stack": _make_stack,
    "fence": _make_fence,
    "house": _make_house,
    "person": _make_person,
}
