"""Adds metrics to the logged steps: a summary of the steps between them, and norms by layer."""

import math
from collections import defaultdict
from itertools import chain, islice

import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor

from pretrain.callbacks.base import Callback
from pretrain.training.trainer import StepReport
from pretrain.update.step import clip_factor


class Summary(BaseModel):
    """The values of one metric over several steps."""

    total: float = 0.0
    maximum: float
    maximum_step: int


class Window(Callback):
    """Summarizes all steps since the previous log line, so that none goes unseen.

    It uses only numbers that the step has already read from the device.
    """

    class State(BaseModel):
        finite_count: NonNegativeInt = 0
        skipped_count: NonNegativeInt = 0
        clipped_count: NonNegativeInt = 0
        loss: Summary | None = None  # These two leave out skipped steps.
        grad_norm: Summary | None = None

    def after_step(self, report: StepReport) -> None:
        window = self.state
        if not report.is_finite:
            window.skipped_count += 1
            return
        window.finite_count += 1
        window.clipped_count += report.grad_norm > (self.config.train.max_grad_norm or math.inf)
        window.loss = self._added(window.loss, report.loss)
        window.grad_norm = self._added(window.grad_norm, report.grad_norm)

    def _added(self, summary: Summary | None, value: float) -> Summary:
        summary = summary or Summary(maximum=value, maximum_step=self.step)
        summary.total += value
        if value > summary.maximum:
            summary.maximum, summary.maximum_step = value, self.step
        return summary

    def step_metrics(self, report: StepReport) -> dict[str, float]:
        window, self.state = self.state, self.State()
        metrics: dict[str, float] = {}
        for name, summary in (("loss", window.loss), ("grad_norm", window.grad_norm)):
            metrics[f"{name}_mean"] = summary.total / window.finite_count if summary else math.nan
            metrics[f"{name}_max"] = summary.maximum if summary else math.nan
            metrics[f"{name}_max_step"] = summary.maximum_step if summary else math.nan
        step_count = window.finite_count + window.skipped_count
        return metrics | {
            "clipped_share": window.clipped_count / step_count,
            "skipped_steps": window.skipped_count,
            "window_steps": step_count,
        }


def layer_of(parameter_name: str) -> str:
    """A numbered layer or the embeddings with all their parts, or else the parameter's module."""
    parts = parameter_name.split(".")
    ends = (n for n, part in enumerate(parts, 1) if part.isdecimal() or part == "embeddings")
    return ".".join(parts[: next(ends, max(1, len(parts) - 1))])


class NormsByLayer(Callback):
    """After the allreduce every worker has the whole gradient, so this needs no communication."""

    @torch.no_grad()
    def step_metrics(self, report: StepReport) -> dict[str, float]:
        if not self.config.execution.log_norms_by_layer:
            return {}
        tensors: dict[str, list[Tensor]] = defaultdict(list)
        for name, parameter in self.trainer.objective.named_parameters():
            layer = layer_of(name)
            tensors[f"weight_norm/{layer}"].append(parameter)
            # A frozen or unused weight has no gradient, and nor has any in a skipped step.
            if parameter.grad is not None:
                tensors[f"grad_norm/{layer}"].append(parameter.grad)
        # In float32, the squares of a large embedding table do not add up accurately.
        on_device = torch._foreach_norm(list(chain(*tensors.values())), 2, dtype=torch.float64)
        each = iter(torch.stack(on_device).tolist())  # This is the only device sync.
        norms = [math.hypot(*islice(each, len(group))) for group in tensors.values()]
        factor = clip_factor(report.grad_norm, self.config.train.max_grad_norm)
        return {
            name: norm / factor if name.startswith("grad_norm/") else norm
            for name, norm in zip(tensors, norms, strict=True)
        }
