"""Finding the texts of a batch that would count as an anchor's negatives, but are its positives.

A text is known by a 64-bit hash of its tokens, so the workers exchange one number for each text.
A pair is known by the XOR of its two hashes.
"""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrain.data.examples.base import PairRows, Rows

log = logging.getLogger(__name__)

MOST_ANCHORS_CHECKED = 1024  # Of a larger batch only the start is read, which finds fewer.
FREQUENT_DUPLICATES = 0.05  # This is a fraction of the anchors.
HASH_NAMES = ("anchor_hashes", "candidate_hashes", "pair_hashes")
_ANCHORS_AT_ONCE = 64


def hash_texts(rows: PairRows) -> dict[str, Tensor]:
    anchors = _hash_rows(rows.anchors, b"anchor")
    candidates = _hash_rows(rows.candidates, b"candidate")
    if rows.all_positives:
        positives, anchor_rows = rows.all_positives
        pairs = anchors[anchor_rows] ^ _hash_rows(positives, b"candidate")
    else:
        pairs = anchors ^ candidates[rows.positive_rows]
    return dict(zip(HASH_NAMES, (anchors, candidates, pairs), strict=True))


def _hash_rows(rows: Rows, salt: bytes) -> Tensor:
    """The views have different salts, or every pair of a text with itself would hash to zero."""
    digests = (
        hashlib.blake2b(ids[:length].astype("<i8").tobytes(), digest_size=8, salt=salt).digest()
        for ids, length in zip(rows.input_ids, rows.sequence_lengths(), strict=True)
    )
    return torch.tensor(np.frombuffer(b"".join(digests), "<i8"))


def are_paired(
    hashes: Mapping[str, Tensor], anchor_rows: slice, candidate_rows: slice | Tensor
) -> Tensor:
    """For each of these anchors and candidates, whether some example has them as its pair."""
    anchors, candidates, pairs = (hashes[name] for name in HASH_NAMES)
    wanted = anchors[anchor_rows, None] ^ candidates[candidate_rows]
    # `torch.isin` would make the host wait for a GPU.
    known = pairs.sort().values
    return known[torch.searchsorted(known, wanted).clamp(max=len(known) - 1)] == wanted


def warn_of_duplicates(step: Any) -> None:
    """Warn if many anchors of this step have one of their positives among their negatives."""
    draws = step.draws(range(min(step.batch_size, MOST_ANCHORS_CHECKED)))
    hashes, starts = hash_texts(step.rows(draws)), range(0, len(draws), _ANCHORS_AT_ONCE)
    tables = (are_paired(hashes, slice(n, n + _ANCHORS_AT_ONCE), slice(None)) for n in starts)
    count = sum(int((table.sum(dim=1) > 1).sum()) for table in tables)
    if count >= FREQUENT_DUPLICATES * len(draws):
        log.warning(
            "In step %d, %d of %d anchors have their own positive under another row, where it "
            "counts as a negative. Set objective.mask_duplicates=true to leave those out.",
            *(step.number, count, len(draws)),
        )
