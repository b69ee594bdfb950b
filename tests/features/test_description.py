import pytest
import torch

from ftorch import describe_junctions
from tests.features.scene_fixtures import CENTER, add_noise, render_wedges


@pytest.mark.parametrize("scale", [1, 2])
def test_offset_points_converge_to_the_junction(scale):
    image = add_noise(render_wedges([30, 120, 210], [0.2, 0.8, 0.5]))
    actual = describe_junctions(image, torch.tensor([[[19, 21], [21, 22], [17, 20], [19, 23]]]), scale=scale)
    assert actual.names == ["T"] * 4
    assert (actual.xy - torch.tensor(CENTER)).abs().max() < 0.4
    assert actual.scores.min() > 1


def test_every_point_gets_a_row_in_order():
    images = add_noise(render_wedges([0, 90], [0.2, 0.8])).expand(3, -1, -1, -1).clone()
    images[2] = torch.nan
    actual = describe_junctions(
        images, [torch.tensor([[5, 5], [20, 21], [32, 21]]), torch.zeros(0, 2), torch.ones(1, 2)]
    )
    assert actual.batch.tolist() == [0, 0, 0, 2]
    assert (actual.scores > 1).tolist() == [False, True, False, False]
    assert actual.xy.isfinite().all()
    assert not len(describe_junctions(images[:0], torch.zeros(0, 4, 2)))


@pytest.mark.parametrize(
    "points", [torch.zeros(3, 2), torch.zeros(2, 1, 2), torch.tensor([[[5, 30]]]), torch.full((1, 1, 2), torch.nan)]
)
def test_invalid_points_raise(points):
    with pytest.raises(ValueError, match="points"):
        describe_junctions(torch.zeros(1, 1, 10, 40), points)
