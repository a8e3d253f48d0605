"""Saving the tokenizer so that transformers, 4 or 5, gives a model its training inputs.

Training adds the special tokens, the token types and the padding itself. The saved tokenizer has to
do the same, whatever the original did. Nothing here changes the ids of ordinary text, so a run can
resume from these files.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from pretrain.data.tokenizer import esm
from pretrain.data.tokenizer.folders import (
    BACKEND_FILE,
    GENERIC_CLASS,
    ROLES,
    SETTINGS_FILE,
    reserved_ids,
    steps_of,
)

# These classes have the same name and meaning in transformers 4 and 5. Keeping one lets users pass
# its options, such as `add_prefix_space`. In version 5, each builds its steps and template anew.
_PORTABLE_CLASSES = ("BertTokenizer", "RobertaTokenizer")
_SPACE_MARKS = "Ġ▁ "
_NORMALIZERS_THAT_REMOVE_NOTHING = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}


@dataclass(frozen=True)
class ExportedTokenizer:
    tokenizer: Any  # This is transformers' object.
    max_length: int  # This is the number of positions that the model can use.
    token_type_count: int  # This is the number of token types that the model has.
    segments: int  # This is `data.segments`.

    def save_pretrained(self, folder: Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self._files.items():
            Path(folder, name).write_text(text, encoding="utf-8")

    def pair_types(self) -> list[int]:
        """The token types that the model gets for a pair of two texts of one token each."""
        saved, text = (
            tokenizers.Tokenizer.from_str(self._files[BACKEND_FILE]),
            self.tokenizer.mask_token,
        )
        has_types = "token_type_ids" in self._input_names()
        return [kind * has_types for kind in saved.encode(text, text).type_ids]

    @cached_property
    def _files(self) -> dict[str, str]:
        backend = json.loads(self.tokenizer.backend_tokenizer.to_str())
        backend |= {"padding": None, "truncation": None}
        probe = tokenizers.Tokenizer.from_str(json.dumps(backend))
        fit_mask_token(self.tokenizer, backend)
        class_name = portable_class(self.tokenizer)
        if not self._has_right_template(probe):
            backend["post_processor"] = self._post_processor(backend["post_processor"])
            class_name = GENERIC_CLASS
        if splitter := pre_tokenizer_with_one_prefix(self.tokenizer, backend):
            backend["pre_tokenizer"], class_name = splitter, GENERIC_CLASS
        esm_files = {}
        if self.segments == 1 and esm.is_converted(self.tokenizer):
            class_name = esm.CLASS_NAME  # Programs for ESM name this class.
            esm_files[esm.VOCABULARY_FILE] = esm.vocabulary_text(self.tokenizer)
        settings = {
            "tokenizer_class": class_name,
            "model_max_length": self.max_length,
            "model_input_names": self._input_names(),
            "padding_side": "right",
            "truncation_side": "right",
            "clean_up_tokenization_spaces": self.tokenizer.clean_up_tokenization_spaces,
            **self._special_tokens(),
            **_repeated_settings(backend),
        }
        return {
            BACKEND_FILE: tokenizers.Tokenizer.from_str(json.dumps(backend)).to_str(pretty=True),
            SETTINGS_FILE: json.dumps(settings, indent=2, sort_keys=True),
            **esm_files,
        }

    def _has_right_template(self, probe: tokenizers.Tokenizer) -> bool:
        # The mask token stands for a text, because it is sure to be in the vocabulary.
        text, mask = self.tokenizer.mask_token, self.tokenizer.mask_token_id
        cls, sep = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        single, pair = probe.encode(text), probe.encode(text, text)
        if (single.ids, single.type_ids) != ([cls, mask, sep], [0, 0, 0]):
            return False
        if self.segments == 2:
            return (pair.ids, pair.type_ids) == ([cls, mask, sep, mask, sep], [0, 0, 0, 1, 1])
        # RoBERTa keeps its two separators, and fine-tuning on pairs follows this template.
        return pair.ids in ([cls, mask, sep, mask, sep], [cls, mask, sep, sep, mask, sep])

    def _post_processor(self, original: dict[str, Any] | None) -> dict[str, Any]:
        cls, sep = self.tokenizer.cls_token, self.tokenizer.sep_token
        ids = {cls: self.tokenizer.cls_token_id, sep: self.tokenizer.sep_token_id}

        def part(kind: str, name: str, token_type: int) -> dict[str, Any]:
            return {kind: {"id": name, "type_id": token_type}}

        single = [
            part("SpecialToken", cls, 0),
            part("Sequence", "A", 0),
            part("SpecialToken", sep, 0),
        ]
        template = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, part("Sequence", "B", 1), part("SpecialToken", sep, 1)],
            "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in ids.items()},
        }
        # The original may also trim spaces from the offsets, which tagging tasks rely on.
        trimmers = [
            {
                "type": "ByteLevel",
                "trim_offsets": True,
                "add_prefix_space": step["add_prefix_space"],
            }
            for step in steps_of(original)
            if step.get("trim_offsets")
        ]
        return {"type": "Sequence", "processors": [*trimmers, template]} if trimmers else template

    def _input_names(self) -> list[str]:
        is_wanted = self.segments == 2 or "token_type_ids" in self.tokenizer.model_input_names
        has_types = is_wanted and self.token_type_count > 1
        return ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]

    def _special_tokens(self) -> dict[str, Any]:
        named = {f"{role}_token": getattr(self.tokenizer, f"{role}_token") for role in ROLES}
        others = [
            token for token in self.tokenizer.all_special_tokens if token not in named.values()
        ]
        # transformers 4 fails on a list under `extra_special_tokens`, the name that 5 writes.
        entries = named | {"additional_special_tokens": others}
        return {name: value for name, value in entries.items() if value}


def portable_class(tokenizer: Any) -> str:
    name = type(tokenizer).__name__
    return name if name in _PORTABLE_CLASSES else GENERIC_CLASS


def fit_mask_token(tokenizer: Any, backend: dict[str, Any]) -> None:
    """In training, the mask replaces a token together with the space that the token holds."""
    vocabulary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    holds_spaces = any(0 < len(token.lstrip(_SPACE_MARKS)) < len(token) for token in vocabulary)
    for token in backend["added_tokens"]:
        if token["id"] == tokenizer.mask_token_id:
            token.update(lstrip=holds_spaces, rstrip=False, single_word=False)


def pre_tokenizer_with_one_prefix(tokenizer: Any, backend: dict[str, Any]) -> dict[str, Any] | None:
    """A pre-tokenizer that adds its space only to the start of a text, and not after "[MASK]".

    Return None if none is needed, or if it could change the ids of a text that has no mask.
    """
    splitter = backend["pre_tokenizer"] or {}
    normalizers = {step["type"] for step in steps_of(backend["normalizer"])}
    added_by_user = {token["id"] for token in backend["added_tokens"]} - reserved_ids(tokenizer)
    if added_by_user or not normalizers <= _NORMALIZERS_THAT_REMOVE_NOTHING:
        return None
    if splitter.get("prepend_scheme") == "always":
        return splitter | {"prepend_scheme": "first"}
    if splitter.get("add_prefix_space"):
        space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False}
        return {
            "type": "Sequence",
            "pretokenizers": [space, splitter | {"add_prefix_space": False}],
        }
    return None


def _repeated_settings(backend: dict[str, Any]) -> dict[str, Any]:
    """Where these are unset, transformers overwrites parts of tokenizer.json with its defaults."""
    settings = {}
    for step in steps_of(backend["normalizer"]):
        if step["type"] == "BertNormalizer":
            settings["do_lower_case"] = step["lowercase"]
            settings["strip_accents"] = step["strip_accents"]
            settings["tokenize_chinese_chars"] = step["handle_chinese_chars"]
    splitters = steps_of(backend["pre_tokenizer"])
    if any(step["type"] in ("ByteLevel", "Metaspace") for step in splitters):
        settings["add_prefix_space"] = any(
            step.get("add_prefix_space") or step.get("prepend_scheme", "never") != "never"
            for step in splitters
        )
    for step in steps_of(backend["post_processor"]):
        if step["type"] == "RobertaProcessing":
            settings["trim_offsets"] = step["trim_offsets"]
    return settings
