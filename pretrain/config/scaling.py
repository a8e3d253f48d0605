"""The scaling rules of the recipe `encoder`: what follows from a model's size and a run's tokens.

They were fitted between 1M and 12M parameters, and their limits are the settings of ModernBERT and
Ettin. docs/encoder.md states each rule, and benchmarks/encoder_sweep.py varies them.
"""

import math
from typing import Any

LARGEST_VOCABULARY = 50_368
BATCH_FACTOR = 2.25
SMALLEST_BATCH = 2048  # In tokens. With fewer, the fixed costs of a step take much of its time.
SHORTEST_ROW, LONGEST_ROW = 128, 1024
SMALLEST_RAMP_START = 8192  # In tokens. A batch that is this small already gains nothing from one.
MODERNBERT_FIELDS = {"attention_bias": True, "classifier_activation": "linear"}


def vocabulary_size(parameters: int) -> int:
    """It is 4,096 at 1M parameters, and ModernBERT's at 150M."""
    return min(LARGEST_VOCABULARY, max(512, 64 * round(64 * math.sqrt(parameters / 1e6))))


def initializer_range(width: int) -> float:
    return _two_digits(0.5 / math.sqrt(width))


def batch_tokens(run_tokens: float) -> float:
    return max(SMALLEST_BATCH, BATCH_FACTOR * math.sqrt(run_tokens))


def tokens_in_steps(step_count: int) -> int:
    """The length of the run to which `batch_tokens` gives this many steps."""
    return max(SMALLEST_BATCH * step_count, round((BATCH_FACTOR * step_count) ** 2))


def row_length(run_tokens: float) -> int:
    """A batch has at least as many rows as a row has tokens, unless the rows are the shortest."""
    length: int = 2 ** math.floor(math.log2(batch_tokens(run_tokens)) / 2)
    return min(LONGEST_ROW, max(SHORTEST_ROW, length))


def batch_size(run_tokens: float, row_tokens: float) -> int | dict[str, float]:
    rows = _easily_divided(batch_tokens(run_tokens) / row_tokens)
    first = _easily_divided(max(rows / 8, SMALLEST_RAMP_START / row_tokens))
    return {"from": first, "to": rows, "ratio": 0.05} if first < rows else rows


def optimizer_settings(width: int, step_count: float, is_muon: bool) -> dict[str, Any]:
    """The gradient changes quickly in a short run, so the momentum must forget quickly too."""
    forgetting = min(0.2, max(0.05, 4 / math.sqrt(step_count)))
    return {
        "lr": _two_digits((0.011 if is_muon else 0.0055) * (128 / width) ** 1.25),
        "momentum": round(1 - forgetting, 2),
        "betas": [round(1 - 2 * forgetting, 2), 0.98],
    }


def warmup_ratio(step_count: float) -> float:
    return _two_digits(min(0.1, max(0.01, 100 / step_count)))


def mask_rates(tokens_per_parameter: float) -> dict[str, float]:
    """A short run needs many targets. By 1,000 tokens a parameter, these are Ettin's rates."""
    length = min(1, max(0, math.log10(tokens_per_parameter) / 3))
    return {"from": round(0.55 - 0.25 * length, 2), "to": round(0.3 - 0.15 * length, 2), "ratio": 1}


def _easily_divided(count: float) -> int:
    """The nearest of 2, 4, 6, 8, 12, 16, 24 and so on, which usual numbers of workers divide."""
    choices = [2, *(factor << power for power in range(20) for factor in (4, 6))]
    return min(choices, key=lambda choice: abs(math.log(choice / count)))


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
