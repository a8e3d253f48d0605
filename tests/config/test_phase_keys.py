"""Writing phases and ramps in a config, and the errors for those that cannot work."""

import pytest

from support.workspace import CONTRASTIVE, MODERNBERT, assert_refused

TWO_PHASES = """\
phases:
  - start_step: 5
    optimizer: {lr: 1e-4}
  - {start_ratio: 0.5, data: {max_length: 64}}
"""


def phases_of(workspace, *overrides):
    return workspace.config(*overrides).model_dump(mode="json")["phases"]


def test_an_override_changes_adds_or_removes_one_phase(workspace):
    workspace.write("run.yaml", (workspace.root / "run.yaml").read_text() + TWO_PHASES)
    first = {"start_step": 5, "optimizer": {"lr": 1e-4}}
    second = {"start_ratio": 0.5, "data": {"max_length": 64}}
    assert phases_of(workspace) == [first, second]
    moved = {"start_step": 9, "data": {"max_length": 64}}
    assert phases_of(workspace, "phases.1.start_step=9") == [first, moved]
    added = {"start_step": 7, "skip_batches": 2}
    assert phases_of(workspace, "phases.2={start_step: 7, skip_batches: 2}")[2] == added
    assert phases_of(workspace, "phases.0=null") == [second]
    assert phases_of(workspace, "phases=null") == []
    assert phases_of(workspace, "phases=[{start_step: 7, skip_batches: 2}]") == [added]


def test_another_unit_for_a_ramp_or_a_length_replaces_the_inherited_one(workspace):
    ramp = "train.batch_size={from: 2, to: 8, steps: 5}"
    config = workspace.config(ramp, "train.batch_size.ratio=0.5", "train.tokens=1e6")
    assert (config.train.batch_size.steps, config.train.batch_size.ratio) == (None, 0.5)
    assert (config.train.steps, config.train.tokens) == (None, 1_000_000)
    assert workspace.config(ramp, "train.batch_size=16").train.batch_size == 16


@pytest.mark.parametrize(
    ("overrides", "fragments"),
    [
        (["phases=[{optimizer: {lr: 1}}]"], ["phases.0", "exactly one of start_step"]),
        (["phases=[{start_step: 2, start_ratio: 0.5}]"], ["exactly one of start_step"]),
        (["phases=[{start_step: 0}]"], ["phases.0.start_step"]),
        (["phases=[{start_ratio: 50}]"], ["phases.0.start_ratio"]),
        (["phases={start_step: 2}"], ["expected a list"]),
        (["phases.3.start_step=2"], ["there is no phases.3", "phases.0 adds one"]),
        (["phases=[{start_step: 2, skip_batch: 1}]"], ["phases.0.skip_batch", "skip_batches"]),
        (["phases=[{start_step: 2, seed: 1}]"], ["phases.0.seed", "A phase can set only"]),
        (
            ["phases=[{start_step: 2, optimizer: {name: lamb}}]"],
            ["phases.0.optimizer.name", "A phase can set only"],
        ),
        (
            ["phases=[{start_step: 2, model: {config: {hidden_size: 8}}}]"],
            ["phases.0.model.config", "cannot change hidden_size"],
        ),
        (
            ["phases=[{start_step: 2, model: {config: {rope_parameters: {rope_theta: 9}}}}]"],
            ["phases.0.model.config.rope_parameters"],
        ),
        (
            [
                *MODERNBERT,
                "phases=[{start_step: 2, model: {config: {rope_parameters: {full: {a: 9}}}}}]",
            ],
            ["phases.0.model.config.rope_parameters"],
        ),
        (
            ["phases=[{start_step: 2, model: {config: {max_position_embeddings: 64}}}]"],
            ["phases.0.model.config.max_position_embeddings", "256"],
        ),
        (
            [*CONTRASTIVE, "phases=[{start_step: 2, objective: {mask_prob: 0.3}}]"],
            ["phases.0.objective.mask_prob", "has no such option"],
        ),
        ([*CONTRASTIVE, "train.loss_normalization=local"], ["train.loss_normalization", "couples"]),
        (
            [
                *CONTRASTIVE,
                "objective.prompts.anchor='ba ba ba '",
                "phases=[{start_step: 2, data: {max_length: 5}}]",
            ],
            ["objective.prompts.anchor: with the settings of phases.0,", "a row of 5 tokens"],
        ),
        (
            ["phases=[{start_step: 2, data: {train: {code: {weight: 2}}}}]"],
            ["phases.0.data.train.code", "give its files"],
        ),
        (
            ["phases=[{start_step: 2, data: {train: missing.txt}}]"],
            ["phases.0.data.train", "missing.txt"],
        ),
        (["train.batch_size={from: 2, to: 8}"], ["train.batch_size", "one of steps, ratio"]),
        (["train.batch_size={from: 0, to: 8, steps: 3}"], ["train.batch_size.from"]),
        (["objective.mask_prob={from: 30, to: 15, steps: 3}"], ["objective.mask_prob.from"]),
        (["schedule={name: cosine, decay_shape: one_minus_sqrt}"], ["only the wsd schedule"]),
        (["schedule.final_ratio=0.1"], ["the constant schedule has no decay"]),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(workspace, overrides, fragments):
    result = workspace.run("train", *overrides)
    assert result.status == 2, result
    assert all(fragment in result.stderr for fragment in fragments), result.stderr
    assert not (workspace.root / "out").exists()


def test_an_error_in_a_phase_names_its_line(workspace):
    text = (workspace.root / "run.yaml").read_text() + TWO_PHASES.replace("64", "-1")
    workspace.write("run.yaml", text)
    assert_refused(workspace.run("train"), f"run.yaml:{len(text.splitlines())}")


def test_a_phase_after_the_end_of_the_run_gets_a_warning(workspace):
    result = workspace.run("train", "phases=[{start_step: 3, optimizer: {lr: 1}}]")
    assert result.status == 0
    assert "ends before the phase that starts at step 3" in result.stderr
