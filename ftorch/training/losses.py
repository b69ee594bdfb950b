"""The default losses. Each is a module that maps one record of predictions to a scalar."""

import math

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, softplus

from ftorch.training.predictions import IndexerPredictions, PaperPredictions, PosePredictions

_MASKED_LOGIT = -1e4


class IndexerLoss(nn.Module):
    """Ranks the windows on true objects above clutter, and there distills the exact matcher's ranking of templates.

    Args:
        window_temperature: The difference between window scores that counts as one unit of log-odds.
        template_temperature: The same for template scores.
    """

    def __init__(self, window_temperature: float = 0.05, template_temperature: float = 0.03) -> None:
        super().__init__()
        self.window_temperature, self.template_temperature = window_temperature, template_temperature

    def forward(self, predictions: IndexerPredictions) -> Tensor:
        """The mean over the true objects, or 0 if there is none."""
        if not len(predictions.labels):
            return predictions.window_scores.new_zeros(())
        logits = predictions.window_scores[:, predictions.labels] / self.window_temperature
        positive = logits.where(predictions.is_positive, _MASKED_LOGIT).logsumexp(0)
        negative = logits.where(predictions.is_clutter[:, None], _MASKED_LOGIT).logsumexp(0)
        # Against the clutter of one image, not of the batch. The square root limits the weight of undetectable objects.
        window_losses = 2 * (1 + softplus(negative - math.log(predictions.batch_size) - positive)).sqrt() - 2
        predicted, exact = predictions.template_scores.flatten(0, 1), predictions.exact_scores.flatten(0, 1)
        return window_losses.mean() + (
            _compute_distillation_loss(predicted, exact, self.template_temperature)
            + mse_loss(predicted, exact) / self.template_temperature**2
        )


class VerifierLoss(nn.Module):
    """Binary cross-entropy, and a pairwise logistic loss that ranks a right pose above the others at its position.

    Args:
        ranking_weight: The weight of the pairwise loss. Suppression keeps only the best pose at each position.
    """

    def __init__(self, ranking_weight: float = 0.25) -> None:
        super().__init__()
        self.ranking_weight = ranking_weight

    def forward(self, predictions: PosePredictions) -> Tensor:
        """The sum over the hypotheses, divided by the number of images."""
        log_odds, targets, better_rows = predictions.scores, predictions.targets, predictions.better_rows
        ranking_losses = softplus(log_odds - log_odds[better_rows]) * (targets[better_rows] > targets)
        losses = binary_cross_entropy_with_logits(log_odds, targets, reduction="none")
        return ((losses + self.ranking_weight * ranking_losses) * predictions.weights).sum() / predictions.batch_size


class PaperLoss(nn.Module):
    """The paper's squared error, summed so that a step equals the sum of its steps, one for each window.

    Args:
        ranking_weight: The weight of a term that the paper lacks, which distills the exact ranking of templates in
            each image's best 25 windows.
        temperature: The difference between scores that counts as one unit of log-odds in that term.
    """

    def __init__(self, ranking_weight: float = 0.0, temperature: float = 0.01) -> None:
        super().__init__()
        self.ranking_weight, self.temperature = ranking_weight, temperature

    def forward(self, predictions: PaperPredictions) -> Tensor:
        """The sum over the windows."""
        predicted, exact, best = predictions.template_scores, predictions.exact_scores, predictions.best_windows
        ranking_loss = len(best) * _compute_distillation_loss(predicted[best], exact[best], self.temperature)
        return mse_loss(predicted, exact, reduction="sum") / 2 + self.ranking_weight * ranking_loss


def _compute_distillation_loss(predicted: Tensor, exact: Tensor, temperature: float) -> Tensor:
    """The mean cross-entropy between the softmaxes of `(N, T)` scores (Hinton et al., 2015)."""
    return cross_entropy(predicted / temperature, (exact / temperature).softmax(1))
