"""Low-polygon vehicles at their true sizes, with z up and the front toward +x."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.random import Generator

from ftorch.core.checks import check_choice
from ftorch.core.files import PathLike
from ftorch.geometry.mesh import Mesh
from ftorch.io import load_meshes
from ftorch.synthesis.assets.solids import Solid, make_box, make_cylinder, make_hull, merge_solids, revolve_profile

VEHICLES = ("car", "van", "carrier", "truck", "tank")

_PREFIX = "builtin:"


def vehicle(name: str) -> Mesh:
    """Build a built-in vehicle.

    Args:
        name: One of `VEHICLES`. The carrier, the truck and the tank approximate the M113, the M35 and the M60.

    >>> [round(float(side), 2) for side in vehicle("car").extents]
    [4.3, 1.78, 1.46]
    """
    check_choice(name, "a built-in vehicle", VEHICLES)
    parts = {"car": _make_car, "van": _make_van, "carrier": _make_carrier, "truck": _make_truck, "tank": _make_tank}[
        name
    ]()
    return merge_solids(parts).to_mesh(name)


def make_random_vehicle(rng: Generator) -> Solid:
    """A car, van, truck or tracked vehicle with random proportions, at true size."""
    makers = _make_random_car, _make_random_truck, _make_random_tracked_vehicle
    return merge_solids(makers[rng.choice(3, p=[0.5, 0.25, 0.25])](rng))


def resolve_meshes(
    meshes: Iterable[Mesh | PathLike] | Mesh | PathLike,
    *,
    units: str | None = None,
    length: float | None = None,
    up: str | None = None,
) -> list[Mesh]:
    """Load meshes as `ftorch.io.load_meshes` does, and also accept built-in vehicles.

    Args:
        meshes: Meshes, mesh files, or names such as `"builtin:car"`.
        units: The files' units: `"m"`, `"cm"`, `"mm"` or `"in"`.
        length: In place of `units`, the longest side of each file's mesh in meters.
        up: The files' up axis.
    """
    sources = [meshes] if isinstance(meshes, Mesh | str | os.PathLike) else meshes
    resolved = [_resolve_builtin(source) for source in sources]
    return load_meshes(resolved, units=units, length=length, up=up)


def _resolve_builtin(source: Mesh | PathLike) -> Mesh | PathLike:
    return vehicle(str(source).removeprefix(_PREFIX)) if str(source).startswith(_PREFIX) else source


def _make_wheels(axles: Sequence[float], *, radius: float, outer: float, width: float) -> list[Solid]:
    sides = (outer - width, outer), (-outer, width - outer)
    return [make_cylinder(side, radius, axis=1).transform((x, 0, radius)) for x in axles for side in sides]


def _make_tracks(rear: float, front: float, *, height: float, outer: float, width: float) -> list[Solid]:
    half_width, idler_height = width / 2, 0.55 * height
    ends = (rear, idler_height), (rear + 0.7, 0), (front - 0.9, 0), (front, idler_height)
    track = make_hull([(x, floor, 0.8 * height, height, half_width, half_width) for x, floor in ends])
    return [track.transform((0, side * (outer - half_width), 0)) for side in (1, -1)]


def _make_car() -> list[Solid]:
    stations = [
        (-2.15, 0.38, 0.62, 0.72, 0.66, 0.60),
        (-2.02, 0.28, 0.88, 1.02, 0.82, 0.68),
        (-1.65, 0.22, 0.95, 1.08, 0.88, 0.70),
        (-0.95, 0.18, 0.94, 1.43, 0.89, 0.58),
        (-0.30, 0.18, 0.92, 1.46, 0.89, 0.60),
        (0.30, 0.18, 0.90, 1.41, 0.89, 0.59),
        (1.10, 0.18, 0.86, 0.98, 0.88, 0.74),
        (1.85, 0.22, 0.68, 0.80, 0.82, 0.64),
        (2.15, 0.28, 0.52, 0.62, 0.56, 0.48),
    ]
    return [make_hull(stations), *_make_wheels([-1.3, 1.32], radius=0.32, outer=0.885, width=0.22)]


def _make_van() -> list[Solid]:
    stations = [
        (-2.55, 0.38, 1.15, 1.95, 0.92, 0.78),
        (-2.35, 0.28, 1.15, 2.05, 0.98, 0.82),
        (0.95, 0.24, 1.15, 2.02, 0.98, 0.80),
        (1.80, 0.24, 1.08, 1.22, 0.97, 0.84),
        (2.38, 0.28, 0.85, 0.98, 0.90, 0.74),
        (2.55, 0.32, 0.60, 0.70, 0.70, 0.62),
    ]
    return [make_hull(stations), *_make_wheels([-1.5, 1.65], radius=0.35, outer=0.975, width=0.24)]


def _make_carrier() -> list[Solid]:
    stations = [
        (-2.43, 0.60, 1.70, 1.85, 1.27, 1.27),
        (-2.25, 0.42, 1.70, 1.85, 1.27, 1.27),
        (1.55, 0.42, 1.70, 1.85, 1.27, 1.27),
        (2.43, 0.90, 1.00, 1.05, 1.27, 1.27),
    ]
    cupola = revolve_profile([(1.85, 0.48), (2.15, 0.42), (2.22, 0.25)], side_count=8).transform((0.3, 0, 0))
    gun = make_box((0.4, 1.5), (-0.06, 0.06), (2.33, 2.45)), make_box((0.45, 0.75), (-0.12, 0.12), (2.15, 2.5))
    return [make_hull(stations), cupola, *gun, *_make_tracks(-2.35, 2.3, height=0.85, outer=1.34, width=0.38)]


def _make_truck() -> list[Solid]:
    canopy = make_hull([(x, 1.25, 2.55, 2.9, 1.2, 0.85) for x in (-3.35, 0.35)])
    cab = make_hull(
        [(0.55, 0.85, 1.8, 2.4, 1.0, 0.9), (1.55, 0.85, 1.8, 2.4, 1.0, 0.9), (1.75, 0.85, 1.7, 1.8, 1.0, 0.9)]
    )
    hood = make_hull([(1.75, 0.9, 1.6, 1.8, 0.62, 0.5), (3.1, 0.9, 1.5, 1.68, 0.5, 0.4)])
    fenders, bumper = (
        make_box((1.75, 3.0), (-1.1, 1.1), (1.12, 1.22)),
        make_box((3.15, 3.35), (-1.1, 1.1), (0.78, 0.98)),
    )
    frame = make_box((-3.2, 3.2), (-0.45, 0.45), (0.6, 1.25))
    return [
        canopy,
        cab,
        hood,
        fenders,
        bumper,
        frame,
        *_make_wheels([-2.35, -1.1, 2.35], radius=0.52, outer=1.15, width=0.4),
    ]


def _make_tank() -> list[Solid]:
    stations = [
        (-3.47, 0.85, 1.55, 1.80, 1.70, 1.20),
        (-2.90, 0.45, 1.55, 1.88, 1.75, 1.25),
        (-1.20, 0.45, 1.45, 1.70, 1.75, 1.30),
        (2.20, 0.45, 1.40, 1.62, 1.75, 1.20),
        (3.47, 1.00, 1.10, 1.15, 1.60, 1.10),
    ]
    turret = [
        (-1.75, 2.00, 2.35, 2.60, 0.85, 0.65),
        (-0.60, 1.65, 2.20, 2.75, 1.35, 0.95),
        (0.90, 1.60, 2.10, 2.70, 1.30, 0.85),
        (2.10, 1.85, 2.15, 2.40, 0.45, 0.35),
    ]
    cupola = revolve_profile([(2.65, 0.52), (3.05, 0.46), (3.25, 0.25)], side_count=8).transform((-0.1, -0.42, 0))
    barrel = revolve_profile([(2.0, 0.14), (5.85, 0.09)], axis=0, side_count=6).transform((0, 0, 2.15))
    return [
        make_hull(stations),
        make_hull(turret),
        cupola,
        barrel,
        *_make_tracks(-3.3, 3.35, height=1.2, outer=1.81, width=0.7),
    ]


def _make_random_car(rng: Generator) -> list[Solid]:
    """A sedan, hatchback, SUV, pickup or van. The stations' x are fractions of the length, from the rear."""
    # The lower and upper bounds of: length, width, height, start of the rear window, end of the windshield.
    styles = [
        [(4.2, 1.7, 1.36, 0.1, 0.7), (5.0, 1.9, 1.5, 0.18, 0.78)],
        [(3.4, 1.6, 1.4, 0.035, 0.72), (4.4, 1.8, 1.6, 0.05, 0.82)],
        [(4.2, 1.75, 1.55, 0.035, 0.7), (5.0, 2.0, 1.9, 0.05, 0.78)],
        [(5.0, 1.8, 1.7, 0.33, 0.72), (5.8, 2.05, 1.95, 0.42, 0.78)],
        [(4.5, 1.8, 1.85, 0.031, 0.82), (6.2, 2.05, 2.7, 0.035, 0.9)],
    ]
    style = rng.integers(len(styles))
    length, width, height, cabin_start, cabin_end = rng.uniform(*np.array(styles[style]))
    beltline, floor = min(rng.uniform(0.58, 0.66) * height, 1.25), rng.uniform(0.15, 0.28)
    roof_start = cabin_start + (rng.uniform(0.06, 0.18) if style < 2 else rng.uniform(0.01, 0.06))
    roof_end, half_width = cabin_end - rng.uniform(0.1, 0.19), width / 2
    roof_width, nose = half_width * rng.uniform(0.62, 0.85), rng.uniform(0.7, 0.95) * beltline
    stations = [
        (0, floor + 0.18, 0.65 * beltline, 0.8 * beltline, 0.78 * half_width, 0.7 * half_width),
        (0.03, floor + 0.08, 0.95 * beltline, beltline + 0.05, 0.94 * half_width, 0.8 * half_width),
        (cabin_start, floor + 0.03, beltline, beltline + 0.1, 0.98 * half_width, 0.82 * half_width),
        (roof_start, floor, beltline, height - 0.04, half_width, roof_width),
        ((roof_start + roof_end) / 2, floor, beltline, height, half_width, roof_width),
        (roof_end, floor, 0.97 * beltline, height - 0.05, half_width, roof_width),
        (cabin_end, floor, 0.93 * beltline, beltline + 0.06, half_width, 0.84 * half_width),
        (0.95, floor + 0.04, 0.85 * nose, nose, 0.92 * half_width, 0.74 * half_width),
        (1, floor + 0.1, 0.65 * nose, 0.8 * nose, 0.66 * half_width, 0.56 * half_width),
    ]
    axles = [length * rng.uniform(0.16, 0.23), length * rng.uniform(0.79, 0.84)]
    wheels = _make_wheels(axles, radius=floor + rng.uniform(0.12, 0.16), outer=half_width + 0.005, width=0.23)
    return [make_hull(stations).transform(scale=(length, 1, 1)), *wheels]


def _make_random_truck(rng: Generator) -> list[Solid]:
    """A box truck, flatbed or tanker, with or without a hood. The cab starts at x = 0."""
    cargo_length, half_width, deck = rng.uniform([3, 1.05, 0.95], [7, 1.25, 1.35])
    cab_length, roof, cargo_top = rng.uniform([1.3, 2.2, 2.5], [2.1, 3, 3.7])
    hood_length, cab_width = rng.choice([0.1, rng.uniform(0.8, 1.6)]), half_width * rng.uniform(0.82, 1)
    front, rear = cab_length + hood_length, -0.15 - cargo_length
    roofline = (0, roof), (cab_length - 0.3, roof), (cab_length, 0.72 * roof)
    cab = make_hull([(x, 0.7, 0.68 * roof, z, cab_width, 0.88 * cab_width) for x, z in roofline])
    hood = make_box((cab_length, front), (-0.7 * cab_width, 0.7 * cab_width), (0.7, 0.66 * roof))
    cargo = [
        make_hull([(x, deck, cargo_top - 0.3, cargo_top, half_width, 0.85 * half_width) for x in (rear, -0.15)]),
        make_box((rear, -0.15), (-half_width, half_width), (deck, cargo_top)),
        make_box((rear, -0.15), (-half_width, half_width), (deck, deck + rng.uniform(0.2, 1))),
        make_cylinder((rear, -0.15), 0.9 * half_width, axis=0).transform((0, 0, deck + 0.8 * half_width)),
    ][rng.integers(4)]
    axles = [front - 0.9, rear + 1, rear + 2.2][: rng.integers(2, 4)]
    wheels = _make_wheels(axles, radius=rng.uniform(0.4, 0.55), outer=half_width - 0.03, width=0.4)
    return [cab, hood, cargo, make_box((rear + 0.1, front), (-0.45, 0.45), (0.55, deck)), *wheels]


def _make_random_tracked_vehicle(rng: Generator) -> list[Solid]:
    """A hull on tracks, with a turret that ranges from a cupola to a tank's."""
    half_length, half_width, deck, glacis = rng.uniform([2.3, 1.2, 1.4, 0.5], [3.7, 1.75, 2.1, 1.6])
    deck_width = half_width * rng.uniform(0.7, 1)
    side_view = (-half_length, 0.7, deck - 0.1), (0.4 - half_length, 0.42, deck), (half_length - glacis, 0.42, deck)
    hull = make_hull(
        [(x, floor, z - 0.2, z, half_width, deck_width) for x, floor, z in [*side_view, (half_length, 0.8, 1.1)]]
    )
    radius, height = deck_width * rng.uniform(0.35, 1), rng.uniform(0.4, 1)
    turret = revolve_profile([(0, radius), (0.6 * height, 0.95 * radius), (height, 0.65 * radius)], side_count=8)
    barrel = make_cylinder((0, radius * rng.uniform(2, 4.5)), 0.05 + 0.05 * radius, axis=0, side_count=6)
    turret = merge_solids([turret.transform(scale=(rng.uniform(1, 1.5), 1, 1)), barrel.transform((0, 0, height / 2))])
    track_height, track_width = rng.uniform([0.8, 0.35], [1.2, 0.7])
    tracks = _make_tracks(
        0.1 - half_length, half_length - 0.1, height=track_height, outer=half_width + 0.06, width=track_width
    )
    return [hull, turret.transform((rng.uniform(-0.3, 0.15) * half_length, 0, deck)), *tracks]
