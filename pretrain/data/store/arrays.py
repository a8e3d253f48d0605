"""Folders of flat arrays, in which every block is checked each time it is read from disk.

    NAME.bin        an array
    checksums.bin   uint32: the CRC-32 of each 4,096 bytes of each array, in the order of `sizes`
    a JSON header   `sizes` of the arrays, a `digest` that identifies them, and its checksum

Each CRC starts from that of the digest and the array's name, so a file from another folder does not
pass. Blocks are read and not mapped. A mapped page could change after its check, and a file that is
truncated or replaced while it is mapped kills the process.

Opening a folder checks a sample of it. Damage that is found later stops the run, and leaves a mark
in the folder. The next launch then checks all of it, and so builds it again.
"""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from struct import pack
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from pretrain.data.checksums import DamagedDataError, Header, default_cache_dir
from pretrain.errors import InputError
from pretrain.files import is_writable

CHECKSUMS_FILE = "checksums.bin"
DAMAGE_MARK = ".damaged"
BLOCK_BYTES = 4096
BLOCKS_AT_ONCE = 256  # This many are read together when a whole array is read.
# A launch checks at most this much of a corpus, so that its cost does not grow with the corpus.
FOLDERS_SAMPLED, BYTES_SAMPLED, BLOCKS_SAMPLED = 32, 1 << 24, 8


def _block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def checksum_seed(digest: str, name: str) -> int:
    return crc32(f"{digest}/{name}".encode())


def _checksums_of(data: bytes, seed: int) -> bytes:
    view = memoryview(data)
    checksums = [
        crc32(view[at : at + BLOCK_BYTES], seed) for at in range(0, len(data), BLOCK_BYTES)
    ]
    return pack(f"<{len(checksums)}I", *checksums)


def write_checksums(target: Path, folder: Path, names: Sequence[str], digest: str) -> None:
    """Write the checksums of the arrays in `folder` into the folder `target`."""
    with (target / CHECKSUMS_FILE).open("wb") as output:
        for name in names:
            with (folder / name).open("rb") as file:
                while data := file.read(BLOCKS_AT_ONCE * BLOCK_BYTES):
                    output.write(_checksums_of(data, checksum_seed(digest, name)))


def check_size(path: Path | str, size: int) -> None:
    try:
        found = os.stat(path).st_size
    except OSError as error:
        raise DamagedDataError(f"{path} is missing") from error
    if found != size:
        problem = "truncated" if found < size else "too long"
        raise DamagedDataError(f"{path} is {problem} (it has {found:,} bytes, not {size:,})")


def sample_sizes(folder_count: int) -> list[int]:
    """How many bytes of each of a corpus's folders to check when it is opened."""
    chosen = _evenly_spaced(folder_count, FOLDERS_SAMPLED)
    return [BYTES_SAMPLED // len(chosen) if n in chosen else 0 for n in range(folder_count)]


def _evenly_spaced(count: int, most: int) -> set[int]:
    return {n * (count - 1) // (most - 1) for n in range(most)} if count else set()


def derived_folder(name: str, cache_dir: Path | None, *preferred: Path) -> Path:
    """Where something that is computed from a shard is kept. The shard may be read-only."""

    def candidates() -> Iterator[Path]:
        yield from preferred
        if cache_dir:
            yield cache_dir / "derived" / name
        yield default_cache_dir() / "derived" / name

    usable = (folder for folder in candidates() if folder.is_dir() or is_writable(folder))
    return next(usable, None) or Path(_temporary_folder().name, name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pretrain-")


class ArrayFolder:
    def __init__(
        self,
        folder: Path,
        header: Header,
        sample_size: int,
        remedy: str | None = None,
        checksums_folder: Path | None = None,
    ) -> None:
        """Raise `DamagedDataError` unless the files have their sizes, and a sample is intact.

        `remedy` is the advice after damage. It is None if the next launch can rebuild the folder.
        """
        self.folder, self.header, self.remedy = folder, header, remedy
        self.sizes: dict[str, int] = header["sizes"]
        self.digest: str = header["digest"]
        self._mark = (checksums_folder or folder) / DAMAGE_MARK
        self._checksums = str(self._mark.with_name(CHECKSUMS_FILE))
        # For each array: its path, the seed of its checksums, and the number of its first checksum.
        self._arrays: dict[str, tuple[str, int, int]] = {}
        block_total = 0
        for name, size in self.sizes.items():
            self._arrays[name] = f"{folder}/{name}", checksum_seed(self.digest, name), block_total
            block_total += _block_count(size)
            check_size(f"{folder}/{name}", size)
        check_size(self._checksums, 4 * block_total)
        if remedy is None and self._mark.exists():
            self._check_sample(sum(self.sizes.values()))
            with suppress(OSError):
                self._mark.unlink()
        elif sample_size:
            self._check_sample(sample_size)

    def _check_sample(self, sample_size: int) -> None:
        """Check a small folder whole, and some blocks of each array of a larger one."""
        is_small = sum(self.sizes.values()) <= sample_size
        for name, size in self.sizes.items():
            if is_small:
                for first in range(0, _block_count(size), BLOCKS_AT_ONCE):
                    self._read_blocks(name, first, BLOCKS_AT_ONCE)
            else:
                for block in _evenly_spaced(_block_count(size), BLOCKS_SAMPLED):
                    self._read_blocks(name, block, 1)

    def blocks(self, name: str, first: int, count: int) -> bytes:
        """Read and check consecutive blocks. This is the only way to the arrays' bytes."""
        try:
            return self._read_blocks(name, first, count)
        except DamagedDataError as error:
            raise InputError(f"{error}. {self.remedy or self._mark_as_damaged()}") from error

    def _mark_as_damaged(self) -> str:
        """Return the remedy."""
        if not is_writable(self._mark.parent):
            return "Its folder is read-only, so restore that file, or change data.cache_dir."
        with suppress(OSError):  # If the whole folder is gone, it needs no mark.
            self._mark.touch()
        return "Run the same command again, which builds it anew and resumes."

    def _read_blocks(self, name: str, first: int, count: int) -> bytes:
        (path, seed, first_checksum), start = self._arrays[name], first * BLOCK_BYTES
        data = self._read(path, start, min(count * BLOCK_BYTES, self.sizes[name] - start))
        found = _checksums_of(data, seed)
        stored = self._read(self._checksums, 4 * (first_checksum + first), len(found))
        if found != stored:
            block = first + next(n for n in range(len(found)) if found[n] != stored[n]) // 4
            raise DamagedDataError(
                f"{path} is damaged (the block at byte {block * BLOCK_BYTES:,} does not match its "
                f"checksum in {CHECKSUMS_FILE})"
            )
        return data

    def _read(self, path: str, start: int, size: int) -> bytes:
        try:
            descriptor = open_file(self, path)
            data = os.pread(descriptor.number, size, start)
        except OSError as error:
            raise DamagedDataError(f"{path} cannot be read ({error.strerror})") from error
        if len(data) != size:
            raise DamagedDataError(f"{path} is truncated")
        return data

    def scan(self, name: str) -> Iterator[bytes]:
        for first in range(0, _block_count(self.sizes[name]), BLOCKS_AT_ONCE):
            yield self.blocks(name, first, BLOCKS_AT_ONCE)

    def check(self) -> None:
        for name in self.sizes:
            for _ in self.scan(name):
                pass


class _Descriptor:
    """It is closed when the cache of descriptors and every thread have let go of it."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        os.posix_fadvise(self.number, 0, 0, os.POSIX_FADV_RANDOM)  # A row needs no read-ahead.

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


@lru_cache(maxsize=256)  # A corpus may have more files than a process can keep open.
def open_file(owner: ArrayFolder, path: str) -> _Descriptor:
    """A folder that is opened again gets new descriptors, since it may have been rebuilt."""
    return _Descriptor(path)


class Array:
    def __init__(self, folder: ArrayFolder, name: str, dtype: str) -> None:
        self.folder, self.name, self.dtype = folder, name, np.dtype(dtype)
        self.length = folder.sizes[name] // self.dtype.itemsize
        self._per_block = BLOCK_BYTES // self.dtype.itemsize
        self._later_blocks = range(1, -(-self.length // self._per_block))
        self._first_entry = partial(_first_entry, self)

    def read(self, start: int, end: int) -> NDArray[Any]:
        if not 0 <= start <= end <= self.length:
            raise self.error(f"it has {self.length:,} entries, not those from {start} to {end}")
        first, skipped = divmod(start, self._per_block)
        count = (end - 1) // self._per_block + 1 - first
        if start == end:
            return np.empty(0, self.dtype)
        if count == 1:
            data = _block(self, first)
        elif count == 2:
            data = _block(self, first) + _block(self, first + 1)
        else:
            data = self.folder.blocks(self.name, first, count)
        return np.frombuffer(data, self.dtype, end - start, skipped * self.dtype.itemsize)

    def pairs_at(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """These rows of the array, taken as a table of two columns."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.length // 2:
            raise self.error("it has too few entries")
        size = 2 * self.dtype.itemsize
        blocks, offsets = (part.tolist() for part in np.divmod(indices * size, BLOCK_BYTES))
        rows = [_block(self, b)[at : at + size] for b, at in zip(blocks, offsets, strict=True)]
        return np.frombuffer(b"".join(rows), self.dtype).reshape(-1, 2)

    def count_up_to(self, value: int) -> int:
        """How many entries of this ascending int64 array are at most `value`."""
        block = bisect_right(self._later_blocks, value, key=self._first_entry)
        return block * self._per_block + bisect_right(_entries(self, block), value)

    def error(self, problem: str) -> InputError:
        """For content that matches its checksums and still makes no sense."""
        path = self.folder.folder / self.name
        return InputError(f"{path} is not valid: {problem}. Prepare the data again.")


@lru_cache(maxsize=4096)
def _block(array: Array, number: int) -> bytes:
    return array.folder.blocks(array.name, number, 1)


def _entries(array: Array, block: int) -> memoryview:
    """Searching this is faster than searching a NumPy array. It takes a little-endian host."""
    return memoryview(_block(array, block)).cast("q")


@lru_cache(maxsize=1 << 16)  # Every binary search starts with the same few blocks.
def _first_entry(array: Array, block: int) -> int:
    return _entries(array, block)[0]
