"""Prints docs/config.md: python -m pretrain.config.reference > docs/config.md"""

import inspect
import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from pretrain.config.corpora import CorpusConfig, ReadingOptions
from pretrain.config.keys import kinds_of, sections_of
from pretrain.config.probes import PROBE_KINDS, ProbeBase
from pretrain.config.schema import DEFAULT_KINDS, PHASE_SCHEMA, Config
from pretrain.config.values import Mark, Ramp, Section

INTRODUCTION = """\
# Config reference

<!-- Generated from the schema: python -m pretrain.config.reference > docs/config.md -->

A command takes a YAML file or a shipped config's name, then any number of overrides:

    pretrain train run.yaml optimizer.lr=3e-4 'data.train=[a.txt, b.txt]' train.max_grad_norm=null

- `extends: NAME` starts from a shipped config, or from a file whose path is relative to this file.
  Mappings are merged key by key, and a section that is set to `null` returns to its defaults.
- Some keys are alternatives, and setting one removes the other if that was inherited:
  `tokenizer.source` and `tokenizer.train`, and the ways to give the length of the run, the warm-up,
  the decay or a ramp.
- A list replaces the inherited one. To change one phase, number it from 0, as in
  `phases.0.optimizer.lr=1e-4`. The next free number adds a phase, and `null` removes one. A
  recipe's phases that name an objective are kept after yours, unless your list is empty or names
  an objective, or you change `objective.name`.
- Changing `objective.name` or `optimizer.name` drops the inherited keys that the new choice lacks.
  A custom objective inherits none.
- All other paths are relative to the working directory. `~`, `$NAME` and `${NAME}` are expanded,
  unless something exists under the literal name. An unset variable or a URL is refused.
- A key's type decides what its text means: `5e-4`, `1e6` and `1_000_000` are numbers, and `no` is a
  valid folder name. A whole number may end in `k`, `M`, `B` or `T`, as in `1.5M`.
- A config can have at most 1 MB and 16 levels of nesting. With its YAML aliases expanded, it can
  have at most 100,000 values and 16 MB.

The column *changes* says when a key can get another value. A *fixed* key never can. A
[phase](training.md#phases-and-ramps) can change a *per phase* key from its first step on. A
[resume](runs.md#resuming) can change a *free* key, as long as the tokens and the steps already
taken stay the same.
"""
_TABLE_HEAD = ["", "| key | default | changes | meaning |", "| --- | --- | --- | --- |"]


def render_reference() -> str:
    fields = Config.model_fields
    lines = [INTRODUCTION, "## Top level", *_TABLE_HEAD]
    lines += [_row(key, field, Mark()) for key, field in fields.items() if field.description]
    for key, field in fields.items():
        for title, prefix, section, left_out in _tables_of(key):
            summary = ["", inspect.cleandoc(section.__doc__)] if section.__doc__ else []
            rows = _rows(section, prefix, Mark.of(field) or Mark(), left_out)
            lines += ["", f"## {title}", *summary, *_TABLE_HEAD, *rows]
    lines += ["", "## A ramp", "", str(Ramp.__doc__), *_TABLE_HEAD, *_rows(Ramp, "RAMP", Mark())]
    return "\n".join(lines) + "\n"


def _tables_of(key: str) -> Iterator[tuple[str, str, type[Section], type[Section]]]:
    """For each table: its title, its keys' prefix, its class, and a class of keys to leave out."""
    for name, kind in kinds_of(key).items():
        note = " (the default)" * (name == DEFAULT_KINDS[key])
        yield f"`{key}` with `name: {name}`{note}", key, kind, Section
    for section in () if kinds_of(key) else sections_of(Config, key):
        yield f"`{key}`", key, section, Section
    if key == "data":
        yield "`data.train.NAME`, `data.eval.NAME`", "NAME", CorpusConfig, ReadingOptions
    if key == "phases":
        yield "`phases`", "phases.N", PHASE_SCHEMA, Section
    if key == "probes":
        yield "`probes.NAME`", "probes.NAME", ProbeBase, Section
        for name, kind in PROBE_KINDS.items():
            yield f"`probes.NAME` with `kind: {name}`", "probes.NAME", kind, ProbeBase


def _rows(
    section: type[Section], prefix: str, mark: Mark, left_out: type[Section] = Section
) -> Iterator[str]:
    for key, field in section.model_fields.items():
        if field.description and key not in left_out.model_fields:
            yield _row(f"{prefix}.{key}", field, mark)
        for inner in sections_of(section, key):
            yield from _rows(inner, f"{prefix}.{key}", Mark.of(field) or mark)


def _row(key: str, field: FieldInfo, mark_of_section: Mark) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    literals = [
        t for t in (field.annotation, *get_args(field.annotation)) if get_origin(t) is Literal
    ]
    choices = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    listed = f"One of {', '.join(choices)}. " if len(choices) > 1 else ""
    mark = Mark.of(field) or mark_of_section
    description = " ".join(str(field.description).split())
    return f"| `{key}` | {default.replace(chr(34), '')} | {mark} | {listed}{description} |"


if __name__ == "__main__":
    print(render_reference(), end="")
