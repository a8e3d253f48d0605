"""Reading records from Parquet, and from the Arrow files that the `datasets` library saves."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pretrain.data.readers import input_file
from pretrain.data.readers.input_file import Place, Reader, Record, too_long_error
from pretrain.data.readers.labels import LIKE_LABEL
from pretrain.errors import InputError, first_line

ROWS_AT_A_TIME, BYTES_AT_A_TIME = 128, 1 << 23
# pyarrow raises these for a damaged length, name or value.
_DAMAGE_ERRORS = (OverflowError, KeyError, ValueError, OSError)
_TEXT_TYPE = re.compile("string|binary|null")
_NUMBER_TYPE = re.compile("u?int|float|double|decimal|bool")


def read_arrow(reader: Reader) -> Iterator[Record]:
    import pyarrow

    number = 0
    with reader.open_bytes() as file:
        try:
            for batch in _batches(file, reader):
                batch = batch.select(_columns_to_read(batch.schema, reader))
                batch.validate(full=True)  # Reading through a damaged offset would crash.
                has_bytes = any("binary" in str(field.type) for field in batch.schema)
                for rows in _slices(batch):
                    if _size(rows) > input_file.MAX_RECORD_CHARACTERS:
                        raise too_long_error(Place(reader.path, -number - 1))
                    for fields in rows.to_pylist():
                        number += 1
                        if has_bytes:
                            fields = _decoded(fields, reader.options.encoding or "utf-8")
                        yield Record(Place(reader.path, -number), fields)
        except MemoryError as error:
            raise InputError(
                f"{Place(reader.path, -number - 1)}: this record or one near it does not fit in "
                "memory. Split it, or write the file again if it is damaged."
            ) from error
        except (pyarrow.ArrowException, *_DAMAGE_ERRORS) as error:
            raise InputError(
                f"{reader.path}: cannot be read as {reader.file.format} after record {number:,} "
                f"({first_line(error)}). Download or write it again."
            ) from error


def _slices(batch: Any) -> Iterator[Any]:
    """Each slice is small, or else a single record."""
    for start in range(0, len(batch), ROWS_AT_A_TIME):
        rows = batch.slice(start, ROWS_AT_A_TIME)
        is_small = rows.nbytes <= BYTES_AT_A_TIME
        yield from [rows] if is_small else (rows.slice(n, 1) for n in range(len(rows)))


def _size(rows: Any) -> int:
    """The rows of a dictionary share its values, which are not counted."""
    return sum(column.nbytes for column in rows.columns if not hasattr(column, "dictionary"))


def _decoded(value: Any, encoding: str) -> Any:
    """Impala and Hive write text as plain bytes. Bytes that are not text stay as they are."""
    if isinstance(value, dict):
        return {name: _decoded(item, encoding) for name, item in value.items()}
    if isinstance(value, list):
        return [_decoded(item, encoding) for item in value]
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            return value if "\0" in (text := value.decode(encoding)) else text
    return value


def _batches(file: Any, reader: Reader) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if reader.file.format == "parquet":
        # With a buffer, a column chunk is streamed and never held in memory as a whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = _columns_to_read(table.schema_arrow, reader)
        # The metadata does not tell how large repeated values become, so each batch sizes the next.
        for group in range(table.num_row_groups):
            for batch in table.iter_batches(1, [group], names, use_threads=False):
                fitting = BYTES_AT_A_TIME * len(batch) // max(1, batch.nbytes)
                table.reader.set_batch_size(max(1, min(ROWS_AT_A_TIME, 4 * len(batch), fitting)))
                yield batch
    elif file.peek(6).startswith(b"ARROW1"):
        stored = pyarrow.ipc.open_file(file)
        yield from map(stored.get_batch, range(stored.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(file)


def _columns_to_read(schema: Any, reader: Reader) -> list[str]:
    """The columns with the wanted names, or else all that may hold text or a label."""
    asked, is_pairs = reader.options.text_field, reader.file.is_pairs
    wanted = {name.casefold() for name in asked or ["text"]}
    found = [name for name in schema.names if name.casefold() in wanted]
    # The reader of pairs looks for labels in the other columns.
    if len(found) >= len(wanted) and not is_pairs:
        return found
    outer_names = {name.partition(".")[0] for name in wanted}
    outer_names.add(str(reader.options.label_field).casefold().partition(".")[0])
    outer_names.update(reader.file.score_fields)
    useful = [
        field.name
        for field in schema
        if field.name.casefold() in outer_names
        or (is_pairs and LIKE_LABEL.fullmatch(field.name))
        or _TEXT_TYPE.search(str(field.type))
        or ((asked or is_pairs) and _NUMBER_TYPE.match(str(field.type)))
    ]
    return useful or schema.names  # Without a text column, the error will list all columns.
