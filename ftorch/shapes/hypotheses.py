"""The record that passes between the stages of the search: views placed in images."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ftorch.ops.affine import compute_affine_scales


class Hypotheses(NamedTuple):
    """`N` hypotheses for each of `B` images and `L` labels, padded so that every step is one batched operation.

    Attributes:
        views: `(B, L, N)` indices into the shape model.
        transforms: `(B, L, N, 2, 3)` affine maps from the view's landmarks to pixels.
        scores: `(B, L, N)`, higher for better. Padding has minus infinity.
    """

    views: Tensor
    transforms: Tensor
    scores: Tensor

    @property
    def sizes(self) -> Tensor:
        """`(B, L, N)` pixels per unit of the landmarks: the RMS of each transform's singular values."""
        return compute_affine_scales(self.transforms)

    def gather(self, indices: Tensor) -> Self:
        """The hypotheses at `(B, L, n)` indices."""
        transforms = self.transforms.gather(2, indices[..., None, None].expand(-1, -1, -1, 2, 3))
        return type(self)(self.views.gather(2, indices), transforms, self.scores.gather(2, indices))

    def select_top(self, count: int) -> Self:
        """The best `count`, best first."""
        return self.gather(self.scores.argsort(dim=2, descending=True, stable=True)[..., :count])

    def select_group_maxima(self, group_size: int) -> Self:
        """The best of every `group_size` consecutive hypotheses."""
        starts = torch.arange(0, self.scores.shape[2], group_size, device=self.scores.device)
        return self.gather(starts + self.scores.unflatten(2, (-1, group_size)).argmax(3))

    def select_better(self, others: Self) -> Self:
        """Each hypothesis, or its counterpart in `others` if that scores higher."""
        pairs = (torch.stack(pair, 3).flatten(2, 3) for pair in zip(self, others, strict=True))
        return type(self)(*pairs).select_group_maxima(2)

    def expand_views(self, views: Tensor) -> Self:
        """Each hypothesis's transform with each of its `(B, L, N, n)` other views, as `N` groups of `n`."""
        transforms, scores = (
            self.transforms[:, :, :, None].expand(*views.shape, 2, 3),
            self.scores[..., None].expand_as(views),
        )
        return type(self)(views.flatten(2), transforms.flatten(2, 3), scores.flatten(2))

    def replace_scores(self, scores: Tensor) -> Self:
        """The same hypotheses with new scores. Padding stays padding."""
        return self._replace(scores=scores.where(self.scores > -torch.inf, self.scores))

    def discard(self, mask: Tensor) -> Self:
        """Turn the hypotheses in a `(B, L, N)` mask into padding."""
        return self._replace(scores=self.scores.masked_fill(mask, -torch.inf))
