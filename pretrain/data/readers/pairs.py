"""Files of pairs: recognizing their layout, and reading each record as a document.

That document's lines are the anchor, the positives, and then the negatives.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice

from pydantic import BaseModel

from pretrain.data.readers.fields import (
    ANCHORS,
    MAX_TEXT_CHARACTERS,
    PAIR_LAYOUTS,
    POSITIVES,
    check_asked_fields,
    checked_text,
    columns_of,
    field_of,
    first_present,
    has_field,
    is_blank,
    is_text,
    items_of,
    peek_records,
    required_field,
    with_title,
)
from pretrain.data.readers.formats import read_records
from pretrain.data.readers.fragments import Fragment
from pretrain.data.readers.input_file import InputFile, Reader, Record
from pretrain.errors import InputError, SettingError, printable

NAMES_SHOWN = 6
MAX_UNUSED_FIELDS_NOTED = 100
LINES_SAMPLED = 20
_NEGATIVES = re.compile(
    r"(hard[ _-]?)?neg(ative)?s?([ _-](passage|ctx|text|doc|document)s?)?([ _-]?\d{1,6})?",
    re.IGNORECASE,
)
_LIKE_NEGATIVES = re.compile("(^|[^a-z])neg(s|ative)?s?($|[^a-z])", re.IGNORECASE)
_LIKE_LABEL = re.compile(
    r"(.*[ _-])?(labels?|score|relevance|similarity|relatedness|judge?ment|is_duplicate)",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"(.*[ _-])?((doc|[pq])?ids?|idx|index|scores?|urls?|lang(uage)?)|unnamed.*|__.*|",
    re.IGNORECASE,
)
_ID_OR_URL = re.compile(r"(?=[!-~]*(\d|://))[!-~]{1,2000}")
_YES_OR_NO = re.compile(r"-?[01](\.0)?|true|false|yes|no", re.IGNORECASE)

_Items = Mapping[str, Sequence[object]]  # This has each field's items in the first records.


class FieldRoles(BaseModel):
    """What became of each field. A shard keeps this, so that each launch can report it."""

    anchor: str
    positive: str
    negatives: list[str] = []
    is_guess: bool = False  # The file might also be meant in another way.
    unused: list[str] = []
    # These are among the unused fields, and may change what the pairs mean.
    labels: list[str] = []
    unused_negatives: list[str] = []

    def describe(self) -> str:
        parts = [f"anchor from {_listed([self.anchor])}, positive from {_listed([self.positive])}"]
        parts += [f", negatives from {_listed(self.negatives)}"] * bool(self.negatives)
        parts += [f"; not used: {_listed(self.unused)}"] * bool(self.unused)
        return "".join(parts)

    def warnings(self) -> Iterator[str]:
        """Each one continues a sentence that begins with the file's name."""
        used = printable(", ".join([self.anchor, self.positive, *self.negatives]))
        if self.is_guess:
            yield (
                f"is read as pairs, which is a guess: {self.describe()}. If that is right, set "
                f"data.text_field=[{used}]. For plain text, name one field there."
            )
        if self.labels:
            yield (
                f"seems to have labels in {_listed(self.labels)}, which are not used. Every record "
                "is trained as a matching pair, so remove the records that do not match."
            )
        if self.unused_negatives:
            yield (
                f"seems to have negatives in {_listed(self.unused_negatives)}, which are not used. "
                "If they are texts, add those names to data.text_field."
            )


def _listed(names: Sequence[str]) -> str:
    """The fields of arrays and of tables without a header are named by their numbers."""
    shown = [f"column {name}" if name.isdecimal() else f"'{name}'" for name in names]
    if len(shown) > NAMES_SHOWN:
        shown[NAMES_SHOWN - 1 : -1] = [f"{len(shown) - NAMES_SHOWN} more"]
    return printable(", ".join(shown))


def _items_by_field(sample: Sequence[Record], file: InputFile) -> _Items:
    return {
        name: [item for value in values for item in items_of(value, file.is_table)]
        for name, values in columns_of(sample).items()
    }


def _text_fields(columns: _Items) -> list[str]:
    """The fields that could be part of a pair, unlike ids, addresses, numbers and labels."""
    return [
        name
        for name, items in columns.items()
        if not (_BOOKKEEPING.fullmatch(name) or _LIKE_LABEL.fullmatch(name))
        and any(is_text(item) and not _ID_OR_URL.fullmatch(str(item)) for item in items)
    ]


def _recognize(sample: Sequence[Record], file: InputFile) -> FieldRoles | None:
    """Return None unless the fields are those of a known layout."""
    columns = _items_by_field(sample, file)
    texts = _text_fields(columns)
    if list(columns)[:2] == ["0", "1"] and all(map(str.isdecimal, columns)):
        if file.is_table:
            is_pairs = len(texts) == len(columns)
        else:
            is_pairs = all(any(map(is_text, columns[name])) for name in "01")
        is_guess = file.is_table or texts[:2] != ["0", "1"]
        return FieldRoles(anchor="0", positive="1", is_guess=is_guess) if is_pairs else None
    negatives = list(filter(_NEGATIVES.fullmatch, columns))
    others = [name for name in texts if name not in negatives]
    has_negatives = len(texts) > len(others)
    for layout in PAIR_LAYOUTS:
        names = columns if layout.is_certain else others if len(others) == 2 else []
        anchor, positive = (
            first_present(role, names) for role in (layout.anchors, layout.positives)
        )
        if anchor and positive:
            # Some datasets have the ids of their texts under these names.
            has_ids = any(columns[n] and n not in texts for n in (anchor, positive, *negatives))
            is_guess = has_ids if layout.is_certain else not has_negatives
            return FieldRoles(anchor=anchor, positive=positive, is_guess=is_guess)
    if len(others) != 2 or not has_negatives:
        return None
    # sentence-transformers goes by the order of the columns, and so do we unless a name says more.
    anchor, positive = first_present(ANCHORS, others), first_present(POSITIVES, others)
    first, second = sorted(others, key=lambda name: (name != anchor, name == positive))
    return FieldRoles(anchor=first, positive=second, is_guess=True)


def _holds_numbers(value: object, is_table: bool) -> bool:
    """Such a field has the ids or the scores of the negatives."""
    if is_table:
        return bool(re.fullmatch(r"\[\s*\d[\d\s,.]*\]", str(value)))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, (int, float)) and first == first


def _may_hold_negatives(name: str) -> bool:
    return bool(_LIKE_NEGATIVES.search(name)) and not _BOOKKEEPING.fullmatch(name)


def _holds_labels(name: str, items: Sequence[object]) -> bool:
    """Whether the field seems to say how well the two texts match, by its name or its values."""
    if _LIKE_LABEL.fullmatch(name) and not _LIKE_NEGATIVES.search(name):
        return True
    values = {str(item) for item in items}
    if _BOOKKEEPING.fullmatch(name) or len(values) < 2:
        return False
    if all(map(_YES_OR_NO.fullmatch, values)):
        return True
    could_be_ids = len(values) > len(items) / 2 and all(map(str.isdecimal, values))
    return name.isdecimal() and not any(map(is_text, items)) and not could_be_ids


def _setting(names: Sequence[str]) -> str:
    return f"data.text_field=[{', '.join(names)}]"


def read_pairs(reader: Reader) -> Iterator[Fragment]:
    asked = reader.options.text_field
    if asked and len(asked) < 2:
        raise SettingError(
            "data.text_field", "pairs need two or more fields, as in [query, answer]."
        )
    sample, records = peek_records(read_records(reader))
    check_asked_fields(sample, asked or ())
    selection = _PairSelection(sample, reader.file)
    del sample
    line_numbers = count()
    for document_number, (place, fields) in enumerate(records):
        if fields == "":
            reader.counts["blank_lines"] += 1
            continue
        try:
            texts, positive_count = selection.texts_of(fields)
        except ValueError as error:
            reader.reject(place, str(error))
            continue
        for index, text in enumerate(texts):
            text, is_positive = text[:MAX_TEXT_CHARACTERS], 1 <= index <= positive_count
            yield Fragment(text, next(line_numbers), document_number, place.number, (), is_positive)
    reader.field_roles = selection.roles.model_dump()


class _PairSelection:
    """Takes the texts from the records of one file, and notes which field became what."""

    def __init__(self, sample: Sequence[Record], file: InputFile) -> None:
        self.is_table, self.asked = file.is_table, file.options.text_field
        self.columns = _items_by_field(sample, file)
        if self.asked:
            self.roles = FieldRoles(anchor=self.asked[0], positive=self.asked[1])
        else:
            # Without a known layout, each record is reported as bad.
            self.roles = _recognize(sample, file) or FieldRoles(
                anchor="anchor", positive="positive"
            )
        self.noted: set[str] = set()
        self.remedy = "Add it."
        if not {self.roles.anchor, self.roles.positive} <= self.columns.keys():
            names = _text_fields(self.columns)
            example = _setting(names[:5] if len(names) > 1 else ["query", "answer"])
            self.remedy = (
                f"List the fields of the anchor, the positive and any negatives, as in {example}."
            )

    def texts_of(self, record: object) -> tuple[list[str], int]:
        """Return the record's texts, and how many of them are positives."""
        if not isinstance(record, dict):
            raise ValueError("expected an object, or an array of an anchor and its positive.")
        anchor, positive = self.roles.anchor, self.roles.positive
        items = [(anchor, with_title(required_field(record, anchor, self.remedy)))]
        positives = items_of(required_field(record, positive, self.remedy), self.is_table)
        if not positives:
            raise ValueError(f"'{positive}' is empty, and a pair needs a positive.")
        items += [(positive, item) for item in positives]
        negatives = self.asked[2:] if self.asked else self._negative_fields(record)
        for name in negatives:
            items += [(name, item) for item in items_of(field_of(record, name), self.is_table)]
        for name, item in items:
            if is_blank(item):
                raise ValueError(f"'{name}' holds {item!r:.40}, not text. Fix the record.")
        texts = [checked_text(name, item) for name, item in items]
        self._note_roles(record, negatives)
        return texts, len(positives)

    def _negative_fields(self, record: dict[str, object]) -> list[str]:
        """Records may differ in their fields of negatives. negative_2 comes before negative_10."""
        if self.roles.anchor == "0":
            later = [name for name in record if name.isdecimal() and int(name) > 1]
            return [name for name in later if not isinstance(record[name], (int, float))]
        names = []
        for name, value in record.items():
            is_known = _NEGATIVES.fullmatch(name)
            if is_known and (
                name.lower() == "negatives" or not _holds_numbers(value, self.is_table)
            ):
                names.append(name)
            elif _may_hold_negatives(name) and any(map(is_text, items_of(value, self.is_table))):
                known = filter(_NEGATIVES.fullmatch, record)
                setting = _setting([self.roles.anchor, self.roles.positive, *known, name])
                raise ValueError(
                    f"'{name}' would be ignored. To read it as negatives, set {setting}. To ignore "
                    "it, list only the others."
                )
        return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(6), name.lower()))

    def _note_roles(self, record: dict[str, object], negatives: Sequence[str]) -> None:
        roles = self.roles
        if self.noted.issuperset(record) and self.noted.issuperset(negatives):
            return
        roles.negatives += [name for name in negatives if name not in roles.negatives]
        used = [roles.anchor, roles.positive, *roles.negatives]
        # A name may be given in another letter case, or as outer.inner.
        folded = {part.casefold() for name in used for part in (name, name.partition(".")[0])}
        for name in record:
            is_new = name not in self.noted and name.casefold() not in folded
            if is_new and len(roles.unused) < MAX_UNUSED_FIELDS_NOTED:
                roles.unused.append(name)
                if _holds_labels(name, self.columns.get(name, ())):
                    roles.labels.append(name)
                elif _may_hold_negatives(name):
                    roles.unused_negatives.append(name)
        self.noted.update(record, negatives)


def _sample(file: InputFile) -> list[Record]:
    return peek_records(read_records(Reader(replace(file, is_pairs=True), is_quiet=True)))[0]


def holds_pairs(file: InputFile) -> bool:
    """Decide by `data.text_field` if it is set, and otherwise by the first records' fields."""
    if not file.has_fields:
        return False
    if file.options.text_field:
        return len(file.options.text_field) > 1
    sample = _sample(file)
    if file.format == "jsonl" and len(sample) == 1 and has_field(sample, "3"):
        return False  # One long array of strings is a list of documents.
    # These names mean pairs even if the rest is not understood, and reading will say what is wrong.
    is_named = has_field(sample, "anchor") or has_field(sample, "positive")
    return is_named or _recognize(sample, file) is not None


def doubt_about_plain_text(file: InputFile) -> str | None:
    """A warning if this file, which was not recognized as pairs, could still hold pairs."""
    if file.options.text_field:
        return None
    if not file.has_fields:
        return None if file.options.format else _doubt_about_lines(file)
    sample = _sample(file)
    columns = _items_by_field(sample, file)
    names = _text_fields(columns)
    doubt = "could hold pairs or plain text"
    if "1" in columns and not file.is_table:
        return (
            f"{file.path} {doubt}. Each string in its arrays is read as a document. For pairs, "
            "number the anchor and the positive from 0, as in data.text_field=[1, 2]. For plain "
            "text, set data.text_field=text."
        )
    if len(names) < 2:
        return None
    text = first_present(["text"], columns)
    remedy = (
        f"For pairs, list the anchor and then the positive: {_setting(names[:2])}. For plain "
        f"text, name one field: data.text_field={text or names[-1]}"
    )
    doubt += f", since {names[:30]} all hold text."
    if not text:
        raise InputError(f"{sample[0].place}: this file {doubt} {remedy}")
    return f"{file.path} {doubt} Only '{text}' is read, as plain text. {remedy}"


def _doubt_about_lines(file: InputFile) -> str | None:
    chunks = islice(Reader(file, is_quiet=True).chunks(), LINES_SAMPLED)
    lines = [line for _, chunk, _ in chunks if (line := chunk.strip("\ufeff \t\n"))]
    if lines and all(re.fullmatch(r'\[\s*".*"\s*\]|\{\s*".*\}', line) for line in lines):
        kind, setting = "JSON", "data.format=jsonl"
    elif lines and all(sum(map(is_text, line.split("\t"))) > 1 for line in lines):
        kind, setting = "texts with tabs between them", "data.format=tsv"
    else:
        return None
    return (
        f"{file.path} is read as plain text, but its lines look like {kind}. If it holds pairs, "
        f"set {setting}. If it is plain text, set data.format=text."
    )
