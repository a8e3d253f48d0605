"""MLflow. Its environment variables choose the store and the experiment."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlflow
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from pretrain.callbacks.trackers.record import DEFAULT_PROJECT, Ending, Tracker

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class Mlflow(Tracker):
    def __init__(
        self, record_id: str | None, name: str, settings: Mapping[str, object], folder: Path
    ) -> None:
        self._client = mlflow.MlflowClient()
        if not (record_id and self._exists(record_id)):
            record_id = os.environ.get("MLFLOW_RUN_ID") or self._create(name)
        run = mlflow.start_run(record_id)
        self.id = run.info.run_id
        self.address = f"run {self.id} in {mlflow.get_tracking_uri()}"
        # MLflow refuses to change a parameter, so a value that a resume has changed becomes a tag.
        values, stored = {_key(k): str(v) for k, v in settings.items()}, run.data.params
        mlflow.log_params({key: value for key, value in values.items() if key not in stored})
        mlflow.set_tags(
            {
                f"latest.{key}": value
                for key, value in values.items()
                if stored.get(key, value) != value or f"latest.{key}" in run.data.tags
            }
        )

    def _create(self, name: str) -> str:
        """`start_run` would add tags with the user's name, the program and the git remote."""
        if chosen_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            experiment = mlflow.set_experiment(experiment_id=chosen_id)
        else:
            chosen_name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
            experiment = mlflow.set_experiment(chosen_name or DEFAULT_PROJECT)
        tags = {"mlflow.source.name": "pretrain"}
        return str(self._client.create_run(experiment.experiment_id, None, tags, name).info.run_id)

    def _exists(self, record_id: str) -> bool:
        """The user may have deleted the record, or chosen another store."""
        try:
            return bool(self._client.get_run(record_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def send(self, rows: Sequence[Mapping[str, float]]) -> None:
        milliseconds = round(1000 * time.time())
        metrics = [
            Metric(_key(name), value, milliseconds, int(row["step"]))
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        self._client.log_batch(self.id, metrics, synchronous=True)

    def end(self, ending: Ending) -> None:
        mlflow.end_run(_STATUSES[ending])


def _key(name: str) -> str:
    """The name of a corpus or a probe may have characters that MLflow refuses."""
    return re.sub(r"[^\w\-./ ]", "_", name)


TRACKER = Mlflow
