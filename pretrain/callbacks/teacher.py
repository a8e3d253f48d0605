"""In a run with a teacher: stores what the teacher computes, and compares it with the student."""

import logging
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from pretrain.callbacks.base import Callback
from pretrain.callbacks.probes import TextEncoder, metrics_of_tasks, score_probes, scores_by_digest
from pretrain.config.probes import TEACHER_PREFIX
from pretrain.data.readers.discovery import cache_dir
from pretrain.export.comparison import Comparison, Costs
from pretrain.files import value_digest
from pretrain.models.architectures.registry import usable_positions
from pretrain.monitoring.metrics import as_table
from pretrain.objectives.base import Objective
from pretrain.objectives.distillation.base import TEACHER_KEY, Distillation
from pretrain.probes.similarity_function import SimilarityFunction
from pretrain.training.evaluation import evaluating
from pretrain.training.hardware import Hardware, describe_arithmetic

log = logging.getLogger(__name__)

TIMED_ROWS, TIMED_LENGTH = 16, 32
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS_TO_TIME = 3, 8, 0.5


class Teacher(Callback):
    class State(BaseModel):
        comparison: Comparison | None = None
        scores: dict[str, dict[str, float]] = {}  # Those of the probes, by the digest of each task.

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self.state.comparison else {}

    def on_start(self) -> None:
        if not isinstance(objective := self.trainer.objective, Distillation):
            return
        execution, hardware = self.config.execution, self.trainer.hardware
        identity = [
            self.plan.inputs.model_digests[TEACHER_KEY],
            describe_arithmetic(execution, hardware) if execution.bitwise else hardware.precision,
            execution.tf32,
        ]
        folder = cache_dir(self.config.data) / "teachers" / value_digest(identity)
        objective.store_targets(folder, execution.bitwise)
        if not self.state.comparison:
            measured = None if self.trainer.group.rank else self._compare(objective).model_dump()
            shared = self.trainer.group.gather_values("comparison", measured)[0]
            self.state.comparison = Comparison(**shared)

    def _compare(self, student: Distillation) -> Comparison:
        models, hardware = (student, student.teacher), self.trainer.hardware
        length = min(TIMED_LENGTH, *(usable_positions(m.networks()[""].config) for m in models))
        # The models take turns, so that other work on the machine slows both alike.
        rounds: list[list[float]] = []
        while len(rounds) < (MOST_ROUNDS if np.sum(rounds) < SECONDS_TO_TIME else FEWEST_ROUNDS):
            rounds.append([_time_pass(model, length, hardware) for model in models])
        student_costs, teacher_costs = map(_costs, models, np.min(rounds, axis=0))
        return Comparison(
            student=student_costs,
            teacher=teacher_costs,
            row_count=TIMED_ROWS,
            length=length,
            threads=hardware.threads if hardware.device.type == "cpu" else None,
        )

    def evaluate(self) -> dict[str, float]:
        """The teacher is scored once on each probe, with rows as long as the student's."""
        trainer, probes = self.trainer, self.plan.probes
        if not isinstance(objective := trainer.objective, Distillation):
            return {}
        most = usable_positions(objective.teacher.networks()[""].config)
        new = {
            name: probe
            for name, probe in probes.items()
            if probe.digest not in self.state.scores and probe.config.max_length <= most
        }
        encoder = TextEncoder(
            objective.teacher,
            objective.teacher_tokenizer,
            self.plan.step(self.step).stage.config.micro_batch_size,
            trainer.hardware,
            trainer.group,
            self.run.stop.interrupt_evaluation,
        )
        scores = score_probes(
            new, encoder, SimilarityFunction(objective.teacher.similarity_function)
        )
        self.state.scores |= scores_by_digest(new, scores)
        return metrics_of_tasks(probes, self.state.scores, TEACHER_PREFIX)

    def on_end(self) -> None:
        comparison = self.state.comparison
        if comparison and self.run.is_finished and self.trainer.group.rank == 0:
            table = as_table(comparison.table(self.run.held_out))
            log.info("\nThe student beside its teacher:\n%s\n%s", table, comparison.method)


def _costs(model: Objective, seconds: float) -> Costs:
    parts = (model.networks()[""], *model.export_modules().values())
    parameters = [parameter for part in parts for parameter in part.parameters()]
    return Costs(
        parameters=sum(parameter.numel() for parameter in parameters),
        megabytes=sum(parameter.nbytes for parameter in parameters) / 1e6,
        milliseconds=1000 * seconds,
    )


def _time_pass(model: Objective, length: int, hardware: Hardware) -> float:
    """An export is run by transformers, so this bypasses the trainer's own forward pass."""
    encoder = model.networks()[""].base_model
    ids = np.resize(model.vocabulary.ordinary_ids, (TIMED_ROWS, length))
    input_ids = torch.from_numpy(ids).to(encoder.device)
    with evaluating(model, replace(hardware, precision="fp32")):
        started = time.perf_counter()
        type(encoder).forward(encoder, input_ids=input_ids)[0].sum().item()  # This waits for a GPU.
        return time.perf_counter() - started
