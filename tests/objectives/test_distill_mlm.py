"""`distill_mlm`, against DistilBERT's loss written with stock transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM, AutoTokenizer

from support.published import publish, starting_from, tensors_in
from support.workspace import (
    MODERNBERT,
    VOCABULARY,
    assert_refused,
    read_metrics,
    read_weights,
    run_command,
)

MIX = "objective.mask_mix=[{mask_prob: 0.5, share: 0.4}, {mask_prob: 0.2, share: 0.6}]"
NO_DROPOUT = "model.config={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"


def taught_by(teacher):
    return f"objective={{name: distill_mlm, teacher: {teacher}}}"


@pytest.fixture
def teacher(workspace):
    """It is wider than the student, has dropout, and has other ids and more tokens."""
    tokens = [*VOCABULARY[:5], "zo", *VOCABULARY[:4:-1], "zu"]
    sizes = {"hidden_size": 32, "vocab_size": len(tokens) + 3}
    return publish(workspace.root / "teacher", vocabulary=tokens, seed=1, **sizes)


def first_batch(workspace, *options):
    path = workspace.root / "batch.npz"
    assert workspace.run("inspect", *options, "--save", path, name="inspected").status == 0
    return {name: torch.from_numpy(array) for name, array in np.load(path).items()}


def plain_losses(student, student_folder, teacher_folder, batch, temperature=2.0):
    """The mean cross-entropy and divergence, and the teacher's own cross-entropy."""
    tokens = AutoTokenizer.from_pretrained(student_folder).convert_ids_to_tokens(
        range(student.config.vocab_size)
    )
    ids = torch.tensor(AutoTokenizer.from_pretrained(teacher_folder).convert_tokens_to_ids(tokens))
    teacher = AutoModelForMaskedLM.from_pretrained(teacher_folder)
    is_masked, mask = batch["labels"] != -100, batch["attention_mask"]
    ours = student(batch["input_ids"], mask).logits[is_masked]
    theirs = teacher(ids[batch["input_ids"]], mask).logits[is_masked][:, ids].detach()
    divergence = F.kl_div(
        (ours / temperature).log_softmax(1),
        (theirs / temperature).softmax(1),
        reduction="batchmean",
    )
    labels = batch["labels"][is_masked]
    return (
        F.cross_entropy(ours, labels),
        temperature**2 * divergence,
        F.cross_entropy(theirs, labels),
    )


@pytest.mark.parametrize("chunk_size", ["null", 3])
def test_a_step_follows_the_plain_loss_and_the_teacher_is_not_saved(
    workspace, teacher, chunk_size, device
):
    start = publish(workspace.root / "student")
    options = [*starting_from(start), NO_DROPOUT, taught_by(teacher), "objective.temperature=3"]
    options += [
        "train={steps: 1, max_grad_norm: null}",
        f"execution.vocabulary_chunk_size={chunk_size}",
    ]
    out = workspace.train("out", *options, f"execution.device={device}")

    student = AutoModelForMaskedLM.from_pretrained(start)
    entropy, divergence, _ = plain_losses(
        student, start, teacher, first_batch(workspace, *options), 3
    )
    (loss := 2 * entropy + 5 * divergence).backward()
    logged = read_metrics(out)[-1]
    assert [logged[name] for name in ("loss/mlm", "loss/distill", "loss")] == pytest.approx(
        [entropy.item(), divergence.item(), loss.item()], rel=1e-5
    )
    trained = AutoModelForMaskedLM.from_pretrained(out / "export")
    for before, after in zip(student.parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(after, before - 0.1 * before.grad)
    assert tensors_in(out / "export").keys() == tensors_in(start).keys()
    saved = {path.name for path in (out / "checkpoints").rglob("*.safetensors")}
    assert saved == {"model.safetensors", "optimizer.safetensors"}


def test_the_summary_and_the_card_set_the_student_beside_its_teacher(workspace, teacher):
    options = [*MODERNBERT, taught_by(teacher), workspace.with_eval]
    result = workspace.run("train", *options)
    export, logged = workspace.root / "out/export", read_metrics(workspace.root / "out")[-1]
    student = AutoModelForMaskedLM.from_pretrained(export)
    losses = plain_losses(student, export, teacher, first_batch(workspace, *options, "--eval"))
    names = ("eval/loss/mlm", "eval/loss/distill", "eval/loss/mlm_of_teacher")
    assert [logged[name] for name in names] == pytest.approx([x.item() for x in losses], rel=1e-5)

    counts = [m.num_parameters() for m in (student, AutoModelForMaskedLM.from_pretrained(teacher))]
    card = (export / "README.md").read_text()
    for text in (result.stdout, card):
        rows = [line.replace("|", " ").split() for line in text.splitlines()]
        assert ["parameters", *(f"{n:,}" for n in counts), f"{counts[0] / counts[1]:.1%}"] in rows
        assert [names[0], f"{losses[0]:.4f}", f"{losses[2]:.4f}"] in [row[:3] for row in rows]
        assert "latency in ms" in text
    assert str(workspace.root) not in card


def test_with_a_mix_the_teacher_reads_only_the_rows_of_the_lowest_rate(workspace, teacher):
    start = publish(workspace.root / "student")
    options = [*starting_from(start), NO_DROPOUT, taught_by(teacher), MIX, "train.steps=1"]
    batch, student = first_batch(workspace, *options), AutoModelForMaskedLM.from_pretrained(start)
    names = ("input_ids", "attention_mask", "labels")
    high, low = ({name: batch[name][batch["head_id"] == n] for name in names} for n in (0, 1))
    assert len(batch["teacher_input_ids"]) == len(low["labels"]) < 11
    first, second, both = (plain_losses(student, start, teacher, b) for b in (high, low, batch))
    entropy = 2 * (0.4 * first[0] + 0.6 * second[0])
    for rates, distilled in (("lowest", 5 * 0.6 * second[1]), ("all", 5 * both[1])):
        out = workspace.train(rates, *options, f"objective.distill_rates={rates}")
        assert read_metrics(out)[-1]["loss"] == pytest.approx(
            (entropy + distilled).item(), rel=1e-5
        )


def test_without_the_teachers_term_it_is_mlm(workspace, teacher):
    weights = "objective={distill_weight: 0, mlm_weight: 1}"
    out, plain = workspace.train("out", taught_by(teacher), weights), workspace.train("plain")
    torch.testing.assert_close(read_weights(out / "export"), read_weights(plain / "export"))


def test_a_new_student_gets_the_teachers_tokenizer_and_a_changed_teacher_is_refused(
    workspace, teacher
):
    options = [taught_by(teacher), "tokenizer=null"]
    out = workspace.train("out", *options)
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (out / "export", teacher))
    assert ours.get_vocab() == theirs.get_vocab()
    whole = workspace.train("whole", *options, "train.steps=3")
    workspace.train("out", *options, "train.steps=3")
    torch.testing.assert_close(
        read_weights(out / "export"), read_weights(whole / "export"), atol=0, rtol=0
    )
    model = AutoModelForMaskedLM.from_pretrained(teacher)
    model.cls.predictions.bias.data[0] += 1
    model.save_pretrained(teacher)
    assert_refused(workspace.run("train", *options, "train.steps=4"), "objective.teacher")


def test_the_recipe_encoder_takes_the_teachers_tokenizer(workspace, teacher):
    options = [
        workspace.data("train.txt"),
        "data={eval: null, max_length: 32}",
        "model.size=20k",
        "train.steps=2",
    ]
    out = workspace.root / "out"
    result = run_command("train", "encoder", *options, taught_by(teacher), f"output_dir={out}")
    assert result.status == 0, result.stderr
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (out / "export", teacher))
    assert ours.get_vocab() == theirs.get_vocab()


def test_a_resume_cannot_outgrow_the_teachers_positions(workspace, teacher):
    workspace.train("out", taught_by(teacher))
    longer = "phases=[{start_step: 3, data: {max_length: 100}}]"
    result = workspace.run("train", taught_by(teacher), longer, "train.steps=3")
    assert_refused(result, "phases.0.data.max_length", "the teacher has 64 positions")


def test_the_dry_run_counts_the_teacher(workspace, teacher):
    found = json.loads(workspace.run("train", taught_by(teacher), "--dry-run", "--json").stdout)
    count = AutoModelForMaskedLM.from_pretrained(teacher).num_parameters()
    assert (found["teacher_parameters"], found["teacher_bytes"]) == (count, 4 * count)
    assert found["teacher_seconds"] > 0
    assert found["parameters"] == found["exported_parameters"] < count


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        (
            {"vocabulary": [*VOCABULARY[:-1], "zo"]},
            [],
            "lacks 1 of the student's 71 tokens, such as 'sep'",
        ),
        ({"max_position_embeddings": 32}, [], "data.max_length: it is 48, but the teacher has 32"),
        ({"type_vocab_size": 1}, ["data.segments=2"], "the teacher has no second token type"),
        ({"is_causal": True}, [], "predicts the next token"),
        ({"class_name": "BertModel"}, [], "would be random"),
        ({"vocabulary": None, "vocab_size": 60}, [], "60 word embeddings for 71 tokens"),
        ({}, ["objective={mlm_weight: 0, distill_weight: 0}"], "Raise one of them"),
        ({}, ["objective.sentence_task=nsp"], "has no sentence task"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(workspace, fields, options, message):
    teacher = publish(workspace.root / "unfit", **fields)
    assert_refused(workspace.run("train", taught_by(teacher), *options), message)
