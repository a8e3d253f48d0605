"""Imports the objective that a config names. A built-in name stands for a `module:Class` too."""

import inspect
import os
import sys
from importlib import import_module
from typing import Any

from pretrain.config import registry
from pretrain.config.explain import check_options
from pretrain.errors import SettingError, did_you_mean, first_line
from pretrain.objectives.base import Objective
from pretrain.objectives.options import CustomOptions, ObjectiveOptions


def find_objective(section: ObjectiveOptions) -> tuple[type[Objective], Any]:
    """The class that the config's `objective` section names, and the options to give it."""
    name = section.name
    found = _import_objective(registry.OBJECTIVES[name][1] if name in registry.OBJECTIVES else name)
    if isinstance(section, CustomOptions):
        return found, check_options(found.Options, section.model_extra, "objective", name)
    return found, section


def _import_objective(name: str) -> type[Objective]:
    module_name, _, class_name = name.partition(":")
    if os.getcwd() not in sys.path and not module_name.startswith("pretrain."):
        sys.path.append(os.getcwd())  # It goes last, so it cannot shadow an installed package.
    try:
        module = import_module(module_name)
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
