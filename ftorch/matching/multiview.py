"""Detection in several calibrated views of one scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ftorch.core.checks import check_shape
from ftorch.core.precision import disable_mixed_precision
from ftorch.geometry.sensors import Sensor
from ftorch.matching.detector import RangeDetector
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.pose.verifier import VerifiedPoses
from ftorch.matching.results import Detections

_MAX_VIEW_LOG_ODDS = 2.0  # what one other view can add or subtract
_MIN_VISIBLE_FRACTION = 0.3  # of an object in a view in which it takes part in suppression


@dataclass(frozen=True, kw_only=True)
class _IndexedPoses(VerifiedPoses):
    indices: Tensor


@torch.no_grad()
def detect_multiview(
    detector: RangeDetector, depth: Tensor, sensor: Sensor | Sequence[Sensor], to_world: Tensor
) -> Detections:
    """Detect in each view, verify each detection in all the others, and keep one pose for each object.

    Another view raises or lowers a detection's log-odds in proportion to how much of the object it shows.

    Args:
        detector: Its `min_score` applies to the combined scores.
        depth: `(V, 1, H, W)` simultaneous views, in meters.
        sensor: One sensor, or one for each view.
        to_world: `(V, 4, 4)` from each sensor's frame to a common one, in meters.

    Returns:
        One row for each object, best first. `poses` and `box_poses` are float64, to the common frame.
        `batch` is the view that found it, to which the other columns refer.
    """
    check_shape(to_world, "to_world", f"{len(depth)} 4 4")
    if detector.method != "default":
        raise ValueError(f"several views need method 'default', not {detector.method!r}")
    if not depth.numel():
        return detector(depth, sensor)
    to_world, sensors = to_world.to(depth.device, torch.float64), detector.check_input(depth, sensor)
    with disable_mixed_precision(depth.device):
        views = [
            detector.preprocessor(next(detector.split_batch(image, image_sensor))[1])
            for image, image_sensor in zip(depth[:, None], sensors, strict=True)
        ]
        per_view = [
            poses[(poses.scores + _MAX_VIEW_LOG_ODDS * (len(views) - 1)).sigmoid() >= detector.get_min_score()]
            for poses in map(detector.find_objects, views)
        ]
        candidates = VerifiedPoses.cat(
            [replace(poses, batch=poses.batch + view) for view, poses in enumerate(per_view)]
        )
        world_poses, verified = to_world[candidates.batch] @ candidates.poses.double(), []
        for images, to_view in zip(views, to_world.inverse(), strict=True):
            rows = ScoredPoses(
                batch=0 * candidates.batch,
                batch_size=1,
                labels=candidates.labels,
                poses=(to_view @ world_poses).float(),
                scores=candidates.scores,
            )
            verified.append(detector.verifier.verify_rows(images, rows))
        log_odds, is_kept = _combine_views(detector, candidates, verified)
        kept = replace(candidates, scores=log_odds)[is_kept & (log_odds.sigmoid() >= detector.get_min_score())]
        parts = []
        for view, images in enumerate(views):
            subset = kept[kept.batch == view]
            part = detector.make_detections(images, replace(subset, batch=0 * subset.batch)).placed(view, len(views))
            poses = {name: to_world[view] @ getattr(part, name).double() for name in ("poses", "box_poses")}
            parts.append(replace(part, **poses))
    detections = Detections.cat(parts)
    return detections[detections.scores.argsort(descending=True, stable=True)]


def _combine_views(
    detector: RangeDetector, candidates: VerifiedPoses, verified: list[VerifiedPoses]
) -> tuple[Tensor, Tensor]:
    """Each candidate's combined log-odds, and whether no view suppresses it."""
    log_odds, indices = candidates.scores.clone(), torch.arange(len(candidates), device=candidates.batch.device)
    for view, poses in enumerate(verified):
        evidence = poses.scores.clamp(-_MAX_VIEW_LOG_ODDS, _MAX_VIEW_LOG_ODDS) * poses.visible_fractions.square()
        log_odds += evidence * (candidates.batch != view)
    is_kept = torch.ones_like(indices, dtype=torch.bool)
    for view, poses in enumerate(verified):
        # The same scores and areas in every view, so that two detections of one object cannot suppress each other.
        columns = poses.columns() | {"scores": log_odds, "inlier_areas": candidates.inlier_areas, "indices": indices}
        is_visible = is_kept & ((poses.visible_fractions > _MIN_VISIBLE_FRACTION) | (candidates.batch == view))
        is_kept &= ~is_visible
        is_kept[detector.suppressor(_IndexedPoses(**columns, batch_size=1, is_padded=False)[is_visible]).indices] = True
    return log_odds, is_kept
