"""Probes in a run and in `pretrain probe`, compared with scores that are computed plainly."""

import json
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from pretrain.callbacks.probes import TextEncoder
from pretrain.checkpoint.output_folder import STOP_FILE
from support.launching import run_jobs
from support.probes import TEST, TRAIN, plain_scores, scores_in, write_probes, write_table
from support.workspace import (
    DROPOUT,
    ELECTRA,
    MODERNBERT,
    assert_refused,
    read_metrics,
    run_command,
)

BITWISE = [*DROPOUT, "execution={bitwise: true, eval_every: 1}"]
OTHER_RUN = """\
output_dir: no-such-run
model: {architecture: modernbert, config: {hidden_size: 64}}
tokenizer: {train: {vocab_size: 99}}
data: {train: no-such-text.txt, max_length: 48}
execution: {threads: 1, device: cpu}
"""


@pytest.fixture(scope="module")
def probes(shared_workspace):
    return write_probes(shared_workspace.root)


@pytest.fixture(scope="module")
def trained(shared_workspace, probes):
    """A run without `data.eval`."""
    result = shared_workspace.run("train", *probes, *BITWISE, name="probed")
    assert result.status == 0, result.stderr
    return shared_workspace.root / "probed", result.stdout


def probe(workspace, name, *arguments):
    result = workspace.run("probe", *arguments, name=name)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


def weights_of(output_dir):
    return (output_dir / "export/model.safetensors").read_bytes()


def test_scores_agree_with_plain_code_and_are_shown_beside_their_baselines(trained):
    output_dir, printed = trained
    first, _, last = read_metrics(output_dir)
    assert scores_in(last) == pytest.approx(plain_scores(output_dir / "export"), abs=1e-9)
    assert scores_in(last, "probe_step_0/") == scores_in(first) != scores_in(last)
    discounts = sum(1 / math.log2(place + 2) for place in range(4))
    assert scores_in(last, "probe_chance/") == pytest.approx(
        {
            "probe/topics/accuracy": 1 / 5,  # The label 0 is the most frequent one in `train`.
            "probe/topics/macro_f1": (2 * 6 / (30 + 6)) / 3,
            "probe/alike/spearman": 0,
            "probe/search/ndcg_at_4": 3 / 20 * discounts / (2 + 1 / math.log2(3)),
            "probe/search/recall_at_4": 4 / 20,
            "probe/search/recall_at_1": 1 / 20,
        }
    )
    name = "probe/topics/accuracy"
    counted = last["probe_baseline/topics/accuracy"]
    baselines = f"(step 0: {first[name]:.4f}, chance: 0.2000, no network: {counted:.4f})"
    assert f"step 2/2  {name} {last[name]:.4f} {baselines}" in printed
    assert baselines in printed.partition("Held-out metrics after step 2")[2]


def test_the_command_scores_the_run_or_a_named_model(shared_workspace, probes, trained):
    output_dir, _ = trained
    logged = {n: v for n, v in read_metrics(output_dir)[-1].items() if n.startswith("probe")}
    assert probe(shared_workspace, "probed", *probes, *DROPOUT) == {"step": 2, **logged}
    # The config's sizes, tokenizer and training text do not apply to a named model.
    other = shared_workspace.write("other.yaml", OTHER_RUN)
    for model, knows_step_0 in ((output_dir / "export", False), (output_dir, True)):
        result = run_command("probe", other, *probes, "--model", model)
        assert result.status == 0, result.stderr
        named = json.loads(result.stdout)
        assert scores_in(named) == scores_in(logged)
        assert bool(scores_in(named, "probe_step_0/")) == knows_step_0
    assert probe(shared_workspace, "probed") == {"step": 2, **logged}
    assert_refused(
        shared_workspace.run("probe", "probes=null", name="probed"), "probes: the config has none"
    )
    assert_refused(shared_workspace.run("probe", *probes, name="new"), "has no checkpoint")


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(shared_workspace, probes, trained):
    result = shared_workspace.run("probe", *probes, "--model", "runs/a/bset", name="probed")
    assert_refused(result, "--model: there is no 'runs/a/bset'")


def test_the_best_model_is_reported_with_its_step(workspace, probes):
    settings = [workspace.with_eval, "execution={keep_best: eval/loss, keep_best_mode: max}"]
    out = workspace.train("out", *settings, "optimizer.lr=100")  # The loss rises.
    assert probe(workspace, "new", probes[0], "--model", out / "best")["step"] == 2


def test_a_named_model_needs_its_whole_encoder_and_no_head(workspace, probes, trained):
    folder = shutil.copytree(trained[0] / "export", workspace.root / "model")
    stored = load_file(trained[0] / "export/model.safetensors")
    encoder = {name: tensor for name, tensor in stored.items() if name.startswith("bert.")}
    save_file(encoder, folder / "model.safetensors")
    assert "warning" not in workspace.run("probe", probes[0], "--model", folder).stderr
    del encoder[lost := "bert.embeddings.LayerNorm.bias"]
    save_file(encoder, folder / "model.safetensors")
    assert_refused(workspace.run("probe", probes[0], "--model", folder), f"be random: {lost}.")


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        (["objective={name: contrastive, pooling: cls}"], "cls"),
        (ELECTRA, "mean"),
        ([*MODERNBERT, "data.layout=packed", "optimizer.averaging={ema_decay: 0.5}"], "mean"),
    ],
    ids=["contrastive", "rtd", "averaged"],
)
def test_scores_are_those_of_the_export_with_its_own_pooling(workspace, probes, settings, pooling):
    output_dir = workspace.train("out", *probes, *settings, workspace.with_eval)
    last = read_metrics(output_dir)[-1]
    assert "eval/loss" in last
    assert scores_in(last) == pytest.approx(plain_scores(output_dir / "export", pooling), abs=1e-9)
    for model in (output_dir / "export", output_dir):  # The config has another objective.
        named = probe(workspace, "new", *probes, "--model", model)
        assert scores_in(named) == pytest.approx(scores_in(last), abs=1e-9)


def test_probes_change_no_bit_and_three_workers_share_the_encoding_for_the_same_scores(
    shared_workspace, probes, trained
):
    workspace, (output_dir, _) = shared_workspace, trained
    assert weights_of(workspace.train("unprobed", *BITWISE)) == weights_of(output_dir)
    jobs = {
        "train": ["jobs.command", workspace.arguments("train", "three", *probes, *BITWISE)],
        "probe": ["probes.texts_encoded", workspace.arguments("probe", "three", probes[0])],
    }
    outputs, texts = zip(*run_jobs(3, jobs, workspace.root / "jobs")["probe"], strict=True)
    assert weights_of(workspace.root / "three") == weights_of(output_dir)
    one, three = (read_metrics(folder) for folder in (output_dir, workspace.root / "three"))
    assert list(map(scores_in, three)) == list(map(scores_in, one))
    assert json.loads(outputs[0])["probe/topics/accuracy"] == one[-1]["probe/topics/accuracy"]
    assert outputs[1:] == ("", "")
    distinct = {text for text, _ in TRAIN + TEST}
    assert sorted(text for own in texts for text in own) == sorted(distinct)
    # A text is truncated to 48 tokens, which count as two characters each.
    characters = [sum(min(len(text), 48 * 2) for text in own) for own in texts]
    assert max(characters) - min(characters) <= 3 * 48 * 2  # That is one micro-batch.


def test_a_resume_keeps_step_0_of_the_same_tasks_and_accepts_changed_ones(workspace, trained):
    probes = write_probes(workspace.root)
    workspace.train("out", *probes, *BITWISE, "train.steps=1")
    write_table(workspace.root / "score.csv", ["text", "label"], TEST[:10])
    renamed = [probes[1].replace("probes.alike", "probes.renamed"), "probes.alike=null"]
    result = workspace.run("train", *probes, *renamed, *BITWISE)
    assert result.status == 0, result.stderr
    assert "The probe topics is new or has changed" in result.stdout
    assert weights_of(workspace.root / "out") == weights_of(trained[0])
    first, _, last = read_metrics(workspace.root / "out")
    assert "probe/topics/accuracy" in last
    assert scores_in(last, "probe_step_0/") == {
        name.replace("alike", "renamed"): score
        for name, score in scores_in(first).items()
        if "topics" not in name
    }


def test_a_stop_cuts_the_probes_short_and_the_resume_scores_that_step(
    workspace, probes, trained, monkeypatch
):
    embed, calls = TextEncoder.embed, []

    def stop_in_second_evaluation(encoder, *arguments):
        calls.append(arguments)
        if len(calls) == 6:  # An evaluation embeds four lists of texts.
            workspace.write(f"out/{STOP_FILE}", "")
        return embed(encoder, *arguments)

    monkeypatch.setattr(TextEncoder, "embed", stop_in_second_evaluation)
    assert workspace.run("train", *probes, *BITWISE).status == 75
    assert len(calls) == 6
    assert read_metrics(workspace.train("out", *probes, *BITWISE)) == read_metrics(trained[0])


@pytest.mark.parametrize("flags", [[], ["--dry-run"], ["-np", "2"]], ids=str)
def test_a_bad_probe_is_refused_before_anything_is_written(workspace, probes, flags):
    unseen = workspace.write("unseen.csv", "text,label\nba,0\nda,7\n")
    empty = workspace.write("empty.csv", "")
    for change, message in {
        f"test={unseen}": f"{unseen}:3: the label '7' does not occur in probes.topics.train",
        f"train={empty}": f"{empty} has no usable records",
        "label_field=labels": "no column 'labels' among ['text', 'label']. Did you mean 'label'?",
        "max_length=257": "it is 257, but the model has 256 positions",
    }.items():
        assert_refused(workspace.run("train", *probes, f"probes.topics.{change}", *flags), message)
    assert not list(workspace.root.glob("out/[!.]*"))


def test_a_probe_whose_text_is_unknown_to_the_tokenizer_is_refused(workspace):
    path = workspace.write("a.csv", "text,label\nba xxxxxx,0\nda yyyyyy,1\n")
    task = f"probes.p={{kind: classification, train: {path}, test: {path}}}"
    result = workspace.run("train", task, "data.max_unknown_share=0.05")
    assert_refused(result, "probes.p: 75% of the characters", "data.max_unknown_share=1")
