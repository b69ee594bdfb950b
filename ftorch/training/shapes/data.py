"""The shape verifier's examples, cached on disk."""

from pathlib import Path

import pytorch_lightning as pl
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset
from tqdm import tqdm

from ftorch.core.files import load_model, save_model
from ftorch.training.shapes.mining import Examples, concatenate_examples, mine_examples


class ShapeVerifierDataModule(pl.LightningDataModule):
    """Generates meshes and scenes, searches them, and caches the hypotheses of each mesh in a file.

    Args:
        cache_directory: Where the examples are kept. Delete it after a change to the search or the scenes.
        train_meshes, val_meshes: The numbers of procedural meshes. No mesh is in both sets.
        scenes_per_mesh: The images of each mesh.
        seed: Determines all meshes and scenes.
        batch_size: Hypotheses in a batch.
    """

    def __init__(
        self,
        cache_directory: str = "out/shape_verifier",
        train_meshes: int = 35,
        val_meshes: int = 7,
        scenes_per_mesh: int = 32,
        seed: int = 0,
        batch_size: int = 256,
    ) -> None:
        super().__init__()
        self.scenes_per_mesh, self.seed, self.batch_size = scenes_per_mesh, seed, batch_size
        names = (f"seed{seed}_scenes{scenes_per_mesh}_mesh{index}.pt" for index in range(val_meshes + train_meshes))
        self.paths, self.val_meshes = [Path(cache_directory, name) for name in names], val_meshes

    def prepare_data(self) -> None:
        for index, path in enumerate(tqdm(self.paths, "Searching scenes", unit="mesh", disable=None)):
            if not path.exists():
                examples = mine_examples(index, scene_count=self.scenes_per_mesh, seed=self.seed)
                save_model(path, examples=examples._asdict())

    def train_dataloader(self) -> DataLoader:
        return self._make_loader(self.paths[self.val_meshes :], shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._make_loader(self.paths[: self.val_meshes], shuffle=False)

    def _make_loader(self, paths: list[Path], *, shuffle: bool) -> DataLoader:
        dataset = TensorDataset(*concatenate_examples([Examples(**load_model(path)["examples"]) for path in paths]))
        sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
        # Indexing the tensors with a whole batch is many times faster than collating rows.
        return DataLoader(dataset, batch_size=None, sampler=BatchSampler(sampler, self.batch_size, drop_last=False))
