"""The config keys of `distill_mlm` and `distill_embeddings`."""

from typing import Any, Literal

from pydantic import model_validator

from pretrain.config.values import HubNameOrPath, NonNegative, Positive
from pretrain.errors import SettingError
from pretrain.objectives.contrastive.options import ContrastiveOptions
from pretrain.objectives.mlm.options import MlmOptions
from pretrain.objectives.options import ObjectiveOptions, PoolingMode, Prompts


class DistillMlmOptions(MlmOptions):
    """[Learn a teacher's predictions](small-models.md#distil-a-masked-language-model) of masked
    tokens. The loss is `distill_weight * temperature^2 * KL + mlm_weight * cross-entropy`."""

    name: str = "distill_mlm"
    teacher: HubNameOrPath
    """The hub name or the folder of a masked language model that has all of the student's tokens.
    It is the default of `tokenizer.source` for a new student."""
    temperature: Positive = 2.0
    """The logits of both models are divided by this before they are compared."""
    distill_weight: NonNegative = 5.0
    """The weight of the divergence from the teacher's predictions."""
    mlm_weight: NonNegative = 2.0
    """The weight of the cross-entropy of the true tokens."""
    distill_rates: Literal["lowest", "all"] = "lowest"
    """With `mask_mix`, the rates whose rows the teacher reads."""

    specific_keys = ("teacher", "temperature", "mlm_weight", "distill_weight")
    needs_default_tokenizer = True

    def default_tokenizer(self) -> str:
        return self.teacher

    def for_probes(self) -> ObjectiveOptions:
        return MlmOptions()

    @model_validator(mode="after")
    def _check_terms(self) -> "DistillMlmOptions":
        if not (self.distill_weight or self.mlm_weight):
            raise SettingError(
                "objective.distill_weight", "it and objective.mlm_weight are 0. Raise one of them."
            )
        if self.sentence_task:
            raise SettingError(
                "objective.sentence_task", "distill_mlm has no sentence task. Set this key to null."
            )
        return self

    def distilled_terms(self) -> list[str]:
        """The terms of the cross-entropy whose tokens the teacher predicts too."""
        mix = self.mix_terms()
        if mix and self.distill_rates == "lowest":
            return [min(mix, key=lambda term: mix[term].mask_prob)]
        return list(mix) or ["mlm"]


class DistillEmbeddingsOptions(ObjectiveOptions):
    """[Learn a teacher's embedding](small-models.md#distil-an-embedding-model) of each line or
    record of plain text."""

    name: str = "distill_embeddings"
    teacher: HubNameOrPath
    """The hub name or the folder of an embedding model, with any tokenizer and any width. It is the
    default of `tokenizer.source` for a new student."""
    distance: Literal["l2", "cosine"] = "l2"
    """The loss of a text is the Euclidean distance between its two embeddings, or 1 minus their
    cosine."""
    pooling: PoolingMode | None = None
    """By default, both models pool as the teacher's sentence-transformers files say, and else by
    `mean`. If you set this key, only the teacher's transformer is used."""
    prompts: Prompts | None = None
    """The prompts of queries and of documents, for both models. The default is the teacher's."""
    dropout: bool | None = None
    """Whether the student trains with its dropout. By default it does only if `model.config` sets a
    rate. The export keeps the rates either way."""

    keys_from_model = (
        *("objective.prompts", "objective.dropout"),
        *("data.max_length", "data.layout", "data.document"),
    )
    structural_keys = ("pooling",)
    specific_keys = ("teacher",)

    def default_tokenizer(self) -> str:
        return self.teacher

    def for_probes(self) -> ObjectiveOptions:
        return ContrastiveOptions(pooling=self.pooling, prompts=self.prompts, distill_weight=0)

    def check_config(self, config: Any) -> None:
        data, needed = config.data, {"layout": "lines", "segments": 1, "short_sequence_prob": 0}
        for key, value in needed.items():
            if key in data.model_fields_set and getattr(data, key) != value:
                raise SettingError(
                    f"data.{key}",
                    f"the teacher embeds each line or record whole. Set this key to {value}.",
                )
