import pytest
import torch
from torch.nn import functional as F

from ftorch.ops.feature_windows import get_window_pixels
from ftorch.ops.region_fit import GEOMETRY_SIZE, fit_regions
from ftorch.ops.regions import MODELS

TRUE_GEOMETRY = {
    "edge": [0.0, 0.4, 0.7, 0.0],
    "bar": [0.0, 0.4, 0.7, 0.0, 3.0],
    "endstop": [0.3, -0.4, 0.7, 2.0, 3.0],
    "blob": [0.3, -0.4, 0.7, 3.0],
    "wedges2": [0.3, -0.4, 0.7, 0.5, 2.0],
    "wedges3": [0.3, -0.4, 0.7, 0.5, 2.0, 4.0],
    "wedges4": [0.3, -0.4, 0.7, 0.5, 1.2, 2.0, 5.5],
}
LEVELS = [-6.0, 8.0, -2.0, 3.0]


def make_problem(model, count=1, channels=1, noise=0.0, stride=1, dtype=torch.float32, device="cpu"):
    """The arguments of `fit_regions` for windows of a known model, with an initial error in every parameter."""
    pixels, truth = get_window_pixels(torch.device("cpu"), dtype), torch.tensor([TRUE_GEOMETRY[model]], dtype=dtype)
    memberships, _ = MODELS[model].evaluate(truth, pixels)
    values = torch.tensor([LEVELS[: MODELS[model].region_count]], dtype=dtype) @ memberships
    values = values / torch.arange(1, channels + 1)[:, None] + noise * torch.randn(count, channels, 256, dtype=dtype)
    start = truth + torch.tensor([0.5, -0.5, 0.2, 0.1, -0.1, 0.1, -0.1])[: truth.shape[1]]
    data = [x.to(device) for x in (values, torch.rand(count, 256, dtype=dtype), pixels)]
    start = F.pad(start, (0, GEOMETRY_SIZE - start.shape[1]), value=torch.nan).to(device).repeat(1, count, 1)
    return [*(x[..., ::stride] for x in data), start, torch.zeros(count, dtype=torch.int64, device=device)]


@pytest.mark.parametrize("model", MODELS)
def test_recovers_the_true_parameters(model):
    fits = fit_regions(*make_problem(model, dtype=torch.float64), models=[model], iterations=[12])
    fixed = slice(model in ("edge", "bar"), len(TRUE_GEOMETRY[model]))  # a line may slide along itself
    assert fits.geometry[0, 0, fixed].tolist() == pytest.approx(TRUE_GEOMETRY[model][fixed], abs=2e-3)
    regions = slice(MODELS[model].region_count)
    assert fits.levels[0, 0, 0, regions].tolist() == pytest.approx(LEVELS[regions], abs=0.01)
    assert fits.ramps.abs().max() < 0.01
    assert fits.cost.item() < 0.05


@pytest.mark.parametrize("model", MODELS)
def test_jacobian_matches_finite_differences(model):
    pixels, geometry = (
        get_window_pixels(torch.device("cpu"), torch.float64),
        torch.tensor([TRUE_GEOMETRY[model]]).double(),
    )
    levels = torch.tensor([LEVELS[: MODELS[model].region_count]]).double()
    memberships, compute_jacobian = MODELS[model].evaluate(geometry, pixels)
    perturbation = 1e-7 * torch.eye(geometry.shape[1]).double()
    exact = (levels @ MODELS[model].evaluate(geometry + perturbation, pixels)[0] - levels @ memberships)[:, 0] / 1e-7
    error = (torch.cat(compute_jacobian(levels[None, ..., None]))[:, 0] - exact).norm() / exact.norm()
    assert error < (0.06 if "wedges" in model else 1e-5)  # wedges are approximate around their vertex
    torch.testing.assert_close(memberships.sum(1), torch.ones(1, 256).double())


def test_passes_opcheck():
    torch.library.opcheck(torch.ops.ftorch.fit_regions, (*make_problem("bar", 2, 3, noise=1.0), [1], [2], 0.0))
