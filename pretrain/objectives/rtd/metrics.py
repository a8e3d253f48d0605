"""A binary classifier's metrics, from histograms that can be summed over batches and workers."""

import math

import torch
from torch import Tensor

from pretrain.objectives.base import ratio

BINS = 1 << 16
HISTOGRAM_SIZE = 2 * BINS
# The bins are narrowest near zero, since a new model's logits lie within about 0.05 of each other.
_STRETCH = 1000.0
_RANGE = math.asinh(50 * _STRETCH)


def histogram(logits: Tensor, is_positive: Tensor, is_counted: Tensor | None = None) -> Tensor:
    """The negatives' histogram, then the positives'. The upper half of each holds logits > 0."""
    scaled = torch.asinh(logits.double().nan_to_num() * _STRETCH) / _RANGE
    bins = (torch.ceil(scaled * (BINS // 2)) + (BINS // 2 - 1)).clamp(0, BINS - 1).long()
    weights = torch.ones_like(bins) if is_counted is None else is_counted.long()
    # `bincount` would make the host wait for the GPU.
    indices = (bins + BINS * is_positive.long()).flatten()
    return bins.new_zeros(HISTOGRAM_SIZE).index_add_(0, indices, weights.flatten())


def detection_metrics(counts: Tensor) -> dict[str, float]:
    negatives, positives = counts.double().view(2, BINS)
    true_positives, false_positives = positives[BINS // 2 :].sum(), negatives[BINS // 2 :].sum()
    correct = true_positives + negatives.sum() - false_positives
    pair_count = positives.sum() * negatives.sum()
    # This counts the pairs in which the positive scores higher. A tie counts as half.
    ordered_pairs = (positives * (negatives.cumsum(0) - negatives / 2)).sum()
    return {
        "replaced_share": ratio(positives.sum(), counts.sum()),
        "discriminator_accuracy": ratio(correct, counts.sum()),
        "discriminator_precision": ratio(true_positives, true_positives + false_positives),
        "discriminator_recall": ratio(true_positives, positives.sum()),
        "discriminator_auc": ratio(ordered_pairs, pair_count) if pair_count else 0.5,
    }
