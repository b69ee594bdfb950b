"""The shipped weights of the verifier and of the evidence scorer, and the migration of stored weights."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

SHIPPED_WEIGHTS = Path(__file__).with_name("verifier_weights.pth")
_FORMAT_1_PREFIXES = {"search.indexers.": "proposer.templates.indexers.", "search.verifier.": "refiner.scorer."}


def load_shipped_weights(*, vehicles: bool, with_verifier: bool = True) -> dict[str, Tensor]:
    """The entries of a `RangeDetector`'s state dict that do not depend on its objects."""
    stored = _read_weights(SHIPPED_WEIGHTS)
    prefixes = {"network.": "verifier.network.", "calibration": "verifier.calibration"} if with_verifier else {}
    prefixes[f"scorers.{int(vehicles)}."] = "refiner.scorer."
    return _rename_prefixes(
        {name: value for name, value in stored.items() if name.startswith(tuple(prefixes))}, prefixes
    )


def migrate_weights(weights: Mapping[str, Tensor], *, vehicles: bool) -> dict[str, Tensor]:
    """A detector's state dict in the current format.

    Format 1 has no verifier network, so it gets the shipped one. What it calls its verifier is the evidence scorer,
    which is kept if it was trained.
    """
    if "search.verifier.output" not in weights:
        return dict(weights)
    shipped, renamed = load_shipped_weights(vehicles=vehicles), _rename_prefixes(weights, _FORMAT_1_PREFIXES)
    return shipped | renamed if weights["search.verifier.output"].any() else renamed | shipped


def _rename_prefixes(weights: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    def rename_key(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    return {rename_key(name): value for name, value in weights.items()}


@cache
def _read_weights(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True)
