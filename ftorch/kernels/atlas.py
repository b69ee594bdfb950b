"""Sampling of a gradient atlas inside kernels. An affine map is a tuple of its two rows, and a point is `(x, y)`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.direction_energy import compute_likelihood, sample_gradient
from ftorch.kernels.vectors import add_scaled_vector, dot, load, scale_vector

SIZE_ARGUMENTS = ["contours_per_image", "height", "width", "octave_count", "point_count", "surface_count"]
"""The integer arguments that kernels on an atlas must not specialize on."""


def make_atlas_arguments(atlas: Any, transforms: Tensor, contours: Any, surface: Any = None) -> dict[str, Any]:
    """The launch arguments for the records of `ftorch.ops.atlas` and `(B, ..., 2, 3)` maps, with a program for each."""
    arguments = {
        **{name: tensor.contiguous() for name, tensor in contours._asdict().items()},
        "point_count": contours.points.shape[-2],
        "images": atlas.images.contiguous(),
        "layouts": atlas.layouts.contiguous(),
        "transforms": transforms.contiguous(),
        "contours_per_image": transforms[0].numel() // 6,
        "height": atlas.images.shape[2],
        "width": atlas.images.shape[3],
        "octave_count": len(atlas.layouts),
        "max_size": float(atlas.max_size),
    }
    if surface is not None:
        arguments |= {"surface_points": surface.points.contiguous(), "bases": surface.bases.contiguous()}
        arguments["surface_count"] = surface.points.shape[-2]
    return arguments


@triton.jit
def load_contour_frame(  # type: ignore[no-untyped-def]
    images, layouts, transforms, contours_per_image, height, width, octave_count, max_size, CHANNELS: tl.constexpr
):
    """This program's affine map, its scale, and the octave to pass to `sample_octave`."""
    contour = tl.program_id(0).to(tl.int64)
    x_row, y_row = load(transforms + 6 * contour, 1), load(transforms + 6 * contour + 3, 1)
    size = tl.sqrt((x_row[0] * x_row[0] + x_row[1] * x_row[1] + y_row[0] * y_row[0] + y_row[1] * y_row[1]) / 2)
    level = tl.ceil(tl.log2(tl.where(size > max_size, size / max_size, 1.0)))
    layout = layouts + 6 * tl.minimum(level, octave_count - 1).to(tl.int32)
    image = images + contour // contours_per_image * CHANNELS * height * width
    return (x_row, y_row), size, (image, height, width, load(layout, 2), load(layout + 1, 2))


@triton.jit
def apply_affine(transform, x, y):  # type: ignore[no-untyped-def]
    x_row, y_row = transform
    return x_row[0] * x + x_row[1] * y + x_row[2], y_row[0] * x + y_row[1] * y + y_row[2]


@triton.jit
def transform_normal(transform, u, v):  # type: ignore[no-untyped-def]
    x_row, y_row = transform
    x, y = y_row[1] * u - y_row[0] * v, x_row[0] * v - x_row[1] * u
    norm = tl.maximum(tl.sqrt(x * x + y * y), 1e-12)
    return x / norm, y / norm


@triton.jit
def compute_anisotropy(transform, size):  # type: ignore[no-untyped-def]
    stretch, shear = transform[0][0] - transform[1][1], transform[0][1] + transform[1][0]
    return tl.sqrt(stretch * stretch + shear * shear) / size


@triton.jit
def pull_back_gradient(transform, size, dx, dy):  # type: ignore[no-untyped-def]
    x_row, y_row = transform
    return (x_row[0] * dx + y_row[0] * dy) / size, (x_row[1] * dx + y_row[1] * dy) / size


@triton.jit
def load_pairs(pairs, index, mask):  # type: ignore[no-untyped-def]
    return tl.load(pairs + 2 * index, mask, other=0.0), tl.load(pairs + 2 * index + 1, mask, other=0.0)


@triton.jit
def fit_light(bases, count, mask, dx, dy):  # type: ignore[no-untyped-def]
    """The x and y gradients under the unit light that best fits `dx` and `dy`, and the norm of all three fields."""
    x_fields, y_fields = _load_fields(bases, count, mask), _load_fields(bases + count, count, mask)
    products = add_scaled_vector(scale_vector(x_fields, dx), y_fields, dy)
    light = tl.sum(products[0]), tl.sum(products[1]), tl.sum(products[2])
    light = scale_vector(light, 1 / tl.maximum(tl.sqrt(dot(light, light)), 1e-12))
    return dot(light, x_fields), dot(light, y_fields), tl.sqrt(dot(x_fields, x_fields) + dot(y_fields, y_fields))


@triton.jit
def _load_fields(start, count, mask):  # type: ignore[no-untyped-def]
    first, second = tl.load(start, mask, other=0.0), tl.load(start + 2 * count, mask, other=0.0)
    return first, second, tl.load(start + 4 * count, mask, other=0.0)


@triton.jit
def sample_octave(octave, x, y, mask):  # type: ignore[no-untyped-def]
    """The gradient at points in the finest octave's pixels."""
    image, height, width, x_layout, y_layout = octave
    return sample_gradient(image, height, width, _map_coordinate(x, x_layout), _map_coordinate(y, y_layout), mask)


@triton.jit
def compute_agreement(octave, x, y, normal_x, normal_y, mask, concentration, hidden, SIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    dx, dy = sample_octave(octave, x, y, mask)
    return 1 - tl.log(compute_likelihood(dx, dy, normal_x, normal_y, concentration, hidden, SIGNED)) / tl.log(hidden)


@triton.jit
def _map_coordinate(coordinate, layout):  # type: ignore[no-untyped-def]
    scale, limit, offset = layout
    scaled = (coordinate + 0.5) * scale - 0.5
    return tl.where(scaled > -1, tl.minimum(scaled, limit), -1.0) + offset
