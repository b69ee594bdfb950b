import pytest
import torch

import ftorch
from ftorch.ops.backend import use_backend
from ftorch.ops.lp_sums import fit_lp_pairs, minimize_lp_residual
from tests.kernels.harness import DEVICE, assert_compiles, record_launches

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter divides by zero in NumPy


def make_edge_case_rows(size):
    """Mixed signs, zeros, NaN, ties, a perfect match, and a row of zeros."""
    y = torch.stack([torch.rand(size) + 0.2, torch.randn(size)])
    y[1, 1::3], y[1, 2::7] = 0, torch.nan
    x = torch.stack([torch.rand(size), 0.5 * y[0], -y[0], torch.randint(3, (size,)) / 2, torch.zeros(size)])
    x[0, 3::5] = torch.nan
    return x.to(DEVICE), y.to(DEVICE)


@pytest.mark.parametrize(
    ("size", "p", "signed"), [(1, 0.25, False), (33, 0.5, True), (45, 0.7, False), (9, 1, False), (100, 0.25, False)]
)
def test_kernel_matches_torch(size, p, signed):
    x, y = make_edge_case_rows(size)
    with record_launches() as recorded_launches:
        factors, sums = minimize_lp_residual(x.T.contiguous().T, y, p=p, signed=signed)
    with use_backend("torch"):
        expected = minimize_lp_residual(x, y, p=p, signed=signed)
    assert len(recorded_launches) == 1
    torch.testing.assert_close(sums, expected[1], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(factors[:, 0], expected[0][:, 0])


@pytest.mark.parametrize(("size", "p"), [(1, 0.25), (40, 0.25), (9, 0.7)])
def test_pair_kernel_matches_torch(size, p):
    patches, templates = make_edge_case_rows(size)
    templates = templates[[1, 0, 0, 0, 1]]
    patches[3, 2:] = torch.nan
    with record_launches() as recorded_launches:
        actual = fit_lp_pairs(patches, templates, p=p, min_visible_fraction=0.3)
    with use_backend("torch"):
        expected = fit_lp_pairs(patches, templates, p=p, min_visible_fraction=0.3)
    assert len(recorded_launches) == 1
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_ties_go_to_the_first_entry_across_rounds():
    x = torch.tensor([[3.0] * 35 + [1.0] * 35, [0.0] * 35 + [1.0] * 35], device=DEVICE)
    with record_launches():
        assert minimize_lp_residual(x, torch.ones_like(x[:1]), p=1)[0].tolist() == [[3], [0]]


def test_pairs_above_their_upper_bound_get_a_tight_bound():
    x, y = torch.rand(3, 64, device=DEVICE), torch.rand(2, 64, device=DEVICE)
    with use_backend("torch"):
        exact = minimize_lp_residual(x, y, p=0.25)[1]
    with record_launches():
        factors, sums = minimize_lp_residual(x, y, p=0.25, upper_bounds=exact * exact.new_tensor([0.5, 1.0]))
    assert factors.isnan().tolist() == [[True, False]] * 3
    torch.testing.assert_close(sums[:, 1], exact[:, 1])
    assert ((sums[:, 0] <= exact[:, 0]) & (sums[:, 0] > 0.8 * exact[:, 0])).all()


@pytest.mark.parametrize("norm", ["patch", "paper"])
def test_lp_fit_launches_the_kernel_and_passes_opcheck(norm):
    patches, templates = torch.rand(2, 3, 3, device=DEVICE), torch.rand(1, 3, 3, device=DEVICE)
    with record_launches() as recorded_launches:
        fit = ftorch.ops.lp_fit(patches, templates, norm=norm)
        assert recorded_launches
        torch.library.opcheck(
            torch.ops.ftorch.lp_factors,
            (patches[0, :1], templates[0, :1], 0.25, norm),
            test_utils=("test_schema", "test_faketensor"),
        )
    with use_backend("torch"):
        torch.testing.assert_close(fit, ftorch.ops.lp_fit(patches, templates, norm=norm))


@pytest.mark.parametrize("norm", ["patch", "paper"])
def test_exact_search_through_the_kernel(norm):
    image, templates = torch.rand(1, 1, 4, 6, device=DEVICE), torch.rand(2, 4, 4, device=DEVICE)
    image[..., 1:5] = 0.5 * templates[1] + image[..., 1:5] / 100
    with record_launches() as recorded_launches:
        atoms = ftorch.matching_pursuit(image, templates, norm=norm, steps=1, second_look=False).atoms
    assert recorded_launches
    with use_backend("torch"):
        expected = ftorch.matching_pursuit(image, templates, norm=norm, steps=1, second_look=False).atoms
    torch.testing.assert_close(atoms.columns(), expected.columns(), equal_nan=True)


def test_float64_and_empty_input_launch_nothing():
    rows = torch.rand(2, 4, device=DEVICE)
    with record_launches() as recorded_launches:
        assert minimize_lp_residual(rows.double(), rows.double(), p=0.5)[1].dtype == torch.float64
        assert minimize_lp_residual(rows[:0], rows, p=0.5)[1].shape == (0, 2)
    assert not recorded_launches


@pytest.mark.skipif(DEVICE == "cpu", reason="needs 9 GB on a GPU")
def test_rows_past_two_to_the_31():
    x, y = torch.zeros(2**21 + 1, 1024, device=DEVICE), torch.rand(1, 1024, device=DEVICE)
    x[-1] = 2 * y[0]
    assert minimize_lp_residual(x, y, p=1)[0][-1] == 2


def test_compiles():
    x = torch.rand(2, 256, device=DEVICE)
    with record_launches(run=False) as recorded_launches:
        for p, upper_bounds in ((0.25, None), (0.5, x[:, :2]), (1, None), (0.3, x[:, :2])):
            minimize_lp_residual(x, x, p=p, upper_bounds=upper_bounds)
        fit_lp_pairs(x, x, p=0.25, min_visible_fraction=0.3)
    assert_compiles(recorded_launches)
