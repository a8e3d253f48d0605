"""Finds the objective that the config names: a built-in one, or a user's `module:Class`.

For each name in `config.registry.OBJECTIVES`, this package has a module of that name that sets
`OBJECTIVE` to its subclass of `Objective`.
"""

import inspect
import os
import sys
from importlib import import_module
from typing import Any

from pretrain.config import registry
from pretrain.config.explain import check_options
from pretrain.config.objectives import CustomOptions
from pretrain.errors import SettingError, did_you_mean, first_line
from pretrain.objectives.base import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    name: import_module(f"pretrain.objectives.{name}.objective").OBJECTIVE
    for name in registry.OBJECTIVES
}


def find_objective(section: Any) -> tuple[type[Objective], Any]:
    """The class that the config's `objective` section names, and the options to give it."""
    name = section.name
    found = OBJECTIVES.get(name) or _import_objective(name)
    if isinstance(section, CustomOptions):
        return found, check_options(found.Options, section.model_extra, "objective", name)
    return found, section


def check_handles_layout(objective_class: type[Objective], layout: str) -> None:
    if layout == "packed" and not objective_class.handles_packed_rows:
        raise SettingError(
            "data.layout",
            f"{objective_class.__name__} might let the documents of a packed row attend to each "
            "other. Set this key to documents. Or run the model with pretrain.api.hidden_states, "
            "and set handles_packed_rows = True in that class.",
        )


def is_built_in(objective: Objective) -> bool:
    """A user's subclass is not built in, since it may rely on anything that stock models do."""
    return type(objective).__module__.startswith("pretrain.objectives.")


def _import_objective(name: str) -> type[Objective]:
    module_name, _, class_name = name.partition(":")
    if os.getcwd() not in sys.path:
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
