"""Pictures of shape matches, and of a shape model's outlines and modes."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ftorch.draw.canvas import Picture, compute_zoom, get_color, to_canvas
from ftorch.shapes import ShapeMatches, ShapeModel

_MAX_OUTLINES = 120


def draw_shapes(image: Tensor, matches: ShapeMatches, names: Sequence[str]) -> Picture:
    """Draw the contour, label and score of each match.

    Args:
        image: `(C, H, W)`.
        matches: The matches in that image.
        names: The model's labels.
    """
    matches, zoom = matches.to("cpu"), compute_zoom(image)
    picture = Image.fromarray(to_canvas(image, zoom=zoom))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for row in reversed(range(len(matches))):
        label, (left, top) = int(matches.labels[row]), ((matches.boxes[row, :2] + 0.5) * zoom).tolist()
        draw.polygon(((matches.contours[row] + 0.5) * zoom).flatten().tolist(), outline=get_color(label))
        caption = f"{names[label]} {matches.scores[row]:.2f}"
        draw.text((left, max(0, top - 16)), caption, get_color(label), font, stroke_width=1, stroke_fill="black")
    return np.asarray(picture)


def draw_modes(model: ShapeModel, label: int = 0, *, count: int = 3) -> Picture:
    """Plot a label's aligned outlines, and its mean outline displaced by one deviation along each of the first modes.

    Args:
        model: The outlines.
        label: An index into `model.names`.
        count: The number of modes.
    """
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure((3.2 * (count + 1), 3.2), layout="constrained")
    first, *others = figure.subplots(1, count + 1, sharex=True, sharey=True, squeeze=False)[0]
    outlines, variances = model.landmarks[model.labels == label], model.variances[label]
    subset = outlines[:: 1 + len(outlines) // _MAX_OUTLINES]
    first.plot(*_close_outlines(subset), color="black", linewidth=0.3, alpha=0.5)
    name = model.names[label].encode(errors="replace").decode()  # a file name that is not UTF-8 holds surrogates
    first.set_title(f"{name}: {len(outlines)} views", parse_math=False)
    first.invert_yaxis()
    for mode, axes in enumerate(others):
        displacement = variances[mode].sqrt() * model.modes[label, mode]
        for sign, line_color in ((-1, "tab:blue"), (1, "tab:red"), (0, "black")):
            axes.plot(*_close_outlines((model.mean[label] + sign * displacement)[None]), color=line_color)
        axes.set_title(f"mode {mode + 1}: {variances[mode] / variances.sum().clamp(min=1e-12):.0%} of the variance")
    for axes in (first, *others):
        axes.set_aspect("equal")
        axes.set_axis_off()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _close_outlines(outlines: Tensor) -> np.ndarray:
    """The `(2, K + 1, N)` x and y of `(N, K, 2)` outlines, back to their first points."""
    return torch.cat([outlines, outlines[:, :1]], 1).permute(2, 1, 0).cpu().numpy()
