"""The ops that place contours on a gradient atlas."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from ftorch.ops import contour_energy
from ftorch.ops.atlas import AgreementKernel, Atlas, Contours, Surface
from ftorch.ops.contour_features import extract_contour_features
from ftorch.ops.contour_fit import FitOptions, fit_contours
from ftorch.ops.contour_score import (
    ScoreOptions,
    Shifts,
    compute_edge_agreement,
    compute_shading_agreement,
    score_contours,
)
from ftorch.ops.filters import gaussian_blur
from tests.kernels.harness import DEVICE
from tests.ops.parity import assert_kernel_equals_reference

KERNEL = AgreementKernel(sigma=0.25, hidden=0.2, signed=False)
SHIFTS = Shifts(offsets=torch.tensor([[0, 0], [0.1, -0.05], [-0.2, 0]]), weights=torch.tensor([1, -0.2, -0.3]))
OPTIONS = FitOptions(
    steps=torch.tensor([0.04, 0.02]),
    min_step=0.8,
    stiffness=torch.linspace(1e-4, 1e-3, 26),
    reweighting_rounds=2,
    reweighting_sigma=0.7,
    kernel=KERNEL,
)
TRANSFORMS = torch.tensor([[[[24.0, 2, 20], [-1, 22, 19]], [[44, 0, 30], [3, 40, 12]]]] * 2)  # one in each octave


def make_atlas(gradients):
    """Octaves of 40x40 and 20x20 pixels. Sizes above 30 use the second."""
    coarse = F.pad(F.avg_pool2d(gradients, 2), (0, 20, 2, 2))
    return Atlas(torch.cat([gradients, coarse], 2), torch.tensor([[1, 1, 40, 40, 0, 0], [0.5, 0.5, 20, 20, 0, 42]]), 30)


def make_circles(point_count=37):
    normals = torch.view_as_real(torch.polar(torch.ones(()), torch.arange(point_count) * math.tau / point_count))
    normals = normals.expand(2, 2, -1, -1)
    return Contours(points=normals / 2, normals=normals, weights=torch.full((2, 2, point_count), 1 / point_count))


def make_random_atlas():
    return make_atlas(3 * gaussian_blur(torch.randn(2, 2, 40, 40), 1.5))


def test_the_fit_recovers_an_ellipse():
    y, x = torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")
    image = gaussian_blur(((x - 21) / 13).hypot((y - 18) / 11).le(1).float(), 0.7)
    atlas = make_atlas(2 * torch.stack(torch.gradient(image)[::-1]).expand(2, -1, -1, -1))
    (x_row, y_row), _ = (fitted := fit_contours(atlas, make_circles(), TRANSFORMS, options=OPTIONS)[0])[0]
    actual = torch.stack([x_row[2], y_row[2], x_row[:2].norm(), y_row[:2].norm()])
    torch.testing.assert_close(actual, torch.tensor([21.0, 18, 26, 22]), atol=0.6, rtol=0)
    assert fitted.isfinite().all()


def test_edge_agreement_follows_its_definition():
    atlas, (points, normals, _) = make_random_atlas(), make_circles(5)
    options = {"shifts": SHIFTS, "tolerance": 0.03, "min_tolerance": 0.8, "kernel": KERNEL}
    actual = compute_edge_agreement(atlas, points, normals, TRANSFORMS, **options)
    for image, octave, index in torch.ones(actual.shape).nonzero().tolist():
        linear, translation = TRANSFORMS[image, octave].split(2, 1)
        size, point = linear.norm() / math.sqrt(2), linear @ points[0, 0, index] + translation[:, 0]
        normal = F.normalize(linear.inverse().T @ normals[0, 0, index], dim=0)
        positions = [point + step * max(0.03 * size, 0.8) * normal for step in (-1, 0, 1)]
        positions = torch.stack([*positions, *(point + size * SHIFTS.offsets[1:])])
        gradients = F.avg_pool2d(atlas.images[image, None, :, :40], 2**octave)
        energies = contour_energy(gradients, (positions[None] + 0.5) / 2**octave - 0.5, normal, sigma=0.25)[0]
        agreements = 1 + energies / math.log(0.2)
        expected = agreements[:3].max() + agreements[3:] @ SHIFTS.weights[1:]
        assert float(actual[image, octave, index]) == pytest.approx(float(expected), abs=1e-4)


def test_shading_agreement_is_high_for_any_light_and_only_for_shading():
    bases = torch.linalg.qr(torch.randn(2 * 144, 3)).Q.T.reshape(3, 2, 144)
    shaded = F.normalize(torch.einsum("nl,lxs->nxs", torch.randn(3, 3), bases), dim=1)
    gradients = torch.cat([shaded, F.normalize(torch.randn(3, 2, 144), dim=1), 0 * shaded]).view(9, 2, 12, 12)
    atlas = Atlas(gradients, torch.tensor([[1.0, 1, 12, 12, 0, 0]]), 30)
    points = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0)).flip(1)
    inputs = (tensor.expand(9, *tensor.shape) for tensor in (points, bases, torch.eye(2, 3)))
    true, unrelated, constant = compute_shading_agreement(
        atlas, *inputs, shifts=Shifts(torch.zeros(1, 2), torch.ones(1))
    ).split(3)
    assert (true > 0.6).all()
    assert (unrelated.abs() < 0.15).all()
    assert not constant.any()


def assert_parity(op, *arguments, **options):
    arguments, options = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), (arguments, options))
    assert_kernel_equals_reference(lambda: op(*arguments, **options), atol=2e-3)


def make_surface(count):
    return Surface(torch.rand(2, 2, count, 2) - 0.5, 0.1 * torch.randn(2, 2, 3, 2, count))


@pytest.mark.parametrize("mode_count", [0, 9])
def test_the_fit_kernel_equals_the_reference(mode_count):
    modes = 0.05 * torch.randn(2, 2, 37, 2, mode_count) if mode_count else None
    assert_parity(fit_contours, make_random_atlas(), make_circles(), TRANSFORMS, modes=modes, options=OPTIONS)


@pytest.mark.parametrize(("surface_count", "signed", "penalty"), [(37, False, 0.5), (0, True, -0.5)])
def test_the_score_kernel_equals_the_reference(surface_count, signed, penalty):
    options = ScoreOptions(
        shifts=SHIFTS,
        tolerance=0.03,
        min_tolerance=0.8,
        kernel=KERNEL._replace(signed=signed),
        outline_count=20,
        baseline_agreement=0.2,
        outline_only_penalty=penalty,
        shading_weight=1.2,
        shading_baseline=1e-4,
        stretch_penalty=0.25,
        support_exponent=0.22,
    )
    inputs = make_random_atlas(), make_circles(), make_surface(surface_count), TRANSFORMS
    assert_parity(score_contours, *inputs, edge_counts=1 + 9 * torch.rand(2, 2), options=options)


@pytest.mark.parametrize(("point_count", "surface_count", "signed"), [(96, 128, False), (64, 0, True)])
def test_the_feature_kernel_equals_the_reference(point_count, surface_count, signed):
    atlas = make_atlas(torch.cat([4 * gaussian_blur(torch.randn(2, 3, 40, 40), 1), torch.ones(2, 1, 40, 40)], 1))
    contours = make_circles(point_count)._replace(weights=torch.randn(2, 2, point_count).relu() / point_count)
    assert_parity(
        extract_contour_features,
        atlas,
        contours,
        make_surface(surface_count),
        TRANSFORMS,
        surface_normals=torch.randn(2, 2, surface_count, 3),
        signed=signed,
    )
