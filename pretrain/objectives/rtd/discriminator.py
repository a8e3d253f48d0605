"""The discriminator of replaced token detection: an encoder with one logit for each token.

transformers has such a head only for ELECTRA. Any other encoder gets the head of DeBERTa-v3 (He et
al., 2021). Its tensors are stored beside the encoder's, under the names that they have in the
published DeBERTa-v3 models, and transformers skips them when it loads the export.
"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForPreTraining
from transformers.activations import ACT2FN

from pretrain.errors import InputError
from pretrain.models.encoder import hidden_states
from pretrain.models.layout import packed_layout
from pretrain.models.source import ModelSource
from pretrain.models.weights import read_weights, record_of
from pretrain.objectives.base import ratio

log = logging.getLogger(__name__)

DETECTION_HEAD = "mask_predictions"
_USUAL_LOG_ODDS = -2.0  # About 12% of the tokens are replaced if 15% are masked.
# The metrics come from histograms of the logits, which can be summed over batches and workers.
BINS = 1 << 16
HISTOGRAM_SIZE = 2 * BINS
# The bins are narrowest near zero, since a new model's logits lie within about 0.05 of each other.
_STRETCH = 1000.0
_RANGE = math.asinh(50 * _STRETCH)


class DetectionHead(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.LayerNorm = nn.LayerNorm(width, getattr(config, "layer_norm_eps", 1e-7))
        self.dense = nn.Linear(width, width)
        self.activation = ACT2FN[getattr(config, "hidden_act", "gelu")]
        self.classifier = nn.Linear(width, 1)
        for layer in (self.dense, self.classifier):
            nn.init.normal_(layer.weight, std=getattr(config, "initializer_range", 0.02))
            nn.init.zeros_(layer.bias)

    def forward(self, hidden: Tensor, first: Tensor) -> Tensor:
        """For each token, `first` has the hidden state of the first token of its sequence."""
        features = self.activation(self.dense(self.LayerNorm(hidden + first)))
        logits: Tensor = self.classifier(features)
        return logits.squeeze(-1)


def build_discriminator(source: ModelSource) -> Any:
    if source.config.model_type == "electra":
        return source.build(AutoModelForPreTraining)
    head = DetectionHead(source.config).to(source.dtype)
    names = [f"{DETECTION_HEAD}.{name}" for name in head.state_dict()]
    network = replace(source, used_elsewhere="|".join(names)).build(AutoModel)
    network.add_module(DETECTION_HEAD, head)
    if source.folder:
        missing = _load_head(head, source.folder)
        network.build_record = replace(record_of(network), new_names=missing)
    return network


@torch.no_grad()
def _load_head(head: DetectionHead, folder: Path) -> list[str]:
    """Returns the names of the tensors that the folder lacks."""
    # A new head that said "replaced" half of the time would teach a pretrained encoder to give
    # every token the same state, since that is the quickest way to lower the loss.
    head.classifier.bias.fill_(_USUAL_LOG_ODDS)
    tensors, missing = read_weights(folder), []
    for name, parameter in head.named_parameters(DETECTION_HEAD):
        if name not in tensors:
            missing.append(name)
        elif tensors[name].shape == parameter.shape:
            parameter.copy_(tensors[name])
        else:
            raise InputError(
                f"{folder}: {name} has the shape {list(tensors[name].shape)}, but the detection "
                f"head needs {list(parameter.shape)}. Check that the weights belong to this "
                "config.json."
            )
    if missing:
        log.info("%s has no trained detection head, so that is newly initialized.", folder)
    return missing


def detection_logits(network: Any, inputs: dict[str, Tensor]) -> Tensor:
    """For each token, the log-odds that it was replaced, as [rows, length]."""
    is_packed = "document_ids" in inputs
    if network.config.model_type == "electra":
        logits: Tensor = (
            network.discriminator_predictions(hidden_states(network, inputs))
            if is_packed  # The model's own forward pass knows nothing of packed rows.
            else network(**inputs).logits
        )
        return logits
    hidden = hidden_states(network, inputs)
    first = _first_of_each_document(hidden, inputs["document_ids"]) if is_packed else hidden[:, :1]
    log_odds: Tensor = network.get_submodule(DETECTION_HEAD)(hidden, first)
    return log_odds


def _first_of_each_document(hidden: Tensor, document_ids: Tensor) -> Tensor:
    row_count, length = document_ids.shape
    row_starts = torch.arange(0, row_count * length, length, device=hidden.device)
    positions = row_starts[:, None] + packed_layout(document_ids).span_starts
    return hidden.flatten(0, 1).index_select(0, positions.flatten()).view_as(hidden)


def histogram(logits: Tensor, is_positive: Tensor, is_counted: Tensor) -> Tensor:
    """The negatives' histogram, then the positives'. The upper half of each holds logits > 0."""
    scaled = torch.asinh(logits.double().nan_to_num() * _STRETCH) / _RANGE
    bins = (torch.ceil(scaled * (BINS // 2)) + (BINS // 2 - 1)).clamp(0, BINS - 1).long()
    # `bincount` would make the host wait for the GPU.
    indices = (bins + BINS * is_positive.long()).flatten()
    return bins.new_zeros(HISTOGRAM_SIZE).index_add_(0, indices, is_counted.long().flatten())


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
