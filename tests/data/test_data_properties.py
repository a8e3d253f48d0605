"""Seeded random cases for the shuffle and the masker. Those for readers are in test_formats.py."""

import random

import numpy as np
import pytest

from pretrain.data.examples.base import Rows
from pretrain.data.sampler.order import training_draws
from pretrain.data.tokenizer.base import Vocabulary
from pretrain.objectives.masking import choose_positions, masked_batch
from pretrain.objectives.options import MaskingOptions

VOCABULARY = Vocabulary(40, cls_id=2, sep_id=3, pad_id=0, mask_id=4, special_ids=(0, 1, 2, 3, 4))


@pytest.mark.parametrize("seed", range(20))
def test_any_epoch_is_a_permutation_whatever_the_batch_size(seed):
    rng = random.Random(seed)
    size, epoch = int(2 ** rng.uniform(0, 13)), rng.choice([0, 1, 10**9])
    whole = training_draws(seed, epoch + 1, size, size)
    assert sorted(whole.indices) == list(range(size))
    batch_size, place = rng.randint(1, 300), rng.randrange(size)
    step, row = divmod(epoch * size + place, batch_size)
    draws = training_draws(seed, step + 1, batch_size, size)
    assert (draws.indices[row], draws.keys[row]) == (whole.indices[place], whole.keys[place])


@pytest.mark.parametrize("seed", range(30))
def test_any_mask_has_the_right_count_spares_special_tokens_and_depends_only_on_its_row(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 80, rng.integers(1, 9))
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = rng.integers(1, 40, real.shape) * real
    starts = (rng.random(real.shape) < 0.6) | (ids < 5) | np.roll(ids < 5, 1, axis=1)
    starts[:, 0] = True
    rows = Rows(
        ids, real.astype(np.int64), starts, rng.integers(2**63, size=len(ids), dtype=np.uint64)
    )
    options = MaskingOptions(
        mask_prob=rng.uniform(0.01, 1), masking=["token", "word", "span"][seed % 3]
    )
    chosen = choose_positions(rows, VOCABULARY, options)

    assert not chosen[ids < 5].any()
    for row, length in enumerate(lengths):
        ordinary, count = int((ids[row] >= 5).sum()), chosen[row].sum()
        quota = min(ordinary, max(1, round(options.mask_prob * ordinary)))
        if options.masking == "token":
            assert count == quota
        else:
            assert (count > 0) == (ordinary > 0)
            assert count <= quota or (chosen[row] & starts[row]).sum() == 1
            assert (chosen[row, 1:] == chosen[row, :-1])[~starts[row, 1:]].all()
        cells = (slice(row, row + 1), slice(length))
        alone = Rows(ids[cells], rows.attention_mask[cells], starts[cells], rows.keys[cells[0]])
        assert np.array_equal(choose_positions(alone, VOCABULARY, options), chosen[cells])

    inputs = masked_batch(rows, chosen, VOCABULARY, 0.8, 0.1).inputs
    shown, labels = inputs["input_ids"].numpy(), inputs["labels"].numpy()
    assert np.array_equal(np.where(labels == -100, shown, labels), ids)
    assert (shown[chosen] >= 4).all()
