"""Each objective's options. They stand apart from its code so that checking them needs no torch."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from pretrain.config.values import NonNegative, Number, Section, Share


class MaskingOptions(Section):
    name: str
    mask_prob: Share = Field(
        default=0.15,
        description="Share of a row's ordinary tokens to predict, rounded, and at least one.",
    )


class MlmOptions(MaskingOptions):
    """BERT's masked language model."""

    name: Literal["mlm"] = "mlm"


class RtdOptions(MaskingOptions):
    """ELECTRA's replaced token detection."""

    name: Literal["rtd"] = "rtd"
    mlm_weight: NonNegative = Field(default=1.0, description="Weight of the generator's loss.")
    rtd_weight: NonNegative = Field(default=50.0, description="Weight of the discriminator's loss.")
    generator_width: Annotated[Number, Field(gt=0, le=1)] = Field(
        default=0.25, description="A new generator's hidden size over the discriminator's."
    )


ObjectiveOptions = MlmOptions | RtdOptions
