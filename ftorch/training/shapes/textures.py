"""Procedural textures, noise and 2D primitives."""

import math
import string

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

TEXTURE_SIDE = 256
_CHARACTERS = list(string.ascii_letters + string.digits)


def make_texture(rng: Generator) -> NDArray:
    """A square texture from 0 to 1: fractal noise, overlapping primitives, lines of text, a grid or binary markers."""
    side, kind = (
        TEXTURE_SIDE,
        rng.choice(["noise", "primitives", "text", "grid", "markers"], p=[0.3, 0.4, 0.1, 0.1, 0.1]),
    )
    noise = make_fractal_noise(rng, (side, side), roughness=rng.uniform(0.45, 1.1))
    if kind == "noise":
        return 1 / (1 + np.exp(-noise * sample_log_uniform(rng, 0.5, 4)))
    canvas, pitch = np.full((side, side), rng.integers(256), np.uint8), int(rng.integers(12, 50))
    color = (int(canvas[0, 0]) + int(rng.integers(70, 186))) % 256
    if kind == "primitives":
        for _ in range(int(sample_log_uniform(rng, 15, 300))):
            draw_primitive(canvas, rng, size=sample_log_uniform(rng, 4, 70), color=int(rng.integers(256)))
    for y in range(0, side + pitch, pitch):
        if kind == "text":
            text = "".join(rng.choice(_CHARACTERS, 40))
            cv2.putText(canvas, text, (0, y), cv2.FONT_HERSHEY_SIMPLEX, pitch / 35, (color,), pitch // 12, cv2.LINE_AA)
        elif kind == "grid":
            canvas[y : y + pitch // 6] = canvas[:, 3 * y // 2 : 3 * y // 2 + pitch // 8] = color
        elif kind == "markers":
            for x in range(0, side, pitch):
                cells = np.pad(np.pad(rng.random((3, 3)) < 0.5, 1, constant_values=True), 1).astype(np.uint8)
                region = canvas[y : y + pitch, x : x + pitch]
                marker = cv2.resize(cells, (pitch, pitch), interpolation=cv2.INTER_NEAREST)
                region[marker[: region.shape[0], : region.shape[1]] > 0] = color
    return (canvas / np.float32(255) + rng.uniform(0, 0.06) * noise).clip(0, 1)


def draw_primitive(canvas: NDArray, rng: Generator, *, size: float, color: int) -> None:
    """Draw a rectangle, polygon, ellipse, ring, curve or long band at a random position of a uint8 canvas."""
    center, angle, kind = rng.uniform(0, canvas.shape[::-1]), rng.uniform(0, 180), rng.integers(8)
    sides = (size, size * rng.uniform(0.2, 1)) if kind else (8 * size, size * rng.uniform(0.03, 0.5))
    box, thickness = (center.tolist(), sides, angle), int(rng.integers(1, 5))
    if kind < 3:
        corners = cv2.boxPoints(box) + rng.normal(0, 0.05 * sides[1], (4, 2))
        cv2.fillPoly(canvas, [corners.astype(np.int32)], (color,), cv2.LINE_AA)
    elif kind < 5:
        corners = cv2.convexHull(rng.normal(center, 0.35 * size, (rng.integers(3, 8), 2)).astype(np.int32))
        cv2.fillPoly(canvas, [corners], (color,), cv2.LINE_AA)
    elif kind < 7:
        cv2.ellipse(canvas, box, (color,), thickness if rng.random() < 0.25 else -1, cv2.LINE_AA)
    else:
        headings = angle + rng.normal(0, 0.35, 30).cumsum()
        curve = center + (0.12 * size * np.stack([np.cos(headings), np.sin(headings)], 1)).cumsum(0)
        cv2.polylines(canvas, [curve.astype(np.int32)], False, (color,), thickness, cv2.LINE_AA)


def make_fractal_noise(rng: Generator, shape: tuple[int, ...], *, roughness: float) -> NDArray:
    """Noise of unit variance, in which each octave has `roughness` times the amplitude of the coarser one."""
    noise, amplitude = rng.standard_normal((3, 4), np.float32), 1.0
    while 2 * len(noise) < shape[0]:
        noise, amplitude = np.asarray(cv2.pyrUp(noise), np.float32), amplitude * roughness
        noise += amplitude * rng.standard_normal(noise.shape, np.float32)
    return cv2.resize((noise - noise.mean()) / noise.std(), (shape[1], shape[0]))


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
