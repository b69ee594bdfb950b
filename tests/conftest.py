import pytest
import torch

import ftorch
from ftorch.io import write_range_folder
from ftorch.synthesis import Scenes
from ftorch.synthesis.templates.render import render_bank
from tests.matching.scene_fixtures import bracket

VEHICLES = ["builtin:truck", "builtin:tank"]
PLAIN_VIEW = {"preset": "paper", "size": (40, 80), "look_down_deg": (5, 14)}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def bank():
    return ftorch.render_templates(VEHICLES, views="ground")


@pytest.fixture(scope="session")
def shared_detector(bank):
    return ftorch.RangeDetector(bank)


@pytest.fixture
def detector(shared_detector):
    """A detector of two vehicles, whose options a test may change."""
    yield shared_detector
    vars(shared_detector).update(min_score=None, method="default", exhaustive=False, effort=1.0)


@pytest.fixture(scope="session")
def bracket_detector():
    """A detector of one small part, with the default views and options."""
    return ftorch.RangeDetector(render_bank([bracket()], "sphere", with_outlines=False))


@pytest.fixture(scope="session")
def model_file(shared_detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "vehicles.pt"
    shared_detector.save(path)
    return path


@pytest.fixture(scope="session")
def scenes():
    """Seven small images, each of one vehicle in plain view."""
    dataset = Scenes(VEHICLES, PLAIN_VIEW, count=7, seed=5)
    return [dataset[index] for index in range(len(dataset))]


@pytest.fixture(scope="session")
def scene_folder(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scènes de test")
    write_range_folder(folder, scenes)
    return folder
