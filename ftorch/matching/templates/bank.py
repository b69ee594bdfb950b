"""The template bank: everything that recognition knows about the objects."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ftorch.core.limits import check_limit
from ftorch.core.precision import FixedDtypeModule
from ftorch.geometry.poses import make_view_rotations
from ftorch.geometry.symmetries import find_symmetries
from ftorch.ops.cooccurrence import encode_template_pairs
from ftorch.ops.detection.objects import RELIEF_PIXEL, RELIEF_SIZE

PAPER_DISTANCE = 85.0
CLEARANCE_UNIT = RELIEF_PIXEL / 8
_MAX_FLOAT32_OFFSET = 1000  # of a mesh from its file's origin, in its radii


class TemplateBank(FixedDtypeModule):
    """Views of `L` objects from `D` directions at `R` rolls. Make one with `ftorch.render_templates`.

    Template `(label * D + direction) * R + roll` is one of `T = L * D * R`. The object frame has z up and its origin
    at the center of the bounding box.

    Attributes:
        names: The `L` labels, as text.
        classes: The class of each label. By default it is the label itself.
        views: The name of the view preset.
        directions: `(D, 2)` azimuth and elevation of the camera.
        rolls: `(R,)` rotations about the camera's axis.
        from_file: `(L, 4, 4)` float64, from each mesh file's coordinates, in meters, to the object frame.
        extents: `(L, 3)` sides of the bounding boxes.
        radii: `(L,)` distances from the origin to the farthest vertex.
        pixel_sizes: `(L,)` meters per pixel at which templates are matched. Objects of similar size share one.
        points: `(L, P, 3)` surface points in the object frame, its extreme points first.
        symmetries: `(L, S, 4, 4)` the transforms of the object frame that leave each object unchanged, padded with the
            identity. A continuous symmetry is sampled every 10 degrees.
        spin_axes: `(L, 2, 3)` a point and a direction about which most of the object is round; zeros if there is none.
        reliefs: `(L, D, 64, 64)` float16 orthographic depth behind the origin, in radii, at one scale for every view.
            Outside the silhouette it is the depth of the nearest boundary point. Templates are made from these.
        clearances: `(L, D, 64, 64)` int8 signed distance to that boundary, negative inside, in eighths of a pixel.
        depth_maps: The same views as `reliefs`, each in a window that is fitted to its silhouette, which resolves thin
            parts. Refinement and verification read these.
        signed_distances: `(L, D, 64, 64)` float16, to the boundaries of `depth_maps`, in radii.
        map_rolls: `(L, D)` the roll of each of `depth_maps`.
        map_windows: `(L, D, 4)` the x and y of each one's center, and its pixels' width and height, in radii.
        masks: `(T, h, w)` bool silhouettes, for the paper's method.
        mask_pixel: Meters per pixel of the masks.
        has_far_origin: Whether a mesh lies so far from its file's origin that its poses need float64.
        outlines: Fine contours, which `ftorch.ShapeModel.from_bank` reads.
    """

    directions: Tensor
    rolls: Tensor
    from_file: Tensor
    extents: Tensor
    radii: Tensor
    pixel_sizes: Tensor
    points: Tensor
    symmetries: Tensor
    spin_axes: Tensor
    reliefs: Tensor
    clearances: Tensor
    depth_maps: Tensor
    signed_distances: Tensor
    map_rolls: Tensor
    map_windows: Tensor
    masks: Tensor
    mask_pixel: Tensor

    def __init__(
        self,
        names: Sequence[str],
        views: str,
        outlines: Mapping[str, Tensor],
        tensors: Mapping[str, Tensor],
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.names, self.classes = tuple(names), tuple(classes or names)
        self.views, self.outlines = views, dict(outlines)
        check_limit(len(tensors["masks"]), "templates", "the bank")
        tensors = tensors if "depth_maps" in tensors else _migrate_format_1(tensors)
        for name in TemplateBank.__annotations__:
            self.register_buffer(name, tensors[name], persistent=False)
        self.has_far_origin = bool((self.from_file[:, :3, 3].norm(dim=1) > _MAX_FLOAT32_OFFSET * self.radii).any())
        self._mask_bits: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.masks)

    def extra_repr(self) -> str:
        return f"names={self.names}, views={self.views!r}, templates={len(self)}"

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self.radii.device

    @property
    def views_per_label(self) -> int:
        """`D * R`."""
        return len(self.directions) * len(self.rolls)

    @property
    def labels(self) -> Tensor:
        """`(T,)` each template's index into `names`."""
        return torch.arange(len(self), device=self.device) // self.views_per_label

    @property
    def rotations(self) -> Tensor:
        """`(D * R, 3, 3)` rotations from the object frame to the camera of each of a label's views."""
        return make_view_rotations(self.directions[:, :1], self.directions[:, 1:], self.rolls).flatten(0, 1)

    @property
    def upright(self) -> bool:
        """Whether the views are of objects that stand on their base."""
        return self.views != "sphere"

    @property
    def grounded(self) -> bool:
        """Whether the views are of vehicles, which have the ground beneath them."""
        return self.views in ("ground", "paper")

    def get_symmetries(self, label: int) -> Tensor:
        """One label's `(S, 4, 4)` symmetries, without the padding, the identity first."""
        symmetries = self.symmetries[label]
        return torch.cat([symmetries[:1], symmetries[(symmetries != symmetries[0]).flatten(1).any(1)]])

    def mask_bits(self) -> tuple[Tensor, Tensor]:
        """The co-occurrence bits of `masks` and their float32 counts, computed on first use."""
        if self._mask_bits is None or self._mask_bits[0].device != self.device:
            bits, totals = encode_template_pairs(self.masks)
            self._mask_bits = bits, totals.float()
        return self._mask_bits

    def size_groups(self) -> list[list[int]]:
        """The labels that share each pixel size."""
        sizes = self.pixel_sizes.tolist()
        return [[label for label, size in enumerate(sizes) if size == shared] for shared in dict.fromkeys(sizes)]

    def file_points(self) -> Tensor:
        """`points` in the mesh files' own coordinates, in meters."""
        return (self.points.double() - self.from_file[:, None, :3, 3]) @ self.from_file[:, :3, :3]

    def to_plain(self) -> dict[str, Any]:
        """The bank as tensors and plain values, which `torch.load` reads without running code."""
        return {
            "names": list(self.names),
            "classes": list(self.classes),
            "views": self.views,
            "outlines": self.outlines,
            "tensors": {name: tensor.cpu() for name, tensor in self.named_buffers(remove_duplicate=False)},
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        """The inverse of `to_plain`."""
        return cls(plain["names"], plain["views"], plain["outlines"], plain["tensors"], classes=plain.get("classes"))


def stack_symmetries(groups: Sequence[Tensor]) -> Tensor:
    """`(L, S, 4, 4)` from each label's `(S_i, 4, 4)` symmetries, padded with their first, the identity."""
    length = max(map(len, groups))
    return torch.stack([torch.cat([group, group[:1].expand(length - len(group), 4, 4)]) for group in groups])


def _migrate_format_1(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 has only `reliefs`. They serve as its depth maps, and their pixels give its symmetries."""
    reliefs, clearances, directions = tensors["reliefs"], tensors["clearances"], tensors["directions"]
    rolls = directions.new_zeros(reliefs.shape[:2])
    rotations, symmetries = make_view_rotations(directions[:, 0], directions[:, 1], rolls[0]), []
    for depths, is_inside, radius in zip(reliefs, clearances < 0, tensors["radii"], strict=True):
        views, rows, columns = is_inside.nonzero().T
        x, y = ((index - (RELIEF_SIZE - 1) / 2) * RELIEF_PIXEL for index in (columns, rows))
        visible = (torch.stack([x, y, depths[is_inside].float()], 1)[..., None] * rotations[views]).sum(1) * radius
        symmetries.append(find_symmetries(visible))
    return {
        **tensors,
        "symmetries": stack_symmetries(symmetries),
        "depth_maps": reliefs,
        "signed_distances": (clearances * CLEARANCE_UNIT).half(),
        "map_rolls": rolls,
        "map_windows": directions.new_tensor([0, 0, RELIEF_PIXEL, RELIEF_PIXEL]).repeat(*rolls.shape, 1),
    }
