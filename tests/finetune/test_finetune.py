"""`pretrain finetune`, and the commands that `pretrain.api` runs."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats

from pretrain import api
from pretrain.finetune.trial import Trial
from support.launching import run_jobs
from support.model_types import tiny_model
from support.tasks import as_probe, scores_of, training_on, write_tasks
from support.workspace import DROPOUT, VOCABULARY, assert_refused, run_command

SWEEP = "finetune={rates: [1e-5, 2e-2], seeds: 2, epochs: 1, batch_size: 12}"
WHOLE_BATCHES = "execution.micro_batch_size=12"
METRICS = {"classification": "accuracy", "regression": "spearman", "tagging": "f1"}


@pytest.fixture(scope="module")
def paths(shared_workspace):
    return write_tasks(shared_workspace.root)


@pytest.fixture(scope="module")
def export(shared_workspace):
    return shared_workspace.train("run", *DROPOUT) / "export"


def finetune(workspace, name, *words):
    result = workspace.run("finetune", SWEEP, WHOLE_BATCHES, *words, name=name)
    assert result.status == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines())), result.stderr


@pytest.fixture(scope="module")
def swept(shared_workspace, paths, export):
    return finetune(shared_workspace, "run", *DROPOUT, *(as_probe(paths, o) for o in METRICS))


@pytest.fixture
def trials_run(monkeypatch):
    trials, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda t, *others: trials.append(t) or run(t, *others))
    return trials


def of_task(document, task):
    prefix = f"finetune/{task}/"
    return {k.removeprefix(prefix): v for k, v in document.items() if k.startswith(prefix)}


def without_folder(document, task):
    return {k: v for k, v in of_task(document, task).items() if k not in ("folder", "differences")}


@pytest.mark.parametrize(("task", "metric"), METRICS.items())
def test_the_run_is_compared_with_its_start_by_scipys_intervals(swept, export, task, metric):
    documents, printed = swept
    assert [document["model"] for document in documents] == [str(export), "untrained"]
    ours, start = (of_task(document, task) for document in documents)
    values, others = ours[f"{metric}_by_seed"], start[f"{metric}_by_seed"]
    assert values != others
    assert ours[metric] == pytest.approx(np.mean(values))
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert ours[f"{metric}_interval"] == pytest.approx(list(interval))
    welch, difference = (
        stats.ttest_ind(values, others, equal_var=False),
        ours["differences"]["untrained"],
    )
    assert difference["interval"] == pytest.approx(list(welch.confidence_interval()))
    assert difference["exceeds_noise"] == (welch.pvalue < 0.05)
    assert f"{task}: {export} minus untrained is {difference['mean']:+.4f}" in printed
    assert f"{task}: the best rate of {export} is at the edge of the sweep" in printed
    assert "ETA" in printed
    assert (export.parent / "finetune/scores.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("task", "metric"), METRICS.items())
def test_the_kept_model_is_the_best_on_dev_and_has_the_reported_scores(swept, task, metric):
    result = of_task(swept[0][0], task)
    best = max(result["dev_by_rate"].values())
    assert result["dev_by_rate"][f"{result['rate']:g}"] == best
    assert scores_of(result["folder"], task, "dev")[metric] >= best - 1e-6
    for name, score in scores_of(result["folder"], task).items():
        assert result[f"{name}_by_seed"][result["folder_seed"]] == pytest.approx(score, abs=1e-5)


def test_three_workers_share_the_trials_and_keep_the_same_model(
    shared_workspace, paths, export, swept
):
    words = [SWEEP, WHOLE_BATCHES, as_probe(paths, "tagging"), f"--model={export}"]
    job = ["jobs.command", shared_workspace.arguments("finetune", "three", *words)]
    first, *others = run_jobs(3, {"sweep": job}, shared_workspace.root / "jobs")["sweep"]
    assert [each.stdout for each in others] == ["", ""]
    three, one = json.loads(first.stdout), swept[0][0]
    assert without_folder(three, "tagging") == without_folder(one, "tagging")
    kept = (Path(each["finetune/tagging/folder"], "model.safetensors") for each in (one, three))
    assert len({path.read_bytes() for path in kept}) == 1


def test_a_stopped_sweep_goes_on_and_trains_no_finished_trial_again(
    workspace, paths, export, swept, trials_run, monkeypatch
):
    words, run = [as_probe(paths, "tagging"), "--model", export], Trial.run

    def signal_in_third_trial(trial, *others):
        if len(trials_run) == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
        return run(trial, *others)

    monkeypatch.setattr(Trial, "run", signal_in_third_trial)
    assert workspace.run("finetune", SWEEP, WHOLE_BATCHES, *words).status == 75
    [document], _ = finetune(workspace, "out", *words)
    assert [(t.rate, t.seed) for t in trials_run[2:]] == [(2e-2, 0), (2e-2, 0), (2e-2, 1)]
    assert without_folder(document, "tagging") == without_folder(swept[0][0], "tagging")
    assert finetune(workspace, "out", *words)[0] == [document]
    assert len(trials_run) == 5
    shutil.rmtree(document["finetune/tagging/folder"])
    finetune(workspace, "out", *words)
    assert len(trials_run) == 6
    assert Path(document["finetune/tagging/folder"], "model.safetensors").exists()


def test_without_dev_the_choice_is_made_on_train_whatever_test_holds(workspace, export):
    paths = write_tasks(workspace.root)
    words = [as_probe(paths, "classification", ["train", "test"]), "--model", export]
    [before], printed = finetune(workspace, "out", *words)
    assert "54 in train, 6 in dev, 24 in test" in printed
    test = paths["classification"]["test"]
    test.write_text(test.read_text().replace("sports", "a b"))
    [after], _ = finetune(workspace, "out", *words)
    before, after = (of_task(document, "classification") for document in (before, after))
    assert after["accuracy"] != before["accuracy"]
    assert all(after[name] == before[name] for name in ("dev_by_rate", "rate", "folder_seed"))
    leak = workspace.run("finetune", *words, f"probes.classification.dev={test}")
    assert_refused(leak, "probes.classification.dev", "chosen on the test")
    leak = workspace.run(
        "finetune",
        *words,
        f"probes.classification.train=[{test}, {paths['classification']['train']}]",
    )
    assert_refused(leak, "probes.classification.train", "chosen on the test")


@pytest.mark.parametrize(
    ("peak", "rates", "is_at_edge"),
    [(2e-3, [5e-4, 1e-3, 2e-3, 5e-3], False), (1e-5, [5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3], True)],
)
def test_the_default_rates_grow_towards_the_best_one(
    workspace, paths, export, monkeypatch, peak, rates, is_at_edge
):
    score = Trial._score
    monkeypatch.setattr(
        Trial, "_score", lambda t, *others: score(t, *others) | {"f1": -abs(np.log(t.rate / peak))}
    )
    sweep = "finetune={rates: null, seeds: 1, max_steps: 1}"
    [document], _ = finetune(workspace, "out", as_probe(paths, "tagging"), sweep, "--model", export)
    result = of_task(document, "tagging")
    assert list(map(float, result["dev_by_rate"])) == rates
    assert (result["rate_is_at_edge"], result["f1_interval"]) == (is_at_edge, [None, None])


@pytest.mark.parametrize(
    "model_type", ["bert", "roberta", "modernbert", "deberta-v2", "mpnet", "esm"]
)
def test_a_trial_ends_on_the_weights_of_the_same_run_of_train(workspace, paths, export, model_type):
    """A trial trains only the embeddings that its task uses."""
    folder = shutil.copytree(export, workspace.root / "model")
    tiny_model(model_type, vocab_size=len(VOCABULARY)).save_pretrained(folder)
    shared = [WHOLE_BATCHES, "execution.precision=fp64"]
    sweep = [as_probe(paths, "tagging"), "finetune={rates: 0.01, seeds: 1}", "--model", folder]
    [document], _ = finetune(workspace, "out", *shared, *sweep)
    shared += [f"model={{config: null, init_from: {folder}}}", *training_on(paths, "tagging")]
    shared += ["optimizer={name: adamw, lr: 0.01, eps: 1e-8}", "train={steps: 5, batch_size: 12}"]
    out = workspace.train("plain", *shared, "schedule={name: linear, warmup_ratio: 0.1}")
    folders = Path(document["finetune/tagging/folder"]), out / "export"
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in folders))


def test_a_model_that_diverges_leaves_the_results_of_the_others(workspace, paths, export):
    broken = shutil.copytree(export, workspace.root / "broken")
    tensors = load_file(export / "model.safetensors")
    save_file({name: t * torch.nan for name, t in tensors.items()}, broken / "model.safetensors")
    words = [as_probe(paths, "tagging"), "finetune={rates: 0.01, seeds: 1, max_steps: 1}"]
    result = workspace.run("finetune", *words, "--model", broken, "--model", export)
    assert (result.status, f"{broken} on tagging has diverged" in result.stderr) == (1, True)
    first, second = (of_task(json.loads(line), "tagging") for line in result.stdout.splitlines())
    assert (first["f1"], first["folder"]) == (None, None)
    assert Path(second["folder"]).is_dir()


def test_a_start_without_a_tokenizer_or_a_type_takes_them_from_the_config(workspace, paths):
    tiny_model("bert").save_pretrained(start := workspace.root / "start")
    fields = json.loads((start / "config.json").read_text())
    del fields["model_type"]
    (start / "config.json").write_text(json.dumps(fields))
    model = f"model={{config: null, architecture: bert, init_from: {start}}}"
    out = workspace.train("out", model)
    words = [model, as_probe(paths, "tagging"), "finetune={rates: 0.01, seeds: 1}"]
    documents, _ = finetune(workspace, "out", *words)
    assert [document["model"] for document in documents] == [str(out / "export"), str(start)]


def test_a_sweep_without_a_task_or_a_model_is_refused(workspace, paths):
    assert_refused(workspace.run("finetune"), "probes: none has labels to train on")
    task = as_probe(paths, "tagging")
    assert_refused(workspace.run("finetune", task), "Train first, or add --model NAME")
    assert_refused(workspace.run("finetune", task, "--model", workspace.root), "cannot fine-tune")


@pytest.mark.slow
def test_the_python_functions_return_what_the_commands_print(
    shared_workspace, paths, export, swept
):
    root, probe = shared_workspace.root, as_probe(paths, "tagging")
    config = {"output_dir": str(root / "run"), "data": {"max_length": 48, "max_unknown_share": 1}}
    shutil.copytree(root / "run/finetune", root / "copy/finetune")
    overrides = [SWEEP, probe, "execution.precision=fp32", f"output_dir={root / 'copy'}"]
    [document] = api.finetune(config, overrides, workers=2, models=export)
    assert without_folder(document, "tagging") == without_folder(swept[0][0], "tagging")
    folder = api.export(root / "run", root / "exported")
    words = [f"output_dir={root / 'run'}", probe, shared_workspace.with_eval]
    for function, model in ((api.evaluate, None), (api.probe, folder)):
        command = function.__name__, shared_workspace.config_file, *words, *filter(None, [model])
        expected = json.loads(run_command(*command).stdout)
        assert function(shared_workspace.config_file, words, model=model) == expected
