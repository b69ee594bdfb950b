"""The indexer: a small network that predicts which windows, and which templates in them, are worth matching."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ftorch.core.precision import FixedDtypeModule
from ftorch.matching.templates.filters import TemplateFilters
from ftorch.ops.correlation import PLANES, correlate_windows, gather_windows
from ftorch.ops.sampling import sample_farthest_points

WINDOW_RANK = 32
TEMPLATE_RANK = 128
PROTOTYPE_COUNT = 64
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 21, 1 << 26  # units

# Takes the arguments of `Indexer`, and returns a module with its `window_scores` and `template_scores`.
IndexerFactory = Callable[[tuple[int, int], int, int], nn.Module]


class Indexer(FixedDtypeModule):
    """Two fully convolutional towers over the bit planes of one group of objects.

    The window tower runs everywhere: a thin convolution, then the maximum of a few linear units for each label. The
    template tower is wider, and `RangeDetector` runs it only in the windows that the first one selects.

    Args:
        size: The window, in cells.
        labels: The number of objects in the group.
        views: The number of templates of each.
    """

    def __init__(self, size: tuple[int, int], labels: int, views: int) -> None:
        super().__init__()
        self.window_encoder = nn.Parameter(torch.zeros(WINDOW_RANK, *size, PLANES))
        self.window_decoder = nn.Parameter(torch.zeros(labels, PROTOTYPE_COUNT, WINDOW_RANK))
        self.window_bias = nn.Parameter(torch.zeros(labels, PROTOTYPE_COUNT))
        self.template_encoder = nn.Parameter(torch.zeros(TEMPLATE_RANK, *size, PLANES))
        self.template_decoder = nn.Parameter(torch.zeros(labels, views, TEMPLATE_RANK))

    @torch.no_grad()
    def start_from_svd(self, filters: TemplateFilters) -> None:
        """Initialize from a truncated singular value decomposition of the templates, which needs no training."""
        templates = (filters.weights.flatten(1) / filters.divisors[:, None]).cpu()
        basis = compute_singular_vectors(templates, TEMPLATE_RANK)
        codes = (templates @ basis.T).view_as(self.template_decoder)
        self.template_encoder.copy_(basis.view_as(self.template_encoder))
        self.template_decoder.copy_(codes)
        self.window_encoder.copy_(self.template_encoder[:WINDOW_RANK])
        window_codes = codes[..., :WINDOW_RANK]
        self.window_decoder.copy_(
            window_codes.take_along_dim(sample_farthest_points(window_codes, PROTOTYPE_COUNT)[..., None], 1)
        )

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        """Predict at every window of `(B, 16, H, W)` planes.

        Returns:
            `(B, labels, H', W')` each window's score, and `(B, labels * views, H', W')` each template's.
        """
        window_codes, template_codes = (
            nn.functional.conv2d(planes.to(encoder.dtype), encoder.permute(0, 3, 1, 2)).movedim(1, -1)
            for encoder in (self.window_encoder, self.template_encoder)
        )
        templates = linear(template_codes, self.template_decoder.flatten(0, 1))
        windows = self._score_windows(window_codes.flatten(0, 2)).unflatten(1, window_codes.shape[:3])
        return windows.transpose(0, 1), templates.movedim(-1, 1)

    def window_scores(self, planes: Tensor, origins: Tensor) -> Tensor:
        """`(M, labels)`: the window tower, at `(M,)` windows laid out as in `ftorch.ops.correlation`."""
        codes = encode_windows(planes, origins, self.window_encoder)
        chunk_size = (_CPU_CHUNK_SIZE if codes.is_cpu else _GPU_CHUNK_SIZE) // self.window_bias.numel()
        scores = [self._score_windows(part) for part in codes.split(max(1, chunk_size))]
        return (torch.cat(scores, 1) if len(scores) > 1 else scores[0]).T

    def template_scores(self, planes: Tensor, origins: Tensor) -> Tensor:
        """`(labels, N, views)`: the template tower, at each label's own `(labels, N)` windows."""
        codes = encode_windows(planes, origins.flatten(), self.template_encoder)
        return codes.view(*origins.shape, TEMPLATE_RANK) @ self.template_decoder.mT

    def _score_windows(self, codes: Tensor) -> Tensor:
        """`(labels, M)` from `(M, WINDOW_RANK)` codes. The windows are the last dimension, so that it vectorizes."""
        units = torch.addmm(self.window_bias.view(-1, 1), self.window_decoder.flatten(0, 1), codes.T)
        return units.unflatten(0, self.window_bias.shape).amax(1)


def encode_windows(planes: Tensor, origins: Tensor, encoder: Tensor) -> Tensor:
    """A convolution at the given windows: in floats during training, and otherwise in int8."""
    if encoder.requires_grad and torch.is_grad_enabled():
        windows = gather_windows(planes, origins, (encoder.shape[1], encoder.shape[2]))
        return linear(windows.flatten(1).to(encoder.dtype), encoder.flatten(1))
    scales = encoder.abs().amax((1, 2, 3)).clamp(min=1e-30) / 127
    return correlate_windows(planes, origins, (encoder / scales[:, None, None, None]).round().to(torch.int8)) * scales


def compute_singular_vectors(rows: Tensor, count: int) -> Tensor:
    """`(count, K)` leading right singular vectors of `(T, K)` rows, by a seeded randomized SVD."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        directions = torch.svd_lowrank(rows, q=min(count + 16, *rows.shape), niter=1)[2].T[:count]
    return nn.functional.pad(directions, (0, 0, 0, count - len(directions)))
