import pytest
import torch

from ftorch.ops import use_backend
from ftorch.ops.contrast_correlation import update_score_maps
from tests.kernels.harness import DEVICE, assert_compiles, record_launches
from tests.ops.test_contrast_correlation import IMAGE_SIZE, compute_maps, make_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter divides by zero in NumPy


def update_last_window(maps, images, filters):
    positions = torch.full((len(images),), 4 * 18 + 7, device=DEVICE)
    update_score_maps(maps, images, filters, image_size=IMAGE_SIZE, changed_size=(2, 3), changed_positions=positions)


def assert_maps_close(actual, expected):
    """The scores are truncated, so they may differ by one."""
    assert torch.equal(actual.template_indices, expected.template_indices)
    assert set((actual.keys - expected.keys).abs().unique().tolist()) <= {0, 2**32}


def test_kernels_match_torch_with_more_templates_than_one_block():
    images, filters = make_inputs(17, DEVICE)
    filters.weights[:, 16], filters.scales[:, 16] = filters.weights[:, 2], filters.scales[:, 2]  # a tie
    filters.weights[:, 16, 5, 5] += 1
    with record_launches() as recorded_launches:
        actual = compute_maps(images, filters)
    with use_backend("torch"):
        assert_maps_close(actual, compute_maps(images, filters))
    assert len(recorded_launches) == 2
    assert (actual.template_indices == 16).any()


def test_local_update_matches_torch():
    images, filters = make_inputs(2, DEVICE)
    images = images[:1]
    with use_backend("torch"):
        actual = compute_maps(images, filters)
        images[:, 4:6, 7:10] = torch.nan
        expected = compute_maps(images, filters)
    assert not torch.equal(actual.keys, expected.keys)
    with record_launches():
        update_last_window(actual, images, filters)
    assert_maps_close(actual, expected)


def test_compiles_with_tensor_cores():
    images, filters = make_inputs(device=DEVICE)
    with record_launches(run=False) as recorded_launches:
        update_last_window(compute_maps(images, filters), images, filters)
    reports = assert_compiles(recorded_launches)
    assert all(report["tensor_cores"] for report in reports if report["kernel"] == "_correlate_kernel")
