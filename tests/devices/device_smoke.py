"""Compares the commands, training and the ops on the fake device with the CPU. test_fake_device.py runs this script."""

import io
import json
import sys
from contextlib import redirect_stdout
from unittest import mock

import cv2
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_flatten

import ftorch
from ftorch.cli.main import main
from ftorch.training import IndexerModule, SceneDataModule
from tests.devices.fake_device import FAKE_DEVICE, FakeDeviceMode

MODEL, SCENES = sys.argv[1:]
COMMANDS = [
    ["detect", SCENES, "--model", MODEL],
    ["detect", SCENES, "--model", MODEL, "--method", "paper", "--min-score", "0"],
    ["features", "photo.png", "--decompose", "decomposition", "--scales", "1", "2"],
    ["locate", "photo.png", "--reference", "photo.png", "--scale", "1", "1", "--min-score", "-99"],
    ["pursue", "photo.png", "crop.png", "--steps", "2"],
    ["pursue", "photo.png", "crop.png", "--steps", "1", "--offset"],
    ["pursue", "photo.png", "crop.png", "--steps", "2", "--p", "2", "--mode", "additive"],
    ["shapes", "photo.png", "--model", MODEL, "--size", "24", "30", "--top", "1", "--modes", "modes"],
]


class FakeAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def run_command(arguments, device):
    """The command's JSON Lines output."""
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as output:
        assert main([*arguments, "--device", str(device)]) == 0, arguments
    return [json.loads(line) for line in output.buffer.getvalue().splitlines()]


def compare_commands(photo):
    cv2.imwrite("photo.png", (photo * 255).byte().numpy())
    cv2.imwrite("crop.png", (photo[8:18, 5:14] * 255).byte().numpy())
    cases = [(arguments, ["--overlay", f"overlays_{index}"]) for index, arguments in enumerate(COMMANDS)]
    for arguments, overlay_option in [*cases, (["evaluate", SCENES, "--model", MODEL, "--json"], [])]:
        expected, expected_structure = tree_flatten(run_command(arguments, "cpu"))
        actual, actual_structure = tree_flatten(run_command(arguments + overlay_option, FAKE_DEVICE))
        assert expected, arguments
        assert actual_structure == expected_structure, arguments
        # Commands round pixel coordinates to two decimals.
        differences = [(a, b) for a, b in zip(actual, expected, strict=True) if a != pytest.approx(b, abs=0.011)]
        assert not differences, (arguments, differences)


def run_training_step(method, device):
    """The loss of one step, and the norm of its gradient."""
    gradient_norms = []

    def record_gradient_norm(trainer, module, optimizer):
        gradients = [parameter.grad.cpu() for parameter in module.parameters() if parameter.grad is not None]
        gradient_norms.append(torch.nn.utils.get_total_norm(gradients).item())

    torch.manual_seed(0)
    trainer = pl.Trainer(
        strategy=SingleDeviceStrategy(device, FakeAccelerator()),
        fast_dev_run=True,
        callbacks=pl.callbacks.LambdaCallback(on_before_optimizer_step=record_gradient_norm),
    )
    data = SceneDataModule(folder=SCENES, batch_size=2, num_workers=0)
    trainer.fit(IndexerModule(start_from=MODEL, method=method), datamodule=data)
    return trainer.callback_metrics["train/loss"].item(), *gradient_norms


def compare_training():
    for method in ("default", "paper"):
        expected = run_training_step(method, "cpu")
        assert expected[1] > 0, method
        assert (actual := run_training_step(method, FAKE_DEVICE)) == pytest.approx(expected, rel=1e-3), (
            actual,
            expected,
        )


def compare_ops(photo):
    image, patches, masks = photo[None, None], photo.view(-1, 4, 6)[:5], photo.view(-1, 4, 6)[5:9]
    calls = [
        lambda device: ftorch.ops.best_matches(image.to(device), masks.to(device) > 0.3, step=0.1),
        lambda device: ftorch.ops.lp_fit(patches.to(device), masks.to(device)),
        lambda device: tuple(ftorch.ops.partition(photo.to(device), 3, circular=True)),
        lambda device: ftorch.lp_loss(patches.to(device), masks.to(device)),
        lambda device: ftorch.junction_energy(image.to(device)),
        lambda device: ftorch.describe_junctions(image.to(device), torch.tensor([[[10.0, 12]]]).to(device)).xy,
    ]
    for call in calls:
        torch.testing.assert_close(call(FAKE_DEVICE), call("cpu"), check_device=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    photo = 0.2 + 0.05 * torch.rand(40, 48)
    photo[12:28, 10:36] += 0.5
    # A GPU older than Ampere takes the CUDA branches, but launches no Triton kernel.
    with FakeDeviceMode(), mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)) as get_capability:
        with pytest.raises(RuntimeError, match="two devices"):
            photo.to(FAKE_DEVICE) + photo
        compare_commands(photo)
        compare_training()
        compare_ops(photo)
    assert get_capability.called, "no CUDA branch was taken"
