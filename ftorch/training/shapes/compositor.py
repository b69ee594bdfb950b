"""Cluttered gray images with exact masks, for training the shape verifier.

Ray-cast sprites are shaded and composited over procedural textures. That is far cheaper than path tracing, and the
verifier needs variety more than realism (Tobin et al., "Domain randomization", IROS 2017).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ftorch.training.shapes.sprites import Sprite
from ftorch.training.shapes.textures import TEXTURE_SIDE, draw_primitive, make_fractal_noise, sample_log_uniform

MODALITIES = ("photo", "thermal", "range", "flat")

_MAX_ROLL = 0.8  # radians


def compose_scene(
    targets: Sequence[Sprite],
    *,
    distractors: Sequence[Sprite],
    textures: Sequence[NDArray],
    modality: str,
    image_size: tuple[int, int],
    size_range: tuple[float, float],
    in_a_row: bool,
    rng: Generator,
) -> tuple[NDArray, NDArray]:
    """Composite targets and clutter in a random order of depth.

    Args:
        targets: The instances of the object.
        distractors: Sprites of other objects, from which clutter is drawn.
        textures: From `make_texture`.
        modality: One of `MODALITIES`. `"flat"` has regions of constant intensity.
        image_size: `(height, width)`.
        size_range: The targets' longest side, in pixels. Clutter spans a wider range.
        in_a_row: Place the targets side by side at one size and angle, so that they touch or overlap.
        rng: The source of randomness.

    Returns:
        The `(H, W)` float32 image, and the targets' `(N, H, W)` masks, occluded pixels included.
    """
    scene = _Compositor(rng, textures=textures, modality=modality, image_size=image_size, object_size=size_range[0])
    density = rng.uniform(0.3, 1) if modality == "photo" and rng.random() < 0.8 else rng.random() ** 2
    scene.draw_background(density)
    distractor_count = round(density * (30 if modality == "photo" else 14))
    occluder_count = rng.binomial(distractor_count, rng.uniform(0, 0.25))
    for _ in range(distractor_count - occluder_count):
        scene.draw_distractor(distractors, size=sample_log_uniform(rng, 0.5, 3.5) * size_range[0])
    masks = np.zeros((len(targets), *image_size), bool)
    place_targets = _place_in_a_row if in_a_row and targets else _place_apart
    placements = place_targets(targets, rng, extent=np.array(image_size[::-1]), size_range=size_range)
    for sprite, mask, (center, size, angle) in zip(targets, masks, placements, strict=False):
        scene.draw_sprite(sprite, center=center, size=size, angle=angle, mask=mask)
    for _ in range(occluder_count):
        scene.draw_distractor(distractors, size=sample_log_uniform(rng, 0.5, 1.6) * size_range[0])
    return scene.simulate_sensor(), masks[masks.any((1, 2))]


class _Placement(NamedTuple):
    center: NDArray
    size: float
    angle: float


def _place_apart(
    targets: Sequence[Sprite], rng: Generator, *, extent: NDArray, size_range: tuple[float, float]
) -> list[_Placement]:
    placements: list[_Placement] = []
    for _ in targets:
        size = sample_log_uniform(rng, size_range[0], size_range[1] * (1.3 if rng.random() < 0.1 else 1))
        center = max(
            rng.uniform(0.25 * size, extent - 0.25 * size, (6, 2)),
            key=lambda point: min((math.dist(point, other.center) for other in placements), default=0),
        )
        placements.append(_Placement(center, size, rng.uniform(-_MAX_ROLL, _MAX_ROLL)))
    return placements


def _place_in_a_row(
    targets: Sequence[Sprite], rng: Generator, *, extent: NDArray, size_range: tuple[float, float]
) -> list[_Placement]:
    """The row runs roughly along the first silhouette's minor axis, and ends at the image's border."""
    size, angle = sample_log_uniform(rng, *size_range), rng.uniform(-_MAX_ROLL, _MAX_ROLL)
    variances, axes = np.linalg.eigh(np.cov(*np.nonzero(targets[0].mask)[::-1]))
    heading = math.atan2(axes[1, 0], axes[0, 0]) - angle + rng.normal(0, 0.3)
    spacing = math.sqrt(12 * variances[0]) * size / targets[0].size * rng.uniform(0.8, 1.4)
    step = spacing * np.array([math.cos(heading), math.sin(heading)])
    centers = extent * rng.uniform(0.4, 0.6, 2) + (np.arange(len(targets)) - (len(targets) - 1) / 2)[:, None] * step
    return [
        _Placement(center, size * rng.uniform(0.93, 1.07), angle)
        for center in centers + rng.normal(0, 0.03 * size, centers.shape)
        if ((center > 0) & (center < extent - 1)).all()
    ]


class _Compositor:
    """An image under construction. Photos hold linear radiance until `simulate_sensor`."""

    def __init__(
        self,
        rng: Generator,
        *,
        textures: Sequence[NDArray],
        modality: str,
        image_size: tuple[int, int],
        object_size: float,
    ) -> None:
        self.rng, self.textures, self.modality, self.object_size = rng, textures, modality, object_size
        self.image = np.zeros(image_size, "f4")
        self.lights = rng.normal((0, 0.7, 0.6), 0.6, (2, 3)).astype("f4")
        self.lights /= np.linalg.norm(self.lights, axis=1, keepdims=True)
        self.ambient, self.shadow_strength = rng.uniform(0.15, 0.9), rng.uniform(0, 0.75)
        self.brightness = sample_log_uniform(rng, 0.08, 0.5)
        self.albedo_deviation = rng.uniform(0.45, 1.1)

    def draw_background(self, density: float) -> None:
        rng, (height, width) = self.rng, self.image.shape
        if self.modality == "range":
            self.image[:] = 8 + rng.uniform(0, 6) * np.linspace(1, 0, height)[:, None]
            return
        self.image[:] = self._sample_level()
        if self.modality != "flat" and rng.random() < 0.5:
            self.image *= self._sample_texture((height, width), scale=self.object_size / 70)
        for index in range(round(density * 30)):
            size = self.object_size * sample_log_uniform(rng, 0.4, 5) * (2 if index < 3 else 1)
            stencil = np.zeros((height, width), np.uint8)
            draw_primitive(stencil, rng, size=size, color=255)
            left, top, columns, rows = cv2.boundingRect(stencil)
            if rows:
                window = np.s_[top : top + rows, left : left + columns]
                values = np.full((rows, columns), self._sample_level(), "f4")
                if self.modality != "flat" and rng.random() < 0.7:
                    values *= self._sample_texture((rows, columns), scale=self.object_size / 65)
                self.image[window] += stencil[window] / np.float32(255) * (values - self.image[window])
        if self.modality != "flat":
            noise = make_fractal_noise(rng, (height, width), roughness=rng.uniform(0.5, 1))
            self.image *= np.exp(rng.uniform(0, 0.15) * noise)

    def draw_distractor(self, sprites: Sequence[Sprite], *, size: float) -> None:
        sprite, center = sprites[int(self.rng.integers(len(sprites)))], self.rng.uniform(0, self.image.shape[::-1])
        self.draw_sprite(sprite, center=center, size=size, angle=self.rng.normal(0, 1.2))

    def draw_sprite(
        self, sprite: Sprite, *, center: NDArray, size: float, angle: float, mask: NDArray | None = None
    ) -> None:
        """Draw a sprite and its shadow, and write its silhouette to `mask`."""
        rng, (height, width), (rows, columns) = self.rng, self.image.shape, sprite.mask.shape
        scale, radius = size / sprite.size, 0.85 * size
        left, top = np.maximum(center - radius, 0).astype(int)
        right, bottom = np.minimum(center + radius + 1, (width, height)).astype(int)
        window, sprite_center = np.s_[top:bottom, left:right], ((columns - 1) / 2, (rows - 1) / 2)
        transform = cv2.getRotationMatrix2D(sprite_center, math.degrees(angle), scale)
        transform[:, 2] += center - (left, top) - sprite_center
        layers = cv2.merge([self._shade_sprite(sprite, center) * sprite.mask, sprite.mask])
        if scale < 0.8:
            layers = cv2.GaussianBlur(layers, (0, 0), 0.4 / scale)
        values, alpha = cv2.split(cv2.warpAffine(layers, transform, (int(right - left), int(bottom - top))))
        if self.modality == "photo" or (self.modality == "thermal" and rng.random() < 0.3):
            shift = np.column_stack([np.eye(2), self.lights[0, :2] * size * rng.uniform(0.02, 0.14)])
            shadow = cv2.blur(
                cv2.warpAffine(alpha, shift, alpha.shape[::-1]), (1 + int(size * rng.uniform(0.03, 0.2)),) * 2
            )
            self.image[window] *= 1 - self.shadow_strength * shadow * (1 if self.modality == "photo" else 0.5)
        self.image[window] = self.image[window] * (1 - alpha) + values
        if mask is not None:
            mask[window] = alpha > 0.5

    def simulate_sensor(self) -> NDArray:
        """Apply uneven illumination, the response curve, blur, noise, sharpening and quantization."""
        rng, image = self.rng, self.image
        noise = rng.standard_normal(image.shape, np.float32)
        if self.modality == "range":
            return image + sample_log_uniform(rng, 0.002, 0.08) * noise
        if self.modality == "flat" and rng.random() < 0.3:
            return image
        if self.modality == "photo":
            image = image * np.exp(rng.uniform(0, 0.4) * make_fractal_noise(rng, image.shape, roughness=0.3))
            image = image.clip(0) ** rng.uniform(0.45, 0.9)
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.6 if self.modality == "thermal" else 1.1))
        noise_level = sample_log_uniform(rng, 0.002, 0.05 if self.modality == "flat" else 0.016)
        image = image + noise_level * cv2.GaussianBlur(noise, (0, 0), rng.uniform(0.2, 0.7))
        if self.modality != "flat" and rng.random() < 0.5:
            image = image + rng.uniform(0, 1.5) * (image - cv2.GaussianBlur(image, (0, 0), rng.uniform(1, 4)))
        pixels = (image.clip(0, 1) * 255).round().astype(np.uint8)
        if rng.random() < 0.4:
            encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 96))])[1]
            pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
        return pixels / np.float32(255)

    def _shade_sprite(self, sprite: Sprite, center: NDArray) -> NDArray:
        rng, level = self.rng, self._sample_level()
        if self.modality == "range":
            depth_behind = self.image[int(center[1]), int(center[0])]
            return sprite.depths + np.float32(depth_behind - rng.uniform(0.3, 3))
        if self.modality == "flat":
            return np.full_like(sprite.mask, level)
        normals = cv2.GaussianBlur(sprite.normals, (0, 0), rng.uniform(0.3, 1.5))
        albedo, style = np.full_like(sprite.mask, level), rng.random()
        if style < (0.8 if self.modality == "thermal" else 0.3):  # parts of different materials or temperatures
            for axis in rng.integers(3, size=rng.integers(1, 5)):
                values = sprite.points[..., axis] if rng.random() < 0.7 else normals[..., 2] - 0.6
                albedo[np.abs(values - rng.normal(0, 0.35)) < rng.uniform(0.08, 0.4)] = self._sample_level()
        if style > 0.75 or style < 0.08:  # print
            is_printed = np.abs(sprite.points[..., rng.integers(3)] - rng.normal(0, 0.2)) < rng.uniform(0.1, 0.8)
            albedo = np.where(is_printed, albedo * self._sample_texture(sprite.mask.shape, scale=1), albedo)
        if self.modality == "thermal":
            if rng.random() < 0.6:  # surfaces that face up reflect the sky
                upward = np.abs(normals @ sprite.up)
                albedo = np.where(upward > rng.uniform(0.75, 0.97), albedo * rng.uniform(0.3, 1.1), albedo)
            temperatures = 1 + rng.uniform(0, 0.15) * make_fractal_noise(rng, albedo.shape, roughness=0.8)
            return albedo * temperatures * (1 + normals @ rng.normal(0, 0.2, 3).astype("f4"))
        blurred_depths, blurred_mask = (cv2.blur(part, (13, 13)) for part in (sprite.depths, sprite.mask))
        ambient_occlusion = 1 / (
            1 + rng.uniform(0, 12) * (sprite.depths - blurred_depths / (blurred_mask + 1e-3)).clip(0)
        )
        diffuse = (normals @ self.lights.T).clip(0) @ np.array([0.8, 0.4], "f4")
        halfway = self.lights[0] + np.array([0, 0, 1], "f4")
        highlight = (normals @ (halfway / np.linalg.norm(halfway))).clip(0.5, 1) ** sample_log_uniform(rng, 8, 80)
        return (albedo * (self.ambient + diffuse) + rng.random() ** 3 * 0.5 * highlight) * ambient_occlusion

    def _sample_level(self) -> float:
        if self.modality == "photo":
            return min(0.9, self.brightness * math.exp(self.rng.normal(-0.3, self.albedo_deviation)))
        return float(self.rng.uniform(0.15, 0.85))

    def _sample_texture(self, shape: tuple[int, ...], *, scale: float) -> NDArray:
        """A factor around 1, from a texture under a random affine map."""
        rng, texture = self.rng, self.textures[int(self.rng.integers(len(self.textures)))]
        transform = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale * sample_log_uniform(rng, 0.6, 2.2))
        transform[1] *= rng.uniform(0.5, 1)
        transform[:, 2] = rng.uniform(0, TEXTURE_SIDE, 2)
        values = cv2.warpAffine(texture, transform, (shape[1], shape[0]), borderMode=cv2.BORDER_REFLECT)
        return np.exp((values - 0.5) * rng.uniform(0.2, 4 if self.modality == "photo" else 1.2))
