"""Where model types differ: heads, positions, config fields, and the reasons to refuse one."""

from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForMaskedLM
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from pretrain.config.model import ModelConfig
from pretrain.config.registry import ARCHITECTURES, REFUSED_ARCHITECTURES
from pretrain.errors import SettingError
from pretrain.models.encoder import EncoderOptions, attach_encoder, encoder_of
from pretrain.models.source import open_source
from pretrain.objectives.base import Batch
from pretrain.objectives.masked import masked_pass
from pretrain.optim.parameter_groups import hidden_matrices, weight_decay_groups
from support.model_tables import with_current_tables
from support.model_types import tiny_model
from support.published import edit_config, fields_in, tensors_in, warnings_of, write_tensors
from support.workspace import CONTRASTIVE, assert_refused, read_metrics

TEXT = torch.arange(5, 18)[None]
FAST = ("bert", "camembert", "data2vec-text", "electra", "ernie", "modernbert", "roberta")
FAST += ("distilbert", "esm", "eurobert", "mpnet")  # The small DeBERTa has a convolution.


def continuing(workspace, model_type, **fields):
    tiny_model(model_type, **fields).save_pretrained(workspace.root / "source")
    return [f"model={{config: null, init_from: {workspace.root}/source}}", "train.steps=1"]


def new_model(model_type, fields=""):
    sizes = f"model.config={{hidden_size: 16, num_hidden_layers: 1, {fields}}}"
    return [f"model={{architecture: {model_type}, config: null}}", sizes, "train.steps=1"]


def test_each_masked_language_model_is_supported_or_has_a_reason():
    assert sorted([*ARCHITECTURES, *REFUSED_ARCHITECTURES]) == sorted(
        MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )


def test_the_tables_in_the_docs_are_current():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    assert page == with_current_tables(page)
    assert all(f"| `{name}` |" in page for name in MODEL_FOR_MASKED_LM_MAPPING_NAMES)


class LogitCounter(TorchDispatchMode):
    """Records how many tokens each matrix product computes logits for."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.__name__.startswith(("mm", "addmm", "bmm")) and result.shape[-1] >= 71:
            self.counts.append(result.shape[:-1].numel())
        return result


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_packed_row_gets_transformers_loss_from_logits_at_masked_positions_only(model_type):
    model = tiny_model(model_type).double()
    positions, targets = torch.tensor([1, 6, 11]), torch.tensor([20, 30, 40])
    logits = torch.cat([model(input_ids=text).logits[0] for text in TEXT.split([6, 7], dim=1)])
    expected = torch.nn.functional.cross_entropy(logits[positions], targets, reduction="sum")

    attach_encoder(model, EncoderOptions())
    assert bool(encoder_of(model)) == (model_type in (*FAST, "xlm-roberta"))
    document_ids = torch.tensor([[1] * 6 + [2] * 7 + [0] * 3])
    inputs = {"input_ids": torch.nn.functional.pad(TEXT, (0, 3)), "document_ids": document_ids}
    batch = Batch(inputs, {}, {"masked_positions": positions, "masked_ids": targets})
    with LogitCounter() as counter:
        loss = masked_pass(model, batch).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert counter.counts == [3]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_more_positions_keep_the_outputs_or_are_refused(tmp_path, model_type):
    reference = tiny_model(model_type, max_position_embeddings=16)
    reference.save_pretrained(tmp_path)
    longer = ModelConfig(config={"max_position_embeddings": 40})
    if model_type in ("bart", "ibert", "mbart", "mvp", "roformer"):
        with pytest.raises(SettingError, match="positions, in a form that cannot grow"):
            open_source(tmp_path, longer)
        return
    model = open_source(tmp_path, longer).build(AutoModelForMaskedLM)
    torch.testing.assert_close(
        model.eval()(input_ids=TEXT).logits, reference(input_ids=TEXT).logits
    )
    assert model(input_ids=torch.arange(5, 42)[None]).logits.isfinite().all()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_norms_and_biases_do_not_decay_and_muon_takes_the_layers_matrices(model_type):
    model = tiny_model(model_type)
    decayed = set(weight_decay_groups(model, 0.1)[0]["params"])
    hidden = hidden_matrices(model)
    for module_name, module in model.named_modules():
        is_in_layer = any(part.isdecimal() for part in module_name.split("."))
        for name, parameter in module.named_parameters(recurse=False):
            if "bias" in name or "Norm" in type(module).__name__:
                assert parameter not in decayed
            is_matrix = name == "weight" and "Linear" in type(module).__name__
            assert (parameter in hidden) == (is_in_layer and is_matrix), module_name


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        *((name, {}) for name in ("convbert", "fnet", "funnel", "nystromformer", "yoso")),
        ("mobilebert", {"trigram_input": True}),
    ],
)
def test_the_types_refused_for_it_do_read_the_padding(model_type, fields):
    model, padded = tiny_model(model_type, **fields), torch.nn.functional.pad(TEXT, (0, 6))
    logits = model(input_ids=padded, attention_mask=(padded > 0).long()).logits[:, : TEXT.shape[1]]
    assert (logits - model(input_ids=TEXT).logits).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("model_type", "fields", "fragment"),
    [
        ("ibert", "quant_mode: true", "learn its own value ranges. Remove this key."),
        ("xlm", "causal: true", "sees only the tokens before it"),
        ("big_bird", "attention_type: block_sparse", "depend on the padded length"),
        ("distilbert", "n_layers: 0", "model.config.n_layers: expected a whole number above 0"),
        ("distilbert", "activation: gleu", "expected one of gelu"),
        ("deberta-v2", "share_att_key: 3", "expected a value of the type bool"),
        ("eurobert", "rope_parameters: {rope_theta: 0}", "rope_theta: expected a number above 0"),
        ("xmod", "default_language: fr_XX", "Set this key to one of: en_XX."),
        ("squeezebert", "q_groups: 3", "model.config: "),
    ],
)
def test_fields_that_cannot_work_are_refused(workspace, model_type, fields, fragment):
    assert_refused(workspace.run("train", *new_model(model_type, fields)), fragment)


def test_muon_is_refused_for_layers_of_convolutions(workspace):
    result = workspace.run("train", *new_model("squeezebert"), "optimizer.name=muon")
    assert_refused(result, "optimizer.name", "made of convolutions")


def test_berts_names_and_the_types_own_can_be_mixed(workspace):
    options = new_model("distilbert", "n_heads: 4, intermediate_size: 20, hidden_dropout_prob: 0")
    fields = fields_in(workspace.train("out", *options) / "export")
    names = ("dim", "n_layers", "n_heads", "hidden_dim", "dropout")
    assert [fields[name] for name in names] == [16, 1, 4, 20, 0]


def test_a_size_under_the_types_own_name_must_fit_the_weights(workspace):
    result = workspace.run("train", *continuing(workspace, "distilbert"), "model.config.dim=32")
    assert_refused(result, "model.config.dim: it is 32, but the weights")


def test_a_size_that_the_type_derives_gets_a_note(workspace):
    result = workspace.run("train", *new_model("xlm", "intermediate_size: 20"))
    assert "intermediate_size is ignored" in result.stdout


def test_a_phase_changes_the_rotations_of_a_type_with_one_kind_of_layer(workspace):
    phase = "phases=[{start_step: 2, model: {config: {rope_parameters: {rope_theta: 3}}}}]"
    options = [*continuing(workspace, "eurobert"), "train.steps=2"]
    changed = workspace.train("changed", *options, phase) / "export"
    assert fields_in(changed)["rope_parameters"]["rope_theta"] == 3
    name, same = "lm_head.weight", workspace.train("same", *options) / "export"
    assert not torch.equal(tensors_in(changed)[name], tensors_in(same)[name])


def test_a_phase_that_outgrows_sinusoids_is_refused(workspace):
    options = continuing(workspace, "distilbert", sinusoidal_pos_embds=True)
    phase = "phases=[{start_step: 2, data: {max_length: 100}}]"
    result = workspace.run("train", *options, "train.steps=2", phase)
    assert_refused(result, "phases.0.data.max_length", "has 64 positions")


@pytest.mark.parametrize("model_type", ["deberta", "xmod"])
def test_types_whose_layers_fail_under_autocast_train_in_bf16(workspace, model_type):
    options = continuing(workspace, model_type)
    [exact] = read_metrics(workspace.train("fp32", *options))
    [rounded] = read_metrics(workspace.train("bf16", *options, "execution.precision=bf16"))
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.02)


def test_sparse_big_bird_continues_only_if_the_user_asks_for_full_attention(workspace):
    options = continuing(workspace, "big_bird", attention_type="block_sparse")
    full = "model.config.attention_type=original_full"
    assert_refused(workspace.run("train", *options), full)
    workspace.train("out", *options, full)
    assert fields_in(workspace.root / "out/export")["attention_type"] == "original_full"


def test_deberta_v3_as_published_trains_its_own_head(workspace):
    options, source = continuing(workspace, "deberta-v2"), workspace.root / "source"
    edit_config(source, without=["legacy", "architectures"], pos_att_type="p2c|c2p")
    unused = {
        "mask_predictions.classifier.weight": torch.rand(1, 16),
        "deberta.embeddings.position_embeddings.weight": torch.rand(64, 16),
    }
    write_tensors(source, (published := tensors_in(source)) | unused)
    result = workspace.run("train", *options, "optimizer.lr=1e-4")
    assert warnings_of(result) == []
    assert "newly initialized" not in result.stdout
    exported = tensors_in(workspace.root / "out/export")
    torch.testing.assert_close(exported, published, atol=1e-4, rtol=0)
    name = "lm_predictions.lm_head.dense.weight"
    assert not torch.equal(exported[name], published[name])
    config = transformers.AutoConfig.from_pretrained(workspace.root / "out/export")
    assert (config.legacy, config.norm_rel_ebd, config.conv_act) == (False, "layer_norm", "gelu")


@pytest.mark.parametrize("objective", [[], CONTRASTIVE])
def test_esm_keeps_its_contact_head_under_weight_decay(workspace, objective):
    options = [*continuing(workspace, "esm"), "optimizer={name: adamw, weight_decay: 0.5}"]
    exported = tensors_in(workspace.train("out", *options, *objective) / "export")
    published, name = tensors_in(workspace.root / "source"), "esm.contact_head.regression.weight"
    assert torch.equal(exported[name.removeprefix("esm." * bool(objective))], published[name])


@pytest.mark.parametrize("model_type", ["gte", "jina_embeddings_v3", "nomic_bert", "ultrabert"])
def test_types_that_rename_their_tensors_keep_their_encoder_through_contrastive(
    workspace, model_type
):
    options = [*continuing(workspace, model_type), *CONTRASTIVE]
    export = workspace.train("out", *options, "optimizer.lr=1e-9") / "export"
    models = transformers.AutoModel.from_pretrained(export), tiny_model(model_type).base_model
    torch.testing.assert_close(*(model(input_ids=TEXT).last_hidden_state for model in models))


def test_text_is_dropped_from_the_settings_of_single_layers(workspace):
    options = continuing(workspace, "neomme")
    settings = {"1": {"attn_implementation": "nobody/attention-kernel"}}
    edit_config(workspace.root / "source", per_layer_config=settings)
    export = workspace.train("out", *options, "model.accept_differences=true") / "export"
    assert "nobody" not in (export / "config.json").read_text()
