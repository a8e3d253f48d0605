"""Configuring models, starting from weights, and loading exports in transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import SingleWorker
from pretrain.training.inputs import load_inputs
from pretrain.training.run import train
from support.masked_tokens import masked_token_losses
from support.reference import relative_error
from support.workspace import (
    ELECTRA,
    MODERNBERT,
    SEGMENTS,
    assert_refused,
    read_metrics,
    read_weights,
    run_command,
)

ROBERTA = ["model.architecture=roberta"]


def load_strictly(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["model.architecture=electra"],
        ELECTRA,
        ["tokenizer.train.vocab_size=60"],
        ROBERTA,
        MODERNBERT,
    ],
    ids=["bert", "electra mlm", "electra rtd", "trained tokenizer", "roberta", "modernbert"],
)
def test_export_gives_the_same_token_ids_and_logits(workspace, options):
    trainer = train(workspace.source(*options, "data.max_length=128"), SingleWorker())
    export, examples = workspace.root / "out/export", trainer.plan.train_examples
    rows = examples.rows(evaluation_draws(0, len(examples), None))
    lines = (workspace.root / "train.txt").read_text().splitlines()
    encoded = transformers.AutoTokenizer.from_pretrained(export)(lines, padding=True)
    assert np.array_equal(encoded["input_ids"], rows.input_ids)

    batch = trainer.objective.make_batch(rows)
    ours = trainer.objective.eval()(batch).outputs
    real, masked = batch.inputs["attention_mask"], batch.inputs["labels"] != -100
    is_rtd = options == ELECTRA
    reference = load_strictly(
        transformers.AutoModelForMaskedLM, export / "generator" if is_rtd else export
    )
    logits = reference(batch.inputs["input_ids"], real).logits
    expected = F.cross_entropy(logits[masked], batch.extras["masked_ids"], reduction="none")
    torch.testing.assert_close(masked_token_losses(trainer.objective, batch), expected)
    if is_rtd:
        reference = load_strictly(transformers.AutoModelForPreTraining, export)
        logits = reference(ours["corrupted_ids"], real).logits
        torch.testing.assert_close(ours["logits"][real == 1], logits[real == 1])


@pytest.mark.parametrize("model", [[], ROBERTA, MODERNBERT], ids=["bert", "roberta", "modernbert"])
def test_evaluate_agrees_with_transformers_loss(workspace, model):
    out = workspace.train("out", *model)
    options = [*model, workspace.with_eval, f"model.init_from={out}/export", "tokenizer=null"]
    metrics = json.loads(workspace.run("evaluate", *options, name="unused").stdout)
    workspace.run("inspect", *options, "--eval", "--save", workspace.root / "rows.npz")
    inputs = {n: torch.tensor(array) for n, array in np.load(workspace.root / "rows.npz").items()}
    reference = transformers.AutoModelForMaskedLM.from_pretrained(out / "export")(**inputs)
    right = (reference.logits.argmax(dim=-1) == inputs["labels"]).sum() / (
        inputs["labels"] >= 0
    ).sum()
    assert metrics["eval/loss"] == pytest.approx(reference.loss.item(), rel=1e-5)
    assert metrics["eval/masked_accuracy"] == pytest.approx(right.item())
    assert metrics["step"] == 0
    assert not (workspace.root / "unused").exists()


def test_export_command_writes_any_checkpoint_and_overwrites_nothing(workspace):
    first = workspace.train("first", *ELECTRA, "train.steps=1")
    out = workspace.train("out", *ELECTRA, "execution.checkpoint_every=1")
    target = workspace.root / "exported"
    assert run_command("export", out / "checkpoints/step-00000001", target).status == 0
    assert relative_error(read_weights(target), read_weights(first / "export")) == 0
    assert_refused(run_command("export", out, target), "not an empty folder")
    assert_refused(run_command("export", target, workspace.root / "other"), "is no checkpoint")


@pytest.mark.parametrize(
    "objective", [[], ELECTRA, ROBERTA, MODERNBERT], ids=["mlm", "rtd", "roberta", "modernbert"]
)
def test_init_from_takes_the_weights_and_starts_a_new_schedule(workspace, objective):
    export = workspace.train("first", *objective) / "export"
    options = [f"model={{init_from: {export}, config: null}}", "tokenizer=null", "seed=5"]
    out = workspace.train("out", *objective, *options, "train.steps=1", "schedule.warmup_steps=1")
    assert [(row["step"], row["lr"]) for row in read_metrics(out)] == [(1, 0)]
    assert relative_error(read_weights(out / "export"), read_weights(export)) == 0


def test_tensor_missing_from_init_from_is_named(workspace):
    export = workspace.train("first") / "export"
    tensors = {name: t.clone() for name, t in load_file(export / "model.safetensors").items()}
    del tensors["cls.predictions.transform.dense.bias"]
    save_file(tensors, export / "model.safetensors", {"format": "pt"})
    result = workspace.run("train", f"model.init_from={export}")
    assert result.status == 0
    assert "newly initialized: cls.predictions.transform.dense.bias." in result.stdout


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        ("model.config.hidden_size=32", "but the weights in"),
        ("model.architecture=electra", "holds a bert"),
        ("objective={{name: rtd, generator_width: 0.5, embeddings: tied}}", "a narrower generator"),
        ("tokenizer.train.vocab_size=40", "its ids are not those"),
        ("model.init_from={root}/first", "Did you mean {root}/first/export?"),
    ],
)
def test_init_from_that_does_not_fit_is_refused(workspace, override, fragment):
    start = f"model.init_from={workspace.train('first')}/export"
    result = workspace.run("train", start, override.format(root=workspace.root))
    assert_refused(result, fragment.format(root=workspace.root))
    assert not (workspace.root / "out").exists()


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        ("model.config.hiden_size=8", "Did you mean 'hidden_size'?"),
        ("model.config.embedding_size=8", "BertConfig has no such field"),
        ("model.config.batch_size=8", "'train.batch_size'"),
        ("model.config.num_hidden_layers=true", "a whole number above 0"),
        ("model.config.num_attention_heads=3", "do not divide"),
        ("model.config.hidden_dropout_prob=10", "a probability"),
        ("model.config.hidden_act=gleu", "one of gelu"),
        ("model.config.tie_word_embeddings=7", "a value like True"),
        ("model.config.vocab_size=20", "the tokenizer has 71 entries, and the model only 20"),
        ("data.max_length=300", "the model has 256 positions"),
    ],
)
def test_model_config_is_checked(workspace, override, fragment):
    assert_refused(workspace.run("train", override), f"override '{override}'", fragment)


def test_width_sets_the_other_sizes_of_both_networks(workspace):
    sizes = "model.config={hidden_size: 256, num_hidden_layers: 1}"
    config = workspace.config("model=null", sizes, "objective.name=rtd")
    configs = [n.config for n in load_inputs(config).build_objective().networks().values()]
    shapes = [(c.hidden_size, c.num_attention_heads, c.intermediate_size) for c in configs]
    assert shapes == [(256, 4, 1024), (64, 1, 256)]


def test_truncated_init_from_is_refused_by_prepare(workspace):
    weights = workspace.train("first") / "export/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(
        workspace.run("prepare", f"model.init_from={weights.parent}"), weights, "damaged"
    )


def test_export_into_an_existing_folder_keeps_that_folder(workspace):
    target = workspace.root / "mount-point"
    target.mkdir()
    inode = target.stat().st_ino
    assert run_command("export", workspace.train("out"), target).status == 0
    assert (target.stat().st_ino, len(read_weights(target)) > 0) == (inode, True)


def test_sentence_task_matches_transformers_bert_for_pretraining(workspace):
    options = [workspace.data("documents.txt"), SEGMENTS, "objective.sentence_task=nsp"]
    trainer = train(workspace.source(*options), SingleWorker())
    examples = trainer.plan.eval_examples
    batch = trainer.objective.make_batch(examples.rows(evaluation_draws(0, len(examples), None)))
    reference = load_strictly(transformers.AutoModelForPreTraining, workspace.root / "out/export")
    logged = read_metrics(workspace.root / "out")[-1]
    assert logged["eval/loss"] == pytest.approx(reference(**batch.inputs).loss.item(), rel=1e-5)
    assert logged["eval/count/nsp"] <= len(examples) < logged["eval/count/mlm"]


@pytest.mark.parametrize(
    ("model", "positions"),
    [([], 40), (ELECTRA, 40), (ROBERTA, 41), (MODERNBERT, 40)],
    ids=["bert", "electra", "roberta", "modernbert"],
)
def test_second_phase_may_be_longer_than_the_first_model_was(workspace, model, positions):
    short = [f"model.config.max_position_embeddings={positions - 24}", "data.max_length=16"]
    first = workspace.train("first", *model, *short) / "export"
    longer = [*model, "model.config=null", f"model.init_from={first}", "data.max_length=40"]
    remedy = f"model.config.max_position_embeddings={positions}"
    assert_refused(workspace.run("train", *longer), remedy)
    second = workspace.train("out", *longer, remedy, "optimizer.lr=0") / "export"
    workspace.train("out", *longer, remedy, "optimizer.lr=0", "train.steps=3")
    before, after = (
        load_strictly(
            transformers.AutoModelForPreTraining
            if model == ELECTRA
            else transformers.AutoModelForMaskedLM,
            f,
        )
        for f in (first, second)
    )
    input_ids = torch.arange(5, 45)[None]
    torch.testing.assert_close(after(input_ids[:, :16]).logits, before(input_ids[:, :16]).logits)
    assert after(input_ids).logits.isfinite().all()
