"""The pixels in which posed objects are visible."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ftorch.geometry.pixels import find_pixels
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.results import project_objects
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.ops.detection.residuals import compute_residuals, read_rays

_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 16, 1 << 23  # rays


def iterate_visible_pixels(
    images: PreprocessedDepth, atlas: DepthMapAtlas, rows: ScoredPoses
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, in chunks, the rows and the flat pixel indices of every pair of an object and a pixel that shows it."""
    if not len(rows):
        return
    (height, width), device = images.size, rows.poses.device
    _, points = project_objects(rows.poses, atlas.bank.points[rows.labels], images.sensor, width)
    margin = points.new_tensor([width if images.sensor.wraps(width) else 0, 0])
    low, high = (bound.clamp(-margin, margin + points.new_tensor([width, height])) for bound in points.aminmax(dim=1))
    corners = low.floor()
    box_width, box_height = (high - corners).amax(0).ceil().long().add(1).tolist()
    chunk_size = _CPU_CHUNK_SIZE if device.type == "cpu" else _GPU_CHUNK_SIZE
    for cells in torch.arange(box_width * box_height, device=device).split(chunk_size):
        for indices in torch.arange(len(rows), device=device).split(max(1, chunk_size // len(cells))):
            x, y = corners[indices, :1] + cells % box_width, corners[indices, 1:] + cells // box_width
            chunk, values = rows[indices], torch.ones_like(x)
            residuals = compute_residuals(
                images, atlas.models, chunk, read_rays(images, atlas.models, chunk, x, y, values)
            )
            row, column = residuals.is_visible.nonzero().T
            yield indices[row], find_pixels(images.sensor, x, y, values, images.size)[0][row, column]
