"""Bidirectional attention, using the best kernel for the device, the padding and the dropout."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.models.dropout import DropoutMask, draw_mask
from pretrain.models.layout import Layout, to_device

MAX_FLASH_HEAD_SIZE = 256
# On a CPU, one more call of attention costs about as much as this many query-key pairs, each
# counted once for every feature of every head.
CPU_CALL_COST = 500_000
SIGNIFICANT_BITS = 5


def choose_gpu_kernels() -> None:
    """Make torch use FlashAttention, or its memory-efficient kernel where there is a mask.

    On an H100 torch would prefer cuDNN, which takes up to a second to plan each new shape. Some of
    its kernels also round the dropout rate to a multiple of 1/16.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def has_variable_length_kernel(query: Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= MAX_FLASH_HEAD_SIZE
        and _has_flash_attention(query.device)
    )


@cache
def _has_flash_attention(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


class Attention:
    """Computes attention for every layer of one forward pass, so that each mask is built once."""

    def __init__(
        self, row_count: int, length: int, layout: Layout | None, attention_mask: Tensor | None
    ) -> None:
        """In a packed layout a token attends only to its span, and the mask is not needed."""
        self.row_count, self.length, self.layout = row_count, length, layout
        self.mask = attention_mask
        self.longest = length
        self.packed: Layout | None = None  # It is set if some row has more than one span.
        if layout and layout.is_packed:
            self.mask, self.longest = None, int(layout.span_lengths.max())
            self.packed = layout if len(layout.span_lengths) > row_count else None
        elif layout and not layout.has_padding:
            self.mask = None
        self._biases: dict[int | None, Tensor] = {}
        self._bounds: Tensor | None = None

    def __call__(
        self, projected: Tensor, scale: float, rate: float, window: int | None = None
    ) -> Tensor:
        """Map the queries, keys and values, [tokens, 3, heads, size], to [tokens, width].

        `rate` is the dropout rate. With a `window`, a token attends only to tokens at most that far
        from it.
        """
        window = None if window is None or window >= self.longest - 1 else window
        if projected.is_cpu and self.packed and _is_faster_span_by_span(self.packed, projected):
            return _span_by_span(self.packed, projected, scale, self._draw(projected, rate), window)
        needs_mask = window is not None or self.mask is not None or self.packed is not None
        has_gaps = self.mask is not None and not (self.layout and self.layout.pads_only_at_the_end)
        # The variable-length kernel has no dropout.
        if needs_mask and not (rate or has_gaps) and has_variable_length_kernel(projected):
            return self._variable_length(projected, scale, window)
        by_row = projected.unflatten(0, (self.row_count, self.length))
        query, key, value = (part.transpose(1, 2) for part in by_row.unbind(2))
        bias = self._bias(projected, window)
        if projected.is_cpu:
            output = _attend_on_cpu(query, key, value, bias, scale, self._draw(projected, rate))
        else:
            output = F.scaled_dot_product_attention(query, key, value, bias, rate, scale=scale)
        return output.transpose(1, 2).reshape(len(projected), -1)

    def _draw(self, projected: Tensor, rate: float) -> DropoutMask:
        """The mask always covers whole rows, so that the choice of kernel does not change it."""
        shape = (self.row_count, projected.shape[2], self.length, self.length)
        return draw_mask(shape, rate, projected.device)

    def _bias(self, like: Tensor, window: int | None) -> Tensor | None:
        """Return the additive mask: zero for a visible key, and very negative for any other."""
        if window not in self._biases:
            allowed = None if self.mask is None else self.mask.bool()[:, None, None, :]
            if self.packed:
                starts = self.packed.span_starts
                allowed = starts[:, None, :, None] == starts[:, None, None]
            if window is not None:
                positions = torch.arange(self.length, device=like.device)
                distances = (positions - positions[None, None, :, None]).abs()
                is_near = distances <= window
                # A padding token may have no real token in its window, so it attends to itself.
                allowed = is_near if allowed is None else (is_near & allowed) | (distances == 0)
            if allowed is None:
                return None
            low_score = torch.finfo(like.dtype).min / 2
            self._biases[window] = like.new_zeros(allowed.shape).masked_fill_(~allowed, low_score)
        return self._biases[window]

    def _variable_length(self, projected: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if self._bounds is None:
            self._bounds = to_device(torch.from_numpy(self._sequence_bounds()), projected.device)
        reach = -1 if window is None else window
        query, key, value = projected.unbind(1)
        sequences = (self._bounds, self._bounds, self.longest, self.longest)
        output = varlen_attn(query, key, value, *sequences, scale=scale, window_size=(reach, reach))
        assert isinstance(output, Tensor)
        return output.flatten(1)

    def _sequence_bounds(self) -> NDArray[np.int32]:
        """In a packed row, each span is a sequence. A padded row is always two sequences, its real
        tokens and its padding, which needs no mask and keeps the shapes fixed."""
        if self.packed:
            return self.packed.bounds.astype(np.int32)
        bounds = np.arange(self.row_count + 1) * self.length
        if self.layout and self.mask is not None:
            bounds = np.sort(np.append(bounds, bounds[:-1] + self.layout.marks.sum(axis=1)))
        return bounds.astype(np.int32)


class UnpaddedAttention(Attention):
    """Attention for layers that compute only the tokens at `self.tokens`, on a CPU.

    Everything else in a layer treats each token separately, so it needs no padding. A GPU keeps the
    padding, because it needs few distinct shapes.
    """

    def __init__(self, padded: Layout) -> None:
        layout = Layout(padded.marks, padded.device, is_packed=True)
        super().__init__(layout.row_count, layout.length, layout, None)
        # oneDNN compiles a kernel for each new shape, so padding rounds the count up by up to 1/16.
        is_chosen = layout.marks.flatten()
        count = int(is_chosen.sum())
        multiple = 1 << max(0, count.bit_length() - SIGNIFICANT_BITS)
        is_chosen[np.flatnonzero(~is_chosen)[: -count % multiple]] = True
        self.tokens = torch.from_numpy(np.flatnonzero(is_chosen))

    def __call__(
        self, projected: Tensor, scale: float, rate: float, window: int | None = None
    ) -> Tensor:
        padded = projected.new_zeros(self.row_count * self.length, *projected.shape[1:])
        padded.index_copy_(0, self.tokens, projected)
        return super().__call__(padded, scale, rate, window).index_select(0, self.tokens)


def _attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, mask: DropoutMask
) -> Tensor:
    if mask.kept is None:  # torch's fused CPU kernel has no dropout.
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    scores = (query * scale) @ key.mT
    weights = (scores if bias is None else scores.add_(bias)).softmax(dim=-1)
    return ((weights * mask.kept) @ value).mul_(mask.scale)  # The output is the smaller tensor.


def _is_faster_span_by_span(layout: Layout, projected: Tensor) -> bool:
    """The answer depends only on the batch, so it is the same on any worker."""
    lengths, (heads, size) = layout.span_lengths[~layout.is_padding], projected.shape[2:]
    masked_pairs = layout.row_count * layout.length**2 - int((lengths**2).sum())
    return bool(masked_pairs * heads * size > CPU_CALL_COST * len(lengths))


def _span_by_span(
    layout: Layout, projected: Tensor, scale: float, mask: DropoutMask, window: int | None
) -> Tensor:
    """Unlike a mask over whole rows, this computes nothing between two spans, or for padding."""
    lengths, bias = layout.span_lengths.tolist(), None
    if window is not None:
        columns = torch.arange(max(lengths))
        is_far = (columns - columns[:, None]).abs() > window
        bias = projected.new_zeros(is_far.shape).masked_fill_(is_far, -torch.inf)
    outputs = []
    for number, tokens in enumerate(projected.split(lengths)):
        query, key, value = (part.transpose(0, 1)[None] for part in tokens.unbind(1))
        output = value  # The output of padding means nothing.
        if not layout.is_padding[number]:
            (row, start), length = divmod(layout.bounds[number], layout.length), lengths[number]
            span = slice(start, start + length)
            kept = None if mask.kept is None else mask.kept[row, :, span, span]
            span_bias = None if bias is None else bias[:length, :length]
            output = _attend_on_cpu(query, key, value, span_bias, scale, mask._replace(kept=kept))
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).flatten(1)
