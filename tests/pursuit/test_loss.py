import pytest
import torch

from ftorch import lp_loss
from ftorch.ops import lp_fit

NORMS = ["patch", "paper"]


@pytest.mark.parametrize("norm", NORMS)
def test_converges_to_the_exact_cost(norm):
    patches, templates = torch.rand(4, 5, 5).double(), torch.rand(3, 5, 5).double()
    costs = lp_fit(patches, templates, p=0.8, norm=norm)[1]
    torch.testing.assert_close(lp_loss(patches, templates, p=0.8, norm=norm, eps=1e-12, reduction="none"), costs)
    torch.testing.assert_close(lp_loss(patches, templates, p=0.8, norm=norm, eps=1e-12), costs.amin(1).mean())


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradient_is_finite_at_perfect_matches_flat_patches_and_nan_pixels(norm, reduction):
    templates = torch.rand(2, 4, 4)
    patches = torch.cat([templates, torch.zeros(1, 4, 4), torch.rand(1, 4, 4)])
    templates[0, 0, 0] = patches[3, 1, 1] = torch.nan
    loss = lp_loss(patches.requires_grad_(), templates.requires_grad_(), norm=norm, reduction=reduction)
    for gradient in torch.autograd.grad(loss[loss.isfinite()].sum(), (patches, templates)):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_learns_a_template_from_occluded_copies():
    true_template = torch.rand(6, 6) + 0.2
    patches = (true_template * (0.5 + torch.rand(24, 1, 1))).where(torch.rand(24, 6, 6) > 0.3, torch.rand(24, 6, 6))
    template = torch.nn.Parameter(0.5 + torch.rand(1, 6, 6) / 10)
    optimizer = torch.optim.Adam([template], lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        lp_loss(patches, template, p=0.5, eps=0.03).backward()
        optimizer.step()
    assert torch.corrcoef(torch.stack([template.flatten(), true_template.flatten()]))[0, 1] > 0.99


def test_compiles_and_accepts_an_empty_batch():
    patches, templates = torch.rand(3, 4, 4), torch.rand(2, 4, 4, requires_grad=True)
    losses = (
        loss(patches, templates) for loss in (lp_loss, torch.compile(lp_loss, backend="aot_eager", fullgraph=True))
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, templates) for loss in losses))
    assert lp_loss(patches[:0], templates) == 0
