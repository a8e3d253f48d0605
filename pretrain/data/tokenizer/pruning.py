"""Removing the tokens that a trainer has learned from rare strings, such as a password.

The trainers count occurrences, so they take a repeated line, or a string of repeated parts, for a
frequent one. Here a token counts once for each different line that uses it.
"""

import copy
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import tokenizers

from pretrain.data.tokenizer.base import SPECIAL_TOKENS
from pretrain.data.tokenizer.folders import Settings, steps_of
from pretrain.data.tokenizer.sample import distinct_passages

LONGEST_COUNTED_WORD = 20  # Longer ones seldom repeat, and would only take memory.


def without_rare_tokens(
    tokenizer: tokenizers.Tokenizer, texts: Iterable[str], min_count: int, vocab_size: int
) -> tokenizers.Tokenizer:
    """Keep single symbols, frequent tokens and their parts, and of those the first `vocab_size`."""
    counts: Counter[int] = Counter()
    passages = _without_common_words(distinct_passages(texts), min_count)
    while batch := list(islice(passages, 1000)):
        for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=False):
            counts.update(set(encoding.ids))
    settings, ids = json.loads(tokenizer.to_str()), tokenizer.get_vocab()
    prefix = settings["model"].get("continuing_subword_prefix") or ""
    spellings = {token: token.removeprefix(prefix) for token in sorted(ids, key=ids.__getitem__)}
    # The passages have no line breaks or indentation, and whitespace gives nothing away.
    frequent = {
        text
        for token, text in spellings.items()
        if counts[ids[token]] >= min_count or tokenizer.decode([ids[token]]).isspace()
    }
    joined = "\n".join([*SPECIAL_TOKENS, *frequent])
    kept = (
        t for t, text in spellings.items() if len(text) < 2 or text in frequent or text in joined
    )
    pruned = with_tokens(settings, list(islice(kept, vocab_size)))
    return tokenizers.Tokenizer.from_str(json.dumps(pruned))


def with_tokens(settings: Settings, tokens: Sequence[str]) -> Settings:
    """A tokenizer.json with only these tokens, in this order. They include its added tokens."""
    model, old = dict(settings["model"]), dict(settings["model"]["vocab"])
    # The library numbers an added token that its model lacks after all of the model's.
    ids = {token: id_ for id_, token in enumerate(sorted(tokens, key=lambda t: t not in old))}
    kept = model["vocab"] = {token: id_ for token, id_ in ids.items() if token in old}
    if model["type"] == "Unigram":
        model["vocab"] = [[token, old[token]] for token in kept]
        if model["unk_id"] is not None:
            model["unk_id"] = ids[settings["model"]["vocab"][model["unk_id"]][0]]
    if "merges" in model:
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            [a, b] for a, b in model["merges"] if {a, b, a + b.removeprefix(prefix)} <= kept.keys()
        ]
    added = [token | {"id": ids[token["content"]]} for token in settings["added_tokens"]]
    processor = copy.deepcopy(settings["post_processor"])
    for step in steps_of(processor):
        for role in step.keys() & {"cls", "sep"}:
            step[role][1] = ids[step[role][0]]
        for special in step.get("special_tokens", {}).values():
            special["ids"] = [ids[token] for token in special["tokens"]]
    changes = {"model": model, "added_tokens": added, "post_processor": processor}
    return settings | changes | {"padding": None}


def _without_common_words(passages: Iterable[str], min_count: int) -> Iterator[str]:
    """Once a word was in `min_count` passages, its tokens are frequent, and need no more counts."""
    counts: Counter[str] = Counter()
    for passage in passages:
        words = [word for word in passage.split(" ") if counts.get(word, 0) < min_count]
        counts.update({word for word in words if len(word) <= LONGEST_COUNTED_WORD})
        yield " ".join(words) if passage.isprintable() else passage  # Other spaces may join up.
