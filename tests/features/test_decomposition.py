import pytest
import torch

from benchmarks.features_scenes import make_junction_scene, make_stroke_scene, stack_with_noise
from ftorch import feature_transform
from ftorch.features import KINDS, decompose
from ftorch.ops import compositing

RADII = {"opaque_radius": 3.5, "transparent_radius": 7.5}
IMAGES = stack_with_noise([make_junction_scene(1), make_stroke_scene(1)], 0.02)


@pytest.fixture(scope="module")
def decomposition():
    return feature_transform(IMAGES, scales=(1, 2))


def test_reconstruction_is_exact_and_the_residual_is_noise(decomposition):
    torch.testing.assert_close(decomposition.reconstruct() + decomposition.residual, IMAGES, atol=1e-6, rtol=0)
    assert decomposition.residual.std((1, 2, 3)).tolist() == pytest.approx([0.02, 0.02], rel=0.1)


def test_higher_orders_come_first(decomposition):
    for features in decomposition.features.split():
        orders = [
            (r["scale"], KINDS.index("T" if r["kind"] in ("Y", "arrow") else r["kind"])) for r in features.to_json()
        ]
        assert orders == sorted(orders)
    assert {"T", "blob", "endstop", "corner", "bar", "edge"} <= set(decomposition.features.names)


def test_more_features_reduce_the_reconstruction_error(decomposition):
    errors = torch.stack([(decomposition.reconstruct(count) - IMAGES).std((1, 2, 3)) for count in (0, 5, 20, 9999)])
    assert (errors.diff(dim=0) < 0).all()
    assert torch.equal(decomposition.reconstruct(0), decomposition.background)


def test_rendering_equals_sequential_compositing(decomposition, monkeypatch):
    features, size = decomposition.features[::5], IMAGES.shape[2:]
    colors, transmittance = torch.zeros_like(IMAGES), torch.ones_like(IMAGES)
    for row in range(len(features)):
        layer, layer_transmittance = compositing.render_features(features[row : row + 1], size, **RADII)
        colors, transmittance = colors + transmittance * layer, transmittance * layer_transmittance
    torch.testing.assert_close(compositing.render_features(features, size, **RADII), (colors, transmittance))
    monkeypatch.setitem(compositing._CHUNK_SIZE, "cpu", 2000)
    torch.testing.assert_close(compositing.render_features(features, size, **RADII), (colors, transmittance))


def test_nan_does_not_spread_in_a_color_image():
    image = IMAGES[1:, :, :48, :48] * torch.tensor([1, 0.5, 2])[:, None, None]
    image[..., 22:25, 24] = torch.nan
    decomposition = feature_transform(image).to("cpu")
    assert decomposition.reconstruct().isfinite().all()
    assert torch.equal(decomposition.residual.isnan(), image.isnan())
    assert decomposition.residual[0, 0].nan_to_num().std() < 0.022


def test_features_of_other_images_raise(decomposition):
    with pytest.raises(ValueError, match="not detected in"):
        decompose(IMAGES[:1], decomposition.features)
