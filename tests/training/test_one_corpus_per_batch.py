"""Each batch comes from one corpus, and the corpora still get their shares of the run."""

import json
from collections import Counter

import pytest

from benchmarks.disturbing import outcome
from pretrain.training.plan import plan_run
from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.workspace import CONTRASTIVE, DROPOUT, WORDS, made_up_lines

ONE_CORPUS = "data.one_corpus_per_batch=true"
CORPORA = {"a": WORDS[:30], "b": WORDS[30:50], "c": WORDS[50:]}


def options_with(workspace, weights):
    corpora = {}
    for (name, words), weight in zip(CORPORA.items(), weights, strict=True):
        path = workspace.write(f"{name}.txt", "\n".join(words))
        corpora[name] = {"files": str(path), "weight": weight}
    return [f"data.train={json.dumps(corpora)}", ONE_CORPUS]


def batches_of(workspace, *options):
    """Each step's words, one for each row."""
    plan = plan_run(workspace.config(*options))
    steps = map(plan.step, range(1, plan.step_count + 1))
    decode = plan.inputs.tokenizer.transformers.convert_ids_to_tokens
    return [decode(step.rows(step.draws()).input_ids[:, 1].tolist()) for step in steps]


def shares_of(batches):
    counts = Counter()
    for batch in batches:
        (name,) = [name for name, words in CORPORA.items() if set(batch) & set(words)]
        counts[name] += len(batch)
    return [counts[name] / counts.total() for name in CORPORA]


def assert_whole_epochs(batches):
    for words in CORPORA.values():
        own = [word for batch in batches for word in batch if word in words]
        assert len(own) > len(words)
        for start in range(0, len(own), len(words)):
            epoch = own[start : start + len(words)]
            assert len(set(epoch)) == len(epoch)


@pytest.mark.parametrize(
    ("weights", "expected"), [([1, 6, 3], [0.1, 0.6, 0.3]), ([None] * 3, [3 / 6, 2 / 6, 1 / 6])]
)
def test_the_weights_hold_through_a_ramp_and_no_example_is_lost(workspace, weights, expected):
    train = "train={steps: 200, batch_size: {from: 2, to: 9, steps: 150}}"
    batches = batches_of(workspace, *options_with(workspace, weights), train)
    assert shares_of(batches) == pytest.approx(expected, abs=0.01)
    assert_whole_epochs(batches)


def test_phases_continue_each_corpus_and_leave_the_earlier_steps_alone(workspace):
    options = [*options_with(workspace, [2, 1, 1]), "train={steps: 200, batch_size: 5}"]
    phases = (
        "phases=[{start_step: 34, train: {batch_size: {from: 20, to: 3, steps: 9}}},"
        " {start_step: 62, data: {max_length: 9}},"
        " {start_step: 101, data: {train: {c: {weight: 7}}}}]"
    )
    batches = batches_of(workspace, *options, phases)
    assert batches[:33] == batches_of(workspace, *options)[:33]
    assert shares_of(batches[:100]) == pytest.approx([0.5, 0.25, 0.25], abs=0.03)
    assert shares_of(batches[100:]) == pytest.approx([0.2, 0.1, 0.7], abs=0.01)
    assert_whole_epochs(batches)


def test_skipping_leaves_out_whole_batches(workspace):
    options = [*options_with(workspace, [2, 1, 1]), "train={steps: 20, batch_size: 7}"]
    whole = batches_of(workspace, *options)
    skipping = batches_of(workspace, *options, "phases=[{start_step: 6, skip_batches: 3}]")
    assert skipping[:17] == whole[:5] + whole[8:]
    ramp = "train.batch_size={from: 2, to: 9, steps: 12}"
    assert all(
        shares_of(
            batches_of(workspace, *options, ramp, "phases=[{start_step: 6, skip_batches: 3}]")
        )
    )


def test_a_worker_draws_its_rows_of_a_late_step_without_the_others(workspace):
    options = [*options_with(workspace, [2, 1, 1]), "train.batch_size={from: 2, to: 9, steps: 99}"]
    step = plan_run(workspace.config(*options)).step(10**12)
    assert step.draws(range(4, 7)).indices.tolist() == step.draws().indices[4:7].tolist()


def test_a_single_corpus_gives_a_warning(workspace):
    assert "one_corpus_per_batch has no effect" in workspace.run("train", ONE_CORPUS).stderr


@pytest.mark.slow
def test_drawn_pairs_pass_verify_and_give_the_same_bits_on_any_workers(workspace):
    lines = made_up_lines(130, seed=5)
    groups = [lines[n : n + 7] for n in range(0, 126, 7)]
    lists = [{"query": g[0], "pos": g[1:4], "neg": g[4:]} for g in groups]
    corpora = {
        "lists": str(workspace.write("lists.json", json.dumps(lists))),
        "table": {
            "files": str(workspace.write("t.tsv", "\n".join("\t".join(g) for g in groups[:9]))),
            "header": False,
            "text_field": [3, 2, 1],
        },
    }
    options = [
        *CONTRASTIVE,
        *DROPOUT,
        ONE_CORPUS,
        f"data={json.dumps({'train': corpora, 'eval': corpora})}",
        "objective.max_negatives=2",
        "execution.eval_every=4",
        "train={steps: 6, batch_size: {from: 4, to: 8, steps: 3}}",
        "phases=[{start_step: 3, skip_batches: 1, data: {max_length: 20}}]",
    ]

    def train(name, *more):
        return workspace.arguments("train", name, *options, "execution.bitwise=true", *more)

    jobs = {
        "whole": ["jobs.command", train("three")],
        "start": ["jobs.command", train("resumed", "train.steps=4")],
        "verify": ["faults.verify_with", None, workspace.config_file, options],
    }
    verified = run_jobs(3, jobs, workspace.root / "jobs")["verify"][0]
    assert verified["passed"], render_table(verified)
    for name in ("one", "resumed"):
        workspace.train(name, *options, "execution.bitwise=true")
    assert outcome(workspace.root / "one") == outcome(workspace.root / "three")
    assert outcome(workspace.root / "one") == outcome(workspace.root / "resumed")


def test_held_out_pairs_compete_only_within_their_corpus(workspace):
    records = (workspace.root / "pairs.jsonl").read_text().splitlines()
    a, b = (workspace.write(f"{n}.jsonl", "\n".join(records[n::2])) for n in (0, 1))
    options = [*CONTRASTIVE, ONE_CORPUS, f"data.train={{a: {a}, b: {b}}}"]
    workspace.train("out", *options, "train.batch_size=9")
    both, alone = (
        json.loads(workspace.run("evaluate", *options, f"data.eval={sets}").stdout)
        for sets in (f"{{a: {a}, b: {b}}}", b)
    )
    assert both["eval/b/loss"] == pytest.approx(alone["eval/loss"], rel=1e-6)


def test_a_longer_row_completes_each_corpus_without_repeats(workspace):
    options = [*options_with(workspace, [3, 2, 1]), "data={layout: blocks, max_length: 3}"]
    options += [
        "train={steps: 10, batch_size: 2}",
        "phases=[{start_step: 7, data: {max_length: 4}}]",
    ]
    plan = plan_run(workspace.config(*options))
    decode = plan.inputs.tokenizer.transformers.convert_ids_to_tokens
    batches = [
        decode(step.rows(step.draws()).input_ids.ravel().tolist(), skip_special_tokens=True)
        for step in map(plan.step, range(1, 11))
    ]
    assert all(shares_of(batches))
    assert max(Counter(word for batch in batches for word in batch).values()) == 1
