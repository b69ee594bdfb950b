"""The average recall of the BOP challenge (Hodan et al., "BOP Challenge 2020 on 6D Object Localization")."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftorch.core.checks import check_shape
from ftorch.geometry.mesh import Mesh
from ftorch.geometry.poses import transform_points
from ftorch.geometry.sensors import Sensor
from ftorch.geometry.symmetries import compute_mssd
from ftorch.io.datasets.bop import ObjectModel
from ftorch.metrics.base import ColumnMetric, check_image_counts, compute_mean
from ftorch.metrics.objects import parse_prediction, parse_target
from ftorch.metrics.statistics import match_greedily
from ftorch.synthesis import RayCaster

RECALL_NAMES = ("ar_vsd", "ar_mssd", "ar_mspd")
VISIBILITY_MARGIN = 0.015

_THRESHOLDS = torch.arange(1, 11, dtype=torch.float64) / 20  # for MSSD in diameters, and for VSD and its tolerance
_MSPD_THRESHOLDS = 100 * _THRESHOLDS  # pixels
_REFERENCE_WIDTH = 640
_MIN_VISIBLE_FRACTION = 0.1
_PROBE_COUNT = 16


class BopAverageRecall(ColumnMetric):
    """BOP's average recall `ar`: the mean of `ar_vsd`, `ar_mssd` and `ar_mspd`, each averaged over its thresholds.

    A label with n targets in an image is scored by its n best detections there. VSD renders the meshes, so `ar_vsd`
    and `ar` are NaN on a machine without embreex.

    Args:
        models: Each label's model with its mesh, as `BopDataset.read_models` gives them by name.
        visibility_margin: For VSD, how far behind the measured depth a surface is still visible, in meters. The
            challenge uses 0.005 for ITODD.
        **options: Those of `torchmetrics.Metric`.

    >>> from ftorch import PinholeSensor
    >>> from ftorch.synthesis import render_depth, vehicle
    >>> mesh, sensor, poses = vehicle("car"), PinholeSensor(fx=100, fy=100, cx=31.5, cy=31.5), torch.eye(4)[None]
    >>> poses[0, 2, 3] = 10
    >>> metric = BopAverageRecall({0: ObjectModel(torch.tensor(mesh.vertices), diameter=5.0, mesh=mesh)})
    >>> exact = {"labels": torch.tensor([0]), "scores": torch.tensor([0.9]), "poses": poses}
    >>> metric.update([exact], [exact], render_depth([mesh], poses, sensor, (64, 64))[None], sensor)
    >>> metric.compute()["ar"].item()
    1.0
    """

    higher_is_better = True

    def __init__(
        self, models: Mapping[int, ObjectModel], *, visibility_margin: float = VISIBILITY_MARGIN, **options: Any
    ) -> None:
        super().__init__(RECALL_NAMES, **options)
        self.models, self.visibility_margin = models, visibility_margin

    def update(
        self, predictions: Sequence[dict[str, Tensor]], targets: Sequence[dict[str, Any]], depth: Tensor, sensor: Sensor
    ) -> None:
        """Add a batch.

        Args:
            predictions: For each image, `labels` `(N,)`, `scores` `(N,)` and `poses` `(N, 4, 4)` in the sensor's frame.
            targets: For each image, `labels` and `poses`. Objects with `ignore` or `visible` < 0.1 are no targets.
            depth: `(B, 1, H, W)` the measured depth in meters.
            sensor: The camera.
        """
        check_image_counts(predictions, targets)
        check_shape(depth, "depth", f"{len(targets)} 1 H W")
        for prediction, target, image in zip(predictions, targets, depth, strict=True):
            self._append_columns(
                compute_recalls(prediction, target, image, sensor, self.models, self.visibility_margin)
            )

    def compute(self) -> dict[str, Tensor]:
        return summarize_recalls(self._get_columns(RECALL_NAMES))


def compute_recalls(
    prediction: Mapping[str, Tensor],
    target: Mapping[str, Any],
    depth: Tensor,
    sensor: Sensor,
    models: Mapping[int, ObjectModel],
    visibility_margin: float = VISIBILITY_MARGIN,
) -> dict[str, Tensor]:
    """For each error and each target of a `(1, H, W)` image, the fraction of thresholds at which it is detected."""
    (detections, _), (truth, visible) = parse_prediction(prediction), parse_target(target)
    is_target = (visible >= _MIN_VISIBLE_FRACTION) & ~torch.as_tensor(target.get("ignore", False)).cpu().bool()
    truth, depth = truth.select_rows(is_target), depth[0].detach().cpu().double()
    recalls = {name: torch.zeros(len(truth.labels), dtype=torch.float64) for name in RECALL_NAMES}
    for label in models.keys() & truth.labels.tolist():
        model, columns = models[label], truth.labels == label
        references = truth.poses[columns]
        poses = detections.poses[detections.match_labels(truth)[:, columns].any(1)][: len(references)]
        if not len(poses):
            continue
        pixel_scale = depth.shape[1] / _REFERENCE_WIDTH
        for name, compute_error, thresholds in (
            ("ar_mssd", compute_mssd, _THRESHOLDS * model.diameter),
            ("ar_mspd", partial(compute_mspd, sensor=sensor), _MSPD_THRESHOLDS * pixel_scale),
        ):
            errors = _compute_pairwise_errors(compute_error, poses, references, model, max_error=thresholds[-1].item())
            recalls[name][columns] = match_greedily(errors, thresholds).any(-2).double().mean(0)
        if find_spec("embreex"):
            errors = compute_vsd(poses, references, model, depth, sensor, visibility_margin=visibility_margin)
            recalls["ar_vsd"][columns] = match_greedily(errors, _THRESHOLDS[:, None]).any(-2).double().mean((0, 1))
        else:
            recalls["ar_vsd"][columns] = math.nan
    return recalls


def summarize_recalls(recalls: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Average the results of `compute_recalls` over the targets."""
    means = {name: compute_mean(column) for name, column in recalls.items()}
    return {"ar": torch.stack(list(means.values())).mean(), **means}


def compute_mspd(poses: Tensor, references: Tensor, points: Tensor, symmetries: Tensor, *, sensor: Sensor) -> Tensor:
    """Compute the maximum symmetry-aware projection distance in pixels. The arguments are those of `compute_mssd`."""
    (x, y, _), (true_x, true_y, _) = (
        sensor.project(transform_points(transforms, points))
        for transforms in (poses[..., None, :, :], references[..., None, :, :] @ symmetries)
    )
    return (x - true_x).hypot(y - true_y).nan_to_num(math.inf).amax(-1).amin(-1)


def compute_vsd(
    poses: Tensor, references: Tensor, model: ObjectModel, depth: Tensor, sensor: Sensor, *, visibility_margin: float
) -> Tensor:
    """Compute the visible surface discrepancy: the fraction of the pixels visible under either pose that disagree.

    Args:
        poses: `(D, 4, 4)` estimated poses.
        references: `(T, 4, 4)` true poses.
        model: The object.
        depth: `(H, W)` the measured depth. A surface is visible where there is no return.
        sensor: The camera.
        visibility_margin: How far behind the measured surface an object is still visible, in meters.

    Returns:
        `(10, D, T)` errors, for tolerances of 0.05 to 0.5 diameter.
    """
    render = partial(_render_object, mesh=_get_mesh(model), depth=depth, sensor=sensor, margin=visibility_margin)
    estimates = [render(pose) for pose in poses]
    errors = torch.ones(len(_THRESHOLDS), len(poses), len(references), dtype=torch.float64)
    for column, reference in enumerate(map(render, references)):
        true_distances = depth.new_full([depth.numel()], math.nan)
        true_distances[reference.pixels] = reference.distances.where(reference.is_visible, math.nan)
        for row, estimate in enumerate(estimates):
            differences = (true_distances[estimate.pixels] - estimate.distances).abs() / model.diameter
            union_size = reference.is_visible.sum() + (estimate.is_visible & differences.isnan()).sum()
            errors[:, row, column] = 1 - (differences < _THRESHOLDS[:, None]).sum(1) / union_size.clamp(min=1).double()
    return errors


class _Rendering(NamedTuple):
    """The flat indices of the pixels that an object covers, its distances from the camera, and where it is visible."""

    pixels: Tensor
    distances: Tensor
    is_visible: Tensor


def _render_object(pose: Tensor, *, mesh: Mesh, depth: Tensor, sensor: Sensor, margin: float) -> _Rendering:
    rays, lengths = _get_unit_rays(sensor, depth.shape)
    to_object = torch.from_numpy(mesh.from_file) @ pose.inverse()
    origin, center = to_object[:3, 3], to_object.inverse()[:3, 3]
    pixels = (center.square().sum() - (rays @ center).square() <= mesh.radius**2).nonzero()[:, 0]  # bounding sphere
    distances = _get_ray_caster(mesh).distances(origin, rays[pixels] @ to_object[:3, :3].T).double()
    pixels, distances = pixels[distances.isfinite()], distances[distances.isfinite()]
    measured = depth.flatten()[pixels] * lengths[pixels]
    return _Rendering(pixels, distances, ~((measured > 0) & (distances - measured > margin)))


def _compute_pairwise_errors(
    compute_error: Callable[..., Tensor], poses: Tensor, references: Tensor, model: ObjectModel, *, max_error: float
) -> Tensor:
    """`(D, T)` errors, infinite above `max_error`. A few points give lower bounds that rule out most symmetries."""
    points, symmetries = _get_hull_points(_get_mesh(model)), model.symmetries.double()
    probes = points[:: max(1, len(points) // _PROBE_COUNT)]
    errors = poses.new_full((len(poses), len(references)), math.inf)
    for row, pose in enumerate(poses):
        lower_bounds = compute_error(pose, references[:, None], probes, symmetries[:, None])
        for column in (lower_bounds.amin(1) < max_error).nonzero()[:, 0]:
            bounds, compute_exact = lower_bounds[column], partial(compute_error, pose, references[column], points)
            upper_bound = compute_exact(symmetries[bounds.argmin()][None])
            errors[row, column] = compute_exact(symmetries[bounds <= upper_bound.maximum(bounds.min())])
    return errors


def _get_mesh(model: ObjectModel) -> Mesh:
    if model.mesh is None:
        raise ValueError("BOP's errors need the model's mesh")
    return model.mesh


@lru_cache(maxsize=64)
def _get_hull_points(mesh: Mesh) -> Tensor:
    """The vertices of the convex hull in the mesh file's coordinates. The maximum displacement is at one of them."""
    from scipy.spatial import ConvexHull

    vertices = mesh.vertices[ConvexHull(mesh.vertices, qhull_options="QJ").vertices]  # QJ accepts a flat mesh
    return transform_points(torch.from_numpy(mesh.from_file).inverse(), torch.from_numpy(vertices).double())


@lru_cache(maxsize=64)
def _get_ray_caster(mesh: Mesh) -> RayCaster:
    """Cached outside the metric, since a caster cannot be pickled."""
    return RayCaster(mesh)


@lru_cache(maxsize=1)
def _get_unit_rays(sensor: Sensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Each pixel's unit ray, and the factor from its depth to its distance."""
    rays = sensor.ray_grid(size).reshape(-1, 3).double()
    lengths = rays.norm(dim=1)
    return rays / lengths[:, None], lengths
