from types import SimpleNamespace

from pretrain.callbacks import progress
from support.callbacks import callback_for


def test_the_eta_leaves_out_the_evaluation_before_step_1(workspace, monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    callback = callback_for(progress.Progress, workspace.config(), step_count=11)
    now = 600
    callback.on_log({"eval/loss": 5.0})
    callback.before_step()
    now, callback.trainer.step = 602, 1
    callback.on_log({"loss": 5.0, "grad_norm": 1.0, "lr": 0.1, "tokens_per_second": 9.0})
    assert capsys.readouterr().out.endswith("ETA 00:20\n")
