import pytest
import torch

from ftorch.ops import use_backend
from ftorch.ops.likelihood_ratio import score_likelihood_ratios
from tests.kernels.harness import DEVICE, assert_compiles, record_launches
from tests.ops.test_likelihood_ratio import MODEL, make_pairs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter divides by zero in NumPy


@pytest.mark.parametrize(
    ("height", "width", "subpixel_shift", "rows"),
    [(1, 2, 0, slice(1, 4)), (11, 13, 0, slice(1)), (6, 7, 0.35, slice(1, 2))],
)
def test_kernel_matches_torch(height, width, subpixel_shift, rows):
    patches, fitted = (images[rows].mT.contiguous().mT.to(DEVICE) for images in make_pairs(height, width))
    with record_launches() as recorded_launches:
        actual = score_likelihood_ratios(patches, fitted, MODEL, threshold=10, subpixel_shift=subpixel_shift)
    with use_backend("torch"):
        expected = score_likelihood_ratios(patches, fitted, MODEL, threshold=10, subpixel_shift=subpixel_shift)
    assert len(recorded_launches) == 1
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def test_compiles_and_empty_input_launches_nothing():
    patches = torch.rand(2, 16, 16, device=DEVICE)
    with record_launches(run=False) as recorded_launches:
        assert score_likelihood_ratios(patches[:0], patches[:0], MODEL, threshold=10)[1].shape == (0, 16, 16)
        assert not recorded_launches
        score_likelihood_ratios(patches, patches, MODEL, threshold=10)
    assert_compiles(recorded_launches)
