"""The supported Python interface: the commands, and writing an objective or a loop.

See docs/python.md. The names that need torch are imported at their first use. The commands need
none of them, because they run in other processes.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from pretrain.cli.python_call import TrainResult, evaluate, export, finetune, plan, probe, train
from pretrain.config.values import Free, PerPhase
from pretrain.distributed.environment import join_group
from pretrain.distributed.group import Group
from pretrain.errors import DivergedError, InputError, PretrainError, SettingError, StoppedError
from pretrain.objectives.options import ObjectiveOptions as Options

if TYPE_CHECKING:
    from pretrain.data.examples.base import Rows
    from pretrain.models.encoder import hidden_states
    from pretrain.objectives.base import Batch, CoupledObjective, Objective, Outcome
    from pretrain.objectives.contrastive.objective import Contrastive
    from pretrain.objectives.mlm.objective import MaskedLanguageModel
    from pretrain.objectives.rtd.objective import ReplacedTokenDetection
    from pretrain.update.gathering import gather
    from pretrain.update.loss_scale import LossScale
    from pretrain.update.step import StepResult, Update

# The first of these modules that has a name supplies it.
_LAZY_MODULES = (
    *("update.gathering", "update.step", "models.encoder", "objectives.base"),
    *(f"objectives.{name}.objective" for name in ("mlm", "rtd", "contrastive")),
)

__all__ = [
    "Batch",
    "Contrastive",
    "CoupledObjective",
    "DivergedError",
    "Free",
    "Group",
    "InputError",
    "LossScale",
    "MaskedLanguageModel",
    "Objective",
    "Options",
    "Outcome",
    "PerPhase",
    "PretrainError",
    "ReplacedTokenDetection",
    "Rows",
    "SettingError",
    "StepResult",
    "StoppedError",
    "TrainResult",
    "Update",
    "evaluate",
    "export",
    "finetune",
    "gather",
    "hidden_states",
    "join_group",
    "plan",
    "probe",
    "train",
]


def __getattr__(name: str) -> object:
    for module in _LAZY_MODULES if name in __all__ else ():
        if value := getattr(import_module(f"pretrain.{module}"), name, None):
            return value
    raise AttributeError(f"module 'pretrain.api' has no attribute '{name}'")


__dir__ = __all__.copy
