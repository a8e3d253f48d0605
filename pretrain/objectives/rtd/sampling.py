"""Samples tokens with the Gumbel-max trick, from noise that depends only on the example.

An inverse CDF has a boundary for each vocabulary entry, and a rounding difference that crosses any
of them changes the sample. Gumbel-max changes only when the two best scores nearly tie. We first
sample a group of entries by its total probability, and then an entry of that group. That gives the
same distribution with 2 * sqrt(V) random numbers in place of V.
"""

import math

import torch
from torch import Tensor

from pretrain.randomness import KEY_STEP, MIXING_FACTORS


def _group_size(vocab_size: int) -> int:
    return math.isqrt(vocab_size - 1) + 1


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """The noise for one sample per key. The tensor holds their bits as int64."""
    return -(-_uniforms(keys, 2 * _group_size(vocab_size)).log()).log().float()


def _uniforms(keys: Tensor, count: int) -> Tensor:
    """`uniform(derive(keys[:, None], arange(count)))` from randomness.py, in torch.

    torch computes with signed integers only. Their products and sums have the same bits.
    """

    def shifted(values: Tensor, bits: int) -> Tensor:
        return (values >> bits) & ((1 << (64 - bits)) - 1)  # The mask clears the sign bits.

    step, first, second = (factor - 2**64 for factor in (KEY_STEP, *MIXING_FACTORS))
    mixed = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * step
    mixed = (mixed ^ shifted(mixed, 30)) * first
    mixed = (mixed ^ shifted(mixed, 27)) * second
    mixed = mixed ^ shifted(mixed, 31)
    return (shifted(mixed, 12).double() + 0.5) / 2.0**52


def sample_tokens(log_probabilities: Tensor, noise: Tensor) -> Tensor:
    """Logits work too, because adding a constant to a row does not change its sample."""
    vocab_size = log_probabilities.shape[1]
    size = _group_size(vocab_size)
    whole_groups = vocab_size // size
    probabilities = log_probabilities.softmax(dim=1)
    masses = [probabilities[:, : whole_groups * size].unflatten(1, (whole_groups, size)).sum(dim=2)]
    if vocab_size % size:
        masses.append(probabilities[:, whole_groups * size :].sum(dim=1, keepdim=True))
    group_scores = torch.cat(masses, dim=1).log()
    groups = (group_scores + noise[:, : group_scores.shape[1]]).argmax(dim=1, keepdim=True)

    members = groups * size + torch.arange(size, device=groups.device)
    valid_members = members.clamp(max=vocab_size - 1)
    scores = log_probabilities.gather(1, valid_members) + noise[:, size:]
    best = scores.masked_fill(members >= vocab_size, -math.inf).argmax(dim=1, keepdim=True)
    return valid_members.gather(1, best).squeeze(1)
