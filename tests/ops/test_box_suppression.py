from functools import partial

import torch
from torchvision.ops import nms

from ftorch.ops.box_suppression import suppress_boxes
from tests.kernels.harness import DEVICE
from tests.ops.parity import assert_kernel_equals_reference


def make_boxes(count):
    corners = torch.rand(2, count, 2) * 20
    return torch.cat([corners, corners + 2 + torch.rand(2, count, 2) * 15], 2)


def test_without_containment_it_equals_torchvisions():
    boxes, scores = make_boxes(80), torch.rand(2, 80)
    for is_kept, *inputs in zip(suppress_boxes(boxes, scores, max_iou=0.4), boxes, scores, strict=True):
        assert torch.equal(is_kept.nonzero()[:, 0], nms(*inputs, 0.4).sort().values)


def test_kernel_equals_the_reference_with_ties_and_padding(monkeypatch):
    monkeypatch.setattr("ftorch.kernels.box_suppression._BLOCK_SIZE", 16)
    inputs = make_boxes(21).to(DEVICE), torch.randint(5, (2, 21), device=DEVICE).log()
    assert_kernel_equals_reference(
        partial(suppress_boxes, *inputs, max_iou=0.4, max_containment=0.6, min_area_ratio=0.1)
    )
