import pytest
import torch

from ftorch.ops import integer_product
from ftorch.ops.integer_product import make_int8_matmul, sum_rows

SUPPORTS_INSTRUCTIONS = integer_product._supports_instructions


@pytest.fixture(params=["avx512_vnni", "avx2", None])
def instruction_set(request, monkeypatch):
    if request.param == "avx2" and not SUPPORTS_INSTRUCTIONS("avx2"):
        pytest.skip("AVX2 is for x86")
    monkeypatch.setattr(integer_product, "_supports_instructions", lambda instructions: instructions == request.param)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 16, 5), (7, 1, 3), (33, 515, 17)])
def test_every_implementation_is_exact_at_the_extremes(shape):
    windows, terms, templates = shape
    counts = torch.randint(128, (windows, terms), dtype=torch.int8)
    weights = torch.randint(-128, 128, (templates, terms), dtype=torch.int8)
    counts[0], weights[0], weights[-1] = 127, 127, -128
    with torch.autocast("cpu"):
        for layout in (counts, counts.T.contiguous().T):
            assert make_int8_matmul(weights)(layout).tolist() == (counts.long() @ weights.long().T).tolist()
        assert sum_rows(weights).tolist() == weights.sum(1).tolist()
