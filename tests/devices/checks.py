"""One check of `python -m tests.devices`, in a process of its own. Its last line of output is its result, as JSON."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

import ftorch
from ftorch.ops import use_backend
from tests.devices.comparison import are_identical, compare_results
from tests.devices.pipelines import PIPELINES, VEHICLES, has_datasets
from tests.kernels.harness import get_kernel_names, trace_launches

TRAINING_STEP_COUNT = 50


def check_pipeline(name, device, data_directory):
    """Compare a pipeline on `device` with the CPU, and with itself over four calls."""
    pipeline = PIPELINES[name](data_directory)
    expected = pipeline.module(pipeline.images, *pipeline.arguments)
    module, images = pipeline.module.to(device), pipeline.images.to(device)

    def run():
        return module(images, *pipeline.arguments)

    with trace_launches() as launches:
        actual, first_seconds = _time_call(run, device)
    repeats = [_time_call(run, device) for _ in range(3)]
    is_deterministic = all(are_identical(result, actual) for result, _ in repeats)
    comparisons, kernel_names = compare_results(actual, expected), sorted(get_kernel_names(launches))
    print("Kernels:", *kernel_names)
    print(f"{device} against the CPU:", *comparisons, sep="\n  ")
    print("The last call against the first:", *compare_results(repeats[-1][0], actual), sep="\n  ")
    is_equal = all(
        item.total_count and item.mismatch_fraction <= pipeline.max_mismatch_fraction for item in comparisons
    )
    if not is_equal:  # tells a kernel's fault from a difference in PyTorch's own operators
        with use_backend("torch"):
            print(f"{device} without kernels against the CPU:", *compare_results(run(), expected), sep="\n  ")
    worst = max(comparisons, key=lambda item: item.mismatch_fraction)
    return {
        "passed": is_equal and is_deterministic and (device.type != "cuda" or bool(kernel_names)),
        "first_seconds": first_seconds,
        "warm_seconds": min(seconds for _, seconds in repeats),
        "deterministic": is_deterministic,
        "details": f"{pipeline.source}, batch {len(images)}: {worst.mismatch_count}/{worst.total_count} {worst.name} "
        f"differ from the CPU; {len(kernel_names)} kernels",
    }


def check_command(name, device, data_directory):
    """Run `ftorch detect` in two new processes, the first with an empty kernel cache, and score the model."""
    if has_datasets(data_directory, "bop/driller"):
        source, dataset = "bop/driller", data_directory / "bop/driller"
        bank = ftorch.render_templates(sorted(dataset.glob("models/*.ply")), units="mm", views="table")
    else:
        source, dataset, bank = "synthetic", Path("scenes"), ftorch.render_templates(VEHICLES, views="ground")
        scenes = ftorch.synthesis.Scenes(VEHICLES, {"preset": "paper", "size": (40, 80)}, count=7, seed=5)
        ftorch.io.write_range_folder(dataset, (scenes[index] for index in range(len(scenes))))
    ftorch.RangeDetector(bank).save("model.pt")

    def run(*words):
        command = [sys.executable, "-m", "ftorch", *words, dataset, "--model", "model.pt", "--device", str(device)]
        return subprocess.check_output(command, text=True)

    (first, first_seconds), (second, warm_seconds) = (_time_call(lambda: run(name), device) for _ in range(2))
    scores = json.loads(run("evaluate", "--json"))
    print(first, scores, sep="")
    return {
        "passed": first == second != "" and scores["ap"] > 0.9,
        "first_seconds": first_seconds,
        "warm_seconds": warm_seconds,
        "deterministic": first == second,
        "details": f"{source}: {len(first.splitlines())} detections, AP {scores['ap']}, recall {scores['recall']}",
    }


def check_training(precision, device, data_directory):
    """Train in one precision, and require finite losses and finite, changed weights."""
    import pytorch_lightning as pl

    from ftorch.training import IndexerModule, SceneDataModule

    losses, end_times = [], []

    class StepRecorder(pl.Callback):
        def on_train_start(self, *_):
            end_times.append(time.perf_counter())

        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses.append(outputs["loss"].item())
            end_times.append(time.perf_counter())

    module = IndexerModule(ftorch.render_templates(VEHICLES, views="ground"))
    initial_weights = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    scene = {"preset": "ground", "size": (48, 96), "objects": (1, 2)}
    data = SceneDataModule(
        VEHICLES, scene=scene, val_scenes=8, batch_size=2, train_scenes=2 * TRAINING_STEP_COUNT, num_workers=1
    )
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        precision=precision,
        max_epochs=1,
        num_sanity_val_steps=0,
        callbacks=[StepRecorder()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data)
    weights = torch.nn.utils.parameters_to_vector(module.parameters()).detach().cpu()
    print("Losses:", *(f"{loss:.3f}" for loss in losses), f"\nMetrics: {trainer.callback_metrics}")
    losses, durations = torch.tensor(losses), torch.tensor(end_times, dtype=torch.float64).diff()
    is_finite = bool(losses.isfinite().all() and weights.isfinite().all())
    return {
        "passed": len(losses) == TRAINING_STEP_COUNT and is_finite and not weights.equal(initial_weights),
        "first_seconds": durations[0].item(),
        "warm_seconds": durations.median().item(),
        "details": f"{len(losses)} steps, loss {losses[:10].mean():.3f} to {losses[-10:].mean():.3f}, "
        f"validation AP {trainer.callback_metrics['val/ap']:.2f}",
    }


def _time_call(call, device):
    start = time.perf_counter()
    result = call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start


CHECKS = {"pipelines": check_pipeline, "commands": check_command, "training": check_training}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=CHECKS)
    parser.add_argument("name")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(json.dumps(CHECKS[arguments.part](arguments.name, arguments.device, arguments.data)))
