import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.locate_parts import make_part
from benchmarks.locate_scenes import paste_part
from ftorch.cli.main import main


def save_image(path, planes):
    Image.fromarray((np.moveaxis(planes, 0, 2).squeeze().clip(0, 1) * 255).round().astype(np.uint8)).save(path)


@pytest.fixture
def instance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(1)
    part = make_part(generator, "letter", 80)
    image, instance = paste_part(generator, np.full((120, 140), 0.5), part)
    save_image("pièce.png", part)
    save_image("scene.jpg", image[None])
    return instance


def test_writes_the_transform_and_draws_the_match(instance, capsys):
    assert main(["locate", "scene.jpg", "--reference", "pièce.png", "--overlay", "overlays"]) == 0
    (row,) = map(json.loads, capsys.readouterr().out.splitlines())
    assert list(row) == ["image", "score", "label", "box", "transform"]
    assert (row["image"], row["label"]) == ("scene.jpg", "pièce")
    assert instance.measure_error(np.array([row["transform"]])) < 1
    assert np.ptp(np.asarray(Image.open("overlays/scene.png")), axis=2).any()


def test_corrupt_image_is_skipped_and_no_match_is_no_error(instance, tmp_path, capsys):
    (tmp_path / "corrupt.png").write_text("no")
    Image.new("L", (40, 30)).save("blank.png")
    assert main(["locate", "blank.png", "--reference", "pièce.png"]) == 0
    assert main(["locate", "corrupt.png", "blank.png", "--reference", "pièce.png"]) == 1
    output = capsys.readouterr()
    assert (output.out, len(output.err.splitlines())) == ("", 1)
    assert "corrupt.png" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["clear.png"], "clear.png: every pixel"), (["--scale", "2", "1"], "scale"), (["-o", "pièce.png"], "pièce.png")],
)
def test_invalid_arguments_are_reported(instance, capsys, arguments, message):
    Image.new("RGBA", (40, 40)).save("clear.png")
    assert main(["locate", "scene.jpg", "--reference", "pièce.png", *arguments]) == 1
    assert message in capsys.readouterr().err
