"""The teacher's embeddings on disk, so that each is computed once for all epochs and workers.

They are computed when a step first needs them, so a short run on a large corpus pays only for what
it reads. A file has a slot for each example of a corpus: a CRC-32, and then the embedding. The CRC
also covers the teacher's input. So a slot that is empty, damaged, half written by another worker or
meant for another input is just computed again, and the workers need no lock.
"""

import logging
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from zlib import crc32

log = logging.getLogger(__name__)

CRC_BYTES = 4


class EmbeddingStore:
    def __init__(self, path: Path, slot_count: int, slot_bytes: int) -> None:
        self._slot_bytes, self._file, size = slot_bytes, -1, slot_count * slot_bytes
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() and size > shutil.disk_usage(path.parent).free / 2:
                raise OSError(f"{size / 1e9:,.1f} GB is over half of the free space")
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, self._file)
        except OSError as error:
            log.warning(
                "The teacher's embeddings are computed in every epoch, because %s cannot hold them "
                "(%s). To keep them, name another data.cache_dir.",
                *(path.parent, error.strerror or error),
            )

    def read(self, slot: int, teacher_input: bytes) -> bytes:
        """The result is empty if the embedding is not stored."""
        with suppress(OSError):
            record = os.pread(self._file, self._slot_bytes, slot * self._slot_bytes)
            if record == _record(record[CRC_BYTES:], teacher_input):
                return record[CRC_BYTES:]
        return b""

    def write(self, slot: int, teacher_input: bytes, embedding: bytes) -> None:
        with suppress(OSError):  # On a full disk, the embedding is just computed again.
            os.pwrite(self._file, _record(embedding, teacher_input), slot * self._slot_bytes)


def _record(embedding: bytes, teacher_input: bytes) -> bytes:
    """The CRC is odd, so that an empty slot never passes."""
    return (crc32(embedding, crc32(teacher_input)) | 1).to_bytes(CRC_BYTES) + embedding
