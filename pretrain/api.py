"""The supported Python interface: training a config, and writing an objective or a loop.

See docs/python.md.
"""

from pretrain.cli.python_call import TrainResult, train
from pretrain.config.values import Free, PerPhase
from pretrain.data.examples.base import Rows
from pretrain.distributed.environment import join_group
from pretrain.distributed.group import Group
from pretrain.errors import DivergedError, InputError, PretrainError, SettingError, StoppedError
from pretrain.models.encoder import hidden_states
from pretrain.objectives.base import Batch, CoupledObjective, Objective, Outcome
from pretrain.objectives.contrastive.objective import Contrastive
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.objectives.options import ObjectiveOptions as Options
from pretrain.objectives.rtd.objective import ReplacedTokenDetection
from pretrain.update.gathering import gather
from pretrain.update.loss_scale import LossScale
from pretrain.update.step import StepResult, Update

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
    "gather",
    "hidden_states",
    "join_group",
    "train",
]
