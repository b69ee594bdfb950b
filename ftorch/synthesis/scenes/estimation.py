"""Estimating a scene config from real, unlabeled frames."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import binary_fill_holes

from ftorch.geometry.sensors import PinholeSensor, Sensor, SphericalSensor
from ftorch.io.samples import RangeSample
from ftorch.synthesis.rendering.random_fields import Image
from ftorch.synthesis.scenes.backgrounds import Background, load_backgrounds
from ftorch.synthesis.scenes.config import Interval, SceneConfig
from ftorch.synthesis.scenes.presets import SCENE_PRESETS

_CORRELATION_LAG = 6  # pixels; block matching leaves no correlation this far
_MAX_STREET_SENSOR_HEIGHT = 3.0  # meters
_MIN_STREET_VIEW = math.radians(45)


class _Noise(NamedTuple):
    """One frame's noise and quantization step, in meters at `distance`."""

    distance: float
    deviation: float
    quantum: float
    is_correlated: bool


def estimate_scene_config(samples: Sequence[RangeSample]) -> SceneConfig:
    """Estimate the sensor, the viewpoints and the noise of real frames. They need no labels.

    Args:
        samples: Frames that show a table, a floor or the ground, such as `ftorch.io.open_dataset` gives. At most 64,
            evenly spaced, are read, and only those with the most common sensor and size are used.

    Returns:
        The preset that suits the sensor (`"kinect"` for a pinhole; else `"street"` or `"ground"`), with the frames'
        intrinsics, size, `distance`, `look_down_deg`, `roll_deg`, `noise`, `quantum`, `dropout` and `patches`.

    >>> from ftorch.synthesis import Scenes
    >>> frames = Scenes(["builtin:tank"], {"noise": 0.2, "quantum": 0, "look_down_deg": 15}, count=4)
    >>> config = estimate_scene_config(frames)
    >>> config.size, config.noise[0] < 0.2 < config.noise[1] < 0.4
    ((64, 192), True)
    """
    return fit_scene_config(*load_backgrounds(samples))


def fit_scene_config(sensor: Sensor, backgrounds: Sequence[Background]) -> SceneConfig:
    """`estimate_scene_config` for the result of `load_backgrounds`."""
    if not isinstance(sensor, PinholeSensor | SphericalSensor):
        raise TypeError(f"sensor must be a PinholeSensor or a SphericalSensor, not {type(sensor).__name__}")
    is_pinhole, (height, width) = isinstance(sensor, PinholeSensor), backgrounds[0].depth.shape
    normals, origins = np.stack([background.to_sensor[:3, 2:].T for background in backgrounds], 1)
    sensor_heights = -(normals * origins).sum(1)
    is_street = (
        width * sensor.pixel_angles[0] > _MIN_STREET_VIEW and np.median(sensor_heights) < _MAX_STREET_SENSOR_HEIGHT
    )
    preset = "kinect" if is_pinhole else "street" if is_street else "ground"
    # Most of a street's returns are near the sensor, while its objects are not.
    quantiles = (0.02, 0.995) if preset == "street" else (0.15, 0.7)
    distances = np.array([np.quantile(each.depth[each.on_plane], quantiles) for each in backgrounds])
    near, far = _compute_range(distances[:, 0], factor=1.1)[0], _compute_range(distances[:, 1], factor=1.1)[1]
    look_down = np.degrees(np.arcsin(-normals[:, 2].clip(-1, 1))).clip(-30)
    roll = np.degrees(np.arctan2(normals[:, 0], -normals[:, 1]))
    dropouts, patches = np.transpose([_measure_missing_fractions(each.depth) for each in backgrounds])
    return replace(
        SCENE_PRESETS[preset],
        size=(height, width),
        pixel_angles=sensor.pixel_angles,
        axis=((sensor.cx + 0.5) / width, (sensor.cy + 0.5) / height),
        distance=(near, far),
        look_down_deg=_compute_range(look_down),
        roll_deg=_compute_range(roll),
        sensor_height=_compute_range(sensor_heights),
        dropout=_compute_range(dropouts),
        # The scenes' shadows, grazing surfaces and dark objects already make part of the holes.
        patches=(0, min(float(np.median(patches)) / 2, 0.05)),
        **_estimate_noise_fields(backgrounds, math.sqrt(near * far), is_pinhole=is_pinhole),
    )


def _compute_range(values: ArrayLike, *, factor: float = 1.0) -> Interval:
    """The 10th to 90th percentile, widened by `factor`."""
    low, high = np.quantile(np.asarray(values), (0.1, 0.9)).tolist()
    return low / factor, high * factor


def _estimate_noise_fields(backgrounds: Sequence[Background], reference: float, *, is_pinhole: bool) -> dict[str, Any]:
    estimates = [_estimate_noise(each.depth, each.on_plane, is_pinhole=is_pinhole) for each in backgrounds]
    distances, deviations, quanta, is_correlated = np.transpose(estimates)
    triangulated = is_pinhole and is_correlated.mean() >= 0.5
    scales = np.square(reference / distances) if triangulated else 1
    (low, high), quantum = _compute_range(deviations * scales, factor=1.25), _compute_range(quanta * scales)
    if is_pinhole and not triangulated:
        # An industrial scanner takes the lowest quarter of `noise`, and the lowest value of the other effects.
        disabled = dict.fromkeys(("blur", "dilation", "waviness", "edge_dropout", "jitter", "ripple"), (0, 0))
        return {"industrial": 1, "sinking": 0, "noise": (low, low + 4 * (high - low)), "quantum": quantum, **disabled}
    return {"noise": (low, high), "quantum": quantum}


def _estimate_noise(depth: Image, on_plane: np.ndarray, *, is_pinhole: bool) -> _Noise:
    """From second differences along the rows of the support plane, which cancel its slope."""
    low, distance, high = np.quantile(depth[on_plane], (0.2, 0.5, 0.8)).tolist()
    # A plane is linear in a pinhole's inverse depth. This scales it to equal the depth at `distance`.
    values = np.where(on_plane, distance**2 / depth if is_pinhole else depth, np.nan).astype(np.float64)
    selected = on_plane & (depth >= low) & (depth <= high)
    gaps = np.diff(np.unique(values[selected]))
    quantum = float(np.median(gaps)) if len(gaps) else 0.0
    variances = []
    for lag in (1, _CORRELATION_LAG if is_pinhole else 1):
        differences = (values[:, : -2 * lag] - 2 * values[:, lag:-lag] + values[:, 2 * lag :])[selected[:, lag:-lag]]
        variances.append(max(_estimate_variance(differences, quantum) / 6 - quantum**2 / 12, 0))
    # Where rounding dominates, the correlation is not measurable; such coarse steps come from triangulation.
    is_correlated = variances[0] < 0.5 * variances[1] or variances[1] < quantum**2 / 12
    return _Noise(distance, math.sqrt(variances[1]), quantum, is_correlated)


def _estimate_variance(values: np.ndarray, quantum: float) -> float:
    """The mean square without outliers. The median absolute deviation alone is often 0 for quantized values."""
    magnitudes = np.abs(values[np.isfinite(values)])
    if not len(magnitudes):
        return 0.0
    return float(np.square(magnitudes[magnitudes <= 5 * np.median(magnitudes) + 2.5 * quantum]).mean())


def _measure_missing_fractions(depth: Image) -> tuple[float, float]:
    """The fractions of pixels that are missing singly, and in holes that do not touch the border."""
    valid = depth > 0
    is_surrounded = valid[:-2, 1:-1] & valid[2:, 1:-1] & valid[1:-1, :-2] & valid[1:-1, 2:]
    dropout = (is_surrounded & ~valid[1:-1, 1:-1]).sum() / max(int(is_surrounded.sum()), 1)
    return float(dropout), max(1 - valid.sum() / binary_fill_holes(valid).sum() - dropout, 0)
