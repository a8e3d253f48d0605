"""Damaging stored data, and forging the checksums of a prepared folder as its author could.

The forgery follows the formats' descriptions, and shares no code with the product.
"""

import hashlib
import json
import os
import struct
import zlib


def flip_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    with path.open("r+b") as file:
        file.write(content)


def fill_with_zeros(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGES = {"flipped": flip_bit, "zeros": fill_with_zeros, "cut": truncate, "deleted": os.remove}


def files_under(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def edit_header(path, edit):
    """Change a JSON header, and give it a checksum that matches."""
    fields = json.loads(path.read_text())
    fields.pop("checksum", None)
    edit(fields)
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]
    path.write_text(json.dumps(fields | {"checksum": checksum}))


def expected_checksums(header_path):
    header, checksums = json.loads(header_path.read_text()), []
    for name in header["sizes"]:
        content = (header_path.parent / name).read_bytes()
        prefix = f"{header['digest']}/{name}".encode()
        blocks = (content[start : start + 4096] for start in range(0, len(content), 4096))
        checksums += (zlib.crc32(prefix + block) for block in blocks)
    return struct.pack(f"<{len(checksums)}I", *checksums)


def forge_manifest(folder):
    def update(manifest):
        manifest["sizes"] = {name: (folder / name).stat().st_size for name in manifest["sizes"]}
        for name in manifest["digests"]:
            manifest["digests"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()

    edit_header(folder / "prepared.json", update)
