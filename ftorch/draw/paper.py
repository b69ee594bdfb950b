"""The paper's maps: where all templates match, beside where the networks' choices do."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ftorch.draw.canvas import Picture, get_color, to_canvas
from ftorch.geometry.sensors import Sensor
from ftorch.matching.cooccurrence import MIN_SCORE, PaperMatcher
from ftorch.matching.detector import RangeDetector
from ftorch.matching.proposals.preprocessing import RangeImages, preprocess_depth

_PANEL_WIDTH = 360


@torch.no_grad()
def draw_match_maps(depth: Tensor, sensor: Sensor, detector: RangeDetector) -> Picture:
    """Four panels: a `(1, H, W)` image as matched; the centers of windows that score 0.6 or more, colored by label,
    with all templates and with the indexed ones; and where those two differ."""
    if detector.networks is None:
        raise ValueError("the model has no networks of the paper's; train them with `ftorch fit --config paper`")
    exact, indexed = PaperMatcher(detector.bank), PaperMatcher(detector.bank, detector.networks)
    ((_, ranges, _),) = exact.rescale_images(
        preprocess_depth(RangeImages(depth[None].to(detector.bank.device), sensor))
    )
    first, second = _label_windows(exact, ranges), _label_windows(indexed, ranges)
    palette = np.array([*map(get_color, range(len(detector.names))), (255, 255, 255)], np.uint8)
    panels = {
        "range": to_canvas(ranges.log()),
        "all templates": palette[first],
        "indexed": palette[second],
        "difference": palette[np.where(first == second, -1, np.maximum(first, second))],
    }
    return np.hstack([_add_caption(panel, caption) for caption, panel in panels.items()])


def _label_windows(matcher: PaperMatcher, ranges: Tensor) -> np.ndarray:
    """The label of the best match in the window about each pixel, or -1."""
    planes, origins = matcher.encode_windows(ranges)
    scores, templates = matcher.find_best_templates(planes, origins.flatten())
    labels = torch.full_like(ranges, -1, dtype=torch.long)
    centers = origins.flatten() + matcher.size[0] // 2 * ranges.shape[2] + matcher.size[1] // 2
    labels.view(-1)[centers] = matcher.bank.labels[templates].where(scores >= MIN_SCORE, -1)
    return labels[0].cpu().numpy()


def _add_caption(panel: Picture, caption: str) -> Picture:
    size = _PANEL_WIDTH, max(16, _PANEL_WIDTH * panel.shape[0] // panel.shape[1])
    picture = Image.fromarray(panel).resize(size, Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 0, size[0] - 1, size[1] - 1), outline="black")
    draw.text((4, 2), caption, "black", stroke_width=1, stroke_fill="white")
    return np.asarray(picture)
