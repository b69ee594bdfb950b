"""Platt scaling of log-odds."""

import torch
from torch import Tensor


def fit_calibration(log_odds: Tensor, targets: Tensor, *, prior_weight: float = 2.0) -> Tensor:
    """The `(2,)` scale and offset that minimize the cross-entropy of `(N,)` log-odds with targets in [0, 1].

    A Gaussian prior of precision `prior_weight` keeps the result near the identity where examples are few or separable.

    >>> fit_calibration(torch.zeros(1000), torch.full((1000,), 0.731)).round(decimals=1)
    tensor([1., 1.])
    """
    terms = torch.stack([log_odds.double(), torch.ones_like(log_odds).double()])
    parameters = identity = terms.new_tensor([1.0, 0.0])
    for _ in range(50):
        probabilities = (parameters @ terms).sigmoid()
        gradient = terms @ (probabilities - targets) + prior_weight * (parameters - identity)
        hessian = terms * (probabilities * (1 - probabilities)) @ terms.T + prior_weight * torch.eye(
            2, device=terms.device
        )
        parameters = parameters - torch.linalg.solve(hessian, gradient).clamp(-0.2, 0.2)
    return parameters.float()
