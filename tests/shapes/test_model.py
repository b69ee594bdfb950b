import cv2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.core.files import save_model
from ftorch.shapes import ShapeModel
from ftorch.shapes.contours import compute_centroids, compute_normals, compute_sizes, fill_contours
from ftorch.shapes.tracing import MARGIN, trace_mask
from tests.shapes.figures import ARROW, ELL, compute_iou, draw_polygon


@pytest.fixture(scope="module")
def model():
    masks = [draw_polygon(polygon, 50, angle=step / 10) for step in range(6) for polygon in (ELL, ARROW)]
    return ShapeModel.from_masks(masks, ["ell", "arrow"] * 6)


def test_outlines_are_centered_scaled_and_start_below_the_centroid(model):
    assert compute_centroids(model.landmarks).abs().max() < 2e-3
    assert torch.allclose(compute_sizes(model.landmarks), torch.ones(12))
    assert model.landmarks[:, 0, 0].abs().max() < 1e-4
    assert (model.landmarks[:, 0, 1] > 0).all()
    assert ((compute_normals(model.landmarks) * model.landmarks).sum((1, 2)) > 0).all()


def test_the_papers_anchor_is_a_vertical_chord_that_halves_the_perimeter(model):
    landmarks = model.with_anchor("paper").landmarks
    assert torch.allclose(landmarks[:, 0, 0], landmarks[:, 64, 0], atol=1e-4)
    assert (landmarks[:, 0, 1] > landmarks[:, 64, 1]).all()


def test_modes_are_the_principal_components_of_each_label(model):
    outlines = model.landmarks[model.labels == 1].flatten(1).double()
    _, singular, vectors = torch.linalg.svd(outlines - outlines.mean(0), full_matrices=False)
    assert torch.allclose(model.variances[1, :5], (singular[:5] ** 2 / 6).float(), rtol=1e-4)
    assert torch.allclose((model.modes[1, :5].flatten(1) * vectors[:5]).sum(1).abs().float(), torch.ones(5))
    assert torch.allclose(model.encode(model.landmarks, model.labels), model.weights, atol=1e-5)
    assert torch.allclose(model.decode(model.weights, model.labels), model.landmarks, atol=1e-5)
    assert model.relevant_modes(8).sum() < model.relevant_modes(200).sum()


def test_expected_gradients_are_those_of_the_blurred_silhouette(model):
    points = model.landmarks[0] * 200 + 200
    blurred = cv2.GaussianBlur(fill_contours(points[None], (400, 400))[0].float().numpy(), (0, 0), 12)
    dy, dx = torch.gradient(torch.from_numpy(blurred))
    x, y = points.round().long().T
    expected = -torch.stack([dx[y, x], dy[y, x]], 1) * 12 * (2 * torch.pi) ** 0.5
    assert (model.expected_gradients(200, blur=12)[0] - expected).abs().max() < 0.06


def test_a_hole_is_an_inner_edge_and_parts_are_joined():
    mask = torch.zeros(30, 70, dtype=torch.bool)
    mask[:, :30] = mask[5:25, 50:] = True
    holed = mask.clone()
    holed[10:20, 10:20] = False
    contour, inner = map(torch.from_numpy, trace_mask(holed.byte().numpy()))
    assert compute_iou(fill_contours(contour[None] - MARGIN, (30, 70))[0], mask) > 0.97
    assert (((inner[:, :2] - MARGIN - 14.5).abs().amax(1) - 5).abs() <= 1.5).all()
    assert 30 < inner[:, 3].sum() < 45


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 1000))
def test_any_mask_gives_a_finite_outline(height, width, seed):
    mask = torch.rand(height, width, generator=torch.Generator().manual_seed(seed)) < 0.4
    mask[0, 0] = True
    assert all(tensor.isfinite().all() for tensor in ShapeModel.from_masks([mask]).buffers())


def test_saves_and_loads(model, tmp_path):
    model.save(tmp_path / "shapes.pt")
    loaded = ShapeModel.load(tmp_path / "shapes.pt")
    assert loaded.names == ("ell", "arrow")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    save_model(tmp_path / "other.pt", bank={})
    with pytest.raises(ValueError, match=r"other\.pt: holds no usable outlines"):
        ShapeModel.load(tmp_path / "other.pt")


def test_refuses_an_empty_mask():
    with pytest.raises(ValueError, match=r"masks\[1\]"):
        ShapeModel.from_masks([torch.ones(4, 4), torch.zeros(4, 4)])
