"""Junctions at points that another detector has found."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ftorch.core.checks import check_shape
from ftorch.core.precision import disable_mixed_precision
from ftorch.features.config import DEFAULT_CONFIG, FeatureConfig
from ftorch.features.pipeline import check_scales, iterate_chunks, make_proposal_rule, select_features
from ftorch.features.preprocessing import normalize_images
from ftorch.features.results import Features, Junctions
from ftorch.ops.feature_proposals import Proposals, estimate_vertices


def describe_junctions(
    images: Tensor,
    points: Tensor | Sequence[Tensor],
    mask: Tensor | None = None,
    *,
    scale: int = 1,
    noise: float | None = None,
    config: FeatureConfig = DEFAULT_CONFIG,
) -> Junctions:
    """Fit the best junction near each given point, such as a Harris corner.

    Args:
        images: `(B, C, H, W)`.
        points: `(B, N, 2)`, or one `(N, 2)` tensor for each image, as `(x, y)`. They may be 2 or 3 pixels off.
        mask: `(B, 1, H, W)`, false or 0 at holes.
        scale: An integer downsampling factor.
        noise: The standard deviation of the noise. By default it is estimated in each image.
        config: The tuned values of each stage.

    Returns:
        One row for each point, in order. A score below 1 means that an edge or linear shading fits about as well.

    >>> image = torch.zeros(1, 1, 40, 40)
    >>> image[..., 20:, 20:] = 1
    >>> junctions = describe_junctions(image, torch.tensor([[[21, 21], [8, 8]]]))
    >>> junctions.names[0], junctions.xy[0].round(decimals=1).tolist(), (junctions.scores > 1).tolist()
    ('corner', [19.5, 19.5], [True, False])
    """
    check_scales([scale])
    normalized = normalize_images(images, mask, noise=noise, config=config).downsample(scale)
    batch, xy = _flatten_points(points, images)
    detector = next(detector for detector in config.detectors if "wedges2" in detector.models)
    detector, rule, tables = replace(detector, veto_models=()), make_proposal_rule("corner", 1.0, config), []
    with disable_mixed_precision(images.device):
        xy = normalized.from_image_coordinates(xy.to(normalized.values))
        xy = estimate_vertices(normalized.values, normalized.valid, batch, xy, rule)
        for rows in iterate_chunks(xy):
            tables.append(select_features(normalized, Proposals(batch[rows], xy[rows]), detector, 1.0, config))
    columns = {name: column.contiguous() for name, column in Features.cat(tables).columns().items()}
    return Junctions(batch_size=len(images), **columns | {"batch": batch})


def _flatten_points(points: Tensor | Sequence[Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(points, Tensor):
        check_shape(points, "points", "B N 2")
    if len(points) != len(images):
        raise ValueError(f"points must hold one set for each of the {len(images)} images, not {len(points)}")
    for image_points in points:
        check_shape(image_points, "each image's points", "N 2")
    xy = torch.cat(
        [torch.zeros(0, 2, device=images.device), *(image_points.detach().to(images.device) for image_points in points)]
    )
    height, width = images.shape[2:]
    if not ((xy >= -1) & (xy <= xy.new_tensor([width, height]))).all():
        raise ValueError(f"points must be (x, y) within the {width} x {height} images; are they (row, column)?")
    counts = torch.tensor([len(image_points) for image_points in points], dtype=torch.int64, device=images.device)
    return torch.repeat_interleave(counts, output_size=len(xy)), xy
