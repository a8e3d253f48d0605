"""Starting from someone's weights: each tensor is used as it was trained, or a warning names it."""

import json
import shutil

import pytest
import torch
import transformers

from support.published import (
    edit_config,
    fields_in,
    publish,
    starting_from,
    tensors_in,
    warnings_of,
    write_tensors,
)
from support.workspace import SPECIALS, VOCABULARY, assert_refused

CONTRASTIVE = ["objective.name=contrastive", "train.batch_size=4"]
FROZEN = ["optimizer.lr=0", "train.steps=1"]
INPUT_IDS = torch.arange(5, 45)[None]


@pytest.fixture
def source(workspace):
    return workspace.root / "source"


@pytest.fixture
def export(workspace):
    return workspace.root / "out/export"


@pytest.fixture
def start(workspace, source):
    """Takes one step that moves no weight, and returns the warnings."""
    return lambda *overrides: warnings_of(
        workspace.run("train", *starting_from(source), *FROZEN, *overrides)
    )


def transformers_logits(folder, **fields):
    return transformers.AutoModelForMaskedLM.from_pretrained(folder, **fields)(INPUT_IDS).logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def publish_pair(folder, shares_embeddings=False, **generator_fields):
    publish(folder, "ElectraForPreTraining", embedding_size=8)
    generator = folder / "generator"
    publish(generator, "ElectraForMaskedLM", seed=1, embedding_size=8, **generator_fields)
    if shares_embeddings:
        shared = {n: t for n, t in tensors_in(folder).items() if ".embeddings." in n}
        write_tensors(generator, tensors_in(generator) | shared)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "Electra", "ModernBert"])
def test_model_that_fits_is_used_whole_and_draws_no_warning(
    workspace, source, export, start, family
):
    publish(source, f"{family}ForMaskedLM")
    free = "model.config={initializer_range: 0.1, num_hidden_layers: 2, tie_word_embeddings: true}"
    assert start(free, f"tokenizer.source={workspace.root}/vocab.txt") == []
    assert_same(tensors_in(export), tensors_in(source))


@pytest.mark.parametrize("tokenizer", ["train.vocab_size=60", "source={root}/vocab.txt"])
def test_vocabulary_that_cannot_be_compared_draws_a_warning(workspace, source, start, tokenizer):
    publish(source, vocabulary=None)
    [warning] = start("tokenizer." + tokenizer.format(root=workspace.root))
    assert "word embeddings of model.init_from lose their meaning" in warning


def test_embeddings_given_to_other_tokens_are_counted_except_placeholders(workspace, source, start):
    publish(source, vocabulary=[*SPECIALS, "[unused0]", "ox", "yak", *VOCABULARY[8:]])
    [warning] = start(f"tokenizer.source={workspace.root}/vocab.txt")
    assert "gives 2 of the trained word embeddings" in warning
    assert f"id 6 is 'ox' in {source}, and is now 'be'" in warning


@pytest.mark.parametrize(
    ("class_name", "field", "value"),
    [
        ("BertForMaskedLM", "hidden_act", "relu"),
        ("BertForMaskedLM", "layer_norm_eps", 0.1),
        ("ModernBertForMaskedLM", "local_attention", 4),
        ("ModernBertForMaskedLM", "layer_types", "[full_attention, full_attention]"),
    ],
)
def test_setting_that_changes_what_the_weights_compute_is_named(
    source, start, class_name, field, value
):
    publish(source, class_name)
    [warning] = start(f"model.config.{field}={value}")
    assert f"model.config.{field} is" in warning
    assert f"were trained with {json.dumps(fields_in(source)[field])}" in warning


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_attention_heads", "type_vocab_size"])
def test_other_size_is_refused(workspace, source, field):
    result = workspace.run("train", *starting_from(publish(source)), f"model.config.{field}=1")
    assert_refused(result, f"model.config.{field}", "have 2")


def test_tensor_of_another_shape_is_refused_by_name(workspace, source):
    edit_config(publish(source), type_vocab_size=3)
    result = workspace.run("train", *starting_from(source))
    assert_refused(result, "token_type_embeddings.weight has the shape [2, 16]", "needs [3, 16]")


@pytest.mark.parametrize(
    ("class_name", "objective"), [("BertForMaskedLM", []), ("BertModel", CONTRASTIVE)]
)
def test_layers_that_the_config_leaves_out_are_named(source, export, start, class_name, objective):
    edit_config(publish(source, class_name), num_hidden_layers=1)
    [warning] = start(*objective)
    assert all((name in warning) == ("layer.1." in name) for name in tensors_in(source))
    assert_same(tensors_in(export), tensors_in(source))


def test_relative_positions_of_transformers_4_are_named(source, export, start):
    name = "bert.encoder.layer.0.attention.self.distance_embedding.weight"
    write_tensors(publish(source), tensors_in(source) | {name: torch.ones(127, 8)})
    edit_config(source, position_embedding_type="relative_key")
    about_field, about_tensor = start()
    assert "position_embedding_type" in about_field
    assert name in about_tensor
    assert "position_embedding_type" not in fields_in(export)


@pytest.mark.parametrize("positions", [64, 80])
def test_untied_output_layer_is_never_tied(workspace, source, export, start, positions):
    publish(source, tie_word_embeddings=False)
    tied = f"model.config={{tie_word_embeddings: true, max_position_embeddings: {positions}}}"
    warnings = "\n".join(start(tied))
    assert "cls.predictions.decoder.weight, that differs from its embeddings" in warnings
    assert ("64 rows in bert.embeddings.position_embeddings" in warnings) == (positions == 80)
    assert start(tied, "train.steps=2") == []
    assert fields_in(export)["tie_word_embeddings"] is False
    assert_same(transformers_logits(export), transformers_logits(source))


def test_untied_bias_as_transformers_4_saved_it_is_used(source, export, start):
    publish(source, "RobertaForMaskedLM", tie_word_embeddings=False)
    expected, tensors = transformers_logits(source), tensors_in(source)
    tensors["lm_head.bias"] = tensors.pop("lm_head.decoder.bias")
    write_tensors(source, tensors)
    assert start() == []
    assert_same(transformers_logits(export), expected)


def test_tying_names_the_generator_tensors_that_it_replaces(source, start):
    publish_pair(source)
    [warning] = start("objective.name=rtd")
    names = tensors_in(source / "generator")
    assert all((name in warning) == (".embeddings." in name) for name in names)
    assert "objective.embeddings" in warning


@pytest.mark.parametrize("embeddings", ["tied", "untied", "disentangled"])
def test_pair_that_fits_its_kind_of_embeddings_is_kept(source, export, start, embeddings):
    publish_pair(source, shares_embeddings=embeddings == "tied")
    assert start("objective.name=rtd", f"objective.embeddings={embeddings}") == []
    for network in ("", "generator"):
        torch.testing.assert_close(tensors_in(export / network), tensors_in(source / network))


def test_shortened_generator_table_is_named(source, start):
    publish_pair(source, max_position_embeddings=100)
    [warning] = start("objective={name: rtd, embeddings: untied}")
    assert "100 rows in electra.embeddings.position_embeddings.weight" in warning
    assert "The others are dropped" in warning


def test_generator_from_elsewhere_is_compared(workspace, source, start):
    publish_pair(source)
    swapped = [*SPECIALS, *reversed(VOCABULARY[5:])]
    other = publish(workspace.root / "other", "ElectraForMaskedLM", swapped, embedding_size=8)
    vocabulary, unused = start(
        f"objective={{name: rtd, embeddings: untied, generator_init_from: {other}}}"
    )
    assert "66 of the trained word embeddings of objective.generator_init_from" in vocabulary
    assert f"{source}/generator are not used" in unused


def test_other_objective_names_the_head_and_the_generator_that_it_leaves(source, start):
    publish_pair(source)
    missing, head, generator = start()
    assert "newly initialized: generator_lm_head.bias" in missing
    assert "discriminator_predictions.dense.weight" in head
    assert f"{source}/generator are not used" in generator


def test_parts_of_an_embedding_model_that_are_left_behind_are_named(workspace, source, start):
    publish(source)
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listed = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules.items()]
    workspace.write("source/modules.json", json.dumps(listed))
    workspace.write("source/1_Pooling/config.json", '{"pooling_mode_cls_token": true}')
    workspace.write("source/adapter_config.json", "{}")
    adapter, modules = start()
    assert "adapter" in adapter
    assert "not used or exported: 1_Pooling, 2_Dense." in modules


@pytest.mark.parametrize(
    ("class_name", "objective", "untrained"),
    [
        ("BertForPreTraining", [], ("pooler", "seq_relationship")),
        ("RobertaModel", [], ("pooler",)),
        ("BertForPreTraining", CONTRASTIVE, ("pooler", "cls.")),
        ("ModernBertForSequenceClassification", [], ("classifier",)),
    ],
)
def test_untrained_tensors_reach_the_export_after_the_source_is_gone(
    workspace, source, export, class_name, objective, untrained
):
    model_class = getattr(transformers, class_name)
    before = model_class.from_pretrained(publish(source, class_name)).state_dict()
    before = {name: tensor.clone() for name, tensor in before.items()}
    options = [*starting_from(source), *objective, "optimizer={name: adamw, weight_decay: 0.5}"]
    first = workspace.run("train", *options, "train.steps=1")
    assert any("has them as they are" in warning for warning in warnings_of(first))
    shutil.rmtree(source)
    assert warnings_of(workspace.run("train", *options, "train.steps=2")) == []

    model, report = model_class.from_pretrained(export, output_loading_info=True)
    assert not report["missing_keys"]
    for name, tensor in model.state_dict().items():
        is_kept = any(part in name for part in untrained) and "decoder.weight" not in name
        if is_kept or name.endswith("embeddings.weight"):
            assert torch.equal(tensor, before[name]) == is_kept, name


def test_old_pickle_with_old_names_exports_no_stale_copy_of_the_embeddings(
    workspace, source, export
):
    model = transformers.BertForMaskedLM.from_pretrained(publish(source))
    old_names = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    torch.save(old_names, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    workspace.train("out", *starting_from(source), *CONTRASTIVE)
    after = transformers.BertForMaskedLM.from_pretrained(export)
    assert_same(
        after.cls.predictions.transform.state_dict(), model.cls.predictions.transform.state_dict()
    )
    assert after.get_output_embeddings().weight is after.get_input_embeddings().weight


def test_sharded_weights_are_loaded(source, export, start):
    expected = tensors_in(publish(source))
    model = transformers.BertForMaskedLM.from_pretrained(source)
    model.save_pretrained(source, max_shard_size="8KB")
    (source / "model.safetensors").unlink()
    assert start() == []
    assert_same(tensors_in(export), expected)


@pytest.mark.parametrize("class_name", ["BertForMaskedLM", "RobertaForMaskedLM"])
def test_published_padding_id_is_kept_even_if_the_tokenizer_has_another(
    workspace, source, export, start, class_name
):
    publish(source, class_name, pad_token_id=1)
    assert start() == []
    assert start("train.steps=2") == []
    assert_same(transformers_logits(export), transformers_logits(source))
    overridden = workspace.run(
        "train", *starting_from(source), "model.config.pad_token_id=2", name="overridden"
    )
    assert_refused(overridden, "the tokenizer pads with 0")


def test_config_without_a_model_type_is_read_as_the_named_architecture(
    workspace, source, export, start
):
    expected = transformers_logits(publish(source))
    edit_config(source, without=["model_type", "architectures"], return_dict=False)
    assert_refused(workspace.run("train", *starting_from(source)), "Set model.architecture")
    assert start("model.architecture=bert") == []
    assert_same(transformers_logits(export), expected)


def test_old_folder_with_only_a_vocabulary_file_is_read(workspace, source, export, start):
    edit_config(publish(source, vocabulary=None), without=["model_type", "architectures"])
    shutil.copy(workspace.root / "vocab.txt", source)
    assert start("model.architecture=bert") == []
    assert transformers.AutoTokenizer.from_pretrained(export)("Ba be").input_ids == [2, 5, 6, 3]


def test_one_nested_field_changes_and_its_siblings_stay(workspace, source, export, start):
    def rotations(full_theta):
        thetas = {"full_attention": full_theta, "sliding_attention": 7.0}
        return {kind: {"rope_type": "default", "rope_theta": t} for kind, t in thetas.items()}

    publish(source, "ModernBertForMaskedLM", rope_parameters=rotations(90.0))
    key = "model.config.rope_parameters.full_attention"
    for wrong in ("rope_theta=high", "rope_type=spiral"):
        result = workspace.run("train", *starting_from(source), f"{key}.{wrong}")
        assert_refused(result, f"{key}.{wrong.partition('=')[0]}: expected")
    [warning] = start(f"{key}.rope_theta=3")
    assert "model.config.rope_parameters is" in warning
    assert start(f"{key}.rope_theta=3", "train.steps=2") == []
    assert_same(
        transformers_logits(export), transformers_logits(source, rope_parameters=rotations(3.0))
    )
    assert not torch.allclose(transformers_logits(export), transformers_logits(source))


def test_an_unused_output_layer_has_its_bias_under_both_names(source, export, start):
    """Version 5 of transformers reads the layer's own name, and version 4 the shared one."""
    publish(source, tie_word_embeddings=False)
    trained = tensors_in(source)["cls.predictions.decoder.bias"]
    start(*CONTRASTIVE)
    for name in ("cls.predictions.bias", "cls.predictions.decoder.bias"):
        assert_same(tensors_in(export)[name], trained)
