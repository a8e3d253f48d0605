"""`model.keep_layers`. The reference is the source with the other layers taken out of its lists."""

import json

import pytest
import torch
import transformers

from pretrain.config.model import ModelConfig
from pretrain.config.registry import ARCHITECTURES
from pretrain.errors import SettingError
from pretrain.models.source import open_source
from support.model_types import tiny_model
from support.published import fields_in, publish, starting_from, tensors_in
from support.sentence_models import publish_dense_model
from support.workspace import CONTRASTIVE, assert_refused, made_up_lines, read_metrics

REFUSED = {"albert": "share", "neomme": "value embeddings"}
REFUSED |= dict.fromkeys(["bart", "mbart", "mvp"], "a decoder")
IDS = torch.arange(5, 29)[None]
STILL = "optimizer.lr=1e-30"


def without_other_layers(model, count, layers):
    for module in model.base_model.modules():
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ModuleList) and len(child) == count:
                setattr(module, name, torch.nn.ModuleList(child[layer] for layer in layers))
        if hasattr(module, "n_layers"):
            module.n_layers = len(layers)
    if kinds := getattr(model.config, "layer_types", None):
        model.config.layer_types = [kinds[layer] for layer in layers]
    return model


def built(folder, layers):
    source = open_source(folder, ModelConfig(init_from=str(folder), keep_layers=layers))
    return source.build(transformers.AutoModelForMaskedLM).eval()


@pytest.mark.parametrize("model_type", sorted(set(ARCHITECTURES) - REFUSED.keys()))
def test_every_type_computes_what_the_kept_layers_did(tmp_path, model_type):
    windows = {"attention_window": [4, 8, 12, 6, 8]} if model_type == "longformer" else {}
    depth = transformers.CONFIG_MAPPING[model_type].attribute_map.get("num_hidden_layers")
    source = tiny_model(model_type, **{depth or "num_hidden_layers": 5}, **windows)
    source.save_pretrained(tmp_path / "source")
    built(tmp_path / "source", [0, 2, 3]).save_pretrained(tmp_path / "smaller")
    smaller = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "smaller")
    expected = without_other_layers(source, 5, [0, 2, 3])(input_ids=IDS).logits
    assert smaller.config.num_hidden_layers == 3
    torch.testing.assert_close(smaller(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_contact_head_keeps_the_inputs_of_the_kept_layers(tmp_path):
    (source := tiny_model("esm", num_hidden_layers=3)).save_pretrained(tmp_path)
    weights = (m.esm.contact_head.regression.weight for m in (built(tmp_path, [0, 2]), source))
    assert next(weights).equal(next(weights)[:, [0, 1, 4, 5]])


@pytest.mark.parametrize(
    ("count", "wanted", "layers"),
    [(12, 6, [0, 2, 4, 7, 9, 11]), (6, 3, [0, 2, 5]), (6, 1, [0]), (2, 2, [0, 1]), (3, [1], [1])],
)
def test_a_count_is_spread_evenly(tmp_path, count, wanted, layers):
    stored = tensors_in(publish(tmp_path, vocabulary=None, num_hidden_layers=count))
    for layer, old in zip(built(tmp_path, wanted).bert.encoder.layer, layers, strict=True):
        assert layer.output.dense.bias.equal(stored[f"bert.encoder.layer.{old}.output.dense.bias"])


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [*REFUSED.items(), ("modernbert", "no norm"), ("deberta-v2", "convolution")],
)
def test_layers_that_cannot_go_are_refused_with_the_reason(tmp_path, model_type, reason):
    tiny_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(SettingError, match=reason):
        built(tmp_path, [1])


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ("keep_layers: 0", "model.keep_layers"),
        ("keep_layers: 3", "has 2 layers"),
        ("keep_layers: [0, 2]", "no layer 2"),
        ("keep_layers: [-1]", "model.keep_layers"),
        ("keep_layers: []", "at least one"),
        ("keep_layers: [0, 0]", "each once"),
        ("keep_layers: [1, 0]", "rising order"),
        ("keep_layers: 1, config: {num_hidden_layers: 2}", "model.keep_layers keeps 1"),
        ("config: {num_hidden_layers: 1}", "set model.keep_layers=1"),
    ],
)
def test_bad_requests_are_refused(workspace, overrides, fragment):
    start = starting_from(publish(workspace.root / "source"))
    assert_refused(workspace.run("train", *start, f"model={{{overrides}}}"), fragment)


@pytest.mark.parametrize("key", ["keep_layers=1", "trim_vocabulary=true"])
def test_a_new_model_has_nothing_to_drop(workspace, key):
    assert_refused(workspace.run("train", f"model.{key}"), "Set model.init_from")


def test_a_run_resumes_and_a_named_model_is_scored_whole(workspace):
    source = publish(workspace.root / "source", num_hidden_layers=4)
    whole = [*starting_from(source), workspace.with_eval]
    options = [*whole, "model.keep_layers=[1,3]"]
    workspace.train("out", *options, "train.steps=1")
    export = workspace.train("out", *options) / "export"
    direct = workspace.train("direct", *options) / "export"
    torch.testing.assert_close(tensors_in(export), tensors_in(direct))

    def loss(*words):
        return json.loads(workspace.run("evaluate", *words).stdout)["eval/loss"]

    assert loss(*options, export) == loss(*options)
    assert loss(*options, source) == loss(*whole, source)
    at_step_0 = read_metrics(workspace.root / "direct")[0]["eval/loss"]
    assert loss(*options, f"output_dir={workspace.root / 'none'}") == pytest.approx(at_step_0)


def test_generator_starts_from_the_first_kept_layers(workspace):
    source = publish(workspace.root / "source", num_hidden_layers=4)
    options = [*starting_from(source), "model.keep_layers=[1,3]", "objective.name=rtd", STILL]
    generator = workspace.train("out", *options) / "export/generator"
    name = "bert.encoder.layer.{}.output.dense.weight"
    assert fields_in(generator)["num_hidden_layers"] == 1
    assert tensors_in(generator)[name.format(0)].equal(tensors_in(source)[name.format(1)])


def test_embedding_model_keeps_its_modules(workspace):
    source = publish_dense_model(workspace.root / "source")
    options = [*starting_from(source), *CONTRASTIVE, "data.max_length=20", STILL]
    export = workspace.train("out", *options, "model.keep_layers=1") / "export"
    assert fields_in(export)["num_hidden_layers"] == 1
    torch.testing.assert_close(tensors_in(export / "2_Dense"), tensors_in(source / "2_Dense"))


def test_finetune_cuts_the_start_and_not_a_named_model(workspace):
    source, files = publish(workspace.root / "source"), {}
    for seed, part in enumerate(["train", "test"]):
        rows = "".join(f"{text},{n % 2}\n" for n, text in enumerate(made_up_lines(12, seed)))
        files[part] = str(workspace.write(f"{part}.csv", f"text,label\n{rows}"))
    options = [*starting_from(source), "model.keep_layers=1"]
    options += [f"probes.task={json.dumps({'kind': 'classification', 'max_length': 32, **files})}"]
    options += ["finetune={rates: [1e-4], seeds: 1, max_steps: 1}"]
    for words, count in ([], 1), (["--model", source], 2):
        result = workspace.run("finetune", *options, *words)
        folder = workspace.root / json.loads(result.stdout)["finetune/task/folder"]
        assert fields_in(folder)["num_hidden_layers"] == count
