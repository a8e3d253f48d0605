"""How far apart two steps are, how far they may be, and what a mismatch looks like."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from pretrain.config.schema import Config
from pretrain.models.architectures import ARCHITECTURES
from pretrain.update.fixed_point import FRACTION_BITS
from pretrain.verify.observing import Observation, Tensors
from pretrain.verify.report import Check

# Relative errors that rounding may cause. docs/verify.md gives the measured ones beside them.
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 5e-2}


@dataclass(frozen=True)
class Judge:
    config: Config
    step: int
    exact: bool
    factors: Mapping[str, float]  # By name, the factors that a faulty trainer tends to be off by.

    def compare(self, actual: Observation, expected: Observation, before: Tensors) -> list[Check]:
        in_float64 = ARCHITECTURES[str(self.config.model.architecture)].float64_tolerance
        tolerance = (
            0.0 if self.exact else TOLERANCES.get(self.config.execution.precision, in_float64)
        )
        for_gradients = tolerance + self._fixed_point_rounding(expected.gradient)
        checks = []
        for name, value in expected.scalars.items():
            limit = for_gradients if name == "grad_norm" else tolerance
            ours, theirs = torch.tensor([actual.scalars[name], value], dtype=torch.float64)
            checks.append(self._check(name, {name: ours}, {name: theirs}, limit))
        for_weights = self._weights_tolerance(for_gradients, expected.weights, before)
        return [
            *checks,
            self._check("gradient", actual.gradient, expected.gradient, for_gradients),
            self._check("update", actual.update, expected.update, for_gradients),
            self._check("weights", actual.weights, expected.weights, for_weights),
        ]

    def _fixed_point_rounding(self, gradient: Tensors) -> float:
        """Bitwise mode moves each entry by up to half a unit, however small the entry is."""
        if self.exact or not self.config.execution.bitwise or not _norm(gradient):
            return 0.0
        entry_count = sum(tensor.numel() for tensor in gradient.values())
        return 2.0 ** -(FRACTION_BITS + 1) * math.sqrt(entry_count) / _norm(gradient)

    def _weights_tolerance(self, for_update: float, after: Tensors, before: Tensors) -> float:
        """The weights' own rounding, plus the update's tolerance on the distance they moved."""
        if self.exact:
            return 0.0
        if self.config.optimizer.name != "sgd":
            # Adam steps by about the gradient's sign. An error e flips about that share of the
            # signs, which changes the step by 2 * sqrt(e).
            for_update = 2 * math.sqrt(for_update)
        rounding = 2 * torch.finfo(next(iter(before.values())).dtype).eps
        return rounding + for_update * _ratio(
            math.hypot(*_gaps(after, before).values()), _norm(after)
        )

    def _check(self, name: str, actual: Tensors, expected: Tensors, tolerance: float) -> Check:
        tolerance = tolerance if math.isfinite(tolerance) else 0.0  # The expected step diverged.
        gaps = _gaps(actual, expected)
        error = _ratio(math.hypot(*gaps.values()), _norm(expected))
        if error <= tolerance:
            return Check(name, self.step, error, tolerance)
        if not math.isfinite(error):
            return Check(name, self.step, None, tolerance, "not finite, or expected to be zero")
        if name in expected:
            details = [f"{actual[name].item():.6g} where {expected[name].item():.6g} is right"]
            worst = None
        else:
            worst = max(gaps, key=gaps.__getitem__)
            own_error = _ratio(gaps[worst], _norm({worst: expected[worst]}))
            details = [f"worst tensor {worst}, off by {own_error:.2g}"]
        if factor := self._clean_factor(actual, expected, tolerance, is_scalar=worst is None):
            details.insert(0, f"off by a clean factor of {factor}")
        return Check(name, self.step, error, tolerance, "; ".join(details), worst)

    def _clean_factor(
        self, actual: Tensors, expected: Tensors, tolerance: float, is_scalar: bool
    ) -> str | None:
        slack = max(10 * tolerance, 1e-6) if tolerance < 1e-3 else tolerance
        dot = sum((actual[n].double() * expected[n]).sum().item() for n in expected)
        factor = dot / _norm(expected) ** 2
        residual = math.hypot(*_gaps(actual, expected, factor).values())
        if residual > slack * _norm(actual) or abs(factor - 1) <= slack:
            return None
        names = [name for name, f in self.factors.items() if abs(factor - f) <= slack * f]
        if names:
            return f"{factor:.4g} = {' or '.join(names)}"
        return None if is_scalar else f"{factor:.4g}"  # Any two numbers differ by some factor.


def usual_factors(worker_count: int, micro_batch_count: int) -> dict[str, float]:
    counts = {
        "k": worker_count,
        "k^2": worker_count**2,
        "accumulation steps": math.ceil(micro_batch_count / worker_count),
        "micro-batches": micro_batch_count,
    }
    return {**counts, **{f"1/{name}": 1 / count for name, count in counts.items()}}


def _gaps(actual: Tensors, expected: Tensors, factor: float = 1.0) -> dict[str, float]:
    return {
        n: (actual[n].double() - factor * t.double()).norm().item() for n, t in expected.items()
    }


def _norm(tensors: Tensors) -> float:
    return math.hypot(*(tensor.double().norm().item() for tensor in tensors.values()))


def _ratio(gap: float, size: float) -> float:
    return gap / size if size else (0.0 if gap == 0 else math.inf)
