"""The result records of the detectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from ftorch.ops.feature_table import KINDS, MODEL_BY_KIND, FeatureTable
from ftorch.ops.regions import MODELS


@dataclass(frozen=True, kw_only=True)
class Features(FeatureTable):
    """Local features of any kinds. Lengths are pixels of the image, and whatever a kind lacks is NaN.

    Angles are radians in [0, 2 pi), from the x axis towards the y axis, which points down.

    Attributes:
        kinds: `(N,)` indices into `KINDS`.
        xy: `(N, 2)` positions.
        scores: `(N,)` the margin over the null models, relative to the image's noise. The default threshold is 1.
        angles: `(N, 4)`.
        levels: `(N, 4, C)` the value of each region at the feature's position, in the image's units.
        ramps: `(N, 2, C)` the shading that the regions share: its change per pixel along x and y.
        widths: `(N,)` of bars and end-stops.
        radii: `(N,)` of blobs.
        blurs: `(N,)` the standard deviation of the blur at the boundaries.
        scales: `(N,)` the scale that each was found at.
    """

    @property
    def names(self) -> list[str]:
        """Each row's kind, by name."""
        return [KINDS[kind] for kind in self.kinds.tolist()]

    def is_kind(self, *names: str) -> Tensor:
        """The `(N,)` mask of rows of these kinds."""
        bits = sum(1 << kind for kind, name in enumerate(KINDS) if name in names)  # a table would be copied to the GPU
        return (bits >> self.kinds & 1).bool()

    @classmethod
    def cat(cls, tables: Sequence[Self]) -> Self:
        """The rows of several tables about the same batch. A single table is not copied."""
        return tables[0] if len(tables) == 1 else super().cat(tables)

    def to_json(self) -> list[dict[str, Any]]:
        """One plain dictionary for each row, with only the keys of its kind. A gray level is a number, not a list."""
        columns = {
            "score": self.scores,
            "xy": self.xy,
            "levels": self.levels.squeeze(2),
            "scale": self.scales,
            "angles_deg": self.angles.rad2deg(),
            "width": self.widths,
            "radius": self.radii,
        }
        rows = zip(self.names, *(column.tolist() for column in columns.values()), strict=True)
        return [_remove_padding(dict(zip(("kind", *columns), row, strict=True))) for row in rows]


def _remove_padding(row: dict[str, Any]) -> dict[str, Any]:
    model = MODELS[MODEL_BY_KIND[row["kind"]]]
    row |= {"levels": row["levels"][: model.region_count], "angles_deg": row["angles_deg"][: model.angle_count]}
    is_present = {
        "angles_deg": model.angle_count > 0,
        "width": row["kind"] in ("bar", "endstop"),
        "radius": row["kind"] == "blob",
    }
    return {key: value for key, value in row.items() if is_present.get(key, True)}


class Junctions(Features):
    """Corners and T, Y, arrow and X junctions. `angles` are the rays, ascending; `levels[i]` lies after ray i."""


class Edges(Features):
    """Points on edges. The angle, below pi, runs along the edge; `levels` lie after it, then before it."""


class Bars(Features):
    """Points on the middle of bars. The angle, below pi, runs along it; `levels` lie before, in and after the bar."""


class Endstops(Features):
    """The ends of bars. The angle points out of the bar; `levels` are the bar, then its surround."""


class Blobs(Features):
    """Discs. `levels` are the disc, then its surround."""
