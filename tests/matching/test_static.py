"""The detector with static shapes: its results, its export, and what it launches."""

import copy
import io
import pickle
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

import ftorch
from ftorch.io import collate_ranges
from ftorch.matching import replay
from ftorch.matching.proposals import pyramid
from ftorch.matching.proposals.preprocessing import RangeImages
from ftorch.ops import cuda_graphs
from tests.devices.comparison import assert_results_match
from tests.kernels.harness import DEVICE
from tests.matching.scene_fixtures import CAMERA, bracket, render_floor_scene
from tests.operator_counts import count_operators


@pytest.fixture(scope="module")
def depth():
    return render_floor_scene([(bracket(), 0, -0.12, 20), (bracket(), 0, 0.12, 130)])[0]


@pytest.fixture(scope="module")
def crowd():
    return render_floor_scene([(bracket(), 0.1 * (n % 2), 0.15 * n - 0.22, 70 * n) for n in range(4)])[0]


@contextmanager
def use_cuda_path():
    """`forward` as on CUDA, but with each op's reference, and without the graph."""
    with mock.patch.object(replay, "can_project_in_kernels", return_value=True):
        yield


def assert_same_detections(static, expected):
    assert static.valid.nonzero()[:, 0].tolist() == expected.batch.tolist()
    for name in ("labels", "scores", "poses"):
        torch.testing.assert_close(getattr(static, name)[static.valid], getattr(expected, name), atol=1e-3, rtol=0)
    assert (static.labels[~static.valid] == -1).all()
    assert not static.scores[~static.valid].any()


def test_vehicles_are_those_of_forward(detector, scenes):
    batch = collate_ranges(scenes[:2])[0]
    depth = torch.cat([batch.depth[:1], 0 * batch.depth[:1], batch.depth[1:]])
    static, expected = (
        detector.to_static(batch.sensor, size=(40, 80), max_detections=5)(depth),
        detector(depth, batch.sensor),
    )
    assert [tuple(part.shape) for part in static] == [(3, 5), (3, 5), (3, 5, 4, 4), (3, 5), (3,)]
    assert expected.batch.tolist() == [0, 2]
    assert_same_detections(static, expected)
    assert not static.overflow.any()


def test_too_few_slots_and_crowded_images_overflow(bracket_detector, depth, crowd):
    def detect(images, max_detections):
        return bracket_detector.to_static(CAMERA, size=(240, 320), max_detections=max_detections)(images)

    assert detect(depth, 1).overflow.tolist() == [True]
    assert detect(torch.cat([depth, crowd]), 64).overflow.tolist() == [False, True]
    static = detect(crowd, 128)
    assert static.valid.sum() == 4
    assert not static.overflow.any()
    assert_same_detections(static, bracket_detector(crowd, CAMERA))


@pytest.mark.parametrize(("name", "slot_count"), [("_ROW_SLOT_COUNT", 40), ("_WINDOW_SLOT_COUNT", 200)])
def test_a_full_pyramid_overflows_and_forward_enlarges_it(detector, scenes, monkeypatch, name, slot_count):
    depth, sensor = scenes[0].depth[None], scenes[0].sensor
    expected = detector(depth, sensor)
    monkeypatch.setattr(pyramid, name, slot_count)
    monkeypatch.setattr(detector, "graph_runner", replay.GraphRunner())
    assert detector.to_static(sensor, size=(40, 80))(torch.cat([0 * depth, depth])).overflow.tolist() == [False, True]
    with use_cuda_path():
        torch.testing.assert_close(detector(depth, sensor).columns(), expected.columns(), atol=1e-3, rtol=1e-3)
    assert detector.graph_runner.capacity > 1


def test_an_exported_program_is_saved_and_gives_the_same(bracket_detector, depth):
    static, file = bracket_detector.to_static(CAMERA, size=(240, 320)), io.BytesIO()
    torch.export.save(torch.export.export(static, (torch.zeros_like(depth),)), file)
    expected = bracket_detector(depth, CAMERA)
    assert len(expected) == 2
    assert_same_detections(torch.export.load(file).module()(depth), expected)


def test_it_compiles_to_one_graph(detector, scenes):
    depth, sensor = scenes[0].depth[None], scenes[0].sensor
    compiled = torch.compile(detector.to_static(sensor, size=(40, 80)), fullgraph=True, backend="eager")
    assert_same_detections(compiled(depth), detector(depth, sensor))


def test_operator_and_synchronization_counts(bracket_detector, depth):
    static = bracket_detector.to_static(CAMERA, size=(240, 320))
    with count_operators(expand_custom_ops=False) as counts:
        static(depth)
    assert counts.synchronization_count == 0, counts.synchronizations
    with use_cuda_path(), count_operators(expand_custom_ops=False) as counts:
        assert len(bracket_detector(depth, CAMERA)) == 2
    assert counts.operator_count <= 300, counts.operators
    assert counts.synchronization_count == 1, counts.synchronizations


class FakeCapturedCall:
    """Like a CUDA graph, it writes each call's results into the same tensors."""

    def __init__(self, function, inputs):
        self.function, self.result = function, function(*inputs)

    def __call__(self, *inputs):
        for buffer, value in zip(
            *map(list_tensors, (self.result, self.function(*map(torch.clone, inputs)))), strict=True
        ):
            buffer.copy_(value)
        return self.result


def list_tensors(result):
    images, poses, *overflow = result
    return [*overflow, images.depth, images.search_mask, *poses.columns().values()]


@pytest.fixture
def replaying_detector(bracket_detector, monkeypatch):
    """On CUDA its graphs are real."""
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda_graphs, "CapturedCall", FakeCapturedCall)
        monkeypatch.setattr(cuda_graphs, "_get_stream", lambda tensor: "stream")
    return copy.deepcopy(bracket_detector).to(DEVICE)


def test_replayed_passes_do_not_overwrite_earlier_results(bracket_detector, replaying_detector, depth, crowd):
    detector, expected = replaying_detector, [bracket_detector(image, CAMERA) for image in (crowd, depth)]
    with use_cuda_path():
        actual = [detector(image.to(DEVICE), CAMERA) for image in (crowd, depth)]
    assert [call is not None for call in detector.graph_runner.graphs._calls.values()] == [True]
    assert not pickle.loads(pickle.dumps(detector.graph_runner)).graphs._calls
    for detections, reference in zip(actual, expected, strict=True):
        assert_results_match(detections, reference)


def test_replayed_tracking_follows_the_frames(bracket_detector, replaying_detector, depth):
    frames, trackers = (
        [depth + 0.003 * index for index in range(4)],
        map(ftorch.PoseTracker, (bracket_detector, replaying_detector)),
    )
    expected = list(map(partial(next(trackers), sensor=CAMERA), frames))
    with use_cuda_path():
        actual = list(map(partial(next(trackers), sensor=CAMERA), (frame.to(DEVICE) for frame in frames)))
    assert any(replaying_detector.graph_runner.graphs._calls.values())
    for detections, reference in zip(actual, expected, strict=True):
        assert_results_match(detections, reference)


def test_hooks_and_replaced_stages_are_not_replayed(detector, scenes):
    images = RangeImages(scenes[0].depth[None], scenes[0].sensor)
    with use_cuda_path():
        assert detector.graph_runner.is_applicable(detector, images)
        with detector.verifier.network.register_forward_hook(lambda *_: None):
            assert not detector.graph_runner.is_applicable(detector, images)
        with mock.patch.dict(detector._modules, suppressor=type("Custom", (torch.nn.Identity,), {})()):
            assert not detector.graph_runner.is_applicable(detector, images)


def test_bad_arguments_are_named(detector):
    with pytest.raises(ValueError, match="max_detections"):
        detector.to_static(CAMERA, size=(40, 80), max_detections=0)
    with pytest.raises(ValueError, match=r"\(B, 1, 40, 80\)"):
        detector.to_static(CAMERA, size=(40, 80))(torch.ones(1, 1, 80, 40))
    detector.method = "paper"
    with pytest.raises(ValueError, match="method"):
        detector.to_static(CAMERA, size=(40, 80))
