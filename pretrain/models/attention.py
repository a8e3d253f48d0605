"""Attention within each sequence of a batch, and the order of tokens that it needs.

The layers see a batch as one list of tokens, without its padding. FlashAttention takes that list as
it is. Every other kernel needs rectangles, so sequences of similar lengths are placed side by side
and padded to one length. Either way, time and memory follow the sequences and the window, and not
the rows. The order depends only on the batch, so it is the same on any worker.
"""

from collections.abc import Iterator
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.models.dropout import draw_mask
from pretrain.models.layout import Layout, round_count

MAX_FLASH_HEAD_SIZE = 256
# One more call of attention takes about as long as this many multiplications of a forward pass.
CPU_CALL_COST, GPU_CALL_COST = 2.5e7, 3e10
MIN_BLOCK_LENGTH = 32
MAX_STORED_KEYS = 1024  # With more keys than this, a query's attention weights are not stored.
# A CPU takes longer to build a bf16 kernel for a new shape than for this many float32 products.
SMALL_PRODUCT = 1 << 24

Heads = tuple[Tensor, Tensor, Tensor]  # Queries, keys and values, each [tokens, heads, head size].


class RelativePositions(NamedTuple):
    """Terms of the attention scores that depend on the distance from one token to another.

    Each table is [heads, distances, size], for the distances from -longest to longest - 1.
    """

    bias: Tensor | None = None  # From the query to the key. Its size is 1.
    keys: Tensor | None = None  # From the query to the key. It is multiplied by the query.
    queries: Tensor | None = None  # From the key to the query. It is multiplied by the key.


def choose_gpu_kernels() -> None:
    """Make torch use FlashAttention, or its memory-efficient kernel where there is a mask.

    On an H100 torch would prefer cuDNN, which takes up to a second to plan each new shape. Some of
    its kernels also round the dropout rate to a multiple of 1/16.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype in (torch.float16, torch.bfloat16)
        and head_size % 8 == 0
        and head_size <= MAX_FLASH_HEAD_SIZE
        and _supports_flash_attention(device)
    )


@cache
def _supports_flash_attention(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


class Attention:
    """Serves every layer of one forward pass, so that each mask is built once."""

    def __init__(
        self, layout: Layout, width: int, uses_flash: bool, is_causal: bool = False
    ) -> None:
        """With `is_causal`, no token attends to a later one."""
        self.layout, self.uses_flash, self.is_causal = layout, uses_flash, is_causal
        starts, lengths = layout.sequences()
        self.longest = int(lengths.max())
        self.groups: list[_Group] = []
        padded = lengths
        if not uses_flash:
            order = np.argsort(-lengths, kind="stable")
            starts, lengths = starts[order], lengths[order]
            self.groups = list(_group(lengths, width, layout, is_causal))
            padded = np.concatenate([[group.length] * group.count for group in self.groups])
        # A few more tokens at the end round the count. Like padding, they affect no other token.
        count = int(padded.sum())
        self.spare_count = max(0, min(round_count(count), layout.marks.size) - count)
        self._bounds = np.append(0, np.cumsum(padded))
        columns = np.arange(count) - np.repeat(self._bounds[:-1], padded)
        ends = np.repeat(lengths, padded)
        self._real = np.flatnonzero(columns < ends)
        self._columns = np.pad(columns, (0, self.spare_count))
        # This is where each token comes from in the flattened batch. Padding repeats a real token.
        sources = np.repeat(starts, padded) + columns % ends
        self._sources = np.append(sources, sources[: self.spare_count])
        self._keeps_order = np.array_equal(self._sources, np.arange(layout.marks.size))

    def arrange(self, flattened: Tensor) -> Tensor:
        """Pick the tokens that the layers compute, in their order, from the flattened batch."""
        if self._keeps_order:
            return flattened
        return flattened.index_select(0, self.layout.upload(self._sources))

    def find(self, positions: Tensor | None) -> Tensor | None:
        """Where these positions of the flattened batch are among the arranged tokens.

        None stands for all of them, in order. Padding is found at the real token before it.
        """
        if self._keeps_order:
            return positions
        places, before = np.zeros((2, self.layout.marks.size), np.int64)
        real = self._sources[self._real]
        places[real], before[real] = self._real, real
        found = self.layout.upload(places[np.maximum.accumulate(before)])
        return found if positions is None else found.index_select(0, positions)

    @cached_property
    def columns(self) -> Tensor:
        """Each arranged token's position in its sequence."""
        return self.layout.upload(self._columns)

    def __call__(
        self,
        heads: Heads,
        scale: float,
        rate: float,
        window: int | None = None,
        relative: RelativePositions | None = None,
    ) -> Tensor:
        """Return [tokens, width]. `rate` is the dropout rate. With a `window`, a token attends only
        to tokens at most that far from it."""
        if self.uses_flash:
            return self._flash_attention(heads, scale, rate, window).flatten(1)
        sizes = [group.count * group.length for group in self.groups]
        if sizes == [len(heads[0])]:
            return self.groups[0].attend(heads, scale, rate, window, relative)
        *parts, spare = zip(*(x.split([*sizes, self.spare_count]) for x in heads), strict=True)
        outputs = [
            group.attend(part, scale, rate, window, relative)
            for group, part in zip(self.groups, parts, strict=True)
        ]
        return torch.cat([*outputs, spare[2].flatten(1)])

    def _flash_attention(
        self, heads: Heads, scale: float, rate: float, window: int | None
    ) -> Tensor:
        # torch's public `varlen_attn` has no dropout, and from 2.14 on it may choose cuDNN, which
        # plans again for each new batch and is not deterministic.
        output: Tensor = torch.ops.aten._flash_attention_forward(
            *heads,
            *(self._flash_bounds, self._flash_bounds, self.longest, self.longest),
            dropout_p=rate,
            is_causal=self.is_causal,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window,
            window_size_right=0 if self.is_causal and window else window,
        )[0]
        return output

    @cached_property
    def _flash_bounds(self) -> Tensor:
        """The spare tokens form sequences too, or their output would be left uninitialized."""
        end = len(self._sources)
        spare_starts = np.arange(self._bounds[-1], end, self.longest)
        bounds = np.concatenate([self._bounds[:-1], spare_starts, [end]])
        return self.layout.upload(bounds.astype(np.int32))


def _group(
    lengths: NDArray[np.int64], width: int, layout: Layout, is_causal: bool
) -> Iterator["_Group"]:
    """Cut the falling lengths into groups whose padding costs less than another call would."""
    # In bf16 a CPU builds a kernel for each shape, and keeps only the last 1,024.
    rounded = np.minimum([round_count(n, parts=8) for n in lengths.tolist()], lengths[0])
    costs = (rounded * width * (12 * width + 2 * rounded)).tolist()  # Of one layer.
    limit, first, waste = CPU_CALL_COST if layout.device.type == "cpu" else GPU_CALL_COST, 0, 0
    for number, cost in enumerate(costs):
        waste += costs[first] - cost
        if waste > limit:
            yield _Group(lengths[first:number], int(rounded[first]), layout, is_causal)
            first, waste = number, 0
    yield _Group(lengths[first:], int(rounded[first]), layout, is_causal)


class _Group:
    """Sequences of falling lengths, which are all padded to `length`."""

    def __init__(
        self, lengths: NDArray[np.int64], length: int, layout: Layout, is_causal: bool
    ) -> None:
        self.lengths, self.layout, self.is_causal = lengths, layout, is_causal
        self.count, self.length = len(lengths), length
        self._masks: dict[int | None, Tensor | None] = {}

    def attend(
        self,
        heads: tuple[Tensor, ...],
        scale: float,
        rate: float,
        window: int | None,
        relative: RelativePositions | None,
    ) -> Tensor:
        query, key, value = (x.unflatten(0, (self.count, self.length)) for x in heads)
        # With a window, each block of queries needs only its own keys and a margin on either side.
        block, margin = max(window or 0, MIN_BLOCK_LENGTH), window or 0
        if window is None or self.length <= block + 2 * margin:
            block, margin = self.length, 0
        else:
            query = _blocks(query, block, 0)
            key, value = _blocks(key, block, margin), _blocks(value, block, margin)
        if window not in self._masks:
            self._masks[window] = self._mask(query, window, block, margin)
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        mask = self._masks[window]
        output = _attend(
            query, key, value, mask, scale, rate, relative, self.is_causal and mask is None
        )
        rows = output.transpose(1, 2).reshape(self.count, -1, heads[0][0].numel())
        return (rows[:, : self.length] if margin else rows).flatten(0, 1)

    def _mask(self, like: Tensor, window: int | None, block: int, margin: int) -> Tensor | None:
        """Zero for a visible key, and very negative for any other: [blocks, 1, queries, keys]."""
        window = None if window is None or window >= self.length - 1 else window
        # Padding comes last, so causal attention hides it from the real tokens without a mask.
        if window is None and (self.is_causal or self.lengths[-1] == self.length):
            return None
        starts = torch.arange(0, self.length, block, device=like.device)[:, None, None]
        keys = starts + torch.arange(-margin, block + margin, device=like.device)
        visible = (keys >= 0) & (keys < self.layout.upload(self.lengths)[:, None, None, None])
        if window is not None:
            offsets = keys - starts - torch.arange(block, device=like.device)[:, None]
            is_near = (offsets >= -window) & (offsets <= (0 if self.is_causal else window))
            # A padding token may have no real token in its window, so it attends to itself.
            visible = (visible & is_near) | (offsets == 0)
        mask = like.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(like.dtype).min / 2)
        return mask.flatten(0, 1)[:, None]


def _blocks(rows: Tensor, block: int, margin: int) -> Tensor:
    """Cut [rows, length, heads, size] into rows of `block` tokens and a margin on either side."""
    padded = F.pad(rows, (0, 0, 0, 0, margin, margin + -rows.shape[1] % block))
    return padded.unfold(1, block + 2 * margin, block).movedim(4, 2).flatten(0, 1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    rate: float,
    relative: RelativePositions | None,
    is_causal: bool,
) -> Tensor:
    """The first three are [rows, heads, length, size], and so is the result. `is_causal` takes the
    place of a mask."""
    # torch's fused CPU kernel has no dropout and no gradient for a bias. In bf16 it saves memory,
    # but takes two to seven times as long as the separate operators.
    is_slow = query.dtype == torch.bfloat16 and key.shape[2] <= MAX_STORED_KEYS
    if not (relative or (query.is_cpu and (rate or is_slow))):
        return F.scaled_dot_product_attention(
            query, key, value, mask, rate, is_causal=is_causal, scale=scale
        )
    if is_causal:
        mask = query.new_full((1, 1, key.shape[2], key.shape[2]), -torch.inf).triu(1)
    if query.is_cpu and is_slow and not relative and query.numel() * key.shape[2] < SMALL_PRODUCT:
        query, key, value = (
            _heads_first(x, torch.float32).transpose(0, 1) for x in (query, key, value)
        )
        with torch.autocast("cpu", enabled=False):
            mask = None if mask is None else mask.float()
            return _attend(query, key, value, mask, scale, rate, None, False).bfloat16()
    query, key, value = (_heads_first(x, x.dtype) for x in (query, key, value))
    terms = list(_relative_scores(query, key, relative)) if relative else []
    terms += [] if mask is None else [mask.transpose(0, 1)]
    if not query.is_cpu:
        bias = reduce(torch.add, terms).contiguous() if terms else None
        output = F.scaled_dot_product_attention(query, key, value, bias, rate, scale=scale)
        return output.transpose(0, 1)
    weights = reduce(Tensor.add_, terms, (query * scale) @ key.mT).softmax(dim=-1)
    kept, factor = draw_mask(weights.shape, rate, weights.device)
    output = (weights if kept is None else weights * kept) @ value
    if rate:
        output.mul_(factor)  # The output is smaller than the weights.
    return output.transpose(0, 1)


def _heads_first(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """With the heads first, one multiplication by a head's table serves all rows."""
    return rows.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).contiguous()


def _relative_scores(query: Tensor, key: Tensor, relative: RelativePositions) -> Iterator[Tensor]:
    """The queries and keys are [heads, rows, length, size]."""
    length = query.shape[2]
    bias, keys, queries = (
        None if table is None else table.narrow(1, table.shape[1] // 2 - length, 2 * length).mT
        for table in relative
    )
    if bias is not None:
        yield _by_position(bias.repeat(1, length, 1))
    if keys is not None:
        yield _by_position(query.flatten(1, 2) @ keys)
    if queries is not None:
        yield _by_position(key.flatten(1, 2) @ queries).mT


def _by_position(by_distance: Tensor) -> Tensor:
    """From [heads, rows * n, 2n] to [heads, rows, n, n], taking distance j - i for entry (i, j).

    That is a view whose stride from one i to the next is one short of a row.
    """
    heads, count, width = by_distance.shape
    n = width // 2
    strides = (count * width, n * width, width - 1, 1)
    return by_distance.as_strided((heads, count // n, n, n), strides, n)
