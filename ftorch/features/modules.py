"""The detectors, the transform and the energy, as modules. They hold options only, and run on their input's device."""

from collections.abc import Collection, Sequence
from typing import Unpack

from torch import Tensor, nn

from ftorch.features import detectors
from ftorch.features.config import DEFAULT_CONFIG, FeatureConfig
from ftorch.features.decomposition import Decomposition, feature_transform
from ftorch.features.detectors import Options
from ftorch.features.energy import junction_energy
from ftorch.features.results import Bars, Blobs, Edges, Endstops, Junctions
from ftorch.ops.feature_table import KINDS


class _Detector(nn.Module):
    def __init__(
        self,
        *,
        scales: Sequence[int] = (1,),
        threshold: float = 1.0,
        noise: float | None = None,
        max_features: int | None = None,
        config: FeatureConfig = DEFAULT_CONFIG,
    ) -> None:
        super().__init__()
        self.options = Options(
            scales=tuple(scales), threshold=threshold, noise=noise, max_features=max_features, config=config
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items() if value != DEFAULT_CONFIG)


class JunctionDetector(_Detector):
    """`detect_junctions` as a module."""

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Junctions:
        return detectors.detect_junctions(images, mask, **self.options)


class EdgeDetector(_Detector):
    """`detect_edges` as a module."""

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Edges:
        return detectors.detect_edges(images, mask, **self.options)


class BarDetector(_Detector):
    """`detect_bars` as a module."""

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Bars:
        return detectors.detect_bars(images, mask, **self.options)


class EndstopDetector(_Detector):
    """`detect_endstops` as a module."""

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Endstops:
        return detectors.detect_endstops(images, mask, **self.options)


class BlobDetector(_Detector):
    """`detect_blobs` as a module."""

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Blobs:
        return detectors.detect_blobs(images, mask, **self.options)


class FeatureTransform(_Detector):
    """`feature_transform` as a module."""

    def __init__(self, *, kinds: Collection[str] = KINDS, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.kinds = kinds

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Decomposition:
        return feature_transform(images, mask, kinds=self.kinds, **self.options)


class JunctionEnergy(nn.Module):
    """`junction_energy` as a layer."""

    def __init__(self, *, parts: Sequence[int] = (2, 3, 4), radius: int = 7) -> None:
        super().__init__()
        self.parts, self.radius = tuple(parts), radius

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        return junction_energy(images, mask, parts=self.parts, radius=self.radius)
