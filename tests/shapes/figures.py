"""Small figures and scenes for the shape tests."""

from unittest import mock

import torch
from torch.nn import functional as F

import ftorch
from ftorch.shapes.contours import fill_contours, rotate_points

ELL = torch.tensor([[-5.0, -4], [-1.5, -4], [-1.5, 1], [5, 1], [5, 4], [-5, 4]]) / 10
ARROW = torch.tensor([[-5.0, -1.5], [1, -1.5], [1, -4], [5, 0], [1, 4], [1, 1.5], [-5, 1.5]]) / 10


def draw_polygon(polygon, size=40, center=(48, 36), *, angle=0.0, shape=(72, 96)):
    points = rotate_points(polygon * size, torch.tensor(angle)) + torch.tensor(center) + 0.5
    return fill_contours(points[None], shape)[0]


def make_photo(mask, *, contrast=0.4, noise=0.02):
    smooth = F.avg_pool2d(mask[None, None].float(), 3, 1, 1, count_include_pad=False)
    return 0.5 + contrast * smooth + noise * torch.randn(smooth.shape)


def compute_iou(first, second):
    return float((first & second).sum() / (first | second).sum())


def make_mesh_model(mesh, *, directions, rolls):
    """The shape model of a bank that has only these `(azimuth, elevation)` directions and rolls."""
    viewpoints = torch.tensor(directions), torch.tensor(rolls)
    with mock.patch("ftorch.synthesis.templates.render.sample_viewpoints", return_value=viewpoints):
        return ftorch.ShapeModel.from_bank(ftorch.render_templates([mesh]))
