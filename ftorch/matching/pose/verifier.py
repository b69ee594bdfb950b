"""Stage 4: the probability that a pose is right, from a small network that serves every object."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ftorch.core.precision import FixedDtypeModule, disable_tf32_convolutions
from ftorch.matching.config import RangeDetectorConfig
from ftorch.matching.hypotheses import Hypotheses, ScoredPoses
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.ops.detection.crops import CHANNEL_COUNT, DESCRIPTOR_COUNT, render_crops
from ftorch.ops.detection.suppression import PosesWithInliers

_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 64, 8192  # poses
_REGION_EDGES = -1.0, -0.45, 0.0, 0.45, 1.0  # on channel 0: interior, inner boundary, outer boundary, surroundings


@dataclass(frozen=True, kw_only=True)
class VerifiedPoses(PosesWithInliers):
    """Poses whose scores are calibrated log-odds, with what suppression needs to compare them.

    Attributes:
        visible_fractions: `(N,)` the fraction of the silhouette that is in view and not occluded.
        residuals: `(N,)` the RMS distance of the inliers from the surface, in meters.
        inlier_areas: `(N,)` in square meters.
        is_padded: Whether the rows of empty slots and of suppressed poses stay, with a score of minus infinity.
    """

    visible_fractions: Tensor
    residuals: Tensor
    inlier_areas: Tensor
    is_padded: bool = False


class VerifierNetwork(nn.Module):
    """Classifies a crop by four convolutions, and by the channels' means in four bands around the boundary."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(CHANNEL_COUNT, 24, 3, stride=2, padding=1)
        self.conditioning = nn.Linear(DESCRIPTOR_COUNT, 24)
        self.body = nn.Sequential(
            *(nn.ReLU(), nn.Conv2d(24, 48, 3, stride=2, padding=1)),
            *(nn.ReLU(), nn.Conv2d(48, 48, 3, padding=1)),
            *(nn.ReLU(), nn.Conv2d(48, 64, 3, stride=2, padding=1), nn.ReLU()),
        )
        feature_count = 2 * 64 + (len(_REGION_EDGES) - 1) * CHANNEL_COUNT + DESCRIPTOR_COUNT
        self.head = nn.Sequential(
            nn.Linear(feature_count, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, channels: Tensor, descriptors: Tensor) -> Tensor:
        """`(N,)` log-odds from the `channels` and `descriptors` of `Crops`."""
        cells = channels.flatten(2)
        regions = torch.stack([cells[:, 0] > edge for edge in _REGION_EDGES], 1).to(cells.dtype).diff(dim=1).neg_()
        means = regions @ cells.mT / (regions.sum(2, keepdim=True) + 1)
        with disable_tf32_convolutions():
            stem = self.stem(channels.contiguous(memory_format=torch.channels_last))
            features = self.body(stem + self.conditioning(descriptors)[..., None, None]).flatten(2)
        return self.head(torch.cat([features.mean(2), features.amax(2), 4 * means.flatten(1), descriptors], 1))[:, 0]


class Verifier(FixedDtypeModule):
    """Renders each hypothesis, and classifies the comparison.

    Attributes:
        network: Maps `Crops.channels` and `Crops.descriptors` to log-odds.
        calibration: `(2,)` the scale and the offset that make those of the unsuppressed poses calibrated (Platt, 1999).
    """

    calibration: Tensor

    def __init__(self, atlas: DepthMapAtlas, config: RangeDetectorConfig, network: nn.Module | None = None) -> None:
        super().__init__()
        self.atlas, self.config, self.network = atlas, config, VerifierNetwork() if network is None else network
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, hypotheses: Hypotheses) -> VerifiedPoses:
        """One row for each hypothesis. The score is minus infinity if it is empty, masked out or without inliers."""
        return self.verify_rows(hypotheses.images, hypotheses.to_rows()[0])

    def verify_rows(self, images: PreprocessedDepth, rows: ScoredPoses) -> VerifiedPoses:
        """Verify flat rows, in chunks."""
        chunk_size = _CPU_CHUNK_SIZE if rows.poses.is_cpu else _GPU_CHUNK_SIZE
        starts = range(0, max(1, len(rows)), chunk_size)
        return VerifiedPoses.cat([self._verify_chunk(images, rows[start : start + chunk_size]) for start in starts])

    def _verify_chunk(self, images: PreprocessedDepth, rows: ScoredPoses) -> VerifiedPoses:
        crops = render_crops(images, self.atlas.models, rows)
        # The sign of a crop's axes is arbitrary, and the mean over both lowers the network's variance.
        log_odds = self.network(torch.cat([crops.channels, crops.channels.flip(2, 3)]), crops.descriptors.repeat(2, 1))
        log_odds = torch.addcmul(self.calibration[1], log_odds.float().view(2, -1).mean(0), self.calibration[0])
        is_kept = crops.inliers.search_fractions >= self.config.min_search_fraction
        is_kept &= (crops.inliers.fractions > self.config.min_inlier_fraction) & (rows.scores > -torch.inf)
        return VerifiedPoses(
            batch=rows.batch,
            batch_size=rows.batch_size,
            labels=rows.labels,
            poses=rows.poses,
            scores=log_odds.where(is_kept, -torch.inf),
            visible_fractions=crops.visible_fractions,
            residuals=crops.inliers.residuals,
            inlier_areas=crops.inliers.areas,
            inlier_masks=crops.inliers.masks,
            inlier_directions=crops.inliers.directions,
            homographies=crops.homographies,
            is_padded=images.plan is not None,
        )
