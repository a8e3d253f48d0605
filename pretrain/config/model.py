"""The keys that say which model is trained."""

from __future__ import annotations

from typing import Annotated

from pydantic import Discriminator, Field, Tag, model_validator

from pretrain.config import registry
from pretrain.config.phases import TransformersFields
from pretrain.config.values import (
    Count,
    CountOrZero,
    HubNameOrPath,
    Integer,
    Section,
    Text,
)
from pretrain.errors import SettingError

CountOrList = Annotated[
    Annotated[Count, Tag("<count>")] | Annotated[list[CountOrZero], Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<count>"),
]


class ModelConfig(Section):
    architecture: Text | None = None
    """The transformers [model type](models.md). The default is the type of
    `model.init_from`. Without that, it is `electra` for the `rtd` objective and `bert` for the
    others. Set it for an old model whose `config.json` names no `model_type`."""
    size: Annotated[Integer, Field(ge=10**4, le=10**11)] | None = None
    """A new model's number of parameters, such as `12M`. Its layers, width and feed-forward size
    are [chosen](encoder.md#the-rules) to come within 5% of it, unless `model.config` sets them."""
    neighbor_init: bool = False
    """Start the first layers of a new ModernBERT
    [looking at each token's neighbors](encoder.md#why-it-learns-sooner). This needs
    `model.config.attention_bias`."""
    init_from: HubNameOrPath | None = None
    """The Hugging Face Hub name or the folder of a model to start from. It supplies the weights,
    the architecture, its config and the default tokenizer. The optimizer and schedule are new.
    A hub name may end in a branch, tag or commit, as in `NAME@REVISION`."""
    keep_layers: CountOrList | None = None
    """[Keep only this many layers](small-models.md#drop-layers) of `model.init_from`, evenly
    spaced from its first to its last. A list such as `[0, 2, 5]` names them, counting from 0."""
    trim_vocabulary: bool = False
    """[Keep only the tokens](small-models.md#trim-the-vocabulary) of `model.init_from` that
    `data.train` needs. Other text is then cut into shorter tokens."""
    new_vocabulary: bool = False
    """Keep the layers of `model.init_from` under the
    [other vocabulary](adapting.md#replace-the-vocabulary) that `tokenizer` gives. Shared tokens
    keep their embeddings, and the others start from their pieces."""
    accept_differences: bool = False
    """Go on although a trained model [cannot be used as it was
    saved](adapting.md#continue-a-model). Missing weights of the encoder start at random, and
    whatever cannot be used is left out. This also applies to a generator or a teacher."""
    trust_code_from: HubNameOrPath | None = None
    """For a [model with custom code](models.md#custom-code): the place whose Python files may
    run, as `NAME@COMMIT` or a folder. They can do anything that you can."""
    config: TransformersFields = Field(default={})
    """Fields of the transformers config, under their names there. `null` removes an inherited
    field. The vocabulary size and the special token ids default to the tokenizer's. In a new model,
    `hidden_size` also sets the defaults of `num_attention_heads` (one head for every 64) and
    `intermediate_size` (4 times `hidden_size`, or 1.5 times in `modernbert`). These three names and
    `num_hidden_layers` work in [every model type](models.md)."""

    @model_validator(mode="after")
    def _check_type(self) -> ModelConfig:
        if self.trust_code_from and not self.init_from:
            raise SettingError(
                "model.trust_code_from",
                "this key needs the weights and the config of a model. Set model.init_from too.",
            )
        if self.trust_code_from and self.architecture not in (None, registry.OWN_CODE):
            raise SettingError(
                "model.architecture",
                "the code in model.trust_code_from defines the model. Set this key to null.",
            )
        layers = self.keep_layers
        if isinstance(layers, list) and (not layers or layers != sorted(set(layers))):
            raise SettingError(
                "model.keep_layers",
                f"it is {layers}. List at least one layer, each once and in rising order.",
            )
        for key in ("new_vocabulary", "keep_layers", "trim_vocabulary"):
            if getattr(self, key) and not self.init_from:
                raise SettingError(
                    f"model.{key}",
                    "there is no trained model whose layers it could keep. Set model.init_from, or "
                    "remove this key.",
                )
        if not self.trust_code_from and self.architecture not in (None, *registry.ARCHITECTURES):
            cause = registry.why_unsupported(str(self.architecture))
            raise SettingError("model.architecture", cause)
        return self
