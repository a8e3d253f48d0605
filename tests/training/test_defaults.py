"""What a run gets if its config sets no rate or warm-up, and what is too large to run."""

import pytest
from transformers import AutoTokenizer, BertConfig

from pretrain.training.dry_run import most_checkpoints
from pretrain.training.plan import plan_run
from support.workspace import VOCABULARY, assert_refused, read_metrics, run_command

UNSET = ["optimizer=null", "schedule=null"]


def rates(output_dir):
    return [row["lr"] for row in read_metrics(output_dir) if "lr" in row]


def test_a_tenth_of_the_run_warms_up_and_a_longer_run_keeps_that_length(workspace):
    run = [*UNSET, "schedule.name=constant"]
    workspace.train("out", *run, "train.steps=20")
    out = workspace.train("out", *run, "train.steps=21")
    assert rates(out) == pytest.approx([0, 2.5e-4] + [5e-4] * 19)
    assert plan_run(workspace.config(*run, "train.steps=1e6")).config.schedule.warmup_steps == 10**4


@pytest.mark.parametrize("warmup", ["schedule=null", "schedule={warmup_ratio: 0.1}"])
def test_a_run_of_one_step_learns(workspace, warmup):
    assert plan_run(workspace.config(warmup, "train.steps=1")).learning_rate(1) == 0.1


@pytest.fixture(scope="module")
def trained(shared_workspace):
    return shared_workspace.train("source") / "export"


@pytest.mark.parametrize(
    ("layers", "width", "rate"),
    [(2, 128, 3e-4), (6, 384, 2e-4), (6, 768, 1e-4), (12, 768, 5e-5), (24, 1024, 2e-5)],
)
def test_a_continued_model_gets_a_rate_for_its_size(workspace, trained, layers, width, rate):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": 4}
    config = BertConfig(vocab_size=len(VOCABULARY), **sizes)
    source = workspace.root / "source"
    AutoTokenizer.from_pretrained(trained).save_pretrained(source)
    config.save_pretrained(source)
    (source / "model.safetensors").write_bytes((trained / "model.safetensors").read_bytes())
    run = ["model=null", f"model.init_from={source}", *UNSET]
    assert plan_run(workspace.config(*run)).config.optimizer.lr == rate
    assert plan_run(workspace.config(*run, "optimizer.lr=5e-4")).config.optimizer.lr == 5e-4


def test_a_run_that_ends_worse_than_it_began_says_so(workspace):
    run = [workspace.with_eval, "train.steps=1"]
    worse = workspace.run("train", *run, "optimizer.lr=100", name="worse")
    first, last = (row["eval/loss"] for row in read_metrics(workspace.root / "worse"))
    assert f"eval/loss was {first:.4f} at step 0, and is {last:.4f} now" in worse.stderr
    assert "worse" not in workspace.run("train", *run, "optimizer.lr=0").stderr


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("train.steps=9e18", "train.steps"),
        ("train.epochs=1e17", "train.epochs"),
        ("train.batch_size=1e12", "train.batch_size"),
        ("train.batch_size={from: 1, to: 1e12, steps: 5}", "train.batch_size.to"),
        ("train.batch_size={from: 1, to: 64, steps: 9e18}", "train.batch_size"),
        ("data.max_length=1e9", "data.max_length"),
        ("phases=[{start_step: 1, skip_batches: 9e18}]", "phases.0.skip_batches"),
        ("phases=[{start_step: 1, data: {max_length: 1e9}}]", "phases.0.data.max_length"),
        ("execution.prefetch_processes=1e6", "execution.prefetch_processes"),
    ],
)
def test_an_absurd_number_is_refused_by_its_key(workspace, override, key):
    assert_refused(workspace.run("train", override), key)


@pytest.mark.parametrize("every", [None, 4, 6])
@pytest.mark.parametrize("permanent", [None, 10])
@pytest.mark.parametrize("last", [None, 2])
def test_the_dry_run_counts_checkpoints_as_a_list_of_them_would(workspace, every, permanent, last):
    keys = {"checkpoint_every": every, "keep_checkpoints_every": permanent}
    execution = workspace.config().execution.with_values(keys | {"keep_last_checkpoints": last})
    kept = {7, 12} | {s for s in range(1, 44) if permanent and s % permanent == 0}
    others = {43} | {s for s in range(1, 44) if every and s % every == 0} - kept
    expected = len(kept) + len(sorted(others)[: last and last + 1])
    assert most_checkpoints(execution, 43, [7, 12]) == expected
    assert most_checkpoints(execution, 10**12) >= 1


def test_each_recipe_is_listed_with_a_whole_sentence():
    lines = run_command("init").stdout.splitlines()
    assert len(lines) > 20
    assert [line for line in lines if not line.endswith(".")] == []
