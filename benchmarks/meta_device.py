"""A trainer on torch's meta device, which stands in for a GPU when operators and waits are counted.

Meta tensors have shapes and no values. Code takes the branches that it takes off the CPU, and
whatever would make the host wait for a GPU shows as a request for values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pretrain.distributed.group import SingleWorker
from pretrain.objectives.base import Batch
from pretrain.training import trainer as trainer_module
from pretrain.training.inputs import RunInputs
from pretrain.training.trainer import Trainer

aten = torch.ops.aten
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")


class OperatorLog(TorchDispatchMode):
    """The operators that run on the meta device, in order. A wait for it appears as "wait".

    Views and allocations launch nothing on a GPU, and are left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.names)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        source = args[1] if name == "copy_" else next(iter(tensors), None)
        if name in ("_to_copy", "copy_") and isinstance(source, Tensor):
            target = args[0].device if name == "copy_" else kwargs.get("device") or source.device
            if target.type != source.device.type:
                if not (kwargs.get("non_blocking") or any(value is True for value in args[2:])):
                    self.names.append("wait")
                if source.is_meta:
                    return func(*args[: name == "copy_"], _made_up(source), *args[2:], **kwargs)
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.names.append("wait")
            return _made_up(args[0]).item()
        # Any other operator that needs values, such as `nonzero`, raises an error here.
        result = func(*args, **kwargs)
        is_on_device = any(
            t.is_meta for t in (*tensors, *tree_leaves(result)) if isinstance(t, Tensor)
        )
        if is_on_device and not func.is_view and name not in _ALLOCATIONS:
            self.names.append(name)
        return result


def _made_up(tensor: Tensor) -> Tensor:
    return torch.full(tensor.shape, tensor.is_floating_point(), dtype=tensor.dtype)


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **_: Any,
) -> Any:
    """One kernel, as on a GPU. On the meta device torch would take it apart."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    attend = aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, attn_mask, True, dropout_p)[0]


@contextmanager
def meta_trainer(plan: Any) -> Iterator[Trainer]:
    build, upload = RunInputs.build_objective, Batch.to
    hardware = SimpleNamespace(
        device=torch.device("meta"),
        precision="fp32",
        threads=1,
        compiles=False,
        autocast=nullcontext,
        seed_dropout=lambda seed: None,
    )

    def build_on_meta(run_inputs: Any) -> Any:
        with torch.device("meta"):
            return build(run_inputs)

    def upload_without_waiting(batch: Batch, device: torch.device) -> Batch:
        with _disable_current_modes():  # To a GPU it goes from pinned memory.
            return upload(batch, device)

    replacements = [
        (trainer_module, "claim_hardware", lambda *_: hardware),
        (RunInputs, "build_objective", build_on_meta),
        (torch, "autocast", lambda *_, **__: nullcontext()),  # It does not know this device.
        (Batch, "to", upload_without_waiting),
        (torch.nn.functional, "scaled_dot_product_attention", _fused_attention),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused"))
        yield Trainer(plan, SingleWorker())
