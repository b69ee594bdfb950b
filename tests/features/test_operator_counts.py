"""Bounds on what one call launches on a GPU. Shapes are static, so the kernels need not run to be counted."""

import pytest
import torch

import ftorch
from ftorch.features import pipeline
from ftorch.features.recognition import search
from ftorch.ops import use_backend
from tests.kernels.harness import DEVICE, count_variants, get_kernel_names, record_launches
from tests.operator_counts import count_operators


@pytest.fixture
def skip_kernels(monkeypatch):
    """Without a GPU no kernel runs, so the results that torch reads are replaced: each image has one feature."""
    if DEVICE == "cuda":
        return
    select_features, propose_positions = pipeline.select_features, pipeline.propose_positions

    def propose_nothing(*args, **kwargs):
        proposals = propose_positions(*args, **kwargs)
        proposals.batch.numpy()[:] = -1
        return proposals

    def select_first_row(*args):
        features = select_features(*args)
        features.batch.numpy()[:], features.batch.numpy()[0] = -1, 0
        return features

    monkeypatch.setattr(pipeline, "propose_positions", propose_nothing)
    monkeypatch.setattr(pipeline, "select_features", select_first_row)


@pytest.mark.usefixtures("skip_kernels")
@pytest.mark.parametrize(
    ("function", "max_operators", "max_synchronizations"),
    [(ftorch.detect_junctions, 100, 1), (ftorch.feature_transform, 500, 2)],
)
def test_operator_and_synchronization_counts(function, max_operators, max_synchronizations):
    images = torch.nn.functional.pad(torch.ones(1, 1, 20, 20, device=DEVICE), (20, 20, 10, 10))
    with record_launches(run=DEVICE == "cuda"):
        function(images)  # fills the caches of constant tensors
        with count_operators() as counts:
            function(images)
    assert counts.operators["_fit_regions"] >= 7
    assert counts.operator_count <= max_operators, counts.operators
    assert counts.synchronization_count <= max_synchronizations, counts.synchronizations


def test_matcher_operator_and_synchronization_counts(monkeypatch):
    """One pattern in one octave. The keypoints come from torch, since the shapes in hashing depend on them."""
    image = torch.nn.functional.pad(torch.ones(1, 1, 60, 80, device=DEVICE), (20, 20, 20, 20))
    matcher = ftorch.FeatureMatcher([image[0]], scale=(0.7, 1.4))
    with use_backend("torch"):
        keypoints = search.detect_keypoints(50 * image, None, config=matcher.config)
    monkeypatch.setattr(search, "detect_keypoints", lambda *args, **kwargs: keypoints)
    with record_launches(run=DEVICE == "cuda"):
        matcher(image)
        with count_operators() as counts:
            matcher(image)
    assert counts.operators["_update_poses"] == 2 * 7  # with the restarts
    assert counts.operator_count <= 2150, counts.operators
    assert counts.synchronization_count <= 10, counts.synchronizations


@pytest.mark.usefixtures("skip_kernels")
def test_no_kernel_is_specialized_on_a_size_or_a_count():
    launch_lists = []
    for shape, scales in (((1, 1, 32, 48), (1,)), ((3, 3, 17, 23), (1, 2))):
        with record_launches(run=DEVICE == "cuda") as launches:
            ftorch.feature_transform(torch.rand(shape, device=DEVICE), scales=scales)
        launch_lists.append(launches)
    assert len(get_kernel_names(launches)) == 16
    assert count_variants(launch_lists[0]) == count_variants(launch_lists[0] + launch_lists[1])
