import math
from itertools import product

import pytest
import torch

from ftorch.ops import contrast_correlation, fft_correlation
from ftorch.ops.contrast_correlation import ContrastFilters, ScoreMaps, update_score_maps
from ftorch.pursuit import PursuitConfig

ENCODING = PursuitConfig().contrast_encoding
IMAGE_SIZE = 13, 16


def make_inputs(template_count=3, device="cpu"):
    """Two padded images with flat and invalid pixels, and the filters of 10x11 and masked 9x9 templates."""
    images, templates = torch.full((2, 14, 18), torch.nan), torch.rand(template_count, 10, 11)
    images[:, :13, :16] = (torch.rand(2, 13, 16) - 0.2).mul(64).round() / 64
    images[0, 4:6, 5], images[1, :5, :6] = torch.nan, 0
    templates[1, 9:], templates[1, :, 9:], templates[1, 0, :3] = torch.nan, torch.nan, torch.nan
    sizes = torch.tensor([[9, 9] if index == 1 else [10, 11] for index in range(template_count)])
    return images.to(device), ContrastFilters.from_templates(templates.to(device), sizes.to(device), ENCODING)


def compute_maps(images, filters, image_size=IMAGE_SIZE):
    maps = ScoreMaps.from_images(images)
    update_score_maps(maps, images, filters, image_size=image_size, changed_size=image_size)
    return maps


def encode_pixel(image, y, x):
    """The `(3, 4)` features of one pixel of a list of rows."""

    def get_pixel(dy, dx):
        return image[y + dy][x + dx] if 0 <= y + dy < len(image) and 0 <= x + dx < len(image[0]) else math.nan

    def get_box(dy, dx):
        return sum(get_pixel(3 * dy + row, 3 * dx + column) for row, column in product((-1, 0, 1), repeat=2))

    features = []
    for get in (get_pixel, get_box):
        center, left, above = get(0, 0), get(0, -1), get(-1, 0)
        saddle, twist = above + get(1, 0) - left - get(0, 1), center - above - left + get(-1, -1)
        differences = (0, 0, 0, 0) if math.isnan(center) else (center - left, center - above, saddle, twist)
        features.append([(value > 0) - (value < 0) for value in differences])
    pairs = [(get_pixel(0, 0), neighbor) for neighbor in (get_pixel(0, -3), get_pixel(-3, 0))]
    contrasts = [(a - b) / (abs(a) + abs(b) or 1) for a, b in pairs]
    phases = [ENCODING.max_phase * r / (abs(r) + ENCODING.half_phase_contrast) for r in contrasts]
    return [*features, [0 if math.isnan(a) else round(7 * f(a)) for f in (math.cos, math.sin) for a in phases]]


def test_maps_equal_a_loop_over_positions_and_templates():
    images, filters = make_inputs()
    maps = compute_maps(images, filters)
    for index, image in enumerate(images):
        features = torch.tensor([[encode_pixel(image.tolist(), y, x) for x in range(18)] for y in range(14)])
        for feature_set, y, x in product(range(3), range(5), range(8)):
            sums = (features[y : y + 10, x : x + 11, feature_set] * filters.weights[feature_set]).sum((1, 2, 3))
            fits_image = (filters.sizes + torch.tensor([y, x]) <= torch.tensor(IMAGE_SIZE)).all(1)
            score, template = (sums * filters.scales[feature_set]).where(fits_image, -torch.inf).max(0)
            expected = score / image[y : y + 9, x : x + 9].isfinite().sum().sqrt()
            assert (maps.keys[index, feature_set, y, x] + 18 * y + x) / 2**32 == pytest.approx(
                float(expected), abs=1.01
            )
            assert maps.template_indices[index, feature_set, y, x] == template
    assert (maps.keys > torch.iinfo(torch.int64).min).sum() == 2 * 3 * 5 * 8


def test_a_template_scores_highest_at_its_position_at_any_gain():
    image = torch.rand(1, 30, 40)
    filters = ContrastFilters.from_templates(255 * image[:, 7:19, 9:21], torch.tensor([[12, 12]]), ENCODING)
    assert compute_maps(image, filters, (30, 40)).keys.flatten(2).argmax(2).tolist() == [[7 * 40 + 9] * 3]


def test_local_updates_strips_and_chunks_equal_the_whole_map(monkeypatch):
    images, filters = torch.rand(3, 51, 42), make_inputs()[1]
    images[:, 50:], images[:, :, 40:] = torch.nan, torch.nan
    maps, corners = compute_maps(images, filters, (50, 40)), [(0, 0), (20, 15), (41, 31)]
    for image, (y, x) in zip(images, corners, strict=True):
        image[y : y + 10, x : x + 11] *= torch.rand(10, 11).where(torch.rand(10, 11) < 0.7, torch.nan)
    positions = torch.tensor([42 * y + x for y, x in corners])
    update_score_maps(maps, images, filters, image_size=(50, 40), changed_size=(10, 11), changed_positions=positions)
    monkeypatch.setattr(contrast_correlation, "_STRIP_AREA", 1)
    monkeypatch.setattr(fft_correlation, "get_chunk_size", lambda *_: 1)
    torch.testing.assert_close(vars(maps), vars(compute_maps(images, filters, (50, 40))), rtol=0, atol=0)
