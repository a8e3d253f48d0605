"""A model's custom code runs only from the place that the user's config names."""

import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM

from support.custom_model import publish_custom_model, write_code
from support.launching import run_process
from support.published import edit_config, tensors_in
from support.workspace import CONTRASTIVE, assert_refused, read_metrics, run_command

pytestmark = pytest.mark.usefixtures("private_modules")


@pytest.fixture
def source(workspace):
    return publish_custom_model(workspace.root / "source", workspace.root / "ran")


def trusting(source):
    return [f"model={{config: null, init_from: {source}, trust_code_from: {source}}}"]


def test_without_the_setting_the_code_does_not_run(workspace, source):
    result = workspace.run("train", f"model={{config: null, init_from: {source}}}")
    assert_refused(result, "this bag model needs custom code", "model.trust_code_from")
    assert not (workspace.root / "ran").exists()


@pytest.mark.parametrize("model_type", ["bag", "bert"])
def test_the_export_has_the_code_and_computes_what_the_author_wrote(workspace, source, model_type):
    edit_config(source, model_type=model_type, attn_implementation="nobody/attention-kernel")
    export = workspace.train("out", *trusting(source)) / "export"
    tensors, text = tensors_in(export), torch.arange(5, 12)[None]
    assert not torch.equal(tensors["head.weight"], tensors_in(source)["head.weight"])
    words = tensors["encoder.words.weight"][text[0]]
    model = AutoModelForMaskedLM.from_pretrained(export, trust_remote_code=True)
    expected = torch.tanh(words + words.sum(dim=0) / 10) @ tensors["head.weight"].T
    torch.testing.assert_close(model(text, torch.ones_like(text)).logits[0], expected)


def test_contrastive_exports_the_encoder(workspace, source):
    out = workspace.train("out", *trusting(source), *CONTRASTIVE, workspace.data("pairs.jsonl"))
    _, report = AutoModel.from_pretrained(
        out / "export", trust_remote_code=True, output_loading_info=True
    )
    assert not report["missing_keys"]


def test_added_tokens_grow_the_custom_models_tables(workspace, source):
    export = workspace.train("out", *trusting(source), "tokenizer.add_tokens=[babe]") / "export"
    model = AutoModelForMaskedLM.from_pretrained(export, trust_remote_code=True)
    assert len(model.head.weight) == len(tensors_in(source)["head.weight"]) + 1


@pytest.mark.slow
def test_verify_passes_on_three_workers(workspace, source):
    arguments = workspace.arguments("verify", "out", *trusting(source), "-np", "3")
    result = run_process([sys.executable, "-m", "pretrain", *arguments])
    assert result.status == 0, result


def test_a_checkpoint_never_chooses_the_code(workspace, source):
    options, marker = (
        [*trusting(source), workspace.with_eval],
        workspace.root / "untrusted code ran",
    )
    whole = workspace.train("whole", *options)
    # An untrusted run has other code, and its checkpoint names the place that we trust.
    write_code(source, marker)
    out = workspace.train("out", *options, "train.steps=1")
    write_code(source, workspace.root / "ran")
    marker.unlink()
    for name in [name for name in sys.modules if name.endswith(".bag")]:
        del sys.modules[name]

    checkpoint = out / "checkpoints/step-00000001"
    assert str(marker) in (checkpoint / "model/bag.py").read_text()
    assert_refused(run_command("evaluate", checkpoint), "give your own config")
    assert run_command("export", checkpoint, workspace.root / "copy").status == 0
    for name in (checkpoint, out / "export"):
        assert workspace.run("evaluate", *options, str(name)).status == 0
    workspace.train("out", *options)
    assert not marker.exists()
    assert read_metrics(out)[-1] == read_metrics(whole)[-1]


@pytest.mark.parametrize(
    ("fields", "options", "fragment"),
    [
        ({"uses_mask": False}, [], "its outputs depend on the padding"),
        ({"squash": "nothing"}, [], "does not run like transformers' encoders"),
        ({"auto_map": None}, [], "names no classes in an auto_map"),
        ({"auto_map": {"AutoConfig": "a/b--other.Config"}}, [], "Set this key to a/b@COMMIT"),
        ({"auto_map": {"AutoConfig": "bag.BagConfig"}}, [], "has no AutoModelForMaskedLM"),
        ({"auto_map": {"AutoConfig": "bag.Missing"}}, [], "cannot import bag.Missing"),
        ({}, ["objective.name=rtd"], "no known head for rtd"),
        ({}, ["model.architecture=bert"], "defines the model"),
        ({}, ["model.init_from=null"], "Set model.init_from too"),
        ({}, ["model.trust_remote_code=true"], "Did you mean 'model.trust_code_from'?"),
    ],
)
def test_what_cannot_work_is_refused(workspace, source, fields, options, fragment):
    edit_config(source, **fields)
    assert_refused(workspace.run("train", *trusting(source), *options), fragment)
