"""The base of the metrics: a state of 1-D columns that are concatenated over images and processes."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class ColumnMetric(Metric):
    """A metric whose state is a set of named columns, to which each image appends.

    Args:
        column_names: The names of the columns.
        **options: Those of `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, column_names: Iterable[str], **options: Any) -> None:
        super().__init__(**options)
        for name in column_names:
            self.add_state(name, [], dist_reduce_fx="cat")
        # A MetricCollection merges metrics whose states are equal after the first update, whatever their criteria.
        self.add_state("instance_id", torch.tensor(list(uuid.uuid4().bytes)), dist_reduce_fx="max")

    def _append_columns(self, columns: Mapping[str, Tensor]) -> None:
        for name, column in columns.items():
            # float32, since that is what a process with no images sends to the others
            getattr(self, name).append(column.to(self.device, torch.float32))

    def _get_columns(self, names: Iterable[str]) -> dict[str, Tensor]:
        states = {name: getattr(self, name) for name in names}
        empty = torch.zeros(0, device=self.device)
        return {
            name: state if isinstance(state, Tensor) else torch.cat([empty, *state]) for name, state in states.items()
        }


def check_image_counts(predictions: Any, targets: Any) -> None:
    """Raise unless there is one prediction for each target."""
    if len(predictions) != len(targets):
        raise ValueError(
            f"there are {len(predictions)} predictions for {len(targets)} targets; give one for each image"
        )


def compute_mean(values: Tensor) -> Tensor:
    """The float64 mean of a column, or 0 if it is empty."""
    return values.double().sum() / max(len(values), 1)
