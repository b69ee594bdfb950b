"""Patterns: a reference image's contour points, levels and lookup tables at one size."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ftorch.core.precision import FixedDtypeModule
from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.hashing import PairTable
from ftorch.features.recognition.keypoints import Keypoints, detect_keypoints
from ftorch.features.recognition.references import Reference
from ftorch.features.recognition.sampling import Edgels, detect_edgels
from ftorch.features.recognition.voting import EdgeVoter
from ftorch.ops.bilinear import sample_bilinear
from ftorch.ops.filters import gaussian_blur, max_filter
from ftorch.ops.sampling import sample_farthest_points
from ftorch.ops.similarity import to_matrices
from ftorch.ops.smoothing import blur_weighted, compute_gradients

CONTOUR_POINT_COUNT, INTERIOR_POINT_COUNT = 128, 32
PROFILE_OFFSETS = (-5.0, -3.0, -1.5, 0.0, 1.5, 3.0, 5.0)  # pixels along a point's normal
_PROFILE_SIGMA = 0.5  # pixels; the blur that a typical lens adds to a reference
_MARGIN = 12  # transparent pixels around the pattern, so that a feature window fits
_MIN_OUTLINE_GRADIENT = 0.06  # of the opacity, per pixel; a step gives about 0.4, and a 1-pixel line 0.2
_MIN_INTERIOR_GRADIENT = 1.5  # noise deviations per pixel
_MIN_OUTLINE_CONTRAST = 30.0  # noise deviations; what the opacity counts for when keypoints are detected
_SCALE_MARGIN = 1.06  # a match may exceed the searched scales by this factor


class Pattern(FixedDtypeModule):
    """A reference, resampled for the search of at most one octave of scales in one pyramid level.

    Coordinates are pixels of that level, relative to the reference's center. Points are in farthest-point order, so
    any prefix of them covers the whole pattern.

    Attributes:
        center: `(2,)` the origin of these coordinates, in pixels of the reference.
        downsampling: The side of the level's pixels, in image pixels.
        zoom: The size of the pattern over that of the reference.
        scale_range: The scales to search, relative to the pattern.
        points: `(M, 2)` on the outline and on interior edges.
        normals: `(M, 2)` unit vectors: out of the outline, or toward the brighter side of an interior edge.
        is_signed: `(M,)` whether a point is on an interior edge. The background decides the outline's polarity.
        curvatures: `(M,)` how much the normal changes around each point, from 0 on a line to 1.
        collinearities: `(M,)` how many of the points share each one's tangent line, from 0 to about 1.
        profile_points: `(N, O, 2)` at `PROFILE_OFFSETS` from the contour points, then from points away from all edges.
        profile_levels: `(N, O)` the levels there. Those inside the outline are continued outside it.
        profile_opacities: `(N, O)`.
        profile_weights: `(N, O)` near 1 where neither the background nor the blur of an edge changes a level.
    """

    def __init__(self, reference: Reference, scale_range: tuple[float, float], config: MatcherConfig) -> None:
        super().__init__()
        scale = math.sqrt(scale_range[0] * scale_range[1])
        self.downsampling = 2 ** max(0, math.ceil(math.log2(reference.diameter * scale / config.max_diameter)))
        self.zoom = scale / self.downsampling
        self.diameter = reference.diameter * self.zoom
        self.scale_range = scale_range[0] / scale / _SCALE_MARGIN, scale_range[1] / scale * _SCALE_MARGIN

        self.center = nn.Buffer(reference.center)
        levels, opacity, center = _resample_reference(reference, self.zoom)
        outline, interior_edges, is_flat = _find_edges(levels, opacity, config)
        if reference.is_crop and 2 * len(interior_edges.points) > len(outline.points):
            outline = Edgels._make(column[:0] for column in outline)  # the border of a crop is not an edge
        points, normals, _ = (torch.cat(columns) for columns in zip(outline, interior_edges, strict=True))
        if len(points) < config.min_diameter:
            raise ValueError(f"{reference.name}: no edges are left at scale {scale:.2g}; its lines are too thin")
        order = _sample_points(points, CONTOUR_POINT_COUNT)
        self.spacing = len(points) / CONTOUR_POINT_COUNT
        self.points, self.normals = nn.Buffer(points[order] - center), nn.Buffer(normals[order])
        self.is_signed = nn.Buffer(order >= len(outline.points))
        self.curvatures = nn.Buffer(_estimate_curvatures(self.points, self.normals, radius=max(5, 2.5 * self.spacing)))
        self.collinearities = nn.Buffer(_estimate_collinearities(self.points, self.normals))

        pixels = (is_flat if is_flat.any() else opacity >= opacity.max())[0].nonzero().flip(1).to(levels)
        interior = pixels[_sample_points(pixels, INTERIOR_POINT_COUNT)] - center
        origins, directions = torch.cat([self.points, interior]), torch.cat([self.normals, F.normalize(interior)])
        self.profile_points = nn.Buffer(
            origins[:, None] + origins.new_tensor(PROFILE_OFFSETS)[:, None] * directions[:, None]
        )
        profiles = sample_bilinear(_make_profile_maps(levels, opacity, config), self.profile_points + center)
        self.profile_levels, self.profile_opacities, self.profile_weights = (nn.Buffer(row.clone()) for row in profiles)

        keypoints = _detect_pattern_keypoints(levels, opacity, has_outline=len(outline.points) > 0, config=config)[
            : config.max_keypoints
        ]
        self.pair_table = PairTable(replace(keypoints, xy=keypoints.xy - center), self.diameter, config)
        coarse = slice(config.coarse_points)
        self.edge_voter = EdgeVoter(self.points[coarse], self.normals[coarse], self.diameter, config)

    def to_transforms(self, poses: Tensor) -> Tensor:
        """The `(K, 2, 3)` transforms from the reference's pixels to the image's, for `(K, 4)` poses of this pattern."""
        linear = to_matrices(poses)[..., :2] * (self.zoom * self.downsampling)
        translations = (poses[:, 2:] + 0.5) * self.downsampling - 0.5 - linear @ self.center
        return torch.cat([linear, translations[..., None]], 2)

    def from_transforms(self, transforms: Tensor) -> Tensor:
        """The inverse of `to_transforms`."""
        centers = (transforms[..., :2] @ self.center + transforms[..., 2] + 0.5) / self.downsampling - 0.5
        return torch.cat([transforms[..., 0] / (self.zoom * self.downsampling), centers], 1)


def build_patterns(reference: Reference, scale_range: tuple[float, float], config: MatcherConfig) -> list[Pattern]:
    """One pattern for each octave of `scale_range`, without the scales at which it would be too small to recognize."""
    low, high = max(scale_range[0], config.min_diameter / reference.diameter), scale_range[1]
    if low > high:
        size, min_size = reference.diameter * high, config.min_diameter
        raise ValueError(
            f"{reference.name}: it is {size:.0f} pixels across at scale {high:g}, below the minimum {min_size:g}"
        )
    octave_count = max(1, math.ceil(math.log2(high / low) - 0.1))
    limits = [low * (high / low) ** (octave / octave_count) for octave in range(octave_count + 1)]
    return [Pattern(reference, (limits[octave], limits[octave + 1]), config) for octave in range(octave_count)]


def _resample_reference(reference: Reference, zoom: float) -> tuple[Tensor, Tensor, Tensor]:
    """The `(1, h, w)` levels and opacity, with a transparent margin, and the position of the center in them."""
    padding = math.ceil(_MARGIN / zoom)
    planes = F.pad(torch.cat([reference.levels * reference.opacity, reference.opacity]), (padding,) * 4)
    weighted, opacity = F.interpolate(planes[None], scale_factor=zoom, mode="bilinear", antialias=True)[0].split(1)
    center = (reference.center - reference.origin + padding + 0.5) * zoom - 0.5
    return weighted / opacity.clamp(min=1e-6), opacity, center


def _find_edges(levels: Tensor, opacity: Tensor, config: MatcherConfig) -> tuple[Edgels, Edgels, Tensor]:
    """The outline, the interior edges, and the `(1, h, w)` mask of opaque pixels that are clear of both."""
    outline_gradients = _differentiate(-opacity, torch.ones_like(opacity), config)
    is_inside = max_filter(1 - opacity) < 0.1
    gradients = _differentiate(levels, opacity, config)
    magnitudes = gradients.norm(dim=0, keepdim=True) * is_inside
    threshold = max(_MIN_INTERIOR_GRADIENT, config.min_edge_fraction * magnitudes.max().item())
    outline = detect_edgels(outline_gradients, outline_gradients.norm(dim=0) > _MIN_OUTLINE_GRADIENT)
    is_flat = (max_filter(1 - opacity, (5, 5)) < 0.1) & (max_filter(magnitudes) < threshold)
    return outline, detect_edgels(gradients, magnitudes[0] > threshold), is_flat


def _differentiate(values: Tensor, weights: Tensor, config: MatcherConfig) -> Tensor:
    """The `(2, h, w)` gradients, by the same operator as the image's, so that their peaks have the same bias."""
    return torch.cat(compute_gradients(values[None], weights[None], config.gradient_sigma), 1)[0]


def _sample_points(points: Tensor, count: int) -> Tensor:
    """The indices of `count` of `(N, 2)` points in farthest-point order. If there are fewer, they repeat."""
    order = sample_farthest_points(points[None], min(count, len(points)))[0]
    return order[torch.arange(count, device=order.device) % len(order)]


def _make_profile_maps(levels: Tensor, opacity: Tensor, config: MatcherConfig) -> Tensor:
    """The `(3, h, w)` levels, opacities and weights."""
    blurred_opacity = gaussian_blur(opacity, _PROFILE_SIGMA)
    near, far = (blur_weighted(levels, opacity, sigma) for sigma in (_PROFILE_SIGMA, PROFILE_OFFSETS[-1] / 2))
    slopes = _differentiate(levels, opacity, config).norm(dim=0) * opacity
    weights = blurred_opacity**8 / (1 + (slopes / (0.15 * slopes.max()).clamp(min=1)).square())
    return torch.cat([near.where(blurred_opacity > 0.01, far), blurred_opacity, weights + 1e-9])


def _estimate_collinearities(points: Tensor, normals: Tensor) -> Tensor:
    is_on_tangent = ((points - points[:, None]) * normals[:, None]).sum(2).abs() < 1.5
    return 4 * (is_on_tangent & ((normals @ normals.T).abs() > 0.95)).float().mean(1)


def _estimate_curvatures(points: Tensor, normals: Tensor, radius: float) -> Tensor:
    is_near = (points[:, None] - points).norm(dim=2) <= radius
    return ((1 - (normals @ normals.T).square()).relu() * is_near).amax(1).sqrt()


def _detect_pattern_keypoints(
    levels: Tensor, opacity: Tensor, *, has_outline: bool, config: MatcherConfig
) -> Keypoints:
    """The keypoints that do not depend on the background, best first. Opacity is fitted as a second channel."""
    opacity_level = max(_MIN_OUTLINE_CONTRAST, levels.abs().max().item())
    planes = torch.cat([levels * opacity, opacity_level * opacity])[None]
    mask = None if has_outline else (opacity > 0.9)[None]
    keypoints = detect_keypoints(planes, mask, config=config)
    is_opaque = keypoints.levels[:, 1] > opacity_level / 2
    is_wedge = keypoints.widths > 0
    # A junction shows at least as many rays as it has wedges inside the pattern.
    opaque_counts = ((keypoints.xy[:, None] == keypoints.xy).all(2) & is_opaque).sum(1)
    levels = keypoints.levels[:, :1].where(is_opaque[:, None], torch.nan)
    contrasts = keypoints.contrasts.clamp(min=_MIN_OUTLINE_CONTRAST)
    return replace(keypoints, levels=levels, contrasts=contrasts, ray_counts=opaque_counts)[is_opaque | ~is_wedge]
