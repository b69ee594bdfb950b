import copy
import math
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset
from torchmetrics import MetricCollection

from ftorch import SphericalSensor
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.io import RangeBatch, RangeSample, collate_ranges, open_dataset, write_range_folder
from ftorch.metrics import (
    Evaluation,
    PixelDistance,
    PoseAveragePrecision,
    PoseError,
    PoseRecall,
    PoseScores,
    PoseTop1,
    SurfaceDistance,
    add_error,
    average_precision,
)
from tests.io.files import CAMERA, write_bop, write_json, write_kitti

SQUARE = torch.tensor([[0.5, 0, 0], [0, 0.5, 0], [-0.5, 0, 0], [0, -0.5, 0]])
POINTS = torch.stack([SQUARE, SQUARE])
SCANNER = SphericalSensor(0.01, 0.01, 50, 50)


def make_objects(*rows, **columns):
    """From rows of (label, x, y, z, rotation about z), best first."""
    table = torch.tensor(rows, dtype=torch.float64).reshape(-1, 5)
    poses = make_poses(axis_angle_to_matrix(table[:, 4:] * torch.tensor([0, 0, 1])), table[:, 1:4])
    return {"labels": table[:, 0].long(), "poses": poses, "scores": torch.linspace(0.9, 0.1, len(table))} | columns


def compute_scores(criterion, prediction, truth):
    return {name: value.item() for name, value in PoseScores(criterion)([prediction], [truth]).items()}


def assert_scores(actual, **expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=12))
def test_average_precision_against_a_loop(rows):
    hits = [hit for _, hit in sorted(rows, key=lambda row: (-row[0], row[1]))]
    precisions = [sum(hits[: rank + 1]) / (rank + 1) for rank in range(len(hits))]
    expected = sum(max(precisions[rank:]) for rank, hit in enumerate(hits) if hit) / 15
    table = torch.tensor(rows).reshape(-1, 2)
    assert average_precision(table[:, 0], table[:, 1].bool(), 15).item() == pytest.approx(expected)


def test_add_against_a_loop():
    points, (prediction, truth) = (
        torch.randn(9, 3),
        make_poses(axis_angle_to_matrix(torch.randn(2, 3)), torch.randn(2, 3)),
    )
    actual, expected_points = ([pose[:3, :3] @ point + pose[:3, 3] for point in points] for pose in (prediction, truth))
    assert add_error(prediction, truth, points) == pytest.approx(np.mean(list(map(math.dist, actual, expected_points))))
    nearest = [min(math.dist(point, other) for other in actual) for point in expected_points]
    assert add_error(prediction, truth, points, symmetric=True) == pytest.approx(np.mean(nearest))


def test_duplicates_and_wrong_labels_are_false_positives():
    prediction = make_objects((1, 0, 0, 5, 0), (0, 0.05, 0, 5, 0.1), (0, 0, 0, 5, 0))
    actual = compute_scores(POINTS, prediction, make_objects((0, 0, 0, 5, 0), (1, 3, 0, 5, 0)))
    assert_scores(actual, targets=2, correct=1, recall=0.5, top1=0, ap=0.25, best25_correct=2 / 3)
    assert_scores(actual, translation_error=0.05, rotation_error_deg=math.degrees(0.1))


@pytest.mark.parametrize(("shift", "recall"), [(0.099, 1), (0.101, 0)])
def test_the_threshold_is_a_tenth_of_the_diameter(shift, recall):
    assert_scores(
        compute_scores(POINTS, make_objects((0, shift, 0, 0, 0)), make_objects((0, 0, 0, 0, 0))), recall=recall
    )


def test_recall_takes_as_many_detections_as_there_are_objects():
    prediction = make_objects((0, 0, 0, 5, 0), (0, 9, 0, 5, 0), (0, 3, 0, 5, 0))
    assert_scores(
        compute_scores(POINTS, prediction, make_objects((0, 0, 0, 5, 0), (0, 3, 0, 5, 0))), recall=0.5, ap=5 / 6
    )


def test_a_symmetric_object_may_be_rotated():
    pair = make_objects((1, 0, 0, 5, math.pi / 2)), make_objects((1, 0, 0, 5, 0))
    actual = compute_scores(SurfaceDistance.from_points(POINTS, symmetric=[1]), *pair)
    assert (actual["recall"], compute_scores(POINTS, *pair)["recall"]) == (1, 0)
    assert math.isnan(actual["rotation_error_deg"])


@pytest.mark.parametrize("criterion", [POINTS, PixelDistance(SCANNER)])
def test_occluded_objects_are_ignored(criterion):
    truth = make_objects((0, 0, 0, 9, 0), (0, 3, 0, 9, 0), visible=torch.tensor([0.2, 0.9]))
    assert_scores(
        compute_scores(criterion, make_objects((0, 0.3, 0, 9, 2), (0, 3, 0, 9, 0)), truth),
        targets=1,
        recall=1,
        top1=1,
        ap=1,
    )


@pytest.mark.parametrize(
    ("row", "expected_top1"),
    [((0, 0.9, 0.9, -100, 0.7), 1), ((0, -0.9, 0, -100, 0), 1), ((0, 1.1, 0, -100, 0), 0), ((0, 0, 0, -100, 0.8), 0)],
)
def test_the_papers_criterion_holds_across_the_seam(row, expected_top1):
    assert_scores(
        compute_scores(PixelDistance(SCANNER), make_objects(row), make_objects((0, 0, 0, -100, 0))), top1=expected_top1
    )


def test_empty_images():
    assert_scores(
        compute_scores(POINTS, make_objects(), make_objects((0, 0, 0, 1, 0))), targets=1, recall=0, top1=0, ap=0
    )
    assert_scores(
        compute_scores(POINTS, make_objects((0, 0, 0, 1, 0)), make_objects()), targets=0, ap=0, best25_correct=0
    )


def test_metrics_collect_copy_and_reset():
    metrics = MetricCollection(
        [metric_type(POINTS) for metric_type in (PoseRecall, PoseAveragePrecision, PoseTop1, PoseError)]
    )
    exact = make_objects((0, 0, 0, 1, 0))
    for prediction in (exact, make_objects()):
        metrics.update([prediction], [exact])
    actual = pickle.loads(pickle.dumps(copy.deepcopy(metrics))).to("cpu").compute()
    assert_scores(actual, PoseRecall=0.5, PoseAveragePrecision=0.5, PoseTop1=0.5, translation_error=0)
    metrics.reset()
    metrics.update([exact], [exact])
    assert metrics.compute()["PoseRecall"] == 1


def test_bad_input_raises():
    with pytest.raises(ValueError, match="lacks labels"):
        PoseRecall(POINTS).update([make_objects()], [{"names": [], "poses": torch.zeros(0, 4, 4)}])
    with pytest.raises(ValueError, match="1 predictions for 0 targets"):
        PoseRecall(POINTS).update([make_objects()], [])


def score_on_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    metric, exact = PoseScores(POINTS), make_objects((0, 0, 0, 1, 0))
    for prediction in [[exact, exact], [make_objects()], []][rank]:
        metric.update([prediction], [exact])
    assert_scores(metric.compute(), targets=3, recall=2 / 3, ap=2 / 3)
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_processes_with_unequal_image_counts_agree(tmp_path):
    torch.multiprocessing.start_processes(score_on_rank, (tmp_path / "store",), nprocs=3, start_method="fork")


@pytest.mark.parametrize("symmetric", [False, True])
def test_bop_is_scored_on_its_own_models(tmp_path, symmetric):
    data = open_dataset(write_bop(tmp_path, [(1, np.eye(3), [0, 0, 1000])], symmetric=symmetric))
    metric = Evaluation(Subset(data, [0, 1]), ["other", "obj_000001"])
    metric.update(collate_ranges(data)[0], [make_objects((1, 0.014, 0, 1, 0)), make_objects((1, 0, 0, 1, math.pi))])
    assert_scores(metric.compute(), targets=2, correct=1 + symmetric)


def test_kitti_is_scored_on_the_ground_in_the_scans_frame(tmp_path):
    data = open_dataset(write_kitti(tmp_path))
    (batch,) = collate_ranges(data)
    on_van, too_far, outside_view, false, backwards = (9, 6.5, 0), (50, 0, 0), (5, -9, 0), (20, 0, 0), (10.5, 0.5, 3)
    prediction = make_objects(
        *((0, x, y, 1, angle) for x, y, angle in (on_van, too_far, outside_view, false, backwards))
    )
    metric = Evaluation(data, ["car"])
    metric.update(batch, [prediction | {"poses": batch.to_input.inverse() @ prediction["poses"]}])
    assert_scores(metric.compute(), targets=1, recall=1, ap=0.5, heading_within_45=0)


@pytest.mark.parametrize(("sensor", "recall"), [(SCANNER, 0.5), (CAMERA, 0)])
def test_other_data_is_scored_by_its_sensor(sensor, recall):
    truth = make_objects((0, 0, 0, 9, 0), (0, 3, 0, 9, 0), names=["b", "unknown"])
    batch = RangeBatch(torch.ones(1, 1, 2, 2), sensor, torch.eye(4)[None], ["a.png"], [truth])
    metric = Evaluation(None, ["a", "b"], POINTS)
    metric.update(batch, [make_objects((1, 0, 0, 9.5, 0))])
    assert_scores(metric.compute(), targets=2, recall=recall)
    with pytest.raises(ValueError, match=r"a\.png: has no truth"):
        metric.update(batch._replace(targets=[None]), [make_objects()])


def test_misspelled_and_unknown_labels_raise(tmp_path):
    truth = make_objects((0, 0, 0, 9, 0), names=["Tank"])
    batch = RangeBatch(torch.ones(1, 1, 2, 2), SCANNER, torch.eye(4)[None], ["a.png"], [truth])
    with pytest.raises(ValueError, match="'Tank' where the model has 'tank'"):
        Evaluation(None, ["tank"]).update(batch, [make_objects()])
    with pytest.raises(ValueError, match=r"\(drill\) name none .* obj_000001"):
        Evaluation(open_dataset(write_bop(tmp_path, [])), ["drill"])


def test_a_collection_keeps_metrics_with_different_thresholds_apart():
    criteria = {name: SurfaceDistance.from_points(POINTS, threshold=value) for name, value in [("a", 0.1), ("b", 0.3)]}
    metrics = MetricCollection({name: PoseRecall(criterion) for name, criterion in criteria.items()})
    for shift in (0, 0.2):  # the first update gives both metrics the same statistics
        metrics.update([make_objects((0, shift, 0, 1, 0))], [make_objects((0, 0, 0, 1, 0))])
    assert_scores(metrics.compute(), a=0.5, b=1)


def write_dataset(directory, truth, sensor=CAMERA):
    target = {"visible": torch.ones(len(truth["names"]))} | truth
    write_range_folder(directory, [RangeSample(torch.ones(1, 24, 32), sensor, torch.eye(4), "", target)])


def evaluate(directory, prediction, names=("a", "b"), **options):
    dataset = open_dataset(directory)
    metric = Evaluation(dataset, names, POINTS, **options)
    metric.update(collate_ranges(dataset)[0], [prediction])
    return metric.compute()


@pytest.mark.parametrize("names", [["c"], ["c", "a"], []])
def test_truth_that_names_none_of_the_labels_raises(tmp_path, names):
    write_dataset(tmp_path, make_objects(*[(0, 0, 0, 9, 0)] * len(names), names=names))
    with pytest.raises(ValueError, match=r"\(a, b\) name none .* such as c") if names == ["c"] else nullcontext():
        assert_scores(evaluate(tmp_path, make_objects()), targets=len(names))


@pytest.mark.parametrize("sensor", [CAMERA, SCANNER])
@pytest.mark.parametrize(
    ("names", "classes", "recall"),
    [(["car", "car"], ["car", "car"], 1), (["car", "van"], ["car", "van"], 1), (["van", "car"], ["car", "van"], 0),
     (["a", "a"], ["car", "car"], 0.5), (["a", "a"], ["a", "a"], 1)],
)  # fmt: skip
def test_truth_may_name_a_class(tmp_path, sensor, names, classes, recall):
    rows = (0, 0, 0, 9, 0), (1, 3, 0, 9, 0)
    write_dataset(tmp_path, make_objects(*rows, names=names), sensor)
    assert_scores(evaluate(tmp_path, make_objects(*rows), classes=classes), targets=2, recall=recall)


def test_the_meshes_of_a_class_share_its_number_of_detections(tmp_path):
    write_dataset(tmp_path, make_objects((0, 0, 0, 9, 0), names=["car"]))
    prediction = make_objects((0, 5, 0, 9, 0), (1, 0, 0, 9, 0))
    assert_scores(evaluate(tmp_path, prediction, classes=["car", "car"]), recall=0, ap=0.5)


@pytest.mark.parametrize("sensor", [CAMERA, SCANNER])
@pytest.mark.parametrize(
    ("declared", "angle", "recall"),
    [(None, math.pi, 1), (None, math.pi / 2, 0), ({"a": {}}, math.pi, 0), ({"b": {}}, math.pi, 1),
     ({"part": {"symmetries_continuous": [{"axis": [0, 0, 2]}]}}, 1.0, 1)],
)  # fmt: skip
def test_declared_symmetries_replace_the_models_own(tmp_path, sensor, declared, angle, recall):
    write_dataset(tmp_path, make_objects((0, 0, 0, 9, 0), names=["a"]), sensor)
    if declared:
        write_json(tmp_path / "symmetries.json", declared)
    half_turns = [make_objects((0, 0, 0, 0, 0), (0, 0, 0, 0, math.pi))["poses"]] * 2
    scores = evaluate(tmp_path, make_objects((0, 0, 0, 9, angle)), classes=["part", "b"], symmetries=half_turns)
    assert_scores(scores, recall=recall)
    assert math.isnan(scores["rotation_error_deg"])


JSON_VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=2),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.sampled_from(["axis", "offset"]), values),
)


@given(st.dictionaries(st.sampled_from(["symmetries_discrete", "symmetries_continuous", "typo"]), JSON_VALUES))
def test_any_symmetries_file_is_read_or_named(tmp_path_factory, entry):
    directory = tmp_path_factory.mktemp("symmetries")
    write_dataset(directory, make_objects(names=[]))
    write_json(directory / "symmetries.json", {"a": entry})
    try:
        symmetries = open_dataset(directory).read_symmetries()["a"]
    except ValueError as error:
        assert "symmetries.json" in str(error)  # noqa: PT017
    else:
        assert "typo" not in entry
        assert symmetries.isfinite().all()
