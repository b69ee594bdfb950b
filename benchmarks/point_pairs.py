"""OpenCV's point pair features with ICP, as the detector's peer. They are in opencv-contrib."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import trimesh
from torch import Tensor

from ftorch import Detections, Mesh
from ftorch.geometry.sensors import Sensor

AVAILABLE = hasattr(cv2, "ppf_match_3d")
SAMPLING_STEP = 0.05  # in object diameters, for the model and for the scene
REFERENCE_FRACTION = 0.2
REFINED_COUNT = 30


class PointPairDetector:
    """With the settings of Drost et al. (2010). Of the poses at one position, the one with the most inliers stays."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        self.meshes, self.models, self.matchers = meshes, [], []
        for mesh in meshes:
            surface = trimesh.Trimesh(mesh.vertices, mesh.faces)
            points, faces = trimesh.sample.sample_surface(surface, 4000, seed=0)
            self.models.append(np.hstack([points, surface.face_normals[faces]]).astype(np.float32))
            self.matchers.append(cv2.ppf_match_3d.PPF3DDetector(SAMPLING_STEP, SAMPLING_STEP))
            self.matchers[-1].trainModel(self.models[-1])

    def __call__(self, depth: Tensor, sensor: Sensor) -> Detections:
        """Detect in one `(1, 1, H, W)` image. The score is the fraction of front-facing points that fit."""
        scene, rows = _compute_oriented_points(depth[0, 0], sensor), []
        for label, (mesh, model, matcher) in enumerate(zip(self.meshes, self.models, self.matchers, strict=True)):
            step = SAMPLING_STEP * 2 * mesh.radius
            samples = scene[np.unique((scene[:, :3] // step).astype(int), axis=0, return_index=True)[1]]
            relative_step = max(step / float(np.ptp(samples[:, :3], axis=0).max()), 1 / 200)
            candidates = matcher.match(samples, REFERENCE_FRACTION, relative_step)[:REFINED_COUNT]
            poses = [_refine_pose(model, scene, candidate.pose, mesh.radius) for candidate in candidates]
            kept: list[np.ndarray] = []
            for score, pose in sorted(
                ((_score_pose(model, pose, depth[0, 0], sensor, step / 2), pose) for pose in poses),
                key=lambda row: -row[0],
            ):
                if all(np.linalg.norm(pose[:3, 3] - other[:3, 3]) > mesh.radius / 4 for other in kept):
                    kept.append(pose)
                    rows.append((score, label, pose @ mesh.from_file))
        scores, labels, poses = (
            torch.from_numpy(np.array(column)) for column in zip(*sorted(rows, key=lambda row: -row[0]), strict=True)
        )
        boxes = torch.zeros(len(rows), 4)
        return Detections(
            batch=0 * labels, batch_size=1, labels=labels, scores=scores, poses=poses, boxes=boxes, centers=boxes[:, :2]
        )


def _compute_oriented_points(depth: Tensor, sensor: Sensor) -> np.ndarray:
    points = sensor.unproject(depth)
    normals = torch.linalg.cross(points[6:, 3:-3] - points[:-6, 3:-3], points[3:-3, 6:] - points[3:-3, :-6])
    rows = torch.cat([points[3:-3, 3:-3], torch.nn.functional.normalize(normals, dim=2)], 2)[::2, ::2].flatten(0, 1)
    return rows[rows.isfinite().all(1)].numpy()


def _refine_pose(model: np.ndarray, scene: np.ndarray, pose: np.ndarray, radius: float) -> np.ndarray:
    posed = np.hstack([model[:, :3] @ pose[:3, :3].T + pose[:3, 3], model[:, 3:] @ pose[:3, :3].T]).astype(np.float32)
    visible = posed[(posed[:, :3] * posed[:, 3:]).sum(1) < 0]
    nearby = scene[np.linalg.norm(scene[:, :3] - pose[:3, 3], axis=1) < 1.2 * radius]
    if min(len(visible), len(nearby)) < 100:
        return pose
    correction = cv2.ppf_match_3d.ICP(50, 0.005, 2.5, 3).registerModelToScene(visible, nearby)[2]
    return correction @ pose if np.isfinite(correction).all() else pose


def _score_pose(model: np.ndarray, pose: np.ndarray, depth: Tensor, sensor: Sensor, tolerance: float) -> float:
    points = model[:, :3] @ pose[:3, :3].T + pose[:3, 3]
    x, y, values = sensor.project(torch.from_numpy(points[(points * (model[:, 3:] @ pose[:3, :3].T)).sum(1) < 0]))
    measured = depth[y.round().long().clamp(0, depth.shape[0] - 1), x.round().long().clamp(0, depth.shape[1] - 1)]
    return float(((measured - values).abs() < tolerance).float().mean().nan_to_num())
