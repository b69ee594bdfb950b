"""Indexing: the few templates, in the few windows, that are worth matching exactly."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.matching.proposals.indexer import Indexer
from ftorch.matching.proposals.pyramid import Pyramid
from ftorch.matching.templates.filters import TemplateFilters
from ftorch.ops.correlation import correlate_pairs, correlate_windows, correlate_windows_max
from ftorch.ops.detection.initialization import Candidates
from ftorch.ops.detection.window_peaks import raise_window_peaks
from ftorch.ops.topk import stable_topk

INDEXED_TEMPLATE_COUNT = 25  # for each window, as in the paper
_PEAK_BONUS = 16.0  # above any score, so that other windows are selected only when the local maxima run out


class ExactIndex:
    """Computes what an `Indexer` predicts, by matching every template."""

    def __init__(self, filters: TemplateFilters) -> None:
        self.weights = filters.weights.unflatten(0, (-1, filters.view_count))
        self.divisors = filters.divisors.unflatten(0, (-1, filters.view_count))

    def window_scores(self, planes: Tensor, origins: Tensor) -> Tensor:
        """`(M, labels)` the best score of each label in `(M,)` windows."""
        labels = zip(self.weights, self.divisors, strict=True)
        return torch.stack(
            [correlate_windows_max(planes, origins, weights, divisors)[0] for weights, divisors in labels], 1
        )

    def template_scores(self, planes: Tensor, origins: Tensor) -> Tensor:
        """`(labels, N, views)` every score of each label in its own `(labels, N)` windows."""
        labels = zip(origins, self.weights, strict=True)
        return (
            torch.stack([correlate_windows(planes, windows, weights) for windows, weights in labels])
            / self.divisors[:, None]
        )


def find_candidates(
    pyramid: Pyramid,
    filters: TemplateFilters,
    index: Indexer | ExactIndex,
    *,
    window_counts: Tensor,
    slot_count: int,
    template_count: int,
) -> Candidates:
    """The best `template_count` templates in each of the `(B,)` `window_counts` best windows of each label."""
    planes = pyramid.planes
    windows, is_valid = select_windows(pyramid, index.window_scores(planes, pyramid.origins), window_counts, slot_count)
    origins = pyramid.origins[windows]
    views = stable_topk(index.template_scores(planes, origins.flatten(1)), INDEXED_TEMPLATE_COUNT)
    templates = views + torch.arange(0, len(filters.weights), filters.view_count, device=planes.device)[:, None, None]
    products = correlate_pairs(planes, origins.flatten(), filters.weights, templates.flatten(0, 1))
    scores = products.view_as(templates) / filters.divisors[templates]
    best = stable_topk(scores, template_count)
    views, scores = (values.gather(2, best).view(*origins.shape, -1) for values in (views, scores))
    return Candidates(*pyramid.locate_centers(origins), is_valid, views, scores)


def select_windows(pyramid: Pyramid, scores: Tensor, window_counts: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
    """The `(labels, B, slot_count)` rows of `(B * M, labels)` scores that are each image's best, and which are valid.

    An image has at most its entry of the `(B,)` `window_counts`.
    """
    (batch_size, window_slot_count), device = pyramid.is_valid.shape, scores.device
    priorities = raise_window_peaks(scores, pyramid.origins, pyramid.is_valid, pyramid.planes.shape[1], _PEAK_BONUS)
    best = stable_topk(priorities, slot_count)
    best = pad(best, (0, slot_count - best.shape[2])) if best.shape[2] < slot_count else best
    is_valid = torch.arange(slot_count, device=device) < window_counts.minimum(pyramid.window_counts)[:, None]
    first_rows = torch.arange(0, batch_size * window_slot_count, window_slot_count, device=device)
    return best + first_rows[:, None], is_valid.expand_as(best)
