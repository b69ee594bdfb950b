import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.metrics import KittiAveragePrecision
from ftorch.metrics.kitti import compute_box_ious


def make_fields(x=0.0, y=1.7, z=20.0, angle=0.0, length=4.0, truncation=0, occlusion=0, pixel_height=50):
    return [truncation, occlusion, 0, 500, 150, 600, 150 + pixel_height, 1.5, 1.6, length, x, y, z, angle]


def make_labels(*rows):
    """From rows of (name, fields, score)."""
    fields = torch.tensor([row[1] for row in rows], dtype=torch.float64).reshape(-1, 14)
    return {"names": [row[0] for row in rows], "fields": fields, "scores": torch.tensor([row[2] for row in rows])}


def rasterize_footprint(fields):
    x, z = np.meshgrid(np.arange(-4, 4, 0.01) + 0.005 - fields[10], np.arange(16, 24, 0.01) + 0.005 - fields[12])
    cos, sin = math.cos(fields[13]), math.sin(fields[13])
    return (abs(x * cos - z * sin) < fields[9] / 2) & (abs(x * sin + z * cos) < fields[8] / 2)


OFFSETS = st.sampled_from([0, 1e-7, 1e-4, 0.8, 1]) | st.floats(-1, 1)


@given(OFFSETS, OFFSETS, OFFSETS, OFFSETS, st.floats(-4, 4), st.sampled_from([0, math.pi / 2, math.pi]))
def test_ious_against_rasterization(x, y, z, angle_offset, angle, quarter_turns):
    first, second = make_fields(angle=angle), make_fields(x, 1.7 + y, 20 + z, angle + angle_offset + quarter_turns)
    area = (rasterize_footprint(first) & rasterize_footprint(second)).sum() * 1e-4
    volume = area * (1.5 - abs(y))
    actual = compute_box_ious(*torch.tensor([[first], [second]], dtype=torch.float64)).flatten().tolist()
    assert actual == pytest.approx([volume / (19.2 - volume), area / (12.8 - area)], abs=0.01)


def test_ious_of_boxes_with_coincident_edges():
    for angle in np.linspace(-4, 4, 200):
        shifted = make_fields(math.cos(angle), z=20 - math.sin(angle), angle=angle)
        others = [
            make_fields(angle=angle),
            make_fields(angle=angle + math.pi),
            make_fields(angle=angle, length=3),
            shifted,
        ]
        fields = torch.tensor(others, dtype=torch.float64)
        assert compute_box_ious(fields[:1], fields)[1, 0].tolist() == pytest.approx([1, 1, 0.75, 0.6], abs=1e-4), angle


@given(st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=1, max_size=150), st.integers(0, 100))
def test_ap40_against_a_loop(rows, missed_count):
    target_count = sum(is_true for _, is_true in rows) + missed_count + 1
    true_scores = sorted((score for score, is_true in rows if is_true), reverse=True)
    precisions, recall = [], 0
    for index, threshold in enumerate(true_scores):
        if index + 1 == len(true_scores) or (index + 2) / target_count - recall >= recall - (index + 1) / target_count:
            precisions.append(np.mean([is_true for score, is_true in rows if score >= threshold]))
            recall += 1 / 40
    expected = sum(max(precisions[index:]) for index in range(1, len(precisions))) / 40
    truth = [("Car", make_fields(x=10 * index), 0) for index in range(target_count)]
    positions = iter(range(target_count))
    prediction = [("Car", make_fields(x=10 * next(positions) if is_true else -50), score) for score, is_true in rows]
    assert KittiAveragePrecision()([make_labels(*prediction)], [make_labels(*truth)])["ap40_3d"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("truth", "prediction", "expected_3d", "expected_bev"),
    [
        (("Car", make_fields()), ("Car", make_fields(x=0.7)), 1, 1),
        (("Car", make_fields()), ("Car", make_fields(x=0.71)), 0.25, 0.25),
        (("Car", make_fields()), ("Car", make_fields(y=2)), 0.25, 1),
        (("Car", make_fields()), ("Van", make_fields()), 0.5, 0.5),
        (("Car", make_fields()), ("Car", make_fields(pixel_height=24)), 0.5, 0.5),
        (("Van", make_fields()), ("Car", make_fields()), 1, 1),
        (("Truck", make_fields()), ("Car", make_fields()), 0.5, 0.5),
        (("Car", make_fields(occlusion=1, truncation=0.3)), ("Van", make_fields()), 0.5, 0.5),
        (("Car", make_fields(occlusion=2)), ("Van", make_fields()), 1, 1),
        (("Car", make_fields(truncation=0.31)), ("Car", make_fields()), 1, 1),
        (("Car", make_fields(pixel_height=25)), ("Van", make_fields()), 1, 1),
    ],
)
def test_moderate_cars(truth, prediction, expected_3d, expected_bev):
    """Each scan has one exactly detected car, and the given object and detection, which scores higher."""
    car, metric = ("Car", make_fields(x=10), 0.5), KittiAveragePrecision()
    metric.update([make_labels(car, (*prediction, 0.9))] * 44, [make_labels(car, (*truth, 0))] * 44)
    metric.update([make_labels()], [make_labels()])
    assert metric.compute() == pytest.approx({"ap40_3d": expected_3d, "ap40_bev": expected_bev})
