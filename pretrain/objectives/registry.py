"""The objectives, by the name that the config gives them."""

from __future__ import annotations

from pretrain.objectives.base import Objective
from pretrain.objectives.mlm import MaskedLanguageModel
from pretrain.objectives.rtd import ReplacedTokenDetection

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLanguageModel,
    "rtd": ReplacedTokenDetection,
}
