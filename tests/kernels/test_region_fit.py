import pytest
import torch

from ftorch.ops import use_backend
from ftorch.ops.region_fit import fit_regions
from ftorch.ops.regions import MODELS
from tests.kernels.harness import DEVICE, assert_compiles, record_launches
from tests.ops.test_region_fit import make_problem


@pytest.mark.parametrize("model", MODELS)
def test_kernel_equals_the_reference(model):
    arguments = make_problem(model, channels=2 if model == "wedges2" else 1, noise=1.5, stride=4, device=DEVICE)
    with use_backend("torch"):
        expected = fit_regions(*arguments, models=[model], iterations=[2])
    with record_launches() as launches:
        actual = fit_regions(*arguments, models=[model], iterations=[2])
    assert len(launches) == 1
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3, equal_nan=True)


def test_rejected_step_and_empty_window_keep_the_initial_geometry():
    values, weights, pixels, start, batch = make_problem("wedges2", 2, stride=8, device=DEVICE)
    weights[0], start[0, :, :5] = 0, start.new_tensor([[0, 0, 0.7, 0, 1], [0, 0, 0.7, 1, 0.9]])
    with use_backend("torch"):
        expected = fit_regions(values, weights, pixels, start, batch, models=["wedges2"], iterations=[1])
    with record_launches():
        actual = fit_regions(values, weights, pixels, start, batch, models=["wedges2"], iterations=[1])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3, equal_nan=True)


def test_compiles():
    with record_launches(run=False) as launches:
        for model in MODELS:
            fit_regions(*make_problem(model, device=DEVICE), models=[model], iterations=[4])
    # Each compilation takes three seconds, so only the largest model is compiled for every architecture.
    assert len(assert_compiles(launches, architectures=[90])) == len(MODELS)
    assert_compiles(launches[-1:], architectures=[80, 86])
