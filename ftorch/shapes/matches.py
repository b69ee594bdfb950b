"""The result of a shape search."""

from dataclasses import dataclass

from torch import Tensor

from ftorch.core.records import Records
from ftorch.shapes.contours import fill_contours


@dataclass(frozen=True, kw_only=True)
class ShapeMatches(Records):
    """`N` outlines found in a batch, image by image and best first.

    Attributes:
        labels: `(N,)` indices into the model's `names`.
        views: `(N,)` indices into the model's views, which are also the bank's templates.
        scores: `(N,)` from 0, higher for better: minus the logarithm of the probability that the match is false.
        energies: `(N,)` the mean direction energy along the contour, from 0 to `-log 0.2`.
        weights: `(N, 2K)` the view's modal weights, refined.
        transforms: `(N, 2, 3)` affine maps from `model.decode(weights, labels)` to `contours`.
        contours: `(N, K, 2)` pixels, which may lie outside the image.
        centers: `(N, 2)` the contours' centroids.
        boxes: `(N, 4)` `x0, y0, x1, y1` around the contours, clipped to the image.
        poses: `(N, 4, 4)` from the mesh file's coordinates to the camera's, in meters. None without a sensor.
        image_size: `(height, width)`.
        hypotheses: The number of placed outlines that were scored in each image.
    """

    labels: Tensor
    views: Tensor
    scores: Tensor
    energies: Tensor
    weights: Tensor
    transforms: Tensor
    contours: Tensor
    centers: Tensor
    boxes: Tensor
    image_size: tuple[int, int]
    hypotheses: int
    poses: Tensor | None = None

    @property
    def probabilities(self) -> Tensor:
        """`(N,)` the probability that each match is true: that its mask has an IoU of 0.7 with an instance's."""
        return -(-self.scores).expm1()

    @property
    def masks(self) -> Tensor:
        """`(N, H, W)` the pixels inside each contour, holes included. They are rasterized on each access."""
        return fill_contours(self.contours, self.image_size)
