"""The LightningDataModule."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler, Subset, random_split

from ftorch.core.errors import report_error
from ftorch.geometry.mesh import Mesh
from ftorch.io import RangeBatch, RangeDataset, RangeSample, collate_ranges, open_dataset
from ftorch.io.scale import check_scale
from ftorch.synthesis import CompositeScenes, SceneConfig, Scenes, estimate_scene_config, resolve_meshes, scene_config

_STAGES = "train", "val", "test"
_HELD_OUT_FRACTION = 0.1  # of a directory's images, for validation and again for tests
_MAX_WORKER_COUNT = 16
_RUN_LENGTH = 8  # consecutive scenes of one family, so that most batches have one sensor
_LAYOUT_FIELDS = "kind", "street", "objects", "clutter", "spread", "occluded", "toppled", "stable_poses", "size_change"


class SceneDataModule(pl.LightningDataModule):
    """Synthetic scenes of meshes, or the user's own range images. No scene is in two splits.

    Args:
        meshes: Mesh files, `Mesh` objects, or names such as `"builtin:car"`.
        units: As for `ftorch.render_templates`.
        length: As for `ftorch.render_templates`.
        up: As for `ftorch.render_templates`.
        scene: A name in `ftorch.synthesis.SCENE_PRESETS`, such as `"bin"`, a YAML file or a mapping of settings,
            or a list of these to take in turn. By default, `"table"` for meshes under a meter, else `"ground"`.
        backgrounds: A directory of unlabeled frames from the user's sensor. The scenes take its intrinsics, viewpoints
            and noise, and only their layout from `scene`. Except in a bin, half of them are composited into its frames.
        train_scenes: The number of scenes in an epoch.
        val_scenes: The number of validation scenes.
        test_scenes: The number of test scenes.
        new_scenes: Whether every epoch trains on new scenes.
        folder: A range folder, BOP root or KITTI root to use in place of synthetic scenes. Fitting splits its images
            80/10/10; `validate`, `test` and `predict` on their own take all of them.
        sensor: The sensor file of `folder` or `backgrounds`, if it has no sensor.json.
        depth_units: Its units, if the sensor file does not state them.
        batch_size: Images per step and process.
        num_workers: Processes that make or read scenes. By default none on the CPU, and the spare cores beside a GPU.
        seed: Determines the scenes, and the split of `folder`.
    """

    def __init__(
        self,
        meshes: Sequence[Any] = (),
        *,
        units: str | None = None,
        length: float | None = None,
        up: str | None = None,
        scene: Any = None,
        backgrounds: str | os.PathLike | None = None,
        train_scenes: int = 512,
        val_scenes: int = 64,
        test_scenes: int = 128,
        new_scenes: bool = True,
        folder: str | os.PathLike | None = None,
        sensor: str | os.PathLike | None = None,
        depth_units: str | float | None = None,
        batch_size: int = 4,
        num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if folder and backgrounds:
            raise ValueError("backgrounds is for synthetic scenes, which folder replaces; give only one of them")
        self.meshes, self.mesh_options = meshes, {"units": units, "length": length, "up": up}
        self.scenes, self.new_scenes = scene if isinstance(scene, list) else [scene], new_scenes
        self.scene_counts = dict(zip(_STAGES, (train_scenes, val_scenes, test_scenes), strict=True))
        self.folder, self.backgrounds = folder, backgrounds
        self.read_options: dict[str, Any] = {"sensor": sensor, "depth_units": depth_units}
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self._is_split = False

    def load_meshes(self) -> list[Mesh]:
        """The meshes, read once."""
        self.meshes = resolve_meshes(self.meshes, **self.mesh_options) if self.meshes else []  # type: ignore[arg-type]
        return self.meshes

    def views(self) -> str:
        """The view preset that suits the scenes."""
        return Scenes(self.load_meshes(), self._scene_configs[0]).config.views

    def train_dataloader(self) -> DataLoader:
        self._is_split, trainer = True, self.trainer
        dataset = self._make_dataset("train")
        if self.folder:
            return self._make_loader(dataset, shuffle=True)
        get_epoch = (lambda: trainer.current_epoch) if trainer else (lambda: 0)
        sampler = _EpochSampler(self.scene_counts["train"], get_epoch, self.new_scenes, self.seed)
        return self._make_loader(dataset, sampler=sampler)

    def val_dataloader(self) -> DataLoader:
        return self._make_loader(self._make_dataset("val"))

    def test_dataloader(self) -> DataLoader:
        return self._make_loader(self._make_dataset("test"))

    def predict_dataloader(self) -> DataLoader:
        return self._make_loader(self._open_folder(truth=False) if self.folder else self._make_scenes("test"))

    @cached_property
    def _frames(self) -> RangeDataset | None:
        return open_dataset(self.backgrounds, truth=False, **self.read_options) if self.backgrounds else None

    @cached_property
    def _scene_configs(self) -> list[Any]:
        if self._frames is None:
            return self.scenes
        estimate = estimate_scene_config(self._frames)  # type: ignore[arg-type]
        configs = [_apply_layout(estimate, scene) for scene in self.scenes]
        return [config for config in configs if config.street == estimate.street] or configs

    def _make_dataset(self, stage: str) -> Dataset:
        if not self.folder:
            return self._make_scenes(stage)
        images = self._open_folder(truth=True)
        if not self._is_split and not (self.trainer and self.trainer.state.fn == "fit"):
            return images
        if len(images) < len(_STAGES):
            raise ValueError(f"{self.folder}: fitting needs at least 3 images, to train, validate and test on")
        held_out_count = max(1, round(_HELD_OUT_FRACTION * len(images)))
        counts = len(images) - 2 * held_out_count, held_out_count, held_out_count
        return random_split(images, counts, torch.Generator().manual_seed(self.seed))[_STAGES.index(stage)]

    def _open_folder(self, *, truth: bool) -> Subset:
        images = open_dataset(self.folder or "", truth=truth, **self.read_options)
        detector = getattr(self.trainer.lightning_module, "detector", None) if self.trainer else None
        return _CheckedImages(images, detector.bank.radii.cpu() if detector else None, skip_errors=not truth)

    def _make_scenes(self, stage: str) -> "SceneMixture":
        if not self.load_meshes():
            raise ValueError("there are no images: give meshes to make scenes of (--data.meshes), or --data.folder")
        options: dict[str, Any] = {
            "count": self.scene_counts[stage],
            "seed": self.seed * len(_STAGES) + _STAGES.index(stage),
        }
        parts = [Scenes(self.meshes, config, **options) for config in self._scene_configs]
        if self._frames is not None:  # a composite has its objects on a plane, so it cannot be a pile
            configs = [vars(config) for config in self._scene_configs if config.kind != "bin"]
            parts += [CompositeScenes(self.meshes, self._frames, config, **options) for config in configs]  # type: ignore[arg-type]
        return SceneMixture(parts)

    def _make_loader(self, dataset: Dataset, **options: Any) -> DataLoader:
        worker_count = self.num_workers or 0
        if self.num_workers is None and self.trainer and self.trainer.strategy.root_device.type != "cpu":
            worker_count = min(max(0, (os.cpu_count() or 1) // self.trainer.num_devices - 1), _MAX_WORKER_COUNT)
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            collate_fn=_collate_samples,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            **options,
        )


def _apply_layout(estimate: SceneConfig, scene: Any) -> SceneConfig:
    """`estimate` with the layout of `scene`, and with any other field that a mapping sets."""
    if scene is None:
        return estimate
    config, explicit = scene_config(scene), scene.keys() - {"preset"} if isinstance(scene, Mapping) else ()
    return replace(estimate, **{name: getattr(config, name) for name in (*_LAYOUT_FIELDS, *explicit)})


class _CheckedImages(Subset):
    """A directory's images. One whose scale does not fit objects of `radii` is an error.

    With `skip_errors`, a bad file is reported on stderr and gives None, so that the other files' results are kept.
    """

    def __init__(self, images: RangeDataset, radii: Tensor | None, *, skip_errors: bool) -> None:
        super().__init__(images, range(len(images)))
        self.radii, self.skip_errors = radii, skip_errors

    def __getitem__(self, index: int) -> RangeSample | None:
        try:
            return self.dataset[index] if self.radii is None else check_scale(self.dataset[index], self.radii)
        except (ValueError, OSError, ImportError) as error:
            if not self.skip_errors:
                raise
            report_error(error)
            return None

    def __getitems__(self, indices: list[int]) -> list[RangeSample | None]:
        return [self[index] for index in indices]


def _collate_samples(samples: list[RangeSample | None]) -> list[RangeBatch]:
    return collate_ranges(sample for sample in samples if sample is not None)


class SceneMixture(Dataset[RangeSample]):
    """Several families of scenes as one data set, which alternates between them."""

    def __init__(self, parts: list[Scenes]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, key: int | tuple[int, int]) -> RangeSample:
        index = key[1] if isinstance(key, tuple) else key
        return self.parts[index // _RUN_LENGTH % len(self.parts)][key]


class _EpochSampler(Sampler[tuple[int, int]]):
    """Names the epoch in each key, so that workers and resumed runs agree on it. Repeated scenes are shuffled."""

    def __init__(self, count: int, get_epoch: Callable[[], int], new_scenes: bool, seed: int) -> None:
        self.count, self.get_epoch, self.new_scenes, self.seed = count, get_epoch, new_scenes, seed

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[int, int]]:
        epoch = self.get_epoch()
        if self.new_scenes:
            return ((epoch, index) for index in range(self.count))
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(self.seed + epoch))
        return ((0, index) for index in order.tolist())
