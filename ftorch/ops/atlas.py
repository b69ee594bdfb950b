"""An image pyramid in one tensor, so that one call samples contours of all sizes, each in its own octave."""

import math
from typing import NamedTuple

from torch import Tensor

from ftorch.ops.direction_energy import contour_energy, sample_channels


class Contours(NamedTuple):
    """`(B, ..., P, 2)` points of contours of size 1 and their unit normals, and `(B, ..., P)` weights."""

    points: Tensor
    normals: Tensor
    weights: Tensor


class Surface(NamedTuple):
    """`S` samples inside contours of size 1. `S` may be 0.

    Attributes:
        points: `(B, ..., S, 2)`.
        bases: `(B, ..., 3, 2, S)` orthonormal fields of the gradients that three lights give there.
    """

    points: Tensor
    bases: Tensor


class AgreementKernel(NamedTuple):
    """The parameters of `contour_energy`. An agreement is one minus that energy as a fraction of its maximum."""

    sigma: float
    hidden: float
    signed: bool


class Atlas(NamedTuple):
    """Octaves stacked from top to bottom, with zeros between and beside them.

    The methods take `(B, ..., G, P, 2)` points, in the finest octave's pixels, of contours of `(B, ...)` sizes.

    Attributes:
        images: `(B, C, H, W)`.
        layouts: `(O, 6)` each octave's x and y scale, its width and height, and its left and top.
        max_size: A contour is sampled in the first octave in which its size is at most this.
    """

    images: Tensor
    layouts: Tensor
    max_size: float

    def sample(self, points: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        """Each channel's `(B, ..., G, P)` bilinear samples; 0 outside the image."""
        return sample_channels(self.images, self._map_points(points, sizes))

    def compute_agreement(self, points: Tensor, normals: Tensor, sizes: Tensor, kernel: AgreementKernel) -> Tensor:
        """The `(B, ..., G, P)` agreement of an atlas of gradients with `(B, ..., P, 2)` unit normals."""
        energies = contour_energy(
            self.images, self._map_points(points, sizes), normals[..., None, :, :], **kernel._asdict()
        )
        return energies.div_(math.log(kernel.hidden)).add_(1)

    def _map_points(self, points: Tensor, sizes: Tensor) -> Tensor:
        if len(self.layouts) == 1:
            return points
        octaves = (sizes / self.max_size).log2().ceil().nan_to_num().clamp(0, len(self.layouts) - 1)
        scales, limits, offsets = self.layouts[octaves.long()][..., None, None, :].split(2, -1)
        return (scales / 2 - 0.5).addcmul(points, scales).clamp_(min=-1).clamp_(max=limits).add_(offsets)
