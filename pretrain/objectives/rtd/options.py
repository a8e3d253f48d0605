"""The config keys of `rtd`."""

from typing import Any, Literal

from pretrain.config.values import HubNameOrPath, NonNegative, Positive, PositiveRatio, Ratio
from pretrain.errors import SettingError
from pretrain.objectives.options import MaskingOptions


class RtdOptions(MaskingOptions):
    """Replaced token detection, as in ELECTRA and DeBERTa-v3."""

    name: str = "rtd"
    mask_token_ratio: Ratio = 0.85
    """This fraction of the chosen tokens is replaced by `[MASK]` in the generator's input. The
    other chosen tokens stay as they are."""
    mlm_weight: NonNegative = 1.0
    """The weight of the generator's loss."""
    rtd_weight: NonNegative = 50.0
    """The weight of the discriminator's loss."""
    generator_width: PositiveRatio = 0.25
    """The hidden size of a new generator, as a fraction of the discriminator's. For a model other
    than `electra`, the default is 1."""
    generator_depth: PositiveRatio = 1.0
    """The number of layers of a new generator, as a fraction of the discriminator's. For a model
    other than `electra`, the default is 0.5."""
    generator_init_from: HubNameOrPath | None = None
    """The Hugging Face Hub name or the folder of a trained generator to start from."""
    temperature: Positive = 1.0
    """The generator's logits are divided by this before a replacement is sampled."""
    disallow_correct: bool = False
    """Never sample the original token as its own replacement."""
    embeddings: Literal["tied", "untied", "disentangled"] = "tied"
    """Whether the two networks use the same embeddings. With `disentangled`, the discriminator adds
    its own tables to the generator's, and its loss does not train the generator's. For a model
    other than `electra`, the default is `disentangled`, or `untied` if `generator_width` is below
    1. With a trained generator, the default is `tied` only if both have the same embeddings."""

    keys_from_model = (
        "objective.generator_width",
        "objective.generator_depth",
        "objective.embeddings",
    )
    structural_keys = ("embeddings",)
    specific_keys = ("temperature", "mask_token_ratio")

    def check_config(self, config: Any) -> None:
        if not (self.mlm_weight or self.rtd_weight):
            raise SettingError(
                "objective.rtd_weight", "both loss weights are zero. Raise one of them."
            )
        if config.model.trust_code_from:
            raise SettingError(
                "model.trust_code_from",
                "a model with custom code has no known head for rtd. Use the objective mlm or "
                "contrastive.",
            )
