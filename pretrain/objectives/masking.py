"""Chooses and masks tokens. A row's mask depends only on its own random key and its tokens."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.config.values import final_value
from pretrain.data.examples.base import ExampleSet, Rows
from pretrain.data.sampler.order import training_draws
from pretrain.data.tokenizer.base import UNKNOWN_WORD_TOKENS, Vocabulary
from pretrain.errors import SettingError
from pretrain.objectives.base import Batch
from pretrain.objectives.options import MaskingOptions
from pretrain.randomness import Keys, below, branch, derive, uniform

log = logging.getLogger(__name__)

IGNORED_LABEL = -100
SPAN_END_PROB = 0.2
NOTABLE_FRACTION = 0.01  # A few foreign words in a corpus are not worth a note.
ROWS_MEASURED = 256


def check_words_fit(options: MaskingOptions, examples: ExampleSet, vocabulary: Vocabulary) -> None:
    """Mask some rows, and compare with single tokens. This shows long words in any script."""
    if options.masking == "token":
        return
    counts = examples.corpus.counts
    if (fraction := counts[UNKNOWN_WORD_TOKENS] / counts["tokens"]) > NOTABLE_FRACTION:
        log.info(
            "%.0f%% of the tokens are in text without spaces, where each token counts as a word. "
            "To mask whole words there, put spaces between them with a word segmenter.",
            100 * fraction,
        )
    rows = examples.rows(training_draws(0, 1, min(ROWS_MEASURED, len(examples)), len(examples)))
    chosen, intended = (
        int(choose_positions(rows, vocabulary, each).sum())
        for each in (options, options.model_copy(update={"masking": "token"}))
    )
    eligible = _eligible(rows, vocabulary).sum()
    if not intended / 3 <= chosen <= max(2 * intended, eligible / 2):
        raise SettingError(
            "objective.masking",
            f"the words are too long for their rows, so it chooses {chosen / eligible:.0%} of the "
            f"tokens, and objective.mask_prob is {mask_prob_of(rows, options):g}. Set this key to "
            "token, or use longer rows.",
        )


def _eligible(rows: Rows, vocabulary: Vocabulary) -> NDArray[np.bool_]:
    return np.asarray((rows.attention_mask == 1) & ~np.isin(rows.input_ids, vocabulary.special_ids))


def position_keys(rows: Rows, name: str) -> Keys:
    return derive(branch(rows.keys, name)[:, None], np.arange(rows.input_ids.shape[1]))


def mask_prob_of(rows: Rows | Batch, options: MaskingOptions) -> float:
    """The rate that the step or the evaluation has given these rows, or else the config's."""
    return float(rows.scheduled.get("mask_prob", final_value(options.mask_prob)))


def choose_positions(
    rows: Rows,
    vocabulary: Vocabulary,
    options: MaskingOptions,
    rates: NDArray[np.float64] | None = None,
) -> NDArray[np.bool_]:
    """Choose `mask_prob` of each sequence's non-special tokens, rounded, and at least one.

    A sequence is a row, or a document of a packed row. `rates` gives each row its own `mask_prob`.
    """
    eligible, starts = _eligible(rows, vocabulary), rows.sequence_starts()
    sizes = np.diff(starts, append=eligible.size)  # A row's last sequence includes its padding.
    eligible_counts = np.add.reduceat(eligible.ravel(), starts, dtype=np.int64)
    mask_prob = mask_prob_of(rows, options) if rates is None else rates[starts // eligible.shape[1]]
    quotas = np.maximum(np.rint(mask_prob * eligible_counts), mask_prob > 0)
    priorities = np.where(eligible, uniform(position_keys(rows, "choice")), np.inf)
    if options.masking == "token":
        is_in_quota = np.arange(eligible.size) < np.repeat(starts + quotas, sizes)
        is_chosen = np.zeros(eligible.size, bool)
        is_chosen[_sort_each_sequence(rows, priorities)[is_in_quota]] = True
        return eligible & is_chosen.reshape(eligible.shape)
    # As in SpanBERT, span lengths follow a truncated geometric law. A whole word is a span of one.
    longest = options.max_span_words if options.masking == "span" else 1
    continue_prob = 1 - SPAN_END_PROB
    span_lengths = np.ones(eligible.shape, np.int64)
    if longest > 1:
        quantiles = uniform(position_keys(rows, "span length")) * (1 - continue_prob**longest)
        span_lengths += (np.log1p(-quantiles) / np.log(continue_prob)).astype(np.int64)
    begins = eligible & (rows.word_starts | ~np.roll(eligible, 1, axis=1))
    # A word ends where another begins, at a token that is not eligible, or with the row.
    length = eligible.shape[1]
    breaks = np.where(begins | ~eligible, np.arange(length), length)
    next_breaks = np.minimum.accumulate(np.c_[breaks[:, 1:], [length] * len(breaks)][:, ::-1], 1)
    word_sizes = np.where(begins, next_breaks[:, ::-1] - np.arange(length), 0).ravel()
    orders = _sort_each_sequence(rows, np.where(begins, priorities, np.inf))
    orders -= np.repeat(starts, sizes)
    word_counts = np.add.reduceat(begins.ravel(), starts, dtype=np.int64)
    order, words, spans = orders.data, word_sizes.data, span_lengths.ravel().data
    sequences = np.stack([starts, starts + sizes, word_counts, quotas.astype(np.int64)], axis=1)
    chosen = bytearray().join(
        _choose_words(order[start : start + word_count], words[start:end], spans[start:end], quota)
        for start, end, word_count, quota in sequences.tolist()
    )
    return np.frombuffer(chosen, bool).reshape(eligible.shape)


def _sort_each_sequence(rows: Rows, priorities: NDArray[np.float64]) -> NDArray[np.int64]:
    """The positions of the flattened batch, with those of each sequence in order of priority."""
    if rows.document_ids is None:
        columns = priorities.argsort(axis=1, kind="stable")
    else:
        columns = np.lexsort((priorities, np.maximum.accumulate(rows.document_ids, axis=1)))
    return (columns + np.arange(0, columns.size, columns.shape[1])[:, None]).ravel()


def _choose_words(
    order: Sequence[int], word_sizes: Sequence[int], span_lengths: Sequence[int], quota: int
) -> bytearray:
    """Choose spans of whole words, starting at the positions in `order`, until the quota is met.

    `word_sizes` is zero wherever no word starts.
    """
    chosen, remaining = bytearray(len(word_sizes)), quota
    for start in order if quota else ():
        for _ in range(span_lengths[start]):
            # No word starts at a special token, so a span ends there.
            size = word_sizes[start] if start < len(chosen) else 0
            if not 0 < size <= remaining or chosen[start]:
                break
            chosen[start : start + size] = b"\1" * size
            remaining, start = remaining - size, start + size
        if not remaining:
            break
    if len(order) and 0 < quota == remaining:  # Every word is longer than the quota.
        start, size = order[0], word_sizes[order[0]]
        chosen[start : start + size] = b"\1" * size
    return chosen


def masked_batch(
    rows: Rows,
    chosen: NDArray[np.bool_],
    vocabulary: Vocabulary,
    mask_ratio: float,
    random_ratio: float,
) -> Batch:
    """Replace these ratios of the chosen tokens with [MASK] and random tokens. Keep the rest."""
    draws = uniform(position_keys(rows, "treatment"))
    random_indices = below(position_keys(rows, "random token"), len(vocabulary.ordinary_ids))
    replacements = np.select(
        [draws < mask_ratio, draws < mask_ratio + random_ratio],
        [vocabulary.mask_id, vocabulary.ordinary_ids[random_indices]],
        default=rows.input_ids,
    )
    input_ids = np.where(chosen, replacements, rows.input_ids)
    return _batch(rows, input_ids, chosen, rows.input_ids, "mlm")


def next_token_batch(rows: Rows) -> Batch:
    """Nothing is masked. Each token's label is the next token of its sequence, if it has one."""
    marks = rows.attention_mask if rows.document_ids is None else rows.document_ids
    has_next = (marks > 0) & (np.diff(marks, append=0) == 0)
    return _batch(rows, rows.input_ids, has_next, np.roll(rows.input_ids, -1, axis=1), "clm")


def _batch(
    rows: Rows,
    input_ids: NDArray[np.int64],
    chosen: NDArray[np.bool_],
    labels: NDArray[np.int64],
    term: str,
) -> Batch:
    inputs = {
        "input_ids": input_ids,
        "attention_mask": rows.attention_mask,
        "labels": np.where(chosen, labels, IGNORED_LABEL),
    }
    if rows.token_type_ids is not None:
        inputs["token_type_ids"] = rows.token_type_ids
    if rows.document_ids is not None:
        inputs["document_ids"] = rows.document_ids
    extras = {"masked_positions": np.flatnonzero(chosen), "masked_ids": labels[chosen]}
    return Batch(
        inputs={name: torch.from_numpy(array) for name, array in inputs.items()},
        counts={term: int(chosen.sum())},
        extras={name: torch.from_numpy(array) for name, array in extras.items()},
        scheduled=rows.scheduled,
    )
