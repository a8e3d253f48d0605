"""A phase, which changes some keys from a given step on. The marks decide which keys it has."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AfterValidator, Field, create_model, model_serializer, model_validator

from pretrain.config.values import (
    Count,
    CountOrZero,
    ForeignFields,
    Integer,
    Mark,
    OpenSection,
    Ratio,
    Section,
    per_phase_fields,
)
from pretrain.errors import SettingError

START_KEYS = ("start_step", "start_ratio", "start_tokens")
_MODEL_FIELDS = ("rope_parameters", "max_position_embeddings")


class _Changes(Section):
    """A key that is left out keeps the value that it had before the phase."""

    @model_serializer(mode="wrap")
    def _leave_out_unset(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value not in (None, {})}


class _OpenChanges(_Changes, OpenSection):
    """A custom objective's keys are known only once its class has been imported."""


class Phase(_Changes):
    """A list. Each [phase](training.md#phases-and-ramps) has a start, and any keys that are marked
    *per phase*, in the same sections as in the config. They hold from its start on."""

    start_step: Count | None = None
    """The phase's first step. Steps count from 1."""
    start_ratio: Ratio | None = None
    """The share of the run that comes before the phase, instead."""
    start_tokens: CountOrZero | None = None
    """The number of tokens that come before the phase, instead."""
    skip_batches: Annotated[Integer, Field(ge=0, le=10**9)] | None = None
    """Leave out this many batches of examples at the start of the phase. No step is left out."""

    @model_validator(mode="after")
    def _check_start(self) -> "Phase":
        if sum(getattr(self, key) is not None for key in START_KEYS) != 1:
            raise ValueError(
                "a phase needs exactly one of start_step, start_ratio and start_tokens. Give one, "
                "as in {start_step: 801, optimizer: {lr: 1e-4}}."
            )
        return self

    def changes(self, section: str) -> dict[str, Any]:
        """The keys of that section of the config which this phase sets."""
        return {key: value for key, value in getattr(self, section, ()) if value not in (None, {})}

    def starting_at(self, step: int) -> "Phase":
        return self.model_copy(update=dict.fromkeys(START_KEYS) | {"start_step": step})

    @contextmanager
    def naming_errors(self, number: int) -> Iterator[None]:
        """A `SettingError` names the phase's key if the phase sets it, and else the config's."""
        try:
            yield
        except SettingError as error:
            section, key, *_ = f"{error.key}.".split(".")
            if key in self.changes(section):
                raise SettingError(f"phases.{number}.{error.key}", error.problem) from error
            problem = f"with the settings of phases.{number}, {error.problem}"
            raise SettingError(error.key, problem) from error


def phase_schema(sections: Mapping[str, Iterable[type[Section]]]) -> type[Phase]:
    """`Phase` with the per-phase keys of these sections. A section may have several classes."""
    parts: dict[str, Any] = {}
    for name, classes in sections.items():
        keys: dict[str, Any] = {}
        for key, field in (item for each in classes for item in per_phase_fields(each).items()):
            kind = (Mark.of(field) or Mark()).phase_type or field.rebuild_annotation()
            keys[key] = (kind | None, Field(default=None))
        base = _OpenChanges if name == "objective" else _Changes
        changes = create_model(f"{name.title()}Changes", __base__=base, **keys)
        parts[name] = (changes, changes())
    return create_model("Phase", __base__=Phase, __doc__=Phase.__doc__, **parts)


def _check_model_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if others := [name for name in fields if name not in _MODEL_FIELDS]:
        raise ValueError(
            f"a phase cannot change {others[0]}. It can change max_position_embeddings, and RoPE "
            "as in rope_parameters: {full_attention: {rope_theta: 160000}}."
        )
    return fields


def merged_fields(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The fields of a model's config after `changes`. Mappings are merged key by key."""
    merged = dict(fields)
    for name, value in changes.items():
        are_mappings = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = merged_fields(fields[name], value) if are_mappings else value
    return merged


TransformersFields = Annotated[
    ForeignFields,
    Mark(
        is_per_phase=True,
        phase_type=Annotated[ForeignFields, AfterValidator(_check_model_fields)],
        combine=merged_fields,
    ),
]
