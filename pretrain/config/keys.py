"""The schema seen as a tree of keys, for merging, error messages and the reference."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, get_args, get_origin

from pretrain.config.schema import DEFAULT_KINDS, Config
from pretrain.config.values import Section


def sections_of(parent: type[Section], key: str) -> list[type[Section]]:
    """The kinds of mapping that `key` may hold: none for a plain value."""
    field = parent.model_fields.get(key)
    options = [] if field is None else get_args(field.annotation) or [field.annotation]
    options = [get_args(o)[0] if get_origin(o) is Annotated else o for o in options]
    return [o for o in options if isinstance(o, type) and Section in o.__mro__]


def kinds_of(section: str) -> dict[str, type[Section]]:
    """By name, the kinds of a section such as `optimizer`."""
    kinds = sections_of(Config, section) if section in DEFAULT_KINDS else []
    return {kind.model_fields["name"].default: kind for kind in kinds}


def all_keys(parent: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for key in parent.model_fields:
        yield prefix + key
        for section in sections_of(parent, key):
            yield from all_keys(section, f"{prefix}{key}.")
