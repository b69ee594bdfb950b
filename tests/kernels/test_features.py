"""The kernel of each stage of feature detection, against its reference implementation."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import ftorch
from benchmarks.features_scenes import make_junction_scene, make_stroke_scene, stack_with_noise
from ftorch.features import FeatureConfig
from ftorch.features.pipeline import make_proposal_rule, select_features
from ftorch.features.preprocessing import normalize_images
from ftorch.ops import region_selection, use_backend
from ftorch.ops.compositing import render_features
from ftorch.ops.feature_proposals import Proposals, propose_positions
from ftorch.ops.feature_table import KINDS, MODEL_BY_KIND, REJECTED
from ftorch.ops.feature_windows import extract_windows
from ftorch.ops.normalization import normalize_by_noise
from ftorch.ops.point_suppression import suppress_points
from ftorch.ops.region_initialization import estimate_geometries
from ftorch.ops.regions import MODELS
from ftorch.ops.smoothing import blur_weighted
from tests.kernels.harness import DEVICE, assert_compiles, record_launches

CONFIG = FeatureConfig()
SCENES = stack_with_noise([make_junction_scene(1), make_stroke_scene(1)], 0.02)
SCENES[0, :, :10, :10] += 0.5  # an X junction
SCENES[0, :, 10:20, 10:20] += 0.5
IMAGES = torch.cat([SCENES, 2 - SCENES**2], 1).to(DEVICE)


def compare_backends(run, *, atol=1e-4, rtol=1e-4):
    with use_backend("torch"):
        expected = run()
    with record_launches() as launches:
        actual = run()
    assert launches
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)
    return actual


def normalize_on_torch(images, mask=None):
    with use_backend("torch"):
        return normalize_images(images, mask, noise=None, config=CONFIG)


@pytest.fixture(scope="module")
def features():
    with use_backend("torch"):
        return ftorch.features.detect_features(IMAGES, scales=(1, 2))


@pytest.mark.parametrize(("shape", "noise"), [((3, 2, 5, 7), None), ((3, 1, 6, 4), 2.0), ((3, 1, 1, 1), None)])
def test_normalization(shape, noise):
    images = (100 + 5 * torch.randn(shape, device=DEVICE)).mT
    images[0, 0, 0, 0], images[1] = torch.inf, torch.nan
    mask = torch.rand_like(images[:1, :1]) > 0.05 if noise is None else None
    compare_backends(partial(normalize_by_noise, images, mask, noise=noise, contrast_floor=0.1))


def test_weighted_blur():
    values, weights = torch.rand(2, 2, 9, 7, device=DEVICE).mT, torch.rand(2, 1, 7, 9, device=DEVICE)
    weights[..., :5, :5] = 0
    compare_backends(partial(blur_weighted, values, weights, 0.7))


@pytest.mark.parametrize("kind", ["corner", "edge", "bar", "blob"])
def test_proposals_are_padded_or_truncated_to_the_capacity(kind):
    images = torch.nn.functional.avg_pool2d(IMAGES, 6)[..., :15]
    mask = torch.ones_like(images[:, :1], dtype=torch.bool)
    mask[0, :, :6, :4] = False
    images = normalize_on_torch(images, mask)
    rule = make_proposal_rule(kind, 0.3, CONFIG)._replace(sigma=0.6, integration_sigma=0.7)
    propose = partial(propose_positions, images.values, images.valid, rule)
    complete = compare_backends(partial(propose, capacity=None), atol=1e-3)
    assert set(complete.batch.tolist()) == {0, 1}
    capacity = len(complete.batch) + (2 if kind in ("corner", "edge") else -2)
    with record_launches():
        assert propose(capacity=capacity).batch.tolist() == [*complete.batch.tolist(), REJECTED, REJECTED][:capacity]


def test_windows_and_initial_geometries():
    images = normalize_on_torch(IMAGES, torch.rand_like(IMAGES[:, :1]) > 0.1)
    batch, xy = torch.tensor([0, 1], device=DEVICE), torch.tensor([[1.5, 40.5], [50.3, 29.8]], device=DEVICE)
    options = {"clutter_fraction": images.clutter_fraction + 0.1, "taper_exponents": (0.1, 3.5)}
    extract = partial(extract_windows, images.values, images.valid, batch, xy, **options)
    columns = compare_backends(
        lambda: {name: column for name, column in extract().columns().items() if name != "values"}
    )
    windows = replace(extract(), **columns)
    compare_backends(lambda: extract().values * windows.weights[:, None])
    windows = replace(windows, values=torch.randn_like(windows.values), weights=torch.rand_like(windows.weights))
    compare_backends(partial(estimate_geometries, windows, list(MODELS)[::-1]))


@pytest.mark.parametrize("detector", CONFIG.detectors, ids=lambda detector: detector.models[0])
def test_selection_and_vetoes(detector, features, monkeypatch):
    """Each kind of feature is proposed to each detector. The fits come from torch, since the interpreter is slow."""
    fit_models = region_selection.fit_models

    def fit_on_torch(*arguments):
        with use_backend("torch"):
            return fit_models(*arguments)

    monkeypatch.setattr("ftorch.features.pipeline.fit_models", fit_on_torch)
    is_own = torch.tensor([MODEL_BY_KIND[kind] in detector.models for kind in KINDS], device=DEVICE)[features.kinds]
    ranks = ftorch.ops.groups.compute_group_ranks(features.kinds, features.scores.where(features.scales == 1, 0))
    examples = features[(ranks < 1 + is_own) & (features.scales == 1)]
    upsampled = IMAGES.repeat_interleave(2, 2).repeat_interleave(2, 3)
    proposals = Proposals(examples.batch, examples.xy + 0.3, examples.scores if detector.proposal == "corner" else None)

    def select():
        selected = select_features(normalize_on_torch(upsampled).downsample(2), proposals, detector, 1.0, CONFIG)
        return selected.batch, selected[selected.batch != REJECTED].columns()

    batch, _ = compare_backends(select, atol=2e-3, rtol=2e-3)
    assert 0 < (batch == REJECTED).sum() < len(batch)


@pytest.mark.parametrize("greedy", [False, True])
def test_point_suppression(greedy):
    batch, xy = torch.randint(-1, 2, (300,), device=DEVICE), 30 * torch.rand(2, 300, device=DEVICE).T - 5
    xy[batch == REJECTED], xy[1] = torch.nan, xy[0].nan_to_num()
    xy[:2] = xy[:2].nan_to_num()
    assert 20 < compare_backends(partial(suppress_points, batch, xy, 3.0, greedy=greedy)).sum() < 150


def test_compositing(features):
    rows = torch.cat([(features.kinds == kind).nonzero()[-1:, 0] for kind in range(len(KINDS))])
    examples = features[rows.flip(0)]
    examples = replace(examples, xy=14 * torch.rand_like(examples.xy) - 2, scales=1 + rows % 2)
    assert {MODEL_BY_KIND[name] for name in examples.names} == set(MODELS)
    compare_backends(partial(render_features, examples, torch.Size((9, 17)), opaque_radius=2.0, transparent_radius=4.5))


def test_compiles(features):
    with record_launches(run=False) as launches:
        images = normalize_images(IMAGES, IMAGES[:, :1] > 0, noise=None, config=CONFIG)
        for detector in CONFIG.detectors:
            rule = make_proposal_rule(detector.proposal, 1.0, CONFIG)
            select_features(
                images, propose_positions(images.values, images.valid, rule, capacity=8), detector, 1.0, CONFIG
            )
        suppress_points(features.batch, features.xy, 4.0)
        render_features(features, IMAGES.shape[2:], opaque_radius=2.0, transparent_radius=4.5)
    assert_compiles([launch for launch in launches if launch[0].fn.__name__ != "_fit_regions"], architectures=[90])
