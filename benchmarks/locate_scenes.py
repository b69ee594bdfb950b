"""Seeded synthetic backgrounds, and scenes in which a part is pasted, relit and partly hidden."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch

OCCLUDERS = ("side", "corner", "disc", "bar")


@dataclass(frozen=True)
class Instance:
    """The ground truth of a pasted part: the `(2, 3)` transform from its reference, and the hull of that reference."""

    transform: np.ndarray
    points: np.ndarray

    def measure_error(self, transforms: np.ndarray) -> np.ndarray:
        """The largest distance, over the part, between the truth and each of `(K, 2, 3)` transforms, in pixels."""
        difference = transforms - self.transform
        return np.linalg.norm(difference[:, :, :2] @ self.points.T + difference[:, :, 2:], axis=1).max(1)


def make_background(generator: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """A dead-leaves image of polygons, ellipses, lines, text and grids, some flat and some textured."""
    height, width = 2 * size[0], 2 * size[1]
    uniform, center_level, contrast = generator.uniform, generator.uniform(0.3, 0.7), generator.uniform(0.1, 0.3)
    leaves = np.zeros((height, width), np.uint8)
    for index in range(round(uniform(0.1, 1) ** 2 * height * width / 1500) + 20):
        label, shape = index % 256, generator.integers(12)
        center, radius, angle = uniform(0, [width, height]), 10 / uniform(0.05, 1), uniform(0, 180)
        axes = radius * np.array([2, uniform(0.3, 2)])
        if shape < 4:
            cv2.fillPoly(leaves, [cv2.boxPoints((center, axes, angle)).astype(np.int32)], label)
        elif shape < 6:
            cv2.fillPoly(leaves, [(center + radius * uniform(-1.5, 1.5, (4, 2))).astype(np.int32)], label)
        elif shape < 9:
            cv2.ellipse(leaves, (center, axes, angle), label, -1)
        elif shape < 11:
            end = center + 4 * radius * uniform(-1, 1, 2)
            cv2.line(leaves, center.astype(int), end.astype(int), label, int(generator.integers(2, 20)))
        elif generator.random() < 0.7:
            cv2.putText(leaves, "a7&x", center.astype(int), cv2.FONT_HERSHEY_SIMPLEX, radius / 25, label, 4)
        else:
            pitch, fill = uniform(25, 90), uniform(0.5, 0.85)
            rotation = cv2.getRotationMatrix2D((0, 0), -angle, pitch)[:, :2]
            for cell in np.mgrid[:5, :4].reshape(2, -1).T:
                square = cv2.boxPoints((center + rotation @ cell, (fill * pitch, fill * pitch), angle))
                cv2.fillPoly(leaves, [square.astype(np.int32)], label)
    levels, texture_weights = generator.normal(center_level, contrast, 256), uniform(-0.5, 1, 256).clip(0) ** 2
    image, texture_weight = (
        cv2.resize(table[leaves], size[::-1], interpolation=cv2.INTER_AREA) for table in (levels, texture_weights)
    )
    texture = sum(_make_smooth_noise(generator, size, pitch) for pitch in (2, 4, 9))
    image += uniform(0, 0.06) * texture_weight * texture + uniform(0, 0.06) * _make_smooth_noise(generator, size, 60)
    return cv2.GaussianBlur(image.clip(0, 1), (0, 0), uniform(0.3, 1.2)).astype(np.float32)


def paste_part(
    generator: np.random.Generator,
    background: np.ndarray,
    part: np.ndarray,
    *,
    hidden_fraction: float = 0.25,
    scale_range: tuple[float, float] = (0.7, 1.4),
    occluder: str = "side",
    max_shear: float = 0.0,
    texture: float = 0.0,
    center: tuple[float, float] | None = None,
) -> tuple[np.ndarray, Instance]:
    """Paste a part at a random rotation, scale, gain, offset and shading, and hide some of it.

    The occluder has one of the shapes in `OCCLUDERS`. It shows a flat level, a shifted copy of the background, or the
    background itself, with equal probability.
    `max_shear` bounds a random affine distortion, and `texture` is the relative deviation of blotches on the part.
    """
    uniform, (height, width), size = generator.uniform, background.shape, part.shape[1]
    scale = math.exp(uniform(*np.log(scale_range)))
    transform = cv2.getRotationMatrix2D((size / 2, size / 2), uniform(0, 360), scale)
    margin = min(size * scale / 2, height / 2, width / 2)
    center = uniform(margin, [width - margin, height - margin]) if center is None else np.array(center)
    transform[:, 2] += center - size / 2
    distortion = uniform(-max_shear, max_shear, (2, 2))
    distorted = transform + np.column_stack([distortion, -distortion.sum(1) * size / 2])
    blur = uniform(0.1, 1.1)
    weighted, opacity = (
        cv2.GaussianBlur(cv2.warpAffine(plane, distorted, (width, height)), (0, 0), blur)
        for plane in (part[0] * part[1], part[1])
    )
    y, x = np.mgrid[:height, :width] - center[::-1, None, None]
    shading = 1 + (uniform(-0.1, 0.1) * x + uniform(-0.1, 0.1) * y) / size
    if texture:
        shading += texture * _make_smooth_noise(generator, (height, width), int(generator.integers(3, 20)))
    image = uniform(0.7, 1.1) * shading * weighted + uniform(-0.05, 0.1) * opacity + (1 - opacity) * background
    if hidden_fraction:
        angle = uniform(0, math.tau)
        depth, lateral = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
        extent = 0.75 * size * scale
        depths = {
            "side": depth,
            "corner": np.minimum(depth, lateral),
            "disc": -np.hypot(depth - extent / 2, lateral),
            "bar": -abs(depth - extent / 6),
        }[occluder]
        cut = np.quantile(depths[opacity > 0.5 * opacity.max()], 1 - hidden_fraction)
        cover = (depths - cut + 0.5).clip(0, 1) * (abs(depth) < extent) * (abs(lateral) < extent)
        fills = (uniform(0, 1), np.roll(background, (height // 2, width // 3), (0, 1)), background)
        image += cover * (fills[generator.integers(3)] - image)
    return image.astype(np.float32), Instance(
        transform, cv2.convexHull(np.argwhere(part[1] > 0.5)[:, ::-1].astype(np.int32))[:, 0]
    )


def add_sensor_noise(generator: np.random.Generator, image: np.ndarray) -> torch.Tensor:
    """The `(1, 1, H, W)` image with Gaussian noise of up to 0.02, quantized to 8 bits."""
    noisy = image + generator.normal(0, max(0, generator.uniform(-0.003, 0.02)), image.shape)
    return torch.tensor((noisy.clip(0, 1) * 255).round() / 255, dtype=torch.float32)[None, None]


def _make_smooth_noise(generator: np.random.Generator, size: tuple[int, int], pitch: int) -> np.ndarray:
    noise = generator.normal(size=(size[0] // pitch + 2, size[1] // pitch + 2))
    return cv2.resize(noise, size[::-1], interpolation=cv2.INTER_CUBIC)
