"""What a step would ask of a GPU: waits, operators, compiled graphs, shapes and memory."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.meta_device import OperatorLog, meta_trainer
from benchmarks.step_counts import counting_graphs
from pretrain.callbacks.base import Run
from pretrain.callbacks.spikes import SpikeWarning
from pretrain.callbacks.step_metrics import NormsByLayer, Window
from pretrain.models import compiling
from pretrain.models.layout import round_count
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training.evaluation import evaluate
from pretrain.training.loop import Loop
from pretrain.training.plan import plan_run
from support.launching import TESTS
from support.workspace import CONTRASTIVE, DROPOUT, ELECTRA, MODERNBERT, SEGMENTS

MODELS = {
    "bert": [SEGMENTS, "objective={sentence_task: nsp, masking: word}"],
    "roberta": ["model.architecture=roberta"],
    "electra": [*ELECTRA, SEGMENTS, "objective.embeddings=disentangled"],
    "modernbert": MODERNBERT,
    "contrastive": [*CONTRASTIVE, "objective={symmetric: true, learn_temperature: true}"],
    "own": ["objective.name=support.custom_objectives:Tagger"],
}
# One graph of each compiled function of each network, and a second for contrastive's first pass.
GRAPHS = {"bert": 2, "roberta": 2, "electra": 4, "modernbert": 3, "contrastive": 4, "own": 2}


def settings(workspace, model, *more):
    data = workspace.data("pairs.jsonl" if model == "contrastive" else "documents.txt")
    return [data, *DROPOUT, *MODELS[model], "model.config.num_hidden_layers=5", *more]


def logged_step(workspace, *overrides):
    with meta_trainer(plan_run(workspace.config(*overrides))) as trainer:
        with OperatorLog():
            trainer.take_step()
        with OperatorLog() as update:
            trainer.begin_step()
        with OperatorLog() as optimizer:
            trainer.apply_update()
    return update, optimizer


@pytest.mark.parametrize("bitwise", ["false", "true"])
@pytest.mark.parametrize("model", MODELS)
def test_the_host_waits_once_in_a_step_after_the_last_backward_pass(
    shared_workspace, model, bitwise
):
    more = [
        f"execution={{bitwise: {bitwise}, micro_batch_size: 6}}",
        "model.config.num_hidden_layers=2",
    ]
    update, optimizer = logged_step(shared_workspace, *settings(shared_workspace, model, *more))
    assert (update.counts["wait"], optimizer.counts["wait"]) == (1, 0)
    assert update.names[-2:] == ["wait", "mul_"]  # The clip.


@pytest.mark.parametrize(("by_layer", "added_waits"), [("false", 0), ("true", 1)])
def test_monitoring_adds_a_wait_only_for_the_norms_by_layer_of_a_logged_step(
    shared_workspace, by_layer, added_waits
):
    settings = f"execution={{log_norms_by_layer: {by_layer}, log_every: 3}}"
    with meta_trainer(plan_run(shared_workspace.config("train.steps=9", settings))) as trainer:
        run = Run(trainer, stop=None)
        callbacks = {"window": Window(run), "spikes": SpikeWarning(run), "norms": NormsByLayer(run)}
        callbacks["spikes"].on_start()
        loop = Loop(run, callbacks, recipe=None)
        with OperatorLog():
            loop._take_step()
        with OperatorLog() as two_steps:
            loop._take_step()
            loop._take_step()
    assert run.step_metrics["window_steps"] == 2
    assert two_steps.counts["wait"] == 2 + added_waits


def test_a_wait_would_be_seen(shared_workspace, monkeypatch):
    def forward(self, batch):
        batch.inputs["attention_mask"].sum().item()
        torch.ones(1).to(batch.inputs["input_ids"].device)
        return original(self, batch)

    original = MaskedLanguageModel.forward
    monkeypatch.setattr(MaskedLanguageModel, "forward", forward)
    assert logged_step(shared_workspace)[0].counts["wait"] == 1 + 2 * 4


@pytest.mark.parametrize("model", ["electra", "contrastive"])
def test_evaluation_waits_only_at_its_end(shared_workspace, model):
    more = ["data.eval_max_examples=13", "model.config.num_hidden_layers=1"]
    plan = plan_run(shared_workspace.config(*settings(shared_workspace, model, *more)))
    with meta_trainer(plan) as trainer, OperatorLog() as log:
        evaluate(
            plan.config, trainer.objective, plan.eval_examples, trainer.hardware, trainer.group
        )
    assert not {"mm", "addmm"} & set(log.names[log.names.index("wait") :])


@pytest.mark.parametrize(
    "optimizer",
    [
        "{name: adamw}",
        "{name: adamw, bias_correction: false}",
        "{name: lamb}",
        "{name: lamb, bias_correction: false}",
        "{name: sgd, momentum: 0.9, weight_decay: 0.1}",
    ],
)
def test_an_optimizers_operators_do_not_grow_with_the_layers(shared_workspace, optimizer):
    few, many = (
        logged_step(
            shared_workspace,
            f"optimizer={optimizer}",
            f"model.config.num_hidden_layers={count}",
            "train.batch_size=2",
        )[1].names
        for count in (1, 3)
    )
    assert 0 < len(few) == len(many) < 30


def test_a_layer_multiplies_once_for_queries_keys_and_values(shared_workspace):
    one, two = (
        logged_step(shared_workspace, f"model.config.num_hidden_layers={n}", "train.batch_size=2")[
            0
        ]
        for n in (1, 2)
    )
    assert two.counts["addmm"] - one.counts["addmm"] == 4  # Stock transformers has 6.


@pytest.mark.parametrize("model", MODELS)
def test_graphs_are_few_through_evaluations_and_a_resume(workspace, model):
    options = settings(workspace, model, "execution={compile: true, eval_every: 3}")
    for steps in (6, 10):
        with counting_graphs() as graphs:
            workspace.train("out", *options, f"train.steps={steps}", "data.eval_max_examples=8")
        assert len(graphs) == GRAPHS[model]


def test_reaching_the_limit_on_graphs_is_an_error(workspace, monkeypatch):
    monkeypatch.setattr(compiling, "MAX_GRAPHS", 1)
    with counting_graphs():
        result = workspace.run("train", "execution.compile=true", *CONTRASTIVE)
    monkeypatch.undo()
    compiling.configure_compiler(bitwise=False)
    assert result.status == 1
    assert "execution.compile: the model keeps being compiled again" in result.stderr


def test_token_counts_are_rounded_to_a_few_sizes():
    rounded = {count: round_count(count) for count in range(4097, 8193)}
    assert len(set(rounded.values())) == 16
    assert all(count <= size < count * 17 / 16 for count, size in rounded.items())


def test_chunks_bound_the_memory_of_training_and_evaluation(workspace):
    """All 1,200 masked tokens' logits would take 1.2 GB, and so would their gradient."""
    script = (
        "import resource, sys; import pretrain.training.loop\n"
        "from support.workspace import run_command\n"
        "before = resource.getrusage(0).ru_maxrss; status = run_command(*sys.argv[1:]).status\n"
        "print([status, (resource.getrusage(0).ru_maxrss - before) // 1000])"
    )
    workspace.write("long.txt", "ba be bi bo " * 2100)
    options = [workspace.data("long.txt"), "data={layout: blocks, max_length: 256}"]
    options += ["model.config.vocab_size=250000", "train={steps: 1, batch_size: 32}"]
    options.append("execution={micro_batch_size: 32, vocabulary_chunk_size: 64}")
    command = [sys.executable, "-c", script, *workspace.arguments("train", "out", *options)]
    status, megabytes = json.loads(subprocess.check_output(command, cwd=TESTS, timeout=200))
    assert (status, megabytes < 700) == (0, True), megabytes
