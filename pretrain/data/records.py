"""Reading JSONL files of pairs. A record becomes a document: anchor, positive, then negatives."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count, groupby
from pathlib import Path

from pretrain.data.text import Piece, read_chunks, read_pieces
from pretrain.errors import InputError

RECORD_SUFFIXES = (".jsonl", ".ndjson")
MAX_TEXT_CHARACTERS = 1 << 18  # Far more than any row holds.
_LIKE_NEGATIVES = re.compile("(^|[^a-z])neg(s|ative)?s?($|[^a-z])", re.IGNORECASE)
_EXAMPLE = 'Write each line like {"anchor": "...", "positive": "...", "negatives": ["..."]}.'


def holds_records(path: Path) -> bool:
    return path.suffix.lower() in RECORD_SUFFIXES


def read_file(path: Path, tally: Counter[str]) -> Iterator[Piece]:
    return _read_records(path, tally) if holds_records(path) else read_pieces(path, tally)


def _read_records(path: Path, tally: Counter[str]) -> Iterator[Piece]:
    numbers = count()
    for line_number, chunks in groupby(read_chunks(path), key=lambda chunk: chunk[0]):
        line = "".join(text for _, text, _ in chunks)
        tally["byte_order_marks"] += line.count("\ufeff")
        # Files joined with `cat` may have a mark, and no line break, between two records.
        line = line.replace("\ufeff", "").strip()
        tally["blank_lines"] += not line
        place = f"{path}:{line_number}"
        while line:
            try:
                record, end = json.JSONDecoder().raw_decode(line)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place}: not JSON ({error}). {_EXAMPLE}") from error
            line, record_number = line[end:].lstrip(), next(numbers)
            for text in _texts_of(record, place):
                yield Piece(text[:MAX_TEXT_CHARACTERS], next(numbers), record_number, place)


def _texts_of(record: object, place: str) -> list[str]:
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected an object. {_EXAMPLE}")
    for field in ("anchor", "positive"):
        if field not in record:
            raise InputError(f"{place}: no '{field}' among the fields {list(record)}. {_EXAMPLE}")
    for field, value in record.items():
        first = value[0] if isinstance(value, list) and value else value
        holds_text = isinstance(first, str) and not re.search("(^|_)ids?$", field.lower())
        if field != "negatives" and _LIKE_NEGATIVES.search(field) and holds_text:
            raise InputError(f"{place}: '{field}' would be ignored. Put its text in 'negatives'.")
    negatives = [] if record.get("negatives") is None else record["negatives"]
    if not isinstance(negatives, list):
        raise InputError(f"{place}: 'negatives' must be a list. {_EXAMPLE}")
    fields = [("anchor", record["anchor"]), ("positive", record["positive"])]
    fields += [("negatives", text) for text in negatives]
    for field, text in fields:
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{place}: '{field}' holds {text!r:.40}, which is no text. Mend it.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{place}: '{field}' has half a surrogate pair. Remove it.") from error
    return [text for _, text in fields]
