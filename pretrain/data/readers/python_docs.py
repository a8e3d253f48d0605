"""A corpus that needs no download: the language reference that ships with Python."""

import re
from pathlib import Path

from pretrain.errors import SettingError
from pretrain.files import value_digest, write_atomically

TRAIN, EVAL = "builtin:python-docs-train", "builtin:python-docs-eval"
HELD_OUT_EVERY = 12


def builtin_file(name: str, key: str, cache: Path) -> Path:
    if name not in (TRAIN, EVAL):
        raise SettingError(key, f"there is no corpus '{name}'. Use {TRAIN} or {EVAL}.")
    text = _text(held_out=name == EVAL)
    path = cache / "builtin" / value_digest(text) / f"{name.partition(':')[2]}.txt"
    if not (path.is_file() and path.read_bytes() == text.encode()):
        write_atomically(path, text)
    return path


def _text(held_out: bool) -> str:
    """Each paragraph becomes a line, and a blank line follows each topic."""
    from pydoc_data.topics import topics

    seen: set[str] = set()  # Topics quote each other, and a repeat would leak into held-out text.
    documents = []
    for _, topic in sorted(topics.items()):
        lines = []
        for block in re.split(r"\n\s*\n", topic):
            paragraph = " ".join(re.sub(r"[-=*~+]{4,}", " ", block).split())  # Drops table rules.
            if paragraph and paragraph not in seen:
                seen.add(paragraph)
                if (len(seen) % HELD_OUT_EVERY == 0) == held_out:
                    lines.append(paragraph + "\n")
        documents.append("".join(lines))
    return "\n".join(filter(None, documents))
