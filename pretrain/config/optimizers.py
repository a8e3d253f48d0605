"""The config keys of each optimizer. They live here so that checking them does not import torch."""

from typing import Self

from pydantic import model_validator

from pretrain.config.values import (
    Count,
    Decay,
    Free,
    NonNegative,
    OpenSection,
    PerPhase,
    Positive,
    Section,
)
from pretrain.errors import SettingError


class AverageRecord(Section):
    """What an average holds: a moving average, or the mean of evenly spaced steps."""

    ema_decay: float | None = None
    first_step: int = 0
    last_step: int = 0
    count: int = 0

    def __str__(self) -> str:
        if self.ema_decay is not None:
            return f"the moving average of the weights with a decay of {self.ema_decay}"
        if self.count == 1:
            return f"the weights of step {self.last_step}"
        return (
            f"the mean of the weights of {self.count} evenly spaced steps from {self.first_step} "
            f"to {self.last_step}"
        )


class AveragingConfig(Section):
    ema_decay: Decay | None = None
    """Keep an exponential moving average, which decays by this factor in every step."""
    last: Count | None = None
    """Take the mean of this many sets of weights. The last one is that of the run's last step."""
    every: Count | None = None
    """The steps between two of the `last` sets of weights. The default is 1."""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if self.ema_decay is None and self.last is None:
            raise SettingError(
                "optimizer.averaging", "it needs ema_decay or last. Set one, or set this to null."
            )
        if self.ema_decay is not None and (self.last or self.every):
            key = "last" if self.last else "every"
            raise SettingError(
                f"optimizer.averaging.{key}",
                "it cannot be combined with ema_decay, which averages every step. Set one of the "
                "two to null.",
            )
        return self

    def sampled_steps(self, step_count: int) -> range:
        """The steps whose weights are in the average at the end of the run."""
        if self.last is None:
            return range(1, step_count + 1)
        return range(step_count, 0, -(self.every or 1))[: self.last][::-1]

    def record(self, step_count: int, step: int) -> AverageRecord | None:
        """What the average holds after `step`, or None if it is empty."""
        steps = self.sampled_steps(step_count)
        if not (taken := range(steps.start, step + 1, steps.step)):
            return None
        if self.ema_decay is not None:
            return AverageRecord(ema_decay=self.ema_decay)
        return AverageRecord(first_step=taken[0], last_step=taken[-1], count=len(taken))

    def is_exported(self, step_count: int, step: int) -> bool:
        """A moving average is ready after any step, and a mean only at the end of the run."""
        return step > 0 and (self.last is None or step == step_count)


class OptimizerBase(Section):
    name: str
    lr: PerPhase[NonNegative] = 5e-4
    """The peak learning rate. With `model.init_from`, the default
    [suits that model's size](adapting.md#continue-a-model) instead. `distill_embeddings` has
    [its own](small-models.md#distil-an-embedding-model)."""
    averaging: Free[AveragingConfig | None] = None
    """Export an [average of the weights](training.md#averaging-the-weights) in place of the last
    ones. Training itself does not change."""


class MomentOptions(OptimizerBase):
    weight_decay: NonNegative = 0.01
    """The decoupled weight decay. It is not applied to biases and normalization layers."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """The decay rates of the first and second moments."""
    eps: Positive = 1e-6
    """This is added to the square root of the second moment."""


class AdamOptions(MomentOptions):
    bias_correction: bool = True
    """Correct the bias of the moments. Google's BERT and ELECTRA, and GluonNLP, did not."""


class AdamWConfig(AdamOptions):
    """Adam with decoupled weight decay."""

    name: str = "adamw"


class LambConfig(AdamOptions):
    """LAMB scales AdamW's step to the norm of each matrix. Other parameters take AdamW's step. A
    matrix that starts at or near zero takes steps as if its entries were at least 0.02 in size."""

    name: str = "lamb"


class StableAdamWConfig(MomentOptions):
    """StableAdamW is AdamW with a lower learning rate for any tensor whose gradient is larger than
    its second moment expects. See [Optimizers](training.md#stableadamw)."""

    name: str = "stable_adamw"


class MuonConfig(MomentOptions):
    """Muon orthogonalizes the step of each matrix in the encoder's layers. All other parameters
    take AdamW's step, with `betas` and `eps`. See [Optimizers](training.md#muon)."""

    name: str = "muon"
    momentum: Decay = 0.95
    """The factor of Muon's Nesterov momentum."""
    includes_head: bool = False
    """Muon also takes the square matrix in the model's head, which comes before the logits."""
    adamw_lr_ratio: NonNegative = 1.0
    """The parameters that AdamW takes have this multiple of the learning rate."""


class SgdConfig(OptimizerBase):
    """Stochastic gradient descent."""

    name: str = "sgd"
    weight_decay: NonNegative = 0.0
    """The weight decay. It is not applied to biases and normalization layers."""
    momentum: Decay = 0.0
    """The factor of heavy-ball momentum."""


class CustomOptimizerOptions(OptimizerBase, OpenSection):
    """The other keys of this optimizer are the fields of the class `Options` in its module."""
