"""Reading CoNLL and CoNLL-U, which have a word on each line and a blank line after each sentence.

A sentence is a record with a list for each column, under the column's number from 0. It also has
`tokens`, `tags` and `text`, and in CoNLL-U the columns' names.
"""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from statistics import mode
from typing import NamedTuple

from pretrain.data.readers.input_file import Place, Reader, Record

LINE_NUMBERS = "line_numbers"  # This field has the line of each word.
LINES_SAMPLED = 500
_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_ID = re.compile(r"\d+([-.]\d+)?")  # "1-2" spans two words, and "8.1" is an elided one.


class _Layout(NamedTuple):
    has_tabs: bool  # A word may then hold a space.
    width: int
    is_numbered: bool  # Whether the first column counts the words of each sentence.


def _cells(line: str, has_tabs: bool) -> list[str]:
    return re.split(r" *\t[ \t]*" if has_tabs else r"[ \t]+", line.strip(" \t"))


def _layout_of(reader: Reader) -> _Layout:
    """Most of the first lines decide, so that a bad line is blamed even if it is the first."""
    lines = (line for _, line in islice(reader.look_ahead().lines(), LINES_SAMPLED))
    sample = [line for line in lines if line.strip() and not line.startswith("#")] or [""]
    has_tabs = mode("\t" in line.strip() for line in sample)
    rows = [_cells(line, has_tabs) for line in sample]
    width = mode(map(len, rows))
    return _Layout(has_tabs, width, width > 2 and mode(bool(_WORD_ID.match(r[0])) for r in rows))


def read_conll(reader: Reader) -> Iterator[Record]:
    layout = _layout_of(reader)
    for has_text, lines in groupby(reader.lines(), key=lambda line: bool(line[1].strip())):
        rows: dict[int, list[str]] = {}
        for number, line in lines if has_text else ():
            cells = _cells(line, layout.has_tabs)
            # Without numbers, "#" may be a word, unless the line could not be that of a word.
            is_odd = re.match(r"#(\s|#|$)", line) and ("=" in line or len(cells) != layout.width)
            is_comment = line.startswith("#") if layout.is_numbered else is_odd and not rows
            if is_comment or line.startswith("-DOCSTART-"):
                continue
            if len(cells) != layout.width:
                reader.reject(Place(reader.path, number), _wrong_width(len(cells), layout))
                rows = {}
                break
            if not (layout.is_numbered and (id_ := _WORD_ID.fullmatch(cells[0])) and id_[1]):
                rows[number] = cells
        if rows:
            yield Record(Place(reader.path, min(rows)), _fields(rows, layout))


def _wrong_width(count: int, layout: _Layout) -> str:
    return (
        f"this line has {count} column{'s' * (count > 1)}, and the others have {layout.width}. Put "
        f"one word on each line, and {'tabs' if layout.has_tabs else 'spaces'} between its columns."
    )


def _fields(rows: dict[int, list[str]], layout: _Layout) -> dict[str, object]:
    columns = [list(column) for column in zip(*rows.values(), strict=True)]
    words = columns[int(layout.is_numbered)]
    fields: dict[str, object] = {str(number): column for number, column in enumerate(columns)}
    if layout.is_numbered and layout.width == len(_CONLLU_COLUMNS):
        fields |= dict(zip(_CONLLU_COLUMNS, columns, strict=True), tags=columns[3])
    elif layout.width == 3 or (layout.width > 1 and not layout.is_numbered):
        fields["tags"] = columns[-1]  # Wider files with numbers agree on no column.
    return fields | {"tokens": words, "text": " ".join(words), LINE_NUMBERS: list(rows)}
