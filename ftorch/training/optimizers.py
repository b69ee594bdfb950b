"""The default optimizers and schedule."""

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]

VERIFIER_RATE = 1e-4
_FIXED_RATES = {"detector.refiner.": 0.002, "detector.verifier.": VERIFIER_RATE}
_RELATIVE_RATES = {"detector.proposer.": 0.01, "detector.networks.": 0.003}  # times the RMS of each tensor
_MIN_RMS = 1e-3
_OTHER_RATE = 1e-3  # of the parameters that a subclass or a loss adds
_PAPER_RATE, _PAPER_MOMENTUM = 1e-4, 0.1
_FINAL_RATE_FRACTION = 0.05


def make_adam(parameters: dict[str, nn.Parameter]) -> Optimizer:
    """Adam, with one group for each of an `IndexerModule`'s named parameters."""
    return torch.optim.Adam(
        [{"params": [value], "lr": _choose_rate(name, value)} for name, value in parameters.items()]
    )


def make_paper_sgd(parameters: Iterable[nn.Parameter]) -> Optimizer:
    """The paper's optimizer."""
    return torch.optim.SGD(parameters, lr=_PAPER_RATE, momentum=_PAPER_MOMENTUM)


def make_linear_decay(optimizer: Optimizer, step_count: float) -> LRScheduler:
    """Lower the rates linearly over `step_count` steps, or keep them if that is unknown."""
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(_FINAL_RATE_FRACTION, 1 - step / step_count) if step_count > 1 else 1
    )


def _choose_rate(name: str, parameter: nn.Parameter) -> float:
    rms = max(float(parameter.detach().square().mean().sqrt()), _MIN_RMS)
    rates = _FIXED_RATES | {prefix: rate * rms for prefix, rate in _RELATIVE_RATES.items()}
    return next((rate for prefix, rate in rates.items() if name.startswith(prefix)), _OTHER_RATE)
