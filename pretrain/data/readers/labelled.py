"""Reading the files of a probe, whose records have labels, scores or ids beside their texts."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pretrain.config.corpora import ReadingOptions
from pretrain.config.probes import ProbeBase
from pretrain.config.values import describe
from pretrain.data.readers.discovery import CorpusFiles
from pretrain.data.readers.fields import (
    MAX_TEXT_CHARACTERS,
    checked_text,
    columns_of,
    field_of,
    has_field,
    is_blank,
    items_of,
    peek_records,
    required_field,
)
from pretrain.data.readers.formats import read_records
from pretrain.data.readers.input_file import InputFile, Reader, Record
from pretrain.errors import InputError, SettingError, did_you_mean

log = logging.getLogger(__name__)

Row = TypeVar("Row")
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class Column(NamedTuple):
    names: Sequence[str]  # The first of these that a file has is read.
    # It gets the column's name and a value, and raises `ValueError` if the value cannot be used.
    convert: Callable[[str, object], Any]
    key: str | None = None  # The probe's key that gives the column another name.
    is_optional: bool = False
    has_items: bool = False  # It may hold a passage or a list, and gives a list of converted items.


def _check_filled(name: str, value: object) -> None:
    if is_blank(value):
        raise ValueError(f"'{name}' is empty. Fill it in.")


def as_text(name: str, value: object) -> str:
    _check_filled(name, value)
    return as_text_or_nothing(name, value)


def as_text_or_nothing(name: str, value: object) -> str:
    return re.sub(r"\r\n?", "\n", checked_text(name, value).strip()[:MAX_TEXT_CHARACTERS])


def as_label(name: str, value: object) -> str:
    """Formats write a label or an id differently, so 3, "3" and 3.0 are one, as are booleans."""
    _check_filled(name, value)
    if isinstance(value, (list, dict, bytes)):
        raise ValueError(
            f"'{name}' holds {describe(value)}. It must be one string, number or boolean."
        )
    text = checked_text(name, str(value)).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text


def as_number(name: str, value: object) -> float:
    text = as_label(name, value)
    if not _MAY_BE_THOUSANDS.fullmatch(text):
        text = text.replace(",", ".")  # Many countries' spreadsheets write a decimal comma.
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(
            f"'{name}' holds {describe(value)}, not a number. Write it as in 3 or 0.75."
        )
    return number


@dataclass(frozen=True)
class ProbeFiles:
    key: str  # The config key of the probe, such as "probes.intents".
    config: ProbeBase
    cache: Path

    def read(self, part: str, columns: Sequence[Column], make_row: Callable[..., Row]) -> list[Row]:
        """A row for each record of the files that the probe's key `part` names.

        `make_row` gets the record's place and then its values, and may raise `ValueError`.
        """
        key, patterns = f"{self.key}.{part}", getattr(self.config, part)
        options = ReadingOptions(
            **self.config.model_dump(include={"format", "header", "encoding", "bad_records"}),
            text_field=[name for column in columns for name in column.names],
        )
        rows: list[Row] = []
        skipped_count = 0
        for file in CorpusFiles(key, patterns, options, None, None, self.cache).input_files():
            reader = Reader(replace(file, section=self.key))
            try:
                rows_of_file = list(self._rows_of(reader, columns, make_row))
            except InputError as error:
                raise SettingError(key, str(error)) from error
            # One part of a folder may be empty, as Spark leaves them.
            if not rows_of_file and str(file.path) in patterns:
                raise SettingError(key, f"{file.path} has no usable records. Add some.")
            rows += rows_of_file
            skipped_count += reader.counts["bad_records"]
        if not rows:
            raise SettingError(key, f"{', '.join(patterns)} has no usable records. Add some.")
        if skipped_count:
            log.warning("%s: bad records that are skipped: %d.", key, skipped_count)
        return rows

    def _rows_of(
        self, reader: Reader, columns: Sequence[Column], make_row: Callable[..., Row]
    ) -> Iterator[Row]:
        file = reader.file
        if not file.has_fields:
            raise InputError(
                f"{file.path} would be read as plain text, which has no columns. Give it a suffix "
                f"such as .csv or .jsonl, or set {self.key}.format."
            )
        sample, records = peek_records(read_records(reader))
        named = [(self._name_in(file, sample, column), column) for column in columns]
        for place, fields in records:
            if fields == "":  # This is a blank row of a table.
                continue
            try:
                yield make_row(place, *(_value_of(fields, *each, file) for each in named))
            except ValueError as error:
                reader.reject(place, str(error))

    def _name_in(self, file: InputFile, sample: Sequence[Record], column: Column) -> str:
        name = next((name for name in column.names if has_field(sample, name)), None)
        if name or column.is_optional or not sample:
            return name or column.names[0]
        found = list(columns_of(sample))
        remedy = f"Name the right one in {self.key}.{column.key}." if column.key else "Add it."
        if column.key and file.is_table and self.config.header is not False:
            remedy += f" If the file has no header, set {self.key}.header=false."
        raise InputError(
            f"{sample[0].place}: there is no column '{column.names[0]}' among {found[:30]}."
            f"{did_you_mean(column.names[0], found)} {remedy}"
        )


def _value_of(fields: object, name: str, column: Column, file: InputFile) -> Any:
    if column.key and not isinstance(fields, dict):
        raise ValueError(
            f"expected a record with fields, got {describe(fields)}. If the records are arrays, "
            f"set {file.section}.header=false."
        )
    value = field_of(fields, name) if column.is_optional else required_field(fields, name)
    if column.has_items:
        return [column.convert(name, item) for item in items_of(value, file.is_table) or [None]]
    return column.convert(name, value)
