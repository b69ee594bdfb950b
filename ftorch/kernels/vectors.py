"""Small vectors inside kernels. A vector is a tuple of three values, and a matrix a tuple of three rows."""

import triton
import triton.language as tl


@triton.jit
def extract_element(block: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One element of a block of one dimension."""
    return tl.sum(tl.where(tl.arange(0, block.shape[0]) == index, block, 0.0))


@triton.jit
def eliminate_unknowns(matrix: tl.tensor, START: tl.constexpr, STOP: tl.constexpr) -> tl.tensor:
    """Gauss-Jordan elimination of the unknowns in `[START, STOP)`. A positive definite system needs no pivoting."""
    slot = tl.arange(0, matrix.shape[0])
    for pivot in range(START, STOP):
        row = tl.sum(tl.where(slot[:, None] == pivot, matrix, 0.0), 0)
        column = tl.sum(tl.where(slot[None, :] == pivot, matrix, 0.0), 1)
        row /= extract_element(row, pivot)
        matrix = tl.where(slot[:, None] == pivot, row[None, :], matrix - column[:, None] * row[None, :])
    return matrix


@triton.jit
def load(start: tl.tensor, stride: tl.tensor) -> tuple:
    return tl.load(start), tl.load(start + stride), tl.load(start + 2 * stride)


@triton.jit
def load_rows(start: tl.tensor, row_stride: tl.tensor, stride: tl.tensor) -> tuple:
    return load(start, stride), load(start + row_stride, stride), load(start + 2 * row_stride, stride)


@triton.jit
def store(start: tl.tensor, stride: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    """Store a tuple of any length."""
    for index in tl.static_range(len(values)):
        tl.store(start + index * stride, values[index], mask)


@triton.jit
def dot(first: tl.tuple, second: tl.tuple) -> tl.tensor:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@triton.jit
def cross(first: tl.tuple, second: tl.tuple) -> tuple:
    x, y, z = first
    u, v, w = second
    return y * w - z * v, z * u - x * w, x * v - y * u


@triton.jit
def scale_vector(vector: tl.tuple, factor: tl.tensor) -> tuple:
    return vector[0] * factor, vector[1] * factor, vector[2] * factor


@triton.jit
def add_scaled_vector(start: tl.tuple, vector: tl.tuple, factor: tl.tensor) -> tuple:
    return start[0] + vector[0] * factor, start[1] + vector[1] * factor, start[2] + vector[2] * factor


@triton.jit
def transpose(matrix: tl.tuple) -> tuple:
    x, y, z = matrix
    return (x[0], y[0], z[0]), (x[1], y[1], z[1]), (x[2], y[2], z[2])


@triton.jit
def apply(matrix: tl.tuple, vector: tl.tuple) -> tuple:
    return dot(matrix[0], vector), dot(matrix[1], vector), dot(matrix[2], vector)


@triton.jit
def apply_transposed(matrix: tl.tuple, vector: tl.tuple) -> tuple:
    return add_scaled_vector(
        add_scaled_vector(scale_vector(matrix[0], vector[0]), matrix[1], vector[1]), matrix[2], vector[2]
    )


@triton.jit
def rotate(axis: tl.tuple, vector: tl.tuple) -> tuple:
    """Rodrigues' rotation by at most a radian. A Taylor series replaces `tl.sin`, which would reserve stack memory."""
    squared, tangent = dot(axis, axis), cross(axis, vector)
    sine = 1 - squared / 6 * (1 - squared / 20 * (1 - squared / 42 * (1 - squared / 72)))
    versine = (1 - squared / 12 * (1 - squared / 30 * (1 - squared / 56 * (1 - squared / 90)))) / 2
    return add_scaled_vector(add_scaled_vector(vector, tangent, sine), cross(axis, tangent), versine)


@triton.jit
def normalize(vector: tl.tuple) -> tuple:
    """The unit vector, or zero."""
    return scale_vector(vector, tl.rsqrt(dot(vector, vector) + 1e-30))


@triton.jit
def multiply(first: tl.tuple, second: tl.tuple) -> tuple:
    """The product of two matrices."""
    return apply_transposed(second, first[0]), apply_transposed(second, first[1]), apply_transposed(second, first[2])


@triton.jit
def solve_symmetric(diagonal: tl.tuple, off_diagonal: tl.tuple, right: tl.tuple) -> tuple:
    """Cramer's rule: the solution times the determinant, and the determinant. `off_diagonal` is xy, xz and yz."""
    xy, xz, yz = off_diagonal
    x, y, z = (diagonal[0], xy, xz), (xy, diagonal[1], yz), (xz, yz, diagonal[2])
    adjugate = cross(y, z), cross(z, x), cross(x, y)
    return apply(adjugate, right), dot(adjugate[0], x)


@triton.jit
def load_pose(pose: tl.tensor) -> tuple:
    """The rotation and the translation of a 4x4 matrix."""
    return load_rows(pose, 4, 1), load(pose + 3, 4)


@triton.jit
def store_pose(pose: tl.tensor, rotation: tl.tuple, translation: tl.tuple) -> None:
    """Store a 4x4 matrix."""
    for row in tl.static_range(3):
        store(pose + 4 * row, 1, rotation[row], None)
    store(pose + 3, 4, translation, None)
    tl.store(pose + 12 + tl.arange(0, 4), (tl.arange(0, 4) == 3).to(tl.float32))
