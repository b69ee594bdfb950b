from itertools import combinations

import pytest
import torch

from ftorch import junction_energy
from ftorch.features import energy
from tests.features.scene_fixtures import render_wedges


def test_equals_the_equations():
    image = torch.rand(1, 1, 7, 7, dtype=torch.float64)
    filters = energy._build_sector_filters(3, image)
    profile = image.flatten() @ filters
    centered = (profile - profile.mean()).tolist() * 2

    def gain(*cuts):
        arcs = list(zip(cuts, [*cuts[1:], cuts[0] + 24], strict=True))
        return sum(sum(centered[i:j]) ** 2 / (24 * (j - i)) if j - i > 1 else -1e9 for i, j in arcs)

    radial = image.flatten().square() @ filters.mean(1) - profile.square().mean()
    edge = max(gain(i, i + 12) for i in range(12))
    expected = [max(gain(*cuts) for cuts in combinations(range(24), n)) - edge - 1.5 * radial.item() for n in (2, 3)]
    assert junction_energy(image, parts=(2, 3), radius=3)[0, :, 3, 3].tolist() == pytest.approx(expected)


def test_peaks_at_the_vertex_at_any_offset():
    image = render_wedges([30, 120, 210], [0.2, 0.8, 0.5], size=24, center=(11, 13))
    actual = junction_energy(image, parts=[3])
    assert divmod(actual.argmax().item(), 24) == (13, 11)
    torch.testing.assert_close(junction_energy(image + 1000, parts=[3]), actual, atol=1e-4, rtol=0)
    assert not junction_energy(torch.full_like(image, 0.3), parts=[2]).any()


def test_gradients():
    image = torch.rand(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: junction_energy(x, parts=[2], radius=2), image, fast_mode=True)


def test_holes_affect_only_their_windows_and_keep_gradients_finite():
    image = torch.rand(1, 1, 12, 24)
    with_holes = image.clone()
    with_holes[..., :8] = torch.nan
    actual = junction_energy(with_holes.requires_grad_(), radius=3)
    torch.testing.assert_close(actual[..., 11:], junction_energy(image, radius=3)[..., 11:])
    assert not actual[..., :8].any()
    assert torch.autograd.grad(actual.sum(), with_holes)[0].isfinite().all()


def test_invariant_to_band_size_batching_and_compilation(monkeypatch):
    images = torch.rand(2, 1, 5, 6)
    alone = junction_energy(images[1:], parts=[3], radius=2)
    compiled = torch.compile(junction_energy, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(images, parts=[3], radius=2)[1:], alone)
    monkeypatch.setitem(energy._MAX_BAND_SIZE, "cpu", 1)
    torch.testing.assert_close(junction_energy(images, parts=[3], radius=2)[1:], alone)


@pytest.mark.parametrize("options", [{"radius": 1}, {"radius": 99}, {"parts": []}, {"parts": [1]}])
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        junction_energy(torch.zeros(1, 1, 4, 4), **options)
