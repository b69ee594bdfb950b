"""OpenCV's silhouette matchers, given the shape model's outlines and sizes, as peers of the shape search."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
import torch
from torch import Tensor

from benchmarks.locate import detect_edges
from ftorch.ops.sampling import sample_farthest_points
from ftorch.shapes import ShapeModel, ShapeSearchConfig
from ftorch.shapes.contours import fill_contours
from ftorch.shapes.search import list_search_sizes

# A low threshold is very slow, so it is lowered only until something matches.
LINEMOD_THRESHOLDS = (94, 90, 85, 80, 70, 60)
HOUGH_VIEW_COUNT = 32  # each template takes its own pass over the image
MARGIN = 12

Finder = Callable[[Tensor], Tensor]
"""Maps a `(1, 480, 640)` image to its best `(1, 4)` box, or to `(0, 4)`."""


def make_linemod(model: ShapeModel, size_range: tuple[float, float]) -> Finder:
    """LINEMOD with its gradient modality alone."""
    detector, template_sizes = cv2.linemod.getDefaultLINE(), []
    for mask in _render_masks(model.landmarks, size_range):
        index, box = detector.addTemplate([cv2.merge([mask] * 3)], "object", mask)
        if index >= 0:
            template_sizes.append(box[2:])

    def find_best_box(image: Tensor) -> Tensor:
        pixels = cv2.merge([_convert_to_bytes(image)] * 3)
        for threshold in LINEMOD_THRESHOLDS:
            if matches := detector.match([pixels], threshold)[0]:
                best, (width, height) = matches[0], template_sizes[matches[0].template_id]
                return torch.tensor([[best.x, best.y, best.x + width, best.y + height]]).float()
        return torch.zeros(0, 4)

    return find_best_box


def make_hough_transform(model: ShapeModel, size_range: tuple[float, float]) -> Finder:
    """Ballard's generalized Hough transform of the most distinct views. The most votes per edge pixel win."""
    views, templates = sample_farthest_points(model.weights[None], HOUGH_VIEW_COUNT)[0].unique(), []
    for mask in _render_masks(model.landmarks[views], size_range):
        hough, (x, y, width, height) = cv2.createGeneralizedHoughBallard(), cv2.boundingRect(mask)
        edges, dx, dy = detect_edges(mask)
        hough.setLevels(36)
        hough.setDp(4)
        hough.setTemplate(edges, dx, dy, (x + width // 2, y + height // 2))
        templates.append((hough, np.count_nonzero(edges), np.array([width, height]) / 2))

    def find_best_box(image: Tensor) -> Tensor:
        (edges, dx, dy), best_fraction, best_box = detect_edges(_convert_to_bytes(image)), 0.1, torch.zeros(0, 4)
        for hough, edge_count, half_sides in templates:
            hough.setVotesThreshold(max(1, int(best_fraction * edge_count)))
            positions, votes = hough.detect(edges=edges, dx=dx, dy=dy)
            if positions is not None:
                index = votes.reshape(-1, 3)[:, 0].argmax()
                best_fraction, center = votes.reshape(-1, 3)[index, 0] / edge_count, positions.reshape(-1, 4)[index, :2]
                best_box = torch.tensor([[*center - half_sides, *center + half_sides]]).float()
        return best_box

    return find_best_box


def make_peers(model: ShapeModel, size_range: tuple[float, float]) -> dict[str, Finder]:
    """The peers that the installed OpenCV has, by name."""
    peers = {"Generalized Hough transform": make_hough_transform(model, size_range)}
    if not hasattr(cv2, "linemod"):
        print("LINEMOD is skipped: it needs opencv-contrib-python-headless")
        return peers
    return {"LINEMOD": make_linemod(model, size_range), **peers}


def _render_masks(landmarks: Tensor, size_range: tuple[float, float]) -> Iterator[np.ndarray]:
    for size in list_search_sizes(size_range, 640, ratio=ShapeSearchConfig().size_ratio):
        side, contours = 16 * round(size / 16 + 2), (landmarks - landmarks.amin(1, True)) * size + MARGIN
        yield from fill_contours(contours, (side, side)).numpy().view(np.uint8) * 255


def _convert_to_bytes(image: Tensor) -> np.ndarray:
    return (image[0] * 255).round().byte().numpy()
