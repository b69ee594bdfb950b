"""Random household items, tools and toys, at arbitrary scale with z up."""

import math

import numpy as np
from numpy.random import Generator
from scipy.interpolate import PchipInterpolator

from ftorch.synthesis.assets.extrusion import extrude_polygon, make_arc, make_circle, make_rectangle
from ftorch.synthesis.assets.implicit import Capsule, blend_capsules
from ftorch.synthesis.assets.solids import (
    Solid,
    loft_rings,
    make_box,
    make_cylinder,
    merge_solids,
    revolve_profile,
    sweep_circle,
)


def make_carton(rng: Generator) -> Solid:
    """A box with sharp or rounded edges."""
    width, height = rng.uniform(0.2, 1), rng.uniform(0.2, 1.5)
    radius = min(width, height) * rng.choice([0.02, 0.06, rng.uniform(0.1, 0.4)])
    bevel = min(radius, 0.05)
    outline = make_rectangle(1, width, radius)
    inset = outline * (1 - 2 * bevel / np.array([1, width]))
    levels = (inset, 0), (outline, bevel), (outline, height - bevel), (inset, height)
    return loft_rings([np.insert(ring, 2, z, axis=1) for ring, z in levels])


def make_can(rng: Generator) -> Solid:
    """A cylindrical can with recessed ends."""
    height, recess = rng.uniform(0.6, 4), rng.uniform(0.01, 0.12)
    top = rng.choice([1, 1, rng.uniform(0.8, 1.2)])
    profile = [(recess, 0.9), (0, 0.94), (0, 1), (height, top), (height, 0.94 * top), (height - recess, 0.9 * top)]
    return revolve_profile(profile, side_count=32)


def make_bottle(rng: Generator) -> Solid:
    """A round or flattened bottle with a cap, and sometimes a spout."""
    shoulder, neck = rng.uniform(0.45, 0.75), rng.uniform(0.25, 0.6)
    heights = [0, 0.04, shoulder / 2, shoulder, rng.uniform(shoulder + 0.08, 0.88), 0.9]
    z = np.concatenate([[0, 0.02], np.linspace(0.04, 0.9, 18)])
    radii = PchipInterpolator(heights, [0.8, 0.97, rng.uniform(0.8, 1.05), 1, neck, neck])(z)
    profile = [*np.column_stack([z, radii]), (0.9, 1.15 * neck), (1, 1.1 * neck)]
    radius = rng.uniform(0.13, 0.33)
    bottle = revolve_profile(profile, side_count=28).transform(scale=(radius, radius * rng.choice([1, 0.75, 0.55]), 1))
    spout = make_box((-0.07, rng.uniform(0.12, 0.25)), (-0.04, 0.04), (0.98, 1.08))
    return merge_solids([bottle, spout]) if rng.random() < 0.2 else bottle


def _make_vessel(height: float, foot: float, bulge: float, wall: float) -> Solid:
    """An open vessel whose rim has radius 1. A higher `bulge` widens it sooner above the `foot`."""
    fractions = np.linspace(0, 1, 9) ** 1.5
    outer = np.column_stack([height * fractions, 1 - (1 - foot) * (1 - fractions) ** bulge])
    inner = np.column_stack([wall + (height - wall) * fractions, outer[:, 1] - wall])
    return revolve_profile([*outer, *inner[::-1]], side_count=36)


def make_bowl(rng: Generator) -> Solid:
    """A bowl, a deep plate or a pan."""
    bowl = _make_vessel(rng.uniform(0.2, 1), rng.uniform(0.35, 0.85), rng.uniform(1.2, 3), rng.uniform(0.04, 0.08))
    rim = bowl.vertices[:, 2].max()
    handle = make_box((0.96, rng.uniform(1.6, 2.6)), (-0.12, 0.12), (rim - 0.12, rim))
    return merge_solids([bowl, handle]) if rng.random() < 0.15 else bowl


def make_mug(rng: Generator) -> Solid:
    """A mug or a pitcher, with a handle."""
    height, radius = rng.uniform(1.5, 3.2), rng.uniform(0.07, 0.13)
    cup = _make_vessel(height, rng.uniform(0.8, 1.1), rng.uniform(1, 4), rng.uniform(0.06, 0.12))
    path = make_arc(1, -1.6, 1.6, 12) * [rng.uniform(0.55, 0.9), rng.uniform(0.22, 0.33) * height]
    handle = sweep_circle(path, radius, side_count=8).transform((0.92, 0, 0.55 * height), scale=(1, 1.5, 1))
    return merge_solids([cup, handle])


def make_drill(rng: Generator) -> Solid:
    """A pistol-grip tool: a power drill, a heat gun or a hair dryer."""
    front, back, radius = rng.uniform(0.35, 0.6), rng.uniform(0.15, 0.4), rng.uniform(0.11, 0.19)
    rake, grip_radius = rng.uniform(-0.2, 0.03), rng.uniform(0.08, 0.11)
    capsules = [
        Capsule((-back, 0, 0.8), (front, 0, 0.8), radius, radius * rng.uniform(0.6, 1)),
        Capsule((0, 0, 0.75), (rake, 0, 0.15), grip_radius, 0.9 * grip_radius),
        Capsule((0.12, 0, 0.62), (0.12, 0, 0.55), 0.04, 0.04),
    ]
    chuck = [(front, 0.08), (front + 0.2, 0.08), (front + rng.uniform(0.24, 0.4), 0.04)]
    parts = [blend_capsules(capsules, 0.03), revolve_profile(chuck, axis=0, side_count=16).transform((0, 0, 0.8))]
    if rng.random() < 0.75:
        battery = extrude_polygon(make_rectangle(rng.uniform(0.35, 0.55), rng.uniform(0.24, 0.36), 0.05), (-0.05, 0.16))
        parts.append(battery.transform((rake + rng.uniform(0, 0.12), 0, 0)))
    return merge_solids(parts)


def make_clamp(rng: Generator) -> Solid:
    """A C-clamp with its screw, or a spring clamp."""
    thickness = rng.uniform(0.15, 0.4)
    if rng.random() < 0.5:
        spread, jaw = rng.uniform(0.35, 0.8), rng.uniform(0.25, 0.45)
        x, y = [-1.3, -0.7, 0, 0.5, 0.9], np.array([spread, 0.6 * spread, 0.12, jaw, 0.08])
        arm = extrude_polygon([*np.column_stack([x, y - 0.08]), *np.column_stack([x, y + 0.1])[::-1]], (-1, 1))
        arm = arm.transform(scale=(1, 1, thickness / 2))
        pivot = make_cylinder((-0.6 * thickness, 0.6 * thickness), 0.22, side_count=16)
        return merge_solids([arm, arm.rotate(math.pi, axis=0), pivot])
    outer, inner = (make_arc(radius, -0.15, math.pi + 0.15, 12) for radius in (1, rng.uniform(0.6, 0.8)))
    frame = extrude_polygon(np.concatenate([outer, inner[::-1]]) * [1, rng.uniform(0.8, 1.3)], (-thickness, thickness))
    end = rng.uniform(1.4, 2.2)
    screw, bar = make_cylinder((end - 2, end), 0.1, axis=0), make_cylinder((-0.5, 0.5), 0.05, axis=1)
    return merge_solids([frame.transform(scale=(1, 1, 0.5)), screw, bar.transform((end - 0.1, 0, 0))])


def make_scissors(rng: Generator) -> Solid:
    """Scissors, closed or partly open."""
    blade_length, angle = rng.uniform(0.8, 1.4), rng.choice([0, rng.uniform(0, 0.35)])
    blade = extrude_polygon([(-0.45, -0.17), (0, -0.07), (blade_length, 0), (0, 0.07), (-0.45, -0.05)], (0, 0.03))
    halves = []
    for radii in rng.uniform([0.22, 0.16], [0.38, 0.21], (2, 2)):
        outline = make_circle(1, 20)
        ring = extrude_polygon(outline * radii, (-0.05, 0.05), [outline * (radii - 0.07)])
        halves.append(merge_solids([blade, ring.transform((-0.38 - radii[0], -radii[1], 0))]).rotate(angle))
    return merge_solids([halves[0], halves[1].rotate(math.pi, axis=0)])


def make_hand_tool(rng: Generator) -> Solid:
    """A hammer, a screwdriver or a wrench, along x."""
    style, radius = rng.integers(3), rng.uniform(0.035, 0.07)
    if style == 0:
        head = revolve_profile([(-0.2, rng.uniform(0.02, 0.07)), (-0.04, 0.07), (0.16, 0.07)], axis=1, side_count=8)
        return merge_solids([revolve_profile([(-1, radius), (0, 0.03)], axis=0, side_count=16), head])
    if style == 1:
        end = rng.uniform(0.35, 0.55)
        grip = [(0, 0.6 * radius), (0.03, radius), (end - 0.1, radius), (end - 0.05, 0.6 * radius), (end, radius)]
        return revolve_profile([*grip, (end, 0.018), (1, 0.018)], axis=0, side_count=16)
    jaw = np.concatenate([make_arc(0.13, 0.5, math.tau - 0.5, 12), [(-0.01, -0.05), (-0.01, 0.05)]])
    head = extrude_polygon(jaw, (-0.03, 0.03)).rotate(rng.uniform(0, 0.4)).transform((1, 0, 0))
    ring = extrude_polygon(make_circle(0.1), (-0.035, 0.035), [make_circle(0.06)])
    return merge_solids([head, ring, make_box((0.07, 0.93), (-radius, radius), (-0.02, 0.02))])


def make_figurine(rng: Generator) -> Solid:
    """A smooth animal on two or four legs, with a head, a snout, ears and a tail."""
    is_biped, girth = rng.random() < 0.5, rng.uniform(0.2, 0.42)
    leg_length, limb_radius, head_radius = rng.uniform(0.2, 0.7), rng.uniform(0.08, 0.16), rng.uniform(0.17, 0.34)
    hip = np.array([0, 0, leg_length])
    chest = hip + rng.uniform(0.6, 1.2) * np.array([0.15, 0, 0.6] if is_biped else [0.8, 0, 0.1])
    head = chest + rng.uniform([0, -0.12, 0.25], [0.35, 0.12, 0.55])
    snout = head + rng.uniform([0.15, -0.15, -0.12], [0.45, 0.15, 0.05])
    capsules = [
        Capsule(hip, chest, girth, girth * rng.uniform(0.7, 1.1)),
        Capsule(chest, head, 0.13, 0.11),
        Capsule(head, snout, head_radius, rng.uniform(0.06, 0.15)),
        Capsule(hip, hip + rng.uniform([-0.7, -0.3, -0.15], [-0.2, 0.3, 0.6]), 0.1, 0.07),
    ]
    ear = rng.uniform([-0.15, 0.05, 0], [0.05, 0.3, 0.5])
    for side in (np.array([1, 1, 1]), np.array([1, -1, 1])):
        offset = side * [0, 0.7 * girth, 0]
        hand = chest + side * rng.uniform([-0.1, 0.2, -0.5], [0.5, 0.6, 0.3]) if is_biped else chest * [1, 1, 0]
        foot = side * rng.uniform([-0.1, 0, 0], [0.25, 0.1, 0])
        capsules += [
            Capsule(hip + offset, foot + offset, 1.2 * limb_radius, limb_radius),
            Capsule(chest + offset, hand + offset, limb_radius, 0.8 * limb_radius),
            Capsule(head + 0.5 * offset, head + 0.5 * offset + side * ear, 0.08, 0.06),
        ]
    return blend_capsules(capsules, rng.uniform(0.025, 0.07))


def make_blob(rng: Generator) -> Solid:
    """A smooth free-form object: a fruit, a stone or a molded part."""
    joints, capsules = [np.zeros(3)], []
    scale = rng.uniform(0.15, 0.5, 3)
    for _ in range(rng.integers(2, 7)):
        start = joints[rng.integers(len(joints))]
        joints.append(start + scale * rng.normal(size=3))
        capsules.append(Capsule(start, joints[-1], rng.uniform(0.12, 0.35), rng.uniform(0.08, 0.3)))
    return blend_capsules(capsules, rng.uniform(0.02, 0.1)).transform(scale=rng.uniform(0.65, 1, 3))
