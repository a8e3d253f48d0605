"""A quicker start and exit. A third of importing torch and transformers is garbage collection."""

from __future__ import annotations

import atexit
import gc

_USUAL = gc.get_threshold()
_RARELY = (100_000, *_USUAL[1:])


def collect_rarely() -> None:
    """Only for a process of our own."""
    gc.set_threshold(*_RARELY)
    atexit.register(gc.freeze)


def collect_as_usual() -> None:
    """Before any step, since garbage may then hold large tensors."""
    if gc.get_threshold() == _RARELY:
        gc.set_threshold(*_USUAL)
