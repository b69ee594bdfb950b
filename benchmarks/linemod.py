"""OpenCV's LINEMOD on depth, at its most accurate settings, as the detector's peer. It is in opencv-contrib."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from benchmarks.harness import Timing, measure_call
from ftorch import Mesh, PinholeSensor
from ftorch.geometry.poses import make_poses
from ftorch.synthesis import render_depth

AVAILABLE = hasattr(cv2, "linemod")
RANGES = [0.6 * 1.12**level for level in range(9)]
THRESHOLD = 72
MILLIMETERS_PER_GRAY_LEVEL = 2


def time_matching(mesh: Mesh, rotations: Tensor, depth: Tensor, sensor: PinholeSensor) -> tuple[Timing, float]:
    """One thread's time to match these views at nine ranges in `(B, 1, 480, 640)` images, with no refinement.

    Also the fraction of images in which it matched anything. It runs in a process of its own, since it can crash.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_matching, mesh, rotations.cpu(), depth.cpu(), sensor).result()


def _time_matching(mesh: Mesh, rotations: Tensor, depth: Tensor, sensor: PinholeSensor) -> tuple[Timing, float]:
    cv2.setNumThreads(1)
    modalities = [cv2.linemod.DepthNormal.create(2000, 50, 63, 2), cv2.linemod.ColorGradient.create(10, 63, 30)]
    detector = cv2.linemod.Detector(modalities, [4, 8])
    for rotation in rotations:
        _add_view(detector, mesh, rotation, sensor)
    frames = [_make_sources(_fill_holes(1000 * image[0].numpy()), nearest=500) for image in depth]
    matched = []

    def match() -> None:
        matched[:] = [len(detector.match(sources, THRESHOLD)[0]) > 0 for sources in frames]

    return measure_call(match, torch.device("cpu")), float(np.mean(matched))


def _add_view(detector: "cv2.linemod.Detector", mesh: Mesh, rotation: Tensor, sensor: PinholeSensor) -> None:
    sides = [16 * int(np.ceil(2.3 * mesh.radius * sensor.fx / distance / 16 + 1)) for distance in RANGES]
    middle = RANGES[len(RANGES) // 2]
    pose = make_poses(rotation, torch.tensor([0, 0, middle])).double() @ torch.from_numpy(mesh.from_file)
    camera = PinholeSensor(sensor.fx * middle / RANGES[0], sensor.fy * middle / RANGES[0], sides[0] / 2, sides[0] / 2)
    depth_map = render_depth([mesh], pose[None], camera, (sides[0], sides[0]))[0].numpy() - middle
    for distance, side in zip(RANGES, sides, strict=True):
        source = ((np.arange(side) - side / 2) * distance / RANGES[0] + sides[0] / 2).clip(0, sides[0] - 1).astype(int)
        view = depth_map[source][:, source]
        millimeters = 1000 * (distance + np.nan_to_num(view, nan=1.5 * mesh.radius))
        mask = np.isfinite(view).astype(np.uint8) * 255
        detector.addTemplate(_make_sources(millimeters, nearest=1000 * (distance - mesh.radius)), "object", mask)


def _fill_holes(depth: np.ndarray) -> np.ndarray:
    return depth[*distance_transform_edt(~np.isfinite(depth), return_distances=False, return_indices=True)]


def _make_sources(millimeters: np.ndarray, *, nearest: float) -> list[np.ndarray]:
    """Depth, and a picture of it in which the three channels take up 1.5 m of range in turn."""
    gray_levels = (millimeters[..., None] - nearest) / MILLIMETERS_PER_GRAY_LEVEL - [0, 255, 510]
    return [np.ascontiguousarray(millimeters, np.uint16), np.ascontiguousarray(gray_levels.clip(0, 255), np.uint8)]
