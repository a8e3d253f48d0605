"""Reading records from CSV and TSV files, and finding their header and delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from pretrain.data.readers import input_file
from pretrain.data.readers.fields import check_value_count, is_text, names_a_pair
from pretrain.data.readers.input_file import Place, Reader, Record, too_long_error
from pretrain.errors import InputError

LINES_SAMPLED = 60
MAX_TITLE_ROWS = 20
_COLUMN_NAME = r"\S{1,30}( \S{1,30}){0,2}(?<![.!?。])"
_Sample = list[tuple[int, list[str]]]  # Each row comes with the number of its last line.
_Row = tuple[int, int, list[str] | csv.Error]  # The numbers are the row's first and last line.


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line_number: int
    names: list[str]
    least_width: int | None = None  # If it is set, a row may have any width from this one up.

    def fits(self, row: list[str]) -> bool:
        width = len(self.names)
        if len(row) < (self.least_width or width):
            return not any(map(str.strip, row))
        return bool(self.least_width) or not any(map(str.strip, row[width:]))


def read_table(reader: Reader) -> Iterator[Record]:
    csv.field_size_limit(input_file.MAX_RECORD_CHARACTERS)
    if not (header := _find_header(reader)):
        return
    has_header = reader.options.header is not False
    reader.counts["title_lines"] += max(0, header.line_number - 1)
    width = len(header.names)
    names, folded = _unique_names(header.names), sorted(map(str.casefold, header.names))
    for first, last, row in _rows(reader, header, _has_quoting(reader, header)):
        place = Place(reader.path, first)
        if isinstance(row, csv.Error) and "field limit" in str(row):
            raise too_long_error(place)
        if isinstance(row, csv.Error) or not header.fits(row):
            cause = row if isinstance(row, csv.Error) else f"{len(row)} cells for {width} columns"
            problem = f"{cause}. Quote text that holds {header.delimiter!r}, and double its quotes."
            # An unclosed quote swallows the next rows, and skipping would lose them all.
            if last > first and (isinstance(row, csv.Error) or _contains_other_rows(row, header)):
                raise InputError(f"{place}: a quote opens here, and on line {last}: {problem}")
            reader.reject(place, problem)
        elif not any(map(str.strip, row)):
            yield Record(place, "")
        elif has_header and len(row[0]) < 200 and _folded(row) == folded:
            names = _unique_names(list(map(str.strip, row)))  # Files were joined with `cat`.
            reader.counts["repeated_headers"] += 1
        else:
            if header.least_width:
                names += map(str, range(len(names), len(row)))
            yield Record(place, dict(zip(names, row, strict=False)))


def _folded(row: list[str]) -> list[str]:
    return sorted(cell.strip().casefold() for cell in row)


def _unique_names(names: list[str]) -> list[str]:
    firsts = {name: n for n, name in reversed(list(enumerate(names)))}
    return [name if firsts[name] == n else f"{name} ({n + 1})" for n, name in enumerate(names)]


def _contains_other_rows(row: list[str], header: _Header) -> bool:
    inner_lines = [line for cell in row for line in cell.split("\n")[1:]]
    alike = sum(line.count(header.delimiter) >= len(header.names) - 1 for line in inner_lines)
    return 2 * alike > len(inner_lines)


def _rows(reader: Reader, header: _Header, has_quoting: bool) -> Iterator[_Row]:
    first = last = header.line_number

    def lines() -> Iterator[str]:
        nonlocal last
        header_line, size, delimiters = "", 0, 0
        for number, line in reader.lines(keeps_marks=True):
            parts = line.split("\ufeff")
            reader.counts["byte_order_marks"] += len(parts) - 1
            if number == header.line_number:
                header_line = parts[-1]
            elif number > header.line_number:
                last = number
                # A row may span lines, so its size is summed from its first line on.
                size = len(line) + size * (number > first)
                delimiters = line.count(header.delimiter) + delimiters * (number > first)
                if size > input_file.MAX_RECORD_CHARACTERS:
                    raise too_long_error(Place(reader.path, first))
                check_value_count(reader.path, first, delimiters)
                # After `cat` of a file without a final newline, the next header ends this line.
                if len(parts) > 1 and parts[-1] == header_line:
                    parts.pop()
                    reader.counts["repeated_headers"] += 1
                yield "".join(parts) + "\n"

    parser = csv.reader(
        lines(),
        delimiter=header.delimiter,
        strict=True,
        skipinitialspace=has_quoting and header.delimiter != "\t",
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
    )
    while True:
        first = last + 1
        try:
            row: list[str] | csv.Error = next(parser)
        except StopIteration:
            return
        except csv.Error as error:
            row = error
        yield first, last, row


def _has_quoting(reader: Reader, header: _Header) -> bool:
    """Spreadsheets quote TSV cells, and most scripts do not. Choose whichever fits the rows."""
    is_csv = reader.file.format == "csv"
    if reader.file.format == "tsv-unquoted" or (is_csv and header.delimiter != "\t"):
        return is_csv

    def count_faults(has_quoting: bool) -> tuple[int, int | None]:
        """The number of faulty rows, and where the first row of several lines starts."""
        faults, multiline = 0, None
        for first, last, row in _rows(reader.look_ahead(), header, has_quoting):
            faults += isinstance(row, csv.Error) or not header.fits(row)
            multiline = multiline or (first if last > first else None)
        return faults, multiline

    faults, multiline = count_faults(True)
    if not (faults or multiline):
        return True
    faults_without, _ = count_faults(False)
    if multiline and faults == faults_without and not is_csv:
        key = f"{reader.file.section}.format"
        raise InputError(
            f"{reader.path}:{multiline}: a quote here may open a cell of several lines. If it "
            f"does, set {key}=csv. If it is part of the text, set {key}=tsv-unquoted."
        )
    return faults <= faults_without


def _find_header(reader: Reader) -> _Header | None:
    """Return None if the file is blank. Columns without a header are named by their numbers."""
    lines = [""]
    for _, chunk, ends_line in islice(reader.chunks(), LINES_SAMPLED):
        lines[-1] += chunk.replace("\ufeff", "")
        lines += [""] * ends_line
    delimiters = ",;\t|" if reader.file.format == "csv" else "\t,;|"
    if hint := re.fullmatch(r'"?sep=(.)"?\n?', lines[0]):  # Excel writes this line.
        delimiters, lines[0] = hint[1], "\n"
    parses = {delimiter: _parse(lines, delimiter) for delimiter in delimiters}
    if not any(line.strip(f" \n{delimiters}") for line in lines):
        return None
    usual = max(parses, key=lambda delimiter: _regularity(parses[delimiter]))
    is_titled_tsv = reader.file.format != "csv" and len((parses[usual] or [(0, [])])[0][1]) < 2
    if is_titled_tsv or not _regularity(parses[usual]):
        usual = delimiters[0]
    if reader.options.header is False:
        # A TSV file of one column has no tab, and its texts may all have a comma.
        is_one_column = reader.file.format != "csv" and reader.options.text_field in (None, ["0"])
        has_tabs = reader.file.format != "csv" and _regularity(parses[delimiters[0]])
        delimiter = delimiters[0] if is_one_column or has_tabs else usual
        return _number_columns(reader, parses[delimiter], delimiter, 1 if hint else 0)
    return _find_by_name(reader, parses, usual) or _find_by_shape(reader, parses[usual], usual)


def _number_columns(reader: Reader, rows: _Sample, delimiter: str, hint_lines: int) -> _Header:
    first = rows[0][1] if rows else []
    are_names = all(re.fullmatch(r"[^\W\d][\w-]*|", cell) for cell in first)
    if are_names and (names_a_pair(first) or "text" in first):
        raise InputError(
            f"{reader.path}:{rows[0][0]}: {first[:10]} is a header. Set {reader.file.section}"
            ".header=true, and give the columns by name."
        )
    width = max(1, _usual_width(rows))
    # Extra cells after a comma are most likely a part of the text, which rarely holds a tab.
    asked = [int(name) for name in reader.options.text_field or () if name.isdecimal()]
    least_width = min(width, max(asked) + 1) if delimiter == "\t" and len(asked) > 1 else None
    return _Header(delimiter, hint_lines, list(map(str, range(width))), least_width)


def _usual_width(rows: _Sample) -> int:
    return Counter(len(row) for _, row in rows[::-1] or [(0, [])]).most_common(1)[0][0]


def _regularity(rows: _Sample) -> float:
    width = _usual_width(rows)
    return sum(len(row) == width for _, row in rows) / len(rows) if width > 1 else 0


def _parse(lines: Sequence[str], delimiter: str) -> _Sample:
    rows, parser = [], csv.reader(lines, delimiter=delimiter)
    with suppress(csv.Error):
        for row in parser:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((parser.line_num, cells))
    return rows


def _find_by_name(reader: Reader, parses: dict[str, _Sample], usual: str) -> _Header | None:
    """Find a row with the text field's name. Below row 1, an unusual delimiter would split text."""
    asked = reader.options.text_field
    wanted = (asked or ["text"])[0].casefold()

    def is_header(names: list[str]) -> bool:
        if reader.file.is_pairs and not asked and names_a_pair(names):
            return True
        if wanted in ("0", "1"):
            # In a table without a header, this would be a label beside a text.
            return wanted in names and all(re.fullmatch(_COLUMN_NAME, n) for n in names if n)
        return wanted in map(str.casefold, names)

    found = [
        (line_number, -len(names), delimiter, rows[:index], names)
        for delimiter, rows in parses.items()
        for index, (line_number, names) in enumerate(
            rows[: MAX_TITLE_ROWS if delimiter == usual else 1]
        )
        if is_header(names)
    ]
    if not found:
        return None
    line_number, _, delimiter, above, names = min(found, key=lambda match: match[:2])
    # Above a single column, one line of several words is taken to be a title.
    has_one_title = len(above) == 1 and len(names) == 1 and " " in above[0][1][0]
    is_unclear = any(sum(map(bool, row)) >= len(names) for _, row in above)
    if is_unclear and not (asked or has_one_title):
        raise InputError(
            f"{reader.path}:{line_number}: this may be the header, with a title above it, or a "
            f"row that holds {names[:10]}. Name the column in {reader.file.section}.text_field."
        )
    return _Header(delimiter, line_number, names)


def _find_by_shape(reader: Reader, rows: _Sample, delimiter: str) -> _Header:
    """Take the first filled row of the usual width. pandas leaves its first cell empty."""
    width = _usual_width(rows)
    line_number, names = next(
        (row for row in rows if len(row[1]) == width and any(row[1][-max(1, width - 1) :])),
        next(iter(rows), (1, [""])),
    )
    # In a script without spaces, what looks like one word may be a whole sentence.
    name_pattern = r"[A-Za-z_][\w.-]{0,39}" if width == 1 else _COLUMN_NAME
    are_names = all(is_text(n) and re.fullmatch(name_pattern, n) for n in names if n)
    asked = reader.options.text_field or []
    if not are_names and all(map(str.isdecimal, asked)):
        section = reader.file.section
        raise InputError(
            f"{reader.path}:{line_number}: this looks like data, and not like a header. Set "
            f"{section}.header=false, and number the columns from 0 in {section}.text_field. If "
            "this is the header, name a column there."
        )
    return _Header(delimiter, line_number, names)
