"""Scenes with known answers, cut from gray photos, for the pursuit benchmarks."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import ftorch
from ftorch.pursuit.dictionary import convert_to_gray

MIN_TEMPLATE_STD = 0.06
"""The standard deviation that a crop needs to serve as a template."""


@dataclass(frozen=True)
class Scene:
    """An `(H, W)` image, `(T, h, w)` templates, and the `(template, x, y)` of each one that is present."""

    image: Tensor
    templates: Tensor
    truth: list[tuple[int, int, int]]


def load_photos(data: Path | None) -> list[Tensor]:
    """The photos of Linemod-Occluded, HIT-UAV and Zhang's calibration set; without `data`, fractal noise."""
    if data is None:
        generator = torch.Generator().manual_seed(0)
        return [_make_fractal_noise(generator) for _ in range(8)]
    patterns = "bop/lmo_photos/test/*/gray/*.png", "thermal/*.jpg", "corners/*.png"
    return [
        convert_to_gray(ftorch.io.read_photo(path), str(path))
        for pattern in patterns
        for path in sorted(data.glob(pattern))
    ]


class SceneGenerator:
    """Makes 8-bit scenes. The background, the occluder and the templates come from different photos."""

    def __init__(self, photos: list[Tensor], seed: int) -> None:
        self.photos, self.random, self.torch_generator = (
            photos,
            random.Random(seed),
            torch.Generator().manual_seed(seed),
        )

    def make_empty_scene(self, size: int, side: int, noise: float, template_count: int = 6) -> Scene:
        """A photo crop that holds none of the templates."""
        image, templates, _ = self._sample_parts(size, side, template_count)
        return Scene(self._add_noise(image, noise), templates, [])

    def make_occluded_scene(
        self, size: int, side: int, noise: float, occluded_fraction: float, template_count: int = 6
    ) -> Scene:
        """One template, with `occluded_fraction` of it behind a half-plane cut from another photo."""
        image, templates, occluder = self._sample_parts(size, side, template_count)
        index, x, y = self.random.randrange(template_count), *(self.random.randint(0, side - size) for _ in "xy")
        angle, pixels = self.random.uniform(0, math.tau), torch.arange(size)
        depth = pixels[:, None] * math.sin(angle) + pixels * math.cos(angle)
        image[y : y + size, x : x + size] = occluder.where(
            depth < depth.quantile(occluded_fraction), self._apply_gain(templates[index])
        )
        return Scene(self._add_noise(image, noise), templates, [(index, x, y)])

    def make_stacked_scene(self, size: int, side: int, noise: float, template_count: int = 6) -> Scene:
        """Three opaque templates, the lower two of them 20% to 60% occluded by those above."""
        image, templates, _ = self._sample_parts(size, side, template_count)
        truth = list(
            zip(
                self.random.sample(range(template_count), 3),
                *self._sample_overlapping_positions(size, side),
                strict=True,
            )
        )
        for index, x, y in truth:
            image[y : y + size, x : x + size] = self._apply_gain(templates[index])
        return Scene(self._add_noise(image, noise), templates, truth)

    def _sample_overlapping_positions(self, size: int, side: int) -> list[list[int]]:
        side = min(side, 3 * size)
        while True:
            xs, ys = ([self.random.randint(0, side - size) for _ in range(3)] for _ in "xy")
            top = torch.full((side, side), -1)
            for layer, (x, y) in enumerate(zip(xs, ys, strict=True)):
                top[y : y + size, x : x + size] = layer
            if all(0.4 <= (top == layer).sum() / size**2 <= 0.8 for layer in (0, 1)):
                return [xs, ys]

    def _sample_parts(self, size: int, side: int, template_count: int) -> tuple[Tensor, Tensor, Tensor]:
        background, occluder, *others = self.random.sample(self.photos, len(self.photos))
        templates = torch.stack([self._sample_template(others, size) for _ in range(template_count)])
        return self._sample_crop(background, side), templates, self._sample_crop(occluder, size)

    def _sample_template(self, photos: list[Tensor], size: int) -> Tensor:
        while (crop := self._sample_crop(self.random.choice(photos), size)).std() < MIN_TEMPLATE_STD:
            pass
        return crop

    def _sample_crop(self, photo: Tensor, size: int) -> Tensor:
        y, x = (self.random.randint(0, length - size) for length in photo.shape)
        return photo[y : y + size, x : x + size].clone()

    def _apply_gain(self, template: Tensor) -> Tensor:
        return self.random.uniform(0.6, min(1.2, 1 / float(template.max()))) * template

    def _add_noise(self, image: Tensor, noise: float) -> Tensor:
        noisy = image + noise * torch.randn(image.shape, generator=self.torch_generator)
        return (noisy.clamp(0, 1) * 255).round() / 255


def _make_fractal_noise(generator: torch.Generator) -> Tensor:
    layers = (torch.randn(1, 1, 2**level, 2**level, generator=generator) * 0.8**level for level in range(2, 10))
    return (0.5 + 0.2 * sum(interpolate(layer, (1088, 1920), mode="bilinear") for layer in layers))[0, 0].clamp(0, 1)
