"""OUTPUT_DIR/best, which is the export of the best pinned checkpoint."""

import logging
import math
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pretrain.checkpoint.migrate import BEST_HISTORY_FOLDER
from pretrain.checkpoint.output_folder import BEST_FOLDER, METRICS_FILE
from pretrain.checkpoint.state import (
    Criterion,
    DamagedCheckpointError,
    FileName,
    State,
    is_plain_file,
    measured_on,
)
from pretrain.checkpoint.store import MODEL_FOLDER, Checkpoint, Checkpoints
from pretrain.config.schema import Mode
from pretrain.errors import InputError, SettingError
from pretrain.files import atomic_folder, file_digest, remove_folder, replacing_files
from pretrain.monitoring.metrics import sample_rows

log = logging.getLogger(__name__)

RECORD_FILE = "best.json"


class BestRecord(BaseModel):
    """The content of best.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    step: int
    metric: str
    mode: Mode
    value: float
    metrics: dict[str, float]  # All finite metrics of that step's evaluation.
    digests: dict[str, str]  # As in a checkpoint. They tell what the metrics were measured on.
    weights: dict[FileName, str]  # Each file's SHA-256.

    @property
    def criterion(self) -> Criterion:
        text_digest = measured_on(self.metric, self.digests)
        return Criterion(metric=self.metric, mode=self.mode, measured_on=text_digest)


def read_record(folder: Path) -> BestRecord | None:
    try:
        return BestRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
    except (OSError, ValueError):
        return None


def _intact_record(folder: Path) -> BestRecord | None:
    """The record, if the folder has the weights that it describes."""
    record = read_record(folder)
    files = record.weights.items() if record else ()
    is_intact = all(is_plain_file(folder, n) and file_digest(folder / n) == sha for n, sha in files)
    return record if is_intact else None


def check_replaceable(output_dir: Path) -> None:
    folder = output_dir / BEST_FOLDER
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_empty or _intact_record(folder)):
        raise SettingError(
            "execution.keep_best",
            f"the run would replace {folder}, which no run has written, or which has been altered "
            "since. Move it away, and run the same command again.",
        )


def export_best(pinned: Checkpoint, output_dir: Path) -> None:
    state, criterion = pinned.state, pinned.state.best_by
    assert criterion
    record = BestRecord(
        step=state.step,
        metric=criterion.metric,
        mode=criterion.mode,
        value=state.held_out[criterion.metric],
        metrics={name: value for name, value in state.held_out.items() if math.isfinite(value)},
        digests=state.digests,
        weights=pinned.exported.tensor_files,
    )
    if record != read_record(output_dir / BEST_FOLDER):
        # This imports torch, which a rewind otherwise does without.
        from pretrain.export.model import write_export

        with replacing_files(output_dir / BEST_FOLDER) as folder:
            write_export(pinned.exported, folder, output_dir / BEST_FOLDER)
            (folder / RECORD_FILE).write_text(record.model_dump_json(indent=1), encoding="utf-8")


def restore_best(
    output_dir: Path, step: int, criterion: Criterion | None = None
) -> Checkpoint | None:
    """Make best/ the best model on disk up to `step`, by default by its present criterion.

    If none was measured in that way, it gets the latest model that was the best in any way.
    """
    store, record = Checkpoints(output_dir), _intact_record(output_dir / BEST_FOLDER)
    if not (criterion := criterion or (record.criterion if record else None)):
        return None
    best = _best_on_disk(store, criterion, step)
    if best and best.state.best_by != criterion:
        best = store.write(best.state.model_copy(update={"best_by": criterion}), best.copy_exported)
    if best is None:
        earlier = [each for each in store.pinned() if each.step <= step and _is_intact(each)]
        shown = [e for e in earlier if record and e.state.best_by == record.criterion]
        best = next(reversed(shown or earlier), None)
    if best:
        export_best(best, output_dir)
    elif record and record.step > step:
        remove_folder(output_dir / BEST_FOLDER)
    return best


def _best_on_disk(store: Checkpoints, criterion: Criterion, step: int) -> Checkpoint | None:
    """A full checkpoint competes too, for a run whose criterion is new."""
    candidates = [
        each
        for each in (*store.pinned(), *store.full())
        if each.step <= step and criterion.value_in(each.state) is not None
    ]
    if latest := max(candidates, key=lambda each: each.step, default=None):
        first_step = criterion.comparable_from(latest.config, latest.step)
        candidates = [each for each in candidates if each.step >= first_step]
    candidates.sort(key=lambda each: (each.step, each.state.best_by != criterion))
    while True:
        best, best_value = None, None
        for each in candidates:
            if criterion.is_better(value := criterion.value_in(each.state), best_value):
                best, best_value = each, value
        if best is None or _is_intact(best):
            return best
        log.warning("%s is damaged, so it cannot be the best model.", best.folder)
        candidates.remove(best)


def _is_intact(checkpoint: Checkpoint) -> bool:
    with suppress(DamagedCheckpointError):
        return bool(Checkpoint.open(checkpoint.folder))
    return False


def pin_exports(output_dir: Path, run_state: State) -> None:
    """Give a pinned checkpoint to each best model that exists only as an export.

    Its checkpoint may be lost, or a release without pinned checkpoints may have written it.
    """
    store, history = Checkpoints(output_dir), output_dir / BEST_HISTORY_FOLDER
    for folder in [output_dir / BEST_FOLDER, *sorted(history.glob("[!.]*"))]:
        if not (record := _intact_record(folder)):
            continue
        same_step = (each for each in store.pinned() if each.step == record.step)
        if not any(_is_intact(p) for p in same_step if p.state.best_by == record.criterion):
            log_file = output_dir / METRICS_FILE
            rows = sample_rows(log_file, record.step) if log_file.exists() else []
            changes = {
                "step": record.step,
                "tokens": int(rows[-1]["tokens"]) if rows else 0,
                "held_out": record.metrics,
                "digests": record.digests,
                "best_by": record.criterion,
                "average": None,
                "exports_average": False,
            }
            state = run_state.model_copy(update=changes)
            pinned = store.write(state, partial(_copy_as_model, folder))
            if folder.name == "dropped":
                store.drop(pinned)
        if folder.parent == history:
            remove_folder(folder)
    with suppress(OSError):
        history.rmdir()


def _copy_as_model(export: Path, checkpoint: Path) -> None:
    left_out = [RECORD_FILE, "README.md", "training-curves.png"]
    _copy_plain_files(export, checkpoint / MODEL_FOLDER, left_out)


def _copy_plain_files(folder: Path, target: Path, left_out: list[str]) -> None:
    """The folder may come from someone else, so links and hidden files are left out too."""

    def ignored(parent: str, names: list[str]) -> list[str]:
        return [n for n in names if n in left_out or n[0] == "." or Path(parent, n).is_symlink()]

    shutil.copytree(folder, target, ignore=ignored, dirs_exist_ok=True)


def copy_best_model(folder: Path, target: Path) -> BestRecord:
    with atomic_folder(target, replaces=False) as copy:
        _copy_plain_files(folder, copy, [])
        if not (record := _intact_record(copy)):
            raise InputError(
                f"the weights in {folder} are not those that its {RECORD_FILE} describes. If a run "
                "has just replaced them, run the same command again. Otherwise restore the folder."
            )
    return record
