"""`distill_embeddings`, against sentence-transformers' models and its own loss."""

import json

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import EmbedDistillLoss

from pretrain.config.loader import config_from_mapping
from pretrain.objectives.distillation.embeddings import DistillEmbeddings
from pretrain.training.plan import plan_run
from support import vocabularies
from support.probes import scores_in, write_probes
from support.published import fields_in, publish, starting_from
from support.sentence_models import PROMPTS, publish_dense_model, publish_sentence_model
from support.workspace import (
    MODERNBERT,
    VOCABULARY,
    assert_refused,
    made_up_lines,
    read_metrics,
    read_weights,
)

# The student's tokenizer would lose the capitals, which the teacher reads.
LINES = [line.capitalize() if n % 2 else line for n, line in enumerate(made_up_lines(9, seed=7))]


def taught_by(teacher):
    return f"objective={{name: distill_embeddings, teacher: {teacher}}}"


@pytest.fixture
def on_lines(workspace):
    workspace.write("lines.txt", "\n".join(LINES))
    return [workspace.data("lines.txt"), "data.max_length=20", f"train.batch_size={len(LINES)}"]


@pytest.fixture
def texts_taught(monkeypatch):
    texts, run = [], DistillEmbeddings._run_teacher

    def watched(objective, some, max_length):
        texts.extend(text.content for text in some)
        return run(objective, some, max_length)

    monkeypatch.setattr(DistillEmbeddings, "_run_teacher", watched)
    return texts


def load(folder):
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize("distance", ["l2", "cosine"])
@pytest.mark.parametrize("kind", ["byte-level", "plain", "dense"])
def test_a_step_follows_the_loss_of_sentence_transformers(
    workspace, on_lines, kind, distance, device
):
    teacher, start = workspace.root / "teacher", publish(workspace.root / "student", hidden_size=8)
    if kind == "byte-level":
        vocabularies.save_model(teacher, vocabularies.byte_level(), "roberta", "AutoModel")
    elif kind == "plain":
        publish(teacher, "BertModel", hidden_size=8, seed=1)
    else:
        publish_dense_model(teacher, default_prompt_name="clustering")
        on_lines.append("objective.prompts={anchor: 'bo ', candidate: 'bo '}")
    options = [
        *starting_from(start),
        taught_by(teacher),
        *on_lines,
        f"objective.distance={distance}",
    ]
    options.append("train={steps: 1, max_grad_norm: null}")
    student = load(workspace.train("untrained", *options, "optimizer.lr=0") / "export").eval()
    out = workspace.train("out", *options, f"execution.device={device}")

    (teacher := load(teacher)).max_seq_length = 20
    prompt = "bo " * (kind == "dense")
    targets = teacher.encode(LINES, prompt=prompt, convert_to_tensor=True).clone()
    loss = EmbedDistillLoss(student, distance)([student.preprocess(LINES, prompt=prompt)], targets)
    loss.backward()
    assert read_metrics(out)[-1]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for (name, before), after in zip(
        student.named_parameters(), load(out / "export").parameters(), strict=True
    ):
        if "pooler" not in name:
            torch.testing.assert_close(after, before - 0.1 * before.grad)
    assert fields_in(out / "export")["hidden_dropout_prob"] == 0.1


@pytest.mark.parametrize("include_prompt", [True, False])
def test_each_text_has_one_of_the_teachers_prompts_in_both_models(
    workspace, on_lines, include_prompt
):
    teacher = publish_dense_model(
        workspace.root / "teacher", pooling="mean", include_prompt=include_prompt
    )
    options = [*MODERNBERT, taught_by(teacher), *on_lines]
    out = workspace.train("out", *options)
    plan = plan_run(workspace.config(*options, f"output_dir={workspace.root / 'other'}"))
    texts = plan.step(1).rows(plan.step(1).draws()).texts
    assert {text.role for text in texts} == {"anchor", "candidate"}

    def embed(model, text):
        encode = model.encode_query if text.role == "anchor" else model.encode_document
        return encode(text.content, convert_to_tensor=True)

    student, teacher = load(out / "export"), load(teacher)
    assert student.prompts == PROMPTS
    distances = [(embed(student, text) - embed(teacher, text)).norm().item() for text in texts]
    assert read_metrics(out)[-1]["eval/loss"] == pytest.approx(
        sum(distances) / len(texts), rel=1e-5
    )


def test_the_teacher_embeds_each_text_once_and_a_damaged_store_changes_nothing(
    workspace, on_lines, texts_taught
):
    teacher = publish_dense_model(workspace.root / "teacher")
    options = [
        "model.config.hidden_size=8",
        taught_by(teacher),
        *on_lines,
        "execution.bitwise=true",
    ]
    options += ["train.batch_size=4", "optimizer={name: adamw, lr: 0.01}"]
    whole = workspace.train("whole", *options, "train.steps=7")
    assert sorted(texts_taught) == sorted(LINES)

    workspace.train("resumed", *options, "train.steps=3")
    assert len(texts_taught) == len(LINES)
    (store,) = (workspace.root / "cache/teachers").glob("*/*")
    content = bytearray(store.read_bytes())
    content[10] ^= 1
    store.write_bytes(content[:-1])
    resumed = workspace.train("resumed", *options, "train.steps=7")
    assert sorted(texts_taught[len(LINES) :]) == sorted([LINES[0], LINES[-1]])
    torch.testing.assert_close(
        *(read_weights(out / "export") for out in (whole, resumed)), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    "change",
    ["data.max_length=6", "objective.prompts={anchor: 'bu '}", "objective.pooling=max", "teacher"],
)
def test_stored_embeddings_are_not_used_for_another_input(workspace, on_lines, change):
    teacher = publish_sentence_model(workspace.root / "teacher")
    options = [taught_by(teacher), *on_lines]
    workspace.train("first", *options)
    if change == "teacher":
        publish_sentence_model(teacher, pooling="mean")
        assert_refused(
            workspace.run("train", *options, "train.steps=3", name="first"), "objective.teacher"
        )
    else:
        options.append(change)
    fresh = workspace.train("fresh", *options, f"data.cache_dir={workspace.root / 'empty'}")
    assert read_metrics(workspace.train("out", *options)) == read_metrics(fresh)


def test_a_cache_that_cannot_hold_the_embeddings_costs_only_time(workspace, on_lines):
    options = [taught_by(publish_sentence_model(workspace.root / "teacher")), *on_lines]
    blocker = workspace.write("cache/teachers", "")
    assert "computed in every epoch" in workspace.run("train", *options).stderr
    blocker.unlink()
    expected = read_weights(workspace.train("stored", *options) / "export")
    torch.testing.assert_close(read_weights(workspace.root / "out/export"), expected)


def test_the_teacher_has_the_probe_scores_that_it_has_alone(workspace, on_lines):
    teacher, probes = publish_dense_model(workspace.root / "teacher"), write_probes(workspace.root)
    options = [taught_by(teacher), *on_lines, *probes]
    result = workspace.run("train", *options, "model.config.hidden_size=8")
    logged = read_metrics(workspace.root / "out")[-1]
    for model, prefix in ((teacher, "probe_teacher/"), (workspace.root / "out/export", "probe/")):
        alone = json.loads(workspace.run("probe", *options, f"--model={model}").stdout)
        assert scores_in(logged, prefix) == pytest.approx(scores_in(alone))
    assert scores_in(logged, "probe_teacher/") != scores_in(logged)
    card = (workspace.root / "out/export/README.md").read_text()
    for name, score in scores_in(logged, "probe_teacher/").items():
        assert f"| {name} | {logged[name]:.4f} | {score:.4f} |" in card
    assert "The student beside its teacher" in result.stdout


def test_a_trimmed_student_learns_from_each_text_of_pairs(workspace, texts_taught):
    teacher = publish(workspace.root / "teacher", vocabulary=[*VOCABULARY[:-2], "b", "##a"])
    pairs = workspace.write("scored.csv", "sentence1,sentence2,score\nbu be,bis,2.5\nbo,bo du,0\n")
    options = [*starting_from(teacher), "model={keep_layers: 1, trim_vocabulary: true}"]
    out = workspace.train("out", *options, taught_by(teacher), f"data.train={pairs}")
    assert set(texts_taught) == {"bu be", "bis", "bo", "bo du"}
    tokens = load(out / "export").tokenizer.get_vocab()
    assert set(VOCABULARY[:-2]) - tokens.keys() == {"ba"}  # Only this one can be spelled.


def test_another_students_checkpoint_is_probed_with_its_own_head(workspace, on_lines):
    first, second = publish_dense_model(workspace.root / "a"), publish(workspace.root / "b")
    options = [*on_lines, *write_probes(workspace.root)]
    other = workspace.train("other", taught_by(first), *options)
    found = json.loads(
        workspace.run("probe", taught_by(second), *options, f"--model={other}").stdout
    )
    assert scores_in(found) == pytest.approx(scores_in(read_metrics(other)[-1]))


def test_the_defaults_follow_the_teacher_and_the_students_final_width(workspace):
    teacher = publish_dense_model(workspace.root / "teacher")
    given = {"output_dir": str(workspace.root / "out"), "model": {"size": "100k"}}
    overrides = [taught_by(teacher), workspace.data("train.txt"), "data.eval=0.3", "train.epochs=1"]
    config = plan_run(config_from_mapping(given, overrides).validate()).config
    assert (config.optimizer.lr, config.train.batch_size, config.data.max_length) == (1e-3, 64, 20)
    assert (config.objective.prompts.anchor, config.objective.dropout) == (PROMPTS["query"], False)


def test_the_dry_run_counts_the_teacher_for_one_epoch(workspace, on_lines):
    options = [taught_by(publish_sentence_model(workspace.root / "teacher")), *on_lines]
    workspace.train("stored", *options)
    found = json.loads(
        workspace.run("train", *options, "train.steps=100", "--dry-run", "--json").stdout
    )
    assert found["teacher_seconds"] > 0
    assert (
        found["teacher_cache_bytes"]
        == next(workspace.root.glob("cache/teachers/*/*")).stat().st_size
    )
    saved = 99 * min(found["teacher_seconds"], found["step_seconds"])
    assert 3600 * found["hours"] == pytest.approx(100 * found["step_seconds"] - saved)


def test_a_model_without_a_trained_projection_is_not_evaluated(workspace, on_lines):
    teacher, narrow = (
        publish_sentence_model(workspace.root / "teacher"),
        publish(workspace.root / "narrow", hidden_size=8),
    )
    result = workspace.run("evaluate", *starting_from(narrow), taught_by(teacher), *on_lines)
    assert_refused(result, "lacks a projection")


@pytest.mark.parametrize(
    ("fields", "option", "message"),
    [
        (
            {"class_name": "BertForSequenceClassification"},
            "seed=0",
            "is a reranker or a classifier",
        ),
        ({"vocabulary": None}, "seed=0", "holds no tokenizer"),
        ({}, "data.layout=packed", "Set this key to lines"),
        ({}, "objective.teacher=null", "objective.teacher"),
    ],
)
def test_a_teacher_or_a_layout_that_does_not_fit_is_refused(workspace, fields, option, message):
    teacher = publish(workspace.root / "unfit", **fields)
    assert_refused(workspace.run("train", taught_by(teacher), option), message)
