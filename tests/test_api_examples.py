"""The examples of docs/python.md and docs/development.md, run as they are printed."""

import importlib
import re
import sys
from itertools import accumulate

import pytest
import torch

from pretrain.callbacks.registry import CALLBACKS
from pretrain.distributed.group import SingleWorker
from pretrain.verify.run import verify
from support.launching import BIN, TESTS, horovodrun, run_process
from support.reference import relative_error
from support.workspace import assert_refused, read_metrics

EXAMPLES = {
    name: code
    for page in ("python.md", "development.md")
    for name, code in re.findall(
        r"(?s)```python\n# (\S+)\n(.*?)```", (TESTS.parent / "docs" / page).read_text()
    )
}
CUSTOM = "objective={name: 'shuffled:FindShuffled', share: 0.4}"


@pytest.fixture
def examples(workspace, monkeypatch):
    for name, code in EXAMPLES.items():
        workspace.write(name, code)
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return workspace


def test_examples_are_short():
    assert list(EXAMPLES) == [
        *("sweep.py", "shuffled.py", "distill.py", "loop.py", "gathering.py", "lowest_loss.py")
    ]
    assert all(code.count("\n") < 40 for code in EXAMPLES.values())


def test_custom_objective_trains_resumes_and_can_be_inspected(examples):
    options = [CUSTOM, examples.with_eval, "optimizer={name: adamw, lr: 0.003}"]
    examples.train("out", *options, "train.steps=10")
    first, *_, last = read_metrics(examples.train("out", *options, "train.steps=20"))
    assert last["eval/loss/shuffled"] < first["eval/loss/shuffled"]
    assert "[CLS]" in examples.run("inspect", CUSTOM).stdout


def test_verify_passes_a_custom_objective_and_catches_one_that_takes_a_mean(examples):
    code = EXAMPLES["shuffled.py"]
    examples.write("averaged.py", code.replace('reduction="sum"', 'reduction="mean"'))
    for module, status in [("shuffled", 0), ("averaged", 1)]:
        options = ["-np", 3, "--steps", 1, CUSTOM.replace("shuffled", module)]
        result = run_process([BIN / "pretrain", "verify", "run.yaml", *options])
        assert (result.status, "loss/shuffled" in result.stdout) == (status, True), result


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        ("objective.name=shufled:FindShuffled", "cannot import 'shufled'"),
        ("objective.name=shuffled:FindShufled", "Did you mean 'FindShuffled'?"),
        ("objective.name=pretrain.api:Objective", "lacks these methods: forward, make_batch"),
        ("objective.shares=0.1", "Did you mean 'share'?"),
        ("objective.share=many", "objective.share: Input should be a valid number"),
    ],
)
def test_custom_objective_that_cannot_load_is_refused(examples, override, fragment):
    assert_refused(examples.run("train", CUSTOM, override), f"override '{override}'", fragment)


def variant(examples, name, old, new):
    assert old in EXAMPLES["shuffled.py"]
    examples.write(f"{name}.py", EXAMPLES["shuffled.py"].replace(old, new))
    importlib.invalidate_caches()
    return CUSTOM.replace("shuffled", name)


def test_mean_is_caught_even_if_the_batch_is_one_micro_batch(examples):
    objective = variant(examples, "one_mean", '"sum"', '"mean"')
    config = examples.config(objective, "execution.micro_batch_size=64")
    assert not verify(config, SingleWorker(), 1)["passed"]


@pytest.mark.parametrize(
    ("name", "old", "new", "note"),
    [
        ("weighted", "reduction=", "weight=torch.tensor([1.0, 5.0]), reduction=", "ran in float32"),
        ("detached", '"shuffled": loss', '"shuffled": loss.detach()', "gradient was zero"),
    ],
)
def test_verify_notes_what_limits_its_proof(examples, name, old, new, note):
    result = verify(examples.config(variant(examples, name, old, new)), SingleWorker(), 2)
    assert result["passed"]
    assert note in " ".join(result["notes"])


@pytest.mark.parametrize(
    ("name", "old", "new", "fragment"),
    [
        (
            "extra",
            '"shuffled": loss',
            '"shuffled": loss, "b": loss',
            "losses for ['shuffled', 'b']",
        ),
        ("misspelt", 'counts = {"shuffled"', 'counts = {"shufled"', "counts for ['shufled']"),
        ("unsummed", '"sum"', '"none"', "Return its sum"),
    ],
)
def test_terms_that_do_not_match_are_refused(examples, name, old, new, fragment):
    assert_refused(examples.run("train", variant(examples, name, old, new)), fragment)


def distilling_from(teacher):
    """The printed settings, whose teacher is in the workspace here."""
    page = (TESTS.parent / "docs/python.md").read_text()
    settings = re.search(r"(?s)```yaml\n(objective: .*?)```", page)[1]
    lines = settings.replace("runs/large/export", str(teacher)).splitlines()
    return [line.replace(": ", "=", 1) for line in lines]


def test_student_approaches_its_frozen_teacher_and_a_phase_changes_its_option(examples):
    teacher = examples.train("teacher", "seed=1") / "export"
    settings = [*distilling_from(teacher), examples.with_eval, "train.steps=8"]
    first, *steps = read_metrics(examples.train("student", *settings))
    assert [row["share"] for row in steps] == [0.15] * 4 + [0.3] * 4
    assert steps[-1]["eval/loss"] < first["eval/loss"]
    assert verify(examples.config(*distilling_from(teacher)), SingleWorker(), 1)["passed"]

    itself = read_metrics(examples.train("itself", *settings, f"model.init_from={teacher}"))
    assert itself[0]["eval/loss"] == pytest.approx(0, abs=1e-6)


def test_callback_keeps_its_state_across_a_resume(examples, monkeypatch):
    monkeypatch.syspath_prepend(examples.root)
    monkeypatch.setitem(CALLBACKS, "lowest_loss", importlib.import_module("lowest_loss").LowestLoss)
    for steps in range(1, 6):
        rows = read_metrics(examples.train("out", f"train.steps={steps}"))
    losses = [row["loss"] for row in rows]
    assert losses != sorted(losses, reverse=True)  # Otherwise a lost state would not show.
    assert [row["lowest_loss"] for row in rows] == list(accumulate(losses, min))


def regression_on_one_device():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 1), torch.randn(50, 8)
    return model, lambda: (model(x) - x.sum(1, keepdim=True)).square().mean()


def contrast_on_one_device():
    torch.manual_seed(0)
    model, anchors, noise = torch.nn.Linear(8, 4), torch.randn(10, 8), torch.randn(10, 8)
    return model, lambda: -(model(anchors) @ model(anchors + noise).T).log_softmax(1).diag().mean()


@pytest.mark.parametrize(
    ("script", "reference"),
    [("loop.py", regression_on_one_device), ("gathering.py", contrast_on_one_device)],
)
def test_custom_loop_on_three_workers_is_plain_training_on_one(examples, script, reference):
    result = horovodrun(3, script)
    assert result.status == 0, result.stderr
    model, loss = reference()
    for _ in range(20):
        gradients = torch.autograd.grad(loss(), list(model.parameters()))
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient / max(1, norm)
    assert relative_error(torch.load("weights.pt"), model.state_dict()) < 1e-5
