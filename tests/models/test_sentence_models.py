"""A run keeps a sentence-transformers model whole, or is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize
from sklearn.metrics import ndcg_score

from pretrain.callbacks import probes
from pretrain.checkpoint.store import Checkpoints
from pretrain.cli.launching import as_environment, take_from_environment
from pretrain.config.loader import read_config
from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import SingleWorker
from pretrain.training.inputs import load_inputs
from pretrain.verify.report import render_table
from pretrain.verify.run import verify
from support.published import starting_from, tensors_in, warnings_of
from support.sentence_models import (
    PROMPTS,
    TEXTS,
    edit_json,
    publish_dense_model,
    publish_sentence_model,
    stock_embeddings,
    to_early_layout,
)
from support.workspace import (
    CONTRASTIVE,
    assert_refused,
    made_up_lines,
    read_metrics,
    read_weights,
    run_command,
)

FROZEN = ["optimizer.lr=0", "train.steps=1"]
MODES = ("weightedmean", "lasttoken", "max", "cls", "mean_sqrt_len_tokens", "mean")
MODELS = {
    "cls and a dense layer": publish_dense_model,
    "early layout with lowercasing": lambda folder: to_early_layout(publish_dense_model(folder)),
    "every mode, without the prompt": lambda folder: publish_sentence_model(
        folder, pooling=MODES, include_prompt=False, prompts=PROMPTS
    ),
    "every layer": lambda folder: publish_sentence_model(
        folder,
        Normalize(),
        Dense(32, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        Dense(12, 12, activation_function=None, use_residual=True),
        LayerNorm(12),
        pooling=("max", "mean"),
        truncate_dim=9,
    ),
}


@pytest.fixture
def source(workspace):
    return workspace.root / "source"


@pytest.fixture
def options(workspace, source):
    """The config sets nothing that an embedding model has too."""
    config = workspace.root / "run.yaml"
    config.write_text(config.read_text().replace("  max_length: 48\n", ""))
    pairs = [{"anchor": text, "positive": text} for text in TEXTS]
    workspace.write("same.jsonl", "".join(json.dumps(pair) + "\n" for pair in pairs))
    data = f"data={{train: {workspace.root}/same.jsonl, eval: {workspace.root}/pairs.jsonl}}"
    return [*starting_from(source), *CONTRASTIVE, data, "train.batch_size=5"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_training_and_the_export_embed_texts_as_the_source_does(workspace, source, options, name):
    expected = stock_embeddings(MODELS[name](source))
    assert warnings_of(workspace.run("train", *options, *FROZEN)) == []
    assert_close(stock_embeddings(workspace.root / "out/export"), expected)

    inputs = load_inputs(workspace.config(*options))
    objective, examples = inputs.build_objective().eval(), inputs.examples("train")
    batch = objective.make_batch(examples.rows(evaluation_draws(0, len(examples), None)))
    for view in ("anchor", "candidate"):
        assert_close(objective.encode(batch, view), F.normalize(expected[view]))


@pytest.mark.parametrize("name", MODELS)
def test_another_objective_carries_the_modules_through(workspace, source, name):
    expected = stock_embeddings(MODELS[name](source))
    assert warnings_of(workspace.run("train", *starting_from(source), *FROZEN)) == []
    shutil.rmtree(source)
    out = workspace.train("out", *starting_from(source), *FROZEN, "train.steps=2")
    assert_close(stock_embeddings(out / "export"), expected)


@pytest.mark.parametrize(
    "objective",
    ["{name: mlm}", "{name: rtd}", "{name: contrastive, pooling: max, prompts: {anchor: 'bu '}}"],
)
def test_probes_get_a_named_models_own_embeddings(
    workspace, source, options, monkeypatch, objective
):
    layers, settings = [Dense(16, 8)], {"prompts": PROMPTS, "default_prompt_name": "clustering"}
    publish_sentence_model(source, *layers, pooling="mean", include_prompt=False, **settings)
    config = workspace.root / "run.yaml"
    config.write_text(f"{config.read_text()}objective: {objective}\n")
    rows = "".join(f"{text},{number % 2}\n" for number, text in enumerate(TEXTS))
    labelled, same = workspace.write("a.csv", f"text,label\n{rows}"), workspace.root / "same.jsonl"
    tasks = [
        f"probes.kinds={{kind: classification, train: {labelled}, test: {labelled}}}",
        f"probes.search={{kind: retrieval, test: {same}}}",
    ]
    found, score = [], probes.score_embeddings

    def watched(probe, embeddings, similarity):
        found.extend((probe.texts[role], rows) for role, rows in embeddings.items())
        return score(probe, embeddings, similarity)

    monkeypatch.setattr(probes, "score_embeddings", watched)
    assert warnings_of(workspace.run("probe", *tasks, "--model", source)) == []
    model = SentenceTransformer(str(source), device="cpu")
    (texts, plain), *searched = found
    np.testing.assert_allclose(plain, model.encode(texts), atol=1e-5)
    ways = model.encode_query, model.encode_document
    for (texts, rows), encode in zip(searched, ways, strict=True):
        expected = encode(texts, convert_to_tensor=True)
        assert_close(torch.tensor(rows), expected)


@pytest.mark.parametrize("function", ["dot", "euclidean", "manhattan"])
def test_probes_compare_as_the_model_does(workspace, source, function):
    publish_sentence_model(source, pooling="max", similarity_fn_name=function)
    # Short texts differ so much that no rounding error changes their ranks.
    lines = [" ".join(line.split()[: 2 + n % 3]) for n, line in enumerate(made_up_lines(24, 8))]
    queries, documents, labels = lines[:12], lines[12:], list(range(12))
    records = zip(queries, documents, labels, strict=True)
    rows = "".join(f"{query},{document},{label}\n" for query, document, label in records)
    table = workspace.write("scored.csv", f"sentence1,sentence2,score\n{rows}")
    tasks = [
        f"probes.alike={{kind: similarity, test: {table}}}",
        f"probes.search={{kind: retrieval, test: {table}, match_labels: all}}",
        "probes.search.text_field=[sentence1, sentence2]",
    ]
    model = SentenceTransformer(str(source), device="cpu")
    embeddings = [model.encode(texts).astype(np.float64) for texts in (queries, documents)]

    def scores_under(name):
        model.similarity_fn_name = name
        similarities = model.similarity(*embeddings).numpy()
        spearman = spearmanr(similarities.diagonal(), labels).statistic
        return pytest.approx([spearman, ndcg_score(np.eye(12), similarities, k=10)])

    def scores_in(row):
        return [row["probe/alike/spearman"], row["probe/search/ndcg_at_10"]]

    for objective in ("mlm", "contrastive"):
        options = [*tasks, f"objective.name={objective}", "data.max_length=20"]
        named = json.loads(workspace.run("probe", *options, "--model", source).stdout)
        assert scores_in(named) == scores_under(function)
        assert scores_in(named) != scores_under("cosine")

        options += [*starting_from(source), *FROZEN]
        exported = scores_under(function if objective == "mlm" else "cosine")
        assert scores_in(read_metrics(workspace.train(objective, *options))[-1]) == exported
        again = json.loads(workspace.run("probe", *options, name=objective).stdout)
        assert scores_in(again) == exported


@pytest.mark.parametrize("name", ["every mode, without the prompt", "every layer"])
def test_verify_passes(workspace, source, options, name):
    MODELS[name](source)
    result = verify(workspace.config(*options), SingleWorker(), 1)
    assert result["passed"], render_table(result)


def test_dense_layer_is_trained_and_resumes_without_the_source(workspace, source, options):
    before = tensors_in(MODELS["early layout with lowercasing"](source) / "0_Transformer")
    dense = torch.load(source / "2_Dense/pytorch_model.bin")
    options += ["optimizer={name: adamw, lr: 0.01}", "execution.bitwise=true"]
    whole = workspace.train("whole", *options, "train.steps=3")
    workspace.train("resumed", *options, "train.steps=1")
    shutil.rmtree(source)
    assert warnings_of(workspace.run("train", *options, "train.steps=3", name="resumed")) == []
    assert_close(read_weights(workspace.root / "resumed/export"), read_weights(whole / "export"))
    assert tensors_in(whole / "export").keys() == before.keys()
    for name, trained in tensors_in(whole / "export/2_Dense").items():
        assert (trained - dense[name]).abs().max() > 0.005

    # A checkpoint's model is a source like any other.
    saved = Checkpoints(whole).newest().weights().model_folder
    assert warnings_of(workspace.run("train", *options, *starting_from(saved), *FROZEN)) == []
    assert_close(stock_embeddings(workspace.root / "out/export"), stock_embeddings(saved))


def test_dry_run_counts_the_dense_layer_as_exported(workspace, source, options):
    publish_dense_model(source)
    result = workspace.run("train", *options, "--dry-run", "--json")
    report = json.loads(result.stdout.splitlines()[-1])
    sizes = [t.numel() for part in (source, source / "2_Dense") for t in tensors_in(part).values()]
    assert report["exported_parameters"] == sum(sizes)


def test_averages_best_model_evaluate_and_probe_have_the_dense_layer(workspace, source, options):
    publish_dense_model(source)
    pairs = workspace.root / "pairs.jsonl"
    options += [
        f"probes.search={{kind: retrieval, test: {pairs}}}",
        "optimizer.averaging={last: 2}",
        "execution={checkpoint_every: 1, keep_best: probe/search/ndcg_at_10}",
    ]
    out = workspace.train("out", *options)
    first, second = (tensors_in(Checkpoints(out).path(n) / "model/2_Dense") for n in (1, 2))
    assert not torch.allclose(first["linear.weight"], second["linear.weight"], atol=1e-3)
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert run_command("export", out, workspace.root / "mean", "--average-last", 2).status == 0
    for folder in (out / "export", workspace.root / "mean"):
        assert_close(tensors_in(folder / "2_Dense"), mean)
    assert stock_embeddings(out / "best")["anchor"].shape[1] == 8
    assert "model = SentenceTransformer(" in (out / "best/README.md").read_text()

    model = SentenceTransformer(str(out / "export"), device="cpu")
    records = [json.loads(line) for line in pairs.read_text().splitlines()]
    queries = model.encode_query([record["anchor"] for record in records])
    cosines = model.similarity(queries, model.encode_document([r["positive"] for r in records]))
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(dim=1)
    ndcg = ((ranks <= 10) / torch.log2(ranks + 1)).mean().item()
    last = read_metrics(out)[-1]
    for named in ([], [str(out / "export")]):
        scores = json.loads(workspace.run("probe", *options, *named).stdout)
        assert scores["probe/search/ndcg_at_10"] == pytest.approx(ndcg)
        held_out = json.loads(workspace.run("evaluate", *options, *named).stdout)
        assert held_out["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-5)


def test_overrides_reach_the_export(workspace, source, options):
    edit_json(publish_dense_model(source) / "sentence_bert_config.json", query_length=7)
    overrides = ["objective.prompts={anchor: 'bu '}", "data.max_length=9"]
    assert warnings_of(workspace.run("train", *options, *FROZEN, *overrides)) == []
    model = SentenceTransformer(str(workspace.root / "out/export"), device="cpu")
    assert model.prompts == {"query": "bu ", "document": "", "clustering": "bo "}
    assert (model.max_seq_length, model[0].query_length) == (9, 7)
    assert model.get_embedding_dimension() == 8


def test_config_that_sets_pooling_learns_as_from_the_transformer_alone(workspace, source, options):
    publish_dense_model(source)
    options += ["objective.pooling=mean", "data.max_length=30"]
    assert warnings_of(workspace.run("train", *options)) == []
    (source / "modules.json").unlink()
    plain = workspace.train("plain", *options)
    assert_close(read_weights(workspace.root / "out/export"), read_weights(plain / "export"))


def test_a_resume_with_null_pooling_keeps_the_stored_pooling(workspace, source, options):
    publish_dense_model(source)
    options += ["data.max_length=30", "objective.pooling=mean"]
    whole = workspace.train("whole", *options)
    workspace.train("out", *options, "train.steps=1")
    resumed = workspace.train("out", *options, "objective.pooling=null")
    assert_close(read_weights(resumed / "export"), read_weights(whole / "export"))


def test_modules_and_settings_that_cannot_be_continued_are_refused(workspace, source, options):
    layers = Dropout(), Dense(16, 8, activation_function=torch.nn.RReLU()), Dense(8, 4)
    publish_sentence_model(source, *layers)
    edit_json(source / "sentence_bert_config.json", document_length=7)
    parts = "exported: 3_Dense, 4_Dense, document_length in sentence_bert_config.json."
    assert_refused(workspace.run("train", *options), parts, "set objective.pooling")
    assert_refused(workspace.run("train", *starting_from(source)), parts, "accept_differences")


def test_export_of_a_dot_product_model_compares_by_the_cosine(workspace, source, options):
    publish_sentence_model(source, similarity_fn_name="dot")
    model = SentenceTransformer(str(workspace.train("out", *options) / "export"), device="cpu")
    embeddings = model.encode(TEXTS, convert_to_tensor=True)
    units = F.normalize(embeddings)
    assert_close(model.similarity(embeddings, embeddings), units @ units.T)


@pytest.mark.parametrize(
    ("name", "content", "fragment"),
    [
        ("modules.json", "[{", "Invalid JSON"),
        ("modules.json", '[{"path": "../other", "type": "Dense"}]', "not inside that folder"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "(pooling_mode: "),
        ("2_Dense/config.json", '{"in_features": 16, "out_features": 9}', "needs {'linear.bias"),
        ("2_Dense/model.safetensors", "", "is damaged"),
    ],
)
def test_damaged_file_is_refused_by_name(workspace, source, options, name, content, fragment):
    (publish_dense_model(source) / name).write_text(content)
    assert_refused(workspace.run("train", *options), source / name.split("/")[0], fragment)


def test_sizes_are_checked_against_those_of_the_whole_model(workspace, source, options):
    publish_dense_model(source)
    result = workspace.run("prepare", *options, "objective.matryoshka_dims=[16, 4]")
    assert_refused(result, "it lists 16, but the model's embeddings have 8 dimensions")
    result = workspace.run("prepare", *options, "objective.anchor_max_length=21")
    assert_refused(result, "it is 21, but data.max_length is 20")


def test_launched_workers_take_the_models_length_too(workspace, source, options, monkeypatch):
    publish_dense_model(source)
    given = read_config(workspace.config_file, options)
    for name, value in as_environment(given).items():
        monkeypatch.setenv(name, value)
    assert load_inputs(take_from_environment().validate()).config.data.max_length == 20


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"prompts": {"query": "ba ", "passage": "be "}}, {"anchor": "ba ", "candidate": "be "}),
        (
            {"prompts": {"topic": "bo "}, "default_prompt_name": "topic"},
            {"anchor": "bo ", "candidate": "bo "},
        ),
    ],
)
def test_prompts_under_other_names_are_trained_with_and_applied_by_the_export(
    workspace, source, options, settings, expected
):
    (publish_sentence_model(source) / "config_sentence_transformers.json").write_text(
        json.dumps(settings)
    )
    out = workspace.train("out", *options, *FROZEN)
    assert dict(Checkpoints(out).newest().config.objective.prompts) == expected
    model, exported = (
        SentenceTransformer(str(source), device="cpu"),
        stock_embeddings(out / "export"),
    )
    for role, prompt in expected.items():
        assert_close(exported[role], model.encode(TEXTS, prompt=prompt, convert_to_tensor=True))
