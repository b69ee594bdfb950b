"""The table of fitted features, which selection writes and compositing reads."""

from dataclasses import dataclass

from torch import Tensor

from ftorch.core.records import Records

REJECTED = -1
"""The `batch` of a row that is padding, or that has failed a test."""

KINDS = ("X", "T", "Y", "arrow", "blob", "endstop", "corner", "bar", "edge")
"""The kinds of feature, highest order first."""

MODEL_BY_KIND = dict(
    zip(KINDS, ("wedges4", *["wedges3"] * 3, "blob", "endstop", "wedges2", "bar", "edge"), strict=True)
)


@dataclass(frozen=True, kw_only=True)
class FeatureTable(Records):
    """The columns that `ftorch.features.Features` documents."""

    kinds: Tensor
    xy: Tensor
    scores: Tensor
    angles: Tensor
    levels: Tensor
    ramps: Tensor
    widths: Tensor
    radii: Tensor
    blurs: Tensor
    scales: Tensor
