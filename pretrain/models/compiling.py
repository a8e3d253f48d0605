"""Compiles a function once for any number of tokens, with torch.compile."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# A function needs a graph for training and one for evaluation, and sometimes a few more.
MAX_GRAPHS = 32

Function = TypeVar("Function", bound=Callable[..., Any])


def configure_compiler() -> None:
    """Keep compilation from changing what is learned."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # At this limit torch would fall back to eager mode, at a different step on each worker.
    dynamo.recompile_limit = MAX_GRAPHS
    dynamo.fail_on_recompile_limit_hit = True
    # The compiler's random numbers can differ between a forward pass and its recomputation.
    inductor.fallback_random = True


def compile_for_tokens(function: Function) -> Function:
    """The first dimension of each tensor argument must count tokens. All other sizes are fixed."""
    # torch counts graphs by code object. With a copy, each network has a separate count.
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    compiled = torch.compile(copy, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Any:
        for argument in tree_leaves(arguments):
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call  # type: ignore[return-value]


def compile_transformers_layers(network: torch.nn.Module) -> None:
    """Compile the layers for transformers' forward pass. It happens on their first call."""
    for stack in network.modules():
        for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
            layer.compile(dynamic=True)


def is_too_many_graphs(error: BaseException) -> bool:
    return type(error).__name__ == "FailOnRecompileLimitHit"  # Importing it would take seconds.
