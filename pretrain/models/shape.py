"""Chooses the layers, the width and the feed-forward size that give a model `model.size`."""

import math
from typing import Any

from pretrain.errors import SettingError
from pretrain.models.architectures.registry import ARCHITECTURES
from pretrain.models.config import HEAD_SIZE, head_count, new_config, parameter_count

# ModernBERT and Ettin have a width of 35 to 38 for each layer at most sizes, and 27 at one.
WIDTH_PER_LAYER, LEAST_WIDTH_PER_LAYER = 36, 24
WIDTHS = (*range(32, 96, 16), *range(96, 256, 32), *range(256, 512, 64), *range(512, 8193, 128))
MOST_LAYERS = 128
MOST_EMBEDDINGS = 0.85  # Of all parameters. The layers need the rest.
TOLERANCE = 0.05
_SHAPE = ("hidden_size", "num_hidden_layers", "intermediate_size")


def fields_for_size(
    size: int, architecture: str, given: dict[str, Any], vocabulary: Any
) -> dict[str, Any]:
    """The `given` fields hold, and the others make up the size as well as they can."""
    token_count = given.get("vocab_size", vocabulary.size)
    ratio = ARCHITECTURES[architecture].intermediate_ratio
    width = given.get("hidden_size") or _best_width(size, token_count, ratio, given)
    # A narrow model has heads of half the size, so that it has several.
    head_size = HEAD_SIZE if width >= 256 else HEAD_SIZE // 2
    heads = {"num_attention_heads": head_count(width, head_size)}

    def count(layer_count: int, inner: int) -> int:
        # A field that lists the layers would contradict another number of them.
        fields = {name: value for name, value in given.items() if not isinstance(value, list)}
        shape = dict(zip(_SHAPE, (width, layer_count, inner), strict=True))
        return parameter_count(new_config(architecture, heads | fields | shape, vocabulary))

    # The count grows evenly with the layers, and with the feed-forward size.
    inner = given.get("intermediate_size", round(ratio * width))
    one = count(1, inner)
    per_layer, per_unit = count(2, inner) - one, count(1, inner + 1) - one
    can_widen = per_unit and "intermediate_size" not in given
    most = max(8, round(width / LEAST_WIDTH_PER_LAYER)) if can_widen else MOST_LAYERS
    fitting = max(1, min(most, 1 + round((size - one) / (per_layer or 1))))
    layer_count = given.get("num_hidden_layers", fitting)
    total = one + (layer_count - 1) * per_layer
    if can_widen:
        step = 64 if width >= 384 else 16 if width >= 96 else 4
        wanted = inner + (size - total) / (layer_count * per_unit)
        rounded = step * max(1, round(wanted / step))
        inner, total = rounded, total + (rounded - inner) * layer_count * per_unit
    is_unfit = abs(total / size - 1) > TOLERANCE or token_count * width > MOST_EMBEDDINGS * size
    if is_unfit and not given.keys() & _SHAPE:
        raise SettingError(
            "model.size",
            f"a {architecture} with {token_count:,} tokens has no usable shape within 5% of "
            f"{size:,} parameters. Raise the size, use a smaller vocabulary, or set "
            "model.config.hidden_size.",
        )
    return dict(zip(_SHAPE, (width, layer_count, inner), strict=True)) | heads | given


def _best_width(size: int, token_count: int, ratio: float, given: dict[str, Any]) -> int:
    def misfit(width: int) -> tuple[bool, float]:
        """A layer has 4 squares of its width for attention, and about 4.5 or 8 for the rest."""
        layer_count = given.get("num_hidden_layers", max(1, width / WIDTH_PER_LAYER))
        estimate = token_count * width + layer_count * (4 + min(3 * ratio, 8)) * width**2
        return token_count * width > MOST_EMBEDDINGS * size, abs(math.log(estimate / size))

    divisible = [
        width for width in WIDTHS if width % (2 * given.get("num_attention_heads", 1)) == 0
    ]
    return int(min(divisible or WIDTHS, key=misfit))
