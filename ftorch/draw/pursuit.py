"""Pictures of a pursuit: the matches, the reconstruction and the residual."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ftorch.draw.canvas import Picture, compute_zoom, get_color, to_canvas
from ftorch.pursuit import Atoms, Pursuit

_TINT_OPACITY = 0.25


def draw_pursuit(result: Pursuit, *, index: int = 0, names: Sequence[str] | None = None) -> dict[str, Picture]:
    """The `"matches"`, `"reconstruction"` and `"residual"` of one image of a batch, all on the same gray scale.

    Each match has a box, its step and its template's name, and the pixels that it explains are tinted.

    Args:
        result: The output of `matching_pursuit`.
        index: The image's index in the batch.
        names: The templates' names; by default, their indices.

    Returns:
        Three `(H, W, 3)` uint8 arrays by name, enlarged if the image is small.
    """
    result = result.to("cpu")
    reconstruction, residual = result.reconstruct()[index], result.residual[index]
    zoom = compute_zoom(residual)
    panels = to_canvas(torch.cat([reconstruction + residual, reconstruction, residual], 1), zoom=zoom)
    image, reconstruction_picture, residual_picture = np.split(panels, 3)
    matches = _draw_atoms(image, result.atoms[result.atoms.batch == index], zoom, names)
    return {"matches": matches, "reconstruction": reconstruction_picture, "residual": residual_picture}


def _draw_atoms(canvas: Picture, atoms: Atoms, zoom: int, names: Sequence[str] | None) -> Picture:
    picture = Image.fromarray(canvas)
    draw = ImageDraw.Draw(picture)
    for row, (template, (x0, y0, x1, y1)) in enumerate(
        zip(atoms.templates.tolist(), atoms.boxes.tolist(), strict=True)
    ):
        left, top = x0 * zoom, y0 * zoom
        picture.paste(get_color(template), (left, top), _make_tint_mask(atoms.pixels[row], zoom))
        draw.rectangle(
            (left, top, (x1 + 1) * zoom - 1, (y1 + 1) * zoom - 1), outline=get_color(template), width=1 + (zoom > 2)
        )
        label = f"{int(atoms.steps[row])}: {template if names is None else names[template]}"
        draw.text(
            (left + 2, max(0, top - 16)), label, get_color(template), font_size=13, stroke_width=1, stroke_fill="black"
        )
    return np.array(picture)


def _make_tint_mask(pixels: Tensor, zoom: int) -> Image.Image:
    opacity = (pixels.isfinite() * 255 * _TINT_OPACITY).byte().numpy()
    return Image.fromarray(opacity.repeat(zoom, 0).repeat(zoom, 1))
