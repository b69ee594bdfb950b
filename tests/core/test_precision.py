import pytest
import torch

from ftorch.core.precision import disable_mixed_precision

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def restore_precision():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_restores_the_global_matmul_precision(precision):
    torch.set_float32_matmul_precision(precision)
    with disable_mixed_precision(CPU):
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == precision


def test_restores_a_per_backend_matmul_precision():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with disable_mixed_precision(CPU):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_disables_autocast():
    with torch.autocast("cpu"), disable_mixed_precision(CPU):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
