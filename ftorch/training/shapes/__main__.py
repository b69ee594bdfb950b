"""Train the shape verifier: `python -m ftorch.training.shapes -o FILE`."""

from pathlib import Path

from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from ftorch.training.shapes.data import ShapeVerifierDataModule
from ftorch.training.shapes.module import ShapeVerifierModule


class _Command(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("-o", "--output", required=True, help="the file for ShapeVerifier.load")


def main(arguments: list[str] | None = None) -> None:
    """Train with config.yaml, or with the options that the command line changes."""
    command = _Command(
        ShapeVerifierModule,
        ShapeVerifierDataModule,
        args=arguments,
        run=False,
        auto_configure_optimizers=False,
        save_config_callback=None,
        parser_kwargs={"default_config_files": [str(Path(__file__).with_name("config.yaml"))]},
    )
    command.trainer.fit(command.model, datamodule=command.datamodule)
    if command.trainer.is_global_zero:
        command.model.verifier.save(command.config.output)


if __name__ == "__main__":
    main()
