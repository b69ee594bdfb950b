"""What the readers of range files return."""

from typing import NamedTuple

from numpy.typing import NDArray


class RawRange(NamedTuple):
    """The contents of a range file.

    Attributes:
        values: `(H, W)` pixels or, for a cloud, `(N, 3)` or `(H, W, 3)` points.
        is_cloud: Which of the two it is.
        viewpoint: The sensor's `(4, 4)` pose, if a cloud's file states one.
    """

    values: NDArray
    is_cloud: bool = False
    viewpoint: NDArray | None = None


def make_raw_cloud(points: NDArray, *, row_count: int = 1, viewpoint: NDArray | None = None) -> RawRange:
    """A cloud of `(N, 3)` points, which is organized if they divide into `row_count` rows."""
    is_organized = 1 < row_count < len(points) and len(points) % row_count == 0
    return RawRange(points.reshape(row_count, -1, 3) if is_organized else points, is_cloud=True, viewpoint=viewpoint)
