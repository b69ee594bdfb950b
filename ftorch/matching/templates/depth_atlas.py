"""The bank's depth maps with their derivatives and sample points: a renderer that needs no mesh."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ftorch.core.precision import FixedDtypeModule
from ftorch.geometry.poses import make_view_rotations
from ftorch.matching.templates.bank import CLEARANCE_UNIT, TemplateBank
from ftorch.ops.detection.objects import EXTREME_POINT_COUNT, RELIEF_PIXEL, RELIEF_SIZE, ObjectModels
from ftorch.ops.render import DepthMaps

SAMPLE_COUNT = 384
_RING_WIDTH = 2.0  # in template pixels
_MAX_SLOPE = 4.0
_SURFACE_ERROR = 0.5  # in template pixels
_THIN_SURFACE_ERROR, _MIN_THICKNESS = 0.25, 0.08  # of a plate's thickness; in radii. Stacked plates must stay apart.


class DepthMapAtlas(FixedDtypeModule):
    """One depth map for each label and direction, numbered `label * D + direction`.

    Attributes:
        bank: The objects.
        view_rotations: The bank's `rotations`.
    """

    texels: Tensor
    rotations: Tensor
    samples: Tensor
    normals: Tensor
    areas: Tensor
    surface_errors: Tensor
    extreme_points: Tensor
    view_rotations: Tensor

    def __init__(self, bank: TemplateBank) -> None:
        super().__init__()
        self.bank = bank
        tables = [_build_tables(bank, label) for label in range(len(bank.names))]
        thicknesses = bank.extents.amin(1).clamp(min=_MIN_THICKNESS * bank.radii)
        buffers = {name: torch.cat([table[name] for table in tables]) for name in tables[0]} | {
            "surface_errors": (_SURFACE_ERROR * bank.pixel_sizes).minimum(_THIN_SURFACE_ERROR * thicknesses),
            "extreme_points": bank.points[:, :EXTREME_POINT_COUNT].contiguous(),
            "view_rotations": bank.rotations,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @property
    def models(self) -> ObjectModels:
        """The tensors that the detector's ops read."""
        return ObjectModels(
            maps=self.maps,
            samples=self.samples,
            normals=self.normals,
            areas=self.areas,
            extents=self.bank.extents,
            pixel_sizes=self.bank.pixel_sizes,
            surface_errors=self.surface_errors,
            extreme_points=self.extreme_points,
            upright=self.bank.upright,
            grounded=self.bank.grounded,
        )

    @property
    def maps(self) -> DepthMaps:
        """The tensors that ray casting reads."""
        return DepthMaps(self.texels, self.bank.map_windows.flatten(0, 1), self.rotations, self.bank.radii)


def _build_tables(bank: TemplateBank, label: int) -> dict[str, Tensor]:
    depth, signed_distance = bank.depth_maps[label].float(), bank.signed_distances[label].float()
    centers, texel_sizes = bank.map_windows[label, :, :, None].split(2, 1)
    width, height = texel_sizes[:, :1], texel_sizes[:, 1:]
    rotations = make_view_rotations(bank.directions[:, 0], bank.directions[:, 1], bank.map_rolls[label])
    is_inside = signed_distance < 0
    surface = depth.where(is_inside, torch.nan)
    depth_dx, depth_dy = _compute_slopes(surface / width, 2), _compute_slopes(surface / height, 1)
    sdf_dx, sdf_dy = torch.gradient(signed_distance, dim=(2, 1))
    channels = depth, depth_dx, depth_dy, signed_distance, sdf_dx / width, sdf_dy / height

    pixels = _sample_region(is_inside, 2 * SAMPLE_COUNT // 3)
    z, x_slopes, y_slopes = (channel.flatten(1).gather(1, pixels) for channel in channels[:3])
    points = torch.cat([centers + texel_sizes * _locate_pixels(pixels), z[:, None]], 1)
    normals = rotations.mT @ normalize(torch.stack([x_slopes, y_slopes, -torch.ones_like(z)], 1), dim=1)
    ring = _sample_ring(bank, label)
    return {
        "texels": torch.stack([channel.half() for channel in channels], -1),
        "rotations": rotations,
        "samples": _interleave_samples(rotations.mT @ points, ring) * bank.radii[label],
        "normals": _interleave_samples(normals, torch.zeros_like(ring)),
        "areas": is_inside.sum((1, 2)) * texel_sizes.prod(1)[:, 0],
    }


def _sample_ring(bank: TemplateBank, label: int) -> Tensor:
    """`(D, 3, SAMPLE_COUNT / 3)` points around each silhouette, in the object frame and in object radii."""
    depth, signed_distance = bank.reliefs[label].float(), bank.clearances[label] * CLEARANCE_UNIT
    azimuths, elevations = bank.directions.T
    width = _RING_WIDTH * bank.pixel_sizes[label] / bank.radii[label]
    if bank.grounded:  # twice as wide beneath a vehicle, to see whether the ground is there
        y = (torch.arange(RELIEF_SIZE, device=depth.device)[:, None] - (RELIEF_SIZE - 1) / 2) * RELIEF_PIXEL
        drops = y * elevations.cos()[:, None, None] + depth * elevations.sin()[:, None, None]
        width = width * (1 + (drops > bank.extents[label, 2] / 2 / bank.radii[label]))
    pixels = _sample_region((signed_distance >= 0) & (signed_distance <= width), SAMPLE_COUNT // 3)
    points = torch.cat([_locate_pixels(pixels) * RELIEF_PIXEL, depth.flatten(1).gather(1, pixels)[:, None]], 1)
    return make_view_rotations(azimuths, elevations, torch.zeros_like(azimuths)).mT @ points


def _interleave_samples(surface: Tensor, ring: Tensor) -> Tensor:
    return torch.cat([surface.unflatten(2, (-1, 2)), ring[..., None]], 3).flatten(2)


def _locate_pixels(pixels: Tensor) -> Tensor:
    """The `(D, 2, N)` x and y of `(D, N)` flat indices, from the map's center."""
    return torch.stack([pixels % RELIEF_SIZE, pixels // RELIEF_SIZE], 1) - (RELIEF_SIZE - 1) / 2


def _compute_slopes(depth: Tensor, dim: int) -> Tensor:
    """The smaller of the two one-sided differences, which does not cross a depth discontinuity or the boundary."""
    differences = pad(depth.diff(dim=dim).nan_to_num_(torch.inf), (1, 1) if dim == 2 else (0, 0, 1, 1), value=torch.inf)
    backward, forward = differences.narrow(dim, 0, RELIEF_SIZE), differences.narrow(dim, 1, RELIEF_SIZE)
    return backward.where(backward.abs() < forward.abs(), forward).nan_to_num_(posinf=0).clamp_(-_MAX_SLOPE, _MAX_SLOPE)


def _sample_region(region: Tensor, count: int) -> Tensor:
    """`(D, count)` pixels of `(D, S, S)` masks, in the order of a low-discrepancy dither. A small region repeats."""
    axis = torch.arange(RELIEF_SIZE, device=region.device)
    order = ((axis * 0.75487767 + axis[:, None] * 0.56984029) % 1).flatten().argsort(stable=True)
    cumulative_counts = region.flatten(1)[:, order].cumsum(1)
    ranks = torch.arange(count, device=region.device) % cumulative_counts[:, -1:].clamp(min=1) + 1
    return order[torch.searchsorted(cumulative_counts, ranks).clamp(max=len(order) - 1)]
