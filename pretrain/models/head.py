"""A masked language model's head and loss, on the hidden states of the masked tokens alone."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.models.architectures.base import is_customized
from pretrain.models.architectures.registry import architecture_of
from pretrain.models.linear import Linear, matmul_dtype, multiply, multiply_backward

# A GPU multiplies matrices at full speed only if their sizes are aligned, and 30,522 is not.
VOCABULARY_MULTIPLE = 64
CACHED_LOGITS = 1 << 18  # About this many fit in the cache of one CPU core.

# This callback gets a chunk's logits, which it must not keep or change, and the slice of the masked
# tokens that the chunk covers. It returns one value for each token of the chunk.
OnLogits = Callable[[Tensor, slice], Tensor]


class VocabularyHead:
    def __init__(
        self,
        chunk_size: int | None = None,
        prepare: Callable[[Any], Any] = lambda function: function,
        calls_modules: bool = False,
    ) -> None:
        """With `chunk_size`, the logits of only that many tokens exist at a time, and the backward
        pass computes them again. `prepare` may compile a function. With `calls_modules`, the
        model's modules compute the logits."""
        self.chunk_size = chunk_size
        self.calls_modules = calls_modules
        self._padded_loss = prepare(_padded_loss)

    def summed_loss(
        self, model: Any, hidden: Tensor, targets: Tensor, on_logits: OnLogits | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The cross-entropy, and what `on_logits` returned. Targets of -100 are ignored."""
        size = self.chunk_size
        if size is None or len(hidden) <= size:
            return self._chunk_loss(model, hidden, targets, slice(None), on_logits)
        results = [
            checkpoint(
                self._chunk_loss,
                *(model, chunk, targets, slice(number * size, (number + 1) * size), on_logits),
                use_reentrant=False,
            )
            for number, chunk in enumerate(hidden.split(size))
        ]
        losses, values = zip(*results, strict=True)
        return torch.stack(losses).sum(), torch.cat(values) if on_logits else None

    def _chunk_loss(
        self, model: Any, hidden: Tensor, targets: Tensor, tokens: slice, on_logits: OnLogits | None
    ) -> tuple[Tensor, Tensor | None]:
        architecture, targets = architecture_of(model.config), targets[tokens]
        head_features, output_parameters = (
            architecture.head_features,
            architecture.output_parameters,
        )
        values: list[Tensor] = []

        def report(logits: Tensor) -> None:
            if on_logits:
                unpadded = logits.detach()[:, : model.config.vocab_size]
                values.append(on_logits(at_least_float32(unpadded), tokens))

        if self.calls_modules or head_features is None or not _has_usual_head(model):
            logits = architecture.vocabulary_head(model, hidden)
            loss = cross_entropy(logits, targets)
            report(logits)
        elif hidden.is_cpu and (dtype := matmul_dtype(hidden)) in (torch.float32, torch.bfloat16):
            operands = head_features(model, hidden), *output_parameters(model)
            cast = (None if operand is None else operand.to(dtype) for operand in operands)
            loss = CpuCrossEntropy.apply(*cast, targets, report)
        else:
            # Views are copied, or the compiled graph would depend on their base tensors' shapes.
            inputs = (hidden.clone(), targets.clone())
            loss, logits = self._padded_loss(model, head_features, output_parameters, *inputs)
            report(logits)
        return loss, next(iter(values), None)


def with_copied_head(model: Any) -> Any:
    """A model with a copy of the head, which shares the encoder and all that is tied to it."""
    shared = (model.base_model, model.config, *model.base_model.parameters())
    return copy.deepcopy(model, {id(part): part for part in shared})


def _has_usual_head(model: Any) -> bool:
    parts = [part for part in model.children() if part is not model.base_model]
    return type(model.get_output_embeddings()) is Linear and not any(
        is_customized(module) for part in parts for module in part.modules()
    )


def _padded_loss(
    model: Any,
    head_features: Callable[[Any, Tensor], Tensor],
    output_parameters: Callable[[Any], tuple[Tensor, Tensor | None]],
    hidden: Tensor,
    targets: Tensor,
) -> tuple[Tensor, Tensor]:
    logits = padded_logits(head_features(model, hidden), *output_parameters(model))
    return cross_entropy(logits, targets), logits.detach()


class CpuCrossEntropy(torch.autograd.Function):
    """The output layer and its summed loss, in one buffer that holds the logits and then their
    gradient. torch would fill three more of that size, and a CPU is limited by its memory."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        on_logits: Callable[[Tensor], None],
    ) -> Tensor:
        on_logits(buffer := multiply(hidden, weight, bias))
        losses, size = [], max(1, CACHED_LOGITS * torch.get_num_threads() // len(weight))
        for logits, wanted in zip(buffer.split(size), targets[:, None].split(size), strict=True):
            values, wanted = logits.float(), wanted.clamp(min=0)
            at_target = values.sub_(values.amax(dim=1, keepdim=True)).gather(1, wanted)
            totals = values.exp_().sum(dim=1, keepdim=True)
            losses.append(totals.log() - at_target)
            logits.copy_(values.scatter_add_(1, wanted, -totals).mul_(1 / totals))
        ctx.save_for_backward(buffer, hidden, weight, bias, targets)
        return torch.cat(losses)[targets >= 0].sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        logits_grad, hidden, weight, bias, targets = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs the graph of this gradient.
            expected = F.one_hot(targets.clamp(min=0), len(weight))
            logits_grad = F.linear(hidden, weight, bias).softmax(dim=1) - expected
        # The factors are applied to the small matrices, which saves a pass over the large one.
        is_used = (targets >= 0).to(hidden)
        factors = gradients[0] * is_used.float()[:, None]
        scaled = (hidden * factors).to(hidden)
        hidden_grad, weight_grad = multiply_backward(logits_grad, scaled, weight)
        bias_grad = None if bias is None else (is_used @ logits_grad).float() * gradients[0]
        return hidden_grad * factors, weight_grad, bias_grad, None, None


def padded_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Pad the logits with columns of minus infinity, which get no probability and no gradient."""
    if not (extra := -len(weight) % VOCABULARY_MULTIPLE):
        return F.linear(hidden, weight, bias)
    bias = F.pad(
        weight.new_zeros(len(weight)) if bias is None else bias, (0, extra), value=-math.inf
    )
    return F.linear(hidden, F.pad(weight, (0, 0, 0, extra)), bias)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss summed over the tokens. Targets of -100 are ignored."""
    return F.cross_entropy(at_least_float32(logits), targets, reduction="sum")


def at_least_float32(logits: Tensor) -> Tensor:
    """Losses are summed over thousands of tokens, for which 16 bits are not enough."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
