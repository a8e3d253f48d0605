"""Every objective, architecture and option: 3 workers against 1, in bitwise mode, and verified."""

import pytest

from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.published import publish, starting_from
from support.reference import relative_error
from support.sentence_models import publish_dense_model
from support.workspace import (
    CONTRASTIVE,
    DROPOUT,
    ELECTRA,
    MODERNBERT,
    SEGMENTS,
    VOCABULARY,
    read_metrics,
    read_weights,
)

MODERN = [*MODERNBERT, "model.config={mlp_dropout: 0.1, attention_dropout: 0.1}"]
ROBERTA = ["model.architecture=roberta"]
RECIPES = {
    "nsp": ["documents.txt", SEGMENTS, "objective={sentence_task: nsp, masking: word}"],
    "sop": ["documents.txt", SEGMENTS, "objective={sentence_task: sop, masking: span}"],
    "roberta": ["train.txt", *ROBERTA, "optimizer.name=lamb", "schedule.name=cosine"],
    "modernbert": ["train.txt", *MODERN, "optimizer.bias_correction=false", "schedule.name=wsd"],
    "disentangled": ["documents.txt", *ELECTRA, SEGMENTS, "objective.embeddings=disentangled"],
    "untied": [
        "train.txt",
        *ELECTRA,
        "objective={embeddings: untied, temperature: 2, disallow_correct: true}",
        "objective.generator_depth=0.5",
    ],
    "records": [
        "pairs.jsonl",
        *CONTRASTIVE,
        "objective={symmetric: true, learn_temperature: true}",
    ],
    "records-idle-worker": ["pairs.jsonl", *CONTRASTIVE, *ROBERTA, "train.batch_size=4"],
    "spans": ["documents.txt", *CONTRASTIVE, *MODERN, "objective.pooling=cls"],
    "sentence-model": ["pairs.jsonl", *CONTRASTIVE, "data.max_length=20"],
    "distill_mlm": [
        "documents.txt",
        "objective={name: distill_mlm, teacher: ROOT/masked-model}",
        "objective.mask_mix=[{mask_prob: 0.5, share: 0.5}, {mask_prob: 0.2, share: 0.5}]",
        "data.layout=packed",
        *MODERN,
    ],
    "distill_embeddings": [
        "train.txt",
        "objective={name: distill_embeddings, teacher: ROOT/sentence-model}",
        "model.config.hidden_size=8",
    ],
    "smaller": [
        "eval.txt",
        *starting_from("ROOT/masked-model"),
        "model={keep_layers: 1, trim_vocabulary: true}",
        "objective={name: distill_mlm, teacher: ROOT/masked-model}",
    ],
    "dna": [
        "genome.fasta",
        "tokenizer.train.algorithm=character",
        "data.layout=packed",
        "objective.masking=span",
    ],
    "dropout-views": [
        "train.txt",
        *CONTRASTIVE,
        "objective.pairs=dropout",
        "model.architecture=electra",
    ],
}


def settings(workspace, recipe):
    corpus, *options = (word.replace("ROOT", str(workspace.root)) for word in RECIPES[recipe])
    if recipe == "sentence-model":
        options += [*starting_from(workspace.root / recipe), *DROPOUT]
    base = ["optimizer={name: adamw, lr: 0.01}", "train.steps=5", "data.eval_max_examples=13"]
    return [*DROPOUT, workspace.data(corpus), *base, *options]


MODES = {"floats": "execution.precision=fp64", "bitwise": "execution.bitwise=true"}


@pytest.fixture(scope="module")
def results(shared_workspace):
    workspace, jobs = shared_workspace, {}
    publish_dense_model(workspace.root / "sentence-model")
    tokens = [*VOCABULARY[:5], "zo", *VOCABULARY[5:]]
    publish(workspace.root / "masked-model", vocabulary=tokens, vocab_size=len(tokens))
    for recipe in RECIPES:
        options = settings(workspace, recipe)
        for mode, setting in MODES.items():
            words = workspace.arguments("train", f"{recipe}-{mode}-3", *options, setting)
            jobs[f"train {recipe} {mode}"] = ["jobs.command", words]
            jobs[f"{recipe} {mode}"] = [
                "faults.verify_with",
                None,
                workspace.config_file,
                [*options, setting],
            ]
    for precision in ("bf16", "fp16"):
        options = [*settings(workspace, "records"), f"execution.precision={precision}"]
        jobs[precision] = ["faults.verify_with", None, workspace.config_file, options]
    return run_jobs(3, jobs, workspace.root / "jobs")


def one_and_three(workspace, recipe, mode):
    one = workspace.train(f"{recipe}-{mode}-1", *settings(workspace, recipe), MODES[mode])
    return one, workspace.root / f"{recipe}-{mode}-3"


@pytest.mark.parametrize("recipe", RECIPES)
def test_three_workers_follow_one(shared_workspace, results, recipe):
    # Stock ModernBERT passes its queries and keys through float32, whatever the precision.
    tolerance = 1e-5 if MODERNBERT[0] in RECIPES[recipe] else 1e-10
    one, three = one_and_three(shared_workspace, recipe, "floats")
    assert read_metrics(three) == [pytest.approx(row, rel=tolerance) for row in read_metrics(one)]
    assert relative_error(read_weights(three / "export"), read_weights(one / "export")) < tolerance
    assert all(row["grad_norm"] > 0 for row in read_metrics(one)[1:])


@pytest.mark.parametrize("recipe", RECIPES)
def test_bitwise_mode_gives_the_same_files(shared_workspace, results, recipe):
    one, three = (
        [path.read_bytes() for path in sorted((out / "checkpoints").rglob("*.safetensors"))]
        for out in one_and_three(shared_workspace, recipe, "bitwise")
    )
    assert one == three != []


@pytest.mark.parametrize("job", [*(f"{r} {m}" for r in RECIPES for m in MODES), "bf16", "fp16"])
def test_verify_passes(results, job):
    assert results[job][0]["passed"], render_table(results[job][0])
