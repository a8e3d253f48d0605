"""Weights & Biases. Its environment variables choose the account, the project and the mode."""

import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import wandb

from pretrain.callbacks.trackers.record import DEFAULT_PROJECT, Ending, Tracker


class WeightsAndBiases(Tracker):
    def __init__(
        self, record_id: str | None, name: str, settings: Mapping[str, object], folder: Path
    ) -> None:
        defaults = {"WANDB_PROJECT": DEFAULT_PROJECT, "WANDB_NAME": name, "WANDB_DIR": str(folder)}
        os.environ.update(defaults | os.environ)
        # The console and the code would be this process's.
        options = wandb.Settings(console="off", save_code=False)
        wandb.setup()  # It refuses a bad variable, which must not be taken for a deleted record.
        try:
            resume: Literal["must", "allow"] = "must" if record_id else "allow"
            self._run = wandb.init(id=record_id, resume=resume, settings=options)
        except wandb.errors.UsageError:
            if not record_id:
                raise
            # The user has deleted the record, and W&B would refuse its id again and again.
            self._run = wandb.init(id=secrets.token_hex(4), resume="allow", settings=options)
        self._run.config.update(dict(settings), allow_val_change=True)
        self.id = self._run.id
        self.address = self._run.url or str(Path(self._run.dir).parent)
        if self._run.url:  # A killed launch may not have uploaded all that it had sent.
            self.last_step = self._run.step - 1

    def send(self, rows: Sequence[Mapping[str, float]]) -> None:
        for row in rows:
            metrics = {name: value for name, value in row.items() if name != "step"}
            self._run.log(metrics, step=int(row["step"]), commit=True)

    def end(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))


TRACKER = WeightsAndBiases
