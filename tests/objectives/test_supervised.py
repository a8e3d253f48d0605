"""Classification, regression and tagging, against transformers, scikit-learn, SciPy and seqeval."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    pipeline,
)

from pretrain.config.registry import ARCHITECTURES
from pretrain.data.examples.labelled import sentence_rows, text_rows
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.distributed.group import SingleWorker
from pretrain.objectives.scores import tag_scores
from pretrain.training.inputs import load_inputs
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer
from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.model_types import texts_of, tiny_model
from support.tasks import (
    PAIRS,
    SENTENCES,
    TOPICS,
    first_pieces,
    scores_of,
    seqeval_scores,
    training_on,
    write_tasks,
)
from support.workspace import DROPOUT, assert_refused, read_metrics

OBJECTIVES = ("classification", "regression", "tagging")
LEARNING = [
    *DROPOUT,
    "optimizer={name: adamw, lr: 0.01}",
    "train.steps=6",
    "execution.bitwise=true",
]
WITHOUT_HEAD = {
    "classification": ["neomme"],
    "tagging": ["bart", "mbart", "mvp", "neomme", "tapas"],
}


@pytest.fixture(scope="module")
def paths(shared_workspace):
    return write_tasks(shared_workspace.root)


@pytest.fixture(scope="module")
def on_three(shared_workspace, paths):
    jobs = {}
    for objective in OBJECTIVES:
        task = training_on(paths, objective)
        jobs[objective] = [
            "jobs.command",
            shared_workspace.arguments("train", objective, *task, *LEARNING),
        ]
        short = [*task, "data.max_length=12"]  # Most sentences then have several rows.
        jobs[f"verify {objective}"] = [
            "faults.verify_with",
            None,
            shared_workspace.config_file,
            short,
        ]
    return run_jobs(3, jobs, shared_workspace.root / "jobs")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_three_workers_verify_and_give_the_bits_of_a_resumed_run_on_one(
    shared_workspace, paths, on_three, objective
):
    verdict = on_three[f"verify {objective}"][0]
    assert verdict["passed"], render_table(verdict)
    settings, three = [*training_on(paths, objective), *LEARNING], shared_workspace.root / objective
    shared_workspace.train(f"{objective}-one", *settings, "train.steps=2")
    one = shared_workspace.train(f"{objective}-one", *settings)
    assert len({(out / "export/model.safetensors").read_bytes() for out in (one, three)}) == 1
    assert read_metrics(one)[-1] == pytest.approx(read_metrics(three)[-1], rel=1e-12)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_scores_are_those_of_the_libraries_on_the_exports_predictions(
    shared_workspace, paths, on_three, objective
):
    export = shared_workspace.root / objective / "export"
    expected = {f"eval/{name}": score for name, score in scores_of(export, objective).items()}
    named = ["model.config=null", *training_on(paths, objective), export]
    evaluated = json.loads(shared_workspace.run("evaluate", *named, name="none").stdout)
    for metrics in (read_metrics(export.parent)[-1], evaluated):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_tagging_pipeline_has_the_names_of_the_tags(shared_workspace, on_three):
    run = pipeline("ner", str(shared_workspace.root / "tagging/export"), ignore_labels=[])
    tags = ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
    assert list(run.model.config.label2id) == tags
    assert [each["entity"] in tags for each in run("ba be fo")] == [True] * 3


def test_the_tagging_loss_is_the_mean_over_the_words_of_the_whole_batch(workspace, paths):
    settings = [
        *training_on(paths, "tagging"),
        "train={steps: 1, batch_size: 60}",
        "optimizer.lr=0",
    ]
    out = workspace.train("out", *settings)
    model = AutoModelForTokenClassification.from_pretrained(out / "export")
    tokenizer, losses = AutoTokenizer.from_pretrained(out / "export"), []
    for words, tags in SENTENCES["train"]:
        ids, firsts = first_pieces(tokenizer, words)
        targets = torch.tensor([model.config.label2id[tag] for tag in tags])
        losses += F.cross_entropy(model(ids).logits[0, firsts], targets, reduction="none").tolist()
    assert read_metrics(out)[-1]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_no_word_of_a_long_sentence_is_left_out(workspace, paths):
    settings = [*training_on(paths, "tagging"), "data.max_length=3", "train.steps=1"]
    last = read_metrics(workspace.train("out", *settings))[-1]
    assert last["eval/count/tagging"] == sum(len(words) for words, _ in SENTENCES["test"])
    tokenizer, (words, _) = Tokenizer(workspace.root / "out/export"), SENTENCES["test"][0]
    [rows] = sentence_rows([words * 9], [range(9 * len(words))], tokenizer, 10)
    assert max(len(row.ids) for row in rows) <= 10
    assert [m for row in rows for m in row.marks if m >= 0] == list(range(9 * len(words)))
    whole, _ = first_pieces(tokenizer.transformers, words * 9)
    assert [id_ for row in rows for id_ in row.ids[1:-1]] == whole[0, 1:-1].tolist()


@pytest.mark.parametrize("max_length", [9, 20])
def test_pairs_are_truncated_and_typed_as_the_exported_tokenizer_does_it(
    shared_workspace, on_three, max_length
):
    export, pairs = shared_workspace.root / "regression/export", [p[:2] for p in PAIRS["train"]]
    rows, _ = text_rows(pairs, Tokenizer(export), max_length)
    expected = AutoTokenizer.from_pretrained(export)(pairs, truncation=True, max_length=max_length)
    assert [row.ids.tolist() for row in rows] == expected["input_ids"]
    assert [row.marks.tolist() for row in rows] == expected["token_type_ids"]


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_are_counted_as_seqeval_counts_them_even_in_impossible_sequences(prefixes):
    rng, names = (
        random.Random(0),
        ["O", *(f"{p}-{kind}" for p in prefixes for kind in ("A", "b-c"))],
    )
    tags = [rng.choices(names, k=rng.randrange(1, 9)) for _ in range(300)]
    predicted = [[t if rng.random() < 0.8 else rng.choice(names) for t in each] for each in tags]
    assert tag_scores(tags, predicted) == pytest.approx(seqeval_scores(tags, predicted))


def test_a_part_of_speech_is_an_entity_of_one_word():
    scores = tag_scores([["NOUN", "NOUN", "INTJ", "SYM"]], [["NOUN", "NOUN", "INTJ", "X"]])
    assert set(scores.values()) == {0.75}


@pytest.mark.parametrize(
    ("stored", "is_kept"), [([*TOPICS, "more"], True), (TOPICS, True), (["x", "y", "z"], False)]
)
def test_a_head_is_kept_with_its_order_only_if_it_has_the_labels(workspace, paths, stored, is_kept):
    config = tiny_model("bert", id2label=dict(enumerate(stored))).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(
        workspace.root / "source"
    )
    settings = [f"model={{config: null, init_from: {workspace.root}/source}}", "optimizer.lr=0"]
    export = workspace.train("out", *training_on(paths, "classification"), *settings) / "export"
    before, after = (
        load_file(f / "model.safetensors") for f in (workspace.root / "source", export)
    )
    labels = list(json.loads((export / "config.json").read_text())["id2label"].values())
    assert labels == (stored if is_kept else sorted(TOPICS))
    assert torch.equal(before["classifier.weight"], after["classifier.weight"]) == is_kept
    assert torch.equal(before["bert.pooler.dense.weight"], after["bert.pooler.dense.weight"])


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_type_with_a_head_has_the_loss_of_transformers(shared_workspace, paths, model_type):
    folder = shared_workspace.root / model_type
    tiny_model(model_type).save_pretrained(folder)
    heads = {"classification": AutoModelForSequenceClassification}
    for objective, auto_class in (heads | {"tagging": AutoModelForTokenClassification}).items():
        settings = [*training_on(paths, objective), "data.eval=null", "model.config=null"]
        settings += [f"model.init_from={folder}", "train.batch_size=4"]
        if model_type in WITHOUT_HEAD[objective]:
            assert_refused(shared_workspace.run("train", *settings), f"no {objective} head")
            continue
        trainer = Trainer(
            plan_run(shared_workspace.config(*settings)), SingleWorker(), prefetch=False
        )
        report, step = trainer.objective.eval() and trainer.compute_step(1), trainer.plan.step(1)
        inputs = trainer.objective.make_batch(step.rows(step.draws())).inputs
        trainer.objective.model.save_pretrained(trained := folder / objective)
        model, is_real = auto_class.from_pretrained(trained), inputs["attention_mask"] == 1
        texts = texts_of(inputs["input_ids"], inputs["attention_mask"])
        logits = torch.cat([model(input_ids=text).logits.flatten(0, -2) for text in texts])
        labels = inputs["labels"][is_real] if objective == "tagging" else inputs["labels"]
        assert report.loss == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
        assert report.grad_norm > 0
        other = shared_workspace.config(
            *settings, f"model.init_from={trained}", "objective.labels=[a, b]"
        )
        assert load_inputs(other).build_objective().model.config.num_labels == 2


def test_inspect_and_a_dry_run_show_the_labelled_examples(shared_workspace, paths):
    shown = shared_workspace.run("inspect", *training_on(paths, "tagging"), "--eval").stdout
    assert f"from {paths['tagging']['test']}:1\n[CLS] [" in shown
    assert f"|{SENTENCES['test'][0][1][0]}]" in shown
    result = shared_workspace.run("train", *training_on(paths, "regression"), "--dry-run")
    assert result.status == 0, result.stderr


def test_a_fraction_holds_out_some_records_and_a_changed_label_refuses_the_resume(workspace):
    path = write_tasks(workspace.root)["classification"]["train"]
    settings = ["objective.name=classification", f"data={{train: {path}, eval: 0.3}}"]
    result = workspace.run("train", *settings)
    held_out = read_metrics(workspace.root / "out")[-1]["eval/examples"]
    assert 5 < held_out < 30
    assert f"data.train: {60 - held_out} examples" in result.stdout
    path.write_text(path.read_text().replace(TOPICS[0], TOPICS[2], 10))
    assert_refused(workspace.run("train", *settings, "train.steps=3"), "--accept-changed-data")
