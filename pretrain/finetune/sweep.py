"""Which trials a sweep needs, and running them in rounds in which each worker takes one.

Trials that run side by side need no allreduce, and their results do not depend on the worker count.
Worker 0 records the results of each round, so the hosts need share no folder.
"""

import gc
import json
import logging
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean

from pretrain.callbacks.progress import format_duration
from pretrain.checkpoint.output_folder import claim_output_folder
from pretrain.checkpoint.store import MODEL_FOLDER
from pretrain.config.schema import Config
from pretrain.distributed.group import Group, SingleWorker
from pretrain.errors import InputError, SettingError, StoppedError, first_line
from pretrain.files import remove_folder, replacing_files, write_atomically
from pretrain.finetune.entries import Entry, Model, load_entries
from pretrain.finetune.report import Result
from pretrain.finetune.trial import Scores, Trial
from pretrain.signals import recording_stop_signals
from pretrain.training.hardware import claim_hardware
from pretrain.training.stop import StopControl

log = logging.getLogger(__name__)

TRIALS_FILE, TRIAL_FILE = "trials.json", "trial.json"
RATES = [float(f"{digit}e{power}") for power in range(-7, 0) for digit in (1, 2, 5)]
MOST_RATES = 6
SECONDS_BETWEEN_LINES = 10.0


def run_sweep(
    config: Config, models: Sequence[Model], group: Group, started_at: float
) -> list[Result]:
    """All workers call this, and worker 0 gets the results. It writes to `config.output_dir`."""
    hardware = claim_hardware(config.execution.with_values({"gpus_without_nccl": True}), group)
    chosen = {"execution.threads": hardware.threads, "execution.precision": hardware.precision}
    with ExitStack() as stack:
        if group.rank == 0:
            stack.enter_context(claim_output_folder(config.output_dir))
        sweep = Sweep(config, load_entries(config.with_values(chosen), models), group)
        stop = StopControl(config, group, stack.enter_context(recording_stop_signals()), started_at)
        while (trials := sweep.pending()) and not stop.reason:
            sweep.run_round(trials, stop)
            stop.has_progressed = True
            group.sum_in_place(stop.stop_flags())
        if group.rank == 0:
            stop.stop_file.unlink(missing_ok=True)
        if trials:
            log.info("Stopped by %s. The same command continues the sweep.", stop.reason)
            group.gather_values("stopped", None)
            raise StoppedError("the sweep was stopped.")
        results = [sweep.conclude(entry) for entry in sweep.entries if group.rank == 0]
        group.gather_values("concluded", None)
        remove_folder(Path(config.output_dir, "candidates"))
    return results


class Sweep:
    def __init__(self, config: Config, entries: list[Entry], group: Group) -> None:
        self.config, self.entries, self.group = config, entries, group
        self.alone = SingleWorker()
        self.alone.local_rank = group.local_rank  # This chooses its GPU.
        self.file = Path(config.output_dir, TRIALS_FILE)
        stored = self._read_file() if group.rank == 0 else None
        digests = [entry.digest for entry in entries]
        shared = group.gather_values("trials", [stored, digests])
        if any(theirs != digests for _, theirs in shared):
            raise SettingError(
                "probes",
                "their files or the models differ between the hosts. Copy the same to each.",
            )
        self.scores: dict[str, Scores] = shared[0][0]  # Those of every finished trial, by its key.
        self.progress = _Progress()

    def _read_file(self) -> dict[str, Scores]:
        try:
            stored = json.loads(self.file.read_bytes()) if self.file.exists() else {}
            return {
                key: {p: dict(each[p]) for p in ("dev", "test")} for key, each in stored.items()
            }
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.file} is damaged ({first_line(error)}). Restore it, or delete it to run "
                "every trial again."
            ) from error

    def _write_file(self) -> None:
        write_atomically(self.file, json.dumps(self.scores, indent=1))

    def trials(self, entry: Entry, rate: float) -> list[Trial]:
        return [Trial(entry, rate, self.config.seed + n) for n in range(self.config.finetune.seeds)]

    def merit(self, trials: Sequence[Trial]) -> tuple[float, float]:
        """The mean score on `dev`. The loss breaks a tie, and a trial that failed ranks last."""
        return _merit([self.scores[trial.key] for trial in trials], trials[0].entry.metric)

    def best_rate(self, entry: Entry, rates: Sequence[float]) -> float:
        return max(rates, key=lambda rate: self.merit(self.trials(entry, rate)))

    def rates(self, entry: Entry) -> list[float]:
        """The rates that are known to be needed, given the trials that have finished."""
        if given := self.config.finetune.rates:
            return sorted(set(given))
        # Small models need rates that are ten times those of a base model.
        usual = min(1e-3, 5e-5 * 12 * 768 / math.prod(entry.shape))
        middle = min(range(1, len(RATES)), key=lambda n: abs(math.log(RATES[n] / usual)))
        low, high = middle - 1, middle + 1
        while high - low + 1 < MOST_RATES and not self._missing(entry, RATES[low : high + 1]):
            best = self.best_rate(entry, RATES[low : high + 1])
            if best == RATES[high]:
                high += 1
            elif best == RATES[low] and low:
                low -= 1
            else:
                break
        return RATES[low : high + 1]

    def _missing(self, entry: Entry, rates: Sequence[float]) -> list[Trial]:
        return [t for rate in rates for t in self.trials(entry, rate) if t.key not in self.scores]

    def pending(self) -> list[Trial]:
        """Those of one entry are neighbours, so the trials of a round take about as long."""
        trials = (t for entry in self.entries for t in self._missing(entry, self.rates(entry)))
        return list({trial.key: trial for trial in trials}.values())

    def run_round(self, pending: list[Trial], stop: StopControl) -> None:
        """A signal ends the trials at once. Any other reason to stop lets them finish."""
        trials, local = pending[: self.group.size], None
        self.progress.begin_round(pending, self.group.size)

        def after_step(share: float) -> None:
            if stop.request.is_set:
                raise StoppedError("a signal has come.")
            self.progress.note(share)

        if self.group.rank < len(trials):
            with suppress(StoppedError):
                trial = trials[self.group.rank]
                local = trial.run(self.alone, after_step, lambda new: self._leads(trial, new))
            gc.collect()  # A trainer and its hooks refer to each other.
        finished = zip(trials, self.group.gather_values("scores", local), strict=False)
        for trial, scores in finished:
            if scores:
                self.scores[trial.key] = scores
                self.progress.finish(trial, scores["dev"][trial.entry.metric])
        if self.group.rank == 0:
            self._write_file()
        for other in (other for trial in trials for other in self.trials(trial.entry, trial.rate)):
            if other.key in self.scores and not self._leads(other, self.scores[other.key]):
                remove_folder(other.folder)

    def _leads(self, trial: Trial, scores: Scores) -> bool:
        """Whether no finished trial of the same rate is better. Any rate may still be chosen."""
        others = (t for t in self.trials(trial.entry, trial.rate) if t.key in self.scores)
        return all(_merit([scores], trial.entry.metric) >= self.merit([other]) for other in others)

    def conclude(self, entry: Entry) -> Result:
        """Choose the rate on `dev`, and keep the model of the seed that is best there."""
        rates = self.rates(entry)
        trials = self.trials(entry, rate := self.best_rate(entry, rates))
        seed = None
        if math.isfinite(self.merit(trials)[1]):
            self._keep(best := max(trials, key=lambda trial: self.merit([trial])))
            seed = best.seed
        by_rate = {r: self.merit(self.trials(entry, r))[0] for r in rates}
        return Result(entry, rate, by_rate, [self.scores[t.key]["test"] for t in trials], seed)

    def _keep(self, trial: Trial) -> None:
        folder = trial.entry.folder
        if (folder / TRIAL_FILE).is_file() and trial.key in (folder / TRIAL_FILE).read_text():
            return
        if not trial.folder.is_dir():  # It is on another host, or has been deleted.
            log.info("Training the best trial again, to keep its model: %s", trial)
            self.scores[trial.key] = trial.run(self.alone, lambda _: None, lambda _: True)
            self._write_file()
        record = {"key": trial.key, "rate": trial.rate, "seed": trial.seed}
        with replacing_files(folder) as partial:
            shutil.copytree(trial.folder / MODEL_FOLDER, partial, dirs_exist_ok=True)
            (partial / TRIAL_FILE).write_text(json.dumps(record | self.scores[trial.key], indent=1))


def _merit(scores: Sequence[Scores], metric: str) -> tuple[float, float]:
    score, loss = (fmean(each["dev"][name] for each in scores) for name in (metric, "loss"))
    return -math.inf if math.isnan(score) else score, -math.inf if math.isnan(loss) else -loss


class _Progress:
    """The ETA counts a round by its costliest trial, at the speed of this launch so far."""

    def __init__(self) -> None:
        self.started = self.last_shown = time.monotonic()
        self.finished = self.total = 0
        self.cost_done = self.round_cost = self.cost_left = 0.0

    def begin_round(self, pending: Sequence[Trial], worker_count: int) -> None:
        costs = [trial.entry.cost for trial in pending]
        rounds = [max(costs[n : n + worker_count]) for n in range(0, len(costs), worker_count)]
        self.cost_done += self.round_cost
        self.round_cost, self.cost_left = rounds[0], sum(rounds)
        self.total = self.finished + len(pending)

    def note(self, share: float) -> None:
        if time.monotonic() - self.last_shown >= SECONDS_BETWEEN_LINES:
            self._show(self.finished + 1, f"{share:.0%} of its steps", share)

    def finish(self, trial: Trial, score: float) -> None:
        self.finished += 1
        self._show(self.finished, f"{trial}: dev {trial.entry.metric} {score:.4f}", 1)

    def _show(self, number: int, text: str, share: float) -> None:
        self.last_shown, done = time.monotonic(), share * self.round_cost
        eta = (self.last_shown - self.started) * (self.cost_left - done) / (self.cost_done + done)
        log.info("trial %d/%d  %s  ETA %s", number, self.total, text, format_duration(eta))
