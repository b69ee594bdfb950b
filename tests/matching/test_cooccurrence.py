import numpy as np
import pytest
import torch

import ftorch
from ftorch import ops
from ftorch.draw.paper import draw_match_maps
from ftorch.geometry.poses import make_poses
from ftorch.matching.cooccurrence import PaperMatcher, PaperNetworks
from ftorch.synthesis import render_depth, vehicle
from tests.matching.scene_fixtures import assert_pose, preprocess


def rescale(matcher, sample):
    (scaled,) = matcher.rescale_images(preprocess(sample.depth[None], sample.sensor))
    return scaled.ranges


def test_keeps_the_best_25_exact_scores(detector, scenes):
    detector.method, detector.min_score = "paper", 0
    ranges = rescale(PaperMatcher(detector.bank), scenes[0])
    volume = ops.match_scores(ranges[:, None], detector.bank.masks, step=float(detector.bank.radii.max()))
    assert torch.equal(detector(scenes[0].depth[None], scenes[0].sensor).scores, volume.flatten().topk(25).values)


def test_finds_a_silhouette_against_the_sky(detector):
    sensor = ftorch.SphericalSensor(0.003, 0.003, 40, 20)
    pose = make_poses(detector.bank.rotations[190], torch.tensor([2.0, 0.5, 85.0]))
    detector.method = "paper"
    detections = detector(render_depth([vehicle("tank")], pose[None], sensor, (40, 80))[None], sensor)
    assert detections.labels[0] == 1
    assert_pose(detections.poses[0], pose.double() @ detector.bank.from_file[1], meters=1.5, degrees=15)


@torch.no_grad()
def test_networks_limit_the_templates_that_are_matched(bank, scenes):
    networks = PaperNetworks(bank)
    networks.output_bias.view(-1)[100:125] = 50
    matcher = PaperMatcher(bank, networks)
    planes, origins = matcher.encode_windows(rescale(matcher, scenes[0]))
    scores, templates = matcher.find_best_templates(planes, origins.flatten()[:300])
    expected = matcher.score_templates(planes, origins.flatten()[:300])[:, 100:125].max(1)
    assert torch.equal(scores, expected.values)
    assert torch.equal(templates, expected.indices + 100)


def test_maps_show_what_the_networks_miss(detector, scenes, monkeypatch):
    with pytest.raises(ValueError, match="--config paper"):
        draw_match_maps(scenes[0].depth, scenes[0].sensor, detector)
    monkeypatch.setattr(detector, "networks", PaperNetworks(detector.bank))
    _, exact, indexed, difference = np.split(draw_match_maps(scenes[0].depth, scenes[0].sensor, detector)[16:], 4, 1)
    assert (exact != indexed).any()
    assert np.array_equal((exact != indexed).any(2)[:-1, 1:-1], (difference != 255).any(2)[:-1, 1:-1])
