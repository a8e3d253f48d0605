import json
import os
import shutil

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.checkpoint import snapshot
from support.reference import relative_error
from support.workspace import DROPOUT, ELECTRA, assert_refused, read_metrics, read_weights

RUN = [
    *ELECTRA,
    *DROPOUT,
    "optimizer={name: adamw, lr: 0.01}",
    "schedule={name: linear, warmup_steps: 3}",
    "train={steps: 8, batch_size: 10}",
    "execution={checkpoint_every: 2, keep_last_checkpoints: null}",
]


def checkpoint(out, step):
    return out / "checkpoints" / f"step-{step:08d}"


def kept(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def as_if_killed_after(out, step, name):
    """A copy whose logs run on past its newest checkpoint, and end in a torn row."""
    copy = shutil.copytree(out, out.with_name(name), ignore=shutil.ignore_patterns("export"))
    for later in range(step + 1, 9):
        shutil.rmtree(checkpoint(copy, later), ignore_errors=True)
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    return copy


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (2, []),
        (4, []),
        (6, []),
        (4, ["execution.precision=bf16"]),
        (4, ["execution.precision=fp16"]),
        (4, ["optimizer={name: sgd, momentum: 0.9}"]),
        (4, ["optimizer.name=lamb", "objective.embeddings=disentangled"]),
        (
            4,
            [
                "objective={name: contrastive, learn_temperature: true}",
                "model.architecture=electra",
            ],
        ),
    ],
    ids=[
        "in warm-up",
        "at an epoch's end",
        "in decay",
        "bf16",
        "fp16",
        "momentum",
        "lamb",
        "temperature",
    ],
)
@pytest.mark.slow
def test_resume_is_as_if_never_stopped(workspace, step, options):
    whole = workspace.train("whole", *RUN, *options)
    resumed = as_if_killed_after(whole, step, "resumed")
    result = workspace.run("train", *RUN, *options, name="resumed")
    assert f"Resuming from {checkpoint(resumed, step)}" in result.stdout
    assert read_metrics(resumed) == read_metrics(whole)
    assert relative_error(read_weights(resumed / "export"), read_weights(whole / "export")) == 0
    moments = [load_file(checkpoint(out, 8) / "optimizer.safetensors") for out in (resumed, whole)]
    assert relative_error(*moments) == 0
    events = EventAccumulator(str(resumed / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 9))


def test_both_networks_move_and_share_embeddings_after_a_resume(workspace):
    out = workspace.train("out", *ELECTRA, "train.steps=1")
    before = read_weights(out / "export")
    after = read_weights(workspace.train("out", *ELECTRA, "train.steps=2") / "export")
    name = "electra.encoder.layer.0.output.dense.weight"
    for network in (".", "generator"):
        assert not torch.equal(after[f"{network}/{name}"], before[f"{network}/{name}"])
    name = "electra.embeddings.word_embeddings.weight"
    assert torch.equal(after[f"./{name}"], after[f"generator/{name}"])
    assert not torch.equal(after[f"./{name}"], before[f"./{name}"])


@pytest.mark.parametrize("name", ["optimizer.safetensors", "model/model.safetensors", "state.json"])
def test_truncated_checkpoint_gives_way_to_the_one_before(workspace, name):
    whole = workspace.train("whole", *RUN)
    out = as_if_killed_after(whole, 6, "out")
    os.truncate(checkpoint(out, 6) / name, 100)
    result = workspace.run("train", *RUN)
    assert f"step-00000006/{name}" in result.stderr
    assert "Using the checkpoint of step 4" in result.stderr
    assert read_metrics(out) == read_metrics(whole)
    assert "step-00000006.damaged" in kept(out)


def test_run_with_no_intact_checkpoint_is_not_started_afresh(workspace):
    out = workspace.train("out")
    (checkpoint(out, 2) / "optimizer.safetensors").unlink()
    assert_refused(workspace.run("train"), "no checkpoint is intact")
    assert len(read_metrics(out)) == 2


def test_failed_save_leaves_the_last_checkpoint_alone(workspace, monkeypatch):
    out = workspace.train("out")

    def fill_the_disk(tensors, path):
        raise OSError(28, "No space left on device", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "save_file", fill_the_disk)
        result = workspace.run("train", "train.steps=4")
    assert (result.status, "No space left on device" in result.stderr) == (1, True)
    assert kept(out) == ["step-00000002"]
    assert [row["step"] for row in read_metrics(workspace.train("out", "train.steps=4"))] == [
        1,
        2,
        3,
        4,
    ]


def test_keeps_the_last_n_and_every_nth(workspace):
    keeping = "execution={checkpoint_every: 2, keep_last_checkpoints: 2, keep_checkpoints_every: 5}"
    out = workspace.train("out", "train.steps=13", keeping)
    assert kept(out) == [f"step-{step:08d}" for step in (5, 10, 12, 13)]


def test_checkpoint_has_a_version_and_no_pickle(workspace):
    folder = checkpoint(workspace.train("out", *RUN), 8)
    assert {path.suffix for path in folder.rglob("*") if path.is_file()} == {
        ".json",
        ".safetensors",
    }
    state = json.loads((folder / "state.json").read_text())
    assert state["format_version"] == 3
    (folder / "state.json").write_text(json.dumps(state | {"format_version": 99}))
    assert_refused(workspace.run("train", *RUN), "checkpoint format 99", "Upgrade")


def test_finished_run_is_left_as_it_is(workspace):
    out = workspace.train("out")
    logged = (out / "metrics.jsonl").read_text()
    shutil.rmtree(out / "export")
    assert "done already" in workspace.run("train").stdout
    assert (out / "metrics.jsonl").read_text() == logged
    assert (out / "export/model.safetensors").exists()


@pytest.mark.parametrize(
    ("first", "change", "fragment"),
    [
        ([], "seed=1", "seed from 0 to 1"),
        ([], "train.batch_size=12", "train.batch_size from 11 to 12"),
        ([], "optimizer.lr=0.2", "optimizer.lr from 0.1 to 0.2"),
        ([], "model.config.hidden_size=32", "model.config.hidden_size from 16 to 32"),
        ([], "data.train={root}/eval.txt", "data.train: cannot resume"),
        ([], "train.steps=1", "would end at step 1"),
        ([], "schedule.warmup_steps=5", "the rate that step 1 had"),
        (["schedule.name=linear"], "train.steps=9", "train.steps: cannot resume"),
        (["train.loss_normalization=local"], "execution.micro_batch_size=2", "from 3 to 2"),
    ],
)
def test_resume_that_would_change_what_is_learned_is_refused(workspace, first, change, fragment):
    out = workspace.train("out", *first)
    saved = (out / "config.yaml").read_text()
    result = workspace.run("train", *first, change.format(root=workspace.root))
    new_run = f"model.init_from={checkpoint(out, 2)}/model"
    assert_refused(result, fragment, "--accept-changed-data" if "data.train" in change else new_run)
    assert (out / "config.yaml").read_text() == saved


def test_resume_survives_moved_files_and_a_lost_cache(workspace):
    start = shutil.copytree(workspace.train("start") / "export", workspace.root / "weights")
    options = [f"model.init_from={start}", "tokenizer=null"]
    whole = workspace.train("whole", *options, "train.steps=4")
    workspace.train("out", *options).rename(workspace.root / "moved")
    corpus = (workspace.root / "train.txt").rename(workspace.root / "elsewhere.txt")
    shutil.rmtree(start)
    shutil.rmtree(workspace.root / "cache")
    moved = workspace.train("moved", *options, f"data.train={corpus}", "train.steps=4")
    assert read_metrics(moved) == read_metrics(whole)


def test_changed_micro_batch_size_is_noted(workspace):
    workspace.train("out")
    result = workspace.run("train", "train.steps=3", "execution.micro_batch_size=4")
    assert result.status == 0
    assert "micro_batch_size was 3 and is now 4, which changes dropout" in result.stderr


def test_second_run_on_one_folder_is_refused(workspace):
    with FileLock(workspace.train("out") / ".lock"):
        assert_refused(workspace.run("train"), "another run is using")


@pytest.mark.parametrize("name", ["config.yaml", "export/model.safetensors"])
def test_files_that_are_not_ours_are_not_overwritten(workspace, name):
    path = workspace.write(f"out/{name}", "mine")
    assert_refused(workspace.run("train"), "would overwrite")
    assert path.read_text() == "mine"


def test_what_the_user_adds_to_an_export_survives_reruns(workspace):
    export = workspace.train("out") / "export"
    card, before = workspace.write("out/export/README.md", "mine"), read_weights(export)
    edited = workspace.write("out/export/tokenizer_config.json", "{}")
    workspace.train("out")
    assert (card.read_text(), edited.read_text()) == ("mine", "{}")
    out = workspace.train("out", "train.steps=3")
    assert card.read_text() == "mine"
    assert relative_error(read_weights(export), read_weights(checkpoint(out, 3) / "model")) == 0
    assert relative_error(read_weights(export), before) > 0


def test_milestones_outlive_a_change_of_their_interval(workspace):
    keeping = "execution={keep_last_checkpoints: 1, keep_checkpoints_every: 2}"
    workspace.train("out", "train.steps=5", keeping)
    out = workspace.train("out", "train.steps=7", "execution.keep_checkpoints_every=null")
    assert kept(out) == [f"step-{step:08d}" for step in (2, 4, 7)]


def test_resume_does_not_need_a_relative_init_from_any_more(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    start = workspace.train("start")
    workspace.train("out", "model.init_from=start/export")
    shutil.rmtree(start)
    assert (
        len(read_metrics(workspace.train("out", "model.init_from=start/export", "train.steps=3")))
        == 3
    )


def test_wsd_run_may_be_made_longer_until_its_decay_begins(workspace):
    wsd = ["schedule={name: wsd, decay_ratio: 0.25}", *RUN[-1:]]
    whole = workspace.train("whole", *wsd, "train.steps=12")
    as_if_killed_after(workspace.train("short", *wsd, "train.steps=8"), 6, "out")
    assert read_metrics(workspace.train("out", *wsd, "train.steps=12")) == read_metrics(whole)
    assert_refused(workspace.run("train", *wsd, "train.steps=12", name="short"), "rate that step 8")
