"""A resume takes the keys that the user did not set from its checkpoint. It can accept new data."""

import json
import shutil
from pathlib import Path

import pytest

from pretrain.config import loader
from support.workspace import assert_refused, made_up_lines, read_metrics, run_command

RECIPE = """\
optimizer: {name: adamw, lr: 0.01}
schedule: {name: wsd, warmup_ratio: 0.25, decay_ratio: 0.25}
objective: {mask_prob: {from: 0.5, to: 0.2, ratio: 0.75}}
phases: [{start_step: 6, train: {batch_size: 4}}]
execution: {micro_batch_size: 2}
"""
BETTER_RECIPE = """\
optimizer: {name: muon, lr: 0.02}
schedule: {name: cosine, warmup_steps: 1}
objective: {masking: word}
data: {layout: packed}
train: {max_grad_norm: 0.1}
execution: {precision: bf16}
"""
USER = """\
extends: recipe
output_dir: out
model: {config: {hidden_size: 8, num_hidden_layers: 1}}
tokenizer: {source: vocab.txt}
data: {train: train.txt, max_length: 16, cache_dir: cache}
train: {steps: 8, batch_size: 6}
execution: {log_every: 1, checkpoint_every: 4, threads: 1, keep_last_checkpoints: null}
"""


def succeed(*arguments):
    result = run_command(*arguments)
    assert result.status == 0, result.stderr
    return result.stdout


def train_and_go_back(*overrides):
    """Returns the log of the whole run, and leaves the run at step 4."""
    succeed("train", "run.yaml", *overrides)
    unbroken = read_metrics(Path("out"))
    succeed("rewind", "run.yaml", "--step", 4)
    return unbroken


def stored_config(key):
    state = json.loads(max(Path("out/checkpoints").glob("step-*/state.json")).read_text())
    section, _, name = key.partition(".")
    return state["config"][section][name] if name else state["config"][section]


@pytest.fixture
def recipe(workspace, monkeypatch):
    path = workspace.write("shipped/recipe.yaml", RECIPE)
    workspace.write("run.yaml", USER)
    monkeypatch.setattr(loader, "shipped_configs", lambda: {"recipe": path})
    monkeypatch.chdir(workspace.root)
    return path


def test_a_changed_recipe_does_not_move_a_stored_run(recipe):
    unbroken = train_and_go_back()
    shown = succeed("inspect", "run.yaml", "--step", 7)
    recipe.write_text(BETTER_RECIPE)
    assert succeed("inspect", "run.yaml", "--step", 7) == shown
    succeed("train", "run.yaml")
    assert read_metrics(Path("out")) == unbroken
    assert stored_config("execution.precision") == "auto"
    succeed("train", "run.yaml", "output_dir=new")
    assert read_metrics(Path("new"))[-1]["lr"] != unbroken[-1]["lr"]


def test_an_override_need_not_be_repeated_but_may_not_be_changed(recipe):
    unbroken = train_and_go_back("optimizer.lr=0.03", "seed=5", "execution.spike_threshold=9")
    assert_refused(run_command("train", "run.yaml", "seed=6"), "seed from 5 to 6")
    assert "does not set execution.spike_threshold" in succeed("train", "run.yaml")
    assert read_metrics(Path("out")) == unbroken


def test_the_output_folder_alone_is_enough_to_resume(recipe):
    unbroken = train_and_go_back()
    Path("run.yaml").write_text("output_dir: out\n")
    succeed("train", "run.yaml")
    assert read_metrics(Path("out")) == unbroken


def test_null_removes_what_the_checkpoint_has(recipe):
    train_and_go_back("data.eval=eval.txt", "train.early_stopping.every=2")
    succeed("train", "run.yaml", "phases=null", "train.early_stopping=null", "data.eval=null")
    assert [stored_config(key) for key in ("phases", "train.early_stopping", "data.eval")] == [
        [],
        None,
        None,
    ]
    assert "eval/loss" not in read_metrics(Path("out"))[-1]


def test_a_held_out_set_that_the_config_no_longer_names_is_gone(recipe):
    train_and_go_back("data.eval={old: eval.txt}")
    succeed("train", "run.yaml", "data.eval={new: documents.txt}")
    assert list(stored_config("data.eval")) == ["new"]


def test_a_run_that_moves_with_its_files_uses_the_new_paths(recipe, tmp_path_factory, monkeypatch):
    corpora = "data.train={a: train.txt, b: documents.txt}"
    unbroken = train_and_go_back(corpora)
    moved = shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project")
    Path("documents.txt").unlink()
    monkeypatch.chdir(moved)
    succeed("train", "run.yaml", corpora, "-np", 1)
    assert read_metrics(Path("out")) == unbroken


def test_inherited_paths_follow_a_project_that_moves(recipe, tmp_path_factory, monkeypatch):
    recipe.write_text(RECIPE + "data: {train: 'train*.txt'}")
    Path("run.yaml").write_text(USER.replace("train: train.txt, ", ""))
    unbroken = train_and_go_back("data.eval=eval.txt")
    moved = shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project")
    for name in ("train.txt", "eval.txt"):
        Path(name).unlink()
    monkeypatch.chdir(moved)
    succeed("train", "run.yaml")
    assert read_metrics(Path("out")) == unbroken
    assert stored_config("data.eval") == [str(moved / "eval.txt")]


def test_choosing_another_recipe_is_a_change_of_its_keys(recipe, workspace, monkeypatch):
    unbroken = train_and_go_back()
    shipped = {
        "better": workspace.write("shipped/better.yaml", BETTER_RECIPE),
        "quieter": workspace.write("shipped/quieter.yaml", "execution: {spike_threshold: 9}"),
    }
    monkeypatch.setattr(loader, "shipped_configs", lambda: shipped)
    Path("run.yaml").write_text(USER.replace("extends: recipe", "extends: better"))
    assert_refused(run_command("train", "run.yaml"), 'optimizer.name from "adamw" to "muon"')
    Path("run.yaml").write_text(USER.replace("extends: recipe", "extends: quieter"))
    succeed("train", "run.yaml")
    assert read_metrics(Path("out")) == unbroken
    assert stored_config("execution.spike_threshold") == 9


def test_prepare_reads_the_text_again_although_the_run_used_a_prepared_folder(recipe):
    succeed("prepare", "run.yaml", "--out", "first")
    train_and_go_back("data.prepared=first")
    Path("train.txt").write_text("ba be bi\n" * 50)
    assert "150 tokens" in succeed("prepare", "run.yaml", "--out", "second")


def test_a_checkpoint_chooses_neither_code_nor_a_place_to_write(recipe):
    Path("planted.py").write_text(
        "from pretrain.objectives.mlm.objective import MaskedLanguageModel\n"
        "class Planted(MaskedLanguageModel): pass\n"
    )
    recipe.write_text("{}")
    Path("run.yaml").write_text(USER.replace(", cache_dir: cache", ""))
    train_and_go_back("objective.name=planted:Planted", "data.cache_dir=elsewhere")
    shutil.rmtree("elsewhere")
    assert_refused(run_command("train", "run.yaml"), "objective.name")
    succeed("train", "run.yaml", "objective.name=planted:Planted")
    assert not Path("elsewhere").exists()


@pytest.mark.parametrize("length", ["train.steps=8", "train.epochs=0.6", "train.tokens=700"])
def test_changed_data_is_refused_until_it_is_accepted_and_then_starts_afresh(recipe, length):
    unbroken = train_and_go_back(length)
    Path("train.txt").write_text("\n".join(made_up_lines(70, seed=9)) + "\n")
    assert_refused(run_command("train", "run.yaml", length), "data.train", "--accept-changed-data")
    succeed("train", "run.yaml", length, "--accept-changed-data")
    rows = read_metrics(Path("out"))
    assert rows[:4] == unbroken[:4]
    assert rows[4]["loss"] != unbroken[4]["loss"]
    for name in ("step", "lr", "batch_size"):
        assert [row[name] for row in rows] == [row[name] for row in unbroken]

    def examples(*arguments):
        lines = succeed("inspect", "run.yaml", length, *arguments).splitlines()
        return [line for line in lines if line.startswith("row ")]

    assert examples("--step", 5) == examples("output_dir=new", "--step", 1)
    assert "are done already" in succeed("train", "run.yaml", length)


@pytest.mark.parametrize(
    "change", ["train.tokens=600", "phases.1={start_step: 7, train: {batch_size: 20}}"]
)
def test_after_changed_data_another_length_must_be_given_in_steps(recipe, change):
    settings = ["train.tokens=700", "schedule={name: constant}", "objective.mask_prob=0.2"]
    settings += ["schedule.decay_ratio=null", "execution.checkpoint_every=2"]
    step_count = len(train_and_go_back(*settings))
    Path("train.txt").write_text("\n".join(made_up_lines(70, seed=9)) + "\n")
    succeed("train", "run.yaml", *settings, "--accept-changed-data")
    succeed("rewind", "run.yaml", "--step", 6)
    result = run_command("train", "run.yaml", *settings, change)
    assert_refused(result, "Set train.steps", f"has {step_count} steps")
    succeed("train", "run.yaml", *settings, change, "train.steps=14")
    assert len(read_metrics(Path("out"))) == 14


def test_a_later_resume_remembers_where_the_data_started_afresh(recipe):
    train_and_go_back("execution.checkpoint_every=2")
    Path("train.txt").write_text("\n".join(made_up_lines(70, seed=9)) + "\n")
    succeed("train", "run.yaml", "execution.checkpoint_every=2", "--accept-changed-data")
    accepted = read_metrics(Path("out"))
    succeed("rewind", "run.yaml", "--step", 6)
    succeed("train", "run.yaml")
    assert read_metrics(Path("out")) == accepted


def test_the_flag_changes_nothing_for_the_same_data_and_accepts_no_other_vocabulary(recipe):
    unbroken = train_and_go_back()
    other = Path("other.txt")
    other.write_text(Path("vocab.txt").read_text().replace("ba\nbe\n", "be\nba\n"))
    result = run_command("train", "run.yaml", f"tokenizer.source={other}", "--accept-changed-data")
    assert_refused(result, "tokenizer")
    assert "afresh" not in succeed("train", "run.yaml", "--accept-changed-data")
    assert read_metrics(Path("out")) == unbroken
