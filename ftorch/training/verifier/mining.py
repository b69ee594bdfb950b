"""Hard example mining: the hypotheses that the detector's own stages pass to its two classifiers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.io import RangeSample
from ftorch.matching.detector import RangeDetector
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.proposals.preprocessing import RangeImages
from ftorch.ops.detection.crops import render_crops
from ftorch.ops.detection.suppression import exclude_inliers
from ftorch.synthesis.templates.render import render_bank
from ftorch.synthesis.templates.surface_points import find_extreme_points, sample_surface_points
from ftorch.training.targets import compute_pose_targets, find_better_rows
from ftorch.training.verifier.scenes import SEARCHED_COUNT, iterate_scenes, make_task

CHANNEL_SCALE = 127  # crops are stored as int8
_SCORER_ROWS_PER_CROP = 4
_MIN_SEEDED_VISIBILITY, _MAX_SEEDED_COUNT = 0.35, 12
_EXPLAINED_VISIBILITY = 0.85


@torch.no_grad()
def mine_task(index: int, variant: str, seed: int, scorer_weights: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The examples of one task.

    Args:
        index: The task's number.
        variant: As for `Task`.
        seed: With `index`, determines the shapes and the scenes.
        scorer_weights: The state dicts of the evidence scorer, for objects in general and for vehicles.

    Returns:
        For each of `N` hypotheses: the verifier's `channels`, `descriptors` and `targets`; its `scenes` index and its
        `centers` in object radii; whether it `is_seeded` from a true pose; the `better_offsets` to the row of a
        clearly better hypothesis at its position, or 0; and the evidence scorer's `features` and
        `feature_targets` of four rougher hypotheses.
    """
    rng = np.random.default_rng([seed, index])
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 60)))
    task = make_task(index, variant, rng)
    detector = RangeDetector(render_bank(task.meshes[:SEARCHED_COUNT], task.views, with_outlines=False))
    detector.refiner.scorer.load_state_dict(scorer_weights[detector.bank.grounded])
    points = [torch.cat([find_extreme_points(mesh), sample_surface_points(mesh, 562)]) for mesh in task.meshes]
    scenes = [_mine_scene(detector, sample, points, generator) for sample in iterate_scenes(task, rng)]
    for number, examples in enumerate(scenes):
        examples["scenes"] = torch.full_like(examples["targets"], 100 * index + number, dtype=torch.long)
    return {name: torch.cat([examples[name] for examples in scenes]) for name in scenes[0]}


def _mine_scene(
    detector: RangeDetector, sample: RangeSample, points: list[Tensor], generator: torch.Generator
) -> dict[str, Tensor]:
    target, refiner, bank = sample.target or {}, detector.refiner, detector.bank
    labels, images = target["labels"], detector.preprocessor(RangeImages(sample.depth[None], sample.sensor))
    objects = ScoredPoses(
        batch=labels * 0, batch_size=1, labels=labels, poses=target["poses"].float(), scores=target["visible"].float()
    )
    searched = objects[labels < SEARCHED_COUNT]
    if len(searched) > 4 and torch.rand((), generator=generator) < 0.35:  # as in a later pass over a crowded image
        verified, is_explained = (
            detector.verifier.verify_rows(images, searched),
            searched.scores > _EXPLAINED_VISIBILITY,
        )
        images = replace(images, search_mask=exclude_inliers(images.search_mask, images.sensor, verified, is_explained))
    rough = refiner.refine_and_score(detector.proposer(images), detector.config.coarse_icp)
    proposed, rough_rows = refiner.refine_best(rough).to_rows()[0], rough.to_rows()[0]
    seeded = _perturb_poses(
        searched[searched.scores > _MIN_SEEDED_VISIBILITY][:_MAX_SEEDED_COUNT], bank.radii, generator
    )
    rows = ScoredPoses.cat([proposed, refiner.refine_rows(images, seeded, detector.config.fine_icp)])
    rough_rows = ScoredPoses.cat([rough_rows, rows])
    picks = torch.randperm(_SCORER_ROWS_PER_CROP * len(rows) + len(rough_rows), generator=generator) % max(
        1, len(rough_rows)
    )
    rough_rows = rough_rows[picks[: _SCORER_ROWS_PER_CROP * len(rows)]]
    crops = render_crops(images, detector.atlas.models, rows)
    targets, centers = compute_pose_targets(rows, objects, bank, points), rows.poses[:, :3, 3] / bank.radii.mean()
    return {
        "channels": (crops.channels * CHANNEL_SCALE).round().to(torch.int8),
        "descriptors": crops.descriptors,
        "targets": targets,
        "better_offsets": find_better_rows(targets, centers) - torch.arange(len(rows)),
        "centers": centers,
        "is_seeded": torch.arange(len(rows)) >= len(proposed),
        "features": refiner.compute_features(images, rough_rows)[0].unflatten(0, (len(rows), _SCORER_ROWS_PER_CROP)),
        "feature_targets": compute_pose_targets(rough_rows, objects, bank, points).view(
            len(rows), _SCORER_ROWS_PER_CROP
        ),
    }


def _perturb_poses(objects: ScoredPoses, radii: Tensor, generator: torch.Generator) -> ScoredPoses:
    """Two copies of each true pose: one that ICP brings back, and one that it may leave in a local minimum."""
    copies = ScoredPoses.cat([objects, objects])
    deviations = torch.tensor([0.03, 0.2]).repeat_interleave(len(objects))[:, None, None]
    axis_angles, offsets = (deviations * torch.randn(len(copies), 2, 3, generator=generator)).unbind(1)
    errors = make_poses(axis_angle_to_matrix(1.5 * axis_angles), 0.5 * offsets * radii[copies.labels, None])
    return replace(copies, poses=copies.poses @ errors)
