"""Choosing and hiding tokens. A row's mask depends on its own key and tokens alone."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.data.examples import Rows
from pretrain.data.tokenizer import Vocabulary
from pretrain.objectives.base import Batch
from pretrain.randomness import Keys, below, branch, derive, uniform

IGNORED_LABEL = -100


def position_keys(rows: Rows, name: str) -> Keys:
    return derive(branch(rows.keys, name)[:, None], np.arange(rows.input_ids.shape[1]))


def choose_positions(rows: Rows, vocabulary: Vocabulary, mask_prob: float) -> NDArray[np.bool_]:
    """In each row, `mask_prob` of the ordinary tokens, rounded, and at least one."""
    eligible = (rows.attention_mask == 1) & ~np.isin(rows.input_ids, vocabulary.special_ids)
    quotas = np.maximum(np.rint(mask_prob * eligible.sum(axis=1)), mask_prob > 0)
    lots = np.where(eligible, uniform(position_keys(rows, "choice")), np.inf)
    ranks = lots.argsort(axis=1, kind="stable").argsort(axis=1, kind="stable")
    return np.asarray(eligible & (ranks < quotas[:, None]))


def masked_batch(
    rows: Rows,
    chosen: NDArray[np.bool_],
    vocabulary: Vocabulary,
    mask_share: float,
    random_share: float,
) -> Batch:
    """Turn chosen tokens into [MASK] or a random ordinary token by these shares; keep the rest."""
    lots = uniform(position_keys(rows, "treatment"))
    picks = below(position_keys(rows, "random token"), len(vocabulary.ordinary_ids))
    hidden = np.select(
        [lots < mask_share, lots < mask_share + random_share],
        [vocabulary.mask_id, vocabulary.ordinary_ids[picks]],
        default=rows.input_ids,
    )
    inputs = {
        "input_ids": np.where(chosen, hidden, rows.input_ids),
        "attention_mask": rows.attention_mask,
        "labels": np.where(chosen, rows.input_ids, IGNORED_LABEL),
    }
    extras = {"masked_positions": np.flatnonzero(chosen), "masked_ids": rows.input_ids[chosen]}
    return Batch(
        inputs={name: torch.from_numpy(array) for name, array in inputs.items()},
        counts={"mlm": int(chosen.sum())},
        extras={name: torch.from_numpy(array) for name, array in extras.items()},
    )
