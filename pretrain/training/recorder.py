"""Everything that worker 0 writes while the run goes on: logs, progress and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pretrain.training.checkpoints import Checkpoints
from pretrain.training.metrics import MetricsLog
from pretrain.training.output_folder import save_config
from pretrain.training.progress import Progress
from pretrain.training.trainer import Trainer


class Recorder:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.config = trainer.plan.config
        self.output_dir = Path(self.config.output_dir)
        self.checkpoints = Checkpoints(self.output_dir)
        self.newest_checkpoint = trainer.plan.checkpoint
        self.checkpoints.set_aside_after(trainer.step)
        save_config(self.config)
        self.log = MetricsLog(self.output_dir, first_step=trainer.step + 1 if trainer.step else 0)
        self.progress = Progress(trainer.step, trainer.plan.step_count)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Called after every step, with no metrics if it is not a logged one."""
        if self.trainer.step:
            self.progress.advance()
        if metrics:
            self.log.write(self.trainer.step, metrics)
            self.progress.show(self.trainer.step, metrics)

    def save(self) -> None:
        self.log.flush_to_disk()  # A resume will not log these steps again.
        self.newest_checkpoint = self.trainer.save(self.checkpoints)
        self.checkpoints.prune(self.config.execution)

    def export(self) -> dict[str, str]:
        """Returns the SHA-256 of each file of weights, by its name in the export."""
        assert self.newest_checkpoint is not None
        self.newest_checkpoint.export(self.output_dir / "export")
        return self.newest_checkpoint.weights_digests

    def close(self) -> None:
        self.progress.close()
        self.log.close()
