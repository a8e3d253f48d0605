"""The curves on the model card, and pushing an export to a stand-in for the hub on loopback."""

import json
import shutil
import sys

import pytest
from huggingface_hub import constants

from pretrain.export import card
from pretrain.monitoring import metrics
from support.hub import running_hub
from support.probes import plain_scores, write_probes
from support.workspace import ELECTRA, assert_refused, read_metrics, run_command

NAME = "someone/tiny"


@pytest.fixture(scope="module")
def run(shared_workspace):
    settings = ["execution={eval_every: 10, checkpoint_every: 20}", "train.steps=21"]
    return shared_workspace.train("out", shared_workspace.with_eval, *ELECTRA, *settings)


@pytest.fixture
def drawn(monkeypatch):
    """The steps and the metrics of each picture, which is not drawn, to save time."""
    pictures = []

    def note(runs, names, *_):
        pictures.append(([row["step"] for rows in runs.values() for row in rows], names))

    monkeypatch.setattr(card, "draw_curves", note)
    return pictures


def test_the_card_shows_the_curves(run):
    card = (run / "export/README.md").read_text()
    assert "](training-curves.png)" in card
    assert (run / "export/training-curves.png").read_bytes().startswith(b"\x89PNG")
    table = card[card.index("| step | `eval/loss` |") :].split("\n\n")[0].splitlines()[2:]
    expected = [
        [r["step"], round(r["eval/loss"], 4)] for r in read_metrics(run) if "eval/loss" in r
    ]
    assert [list(map(float, line.split("|")[1:3])) for line in table] == expected


def test_the_card_shows_each_probe_score_beside_its_baselines(workspace):
    out = workspace.train("out", *write_probes(workspace.root), "optimizer.lr=1")
    lines = (out / "export/README.md").read_text().splitlines()
    table = [line.split("|")[1:-1] for line in lines if line.startswith("| `probe")]
    shown = {name.strip("` "): list(map(float, values)) for name, *values in table}
    start, prefixes = read_metrics(out)[0], ("probe", "probe_chance", "probe_baseline")
    assert shown == {
        name: pytest.approx(
            [score, *(start[name.replace("probe", prefix)] for prefix in prefixes)], abs=1e-4
        )
        for name, score in plain_scores(out / "export").items()
    }
    assert any(line.startswith("| step | `probe/") for line in lines)


def test_the_curves_end_at_the_exported_step(run, tmp_path, drawn):
    assert run_command("export", run / "checkpoints/step-00000020", tmp_path / "a").status == 0
    assert run_command("export", run, tmp_path / "b", "--average-last", 2).status == 0
    assert [steps for steps, _ in drawn] == [list(range(21)), list(range(22))]
    assert {"loss", "eval/loss", "eval/loss/rtd", "eval/discriminator_auc"} <= set(drawn[0][1])
    assert "| 21 |" not in (tmp_path / "a/README.md").read_text()


def test_a_card_parses_few_lines_of_a_long_log(run, tmp_path, drawn, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "copy")
    lines = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "metrics.jsonl").write_text("".join([*lines[:5], lines[5] * 30_000, *lines[6:]]))
    parsed, parse = [], metrics.parse_row
    monkeypatch.setattr(metrics, "parse_row", lambda line: parsed.append(line) or parse(line))
    assert run_command("export", copy, tmp_path / "a").status == 0
    assert len(parsed) < 3000
    assert {0, 1, 10, 19, 20, 21} <= set(drawn[0][0])
    cards = [(folder / "README.md").read_text() for folder in (run / "export", tmp_path / "a")]
    assert len({card[card.index("| step |") : card.index("## Config")] for card in cards}) == 1


@pytest.mark.parametrize("log", [None, "", json.dumps({"step": 21, "loss": 1.0, "tokens": 5})])
def test_without_its_own_log_a_checkpoint_gets_no_curves(run, tmp_path, log):
    shutil.copytree(run / "checkpoints", tmp_path / "copy/checkpoints")
    if log is not None:
        (tmp_path / "copy/metrics.jsonl").write_text(log)
    assert run_command("export", tmp_path / "copy", tmp_path / "a").status == 0
    assert "Curves" not in (tmp_path / "a/README.md").read_text()


def test_an_export_does_not_fail_for_want_of_its_picture(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run_command("export", run, tmp_path / "a")
    assert (result.status, "no picture of the curves" in result.stdout) == (0, True)
    assert ".png" not in (tmp_path / "a/README.md").read_text()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        hub.writers["someone"] = "hf_write"
        monkeypatch.setenv("HF_TOKEN", "hf_write")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # The stand-in has only LFS.
        yield hub


def test_a_push_uploads_the_whole_export_to_a_private_repository(run, hub, tmp_path):
    result = run_command("export", run, tmp_path / "a", "--push-to-hub", "tiny")
    assert f"{hub.url}/{NAME}, which is private" in result.stdout
    assert hub.is_private == {NAME: True}
    _, files = hub.revisions[NAME, "main"]
    paths = [path for path in (tmp_path / "a").rglob("*") if path.is_file()]
    assert files == {str(path.relative_to(tmp_path / "a")): path.read_bytes() for path in paths}
    assert {"README.md", "training-curves.png", "generator/model.safetensors"} <= set(files)
    assert not any(str(run.parent).encode() in content for content in files.values())


def test_the_best_model_can_be_pushed(workspace, hub):
    out = workspace.train("out", workspace.with_eval, "execution.keep_best=eval/loss")
    best, copy = out / "best", workspace.root / "copy"
    expected = {path.name: path.read_bytes() for path in best.iterdir()}
    (best / "link.txt").symlink_to(out / "config.yaml")
    assert_refused(run_command("export", best, copy, "--average-last", 2), "needs a checkpoint")
    assert_refused(run_command("export", best, best / "copy"), "is inside")
    assert run_command("export", best, copy, "--push-to-hub", NAME).status == 0
    assert hub.revisions[NAME, "main"][1] == expected
    (best / "model.safetensors").write_bytes(b"damaged")
    assert_refused(run_command("export", best, out / "other"), "best.json describes")
    assert not (out / "other").exists()


def test_a_public_repository_gets_nothing_without_the_flag(run, hub, tmp_path):
    hub.is_private[NAME] = False
    commit = hub.commit_files(NAME, {"notes.txt": b"mine"})
    assert_refused(run_command("export", run, tmp_path / "a", "--push-to-hub", NAME), "--public")
    assert (hub.revisions[NAME, "main"][0], hub.large_files) == (commit, {})
    assert not (tmp_path / "a").exists()


def test_a_push_replaces_the_whole_model_and_keeps_other_files(run, hub, tmp_path, drawn):
    others = [".gitattributes", "LICENSE", "my_config.json", "v1/model.safetensors", "a/vocab.txt"]
    stale = ["modules.json", "1_Pooling/config.json", "pytorch_model.bin", "adapter_config.json"]
    stale += ["model.safetensors.index.json", "onnx/model.onnx", "generator/merges.txt"]
    hub.is_private[NAME] = False
    hub.commit_files(NAME, dict.fromkeys([*others, *stale, "model.safetensors"], b"old"))
    revision_count, folder = len(hub.revisions), tmp_path / "a"
    result = run_command("export", run, folder, "--push-to-hub", NAME, "--public")
    assert all(words in result.stdout for words in ["which is public", *stale])
    new = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    assert hub.revisions[NAME, "main"][1] == dict.fromkeys(others, b"old") | new
    assert len(hub.revisions) == revision_count + 1


def test_a_push_that_cannot_work_is_refused_before_the_export(run, hub, tmp_path, monkeypatch):
    def push(name):
        return run_command("export", run, tmp_path / "a", "--push-to-hub", name)

    assert_refused(push("a/b/c"), "OWNER/MODEL")
    assert_refused(push("other/tiny"), "does not let you write to 'other/tiny'")
    assert_refused(run_command("export", run, tmp_path / "a", "--public"), "--push-to-hub")
    monkeypatch.delenv("HF_TOKEN")
    assert_refused(push(NAME), "hf auth login")
    assert not (tmp_path / "a").exists()
    assert not hub.revisions


def test_a_failed_upload_keeps_the_export_and_says_how_to_finish(run, hub, tmp_path, drawn):
    hub.is_full = True
    result = run_command("export", run, tmp_path / "a", "--push-to-hub", NAME)
    assert result.status == 1
    assert "The storage is full" in result.stderr
    assert "again with another folder" in result.stderr
    assert (tmp_path / "a/model.safetensors").exists()
