import pytest
import torch

from ftorch.ops import partition, use_backend
from ftorch.ops.partitioning import find_best_cuts
from tests.kernels.harness import DEVICE, assert_compiles, record_launches


def make_options(all_options):
    weights = torch.rand(70, 8, device=DEVICE)
    return {"weights": weights, "contrast": 0.2, "min_length": 2, "joint": True} if all_options else {}


@pytest.mark.parametrize(
    ("parts", "circular", "all_options"),
    [(2, True, False), (4, True, False), (3, True, True), (5, False, False), (3, False, True)],
)
def test_kernel_equals_the_reference(parts, circular, all_options):
    profiles = torch.rand(8, 3, 70, device=DEVICE).permute(2, 1, 0) + 1000
    profiles[0] = 1  # all ties
    profiles[1, 0, 0] = torch.nan
    arguments = {"circular": circular, **make_options(all_options)}
    profiles = profiles if all_options else profiles[:, 0]
    with use_backend("torch"):
        expected = partition(profiles, parts, **arguments)
    with record_launches() as launches:
        actual = partition(profiles, parts, **arguments)
    assert len(launches) == 1
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_single_empty_and_float64_profiles():
    with record_launches() as launches:
        assert partition(torch.tensor([0.0, 0, 1], device=DEVICE), 2, circular=False).cuts.tolist() == [2]
        partition(torch.rand(0, 5, device=DEVICE), 2, circular=True)
        partition(torch.rand(2, 5, device=DEVICE).double(), 2, circular=True)
    assert len(launches) == 1


def test_compiles():
    values, weights = torch.rand(70, 3, 36, device=DEVICE), torch.rand(70, 36, device=DEVICE)
    with record_launches(run=False) as launches:
        find_best_cuts(values[:, :1], None, None, 3, True, 1)
        find_best_cuts(values, weights, weights, 4, True, 2)
    assert_compiles(launches)
