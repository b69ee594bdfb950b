"""Random meshes of many families, for training networks that must not depend on the object."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from ftorch.core.checks import check_choice
from ftorch.geometry.mesh import Mesh
from ftorch.synthesis.assets import household, machined
from ftorch.synthesis.assets.solids import Solid
from ftorch.synthesis.vehicles import make_random_vehicle

# For each type of shape: its generator, and the range of its longest side in meters (None: the generated size).
_GENERATORS: dict[str, dict[str, tuple[Callable[[Generator], Solid], tuple[float, float] | None]]] = {
    "machined": {
        "extrusion": (machined.make_extrusion, (0.04, 0.2)),
        "plate": (machined.make_plate, (0.05, 0.2)),
        "bracket": (machined.make_bracket, (0.04, 0.16)),
        "flange": (machined.make_flange, (0.05, 0.16)),
        "washer": (machined.make_washer, (0.04, 0.1)),
        "gear": (machined.make_gear, (0.04, 0.14)),
        "bolt": (machined.make_bolt, (0.04, 0.14)),
        "rod": (machined.make_rod, (0.08, 0.3)),
        "pipe": (machined.make_pipe, (0.05, 0.2)),
        "block": (machined.make_block, (0.04, 0.16)),
    },
    "household": {
        "carton": (household.make_carton, (0.05, 0.28)),
        "can": (household.make_can, (0.06, 0.18)),
        "bottle": (household.make_bottle, (0.1, 0.3)),
        "bowl": (household.make_bowl, (0.1, 0.26)),
        "mug": (household.make_mug, (0.09, 0.22)),
        "drill": (household.make_drill, (0.15, 0.28)),
        "clamp": (household.make_clamp, (0.09, 0.22)),
        "scissors": (household.make_scissors, (0.13, 0.24)),
        "hand_tool": (household.make_hand_tool, (0.14, 0.3)),
    },
    "organic": {"figurine": (household.make_figurine, (0.06, 0.24)), "blob": (household.make_blob, (0.05, 0.2))},
    "vehicle": {"vehicle": (make_random_vehicle, None)},
}
_DEFAULT_PROBABILITIES = {"machined": 0.42, "household": 0.38, "organic": 0.2}

SHAPE_FAMILIES = {family: tuple(generators) for family, generators in _GENERATORS.items()}
"""The types of shape in each family."""


def make_random_shape(seed: int, *, family: str | None = None) -> Mesh:
    """Generate a random mesh with z up. Overlapping parts of it keep their interior faces.

    Args:
        seed: A non-negative integer. The same `seed` and `family` give the same mesh.
        family: `"machined"`, `"household"` or `"organic"`, whose longest side is 4 to 30 cm; `"vehicle"`, at true
            size with the front toward +x; or one type from `SHAPE_FAMILIES`, such as `"gear"`. By default, any
            family but `"vehicle"`.

    Returns:
        A mesh labeled with its type and `seed`.

    >>> mesh = make_random_shape(3, family="gear")
    >>> mesh.label, bool(0.04 <= mesh.extents.max() <= 0.3)
    ('gear_3', True)
    """
    generators = {name: entry for members in _GENERATORS.values() for name, entry in members.items()}
    rng = np.random.default_rng(seed)
    if family is None:
        family = str(rng.choice(list(_DEFAULT_PROBABILITIES), p=list(_DEFAULT_PROBABILITIES.values())))
    check_choice(family, "family", list(SHAPE_FAMILIES | generators))
    name = str(rng.choice(SHAPE_FAMILIES.get(family, (family,))))
    generate, length_range = generators[name]
    solid = generate(rng)
    if length_range:
        length = np.exp(rng.uniform(*np.log(length_range)))
        solid = solid.transform(scale=length / np.ptp(solid.vertices, axis=0).max())
    return solid.to_mesh(f"{name}_{seed}")
