"""The parameters of a family of scenes, with defaults that are derived from the meshes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from statistics import geometric_mean
from typing import Any, Self

from ftorch.core.checks import check_choice
from ftorch.core.limits import check_limit
from ftorch.geometry.mesh import Mesh
from ftorch.geometry.sensors import PinholeSensor, Sensor, SphericalSensor

Interval = tuple[float, float]

_FRACTION, _LENGTH, _POSITIVE = (0, 1), (0, 1e6), (1e-6, 1e6)
_VALID_RANGES: dict[str, Interval] = {
    "size": (1, 1e8),
    "pixel_angles": (1e-6, 1),
    "axis": (-1000, 1000),  # a crop's principal point can lie outside it
    "distance": _POSITIVE,
    "sensor_height": _POSITIVE,
    "max_range": _POSITIVE,
    "look_down_deg": (-30, 90),
    "roll_deg": (-180, 180),
    "objects": (0, 1000),
    "clutter": (0, 1000),
    "size_change": (0, 0.5),
    "shape_change": (0, 0.2),
    "slope_deg": (0, 45),
    "grazing_deg": (0, 80),
    "noise": _LENGTH,
    "quantum": _LENGTH,
    "jitter": (0, 100),
    "baseline": (-1e6, 1e6),
    "bias": _LENGTH,
    "ripple": _LENGTH,
    **dict.fromkeys(("blur", "dilation", "waviness", "edge_dropout"), (0, 20)),
}
_UNORDERED_FIELDS = "size", "pixel_angles", "axis"


@dataclass(frozen=True, kw_only=True)
class SceneConfig:
    """Scene parameters. Most pairs are `(low, high)`: each scene samples a value. `None` is derived from the meshes.

    The fields from `noise` on are those of `SensorEffects`, with `noise` and `quantum` at the geometric mean
    of `distance`.

    Attributes:
        kind: `"ground"`, `"table"` or `"bin"`.
        street: Whether the ground is a street seen from `sensor_height`, or open country seen from afar.
        projection: `"spherical"` or `"pinhole"`. A pinhole triangulates, so its noise grows with range.
        size: The image's `(height, width)`.
        pixel_angles: A pixel's `(width, height)` in radians.
        axis: Where the sensor's axis meets the image, as fractions of its `(width, height)`.
        distance: Meters to the objects.
        look_down_deg: The angle between the sensor's axis and the ground.
        roll_deg: The sensor's rotation about its axis.
        sensor_height: Meters above a street.
        objects: The number of objects. Some may not fit, or be out of view.
        clutter: The number of unlabeled items.
        spread: The fraction of the image over which objects lie.
        occluded: The fraction of objects behind an occluder (open country), or of items adjacent to another (table).
        toppled: The fraction of objects that lie on a side.
        stable_poses: The fraction of objects that rest in a random stable pose instead of upright. In a bin, all do.
        stacked: The fraction of a table's objects that stand on a box.
        size_change: The largest fraction by which an object is scaled along each axis.
        shape_change: The largest RMS amplitude of a smooth deformation of an object within its bounding box, as a
            fraction of each side. Not in a bin.
        sinking: The largest depth of an object's base below its support, in object radii. Depth cameras measure
            translucent materials as too far, so that objects seem to intersect their table. Not in a bin.
        slope_deg: The slope of the ground.
        roughness: The RMS gradient of its hills.
        dark: The fraction of objects with paint that absorbs returns in patches.
        glass: The fraction of rays that an object's windows transmit or absorb.
        industrial: The fraction of scenes from an industrial scanner, which has independent noise from the lowest
            quarter of `noise`, and the lowest `quantum`, `jitter`, `mixed`, `patches` and block-matching effects.
    """

    kind: str = "ground"
    street: bool = False
    projection: str = "spherical"
    size: tuple[int, int] = (64, 192)
    pixel_angles: Interval = (0.003, 0.003)
    axis: Interval = (0.5, 0.5)
    distance: Interval | None = None
    look_down_deg: Interval = (0, 20)
    roll_deg: Interval = (-3, 3)
    sensor_height: Interval = (1.6, 1.9)
    objects: tuple[int, int] = (0, 4)
    clutter: tuple[int, int] = (0, 28)
    spread: float = 0.9
    occluded: float = 0.5
    toppled: float = 0.0
    stable_poses: float = 0.0
    stacked: float = 0.0
    size_change: float = 0.03
    shape_change: float = 0.0
    sinking: float = 0.0
    slope_deg: Interval = (0, 3)
    roughness: Interval = (0, 0.05)
    dark: float = 0.08
    glass: Interval = (0, 0)
    industrial: float = 0.0
    noise: Interval | None = None
    quantum: Interval | None = None
    dropout: Interval = (0, 0.12)
    patches: Interval = (0, 0.02)
    outliers: Interval = (0, 0.004)
    grazing_deg: Interval = (0, 1)
    mixed: Interval = (0, 0.4)
    jitter: Interval = (0, 0)
    baseline: Interval | None = None
    max_range: Interval | None = None
    blur: Interval = (0, 0)
    dilation: Interval = (0, 0)
    waviness: Interval = (0, 0)
    edge_dropout: Interval = (0, 0)
    bias: Interval | None = (0, 0)
    ripple: Interval | None = (0, 0)

    def __post_init__(self) -> None:
        check_choice(self.kind, "kind", ("ground", "table", "bin"))
        check_choice(self.street, "street", (False, True) if self.kind == "ground" else (False,))
        check_choice(self.projection, "projection", ("spherical", "pinhole"))
        for field in fields(self)[3:]:
            value = getattr(self, field.name)
            if value is not None or field.type != Interval | None:
                object.__setattr__(self, field.name, _parse_value(field.name, value, pair=field.type is not float))
        check_limit(self.size[0] * self.size[1], "pixels", "size")

    @property
    def sensor(self) -> Sensor:
        """The sensor of every scene."""
        (width, height), (rows, columns) = self.pixel_angles, self.size
        cx, cy = self.axis[0] * columns - 0.5, self.axis[1] * rows - 0.5
        if self.projection == "pinhole":
            return PinholeSensor(1 / width, 1 / height, cx, cy)
        return SphericalSensor(width, height, cx, cy)

    @property
    def views(self) -> str:
        """The view preset of `ftorch.render_templates` that covers the objects' orientations."""
        return "sphere" if self.kind == "bin" or self.stable_poses else self.kind

    @property
    def half_view(self) -> Interval:
        """Half the field of view, as `(height, width)` in radians."""
        height, width = self.size[0] * self.pixel_angles[1] / 2, self.size[1] * self.pixel_angles[0] / 2
        return (math.atan(height), math.atan(width)) if self.projection == "pinhole" else (height, width)

    @property
    def distances(self) -> Interval:
        """`distance`, which must not be `None`."""
        if self.distance is None:
            raise ValueError("the distance follows from the meshes: call `fitted(meshes)` first")
        return self.distance

    def fitted(self, meshes: Sequence[Mesh]) -> Self:
        """Return a copy in which every `None` is replaced by a value derived from the size of `meshes`."""
        is_indoor, one_pixel_distance = self.kind != "ground", compute_typical_length(meshes) / self.pixel_angles[0]
        near, far = self.distance or (
            (one_pixel_distance / 180, one_pixel_distance / 55)
            if is_indoor
            else (one_pixel_distance / 45, one_pixel_distance / 15)
        )
        reference = math.sqrt(near * far)
        footprint = reference * self.pixel_angles[0]
        derived: dict[str, Any] = {
            "distance": (near, far),
            "noise": (0.1 * footprint, (0.9 if self.blur[1] else 1.4) * footprint),  # smoothing also lowers the noise
            "quantum": (0, (2.5 if is_indoor else 0.5) * footprint),
            "baseline": (-0.08 * reference, 0.08 * reference) if is_indoor else (0, 0),
            "bias": (0, 2 * footprint),
            "ripple": (0, 2 * footprint),
            "max_range": (2 * far, 8 * far),
        }
        return replace(self, **{name: value for name, value in derived.items() if getattr(self, name) is None})


def compute_typical_length(meshes: Sequence[Mesh]) -> float:
    """The geometric mean of the meshes' longest sides."""
    return geometric_mean(float(mesh.extents.max()) for mesh in meshes)


def _parse_value(name: str, value: Any, *, pair: bool) -> Any:
    """Validate a number or a pair, and convert it to Python types. One number means a pair of equal ones."""
    low, high = _VALID_RANGES.get(name, _FRACTION)
    is_integer_field, is_ordered = name in ("size", "objects", "clutter"), pair and name not in _UNORDERED_FIELDS
    expected = (
        f"{'a pair of ' if pair else 'a '}{'whole ' * is_integer_field}number{'s' * pair} from {low:g} to {high:g}"
    )
    error = ValueError(f"{name} must be {expected}{', the lower first' * is_ordered}, not {value!r:.60}")
    try:
        first, second = map(float, value if pair and isinstance(value, list | tuple) else (value, value))
    except (TypeError, ValueError, OverflowError):
        raise error from None
    if not all(low <= n <= high and (n.is_integer() or not is_integer_field) for n in (first, second)) or (
        is_ordered and first > second
    ):
        raise error
    if is_integer_field:
        return int(first), int(second)
    return (first, second) if pair else first
