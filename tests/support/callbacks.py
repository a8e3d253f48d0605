"""Driving one callback with made-up steps."""

from types import SimpleNamespace


def callback_for(kind, config, step_count=2000):
    """The callback, with only as much of a run around it as its moments read."""
    timeline = SimpleNamespace(task_changes=set)
    plan = SimpleNamespace(config=config, step_count=step_count, digests={}, timeline=timeline)
    saver = SimpleNamespace(wait=lambda: None, checkpoints=SimpleNamespace(steps=list))
    callback = kind(SimpleNamespace(trainer=SimpleNamespace(plan=plan, step=0), saver=saver))
    callback.on_start()
    return callback
