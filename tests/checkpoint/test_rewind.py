"""Rescuing a run, changing its future, and branching a decay from it."""

import shutil

import pytest

from benchmarks.disturbing import outcome
from pretrain.checkpoint.output_folder import claim_output_folder
from pretrain.checkpoint.store import Checkpoints
from support.workspace import DROPOUT, assert_refused, read_metrics, run_command

RUN = [
    *DROPOUT,
    "optimizer={name: adamw, lr: 0.01}",
    "schedule={name: wsd, warmup_ratio: 0.2, decay_ratio: 0.2, decay_shape: one_minus_sqrt}",
    "data={layout: blocks, max_length: 12}",
    "model.config.max_position_embeddings=12",
    "train={steps: 10, batch_size: {from: 2, to: 6, ratio: 0.5}}",
    "objective.mask_prob={from: 0.5, to: 0.2, ratio: 0.8}",
    "phases=[{start_ratio: 0.2, data: {max_length: 16}}, {start_step: 9, data: {max_length: 30}}]",
    "execution={checkpoint_every: 1, keep_last_checkpoints: null, eval_every: 3}",
]
IN_TOKENS = ["train.tokens=700"]


def files_under(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    "edit",
    [
        ["phases.2={start_step: 5, optimizer: {lr: 0.001}, skip_batches: 2}"],
        ["phases.1={start_step: 6, data: {max_length: 20}, train: {batch_size: 3}}"],
        ["phases.1=null"],
    ],
)
@pytest.mark.parametrize("length", [[], IN_TOKENS])
def test_a_rescued_run_has_the_bits_of_the_edited_config_run_from_the_start(
    workspace, edit, length
):
    run = [*RUN, workspace.with_eval, *length]
    first = outcome(workspace.train("out", *run))
    assert workspace.run("rewind", *run, *edit, "--step", 4).status == 0
    rescued, fresh = (outcome(workspace.train(name, *run, *edit)) for name in ("out", "fresh"))
    assert rescued == fresh != first


def test_rewinding_deletes_nothing_and_what_was_set_aside_is_a_run(workspace):
    out = workspace.train("out", *RUN, workspace.with_eval)
    workspace.write("out/export/notes.txt", "mine")
    before = files_under(out)
    result = workspace.run("rewind", *RUN, "--step", 7)
    assert str(out / "rewound/1") in result.stdout
    assert Checkpoints(out).steps() == [1, 2, 3, 4, 5, 6, 7]
    assert Checkpoints(out / "rewound/1").steps() == [8, 9, 10]
    assert not (out / "export").exists()
    assert "already the newest" in workspace.run("rewind", *RUN, "--step", 7).stdout
    assert workspace.run("rewind", *RUN, "--step", 5).status == 0
    assert Checkpoints(out / "rewound/2").steps() == [6, 7]
    workspace.train("out", *RUN, "phases.2={start_step: 6, skip_batches: 1}")
    aside = files_under(out / "rewound/2") | files_under(out / "rewound/1")
    assert {name: (files_under(out) | aside).get(name) for name in before} == before
    assert run_command("evaluate", out / "rewound/1/checkpoints/step-00000010").status == 0


def test_rewinding_is_refused_without_an_intact_checkpoint_or_during_a_run(workspace):
    assert_refused(workspace.run("rewind", "--step", 1), "has no checkpoint")
    assert not (workspace.root / "out").exists()
    out = workspace.train("out", "train.steps=6", "execution.checkpoint_every=2")
    assert_refused(workspace.run("rewind", "--step", 3), "step 3", "2, 4, 6")
    with claim_output_folder(str(out)):
        assert_refused(workspace.run("rewind", "--step", 2), "another run is using")
    workspace.write("out/checkpoints/step-00000002/optimizer.safetensors", "cut short")
    assert_refused(workspace.run("rewind", "--step", 2), "truncated or altered")
    assert Checkpoints(out).steps() == [2, 4, 6]


@pytest.mark.parametrize(
    ("edit", "fragments"),
    [
        ("phases.0.data.max_length=17", ["phases.0", "from 16 to 17", "pretrain rewind"]),
        ("phases.0=null", ["no phase that starts at step 3"]),
        ("phases.2={start_step: 6, skip_batches: 1}", ["phases.2", "step 7 or later"]),
        ("train.batch_size.to=7", ["train.batch_size.to", "add a phase with start_step: 7"]),
        ("objective.mask_prob.ratio=0.5", ["objective.mask_prob.steps from 8 to 5"]),
        ("optimizer.lr=0.5", ["add a phase with start_step: 7"]),
    ],
)
def test_the_past_cannot_be_changed(shared_workspace, edit, fragments):
    half = [*RUN, "schedule.total_steps=10", "train.steps=6"]
    shared_workspace.train("out", *half)
    assert_refused(shared_workspace.run("train", *half, edit), *fragments)


def test_the_text_of_a_phase_may_move_but_not_change(workspace):
    def phase(name):
        return f"phases=[{{start_step: 2, data: {{train: {workspace.root / name}}}}}]"

    workspace.train("out", phase("eval.txt"))
    (workspace.root / "eval.txt").rename(workspace.root / "moved.txt")
    workspace.train("out", phase("moved.txt"), "train.steps=3")
    result = workspace.run("train", phase("documents.txt"), "train.steps=4")
    assert_refused(result, "phases.0.data.train", "its tokens or its mix")
    result = workspace.run("train", "phases=[{start_step: 2}]", "train.steps=4")
    assert_refused(result, "phases.0.data.train", "its tokens or its mix")


def test_a_run_that_stops_early_keeps_the_shares_of_its_schedule(workspace):
    workspace.train("out", *RUN, "schedule.total_steps=10", "train.steps=3")
    assert outcome(workspace.train("out", *RUN)) == outcome(workspace.train("whole", *RUN))


@pytest.mark.parametrize("length", [[], IN_TOKENS])
def test_a_branch_equals_a_shorter_run_and_leaves_the_run_as_it_is(workspace, length):
    out, branch = workspace.train("out", *RUN, *length), workspace.root / "branch"
    before = files_under(out)
    flags = ["--step", 6, "--decay-steps", 4, "--into", branch]
    result = workspace.run("branch", *RUN, *length, *flags)
    assert result.stdout.endswith(f"pretrain train {branch}/decay.yaml\n")
    assert run_command("train", branch / "decay.yaml").status == 0
    rows = read_metrics(branch)
    assert rows[:6] == read_metrics(out)[:6]
    assert [row["lr"] for row in rows[6:]] == pytest.approx(
        [0.01 * (1 - (n / 4) ** 0.5) for n in range(4)]
    )
    assert {row["max_length"] for row in rows[6:]} == {16}
    fresh = workspace.root / "fresh"
    assert run_command("train", branch / "decay.yaml", f"output_dir={fresh}").status == 0
    assert outcome(branch) == outcome(fresh)
    assert files_under(out) == before


def test_a_branch_is_refused_in_the_warm_up_in_the_decay_and_into_a_used_folder(workspace):
    workspace.train("out", *RUN)

    def branch(step, name="branch"):
        flags = ["--step", step, "--decay-steps", 4, "--into", workspace.root / name]
        return workspace.run("branch", *RUN, *flags)

    assert_refused(branch(1), "the warm-up lasts until step 2")
    assert_refused(branch(10), "from step 10 on")
    assert_refused(branch(5, "out"), "--into", "not an empty folder")
    assert not (workspace.root / "branch").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{name: constant}", "{name: wsd, decay_ratio: 0.5}"),
        ("{name: wsd}", "{name: wsd, decay_steps: 4}"),
        ("{name: wsd, decay_steps: 4}", "{name: wsd, decay_steps: 4}"),
    ],
)
def test_a_checkpoint_that_was_copied_by_hand_decays_to_the_new_end(workspace, before, after):
    every = "execution.keep_checkpoints_every=4"
    out = workspace.train("out", every, "train.steps=12", f"schedule={before}")
    shutil.copytree(Checkpoints(out).path(4), Checkpoints(workspace.root / "copy").path(4))
    copy = workspace.train("copy", "train.steps=8", f"schedule={after}")
    assert [row["lr"] for row in read_metrics(copy)] == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_a_wsd_run_with_fewer_tokens_equals_a_new_run_of_that_length(workspace):
    run = ["data={layout: blocks, max_length: 10}", "schedule={name: wsd, decay_ratio: 0.5}"]
    workspace.train("out", *run, "train.tokens=1320", "execution.keep_checkpoints_every=4")
    assert workspace.run("rewind", "--step", 4).status == 0
    out, fresh = (workspace.train(name, *run, "train.tokens=880") for name in ("out", "fresh"))
    assert outcome(out) == outcome(fresh)


def test_a_shortened_run_that_keeps_its_schedule_says_so(workspace):
    run = ["execution.checkpoint_every=2", "schedule.name=linear"]
    workspace.train("out", *run, "train.steps=4")
    assert workspace.run("rewind", "--step", 2).status == 0
    assert "still ends at step 4" in workspace.run("train", *run, "train.steps=3").stderr
    assert "still ends" not in workspace.run("train", *run, "train.steps=4").stderr


SMALLER_BATCH = "phases=[{start_step: 9, train: {batch_size: 5}}]"


@pytest.mark.parametrize(
    ("run", "edit", "remedy"),
    [
        ("schedule={name: wsd, warmup_ratio: 0.2}", "train.steps=20", "schedule.warmup_steps=2"),
        ("schedule={name: wsd, decay_steps: 4}", "train.steps=9", "schedule.total_steps=10"),
        ("train.epochs=2.5", SMALLER_BATCH, "train.steps=10"),
    ],
)
def test_a_refusal_of_another_length_names_a_setting_that_works(workspace, run, edit, remedy):
    run = ["schedule.name=linear", "train={steps: 10, batch_size: 10}", run]
    workspace.train("out", *run, "execution.checkpoint_every=8")
    assert workspace.run("rewind", "--step", 8).status == 0
    assert_refused(workspace.run("train", *run, edit), f"Set {remedy},")
    workspace.train("out", *run, edit, remedy)


def test_a_length_that_moves_a_share_is_blamed_and_the_resolved_config_can_be_lengthened(workspace):
    out = workspace.train("out", *RUN)
    assert workspace.run("rewind", "--step", 8).status == 0
    result = workspace.run("train", *RUN, "train.steps=12")
    assert_refused(result, "train.steps: ", "shares of the run", "config.yaml")
    longer = ["train.steps=12", "schedule={total_steps: 12, warmup_steps: 2}"]
    assert run_command("train", out / "config.yaml", *longer).status == 0
    assert read_metrics(out)[-1]["step"] == 12


def test_a_share_that_has_not_begun_is_not_blamed_for_a_changed_past(workspace):
    run = ["schedule.total_steps=10", "phases=[{start_step: 2}, {start_ratio: 0.9}]"]
    workspace.train("out", *run)
    result = workspace.run("train", *run, "schedule.total_steps=20", "phases.0.skip_batches=1")
    assert_refused(result, "phases.0", "changes skip_batches")
