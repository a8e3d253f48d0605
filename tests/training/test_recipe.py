"""The recipe `encoder`: the size that it builds, what it derives, and what a user can override."""

import json
import re

import pytest
import torch
import yaml
from transformers import AutoModelForMaskedLM, ModernBertForMaskedLM

from pretrain.config.loader import load_config
from pretrain.training.inputs import load_inputs
from pretrain.training.plan import plan_run
from support.workspace import SPECIALS, assert_refused, read_metrics, read_weights, run_command

# Layers, width, peak learning rate and tokens a step of Ettin, whose runs have 2T tokens.
PUBLISHED = {
    "17M": (7, 256, 3e-3, 4.7e6),
    "32M": (10, 384, 3e-3, 4.7e6),
    "68M": (19, 512, 3e-3, 4.7e6),
    "150M": (22, 768, 8e-4, 4.7e6),
    "400M": (28, 1024, 5e-4, 4.7e6),
}
SMALL = ["model.size=30k", "train.steps=10", "data.max_length=16", "train.batch_size=4"]


def settings(workspace, *overrides, vocab_size=None, name="out"):
    vocabulary = workspace.root / "vocab.txt"
    if vocab_size:
        words = [*vocabulary.read_text().split(), *(f"w{n}" for n in range(vocab_size))]
        vocabulary = workspace.write("large.txt", "\n".join(words[:vocab_size]))
    text = workspace.write("long.txt", (workspace.root / "documents.txt").read_text() * 4)
    return [
        f"tokenizer.source={vocabulary}",
        f"data={{train: {text}, cache_dir: {workspace.root}/cache}}",
        f"output_dir={workspace.root / name}",
        "execution={device: cpu, threads: 1, precision: fp32}",
        *overrides,
    ]


def derived(workspace, *overrides, **options):
    return plan_run(load_config("encoder", settings(workspace, *overrides, **options)))


def count_in_transformers(model_config):
    with torch.device("meta"):
        return sum(p.numel() for p in AutoModelForMaskedLM.from_config(model_config).parameters())


@pytest.mark.parametrize(
    ("size", "count", "vocab_size", "architecture"),
    [
        ("300k", 3e5, 2000, "modernbert"),
        ("1M", 1e6, 4096, "modernbert"),
        ("2M", 2e6, 30522, "modernbert"),
        ("2.5M", 2.5e6, 16000, "modernbert"),
        ("4000000", 4e6, 30522, "modernbert"),
        ("1.2e7", 12e6, 8192, "modernbert"),
        ("1B", 1e9, 30522, "modernbert"),
        ("12M", 12e6, 30522, "bert"),
        ("5M", 5e6, 8192, "distilbert"),
    ],
)
def test_model_is_within_5_percent_of_its_size(workspace, size, count, vocab_size, architecture):
    overrides = [f"model={{size: {size}, architecture: {architecture}}}"]
    config = load_config("encoder", settings(workspace, *overrides, vocab_size=vocab_size))
    assert count_in_transformers(load_inputs(config).source.config) == pytest.approx(
        count, rel=0.05
    )


@pytest.mark.parametrize("size", PUBLISHED)
def test_rules_land_near_the_published_settings(workspace, size):
    plan = derived(workspace, f"model.size={size}", "train.tokens=2T", vocab_size=50368)
    model, (layers, width, rate, batch) = plan.inputs.source.config, PUBLISHED[size]
    last = plan.step(plan.step_count)
    assert count_in_transformers(model) == pytest.approx(int(size[:-1]) * 1e6, rel=0.05)
    assert (model.num_hidden_layers, model.hidden_size) == pytest.approx((layers, width), rel=0.13)
    assert rate / 2 <= plan.config.optimizer.lr <= rate * 2
    assert batch / 2 <= last.batch_size * last.max_length <= batch * 2
    assert plan.step(1).batch_size == last.batch_size / 8
    assert (last.max_length, model.local_attention) == (1024, 128)
    assert plan.step(1).settings["mask_prob"] == 0.3
    assert last.settings["mask_prob"] == pytest.approx(0.15, abs=1e-3)
    assert plan.config.optimizer.betas == (0.9, 0.98)


def test_steps_and_epochs_give_the_run_that_as_many_tokens_do(workspace):
    def outline(length):
        plan = derived(workspace, "model.size=30k", "data.max_length=16", length)
        return plan, (
            plan.config.train.batch_size,
            plan.config.optimizer,
            plan.config.objective.mask_prob.to,
        )

    plan, by_tokens = outline("train.tokens=1M")
    epochs = 1_000_000 / plan.train_examples.corpus.counts["tokens"]
    assert outline(f"train.steps={plan.step_count}")[1] == by_tokens
    assert outline(f"train.epochs={epochs}")[1] == by_tokens


def test_every_derived_key_can_be_overridden_and_the_size_still_holds(workspace):
    plan = derived(
        workspace,
        "model={size: 1M, neighbor_init: false}",
        "model.config={num_hidden_layers: 2, num_attention_heads: 3, initializer_range: 0.01}",
        "train={tokens: 1M, batch_size: 7}",
        "data.max_length=20",
        "optimizer={lr: 1e-4, momentum: 0.5, betas: [0.1, 0.2]}",
        "objective.mask_prob=0.11",
        "schedule.warmup_steps=3",
    )
    config, model = plan.config, plan.inputs.source.config
    assert (model.num_hidden_layers, model.num_attention_heads, model.initializer_range) == (
        2,
        3,
        0.01,
    )
    assert count_in_transformers(model) == pytest.approx(1e6, rel=0.05)
    assert (config.optimizer.lr, config.optimizer.momentum, config.optimizer.betas) == (
        1e-4,
        0.5,
        (0.1, 0.2),
    )
    assert (config.train.batch_size, config.data.max_length) == (7, 20)
    assert (config.objective.mask_prob, config.schedule.warmup_steps) == (0.11, 3)
    assert not plan.inputs.build_objective().model.model.layers[0].attn.Wqkv.bias.any()


@pytest.mark.parametrize(("name", "mask_prob"), [("rtd", 0.15), ("clm", None)])
def test_another_objective_holds_for_the_whole_run(workspace, name, mask_prob):
    plan = derived(workspace, *SMALL, f"objective.name={name}", "optimizer.name=adamw")
    assert {plan.objective_at(step) for step in range(1, 11)} == {name}
    assert mask_prob in (None, plan.config.objective.mask_prob)


def test_first_layers_start_on_the_neighbors_and_the_last_one_on_the_whole_row(workspace):
    model = (
        derived(workspace, "model.size=1M", "train.steps=1", vocab_size=4096)
        .inputs.build_objective()
        .model
    )
    model.set_attn_implementation("eager")
    ids = torch.randint(len(SPECIALS), 4096, (8, 100), generator=torch.Generator().manual_seed(0))
    *first, last = model(ids, output_attentions=True).attentions
    assert last.mean(dim=0).max() < 0.05
    for layer in first:
        weights = layer.mean(dim=0)[:3, 50]
        assert weights.argmax(dim=1).tolist() == [49, 51, 50]
        assert weights[:, 45:56].sum(dim=1).min() > 0.7


def test_printed_settings_repeat_the_run_and_the_export_is_plain(workspace):
    brief = ["model.size=30k", "train.tokens=20k", "data.max_length=16"]
    result = run_command("train", "encoder", *settings(workspace, *brief))
    printed = re.findall(r"(?m)^  ([\w.]+=.+)$", result.stdout)
    assert "optimizer.lr" in {line.partition("=")[0] for line in printed}
    plain = settings(
        workspace, *brief, *printed, "scaling_rules=false", "model.size=null", name="plain"
    )
    assert run_command("train", "encoder", *plain).status == 0
    weights, repeated = (
        read_weights(workspace.root / name / "export") for name in ("out", "plain")
    )
    assert all(torch.equal(weights[name], repeated[name]) for name in weights)
    export = workspace.root / "out/export"
    model, loading = AutoModelForMaskedLM.from_pretrained(export, output_loading_info=True)
    assert type(model) is ModernBertForMaskedLM
    assert not any(loading.values())
    assert not {"is_causal", "auto_map"} & json.loads((export / "config.json").read_text()).keys()


def test_resume_keeps_what_was_derived_although_the_rules_have_changed(workspace, monkeypatch):
    options = settings(workspace, "model.size=30k", "train.tokens=20k", "data.max_length=16")
    assert run_command("train", "encoder", *options, "execution.checkpoint_every=7").status == 0
    out = workspace.root / "out"
    whole, before = read_weights(out / "export"), yaml.safe_load((out / "config.yaml").read_text())
    assert run_command("rewind", "encoder", *options, "--step", 7).status == 0
    monkeypatch.setattr("pretrain.config.scaling.batch_tokens", lambda tokens: 1000)
    monkeypatch.setattr("pretrain.models.shape.WIDTH_PER_LAYER", 5)
    result = run_command("train", "encoder", *options)
    assert "Resuming from" in result.stdout
    assert "warmup_ratio" not in result.stdout
    assert yaml.safe_load((out / "config.yaml").read_text()) == before
    assert all(
        torch.equal(whole[name], value) for name, value in read_weights(out / "export").items()
    )


def test_phase_can_be_added_at_a_resume(workspace):
    options = settings(workspace, *SMALL, "schedule.total_steps=10")
    assert run_command("train", "encoder", *options, "train.steps=2").status == 0
    phase = "phases=[{start_step: 6, train: {batch_size: 2}}]"
    assert run_command("train", "encoder", *options, phase, "execution.log_every=1").status == 0
    rows = read_metrics(workspace.root / "out")[-8:]
    assert [row["batch_size"] for row in rows] == [4] * 3 + [2] * 5
    assert ["loss/clm" in row for row in rows] == [True] + [False] * 7


def test_named_export_and_checkpoint_are_scored_as_the_run_is(workspace):
    trained = [
        "tokenizer.train.algorithm=bpe",
        "model.size=60k",
        workspace.with_eval,
        "data.eval_copies=keep",
    ]
    options = settings(workspace, *SMALL, *trained)
    assert run_command("train", "encoder", *options).status == 0
    names = [
        [],
        [workspace.root / "out/export"],
        [workspace.root / "out/checkpoints/step-00000010"],
    ]
    results = [run_command("evaluate", "encoder", *options, *name) for name in names]
    assert len({json.loads(result.stdout)["eval/loss"] for result in results}) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.steps=1"], "model.size: the scaling rules need the number of parameters"),
        (["model.size=30k"], "the run has no length"),
        ([*SMALL, "model.size=12 million"], "model.size: expected a whole number"),
        ([*SMALL, "model.size=12"], "model.size: expected"),
        ([*SMALL, "model.config.vocab_size=5000"], "use a smaller vocabulary"),
        ([*SMALL, "model.config.hidden_size=wide"], "model.config.hidden_size: expected"),
        ([*SMALL, "model.init_from=."], "is for a new model"),
        (
            [*SMALL, "model={neighbor_init: true, architecture: bert, size: 1M}"],
            "model.neighbor_init",
        ),
    ],
)
def test_config_that_the_rules_cannot_serve_is_refused(workspace, overrides, message):
    assert_refused(run_command("train", "encoder", *settings(workspace, *overrides)), message)
    assert not (workspace.root / "out/checkpoints").exists()


def is_causal(export):
    return "is_causal" in json.loads((export / "config.json").read_text())


def test_prepared_folder_serves_the_config_that_wrote_it(workspace):
    options = settings(workspace, *SMALL, "tokenizer.train.algorithm=bpe", "model.size=60k")
    folder = workspace.root / "prepared"
    assert run_command("prepare", "encoder", *options, "--out", folder).status == 0
    result = run_command("train", "encoder", *options, f"data.prepared={folder}")
    assert result.status == 0, result.stderr


def test_run_of_one_step_and_branch_from_the_causal_start_are_bidirectional(workspace):
    single = settings(workspace, *SMALL, "train.steps=1", name="single")
    options, branch = settings(workspace, *SMALL), workspace.root / "branch"
    for words in (single, options):
        assert run_command("train", "encoder", *words).status == 0
    flags = ["--step", 3, "--decay-steps", 2, "--into", branch]
    assert run_command("branch", "encoder", *options, *flags).status == 0
    assert run_command("train", branch / "decay.yaml").status == 0
    assert is_causal(workspace.root / "out/checkpoints/step-00000003/model")
    assert not is_causal(workspace.root / "single/export")
    assert not is_causal(branch / "export")


def test_users_phases_and_schedule_keep_the_causal_start_unless_they_replace_it(workspace):
    def objectives(*overrides):
        plan = derived(workspace, *SMALL, *overrides)
        return "".join(plan.objective_at(step)[0] for step in range(1, 11))

    own = "phases=[{start_step: 8, optimizer: {lr: 1e-4}}]"
    assert objectives(own, "schedule.name=linear") == "cccmmmmmmm"
    assert objectives("phases=[]") == "m" * 10
    assert objectives("phases=[{start_step: 9, objective: {name: clm}}]") == "mmmmmmmmcc"


def test_probes_of_step_0_and_the_best_model_do_not_come_from_the_causal_start(workspace):
    lines = (workspace.root / "train.txt").read_text().splitlines()
    pairs = [{"sentence_good": a, "sentence_bad": b} for a in lines[:12] for b in lines[12:24]]
    pairs = [each for each in pairs if len({len(text.split()) for text in each.values()}) == 1]
    path = workspace.write("pairs.jsonl", "".join(json.dumps(each) + "\n" for each in pairs))
    options = [*SMALL, f"probes.grammar={{kind: minimal_pairs, test: {path}}}", "optimizer.lr=0"]
    options.append("execution={eval_every: 1, keep_best: probe/grammar/accuracy}")
    assert run_command("train", "encoder", *settings(workspace, *options)).status == 0
    scores = [row["probe/grammar/accuracy"] for row in read_metrics(workspace.root / "out")]
    assert scores[0] == scores[-1] != scores[1]
    assert not is_causal(workspace.root / "out/best")
