"""The architectures, optimizers and objectives that a config can name.

To add one, add its name here and write the module of that name in `optim/` or `objectives/`. An
architecture needs a module in `models/architectures/` only for a fast path.

An optimizer or objective is listed with the class of its config keys, so that a config can be
checked without importing torch. One that is a single file declares its keys there as a class
`Options`, and is listed with `CustomOptimizerOptions`, or for an objective with None.
"""

from pretrain.config import optimizers
from pretrain.config.values import Section
from pretrain.errors import did_you_mean
from pretrain.objectives.contrastive.options import ContrastiveOptions
from pretrain.objectives.distillation.options import DistillEmbeddingsOptions, DistillMlmOptions
from pretrain.objectives.mlm.options import ClmOptions, MlmOptions
from pretrain.objectives.options import ClassificationOptions, RegressionOptions, TaggingOptions
from pretrain.objectives.rtd.options import RtdOptions

ARCHITECTURES = (
    *("albert", "bart", "bert", "big_bird", "camembert", "data2vec-text", "deberta", "deberta-v2"),
    *("distilbert", "electra", "ernie", "esm", "esmc", "eurobert", "flaubert", "gte", "ibert"),
    *("jina_embeddings_v3", "layoutlm", "longformer", "luke", "mbart", "megatron-bert"),
    *("mobilebert", "modernbert", "mpnet", "mvp", "neomme", "nomic_bert", "rembert", "roberta"),
    *("roberta-prelayernorm", "roc_bert", "roformer", "squeezebert", "tapas", "ultrabert", "xlm"),
    *("xlm-roberta", "xlm-roberta-xl", "xmod"),
)
# This stands for the type of a model that runs custom code.
OWN_CODE = "custom"

_READS_PADDING = "so its outputs depend on the other rows of the micro-batch"
_READS_IMAGES = "it joins a text encoder and a vision encoder, and these objectives have no images"
# transformers' other masked language models, each with the reason that it cannot be trained.
REFUSED_ARCHITECTURES = {
    "convbert": f"its convolutions read the padding, {_READS_PADDING}",
    "fnet": f"its Fourier transform mixes the padding into every token, {_READS_PADDING}",
    "funnel": f"its pooling of neighbouring tokens depends on the padding, {_READS_PADDING}",
    "modernvbert": _READS_IMAGES,
    "mra": "its attention needs a downloaded CUDA kernel, and returns zeros without it",
    "nystromformer": f"its convolution and its landmarks read the padding, {_READS_PADDING}",
    "perceiver": "its encoder has a fixed number of latent states, and no state for each token",
    "reformer": "its layers draw their own dropout seeds at random, so no step can be repeated",
    "ultravbert": _READS_IMAGES,
    "yoso": f"its attention does not mask the padding, {_READS_PADDING}",
}

OPTIMIZERS: dict[str, type[Section]] = {
    "adamw": optimizers.AdamWConfig,
    "lamb": optimizers.LambConfig,
    "sgd": optimizers.SgdConfig,
    "muon": optimizers.MuonConfig,
    "stable_adamw": optimizers.StableAdamWConfig,
}

# Each name stands for a `module:Class`, which is imported in the same way as a user's.
OBJECTIVES: dict[str, tuple[type[Section] | None, str]] = {
    "mlm": (MlmOptions, "pretrain.objectives.mlm.objective:MaskedLanguageModel"),
    "clm": (ClmOptions, "pretrain.objectives.mlm.objective:MaskedLanguageModel"),
    "rtd": (RtdOptions, "pretrain.objectives.rtd.objective:ReplacedTokenDetection"),
    "contrastive": (ContrastiveOptions, "pretrain.objectives.contrastive.objective:Contrastive"),
    "distill_mlm": (DistillMlmOptions, "pretrain.objectives.distillation.masked:DistillMlm"),
    "distill_embeddings": (
        DistillEmbeddingsOptions,
        "pretrain.objectives.distillation.embeddings:DistillEmbeddings",
    ),
    "classification": (ClassificationOptions, "pretrain.objectives.classification:Classification"),
    "regression": (RegressionOptions, "pretrain.objectives.regression:Regression"),
    "tagging": (TaggingOptions, "pretrain.objectives.tagging:Tagging"),
}


def why_unsupported(model_type: str) -> str:
    """The cause and the remedy, for a model type that is not in `ARCHITECTURES`."""
    if reason := REFUSED_ARCHITECTURES.get(model_type):
        cause = f"{model_type} models cannot be trained exactly: {reason}."
    else:
        hint = did_you_mean(model_type, ARCHITECTURES)
        cause = f"'{model_type}' is not a type of masked language model that can be trained.{hint}"
    return f"{cause} Use one of: {', '.join(ARCHITECTURES)}."
