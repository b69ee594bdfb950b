"""The base of ragged results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Records:
    """A flat table with one row for each result in a batch. Every tensor field is a column.

    Attributes:
        batch: `(N,)` the image that each row belongs to.
        batch_size: The number of images, including those without a row.
    """

    batch: Tensor
    batch_size: int

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """The rows selected by a mask, indices or a slice."""
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]  # once, since a mask synchronizes the host with the device
        return self._map(lambda column: column[rows])

    def columns(self) -> dict[str, Tensor]:
        """The tensor fields, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> Self:
        """The same rows on another device."""
        return self._map(lambda column: column.to(device))

    def clone(self) -> Self:
        """The same rows in memory of their own."""
        return self._map(torch.clone)

    def split(self) -> list[Self]:
        """One table for each image, with its rows in their present order."""
        order = self.batch.argsort(stable=True)
        counts = self.batch.bincount(minlength=self.batch_size).tolist()
        return [self[rows] for rows in order.split(counts)]

    def to_dicts(self) -> list[dict[str, Tensor]]:
        """One dictionary of columns for each image: the layout of torchvision and torchmetrics."""
        return [{name: column for name, column in table.columns().items() if name != "batch"} for table in self.split()]

    @classmethod
    def cat(cls, tables: Sequence[Self]) -> Self:
        """The rows of several tables about the same batch, one table after another."""
        if len(tables) == 1:
            return tables[0]
        return tables[0]._with({name: torch.cat([getattr(t, name) for t in tables]) for name in tables[0].columns()})

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._with({name: function(column) for name, column in self.columns().items()})

    def _with(self, columns: dict) -> Self:
        return replace(self, **columns)
