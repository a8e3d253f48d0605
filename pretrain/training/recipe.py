"""Gives each key that a config leaves open the value that the scaling rules derive for it.

A checkpoint stores those values like any others, so a resume has nothing left to derive.
"""

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from pretrain.config import scaling
from pretrain.config.keys import flatten
from pretrain.config.schema import Config
from pretrain.config.values import Section, final_value
from pretrain.errors import SettingError
from pretrain.objectives.mlm.options import INTERCHANGEABLE


def check_new_model(config: Config) -> None:
    """Commands that only score a model may put it in the place of the config's, but not a run."""
    for key in ("scaling_rules", "model.size", "model.neighbor_init"):
        if config.model.init_from and config.value_of(key):
            raise SettingError(
                "model.init_from",
                f"{key} is for a new model. Remove one of the two keys. To continue a trained "
                "model, extend domain-adaptation.",
            )


def with_vocabulary_size(config: Config) -> Config:
    if not config.scaling_rules:
        return config
    if not (size := config.model.size):
        raise SettingError(
            "model.size",
            "the scaling rules need the number of parameters. Set this key, as in model: "
            "{size: 12M}, or let pretrain plan choose it.",
        )
    return _filled(config, {"tokenizer.train.vocab_size": scaling.vocabulary_size(size)})


def with_model_settings(config: Config, shape: dict[str, Any]) -> Config:
    """`shape` has the user's fields, and the sizes that make up `model.size`."""
    if not config.scaling_rules:
        return config.with_values({"model.config": shape})
    is_modernbert = config.model.architecture == "modernbert"
    fields: dict[str, Any] = dict(scaling.MODERNBERT_FIELDS) if is_modernbert else {}
    fields |= {"initializer_range": scaling.initializer_range(shape["hidden_size"])} | shape
    has_biases = is_modernbert and fields["attention_bias"]
    return _filled(
        config.with_values({"model.config": fields}), {"model.neighbor_init": has_biases}
    )


def run_tokens(config: Config, corpus_tokens: Callable[[], int]) -> float | None:
    """If steps of a given batch are the length, their rows count as full."""
    train = config.train
    if train.epochs:
        return train.epochs * corpus_tokens()
    if (steps := train.steps and (config.schedule.total_steps or train.steps)) is None:
        return train.tokens
    if "batch_size" in train.model_fields_set:
        return steps * final_value(train.batch_size) * config.data.max_length
    return scaling.tokens_in_steps(steps)


def with_row_length(config: Config, tokens: float, longest: int) -> Config:
    return _filled(config, {"data.max_length": min(longest, scaling.row_length(tokens))})


def with_training_settings(config: Config, tokens: float, row_tokens: float, width: int) -> Config:
    config = _filled(config, {"train.batch_size": scaling.batch_size(tokens, row_tokens)})
    schedule, step_tokens = config.schedule, final_value(config.train.batch_size) * row_tokens
    steps = schedule.total_steps or config.train.steps or max(1, tokens / step_tokens)
    if steps == 1:  # The only step must not be spent on a causal start.
        config = config.without_objective_phases()
    settings = scaling.optimizer_settings(width, steps, config.optimizer.name == "muon")
    values = {f"optimizer.{key}": value for key, value in settings.items()}
    if schedule.warmup_steps is None and schedule.warmup_tokens is None:
        values["schedule.warmup_ratio"] = scaling.warmup_ratio(steps)
    if config.objective.name in INTERCHANGEABLE:  # Such high rates do not suit a discriminator.
        values["objective.mask_prob"] = scaling.mask_rates(tokens / (config.model.size or 1))
    return _filled(config, values)


def differences(given: Config, derived: Config) -> dict[str, Any]:
    """The keys that only `derived` sets, with values that could be given as overrides."""
    before, after = (
        flatten(each.model_dump(mode="json", exclude_unset=True)) for each in (given, derived)
    )
    found: dict[str, Any] = {}
    for key in (key for key in after if key not in before):
        parent, _, name = key.rpartition(".")
        if f"{parent}.from" in after:  # A ramp is given whole.
            found.setdefault(parent, {})[name] = after[key]
        else:
            found[key] = after[key]
    return found


def _filled(config: Config, values: dict[str, Any]) -> Config:
    """A key is left alone if it is set, or if this config has no such key."""
    for key, value in values.items():
        parent, _, name = key.rpartition(".")
        section: Section | None = config.value_of(parent)
        field = section and type(section).model_fields.get(name)
        if section and field and name not in section.model_fields_set:
            checked = TypeAdapter(field.rebuild_annotation()).validate_python(value)
            config = config.with_values({key: checked})
    return config
