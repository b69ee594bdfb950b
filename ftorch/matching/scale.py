"""Detection of images and meshes whose stated units cannot both be right."""

from torch import Tensor

from ftorch.geometry.sensors import Sensor, mark_missing

_SAMPLE_COUNT = 4096


def find_scale_mismatches(depth: Tensor, sensor: Sensor, radii: Tensor) -> list[str | None]:
    """For each of `(B, 1, H, W)` images, why objects of these `(L,)` radii cannot be in it; None if they can."""
    values = mark_missing(depth.flatten(1)[:, :: depth.shape[2] * depth.shape[3] // _SAMPLE_COUNT | 1].float())
    if not values.numel():
        return [None] * len(depth)
    smallest, largest = (float(radius) for radius in radii.aminmax())
    limits = values.nanquantile(values.new_tensor([0.02, 0.98]), dim=1).T.tolist()
    return [
        f"the image lies {near:.3g} to {far:.3g} m away, where objects up to {2 * largest:.3g} m across "
        f"{'do not fit' if far < smallest else 'are at most two pixels'}; "
        "check the image's units (--depth-units) and the meshes' (--units)"
        if far < smallest or largest < near * min(sensor.pixel_angles)
        else None
        for near, far in limits
    ]
