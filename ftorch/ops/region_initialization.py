"""The initial geometry of each model, from exact partitions of a window's angular and linear profiles."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.feature_windows import Windows, get_window_pixels
from ftorch.ops.partitioning import find_best_cuts, partition
from ftorch.ops.region_fit import FIT_CONFIG, GEOMETRY_SIZE
from ftorch.ops.regions import MODELS

SECTOR_COUNT = 24
_MIN_WEDGE_SECTORS = 2
_DIRECTION_COUNT = 8
_STRIPE_COUNT = 15
_SUBSAMPLES = 12  # along each side of a pixel
_RADIUS_PER_STRIPE_WIDTH = 0.6  # a disc is wider than the stripe that fits its projection best


class _Profiles(NamedTuple):
    means: Tensor
    weights: Tensor


class _StripeSplits(NamedTuple):
    """For each direction, the variance that the best stripes explain, and the offsets of their boundaries."""

    gains: Tensor
    boundaries: Tensor


def estimate_geometries(windows: Windows, models: Sequence[str]) -> Tensor:
    """The `(len(models), K, GEOMETRY_SIZE)` initial geometries of distinct keys of `MODELS`, padded with NaN."""
    values = windows.values
    geometries = values.new_full((len(models), len(windows), GEOMETRY_SIZE), torch.nan)
    if should_use_float32_kernel(values):
        from ftorch.kernels import region_initialization

        region_initialization.estimate_geometries(
            values,
            windows.weights,
            windows.center,
            windows.batch,
            _get_sector_memberships(values.device, values.dtype),
            _get_stripe_memberships(values.device, values.dtype),
            geometries,
            {model: models.index(model) if model in models else -1 for model in MODELS},
            SECTORS=SECTOR_COUNT,
            DIRECTIONS=_DIRECTION_COUNT,
            STRIPES=_STRIPE_COUNT,
            MIN_SECTORS=_MIN_WEDGE_SECTORS,
            BLUR=FIT_CONFIG.blur_prior_mean,
            MIN_SIZE=FIT_CONFIG.min_size,
            MAX_SIZE=FIT_CONFIG.max_size,
            RADIUS_PER_WIDTH=_RADIUS_PER_STRIPE_WIDTH,
        )
        return geometries
    initializer = _GeometryInitializer(windows)
    for model, geometry in zip(models, geometries, strict=True):
        geometry[:, : MODELS[model].parameter_count] = initializer.estimate_geometry(model)
    return geometries


class _GeometryInitializer:
    """Gives the initial geometry of any model in the same windows, and computes each profile only once."""

    def __init__(self, windows: Windows) -> None:
        self._center = windows.center
        self._moments = torch.cat([windows.values * windows.weights[:, None], windows.weights[:, None]], 1)

    def estimate_geometry(self, model: str) -> Tensor:
        """The `(K, Q)` geometries of a key of `MODELS`."""
        if MODELS[model].is_junction:
            xy, shape = self._center, self._estimate_rays(MODELS[model].angle_count)
        elif model == "endstop":
            xy, shape = self._center, self._estimate_endstop()
        elif model == "blob":
            xy, shape = self._estimate_blob()
        else:
            xy, shape = _select_best_line(self._three_stripes if model == "bar" else self._split_stripes(2))
        return torch.cat([xy, torch.full_like(xy[:, :1], FIT_CONFIG.blur_prior_mean), shape], 1)

    def _compute_profiles(self, memberships: Tensor) -> _Profiles:
        sums = self._moments @ memberships
        return _Profiles(means=sums[:, :-1] / sums[:, -1:].clamp(min=1e-6), weights=sums[:, -1])

    @cached_property
    def _angular_profiles(self) -> _Profiles:
        return self._compute_profiles(_get_sector_memberships(self._moments.device, self._moments.dtype))

    @cached_property
    def _linear_profiles(self) -> _Profiles:
        profiles = self._compute_profiles(_get_stripe_memberships(self._moments.device, self._moments.dtype))
        means, weights = (column.unflatten(-1, (_DIRECTION_COUNT, _STRIPE_COUNT)) for column in profiles)
        return _Profiles(means.transpose(1, 2), weights)

    @cached_property
    def _three_stripes(self) -> _StripeSplits:
        return self._split_stripes(3)

    def _split_stripes(self, parts: int) -> _StripeSplits:
        means, weights = self._linear_profiles
        cost, cuts, _ = partition(means, parts, circular=False, weights=weights, joint=True)
        gains = (means.square().sum(2) * weights).sum(2) - cost
        return _StripeSplits(gains, boundaries=cuts.to(cost) - _STRIPE_COUNT / 2)

    def _estimate_rays(self, ray_count: int) -> Tensor:
        means, weights = self._angular_profiles
        cuts = find_best_cuts(
            means, weights, rewards=None, parts=ray_count, circular=True, min_length=_MIN_WEDGE_SECTORS
        )
        return cuts.to(means) * (math.tau / SECTOR_COUNT)

    def _estimate_endstop(self) -> Tensor:
        """The angle and width of a bar of medium width that lies in the narrower of two wedges."""
        rays = self._estimate_rays(2)
        outward_angle = rays.mean(1, keepdim=True) + math.pi * (rays.diff() < math.pi - 1e-3)
        return F.pad(outward_angle, (0, 1), value=FIT_CONFIG.max_size / 2)

    def _estimate_blob(self) -> tuple[Tensor, Tensor]:
        """The center and radius of the disc in which the middle stripes of all directions intersect."""
        boundaries = self._three_stripes.boundaries
        angles = _list_directions(boundaries)
        xy = boundaries.mean(2) @ torch.stack([-angles.sin(), angles.cos()], 1) * (2 / _DIRECTION_COUNT)
        radius = boundaries.diff().mean(1) * _RADIUS_PER_STRIPE_WIDTH
        return xy, radius.clamp(FIT_CONFIG.min_size, FIT_CONFIG.max_size)


def compute_sector_memberships(pixels: Tensor) -> Tensor:
    """The `(P, SECTOR_COUNT)` area of `(2, P)` pixels in each sector, outside a radius of 1 around the origin."""
    axis = (torch.arange(_SUBSAMPLES, dtype=pixels.dtype, device=pixels.device) + 0.5) / _SUBSAMPLES - 0.5
    x, y = pixels[..., None] + torch.cartesian_prod(axis, axis).T[:, None]
    sectors = (y.atan2(x) * (SECTOR_COUNT / math.tau)).floor().long() % SECTOR_COUNT
    return (F.one_hot(sectors, SECTOR_COUNT) * (x.hypot(y) >= 1)[..., None]).to(pixels).mean(1)


def _select_best_line(splits: _StripeSplits) -> tuple[Tensor, Tensor]:
    """A point on the line of the direction with the highest gain; and its angle, then its width if it has one."""
    direction = splits.gains.argmax(1, keepdim=True)
    boundaries = splits.boundaries.take_along_dim(direction[..., None], 1)[:, 0]
    angle = direction.to(boundaries) * (math.pi / _DIRECTION_COUNT)
    xy = boundaries.mean(1, keepdim=True) * torch.cat([-angle.sin(), angle.cos()], 1)
    return xy, torch.cat([angle, boundaries.diff().clamp(max=FIT_CONFIG.max_size)], 1)


@cache
@torch.inference_mode(False)
def _get_sector_memberships(device: torch.device, dtype: torch.dtype) -> Tensor:
    return compute_sector_memberships(get_window_pixels(device, dtype)[:2])


@cache
@torch.inference_mode(False)
def _get_stripe_memberships(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each pixel's weight in each stripe, 1 pixel wide, of each direction. The outer stripes are unbounded."""
    x, y, _ = get_window_pixels(device, dtype)[..., None]
    angles = _list_directions(x)
    offsets = (y * angles.cos() - x * angles.sin() + _STRIPE_COUNT // 2).clamp(0, _STRIPE_COUNT - 1)
    return (1 - (offsets[..., None] - torch.arange(_STRIPE_COUNT, device=device)).abs()).relu().flatten(1)


def _list_directions(like: Tensor) -> Tensor:
    return torch.arange(_DIRECTION_COUNT, dtype=like.dtype, device=like.device) * (math.pi / _DIRECTION_COUNT)
