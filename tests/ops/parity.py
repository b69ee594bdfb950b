"""The comparison of an op's kernel with its reference implementation."""

import torch

from ftorch.ops import use_backend
from tests.kernels.harness import record_launches


def assert_kernel_equals_reference(run, *, atol=1e-5):
    """Call `run` on both backends. Require one launch, and equal results."""
    with use_backend("torch"):
        expected = run()
    with record_launches() as launches:
        actual = run()
    assert len(launches) == 1
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)
