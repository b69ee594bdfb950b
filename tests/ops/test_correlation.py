import pytest
import torch

from ftorch.kernels import correlation as kernels
from ftorch.kernels.correlation import _is_hopper as is_hopper
from ftorch.ops import correlation
from ftorch.ops.correlation import correlate_pairs, correlate_windows, correlate_windows_max
from tests.kernels.harness import DEVICE, assert_compiles, record_launches


def make_operands(windows=131, templates=133, size=(3, 5)):
    planes = torch.randint(0, 5, (20, 23, 16), dtype=torch.int8)
    origins = torch.randint(20 - size[0] + 1, (windows,)) * 23 + torch.randint(23 - size[1] + 1, (windows,))
    weights = torch.randint(-31, 20, (templates, *size, 16), dtype=torch.int8)
    weights[:, 0, 1:3] = 0
    return planes, origins, weights, torch.rand(templates) + 0.5, torch.randint(templates, (windows, 35))


def correlate_in_loops(planes, origins, weights):
    _, h, w, _ = weights.shape
    corners = [divmod(origin, planes.shape[1]) for origin in origins.tolist()]
    return torch.stack([(planes[y : y + h, x : x + w].int() * weights).sum((1, 2, 3)) for y, x in corners]).int()


def run_all_ops(planes, origins, weights, divisors, indices):
    return (
        correlate_windows(planes, origins, weights),
        *correlate_windows_max(planes, origins, weights, divisors),
        correlate_pairs(planes, origins[:9], weights, indices[:9]),
    )


@pytest.mark.parametrize("sizes", [(131, 133, (3, 5)), (1, 1, (1, 1))])
def test_reference_and_kernels_equal_a_loop(sizes):
    planes, origins, weights, divisors, indices = inputs = make_operands(*sizes)
    products = correlate_in_loops(planes, origins, weights)
    expected = (products, *(products / divisors).max(1), products.gather(1, indices)[:9])
    torch.testing.assert_close(run_all_ops(*inputs), expected, rtol=0, atol=0)
    with record_launches() as launches:
        actual = run_all_ops(*(part.to(DEVICE) for part in inputs))
    assert len(launches) == 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("is_column_major", [False, True])
def test_adjacent_windows_equal_a_loop(monkeypatch, is_column_major):
    planes, _, weights, *_ = make_operands(templates=5)
    weights[..., 2:9] = 0
    origins = (torch.arange(18)[:, None] * 23 + torch.arange(19)).flatten()
    monkeypatch.setattr(correlation, "multiplies_column_major", lambda planes: is_column_major)
    assert torch.equal(correlate_windows(planes, origins, weights), correlate_in_loops(planes, origins, weights))


def test_kernels_index_past_two_gigabytes():
    planes = torch.empty(2**17 + 8, 2**10, 16, dtype=torch.int8, device=DEVICE)  # only the last rows are touched
    planes[-4:] = torch.randint(0, 5, (4, 2**10, 16))
    origins = torch.tensor([(2**17 + 4) * 2**10 + 7], device=DEVICE)
    weights = make_operands(1, 3)[2].to(DEVICE)
    with record_launches() as launches:
        all_products = correlate_windows(planes, origins, weights)
        indices = correlate_pairs(planes, origins, weights, torch.arange(3, device=DEVICE)[None])
    assert len(launches) == 2
    assert torch.equal(all_products, correlate_in_loops(planes, origins, weights))
    assert torch.equal(indices, all_products)


def test_kernels_compile():
    with record_launches(run=False) as launches:
        run_all_ops(*(part.to(DEVICE) for part in make_operands()))
    reports = assert_compiles(launches)
    assert all(report["tensor_cores"] for report in reports if report["kernel"] == "_tile_kernel")


def test_the_tall_tile_is_exact_and_compiles_for_hopper(monkeypatch):
    monkeypatch.setattr(kernels, "_is_hopper", lambda tensor: not tensor.is_cuda or is_hopper(tensor))
    monkeypatch.setattr(kernels, "_MIN_TALL_TILE_WORK", 0)
    inputs = make_operands(300)
    with record_launches() as launches:
        actual = run_all_ops(*(part.to(DEVICE) for part in inputs))
    torch.testing.assert_close(actual, run_all_ops(*inputs), rtol=0, atol=0, check_device=False)
    assert [options["BLOCK_M"] for *_, options in launches[:2]] == [128, 256]
    assert_compiles(launches[:2], hopper_only=True)


def test_opcheck():
    planes, origins, weights, divisors, indices = make_operands(5, 4)
    torch.library.opcheck(correlate_windows, (planes, origins, weights))
    torch.library.opcheck(correlate_windows_max, (planes, origins, weights, divisors))
    torch.library.opcheck(correlate_pairs, (planes, origins, weights, indices))
