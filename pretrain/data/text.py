"""Reading a text file in pieces of bounded size, however long its lines are."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from pretrain.errors import InputError

PIECE_CHARACTERS = 1 << 14
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")
_LAST_GAP = re.compile(r".*[^ \t](?=[ \t])", re.DOTALL)


class Piece(NamedTuple):
    """A line, or part of a long one. Consecutive pieces of a line concatenate to the line."""

    text: str
    line_number: int
    document_number: int
    required_at: str | None = None  # "file:line", if it would be an error for it to have no token.


def read_pieces(path: Path, tally: Counter[str]) -> Iterator[Piece]:
    """The text of `path`. A blank line ends a document. What is left out is counted in `tally`."""
    document_number = 0
    carried = ""
    line_has_text = False
    for line_number, chunk, ends_line in read_chunks(path):
        tally["byte_order_marks"] += chunk.count("\ufeff")  # `cat` leaves them anywhere.
        text, carried = carried + chunk.replace("\ufeff", ""), ""
        if not ends_line:
            # Cut before a run of spaces, where every tokenizer would cut too.
            if gap := _LAST_GAP.match(text):
                text, carried = text[: gap.end()], text[gap.end() :]
            elif text.strip():
                tally["cuts_inside_words"] += 1
        if text.strip() or (text and line_has_text):
            line_has_text = True
            yield Piece(text, line_number, document_number)
        if ends_line:
            if not line_has_text:
                tally["blank_lines"] += 1
                document_number += 1
            line_has_text = False


def read_chunks(path: Path) -> Iterator[tuple[int, str, bool]]:
    """Yield (line number, text, whether it ends the line). Only LF, CRLF and CR end a line."""
    line_number = 1
    try:
        with _open(path) as file:
            chunk = file.readline(PIECE_CHARACTERS)
            while chunk:
                if bad := _UNDECODABLE.search(chunk):
                    raise _not_text(path, line_number, bad[0])
                following = file.readline(PIECE_CHARACTERS)
                ends_line = chunk.endswith("\n") or not following
                yield line_number, chunk.removesuffix("\n"), ends_line
                line_number += ends_line
                chunk = following
    except UnicodeError as error:
        raise InputError(
            f"{path}:{line_number}: from about here on this is not the UTF-16 that its first bytes "
            "announce. Save the file as UTF-8."
        ) from error


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    if is_utf16:
        return path.open(encoding="utf-16")
    return path.open(encoding="utf-8", errors="surrogateescape")  # So that we can name the line.


def _not_text(path: Path, line_number: int, character: str) -> InputError:
    if character == "\x00":
        return InputError(
            f"{path}:{line_number}: a NUL byte, so this is a binary file, or UTF-16 without a "
            "byte-order mark. Leave it out, or save it as UTF-8."
        )
    return InputError(
        f"{path}:{line_number}: byte 0x{ord(character) - 0xDC00:02x} is not UTF-8. Convert the "
        "file; from Latin-1 or Windows-1252: iconv -f cp1252 -t utf-8"
    )
