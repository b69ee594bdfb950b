"""Seeded gray scenes whose junctions, bars, end-stops and blobs are known exactly."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

SIZE, BORDER, BLUR = 96, 7, 0.6
_SUBSAMPLES = 6
_LEVELS = np.linspace(0.1, 0.9, 5)

IntensityFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass
class TrueFeature:
    """A true feature. Without `is_scored`, it is too faint, crowded or flat to count as a hit or a miss."""

    kind: str
    xy: np.ndarray
    angles: np.ndarray = field(default_factory=lambda: np.zeros(0))
    size: float = np.nan
    is_scored: bool = True


@dataclass
class Scene:
    clean: torch.Tensor
    true_features: list[TrueFeature]


def stack_with_noise(scenes: list[Scene], noise: float, seed: int = 0) -> torch.Tensor:
    """The scenes as a `(B, 1, H, W)` batch with Gaussian noise."""
    clean = torch.stack([scene.clean for scene in scenes])
    return clean + noise * torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed))


def render_function(intensity: IntensityFunction, size: int = SIZE, blur: float = BLUR) -> torch.Tensor:
    """A `(1, size, size)` image of a function of x and y, through a Gaussian lens and square pixels."""
    axis = (np.arange(size * _SUBSAMPLES) + 0.5) / _SUBSAMPLES - 0.5
    pixels = (
        intensity(*np.meshgrid(axis, axis)).astype(float).reshape(size, _SUBSAMPLES, size, _SUBSAMPLES).mean((1, 3))
    )
    return torch.tensor(gaussian_filter(pixels, blur, mode="nearest"), dtype=torch.float32)[None]


def make_junction_scene(seed: int, blur: float = BLUR) -> Scene:
    """Separate polygons, overlapping polygons, Voronoi cells or crossing lines, depending on the seed."""
    generator = np.random.default_rng(seed)
    intensity, lines = (_make_separate_polygons, _make_overlapping_polygons, _make_voronoi_cells, _make_crossing_lines)[
        seed % 4
    ](generator)
    crossings = [np.cross(first, second) for first, second in combinations(lines, 2)]
    points = np.array([point[:2] / point[2] for point in crossings if abs(point[2]) > 1e-9])
    points = points[np.unique(points.round(4), axis=0, return_index=True)[1]]
    true_features = [
        truth
        for xy in points
        if np.abs(xy - SIZE / 2).max() < SIZE / 2 + 5 and (truth := _measure_junction(intensity, xy))
    ]
    for truth in true_features:
        is_crowded = any(other is not truth and np.hypot(*(other.xy - truth.xy)) < 10 for other in true_features)
        truth.is_scored &= not is_crowded and truth.xy.min() >= BORDER and truth.xy.max() <= SIZE - 1 - BORDER
    return Scene(render_function(intensity, blur=blur), true_features)


def make_stroke_scene(seed: int) -> Scene:
    """Two bars, two discs and two squares, apart from each other, with contrasts of 0.2 to 0.4."""
    generator = np.random.default_rng(seed)
    centers = np.add([(24, 24), (72, 72), (60, 16), (80, 36), (16, 60), (36, 80)], generator.uniform(-2, 2, (6, 2)))
    shapes, true_features = [], []
    for center in centers[:2]:
        length, width, angle = generator.uniform(22, 32), generator.uniform(1.5, 5), generator.uniform(0, np.pi)
        shapes.append(_make_box(center, length, width, angle))
        tangent = np.array([np.cos(angle), np.sin(angle)])
        for sign, outward in ((1, angle), (-1, angle + np.pi)):
            true_features.append(
                TrueFeature("endstop", center + sign * length / 2 * tangent, np.array([outward]), width)
            )
        for t in np.arange(-length / 2, length / 2 + 1):
            true_features.append(
                TrueFeature("bar", center + t * tangent, np.array([angle]), width, abs(t) <= length / 2 - BORDER)
            )
    for center in centers[2::2]:
        radius = generator.uniform(1.5, 5)
        shapes.append(lambda x, y, center=center, radius=radius: np.hypot(x - center[0], y - center[1]) < radius)
        true_features.append(TrueFeature("blob", center, size=radius))
    for center in centers[3::2]:
        side = generator.uniform(14, 18)
        shapes.append(_make_box(center, side, side, generator.uniform(0, np.pi)))
        true_features.append(TrueFeature("square", center, size=side))
    contrasts = generator.uniform(0.2, 0.4, 6) * generator.choice([-1, 1], 6)
    return Scene(
        render_function(lambda x, y: 0.5 + sum(c * s(x, y) for c, s in zip(contrasts, shapes, strict=True))),
        true_features,
    )


def _make_box(center: np.ndarray, length: float, width: float, angle: float) -> IntensityFunction:
    def is_inside(x, y):
        rotated = ((x - center[0]) + 1j * (y - center[1])) * np.exp(-1j * angle)
        return (abs(rotated.real) < length / 2) & (abs(rotated.imag) < width / 2)

    return is_inside


def _measure_junction(intensity: IntensityFunction, xy: np.ndarray) -> TrueFeature | None:
    """The junction at a point, measured on a tiny circle around it."""
    directions = (np.arange(3600) + 0.5) * np.pi / 1800
    ring = intensity(xy[0] + 1e-3 * np.cos(directions), xy[1] + 1e-3 * np.sin(directions))
    angles = np.flatnonzero(ring != np.roll(ring, 1)) * np.pi / 1800
    widths = np.degrees(np.diff(angles, append=angles[:1] + 2 * np.pi))
    if len(angles) < 2 or (len(angles) == 2 and widths.min() > 179):
        return None
    three_way_kind = "T" if np.abs(widths - 180).min() <= 10 else "Y" if widths.max() < 180 else "arrow"
    kind = {2: "corner", 3: three_way_kind}.get(len(angles), "X")
    return TrueFeature(kind, xy, angles, is_scored=len(angles) <= 4 and 25 <= widths.min() <= 150)


def _make_polygons(
    generator: np.random.Generator, centers: np.ndarray, radii: tuple[float, float]
) -> tuple[IntensityFunction, list]:
    levels, outlines = generator.permutation(_LEVELS), []
    for center in centers:
        vertex_count = generator.integers(3, 6)
        directions = (
            (np.arange(vertex_count) + generator.uniform(-0.25, 0.25, vertex_count) + generator.uniform())
            * 2
            * np.pi
            / vertex_count
        )
        radius = generator.uniform(*radii)
        corners = np.stack(
            [center[0] + radius * np.cos(directions), center[1] + radius * np.sin(directions), np.ones(vertex_count)], 1
        )
        outlines.append(np.cross(corners, np.roll(corners, -1, 0)))

    def intensity(x, y):
        values = np.full(x.shape, levels[0])
        for level, sides in zip(levels[1:], outlines, strict=False):
            values[np.all([a * x + b * y + c > 0 for a, b, c in sides], 0)] = level
        return values

    return intensity, list(np.concatenate(outlines))


def _make_separate_polygons(generator: np.random.Generator) -> tuple[IntensityFunction, list]:
    return _make_polygons(
        generator, np.add([(26, 26), (70, 26), (26, 70), (70, 70)], generator.uniform(-2, 2, (4, 2))), (14, 19)
    )


def _make_overlapping_polygons(generator: np.random.Generator) -> tuple[IntensityFunction, list]:
    return _make_polygons(generator, generator.uniform(28, 68, (3, 2)), (22, 34))


def _make_voronoi_cells(generator: np.random.Generator) -> tuple[IntensityFunction, list]:
    sites = np.mgrid[16:96:32, 16:96:32].reshape(2, -1).T + generator.uniform(-13, 13, (9, 2))
    levels = generator.permutation(_LEVELS)[[0, 1, 2, 2, 3, 4, 4, 0, 1]]

    def intensity(x, y):
        return levels[np.argmin([(x - a) ** 2 + (y - b) ** 2 for a, b in sites], 0)]

    return intensity, [np.append(2 * (p - q), q @ q - p @ p) for p, q in combinations(sites, 2)]


def _make_crossing_lines(generator: np.random.Generator) -> tuple[IntensityFunction, list]:
    directions = (np.arange(4) + generator.uniform(-0.2, 0.2, 4) + generator.uniform()) * np.pi / 4
    normals = np.stack([np.cos(directions), np.sin(directions)], 1)
    lines = np.column_stack([normals, -(normals * generator.uniform(20, 76, (4, 2))).sum(1)])
    levels, strides = generator.permutation(_LEVELS), generator.integers(1, 5, 4)

    def intensity(x, y):
        return levels[sum(k * (a * x + b * y + c > 0) for k, (a, b, c) in zip(strides, lines, strict=True)) % 5]

    return intensity, list(lines)
