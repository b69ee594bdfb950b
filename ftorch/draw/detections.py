"""Pictures of detections and of template banks."""

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ftorch.draw.canvas import Picture, compute_zoom, get_color, to_canvas
from ftorch.geometry.poses import make_view_rotations
from ftorch.geometry.sensors import Sensor, mark_missing
from ftorch.matching.results import Detections, project_objects, to_object_poses
from ftorch.matching.templates.bank import TemplateBank
from ftorch.ops.detection.objects import RELIEF_SIZE

Box = tuple[float, float, float, float]

_PREVIEW_COLUMNS, _PREVIEW_ROWS = 12, 2
_AXIS_COLORS = (255, 60, 60), (60, 255, 60), (80, 140, 255)
_AXIS_LENGTH = 0.5  # in object radii
_MAX_COORDINATE = 1e4
_MAX_CAPTION_OFFSET = 12  # in lines


def draw_detections(depth: Tensor, sensor: Sensor, found: Detections, bank: TemplateBank) -> Picture:
    """A `(1, H, W)` range image, brighter for nearer, with each detection's outline, axes, label and score.

    The axes x, y and z of the mesh file are red, green and blue, and start at the center of the object.
    """
    detections, width = found.to(bank.device), depth.shape[2]
    picture = Image.fromarray(to_canvas(-_equalize_histogram(mark_missing(depth.cpu()))))
    zoom = torch.tensor([1, sensor.pixel_angles[1] / sensor.pixel_angles[0]]).clamp(0.2, 5) * compute_zoom(depth)
    picture = picture.resize(
        (torch.tensor(picture.size) * zoom).round().int().clamp(min=1).tolist(), Image.Resampling.NEAREST
    )
    draw, poses = ImageDraw.Draw(picture), to_object_poses(detections.poses, detections.labels, bank).cpu()
    captions: list[tuple[str, int, list[float]]] = []
    for row, (pose, label) in reversed([*enumerate(zip(poses, detections.labels.tolist(), strict=True))]):
        axes = bank.from_file[label, :3, :3].T.float().cpu() * (_AXIS_LENGTH * float(bank.radii[label]))
        lines = [
            (torch.stack([0 * axis, axis]), axis_color) for axis, axis_color in zip(axes, _AXIS_COLORS, strict=True)
        ]
        for points, line_color in [
            *((contour, get_color(label)) for contour in _trace_outline(bank, label, pose)),
            *lines,
        ]:
            pixels = project_objects(pose[None], points[None], sensor, width)[1][0]
            for offset in [-width, 0, width] if sensor.wraps(width) else [0]:
                line = ((pixels + torch.tensor([offset + 0.5, 0.5])) * zoom).clamp(
                    -_MAX_COORDINATE, picture.width + _MAX_COORDINATE
                )
                draw.line(line.flatten().tolist(), line_color, width=2)
        track = "" if detections.track_ids is None else f" #{int(detections.track_ids[row])}"
        center = ((detections.centers[row].cpu() + 0.5) * zoom).tolist()
        captions.append((f"{bank.names[label]}{track} {detections.scores[row]:.2f}", label, center))
    _draw_captions(draw, captions[::-1], picture.size)
    return np.asarray(picture)


def draw_bank(bank: TemplateBank) -> Picture:
    """A sheet of each object's views with its size, for checking the units and the up axis."""
    count = _PREVIEW_COLUMNS * _PREVIEW_ROWS
    lowest = (bank.directions[:, 1] - 0.25).abs().argsort(stable=True)[: max(count, len(bank.directions) // 5)]
    by_azimuth = lowest[bank.directions[lowest, 0].argsort(stable=True)]
    directions = by_azimuth[torch.linspace(0, len(lowest) - 1, count).long()]
    views = (-bank.reliefs[:, directions].float()).where(bank.clearances[:, directions] < 0, torch.nan)
    sheet = views.unflatten(1, (_PREVIEW_ROWS, _PREVIEW_COLUMNS)).transpose(2, 3).flatten(3).flatten(0, 2)
    picture = Image.fromarray(to_canvas(sheet[None], zoom=2))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    for label, (name, sides) in enumerate(zip(bank.names, bank.extents.tolist(), strict=True)):
        caption = f"{name}: {sides[0]:.3g} x {sides[1]:.3g} m, {sides[2]:.3g} m high"
        draw.text((4, label * picture.height // len(bank.names) + 1), caption, get_color(label), font)
    return np.asarray(picture)


def _trace_outline(bank: TemplateBank, label: int, pose: Tensor) -> list[Tensor]:
    """Closed `(P, 3)` contours in the object frame: those of the depth map that is nearest to the line of sight."""
    rotations = make_view_rotations(bank.directions[:, 0], bank.directions[:, 1], bank.map_rolls[label]).cpu()
    view = int((rotations[:, 2] @ (pose[:3, 3] @ pose[:3, :3])).argmax())
    depth, window = bank.depth_maps[label, view].float().cpu(), bank.map_windows[label, view].cpu()
    mask, contours = (bank.signed_distances[label, view] < 0).byte().cpu().numpy(), []
    for contour in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
        pixels = torch.from_numpy(np.concatenate([contour[:, 0], contour[:1, 0]])).long()
        xy = window[:2] + (pixels - (RELIEF_SIZE - 1) / 2) * window[2:]
        contours.append(
            torch.cat([xy, depth[pixels[:, 1], pixels[:, 0], None]], 1) @ rotations[view] * float(bank.radii[label])
        )
    return contours


def _draw_captions(
    draw: ImageDraw.ImageDraw, captions: list[tuple[str, int, list[float]]], size: tuple[int, int]
) -> None:
    """Put each caption on the nearest free line above or below its object's center. One that finds none is left out."""
    font, boxes = ImageFont.load_default(13), list[Box]()
    offsets = sorted(range(-_MAX_CAPTION_OFFSET, _MAX_CAPTION_OFFSET + 1), key=lambda line: abs(line + 1.4))
    for text, label, (x, y) in captions:
        _, _, width, height = draw.textbbox((0, 0), text, font, stroke_width=1)
        left = max(0, min(x - width / 2, size[0] - width))
        tops = (max(0, min(y + line * (height + 1), size[1] - height)) for line in offsets)
        candidates = ((left, top, left + width, top + height) for top in tops)
        if box := next((box for box in candidates if not any(_intersects(box, other) for other in boxes)), None):
            boxes.append(box)
            draw.text(box[:2], text, get_color(label), font, stroke_width=1, stroke_fill="black")


def _intersects(first: Box, second: Box) -> bool:
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]


def _equalize_histogram(depth: Tensor) -> Tensor:
    """Each range's rank, which gives near and far surfaces the same contrast."""
    sorted_ranges = depth[depth.isfinite()].sort().values
    return torch.searchsorted(sorted_ranges, depth.contiguous()).float().where(depth.isfinite(), torch.nan)
