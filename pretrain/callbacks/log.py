"""Writes the metrics to metrics.jsonl and to TensorBoard, and the samples to a separate file."""

import json
import os
import textwrap
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import yaml
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from pretrain.callbacks.base import Callback
from pretrain.checkpoint.output_folder import (
    METRICS_FILE,
    SAMPLES_FILE,
    TENSORBOARD_FOLDER,
)
from pretrain.config.keys import flatten, without_custom_options
from pretrain.files import atomic_file, explaining_disk_errors
from pretrain.monitoring.metrics import as_json

# TensorBoard reads the files in the order of their names, and keeps the first hyperparameters that
# it finds. So they have a file of their own that comes first, and each launch replaces it.
HYPERPARAMETER_FILE = "events.out.tfevents.0.hyperparameters"
_FILE_VERSION = "brain.Event:2"


class _LogFile(Callback):
    is_on_every_worker = False
    _file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        assert self._file
        with explaining_disk_errors(self.output_dir):
            self._file.write(data)
            self._file.flush()

    def before_save(self) -> None:
        """A resume will not log these steps again, so they must be on the disk."""
        assert self._file
        with explaining_disk_errors(self.output_dir):
            os.fsync(self._file.fileno())

    def close(self, error: BaseException | None) -> None:
        if self._file:
            with suppress(OSError):  # `write` has raised the same error already.
                self._file.close()


class JsonLog(_LogFile):
    def on_start(self) -> None:
        self._file = (self.output_dir / METRICS_FILE).open("ab")

    def on_log(self, metrics: Mapping[str, float]) -> None:
        self.write(f"{as_json({'step': self.step, **metrics})}\n".encode())


class SampleLog(Callback):
    """The samples quote held-out text, so they stay out of the logs that people share."""

    is_on_every_worker = False

    def on_log(self, metrics: Mapping[str, float]) -> None:
        path = self.output_dir / SAMPLES_FILE
        for name, text in self.run.texts.items():
            with explaining_disk_errors(self.output_dir), path.open("ab") as file:
                file.write(f"== {name} of step {self.step}\n{text}\n\n".encode())


class TensorBoardLog(_LogFile):
    """torch's `SummaryWriter` is not used, because it writes in a thread that hides a full disk."""

    def on_start(self) -> None:
        folder, first_step = self.output_dir / TENSORBOARD_FOLDER, self.run.first_unlogged_step
        # Logs are often shared, so they get no option that may be a secret.
        config = without_custom_options(self.config.model_dump(mode="json"))
        with explaining_disk_errors(self.output_dir):
            folder.mkdir(exist_ok=True)
            self._file = (folder / f"events.out.tfevents.{time.time():.6f}.pretrain").open("wb")
            with atomic_file(folder / HYPERPARAMETER_FILE) as path, path.open("wb") as file:
                _add_event(file, file_version=_FILE_VERSION)
                _add_event(file, summary=hparams_pb(_hyperparameters(config)))
        _add_event(self, file_version=_FILE_VERSION)
        # This event makes TensorBoard drop what older files have from that step on.
        _add_event(self, step=first_step, session_log=SessionLog(status=SessionLog.START))
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        # TensorBoard renders Markdown, in which indented text is shown as it is.
        _add_event(self, step=first_step, summary=text_pb("config", textwrap.indent(text, "    ")))

    def on_log(self, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        _add_event(self, step=self.step, summary=Summary(value=values))


def _hyperparameters(config: Mapping[str, Any]) -> dict[str, object]:
    values = {key: value for key, value in flatten(config).items() if value is not None}
    return {k: v if isinstance(v, int | float | str) else json.dumps(v) for k, v in values.items()}


def _add_event(file: Any, **fields: Any) -> None:
    RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
