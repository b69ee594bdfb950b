import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import ftorch
from ftorch.cli.main import main
from ftorch.training import IndexerModule, SceneDataModule
from tests.conftest import PLAIN_VIEW, VEHICLES
from tests.training.fixtures import QUIET, make_data

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")
ONE_STEP = [
    "--trainer.max_epochs=1",
    "--trainer.limit_train_batches=1",
    "--trainer.limit_val_batches=0",
    "--data.batch_size=1",
]


@pytest.fixture(scope="module")
def trained(bank, tmp_path_factory):
    directory, module = tmp_path_factory.mktemp("run"), IndexerModule(bank)
    trainer = pl.Trainer(max_epochs=1, default_root_dir=directory, **QUIET)
    trainer.fit(module, datamodule=make_data())
    return module, trainer.checkpoint_callback.best_model_path, trainer.callback_metrics


def test_training_lowers_the_loss_and_changes_every_part(bank):
    module, data = IndexerModule(bank), make_data(new_scenes=False)
    before = module.to_detector().state_dict()
    trainer = pl.Trainer(max_epochs=2, limit_val_batches=0, enable_checkpointing=False, **QUIET)
    loader = torch.utils.data.DataLoader(data.train_dataloader().dataset, 4, collate_fn=ftorch.io.collate_ranges)
    initial = pl.Trainer(**QUIET).validate(module, loader, verbose=False)[0]
    trainer.fit(module, datamodule=data)
    assert pl.Trainer(**QUIET).validate(module, loader, verbose=False)[0]["val/loss"] < initial["val/loss"]
    assert all(not torch.equal(value, before[name]) for name, value in module.detector.named_parameters())


def test_logs_its_metrics(trained):
    assert {f"val/{name}" for name in ("recall_at_25", "window_recall", "rms_error", "ap", "top1")} <= set(trained[2])


def test_checkpoint_and_model_file_hold_the_same_detector(trained):
    module, checkpoint, _ = trained
    module.to_detector().save("model.pt")
    expected = module.detector.state_dict()
    torch.testing.assert_close(ftorch.RangeDetector.load("model.pt").state_dict(), expected, rtol=0, atol=0)
    loaded = IndexerModule.load_from_checkpoint(checkpoint, weights_only=True)
    torch.testing.assert_close(loaded.detector.state_dict(), expected, rtol=0, atol=0)


def test_a_corrupt_checkpoint_is_refused(trained):
    contents = bytearray(Path(trained[1]).read_bytes())
    contents[contents.index(trained[0].detector.verifier.network.stem.bias.detach().numpy().tobytes())] ^= 1
    Path("corrupt.ckpt").write_bytes(contents)
    with pytest.raises(ValueError, match=r"corrupt\.ckpt: damaged"):
        IndexerModule.load_from_checkpoint("corrupt.ckpt")


def test_a_resumed_run_ends_where_an_uninterrupted_one_does(bank):
    class Interrupt(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                raise KeyboardInterrupt

    uninterrupted, resumed = IndexerModule(bank), IndexerModule()
    options = {"max_epochs": 2, "limit_val_batches": 0, **QUIET}
    pl.Trainer(enable_checkpointing=False, **options).fit(uninterrupted, datamodule=make_data())
    interrupted = pl.Trainer(callbacks=[Interrupt()], **options)
    with pytest.raises(SystemExit):
        interrupted.fit(IndexerModule(bank), datamodule=make_data())
    pl.Trainer(**options).fit(
        resumed, datamodule=make_data(), ckpt_path=interrupted.checkpoint_callback.best_model_path
    )
    torch.testing.assert_close(resumed.detector.state_dict(), uninterrupted.detector.state_dict())


def test_a_checkpoint_of_another_bank_is_refused(trained):
    other = IndexerModule(ftorch.render_templates(["builtin:van"], views="ground"))
    with pytest.raises(ValueError, match=r"does not fit this bank.*truck"):
        pl.Trainer(**QUIET).validate(other, datamodule=make_data(), ckpt_path=trained[1])


def test_mixed_precision_and_scenes_without_objects(bank):
    module = IndexerModule(bank)
    data = SceneDataModule(VEHICLES, scene=[PLAIN_VIEW, PLAIN_VIEW | {"objects": 0}], train_scenes=12, val_scenes=1)
    trainer = pl.Trainer(max_epochs=1, precision="bf16-mixed", enable_checkpointing=False, **QUIET)
    trainer.fit(module, datamodule=data)
    assert trainer.callback_metrics["val/ap"] == 1
    assert all(weights.isfinite().all() for weights in module.parameters())


def test_splits_share_no_scene():
    data = make_data()
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert len({float(next(iter(loader))[0].depth.nansum()) for loader in loaders}) == 3


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("smoke", []),
        (
            "configs/vehicles.yaml",
            ["--data.meshes=[builtin:car]", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."],
        ),
        ("tabletop", ["--data.meshes=[builtin:car]", "--model.views=ground"]),
        (
            "bin",
            [
                "--data.meshes=[builtin:car]",
                "--model.views=ground",
                "--data.scene={preset: bin, objects: 2, size: [96, 128]}",
            ],
        ),
        ("paper", ["--data.meshes=[builtin:tank]"]),
        ("paper_wide", ["--data.meshes=[builtin:tank]", "--model.hidden_unit_count=16"]),
    ],
)
def test_shipped_configs(config, options, scenes):
    assert main(["fit", "--config", config, *ONE_STEP, *options, "-o", "model.pt"]) == 0
    detector = ftorch.RangeDetector.load("model.pt", method="paper", min_score=0)
    assert detector.describe()["paper_networks" if config.startswith("paper") else "trained"]
    assert len(detector(scenes[0].depth[None], scenes[0].sensor)) == 25


@pytest.mark.parametrize("has_truth", [True, False])
def test_fine_tuning_on_a_directory(trained, scene_folder, has_truth):
    shutil.copytree(scene_folder, "own", ignore=None if has_truth else shutil.ignore_patterns("truth.jsonl"))
    assert main(["fit", "--config=finetune", f"--model.start_from={trained[1]}", "--data.folder=own", *ONE_STEP]) == 0
    old, new = trained[0].detector, ftorch.RangeDetector.load("finetuned.pt")
    assert not torch.equal(
        new.proposer.templates.indexers[0].template_decoder, old.proposer.templates.indexers[0].template_decoder
    )
    assert torch.equal(new.verifier.network.stem.weight, old.verifier.network.stem.weight) != has_truth


def test_truth_that_names_no_object_is_refused(model_file, scene_folder, capsys):
    truth = Path(shutil.copytree(scene_folder, "own"), "truth.jsonl")
    truth.write_text(truth.read_text().replace("tank", "M60").replace("truck", "M35"))
    assert main(["fit", "--config=finetune", f"--model.start_from={model_file}", "--data.folder=own"]) == 1
    assert "M35, M60, but the model's labels are truck, tank" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(encoding, capsys):
    Path("own.yaml").write_text("# Réglages\ndata:\n  train_scenes: 77\n", encoding, newline="\r\n")
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", "own.yaml", "--print_config"])
    assert "train_scenes: 77" in capsys.readouterr().out


def test_fine_tuning_with_a_new_mesh(model_file):
    meshes = f"--data.meshes=[builtin:van, {', '.join(VEHICLES)}]"
    assert main(["fit", "--config=finetune", f"--model.start_from={model_file}", meshes, *ONE_STEP]) == 0
    assert ftorch.RangeDetector.load("finetuned.pt").names == ("van", "truck", "tank")


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["fit"], "--data.meshes"), (["fit", "--config", "absent"], "paper_wide, smoke, tabletop")]
)
def test_bad_commands_say_what_to_do(arguments, cause, capsys):
    assert main(arguments) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_predict_skips_a_corrupt_file(model_file, scene_folder, capsys):
    (shutil.copytree(scene_folder, scene_folder.parent / "corrupt") / "000003.png").write_bytes(b"")
    arguments = (
        f"--model.start_from={model_file}",
        f"--data.folder={scene_folder.parent / 'corrupt'}",
        "--data.batch_size=1",
    )
    assert main(["predict", *arguments]) == 1
    output = capsys.readouterr()
    assert "000003.png" in output.err
    assert len([json.loads(line) for line in output.out.splitlines()]) == 6


def test_two_processes_agree_with_one(trained, scene_folder, tmp_path):
    script = tmp_path / "run.py"
    script.write_text(
        f"""
import json, pathlib, pytorch_lightning as pl
from ftorch.training import *
writer = DetectionWriter("detections.jsonl")
callbacks = [writer, BestWeights()]
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=callbacks, **{QUIET})
module, data = IndexerModule(start_from={trained[1]!r}), SceneDataModule(folder={str(scene_folder)!r}, batch_size=3)
scores = trainer.test(module, data, verbose=False)[0]
trainer.predict(module, data)
trainer.fit(module, data)
weights = sum(float(part.detach().sum()) for part in module.parameters())
pathlib.Path(f"{{trainer.global_rank}}.json").write_text(json.dumps([scores, weights]))
trainer.strategy.barrier()
"""
    )
    subprocess.run([sys.executable, script], check=True, timeout=240)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    single_process = pl.Trainer(**QUIET).test(trained[0], SceneDataModule(folder=scene_folder), verbose=False)[0]
    assert first == second
    assert first[0] == pytest.approx(single_process, rel=1e-5)
    images = [json.loads(line)["image"] for line in (tmp_path / "detections.jsonl").read_text().splitlines()]
    assert images == sorted(str(path) for path in scene_folder.glob("*.png"))


def test_ctrl_c_has_its_own_exit_code(tmp_path, monkeypatch):
    def interrupt(self, batches, index):
        raise KeyboardInterrupt

    monkeypatch.setattr(IndexerModule, "training_step", interrupt)
    assert main(["fit", "--config", "smoke", "-o", "model.pt"]) == 130
    assert not (tmp_path / "model.pt").exists()
