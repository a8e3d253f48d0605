"""The config keys of `mlm` and `clm`."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from pretrain.config.values import NonNegative, PerPhase, Positive, PositiveRatio, Ratio, Section
from pretrain.errors import SettingError
from pretrain.objectives.options import MaskingOptions

INTERCHANGEABLE = ("mlm", "clm")  # A phase can change `objective.name` among these.


class MaskRate(Section):
    mask_prob: PositiveRatio
    share: PositiveRatio  # Of the rows in each batch.
    weight: Positive | None = None  # Of its loss term. The default is `share`.

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.keys() - {"weight"} != {"mask_prob", "share"}:
            raise ValueError(
                "each entry has the keys mask_prob, share and perhaps weight. Write it as "
                "{mask_prob: 0.5, share: 0.2}."
            )
        return given


class MlmOptions(MaskingOptions):
    """BERT's masked language model."""

    name: PerPhase[str] = "mlm"
    mask_mix: Annotated[list[MaskRate], Field(min_length=2, max_length=16)] | None = None
    """[Several mask rates](models.md#a-mix-of-mask-rates) with a head each, instead of `mask_prob`,
    such as `[{mask_prob: 0.05, share: 0.8}, {mask_prob: 0.5, share: 0.2}]`. An entry may have a
    `weight` for its loss, which is by default its share of the rows."""
    sentence_task: Literal["nsp", "sop"] | None = None
    """Add next-sentence prediction or sentence-order prediction. Both need `data.segments: 2`."""
    sentence_weight: NonNegative = 1.0
    """The weight of the sentence task's loss."""
    mask_token_ratio: Ratio = 0.8
    """This fraction of the chosen tokens is replaced by `[MASK]`."""
    random_token_ratio: Ratio = 0.1
    """This fraction is replaced by a random token. The other chosen tokens stay as they are."""

    structural_keys = ("sentence_task", "mask_mix")

    @model_validator(mode="before")
    @classmethod
    def _take_first_rate(cls, given: Any) -> Any:
        """The first rate stands in for `mask_prob`, which is the default for held-out text."""
        match given:
            case {"mask_mix": [{"mask_prob": first}, *_]}:
                return {"mask_prob": first} | given
        return given

    @model_validator(mode="after")
    def _check_mix(self) -> "MlmOptions":
        if not self.mask_mix:
            return self
        if round(total := sum(rate.share for rate in self.mask_mix), 2) != 1:
            raise SettingError(
                "objective.mask_mix", f"its shares add up to {total:g}. Make them add up to 1."
            )
        if self.mask_prob != self.mask_mix[0].mask_prob:
            raise SettingError(
                "objective.mask_prob",
                "objective.mask_mix sets the mask rates too. Remove one of the two keys.",
            )
        return self

    def mix_terms(self) -> dict[str, MaskRate]:
        """The rates of `mask_mix` by their loss terms: `mlm`, `mlm_2` and so on."""
        rates = enumerate(self.mask_mix or (), 1)
        return {f"mlm_{number}" if number > 1 else "mlm": rate for number, rate in rates}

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
        names = config.objective_names()
        for key, name in list(names.items())[1:]:
            if not {name, config.objective.name} <= set(INTERCHANGEABLE):
                raise SettingError(
                    key,
                    "a phase can change the objective only between mlm and clm, which train the "
                    f"same weights. Remove this key, and train {name} in a new run that has this "
                    "run's export as its model.init_from.",
                )
        if self.mask_mix:
            _check_mix_fits(config)
        if not self.sentence_task:
            return
        if self.mask_mix or "clm" in names.values():
            other = "objective.mask_mix" if self.mask_mix else "clm"
            raise SettingError(
                "objective.sentence_task", f"it does not work with {other}. Set this key to null."
            )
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


class ClmOptions(MlmOptions):
    """[Next-token prediction](models.md#clm). The keys apply to any phase with `name: mlm`."""

    name: PerPhase[str] = "clm"


def _check_mix_fits(config: Any) -> None:
    if set(config.objective_names().values()) == {"clm"}:
        raise SettingError(
            "objective.mask_mix",
            "clm masks nothing. Set this key to null, or add a phase with objective: {name: mlm}.",
        )
    for number, phase in enumerate(config.phases):
        if "mask_prob" in phase.changes("objective"):
            raise SettingError(
                f"phases.{number}.objective.mask_prob",
                "objective.mask_mix sets the rates of the whole run. Remove one of the two keys.",
            )
