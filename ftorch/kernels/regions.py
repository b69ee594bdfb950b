"""The region models of `ftorch.ops.regions`, each as the rows of a tile with a column for each pixel.

Rows 0 to 3 are the memberships, 4 and 5 the shading ramps, 6 to 12 the Jacobian by each geometry parameter, and 15 the
residual. Levels and geometries are vectors of 16 slots with the same layout.
"""

import triton
import triton.language as tl

from ftorch.kernels.elementary import PI, sincos
from ftorch.kernels.vectors import extract_element


@triton.jit
def set_row(tile: tl.tensor, index: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, 16)[:, None] == index, row[None, :], tile)


@triton.jit
def evaluate_model(
    geometry: tl.tensor, levels: tl.tensor, x: tl.tensor, y: tl.tensor, MODEL: tl.constexpr, REGIONS: tl.constexpr,
    LOGISTIC_SCALE: tl.constexpr, MAX_LOGIT: tl.constexpr,
) -> tuple:  # fmt: skip
    """The tile of a model, without its residual row, and the pixel values that `levels` predict."""
    tile = set_row(set_row(tl.zeros([16, x.shape[0]], tl.float32), 4, x), 5, y)
    blur = extract_element(geometry, 8)
    frame = x - extract_element(geometry, 6), y - extract_element(geometry, 7), 1 / blur * LOGISTIC_SCALE
    if MODEL == "blob":
        tile, prediction, d_x, d_y, d_log_gain = _evaluate_blob(tile, geometry, levels, frame, MAX_LOGIT)
    elif MODEL == "edge":
        tile, prediction, d_x, d_y, d_log_gain = _evaluate_edge(tile, geometry, levels, frame, MAX_LOGIT)
    elif MODEL == "wedges":
        tile, prediction, d_x, d_y, d_log_gain = _evaluate_wedges(tile, geometry, levels, frame, MAX_LOGIT, REGIONS)
    else:
        tile, prediction, d_x, d_y, d_log_gain = _evaluate_stripe(tile, geometry, levels, frame, MAX_LOGIT, MODEL)
    tile = set_row(set_row(set_row(tile, 6, d_x), 7, d_y), 8, -d_log_gain / blur)
    return tile, prediction + extract_element(levels, 4) * x + extract_element(levels, 5) * y


@triton.jit
def compute_wedge_width(geometry: tl.tensor, ray: tl.constexpr, RAYS: tl.constexpr) -> tl.tensor:
    end_angle = extract_element(geometry, 9 + (ray + 1) % RAYS)
    return end_angle - extract_element(geometry, 9 + ray) + (ray + 1) // RAYS * 2 * PI


@triton.jit
def _apply_sigmoid(logits: tl.tensor, MAX_LOGIT: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(tl.minimum(tl.maximum(logits, -MAX_LOGIT), MAX_LOGIT))


@triton.jit
def _project_on_ray(angle: tl.tensor, frame: tl.tuple) -> tuple:
    dx, dy, gain = frame
    sin, cos = sincos(angle)
    cos, sin = gain * cos, gain * sin
    return cos, sin, dx * cos + dy * sin, dy * cos - dx * sin


@triton.jit
def _set_two_regions(tile: tl.tensor, levels: tl.tensor, inside: tl.tensor) -> tuple:
    """The tile with a region and its complement, their prediction, and the region's contrast."""
    contrast = extract_element(levels, 0) - extract_element(levels, 1)
    return set_row(set_row(tile, 0, inside), 1, 1 - inside), extract_element(levels, 1) + contrast * inside, contrast


@triton.jit
def _evaluate_edge(
    tile: tl.tensor, geometry: tl.tensor, levels: tl.tensor, frame: tl.tuple, MAX_LOGIT: tl.constexpr
) -> tuple:
    cos, sin, axial, normal = _project_on_ray(extract_element(geometry, 9), frame)
    step = _apply_sigmoid(normal, MAX_LOGIT)
    tile, prediction, contrast = _set_two_regions(tile, levels, step)
    d_normal = step * (1 - step) * contrast
    return set_row(tile, 9, -d_normal * axial), prediction, d_normal * sin, -d_normal * cos, d_normal * normal


@triton.jit
def _evaluate_blob(
    tile: tl.tensor, geometry: tl.tensor, levels: tl.tensor, frame: tl.tuple, MAX_LOGIT: tl.constexpr
) -> tuple:
    dx, dy, gain = frame
    distance = tl.sqrt(dx * dx + dy * dy + 0.01)
    logits = gain * (extract_element(geometry, 9) - distance)
    inside = _apply_sigmoid(logits, MAX_LOGIT)
    tile, prediction, contrast = _set_two_regions(tile, levels, inside)
    d_logits = inside * (1 - inside) * contrast
    d_radial = d_logits * gain / distance
    return set_row(tile, 9, d_logits * gain), prediction, d_radial * dx, d_radial * dy, d_logits * logits


@triton.jit
def _evaluate_stripe(
    tile: tl.tensor, geometry: tl.tensor, levels: tl.tensor, frame: tl.tuple, MAX_LOGIT: tl.constexpr,
    MODEL: tl.constexpr,
) -> tuple:  # fmt: skip
    _dx, _dy, gain = frame
    cos, sin, axial, normal = _project_on_ray(extract_element(geometry, 9), frame)
    half_width = gain * extract_element(geometry, 10) / 2
    lower_step = _apply_sigmoid(normal + half_width, MAX_LOGIT)
    upper_step = _apply_sigmoid(normal - half_width, MAX_LOGIT)
    if MODEL == "endstop":
        end_step = _apply_sigmoid(-axial, MAX_LOGIT)
        tile, prediction, contrast = _set_two_regions(tile, levels, (lower_step - upper_step) * end_step)
        lower_contrast, upper_contrast = contrast * end_step, -contrast * end_step
        d_end = (lower_step - upper_step) * end_step * (1 - end_step) * contrast
    else:
        tile = set_row(set_row(set_row(tile, 0, 1 - lower_step), 1, lower_step - upper_step), 2, upper_step)
        lower_contrast = extract_element(levels, 1) - extract_element(levels, 0)
        upper_contrast = extract_element(levels, 2) - extract_element(levels, 1)
        prediction = extract_element(levels, 0) + lower_contrast * lower_step + upper_contrast * upper_step
        d_end = 0.0
    d_lower, d_upper = lower_step * (1 - lower_step) * lower_contrast, upper_step * (1 - upper_step) * upper_contrast
    d_normal, d_half_width = d_lower + d_upper, d_lower - d_upper
    tile = set_row(set_row(tile, 9, -d_normal * axial - normal * d_end), 10, d_half_width * gain / 2)
    d_log_gain = d_normal * normal + d_half_width * half_width - axial * d_end
    return tile, prediction, d_normal * sin + cos * d_end, sin * d_end - d_normal * cos, d_log_gain


@triton.jit
def _evaluate_wedges(
    tile: tl.tensor, geometry: tl.tensor, levels: tl.tensor, frame: tl.tuple, MAX_LOGIT: tl.constexpr,
    RAYS: tl.constexpr,
) -> tuple:  # fmt: skip
    zero = tl.zeros_like(frame[0])
    prediction, total, d_x, d_y, d_log_gain = zero, zero, zero, zero, zero
    for ray in tl.static_range(RAYS):
        cos, sin, axial, normal = _project_on_ray(extract_element(geometry, 9 + ray), frame)
        _cos, _sin, _axial, end_normal = _project_on_ray(extract_element(geometry, 9 + (ray + 1) % RAYS), frame)
        step, end_step = _apply_sigmoid(normal, MAX_LOGIT), _apply_sigmoid(end_normal, MAX_LOGIT)
        membership = _compute_wedge_membership(step, end_step, compute_wedge_width(geometry, ray, RAYS))
        contrast = extract_element(levels, ray) - extract_element(levels, (ray + RAYS - 1) % RAYS)
        d_normal = step * (1 - step) * _apply_sigmoid(axial, MAX_LOGIT) * contrast
        tile = set_row(set_row(tile, ray, membership), 9 + ray, -d_normal * axial)
        prediction, total = prediction + membership * extract_element(levels, ray), total + membership
        d_x, d_y, d_log_gain = d_x + d_normal * sin, d_y - d_normal * cos, d_log_gain + d_normal * normal
    tile = tl.where(tl.arange(0, 16)[:, None] < 4, tile * (1 / total)[None, :], tile)
    return tile, prediction / total, d_x, d_y, d_log_gain


@triton.jit
def _compute_wedge_membership(start_step: tl.tensor, end_step: tl.tensor, width: tl.tensor) -> tl.tensor:
    straightness = 1 - tl.abs(width - PI) * 2 / PI
    before_end = 1 - end_step
    limit = tl.where(straightness > 0, tl.minimum(start_step, before_end), tl.maximum(start_step - end_step, 0.0))
    membership = start_step * before_end + tl.abs(straightness) * (limit - start_step * before_end)
    return tl.where(width > PI, start_step + before_end - membership, membership)
