import math
import pickle
from dataclasses import astuple

import pytest
import torch

from ftorch import PinholeSensor
from ftorch.geometry.poses import transform_points
from ftorch.io import RangeSample
from ftorch.synthesis import CompositeScenes, Scenes, estimate_scene_config, make_random_shape, render_depth, vehicle

MESH = make_random_shape(2, family="figurine")
DISABLED = ["patches", "outliers", "grazing_deg", "mixed", "jitter", "baseline", "dark", "size_change", "dropout"]
BLOCK_MATCHING = "blur", "dilation", "waviness", "edge_dropout", "bias", "ripple", "sinking"
CLEAN = dict.fromkeys([*DISABLED, "noise", "quantum", *BLOCK_MATCHING], 0)
CAMERA = {"preset": "table", "size": (120, 160), "pixel_angles": (1 / 300, 1 / 290), "axis": (0.45, 0.55)}
SENSOR = PinholeSensor(200, 200, 79.5, 59.5)


def make_frames(**changes):
    config = CLEAN | CAMERA | {"distance": 1.5, "look_down_deg": 50, "roll_deg": 10, "spread": 0.3, "clutter": 5}
    return Scenes([MESH], config | changes, count=5)


def make_sample(depth):
    return RangeSample(depth[None], SENSOR, torch.eye(4, dtype=torch.float64), "frame.png")


def make_table_with_box():
    """Seen from above: a table at 1 m, which ends at column 130, and a box on its left half."""
    depth = torch.ones(120, 160)
    depth[:, 130:], depth[20:100, 10:60] = 2, 0.9
    return make_sample(depth)


@pytest.mark.parametrize(("industrial", "noise_scale"), [(0, 1), (1, 4)])
def test_recovers_a_depth_camera(industrial, noise_scale):
    frames = make_frames(noise=0.003, quantum=0.002, dropout=0.02, industrial=industrial)
    config = estimate_scene_config(frames)
    assert astuple(config.sensor)[:4] == pytest.approx(astuple(frames.sensor)[:4], rel=1e-12)
    assert astuple(config.sensor)[4:] == astuple(frames.sensor)[4:]
    assert (config.size, config.kind, config.industrial) == ((120, 160), "table", industrial)
    assert 1.1 < config.distance[0] < 1.5 < config.distance[1] < 2  # the table spans about 1.25 to 1.85 m
    assert config.look_down_deg == pytest.approx((50, 50), abs=3)
    assert config.roll_deg == pytest.approx((10, 10), abs=1)
    low, high = config.noise
    assert low < 0.003 < low + (high - low) / noise_scale < 2 * low
    assert config.quantum == pytest.approx((0.002, 0.002), rel=0.15)
    assert config.dropout == pytest.approx((0.02, 0.02), rel=0.2)


def test_recovers_a_street_scanner():
    frames = Scenes([vehicle("car")], {"preset": "street", "sensor_height": 1.7, "noise": 0.02, "quantum": 0}, count=4)
    config = estimate_scene_config(frames)
    assert (config.street, config.projection) == (True, "spherical")
    assert config.sensor_height == pytest.approx((1.7, 1.7), abs=0.15)
    assert 0.01 < config.noise[0] < 0.02 < config.noise[1] < 0.04


def test_prefers_the_table_to_a_larger_wall():
    rays, pitch = SENSOR.ray_grid((120, 160)), math.radians(30)
    table = 0.5 / (rays @ torch.tensor([0, math.cos(pitch), math.sin(pitch)]))
    wall = 0.7 / (rays @ torch.tensor([0, -math.sin(pitch), math.cos(pitch)]))
    assert (wall < table).float().mean() > 0.6
    config = estimate_scene_config([make_sample(torch.minimum(table, wall))])
    assert config.look_down_deg == pytest.approx((30, 30), abs=1)


def test_objects_rest_on_free_table_and_match_their_ground_truth():
    frame, object_count = make_table_with_box(), 0
    for depth, sensor, _, _, target in CompositeScenes([MESH], [frame], CLEAN | {"objects": 3}, count=6):
        exact = render_depth([MESH] * len(target["poses"]), target["poses"], sensor, (120, 160))
        torch.testing.assert_close(depth, torch.fmin(exact, frame.depth), atol=1e-4, rtol=0)
        assert (target["rendered"] != (exact < frame.depth)[0]).sum() <= 2
        x, y, z = transform_points(target["poses"].float(), torch.from_numpy(MESH.vertices)).unbind(-1)
        assert z.amax(1).tolist() == pytest.approx([1] * len(z), abs=1e-4)
        assert not ((x > -0.29) & (x < -0.11) & (y.abs() < 0.16)).any()  # the box
        assert (x < 0.27).all()  # the table's edge
        object_count += len(z)
    assert object_count >= 12


def test_objects_get_the_frames_noise_and_the_frame_is_otherwise_unchanged():
    noise = 0.002 * torch.randn(120, 160, generator=torch.Generator().manual_seed(0))
    frame = make_sample(1 + noise)
    scenes = CompositeScenes([MESH], [frame], {"objects": 2, "size_change": 0, "dark": 0})
    depth, sensor, _, _, target = scenes[0]
    exact = render_depth([MESH] * len(target["poses"]), target["poses"], sensor, (120, 160))
    assert (depth - exact)[0][target["rendered"]].abs().nanmedian().item() == pytest.approx(0.674 * 0.002, rel=0.35)
    is_far = torch.nn.functional.max_pool2d(target["rendered"][None].float(), 13, 1, 6) == 0
    assert torch.equal(depth[is_far], frame.depth[is_far])
    assert torch.equal(pickle.loads(pickle.dumps(scenes))[0].depth.nan_to_num(), depth.nan_to_num())


def test_rejects_unusable_frames_and_another_sensor():
    with pytest.raises(ValueError, match="at least one"):
        estimate_scene_config([])
    wall = 1 / (SENSOR.ray_grid((120, 160)) @ torch.tensor([0, -0.5, 0.87]))
    for depth in (torch.zeros(120, 160), wall):
        with pytest.raises(ValueError, match=r"frame\.png: no frame shows"):
            estimate_scene_config([make_sample(depth)])
    with pytest.raises(ValueError, match="must not change"):
        CompositeScenes([MESH], [make_table_with_box()], {"size": 64})
