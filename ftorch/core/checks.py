"""Argument checks. Each raises an error that names the argument and the expected value."""

from collections.abc import Collection

from torch import Tensor

from ftorch.core.limits import check_limit


def check_shape(tensor: Tensor, name: str, shape: str) -> None:
    """Require a tensor whose shape fits a pattern such as `"B 1 H W"`: numbers must match, and names are free."""
    sizes = shape.split()
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of shape ({', '.join(sizes)}), not {type(tensor).__name__}")
    if tensor.ndim != len(sizes) or any(s.isdigit() and int(s) != n for s, n in zip(sizes, tensor.shape, strict=True)):
        raise ValueError(f"{name} must have shape ({', '.join(sizes)}), not {tuple(tensor.shape)}")


def check_images(images: Tensor, name: str = "images", *, channels: int | None = None) -> None:
    """Require a `(B, C, H, W)` batch within the limit on pixels."""
    check_shape(images, name, f"B {channels or 'C'} H W")
    check_limit(images.shape[2] * images.shape[3], "pixels", name)


def check_choice(value: object, name: str, choices: Collection[object]) -> None:
    """Require `value` to be one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
