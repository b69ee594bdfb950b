import json
from contextlib import suppress
from dataclasses import asdict, fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftorch import Mesh, PinholeSensor
from ftorch.synthesis import SCENE_PRESETS, SceneConfig, Scenes, scene_config, vehicle

CAR = vehicle("car")
NAMES = ["preset", *(field.name for field in fields(SceneConfig))]
NUMBERS = st.integers(-2, 20) | st.floats(0, 1) | st.floats(-100, 100) | st.sampled_from([float("nan"), float("inf")])
NON_NUMBERS = st.sampled_from([*SCENE_PRESETS, "pinhole", "spherical", "", True, None, {}, [[1], 2]])
VALUES = NUMBERS | st.lists(NUMBERS, min_size=2, max_size=2) | st.lists(NUMBERS, max_size=3) | NON_NUMBERS


@pytest.mark.parametrize("name", SCENE_PRESETS)
def test_a_config_round_trips_through_json(name):
    for config in (scene_config(name), scene_config(name).fitted([CAR])):
        assert scene_config(json.loads(json.dumps(asdict(config)))) == config


def test_yaml_changes_a_preset(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("\ufeffkind: table\r\nsize: [120, 160]\r\npixel_angles: 1e-2\r\nobjects: 2  # always\r\n")
    config = scene_config(path)
    assert config.sensor == PinholeSensor(100, 100, 79.5, 59.5)
    assert config.objects == (2, 2)
    assert config.look_down_deg == scene_config("table").look_down_deg


def test_defaults_scale_with_the_meshes():
    toy = Mesh("toy", CAR.vertices / 10, CAR.faces)
    large, small = (scene_config("ground").fitted([mesh]) for mesh in (CAR, toy))
    assert [4.3 / distance / 0.003 for distance in large.distance] == pytest.approx([45, 15])
    assert small.distance == pytest.approx([distance / 10 for distance in large.distance])
    assert small.noise[1] == pytest.approx(large.noise[1] / 10)
    assert scene_config("paper").fitted([toy]).distance == (85, 85)
    assert [Scenes([mesh]).config.kind for mesh in (CAR, toy)] == ["ground", "table"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("objects: [3, 1]", "objects must be a pair of whole numbers .* the lower first"),
        ("size: [100000, 100000]", "limit"),
        ("dropout: 5", "dropout must be a pair of numbers from 0 to 1"),
        ("objcts: 1", "not 'objcts'"),
        ("preset: moon", "preset must be one of"),
        ("", "expected settings"),
        ("a: [", "parsing"),
        ("a: !!python/name:os.getcwd", "constructor"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.yaml: .*{cause}"):
        scene_config(tmp_path / "bad.yaml")


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(ValueError, match="ground, street, table, paper"):
        scene_config("tabel")


@pytest.mark.filterwarnings("error")
@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(list(SCENE_PRESETS)), st.lists(st.tuples(st.sampled_from(NAMES), VALUES), max_size=12))
def test_any_settings_are_rejected_or_give_a_scene(preset, changes):
    config = scene_config({"preset": preset, "size": (12, 16), "clutter": (0, 4)})
    for name, value in changes:
        with suppress(ValueError):
            config = scene_config(asdict(config) | {name: value})
    depth, _, _, _, target = Scenes([CAR], config, count=1, seed=len(changes))[0]
    assert depth.shape == (1, *config.size)
    assert (depth.isnan() | (depth > 0) & depth.isfinite()).all()
    assert target["poses"].isfinite().all()
