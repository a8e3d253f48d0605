"""Reading records from JSONL, from a JSON array, or from consecutive JSON values."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from pretrain.data.readers import input_file
from pretrain.data.readers.fields import MAX_RECORD_VALUES, check_value_count
from pretrain.data.readers.input_file import Place, Reader, Record, too_long_error
from pretrain.errors import InputError

READ_AHEAD_CHARACTERS = 1 << 16
CHUNKS_SAMPLED = 200
_DECODER = json.JSONDecoder(strict=False)  # It accepts raw tabs in strings.
_NOT_SPACE = re.compile(r"\S|\Z")


def read_json(reader: Reader) -> Iterator[Record]:
    """The file's start says how it is laid out, since JSONL is often named .json and vice versa.

    Where arrays are records, their fields are named by their positions: "0", "1" and so on.
    """
    chunks = islice(reader.look_ahead().chunks(), CHUNKS_SAMPLED)
    head = "".join(text for _, text, _ in chunks).replace("\ufeff", "").lstrip()
    first_line, ends_line, _ = head.partition("\n")
    first_line, is_jsonl = first_line.rstrip(), reader.file.format == "jsonl"
    takes_arrays = reader.file.is_pairs or (
        reader.options.header is False and bool(reader.options.text_field)
    )
    # An array of plain values is a record, unless it is a file's list of documents.
    is_one_of_several = re.search(r"\n\[", head) or (is_jsonl and first_line.endswith("]"))
    has_array_records = bool(takes_arrays and re.match(r'\[\s*["\d]', head) and is_one_of_several)
    opens_array = re.match(r'\[\s*[\[\]{"]' if is_jsonl else r"\[", head) and not has_array_records
    # In JSONL, an unfinished first line is more likely a bad record than the start of a long one.
    is_unfinished = not is_jsonl and ends_line and first_line.endswith(("{", "[", ","))
    if opens_array or is_unfinished or first_line in ("{", "["):
        records = _Stream(reader).records(opens_arrays=not has_array_records)
    else:
        records = _read_lines(reader)
    return map(_with_numbered_items, records) if takes_arrays else records


def _with_numbered_items(record: Record) -> Record:
    if not isinstance(record.fields, list):
        return record
    return Record(record.place, {str(n): item for n, item in enumerate(record.fields)})


def _skip_space(text: str, start: int) -> int:
    match = _NOT_SPACE.search(text, start)
    return match.start() if match else start


def _check_size(reader: Reader, line_number: int, text: str) -> None:
    if len(text) > MAX_RECORD_VALUES:
        check_value_count(reader.path, line_number, sum(map(text.count, ",[{")))


def _read_lines(reader: Reader) -> Iterator[Record]:
    for number, line in reader.lines():
        place, position, values = Place(reader.path, number), _skip_space(line, 0), []
        _check_size(reader, number, line)
        reader.counts["blank_lines"] += position == len(line)
        try:
            # Files joined with `cat` may have no line break between two records.
            while position < len(line):
                value, end = _DECODER.raw_decode(line, position)
                values.append(value)
                position = _skip_space(line, end)
        except (ValueError, RecursionError) as error:
            column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            problem = f"not JSON ({_describe(error)}{column}). Write one record on each line."
            reader.reject(place, problem)
            continue
        for value in values:
            yield Record(place, value)


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at")
    return "it is nested too deep" if isinstance(error, RecursionError) else str(error)[:60]


class _Stream:
    """Gives the decoder JSON that spans lines, holding about one record in memory at a time.

    A syntax error cannot be skipped, because the start of the next record is then unknown. ijson is
    not used, because its errors have no line, and it refuses the NaN that pandas writes.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader, self.chunks = reader, reader.chunks()
        self.text, self.position, self.line_number = "", 0, 1
        self.count = self.line_of_last_record = 0

    def records(self, opens_arrays: bool) -> Iterator[Record]:
        while first := self._peek():
            if first != "[" or not opens_arrays:
                yield self._record()
                continue
            self._advance(self.position + 1)
            while (following := self._peek()) != "]":
                if not following:
                    raise self._error("the file ends inside its array")
                yield self._record()
                if self._peek() == ",":
                    self._advance(self.position + 1)
            self._advance(self.position + 1)

    def _error(self, cause: str) -> InputError:
        return InputError(
            f"{self.reader.path}:{self.line_number}: not JSON ({cause}), after {self.count:,} "
            "records. Fix the syntax."
        )

    def _advance(self, position: int) -> None:
        self.line_number += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Double the buffered text, so that a long record is parsed only a few times."""
        parts, size = [self.text[self.position :]], 0
        room = input_file.MAX_RECORD_CHARACTERS - len(parts[0]) + 1
        if room <= 0:
            raise too_long_error(Place(self.reader.path, self.line_number))
        _check_size(self.reader, self.line_number, parts[0])
        wanted = min(room, max(READ_AHEAD_CHARACTERS, len(parts[0])), 4 * MAX_RECORD_VALUES)
        while size < wanted and (chunk := next(self.chunks, None)):
            parts.append(self.reader.without_byte_order_marks(chunk[1]))
            size += len(parts[-1])
        self.text, self.position = "", 0  # This frees the old text before the new one is made.
        self.text = "".join(parts)
        return size > 0

    def _peek(self) -> str:
        while True:
            self._advance(_skip_space(self.text, self.position))
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _record(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                offset = error.pos - self.position
                may_continue = error.pos > len(self.text) - 16 or "Unterminated" in error.msg
                if not (may_continue and self._read_more()):
                    self._advance(self.position + offset)
                    raise self._error(_describe(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_describe(error)) from error
        self.count += 1
        number = -self.count if self.line_number == self.line_of_last_record else self.line_number
        self.line_of_last_record = self.line_number
        self._advance(end)
        return Record(Place(self.reader.path, number), value)
