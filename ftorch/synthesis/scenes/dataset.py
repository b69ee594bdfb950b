"""A data set of synthetic range images with exact ground truth."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ftorch.core.files import PathLike
from ftorch.geometry.mesh import Mesh
from ftorch.io.samples import MIN_VISIBLE_FRACTION, RangeSample, Target, make_target
from ftorch.synthesis.rendering.effects import SensorEffects, degrade_depth
from ftorch.synthesis.rendering.frame import DepthBuffer, Instance
from ftorch.synthesis.rendering.random_fields import Image
from ftorch.synthesis.rendering.viewport import Matrices, Viewport
from ftorch.synthesis.scenes.bins import arrange_bin
from ftorch.synthesis.scenes.builder import SceneBuilder
from ftorch.synthesis.scenes.config import SceneConfig, compute_typical_length
from ftorch.synthesis.scenes.field import arrange_field
from ftorch.synthesis.scenes.presets import scene_config
from ftorch.synthesis.scenes.rigid_body import RigidBody
from ftorch.synthesis.scenes.sampling import SceneGenerator
from ftorch.synthesis.scenes.street import arrange_street
from ftorch.synthesis.scenes.table import arrange_table
from ftorch.synthesis.vehicles import resolve_meshes

_MAX_TABLE_OBJECT_LENGTH = 1.0  # meters
_LAYOUTS = {"ground": arrange_field, "street": arrange_street, "table": arrange_table, "bin": arrange_bin}
_COMMON_EFFECTS = "noise", "quantum", "baseline", "max_range", "jitter"
_INTERMITTENT_EFFECTS = "patches", "outliers", "grazing_deg", "mixed", "dropout"
_BLOCK_MATCHING_EFFECTS = "blur", "dilation", "waviness", "edge_dropout", "bias", "ripple"
_NON_INDUSTRIAL_EFFECTS = "quantum", "jitter", "mixed", "patches", *_BLOCK_MATCHING_EFFECTS


class Scenes(Dataset[RangeSample]):
    """Random scenes of meshes among clutter, with the errors of a real sensor.

    A sample depends only on the seed, the epoch and the index. `scenes[index]` uses the epoch last given to
    `set_epoch`, and `scenes[epoch, index]` names its own. Each target lists the objects with a visible pixel:
    `names`, `labels` (indices into `meshes`), `poses` (from the mesh file's coordinates, in meters, to the sensor
    frame), `visible` (the fraction of the silhouette that is in the image and not occluded), `ignore` (whether that
    is under 0.5) and `boxes`.

    Args:
        meshes: Meshes, mesh files, or names such as `"builtin:car"`.
        config: Any argument of `scene_config`. By default, `"table"` for meshes under a meter, else `"ground"`.
        count: The number of scenes in an epoch.
        seed: Different seeds give independent scenes.
        units: The mesh files' units, as in `ftorch.io.load_mesh`.
        length: In place of `units`, each mesh's longest side in meters.
        up: The mesh files' up axis.

    >>> sample = Scenes(["builtin:tank"], "paper", count=10, seed=0)[0]
    >>> sample.depth.shape, sample.target["names"]
    (torch.Size([1, 27, 64]), ['tank'])
    """

    def __init__(
        self,
        meshes: Iterable[Mesh | PathLike],
        config: SceneConfig | Mapping[str, Any] | PathLike | None = None,
        *,
        count: int = 100,
        seed: int = 0,
        units: str | None = None,
        length: float | None = None,
        up: str | None = None,
    ) -> None:
        if count < 0 or not 0 <= seed < 2**64:
            raise ValueError(f"count and seed must not be negative, nor the seed past 64 bits: got {count} and {seed}")
        self.meshes = resolve_meshes(meshes, units=units, length=length, up=up)
        self._length = compute_typical_length(self.meshes)
        default = "table" if self._length < _MAX_TABLE_OBJECT_LENGTH else "ground"
        self.config = scene_config(default if config is None else config).fitted(self.meshes)
        self.sensor, self.count, self.seed = self.config.sensor, count, seed
        self._viewport = Viewport(self.sensor, self.config.size)
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # shared, to reach persistent workers

    def set_epoch(self, epoch: int) -> None:
        """Give every index a new scene, in the workers of a `DataLoader` too. Call it between epochs."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, key: int | tuple[int, int]) -> RangeSample:
        epoch, index = key if isinstance(key, tuple) else (int(self._epoch), key)
        index = range(self.count)[index]
        rng = SceneGenerator(np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=(index, epoch))))
        depth, target = self._generate(SceneBuilder(self._bodies, self.config, rng, length=self._length))
        to_input = torch.eye(4, dtype=torch.float64)
        return RangeSample(torch.from_numpy(depth)[None], self.sensor, to_input, f"{index:06d}.png", target)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bodies"}  # Embree does not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    @cached_property
    def _bodies(self) -> list[RigidBody]:
        return [RigidBody(mesh) for mesh in self.meshes]

    def _generate(self, builder: SceneBuilder) -> tuple[Image, Target]:
        _LAYOUTS["street" if self.config.street else self.config.kind](builder)
        buffer = DepthBuffer(self._viewport, builder.rng)
        target = self._draw(buffer, builder.build_instances(), builder.to_sensor)
        return self._degrade(buffer.get_depth(), buffer.absorption, builder.rng), target

    def _draw(self, buffer: DepthBuffer, instances: list[Instance], to_sensor: Matrices) -> Target:
        """Draw `instances` into `buffer`, and return their ground truth."""
        visibilities = buffer.draw(instances, to_sensor)
        drawn = [instances[visibility.instance_index] for visibility in visibilities]
        poses = [to_sensor @ _remove_scale(each.placement) @ self.meshes[each.label].from_file for each in drawn]
        names = [self.meshes[each.label].label for each in drawn]
        fractions = np.array([visibility.fraction for visibility in visibilities])
        return make_target(names, np.array(poses), fractions, fractions < MIN_VISIBLE_FRACTION) | {
            "labels": torch.tensor([each.label for each in drawn], dtype=torch.long),
            "boxes": torch.tensor([visibility.box for visibility in visibilities], dtype=torch.float32).view(-1, 4),
        }

    def _degrade(self, depth: Image, absorption: Image, rng: SceneGenerator) -> Image:
        return degrade_depth(depth, self.sensor, _sample_effects(self.config, rng), rng, absorption)


def _remove_scale(placement: Matrices) -> Matrices:
    """The rigid part of a placement that scales along the object's axes."""
    return placement / [*np.linalg.norm(placement[:3, :3], axis=0), 1]


def _sample_effects(config: SceneConfig, rng: SceneGenerator) -> SensorEffects:
    """Each intermittent effect takes its lowest value in two scenes of five, so that clean sensors are covered."""
    values = {name: rng.uniform(*getattr(config, name)) for name in _COMMON_EFFECTS}
    for name in _INTERMITTENT_EFFECTS:
        low, high = getattr(config, name)
        values[name] = rng.uniform(low, high) if rng.bernoulli(0.6) else low
    for name in _BLOCK_MATCHING_EFFECTS:
        low, high = getattr(config, name)
        values[name] = rng.uniform(low, high) if high else 0.0
    is_industrial = config.industrial > 0 and rng.bernoulli(config.industrial)
    if is_industrial:
        lowest = {name: getattr(config, name)[0] for name in ("noise", *_NON_INDUSTRIAL_EFFECTS)}
        values |= lowest | {"noise": lowest["noise"] + (values["noise"] - lowest["noise"]) / 4}
    near, far = config.distances
    triangulated = config.projection == "pinhole" and not is_industrial
    return SensorEffects(**values, reference=math.sqrt(near * far), triangulated=triangulated)
