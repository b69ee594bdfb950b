"""Train the verifier's shipped weights: `python -m ftorch.training.verifier -o FILE`."""

from pathlib import Path

import torch
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from ftorch.core.files import atomic_write
from ftorch.training.verifier.data import VerifierDataModule
from ftorch.training.verifier.module import VerifierModule


class _Command(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("-o", "--output", required=True, help="the file of weights to write")


def main() -> None:
    """Train with config.yaml, or with the options that the command line changes."""
    command = _Command(
        VerifierModule,
        VerifierDataModule,
        run=False,
        auto_configure_optimizers=False,
        save_config_callback=None,
        parser_kwargs={"default_config_files": [str(Path(__file__).with_name("config.yaml"))]},
    )
    command.trainer.fit(command.model, datamodule=command.datamodule)
    with atomic_write(command.config.output) as file:
        torch.save({name: value.cpu() for name, value in command.model.state_dict().items()}, file)


if __name__ == "__main__":
    main()
