"""Simulated sensor errors: noise, quantization, missing returns and edge artifacts."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ftorch.core.checks import check_images
from ftorch.geometry.sensors import Sensor, mark_missing
from ftorch.synthesis.rendering.block_matching import distort_surfaces, find_edge_dropouts
from ftorch.synthesis.rendering.random_fields import (
    BLOTCHES,
    FINE,
    STREAKS,
    WHITE,
    Image,
    sample_normal_field,
    sample_smooth_field,
    sample_uniform_field,
)

_MIN_EDGE_HEIGHT = 8  # pixel footprints
_RIPPLE_SPACINGS = 6, 28  # pixels between independent values
_EPSILON = 1e-12  # dividing by less could overflow
_VALID_RANGES = dict.fromkeys(("dropout", "patches", "outliers", "mixed"), (0.0, 1.0)) | {
    "reference": (1e-9, 1e9),
    "grazing_deg": (0, 90),
    "baseline": (-1e9, 1e9),
    **dict.fromkeys(("blur", "dilation", "waviness", "edge_dropout"), (0, 20)),
}


@dataclass(frozen=True, kw_only=True)
class SensorEffects:
    """The errors of one image. The defaults leave it unchanged. Lengths are meters.

    Attributes:
        noise: The standard deviation of the range, at the distance `reference`.
        quantum: The step to which ranges are rounded, at that distance.
        reference: The distance at which those two hold.
        triangulated: Whether they grow with the square of the range, and the noise is spatially correlated, as in
            stereo and structured light. Otherwise they are constant and independent, as in time of flight.
        dropout: The fraction of single pixels that return nothing.
        patches: The fraction of the image that returns nothing, in blotches.
        outliers: The fraction of pixels that return a wrong range.
        grazing_deg: Returns fade out where the ray meets the surface at about this angle or less.
        mixed: The fraction of pixels at a depth edge that fall between the two surfaces.
        jitter: The standard deviation in pixels of fine displacements of the pixels.
        baseline: The emitter's offset to the right of the receiver. Points occluded from it return nothing.
        max_range: Nothing returns from farther.
        blur: The standard deviation in pixels by which surfaces and small steps are smoothed. It also rounds corners.
        dilation: The whole pixels by which near surfaces grow over far ones.
        waviness: The standard deviation in pixels of smooth displacements of the outlines.
        edge_dropout: The mean width in pixels of the band along large depth steps that returns nothing.
        bias: The standard deviation, at `reference`, of a range error that varies slowly across the image.
        ripple: The same for an error that varies over 6 to 28 pixels, as texture and interreflection cause.
    """

    noise: float = 0.0
    quantum: float = 0.0
    reference: float = 1.0
    triangulated: bool = False
    dropout: float = 0.0
    patches: float = 0.0
    outliers: float = 0.0
    grazing_deg: float = 0.0
    mixed: float = 0.0
    jitter: float = 0.0
    baseline: float = 0.0
    max_range: float = math.inf
    blur: float = 0.0
    dilation: float = 0.0
    waviness: float = 0.0
    edge_dropout: float = 0.0
    bias: float = 0.0
    ripple: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low, high = _VALID_RANGES.get(name, (0, math.inf))
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")


def add_sensor_effects(
    depth: Tensor, sensor: Sensor, effects: SensorEffects, *, generator: torch.Generator | None = None
) -> Tensor:
    """Degrade range images as a real sensor would. The computation runs on the CPU.

    Args:
        depth: `(B, 1, H, W)` in meters, with NaN for no return.
        sensor: The images' sensor.
        effects: The errors to apply.
        generator: The source of randomness; by default, torch's global one.

    Returns:
        `(B, 1, H, W)` on the device of `depth`.

    >>> from ftorch import PinholeSensor
    >>> wall, sensor = torch.full((1, 1, 1, 2), 2.04), PinholeSensor(fx=100, fy=100, cx=0, cy=0)
    >>> add_sensor_effects(wall, sensor, SensorEffects(quantum=0.1))
    tensor([[[[2., 2.]]]])
    """
    check_images(depth, "depth", channels=1)
    seed = torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
    rng = np.random.default_rng(int(seed))
    images = mark_missing(depth.detach().to("cpu", torch.promote_types(depth.dtype, torch.float32)))
    for image in images[:, 0].numpy() if images.numel() else ():
        image[:] = degrade_depth(image, sensor, effects, rng)
    return images.to(depth.device)


def degrade_depth(
    depth: Image, sensor: Sensor, effects: SensorEffects, rng: Generator, absorption: Image | None = None
) -> Image:
    """Degrade one `(H, W)` image. `absorption` is the `(H, W)` probability that a return is lost."""
    if effects.blur or effects.dilation or effects.waviness:
        amounts = {"blur": effects.blur, "dilation": effects.dilation, "waviness": effects.waviness}
        depth = distort_surfaces(depth, sensor.pixel_angles[0], rng, **amounts)
    lost = _find_lost_returns(depth, sensor, effects, rng)
    if absorption is not None and absorption.any():
        lost |= sample_uniform_field(rng, depth.shape, BLOTCHES if effects.triangulated else STREAKS) < absorption
    depth = _mix_edges(depth, sensor.pixel_angles[0], effects.mixed, rng)
    depth[lost] = np.nan
    depth = _add_measurement_error(_apply_jitter(depth, effects.jitter, rng), effects, rng)
    if effects.dropout:
        depth[sample_uniform_field(rng, depth.shape) < effects.dropout] = np.nan
    outlier_indices = _sample_indices(rng, depth.size, effects.outliers)
    depth.flat[outlier_indices] *= rng.uniform(0.5, 1.5, len(outlier_indices))
    depth[depth <= 0] = np.nan
    return depth


def _sample_indices(rng: Generator, count: int, fraction: float) -> NDArray[np.int64]:
    return rng.choice(count, rng.binomial(count, fraction), replace=False, shuffle=False)


def _find_lost_returns(depth: Image, sensor: Sensor, effects: SensorEffects, rng: Generator) -> NDArray[np.bool_]:
    lost = depth > effects.max_range
    if effects.patches:
        lost |= sample_uniform_field(rng, depth.shape, BLOTCHES) < effects.patches
    if effects.edge_dropout:
        lost |= find_edge_dropouts(depth, sensor.pixel_angles[0], effects.edge_dropout, rng)
    if effects.baseline:
        lost |= _find_shadows(depth, effects.baseline / sensor.pixel_angles[0])
    if effects.grazing_deg > _EPSILON:
        slope_factor = sample_uniform_field(rng, depth.shape, FINE) + 0.5
        max_slope = depth * slope_factor / math.tan(math.radians(effects.grazing_deg))
        lost[1:-1] |= _find_grazing_rows(depth, max_slope, sensor.pixel_angles[1])
        lost.T[1:-1] |= _find_grazing_rows(depth.T, max_slope.T, sensor.pixel_angles[0])
    return lost


def _find_grazing_rows(depth: Image, max_slope: Image, pixel_angle: float) -> NDArray[np.bool_]:
    """Pixels whose slope exceeds `max_slope` both above and below. A single step is an edge, and is kept."""
    steps, limit = np.diff(depth, axis=0), max_slope[1:-1] * pixel_angle
    rising = (steps[1:] > limit) & (steps[:-1] > limit)
    np.negative(limit, out=limit)
    return rising | ((steps[1:] < limit) & (steps[:-1] < limit))


def _find_shadows(depth: Image, parallax: float) -> NDArray[np.bool_]:
    """Pixels that are occluded from the emitter: those whose column in its view breaks the left-to-right order."""
    if parallax > 0:
        return _find_shadows(depth[:, ::-1], -parallax)[:, ::-1]
    columns = np.arange(depth.shape[1], dtype=np.float32) - parallax / depth
    return columns < np.fmax.accumulate(columns, axis=1) - 0.5


def _mix_edges(depth: Image, pixel_angle: float, fraction: float, rng: Generator) -> Image:
    mixed = depth.copy()
    if fraction:
        edges = np.flatnonzero(np.abs(np.diff(depth, axis=1)) > depth[:, 1:] * (_MIN_EDGE_HEIGHT * pixel_angle))
        rows, columns = np.divmod(edges[_sample_indices(rng, len(edges), fraction)], max(1, depth.shape[1] - 1))
        weights = rng.random(len(rows))
        mixed[rows, columns + (weights > 0.5)] = (1 - weights) * depth[rows, columns] + weights * depth[
            rows, columns + 1
        ]
    return mixed


def _apply_jitter(depth: Image, deviation: float, rng: Generator) -> Image:
    if not deviation:
        return depth
    height, width = depth.shape
    rows, columns = (np.rint(sample_normal_field(rng, depth.shape, FINE) * deviation) for _ in range(2))
    rows += np.arange(height, dtype=np.float32)[:, None]
    columns += np.arange(width, dtype=np.float32)
    return depth.take(rows.clip(0, height - 1).astype(np.int32) * width + columns.clip(0, width - 1).astype(np.int32))


def _add_measurement_error(depth: Image, effects: SensorEffects, rng: Generator) -> Image:
    """Add the range errors and quantize, in range or else in disparity scaled to equal the range at `reference`."""
    if not (effects.noise or effects.quantum or effects.bias or effects.ripple):
        return depth
    measured = effects.reference**2 / depth if effects.triangulated else depth
    measured += effects.noise * sample_normal_field(rng, depth.shape, FINE if effects.triangulated else WHITE)
    if effects.bias:
        measured += effects.bias * sample_smooth_field(rng, depth.shape, max(depth.shape) / 4)
    if effects.ripple:
        measured += effects.ripple * sample_smooth_field(rng, depth.shape, rng.uniform(*_RIPPLE_SPACINGS))
    if effects.quantum > _EPSILON:
        measured = np.rint(measured / effects.quantum) * effects.quantum
    if effects.triangulated:
        measured[measured <= 0] = np.nan
        return effects.reference**2 / measured
    return measured
