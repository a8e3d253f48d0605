"""Each objective's options. They stand apart from its code so that checking them needs no torch."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from pretrain.config.values import (
    Count,
    HubNameOrPath,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    guess_types,
)

CUSTOM = "module:Class"
_Fraction = Annotated[Number, Field(gt=0, le=1)]


class MaskingOptions(Section):
    name: str = ""
    mask_prob: Share = Field(
        default=0.15,
        description="Share of a row's ordinary tokens to predict, rounded, and at least one.",
    )
    masking: Literal["token", "word", "span"] = Field(
        default="token", description="Choose single tokens, whole words, or runs of whole words."
    )
    max_span_words: Count = Field(default=10, description="The longest run, for `span`.")


class MlmOptions(MaskingOptions):
    """BERT's masked language model."""

    name: Literal["mlm"] = "mlm"
    sentence_task: Literal["nsp", "sop"] | None = Field(
        default=None,
        description="Add next-sentence or sentence-order prediction. Needs `data.segments: 2`.",
    )
    sentence_weight: NonNegative = Field(default=1.0, description="Weight of that term.")


class RtdOptions(MaskingOptions):
    """ELECTRA's replaced token detection."""

    name: Literal["rtd"] = "rtd"
    mlm_weight: NonNegative = Field(default=1.0, description="Weight of the generator's loss.")
    rtd_weight: NonNegative = Field(default=50.0, description="Weight of the discriminator's loss.")
    generator_width: _Fraction = Field(
        default=0.25, description="A new generator's hidden size over the discriminator's."
    )
    generator_depth: _Fraction = Field(default=1.0, description="Likewise for its layers.")
    generator_init_from: HubNameOrPath | None = Field(
        default=None, description="Hub name or folder of a generator to continue from."
    )
    temperature: Positive = Field(default=1.0, description="Divides the logits before sampling.")
    disallow_correct: bool = Field(default=False, description="Never sample the original token.")
    embeddings: Literal["tied", "untied", "disentangled"] = Field(
        default="tied",
        description="`disentangled`: the discriminator adds its own tables to the generator's, "
        "and sends those no gradient.",
    )


class ContrastiveOptions(Section):
    """InfoNCE on cosine similarity, with the whole global batch as negatives."""

    name: Literal["contrastive"] = "contrastive"
    pairs: Literal["auto", "records", "spans", "dropout"] = Field(
        default="auto",
        description="`records`: from files of pairs. `spans`: neighbours in a document. "
        "`dropout`: one text twice. `auto`: `records` if there are such, else `spans`.",
    )
    temperature: Positive = Field(default=0.05, description="Divides the similarities.")
    learn_temperature: bool = Field(default=False, description="Train it, from that value.")
    pooling: Literal["mean", "cls"] = Field(
        default="mean", description="Average all real tokens, or take the first."
    )
    symmetric: bool = Field(
        default=False, description="Also rank each positive against all anchors, and average."
    )


class CustomOptions(Section):
    """Your own objective. Its other keys are those of its `Options`: see [the API](api.md)."""

    model_config = ConfigDict(extra="allow")
    name: str = CUSTOM

    @model_validator(mode="before")
    @classmethod
    def _read_scalars(cls, values: Any) -> Any:
        return guess_types(values)


def kind_name(name: object) -> str:
    return CUSTOM if ":" in str(name) else str(name)


def _kind_of(value: Any) -> str:
    return kind_name(
        value.get("name") if isinstance(value, dict) else getattr(value, "name", "mlm")
    )


ObjectiveOptions = Annotated[
    Annotated[MlmOptions, Tag("mlm")]
    | Annotated[RtdOptions, Tag("rtd")]
    | Annotated[ContrastiveOptions, Tag("contrastive")]
    | Annotated[CustomOptions, Tag(CUSTOM)],
    Discriminator(_kind_of),
]
