"""Small data, trainers and custom components that the training tests share."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from ftorch.io import collate_ranges
from ftorch.matching.proposals.indexer import Indexer
from ftorch.ops.detection.crops import DESCRIPTOR_COUNT
from ftorch.training import SceneDataModule
from tests.conftest import PLAIN_VIEW, VEHICLES

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def make_data(**options):
    defaults = {"scene": PLAIN_VIEW, "train_scenes": 4, "val_scenes": 2, "batch_size": 2}
    return SceneDataModule(VEHICLES, **(defaults | options))


def make_loader(samples, batch_size=2):
    return DataLoader(samples, batch_size, collate_fn=collate_ranges)


def make_trainer(**options):
    return pl.Trainer(**(QUIET | {"max_epochs": 1, "enable_checkpointing": False} | options))


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class ScaledIndexer(Indexer):
    def __init__(self, size, labels, views):
        super().__init__(size, labels, views)
        self.gain = nn.Parameter(torch.ones(1))

    def template_scores(self, planes, origins):
        return self.gain * super().template_scores(planes, origins)


class LinearVerifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(DESCRIPTOR_COUNT, 1)

    def forward(self, channels, descriptors):
        return self.linear(descriptors)[:, 0]


class ZeroLoss(nn.Module):
    def forward(self, predictions):
        return torch.zeros(())
