"""All gradients in one flat buffer, summed over micro-batches and then over workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from pretrain.distributed.group import Group


class GradientSum:
    def __init__(self, parameters: Iterable[Parameter], group: Group, name: str = "") -> None:
        """`name` goes before the names of its collective calls."""
        self.group = group
        self.name = name
        # Tensors hash by identity, so a tied weight appears once: in the sum and in the norm.
        self.parameters = list(dict.fromkeys(p for p in parameters if p.requires_grad))
        if len({(p.dtype, p.device) for p in self.parameters}) != 1:
            raise ValueError("The update needs trainable parameters, of one dtype on one device.")
        sizes = [parameter.numel() for parameter in self.parameters]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        parts = zip(self.flat.split(sizes), self.parameters, strict=True)
        self.views = [part.view_as(parameter) for part, parameter in parts]
        self._used = [0] * len(sizes)
        for index, parameter in enumerate(self.parameters):
            parameter.register_post_accumulate_grad_hook(partial(_mark, self._used, index))

    def tries(self) -> Iterator[None]:
        """Yields each time that the step must be computed: for floats, once."""
        yield

    def begin(self, micro_batch_count: int) -> int:
        """Start a step from zero, and return k: the number of parts that its sum will have."""
        self.flat.zero_()
        self._used[:] = [0] * len(self._used)
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
        return self.group.size

    def add(self, terms: Sequence[Tensor], scale: float, only_own_parameters: bool = False) -> None:
        """Add the gradient of one micro-batch's loss, which is the sum of `terms`."""
        if live_terms := [term * scale for term in terms if term.requires_grad]:
            torch.autograd.backward(
                live_terms, inputs=self.parameters if only_own_parameters else None
            )

    def reduce(self, scale: float, alongside: Mapping[str, Tensor]) -> Tensor:
        """The sum over workers, unscaled. `alongside` is summed in the same round trip."""
        users = torch.tensor(self._used, dtype=torch.int32)
        self._sum_over_workers(scale, {"users": users, **alongside})
        for parameter, user_count in zip(self.parameters, users.tolist(), strict=True):
            if not user_count:
                parameter.grad = None  # As on one device: not even weight decay will move it.
        return self.flat

    def _sum_over_workers(self, scale: float, alongside: Mapping[str, Tensor]) -> None:
        self._sum_in_place({"gradient": self.flat, **alongside})
        if scale != 1:
            self.flat /= scale

    def _sum_in_place(self, tensors: Mapping[str, Tensor]) -> None:
        self.group.sum_in_place({self.name + name: tensor for name, tensor in tensors.items()})

    def discard(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def chunk_size(flat: Tensor) -> int:
    """Entries to take at a time in a pass of several operations. On the CPU they stay in cache."""
    return 1 << 16 if flat.is_cpu else 1 << 24


def _mark(used: list[int], index: int, _: Tensor) -> None:
    used[index] = 1
