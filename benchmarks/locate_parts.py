"""Seeded references of untextured parts."""

import math

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from ftorch.synthesis import make_random_shape

PART_KINDS = ("polygon", "plate", "smooth", "bracket", "wrench", "gear", "letter", "union", "mosaic")
HELD_OUT_KINDS = ("gasket", "silhouette")  # neither the verifier nor any constant was fitted on these
_SUPERSAMPLING = 4


def make_part(generator: np.random.Generator, kind: str, size: int) -> np.ndarray:
    """A `(2, size, size)` reference of gray levels and opacity, with 1 to 4 flat levels and no exact symmetry."""
    side = size * _SUPERSAMPLING
    mask = np.zeros((side, side), np.uint8)
    levels = generator.permutation(np.linspace(0.1, 0.9, 4)) + generator.uniform(-0.05, 0.05, 4)
    gray = np.full((side, side), levels[0], np.float32)

    def to_pixels(points):
        return np.round((np.asarray(points) * 0.48 + 0.5) * side).astype(np.int32)

    def to_cartesian(angles, radii):
        return to_pixels(np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1))

    def draw_disc(center, radius, value):
        cv2.circle(mask, to_pixels(center), round(radius * 0.48 * side), value, -1)

    def draw_line(canvas, start, end, width, value):
        cv2.line(canvas, to_pixels(start), to_pixels(end), value, max(1, round(width * 0.48 * side)))

    uniform, angles = generator.uniform, np.linspace(0, math.tau, 720, endpoint=False)
    if kind in ("polygon", "plate", "mosaic"):
        count = generator.integers(5, 10)
        vertex_angles = (np.arange(count) + uniform(-0.35, 0.35, count)) * math.tau / count
        cv2.fillPoly(mask, [to_cartesian(vertex_angles, uniform(0.45, 1, count))], 1)
    elif kind in ("smooth", "gasket"):
        radii = 1 + sum(uniform(0.08, 0.2) * np.cos(order * angles + uniform(0, math.tau)) for order in (2, 3, 4, 5))
        cv2.fillPoly(mask, [to_cartesian(angles, radii / radii.max())], 1)
        if kind == "gasket":
            cv2.fillPoly(mask, [to_cartesian(angles, uniform(0.65, 0.85) * radii / radii.max())], 0)
            for index in generator.choice(len(angles), 3):
                center = 0.8 * radii[index] / radii.max() * np.array([np.cos(angles[index]), np.sin(angles[index])])
                draw_disc(center, 0.17, 1)
                draw_disc(center, 0.08, 0)
    elif kind == "union":
        center = uniform(-0.4, 0.4, 2)
        for index in range(generator.integers(3, 7)):
            start, center = center, (-0.5 * center + uniform(-0.5, 0.5, 2)).clip(-0.55, 0.55)
            draw_line(mask, start, center, uniform(0.05, 0.3), 1)
            axes = side * uniform(0.08, 0.4, 2) * (0.5 if index > 3 else 1)
            box = to_pixels(center).tolist(), axes.tolist(), generator.choice([0, 0, uniform(0, 180)])
            for canvas, value in ((mask, int(index <= 3)), (gray, levels[index % 4] if size % 2 else levels[0])):
                if index % 3 == 2:
                    cv2.ellipse(canvas, box, float(value), -1)
                else:
                    cv2.fillPoly(canvas, [cv2.boxPoints(box).astype(np.int32)], float(value))
    elif kind == "silhouette":
        mesh = make_random_shape(
            int(generator.integers(2**31)), family=generator.choice(["drill", "clamp", "figurine", "vehicle"])
        )
        xy = Rotation.random(rng=generator).apply(np.array(mesh.vertices))[:, :2]
        xy -= (xy.min(0) + xy.max(0)) / 2
        for triangle in to_pixels(xy / abs(xy).max())[mesh.faces]:
            cv2.fillConvexPoly(mask, triangle, 1)
    elif kind == "bracket":
        height = uniform(0.4, 0.7)
        base_width = uniform(0.3, 0.5)
        arm_width = uniform(0.3, 0.5)
        arm_x = uniform(-1, -0.4)
        cv2.rectangle(mask, to_pixels([-0.85, height - base_width]), to_pixels([0.85, height]), 1, -1)
        cv2.rectangle(
            mask, to_pixels([max(arm_x, -0.85), -height]), to_pixels([max(arm_x, -0.85) + arm_width, height]), 1, -1
        )
        draw_disc([0.55, height - base_width / 2], 0.08, 0)
    elif kind == "wrench":
        bend = uniform(-0.3, 0.3)
        draw_line(mask, [-0.65, 0], [0.75, bend], uniform(0.15, 0.25), 1)
        for center, radius, value in (([-0.65, 0], 0.35, 1), ([0.75, bend], 0.24, 1), ([0.75, bend], 0.12, 0)):
            draw_disc(center, radius, value)
        draw_line(mask, [-0.68, 0], [-1.2, uniform(-0.3, 0.3)], 0.28, 0)
    elif kind == "gear":
        teeth = np.clip(2 * np.sin(generator.integers(7, 13) * angles), -1, 1)
        has_teeth = np.cos(angles) + np.cos(2 * angles + 1) < uniform(0.3, 0.8)
        cv2.fillPoly(mask, [to_cartesian(angles, 0.85 + 0.12 * np.where(has_teeth, teeth, -1))], 1)
        draw_disc(uniform(0.1, 0.25, 2), 0.22, 0)
    else:
        glyph = np.zeros((400, 400), np.uint8)
        cv2.putText(glyph, generator.choice(list("FGJKPQR245")), (80, 300), cv2.FONT_HERSHEY_SIMPLEX, 8, 255, 20)
        left, top, width, height = cv2.boundingRect(glyph)
        mask = cv2.resize(np.pad(glyph[top : top + height, left : left + width], 8), (side, side)) > 127
    if kind == "plate":
        for _ in range(generator.integers(0, 3)):
            draw_disc(uniform(-0.4, 0.4, 2), uniform(0.05, 0.12), 0)
        cv2.fillPoly(gray, [to_pixels(uniform(-1, 1, (3, 2)))], float(levels[1]))
        draw_line(gray, uniform(-0.5, 0.5, 2), uniform(-0.5, 0.5, 2), uniform(0.04, 0.1), float(levels[2]))
    elif kind == "mosaic":
        sites = uniform(0.2, 0.8, (generator.integers(3, 8), 2, 1, 1)) * side
        gray = levels[np.square(np.mgrid[:side, :side] - sites).sum(1).argmin(0) % 4]
    elif generator.random() < 0.25:
        draw_line(gray, [uniform(-1, 1), -2], [uniform(-1, 1), 2], 0.5, float(levels[1]))
    planes = (
        cv2.resize(plane.astype(np.float32), (size, size), interpolation=cv2.INTER_AREA) for plane in (gray, mask)
    )
    return np.stack(list(planes))
