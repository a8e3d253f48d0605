"""Saving records in every format, and reading any file back as documents."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet

from pretrain.config.corpora import ReadingOptions
from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import Reader

PACKERS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def as_table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([rows[0], *map(dict.values, rows)])
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


def saved_as(rows):
    """Map each suffix to the bytes of a file with these records."""
    texts = {
        "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        "json": json.dumps(rows),
        "indented.json": json.dumps(rows, indent=2, ensure_ascii=False),
        "lines.json": "\n".join(map(json.dumps, rows)),
        "stream.json": "\n".join(json.dumps(row, indent=1) for row in rows),
        "csv": as_table(rows),
        "semicolons.csv": as_table(rows, ";", quoting=csv.QUOTE_ALL),
        "tsv": as_table(rows, "\t"),
    }
    return {suffix: text.encode() for suffix, text in texts.items()} | {"parquet": as_parquet(rows)}


def read_back(path, is_pairs=False, **options):
    """Return each document's lines, and the counts of what was skipped or repaired."""
    reader = Reader(as_input_file(path, ReadingOptions(**options), is_pairs=is_pairs))
    documents = {}
    for fragment in read_fragments(reader):
        lines = documents.setdefault(fragment.document_number, {})
        lines[fragment.line_number] = lines.get(fragment.line_number, "") + fragment.text
    return [list(lines.values()) for lines in documents.values()], dict(+reader.counts)


def lines_and_document_ends(shard):
    lines = shard.lines_between(0, shard.counts["lines"])
    return lines.tolist(), shard.document_array.read(0, shard.counts["documents"]).tolist()
