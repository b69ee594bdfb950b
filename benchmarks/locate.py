"""The speed of `FeatureMatcher`, beside OpenCV's SIFT, ORB, generalized Hough transform and LINEMOD."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import cv2
import numpy as np
import torch
from torch import Tensor

import ftorch
from benchmarks.harness import Row, format_table, measure_call, parse_arguments
from benchmarks.locate_parts import make_part
from benchmarks.locate_scenes import add_sensor_noise, make_background, paste_part

Locator = Callable[[Tensor], np.ndarray]
"""Maps a `(1, 1, H, W)` image to the `(K, 2, 3)` transforms of its matches, best first."""

_PADDING = 40  # around a reference, so that a keypoint's descriptor fits
_MIN_INLIERS = 4
_TEMPLATE_ANGLES = np.arange(0, 360, 4)
_TEMPLATE_SCALES = np.geomspace(0.72, 1.36, 8)  # only the scales of the test scenes
_LINEMOD_THRESHOLD = 75  # percent; a quarter of the part is hidden
_HOUGH_MIN_VOTES = 0.25  # per edge pixel of the template


def make_feature_matcher(part: np.ndarray, device: torch.device) -> Locator:
    matcher = ftorch.FeatureMatcher([torch.from_numpy(part)]).to(device)
    return lambda image: matcher(image.to(device)).transforms.cpu().numpy()


def make_descriptor_matcher(part: np.ndarray, *, detector: cv2.Feature2D) -> Locator:
    """Descriptors of the part on a contrasting background, Lowe's ratio test, and RANSAC for a similarity."""
    reference_points, reference_descriptors = detector.detectAndCompute(_composite_part(part), None)

    def locate(image: Tensor) -> np.ndarray:
        points, descriptors = detector.detectAndCompute(_to_bytes(image), None)
        if min(len(points), len(reference_points)) < 2:
            return np.zeros((0, 2, 3))
        neighbors = cv2.BFMatcher(detector.defaultNorm()).knnMatch(reference_descriptors, descriptors, k=2)
        pairs = [best for best, second in neighbors if best.distance < 0.8 * second.distance]
        if len(pairs) < _MIN_INLIERS:
            return np.zeros((0, 2, 3))
        source = np.float32([reference_points[pair.queryIdx].pt for pair in pairs]) - _PADDING
        transform, inliers = cv2.estimateAffinePartial2D(
            source, np.float32([points[pair.trainIdx].pt for pair in pairs])
        )
        is_found = transform is not None and inliers.sum() >= _MIN_INLIERS and 0.5 <= np.hypot(*transform[0, :2]) <= 2
        return transform[None] if is_found else np.zeros((0, 2, 3))

    return locate


def make_hough_matcher(part: np.ndarray) -> Locator:
    """Ballard's transform for each rotated and scaled template. Only the highest peak is returned."""
    templates = []
    for transform, warped in _warp_part(part):
        transform[:, 2] -= warped.shape[1] // 2
        templates.append((transform, detect_edges(_composite_part(warped))))

    def locate(image: Tensor) -> np.ndarray:
        edges, dx, dy = detect_edges(_to_bytes(image))
        best_fraction, best = _HOUGH_MIN_VOTES, np.zeros((0, 2, 3))
        hough = cv2.createGeneralizedHoughBallard()
        hough.setLevels(36)
        hough.setDp(4)
        for transform, template in templates:
            edge_count = np.count_nonzero(template[0])
            hough.setTemplate(*template)
            hough.setVotesThreshold(max(1, int(best_fraction * edge_count)))
            positions, votes = hough.detect(edges=edges, dx=dx, dy=dy)  # positional dx and dy would be outputs
            if positions is not None:
                index = votes.reshape(-1, 3)[:, 0].argmax()
                best_fraction, best = votes.reshape(-1, 3)[index, 0] / edge_count, transform[None].copy()
                best[0, :, 2] += positions.reshape(-1, 4)[index, :2]
        return best

    return locate


def make_linemod_matcher(part: np.ndarray) -> Locator:
    """Gradient LINEMOD (Hinterstoisser et al., 2012) with a template for each rotation and scale."""
    detector, transforms = cv2.linemod.Detector([cv2.linemod.ColorGradient.create(10, 63, 20)], [4, 8]), []
    for transform, warped in _warp_part(part):
        index, box = detector.addTemplate([cv2.merge([_composite_part(warped)] * 3)], "part", None)
        if index >= 0:
            transforms.append(transform + np.column_stack([np.zeros((2, 2)), _PADDING - np.array(box[:2])]))

    def locate(image: Tensor) -> np.ndarray:
        pixels = _to_bytes(image)
        pixels = np.pad(pixels, [(0, -side % 32) for side in pixels.shape], "edge")
        matches = detector.match([cv2.merge([pixels] * 3)], _LINEMOD_THRESHOLD)[0][:1]
        return np.array([transforms[m.template_id] + [[0, 0, m.x], [0, 0, m.y]] for m in matches]).reshape(-1, 2, 3)

    return locate


PEERS = {
    "SIFT with RANSAC": lambda part: make_descriptor_matcher(part, detector=cv2.SIFT_create()),
    "ORB with RANSAC": lambda part: make_descriptor_matcher(part, detector=cv2.ORB_create(5000)),
    "Generalized Hough transform": make_hough_matcher,
} | ({"Gradient LINEMOD": make_linemod_matcher} if hasattr(cv2, "linemod") else {})  # it is in opencv-contrib


def rows(device: torch.device, quick: bool) -> Iterator[Row]:
    generator = np.random.default_rng(0)
    part = make_part(generator, "plate", 100)
    for size in [(480, 640)] + [(1080, 1920)] * (not quick):
        image, instance = paste_part(generator, make_background(generator, size), part)
        images, work = add_sensor_noise(generator, image), f"`FeatureMatcher`, 1 x {size[1]}x{size[0]}"
        locate = partial(make_feature_matcher(part, device), images)
        assert instance.measure_error(locate())[0] < 4
        timing = measure_call(locate, device)
        for name, make_peer in list(PEERS.items())[: None if size == (480, 640) else 1]:
            yield Row(work, timing, name, measure_call(partial(make_peer(part), images), torch.device("cpu")))


def _warp_part(part: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each rotation and scale, the transform into a square image, and the part in that image."""
    center = np.array(part.shape[:0:-1]) / 2
    for scale, angle in product(_TEMPLATE_SCALES, _TEMPLATE_ANGLES):
        side = 2 * round(0.75 * scale * max(part.shape[1:])) + 1
        transform = cv2.getRotationMatrix2D(center, angle, scale)
        transform[:, 2] += side // 2 - center
        yield transform, np.stack([cv2.warpAffine(plane, transform, (side, side)) for plane in part])


def _to_bytes(image: Tensor) -> np.ndarray:
    return (image[0, 0] * 255).round().byte().numpy()


def _composite_part(part: np.ndarray) -> np.ndarray:
    gray, opacity = np.pad(part, ((0, 0), (_PADDING, _PADDING), (_PADDING, _PADDING)))
    background = float(np.average(gray, weights=opacity) < 0.5)
    return ((gray * opacity + background * (1 - opacity)) * 255).round().astype(np.uint8)


def detect_edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Canny's edges, and gradients at twice their angle, which makes OpenCV's R-table ignore polarity."""
    image = cv2.GaussianBlur(image, (0, 0), 1)
    gradients = cv2.Sobel(image, cv2.CV_32F, 1, 0) + 1j * cv2.Sobel(image, cv2.CV_32F, 0, 1)
    return cv2.Canny(image, 30, 60), (gradients**2).real.copy(), (gradients**2).imag.copy()


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    print(format_table(rows(arguments.device, arguments.quick)))
