"""Piecewise-constant models of an image window: the soft regions of each, and their analytic Jacobians.

A geometry is a row of `x, y, blur`, the model's angles, and its width or radius. Pixels are `(3, P)` columns of
`x, y, 1`. Every boundary is a logistic step that approximates a Gaussian blur of standard deviation `blur`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

LOGISTIC_SCALE = 1.702  # sigmoid(1.702 x) is within 0.01 of the normal distribution function
MAX_LOGIT = 16.0  # a step is flat beyond this, and larger logits would produce slow subnormal numbers

JacobianFunction = Callable[[Tensor], list[Tensor]]
"""Maps `(K, C, R, 1)` levels to the `(K, C, P)` derivative of the predicted window by each geometry parameter."""


@dataclass(frozen=True)
class RegionModel:
    """A parametric division of a window into R regions.

    Attributes:
        evaluate: Maps `(K, Q)` geometries and the pixels to `(K, R, P)` memberships and their `JacobianFunction`.
        region_count: R.
        angle_count: The number of angles that follow the blur in a geometry.
        has_size: Whether a geometry ends with a width or a radius.
    """

    evaluate: Callable[[Tensor, Tensor], tuple[Tensor, JacobianFunction]]
    region_count: int
    angle_count: int
    has_size: bool = False

    @property
    def is_junction(self) -> bool:
        """Whether the regions are wedges around a vertex."""
        return self.angle_count > 1

    @property
    def parameter_count(self) -> int:
        """The length of a geometry."""
        return 3 + self.angle_count + self.has_size


def compute_wedge_widths(angles: Tensor) -> Tensor:
    """The angle from each of `(..., N)` ascending rays to the next, in radians."""
    return angles.diff(append=angles[..., :1] + math.tau)


class _RayFrames:
    """Each pixel's `(K, N, P)` coordinates along and normal to N rays from the center, as logits of the blur."""

    def __init__(self, geometry: Tensor, angles: Tensor, pixels: Tensor) -> None:
        x, y, self.blur = geometry[:, :3, None, None].unbind(1)
        self.gain = LOGISTIC_SCALE / self.blur
        self.cos, self.sin = self.gain * angles.cos()[..., None], self.gain * angles.sin()[..., None]
        self.axial = torch.cat([self.cos, self.sin, -x * self.cos - y * self.sin], -1) @ pixels
        self.normal = torch.cat([-self.sin, self.cos, x * self.sin - y * self.cos], -1) @ pixels

    def apply_chain_rule(self, d_normal: Tensor, d_log_gain: Tensor) -> list[Tensor]:
        """The derivatives by x, y, blur and angle, from those by a single ray's `normal` and by `log(gain)`."""
        return [d_normal * self.sin, d_normal * -self.cos, d_log_gain / -self.blur, -d_normal * self.axial]


def _apply_sigmoid(logits: Tensor) -> Tensor:
    return logits.clamp(-MAX_LOGIT, MAX_LOGIT).sigmoid_()


def _differentiate_sigmoid(step: Tensor) -> Tensor:
    return torch.addcmul(step, step, step, value=-1)


def _evaluate_edge(geometry: Tensor, pixels: Tensor) -> tuple[Tensor, JacobianFunction]:
    rays = _RayFrames(geometry, geometry[:, 3:], pixels)
    step = _apply_sigmoid(rays.normal)

    def compute_jacobian(levels: Tensor) -> list[Tensor]:
        d_normal = _differentiate_sigmoid(step) * (levels[:, :, 0] - levels[:, :, 1])
        return rays.apply_chain_rule(d_normal, d_normal * rays.normal)

    return torch.cat([step, 1 - step], 1), compute_jacobian


class _Stripe:
    """The steps at the two sides of a stripe, which bars and end-stops share."""

    def __init__(self, geometry: Tensor, pixels: Tensor) -> None:
        self.rays = _RayFrames(geometry, geometry[:, 3:4], pixels)
        self.half_width = self.rays.gain * geometry[:, 4, None, None] / 2
        self.lower_step = _apply_sigmoid(self.rays.normal + self.half_width)
        self.upper_step = _apply_sigmoid(self.rays.normal - self.half_width)

    def compute_jacobian(self, *, lower_contrast: Tensor, upper_contrast: Tensor) -> list[Tensor]:
        d_lower = _differentiate_sigmoid(self.lower_step) * lower_contrast
        d_upper = _differentiate_sigmoid(self.upper_step) * upper_contrast
        d_normal, d_half_width = d_lower + d_upper, d_lower - d_upper
        d_log_gain = d_normal * self.rays.normal + d_half_width * self.half_width
        return [*self.rays.apply_chain_rule(d_normal, d_log_gain), d_half_width * (self.rays.gain / 2)]


def _evaluate_bar(geometry: Tensor, pixels: Tensor) -> tuple[Tensor, JacobianFunction]:
    stripe = _Stripe(geometry, pixels)

    def compute_jacobian(levels: Tensor) -> list[Tensor]:
        lower_contrast, upper_contrast = levels.diff(dim=2).unbind(2)
        return stripe.compute_jacobian(lower_contrast=lower_contrast, upper_contrast=upper_contrast)

    memberships = [1 - stripe.lower_step, stripe.lower_step - stripe.upper_step, stripe.upper_step]
    return torch.cat(memberships, 1), compute_jacobian


def _evaluate_endstop(geometry: Tensor, pixels: Tensor) -> tuple[Tensor, JacobianFunction]:
    stripe = _Stripe(geometry, pixels)
    rays = stripe.rays
    in_stripe, end_step = stripe.lower_step - stripe.upper_step, _apply_sigmoid(-rays.axial)

    def compute_jacobian(levels: Tensor) -> list[Tensor]:
        contrast = levels[:, :, 0] - levels[:, :, 1]
        d_x, d_y, d_blur, d_angle, d_width = stripe.compute_jacobian(
            lower_contrast=contrast * end_step, upper_contrast=-contrast * end_step
        )
        d_end = in_stripe * _differentiate_sigmoid(end_step) * contrast
        return [
            d_x + d_end * rays.cos,
            d_y + d_end * rays.sin,
            d_blur + d_end * rays.axial / rays.blur,
            d_angle - d_end * rays.normal,
            d_width,
        ]

    inside = in_stripe * end_step
    return torch.cat([inside, 1 - inside], 1), compute_jacobian


def _evaluate_blob(geometry: Tensor, pixels: Tensor) -> tuple[Tensor, JacobianFunction]:
    x, y, blur, radius = geometry[..., None, None].unbind(1)
    dx, dy, gain = pixels[0] - x, pixels[1] - y, LOGISTIC_SCALE / blur
    distance = (dx * dx + dy * dy + 0.01).sqrt()
    logits = gain * (radius - distance)
    inside = _apply_sigmoid(logits)

    def compute_jacobian(levels: Tensor) -> list[Tensor]:
        d_logits = _differentiate_sigmoid(inside) * (levels[:, :, 0] - levels[:, :, 1])
        d_radial = d_logits * gain / distance
        return [d_radial * dx, d_radial * dy, d_logits * logits / -blur, d_logits * gain]

    return torch.cat([inside, 1 - inside], 1), compute_jacobian


def _evaluate_wedges(geometry: Tensor, pixels: Tensor) -> tuple[Tensor, JacobianFunction]:
    rays = _RayFrames(geometry, geometry[:, 3:], pixels)
    steps = _apply_sigmoid(rays.normal)
    widths = compute_wedge_widths(geometry[:, 3:])[..., None]
    memberships = _compute_wedge_membership(steps, steps.roll(-1, 1), widths)

    def compute_jacobian(levels: Tensor) -> list[Tensor]:
        # The Jacobian of Gaussian-blurred wedges, which the memberships approximate: each ray contributes separately.
        contrasts = levels - levels.roll(1, 2)
        d_normal = _differentiate_sigmoid(steps).mul_(_apply_sigmoid(rays.axial))
        d_xy = torch.cat([contrasts * rays.sin[:, None], contrasts * -rays.cos[:, None]], 1)[..., 0] @ d_normal
        d_blur = (contrasts[..., 0] / -rays.blur) @ (d_normal * rays.normal)
        d_angles = (d_normal * rays.axial)[:, None] * -contrasts
        return [*d_xy.chunk(2, 1), d_blur, *d_angles.unbind(2)]

    return memberships.div_(memberships.sum(1, keepdim=True)), compute_jacobian


def _compute_wedge_membership(start_step: Tensor, end_step: Tensor, width: Tensor) -> Tensor:
    """Combine the steps at a wedge's two rays. The result is exact at widths of 0, 90, 180, 270 and 360 degrees."""
    straightness = 1 - (width - math.pi).abs() * (2 / math.pi)
    is_reflex = (width > math.pi).to(width.dtype)
    sign, before_end = 1 - 2 * is_reflex, 1 - end_step
    membership = (start_step * before_end).mul_(sign * (1 - straightness.abs()))
    membership.addcmul_(start_step + before_end, is_reflex)
    membership.addcmul_(start_step.minimum(before_end), sign * straightness.relu())
    return membership.addcmul_((start_step - end_step).relu_(), sign * (-straightness).relu())


MODELS = {
    "edge": RegionModel(_evaluate_edge, region_count=2, angle_count=1),
    "bar": RegionModel(_evaluate_bar, region_count=3, angle_count=1, has_size=True),
    "endstop": RegionModel(_evaluate_endstop, region_count=2, angle_count=1, has_size=True),
    "blob": RegionModel(_evaluate_blob, region_count=2, angle_count=0, has_size=True),
    "wedges2": RegionModel(_evaluate_wedges, region_count=2, angle_count=2),
    "wedges3": RegionModel(_evaluate_wedges, region_count=3, angle_count=3),
    "wedges4": RegionModel(_evaluate_wedges, region_count=4, angle_count=4),
}
