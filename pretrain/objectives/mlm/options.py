"""The config keys of `mlm`."""

from typing import Any, Literal

from pydantic import model_validator

from pretrain.config.values import NonNegative, Ratio
from pretrain.errors import SettingError
from pretrain.objectives.options import MaskingOptions


class MlmOptions(MaskingOptions):
    """BERT's masked language model."""

    name: str = "mlm"
    sentence_task: Literal["nsp", "sop"] | None = None
    """Add next-sentence prediction or sentence-order prediction. Both need `data.segments: 2`."""
    sentence_weight: NonNegative = 1.0
    """The weight of the sentence task's loss."""
    mask_token_ratio: Ratio = 0.8
    """This fraction of the chosen tokens is replaced by `[MASK]`."""
    random_token_ratio: Ratio = 0.1
    """This fraction is replaced by a random token. The other chosen tokens stay as they are."""

    structural_keys = ("sentence_task",)

    @model_validator(mode="after")
    def _check_ratios(self) -> "MlmOptions":
        if round(total := self.mask_token_ratio + self.random_token_ratio, 9) > 1:
            raise SettingError(
                "objective.mask_token_ratio",
                f"this and objective.random_token_ratio add up to {total:g}. Lower one of them, so "
                "that the sum is at most 1.",
            )
        return self

    def check_config(self, config: Any) -> None:
        if not self.sentence_task:
            return
        if config.data.layout == "packed":
            raise SettingError(
                "objective.sentence_task",
                "in a packed row, each document is one segment and is never cut short. Set "
                "objective.sentence_task=null data.segments=1 data.short_sequence_prob=0, or set "
                "data.layout to documents.",
            )
        if config.data.segments != 2 or config.data.layout == "blocks":
            raise SettingError(
                "objective.sentence_task",
                "this task needs two segments of one document. Set data.segments to 2, and "
                "data.layout to documents.",
            )
        if config.model.trust_code_from:
            raise SettingError(
                "model.trust_code_from",
                "a model with custom code has no known head for a sentence task. Set "
                "objective.sentence_task to null.",
            )
