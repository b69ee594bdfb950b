"""The accuracy of the feature detectors and the transform, on seeded scenes and, with --data, on real photos."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

import ftorch
from benchmarks.features_scenes import BORDER, SIZE, Scene, make_junction_scene, make_stroke_scene, stack_with_noise
from benchmarks.harness import parse_arguments
from ftorch.features import Features
from ftorch.features.detectors import JUNCTION_KINDS

FIRST_SEED = 1000  # the constants were tuned on seeds below 100
TOLERANCE, IGNORE_RADIUS = 2.0, 4.0


@dataclass
class Score:
    """F at 2 pixels; median errors of the hits in pixels, degrees and size; the fraction of correct kinds."""

    f: float
    pixels: float
    degrees: float = np.nan
    size: float = np.nan
    kind: float = np.nan


def match_points(scenes: list[Scene], kinds: Sequence[str], batch: np.ndarray, xy: np.ndarray) -> tuple[float, list]:
    """F, and (row, true feature) for each hit. Points at the border or near an unscored feature are ignored."""
    hits, false_count, expected_count = [], 0, 0
    for index, scene in enumerate(scenes):
        true_features = [truth for truth in scene.true_features if truth.kind in kinds]
        positions, is_scored = (
            np.array([truth.xy for truth in true_features]),
            np.array([truth.is_scored for truth in true_features]),
        )
        is_unmatched = is_scored.copy()
        for row in np.flatnonzero(batch == index):
            distances = np.hypot(*(positions - xy[row]).T)
            nearest = np.where(is_unmatched, distances, np.inf).argmin()
            if is_unmatched[nearest] and distances[nearest] <= TOLERANCE:
                is_unmatched[nearest] = False
                hits.append((row, true_features[nearest]))
            elif xy[row].min() >= BORDER and xy[row].max() <= SIZE - 1 - BORDER:
                false_count += not (distances[~is_scored] <= IGNORE_RADIUS).any()
        expected_count += is_scored.sum()
    return 2 * len(hits) / (len(hits) + false_count + expected_count), hits


def score_points(scenes: list[Scene], kinds: Sequence[str], detections: Features) -> Score:
    xy, angles, names = detections.xy.cpu().numpy(), detections.angles.cpu().numpy(), detections.names
    sizes = detections.widths.fmax(detections.radii).tolist()
    f, hits = match_points(scenes, kinds, detections.batch.cpu().numpy(), xy)
    correct_kind = [(row, truth) for row, truth in hits if names[row] == truth.kind]
    angle_errors = [
        np.nanmin(_compute_angle_error(angles[row], angle, 2 * np.pi))
        for row, truth in correct_kind
        for angle in truth.angles
    ]
    pixels, size = zip(
        *((np.hypot(*(xy[row] - truth.xy)), abs(sizes[row] - truth.size)) for row, truth in hits), strict=True
    )
    return Score(
        f, np.median(pixels), np.median(angle_errors or np.nan), np.median(size), len(correct_kind) / len(hits)
    )


def score_bars(scenes: list[Scene], detections: Features) -> Score:
    """Recall of the scored points of the center lines, and the fraction of detections that lie on a center line."""
    recalled, errors = [], []
    for scene, bars in zip(scenes, detections.to("cpu").split(), strict=True):
        true_features = [truth for truth in scene.true_features if truth.kind == "bar"]
        offsets = bars.xy.numpy()[:, None] - [truth.xy for truth in true_features]
        distances = np.hypot(offsets[..., 0], offsets[..., 1])
        recalled += [
            (column <= TOLERANCE).any()
            for column, truth in zip(distances.T, true_features, strict=True)
            if truth.is_scored
        ]
        for row, nearest in enumerate(distances.argmin(1)):
            truth, (x, y) = true_features[nearest], offsets[row, nearest]
            normal_error = abs(y * np.cos(truth.angles[0]) - x * np.sin(truth.angles[0]))
            angle_error, width = (
                _compute_angle_error(bars.angles[row, 0].item(), truth.angles[0], np.pi),
                bars.widths[row].item() - truth.size,
            )
            errors.append((distances[row, nearest] <= TOLERANCE, normal_error, angle_error, abs(width)))
    recall, precision = np.mean(recalled), np.mean(errors, 0)[0]
    return Score(2 * recall * precision / (recall + precision), *np.median(errors, 0)[1:])


def _compute_angle_error(first: np.ndarray | float, second: float, period: float) -> np.ndarray:
    return np.degrees(np.abs((first - second + period / 2) % period - period / 2))


def detect_opencv_harris(image: np.ndarray, count: int = 2000, block: int = 5, *, subpixel: bool = False) -> np.ndarray:
    """OpenCV's Harris corners, best first."""
    corners = cv2.goodFeaturesToTrack(image, count, 1e-6, 3, blockSize=block, useHarrisDetector=True)
    return refine_corners(image, corners[:, 0]) if subpixel else corners[:, 0]


def refine_corners(image: np.ndarray, corners: np.ndarray) -> np.ndarray:
    criteria = (cv2.TERM_CRITERIA_EPS + cv2.TERM_CRITERIA_COUNT, 30, 0.01)
    return cv2.cornerSubPix(image, np.ascontiguousarray(corners, np.float32), (5, 5), (-1, -1), criteria)


def detect_gaussian_harris(image: np.ndarray, blur: float, integration_sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Harris corners with round, Gaussian windows, best first, and their responses."""
    image = cv2.GaussianBlur(image, (0, 0), blur) if blur else image
    dx, dy = cv2.Sobel(image, cv2.CV_32F, 1, 0), cv2.Sobel(image, cv2.CV_32F, 0, 1)
    xx, xy, yy = (cv2.GaussianBlur(product, (0, 0), integration_sigma) for product in (dx * dx, dx * dy, dy * dy))
    response = xx * yy - xy * xy - 0.04 * (xx + yy) ** 2
    rows, columns = np.nonzero((response == cv2.dilate(response, np.ones((5, 5)))) & (response > 0))
    order = np.argsort(-response[rows, columns])
    return np.stack([columns, rows], 1)[order].astype(np.float32), response[rows, columns][order]


def tune_harris(scenes: list[Scene], images: torch.Tensor) -> Score:
    """Harris with `cornerSubPix`, given its best windows and threshold on these very scenes."""
    best = Score(0, np.nan)
    for windows in ((0, 1), (0, 2), (1, 1.5), (1, 2), (1, 3), (1.5, 2)):
        detections = [detect_gaussian_harris(image, *windows) for image in images[:, 0].numpy()]
        xy = np.concatenate([refine_corners(i, c) for i, (c, _) in zip(images[:, 0].numpy(), detections, strict=True)])
        batch = np.repeat(np.arange(len(detections)), [len(corners) for corners, _ in detections])
        ranks = np.concatenate([-responses for _, responses in detections]).argsort().argsort()
        for kept in (ranks < count * len(scenes) for count in np.arange(5, 16, 0.5)):
            f, hits = match_points(scenes, JUNCTION_KINDS, batch[kept], xy[kept])
            if f > best.f:
                best = Score(f, np.median([np.hypot(*(xy[kept][row] - truth.xy)) for row, truth in hits]))
    return best


def report_synthetic(device: torch.device, count: int) -> Iterator[str]:
    seeds = range(FIRST_SEED, FIRST_SEED + count)
    junctions, strokes = (
        [make_junction_scene(seed) for seed in seeds],
        [make_stroke_scene(seed) for seed in seeds[: count // 2]],
    )
    junction_count = sum(truth.is_scored for scene in junctions for truth in scene.true_features)
    yield f"{junction_count} junctions in {count} scenes\n"
    yield "| Detector | Noise | F | Position px | Angle deg | Size px | Correct kind |\n|---|--:|--:|--:|--:|--:|--:|"
    for noise in (0.02, 0.05, 0.1):
        first, second = (stack_with_noise(scenes, noise, FIRST_SEED).to(device) for scenes in (junctions, strokes))
        scores = {
            "Junctions": score_points(junctions, JUNCTION_KINDS, ftorch.detect_junctions(first)),
            "Harris with `cornerSubPix`": tune_harris(junctions, first.cpu()),
            "Blobs": score_points(strokes, ["blob"], ftorch.detect_blobs(second)),
            "End-stops": score_points(strokes, ["endstop"], ftorch.detect_endstops(second)),
            "Bars": score_bars(strokes, ftorch.detect_bars(second)),
        }
        for name, score in scores.items():
            cells = f"{score.f:.3f} | {score.pixels:.2f} | {score.degrees:.1f} | {score.size:.2f} | {score.kind:.1%}"
            yield f"| {name} | {noise} | {cells} |".replace("nan%", "").replace("nan", "")
    yield "\n| Noise | Residual / noise | Largest error of features + residual |\n|--:|--:|--:|"
    for noise in (0.01, 0.02, 0.05, 0.1):
        images = stack_with_noise(junctions[:32] + strokes[:8], noise, FIRST_SEED).to(device)
        decomposition = ftorch.feature_transform(images)
        error = (decomposition.reconstruct() + decomposition.residual - images).abs().max()
        yield f"| {noise} | {decomposition.residual.std() / noise:.3f} | {error:.0e} |"


def report_calibration(directory: Path, device: torch.device) -> str:
    hits, errors = [], []
    for name, corners in json.loads((directory / "corners.json").read_text()).items():
        detections = ftorch.detect_junctions(ftorch.io.read_photo(directory / name)[None].to(device)).to("cpu")
        distances, nearest = (torch.tensor(corners)[:, None] - detections.xy).norm(dim=2).min(1)
        hits += ((distances <= 1) & detections.is_kind("corner")[nearest]).tolist()
        errors += distances.tolist()
    return f"\nCalibration: {sum(hits)} of {len(hits)} corners within 1 px; median {np.median(errors):.2f} px"


def compute_repeatability(
    photo: np.ndarray, rotation: np.ndarray, first: np.ndarray, second: np.ndarray
) -> list[float]:
    """Of the best 150 points in the disc that both views show, the fractions repeated within 1 and 2 pixels."""
    center, radius = np.array(photo.shape[::-1]) / 2 - 0.5, min(photo.shape) / 2 - 12
    first, second = (
        p[np.hypot(*(p - center).T) < radius] for p in (first @ rotation[:, :2].T + rotation[:, 2], second)
    )
    count = min(150, len(first), len(second))
    distances = np.linalg.norm(first[:count, None] - second[:count], axis=2).min(1)
    return [(distances <= tolerance).mean() for tolerance in (1, 2)]


def report_repeatability(paths: list[Path], device: torch.device) -> Iterator[str]:
    detectors = {
        "Junctions": lambda x: ftorch.detect_junctions(torch.from_numpy(x)[None, None].to(device)).xy.cpu().numpy(),
        "OpenCV's Harris": detect_opencv_harris,
        "OpenCV's Harris with `cornerSubPix`": lambda x: detect_opencv_harris(x, subpixel=True),
        "Harris, Gaussian window of 1 px": lambda x: detect_gaussian_harris(x, 0, 1)[0],
        "Harris, blur of 1 px, Gaussian window of 2 px": lambda x: detect_gaussian_harris(x, 1, 2)[0],
        "The same with `cornerSubPix`": lambda x: refine_corners(x, detect_gaussian_harris(x, 1, 2)[0]),
    }
    fractions = []
    for path in paths:
        photo = ftorch.io.read_photo(path).mean(0).numpy()
        rotation = cv2.getRotationMatrix2D(np.array(photo.shape[::-1]) / 2 - 0.5, 30, 1)
        rotated = cv2.warpAffine(
            photo, rotation, photo.shape[::-1], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )
        fractions.append(
            [compute_repeatability(photo, rotation, detect(photo), detect(rotated)) for detect in detectors.values()]
        )
    yield f"\n| Repeated in {len(paths)} photos | Within 1 px | Within 2 px |\n|---|--:|--:|"
    for name, (near, far) in zip(detectors, np.mean(fractions, 0), strict=True):
        yield f"| {name} | {near:.1%} | {far:.1%} |"


def list_held_out_photos(data: Path) -> list[Path]:
    """The constants were tuned on every fifth photo from the first; these are every fifth from the third."""
    return [
        path for glob in ("bop/lmo_photos/**/gray/*.png", "thermal/**/*.jpg") for path in sorted(data.glob(glob))[2::5]
    ]


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    print(*report_synthetic(arguments.device, 32 if arguments.quick else 128), sep="\n")
    if arguments.data:
        print(report_calibration(arguments.data / "corners", arguments.device))
        print(*report_repeatability(list_held_out_photos(arguments.data), arguments.device), sep="\n")
