"""A custom objective gets what the built-in ones get: frozen models, phases, marks and samples."""

import copy
import json
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM

from pretrain.api import PerPhase
from support.distillation import Distill
from support.launching import run_jobs
from support.published import publish
from support.workspace import DROPOUT, VOCABULARY, assert_refused, read_metrics, read_weights


@pytest.fixture(scope="module")
def teacher(shared_workspace):
    return shared_workspace.train("teacher", *DROPOUT) / "export"


class ByHand(Distill):
    frozen_models = {}  # noqa: RUF012

    def __init__(self, options, source, vocabulary):
        super().__init__(options, source, vocabulary)
        self.teacher = self.new_teacher().eval().requires_grad_(False)

    def new_teacher(self):
        return AutoModelForMaskedLM.from_pretrained(self.options.teacher)

    def forward(self, batch):
        self.frozen = {"teacher": self.teacher}
        return super().forward(batch)


class FromItself(ByHand):
    def new_teacher(self):
        teacher = copy.deepcopy(self.model)
        teacher.cls.predictions.bias.data[5] += 3
        return teacher


BOTH_WAYS = ["support.distillation:Distill", f"{__name__}:ByHand"]


def distill(teacher, *more, name=BOTH_WAYS[0]):
    return [f"objective={{name: '{name}', teacher: {teacher}}}", *more]


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_a_frozen_model_has_no_dropout_and_is_neither_counted_nor_saved(workspace, teacher, name):
    """The student is the teacher without its dropout, so any dropout in the teacher shows."""
    settings = distill(teacher, f"model.init_from={teacher}", workspace.with_eval, name=name)
    result, out = workspace.run("train", *settings), workspace.root / "out"
    assert read_metrics(out)[1]["loss"] == pytest.approx(0, abs=1e-6)
    parameter_count = sum(t.numel() for t in load_file(teacher / "model.safetensors").values())
    assert f"{parameter_count:,} parameters" in result.stdout
    assert read_weights(out / "export").keys() == read_weights(teacher).keys()
    assert not list(out.rglob("objective.safetensors"))
    assert "a row of " in result.stdout


def test_a_frozen_copy_of_the_first_weights_survives_a_resume(workspace):
    run = distill("none", "train.steps=3", name=f"{__name__}:FromItself")
    workspace.train("resumed", *run, "train.steps=1")
    assert read_metrics(workspace.train("resumed", *run)) == read_metrics(
        workspace.train("a", *run)
    )


@pytest.mark.parametrize(
    ("class_name", "vocabulary", "fragment"),
    [
        ("BertModel", VOCABULARY, "lacks cls.predictions."),
        ("BertForMaskedLM", [*VOCABULARY[:5], *VOCABULARY[:4:-1]], "to other tokens"),
    ],
)
def test_a_teacher_without_its_head_or_with_other_ids_is_refused(
    workspace, class_name, vocabulary, fragment
):
    teacher = publish(workspace.root / "teacher", class_name, vocabulary)
    assert_refused(workspace.run("train", *distill(teacher)), "objective.teacher", fragment)


def test_the_marks_decide_what_a_phase_and_a_resume_may_change(shared_workspace, teacher):
    run = distill(teacher, "train.steps=3")
    plain = read_metrics(shared_workspace.train("plain", *run))
    phase = "phases=[{start_step: 3, objective: {weight: 4}}]"
    rows = read_metrics(shared_workspace.train("phased", *run, phase))
    assert [row["weight"] for row in rows] == [1, 1, 4]
    assert rows[2]["loss"] == pytest.approx(4 * plain[2]["loss"])
    shared_workspace.train("plain", *run, "objective.note=longer", "train.steps=4")
    assert_refused(
        shared_workspace.run("train", *run, "objective.weight=2", name="plain"), "objective.weight"
    )
    for change, fragment in [
        ("{note: x}", "can set only its weight"),
        ("{weight: x}", "valid number"),
    ]:
        result = shared_workspace.run(
            "train", *run, f"phases=[{{start_step: 2, objective: {change}}}]"
        )
        assert_refused(result, "phases.0.objective.", fragment)


def test_a_changed_default_of_a_custom_option_does_not_move_a_run(workspace, teacher, monkeypatch):
    plain = read_metrics(workspace.train("plain", *distill(teacher, "train.steps=3")))
    workspace.train("out", *distill(teacher))

    class Heavier(Distill.Options):
        weight: PerPhase[float] = 9.0

    monkeypatch.setattr(Distill, "Options", Heavier)
    assert read_metrics(workspace.train("out", *distill(teacher, "train.steps=3"))) == plain
    assert read_metrics(workspace.train("new", *distill(teacher))) != plain[:2]


@pytest.mark.parametrize(
    ("name", "file"),
    [(BOTH_WAYS[0], "config.json"), *((name, "model.safetensors") for name in BOTH_WAYS)],
)
def test_a_resume_with_another_teacher_in_the_same_place_is_refused(workspace, teacher, name, file):
    place = shutil.copytree(teacher, workspace.root / "copy")
    workspace.train("out", *distill(place, name=name), "train.steps=1")
    workspace.train("out", *distill(place, name=name))
    shutil.copy(workspace.train("other", "model.config.hidden_act=relu") / "export" / file, place)
    result = workspace.run("train", *distill(place, "train.steps=3", name=name))
    assert_refused(result, "objective.teacher", "not what the run has used")


def test_a_missing_teacher_is_refused_before_step_1(workspace):
    assert_refused(
        workspace.run("train", *distill(workspace.root / "nowhere")), "objective.teacher"
    )


@pytest.mark.slow
def test_it_passes_verify_on_three_workers(shared_workspace, teacher, tmp_path):
    phase = "phases=[{start_step: 2, objective: {weight: 4}}]"
    arguments = shared_workspace.arguments("verify", "verified", *distill(teacher, phase), "--json")
    results = run_jobs(3, {"verify": ["jobs.command", arguments]}, tmp_path / "jobs")
    assert json.loads(results["verify"][0].stdout)["passed"]
