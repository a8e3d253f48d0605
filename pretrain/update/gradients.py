"""All gradients in one flat buffer, summed over micro-batches and then over workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from pretrain.distributed.group import Group
from pretrain.distributed.shared_memory import SumBuffer
from pretrain.errors import SettingError

TARGET_BUCKET_COUNT = 16


class GradientSum:
    def __init__(self, parameters: Iterable[Parameter], group: Group, name: str = "") -> None:
        """`name` is a prefix for the names of this sum's collectives."""
        self.group = group
        self.name = name
        # Tensors hash by identity, so a tied weight appears once: in the sum and in the norm.
        self.parameters = list(dict.fromkeys(p for p in parameters if p.requires_grad))
        if len({(p.dtype, p.device) for p in self.parameters}) != 1:
            raise ValueError("The update needs trainable parameters, of one dtype on one device.")
        sizes = [parameter.numel() for parameter in self.parameters]
        self.flat = self._allocate(sum(sizes), self.parameters[0].dtype, self.parameters[0].device)
        parts = zip(self.flat.split(sizes), self.parameters, strict=True)
        self.views = [part.view_as(parameter) for part, parameter in parts]
        self._buckets: Buckets | None = None
        self._passes_left = 0
        self._used_ids = used_ids = set[int]()  # The parameters that have a gradient in this step.
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(lambda used: used_ids.add(id(used)))
            for parameter in self.parameters
        ]

    def detach(self) -> None:
        """Let go of the parameters, so that a new sum can take over and this one can be freed."""
        for hook in [*self._hooks, *(self._buckets.hooks if self._buckets else [])]:
            hook.remove()
        self.discard()

    def _allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._buffer = SumBuffer(size, dtype, device, self.group)
        return self._buffer.tensor

    def overlap_with_backward(self) -> None:
        """From now on, start summing over workers during each step's last backward pass.

        A group that cannot sum asynchronously goes on summing after it.
        """
        if self.group.has_async_sums:
            self._buckets = Buckets(self.flat, self.parameters, self.group)

    def nested(self, parameters: Iterable[Parameter], name: str) -> GradientSum:
        """Return a sum of the same kind, for intermediate gradients within the current step."""
        return GradientSum(parameters, self.group, name)

    def tries(self) -> Iterator[None]:
        """Yield once for each attempt at the step. A floating-point sum needs only one."""
        yield

    def begin(self, micro_batch_count: int, local_count: int = 0) -> int:
        """Zero the gradient, and return k, the number of workers that the sum will run over.

        `local_count` is how many of the step's micro-batches this worker will add.
        """
        self.flat.zero_()
        self._used_ids.clear()
        self._passes_left = local_count
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view
        return self.group.size

    def add(
        self, terms: Sequence[Tensor], scale: float, only_these_parameters: bool = False
    ) -> None:
        """Add the gradient of one micro-batch's loss, which is the sum of `terms`."""
        self._passes_left -= 1
        if self._buckets and not self._passes_left:
            self._buckets.expect_last_pass()
        self.add_part(terms, scale, only_these_parameters)

    def add_part(
        self, terms: Sequence[Tensor], scale: float, only_these_parameters: bool = False
    ) -> None:
        """Add a part of a micro-batch's gradient. A call of `add` must follow with the rest."""
        if scaled := [term * scale for term in terms if term.requires_grad]:
            torch.autograd.backward(
                scaled, inputs=self.parameters if only_these_parameters else None
            )

    def reduce(self, scale: float) -> Tensor:
        """Allreduce and unscale the gradient. Call `confirm` next."""
        if self._buckets:
            self._buckets.finish()
        else:
            self._buffer.sum_in_place(self.name + "gradient")
        if scale != 1:
            self.flat /= scale
        return self.flat

    def confirm(self, statistics: Mapping[str, Tensor]) -> bool:
        """Sum the step's statistics in one allreduce, and return whether the gradient is valid.

        When NCCL is aborted, Horovod can report success for a gradient that is only partly summed.
        This later call then fails, so that the step does not count.
        """
        use_counts = torch.tensor([int(id(p) in self._used_ids) for p in self.parameters])
        parts = [use_counts, *statistics.values()]
        message = torch.cat([part.to("cpu", torch.float64).flatten() for part in parts])
        self.group.sum_in_place({self.name + "outcome": message})
        for part, summed in zip(parts, message.split([p.numel() for p in parts]), strict=True):
            part.copy_(summed.view_as(part))
        for parameter, use_count in zip(self.parameters, use_counts.tolist(), strict=True):
            if not use_count:
                parameter.grad = None  # As on one device, the optimizer skips it, even for decay.
        return True

    def discard(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


class Buckets:
    """Allreduces the gradient in buckets, overlapped with the step's last backward pass.

    The buckets are fixed ranges of the flat gradient, and each is summed alone. Timing decides when
    a bucket is sent, but never what it is added to or in which order, so it cannot change the sum.
    """

    def __init__(self, flat: Tensor, parameters: Sequence[Parameter], group: Group) -> None:
        self.group = group
        # A large tensor, such as the embedding table, gets a whole bucket, so it delays no other.
        target = flat.numel() / TARGET_BUCKET_COUNT
        sizes: list[int] = []
        self.parameter_counts: list[int] = []
        self.hooks: list[RemovableHandle] = []
        for parameter in parameters:
            if not sizes or sizes[-1] >= target or parameter.numel() >= target:
                sizes.append(0)
                self.parameter_counts.append(0)
            sizes[-1] += parameter.numel()
            self.parameter_counts[-1] += 1
            on_gradient = partial(self._on_gradient, len(sizes) - 1)
            self.hooks.append(parameter.register_post_accumulate_grad_hook(on_gradient))
        self.parts = flat.split(sizes)
        # During the last backward pass, this counts the gradients that each bucket still awaits.
        self._pending: list[int] | None = None
        self._waits: dict[int, Callable[[], None]] = {}

    def expect_last_pass(self) -> None:
        self._pending = list(self.parameter_counts)

    def finish(self) -> None:
        """Send the buckets that the backward pass has not completed, and wait for all."""
        for index in range(len(self.parts)):
            if index not in self._waits:
                self._start(index)
        waits, self._waits, self._pending = self._waits, {}, None
        for wait in waits.values():
            wait()

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if self._pending is None:
            return
        if index in self._waits:
            raise SettingError(
                "execution.overlap_allreduce",
                "this objective adds to a gradient twice in one backward pass, as reentrant "
                "checkpointing does, so the gradient cannot be sent early. Set it to false.",
            )
        self._pending[index] -= 1
        if not self._pending[index]:
            self._start(index)

    def _start(self, index: int) -> None:
        self._waits[index] = self.group.start_sum(f"gradient {index}", self.parts[index])


def chunk_size(flat: Tensor) -> int:
    """Return how many entries to process at a time. On a CPU, a chunk fits in the cache."""
    return 1 << 16 if flat.is_cpu else 1 << 24
