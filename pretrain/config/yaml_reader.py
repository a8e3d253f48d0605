"""Parsing YAML into plain values, with the file and line of each key. Scalars stay strings."""

import codecs
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pretrain.errors import InputError, first_line

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # This limit and the next apply after aliases are expanded.
MAX_CHARACTERS = 1 << 24
# The group matches quoted text and indentation, which keep their tabs. Other tabs match alone.
_TABS = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*'|^[ \t]+(?=[^\s#]))|\t""", re.MULTILINE)
# Text that is copied from a web page has no-break spaces where YAML needs plain ones.
_LINE_START = re.compile(r"^[ \xa0]*(?:-[ \xa0]+)?(?:[\w-]+[ \xa0]*:[ \xa0]*)?", re.MULTILINE)


@dataclass
class Settings:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # It maps dotted keys to "file:line".
    # The dotted keys whose whole value comes from the user's files and overrides, not a recipe.
    user_keys: set[str] = field(default_factory=set)
    recipe: str | None = None  # The name of the shipped config that the user chose, if any.
    kept_phases: list[Any] = field(default_factory=list)  # The recipe's, after the user's own.


def read_file(path: Path, shown_name: str) -> Settings:
    reader = _Reader(shown_name, numbered=True)
    values = reader.read(_decode(path, shown_name), "")
    if not isinstance(values, dict):
        raise InputError(
            f"{shown_name}:1: expected lines of 'key: value', such as 'output_dir: runs/demo'."
        )
    return Settings(values, reader.places)


def read_mapping(mapping: Mapping[str, Any], shown_name: str) -> Settings:
    """Read Python's values by the same rules as a file's."""
    reader = _Reader(shown_name, numbered=False)
    return Settings(reader.read(as_yaml_text(mapping, shown_name), ""), reader.places)


def as_yaml_text(value: object, place: str) -> str:
    """Besides what JSON holds, this takes paths, any mapping or sequence, and NumPy's values."""

    def plain(other: Any) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, Sequence) and not isinstance(other, bytes):
            return list(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise TypeError(f"a config cannot hold a {type(other).__name__}")

    try:
        return json.dumps(value, default=plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{place}: {first_line(error)}. Use text, numbers, booleans, None, paths, lists and "
            "mappings."
        ) from error


def read_override(override: str) -> Settings:
    key, equals, text = (part.strip() for part in override.replace("\ufeff", "").partition("="))
    parts = key.split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise InputError(
            f"'{override}' is not an override. Write dotted.key=value, such as train.steps=100."
        )
    place = f"override '{override}'"
    reader = _Reader(place, numbered=False)
    # Anything else is one scalar, so that a glob or a path needs no YAML quoting.
    is_yaml = text.startswith(("[", "{", '"', "'")) or text in ("", "~", "null")
    value: Any = reader.read(text, key) if is_yaml else text
    for depth in range(len(parts), 0, -1):
        reader.places[".".join(parts[:depth])] = place
        value = {parts[depth - 1]: value}
    return Settings(value, reader.places)


def _decode(path: Path, shown_name: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{shown_name}: {error.strerror}. Give a readable YAML file.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{shown_name}: a config may hold 1 MB at most. Is this the right file?")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8").replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{shown_name}:{line}: byte 0x{data[error.start]:02x} is not UTF-8. "
            "Save the file as UTF-8."
        ) from error


class _Reader:
    def __init__(self, name: str, numbered: bool) -> None:
        self.name = name
        self.numbered = numbered
        self.places: dict[str, str] = {}
        self.value_count = self.character_count = 0

    def read(self, text: str, key: str) -> Any:
        text = _TABS.sub(lambda match: match[1] or " ", text)  # PyYAML rejects these valid tabs.
        text = _LINE_START.sub(lambda match: match[0].replace("\xa0", " "), text)
        try:
            root = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from error
        except yaml.reader.ReaderError as error:
            place = self._place(text.count("\n", 0, error.position))
            raise InputError(f"{place}: YAML allows no control character. Remove it.") from error
        except RecursionError as error:
            raise self._too_deep(0) from error
        return None if root is None else self._value(root, key, 0)

    def _place(self, line_index: int) -> str:
        return f"{self.name}:{line_index + 1}" if self.numbered else self.name

    def _too_deep(self, line_index: int) -> InputError:
        return InputError(
            f"{self._place(line_index)}: values are nested over {MAX_DEPTH} deep, or an alias "
            "contains itself. Flatten them."
        )

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> InputError:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if error.context_mark and error.context_mark.line != (mark.line if mark else 0):
            problem += f" (it began on line {error.context_mark.line + 1})"
        remedy = (
            "Check the indentation and brackets, and quote text that holds ': ' or starts with *."
        )
        if mark and text[mark.index : mark.index + 1] == "\t":
            remedy = "Use spaces in place of tabs."
        if mark and text.startswith("```", mark.index):
            remedy = "Remove the lines of backticks, which belong to Markdown."
        return InputError(f"{self._place(mark.line if mark else 0)}: not YAML: {problem}. {remedy}")

    def _value(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.value_count += 1
        self.character_count += len(key) + (len(node.value) if isinstance(node.value, str) else 0)
        if depth > MAX_DEPTH:
            raise self._too_deep(node.start_mark.line)
        if self.value_count > MAX_VALUES or self.character_count > MAX_CHARACTERS:
            raise InputError(
                f"{self._place(node.start_mark.line)}: the config expands to over {MAX_VALUES:,} "
                "values, or 16 MB. Use fewer aliases, and globs for long lists of files."
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode) and key == "phases":
            items = {f"{key}.{place}": item for place, item in enumerate(node.value)}
            self.places |= {name: self._place(item.start_mark.line) for name, item in items.items()}
            return [self._value(item, name, depth + 1) for name, item in items.items()]
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, key, depth + 1) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, parent: str, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        places: dict[str, str] = {}
        for key_node, value_node in node.value:
            place = self._place(key_node.start_mark.line)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a name, not a list or mapping.")
            name = key_node.value
            key = f"{parent}.{name}" if parent else name
            if name == "<<":
                sources = self._value(value_node, parent, depth + 1)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise InputError(f"{place}: '<<' takes a mapping or a list of them.")
                    merged = source | merged
            elif name in values:
                raise InputError(
                    f"{place}: repeated key '{key}', first set at {places[key]}. Keep one, or "
                    "merge the two."
                )
            else:
                places[key] = place
                values[name] = self._value(value_node, key, depth + 1)
        self.places |= places
        return merged | values
