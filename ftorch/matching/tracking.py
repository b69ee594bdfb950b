"""Tracking of objects through a sequence of range images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ftorch.core.checks import check_shape
from ftorch.core.precision import disable_mixed_precision
from ftorch.geometry.sensors import Sensor
from ftorch.matching.detector import RangeDetector
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.pose.verifier import VerifiedPoses
from ftorch.matching.results import Detections

_VELOCITY_SMOOTHING = 0.5
_GATE_RADIUS, _GATE_GROWTH = 1.5, 0.1  # in object radii, and in object radii per missed frame
_LOST_DETECTION_INTERVAL = 2  # frames


@dataclass
class _Track:
    """The last pose that was verified, the velocity in meters per frame, and the number of frames since."""

    label: int
    pose: Tensor
    velocity: Tensor
    age: int = 0

    def predict_pose(self) -> Tensor:
        pose = self.pose.clone()
        pose[:3, 3] += self.velocity * self.age
        return pose


@dataclass(frozen=True, kw_only=True)
class _TrackedPoses(VerifiedPoses):
    track_ids: Tensor


class PoseTracker(nn.Module):
    """Follows objects from frame to frame, with ids that stay the same.

    Each pose is refined from a constant-velocity prediction. The whole image is searched again on a schedule, when a
    track is lost, and in every frame while there is no track.

    Args:
        detector: Its `min_score` is the score below which a track is lost.
        detection_interval: The number of frames between searches for new objects.
        max_missed_frames: A lost track keeps its id for this many frames, as through an occlusion.

    >>> import ftorch
    >>> scene = ftorch.synthesis.Scenes(["builtin:tank"], "paper", seed=0)[0]
    >>> tracker = PoseTracker(RangeDetector(ftorch.render_templates(["builtin:tank"], views="ground")))
    >>> [tracker(scene.depth[None] + 0.2 * frame, scene.sensor).track_ids.tolist() for frame in range(2)]
    [[0], [0]]
    """

    def __init__(self, detector: RangeDetector, *, detection_interval: int = 30, max_missed_frames: int = 30) -> None:
        super().__init__()
        if detector.method != "default":
            raise ValueError(f"tracking needs method 'default', not {detector.method!r}")
        if detection_interval < 1 or max_missed_frames < 0:
            raise ValueError(
                f"detection_interval must be at least 1 and max_missed_frames at least 0, not {detection_interval} "
                f"and {max_missed_frames}"
            )
        self.detector, self.detection_interval, self.max_missed_frames = detector, detection_interval, max_missed_frames
        self.reset()

    def reset(self) -> None:
        """Start a new sequence, whose ids start at 0."""
        self._tracks: dict[int, _Track] = {}
        self._next_id, self._frames_since_detection = 0, 0

    @torch.no_grad()
    def forward(self, depth: Tensor, sensor: Sensor) -> Detections:
        """The objects in the next `(1, 1, H, W)` frame, with their `track_ids`."""
        check_shape(depth, "depth", "1 1 H W")
        detector, self._frames_since_detection = self.detector, self._frames_since_detection + 1
        for track in self._tracks.values():
            track.age += 1
        # A lost track's prediction may converge on a neighbor, so only a search resumes it.
        live_tracks = {track_id: track for track_id, track in self._tracks.items() if track.age == 1}
        with disable_mixed_precision(depth.device):
            ((_, frame),) = detector.split_batch(depth, sensor)
            images, refined = detector.graph_runner.refine(detector, frame, _predict_poses(live_tracks, depth.device))
            track_ids = torch.tensor(list(live_tracks), dtype=torch.long, device=depth.device)
            poses = self._select_confident(_attach_ids(refined, track_ids))
            if self._should_detect(poses.track_ids.tolist()):
                detected, self._frames_since_detection = detector.find_objects(images), 0
                detected = _attach_ids(detected, torch.full_like(detected.labels, -1))
                poses = self._assign_ids(self._select_confident(_TrackedPoses.cat([poses, detected])))
            self._update_tracks(poses)
            return replace(detector.make_detections(images, poses), track_ids=poses.track_ids)

    def _select_confident(self, poses: _TrackedPoses) -> _TrackedPoses:
        return self.detector.suppressor(poses[poses.scores.sigmoid() >= self.detector.get_min_score()])

    def _should_detect(self, verified_ids: list[int]) -> bool:
        lost_ages = [track.age for track_id, track in self._tracks.items() if track_id not in verified_ids]
        interval = min(_LOST_DETECTION_INTERVAL, self.detection_interval) if lost_ages else self.detection_interval
        return not self._tracks or 1 in lost_ages or self._frames_since_detection >= interval

    def _assign_ids(self, poses: _TrackedPoses) -> _TrackedPoses:
        """Give each new detection the id of the nearest unmatched track of its label, the nearest pairs first."""
        ids, labels, centers = poses.track_ids.tolist(), poses.labels.tolist(), poses.poses[:, :3, 3].cpu()
        radii = self.detector.bank.radii.tolist()
        pairs = [
            (float((track.predict_pose()[:3, 3] - centers[row]).norm()) / radii[track.label], row, track_id)
            for track_id, track in self._tracks.items()
            if track_id not in ids
            for row, label in enumerate(labels)
            if ids[row] < 0 and label == track.label
        ]
        for distance, row, track_id in sorted(pairs):
            if (
                ids[row] < 0
                and track_id not in ids
                and distance < _GATE_RADIUS + _GATE_GROWTH * self._tracks[track_id].age
            ):
                ids[row] = track_id
        for row in range(len(ids)):
            if ids[row] < 0:
                ids[row], self._next_id = self._next_id, self._next_id + 1
        return replace(poses, track_ids=poses.track_ids.new_tensor(ids))

    def _update_tracks(self, poses: _TrackedPoses) -> None:
        for track_id, label, pose in zip(
            poses.track_ids.tolist(), poses.labels.tolist(), poses.poses.cpu(), strict=True
        ):
            velocity = pose.new_zeros(3)
            if track := self._tracks.get(track_id):
                velocity = track.velocity.lerp((pose[:3, 3] - track.pose[:3, 3]) / track.age, _VELOCITY_SMOOTHING)
            self._tracks[track_id] = _Track(label, pose, velocity)
        self._tracks = {
            track_id: track for track_id, track in self._tracks.items() if track.age <= self.max_missed_frames
        }


def _predict_poses(tracks: dict[int, _Track], device: torch.device) -> ScoredPoses:
    labels = torch.tensor([track.label for track in tracks.values()], dtype=torch.long, device=device)
    poses = torch.cat([torch.zeros(0, 4, 4, device="cpu"), *(track.predict_pose()[None] for track in tracks.values())])
    return ScoredPoses(batch=0 * labels, batch_size=1, labels=labels, poses=poses.to(device), scores=0.0 * labels)


def _attach_ids(poses: VerifiedPoses, track_ids: Tensor) -> _TrackedPoses:
    return _TrackedPoses(**poses.columns(), batch_size=poses.batch_size, is_padded=False, track_ids=track_ids)
