"""Learning from a reranker's scores in files of pairs."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import losses

from pretrain.checkpoint.migrate import upgrade_config
from pretrain.config.loader import load_config
from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import SingleWorker
from pretrain.training.inputs import load_inputs
from pretrain.training.run import train
from support.corpora import saved_as
from support.sentence_models import assert_same_first_gradient
from support.workspace import CONTRASTIVE, VOCABULARY, assert_refused, made_up_lines, read_metrics

FIXTURES = Path(__file__).parent.parent / "fixtures"
TEXTS = made_up_lines(40, seed=5)
ANCHOR, BEST, SECOND, WORST = "ba be", "bi bo", "da de", "di do"
SCORES = [7.5, 0.25, -3.0]
PAIR = {"anchor": ANCHOR, "positive": BEST, "negatives": [SECOND, WORST]}
TUPLE = {"query": ANCHOR, "answer": BEST, "negative_1": SECOND, "negative_2": WORST}
LAYOUTS = {
    "negatives": PAIR | {"scores": SCORES},
    "n-tuple": TUPLE | {"scores": SCORES},
    "label": TUPLE | {"label": SCORES},
    "empty negative": TUPLE | {"negative_2": "", "negative_3": WORST, "scores": [7.5, 0.25, 9, -3]},
    "labeled list": {"query": ANCHOR, "answer": [BEST, SECOND, WORST], "scores": SCORES},
    "labels and scores": {
        "query": ANCHOR,
        "answer": [SECOND, BEST, WORST],
        "labels": [0, 1, 0],
        "scores": [0.25, 7.5, -3],
    },
    "FlagEmbedding": {
        "query": ANCHOR,
        "pos": [BEST],
        "neg": [SECOND, WORST],
        "pos_scores": SCORES[:1],
        "neg_scores": SCORES[1:],
    },
}


def with_records(workspace, records, suffix="jsonl"):
    lines = "\n".join(map(json.dumps, records))  # Unlike a table, these may mix types.
    path = workspace.write(
        f"own.{suffix}", lines if suffix == "jsonl" else saved_as(records)[suffix]
    )
    return [*CONTRASTIVE, f"data.train={path}"]


def scored_texts(examples):
    """Each drawn candidate of each example, with its score or None."""
    rows = examples.rows(evaluation_draws(0, len(examples), len(examples)))
    texts = [
        " ".join(VOCABULARY[token] for token in ids[1 : length - 1]).replace(" ##", "")
        for ids, length in zip(
            rows.candidates.input_ids, rows.candidates.attention_mask.sum(axis=1), strict=True
        )
    ]
    return {t: None if math.isnan(s) else s for t, s in zip(texts, rows.scores, strict=True)}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_each_text_its_score(workspace, layout, suffix):
    inputs = load_inputs(workspace.config(*with_records(workspace, [LAYOUTS[layout]], suffix)))
    found = scored_texts(inputs.examples("train"))
    assert list(found.items()) == [(BEST, 7.5), (SECOND, 0.25), (WORST, -3)]


def numbered_records(count):
    """A text's score is its place in TEXTS. Every third record has no scores."""
    return [
        {"anchor": f"ba {TEXTS[n]}", "pos": TEXTS[n : n + 2], "neg": TEXTS[n + 2 : n + 5]}
        | ({"scores": list(range(n, n + 5))} if n % 3 else {})
        for n in range(0, 5 * count, 5)
    ]


def test_scores_follow_the_draws_the_removal_of_copies_and_preparing(workspace):
    records = numbered_records(8)
    held_out = workspace.write("held.jsonl", "\n".join(map(json.dumps, records[1:])))
    trained = workspace.write("own.jsonl", "\n".join(map(json.dumps, records[:3])))
    options = [*CONTRASTIVE, f"data={{train: {trained}, eval: {held_out}, eval_copies: remove}}"]
    options += ["objective.max_negatives=2"]
    result = workspace.run("prepare", *options, "--out", workspace.root / "prepared")
    for count in (2, 3):
        assert f"records with scores: {count}" in result.stderr + result.stdout
    trained.unlink()
    inputs = load_inputs(workspace.config(*options, f"data.prepared={workspace.root}/prepared"))
    assert inputs.options.distill_weight == 1
    found = scored_texts(inputs.examples("eval"))
    assert len(found) == 5 * 3
    assert found.items() <= {TEXTS[n]: n if n // 5 % 3 else None for n in range(15, 40)}.items()


def test_scores_are_found_after_many_records_without_any(workspace):
    path = workspace.write(
        "own.jsonl", f"{json.dumps(PAIR)}\n" * 150 + json.dumps(LAYOUTS["negatives"])
    )
    inputs = load_inputs(workspace.config(*CONTRASTIVE, f"data.train={path}"))
    assert inputs.examples("train").notes["records with scores"] == 1


@pytest.mark.parametrize("sizes", [None, [16, 5]])
def test_loss_and_gradient_match_sentence_transformers(workspace, sizes):
    labels = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)) * 3
    records = [
        {"anchor": TEXTS[n], "pos": TEXTS[8 + n], "neg_1": TEXTS[16 + n], "neg_2": TEXTS[24 + n]}
        for n in range(8)
    ]
    scored = [r | {"label": row} for r, row in zip(records, labels.tolist(), strict=True)]
    options = [*with_records(workspace, scored), f"data.eval={workspace.root}/own.jsonl"]
    options += ["objective={contrastive_weight: 0, distill_weight: 3, distill_temperature: 2}"]
    options += [f"objective.matryoshka_dims={json.dumps(sizes)}", "optimizer.lr=0"]
    options += ["train={steps: 1, batch_size: 8, max_grad_norm: null}"]
    trainer = train(workspace.source(*options), SingleWorker())
    model = SentenceTransformer(str(workspace.root / "out/export"), device="cpu")
    loss = losses.DistillKLDivLoss(
        model, lambda a, b: util.pairwise_cos_sim(a, b) / 0.2, temperature=2
    )
    columns = [model.preprocess([record[name] for record in records]) for name in records[0]]
    expected = (losses.MatryoshkaLoss(model, loss, sizes) if sizes else loss)(columns, labels)
    (3 * expected).backward()
    last = read_metrics(workspace.root / "out")[-1]
    found = [last["loss/distill"], last["eval/loss/distill"], last["loss"] / 3]
    assert found == pytest.approx([expected.item()] * 3, rel=1e-5)
    assert_same_first_gradient(trainer, model)


def test_a_run_resumes_with_its_scores_and_inspect_shows_them(workspace):
    options = with_records(workspace, [LAYOUTS["negatives"]] * 2)
    workspace.train("out", *options, "train.steps=1")
    assert read_metrics(workspace.train("out", *options))[-1]["loss/distill"] > 0
    shown = workspace.run("inspect", *options).stdout
    assert "scores from 'scores'" in shown
    assert "negative (score -3): [CLS] di do [SEP]" in shown


def test_ignored_scores_leave_the_data_and_the_terms_as_they_are_without_any(workspace):
    def digest_and_terms(record, *options):
        inputs = load_inputs(workspace.config(*with_records(workspace, [record]), *options))
        return inputs.examples("train").corpus.digest, inputs.build_objective().term_weights

    plain = digest_and_terms(PAIR)
    assert plain[1] == {"contrastive": 1}
    assert digest_and_terms(PAIR | {"score": 3.5}) == plain
    assert digest_and_terms(LAYOUTS["negatives"])[0] != plain[0]
    stored = json.loads(next(FIXTURES.glob("runs-0.3.0/pairs/**/state.json")).read_text())["config"]
    weight = f"objective.distill_weight={upgrade_config(stored)['objective']['distill_weight']}"
    for layout in ("negatives", "labeled list"):
        assert digest_and_terms(LAYOUTS[layout], weight) == plain


@pytest.mark.parametrize(
    ("scores", "problem"),
    [
        ([3, 2], "has 2 scores for 3 texts. Give each text one"),
        ([3, math.nan, 1], "not a finite number"),
        ([3, "high", 1], "not a finite number"),
    ],
)
def test_bad_scores_are_refused_or_skipped(workspace, scores, problem):
    options = with_records(workspace, [LAYOUTS["negatives"], PAIR | {"scores": scores}])
    assert_refused(workspace.run("prepare", *options), "own.jsonl:2: 'scores'", problem)
    inputs = load_inputs(workspace.config(*options, "data.bad_records=skip"))
    assert len(inputs.examples("train")) == 1


@pytest.mark.parametrize(
    ("scores", "option", "problem"),
    [
        (None, "objective.distill_weight=1", "has a reranker's scores"),
        (None, "objective.contrastive_weight=0", "has a reranker's scores"),
        (SCORES, "objective={contrastive_weight: 0, max_negatives: 0}", "nothing would be learned"),
        (SCORES, "objective.contrastive_weight=0", "the loss would always be 0"),
        ([0.9, 0.2, 0.1], "objective.distill_weight=null", "Store the reranker's logits"),
    ],
)
def test_settings_that_would_teach_nothing_are_refused(workspace, scores, option, problem):
    options = with_records(workspace, [PAIR | {"scores": scores}])
    result = workspace.run("prepare", *options, f"data.eval={workspace.root}/pairs.jsonl", option)
    assert_refused(result, problem)


def test_stored_format_3_reads_whole(tmp_path, monkeypatch):
    """Never regenerate this fixture. It has a shard with scores, and one with texts."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "prepared-3", tmp_path / "copy"))
    inputs = load_inputs(load_config("run.yaml", ["data.prepared=scores"]))
    expected = {BEST: 7.5, SECOND: 0.25, WORST: -3, "fe fi": None}
    assert scored_texts(inputs.examples("train")) == expected
    inputs = load_inputs(load_config("run.yaml", ["data.prepared=texts"]))
    split = inputs.run_data.split("train", inputs.config.data, inputs.tokenizer)
    (shard,) = split.corpus(with_texts=True).shards
    texts = [shard.text_of(line) for line in range(shard.counts["lines"])]
    assert texts == [ANCHOR, BEST, SECOND, WORST, "Fá", "fe fi"]
