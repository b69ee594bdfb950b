"""The methods of `DepthImages` inside kernels."""

import triton
import triton.language as tl

from ftorch.kernels.elementary import INF, clamp
from ftorch.kernels.vectors import dot, load

PLANE_COUNT = tl.constexpr(5)


@triton.jit
def compute_errors(images: tl.tuple, image: tl.tensor, ranges: tl.tensor) -> tl.tensor:
    """`DepthImages.compute_errors`."""
    return clamp(ranges * images.min_relative_error, images.error_per_deviation * tl.load(images.noise + image), INF)


@triton.jit
def find_plane_inliers(
    images: tl.tuple, image: tl.tensor, point: tl.tuple, pixel: tl.tensor, radius: tl.tensor
) -> tl.tensor:
    """`SupportPlanes.find_inliers`, with one bit for each plane. `pixel` is a flat index into the batch."""
    planes, bits = images.planes, tl.zeros(pixel.shape, tl.int32)
    for plane in tl.static_range(PLANE_COUNT):
        index = image * PLANE_COUNT + plane
        is_large = tl.load(planes.lengths + index) > images.min_plane_length * radius
        tolerance = tl.where(is_large, tl.load(planes.tolerances + index), 0.0)
        bits |= tl.where(tl.abs(dot(load(planes.vectors + index * 3, 1), point) - 1) < tolerance, 1 << plane, 0)
    return bits & tl.load(planes.regions + pixel).to(tl.int32)
