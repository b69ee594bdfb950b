"""The costs, as plain loops written from their equations."""

import math
import statistics


def minimize_sum(values, bases, p, *, signed=False):
    """(sum, c) for the minimal sum of |x - c y|^p; the term whose ratio is c is zero, whatever the rounding."""
    ratios = [x / y if y else None for x, y in zip(values, bases, strict=True)]
    candidates = [r for r in ratios if r is not None and (signed or r > 0)] + [0.0]
    terms = list(zip(values, bases, ratios, strict=True))
    return min((sum(0 if r == c else abs(x - c * y) ** p for x, y, r in terms), c) for c in candidates)


def compute_fit(patch, template, p, norm):
    """(cost, gain) for two tensors of one shape. The gain is not zeroed for a poor match."""
    pairs = zip(patch.flatten().tolist(), template.flatten().tolist(), strict=True)
    valid_pairs = [pair for pair in pairs if not math.isnan(sum(pair))]
    image, pattern = [pair[0] for pair in valid_pairs], [pair[1] for pair in valid_pairs]
    if norm == "paper":
        total, inverse_gain = minimize_sum(pattern, image, p)
        return total / statistics.pstdev(
            template[~template.isnan()].tolist()
        ) ** p, 1 / inverse_gain if inverse_gain else 0.0
    total, gain = minimize_sum(image, pattern, p)
    scale = minimize_sum(image, [1.0] * len(image), p, signed=True)[0]
    return total / scale if scale else math.inf, gain
