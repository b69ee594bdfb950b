import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.features_scenes import make_stroke_scene, stack_with_noise
from ftorch.cli.main import main

PIXELS = (stack_with_noise([make_stroke_scene(0)], 0.02)[0, 0].clamp(0, 1) * 255).byte().numpy()


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a scène.PNG")
    return str(tmp_path / "a scène.PNG")


def read_rows(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_writes_each_kind_with_its_own_keys_and_draws_them(photo, tmp_path, capsys):
    assert main(["features", photo, "--overlay", str(tmp_path / "o"), "--decompose", str(tmp_path / "d")]) == 0
    actual = read_rows(capsys)
    extra_keys = {row["kind"]: set(row) - {"image", "score", "kind", "xy", "levels", "scale"} for row in actual}
    stripe = {"angles_deg", "width"}
    assert extra_keys == {
        "corner": {"angles_deg"},
        "edge": {"angles_deg"},
        "bar": stripe,
        "endstop": stripe,
        "blob": {"radius"},
    }
    assert [row["score"] for row in actual] == sorted((row["score"] for row in actual), reverse=True)
    overlay, panels = (np.asarray(Image.open(tmp_path / directory / "a scène.png")) for directory in "od")
    assert np.ptp(overlay[100:], axis=2).any()
    assert panels.shape[1] == 3 * overlay.shape[1]


def test_kinds_and_transparent_pixels(tmp_path, capsys):
    alpha = np.tile(np.where(np.arange(96) < 48, 255, 0).astype(np.uint8), (96, 1))
    Image.fromarray(np.stack([PIXELS, alpha], 2)).save(tmp_path / "half.png")
    assert main(["features", str(tmp_path / "half.png"), "--kinds", "blob,endstop"]) == 0
    actual = read_rows(capsys)
    assert sorted(row["kind"] for row in actual) == ["blob", "endstop", "endstop"]
    assert max(row["xy"][0] for row in actual) < 48


def test_corrupt_file_is_skipped_and_a_blank_image_succeeds(photo, tmp_path, capsys):
    (tmp_path / "bad.png").write_text("no")
    Image.new("L", (1, 1)).save(tmp_path / "blank.png")
    paths, output = [str(tmp_path / "bad.png"), str(tmp_path / "blank.png"), photo], tmp_path / "out.jsonl"
    assert main(["features", *paths, "--kinds", "blob", "-o", str(output), "--decompose", str(tmp_path / "d")]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "bad.png" in message
    assert [json.loads(line)["image"] for line in output.read_text().splitlines()] == [photo] * 2


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--kinds", "L"], "kinds"), (["--overlay", "x", "--decompose", "x"], "different")]
)
def test_invalid_options_raise(photo, capsys, arguments, message):
    assert main(["features", photo, *arguments]) == 1
    assert message in capsys.readouterr().err
