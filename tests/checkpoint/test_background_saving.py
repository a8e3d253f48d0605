"""Checkpoints that are written while training goes on."""

import threading

from benchmarks.disturbing import outcome
from pretrain.checkpoint import snapshot
from pretrain.checkpoint.store import Checkpoints
from pretrain.training import trainer
from support.workspace import DROPOUT, ELECTRA, read_metrics

RUN = [
    *ELECTRA,
    *DROPOUT,
    "objective.embeddings=disentangled",
    "optimizer={name: adamw, lr: 0.01}",
    "execution={checkpoint_every: 4, keep_last_checkpoints: null}",
]


def after_each_step(monkeypatch, act):
    take_step = trainer.Trainer.take_step
    monkeypatch.setattr(trainer.Trainer, "take_step", lambda t: (take_step(t), act(t.step))[0])


def test_a_slow_write_holds_its_own_step_and_appears_only_when_whole(workspace, monkeypatch):
    go_on, write, seen = threading.Event(), Checkpoints.write, []
    checkpoints = Checkpoints(workspace.root / "out")

    def slow_write(*arguments):
        assert go_on.wait(timeout=60), "training waited for the write"
        return write(*arguments)

    def release_at_step_7(step):
        if step == 7:
            seen.extend(checkpoints.steps())
            go_on.set()

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "write", slow_write)
        after_each_step(patch, release_at_step_7)
        out = workspace.train("out", *RUN, "train.steps=9")
    assert (seen, checkpoints.steps()) == ([], [4, 8, 9])
    stopped_at_4 = Checkpoints(workspace.train("short", *RUN, "train.steps=4")).path(4)
    names = [path.relative_to(stopped_at_4) for path in stopped_at_4.rglob("*.safetensors")]
    assert len(names) == 4
    for name in names:
        assert (checkpoints.path(4) / name).read_bytes() == (stopped_at_4 / name).read_bytes()
    assert outcome(workspace.train("short", *RUN, "train.steps=9")) == outcome(out)


def test_a_failed_write_ends_the_run_at_the_next_step(workspace, monkeypatch):
    out = workspace.train("out", *RUN, "train.steps=2")

    def fill_the_disk(tensors, path):
        raise OSError(28, "No space left on device", str(path))

    def wait_for_the_write(step):
        for thread in threading.enumerate():
            if thread.name.startswith("checkpoint"):
                thread.join(timeout=2)

    monkeypatch.setattr(snapshot, "save_file", fill_the_disk)
    after_each_step(monkeypatch, wait_for_the_write)
    result = workspace.run("train", *RUN, "train.steps=100")
    assert result.status == 1
    assert "No space left on device. What was saved before is intact." in result.stderr
    assert read_metrics(out)[-1]["step"] == 4
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-00000002"]
