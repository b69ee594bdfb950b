"""Images and result accessors that the pursuit's tests share."""

import torch
from torch.nn.functional import interpolate

STACKED_PLACEMENTS = [(0, 4, 5), (1, 10, 9), (2, 15, 14)]


def make_textures(*shape):
    """`(N, H, W)` images like photos: smooth, with some fine detail."""
    coarse = torch.rand(shape[0], 1, shape[1] // 5 + 2, shape[2] // 5 + 2)
    return 0.1 + 0.7 * interpolate(coarse, shape[1:], mode="bilinear")[:, 0] + 0.08 * torch.rand(shape)


def make_stacked_scene():
    """An image in which three of four templates occlude each other, and the templates."""
    image, templates = make_textures(1, 30, 32)[None], make_textures(4, 12, 12)
    for index, x, y in STACKED_PLACEMENTS:
        image[..., y : y + 12, x : x + 12] = (0.7 + index / 10) * templates[index]
    return image + 0.004 * torch.randn_like(image), templates


def list_placements(atoms):
    """The sorted `(template, x, y)` of the atoms."""
    return sorted((index, x, y) for index, (x, y) in zip(atoms.templates.tolist(), atoms.xy.tolist(), strict=True))
