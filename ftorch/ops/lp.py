"""The optimal gain of a template on a patch under an L^p cost, and the two normalizations of that cost."""

from typing import Literal

import torch
from torch import Tensor

from ftorch.core.checks import check_choice, check_shape
from ftorch.ops.lp_sums import minimize_lp_residual
from ftorch.ops.registry import register_op

Norm = Literal["patch", "paper"]
NORMS = ("patch", "paper")


def lp_fit(patches: Tensor, templates: Tensor, *, p: float = 0.25, norm: Norm = "patch") -> tuple[Tensor, Tensor]:
    """Fit every template T to every patch I with the exactly optimal gain c >= 0 under a robust L^p cost.

    The `"patch"` cost is `sum |I - c T|^p / min_b sum |I - b|^p`: the residual as a fraction of the best constant's. A
    cost of 1 or more is no match, and a flat patch costs infinity. The `"paper"` cost is
    `sum |I / c - T|^p / std(T)^p`; there is no match when an infinite gain is optimal.

    A pixel that is NaN in a patch or a template is excluded. The result has no gradient: see `ftorch.lp_loss`.

    The costs follow section 3.3 of Geiger, Hummel, Baldwin, Liu and Parida, "The feature transform for ATR image
    decomposition".

    Args:
        patches: `(N, h, w)`.
        templates: `(T, h, w)`. None may be all zero, or flat with `norm="paper"`.
        p: The exponent, in (0, 1]. The lower it is, the less outlier pixels matter.
        norm: `"patch"` or `"paper"`.

    Returns:
        `(gain, cost)`, each `(N, T)`, in float64 if an input is and otherwise in float32. The gain is 0 for no match.

    >>> template = torch.tensor([[[1.0, 2.0], [4.0, 8.0]]])
    >>> lp_fit(torch.tensor([[[0.5, 1.0], [2.0, 3.0]]]), template, p=1)  # half as bright, with one outlier
    (tensor([[0.3750]]), tensor([[0.2500]]))
    >>> lp_fit(torch.tensor([[[0.5, 1.0], [2.0, 3.0]]]), template, p=0.25)  # a low p ignores the outlier
    (tensor([[0.5000]]), tensor([[0.3300]]))
    """
    x, y = flatten_inputs(patches, templates, p=p, norm=norm)
    factors, sums, scales = lp_factors(x.detach(), y.detach(), float(p), norm)
    costs = normalize_sums(sums, scales)
    return factors.where(costs < 1, 0) if norm == "patch" else factors.reciprocal().nan_to_num(0, 0, 0), costs


def flatten_inputs(patches: Tensor, templates: Tensor, *, p: float, norm: str) -> tuple[Tensor, Tensor]:
    """Check the arguments of a fit, and flatten the patches and templates to rows of one floating-point dtype."""
    check_shape(templates, "templates", "T h w")
    check_shape(patches, "patches", f"N {templates.shape[1]} {templates.shape[2]}")
    check_choice(norm, "norm", NORMS)
    if not 0 < p <= 1:
        raise ValueError(f"p must be above 0 and at most 1, not {p}")
    if 0 in templates.shape[1:]:
        raise ValueError(f"templates are empty: their shape is {tuple(templates.shape)}")
    dtype = get_compute_dtype(patches, templates)
    return patches.flatten(1).to(dtype), templates.flatten(1).to(dtype)


def get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    """Float64 if any tensor is, and otherwise float32: a low p amplifies the rounding of half precision too much."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def replace_inf_with_nan(values: Tensor) -> Tensor:
    """A copy in which infinite values are marked as missing."""
    return values.nan_to_num(torch.nan, torch.nan, torch.nan)


def find_supports(templates: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct masks `(G, n)` of `(T, n)` templates, as rows of 1 and NaN, and each template's index into them."""
    transparent = templates.isnan()
    if not transparent.any():
        return torch.ones_like(templates[:1]), torch.zeros_like(templates[:, 0], dtype=torch.long)
    transparent, support_indices = transparent.unique(dim=0, return_inverse=True)
    return templates.new_ones(transparent.shape).masked_fill_(transparent, torch.nan), support_indices


def compute_patch_scales(patches: Tensor, supports: Tensor, p: float) -> Tensor:
    """`(N, G)`: the denominator of the patch norm, `min_b sum |I - b|^p`, over the pixels of each support."""
    return minimize_lp_residual(patches, supports, p=p, signed=True)[1]


def compute_paper_scales(templates: Tensor, p: float) -> Tensor:
    """`(T,)`: the denominator of the paper's norm, `std(T)^p`."""
    valid, values = ~templates.isnan(), templates.nan_to_num()  # `nanmean` would give NaN gradients
    pixel_counts = valid.sum(1)
    deviations = (values - (values.sum(1) / pixel_counts)[:, None]) * valid
    return (deviations.square().sum(1) / pixel_counts) ** (p / 2)


def is_flat(templates: Tensor) -> Tensor:
    """`(T,)`: whether the pixels that are not NaN are all equal."""
    return templates.nan_to_num(-torch.inf).amax(1) <= templates.nan_to_num(torch.inf).amin(1)


def normalize_sums(sums: Tensor, scales: Tensor) -> Tensor:
    """The costs `sums / scales`, which are infinite where the scale is 0 or NaN."""
    return (sums / scales).nan_to_num_(torch.inf, torch.inf)


def _compute_factors(x: Tensor, y: Tensor, p: float, norm: str) -> tuple[Tensor, Tensor, Tensor]:
    """`(factors, sums, scales)`, each `(N, T)`. The factor is the gain, or its inverse under the paper's norm."""
    x, y = replace_inf_with_nan(x), replace_inf_with_nan(y)
    _reject_templates(y.nan_to_num().eq(0).all(1), "is empty: all its pixels are zero")
    if norm == "patch":
        supports, support_indices = find_supports(y)
        return *minimize_lp_residual(x, y, p=p), compute_patch_scales(x, supports, p)[:, support_indices].contiguous()
    _reject_templates(is_flat(y), 'is flat, and norm="paper" divides by its standard deviation')
    inverse_gains, sums = minimize_lp_residual(y, x, p=p)
    return inverse_gains.T.contiguous(), sums.T.contiguous(), compute_paper_scales(y, p).repeat(len(x), 1)


def _make_fake_factors(x: Tensor, y: Tensor, p: float, norm: str) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], y.shape[0]) for _ in range(3))


lp_factors = register_op("lp_factors", _compute_factors, _make_fake_factors)


def _reject_templates(invalid: Tensor, cause: str) -> None:
    if invalid.any():
        raise ValueError(f"template {int(invalid.nonzero()[0])} {cause}")
