"""The outlines of objects' views, and their principal modes."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self, cast

import torch
from torch import Tensor

from ftorch.core.files import PathLike, load_model, save_model
from ftorch.core.limits import check_limit
from ftorch.core.precision import FixedDtypeModule, disable_mixed_precision
from ftorch.shapes.contours import compute_blurred_normals
from ftorch.shapes.outlines import LANDMARK_COUNT, Outlines, normalize_outlines, read_bank_outlines
from ftorch.shapes.tracing import trace_mask

_VIEW_CHUNK_SIZE = 256


class Bank(Protocol):
    """What a shape model reads from a template bank."""

    names: tuple[str, ...]
    outlines: dict[str, Tensor]
    reliefs: Tensor
    radii: Tensor
    from_file: Tensor


class ShapeModel(FixedDtypeModule):
    """The outlines of `V` views of `L` labels, with each label's mean outline and principal modes.

    An outline is `K = 128` corresponding landmarks, clockwise on screen. It is centered on its centroid, and scaled so
    that the longest side of its box is 1. Make a model with `from_bank`, `from_masks` or `load`.

    The modes are those of a point distribution model (Cootes et al., "Active shape models: their training and
    application", CVIU 1995).

    Attributes:
        names: The labels, as text.
        labels: `(V,)` each view's index into `names`.
        angles: `(V, 3)` each view's azimuth, elevation and roll; zero for masks.
        landmarks: `(V, K, 2)`.
        inner: `(V, 64, 4)` points on the edges inside each outline: x, y, the gradient's angle, and a length.
        surface: `(V, S, 8)` points spread inside each outline: x, y, and the x and then the y derivatives of the
            surface's unit normal. `S` is 128, or 0 for masks.
        depths: `(V, K + 64 + S)` of the landmarks, inner points and surface points, behind the landmarks' mean and
            in their unit. This and the next two are None for masks.
        surface_normals: `(V, S, 3)`.
        mesh_to_view: `(V, 4, 4)` float64 similarities from the mesh file's coordinates, in meters, to x, y and depth.
        mean: `(L, K, 2)`.
        modes: `(L, 2K, K, 2)` orthonormal displacements, in order of decreasing variance.
        variances: `(L, 2K)` of the weights.
        weights: `(V, 2K)` the table from view to modal weights.
        reach: `(L, 2K)` the maximum displacement of a landmark by each mode, over the views.

    >>> masks = torch.zeros(2, 40, 40, dtype=torch.bool)
    >>> masks[0, 10:30, 5:35] = masks[1, 15:25, 5:35] = True
    >>> model = ShapeModel.from_masks(masks)
    >>> model.relevant_modes(30).sum()  # two outlines differ in one way
    tensor(1)
    >>> torch.allclose(model.decode(model.weights[:, :1]), model.landmarks, atol=1e-5)
    True
    """

    labels: Tensor
    angles: Tensor
    landmarks: Tensor
    inner: Tensor
    surface: Tensor
    depths: Tensor | None
    surface_normals: Tensor | None
    mesh_to_view: Tensor | None
    mean: Tensor
    modes: Tensor
    variances: Tensor
    weights: Tensor
    reach: Tensor

    def __init__(
        self,
        names: Sequence[str],
        labels: Tensor,
        angles: Tensor,
        landmarks: Tensor,
        inner: Tensor,
        surface: Tensor,
        *,
        depths: Tensor | None = None,
        surface_normals: Tensor | None = None,
        mesh_to_view: Tensor | None = None,
    ) -> None:
        """Find the modes of outlines that are already centered, scaled and in correspondence."""
        super().__init__()
        self.names = tuple(names)
        label_masks = [labels == label for label in range(len(names))]
        mean, modes, variances, weights, reach = zip(
            *(_compute_modes(landmarks[rows]) for rows in label_masks), strict=True
        )
        table = torch.cat(weights)[labels.argsort(stable=True).argsort()]
        outlines = {"labels": labels, "angles": angles, "landmarks": landmarks, "inner": inner, "surface": surface}
        per_label = {"mean": mean, "modes": modes, "variances": variances, "reach": reach}
        stacked = {name: torch.stack(parts) for name, parts in per_label.items()}
        geometry = {"depths": depths, "surface_normals": surface_normals, "mesh_to_view": mesh_to_view}
        for name, tensor in {**outlines, **geometry, "weights": table, **stacked}.items():
            self.register_buffer(name, tensor)

    def __len__(self) -> int:
        return len(self.labels)

    def extra_repr(self) -> str:
        return f"names={self.names}, views={len(self)}"

    @classmethod
    def from_bank(cls, bank: Bank, *, anchor: str = "lowest") -> Self:
        """The outlines of a template bank, one for each template and in the same order, on the CPU.

        Args:
            bank: From `ftorch.render_templates`.
            anchor: The first landmark. `"lowest"` lies straight below the centroid, and `"paper"` at the lower end of
                the vertical chord that halves the perimeter.
        """
        tensors = {"reliefs": bank.reliefs, "radii": bank.radii, "from_file": bank.from_file}
        return cls._from_bank_tensors(bank.names, bank.outlines, tensors, anchor=anchor)

    @classmethod
    def from_masks(
        cls, masks: Tensor | Sequence[Tensor], labels: Sequence[str] | None = None, *, anchor: str = "lowest"
    ) -> Self:
        """The outlines of `(H, W)` masks of any sizes, which are the object wherever they are not zero.

        The edges of holes become inner edges. Separate components are joined by the shortest lines between them.

        Args:
            masks: One view each.
            labels: Each mask's label. By default they are all views of one label, `"shape"`.
            anchor: As for `from_bank`.
        """
        labels = ["shape"] * len(masks) if labels is None else [str(label) for label in labels]
        check_limit(len(masks), "templates", "masks")
        if not len(masks) or len(labels) != len(masks):
            raise ValueError(f"give at least one mask, and a label for each, not {len(masks)} and {len(labels)}")
        traced = [trace_mask(_convert_mask(mask, f"masks[{index}]").numpy()) for index, mask in enumerate(masks)]
        contours, inner = (torch.stack(list(map(torch.from_numpy, part))) for part in zip(*traced, strict=True))
        names = {name: index for index, name in enumerate(dict.fromkeys(labels))}
        indices, angles = torch.tensor([names[label] for label in labels]), torch.zeros(len(masks), 3)
        outlines = Outlines(landmarks=contours, inner=inner, surface=torch.zeros(len(masks), 0, 8))
        return cls(list(names), indices, angles, **normalize_outlines(outlines, anchor=anchor))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote, or the outlines in the model file of a bank or a detector."""
        parts = load_model(path)
        try:
            if "shapes" in parts:
                return cls(**parts["shapes"])
            bank = parts["bank"]
            return cls._from_bank_tensors(bank["names"], bank["outlines"], bank["tensors"], anchor="lowest")
        except (LookupError, TypeError, RuntimeError, AttributeError) as error:
            raise ValueError(f"{path}: holds no usable outlines; make a model with `ftorch templates`") from error

    def save(self, path: PathLike) -> None:
        """Write a model file that `load` and `ftorch shapes` read."""
        tensors: dict[str, Any] = {"labels": self.labels, "angles": self.angles, **self._get_outlines()}
        save_model(path, shapes={"names": list(self.names), **{key: value.cpu() for key, value in tensors.items()}})

    def encode(self, landmarks: Tensor, labels: Tensor | int = 0) -> Tensor:
        """Project outlines onto the modes.

        Args:
            landmarks: `(..., K, 2)`.
            labels: The label whose modes to use, or `(...)` labels.

        Returns:
            `(..., 2K)` modal weights.
        """
        if landmarks.shape[-2:] != self.mean.shape[1:]:
            raise ValueError(f"landmarks must have shape (..., {LANDMARK_COUNT}, 2), not {tuple(landmarks.shape)}")
        return _multiply_by_label((landmarks - self.mean[labels]).flatten(-2), self.modes.flatten(2).mT, labels)

    def decode(self, weights: Tensor, labels: Tensor | int = 0) -> Tensor:
        """Reconstruct outlines from modal weights.

        Args:
            weights: `(..., M)` the weights of the first `M` modes.
            labels: As for `encode`.

        Returns:
            `(..., K, 2)` landmarks.
        """
        displacements = _multiply_by_label(weights, self.modes[:, : weights.shape[-1]].flatten(2), labels)
        return self.mean[labels] + displacements.unflatten(-1, (-1, 2))

    def relevant_modes(self, size: float) -> Tensor:
        """`(L, 2K)`: which modes move some landmark by a pixel, when outlines are `size` pixels long."""
        return self.reach * size >= 1

    def expected_gradients(self, size: float, *, blur: float = 1.0) -> Tensor:
        """The `(V, K, 2)` outward gradients of the silhouettes at their landmarks. A straight edge has length 1.

        Args:
            size: The longest side of a silhouette's box, in pixels.
            blur: The deviation of a Gaussian blur, in pixels, which removes detail as the silhouettes shrink.
        """
        return torch.cat(
            [compute_blurred_normals(part, blur / size) for part in self.landmarks.split(_VIEW_CHUNK_SIZE)]
        )

    def with_anchor(self, anchor: str) -> Self:
        """The same views, with the landmarks starting from another anchor."""
        outlines = normalize_outlines(self._get_outlines(), anchor=anchor)
        return type(self)(self.names, self.labels, self.angles, **outlines)

    def _get_outlines(self) -> Outlines:
        return cast(
            Outlines,
            {
                name: tensor
                for name, tensor in self.named_buffers(remove_duplicate=False)
                if name in Outlines.__annotations__
            },
        )

    @classmethod
    def _from_bank_tensors(
        cls, names: Sequence[str], stored: Mapping[str, Tensor], tensors: Mapping[str, Tensor], *, anchor: str
    ) -> Self:
        outlines, angles = read_bank_outlines(stored, tensors)
        labels = torch.arange(len(names)).repeat_interleave(len(angles) // len(names))
        return cls(names, labels, angles, **normalize_outlines(outlines, anchor=anchor, rolls=angles[:, 2]))


def _convert_mask(mask: Tensor, name: str) -> Tensor:
    pixels = torch.as_tensor(mask).cpu() != 0
    if pixels.ndim != 2 or not pixels.any():
        raise ValueError(f"{name} must have shape (H, W) and a pixel that is set; its shape is {tuple(pixels.shape)}")
    return pixels.byte()


def _compute_modes(landmarks: Tensor) -> list[Tensor]:
    """One label's mean, modes, variances, weights and reach."""
    mean = landmarks.double().mean(0)
    centered = (landmarks - mean).flatten(1)
    variances, vectors = torch.linalg.eigh(centered.T @ centered / len(centered))
    modes = vectors.T.flip(0)
    modes = modes * modes.gather(1, modes.abs().argmax(1, keepdim=True)).sign()
    weights, modes = centered @ modes.T, modes.unflatten(1, (-1, 2))
    reach = weights.abs().amax(0) * modes.norm(dim=2).amax(1)
    return [part.float() for part in (mean, modes, variances.flip(0).relu(), weights, reach)]


def _multiply_by_label(rows: Tensor, matrices: Tensor, labels: Tensor | int) -> Tensor:
    """Each row times its label's matrix, without a copy of the matrix for each row."""
    with disable_mixed_precision(rows.device):
        matrices = matrices.to(torch.promote_types(rows.dtype, matrices.dtype))
        rows = rows.to(matrices)
        if isinstance(labels, int):
            return rows @ matrices[labels]
        result = rows.new_zeros(*rows.shape[:-1], matrices.shape[-1])
        labels = labels.expand(rows.shape[:-1])
        for label in labels.unique().tolist():
            result[labels == label] = rows[labels == label] @ matrices[label]
        return result
