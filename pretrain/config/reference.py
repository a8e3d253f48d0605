"""Prints docs/config.md: python -m pretrain.config.reference > docs/config.md"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from pretrain.config.corpora import CorpusConfig
from pretrain.config.keys import kinds_of, sections_of
from pretrain.config.schema import DEFAULT_KINDS, Config
from pretrain.config.values import Section

INTRODUCTION = """\
# Config reference

<!-- Generated from the schema: python -m pretrain.config.reference > docs/config.md -->

A command takes a YAML file or a shipped config's name, then any number of overrides:

    pretrain train run.yaml optimizer.lr=3e-4 'data.train=[a.txt, b.txt]' train.max_grad_norm=null

- `extends: NAME` starts from a shipped config, or from a file relative to this one. Mappings merge
  key by key, and a section set to `null` returns to its defaults.
- Setting one of a pair replaces an inherited other: `tokenizer.source` and `tokenizer.train`,
  `train.steps` and `train.epochs`, `schedule.warmup_steps` and `schedule.warmup_ratio`. Changing a
  section's `name` drops the inherited options that only the old one had.
- Other paths are relative to the working directory, and `~` is expanded.
- A key's type decides what its text means: `5e-4`, `1e6` and `1_000_000` are numbers, and `no` is a
  valid folder name.
- A config holds at most 1 MB, 16 levels, and 100,000 values or 16 MB once aliases are expanded.
"""
_TABLE_HEAD = ["", "| key | default | meaning |", "| --- | --- | --- |"]


def render_reference() -> str:
    lines = [INTRODUCTION, "## Top level", *_TABLE_HEAD]
    for key, field in Config.model_fields.items():
        if not sections_of(Config, key):
            lines.append(_row(key, field))
    for key in Config.model_fields:
        for section in sections_of(Config, key):
            title = f"`{key}`"
            if kinds_of(key):
                name = section.model_fields["name"].default
                title += f" with `name: {name}`" + " (the default)" * (name == DEFAULT_KINDS[key])
            summary = ["", section.__doc__] if section.__doc__ else []
            lines += ["", f"## {title}", *summary, *_TABLE_HEAD, *_rows(section, key)]
        if key == "data":
            own = {n: CorpusConfig.model_fields[n] for n in ("files", "weight")}
            lines += ["", "## `data.train.NAME`, `data.eval.NAME`", "", str(CorpusConfig.__doc__)]
            lines += [*_TABLE_HEAD, *(_row(name, field) for name, field in own.items())]
    return "\n".join(lines) + "\n"


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for key, field in section.model_fields.items():
        if field.description:
            yield _row(f"{prefix}.{key}", field)
        for inner in sections_of(section, key):
            yield from _rows(inner, f"{prefix}.{key}")


def _row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    literals = [
        t for t in (field.annotation, *get_args(field.annotation)) if get_origin(t) is Literal
    ]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    listed = f"One of {', '.join(choices)}. " if len(choices) > 1 else ""
    return f"| `{key}` | {default.replace(chr(34), '')} | {listed}{field.description} |"


if __name__ == "__main__":
    print(render_reference(), end="")
