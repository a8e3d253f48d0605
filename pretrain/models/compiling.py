"""Compiles a function once for any number of tokens, with torch.compile."""

import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

# A function needs a graph for training and one for evaluation, and sometimes a few more.
MAX_GRAPHS = 32

Function = TypeVar("Function", bound=Callable[..., Any])


def configure_compiler(bitwise: bool) -> None:
    """Keep compilation from changing what is learned."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # At this limit torch would fall back to eager mode, at a different step on each worker.
    dynamo.recompile_limit = MAX_GRAPHS
    dynamo.fail_on_recompile_limit_hit = True
    # The compiler's random numbers can differ between a forward pass and its recomputation.
    inductor.fallback_random = True
    inductor.deterministic = bitwise  # Otherwise it times several ways to sum, and takes the best.
    # torch 2.11 cannot choose this without the token count, which bitwise mode hides.
    inductor.triton.mix_order_reduction_split_size = 32 if bitwise else None


def compile_for_tokens(function: Function, bitwise: bool) -> Function:
    """The first dimension of each tensor argument must count tokens. All other sizes are fixed.

    The compiler tunes its kernels for the first count that it sees, which differs between workers.
    In bitwise mode it is therefore not told the count, at the price of fusing fewer kernels.
    """
    # torch counts graphs by code object. With a copy, each network has a separate count.
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    compiled = torch.compile(copy, fullgraph=True, dynamic=False)

    marks = torch._dynamo.decorators
    mark = partial(marks.mark_unbacked, shape_id="tokens") if bitwise else marks.maybe_mark_dynamic

    def call(*arguments: Any) -> Any:
        for tensor in _tensors(arguments):
            mark(tensor, 0)
        return compiled(*arguments)

    return call  # type: ignore[return-value]


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def compile_transformers_layers(network: torch.nn.Module) -> None:
    """Compile the layers for transformers' forward pass. It happens on their first call."""
    for stack in network.modules():
        for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
            layer.compile(dynamic=True)


def is_too_many_graphs(error: BaseException) -> bool:
    return type(error).__name__ == "FailOnRecompileLimitHit"  # Importing it would take seconds.
