"""Random machined parts, at arbitrary scale."""

import math

import numpy as np
from numpy.random import Generator

from ftorch.synthesis.assets.extrusion import Polygon, extrude_polygon, make_arc, make_circle, make_rectangle
from ftorch.synthesis.assets.solids import Solid, make_box, make_cylinder, merge_solids, revolve_profile, sweep_circle


def make_extrusion(rng: Generator) -> Solid:
    """An extruded star-shaped polygon, stepped outline, or L, U, T or I section."""
    if rng.random() < 0.4:
        vertex_count = int(rng.integers(3, 11))
        radii = 1 - rng.choice([0, 0.3, 0.5]) * rng.random(vertex_count)
        outline = make_circle(radii, vertex_count) * [1, rng.choice([1, rng.uniform(0.4, 1)])]
        holes = [make_circle(rng.uniform(0.3, 0.9) * 0.2)] if vertex_count > 4 and rng.random() < 0.6 else []
        return extrude_polygon(outline, (0, rng.uniform(0.08, 1.2)), holes)
    if rng.random() < 0.5:
        x = np.cumsum(rng.uniform(0.15, 0.6, rng.integers(3, 7)))
        top = np.column_stack([np.repeat(x, 2)[1:-1], np.repeat(rng.permutation(7)[: len(x) - 1] + 1, 2) / 7])
        return extrude_polygon([(x[0], 0), (x[-1], 0), *top[::-1]], (0, rng.uniform(0.1, 1)))
    t, h = rng.uniform(0.08, 0.25), rng.uniform(0.6, 1.2)
    left, right = (1 - t) / 2, (1 + t) / 2
    base, flange = [(0, t), (0, 0), (1, 0), (1, t)], [(1, h - t), (1, h), (0, h), (0, h - t)]
    sections = [
        [*base[1:], (t, t), (t, h), (0, h)],
        [*base[1:3], (1, h), (1 - t, h), (1 - t, t), (t, t), (t, h), (0, h)],
        [*base, (right, t), (right, h), (left, h), (left, t)],
        [*base, (right, t), (right, h - t), *flange, (left, h - t), (left, t)],
    ]
    return extrude_polygon(sections[rng.integers(4)], (0, rng.uniform(0.5, 4))).rotate(math.pi / 2, axis=0)


def _sample_holes(rng: Generator, length: float, width: float) -> list[Polygon]:
    """Round holes, slots or cutouts on a grid inside a rectangle about the origin; some cells stay solid."""
    row_count = int(rng.integers(1, 3))
    column_count = int(rng.integers(1, 2 + min(3, int(row_count * length / width))))
    cell = np.array([length / column_count, width / row_count])
    radius, fill = rng.uniform(0.14, 0.3) * cell.min(), rng.choice([0.6, 1])
    slot, cutout = make_rectangle(0.7 * cell[0], 1.4 * radius, 0.65 * radius), make_rectangle(*(0.55 * cell))
    hole = [make_circle(radius), slot, cutout][rng.choice(3, p=[0.7, 0.18, 0.12])]
    centers = (np.indices((column_count, row_count)).reshape(2, -1).T + 0.5) * cell - [length / 2, width / 2]
    return [hole + center for center in centers if rng.random() < fill]


def _make_perforated_plate(rng: Generator, length: float, width: float, thickness: float, corner: float = 0) -> Solid:
    """A plate from x = 0 and z = 0, centered in y."""
    holes = _sample_holes(rng, 0.85 * length, 0.9 * width)
    plate = extrude_polygon(make_rectangle(length, width, corner), (0, thickness), holes)
    return plate.transform((length / 2, 0, 0))


def make_plate(rng: Generator) -> Solid:
    """A plate with holes, and sometimes a boss."""
    width, thickness = rng.uniform(0.2, 1), rng.uniform(0.025, 0.14)
    plate = _make_perforated_plate(rng, 1, width, thickness, rng.choice([0, rng.uniform(0.05, 0.25) * width]))
    if rng.random() < 0.6:
        return plate
    boss = _make_tube(rng.uniform(0.15, 0.3) * width, rng.uniform(0.4, 0.7), thickness + rng.uniform(0.05, 0.3))
    return merge_solids([plate, boss.transform((rng.choice([0.5, rng.uniform(0.25, 0.75)]), 0, 0))])


def make_bracket(rng: Generator) -> Solid:
    """An L, U, T or Z bracket with holes, and sometimes a gusset."""
    width, thickness = rng.uniform(0.3, 1.1), rng.uniform(0.03, 0.14)
    height, style = rng.choice([1, rng.uniform(0.4, 1), rng.uniform(0.4, 1)]), rng.choice(list("LLLUTZ"))
    base = _make_perforated_plate(rng, 1, width, thickness)
    leg = _make_perforated_plate(rng, height, width, thickness).rotate(-math.pi / 2, axis=1)
    leg_positions = {"U": [thickness, 1], "T": [(1 + thickness) / 2]}.get(style, [thickness])
    parts = [base, *(leg.transform((x, 0, 0)) for x in leg_positions)]
    if style == "Z":
        parts.append(base.transform((thickness - 1, 0, height - thickness)))
    elif style == "L" and rng.random() < 0.3:
        gusset = extrude_polygon([(0, 0), (0.7, 0), (0, 0.7 * height)], (-thickness / 2, thickness / 2))
        parts.append(gusset.rotate(math.pi / 2, axis=0))
    return merge_solids(parts)


def _make_tube(radius: float, bore_ratio: float, height: float) -> Solid:
    profile = [(0, radius), (height, radius), (height, bore_ratio * radius), (0, bore_ratio * radius)]
    return revolve_profile(profile, side_count=32, closed=True)


def make_flange(rng: Generator) -> Solid:
    """A round or square flange with a bolt circle and a hub."""
    hub_radius, thickness, bore_ratio = rng.uniform(0.3, 0.55), rng.uniform(0.08, 0.3), rng.uniform(0.5, 0.85)
    is_square = rng.random() < 0.3
    outline = make_rectangle(1.6, 1.6, 0.25) if is_square else make_circle(1, 48)
    centers = make_rectangle(1.1, 1.1) if is_square else make_circle(0.77, int(rng.choice([2, 3, 4, 4, 5, 6, 8])))
    bolt_holes = list(centers[:, None] + make_circle(rng.uniform(0.07, 0.14), 12))
    disk = extrude_polygon(outline, (0, thickness), [make_circle(bore_ratio * hub_radius, 32), *bolt_holes])
    return merge_solids([disk, _make_tube(hub_radius, bore_ratio, rng.uniform(0.05, 1)).transform((0, 0, thickness))])


def make_washer(rng: Generator) -> Solid:
    """A washer, spacer, flanged bushing or nut."""
    bore, style = rng.uniform(0.3, 0.75), rng.integers(5)
    if style == 0:
        return extrude_polygon(make_circle(1, 6), (0, rng.uniform(0.4, 1.2)), [make_circle(bore, 24)])
    if style == 1:
        thickness, height, radius = rng.uniform(0.1, 0.3), rng.uniform(0.6, 2), (1 + 2 * bore) / 3
        profile = [(0, 1), (thickness, 1), (thickness, radius), (height, radius), (height, bore), (0, bore)]
        return revolve_profile(profile, side_count=32, closed=True)
    return _make_tube(1, bore, rng.uniform(0.4, 2) if style == 2 else rng.uniform(0.06, 0.35))


def make_gear(rng: Generator) -> Solid:
    """A spur gear with a bore, and sometimes a hub."""
    tooth_count, bore, thickness = int(rng.integers(8, 31)), rng.uniform(0.12, 0.35), rng.uniform(0.12, 0.7)
    root = 1 - min(0.3, 4 / tooth_count)
    outline = make_circle(np.tile([root, 1, 1, root], tooth_count), 4 * tooth_count)
    gear = extrude_polygon(outline, (0, thickness), [make_circle(bore, 32)])
    hub = _make_tube(bore + 0.2, bore / (bore + 0.2), rng.uniform(0.15, 0.6)).transform((0, 0, thickness))
    return merge_solids([gear, hub]) if rng.random() < 0.5 else gear


def make_bolt(rng: Generator) -> Solid:
    """A bolt with a hexagonal, socket, countersunk or domed head."""
    radius, height, length = rng.uniform(1.5, 2), rng.uniform(1.1, 1.8), rng.uniform(3, 14)
    dome = make_arc(1, 0, 1.45, 6)[:, ::-1] * [height, radius]
    heads = [
        make_cylinder((0, height), radius, side_count=6),
        revolve_profile([(0, radius), (height, radius), (height, 0.9), (0.3, 0.9)], side_count=24),
        revolve_profile([(0, 1), (0.8, radius), (1, radius)], side_count=24),
        revolve_profile(dome, side_count=24),
    ]
    shank = revolve_profile([(-length, 0.8), (0.2 - length, 1), (0, 1)], side_count=24)
    return merge_solids([shank, heads[rng.choice(4, p=[0.55, 0.15, 0.15, 0.15])]])


def make_rod(rng: Generator) -> Solid:
    """A plain or stepped shaft, a bar, or a connecting rod, along x."""
    style = rng.integers(4)
    if style == 0:
        radius = 0.5 / rng.uniform(4, 30)
        return make_cylinder((0, 1), radius, axis=0, side_count=int(rng.choice([4, 6, 24, 24, 24])))
    if style == 1:
        radii, height = rng.uniform(0.09, 0.25, 2), rng.uniform(0.06, 0.2)
        eyes = [_make_tube(radius, 0.6, height).transform((x, 0, -height / 2)) for x, radius in enumerate(radii)]
        return merge_solids([*eyes, make_box((0.7 * radii[0], 1 - 0.7 * radii[1]), (-0.05, 0.05), (-0.025, 0.025))])
    step_count = int(rng.integers(2, 6))
    positions = np.repeat(np.cumsum(rng.uniform(0.1, 1, step_count + 1)), 2)[1:-1]
    radii = np.repeat(rng.uniform(0.3, 1, step_count), 2) * rng.uniform(0.1, 0.7)
    return revolve_profile(np.column_stack([positions, radii]), axis=0, side_count=32)


def make_pipe(rng: Generator) -> Solid:
    """A straight pipe, a tee, an elbow or a U-bend."""
    bore, style = rng.uniform(0.6, 0.88), rng.integers(6)
    if style < 2:
        length = rng.uniform(4, 12 if style else 7)
        pipe = _make_tube(1, bore, length).transform((0, 0, -length / 2)).rotate(math.pi / 2, axis=1)
        branch = _make_tube(rng.uniform(0.7, 1), bore, rng.uniform(1.5, 3)).transform((0, 0, 0.5))
        return pipe if style else merge_solids([pipe, branch])
    angle = math.radians(rng.choice([45, 90, 90, 90, 180]))
    arc = make_arc(rng.uniform(1.3, 4), 0, angle, 10)
    legs = rng.uniform(0.2, 3, rng.integers(1, 3))
    path = [arc[0] - [0, legs[0]], *arc, arc[-1] + legs[-1] * np.array([-math.sin(angle), math.cos(angle)])]
    pipe = sweep_circle(path, 1, inner_radius=bore * (rng.random() < 0.8), side_count=24)
    return pipe.rotate(math.pi / 2, axis=0)


def make_block(rng: Generator) -> Solid:
    """A block with pockets, and sometimes a step or mounting tabs."""
    width, height = rng.uniform(0.4, 1), rng.uniform(0.2, 0.7)
    floor, outline = height * rng.uniform(0.1, 0.7), make_rectangle(1, width, rng.choice([0, 0.08]))
    is_housing = rng.random() < 0.3
    pockets = [outline * (1 - 0.12 / np.array([1, width]))] if is_housing else _sample_holes(rng, 0.9, 0.9 * width)
    parts = [extrude_polygon(outline, (0, floor)), extrude_polygon(outline, (floor, height), pockets)]
    if rng.random() < 0.5:
        tab = _make_perforated_plate(rng, rng.uniform(0.2, 0.4), 0.6 * width, floor).transform((0.5, 0, 0))
        parts += [tab, tab.rotate(math.pi)][: rng.integers(1, 3)]
    return merge_solids(parts)
