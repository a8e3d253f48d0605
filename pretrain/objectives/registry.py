"""The objectives, by the name that the config gives them: one of ours, or `module:Class`."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from typing import Any

from pydantic import ValidationError

from pretrain.config.objectives import CustomOptions
from pretrain.errors import SettingError, did_you_mean, first_line
from pretrain.objectives.base import Objective
from pretrain.objectives.contrastive import Contrastive
from pretrain.objectives.mlm import MaskedLanguageModel
from pretrain.objectives.rtd import ReplacedTokenDetection

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLanguageModel,
    "rtd": ReplacedTokenDetection,
    "contrastive": Contrastive,
}


def find_objective(section: Any) -> tuple[type[Objective], Any]:
    """The class that the config's `objective` section names, and the options to give it."""
    if not isinstance(section, CustomOptions):
        return OBJECTIVES[section.name], section
    objective_class = _import_objective(section.name)
    try:
        return objective_class, objective_class.Options.model_validate(section.model_extra)
    except ValidationError as error:
        finding = error.errors()[0]
        key, known = ".".join(map(str, finding["loc"])), list(objective_class.Options.model_fields)
        problem = f"{finding['msg']}."
        if finding["type"] == "extra_forbidden":
            hint = did_you_mean(key, known) or f" Its options are {known}."
            problem = f"{section.name} has no such option.{hint}"
        raise SettingError(f"objective.{key}".rstrip("."), problem) from error


def is_built_in(objective: Objective) -> bool:
    """Not even a subclass: its code may rely on anything that the stock models do."""
    return type(objective) in (MaskedLanguageModel, ReplacedTokenDetection, Contrastive)


def _import_objective(name: str) -> type[Objective]:
    module_name, _, class_name = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that it can hide no installed package.
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise SettingError(
            "objective.name",
            f"cannot import '{module_name}' ({first_line(error)}). Name a module, without .py, "
            "that is in the working directory or on PYTHONPATH.",
        ) from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise SettingError(
            "objective.name",
            f"{module_name} has no subclass of pretrain.api.Objective named '{class_name}'."
            + did_you_mean(class_name, set(vars(module)) - {class_name}),
        )
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise SettingError("objective.name", f"{name} lacks these methods: {missing}. Add them.")
    return found
