"""A differentiable L^p cost, for learning templates."""

from typing import Literal

import torch
from torch import Tensor

from ftorch.core.checks import check_choice
from ftorch.ops.lp import Norm, compute_paper_scales, flatten_inputs, lp_factors, replace_inf_with_nan


def lp_loss(
    patches: Tensor,
    templates: Tensor,
    *,
    p: float = 0.25,
    norm: Norm = "patch",
    eps: float = 0.01,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """The cost of `ftorch.ops.lp_fit`, smoothed so that it has a gradient in the templates and the patches.

    Each term `|r|^p` becomes `(r^2 + eps^2)^(p/2) - eps^p`. The gain, and the patch norm's denominator, are exact and
    held constant. A patch that matches no template still gives a gradient to the closest one.

    Args:
        patches: `(N, h, w)`. NaN pixels are excluded.
        templates: `(T, h, w)`. NaN pixels are excluded.
        p: The exponent, in (0, 1].
        norm: `"patch"` or `"paper"`.
        eps: The smoothing scale: about the noise in the patches, or with `norm="paper"` in the templates.
        reduction: `"mean"` averages, over the patches that are not flat, the cost of each one's best template.
            `"none"` gives all `(N, T)` costs, with infinity for a flat patch under the patch norm.

    >>> template = torch.tensor([[[1.0, 2.0], [4.0, 8.0]]], requires_grad=True)
    >>> lp_loss(torch.tensor([[[0.5, 1.0], [2.0, 3.0]]]), template).backward()
    >>> template.grad.sign()  # only the last pixel is wrong: it should be darker
    tensor([[[0., 0.],
             [0., 1.]]])
    """
    check_choice(reduction, "reduction", ("mean", "none"))
    if not eps > 0:
        raise ValueError(f"eps must be above 0, not {eps}")
    x, y = (replace_inf_with_nan(rows) for rows in flatten_inputs(patches, templates, p=p, norm=norm))
    factors, sums, scales = lp_factors(x.detach(), y.detach(), float(p), norm)
    if norm == "paper":
        scales = compute_paper_scales(y, p).expand_as(sums)
    if reduction == "none":
        costs = _compute_smoothed_sums(x[:, None], y, factors, p, norm, eps) / scales.where(scales > 0, 1)
        return costs.where(scales > 0, torch.inf)
    best = (sums / scales).nan_to_num(torch.inf).argmin(1, keepdim=True)
    factors, scales = factors.gather(1, best)[:, 0], scales.gather(1, best)[:, 0]
    costs = _compute_smoothed_sums(x, y[best[:, 0]], factors, p, norm, eps) / scales.where(scales > 0, torch.inf)
    return costs.sum() / (scales > 0).sum().clamp(min=1)


def _compute_smoothed_sums(x: Tensor, y: Tensor, factors: Tensor, p: float, norm: str, eps: float) -> Tensor:
    values, bases = (x, y) if norm == "patch" else (y, x)
    residuals = values.nan_to_num() - factors[..., None] * bases.nan_to_num()
    return ((residuals.square() + eps**2) ** (p / 2) - eps**p).where(~(x.isnan() | y.isnan()), 0).sum(-1)
