"""Finding a CSV or TSV file's header and delimiter in its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from pretrain.data.fields import is_text
from pretrain.data.source import Reading
from pretrain.data.text import chunks_of
from pretrain.errors import InputError

LINES_SAMPLED = 60
MAX_TITLE_ROWS = 20
_Rows = list[tuple[int, list[str]]]  # With the number of each one's last line.


@dataclass(frozen=True)
class Header:
    delimiter: str
    line_number: int
    names: list[str]


def find_header(reading: Reading) -> Header | None:
    """None if the file is blank."""
    lines = [""]
    for _, chunk, ends_line in islice(chunks_of(reading), LINES_SAMPLED):
        lines[-1] += chunk.replace("\ufeff", "") + "\n" * ends_line
        lines += [""] * ends_line
    delimiters = ",;\t|" if reading.source.format == "csv" else "\t,;|"
    if hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0]):  # Excel's.
        delimiters, lines[0] = hint[1], "\n"
    parses = {delimiter: _parse(lines, delimiter) for delimiter in delimiters}
    if not any(line.strip(f" \n{delimiters}") for line in lines):
        return None
    return _by_name(reading, parses) or _by_shape(reading, parses)


def _parse(lines: Sequence[str], delimiter: str) -> _Rows:
    rows, reader = [], csv.reader(lines, delimiter=delimiter)
    with suppress(csv.Error):
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((reader.line_num, cells))
    return rows


def _by_name(reading: Reading, parses: dict[str, _Rows]) -> Header | None:
    asked = reading.options.text_field
    wanted = (asked or ["anchor" if reading.source.is_pairs else "text"])[0].casefold()
    found = [
        (line_number, -len(names), delimiter, rows[:index], names)
        for delimiter, rows in parses.items()
        for index, (line_number, names) in enumerate(rows[:MAX_TITLE_ROWS])
        if wanted in map(str.casefold, names)
    ]
    if not found:
        return None
    line_number, _, delimiter, above, names = min(found, key=lambda match: match[:2])
    if not asked and any(sum(map(bool, row)) >= max(2, len(names)) for _, row in above):
        raise InputError(
            f"{reading.path}:{line_number}: this may be the header, with a title above it, or a "
            f"row that holds the word '{wanted}'. Name the column in data.text_field."
        )
    return Header(delimiter, line_number, names)


def _by_shape(reading: Reading, parses: dict[str, _Rows]) -> Header:
    """The first row of the usual width, by the delimiter that gives the most regular rows."""

    def regularity(delimiter: str) -> float:
        rows = parses[delimiter]
        width, count = Counter(len(row) for _, row in rows[::-1] or [(0, [])]).most_common(1)[0]
        return count / len(rows) if width > 1 else 0

    delimiter = max(parses, key=regularity)
    delimiter = delimiter if regularity(delimiter) else next(iter(parses))
    rows = parses[delimiter] or [(1, [""])]
    width = Counter(len(row) for _, row in rows[::-1]).most_common(1)[0][0]
    line_number, names = next(
        (row for row in rows if len(row[1]) == width and sum(map(bool, row[1])) >= min(2, width)),
        rows[0],
    )
    most_words = 3 if width > 1 else 1
    are_names = all(is_text(n) and len(n.split()) <= most_words for n in names if n)
    if not (are_names or reading.options.text_field):
        raise InputError(
            f"{reading.path}:{line_number}: this looks like data, and not like a header. Add a "
            "line of column names; if it is one, name a column in data.text_field."
        )
    return Header(delimiter, line_number, names)
