"""The defaults of `execution` that follow from the model, the batch and the run's length.

They depend on the config and on whether the device is a GPU, and never on the workers, the free
memory or a timing. A checkpoint stores them, so a resume keeps them.
"""

import math
from typing import Any

import torch

from pretrain.config import registry
from pretrain.config.schema import Config, ExecutionConfig
from pretrain.config.values import final_value
from pretrain.models.architectures.registry import architecture_of

# A token's activations take about as much memory as this many of its logits, per layer and feature.
LOGITS_PER_FEATURE = 20
BASE_FEATURES = 12 * 768 + 30522 / LOGITS_PER_FEATURE
# The tokens of a micro-batch for BERT-base, and the most for any smaller model. A GPU needs enough
# work to hide the launches, and takes about 7 GB for it. A CPU is fastest within its caches.
GPU_TOKENS, CPU_TOKENS = (16384, 32768), (2048, 4096)
SHORT_ROW_FACTOR = 4  # A GPU does not get it, because the longest rows must fit its memory.
LOCAL_MICRO_BATCH_SIZE = 16
# In a run of this many FLOPs, a gain of a few percent repays the minute that compiling takes.
GPU_FLOPS_TO_COMPILE, CPU_FLOPS_TO_COMPILE = 1e17, 5e14


def has_gpus(execution: ExecutionConfig) -> bool:
    return execution.device != "cpu" and torch.cuda.device_count() > 0


def with_micro_batch_tokens(config: Config, model_config: Any, has_pairs: bool) -> Config:
    execution = config.execution
    if execution.micro_batch_size != "auto" or execution.micro_batch_tokens:
        return config
    if config.train.loss_normalization == "local":  # The size then changes what is learned.
        return config.with_values({"execution.micro_batch_size": LOCAL_MICRO_BATCH_SIZE})
    tokens = micro_batch_tokens(config, model_config, has_pairs)
    if not has_gpus(execution):  # Two micro-batches cost one worker little, and occupy two.
        half = math.ceil(final_value(config.train.batch_size) / 2)
        tokens = min(tokens, half * config.data.max_length)
    return config.with_values({"execution.micro_batch_tokens": tokens})


def micro_batch_tokens(config: Config, model_config: Any, has_pairs: bool = False) -> int:
    execution, (layer_count, width) = config.execution, model_shape(model_config)
    features = layer_count * width + getattr(model_config, "vocab_size", 0) / LOGITS_PER_FEATURE
    for_base, most = GPU_TOKENS if has_gpus(execution) else CPU_TOKENS
    tokens = min(most, 2 ** round(math.log2(for_base * BASE_FEATURES / features)))
    if not has_gpus(execution) and (has_pairs or config.data.layout == "lines"):
        tokens *= SHORT_ROW_FACTOR  # Most rows are far shorter than the longest.
    return max(1, int(tokens))


def repays_compiling(config: Config, model_config: Any, token_count: float) -> bool:
    """Custom objectives and transformers' own layers may do what the compiler cannot follow."""
    if config.objective.name not in registry.OBJECTIVES or not architecture_of(model_config).layers:
        return False
    layer_count, width = model_shape(model_config)
    flops = 6 * 12 * layer_count * width**2 * token_count
    if has_gpus(config.execution):
        return flops >= GPU_FLOPS_TO_COMPILE
    # In fp32, compiled code would not use models/linear.py, which gains more on AMD processors.
    return flops >= CPU_FLOPS_TO_COMPILE and config.execution.precision in ("auto", "bf16")


def model_shape(model_config: Any) -> tuple[int, int]:
    """A model with custom code may have other names for these, and counts as BERT-base then."""
    return getattr(model_config, "num_hidden_layers", 12), getattr(model_config, "hidden_size", 768)
