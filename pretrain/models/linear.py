"""Float32 linear layers on the CPU, which avoid torch's copies and use the faster library.

torch multiplies matrices with MKL, which uses AVX-512 only on Intel processors. torch also ships
oneDNN, which uses it on AMD processors too. The choice depends on the processor and the shapes,
never on a timing, so that it cannot differ between the workers of a bitwise run.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MIN_MULTIPLICATIONS = 1 << 23  # oneDNN compiles a kernel for each new shape.


@cache
def onednn_is_faster() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


def matmul_dtype(values: Tensor) -> torch.dtype:
    kind = values.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else values.dtype


def is_plain_float32(tensor: Tensor) -> bool:
    """Return whether the tensor is being computed on a CPU in float32, outside torch.compile."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_plain_float32(rows) and rows.numel() * len(weight) >= MIN_MULTIPLICATIONS:
        product: Tensor = _Linear.apply(rows, weight, bias)
        return product
    return torch.nn.functional.linear(rows, weight, bias)


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not is_plain_float32(input):
            return super().forward(input)
        product = linear(input.reshape(-1, self.in_features), self.weight, self.bias)
        return product.view(*input.shape[:-1], self.out_features)


def bias_of(layer: Any) -> Tensor:
    """Return the linear layer's bias, or zeros if it has none."""
    bias: Tensor | None = layer.bias
    return layer.weight.new_zeros(len(layer.weight)) if bias is None else bias


def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if rows.dtype != torch.float32:
        return torch.nn.functional.linear(rows, weight, bias)
    if onednn_is_faster():
        return onednn_linear(rows, weight, bias)
    product = rows @ weight.T  # addmm would first fill the whole output with the bias.
    return product if bias is None else product.add_(bias)


def multiply_backward(gradient: Tensor, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `rows` and `weight`, given the gradient of their product."""
    # Gradients are enabled only for a second derivative, which oneDNN's operator does not have.
    if torch.is_grad_enabled() or rows.dtype != torch.float32 or not onednn_is_faster():
        # Unlike torch's, this gradient is not a view, so a tied embedding's can be added in place.
        return gradient @ weight, gradient.T @ rows
    # oneDNN copies a transposed first operand, so the narrower one goes first.
    if gradient.shape[1] <= rows.shape[1]:
        weight_gradient = onednn_linear(gradient.T, rows.contiguous().T)
    else:
        weight_gradient = onednn_linear(rows.T, gradient.T).T
    return onednn_linear(gradient, weight.T), weight_gradient


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return multiply(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gradient = gradients[0].contiguous()
        bias_gradient = gradient.sum(dim=0) if ctx.needs_input_grad[2] else None
        return *multiply_backward(gradient, *ctx.saved_tensors), bias_gradient
