import json

import numpy as np
import pytest
from PIL import Image

from ftorch.cli.main import main


@pytest.fixture(autouse=True)
def write_images(tmp_path, monkeypatch):
    """A color scene that holds a gray tile and, half as bright, a triangle with an alpha channel."""
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    scene, tile, wedge = (generator.integers(256, size=size, dtype=np.uint8) for size in ((30, 40), (9, 12), (12, 12)))
    inside = np.tri(12, dtype=bool)
    scene[2:11, 25:37] = tile
    scene[15:27, 4:16][inside] = wedge[inside] // 2
    Image.fromarray(scene).convert("RGB").save("the scène.PNG")
    Image.fromarray(tile.astype(np.uint16) * 257).save("tile.png")
    Image.fromarray(np.dstack([wedge, inside * np.uint8(255)])).save("wédge.png")
    Image.new("L", (5, 5), 80).save("flat.png")
    Image.fromarray(scene.T).save("tall.png")


def test_writes_matches_best_first_and_pictures(tmp_path):
    assert main(["pursue", "the scène.PNG", "wédge.png", "tile.png", "-o", "records.jsonl", "--overlay", "out"]) == 0
    records = [json.loads(line) for line in (tmp_path / "records.jsonl").read_text().splitlines()]
    assert [(line["template"], line["xy"]) for line in records] == [("tile", [25, 2]), ("wédge", [4, 15])]
    assert [line["gain"] for line in records] == pytest.approx([1, 0.5], abs=0.01)
    assert records[0]["score"] > records[1]["score"] > 1 > records[1]["cost"]
    assert records[0]["image"] == "the scène.PNG"
    matches, reconstruction, residual = (
        np.array(Image.open(f"out/the scène.{kind}.png")) for kind in ("matches", "reconstruction", "residual")
    )
    zoom = len(matches) // 30
    tile = np.s_[3 * zoom : 10 * zoom, 26 * zoom : 36 * zoom]
    assert (matches[tile].std(2) > 0).all()
    assert reconstruction[tile].std() > 50
    assert residual[tile].max() == reconstruction[-1].max() == 0


@pytest.mark.parametrize(
    "options",
    [["--p", "2", "--mode", "additive"], ["--norm", "paper"], ["--offset"], ["--no-second-look"], ["--exhaustive"]],
)
def test_steps_sets_the_count(options, capsys):
    assert main(["pursue", "the scène.PNG", "tile.png", "--steps", "2", "--device", "cpu", *options]) == 0
    assert sorted(json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()) == [0, 1]


def test_finding_nothing_is_no_error(capsys):
    assert main(["pursue", "tall.png", "tile.png", "--overlay", "out"]) == 0
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["flat.png"], "flat.png is flat"),
        (["tall.png"], "tall.png is 30x40"),
        (["lost.png"], "lost.png"),
        (["--p", "1.5"], "p must be"),
    ],
)
def test_bad_input_is_one_line(arguments, message, capsys):
    assert main(["pursue", "the scène.PNG", "tile.png", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
