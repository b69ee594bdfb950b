import math

import numpy as np
import pytest

from ftorch.synthesis import find_mesh_symmetries, make_random_shape, vehicle
from ftorch.synthesis.assets.extrusion import extrude_polygon, make_circle, make_rectangle
from ftorch.synthesis.assets.solids import make_box, make_cylinder, merge_solids, revolve_profile


def make_l_bracket(*extra_holes):
    holes = [make_circle(4) + np.array([15, 0])]
    legs = [extrude_polygon(make_rectangle(60, 40), (0, 4), each) for each in (holes, [*holes, *extra_holes])]
    upright = legs[1].transform((30, 0, -4)).rotate(-math.pi / 2, axis=1)
    return merge_solids([legs[0].transform((30, 0, 0)), upright])


def make_disk(hole_count):
    holes = make_circle(0.7, hole_count)[:, None] + make_circle(0.1)
    return extrude_polygon(make_circle(1, 48), (0, 0.04), list(holes))


SOLIDS = {
    "bracket": (make_l_bracket(), 2),
    "bracket with an extra hole": (make_l_bracket(make_circle(3)), 1),
    "bolt": (merge_solids([make_cylinder((-70, 0), 5, side_count=24), make_cylinder((0, 7), 10, side_count=6)]), 6),
    "rod": (make_cylinder((0, 300), 5, side_count=24), 72),
    "pipe": (revolve_profile([(0, 1), (10, 1), (10, 0.6), (0, 0.6)], side_count=32, closed=True), 72),
    "disk with three holes": (make_disk(3), 6),
    "box with interior faces": (merge_solids([make_box((0, 3), (0, 2), (0, 1)), make_box(*[(0.1, 0.7)] * 3)]), 4),
}


@pytest.mark.parametrize("name", SOLIDS)
def test_counts_the_symmetries_of_a_tilted_part(name):
    solid, expected_count = SOLIDS[name]
    assert len(find_mesh_symmetries(solid.rotate(0.5, axis=0).rotate(1, axis=1).to_mesh(name))) == expected_count


def test_a_mug_and_a_car_are_asymmetric():
    assert len(find_mesh_symmetries(make_random_shape(1, family="mug"))) == 1
    assert len(find_mesh_symmetries(vehicle("car"))) == 1
