import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from ftorch.ops import contour_energy
from tests.kernels.harness import DEVICE, assert_compiles, record_launches


def make_inputs(height=5, width=7, point_count=40, dtype=torch.float32):
    points = torch.rand(2, point_count, 3, 2, dtype=dtype) * torch.tensor([width + 3, height + 3]) - 2
    normals = F.normalize(torch.randn(2, point_count, 1, 2, dtype=dtype), dim=-1)
    return torch.randn(2, 2, width, height, dtype=dtype).mT, points, normals


def compute_energy_by_loop(gradients, point, normal, signed):
    rows, columns = gradients.shape[1:]
    weights = [
        [max(0, 1 - abs(point[0] - x)) * max(0, 1 - abs(point[1] - y)) for x in range(columns)] for y in range(rows)
    ]
    x, y = (gradients * torch.tensor(weights, dtype=torch.float64)).sum((1, 2)).tolist()
    angle = math.remainder(math.atan2(y, x) - math.atan2(normal[1], normal[0]), math.tau if signed else math.pi)
    chord = 2 * math.sin(angle / 2)
    return -math.log(0.2 + 0.8 * min(1, x * x + y * y) * math.exp(-(chord**2) / (2 * 0.35**2)))


@given(st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_energy_follows_its_equation(height, width, signed):
    gradients, points, normals = make_inputs(height, width, 4, torch.float64)
    actual = contour_energy(gradients, points, normals, signed=signed)
    for b, n, k in torch.ones(actual.shape).nonzero().tolist():
        expected = compute_energy_by_loop(gradients[b], points[b, n, k].tolist(), normals[b, n, 0].tolist(), signed)
        assert actual[b, n, k].item() == pytest.approx(expected, abs=1e-9)


def test_kernel_equals_the_reference_and_compiles():
    gradients, points, normals = make_inputs(point_count=100)
    points[0, 0, 0], points[0, 0, 1] = math.nan, 1e30
    cases = [((gradients, points, normals), False), ((gradients, points, normals), True)]
    cases.append(((gradients, points[:, :, 0], normals[0, :, 0]), False))
    with record_launches() as launches:
        results = [contour_energy(*(part.to(DEVICE) for part in inputs), signed=signed) for inputs, signed in cases]
    assert len(launches) == len(cases)
    for actual, (inputs, signed) in zip(results, cases, strict=True):
        torch.testing.assert_close(actual.cpu(), contour_energy(*inputs, signed=signed), atol=1e-4, rtol=0)
    assert_compiles(launches[:1])


def test_a_batch_in_chunks_equals_the_whole(monkeypatch):
    inputs = torch.randn(3, 2, 9, 9), torch.rand(3, 4, 5, 2) * 9, torch.randn(5, 2)
    expected = contour_energy(*inputs)
    monkeypatch.setattr("ftorch.ops.direction_energy._CPU_CHUNK_POINTS", 40)
    torch.testing.assert_close(contour_energy(*inputs), expected)


def test_passes_opcheck_compiles_and_is_differentiable():
    torch.library.opcheck(torch.ops.ftorch.landmark_energies, (*make_inputs(), 0.35, 0.2, False))
    inputs = make_inputs()
    compiled = torch.compile(contour_energy, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), contour_energy(*inputs))
    gradients, points, normals = make_inputs(point_count=2, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda p: contour_energy(gradients, p, normals), points.requires_grad_())


def test_empty_and_bad_inputs():
    gradients, points, normals = make_inputs()
    assert contour_energy(gradients[:0], points[:0], normals[:0]).shape == (0, 40, 3)
    with pytest.raises(ValueError, match="normals must broadcast"):
        contour_energy(gradients, points, normals[:, :3])
