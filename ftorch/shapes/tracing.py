"""From a silhouette's pixels to its outer contour, its inner edges and the derivatives of its surface normals."""

import cv2
import numpy as np
from numpy.typing import NDArray

CONTOUR_POINT_COUNT = 256
INNER_POINT_COUNT = 64
SURFACE_POINT_COUNT = 128
MARGIN = 3
"""The empty pixels that a mask must have on every side."""

_MIN_COMPONENT_FRACTION = 0.01  # of the largest component's area
_CANNY_SCALE = 1000  # cv2.Canny takes int16 gradients
_BORDER_WIDTH = 0.04  # sizes; nearer to the outline, an image's gradients are the outline's
_NORMAL_BLUR_SIGMA = 0.013  # sizes


def trace_mask(mask: NDArray) -> tuple[NDArray, NDArray]:
    """The contour of a uint8 mask of any size, and the edges of its holes, as the two functions below return them."""
    left, top, width, height = cv2.boundingRect(mask)
    mask = np.pad(mask[top : top + height, left : left + width], MARGIN)
    contour = trace_contour(mask)
    dx, dy = compute_sobel(cv2.GaussianBlur(mask * np.float32(3), (0, 0), 1))
    return contour, trace_inner(dx[..., None], dy[..., None], contour)


def trace_contour(mask: NDArray) -> NDArray:
    """`(256, 2)` evenly spaced points around a uint8 mask, clockwise on screen, on its pixels' outer edges.

    Holes are ignored. Components are joined by the shortest lines; those under 1% of the largest are dropped.
    """
    chain = _join_components(mask)[::-1].astype(np.float32)
    if len(chain) < 4:
        corners = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]], "f4")
        return _resample_polygon(np.where(corners < 0, chain.min(0), chain.max(0)) + corners)
    normals = compute_outward_normals(chain)
    # The chain runs through pixel centers, which lie this far inside the edge on average.
    edge = chain + 0.5 * np.abs(normals).max(1, keepdims=True) * normals
    return _resample_polygon((np.roll(edge, 1, 0) + 2 * edge + np.roll(edge, -1, 0)) / 4)


def compute_outward_normals(contour: NDArray, *, radius: int = 1) -> NDArray:
    """The unit normals of a clockwise `(N, 2)` contour, from the points `radius` indices before and after each."""
    tangents = np.roll(contour, -radius, 0) - np.roll(contour, radius, 0)
    return tangents[:, ::-1] * np.array([1, -1], "f4") / np.hypot(*tangents.T).clip(1e-6)[:, None]


def trace_inner(dx: NDArray, dy: NDArray, contour: NDArray) -> NDArray:
    """Sample the Canny edges inside a contour.

    Args:
        dx, dy: `(H, W, C)` gradients, in which a clear edge has a magnitude of 1.
        contour: `(N, 2)`.

    Returns:
        `(64, 4)` x, y, the gradient's angle, and the length of edge that the point represents: 0 if there is no edge.
    """
    interior = cv2.fillPoly(np.zeros(dx.shape[:2], np.uint8), [contour.round().astype(np.int32)], (1,))
    # Channels add as doubled angles, so that opposite gradients agree.
    channel_sum = np.ones((1, dx.shape[2]), np.float32)
    cosines, sines = cv2.transform(dx * dx - dy * dy, channel_sum), cv2.transform(2 * dx * dy, channel_sum)
    squared_norms, doubled_angles = cv2.cartToPolar(cosines, sines)
    merged_dx, merged_dy = cv2.polarToCart(np.sqrt(squared_norms) * _CANNY_SCALE, doubled_angles / 2)
    edges = cv2.Canny(
        merged_dx.astype(np.int16), merged_dy.astype(np.int16), 0.5 * _CANNY_SCALE, _CANNY_SCALE, L2gradient=True
    )
    y, x = np.logical_and(edges, cv2.erode(interior, np.ones((5, 5), np.uint8))).nonzero()
    if not len(x):
        return np.zeros((INNER_POINT_COUNT, 4), np.float32)
    # Taking every nth point in the order of small tiles spreads them over edges of every direction.
    order = np.lexsort((x // 8, y // 8))[np.arange(INNER_POINT_COUNT) * len(x) // INNER_POINT_COUNT]
    lengths, y, x = np.full(INNER_POINT_COUNT, len(x) / INNER_POINT_COUNT), y[order], x[order]
    return np.stack([x, y, doubled_angles[y, x] / 2, lengths], -1).astype(np.float32)


def trace_surface(normals: NDArray, mask: NDArray) -> NDArray:
    """Sample a silhouette's interior evenly, away from its edges.

    Args:
        normals: `(H, W, 3)` unit surface normals.
        mask: `(H, W)` uint8.

    Returns:
        `(128, 8)` x, y, and the x and then the y derivatives of the normal, per longest side of the mask's box. All
        are 0 if the mask is too thin to have an interior.
    """
    size = max(cv2.boundingRect(mask)[2:])
    y, x = (cv2.distanceTransform(mask, cv2.DIST_L2, 3) > _BORDER_WIDTH * size + 0.5).nonzero()
    if not len(x):
        return np.zeros((SURFACE_POINT_COUNT, 8), np.float32)
    # The plastic number's low-discrepancy sequence, over the rows by their areas and then along each row.
    y_quantiles, x_quantiles = (0.5 + np.arange(SURFACE_POINT_COUNT) * np.array([[0.7548777], [0.5698403]])) % 1
    rows = y[(y_quantiles * len(y)).astype(int)]
    row_starts, row_ends = y.searchsorted(rows), y.searchsorted(rows, "right")
    columns = x[row_starts + (x_quantiles * (row_ends - row_starts)).astype(int)]
    blurred = cv2.GaussianBlur(normals * mask[..., None], (0, 0), _NORMAL_BLUR_SIGMA * size)
    derivatives = (derivative[rows, columns] * (size / 2) for derivative in compute_sobel(blurred))
    return np.column_stack([columns, rows, *derivatives]).astype(np.float32)


def compute_sobel(image: NDArray) -> tuple[NDArray, NDArray]:
    """The x and y gradients of an `(H, W, ...)` image, scaled so that a step of 1 gives 1."""
    return cv2.Sobel(image, cv2.CV_32F, 1, 0, scale=0.25), cv2.Sobel(image, cv2.CV_32F, 0, 1, scale=0.25)


def _join_components(mask: NDArray) -> NDArray:
    """One closed chain of pixels around all the components of a mask."""
    chains = [chain[:, 0] for chain in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]]
    *others, joined = sorted(chains, key=_count_pixels)
    min_pixels = _MIN_COMPONENT_FRACTION * _count_pixels(joined)
    others = [chain for chain in others if _count_pixels(chain) >= min_pixels]
    while others:
        pairs = [_find_closest_pair(joined, chain) for chain in others]
        nearest = pairs.index(min(pairs))
        (_, start, end), chain = pairs[nearest], others.pop(nearest)
        link = np.linspace(joined[start], chain[end], np.abs(joined[start] - chain[end]).max(), endpoint=False)
        loop = np.concatenate([chain[end:], chain[: end + 1]])
        joined = np.concatenate([joined[:start], link, loop, link[:0:-1], joined[start:]]).round().astype(np.int32)
    return joined


def _count_pixels(chain: NDArray) -> float:
    """The pixels on and inside a chain, by Pick's theorem."""
    return cv2.contourArea(chain) + len(chain) / 2 + 1


def _find_closest_pair(first: NDArray, second: NDArray) -> tuple[float, int, int]:
    """The minimum distance between two chains, and the index of the point on each."""
    matches = cv2.BFMatcher().match(first.astype(np.float32), second.astype(np.float32))
    closest = min(matches, key=lambda match: match.distance)
    return closest.distance, closest.queryIdx, closest.trainIdx


def _resample_polygon(polygon: NDArray) -> NDArray:
    closed = np.concatenate([polygon, polygon[:1]])
    arc_lengths = np.concatenate([[0], np.hypot(*np.diff(closed, axis=0).T).cumsum()])
    positions = np.arange(CONTOUR_POINT_COUNT) * (arc_lengths[-1] / CONTOUR_POINT_COUNT)
    return np.stack([np.interp(positions, arc_lengths, values) for values in closed.T], -1).astype(np.float32)
