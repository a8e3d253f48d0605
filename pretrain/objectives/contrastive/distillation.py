"""Learning from a reranker's scores, by the KL divergence over each anchor's own candidates."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data.examples.base import PairRows
from pretrain.data.readers.discovery import reserved_paths
from pretrain.data.split import RunData
from pretrain.errors import InputError, SettingError
from pretrain.objectives.contrastive.options import ContrastiveOptions


def default_weight(options: ContrastiveOptions, config: Any) -> float | None:
    """The weight is 1 if the training files have scores. Settings that need some are checked."""
    if options.distill_weight == 0:
        return None
    reserved = reserved_paths(config.data, config.output_dir, [], config.probes.values())
    try:
        run_data = RunData(config.data, reserved, config.phases)
        found = run_data.score_fields() if options.pairs in ("auto", "records") else []
    except InputError:  # Whoever needs the files reports this, and an evaluation does not.
        return None
    if not found and (options.distill_weight or not options.contrastive_weight):
        raise SettingError(
            f"objective.{'distill' if options.distill_weight else 'contrastive'}_weight",
            f"no record that is read from data.{'prepared' if config.data.prepared else 'train'} "
            "has a reranker's scores. Add a list `scores` with one number for each positive and "
            "negative, or remove this key.",
        )
    if options.distill_weight is None and not all(each.exceed_one for each in found):
        raise SettingError(
            "objective.distill_weight",
            "a file of data.train has only scores from -1 to 1, like probabilities or cosines. "
            "Their softmax is nearly flat, and would teach that negatives are as good as "
            "positives. Store the reranker's logits, or cosines times 20. To ignore the scores, "
            "set this key to 0. To learn from them as they are, set it to 1.",
        )
    return 1.0 if found else None


def teacher_targets(rows: PairRows, scores: Tensor, temperature: float) -> dict[str, Tensor]:
    """The anchors that have scores and a choice, and a table of them by all candidates."""
    counts = torch.from_numpy(np.diff(rows.positive_rows, append=len(scores)))
    (scored,) = torch.where(scores[rows.positive_rows].isfinite() & (counts > 1))
    is_other = scored[:, None] != torch.repeat_interleave(counts)
    targets = torch.where(is_other, -math.inf, scores / temperature).softmax(dim=1)
    return {"scored_rows": scored, "is_other": is_other, "targets": targets}


def summed_divergence(scores: Tensor, teacher: dict[str, Tensor], temperature: float) -> Tensor:
    """`scores` are the student's, for each anchor and each candidate of one micro-batch."""
    is_other = teacher["is_other"]
    logits = (scores[teacher["scored_rows"]] / temperature).masked_fill(is_other, -math.inf)
    log_probs = logits.log_softmax(dim=1).masked_fill(is_other, 0)
    return temperature**2 * F.kl_div(
        log_probs, teacher["targets"].to(scores.dtype), reduction="sum"
    )
