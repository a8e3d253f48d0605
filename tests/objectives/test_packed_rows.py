"""Each piece of a packed row gets the masks, the loss and the gradient that it would get alone."""

import hashlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.meta_device import OperatorLog, meta_trainer
from benchmarks.step_counts import counting_graphs
from pretrain.data.sampler.order import evaluation_draws
from pretrain.models import attention, encoder
from pretrain.training.plan import plan_run
from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.masked_tokens import masked_token_losses
from support.transformers_steps import gradient_of, trainer_for
from support.workspace import CLS, DROPOUT, ELECTRA, MODERNBERT, SEP, VOCABULARY, read_metrics

PACKED = "data={layout: packed, document: line, max_length: 44}"
# The rows outgrow the position table in step 2, while the mask rate falls.
PHASES = [
    "data.max_length=14",
    "model.config.max_position_embeddings=14",
    "objective.mask_prob={from: 0.5, to: 0.2, steps: 3}",
    "phases=[{start_step: 2, data: {max_length: 44}}]",
]
MODELS = {
    "bert": [],
    "roberta": ["model.architecture=roberta"],
    "electra": ["model.architecture=electra"],
    "modernbert": MODERNBERT,
    "rtd": [*ELECTRA, "objective.embeddings=disentangled"],
}


def places_of_pieces(input_ids):
    """They are found by their special tokens, and not by `document_ids`."""
    firsts, lasts = (np.argwhere(np.asarray(input_ids) == token).tolist() for token in (CLS, SEP))
    return [
        (slice(row, row + 1), slice(first, last + 1))
        for (row, first), (_, last) in zip(firsts, lasts, strict=True)
    ]


def losses_alone(stock, batch, corrupted_ids):
    """For each term, the summed loss of each piece, from stock transformers on that piece alone."""
    networks, losses = stock.networks(), {"mlm": [], "rtd": []}
    for place in places_of_pieces(batch.inputs["input_ids"]):
        input_ids, labels = batch.inputs["input_ids"][place], batch.inputs["labels"][place]
        logits = networks.get("generator", networks[""])(input_ids).logits
        losses["mlm"].append(F.cross_entropy(logits[0], labels[0], reduction="sum"))
        if corrupted_ids is not None:
            corrupted = corrupted_ids[place]
            logits, replaced = networks[""](corrupted).logits, (labels >= 0) & (corrupted != labels)
            losses["rtd"].append(
                F.binary_cross_entropy_with_logits(logits, replaced.to(logits), reduction="sum")
            )
    return {term: torch.stack(each) for term, each in losses.items() if each}


def assert_step_is_that_of_the_pieces_alone(trainer, tolerance, change=lambda objective: None):
    stock = trainer.plan.inputs.build_objective()
    change(stock)
    change(trainer.objective)
    batch = stock.make_batch(trainer.plan.train_examples.rows(trainer.plan.step(1).draws()))
    with torch.no_grad():
        corrupted_ids = trainer.objective(batch).outputs.get("corrupted_ids")
    losses = losses_alone(stock, batch, corrupted_ids)
    assert len(losses["mlm"]) > 2 * len(batch.inputs["input_ids"])
    counts = {
        "mlm": (batch.inputs["labels"] >= 0).sum(),
        "rtd": (batch.inputs["input_ids"] > 0).sum(),
    }
    loss = sum(
        {"mlm": 1, "rtd": 50}[term] * each.sum() / counts[term] for term, each in losses.items()
    )
    loss.backward()
    assert trainer.compute_step(1).loss == pytest.approx(loss.item(), rel=tolerance)
    expected = gradient_of(stock)
    assert (gradient_of(trainer.objective) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "execution", ["precision: fp64", "precision: fp32, activation_checkpointing: true"]
)
def test_the_step_is_that_of_the_pieces_alone(shared_workspace, monkeypatch, model, execution):
    monkeypatch.setattr(encoder, "run_documents_as_rows", None)
    trainer = trainer_for(shared_workspace, PACKED, *MODELS[model], f"execution={{{execution}}}")
    is_exact = "fp64" in execution and model != "modernbert"  # That rotates in float32.
    assert_step_is_that_of_the_pieces_alone(trainer, 1e-10 if is_exact else 1e-5)


@pytest.mark.parametrize(
    ("model", "precision", "tolerance"),
    [("rtd", "fp64", 1e-10), ("modernbert", "fp32", 1e-5), ("modernbert", "bf16", 5e-2)],
)
def test_attention_piece_by_piece_gives_the_same_step(
    shared_workspace, monkeypatch, model, precision, tolerance
):
    """Wide layers group the pieces by length, since padding would cost more than the calls."""
    monkeypatch.setattr(attention, "CPU_CALL_COST", 0)
    settings = [*MODELS[model], f"execution={{precision: {precision}, micro_batch_size: 11}}"]
    trainer = trainer_for(shared_workspace, PACKED, *settings)
    assert_step_is_that_of_the_pieces_alone(trainer, tolerance)


@pytest.mark.parametrize("model", MODELS)
def test_every_piece_has_the_loss_that_it_has_alone(shared_workspace, model):
    trainer = trainer_for(shared_workspace, PACKED, *MODELS[model], "execution.precision=fp64")
    stock = trainer.plan.inputs.build_objective()
    batch = stock.make_batch(trainer.plan.train_examples.rows(trainer.plan.step(1).draws()))
    outputs, labels = trainer.objective(batch).outputs, batch.inputs["labels"]
    by_token = {"mlm": torch.zeros(labels.shape, dtype=torch.float64)}
    by_token["mlm"][labels >= 0] = masked_token_losses(trainer.objective, batch)
    if model == "rtd":
        by_token["rtd"] = F.softplus(torch.where(outputs["replaced"], -1, 1) * outputs["logits"])
    places = places_of_pieces(batch.inputs["input_ids"])
    for term, expected in losses_alone(stock, batch, outputs.get("corrupted_ids")).items():
        actual = [by_token[term][place].sum().item() for place in places]
        assert actual == pytest.approx(expected.tolist(), rel=1e-6)


def use_eager_attention(objective):
    for network in objective.networks().values():
        network.set_attn_implementation("eager")


def mix_neighbouring_tokens(objective):
    """No attention mask would keep this layer from reading the piece before."""

    def add_previous(module, inputs, output):
        return output + F.pad(output, (0, 0, 1, 0))[:, :-1]

    for network in objective.networks().values():
        base = network.base_model
        module = base.layers[0].mlp if hasattr(base, "layers") else base.encoder.layer[0].output
        module.register_forward_hook(add_previous)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("change", [use_eager_attention, mix_neighbouring_tokens])
def test_transformers_own_layers_keep_the_pieces_apart(
    shared_workspace, monkeypatch, model, change
):
    monkeypatch.setattr(encoder.Encoder, "_run", None)
    trainer = trainer_for(shared_workspace, PACKED, *MODELS[model])
    assert_step_is_that_of_the_pieces_alone(trainer, 1e-5, change)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["roberta", "modernbert"])
def test_compiled_layers_need_no_graph_for_each_number_of_pieces(shared_workspace, model):
    with counting_graphs() as graphs:
        trainer = trainer_for(shared_workspace, PACKED, *MODELS[model], "execution.compile=true")
        trainer.compute_step(2)
        count = len(graphs)
        trainer.compute_step(3)
        assert 0 < count == len(graphs)
        assert_step_is_that_of_the_pieces_alone(trainer, 1e-5)


@pytest.mark.parametrize("model", ["modernbert", "rtd"])
def test_evaluation_has_the_loss_of_the_pieces_alone(workspace, model):
    settings = [PACKED, *MODELS[model], workspace.with_eval]
    logged = read_metrics(workspace.train("out", *settings, "train.steps=1"))[0]
    trainer = trainer_for(workspace, *settings)
    stock, examples = trainer.plan.inputs.build_objective(), trainer.plan.eval_examples
    batch = stock.make_batch(examples.rows(evaluation_draws(0, len(examples), None)))
    losses = losses_alone(stock, batch, stock(batch).outputs.get("corrupted_ids"))
    assert len(losses["mlm"]) >= 11 > len(examples)
    for term, each in losses.items():
        expected = each.sum().item() / logged[f"eval/count/{term}"]
        assert logged[f"eval/loss/{term}"] == pytest.approx(expected, rel=1e-5)


def test_roberta_skips_its_padding_id_inside_a_piece(shared_workspace):
    trainer = trainer_for(shared_workspace, PACKED, *MODELS["roberta"])
    input_ids = torch.tensor([[CLS, 9, 0, 10, SEP, CLS, 0, 11, SEP, 0]])
    inputs = {"input_ids": input_ids, "document_ids": torch.tensor([[1] * 5 + [2] * 4 + [0]])}
    actual = encoder.hidden_states(trainer.objective.model, inputs)
    stock = trainer.plan.inputs.build_objective().model.base_model
    for place in places_of_pieces(input_ids):
        assert torch.allclose(actual[place], stock(input_ids[place])[0], atol=1e-5)


@pytest.mark.parametrize("model", ["roberta", "modernbert", "rtd"])
def test_the_host_still_waits_only_once_in_a_step(shared_workspace, model):
    plan = plan_run(shared_workspace.config(PACKED, *MODELS[model], "train.batch_size=3"))
    with meta_trainer(plan) as trainer, OperatorLog() as log:
        trainer.begin_step()
    assert log.counts["wait"] == 1


def test_attention_flops_are_counted_by_pieces(shared_workspace):
    trainer = trainer_for(shared_workspace, PACKED)
    rows = trainer.plan.train_examples.rows(trainer.plan.step(1).draws())
    lengths = np.array([rows.input_ids[place].size for place in places_of_pieces(rows.input_ids)])
    built, count = trainer.batches.for_step(1), trainer.objective.count_training_flops
    assert built.token_count == lengths.sum()
    assert built.flops == count(lengths) < count(rows.attention_mask.sum(axis=1))


@pytest.mark.parametrize("masking", ["token", "word", "span"])
def test_each_piece_has_a_quota_of_its_own(shared_workspace, masking):
    settings = [f"objective={{masking: {masking}, mask_prob: 0.3}}", "train.batch_size=60"]
    plan = plan_run(shared_workspace.config(PACKED, *settings))
    rows = plan.train_examples.rows(plan.step(1).draws())
    is_chosen = plan.inputs.build_objective().make_batch(rows).inputs["labels"].numpy() >= 0
    shortfalls, total = [], 0
    for place in places_of_pieces(rows.input_ids):
        ids, chosen = rows.input_ids[place][0, 1:-1], is_chosen[place][0, 1:-1]
        shortfalls.append(max(1, round(0.3 * len(ids))) - chosen.sum())
        total += chosen.sum()
        assert chosen.any()
        if masking != "token":
            suffixes = np.flatnonzero(ids[1:] == VOCABULARY.index("##s"))
            assert np.array_equal(chosen[suffixes], chosen[suffixes + 1])
    assert total == is_chosen.sum()
    # A word has at most two tokens here, so whole words can miss a quota by one.
    assert np.abs(shortfalls).max() <= (masking != "token")
    assert shortfalls.count(0) > 0.8 * len(shortfalls)


@pytest.mark.slow
def test_verify_passes_on_3_workers_and_finds_leaks_between_pieces(workspace):
    def job(fault, *settings):
        sizes = ["train.batch_size=5", "execution.micro_batch_size=2"]
        return ["faults.verify_with", fault, workspace.config_file, [PACKED, *sizes, *settings]]

    jobs = {
        "modernbert": job(None, *MODERNBERT),
        "rtd": job(None, *ELECTRA, *DROPOUT, *PHASES),
        "own": job(None, "objective.name=support.custom_objectives:TagsPackedRows"),
        "faulty attention": job("pieces_attend_to_each_other"),
        "faulty positions": job("positions_do_not_restart"),
    }
    for name, (result, *_) in run_jobs(3, jobs, workspace.root / "jobs").items():
        assert result["passed"] == ("faulty" not in name), render_table(result)


@pytest.mark.slow
def test_the_export_has_one_sha256_on_1_2_and_3_workers(workspace):
    bitwise = [PACKED, "optimizer={name: adamw, lr: 0.01}", "train.steps=4", workspace.with_eval]
    bitwise.append("execution={bitwise: true, micro_batch_size: 2}")
    rtd = [*ELECTRA, *DROPOUT, "objective.masking=span"]
    variants = {"modernbert": [*MODERNBERT, *PHASES], "rtd": [*rtd, *PHASES]}

    def job(name, suffix, *more):
        settings = [*bitwise, *variants[name], *more]
        return ["jobs.command", workspace.arguments("train", f"{name}-{suffix}", *settings)]

    for count, steps_so_far in [(3, 2), (2, 4)]:
        jobs = {name: job(name, count) for name in variants}
        jobs["moved"] = job("rtd", "moved", f"train.steps={steps_so_far}")
        run_jobs(count, jobs, workspace.root / f"np{count}")
    for name, settings in variants.items():
        workspace.train(f"{name}-1", *bitwise, *settings)
        paths = list(workspace.root.glob(f"{name}-*/export/model.safetensors"))
        assert len(paths) == 3 + (name == "rtd")
        assert len({hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}) == 1
