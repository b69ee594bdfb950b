"""Training targets: the true objects of a batch, and how windows and hypotheses relate to them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from unicodedata import normalize

import torch
from torch import Tensor

from ftorch.geometry.poses import transform_points
from ftorch.geometry.sensors import Sensor
from ftorch.geometry.symmetries import compute_mssd
from ftorch.io import RangeBatch
from ftorch.io.samples import MIN_VISIBLE_FRACTION
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.proposals.pyramid import LEVEL_RATIO, Pyramid
from ftorch.matching.results import project_objects, to_object_poses
from ftorch.matching.templates.bank import TemplateBank
from ftorch.matching.templates.filters import TemplateFilters
from ftorch.ops.detection.objects import EXTREME_POINT_COUNT
from ftorch.ops.detection.spherical_image import make_ray_frames

_CONFIDENT_LOG_ODDS, _POSSIBLE_LOG_ODDS = 0.0, -2.0  # of pseudo-labels
_MAX_CENTER_OFFSET = 2.5  # of a positive window, in template pixels
_NEAR_DISTANCE = 0.8  # in object radii
# In object diameters: the MSSD at which the target is 0.5, and the width of that transition.
_MAX_POSE_ERROR, _POSE_ERROR_WIDTH = 0.13, 0.025
# The same for the distance between surfaces, which the spacing of their points inflates by about 0.04.
_MAX_SURFACE_ERROR, _MAX_VEHICLE_SURFACE_ERROR, _SURFACE_ERROR_WIDTH = 0.065, 0.125, 0.005
_LOOK_ALIKE_TARGET = 0.85
_MIN_RENDERED_FRACTION = 0.25  # of a pose's surface points, for it to count as lying on a composited object
SAME_OBJECT_DISTANCE = 0.5  # between centers, in object radii
_MIN_RIGHT_TARGET, _MIN_TARGET_GAP = 0.9, 0.08


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The ground truth of `B` images.

    Attributes:
        objects: The `N` true objects, posed in the sensor's frame. The label of one that the bank lacks is -1.
        is_required: `(N,)` bool. Missing one of the others, which are mostly occluded or uncertain, costs nothing.
        is_fully_labeled: `(B,)` bool, whether an image has no other objects than these.
        labeled_masks: `(B, H, W)` bool, the pixels at which the ground truth is complete, or None for all.
    """

    objects: ScoredPoses
    is_required: Tensor
    is_fully_labeled: Tensor
    labeled_masks: Tensor | None = None


class WindowAssignment(NamedTuple):
    """`(windows, objects)` bool: whether a window is centered on each object, or too near it to be clutter."""

    is_positive: Tensor
    is_near: Tensor


def build_targets(batch: RangeBatch, bank: TemplateBank) -> Targets:
    """The objects in the batch's ground truth. One that names a class has a row for each label of that class."""
    targets, device = [target or {} for target in batch.targets], batch.depth.device
    names = [(image, name) for image, target in enumerate(targets) for name in target["names"]]
    rows = [
        (row, image, label) for row, (image, name) in enumerate(names) for label in _find_labels(name, bank) or [-1]
    ]
    indices, images, labels = torch.tensor(rows, dtype=torch.long, device=device).view(-1, 3).T
    poses = torch.cat([target["poses"] for target in targets]).to(device, torch.float64)[indices]
    is_ignored = torch.cat([target.get("ignore", target["visible"] < MIN_VISIBLE_FRACTION) for target in targets])
    is_fully_labeled, labeled_masks = ["rendered" not in target for target in targets], None
    if not all(is_fully_labeled):
        everywhere = torch.ones_like(batch.depth[0, 0], dtype=torch.bool)
        labeled_masks = torch.stack([target.get("rendered", everywhere).to(device) for target in targets])
    objects = ScoredPoses(
        batch=images,
        batch_size=len(targets),
        labels=labels,
        poses=to_object_poses(batch.to_input.double().inverse()[images] @ poses, labels.clamp(min=0), bank),
        scores=torch.ones(len(labels), device=device),
    )
    return Targets(
        objects=objects,
        is_required=(labels >= 0) & ~is_ignored.to(device)[indices],
        is_fully_labeled=torch.tensor(is_fully_labeled, device=device),
        labeled_masks=labeled_masks,
    )


def build_pseudo_labels(detections: ScoredPoses) -> Targets:
    """Targets from the detections of exhaustive matching, which are scored in log-odds."""
    objects = detections[detections.scores > _POSSIBLE_LOG_ODDS]
    return Targets(
        objects=objects,
        is_required=objects.scores > _CONFIDENT_LOG_ODDS,
        is_fully_labeled=objects.scores.new_ones(objects.batch_size, dtype=torch.bool),
    )


def has_only_unknown_names(names: Collection[str], bank: TemplateBank) -> bool:
    """Whether there are `names`, but none is a label or a class of `bank`."""
    return bool(names) and not any(_find_labels(name, bank) for name in names)


def check_truth_names(names: Collection[str], bank: TemplateBank) -> None:
    """Raise if the ground truth has `names`, but none is a label or a class of `bank`."""
    if has_only_unknown_names(names, bank):
        raise ValueError(
            f"the ground truth names {', '.join(sorted(names))}, but the model's labels are {', '.join(bank.names)}; "
            "rename them, give the model those classes, or remove the ground truth to fine-tune without it"
        )


def find_labeled_rows(rows: ScoredPoses, targets: Targets, bank: TemplateBank, sensor: Sensor) -> Tensor:
    """`(N,)` bool, whether the ground truth is complete where each pose is. Elsewhere it may be an unlabeled object."""
    if targets.labeled_masks is None:
        return torch.ones_like(rows.labels, dtype=torch.bool)
    _, height, width = targets.labeled_masks.shape
    pixels = project_objects(rows.poses, bank.points[rows.labels, ::8], sensor, width)[1]
    x, y = pixels.nan_to_num().round().long().unbind(2)
    x = x % width if sensor.wraps(width) else x.clamp(0, width - 1)
    is_labeled = targets.labeled_masks[rows.batch[:, None], y.clamp(0, height - 1), x]
    return is_labeled.float().mean(1) > _MIN_RENDERED_FRACTION


def assign_windows(pyramid: Pyramid, targets: Targets, filters: TemplateFilters) -> WindowAssignment:
    """A positive window is centered on an object at about its range. A near object's front is in a nearer level."""
    azimuths, elevations, ranges = pyramid.compute_centers(pyramid.origins)
    centers = targets.objects.poses[:, :3, 3]
    distances, same_image = centers.norm(dim=1), pyramid.get_images(pyramid.origins)[:, None] == targets.objects.batch
    same_image &= pyramid.is_valid.view(-1, 1)
    offsets = (make_ray_frames(azimuths, elevations)[:, None, :, 2] * distances[:, None] - centers).norm(dim=2)
    levels = ((ranges[:, None] - distances).abs() - filters.radius / 2) / (distances * (LEVEL_RATIO - 1))
    is_positive = same_image & (offsets < _MAX_CENTER_OFFSET * filters.pixel_size) & (levels < 0.8)
    return WindowAssignment(
        is_positive, is_positive | same_image & (offsets < _NEAR_DISTANCE * filters.radius) & (levels < 3)
    )


def assign_hypotheses(rows: ScoredPoses, targets: Targets, bank: TemplateBank) -> tuple[Tensor, Tensor]:
    """Each row's `(N,)` target probability, and its weight: 0 for a wrong pose on an object that is not required."""
    objects, optional = targets.objects[targets.objects.labels >= 0], targets.objects[~targets.is_required]
    probabilities = compute_pose_targets(rows, objects, bank)
    distances = (rows.poses[:, None, :3, 3] - optional.poses[:, :3, 3]).norm(dim=2) / bank.radii[rows.labels, None]
    is_ignored = ((distances < _NEAR_DISTANCE / 2) & (rows.batch[:, None] == optional.batch)).any(1)
    return probabilities, (~is_ignored | (probabilities > 0.5)).float()


def find_better_rows(targets: Tensor, centers: Tensor) -> Tensor:
    """Each row's best neighbor, if that is a right pose and clearly better; otherwise the row itself.

    Args:
        targets: `(N,)` from `compute_pose_targets`.
        centers: `(N, D)` positions, in object radii.
    """
    indices = torch.arange(len(targets), device=targets.device)
    if not len(targets):
        return indices
    best_targets, best = (targets * (torch.cdist(centers, centers) < SAME_OBJECT_DISTANCE)).max(1)
    return best.where((best_targets > _MIN_RIGHT_TARGET) & (best_targets > targets + _MIN_TARGET_GAP), indices)


def compute_pose_targets(
    rows: ScoredPoses, objects: ScoredPoses, bank: TemplateBank, object_points: Sequence[Tensor] | None = None
) -> Tensor:
    """The `(N,)` soft target in [0, 1] for the probability that each row is right.

    It falls from 1 with the MSSD to a true object of its label. A pose whose whole surface coincides with a true
    object's, such as a near symmetry or a similar model of car, gets 0.85.

    Args:
        rows: The hypotheses.
        objects: The true objects. Labels past the bank's are those of other objects.
        bank: The searched objects.
        object_points: For every label of `objects`, `(P, 3)` surface points. By default the bank's.
    """
    targets = torch.zeros_like(rows.scores)
    max_surface_error = _MAX_VEHICLE_SURFACE_ERROR if bank.grounded else _MAX_SURFACE_ERROR
    for image, label, pose in zip(objects.batch.tolist(), objects.labels.tolist(), objects.poses, strict=True):
        is_near = (rows.poses[:, :3, 3] - pose[:3, 3]).norm(dim=1) < _NEAR_DISTANCE * bank.radii[rows.labels]
        indices = (is_near & (rows.batch == image)).nonzero()[:, 0]
        poses, labels, diameters = rows.poses[indices], rows.labels[indices], 2 * bank.radii[rows.labels[indices]]
        true_points = transform_points(pose, (bank.points if object_points is None else object_points)[label])
        surface_errors = (
            _compute_surface_distances(transform_points(poses, bank.points[labels]), true_points) / diameters
        )
        values = _LOOK_ALIKE_TARGET * ((max_surface_error - surface_errors) / _SURFACE_ERROR_WIDTH).sigmoid()
        if label < len(bank.names):
            errors = compute_mssd(poses, pose, bank.points[label, :EXTREME_POINT_COUNT:6], bank.get_symmetries(label))
            values = values.maximum(
                ((_MAX_POSE_ERROR - errors / diameters) / _POSE_ERROR_WIDTH).sigmoid() * (labels == label)
            )
        targets[indices] = targets[indices].maximum(values)
    return targets


def _find_labels(name: str, bank: TemplateBank) -> list[int]:
    """The label that has `name` or, failing that, those of that class."""
    names, classes = (
        [label for label, own in enumerate(group) if normalize("NFC", own) == normalize("NFC", name)]
        for group in (bank.names, bank.classes)
    )
    return names or classes


def _compute_surface_distances(points: Tensor, reference: Tensor) -> Tensor:
    """A robust Hausdorff distance between each of `(N, P, 3)` point sets and `(Q, 3)` points."""
    points, reference = points - reference.mean(0), reference - reference.mean(0)
    distances = torch.cdist(points[:, ::12], reference).amin(2), torch.cdist(reference[::12], points).amin(2)
    return torch.cat(distances, 1).topk(3).values[:, -1]
