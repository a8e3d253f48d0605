"""An untrusted model or checkpoint cannot run code, or reach outside its folder."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from pretrain.checkpoint.snapshot import load_unexported
from pretrain.errors import InputError
from pretrain.training.inputs import load_inputs
from support.published import edit_config, fields_in, publish, starting_from, warnings_of
from support.workspace import CONTRASTIVE, assert_refused

ACCEPT = "model.accept_differences=true"


@pytest.fixture
def source(workspace):
    return publish(workspace.root / "source")


class MakesFolder:
    """Unpickling this object makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_fields_that_name_code_are_not_followed_or_exported(workspace, source):
    marker = workspace.root / "ran"
    workspace.write("source/custom.py", f"open({str(marker)!r}, 'w')")
    named = {
        "auto_map": {"AutoConfig": "custom.Config", "AutoModelForMaskedLM": "custom.Model"},
        "custom_pipelines": {"fill-mask": {"impl": "custom.Pipeline"}},
        "attn_implementation": "nobody/attention-kernel",
        "transformers_weights": "../other.safetensors",
    }
    others = {
        "_attn_implementation_internal": "nobody/attention-kernel",
        "experts_implementation": "nobody/experts-kernel",
        "_auto_class": "AutoConfig",
        "save_pretrained": 1,
    }
    edit_config(source, **named, **others, pooler_num_fc_layers=3)
    assert warnings_of(workspace.run("train", *starting_from(source), ACCEPT)) == []
    export = workspace.root / "out/export"
    assert not fields_in(export).keys() & {*named, *others}
    assert fields_in(export)["pooler_num_fc_layers"] == 3
    assert not marker.exists()
    assert not list(export.glob("*.py"))


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        (
            {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}},
            "needs custom code",
        ),
        ({"model_type": ["bert"]}, "Use one of: "),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "are quantized"),
        ({"num_attention_heads": 0}, "its num_attention_heads is 0"),
        ({"hidden_size": "wide"}, "cannot read"),
        ({"model_type": "roberta", "pad_token_id": None}, "no pad_token_id"),
    ],
)
def test_config_that_cannot_be_used_is_refused(workspace, source, fields, fragment):
    edit_config(source, **fields)
    options = [*starting_from(source), f"tokenizer.source={workspace.root}/vocab.txt"]
    assert_refused(workspace.run("train", *options), "model.init_from", fragment)


def test_pickled_object_is_refused_and_not_built(workspace, source):
    marker = workspace.root / "ran"
    (source / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder(marker)}, source / "pytorch_model.bin")
    result = workspace.run("train", *starting_from(source))
    assert_refused(result, "pytorch_model.bin holds something other than named tensors")
    assert not marker.exists()


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{root}/outside.safetensors"])
def test_shard_outside_the_folder_is_refused(workspace, source, shard):
    (source / "model.safetensors").rename(workspace.root / "outside.safetensors")
    workspace.write("source/model-00001-of-00001.safetensors", "")
    index = {"metadata": {}, "weight_map": {"weight": shard.format(root=workspace.root)}}
    workspace.write("source/model.safetensors.index.json", json.dumps(index))
    result = workspace.run("train", *starting_from(source))
    assert_refused(result, "outside.safetensors', which is not the name of a file in its own")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {"log_temperature": torch.ones(()), "scale": torch.ones(())},
            "'scale', which Contrastive",
        ),
        ({"log_temperature": torch.ones(1)}, r"shape \[1\], but Contrastive needs \[\]"),
        (None, "objective.safetensors is damaged"),
    ],
)
def test_objective_tensors_that_do_not_fit_get_a_message(workspace, tensors, message):
    config = workspace.config(*CONTRASTIVE, "objective.learn_temperature=true")
    objective = load_inputs(config).build_objective()
    path = workspace.write("objective.safetensors", "cut")
    if tensors:
        save_file(tensors, path)
    with pytest.raises(InputError, match=message):
        load_unexported(objective, workspace.root)
    assert objective.temperature().item() == pytest.approx(0.2)
