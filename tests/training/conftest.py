import copy

import pytest

from ftorch.synthesis.templates import render

render_bank, BANKS = render.render_bank, {}


@pytest.fixture(autouse=True)
def cache_banks(monkeypatch):
    """Render each list of built-in meshes once, and without the outlines, which only the shape search reads."""

    def get_bank(meshes, views):
        key = views, *(mesh.label for mesh in meshes)
        if key not in BANKS:
            BANKS[key] = render_bank(meshes, views, with_outlines=False)
        return copy.deepcopy(BANKS[key])

    monkeypatch.setattr(render, "render_bank", get_bank)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
