import pytest
import torch

import ftorch
from ftorch.core import limits
from ftorch.geometry.poses import make_poses
from ftorch.io import write_mesh
from ftorch.synthesis import render_depth, vehicle
from tests.matching.scene_fixtures import bracket


def test_paper_masks_are_silhouettes_at_85_meters():
    bank, mesh = ftorch.render_templates(["builtin:truck"], views="paper"), vehicle("truck")
    assert bank.masks.shape == (1800, 20, 40)
    for view in (0, 777, 1799):
        pose = make_poses(bank.rotations[view], torch.tensor([0, 0, 85.0])).double() @ bank.from_file[0]
        depth = render_depth([mesh], pose[None], ftorch.SphericalSensor(0.003, 0.003, 19.5, 9.5), (20, 40))
        assert (depth[0].isfinite() != bank.masks[view]).sum() <= 2


def test_masks_hold_every_view_with_a_margin(bank):
    assert bank.masks.flatten(1).any(1).all()
    assert not bank.masks[:, [0, 1, -2, -1]].any()
    assert not bank.masks[:, :, [0, 1, -2, -1]].any()


def test_units_and_up_axis_give_the_same_bank(tmp_path):
    mesh = bracket()
    y_up = ftorch.Mesh("part", mesh.vertices[:, [0, 2, 1]] * [1000, 1000, -1000] + 500, mesh.faces)
    write_mesh(y_up, tmp_path / "part.ply")
    actual = ftorch.render_templates([tmp_path / "part.ply"], units="mm", up="y", views="table")
    expected = ftorch.render_templates([mesh], views="table")
    assert actual.names == ("part",)
    assert (actual.masks != expected.masks).float().mean() < 1e-3
    torch.testing.assert_close(actual.pixel_sizes, expected.pixel_sizes, rtol=1e-3, atol=0)


def test_rejects_bad_views_and_too_many_templates(monkeypatch):
    with pytest.raises(ValueError, match="ground, table, sphere, paper"):
        ftorch.render_templates([bracket()], views="above")
    monkeypatch.setitem(limits.LIMITS, "templates", 5000)
    with pytest.raises(ValueError, match="8,000 templates"):
        ftorch.render_templates(["unread.ply", "unread too.ply"], units="m")
