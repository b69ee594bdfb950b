import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch import ops
from ftorch.ops import correlation, integer_product
from tests.kernels.harness import DEVICE, record_launches


def score_in_loops(image, masks, step):
    """The paper's definition, pair by pair."""
    far = [[value if 0 < value < math.inf else 1e30 for value in row] for row in image.tolist()]
    (height, width), (count, h, w) = image.shape, masks.shape
    pixels = list(itertools.product(range(h), range(w)))
    near = [(p, q) for p, q in itertools.combinations(pixels, 2) if abs(p[0] - q[0]) <= 2 and abs(p[1] - q[1]) <= 2]
    scores = torch.zeros(count, max(0, height - h + 1), max(0, width - w + 1), dtype=torch.float64)
    for t, mask in enumerate(masks.tolist()):
        bits = [(p, q) for p, q in near if mask[p[0]][p[1]] != mask[q[0]][q[1]]]
        for y, x in itertools.product(*map(range, scores.shape[1:])):
            both = sum(abs(far[y + p[0]][x + p[1]] - far[y + q[0]][x + q[1]]) > step for p, q in bits)
            scores[t, y, x] = both / max(1, len(bits))
    return scores


def make_inputs(batch, size, count, window, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.tensor([0, -1, math.nan, math.inf, 1, 2, 2, 3, 3, 4, 5, 9])
    ranges = values[torch.randint(len(values), (batch, 1, *size), generator=generator)]
    return ranges, torch.rand(count, *window, generator=generator) < 0.5


@given(st.tuples(st.integers(1, 9), st.integers(1, 9)), st.tuples(st.integers(1, 5), st.integers(1, 5)), st.integers())
def test_scores_equal_the_definition(size, window, seed):
    ranges, masks = make_inputs(2, size, 4, window, seed % 1000)
    expected = torch.stack([score_in_loops(image[0], masks, 1) for image in ranges])
    assert torch.equal(ops.match_scores(ranges.double(), masks, step=1), expected)
    assert torch.equal(ops.match_scores(ranges, masks, step=1), expected.float())


@pytest.mark.parametrize("int8_instructions", [False, True])
@pytest.mark.parametrize(("run", "unused"), [(4, "_iterate_cell_tiles"), (4096, "_iterate_run_tiles")])
def test_best_is_the_lowest_maximum_for_any_chunk_size(monkeypatch, int8_instructions, run, unused):
    ranges, masks = make_inputs(2, (12, 15), 20, (4, 5))
    masks = masks.repeat(2, 1, 1)
    expected = ops.match_scores(ranges, masks, step=1).max(1)
    monkeypatch.setattr(correlation, "_TEMPLATE_TILE", 7)
    monkeypatch.setattr(correlation, "_RUN_LENGTH", run)
    monkeypatch.delattr(correlation, unused)
    monkeypatch.setattr(correlation, "_BYTES_PER_CORE", 3000)
    if not int8_instructions:
        monkeypatch.setattr(integer_product, "_supports_instructions", lambda instructions: False)
    with torch.autocast("cpu"):
        scores, templates = ops.best_matches(ranges.mT.contiguous().mT, masks, step=1)
    assert torch.equal(scores, expected.values)
    assert torch.equal(templates, expected.indices)
    assert templates.max() < 20


def test_kernel_equals_torch():
    ranges, masks = make_inputs(2, (13, 14), 70, (3, 5))
    masks = masks.repeat(2, 1, 1)
    with record_launches() as launches:
        scores, templates = ops.best_matches(ranges.to(DEVICE), masks, step=1)
        volume = ops.match_scores(ranges.to(DEVICE), masks, step=1)
    assert len(launches) == 2
    assert torch.equal(volume.cpu(), ops.match_scores(ranges, masks, step=1))
    assert torch.equal(scores, volume.amax(1))
    assert torch.equal(templates.cpu(), volume.cpu().argmax(1))


@pytest.mark.parametrize(("batch", "size", "shape"), [(0, (5, 6), (0, 3, 3)), (1, (1, 1), (1, 0, 0))])
def test_no_windows(batch, size, shape):
    scores, templates = ops.best_matches(*make_inputs(batch, size, 2, (3, 4)), step=1)
    assert scores.shape == templates.shape == shape


def test_compiles_as_one_graph():
    ranges, masks = make_inputs(1, (8, 9), 3, (3, 4))
    compiled = torch.compile(ops.best_matches, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ranges, masks, step=1.0), ops.best_matches(ranges, masks, step=1.0))


def test_bad_arguments_are_named():
    ranges, masks = make_inputs(1, (8, 9), 3, (3, 4))
    with pytest.raises(ValueError, match=r"ranges must have shape \(B, 1, H, W\)"):
        ops.best_matches(ranges[0], masks, step=1)
    with pytest.raises(ValueError, match="at least one template"):
        ops.best_matches(ranges, masks[:0], step=1)
    with pytest.raises(ValueError, match="step"):
        ops.best_matches(ranges, masks, step=math.nan)
