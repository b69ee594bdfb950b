"""The LightningDataModule of the shipped verifier."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler, WeightedRandomSampler
from tqdm import tqdm

from ftorch.core.files import atomic_write
from ftorch.training.verifier.mining import mine_task

_VALIDATION_PERIOD = 9  # one task in this many is held out, shapes and all


class VerifierDataModule(pl.LightningDataModule):
    """Examples that are mined as training goes, with the evidence scorers that it has learned so far.

    Args:
        task_counts: The number of basic tasks in each epoch; the last holds for later epochs.
        extra_tasks: For other variants of `Task`, the `[start, stop)` of their indices, which must not overlap.
        extra_weight: How many times as often an example of those is sampled as a basic one.
        cache_directory: Where each task's examples are kept, about 12 MB each. Empty it after changing `seed`.
        batch_size: Crops per step.
        num_workers: Processes that mine.
        seed: Determines the shapes and the scenes.
    """

    def __init__(
        self,
        task_counts: list[int],
        *,
        cache_directory: str,
        extra_tasks: dict[str, list[int]] | None = None,
        extra_weight: float = 1.0,
        batch_size: int = 128,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.task_counts, self.cache_directory = task_counts, Path(cache_directory)
        self.extra_tasks, self.extra_weight = extra_tasks or {}, extra_weight
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self._task_count, self._splits = 0, dict[bool, _Examples]()

    def train_dataloader(self) -> DataLoader:
        examples = self._load_examples(is_validation=False)
        weights = torch.where(examples.columns["is_extra"], self.extra_weight, 1.0)
        sampler = WeightedRandomSampler(weights, len(examples), replacement=bool(self.extra_tasks))  # type: ignore[arg-type]
        return DataLoader(examples, None, sampler=BatchSampler(sampler, self.batch_size, drop_last=False))

    def val_dataloader(self) -> DataLoader:
        examples = self._load_examples(is_validation=True)
        return DataLoader(examples, None, sampler=BatchSampler(SequentialSampler(examples), 512, drop_last=False))

    def _load_examples(self, *, is_validation: bool) -> "_Examples":
        if self.trainer is None:
            raise RuntimeError("mining needs the trainer's evidence scorers")
        count = self.task_counts[min(self.trainer.current_epoch, len(self.task_counts) - 1)]
        if count != self._task_count:
            scorers = self.trainer.lightning_module.get_submodule("scorers").children()
            weights = [{name: value.cpu() for name, value in scorer.state_dict().items()} for scorer in scorers]
            ranges = {"basic": [0, count], **self.extra_tasks}
            keys = [(index, variant) for variant, bounds in ranges.items() for index in range(*bounds)]
            tasks = _Tasks(keys, self.seed, weights, self.cache_directory)
            # A generator of its own leaves the order of training independent of mining.
            loader = DataLoader(tasks, None, num_workers=self.num_workers, generator=torch.Generator())
            mined = [torch.load(path, weights_only=True, mmap=True) for path in tqdm(loader, "Mining", disable=None)]
            self._task_count, self._splits = count, {}
            for split in (False, True):
                parts = [
                    task | {"is_extra": torch.full_like(task["is_seeded"], variant != "basic")}
                    for (index, variant), task in zip(keys, mined, strict=True)
                    if (index % _VALIDATION_PERIOD == 1) == split
                ]
                self._splits[split] = _Examples(
                    {name: torch.cat([part[name] for part in parts]) for name in parts[0]},
                    max_pair_count=0 if split else self.batch_size // 4,
                )
        return self._splits[is_validation]


class _Tasks(Dataset[str]):
    """The file of each task's examples, which is written on first access."""

    def __init__(
        self, keys: list[tuple[int, str]], seed: int, scorer_weights: Sequence[Mapping[str, Tensor]], directory: Path
    ) -> None:
        self.keys, self.seed, self.scorer_weights, self.directory = keys, seed, scorer_weights, directory

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> str:
        index, variant = self.keys[position]
        path = self.directory / f"{variant}_{index:05d}.pt"
        if not path.exists():
            examples = mine_task(index, variant, self.seed, self.scorer_weights)
            with atomic_write(path) as file:
                torch.save(examples, file)
        return str(path)


class _Examples(Dataset[dict[str, Tensor]]):
    """Columns of examples, indexed by a whole batch at once."""

    def __init__(self, columns: dict[str, Tensor], max_pair_count: int) -> None:
        self.columns, self.max_pair_count = columns, max_pair_count

    def __len__(self) -> int:
        return len(self.columns["targets"])

    def __getitem__(self, rows: list[int]) -> dict[str, Tensor]:
        """The rows, followed by the better partners of the first few that have one. `worse_rows` indexes those few."""
        indices = torch.tensor(rows)
        offsets = self.columns["better_offsets"][indices]
        worse_rows = offsets.nonzero()[: self.max_pair_count, 0]
        indices = torch.cat([indices, (indices + offsets)[worse_rows]])
        return {name: column[indices] for name, column in self.columns.items()} | {"worse_rows": worse_rows}
