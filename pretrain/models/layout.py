"""Where a batch's real tokens, its padding and the documents of its packed rows lie.

transformers reads the mask to find that out, which makes the host wait for the GPU. Here it is
worked out on the host, before the batch is uploaded.

The layout then travels as an attribute of the uploaded mask or `document_ids`, because the tensors
are all that reaches a model which is called as `model(**batch.inputs)`.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ATTRIBUTE = "batch_layout"


class Layout:
    """A span is a run of equal `marks` in one row: a document, or padding if the mark is zero."""

    def __init__(self, marks: NDArray[Any], device: torch.device, is_packed: bool) -> None:
        """`marks` are the `document_ids` of packed rows, or else the attention mask."""
        self.marks, self.device, self.is_packed = marks, device, is_packed
        self.row_count, self.length = marks.shape
        begins = np.ones(marks.shape, bool)
        begins[:, 1:] = marks[:, 1:] != marks[:, :-1]
        # These are positions in the flattened batch. Each span ends where the next one starts.
        self.bounds = np.append(np.flatnonzero(begins), marks.size)
        self.span_lengths = np.diff(self.bounds)
        self.is_padding = marks[begins] == 0

    def sequences(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The start and the length of each span that is not padding."""
        return self.bounds[:-1][~self.is_padding], self.span_lengths[~self.is_padding]

    @property
    def has_whole_sequences(self) -> bool:
        """This is false if the mask leaves a gap within a row, or hides every token."""
        rows = self.sequences()[0] // self.length
        return len(rows) > 0 and (self.is_packed or bool(np.diff(rows).all()))

    @cached_property
    def span_starts(self) -> Tensor:
        """For each token, the column at which its span starts, as [rows, length]."""
        columns = self.bounds[:-1] % self.length
        return self.upload(np.repeat(columns, self.span_lengths).reshape(self.marks.shape))

    def position_ids(self, input_ids: Tensor, padding_id: int | None) -> Tensor:
        """Count from 0 in each document. With a `padding_id`, count as RoBERTa does: from just
        after that id, which is also the position of any token that has it."""
        if padding_id is None:
            return torch.arange(self.length, device=self.device) - self.span_starts
        is_counted = (input_ids != padding_id).long()
        counts = is_counted.cumsum(dim=1)
        before_span = (counts - is_counted).gather(1, self.span_starts)
        return (counts - before_span) * is_counted + padding_id

    def share_in_span(self, flags: Tensor) -> Tensor:
        """For each token, the share of its span's tokens whose flag is set."""
        spans = self.upload(np.repeat(np.arange(len(self.span_lengths)), self.span_lengths))
        counts = spans.new_zeros(len(self.span_lengths)).index_add(0, spans, flags.flatten().long())
        return (counts / self.upload(self.span_lengths))[spans].view_as(flags)

    def upload(self, values: NDArray[np.generic]) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)


def packed_layout(document_ids: Tensor) -> Layout:
    """If the ids were made or changed on a GPU, the host has to wait for them."""
    known = _attached_layout(document_ids)
    return known or Layout(document_ids.cpu().numpy(), document_ids.device, is_packed=True)


def padded_layout(attention_mask: Tensor) -> Layout:
    """If the mask was made or changed on a GPU, the host has to wait for it."""
    known = _attached_layout(attention_mask)
    return known or Layout(attention_mask.bool().cpu().numpy(), attention_mask.device, False)


def round_count(count: int, parts: int = 16) -> int:
    """Add up to 1/`parts` to a number of tokens, since each new shape costs a plan or a kernel."""
    return count + -count % (1 << max(0, count.bit_length() - parts.bit_length()))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A GPU copies from pinned memory, because any other copy makes the host wait for it."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def inputs_to_device(inputs: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Move a model's inputs, and let each attention mask and `document_ids` keep its layout."""
    moved = {name: to_device(tensor, device) for name, tensor in inputs.items()}
    for name, tensor in inputs.items():
        if tensor.is_cpu and not moved[name].is_cpu and tensor.ndim == 2:
            if name.endswith("document_ids"):
                _attach(Layout(tensor.numpy(), device, is_packed=True), moved[name])
            elif name.endswith("attention_mask"):
                _attach(Layout(tensor.bool().numpy(), device, is_packed=False), moved[name])
    return moved


def _attach(layout: Layout, tensor: Tensor) -> None:
    # torch counts a tensor's in-place changes in `_version`, except in inference mode.
    if not tensor.is_inference():
        setattr(tensor, _ATTRIBUTE, (layout, tensor._version))


def _attached_layout(tensor: Tensor) -> Layout | None:
    layout, version = getattr(tensor, _ATTRIBUTE, (None, None))
    return layout if layout and version == tensor._version else None
