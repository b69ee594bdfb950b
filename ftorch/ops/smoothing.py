"""Normalized convolution (Knutsson and Westin, CVPR 1993), and the image derivatives that are built on it."""

from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.filters import gaussian_blur

MIN_COVERAGE = 0.3  # the blurred weight below which a pixel is in a large hole


def blur_weighted(values: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """The weighted Gaussian mean of `(..., C, H, W)` values around each pixel, or 0 where there is no weight."""
    if values.ndim == 4 and not values.requires_grad and should_use_float32_kernel(values):
        from ftorch.kernels import smoothing

        return smoothing.blur_planes(values, weights, sigma)[:, :-1]
    return gaussian_blur(values * weights, sigma) / gaussian_blur(weights, sigma).clamp(min=1e-12)


def compute_gradients(values: Tensor, weights: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The x and y derivatives after a normalized convolution, which fills small holes. They are 0 in large holes."""
    coverage = gaussian_blur(weights, sigma)
    dx, dy = differentiate_images(gaussian_blur(values * weights, sigma).div_(coverage.clamp(min=1e-12)))
    is_covered = (coverage > MIN_COVERAGE).to(coverage)
    return dx.mul_(is_covered), dy.mul_(is_covered)


def differentiate_images(values: Tensor) -> tuple[Tensor, Tensor]:
    """The central differences along x and y, with the borders repeated outwards."""
    padded = F.pad(values, (1, 1, 1, 1), "replicate").mul_(0.5)
    return padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
