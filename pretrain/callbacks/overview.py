"""The summaries that worker 0 prints at the start and at the end of a run."""

import json
import logging
import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from pretrain.callbacks.base import Callback
from pretrain.checkpoint.output_folder import EXPORT_FOLDER, TENSORBOARD_FOLDER
from pretrain.checkpoint.resume import note_execution_changes
from pretrain.data.summary import counted, describe_data, describe_examples, describe_mix
from pretrain.export.card import loading_code
from pretrain.monitoring.metrics import as_table, format_baselines, is_baseline
from pretrain.optim.schedules import warmup_length
from pretrain.training.hardware import describe_arithmetic
from pretrain.training.plan import Plan
from pretrain.training.stop import HOSTS_CHANGED
from pretrain.training.trainer import Trainer

log = logging.getLogger(__name__)


class Overview(Callback):
    is_on_every_worker = False
    _evaluated_step: int | None = None

    def on_start(self) -> None:
        describe_run(self.trainer)

    def after_eval(self, held_out: Mapping[str, float]) -> None:
        self._evaluated_step = self.step

    def on_end(self) -> None:
        if reason := self.run.stop_reason:
            saved = f"after step {self.step}, and saved" if self.step else "before step 1"
            sequel = (
                "The workers regroup."
                if reason == HOSTS_CHANGED
                else "The same command continues the run."
            )
            log.info("Stopped by %s %s. %s", reason, saved, sequel)
        else:
            self._describe_result()

    def _describe_result(self) -> None:
        assert self.run.saver.newest
        weights, held_out, lines = self.run.saver.newest.exported, self.run.held_out, []
        if weights.average:
            lines += ["", f"The model that is exported and described below is {weights.average}."]
        if self._evaluated_step == self.step:
            lines += ["", f"Held-out metrics after step {self.step}:"]
            lines += [
                f"  {name:<29} {round(value, 4)}{format_baselines(held_out, name)}"
                for name, value in held_out.items()
                if not is_baseline(name)
            ]
        tensorboard = Path(sys.executable).with_name("tensorboard")
        command = str(tensorboard) if tensorboard.exists() else "tensorboard"
        export = self.output_dir / EXPORT_FOLDER
        is_causal = getattr(self.trainer.objective.networks()[""].config, "is_causal", False)
        remark = " is causal, and its README.md says how to call it" if is_causal else ""
        lines += [
            "",
            "Curves:",
            f"  {shlex.join([command, '--logdir', str(self.output_dir / TENSORBOARD_FOLDER)])}",
            f"The trained model{remark}:",
            *(f"  {line}" for line in loading_code(export, repr(str(export)))),
            "SHA-256 of the weights:",
            *(f"  {digest}  {export / name}" for name, digest in weights.tensor_files.items()),
        ]
        log.info("\n".join(lines))


def describe_run(trainer: Trainer) -> None:
    plan, config, hardware = trainer.plan, trainer.plan.config, trainer.hardware
    describe_data(
        plan.train_examples, plan.eval_examples, plan.inputs.parts("train"), plan.eval_parts
    )
    spans = plan.timeline.spans()
    _describe_mixes(plan)
    for name, probe in plan.probes.items():
        log.info("probe %s: %s, %s", name, probe.config.kind, probe.describe())
    largest = max(
        (plan.step(s[end]) for _, s in spans for end in (0, -1)), key=lambda s: s.batch_size
    )
    parameters = counted(sum(p.numel() for p in trainer.objective.parameters()), "parameters")
    log.info(
        "model: %s for %s, %s",
        config.model.architecture,
        config.objectives_until(plan.step_count),
        parameters,
    )
    if derived := plan.inputs.derived:
        lines = (f"  {key}={json.dumps(value)}" for key, value in derived.items())
        log.info("These settings are derived. You can set any of them:\n%s", "\n".join(lines))
    log.info(
        "run: %s of %s (%.3g epochs) on %s (%s, %s, %s each)",
        counted(plan.step_count, "steps"),
        "up to " * ("batch_size" in plan.timeline.varying)
        + counted(largest.batch_size, "examples"),
        plan.epochs_after(plan.step_count),
        counted(trainer.group.size, "workers"),
        hardware.device.type,
        hardware.precision + ", compiled" * hardware.compiles,
        counted(hardware.threads, "threads"),
    )
    if (frozen_steps := config.train.embeddings_only_steps) >= plan.step_count:
        log.warning("train.embeddings_only_steps covers the whole run, so the layers never train.")
    elif frozen_steps:
        log.info("Only the embeddings train up to step %d.", frozen_steps)
    if len(plan.timeline.stages) > 1 or plan.timeline.varying:
        log.info(stage_table(stage_summaries(plan)))
    for stage in plan.timeline.stages[len(spans) :]:
        log.warning("The run ends before the phase that starts at step %d.", stage.first_step)
    longest = plan.step(max((steps for _, steps in spans), key=len)[-1])
    _warn_of_idle_workers(longest.batch_size, longest.sampler.micro_batch_size, trainer.group.size)
    arithmetic = describe_arithmetic(config.execution, hardware)
    if config.execution.bitwise:
        log.info("bitwise, given: %s", "; ".join(f"{k} {v}" for k, v in arithmetic.items()))
    if warmup_length(config.schedule) > plan.step_count:
        log.warning("The run ends before its warm-up of %d steps.", warmup_length(config.schedule))
    elif _is_shortened(plan):
        log.warning(
            "The run now ends at step %d, but its schedule still ends at step %d, so the learning "
            "rate will not finish its decay. To decay it sooner, use pretrain branch.",
            *(plan.step_count, config.schedule.total_steps),
        )
    if plan.checkpoint and trainer.step == plan.step_count:
        log.info("All %s are done already.", counted(plan.step_count, "steps"))
    elif plan.checkpoint:
        log.info("Resuming from %s.", plan.checkpoint.folder)
        if plan.data_restarts != plan.checkpoint.state.data_restarts:
            log.info("The data has changed, so it starts afresh at step %d.", trainer.step + 1)
        note_execution_changes(config, plan.checkpoint, arithmetic)


def _is_shortened(plan: Plan) -> bool:
    """Whether a resume has kept a longer schedule that the config itself does not ask for."""
    schedule = plan.config.schedule
    is_inherited = schedule.name != "constant" and not plan.inputs.config.schedule.total_steps
    return is_inherited and plan.step_count < (schedule.total_steps or 0)


def _describe_mixes(plan: Plan) -> None:
    """Describe the corpora that later stages add, and each mix with its epochs."""
    described = {part.corpus.digest for part in plan.inputs.parts("train").values()}
    described.add(plan.train_examples.corpus.digest)
    for _, group in groupby(plan.timeline.spans(), key=lambda span: span[0].config.data):
        spans = list(group)
        stage = spans[0][0]
        label = f" from step {stage.first_step:,}" * (stage.first_step > 1)
        parts = plan.inputs.with_data(stage.config.data).parts("train") if label else {}
        for name, examples in (parts or {"": stage.data.examples}).items():
            if examples.corpus.digest not in described:
                described.add(examples.corpus.digest)
                describe_examples(f"train.{name}".rstrip(".") + label, examples)
        row_count = sum(each.rows_until(steps.stop) for each, steps in spans)
        describe_mix(stage.data.mix, row_count, label)
    has_mix = any(len(stage.data.mix) > 1 for stage in plan.timeline.stages)
    if plan.config.data.one_corpus_per_batch and not has_mix:
        log.warning(
            "data.one_corpus_per_batch has no effect, because all files of data.train are one "
            "corpus. Give each source a name: data.train={NAME: FILES, ...}."
        )


def _warn_of_idle_workers(batch_size: int, micro_batch_size: int, worker_count: int) -> None:
    micro_batch_count = math.ceil(batch_size / micro_batch_size)
    rounds = math.ceil(micro_batch_count / worker_count)
    idle_count = rounds * worker_count - micro_batch_count
    if idle_count < 0.2 * rounds * worker_count and (rounds > 1 or not idle_count):
        return
    better = [
        size
        for size in range(micro_batch_size - 1, 0, -1)
        if math.ceil(batch_size / size) % worker_count == 0
    ]
    log.warning(
        "A step has %d micro-batches for %d workers, so %d will sit idle for %s of it. %s",
        micro_batch_count,
        worker_count,
        idle_count,
        "all" if rounds == 1 else f"1/{rounds}",
        f"execution.micro_batch_size={better[0]} would share them evenly."
        if better
        else "Lower execution.micro_batch_size, or use fewer workers.",
    )


def stage_summaries(plan: Plan) -> list[dict[str, Any]]:
    """A setting that can be a ramp has its values in the stage's first and last step."""
    summaries, amount_after = [], plan.timeline.amount_after
    changes_objective = len(plan.config.objective_names()) > 1
    for stage, steps in plan.timeline.spans():
        first, last = plan.step(steps[0]), plan.step(steps[-1])
        summaries.append(
            {
                "first_step": first.number,
                "last_step": last.number,
                **({"objective": stage.config.objective.name} if changes_objective else {}),
                "max_length": first.max_length,
                **{
                    k: [v, last.settings[k]] for k, v in first.settings.items() if k != "max_length"
                },
                "peak_lr": stage.config.optimizer.lr,
                "tokens": round(
                    amount_after(steps[-1], "tokens") - amount_after(steps[0] - 1, "tokens")
                ),
            }
        )
    return summaries


def stage_table(summaries: Sequence[Mapping[str, Any]], titles: Mapping[str, str] = {}) -> str:
    """A column has the title of its key, or else the key itself."""
    keys = [key for key in summaries[0] if key not in ("first_step", "last_step")]
    rows = [["steps", *(titles.get(key, key) for key in keys)]]
    for each in summaries:
        rows.append(
            [_cell([each["first_step"], each["last_step"]]), *(_cell(each[key]) for key in keys)]
        )
    return as_table(rows)


def _cell(value: str | float | list[float]) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " to ".join(dict.fromkeys(map(_cell, value)))
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
