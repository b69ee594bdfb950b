import copy
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ftorch import Mesh
from ftorch.io import collate_ranges
from ftorch.synthesis import Scenes, render_depth, scene_config, vehicle
from ftorch.synthesis.scenes.builder import Footprint
from ftorch.synthesis.scenes.rigid_body import RigidBody
from ftorch.synthesis.scenes.terrain import compute_heights, make_terrain

TRUCK = vehicle("truck")
# A file with y up and its origin far from the object.
OFFSET_TRUCK = Mesh.from_arrays("lorry", TRUCK.vertices[:, [0, 2, 1]] * [1, 1, -1] + 9, TRUCK.faces, up="y")
MESHES = [vehicle("car"), OFFSET_TRUCK]
SMALL = {
    preset: {"size": (96, 128), "pixel_angles": 1 / 115, "distance": (15, 25)} for preset in ("table", "kinect", "bin")
}
EFFECTS = "noise quantum dropout patches outliers grazing_deg mixed jitter baseline glass dark size_change"
EFFECTS += " blur dilation waviness edge_dropout bias ripple"
CLEAN = dict.fromkeys(EFFECTS.split(), 0)
PRESETS = ["ground", "street", "table", "paper", "kinect", "bin"]


def make_scenes(preset, *, count=8, seed=0, **changes):
    return Scenes(MESHES, {"preset": preset, **SMALL.get(preset, {}), **changes}, count=count, seed=seed)


def is_same_image(first, second):
    return torch.equal(first.nan_to_num(), second.nan_to_num())


@pytest.mark.parametrize("preset", PRESETS)
def test_ground_truth_matches_the_image(preset):
    checked_count = 0
    for depth, sensor, _, _, target in make_scenes(preset, objects=(1, 4), **CLEAN):
        assert target["names"] == [MESHES[label].label for label in target["labels"]]
        for label, pose, visible, box in zip(*map(target.get, ("labels", "poses", "visible", "boxes")), strict=True):
            isolated = render_depth([MESHES[label]], pose[None], sensor, depth.shape[1:])[0]
            rows, columns = isolated.isfinite().nonzero().T
            expected_fraction = torch.isclose(isolated, depth[0], rtol=1e-4).sum() / len(rows)
            is_truncated = (
                min(rows.min(), columns.min()) == 0
                or rows.max() + 1 == len(isolated)
                or columns.max() + 1 == len(isolated.T)
            )
            assert visible <= expected_fraction + 0.02 if is_truncated else abs(visible - expected_fraction) < 0.02
            assert box.tolist() == [columns.min() - 0.5, rows.min() - 0.5, columns.max() + 0.5, rows.max() + 0.5]
            checked_count += 1
    assert checked_count >= 8


@pytest.mark.parametrize("preset", PRESETS[:-1])
def test_poses_are_rigid_and_near_the_configured_distances(preset):
    dataset = make_scenes(preset, objects=(2, 4), occluded=0)
    targets = [sample.target for sample in dataset]
    poses, labels = (torch.cat([target[key] for target in targets]) for key in ("poses", "labels"))
    rotations = poses[:, :3, :3]
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(3).double().expand_as(rotations))
    assert (rotations.det() > 0).all()
    centers = (poses @ torch.from_numpy(np.stack([mesh.from_file for mesh in MESHES]))[labels].inverse())[:, :3, 3]
    near, far = dataset.config.distance
    assert centers.norm(dim=1).min() > 0.95 * near
    assert centers.norm(dim=1).max() < 1.05 * far


@pytest.mark.parametrize("preset", PRESETS)
def test_scenes_can_be_empty_and_of_one_pixel(preset):
    depth, _, to_input, path, target = make_scenes(preset, objects=0, size=1)[-1]
    assert (depth.shape, depth.dtype, path) == ((1, 1, 1), torch.float32, "000007.png")
    assert torch.equal(to_input, torch.eye(4, dtype=torch.float64))
    assert [target[key].shape for key in ("labels", "poses", "visible", "boxes")] == [(0,), (0, 4, 4), (0,), (0, 4)]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_sample_depends_only_on_seed_epoch_and_index(preset):
    dataset = make_scenes(preset)
    first = dataset[3].depth
    others = [dataset[4], dataset[1, 3], make_scenes(preset, seed=1)[3]]
    assert not any(is_same_image(first, other.depth) for other in others)
    for duplicate in (
        dataset,
        make_scenes(preset, count=99),
        pickle.loads(pickle.dumps(dataset)),
        copy.deepcopy(dataset),
    ):
        assert is_same_image(duplicate[3].depth, first)
    dataset.set_epoch(1)
    assert is_same_image(dataset[3].depth, others[1].depth)
    assert is_same_image(duplicate[3].depth, first)


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_persistent_workers_follow_the_epoch(start, workers):
    dataset = make_scenes("ground", count=4)
    expected = [torch.stack([dataset[epoch, index].depth for index in range(4)]) for epoch in range(2)]
    options = {"num_workers": workers, "multiprocessing_context": start, "persistent_workers": True}
    loader = DataLoader(dataset, 2, collate_fn=collate_ranges, **options)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert is_same_image(torch.cat([batch.depth for (batch,) in loader]), expected[epoch])


def test_the_papers_scenes_hold_its_number_of_windows_and_a_centered_vehicle():
    dataset = Scenes(["builtin:carrier", "builtin:truck", "builtin:tank"], "paper", count=250)
    height, width = dataset.config.size
    assert len(dataset) * (height - 19) * (width - 39) == 50_000
    x, y, distance = dataset.sensor.project(
        torch.cat([dataset[index].target["poses"][:, :3, 3] for index in range(40)])
    )
    assert len(x) >= 39
    assert ((x - dataset.sensor.cx).abs() < 12.5).all()
    assert ((y - dataset.sensor.cy).abs() < 5).all()
    assert ((distance - 85).abs() < 0.5).all()


def measure_base_heights(**changes):
    """The heights of the objects' bases above that of the lowest, in radii."""
    settings = {"objects": 6, "clutter": 0, "stable_poses": 0, "stacked": 0, "sinking": 0}
    dataset = Scenes(MESHES[:1], {"preset": "kinect", **SMALL["kinect"], **CLEAN, **settings, **changes}, count=4)
    heights = [(poses[:, :3, 2] * poses[:, :3, 3]).sum(1) for poses in (sample.target["poses"] for sample in dataset)]
    return torch.cat([each - each.min() for each in heights]) / MESHES[0].radius


def test_objects_sink_into_the_table_or_stand_on_boxes():
    assert measure_base_heights().max() < 1e-4
    assert 0.05 < measure_base_heights(sinking=0.2).max() < 0.2
    assert measure_base_heights(stacked=0.5).max() > 0.3


def test_deformed_objects_differ_from_their_mesh_within_its_box():
    body, rng = RigidBody(MESHES[0]), np.random.default_rng(0)
    origins = np.stack(np.broadcast_arrays(np.linspace(-1.5, 1.5, 50), 0, 3)).astype(np.float32)
    directions = np.broadcast_to(np.float32([[0], [0], [-1]]), origins.shape)
    surfaces = [body.sample_deformed_surface(rng, 0.06) for _ in range(8)]
    errors = np.abs([each.cast_rays(origins, directions) - body.cast_rays(origins, directions) for each in surfaces])
    assert 0.01 < errors.mean() / body.extents[2] < 0.12
    assert all(each.extents == pytest.approx(body.extents, abs=1e-5) for each in surfaces)
    rigid, deformed = (make_scenes("paper", shape_change=amount, **CLEAN)[0] for amount in (1e-9, 0.06))
    assert torch.equal(rigid.target["poses"], deformed.target["poses"])
    assert (rigid.depth - deformed.depth).abs().nan_to_num().max() > 0.1


def test_a_full_turn_has_vehicles_behind_the_sensor():
    config = replace(scene_config("street"), size=(16, 360), pixel_angles=(np.pi / 180, 0.03), objects=(8, 8))
    dataset = Scenes(MESHES[:1], config, count=3)
    assert dataset.sensor.wraps(360)
    assert (torch.cat([sample.target["poses"][:, 2, 3] for sample in dataset]) < 0).any()


@pytest.mark.parametrize("roughness", [0, 0.05])
def test_terrain_has_its_slope_and_roughness(roughness):
    ground = make_terrain(np.random.default_rng(0), 100, slope=(0.1, -0.05), roughness=roughness)
    positions = np.random.default_rng(1).uniform(-30, 30, (500, 2))
    gradients = [compute_heights(ground, positions + step) - compute_heights(ground, positions) for step in np.eye(2)]
    assert np.mean(gradients, 1) == pytest.approx([0.1, -0.05], abs=0.02 if roughness else 1e-4)
    assert np.sqrt(np.var(gradients, 1).sum()) == pytest.approx(roughness, rel=0.3, abs=1e-3)


def test_footprints_overlap_exactly_when_they_intersect():
    rng = np.random.default_rng(0)
    for pair in rng.uniform([-2, -2, 0, 0.1, 0.1], [2, 2, 7, 2, 1], (300, 2, 5)).tolist():
        first, second = (
            Footprint(x, y, np.cos(yaw), np.sin(yaw), half_length, half_width)
            for x, y, yaw, half_length, half_width in pair
        )
        rectangles = [
            ((x, y), (2 * half_length, 2 * half_width), np.degrees(yaw)) for x, y, yaw, half_length, half_width in pair
        ]
        assert first.overlaps([second]) == (cv2.rotatedRectangleIntersection(*rectangles)[0] != cv2.INTERSECT_NONE)


def test_bad_arguments_are_rejected():
    with pytest.raises(ValueError, match="at least one mesh"):
        Scenes([])
    with pytest.raises(ValueError, match="negative"):
        Scenes(MESHES, seed=-1)
    with pytest.raises(IndexError):
        make_scenes("paper")[8]
