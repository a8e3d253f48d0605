"""Replaced token detection on encoders other than ELECTRA."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.disturbing import outcome
from pretrain.config.loader import ConfigSource
from pretrain.config.registry import ARCHITECTURES
from pretrain.data.sampler.order import evaluation_draws
from pretrain.distributed.group import SingleWorker
from pretrain.training.inputs import load_inputs
from pretrain.training.run import train
from pretrain.verify.report import render_table
from support.launching import run_jobs
from support.published import (
    edit_config,
    publish,
    starting_from,
    tensors_in,
    warnings_of,
    write_tensors,
)
from support.reference import relative_error
from support.transformers_detection import add_detection_head, transformers_step
from support.workspace import DROPOUT, MASK, MODERNBERT, VOCABULARY, assert_refused, read_weights

RTD = "objective.name=rtd"
FROZEN = ["optimizer.lr=0", "train.steps=1"]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DEBERTA_V3 = {
    "relative_attention": True,
    "position_biased_input": False,
    "position_buckets": 8,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
# The fields of each published model, by the prefix of its classes.
FAMILIES = {
    "Bert": NO_DROPOUT,
    "Roberta": NO_DROPOUT,
    "XLMRoberta": NO_DROPOUT,
    "ModernBert": {"local_attention": 8},
    "DebertaV2": NO_DROPOUT | DEBERTA_V3,
}
STOCK_STEPS = [
    *((family, "disentangled") for family in FAMILIES),
    ("Bert", "untied"),
    ("Roberta", "tied"),
    ("ModernBert", "tied"),
    ("DebertaV2", "tied"),
]
REFUSED_TYPES = ["bart", "mbart", "mvp", "ibert", "neomme"]
PACKED = "data.layout=packed"
MUON = "optimizer={name: muon, lr: 0.01}"
NEW_MODELS = {
    "bert": ["model.architecture=bert", *DROPOUT, "objective.embeddings=tied"],
    "xlm-roberta": ["model.architecture=xlm-roberta", *DROPOUT, PACKED, MUON],
    "deberta-v2": [
        "model.architecture=deberta-v2",
        f"model.config={json.dumps(DEBERTA_V3)}",
        *DROPOUT,
        PACKED,
        MUON,
    ],
    "modernbert": [
        *MODERNBERT,
        "model.config.mlp_dropout=0.1",
        "objective.generator_width=0.5",
        "phases.0.model.config={rope_parameters: {full_attention: {rope_theta: 50}}}",
        PACKED,
    ],
}


def publish_masked_lm(folder, family, **fields):
    return publish(folder, f"{family}ForMaskedLM", **FAMILIES[family] | fields)


def long_run(workspace, name):
    """Its second phase needs more positions, and it exports an average."""
    return [
        RTD,
        workspace.with_eval,
        "optimizer={name: adamw, lr: 0.01}",
        "train={steps: 4, batch_size: 5}",
        "data.max_length=12",
        "execution={micro_batch_size: 2, bitwise: true}",
        "phases=[{start_step: 2, data: {max_length: 24}}]",
        *NEW_MODELS[name],
        "optimizer.averaging.ema_decay=0.5",
        "model.config.max_position_embeddings=13",
    ]


@pytest.fixture(scope="module")
def on_three_workers(shared_workspace):
    workspace, jobs = shared_workspace, {}
    for family in FAMILIES:
        add_detection_head(publish_masked_lm(workspace.root / family, family))
        publish_masked_lm(workspace.root / family / "generator", family, seed=1)
    for family, embeddings in STOCK_STEPS:
        options = [*starting_from(workspace.root / family), RTD, "train.steps=1"]
        options += [f"objective.embeddings={embeddings}", "execution.precision=fp64"]
        jobs[f"{family} {embeddings}"] = ["jobs.observed_steps", workspace.config_file, options]
    for name in NEW_MODELS:
        options = long_run(workspace, name)
        arguments = workspace.arguments("train", f"{name}-moved", *options, "train.steps=3")
        jobs[f"train {name}"] = ["jobs.command", arguments]
        options.append("execution.bitwise=false")
        jobs[f"verify {name}"] = ["faults.verify_with", None, workspace.config_file, options]
    return run_jobs(3, jobs, workspace.root / "np3")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "embeddings"), STOCK_STEPS)
def test_gradient_is_that_of_stock_transformers(
    shared_workspace, on_three_workers, family, embeddings
):
    """Unless they are tied, the stock networks share nothing. So with disentangled embeddings too,
    the generator's gradient must be that of its own loss alone."""
    steps = [worker["steps"][0] for worker in on_three_workers[f"{family} {embeddings}"]]
    rows = [row for step in steps for row in step["rows"]]
    loss, expected = transformers_step(shared_workspace.root / family, rows, embeddings == "tied")
    actual = {name: summed / 3 for name, summed in steps[0]["summed_gradient"].items()}
    tolerance = 1e-6 if family == "ModernBert" else 1e-10  # It rotates in float32.
    assert len(rows) == 11
    assert steps[0]["result"].loss == pytest.approx(loss, rel=tolerance)
    for network in ("discriminator", "generator"):
        parts = ({n: t for n, t in g.items() if n.startswith(network)} for g in (actual, expected))
        assert relative_error(*parts) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", NEW_MODELS)
def test_run_that_moves_from_three_workers_to_one_has_the_bits_of_one_worker(
    shared_workspace, on_three_workers, name
):
    options = long_run(shared_workspace, name)
    one, moved = (shared_workspace.train(f"{name}-{run}", *options) for run in ("one", "moved"))
    digests = [{n: v for n, v in outcome(run).items() if n != "log"} for run in (one, moved)]
    assert digests[0] == digests[1]
    assert "generator/model.safetensors" in digests[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", NEW_MODELS)
def test_verify_passes(on_three_workers, name):
    report = on_three_workers[f"verify {name}"][0]
    assert report["passed"], render_table(report)


@pytest.mark.parametrize("family", FAMILIES)
def test_published_masked_lm_starts_both_networks_and_only_the_generator_has_its_head(
    workspace, family
):
    source = publish_masked_lm(workspace.root / "source", family, num_hidden_layers=4)
    result = workspace.run("train", *starting_from(source), RTD, *FROZEN)
    assert "with the first 2 of its 4 layers" in result.stdout
    assert warnings_of(result) == []
    published, export = tensors_in(source), workspace.root / "out/export"
    exported = tensors_in(export)
    for name, tensor in published.items():
        is_head = name.startswith(("cls.", "lm_head.", "head.", "decoder."))
        assert name not in exported if is_head else torch.equal(exported[name], tensor)
    first_half = {n: t for n, t in published.items() if ".2." not in n and ".3." not in n}
    assert relative_error(tensors_in(export / "generator"), first_half) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_export_loads_with_the_summed_embeddings_and_can_be_continued(workspace, family):
    source = publish_masked_lm(workspace.root / "source", family)
    run = workspace.train("first", *starting_from(source), RTD)
    export = run / "export"
    stock, report = transformers.AutoModel.from_pretrained(export, output_loading_info=True)
    generator, generator_report = transformers.AutoModelForMaskedLM.from_pretrained(
        export / "generator", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not any(generator_report.values())
    [path] = run.glob("checkpoints/*/objective.safetensors")
    tensors = transformers.modeling_utils.load_state_dict(str(path))
    [residual] = [t for n, t in tensors.items() if "word_emb" in n or "tok_emb" in n]
    assert residual.any()
    summed = generator.get_input_embeddings().weight + residual
    assert torch.equal(stock.get_input_embeddings().weight, summed)

    result = workspace.run("train", *starting_from(export), RTD, *FROZEN)
    assert "newly initialized" not in result.stdout
    torch.testing.assert_close(read_weights(workspace.root / "out/export"), read_weights(export))


def test_files_like_those_of_deberta_v3_keep_both_of_their_heads(workspace):
    source = publish_masked_lm(workspace.root / "source", "DebertaV2", legacy=False)
    add_detection_head(source)
    edit_config(source, without=["legacy", "architectures"], pos_att_type="p2c|c2p")
    result = workspace.run("train", *starting_from(source), RTD, *FROZEN)
    assert "newly initialized" not in result.stdout
    published, export = tensors_in(source), workspace.root / "out/export"
    trained = {n: t for n, t in published.items() if not n.startswith("lm_predictions.")}
    assert relative_error(tensors_in(export), trained) == 0
    name = "lm_predictions.lm_head.dense.weight"
    assert torch.equal(tensors_in(export / "generator")[name], published[name])


def test_added_word_has_one_embedding_in_both_networks(workspace):
    source = publish_masked_lm(workspace.root / "source", "Bert")
    add_detection_head(source)
    options = [*starting_from(source), RTD, "tokenizer.add_tokens=[bas]", *FROZEN]
    result = workspace.run("train", *options)
    assert warnings_of(result) == []
    name, export = "bert.embeddings.word_embeddings.weight", workspace.root / "out/export"
    old = tensors_in(source)[name]
    pieces = old[[VOCABULARY.index("ba"), VOCABULARY.index("##s")]]
    for network in (export, export / "generator"):
        expected = torch.cat([old, pieces.mean(dim=0, keepdim=True)])
        torch.testing.assert_close(tensors_in(network)[name], expected)
    assert not any("layer.1" in name for name in tensors_in(export / "generator"))


def small_model(architecture):
    return [
        f"model={{architecture: {architecture}, config: null}}",
        "model.config={hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2}",
        *(["model.config.attention_window=[8, 8]"] if architecture == "longformer" else []),
        RTD,
        "train={steps: 1, batch_size: 3}",
    ]


def assert_export_computes_the_same(source):
    config = source.validate()
    objective, input_ids = train(source, SingleWorker()).objective.eval(), torch.arange(5, 25)[None]
    auto_classes = {"": transformers.AutoModel, "generator": transformers.AutoModelForMaskedLM}
    for subfolder, network in objective.networks().items():
        stock, report = auto_classes[subfolder].from_pretrained(
            Path(config.output_dir, "export", subfolder), output_loading_info=True
        )
        assert not report["missing_keys"]
        torch.testing.assert_close(stock(input_ids=input_ids)[0], network(input_ids=input_ids)[0])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", sorted({*ARCHITECTURES} - {"electra", *REFUSED_TYPES}))
def test_every_other_type_trains_and_exports_what_it_computes(workspace, architecture):
    assert_export_computes_the_same(workspace.source(*small_model(architecture)))


@pytest.mark.parametrize("architecture", ["esm", "longformer", "xlm", "eurobert"])
def test_encoder_without_a_masked_lm_head_starts_a_tied_generator(workspace, architecture):
    """ESM's contact head follows the depth, and these types keep embeddings in different places."""
    source = workspace.train("first", *small_model(architecture)) / "export"
    shutil.rmtree(source / "generator")
    options = [*starting_from(source), RTD, "objective.embeddings=tied", "train.steps=1"]
    assert_export_computes_the_same(workspace.source(*options))
    export = workspace.root / "out/export"
    tables = [
        transformers.AutoModel.from_pretrained(folder).get_input_embeddings().weight
        for folder in (export, export / "generator")
    ]
    assert torch.equal(*tables)


@pytest.mark.parametrize("architecture", ["distilbert", "eurobert", "mobilebert"])
def test_narrower_generator_gets_the_sizes_of_its_type(workspace, architecture):
    options = [*small_model(architecture), "objective.generator_width=0.5"]
    assert_export_computes_the_same(workspace.source(*options))
    generator = transformers.AutoConfig.from_pretrained(workspace.root / "out/export/generator")
    assert generator.hidden_size == 16


@pytest.mark.parametrize("architecture", REFUSED_TYPES)
def test_type_that_cannot_be_a_discriminator_is_refused(workspace, architecture):
    result = workspace.run("train", *small_model(architecture))
    assert_refused(result, f"rtd cannot train a {architecture} model: ", "Set this key to mlm")


def test_new_head_on_a_published_model_expects_few_tokens_to_be_replaced(workspace):
    source = publish_masked_lm(workspace.root / "source", "Bert")
    objective, batch = objective_and_batch(workspace, *starting_from(source))
    assert objective(batch).outputs["logits"].sigmoid().mean() == pytest.approx(0.12, abs=0.01)


def objective_and_batch(workspace, *options):
    inputs = load_inputs(workspace.config(RTD, *options))
    objective, examples = inputs.build_objective(), inputs.examples("train")
    return objective, objective.make_batch(examples.rows(evaluation_draws(0, len(examples), None)))


def test_by_default_the_detection_loss_trains_nothing_of_the_generator(workspace):
    objective, batch = objective_and_batch(workspace, "model.architecture=bert")
    config = objective.generator.config
    assert (config.hidden_size, config.intermediate_size, config.num_hidden_layers) == (16, 24, 1)
    tables = [n.get_input_embeddings() for n in (objective.discriminator, objective.generator)]
    assert torch.equal(*(table(torch.arange(9)) for table in tables))
    objective(batch).summed_losses["rtd"].backward()
    assert tables[0].weight.grad.any()
    assert all(parameter.grad is None for parameter in objective.generator.parameters())


@pytest.mark.parametrize(("ratio", "hides_all"), [(0.85, False), (1, True)])
def test_mask_token_ratio_of_one_hides_every_chosen_token(workspace, ratio, hides_all):
    _, batch = objective_and_batch(workspace, f"objective.mask_token_ratio={ratio}")
    chosen = batch.inputs["input_ids"][batch.inputs["labels"] != -100]
    assert bool((chosen == MASK).all()) == hides_all


def test_mask_token_ratio_is_not_inherited_from_another_objective(workspace):
    ratio = "objective.mask_token_ratio=0.5"
    assert workspace.config(ratio, RTD).objective.mask_token_ratio == 0.85
    assert workspace.config(RTD, ratio, "objective.name=mlm").objective.mask_token_ratio == 0.8


def test_defaults_follow_init_from_even_if_a_launcher_passed_the_config_on(workspace):
    source = publish_masked_lm(workspace.root / "source", "Bert")
    passed_on = workspace.source(*starting_from(source), RTD).to_json()
    options = load_inputs(
        ConfigSource.from_json(passed_on).validate()
    ).config.objective.model_dump()
    chosen = [options[key] for key in ("generator_width", "generator_depth", "embeddings")]
    assert chosen == [1, 0.5, "disentangled"]


def test_run_from_a_published_model_resumes_and_evaluates_with_its_own_embeddings(workspace):
    source = publish_masked_lm(workspace.root / "source", "Bert")
    options = [*starting_from(source), RTD, workspace.with_eval]
    workspace.train("out", *options, "train.steps=1")
    resumed, whole = (read_weights(workspace.train(n, *options) / "export") for n in ("out", "2"))
    assert relative_error(resumed, whole) == 0
    assert json.loads(workspace.run("evaluate", *options).stdout)["step"] == 2
    workspace.train("tied", *options, "objective.embeddings=tied")
    assert workspace.run("evaluate", *options, name="tied").status == 0
    untied = workspace.run("evaluate", *options, "objective.embeddings=untied", name="tied")
    assert_refused(untied, "was trained with 'tied'")


def test_narrower_generator_needs_embeddings_of_its_own(workspace):
    source = publish_masked_lm(workspace.root / "source", "Bert")
    narrow = publish_masked_lm(workspace.root / "narrow", "Bert", hidden_size=8)
    options = [*starting_from(source), RTD, f"objective.generator_init_from={narrow}", *FROZEN]
    tied = workspace.run("train", *options, "objective.embeddings=tied")
    assert_refused(tied, "hidden_size is 8", "embeddings to untied")
    export = workspace.train("out", *options) / "export"
    assert relative_error(tensors_in(export / "generator"), tensors_in(narrow)) == 0


def test_generator_with_rotations_needs_heads_of_an_even_size(workspace):
    result = workspace.run("train", RTD, *MODERNBERT, "objective.generator_width=0.3")
    assert_refused(result, "objective.generator_width", "heads of size 5")


def test_generator_that_gets_other_rotations_is_refused(workspace):
    source = publish_masked_lm(workspace.root / "source", "ModernBert")
    publish_masked_lm(source / "generator", "ModernBert", global_rope_theta=50.0)
    result = workspace.run("train", *starting_from(source), RTD, *FROZEN)
    assert_refused(result, "was trained with other rope_parameters")


def test_detection_head_of_another_shape_is_refused(workspace):
    source = publish_masked_lm(workspace.root / "source", "Bert")
    write_tensors(source, tensors_in(source) | {"mask_predictions.dense.bias": torch.zeros(3)})
    result = workspace.run("train", *starting_from(source), RTD)
    assert_refused(result, "mask_predictions.dense.bias has the shape [3]")
