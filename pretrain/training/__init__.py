"""The loop, optimizers and schedules, evaluation, checkpoints and metrics."""
