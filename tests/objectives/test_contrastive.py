import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import SingleWorker
from pretrain.training.inputs import load_inputs
from pretrain.training.plan import plan_run
from pretrain.training.run import train
from pretrain.training.trainer import Trainer
from pretrain.verify.report import render_table
from pretrain.verify.run import verify
from support.launching import run_jobs
from support.reference import contrastive_gradients, relative_error
from support.workspace import CONTRASTIVE, DROPOUT, MODERNBERT, assert_refused, read_metrics

# Batch size, micro-batch size, pooling, symmetric.
SHAPES = {
    "local batches of 3, 1 and 0": (4, 3, "mean", False),
    "symmetric": (11, 2, "mean", True),
    "cls": (11, 1, "cls", True),
}
FAULTS = ["gather_that_does_not_sum", "loss_times_worker_count"]


def settings(workspace, shape="symmetric"):
    batch_size, micro_batch_size, pooling, symmetric = SHAPES[shape]
    return [
        *CONTRASTIVE,
        workspace.data("pairs.jsonl"),
        f"objective={{pooling: {pooling}, symmetric: {symmetric}, learn_temperature: true}}",
        f"train={{batch_size: {batch_size}, max_grad_norm: null}}",
        f"execution={{micro_batch_size: {micro_batch_size}, precision: fp64}}",
    ]


def saved_batch(workspace, *options):
    result = workspace.run("inspect", *options, "--save", workspace.root / "batch.npz")
    assert result.status == 0, result.stderr
    return {
        n: torch.from_numpy(array) for n, array in np.load(workspace.root / "batch.npz").items()
    }


@pytest.fixture(scope="module")
def results(shared_workspace):
    config = shared_workspace.config_file
    jobs = {s: ["jobs.embedding_gradients", config, settings(shared_workspace, s)] for s in SHAPES}
    jobs |= {f: ["faults.verify_with", f, config, settings(shared_workspace)] for f in FAULTS}
    return run_jobs(3, jobs, shared_workspace.root / "jobs")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_anchor_candidate_and_temperature_gradients_match_a_single_device(
    shared_workspace, results, shape
):
    ranks = results[shape]
    batch = saved_batch(shared_workspace, *settings(shared_workspace, shape))
    expected = contrastive_gradients(
        ranks[0]["config"], ranks[0]["before"], batch, *SHAPES[shape][2:]
    )
    for view in ("anchor", "candidate"):
        # The workers' gradients sum to k times the mean, as their losses do.
        actual = {text: gradient / 3 for rank in ranks for text, gradient in rank[view]}
        assert len(actual) == len(batch[f"{view}_input_ids"])
        assert relative_error(actual, expected[view]) < 1e-10
    for rank in ranks:
        temperature = expected["gradient"]["log_temperature"].item()
        assert rank["gradient"]["log_temperature"].item() == pytest.approx(temperature, rel=1e-10)
        assert relative_error(rank["gradient"], expected["gradient"]) < 1e-10
        assert rank["result"].loss == pytest.approx(expected["loss"], rel=1e-10)
    if "3, 1 and 0" in shape:
        assert [len(rank["anchor"]) for rank in ranks] == [3, 1, 0]


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_catches_a_planted_fault(results, fault):
    table = render_table(results[fault][0])
    assert "pre-clip gradient against the reference" in table
    assert ("clean factor of 3 = k" in table) == (fault == "loss_times_worker_count")


def test_every_label_points_at_its_own_positive(workspace):
    options = [*settings(workspace), "train.batch_size=17", "data.max_length=128"]
    batch = saved_batch(workspace, *options)
    decode = load_inputs(workspace.config()).tokenizer.transformers.batch_decode
    anchors, candidates = (
        decode(batch[f"{v}_input_ids"], skip_special_tokens=True) for v in ("anchor", "candidate")
    )
    ends = [*batch["labels"][1:], len(candidates)]
    records = [
        {"anchor": anchor, "positive": candidates[first], "negatives": candidates[first + 1 : end]}
        for anchor, first, end in zip(anchors, batch["labels"], ends, strict=True)
    ]
    written = (workspace.root / "pairs.jsonl").read_text().splitlines()
    assert sorted(map(json.dumps, records)) == sorted(written)


@pytest.mark.parametrize(("bitwise", "kept_count"), [("false", 1), ("true", 0)])
def test_replay_draws_the_dropout_of_the_first_pass_and_the_views_differ(
    workspace, bitwise, kept_count
):
    options = ["objective.pairs=dropout", f"execution.bitwise={bitwise}"]
    config = workspace.config(*CONTRASTIVE, *DROPOUT, *options)
    trainer, calls = Trainer(plan_run(config), SingleWorker()), {"anchor": {}, "candidate": {}}
    encode = trainer.objective.encode

    def watched_encode(batch, view):
        embeddings = encode(batch, view)
        texts = batch.inputs[f"{view}_input_ids"].numpy().tobytes()
        calls[view].setdefault(texts, []).append(embeddings.detach())
        return embeddings

    trainer.objective.encode = watched_encode
    trainer.take_step()
    passes = [*calls["anchor"].values(), *calls["candidate"].values()]
    assert sorted(map(len, passes)) == [1] * kept_count + [2] * (len(passes) - kept_count)
    assert all(torch.equal(each[0], each[-1]) for each in passes)
    for texts, (anchors, *_) in calls["anchor"].items():
        assert not torch.isclose(anchors, calls["candidate"][texts][0]).all(dim=1).any()


def test_saved_activations_follow_the_micro_batch_and_not_the_batch(workspace):
    class Saved:
        live = peak = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Saved.live += tensor.nbytes
            Saved.peak = max(Saved.peak, Saved.live)

        def __del__(self):
            Saved.live -= self.tensor.nbytes

    workspace.write("train.txt", "ba " * 46 * 40)  # 40 full rows.

    def peak_bytes(batch_size, micro_batch_size):
        options = [
            f"train.batch_size={batch_size}",
            f"execution.micro_batch_size={micro_batch_size}",
        ]
        config = workspace.config(
            *CONTRASTIVE, "objective.pairs=dropout", "data.layout=blocks", *options
        )
        trainer, Saved.peak = Trainer(plan_run(config), SingleWorker()), 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            trainer.take_step()
        return Saved.peak

    assert peak_bytes(40, 4) < 1.05 * peak_bytes(4, 4) < peak_bytes(40, 40) / 5


def test_spans_are_neighbours_in_one_document(workspace):
    options = [*CONTRASTIVE, workspace.data("documents.txt"), "data.max_length=20"]
    run_inputs = load_inputs(workspace.config(*options))
    examples, decode = run_inputs.examples("train"), run_inputs.tokenizer.transformers.batch_decode
    rows = examples.rows(evaluation_draws(0, len(examples), None))
    documents = [
        " ".join(d.split()) for d in (workspace.root / "documents.txt").read_text().split("\n\n")
    ]
    texts = (decode(r.input_ids, skip_special_tokens=True) for r in (rows.anchors, rows.candidates))
    orders = []
    for anchor, positive in zip(*texts, strict=True):
        joined = [f"{anchor} {positive}", f"{positive} {anchor}", anchor * (anchor == positive)]
        found = [bool(t) and any(t.removeprefix("##") in d for d in documents) for t in joined]
        orders.append(found.index(True))
    assert min(orders.count(0), orders.count(1)) > len(orders) / 4
    assert max(rows.anchors.input_ids.shape[1], rows.candidates.input_ids.shape[1]) == 20


@pytest.mark.parametrize(("pooling", "model"), [("mean", []), ("cls", []), ("mean", MODERNBERT)])
def test_export_gives_the_same_embeddings_in_sentence_transformers(workspace, pooling, model):
    options = [*CONTRASTIVE, *model, workspace.data("pairs.jsonl"), f"objective.pooling={pooling}"]
    trainer = train(workspace.source(*options, "data.max_length=12"), SingleWorker())
    examples = trainer.plan.train_examples
    batch = trainer.objective.make_batch(examples.rows(evaluation_draws(0, len(examples), None)))
    anchors = [
        json.loads(line)["anchor"]
        for line in (workspace.root / "pairs.jsonl").read_text().splitlines()
    ]
    loaded = SentenceTransformer(str(workspace.root / "out/export"), device="cpu")
    expected = trainer.objective.eval().encode(batch, "anchor")
    torch.testing.assert_close(loaded.encode(anchors, convert_to_tensor=True), expected)


@pytest.mark.slow
def test_retrieval_is_learned_and_the_micro_batch_size_does_not_change_its_metrics(workspace):
    options = [*CONTRASTIVE, workspace.data("pairs.jsonl"), "optimizer={name: adamw, lr: 0.01}"]
    first, *_, last = read_metrics(workspace.train("out", *options, "train.steps=40"))
    assert first["eval/retrieval_accuracy"] < 0.4 < 0.9 < last["eval/retrieval_accuracy"]
    again = json.loads(workspace.run("evaluate", *options, "execution.micro_batch_size=5").stdout)
    assert again == pytest.approx({name: last[name] for name in again}, rel=1e-5)
    assert again["eval/examples"] == 17


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ('{"anchor": "ba", "positive": "be"', "not JSON"),
        ('"ba be"', "expected an object"),
        ('{"query": "ba", "positive": "be"}', "no 'anchor' among the fields ['query', 'positive']"),
        ('{"anchor": "ba", "positive": null}', "'positive' is empty"),
        ('{"anchor": "ba", "positive": []}', "'positive' is empty, and a pair needs a positive"),
        ('{"anchor": "ba", "positive": "be", "negatives": 7}', "'negatives' holds '7', not text"),
        ('{"anchor": "ba", "positive": "be", "bm25_neg": ["bi"]}', "'bm25_neg' would be ignored"),
        ('{"anchor": "\\u0007", "positive": "be"}', "'\\x07' has no token"),
        ('{"anchor": "\\ud800", "positive": "be"}', "'anchor' has half a surrogate pair"),
    ],
)
def test_invalid_record_is_reported_with_its_line(workspace, line, fragment):
    workspace.write("bad.jsonl", '{"anchor": "ba", "positive": "be"}\n\n' + line)
    assert_refused(
        workspace.run("prepare", *CONTRASTIVE, workspace.data("bad.jsonl")),
        f"bad.jsonl:3: {fragment}",
    )


def test_files_of_pairs_joined_with_cat_lose_no_record(workspace):
    workspace.write(
        "a.jsonl", '\ufeff{"anchor": "ba be bi bo", "positive": "be", "negative_score": 1}' * 3
    )
    result = workspace.run("prepare", *CONTRASTIVE, workspace.data("a.jsonl"), "data.max_length=5")
    assert "data.train: 3 examples" in result.stdout
    assert "texts cut to data.max_length: 3" in result.stdout


def test_settings_that_teach_nothing_are_refused(workspace):
    result = workspace.run("train", *CONTRASTIVE, "train.batch_size=1")
    assert_refused(result, "train.batch_size", "no other text is a negative")
    workspace.train("hard", *CONTRASTIVE, workspace.data("pairs.jsonl"), "train.batch_size=1")
    result = workspace.run("train", *CONTRASTIVE, "objective.pairs=dropout", *MODERNBERT)
    assert_refused(result, "has no dropout", "model.config.embedding_dropout=0.1")


def test_dropout_pairs_are_single_records_by_default(workspace):
    config, texts = workspace.root / "run.yaml", ["ba be", "ko ku ki", "mo"]
    config.write_text(config.read_text().replace("  layout: lines\n", ""))
    workspace.write("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = [*CONTRASTIVE, "objective.pairs=dropout", workspace.data("a.jsonl")]
    shown = workspace.run("inspect", *options, "--rows", 3).stdout
    assert all(f"anchor:   [CLS] {text} [SEP]\n" in shown for text in texts)


def test_loss_near_zero_passes_verify(workspace):
    options = ["objective={name: contrastive, pairs: dropout, temperature: 0.01}", *MODERNBERT]
    options.append("model.config.mlp_dropout=0")
    result = verify(
        workspace.config(*options, "data.layout=blocks", "data.max_length=5"), SingleWorker(), 2
    )
    assert result["passed"], render_table(result)
