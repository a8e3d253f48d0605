"""Running ESM's tokenizer, which transformers has only in Python, in the `tokenizers` library.

`EsmTokenizer` takes the longest token at each position, drops whitespace, and gives one unknown
token for each run of other characters. A BPE model without merges does the same for tokens of one
character, and the longer ones are matched before it as added tokens.
"""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

CLASS_NAME, VOCABULARY_FILE = "EsmTokenizer", "vocab.txt"
_FIRST_TOKEN, _LAST_TOKEN = "<cls>", "<eos>"
# These only fill the vocabulary up to a multiple of 8. As special tokens, masking never draws them.
_FILLER = re.compile(r"<null_\d+>")


def is_vocabulary_file(path: Path) -> bool:
    tokens = set(path.read_bytes().split())
    return {_FIRST_TOKEN.encode(), _LAST_TOKEN.encode()} <= tokens and b"[CLS]" not in tokens


def convert(original: Any) -> Any:
    """Return a tokenizer of the generic class that gives the ids of this `EsmTokenizer`."""
    if original.eos_token is None:
        raise ValueError("it has no eos token, which ends every row")
    vocabulary = original.get_vocab()
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges=[], unk_token=original.unk_token, fuse_unk=True)
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    added = original.added_tokens_decoder.values()
    special = {*original.all_special_tokens, *(t.content for t in added if t.special)}
    special.update(filter(_FILLER.fullmatch, vocabulary))
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=token in special)
            for token in sorted(vocabulary, key=vocabulary.get)
            if len(token) > 1 or token in special
        ]
    )
    first, last = original.cls_token, original.eos_token
    backend.post_processor = processors.TemplateProcessing(
        single=[first, "$A", last],
        pair=[first, "$A", last, "$B:1", f"{last}:1"],
        special_tokens=[(token, vocabulary[token]) for token in (first, last)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=list(original.model_input_names),
        **original.special_tokens_map,
    )


def is_converted(tokenizer: Any) -> bool:
    """Whether `EsmTokenizer`, given only the vocabulary, encodes as this tokenizer does."""
    if (tokenizer.cls_token, tokenizer.sep_token, tokenizer.eos_token) != (
        _FIRST_TOKEN,
        *[_LAST_TOKEN] * 2,
    ):
        return False
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = backend["model"], backend["added_tokens"]
    return (
        (model.get("merges"), model.get("fuse_unk")) == ([], True)
        and (backend["normalizer"], backend["pre_tokenizer"]) == (None, {"type": "WhitespaceSplit"})
        and sorted(model["vocab"].values()) == list(range(len(tokenizer)))
        and not any(token["single_word"] for token in added)
    )


def vocabulary_text(tokenizer: Any) -> str:
    return "\n".join(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
