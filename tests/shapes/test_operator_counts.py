import pytest
import torch

from ftorch.shapes import ShapeSearch, coarse
from ftorch.synthesis.vehicles import vehicle
from tests.kernels.harness import DEVICE, assert_compiles, count_variants, record_launches
from tests.operator_counts import count_operators
from tests.shapes.figures import make_mesh_model

MAX_OPERATORS = 700


@pytest.fixture(scope="module")
def search():
    model = make_mesh_model(vehicle("truck"), directions=[[0.7, 0.6], [2.4, 0.6]], rolls=[0.0, 1.0])
    return ShapeSearch(model, size=(44, 176)).to(DEVICE)


def test_a_search_of_eight_sizes_synchronizes_once(search, monkeypatch):
    """The kernels are not run, since the counts do not depend on their results."""
    monkeypatch.setattr(coarse, "_CPU_CHUNK_ELEMENTS", coarse._GPU_CHUNK_ELEMENTS)
    images = torch.rand(1, 1, 480, 640, device=DEVICE)
    with record_launches(run=False):
        search(images)
        with count_operators() as counts:
            search(images)
    assert counts.operator_count <= MAX_OPERATORS, counts.operators
    assert counts.synchronization_count == 1, counts.synchronizations


def test_every_kernel_compiles_once_for_all_image_sizes_and_counts(search):
    narrow = ShapeSearch(search.model, size=(20, 20), top=16).to(DEVICE)
    with record_launches(run=False) as launches:
        for module, shape in [(search, (1, 1, 96, 128)), (search, (3, 1, 61, 83)), (narrow, (16, 1, 1, 1))]:
            module(torch.rand(shape, device=DEVICE))
    recompiled = {kernel: count for kernel, count in count_variants(launches).items() if count > 1}
    assert recompiled == {"_fit_kernel": 2, "_window_kernel": 2}  # with and without modes; the mean and the maximum
    assert_compiles(launches)
