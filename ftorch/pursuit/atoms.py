"""The result of a pursuit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ftorch.core.records import Records


@dataclass(frozen=True, kw_only=True)
class Atoms(Records):
    """Placed templates: by image, and within an image in the order of the steps.

    Attributes:
        steps: `(N,)` the step's index, from 0.
        templates: `(N,)` the template's index.
        xy: `(N, 2)` the pixel under its top-left corner.
        sizes: `(N, 2)` its height and width.
        gains: `(N,)` the factor on the template.
        offsets: `(N,)` the brightness added to it; 0 unless `offset=True`.
        costs: `(N,)` the cost that the search minimized.
        scores: `(N,)` the significance: the log-likelihood ratio over the stopping rule's threshold.
        pixels: `(N, h, w)` the atom's term of the reconstruction, with its origin at `xy`; NaN outside its inliers.
    """

    steps: Tensor
    templates: Tensor
    xy: Tensor
    sizes: Tensor
    gains: Tensor
    offsets: Tensor
    costs: Tensor
    scores: Tensor
    pixels: Tensor

    @property
    def boxes(self) -> Tensor:
        """`(N, 4)` the first and last pixels that each template covers: `(x0, y0, x1, y1)`."""
        return torch.cat([self.xy, self.xy + self.sizes.flip(1) - 1], 1)

    def render(self, height: int, width: int) -> Tensor:
        """`(B, 1, height, width)`: the sum of the atoms."""
        max_height, max_width = self.pixels.shape[1:]
        canvas = self.pixels.new_zeros(self.batch_size, height + max_height, width + max_width)
        ys = self.xy[:, 1, None, None] + torch.arange(max_height, device=canvas.device)[:, None]
        xs = self.xy[:, 0, None, None] + torch.arange(max_width, device=canvas.device)
        window = self.batch[:, None, None], ys, xs
        return canvas.index_put_(window, self.pixels.nan_to_num(), accumulate=True)[:, None, :height, :width]


@dataclass(frozen=True)
class Pursuit:
    """Images as atoms and a residual, with `images == reconstruct() + residual`.

    Attributes:
        atoms: The placed templates, in order.
        residual: `(B, 1, H, W)` the gray images minus the atoms.
    """

    atoms: Atoms
    residual: Tensor

    def __len__(self) -> int:
        return len(self.atoms)

    def reconstruct(self, steps: int | None = None) -> Tensor:
        """`(B, 1, H, W)`: the sum of each image's atoms, or of its first `steps`."""
        atoms = self.atoms if steps is None else self.atoms[self.atoms.steps < steps]
        return atoms.render(*self.residual.shape[2:]).contiguous()

    def to(self, device: torch.device | str) -> "Pursuit":
        """The same result on another device."""
        return Pursuit(self.atoms.to(device), self.residual.to(device))
