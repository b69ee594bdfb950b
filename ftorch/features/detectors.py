"""The detectors, as functions."""

from collections.abc import Collection, Sequence
from typing import TypedDict, Unpack

from torch import Tensor

from ftorch.core.checks import check_choice
from ftorch.features.config import DEFAULT_CONFIG, FeatureConfig
from ftorch.features.pipeline import run_detectors
from ftorch.features.preprocessing import normalize_images
from ftorch.features.results import Bars, Blobs, Edges, Endstops, Features, Junctions
from ftorch.ops.feature_table import KINDS

JUNCTION_KINDS = ("corner", "T", "Y", "arrow", "X")


class Options(TypedDict, total=False):
    """The options of every detector; see `detect_features`."""

    scales: Sequence[int]
    threshold: float
    noise: float | None
    max_features: int | None
    config: FeatureConfig


def detect_features(
    images: Tensor,
    mask: Tensor | None = None,
    *,
    kinds: Collection[str] = KINDS,
    scales: Sequence[int] = (1,),
    threshold: float = 1.0,
    noise: float | None = None,
    max_features: int | None = None,
    config: FeatureConfig = DEFAULT_CONFIG,
) -> Features:
    """Find local features by fitting piecewise-constant models in windows 18 pixels across.

    The models are those of Geiger, Hummel, Baldwin, Liu and Parida, "The feature transform for ATR image
    decomposition". The result does not depend on the images' gain or offset, and is not differentiable.

    Args:
        images: `(B, C, H, W)`, in any units and of any type. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        kinds: Any of `KINDS`, or `"junction"` for corners and T, Y, arrow and X junctions.
        scales: Integer downsampling factors. Each finds features that many times larger or more blurred.
        threshold: The minimum margin over the null models, as a multiple of the default.
        noise: The standard deviation of the noise, in the images' units. By default it is estimated in each image.
        max_features: Keep only this many of the best in each image.
        config: The tuned values of each stage.

    Returns:
        The features by image, best first.

    >>> import torch
    >>> image = torch.zeros(1, 1, 40, 40)
    >>> image[..., 20:, 20:] = 1
    >>> sorted(set(detect_features(image).names))
    ['corner', 'edge']
    """
    selected_kinds = _expand_kinds(kinds)
    if max_features is not None and max_features < 0:
        raise ValueError(f"max_features must be 0 or more, not {max_features}")
    normalized = normalize_images(images, mask, noise=noise, config=config)
    return run_detectors(
        normalized, selected_kinds, scales=scales, threshold=threshold, max_features=max_features, config=config
    )


def detect_junctions(images: Tensor, mask: Tensor | None = None, **options: Unpack[Options]) -> Junctions:
    """Find corners and T, Y, arrow and X junctions.

    Args:
        images: `(B, C, H, W)`. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        options: As in `detect_features`.

    >>> import torch
    >>> image = torch.zeros(1, 1, 40, 40)
    >>> image[..., 20:, :20], image[..., 20:, 20:] = 0.5, 1.0
    >>> features = detect_junctions(image)
    >>> features.names, features.xy.round(decimals=1).tolist()
    (['T'], [[19.5, 19.5]])
    """
    return _cast_table(Junctions, detect_features(images, mask, kinds=JUNCTION_KINDS, **options))


def detect_edges(images: Tensor, mask: Tensor | None = None, **options: Unpack[Options]) -> Edges:
    """Find points on edges, 2 to 3 pixels apart.

    Args:
        images: `(B, C, H, W)`. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        options: As in `detect_features`.

    >>> import torch
    >>> features = detect_edges((torch.arange(40) >= 20).expand(1, 1, 40, 40))
    >>> features.xy[0, 0].round(decimals=1).item(), features.angles[0, 0].rad2deg().round().item()
    (19.5, 90.0)
    """
    return _cast_table(Edges, detect_features(images, mask, kinds=["edge"], **options))


def detect_bars(images: Tensor, mask: Tensor | None = None, **options: Unpack[Options]) -> Bars:
    """Find points, 2 to 3 pixels apart, on lines 1 to 7 pixels wide.

    Args:
        images: `(B, C, H, W)`. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        options: As in `detect_features`.

    >>> import torch
    >>> features = detect_bars(((torch.arange(40) - 20).abs() <= 1).expand(1, 1, 40, 40))
    >>> features.xy[0, 0].round().item(), features.widths[0].round().item()
    (20.0, 3.0)
    """
    return _cast_table(Bars, detect_features(images, mask, kinds=["bar"], **options))


def detect_endstops(images: Tensor, mask: Tensor | None = None, **options: Unpack[Options]) -> Endstops:
    """Find the ends of lines 1 to 7 pixels wide.

    Args:
        images: `(B, C, H, W)`. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        options: As in `detect_features`.

    >>> import torch
    >>> image = torch.zeros(1, 1, 40, 40)
    >>> image[..., :20, 19:22] = 1
    >>> features = detect_endstops(image)
    >>> features.xy.round(decimals=1).tolist(), features.angles[0, 0].rad2deg().round().item()
    ([[20.0, 19.5]], 90.0)
    """
    return _cast_table(Endstops, detect_features(images, mask, kinds=["endstop"], **options))


def detect_blobs(images: Tensor, mask: Tensor | None = None, **options: Unpack[Options]) -> Blobs:
    """Find discs with a radius of 1 to 7 pixels.

    Args:
        images: `(B, C, H, W)`. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        options: As in `detect_features`.

    >>> import torch
    >>> axis = torch.arange(40.0) - 20
    >>> features = detect_blobs((axis.hypot(axis[:, None]) < 4.1)[None, None])
    >>> features.xy.round().tolist(), features.radii.round().tolist()
    ([[20.0, 20.0]], [4.0])
    """
    return _cast_table(Blobs, detect_features(images, mask, kinds=["blob"], **options))


def _expand_kinds(kinds: Collection[str]) -> list[str]:
    names = [kinds] if isinstance(kinds, str) else list(kinds)
    for name in names or [""]:
        check_choice(name, "each of kinds", ("junction", *KINDS))
    return [kind for name in names for kind in (JUNCTION_KINDS if name == "junction" else [name])]


def _cast_table[Table: Features](table: type[Table], features: Features) -> Table:
    return table(**vars(features))
