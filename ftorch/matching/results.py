"""What the detector returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.geometry.poses import transform_points
from ftorch.geometry.sensors import Sensor
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.templates.bank import TemplateBank
from ftorch.ops.groups import argsort_by_group


@dataclass(frozen=True, kw_only=True)
class Detections(ScoredPoses):
    """The objects found in a batch, by image and best first.

    Attributes:
        batch: `(N,)` the image that each is in.
        labels: `(N,)` indices into the detector's `names`.
        scores: `(N,)` the probability that the label and the pose are right.
        poses: `(N, 4, 4)` from the mesh file's coordinates, scaled to meters, to the sensor's frame. They are float32,
            or float64 if a mesh of the model lies over 1,000 of its radii from its file's origin.
        boxes: `(N, 4)` as `x0, y0, x1, y1`: the whole object, occluded parts too, clipped to the image. A box that
            crosses the seam of a full turn extends past the image's side.
        centers: `(N, 2)` the pixel of the center of the object's bounding box.
        visible_fractions: `(N,)` the fraction of the silhouette that is in view and not occluded. The paper's method
            gives `None` for this and the next three.
        residuals: `(N,)` the RMS distance of the inlier points from the mesh, in meters.
        sizes: `(N, 3)` the length, width and height of the 3D box, in meters. With `ground` or `paper` views they are
            estimated from the points, and otherwise they are the mesh's.
        box_poses: `(N, 4, 4)` from the frame of that box, which is centered and has z up, to the sensor's.
        track_ids: `(N,)` from `PoseTracker`, and otherwise `None`.
    """

    boxes: Tensor
    centers: Tensor
    visible_fractions: Tensor | None = None
    residuals: Tensor | None = None
    sizes: Tensor | None = None
    box_poses: Tensor | None = None
    track_ids: Tensor | None = None

    @classmethod
    def make_empty(cls, batch_size: int, device: torch.device) -> Self:
        """A table without rows."""
        indices, values = torch.zeros(0, dtype=torch.long, device=device), torch.zeros(0, 4, 4, device=device)
        return cls(
            batch=indices,
            batch_size=batch_size,
            labels=indices,
            poses=values,
            scores=values[:, 0, 0],
            boxes=values[:, 0],
            centers=values[:, 0, :2],
            visible_fractions=values[:, 0, 0],
            residuals=values[:, 0, 0],
            sizes=values[:, 0, :3],
            box_poses=values,
        )

    def placed(self, first: int, batch_size: int) -> Self:
        """The same rows in a larger batch, in which their images start at `first`."""
        return replace(self, batch=self.batch + first if first else self.batch, batch_size=batch_size)

    def groups(self, labels: int) -> Tensor:
        """An index for each image and label, of which the bank has `labels`."""
        return self.batch * labels + self.labels

    def ranked(self, groups: Tensor) -> Self:
        """The rows by group, best first."""
        return self[argsort_by_group(groups, self.scores)]


def make_detections(rows: ScoredPoses, bank: TemplateBank, sensor: Sensor, size: Sequence[int]) -> Detections:
    """Add boxes and centers, and express the poses in the mesh files' own coordinates."""
    centers, pixels = project_objects(rows.poses, bank.points[rows.labels], sensor, size[1])
    corners = torch.stack(pixels.aminmax(dim=1), 1)
    corners[..., 1].clamp_(-0.5, size[0] - 0.5)
    if not sensor.wraps(size[1]):
        corners[..., 0].clamp_(-0.5, size[1] - 0.5)
    return Detections(
        batch=rows.batch,
        batch_size=rows.batch_size,
        labels=rows.labels,
        scores=rows.scores,
        poses=to_file_poses(rows.poses, rows.labels, bank),
        boxes=corners.flatten(1),
        centers=centers,
    )


def to_file_poses(poses: Tensor, labels: Tensor, bank: TemplateBank) -> Tensor:
    """The poses of the mesh files' coordinates, from `(..., 4, 4)` poses of the object frames."""
    poses = poses.to(torch.float64, copy=True)
    rotations = poses[..., :3, :3]
    # One Newton step toward orthonormality, since a far origin multiplies the rounding error of the rotation.
    rotations.lerp_(rotations @ rotations.mT @ rotations, -0.5)
    return (poses @ bank.from_file[labels]).to(torch.float64 if bank.has_far_origin else torch.float32)


def to_object_poses(poses: Tensor, labels: Tensor, bank: TemplateBank) -> Tensor:
    """The float32 poses of the object frames, from `(N, 4, 4)` poses of the mesh files' coordinates."""
    return (poses.double() @ bank.from_file.inverse()[labels]).float()


def project_objects(poses: Tensor, points: Tensor, sensor: Sensor, width: int) -> tuple[Tensor, Tensor]:
    """The `(N, 2)` pixels of posed origins, and the `(N, P, 2)` pixels of points on the same side of any seam."""
    x, y, values = sensor.project(transform_points(poses, pad(points, (0, 0, 1, 0))))
    center_x = sensor.wrap_columns(x[:, :1], width)
    pixels = torch.stack([center_x + sensor.wrap_columns(x - center_x, width, centred=True), y], -1)
    return pixels[:, 0], pixels[:, 1:].where(values[:, 1:, None] > 0, pixels[:, :1])
