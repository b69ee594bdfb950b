"""`ftorch fit`, `validate`, `test` and `predict`."""

import math
import sys
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from ftorch.core.files import atomic_write, load_model
from ftorch.core.outputs import MODEL, RESULTS, OutputKind, check_outputs
from ftorch.io.formats.parsing import read_text
from ftorch.training.callbacks import BestWeights, DetectionWriter, is_better
from ftorch.training.data import SceneDataModule
from ftorch.training.module import HYPERPARAMETERS, IndexerModule

# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = next(root / "configs" for root in Path(__file__).parents[1:3] if (root / "configs").is_dir())

_SAVED_CONFIG = OutputKind("a config that Lightning saved", lambda _, header: header.startswith(b"# pytorch_lightning"))


class Commands(LightningCLI):
    """Ends `fit` by writing the best weights as a model file, and `predict` by writing JSON Lines."""

    selector: BestWeights
    writer: DetectionWriter | None = None

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "-o",
            "--output",
            type=str | None,
            help="for fit, the model file; for predict, the JSON Lines file (default: stdout)",
        )
        parser.add_argument("--model_file", default="model.pt", help="what fit writes if there is no -o")

    def _parse_ckpt_path(self) -> None:
        path = self.config[self.config.subcommand].get("ckpt_path")
        if path and path not in ("best", "last") and "://" not in str(path):
            checkpoint = load_model(path)
            if "state_dict" not in checkpoint:
                raise ValueError(f"{path}: is a model file, not a checkpoint; give it as --model.start_from")
            # Lightning would pass them to the parser, which imports and calls what a `class_path` names.
            if unknown := checkpoint.get("hyper_parameters", {}).keys() - {*HYPERPARAMETERS, "_instantiator"}:
                raise ValueError(f"{path}: has hyperparameters of another module: {', '.join(sorted(unknown))}")
        super()._parse_ckpt_path()

    def before_fit(self) -> None:
        self._check_outputs({MODEL: [self._get_model_path()]})
        self.trainer.strategy.checkpoint_io = _AtomicCheckpointIO()
        self.selector = BestWeights()
        self.trainer.callbacks.insert(0, self.selector)  # type: ignore[attr-defined]

    def after_fit(self) -> None:
        report = self._validate_selection() if self.selector.best else "Nothing was validated: keeping the last weights"
        if self.trainer.is_global_zero:
            self.model.to_detector().save(self._get_model_path())
            print(f"{report}\nWrote {self._get_model_path()}", file=sys.stderr)

    def _validate_selection(self) -> str:
        """Validate the selected weights as they will be written, and restore the initial ones if those win."""
        initial, best, trainer = self.selector.initial, self.selector.best, self.trainer
        metrics = best["metrics"]
        if best["step"] and self.model.method == "default":  # recalibration can change which poses are suppressed
            # Callbacks such as `WeightAveraging` would substitute their own weights.
            trainer.callbacks = [each for each in trainer.callbacks if isinstance(each, ProgressBar)]  # type: ignore[attr-defined]
            trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
            metrics = self.model.latest_metrics
        if initial and not is_better(metrics, initial["metrics"], method=self.model.method):
            self.model.load_state_dict(initial["weights"])
            table = format_comparison(initial["metrics"], initial["metrics"])
            return f"{table}\nNo epoch validated better: keeping the initial weights"
        return f"{format_comparison(initial.get('metrics', {}), metrics)}\nKeeping the weights of step {best['step']}"

    def before_validate(self) -> None:
        self._check_outputs({})

    def before_test(self) -> None:
        self._check_outputs({})

    def before_predict(self) -> None:
        self._check_outputs({RESULTS: [self.config.predict.output]})
        self.writer = DetectionWriter(self.config.predict.output)
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        callbacks.append(self.writer)
        if self.writer.path is None and self.trainer.progress_bar_callback:  # it would print among the results
            callbacks.remove(self.trainer.progress_bar_callback)

    def _check_outputs(self, outputs: dict[OutputKind, list[Any]]) -> None:
        """Lightning also saves the config: in the logger's directory or, without a logger, in the root directory."""
        config, log_directory = self.config[self.config.subcommand], str(self.trainer.log_dir)
        saved_config = None if "://" in log_directory else Path(log_directory, "config.yaml")
        config_files = [path for path in config.config or () if path is not None]
        inputs = [
            config.ckpt_path,
            config.model.start_from,
            config.data.sensor,
            config.data.folder,
            config.data.backgrounds,
            *config_files,
        ]
        check_outputs(outputs | {_SAVED_CONFIG: [saved_config]}, inputs=inputs)

    def _get_model_path(self) -> str:
        return self.config.fit.output or self.config.fit.model_file


def format_comparison(before: dict[str, float], after: dict[str, float]) -> str:
    """A table of validation metrics.

    >>> print(format_comparison({"ap": 0.9}, {"ap": 0.95}))
    Validation            Before     After
    ap                    0.9000    0.9500
    """
    rows = [f"{name:<18}{before.get(name, math.nan):>10.4f}{after[name]:>10.4f}" for name in sorted(after)]
    return "\n".join([f"{'Validation':<18}{'Before':>10}{'After':>10}", *rows])


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own stages a checkpoint in the system's temporary directory, from where a move may be a slow copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic_write(path) as file:
            return torch.save(checkpoint, file)


def run(arguments: list[str]) -> int:
    """Run one of Lightning's commands. A shipped config may be named without its directory or its suffix."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")  # Lightning's use of a name that torch has deprecated
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")  # these are sys.argv, with full paths
    arguments = [part for item in arguments for part in item.split("=", int(item.startswith("--config=")))]
    arguments = [
        _resolve_config(argument) if previous in ("--config", "-c") else argument
        for previous, argument in pairwise(["", *arguments])
    ]
    try:
        commands = Commands(
            IndexerModule,
            SceneDataModule,
            args=arguments,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            save_config_kwargs={"overwrite": True},
        )
    except MisconfigurationException as error:
        raise ValueError(str(error)) from error
    except SystemExit as error:  # Lightning turns Ctrl-C into the exit code of bad input
        raise error.__context__ if isinstance(error.__context__, KeyboardInterrupt) else error from None
    return int(bool(commands.writer and commands.writer.skipped))


def _resolve_config(name: str) -> str:
    shipped = CONFIGS / f"{Path(name).stem}.yaml"
    if Path(name).is_file():
        # The parser reads only UTF-8 files, but takes any config as text in place of its name.
        return read_text(name) if b"\0" in Path(name).read_bytes() else name
    if Path(name).parent in (Path(), Path("configs")) and shipped.is_file():
        return str(shipped)
    raise ValueError(
        f"{name}: no such file, nor one of the configs {', '.join(sorted(p.stem for p in CONFIGS.iterdir()))}"
    )
