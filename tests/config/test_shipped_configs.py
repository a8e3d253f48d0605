import re

import pytest
import torch

from benchmarks.step_counts import counting_graphs
from pretrain.callbacks.overview import stage_summaries
from pretrain.config.loader import load_config, shipped_configs
from pretrain.training.dry_run import most_checkpoints
from pretrain.training.inputs import load_inputs
from pretrain.training.plan import plan_run
from support.published import publish
from support.workspace import ELECTRA, SPECIALS, assert_refused, read_metrics, run_command

# Millions of parameters in the exported model, as published, and the vocabulary's size.
SIZES = {
    "electra-small": (14, 30522),
    "gluonnlp-electra-small": (14, 30522),
    "electra-base": (110, 30522),
    "electra-large": (335, 30522),
    "bert-base": (110, 30522),
    "bert-large": (336, 30522),
    "modernbert-base": (150, 50368),
    "deberta-v3-base": (184, 128001),
    "modernbert-base-published": (150, 50368),
    "ettin-17m": (17, 50368),
}
# Layers, width, embedding, generator width, length, batch size, learning rate and mask_prob.
PUBLISHED_ELECTRA = {
    "electra-small": (12, 256, 128, 64, 128, 128, 5e-4, 0.15),
    "electra-base": (12, 768, 768, 256, 512, 256, 2e-4, 0.15),
    "electra-large": (24, 1024, 1024, 256, 512, 2048, 2e-4, 0.25),
}
# Each phase's billions of tokens, length, last batch size, mask rate, and global and local theta.
PUBLISHED_PHASES = {
    "modernbert-base-published": [
        (1719, 1024, 4608, 0.3, 10_000, 10_000),
        (250, 8192, 576, 0.3, 160_000, 10_000),
        (50, 8192, 576, 0.3, 160_000, 10_000),
    ],
    "ettin-17m": [
        (1700, 1024, 4608, 0.3, 10_000, 10_000),
        (250, 7999, 576, 0.3, 160_000, 10_000),
        (50, 7999, 576, 0.15, 160_000, 160_000),
    ],
}


def own_text(workspace):
    """Enough short documents to fill several rows of 8,192 tokens."""
    text = workspace.write("long.txt", (workspace.root / "documents.txt").read_text() * 40)
    return [
        f"tokenizer.source={workspace.root}/vocab.txt",
        f"data={{train: {text}, cache_dir: {workspace.root}/cache}}",
        f"output_dir={workspace.root}/out",
    ]


def build_without_weights(workspace, name):
    words = [f"w{n}" for n in range(SIZES[name][1] - len(SPECIALS))]
    vocabulary = workspace.write("full.txt", "\n".join(SPECIALS + words))
    run_inputs = load_inputs(load_config(name, [f"tokenizer.source={vocabulary}"]))
    with torch.device("meta"):
        return run_inputs.config, run_inputs.build_objective().networks()


@pytest.mark.parametrize("name", SIZES)
def test_parameter_count_is_the_published_one(workspace, name):
    _, networks = build_without_weights(workspace, name)
    assert networks[""].num_parameters() / 1e6 == pytest.approx(SIZES[name][0], abs=0.6)


@pytest.mark.parametrize("name", PUBLISHED_ELECTRA)
def test_electra_has_its_published_values(workspace, name):
    config, networks = build_without_weights(workspace, name)
    model, optimizer = networks[""].config, config.optimizer
    shape = (model.num_hidden_layers, model.hidden_size, model.embedding_size)
    rest = (
        config.data.max_length,
        config.train.batch_size,
        optimizer.lr,
        config.objective.mask_prob,
    )
    assert (*shape, networks["generator"].config.hidden_size, *rest) == PUBLISHED_ELECTRA[name]
    assert (config.schedule.name, config.schedule.warmup_steps) == ("linear", 10_000)
    assert (optimizer.weight_decay, optimizer.eps, config.train.max_grad_norm) == (0.01, 1e-6, 1)


def test_deberta_v3_has_the_networks_of_its_authors_config(workspace):
    config, networks = build_without_weights(workspace, "deberta-v3-base")
    published = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "relative_attention": True,
        "position_buckets": 256,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "layer_norm_eps": 1e-7,
        "position_biased_input": False,
        "type_vocab_size": 0,
        "hidden_dropout_prob": 0.1,
    }
    for network, depth in zip(networks.values(), (12, 6), strict=True):
        assert {name: getattr(network.config, name) for name in published} == published
        assert len(network.base_model.encoder.layer) == depth
    assert (config.objective.embeddings, config.objective.mask_token_ratio) == ("disentangled", 1)


@pytest.mark.parametrize("name", PUBLISHED_PHASES)
def test_phases_are_the_published_ones(workspace, name):
    plan, found = plan_run(load_config(name, own_text(workspace))), []
    for phase in stage_summaries(plan):
        rope = plan.model_config_at(phase["first_step"]).rope_parameters
        thetas = [rope[kind]["rope_theta"] for kind in ("full_attention", "sliding_attention")]
        settings = [phase["max_length"], phase["batch_size"][1], phase["mask_prob"][1]]
        found.append((round(phase["tokens"] / 1e9), *settings, *thetas))
    assert found == PUBLISHED_PHASES[name]


def test_modernbert_has_its_published_learning_rates(workspace):
    plan = plan_run(load_config("modernbert-base-published", own_text(workspace)))
    first, second, third = (steps for _, steps in plan.timeline.spans())
    # A quarter of the way through, a 1-sqrt decay has gone half of the way down.
    steps = [first[len(first) // 2], first[-1], second[0], second[-1], third[len(third) // 4]]
    rates = [plan.learning_rate(step) for step in steps]
    assert rates == pytest.approx([8e-4, 8e-4, 3e-4, 3e-4, 1.5e-4], rel=0.01)
    assert plan.learning_rate(third[-1]) == pytest.approx(3e-7, rel=0.1)


def test_ettin_goes_through_all_its_phases_in_a_short_run(workspace):
    small = [
        "model.config={hidden_size: 16, intermediate_size: 16, num_hidden_layers: 2}",
        "data.max_length=16",
        "train={steps: 40, batch_size: {from: 2, to: 4}}",
        "phases.0={data: {max_length: 32}, train: {batch_size: 2}}",
        "execution={log_every: 1, device: cpu}",
    ]
    result = run_command("train", "ettin-17m", *own_text(workspace), *small)
    assert result.status == 0, result.stderr
    logged = [(row["max_length"], row["mask_prob"]) for row in read_metrics(workspace.root / "out")]
    assert logged == [(16, 0.3)] * 34 + [(32, 0.3)] * 5 + [(32, 0.15)]


@pytest.mark.parametrize("name", shipped_configs())
@pytest.mark.slow
def test_copied_config_trains_once_it_is_made_small(workspace, monkeypatch, name):
    monkeypatch.chdir(workspace.root)
    assert run_command("init", name).status == 0
    assert load_config(f"{name}.yaml") == load_config(name)
    small = [
        "model={init_from: null, config: {hidden_size: 16, num_hidden_layers: 1}}",
        "tokenizer.source=vocab.txt",
        workspace.data("documents.txt"),
        "data={max_length: 32, eval_copies: keep}",
        "train={steps: 2, batch_size: 8}",
        *["model.size=20k"] * load_config(name).scaling_rules,
    ]
    if name == "small-embeddings":
        teacher = publish(workspace.root / "teacher")
        small += [f"objective.teacher={teacher}", "model.keep_layers=null"]
    with counting_graphs():  # The GPU recipes are traced, and no kernels are built for them.
        result = run_command("train", f"{name}.yaml", *small)
    assert result.status == 0, result.stderr
    assert (workspace.root / "runs" / name / "export/model.safetensors").exists()


def test_init_lists_configs_and_overwrites_nothing(workspace):
    listed = [line.split("  ")[0] for line in run_command("init").stdout.splitlines()]
    assert listed == list(shipped_configs())
    assert_refused(run_command("init", "bert-base", workspace.config_file), "File exists")
    assert_refused(run_command("init", "electra_small"), "Did you mean 'electra-small'?")


def test_dry_run_predicts_the_disk_use_and_writes_nothing(workspace):
    options = [*ELECTRA, "optimizer.name=adamw", "model.config.hidden_size=256", "train.steps=8"]
    options.append("execution={checkpoint_every: 2, keep_last_checkpoints: null}")
    report = workspace.run("train", *options, "--dry-run").stdout
    assert not (workspace.root / "out").exists()
    assert re.search(r"epochs +2\.20\n +hours +\d", report)
    assert float(re.search(r"peak memory +([\d,.]+) [MG]B", report)[1].replace(",", "")) > 0
    written = sum(p.stat().st_size for p in workspace.train("out", *options).rglob("*.safetensors"))
    megabytes = float(re.search(r"disk +([\d.]+) MB for 4 checkpoints", report)[1])
    assert megabytes == pytest.approx(written / 1e6, rel=0.02)


def test_disk_estimate_counts_permanent_checkpoints_and_the_one_being_written(workspace):
    keeping = (
        "execution={checkpoint_every: 10, keep_last_checkpoints: 2, keep_checkpoints_every: 50}"
    )
    assert most_checkpoints(workspace.config(keeping).execution, 195) == 3 + 3
