"""The range detector's kernels against their references, on the inputs that real searches give them."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ftorch
from benchmarks.harness import OpRecorder
from ftorch.matching.config import RangeDetectorConfig
from ftorch.ops import use_backend
from ftorch.synthesis.templates.render import render_bank
from tests.kernels.harness import DEVICE, assert_compiles, count_variants, record_launches
from tests.matching.scene_fixtures import bracket, make_boxes, render_floor_scene, render_scan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with NaN in NumPy

COMMON_OPS = [
    "mark_depth",
    "find_support_planes",
    "encode_pyramid",
    "raise_window_peaks",
    "initialize_poses",
    "prune_poses",
    "sample_icp_targets",
    "sample_evidence",
    "render_crops",
    "suppress_poses",
    "exclude_inliers",
]
VOTING_OPS = ["smooth_depth", "compute_oriented_points", "sample_scene_pairs", "score_votes"]
CASES = [(scene, op) for scene in ("camera", "scanner") for op in COMMON_OPS + VOTING_OPS]
CASES += [("vehicle", op) for op in ("initialize_poses", "sample_evidence", "render_crops")]
# A rounding error moves a few rays to the next pixel, and a few values across a threshold.
MAX_MISMATCH_FRACTION = 0.01


def record_calls(detector, depth, sensor, mask=None):
    with use_backend("torch"), OpRecorder() as recorder:
        detector.to(DEVICE)(depth.to(DEVICE), sensor, mask=mask if mask is None else mask.to(DEVICE))
    return recorder.calls


@pytest.fixture(scope="module")
def calls(shared_detector, scenes):
    torch.manual_seed(0)
    config, box = RangeDetectorConfig(crowded_count=0, confident_score=0.01), make_boxes("box", [[0, 0, 0], [12, 8, 4]])
    bank = render_bank([bracket(), box], "table", with_outlines=False)
    detector = ftorch.RangeDetector(bank, config=config, effort=0.02)
    placed, camera = [(bracket(), 0, -0.08, 20), (box, 0, 0.1, 70)], ftorch.PinholeSensor(200, 210, 101.3, 99.7)
    depth = render_floor_scene(placed, camera, (201, 203), distance=0.5)[0]
    depth = (depth + 0.001 * torch.randn_like(depth)).where(torch.rand_like(depth) > 0.01, 0)
    depth[..., :9] = 0
    mask = (torch.arange(203) < 150).expand(2, 1, 201, 203)
    scanner = ftorch.SphericalSensor(math.tau / 400, 0.015, cx=199.5, cy=3.2)
    scan = render_scan(bracket(), scanner, (32, 400), distance=0.4, height=0.12)
    vehicles = ftorch.RangeDetector(shared_detector.bank, weights=shared_detector.state_dict(), effort=0.04)
    recorded = {
        "camera": record_calls(detector, torch.cat([depth.flip(3), depth]), camera, mask),
        "scanner": record_calls(detector, scan + 0.001 * torch.randn_like(scan), scanner),
        "vehicle": record_calls(vehicles, scenes[0].depth[None], scenes[0].sensor),
    }
    vehicles.cpu()
    return recorded


@pytest.mark.parametrize(("scene", "name"), CASES)
def test_kernel_matches_torch(calls, scene, name):
    op, args = calls[scene][name]
    with use_backend("torch"):
        expected = op(*args)
    with record_launches() as launches:
        actual = op(*args)
    assert launches
    for index, (values, reference) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        assert reference.numel()
        is_close = values.double().isclose(reference.double(), rtol=2e-3, atol=1e-3, equal_nan=True)
        # Of the nonzero elements, since most of a pyramid is empty.
        allowed_count = MAX_MISMATCH_FRACTION * reference.nan_to_num(0, 0, 0).count_nonzero()
        assert (~is_close).sum() <= allowed_count, (
            index,
            (~is_close).nonzero()[:9],
            values[~is_close],
            reference[~is_close],
        )


@pytest.mark.parametrize("name", COMMON_OPS + VOTING_OPS)
def test_op_is_registered_correctly(calls, name):
    op, args = calls["scanner"][name]
    torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


def list_launches(calls, scenes):
    with record_launches(run=False) as launches:
        for scene, name in CASES:
            if scene in scenes:
                op, args = calls[scene][name]
                op(*args)
    return launches


def test_kernels_compile(calls):
    assert_compiles(list_launches(calls, ["camera"]), architectures=[90])


def test_no_kernel_recompiles_for_another_sensor_size_or_batch(calls):
    assert set(count_variants(list_launches(calls, ["camera", "scanner"])).values()) == {1}
