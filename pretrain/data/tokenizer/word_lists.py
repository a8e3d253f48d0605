"""Reading the words of `tokenizer.add_tokens`, from the config or from a file."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from pretrain.data.readers.formats import inner_suffix, plain_lines
from pretrain.data.readers.input_file import Place
from pretrain.errors import InputError, SettingError, first_line
from pretrain.files import value_digest

WORDS_KEY = "tokenizer.add_tokens"
LONGEST_WORD = 100
MOST_WORDS = 1_000_000
_QUOTED = re.compile(r"""(["'])((?:(?!\1[,;]\1).)+)\1,?""")
# Chemical names such as 2,4-D and N,N-dimethylamine have commas too, but not in these positions.
_COLUMNS = re.compile(r"""[^\W\d]\w+'?[,;]|"[,;]|^[,;]|[,;]$|\D[,;][\d.]+$""")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?%?|", re.IGNORECASE)
_HEADER = re.compile(r"(new[ _]?)?(word|token|term|keyword|vocab|vocabulary)s?:?", re.IGNORECASE)
_SUBWORD_MARK = re.compile(r"(##|▁)(?=.)")


def read_words(given: Sequence[str] | str | None) -> dict[str, str]:
    """Each distinct word, in order, with the place that an error about it should name."""
    if isinstance(given, str):
        entries: Iterable[tuple[str, str]] = _entries_of_file(Path(given))
    else:
        entries = [(f"{WORDS_KEY}.{n}", word.strip()) for n, word in enumerate(given or ())]
        for place, word in entries:
            if word.endswith(".txt") and Path(word).is_file():
                raise InputError(
                    f"{place}: {word} is a file. To read it, write {WORDS_KEY}={word}."
                )
    words: dict[str, str] = {}
    for count, (place, word) in enumerate(entries):
        if count == MOST_WORDS:
            raise InputError(f"{place}: a list may have {MOST_WORDS:,} words at most. Shorten it.")
        _check_word(word, place)
        words.setdefault(word, place)
    if isinstance(given, str) and not words:
        raise SettingError(WORDS_KEY, f"{given} holds no word. Write one word on each line.")
    return words


def digest_of_word_file(given: Sequence[str] | str | None) -> dict[str, str]:
    """The digest of a file's words under their config key, if that file is here."""
    is_here = isinstance(given, str) and Path(given).is_file()
    return {WORDS_KEY: value_digest(list(read_words(given)))} if is_here else {}


def _entries_of_file(path: Path) -> Iterator[tuple[str, str]]:
    if not path.is_file():
        raise SettingError(
            WORDS_KEY,
            f"{path} is not a file. Name a file with one word on each line, or write a list in "
            "brackets, such as [overdraft, iban].",
        )
    if inner_suffix(path) == ".json":
        yield from _entries_of_json(path)
        return
    # A spreadsheet writes an empty row as its delimiters. No valid line is cut short here.
    lines = (
        (str(Place(path, number)), line[: 10 * LONGEST_WORD])
        for number, line in plain_lines(path)
        if line.strip().strip('",;')
    )
    if not (first := next(lines, None)):
        return
    may_have_header = inner_suffix(path) in (".csv", ".tsv") and not first[1].startswith("# ")
    rows = (row for row in chain([first], lines) if not row[1].lstrip().startswith("# "))
    yield from _words_of_rows(rows, may_have_header)


def _words_of_rows(
    rows: Iterator[tuple[str, str]], may_have_header: bool
) -> Iterator[tuple[str, str]]:
    """Each row has a word, and perhaps numbers such as its count, in the same columns."""
    if not (head := list(islice(rows, 2))):
        return
    first = head[0][1].rstrip()
    delimiter = "\t" if "\t" in first.strip() else None
    if not (delimiter or _QUOTED.fullmatch(first)) and _COLUMNS.search(first):
        delimiter = ";" if ";" in first else ","
    top, below = (_cells(line, delimiter) for _, line in (head[0], head[-1]))
    top_texts, texts = _text_columns(top), _text_columns(below)
    # Above columns of numbers, a header shows by having a name where they have a number.
    has_header = len(top) == len(below) > len(texts) == 1 and len(top_texts) > 1
    has_header |= not top[0] if len(top) > 1 else bool(_HEADER.fullmatch(top[0]))
    if may_have_header and len(top) == 1 and not has_header:
        raise InputError(
            f"{head[0][0]}: {top[0][:40]!r} may be a header or a word. If it is a header, replace "
            "it with: word. If it is a word, put that header above it."
        )
    column = next(iter(texts if has_header else top_texts), 0)
    for place, line in chain(head[has_header:], rows):
        cells = _cells(line, delimiter)
        has_columns = not (delimiter or _QUOTED.fullmatch(line.strip())) and _COLUMNS.search(line)
        if has_columns or len(cells) != len(top) or _text_columns(cells) not in ([], [column]):
            raise InputError(
                f"{place}: expected one word, and numbers only if every line has them, but "
                f"{line[:40]!r} looks like several words or columns. Write one word on each line. "
                "If a word has a comma, put it in double quotes."
            )
        yield place, cells[column]


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter == "\t":
        cells = line.strip(" ").split("\t")
    elif delimiter:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = [line] if _QUOTED.fullmatch(line.strip()) else line.split()
    return [(q[2] if (q := _QUOTED.fullmatch(c)) else c).strip() for c in map(str.strip, cells)]


def _text_columns(cells: Sequence[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if not _NUMBER.fullmatch(cell)]


def _entries_of_json(path: Path) -> Iterator[tuple[str, str]]:
    """The words are the items of a list, or the keys of an object such as added_tokens.json."""
    remedy = 'Save a list of words, such as ["overdraft", "iban"].'
    text = io.StringIO()
    for _, line in plain_lines(path):
        if text.tell() + text.write(f"{line}\n") > 30 * MOST_WORDS:
            raise InputError(f"{path} is too large for a list of words. {remedy}")
    try:
        words = json.loads(text.getvalue())
        if isinstance(words, list) and words and isinstance(words[0], list):
            words = dict(words)  # These are pairs of a word and its count.
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON list ({first_line(error)}). {remedy}") from error
    is_flat = isinstance(words, dict) and all(isinstance(v, int | float) for v in words.values())
    if not ((is_flat or isinstance(words, list)) and all(isinstance(w, str) for w in words)):
        raise InputError(f"{path} holds something other than words. {remedy}")
    for number, word in enumerate(words, 1):
        yield f"{path}, entry {number}", word.strip()


def _check_word(word: str, place: str) -> None:
    shown = repr(word[:40])
    if len(word.split()) != 1:
        raise InputError(
            f"{place}: expected one word without spaces, got {shown}. Give each word by itself."
        )
    if len(word) > LONGEST_WORD:
        raise InputError(f"{place}: {shown}... has over {LONGEST_WORD} characters. Remove it.")
    if not re.sub("[\u200c\u200d]", "", word).isprintable():  # Persian words contain joiners.
        raise InputError(f"{place}: {shown} has an invisible character. Remove that character.")
    if mark := _SUBWORD_MARK.match(word):
        raise InputError(
            f"{place}: {shown} is written as a subword, and only whole words can be "
            f"added. Write it as it stands in a text, without {mark[0]!r}."
        )
