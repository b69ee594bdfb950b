"""The log-likelihood ratio of a patch with and without a fitted template, under a local autoregressive model.

Any photo holds edges and ramps that fit a smooth template well. Those are also predictable from a pixel's neighbors,
whereas a template that is present predicts what the neighbors cannot. The ratio compares the local variances of the two
prediction errors, so it does not depend on the gain, the offset or the units.
"""

from dataclasses import asdict, dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.ops.backend import should_use_triton
from ftorch.ops.filters import box_sum
from ftorch.ops.lp_bounds import indicate_finite
from ftorch.ops.lp_sums import get_chunk_size

_PREDICTOR_WINDOW, _VARIANCE_WINDOW = (5, 5), (3, 3)
_NEIGHBOR_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class LikelihoodModel:
    """The parameters of the ratio.

    Attributes:
        noise_floor: The standard deviation that is added to every prediction error, relative to the fitted template's.
        noise_gain: The factor on the variance of the plain residual, where that replaces the prediction error's.
        predictor_ridge: The regularization of the neighbor weights, relative to the variance of the differences.
        min_log_ratio: Nats. The lowest contribution of a pixel to the total.
        pixel_penalty: Nats that are subtracted from the total for each pixel.
    """

    noise_floor: float
    noise_gain: float
    predictor_ridge: float
    min_log_ratio: float
    pixel_penalty: float


def score_likelihood_ratios(
    patches: Tensor, fitted: Tensor, model: LikelihoodModel, *, threshold: float, subpixel_shift: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Test each fitted template against its patch.

    Args:
        patches: `(N, h, w)`, NaN where invalid.
        fitted: `(N, h, w)` the templates times their gains, NaN where transparent.
        model: The parameters.
        threshold: Nats. Half the log of the pixel count is added to it, to account for the fitted gain.
        subpixel_shift: Pixels. Unless it is 0, the best of the nine shifts by 0 or this much along x and y is used.

    Returns:
        `(N,)` scores, the total log ratio over the threshold, and `(N, h, w)` log ratios, NaN where undefined.
    """
    if should_use_triton(patches) and patches.dtype == torch.float32:
        from ftorch.kernels import likelihood_ratio as kernel

        return kernel.score_likelihood_ratios(
            patches, fitted, threshold=threshold, subpixel_shift=subpixel_shift, **asdict(model)
        )
    chunk_size = get_chunk_size(patches, (18 if subpixel_shift else 8) * patches.shape[1] * patches.shape[2])
    chunks = zip(patches.split(chunk_size), fitted.split(chunk_size), strict=True)
    log_ratios = torch.cat([_compute_log_ratios(x, y, model, subpixel_shift) for x, y in chunks])
    totals, best = (log_ratios.clamp(min=model.min_log_ratio) - model.pixel_penalty).nansum((2, 3)).max(1)
    log_ratios = log_ratios[torch.arange(len(best), device=best.device), best]
    return totals / (threshold + 0.5 * indicate_finite(log_ratios).sum((1, 2)).clamp_(min=1).log_()), log_ratios


def _compute_log_ratios(patches: Tensor, fitted: Tensor, model: LikelihoodModel, subpixel_shift: float) -> Tensor:
    """`(N, shifts, h, w)`."""
    patches, fitted = patches[:, None], fitted[:, None]
    deviations = (fitted - fitted.nanmean((2, 3), keepdim=True)).square().nanmean((2, 3), keepdim=True).sqrt()
    shifted = _shift_rows(_shift_rows(fitted, subpixel_shift).mT, subpixel_shift).mT if subpixel_shift else fitted
    signals = torch.cat([patches + 0 * fitted, patches - shifted], 1).div_(deviations)  # 0 * NaN masks the patch
    valid = indicate_finite(signals[:, :1])
    signals = signals.nan_to_num_(0, 0, 0)

    # A missing neighbor is replaced by the mean of the others.
    has_neighbors = [valid * neighbor for neighbor in _list_neighbors(valid)]
    neighbor_counts = sum(has_neighbors[1:], has_neighbors[0])
    differences = [
        (signals - neighbor).mul_(has) for neighbor, has in zip(_list_neighbors(signals), has_neighbors, strict=True)
    ]
    mean_differences = sum(differences[1:], differences[0]).div_(neighbor_counts.clamp(min=1))
    for difference, has_neighbor in zip(differences, has_neighbors, strict=True):
        difference.addcmul_(mean_differences, 1 - has_neighbor)

    weights = _fit_predictor([difference[:, :1] for difference in differences], model)
    errors = differences[0] * weights[0]
    for difference, weight in zip(differences[1:], weights[1:], strict=True):
        errors.addcmul_(difference, weight)
    predictable = neighbor_counts.clamp(max=1)
    window_counts = box_sum(predictable, _VARIANCE_WINDOW)
    variances = box_sum(torch.cat([errors, signals[:, 1:] * predictable], 1).square_(), _VARIANCE_WINDOW)
    variances = variances.div_(window_counts).add_(model.noise_floor**2)
    null_variance, predicted_variance, plain_variance = variances.split([1, shifted.shape[1], shifted.shape[1]], 1)
    log_ratios = (null_variance / predicted_variance.minimum(model.noise_gain * plain_variance)).log_()
    # With few neighbors a pixel is hard to predict and any template helps. 0 / 0 marks a pixel that has none.
    return log_ratios.mul_(neighbor_counts / predictable * (0.5 / _NEIGHBOR_COUNT))


def _shift_rows(images: Tensor, shift: float) -> Tensor:
    """`(N, 3 K, h, w)`: each of `(N, K, h, w)` unchanged, and interpolated at `x + shift` and at `x - shift`."""
    increments = shift * images.diff().nan_to_num()
    return torch.cat([images, images + pad(increments, (0, 1)), images - pad(increments, (1, 0))], 1)


def _list_neighbors(images: Tensor) -> list[Tensor]:
    """The four causal neighbors of each pixel, 0 outside the image: top-left, top, top-right and left."""
    padded = pad(images, (1, 1, 1, 0))
    return [padded[..., :-1, :-2], padded[..., :-1, 1:-1], padded[..., :-1, 2:], padded[..., 1:, :-2]]


def _fit_predictor(differences: list[Tensor], model: LikelihoodModel) -> list[Tensor]:
    """At each pixel, the neighbor weights that sum to 1 and minimize the squared error in the surrounding window.

    The systems are symmetric and positive definite. Eliminating on whole planes is far faster than `linalg.solve`.
    """
    indices = range(_NEIGHBOR_COUNT)
    upper_triangle = list(combinations_with_replacement(indices, 2))
    products = torch.stack([differences[row] * differences[column] for row, column in upper_triangle])
    moments = box_sum(products, _PREDICTOR_WINDOW).div_(_PREDICTOR_WINDOW[0] * _PREDICTOR_WINDOW[1])
    matrix = dict(zip(upper_triangle, moments, strict=True))
    ridge = sum(matrix[row, row] for row in indices) * (model.predictor_ridge / _NEIGHBOR_COUNT) + model.noise_floor**2
    solution = [torch.ones_like(differences[0]) for _ in indices]
    for row in indices:
        matrix[row, row] += ridge
    for pivot in indices:
        for row in indices[pivot + 1 :]:
            factor = matrix[pivot, row] / matrix[pivot, pivot]
            solution[row].addcmul_(factor, solution[pivot], value=-1)
            for column in indices[row:]:
                matrix[row, column].addcmul_(factor, matrix[pivot, column], value=-1)
    for row in reversed(indices):
        for column in indices[row + 1 :]:
            solution[row].addcmul_(matrix[row, column], solution[column], value=-1)
        solution[row] /= matrix[row, row]
    total = sum(solution[1:], solution[0])
    return [weight.div_(total) for weight in solution]
