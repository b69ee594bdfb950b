import pytest
import torch

from ftorch.ops import lp_fit, use_backend
from tests.kernels.harness import DEVICE
from tests.operator_counts import count_operators


def test_counts_operators_but_not_views():
    values, indices = torch.rand(4, 4), torch.arange(2)
    with count_operators() as counts:
        (values.T[1:] + 1)[indices].view(-1).sum()
    assert counts.operators == {"add": 1, "index": 1, "sum": 1}
    assert counts.synchronization_count == 0


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda values: values.nonzero(),
        lambda values: values[values > 0],
        lambda values: bool(values.any()),
        lambda values: values.tolist(),
        lambda values: values.cpu(),
        lambda values: values.unique(),
        lambda values: values.bincount(),
        lambda values: values.repeat_interleave(values),
        lambda values: torch.tensor([1, 2], device=values.device),
    ],
)
def test_counts_synchronizations(synchronize):
    values = torch.arange(4)
    with count_operators() as counts:
        synchronize(values)
    assert counts.synchronization_count == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter divides by zero in NumPy
def test_counts_launches_inside_custom_ops():
    patches = torch.rand(1, 2, 2, device=DEVICE)
    with use_backend("triton"), count_operators() as expanded:
        lp_fit(patches, patches)
    with count_operators(expand_custom_ops=False) as opaque:
        lp_fit(patches, patches)
    assert sum(count for name, count in expanded.operators.items() if not hasattr(torch.ops.aten, name)) == 2
    assert "lp_factors" not in expanded.operators
    assert opaque.operators["lp_factors"] == 1
    assert opaque.synchronization_count == 0
