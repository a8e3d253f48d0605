"""The keys that say which files hold the text, and how to read them."""

from __future__ import annotations

import codecs
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from pretrain.config.values import FilePatterns, Number, Positive, Section, Text


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError as error:
        raise ValueError(f"'{name}' is no encoding. Use a name such as cp1252.") from error
    return codecs.lookup(name).name


class ReadingOptions(Section):
    format: Literal["text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet"] | None = (
        Field(default=None, description="By default each file's suffix decides.")
    )
    text_field: (
        Annotated[
            list[Text],
            Field(min_length=1),
            BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        ]
        | None
    ) = Field(
        default=None,
        description="The column with the text; several are joined as lines. By default `text` in "
        "any letter case, or the only text column. For pairs: anchor, positive, any negatives.",
    )
    document: Literal["blank_line", "line", "record", "file"] | None = Field(
        default=None,
        description="What ends a document. By default a blank line in plain text, else a record.",
    )
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = Field(
        default=None,
        description="For files that are not UTF-8 and have no byte-order mark, such as `cp1252`.",
    )
    bad_records: Literal["error", "skip"] | None = Field(
        default=None,
        description="`skip` leaves out, and counts, the lines and records that cannot be read.",
    )

    def reading(self, inherited: ReadingOptions | None = None) -> ReadingOptions:
        """These options alone, with `inherited` ones where they are not set."""
        values = {n: getattr(self, n) or getattr(inherited, n, None) for n in _READING_KEYS}
        return ReadingOptions(**values)


_READING_KEYS = tuple(ReadingOptions.model_fields)


class CorpusConfig(ReadingOptions):
    """One of several named corpora. It may also set the five keys that `data` starts with."""

    files: FilePatterns = Field(description="A file, folder, glob, or a list.")
    weight: Positive | None = Field(
        default=None,
        description="Its share of the training examples, against the others' weights. With no "
        "weights, the corpora are shuffled together.",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_patterns(cls, values: Any) -> Any:
        return {"files": values} if isinstance(values, (str, list)) else values


def _check_names(corpora: dict[str, CorpusConfig]) -> dict[str, CorpusConfig]:
    if not corpora:
        raise ValueError("no corpus is left. Name one.")
    for name in corpora:
        if name in CorpusConfig.model_fields:
            raise ValueError(f"'{name}' belongs under a corpus's name: {{NAME: {{{name}: ...}}}}.")
        if not re.fullmatch(r"\w[\w-]*", name) or name in ("loss", "count"):
            raise ValueError(f"'{name}' cannot be part of a metric's name. Choose another word.")
    return dict(sorted(corpora.items()))  # The order in which they were written changes nothing.


def _without_removed(corpora: dict[str, Any]) -> dict[str, Any]:
    return {name: corpus for name, corpus in corpora.items() if corpus is not None}


def _check_patterns(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        raise ValueError("corpora with settings need names: {wiki: {files: ..., weight: 3}, ...}.")
    return value


def _form_of(value: Any) -> str:
    return "<named>" if isinstance(value, dict) else "<files>"


def _held_out_form_of(value: Any) -> str:
    is_number = isinstance(value, str) and re.fullmatch(r"\d*[.,]\d+|[\d.]+[eE]-\d+", value)
    is_fraction = isinstance(value, float) or (is_number and not os.path.exists(value))
    return "<fraction>" if is_fraction else _form_of(value)


_Files = Annotated[FilePatterns, BeforeValidator(_check_patterns), Tag("<files>")]
_Named = Annotated[
    dict[str, CorpusConfig],
    BeforeValidator(_without_removed),
    AfterValidator(_check_names),
    Tag("<named>"),
]
TrainingText = Annotated[_Files | _Named, Discriminator(_form_of)]
HeldOutText = Annotated[
    _Files | _Named | Annotated[Number, Field(gt=0, lt=1), Tag("<fraction>")],
    Discriminator(_held_out_form_of),
]
