"""Pictures of local features, of an image's decomposition into them, and of pattern matches."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

from ftorch.draw.canvas import Picture, compute_zoom, get_color, to_canvas
from ftorch.features import KINDS, Decomposition, Features, PatternMatches
from ftorch.features.recognition.references import split_opacity

_COLORS = {
    "corner": (255, 235, 0),
    "T": (255, 60, 60),
    "Y": (255, 150, 30),
    "arrow": (255, 170, 200),
    "X": (255, 255, 255),
    "blob": (240, 60, 255),
    "endstop": (0, 240, 255),
    "bar": (70, 140, 255),
    "edge": (40, 190, 80),
}
_RAY_LENGTH = 6  # in pixels of the feature's scale
_MAX_SIDE = 1600  # the longest side that is enlarged for an overlay, or kept at full size in a panel
_SUBPIXEL_BITS = 4


def draw_features(image: Tensor, features: Features) -> Picture:
    """Draw the features of one `(C, H, W)` image on it: wedges as fans of rays, in one color for each kind."""
    zoom = max(compute_zoom(image), 2 if max(image.shape[1:]) <= _MAX_SIDE else 1)
    picture = to_canvas(image, zoom=zoom) // 4 * 3
    for row in sorted(features.to_json(), key=lambda row: -KINDS.index(row["kind"])):
        polylines = [
            ((polyline + row["xy"] + 0.5) * zoom - 0.5) * 2**_SUBPIXEL_BITS for polyline in _build_polylines(row)
        ]
        points = [polyline.round().astype(np.int32) for polyline in polylines]
        cv2.polylines(picture, points, False, _COLORS[row["kind"]], 1 + zoom // 6, cv2.LINE_AA, _SUBPIXEL_BITS)
    present_kinds = set(features.names)
    return _add_caption(picture, [(kind, rgb) for kind, rgb in _COLORS.items() if kind in present_kinds])


def draw_decomposition(image: Tensor, parts: Decomposition) -> Picture:
    """Six panels for one `(C, H, W)` image: itself, its growing reconstruction, and the residual on its median."""
    feature_count, factor = len(parts), -(-max(image.shape[1:]) // _MAX_SIDE)

    def downsample(values: Tensor) -> Tensor:
        return F.avg_pool2d(values.where(image.isfinite(), torch.nan), min(factor, *image.shape[1:]))

    panels = {"image": downsample(image), "background": downsample(parts.background[0])}
    for title, count in {
        "first eighth": feature_count // 8,
        "first half": feature_count // 2,
        "all": feature_count,
    }.items():
        panels[f"{title}: {count} features"] = downsample(parts.reconstruct(count)[0])
    panels["residual"] = downsample(parts.residual[0]) + panels["image"].nanmedian()
    # One contrast stretch for all the panels, so that their gray levels are comparable.
    strip = to_canvas(torch.cat(list(panels.values()), 2), zoom=compute_zoom(image))
    tiles = [
        _add_caption(tile, [(title, (255, 255, 255))]) for title, tile in zip(panels, np.hsplit(strip, 6), strict=True)
    ]
    return np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])])


def draw_pattern_matches(
    image: Tensor, matches: PatternMatches, references: Sequence[Tensor], names: Sequence[str]
) -> Picture:
    """Draw the outline, name and score of each match.

    Args:
        image: `(C, H, W)`.
        matches: The matches in that image.
        references: Those of the `FeatureMatcher`.
        names: One for each reference.
    """
    matches, zoom = matches.to("cpu"), compute_zoom(image)
    picture = Image.fromarray(to_canvas(image, zoom=zoom))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    outlines = {label: _trace_outlines(references[label], names[label]) for label in set(matches.labels.tolist())}
    for row in reversed(range(len(matches))):
        label, transform = int(matches.labels[row]), matches.transforms[row].numpy()
        for outline in outlines[label]:
            points = (outline @ transform[:, :2].T + transform[:, 2] + 0.5) * zoom - 0.5
            draw.line(
                np.vstack([points, points[:1]]).round().flatten().tolist(),
                get_color(label),
                1 + max(picture.size) // 1600,
            )
        left, top = (matches.boxes[row, :2] * zoom).tolist()
        caption = f"{names[label]} {matches.scores[row]:.1f}"
        draw.text(
            (max(0, left), max(0, top - 16)), caption, get_color(label), font, stroke_width=1, stroke_fill="black"
        )
    return np.asarray(picture)


def _trace_outlines(reference: Tensor, name: str) -> list[np.ndarray]:
    mask = (split_opacity(reference, name)[1][0] >= 0.5).byte().cpu().numpy()
    return [contour[:, 0] for contour in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]]


def _build_polylines(row: dict[str, Any]) -> list[np.ndarray]:
    """A feature's polylines, relative to its position."""
    kind, length = row["kind"], _RAY_LENGTH * row["scale"]
    if kind == "blob":
        return [row["radius"] * _make_unit_vectors(np.linspace(0, math.tau, 25))]
    angles = np.radians(row["angles_deg"])
    if kind in ("edge", "bar"):
        return [_make_unit_vectors(angles[0] + np.array([0, math.pi])) * row["scale"]]
    if kind == "endstop":
        tangent, normal = _make_unit_vectors(angles[0] + np.array([0, math.pi / 2])) * [[length], [row["width"] / 2]]
        return [np.array([normal - tangent, normal, -normal, -normal - tangent])]
    rays = [np.array([[0, 0], ray]) for ray in length * _make_unit_vectors(angles)]
    sweeps = np.diff(angles, append=angles[0] + math.tau)
    arcs = [
        length / 2 * _make_unit_vectors(start + np.linspace(0, sweep, 9))
        for start, sweep in zip(angles, sweeps, strict=True)
    ]
    return rays + arcs[: sweeps.argmax()] + arcs[sweeps.argmax() + 1 :]


def _make_unit_vectors(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def _add_caption(picture: Picture, captions: list[tuple[str, tuple[int, int, int]]]) -> Picture:
    font_scale = max(0.6, picture.shape[1] / 1600)
    caption, left = np.zeros((round(44 * font_scale), picture.shape[1], 3), np.uint8), round(12 * font_scale)
    for text, rgb in captions:
        cv2.putText(
            caption, text, (left, round(31 * font_scale)), cv2.FONT_HERSHEY_SIMPLEX, font_scale, rgb, 1, cv2.LINE_AA
        )
        left += cv2.getTextSize(f"{text}  ", cv2.FONT_HERSHEY_SIMPLEX, font_scale, 1)[0][0]
    return np.vstack([caption, picture])
