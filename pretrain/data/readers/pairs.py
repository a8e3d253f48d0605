"""Reading the pairs that match, for training and for probes.

For training, a pair is a document whose lines are the anchor, the positives, and the negatives.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from pydantic import BaseModel

from pretrain.config.values import describe
from pretrain.data.readers.fields import (
    LIKE_NEGATIVES,
    MAX_TEXT_CHARACTERS,
    check_asked_fields,
    checked_text,
    field_of,
    first_present,
    is_blank,
    is_text,
    items_of,
    required_field,
    with_title,
)
from pretrain.data.readers.fragments import Fragment
from pretrain.data.readers.input_file import Place, Reader, Record
from pretrain.data.readers.labels import PairLabels
from pretrain.data.readers.pair_layouts import BOOKKEEPING, NEGATIVES, NO_PART, Layout, listed
from pretrain.data.readers.scores import scores_of
from pretrain.errors import InputError, SettingError

MAX_UNUSED_FIELDS_NOTED = 100


class FieldRoles(BaseModel):
    """What became of each field. A shard keeps this, so that each launch can report it."""

    anchor: str
    positive: str
    negatives: list[str] = []
    label: str | None = None
    scores: list[str] = []
    unused: list[str] = []
    labels: list[str] = []  # Releases that read no labels noted here the fields that had some.

    def describe(self) -> str:
        parts = [f"anchor from {listed([self.anchor])}, positive from {listed([self.positive])}"]
        parts += [f", negatives from {listed(self.negatives)}"] * bool(self.negatives)
        parts += [f", labels from {listed([self.label])}"] if self.label else []
        parts += [f", scores from {listed(self.scores)}"] * bool(self.scores)
        parts += [f"; not used: {listed(self.unused)}"] * bool(self.unused)
        return "".join(parts)


class Pair(NamedTuple):
    place: Place
    anchor: str
    positives: list[str]
    negatives: list[str]
    scores: list[float]  # If the record has any, they are those of the positives and the negatives.


class PairReader:
    """Takes the texts from the records of one file, and notes which field became what."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.layout = reader, (layout := Layout(reader))
        if not (names := layout.pair_fields()) and layout.asked:
            raise SettingError(layout.key, "pairs need two or more fields, as in [query, answer].")
        # Without a known layout, each record is reported as bad.
        anchor, positive = names or ("anchor", "positive")
        self.roles = FieldRoles(
            anchor=anchor, positive=positive, scores=[*reader.file.score_fields]
        )
        self.remedy = "Add it." if names else layout.advice()
        self.noted: set[str] = set()
        negatives = self._negative_fields(layout.columns)
        self.labels = PairLabels(reader.file, bool(negatives))
        self._note_roles(layout.columns, negatives)
        sample = [Record(place, layout.columns) for place, _ in layout.sample[:1]] + layout.sample
        check_asked_fields(sample, layout.asked, layout.key)
        for asked in (anchor, positive, *negatives):
            if (name := first_present([asked], layout.items)) and not layout.holds_text(name):
                self._refuse_ids(name)
        if not (self.roles.unused or first_present([self.labels.field or ""], layout.columns)):
            self.labels.field = None  # `label_field` also holds for held-out files of bare pairs.

    def _refuse_ids(self, name: str) -> None:
        layout = self.layout
        for place, fields in layout.sample:
            for item in items_of(layout.opened(fields).get(name), layout.is_table):
                if isinstance(item, (str, int, float)) and not is_blank(item):
                    raise InputError(
                        f"{place}: {listed([name])} holds {describe(item)}, not text. If these are "
                        "ids, replace them by their texts."
                        + f" {layout.advice()}"
                        * (not layout.asked)
                    )

    def __iter__(self) -> Iterator[Pair]:
        for place, fields in self.layout.records:
            if fields == "":
                self.reader.counts["blank_lines"] += 1
                continue
            try:
                pair = self._pair_of(place, fields)
            except ValueError as error:
                self.reader.reject(place, str(error))
                continue
            if pair.positives:
                yield pair
            else:
                self.reader.counts["non_matches"] += 1
        roles = self.roles
        roles.label = self.labels.field
        roles.unused = [
            n for n in roles.unused if n != roles.label and n.lower() not in roles.scores
        ]
        self.reader.field_roles = roles.model_dump(exclude=None if roles.scores else {"scores"})

    def _pair_of(self, place: Place, fields: object) -> Pair:
        if not isinstance(fields, dict):
            raise ValueError("expected an object, or an array of an anchor and its positive.")
        record, anchor, positive = (
            self.layout.opened(fields),
            self.roles.anchor,
            self.roles.positive,
        )
        anchor_text = _text(anchor, with_title(required_field(record, anchor, self.remedy)))
        if not (candidates := self._texts(positive, required_field(record, positive, self.remedy))):
            raise ValueError(f"'{positive}' is empty, and a pair needs a positive.")
        names = self._negative_fields(record)
        self._check_no_other_negatives(record, names)
        texts, is_filled = list(candidates), [True] * len(candidates)
        for name in names:
            texts += (negatives := self._texts(name, value := field_of(record, name)))
            is_filled += [False] if is_blank(value) else [True] * len(negatives)
        if not (self.noted.issuperset(record) and self.noted.issuperset(names)):
            self._note_roles({name: [value] for name, value in record.items()}, names)
        matches = self.labels.matches(place, record, len(candidates))
        scores = scores_of(record, self.roles.scores, len(candidates), is_filled)
        order = sorted(range(len(texts)), key=lambda n: not (n < len(matches) and matches[n]))
        texts, scores = [texts[n] for n in order], [scores[n] for n in order if scores]
        return Pair(place, anchor_text, texts[: sum(matches)], texts[sum(matches) :], scores)

    def _texts(self, name: str, value: object) -> list[str]:
        return [_text(name, item) for item in items_of(value, self.layout.is_table)]

    def _negative_fields(self, record: Mapping[str, object]) -> list[str]:
        """Records may differ in their fields of negatives. negative_2 comes before negative_10."""
        if self.layout.asked:
            return self.layout.asked[2:]
        if self.roles.anchor == f"{self.layout.prefix}0":
            numbered = [n for n in record if n.removeprefix(self.layout.prefix).isdecimal()]
            return [name for name in numbered[2:] if self._is_negative(name, record[name])]
        names = filter(NEGATIVES.fullmatch, record)
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(6), name.lower()))

    def _is_negative(self, name: str, value: object) -> bool:
        """A later item of an array is a negative, unless it is a label or an id."""
        if self.layout.items.get(name):
            return name in self.layout.all_texts
        return not isinstance(value, (int, float))

    def _check_no_other_negatives(self, record: Mapping[str, object], names: list[str]) -> None:
        for name in filter(LIKE_NEGATIVES.search, () if self.layout.asked else record):
            is_other = name not in names and not NO_PART.fullmatch(name)
            if is_other and any(map(is_text, items_of(record[name], self.layout.is_table))):
                fields = ", ".join([self.roles.anchor, self.roles.positive, *names, name])
                raise ValueError(
                    f"'{name}' would be ignored. To read it as negatives, set "
                    f"{self.layout.key}=[{fields}]. To ignore it, list only the others."
                )

    def _note_roles(self, columns: Mapping[str, list[object]], negatives: Sequence[str]) -> None:
        roles = self.roles
        roles.negatives += [name for name in negatives if name not in roles.negatives]
        # A name may be given in another letter case, or as outer.inner.
        used = {name.casefold() for name in (roles.anchor, roles.positive, *roles.negatives)}
        new = {n: v for n, v in columns.items() if n not in self.noted and n.casefold() not in used}
        others = [n for n in new if not (n in self.layout.all_texts or BOOKKEEPING.fullmatch(n))]
        self.labels.look_among({name: new[name] for name in others})
        outer = {name.partition(".")[0] for name in used}
        roles.unused += [name for name in new if name.partition(".")[0].casefold() not in outer]
        del roles.unused[MAX_UNUSED_FIELDS_NOTED:]
        self.noted.update(columns, negatives)


def _text(name: str, item: object) -> str:
    if is_blank(item):
        raise ValueError(f"'{name}' holds {item!r:.40}, not text. Fix the record.")
    return checked_text(name, item)[:MAX_TEXT_CHARACTERS]


def read_pairs(reader: Reader) -> Iterator[Fragment]:
    line_numbers = count()
    for number, (place, anchor, positives, negatives, scores) in enumerate(PairReader(reader)):
        for index, text in enumerate([anchor, *positives, *negatives]):
            is_positive = 1 <= index <= len(positives)
            score = (scores[index - 1] if index else 0.0) if scores else math.nan
            yield Fragment(text, next(line_numbers), number, place.number, (), is_positive, score)
