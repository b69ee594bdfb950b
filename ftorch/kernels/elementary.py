"""Elementary functions inside kernels. Triton's own trigonometry reserves stack memory, or has no interpreter."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
PI = tl.constexpr(3.141592653589793)


@triton.jit
def make_nan() -> tl.tensor:
    """NaN. Triton rejects a global that is not equal to itself."""
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def clamp(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """As `torch.clamp`: NaN stays NaN."""
    return tl.where(values < low, low, tl.where(values > high, high, values))


@triton.jit
def fill_nan(values: tl.tensor, fill_value: tl.tensor) -> tl.tensor:
    return tl.where(values == values, values, fill_value)


@triton.jit
def fill_nonfinite(values: tl.tensor, fill_value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < INF, values, fill_value)


@triton.jit
def round_to_integer(values: tl.tensor) -> tl.tensor:
    """As `torch.round`: halves go to the even integer."""
    nearest = tl.floor(values + 0.5)
    return tl.where(nearest - values == 0.5, 2 * tl.floor(nearest * 0.5), nearest)


@triton.jit
def square(values: tl.tensor) -> tl.tensor:
    return values * values


@triton.jit
def softsign(values: tl.tensor) -> tl.tensor:
    return values / (1 + tl.abs(values))


@triton.jit
def count_true(mask: tl.tensor) -> tl.tensor:
    """The number of true elements, as a float."""
    return tl.sum(mask.to(tl.float32))


@triton.jit
def select_rank(magnitudes: tl.tensor, mask: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The masked element of this rank, from 0, by bisection. Non-negative floats have the same order as their bits."""
    bits, result = tl.where(mask, magnitudes.to(tl.int32, bitcast=True), 0x7FFFFFFF), tl.zeros((), tl.int32)
    for index in range(31):
        candidate = result + (1 << (30 - index))
        result = tl.where(tl.sum((bits < candidate).to(tl.int32)) <= rank, candidate, result)
    return result.to(tl.float32, bitcast=True)


@triton.jit
def compute_quantile(magnitudes: tl.tensor, mask: tl.tensor, quantile: tl.tensor, default: tl.tensor) -> tl.tensor:
    """`torch.quantile` of the masked elements with `interpolation="lower"`, or `default` if there is none."""
    count = count_true(mask)
    return tl.where(count > 0, select_rank(magnitudes, mask, (quantile * (count - 1)).to(tl.int32)), default)


@triton.jit
def sincos(angles: tl.tensor) -> tuple:
    """The sine and the cosine, from the Taylor series about the nearest multiple of pi."""
    half_turns = tl.floor(angles / PI + 0.5)
    x, sign = angles - half_turns * PI, 1 - 2 * (half_turns - 2 * tl.floor(half_turns * 0.5))
    s = x * x
    sine = x * (1 - s / 6 * (1 - s / 20 * (1 - s / 42 * (1 - s / 72 * (1 - s / 110)))))
    cosine = 1 - s / 2 * (1 - s / 12 * (1 - s / 30 * (1 - s / 56 * (1 - s / 90 * (1 - s / 132)))))
    return sine * sign, cosine * sign


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """From the Taylor series about 0 or about the diagonal of the first octant."""
    is_steep = tl.abs(y) > tl.abs(x)
    ratio = tl.where(is_steep, tl.abs(x), tl.abs(y)) / clamp(tl.where(is_steep, tl.abs(y), tl.abs(x)), 1e-30, INF)
    t = tl.where(ratio > 0.4142, (ratio - 1) / (ratio + 1), ratio)
    s, series = t * t, t * 0
    for index in tl.static_range(8):
        series = 1 / (15 - 2 * index) - s * series
    angles = t * series + tl.where(ratio > 0.4142, PI / 4, 0.0)
    angles = tl.where(is_steep, PI / 2 - angles, angles)
    angles = tl.where(x < 0, PI - angles, angles)
    return tl.where(y < 0, -angles, angles)
