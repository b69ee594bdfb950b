"""The template proposals: their encoding, the indexer, and the transfer of its weights."""

import itertools
import math

import pytest
import torch

import ftorch
from ftorch.matching.proposals.candidates import ExactIndex
from ftorch.matching.transfer import transfer_weights
from ftorch.ops.cooccurrence import list_window_origins
from ftorch.ops.detection.signed_pairs import encode_signed_pairs
from ftorch.training.validation import is_best_indexed
from tests.conftest import VEHICLES
from tests.matching.scene_fixtures import preprocess


def test_signed_pairs_equal_a_loop():
    depth, mask = torch.randn(7, 8, 2) * 4, torch.rand(3, 4, 2) > 0.2
    bits = encode_signed_pairs(depth, mask)
    offsets = [(sign * dy, sign * dx) for dy, dx in [(0, 2), (2, 2), (2, 0), (2, -2)] for sign in (1, -1)]
    for (index, (dy, dx)), y, x, n in itertools.product(enumerate(offsets), range(3), range(4), range(2)):
        step, opposite = (depth[y + 2 + s * dy, x + 2 + s * dx, n] - depth[y + 2, x + 2, n] for s in (1, -1))
        expected = [step > 0.4 * math.hypot(dy, dx), step - 2 * abs(opposite) > 1.2 * math.hypot(dy, dx)]
        assert bits[2 * index : 2 * index + 2, y, x, n].tolist() == [int(bit & mask[y, x, n]) for bit in expected]


def test_indexer_at_given_windows_is_its_convolution(detector):
    filters, indexer = next(detector.proposer.templates.iterate_groups())
    planes = torch.randint(0, 5, (1, filters.size[0] + 2, filters.size[1] + 3, 16), dtype=torch.int8)
    origins = list_window_origins(planes, filters.size).flatten()
    windows, templates = (dense[0].flatten(1).T for dense in indexer(planes.permute(0, 3, 1, 2)))
    for is_training, tolerance in ((True, 1e-4), (False, 0.02)):
        with torch.set_grad_enabled(is_training):
            torch.testing.assert_close(indexer.window_scores(planes[0], origins), windows, atol=tolerance, rtol=0)
            actual = indexer.template_scores(planes[0], origins.expand(2, -1)).transpose(0, 1).flatten(1)
            torch.testing.assert_close(actual, templates, atol=tolerance, rtol=0)


@torch.no_grad()
def test_svd_indexer_finds_the_best_template_of_the_best_window(detector, scenes):
    filters, indexer = next(detector.proposer.templates.iterate_groups())
    for sample in scenes:
        (pyramid,) = detector.proposer.templates.build_pyramids(preprocess(sample.depth[None], sample.sensor))[1]
        origins = pyramid.origins[indexer.window_scores(pyramid.planes, pyramid.origins).argmax(0)][:, None]
        predicted, exact = (index.template_scores(pyramid.planes, origins) for index in (indexer, ExactIndex(filters)))
        assert is_best_indexed(predicted[:, 0], exact[:, 0])[sample.target["labels"]].all()


def test_adding_a_mesh_keeps_the_trained_weights(bank):
    old = ftorch.RangeDetector(bank)
    for weights in old.parameters():
        weights.data += torch.randn_like(weights)
    new = transfer_weights(old, ftorch.render_templates(["builtin:carrier", *VEHICLES[::-1]], views="ground"))
    assert new.bank.size_groups() == [[0], [1, 2]]
    for stage in ("refiner", "verifier"):
        torch.testing.assert_close(getattr(new, stage).state_dict(), getattr(old, stage).state_dict(), rtol=0, atol=0)
    new_templates, old_templates = new.proposer.templates, old.proposer.templates
    assert torch.equal(new_templates.indexers[1].template_decoder, old_templates.indexers[0].template_decoder.flip(0))
    assert torch.equal(new_templates.filters[1].weights[:1080], old_templates.filters[0].weights[1080:])
    with pytest.raises(ValueError, match=r"does not fit.*carrier"):
        transfer_weights(new, bank)
