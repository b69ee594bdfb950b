"""Each pipeline, end to end through its kernels, against its torch path. The interpreter needs tiny inputs."""

import copy
from unittest import mock

import pytest
import torch
import triton.language as tl
from torch.nn import functional as F

import ftorch
from ftorch.features import FeatureConfig
from ftorch.kernels import region_fit, region_initialization
from ftorch.matching.config import IcpStage, RangeDetectorConfig
from ftorch.matching.proposals import pyramid
from ftorch.matching.proposals.preprocessing import RangeImages
from ftorch.ops import use_backend
from ftorch.synthesis import render_depth
from tests.devices.comparison import assert_results_match
from tests.kernels.harness import DEVICE, get_kernel_names, record_launches
from tests.matching.scene_fixtures import assert_pose, bracket, render_floor_scene

FEATURE_CONFIG = FeatureConfig(null_iterations=1, point_capacity=0)
FEATURE_KERNELS = {"normalization", "feature_proposals", "region_initialization", "region_fit", "region_selection"}


@pytest.fixture
def whole_window_blocks(monkeypatch):
    """The interpreter's time depends on the number of blocks, and hardly on their size."""
    if DEVICE == "cpu":
        for module in (region_fit, region_initialization):
            monkeypatch.setattr(module, "BLOCK", tl.constexpr(256))


def run_on_both_backends(run, *, kernel_modules):
    """Require equal results, and a launch from each of `kernel_modules`. Return the kernels' result."""
    with use_backend("torch"):
        expected = run()
    with record_launches() as launches:
        actual = run()
    assert {name.partition(".")[0] for name in get_kernel_names(launches)} >= kernel_modules
    assert_results_match(actual, expected)
    return actual


def run_detector_on_both_backends(detector, depth, sensor, mask, *, kernel_modules):
    """The interpreter computes every slot, so the pyramid gets only as many as this image fills."""
    detector, depth, mask = detector.to(DEVICE), depth.to(DEVICE), mask.to(DEVICE)
    (filled,) = detector.proposer.templates.build_pyramids(detector.preprocessor(RangeImages(depth, sensor, mask)))[1]
    slot_counts = {"_ROW_SLOT_COUNT": len(filled.rows) + 8, "_WINDOW_SLOT_COUNT": len(filled.origins) + 32}
    with mock.patch.multiple(pyramid, **slot_counts):
        return run_on_both_backends(lambda: detector(depth, sensor, mask=mask), kernel_modules=kernel_modules)


def test_detector(scenes):
    detector = ftorch.RangeDetector(ftorch.render_templates(["builtin:tank"], views="ground"), effort=0.05)
    scene = next(scene for scene in scenes if scene.target["names"] == ["tank"])
    (left, top, right, bottom), mask = scene.target["boxes"][0].int().clamp(min=0), torch.zeros(1, 1, 40, 80).bool()
    mask[..., top : bottom + 2, left : right + 2] = True
    detections = run_detector_on_both_backends(
        detector, scene.depth[None], scene.sensor, mask, kernel_modules={"pyramid", "correlation", "icp", "crops"}
    )
    assert (detections.poses[0, :3, 3].cpu() - scene.target["poses"][0, :3, 3]).norm() < 0.5


def test_detector_with_voting(bracket_detector):
    sensor = ftorch.PinholeSensor(fx=300, fy=300, cx=39.5, cy=54.5)
    depth, poses = render_floor_scene([(bracket(), 0, 0, 20)], sensor, (80, 80))
    mask = render_depth([bracket()], poses, sensor, (80, 80))[None].isfinite()
    config = RangeDetectorConfig(reference_count=256, fine_icp=IcpStage(ray_count=128, tolerance_scales=(1.0, 0.7)))
    detector = ftorch.RangeDetector(
        copy.deepcopy(bracket_detector.bank), weights=bracket_detector.state_dict(), config=config, effort=0.02
    )
    detections = run_detector_on_both_backends(detector, depth, sensor, mask, kernel_modules={"voting", "icp", "crops"})
    assert_pose(detections.poses[0].cpu(), poses[0], meters=0.005)


def test_features():
    images = 0.2 + 0.005 * torch.randn(1, 1, 18, 18)
    images[..., 9:, 9:] += 0.5
    junctions = run_on_both_backends(
        lambda: ftorch.detect_junctions(images.to(DEVICE), config=FEATURE_CONFIG),
        kernel_modules=FEATURE_KERNELS,
    )
    torch.testing.assert_close(junctions.xy.cpu(), torch.tensor([[8.5, 8.5]]), atol=0.3, rtol=0)


@pytest.mark.usefixtures("whole_window_blocks")
def test_transform_with_a_full_proposal_buffer(monkeypatch):
    monkeypatch.setattr("ftorch.features.pipeline._MIN_CAPACITY", 1)
    images = 0.2 + 0.005 * torch.randn(1, 1, 16, 16)
    images[..., 7:9, 7:9] += 0.5
    decomposition = run_on_both_backends(
        lambda: ftorch.feature_transform(images.to(DEVICE), kinds=["blob"], config=FEATURE_CONFIG),
        kernel_modules=FEATURE_KERNELS | {"point_suppression", "compositing"},
    )
    torch.testing.assert_close(decomposition.features.xy.cpu(), torch.tensor([[7.5, 7.5]]), atol=0.3, rtol=0)


def test_pursuit():
    images, templates = torch.rand(1, 1, 12, 14), torch.rand(2, 5, 5) + 0.1
    images[..., 3:8, 4:9] = 0.8 * templates[1] + 0.005 * torch.randn(5, 5)
    result = run_on_both_backends(
        lambda: ftorch.matching_pursuit(images.to(DEVICE), templates.to(DEVICE), steps=1, second_look=False),
        kernel_modules={"lp_sums"},
    )
    assert result.atoms.templates.tolist() == [1]


def test_shapes():
    masks = torch.zeros(2, 24, 32, dtype=torch.bool)
    masks[:, :, :10] = masks[0, 14:] = masks[1, 18:] = True
    config = ftorch.shapes.ShapeSearchConfig(
        peak_count_range=(1, 1),
        views_per_peak=1,
        neighbor_count=1,
        initial_steps=(0.02,),
        neighbor_steps=(),
        deformation_steps=(0.01,),
        reweighting_rounds=1,
        mode_count=1,
        surround_cells=3,
        contrast_window=3,
        coarse_contrast_window=3,
        cells_per_size=10,
    )
    model = ftorch.ShapeModel.from_masks(masks, ["ell", "ell"])
    search = ftorch.ShapeSearch(model, size=(32, 32), top=1, config=config).to(DEVICE)
    images = F.pad(masks[:1, None].float(), (7, 5, 4, 8)) + 0.01 * torch.randn(1, 1, 36, 44)
    matches = run_on_both_backends(
        lambda: search(images.to(DEVICE)),
        kernel_modules={
            "box_suppression",
            "contour_features",
            "contour_fit",
            "contour_score",
            "levels",
            "sparse_correlation",
        },
    )
    torch.testing.assert_close(matches.boxes.cpu(), torch.tensor([[6.5, 3.5, 38.5, 27.5]]), atol=1.5, rtol=0)
