"""The migration of Lightning checkpoints of earlier formats."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def migrate_checkpoint(checkpoint: dict[str, Any], state_dict: Mapping[str, Tensor], added_rates: list[float]) -> None:
    """Bring a format-1 checkpoint up to date, in place.

    Args:
        checkpoint: Its optimizer has one group for each parameter of the indexers and of the evidence scorer.
        state_dict: Of a module whose detector was loaded from it.
        added_rates: The initial learning rate of each parameter that has been added since. Their groups go last.
    """
    checkpoint["state_dict"] = dict(state_dict)
    for optimizer, scheduler in zip(
        checkpoint.get("optimizer_states", ()), checkpoint.get("lr_schedulers", ()), strict=False
    ):
        groups = optimizer["param_groups"]
        decay = groups[-1]["lr"] / (groups[-1]["initial_lr"] or 1)
        for rate in added_rates:
            groups.append(groups[-1] | {"params": [len(groups)], "initial_lr": rate, "lr": rate * decay})
            scheduler["base_lrs"].append(rate)
            scheduler["_last_lr"].append(rate * decay)
            scheduler["lr_lambdas"].append(None)
