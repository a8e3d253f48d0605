"""Chooses the layers, the width and the feed-forward size that give a model `model.size`."""

import math
from functools import partial
from typing import Any

from pretrain.errors import SettingError
from pretrain.models.architectures.registry import ARCHITECTURES
from pretrain.models.config import HEAD_SIZE, new_config, parameter_count

WIDTH_PER_LAYER = 36  # ModernBERT and Ettin have 35 to 38 at most of their sizes.
WIDTHS = (*range(32, 256, 32), *range(256, 512, 64), *range(512, 8193, 128))
TOLERANCE = 0.05
_SHAPE = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads")


def fields_for_size(
    size: int, architecture: str, given: dict[str, Any], vocabulary: Any
) -> dict[str, Any]:
    """The `given` fields hold, and the others make up the size as well as they can."""
    table_rows = given.get("vocab_size", vocabulary.size)
    ratio = ARCHITECTURES[architecture].intermediate_ratio

    def count(width: int, layer_count: int, inner: int) -> int:
        shape = dict(zip(_SHAPE, (width, layer_count, inner, _head_count(width)), strict=True))
        # Any fields that list the layers would contradict another number of them.
        fields = {name: value for name, value in given.items() if not isinstance(value, list)}
        return parameter_count(new_config(architecture, fields | shape, vocabulary))

    def misfit(width: int) -> float:
        """A layer has 4 squares of its width for attention, and about 4.5 or 8 for the rest."""
        layer_count = given.get("num_hidden_layers", max(1, width / WIDTH_PER_LAYER))
        estimate = table_rows * width + layer_count * (4 + min(3 * ratio, 8)) * width**2
        return abs(math.log(estimate / size)) + (table_rows * width > 0.9 * size)

    widths = [n for n in WIDTHS if n % given.get("num_attention_heads", 1) == 0] or WIDTHS
    width = given.get("hidden_size") or min(widths, key=misfit)
    inner = given.get("intermediate_size", round(ratio * width))
    # The count grows evenly with the layers, and with the feed-forward size.
    count_of = partial(count, width)
    one = count_of(1, inner)
    per_layer, per_unit = count_of(2, inner) - one, count_of(1, inner + 1) - one
    layer_count = given.get("num_hidden_layers", max(1, 1 + round((size - one) / (per_layer or 1))))
    total = one + (layer_count - 1) * per_layer
    if per_unit and "intermediate_size" not in given:
        step = 64 if width >= 384 else 16
        change = (
            max(step, step * round((inner + (size - total) / (layer_count * per_unit)) / step))
            - inner
        )
        inner, total = inner + change, total + change * layer_count * per_unit
    if abs(total / size - 1) > TOLERANCE and not given.keys() & _SHAPE[:3]:
        raise SettingError(
            "model.size",
            f"no {architecture} with {table_rows:,} tokens was found within 5% of {size:,} "
            f"parameters, and the nearest has {total:,}. Raise the size, use a smaller vocabulary, "
            "or set model.config.hidden_size.",
        )
    return dict(zip(_SHAPE, (width, layer_count, inner, _head_count(width)), strict=True)) | given


def _head_count(width: int) -> int:
    """A narrow model has heads of half the size, so that it has several."""
    return max(1, width // (HEAD_SIZE if width >= 256 else HEAD_SIZE // 2))
