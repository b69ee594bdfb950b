"""The stages for one pattern in one image: propose, align and measure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.features.preprocessing import NormalizedImages
from ftorch.features.recognition.alignment import align_poses
from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.evidence import Evidence, compute_level_consistency, measure_evidence
from ftorch.features.recognition.keypoints import Keypoints, detect_keypoints, thin_keypoints
from ftorch.features.recognition.patterns import Pattern
from ftorch.features.recognition.sampling import Edgels, ImageMaps, detect_edgels
from ftorch.ops.contour_alignment import compute_agreements
from ftorch.ops.groups import compute_group_ranks
from ftorch.ops.similarity import compute_scales, quantize_poses, rotate_vectors, transform_points
from ftorch.ops.topk import stable_topk

VGA_PIXEL_COUNT = 640 * 480
_CHUNK_SIZE = {"cpu": 512, "cuda": 16384}  # hypotheses that are aligned at once
_DUPLICATE_DISTANCE = 4.0  # pixels within which aligned hypotheses are the same


@dataclass(frozen=True, kw_only=True)
class ImageLevel:
    """What the search reads of one image at one pyramid level: dense maps, keypoints, and edge elements."""

    maps: ImageMaps
    keypoints: Keypoints
    edgels: Edgels


class Candidates(NamedTuple):
    """K aligned hypotheses.

    Attributes:
        poses: `(K, 4)` from the pattern to the pyramid level.
        support: `(K, M)` how well each contour point lies on an edge, from 0 to 1.
        is_valid: `(K,)` whether the scale is one that was searched.
        evidence: The verifier's inputs.
    """

    poses: Tensor
    support: Tensor
    is_valid: Tensor
    evidence: Evidence


def analyze_images(images: NormalizedImages, config: MatcherConfig) -> list[ImageLevel]:
    """Detect the keypoints and edgels of a gray batch, in float32."""
    images = replace(images, values=images.values.float(), valid=images.valid.float())
    keypoints = detect_keypoints(images.values, images.valid > 0, config=config)
    keypoints = thin_keypoints(keypoints, config)
    tables = [keypoints] if len(images.values) == 1 else keypoints.split()
    levels = []
    for maps, image_keypoints in zip(ImageMaps.from_images(images, config), tables, strict=True):
        edgels = detect_edgels(maps.gradients, maps.gradients[0].hypot(maps.gradients[1]) > config.gradient_noise)
        levels.append(ImageLevel(maps=maps, keypoints=image_keypoints, edgels=edgels))
    return levels


def propose_poses(image: ImageLevel, pattern: Pattern, config: MatcherConfig) -> Tensor:
    """The `(K, 4)` best hypotheses, from hashing and from edge voting."""
    size, square_count = image.maps.levels.shape[1:], _count_squares(image.maps, pattern, config)
    hashed_count, voted_count = round(config.hashed_density * square_count), round(config.voted_density * square_count)
    hashed = pattern.pair_table(image.keypoints, pattern.scale_range, config.hashed_oversampling * hashed_count)
    points = transform_points(hashed, pattern.points[: config.coarse_points])
    normals = rotate_vectors(hashed, pattern.normals[: config.coarse_points])
    agreements = compute_agreements(image.maps.directions, points, normals, config.direction_sigma).mean(1)
    voted, votes = pattern.edge_voter(image.edgels, size, pattern.scale_range, voted_count)
    return torch.cat([hashed[stable_topk(agreements, hashed_count)], voted[stable_topk(votes, voted_count)]])


def search_pattern(image: ImageLevel, pattern: Pattern, config: MatcherConfig) -> Iterator[Candidates]:
    """Chunks of the best proposals after alignment. There is at least one chunk."""
    count = math.ceil(config.aligned_density * _count_squares(image.maps, pattern, config))
    return _align_hypotheses(image.maps, pattern, propose_poses(image, pattern, config), count, config)


def restart_alignment(
    maps: ImageMaps, pattern: Pattern, poses: Tensor, scores: Tensor, config: MatcherConfig
) -> Iterator[Candidates]:
    """Align again from around the best poses with low scores: ICP can stop short where straight edges let it slide."""
    count = round(config.restart_density * _count_squares(maps, pattern, config))
    poses = poses[stable_topk(scores.where(scores < config.max_restart_score, -torch.inf), count)]
    # The vertices of a 24-cell: 16 on the diagonals of the four parameters, and 8 on their axes.
    axes, bits = torch.eye(4, device=poses.device), torch.arange(4, device=poses.device)
    shifts = torch.cat([(torch.arange(16, device=poses.device)[:, None] >> bits & 1) - 0.5, axes, -axes])
    shifts = config.restart_shift * torch.cat([2 * shifts[:, :2], pattern.diameter * shifts[:, 2:]], 1)
    return _align_hypotheses(maps, pattern, (poses[:, None] + shifts).flatten(0, 1), 3 * len(poses), config)


def refine_poses(maps: ImageMaps, pattern: Pattern, poses: Tensor, config: MatcherConfig) -> Candidates:
    """Align `(K, 4)` poses with all contour points, and compute the verifier's inputs."""
    point_count = len(pattern.points)
    poses, matches = align_poses(maps, pattern, poses, point_count=point_count, radii=config.fine_radii, config=config)
    support = matches.compute_support(config.distance_sigma)
    evidence = measure_evidence(maps, pattern, poses, matches, config)
    return Candidates(poses, support, _is_in_scale_range(pattern, poses), evidence)


def _align_hypotheses(
    maps: ImageMaps, pattern: Pattern, poses: Tensor, count: int, config: MatcherConfig
) -> Iterator[Candidates]:
    """Align all poses coarsely, and the `count` best distinct ones finely."""
    chunk_size = _CHUNK_SIZE["cpu" if poses.is_cpu else "cuda"]
    aligned = zip(*(_align_coarsely(maps, pattern, rows, config) for rows in poses.split(chunk_size)), strict=True)
    poses, support = map(torch.cat, aligned)
    bins = quantize_poses(poses, radius=pattern.diameter / 2, bin_size=_DUPLICATE_DISTANCE)
    support *= (compute_group_ranks(bins, support) == 0) & _is_in_scale_range(pattern, poses)
    for chunk in poses[stable_topk(support, count)].split(chunk_size):
        yield refine_poses(maps, pattern, chunk, config)


def _align_coarsely(maps: ImageMaps, pattern: Pattern, poses: Tensor, config: MatcherConfig) -> tuple[Tensor, Tensor]:
    """The aligned poses, and the `(K,)` fraction of points that lie on an edge with the right level behind it."""
    radii = [max(config.search_radius, cells * pattern.edge_voter.cell_size) for cells in config.coarse_radii]
    poses, matches = align_poses(maps, pattern, poses, point_count=config.coarse_points, radii=radii, config=config)
    support = matches.compute_support(1.5 * config.distance_sigma)
    return poses, (support * compute_level_consistency(maps, pattern, poses, support, config)).mean(1)


def _count_squares(maps: ImageMaps, pattern: Pattern, config: MatcherConfig) -> float:
    """How many instances could lie side by side, within the limits of `config`."""
    pixel_count = maps.levels.numel()
    square_count = min(pixel_count / pattern.diameter**2, config.max_square_count * pixel_count / VGA_PIXEL_COUNT)
    return max(square_count, config.min_square_count)


def _is_in_scale_range(pattern: Pattern, poses: Tensor) -> Tensor:
    scales = compute_scales(poses)
    return (scales >= pattern.scale_range[0]) & (scales <= pattern.scale_range[1])
