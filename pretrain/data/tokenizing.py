"""Writing a text file's shard, once, whoever asks first."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from pretrain.data.files import content_digest
from pretrain.data.records import holds_records, read_file
from pretrain.data.shard import ARRAY_FILES, FORMAT_VERSION, Shard
from pretrain.data.text import Piece
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import InputError
from pretrain.storage import build_once, file_digest, value_digest

log = logging.getLogger(__name__)

BATCH_CHARACTERS = 1 << 20


def shard_of(path: Path, tokenizer: Tokenizer, cache: Path, run_lines_on: bool) -> Shard:
    """With `run_lines_on`, a line break inside a document reads as a space."""
    spaced = run_lines_on and tokenizer.encodes_spaces
    identity = [FORMAT_VERSION, content_digest(path, cache), tokenizer.encoder_digest, spaced]
    identity += ["records"] * holds_records(path)

    def write(folder: Path) -> None:
        log.info("Tokenizing %s (%.1f MB).", path, path.stat().st_size / 1e6)
        counts: Counter[str] = Counter()
        pieces = read_file(path, counts)
        _write_shard(folder, _space_lines(pieces) if spaced else pieces, tokenizer, counts)

    return Shard(build_once(cache / "shards" / value_digest(identity), write))


def _space_lines(pieces: Iterable[Piece]) -> Iterator[Piece]:
    last = Piece("", 0, -1)
    for piece in pieces:
        continues = piece.document_number == last.document_number
        touches = not (last.text[-1:].isspace() or piece.text[0].isspace())
        needs_space = continues and touches and piece.line_number != last.line_number
        yield piece._replace(text=" " + piece.text) if needs_space else piece
        last = piece


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 32  # An encoding takes memory even when its text is short.
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _write_shard(
    folder: Path, pieces: Iterable[Piece], tokenizer: Tokenizer, counts: Counter[str]
) -> None:
    with ExitStack() as stack:
        writer = _Writer(folder, stack, tokenizer, counts)
        for batch in _batches(pieces):
            texts = [piece.text for piece in batch]
            encodings = tokenizer.encoder.encode_batch(texts, add_special_tokens=False)
            for piece, encoding in zip(batch, encodings, strict=True):
                if piece.required_at and not len(encoding):
                    raise InputError(
                        f"{piece.required_at}: {piece.text[:40]!r} has no token. Mend the record."
                    )
                writer.add(piece, encoding.ids, tokenizer.word_ids(encoding))
            writer.flush()
        writer.finish()
    header = {
        "format_version": FORMAT_VERSION,
        "token_type": writer.token_type,
        "sizes": {name: (folder / name).stat().st_size for name in ARRAY_FILES},
        "digest": value_digest([file_digest(folder / name) for name in ARRAY_FILES]),
        "counts": counts,
    }
    (folder / "shard.json").write_text(json.dumps(header, indent=1))


class _Writer:
    """Appends to a shard's arrays, closing a line or document when the next one begins."""

    def __init__(
        self, folder: Path, stack: ExitStack, tokenizer: Tokenizer, counts: Counter[str]
    ) -> None:
        self.files = {n: stack.enter_context((folder / n).open("wb")) for n in ARRAY_FILES}
        self.token_type = "<u2" if tokenizer.vocabulary.size <= 1 << 16 else "<u4"
        self.sep_id = tokenizer.vocabulary.sep_id
        self.unknown_id = tokenizer.stock.unk_token_id
        self.counts = counts
        self.tokens: list[int] = []
        self.word_ids: list[int | None] = []
        self.lines: list[int] = []
        self.documents: list[int] = []
        self.spare_bits = np.empty(0, bool)
        self.current: Piece | None = None
        self.position = self.line_start = self.document_start = 0
        self.piece_starts: list[int] = []

    def add(self, piece: Piece, token_ids: list[int], word_ids: Sequence[int | None]) -> None:
        if self.current and piece.line_number != self.current.line_number:
            self._end_line()
            if piece.document_number != self.current.document_number:
                self._end_document()
        self.current = piece
        self.counts["tokens"] += len(token_ids)
        self._append(token_ids, word_ids)

    def _append(self, token_ids: list[int], word_ids: Sequence[int | None]) -> None:
        if token_ids:
            self.piece_starts.append(len(self.tokens))
            self.tokens += token_ids
            self.word_ids += word_ids
            self.position += len(token_ids)

    def _end_line(self) -> None:
        if self.position == self.line_start:
            self.counts["lines_without_tokens"] += 1
            return
        self.lines += [self.line_start, self.position]
        self.line_start = self.position
        self.counts["lines"] += 1

    def _end_document(self) -> None:
        if self.position > self.document_start:
            self._append([self.sep_id], [0])
            self.line_start = self.document_start = self.position
            self.documents.append(self.counts["lines"])
            self.counts["documents"] += 1

    def flush(self) -> None:
        tokens = np.array(self.tokens, self.token_type)
        self.counts["unknown_tokens"] += int(np.count_nonzero(tokens == self.unknown_id))
        starts = np.diff(np.array(self.word_ids, np.int64), prepend=-1) != 0
        starts[self.piece_starts] = True  # Word ids begin again in each piece.
        bits = np.concatenate([self.spare_bits, starts])
        whole_bytes = len(bits) // 8 * 8
        self.spare_bits = bits[whole_bytes:]
        self.files["tokens.bin"].write(tokens.tobytes())
        self.files["word_starts.bin"].write(np.packbits(bits[:whole_bytes]).tobytes())
        self.files["lines.bin"].write(np.array(self.lines, "<i8").tobytes())
        self.files["documents.bin"].write(np.array(self.documents, "<i8").tobytes())
        for pending in (self.tokens, self.word_ids, self.piece_starts, self.lines, self.documents):
            pending.clear()

    def finish(self) -> None:
        if self.current:
            self._end_line()
            self._end_document()
        self.flush()
        self.files["word_starts.bin"].write(np.packbits(self.spare_bits).tobytes())
