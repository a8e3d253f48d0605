"""What an objective can do with its source: load a second model, and add a module to the first."""

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM

from pretrain.config.model import ModelConfig
from pretrain.errors import SettingError
from pretrain.models.export import export_tensors
from pretrain.models.source import open_source
from support.published import edit_config, publish, tensors_in

TEXT = torch.arange(5, 18)[None]


@pytest.fixture
def source(tmp_path):
    model = ModelConfig(config={"hidden_dropout_prob": 0.3})
    return open_source(publish(tmp_path / "student", "BertModel"), model, torch.float64)


def test_a_second_model_has_its_saved_config_and_the_dtype_of_the_run(tmp_path, source):
    folder = publish(tmp_path / "teacher", "RobertaForMaskedLM", hidden_size=8)
    teacher = source.load(str(folder), "objective.teacher").build(AutoModelForMaskedLM)
    expected = AutoModelForMaskedLM.from_pretrained(folder, dtype=torch.float64)
    assert teacher.config.hidden_dropout_prob == expected.config.hidden_dropout_prob
    torch.testing.assert_close(teacher.eval()(TEXT).logits, expected(TEXT).logits)


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        (None, "lacks config.json or weights"),
        ({"model_type": "fnet"}, "cannot be trained exactly"),
        ({"model_type": "mobilebert"}, "with trigram_input true"),
        ({"model_type": "xmod", "languages": ["a", "b"]}, "has no default_language"),
        ({"model_type": "bag", "auto_map": {"AutoModel": "bag.Bag"}}, "needs custom code"),
        ({"num_attention_heads": 3}, "heads"),
    ],
)
def test_a_second_model_is_refused_by_the_key_that_names_it(tmp_path, source, fields, fragment):
    folder = publish(tmp_path / "teacher")
    if fields:
        edit_config(folder, **fields)
    else:
        (folder / "model.safetensors").unlink()
    with pytest.raises(SettingError, match=fragment) as refusal:
        source.load(str(folder), "objective.teacher")
    assert refusal.value.key == "objective.teacher"
    assert "model.trust_code_from" not in refusal.value.problem


def test_a_module_that_is_added_to_a_bare_encoder_is_exported_beside_it(source):
    network = source.build(AutoModel)
    assert export_tensors(network, network.state_dict()).keys() == tensors_in(source.folder).keys()
    network.projection = torch.nn.Linear(16, 4, bias=False)
    expected = {"projection.weight", *(f"bert.{name}" for name in tensors_in(source.folder))}
    assert export_tensors(network, network.state_dict()).keys() == expected
