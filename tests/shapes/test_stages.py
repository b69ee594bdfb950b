"""Each stage of the shape search, called alone."""

import math

import pytest
import torch

from ftorch.ops.affine import apply_affine
from ftorch.shapes import Energy, ShapeModel, ShapeSearch, ShapeSearchConfig
from ftorch.shapes.alignment import Aligner
from ftorch.shapes.beam import search_neighboring_views
from ftorch.shapes.coarse import propose_hypotheses
from ftorch.shapes.contours import fill_contours
from ftorch.shapes.descent import descend_modes
from ftorch.shapes.gradients import GradientPyramid, convert_to_gray
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.scoring import Scorer
from ftorch.shapes.suppression import suppress_duplicates
from tests.shapes.figures import ELL, compute_iou, draw_polygon, make_photo

CONFIG = ShapeSearchConfig()
OPTIONS = {"energy": Energy(), "config": CONFIG}


def make_stages(model, gray, config=CONFIG):
    samples = ShapeSearch(model).samples
    pyramid = GradientPyramid(gray, max_size=100, **OPTIONS)
    return Aligner(model, samples, pyramid, config), Scorer(samples, pyramid, config)


def make_hypotheses(mask, *, views, size, offset=(0, 0)):
    """One hypothesis for each label, at the mask's centroid."""
    center = mask.nonzero().float().mean(0).flip(0) + torch.tensor(offset)
    transforms = torch.cat([size * torch.eye(2), center[:, None]], 1).expand(1, len(views), 1, 2, 3)
    return Hypotheses(torch.tensor(views).view(1, -1, 1), transforms, torch.zeros(1, len(views), 1))


def test_an_isolated_hole_is_interpolated_and_a_large_one_is_background():
    image = torch.ones(1, 1, 4, 12)
    image[..., 1, 1] = image[..., 8:] = math.nan
    gray = convert_to_gray(image, **OPTIONS)[0, 0]
    assert not gray[:, :8].any()
    assert (gray[:, 8:] > 0).all()


def test_cells_beside_a_maximum_are_proposed_too(model):
    search, gray = ShapeSearch(model), make_photo(draw_polygon(ELL, 48))
    options = {"sizes": [48], "cells_per_size": 16, "peak_count": 9, "views_per_peak": 1, **OPTIONS}
    counts = []
    for tolerance in (0, 0.4):
        proposals, _ = propose_hypotheses(gray, search.templates, peak_tolerance=tolerance, **options)
        centers = proposals.transforms[0, 0, :, :, 2]
        counts.append(int(((centers - centers[0]).norm(dim=1) < 5).sum()))
    assert counts[0] == 1 < counts[1]


def test_the_coarse_level_prefers_a_whole_faint_outline_to_strong_stripes(model):
    mask, stripes = draw_polygon(ELL, 48, (32, 36), shape=(72, 144)), torch.arange(144) % 12 < 6
    gray = make_photo(mask, contrast=0.02, noise=0.002) + stripes * (torch.arange(144) > 72)
    options = {"sizes": [48], "cells_per_size": 16, "peak_count": 1, "views_per_peak": 1, "peak_tolerance": 0}
    proposals, _ = propose_hypotheses(gray, ShapeSearch(model).templates, **options, **OPTIONS)
    assert (proposals.transforms[0, 0, 0, :, 2] - mask.nonzero().float().mean(0).flip(0)).norm() < 4


def test_alignment_ignores_edges_beside_the_outline(model):
    mask = draw_polygon(ELL, 100, (80, 70), shape=(140, 160))
    distractor = draw_polygon(ELL, 100, (86, 64), shape=(140, 160)) & (torch.arange(160) // 12 % 2 == 0)
    aligner, _ = make_stages(model, make_photo(mask) + make_photo(distractor & ~mask, contrast=-0.3, noise=0))
    aligned = aligner.fit_affine(make_hypotheses(mask, views=[2], size=106, offset=(-4, 4)), steps=(0.025, 0.015))
    contours = apply_affine(aligned.transforms[0, 0], model.landmarks[2])
    assert compute_iou(fill_contours(contours, mask.shape)[0], mask) > 0.97


def test_the_modes_fit_an_outline_between_two_views():
    thin, mask, thick = (
        draw_polygon(
            ELL + torch.tensor([[0, 0], [t, 0], [t, -t], [0, -t], [0, 0], [0, 0]]), 100, (64, 64), shape=(128, 128)
        )
        for t in (-0.04, 0, 0.04)
    )
    model, image, ious = ShapeModel.from_masks([thin, thick]), make_photo(mask), []
    for stiffness in (2e-4, CONFIG.mode_stiffness, 1e3):
        aligner, _ = make_stages(model, image, ShapeSearchConfig(mode_stiffness=stiffness))
        initial = make_hypotheses(thick, views=[1], size=100)
        fitted, deformation = aligner.fit_deformation(initial, steps=CONFIG.deformation_steps)
        contours = apply_affine(fitted.transforms, deformation.move_landmarks(model, fitted.views))
        ious.append(compute_iou(fill_contours(contours[0, 0], mask.shape)[0], mask))
    flexible, default, rigid = ious
    assert flexible > rigid + 0.02
    assert default > rigid


@pytest.mark.parametrize("method", ["beam", "paper"])
def test_the_search_over_views_moves_toward_the_true_view(model, method):
    mask = draw_polygon(ELL, 50, angle=0.4)
    aligner, scorer = make_stages(model, make_photo(mask))
    initial, stages = make_hypotheses(mask, views=[0, 5], size=54), {"aligner": aligner, "scorer": scorer}
    if method == "beam":
        actual, _ = search_neighboring_views(initial, beam_width=2, verify=lambda hypotheses: hypotheses, **stages)
    else:
        actual = descend_modes(initial, model.with_anchor("paper"), beam_width=1, **stages)
    assert actual.views[0, 0, 0] >= 2  # the affine map makes up the remaining rotation


@pytest.mark.parametrize(
    ("part_size", "part_score", "expected"),
    [(25, 2.1, [True, False]), (25, 4.0, [False, True]), (12, 2.5, [True, True])],
)
def test_an_object_wins_a_near_tie_with_a_large_part(part_size, part_score, expected):
    boxes = torch.tensor([[0.0, 0, 50, 50], [0, 0, part_size, part_size]])
    assert suppress_duplicates(boxes, torch.tensor([2.0, part_score]), CONFIG).tolist() == expected
