"""Starting from someone's weights: the model is used as it was trained, or is refused."""

import shutil

import pytest
import torch
import transformers

from pretrain.config.loader import load_config
from support.published import (
    edit_config,
    fields_in,
    publish,
    starting_from,
    tensors_in,
    warnings_of,
    write_tensors,
)
from support.workspace import SPECIALS, VOCABULARY, assert_refused, read_weights

CONTRASTIVE = ["objective.name=contrastive", "train.batch_size=4"]
FROZEN = ["optimizer.lr=0", "train.steps=1"]
ACCEPT = "model.accept_differences=true"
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


@pytest.fixture
def refused(workspace, source):
    def check(*fragments, overrides=(), command="train"):
        assert_refused(workspace.run(command, *starting_from(source), *overrides), *fragments)

    return check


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


def test_model_without_a_tokenizer_needs_a_named_one_of_its_size(workspace, source, start, refused):
    publish(source, vocabulary=None)
    refused("holds no tokenizer", "tokenizer.source", overrides=["tokenizer.train.vocab_size=71"])
    short = workspace.write("short.txt", "\n".join(VOCABULARY[:40]))
    refused("71 word embeddings", "40 tokens", overrides=[f"tokenizer.source={short}"])
    assert start(f"tokenizer.source={workspace.root}/vocab.txt") == []


def test_only_placeholders_may_be_given_to_other_tokens(workspace, source, start, refused):
    ours = f"tokenizer.source={workspace.root}/vocab.txt"
    publish(source, vocabulary=[*SPECIALS, "[unused0]", "ox", "yak", *VOCABULARY[8:]])
    refused("gives 2 of the word embeddings", "id 6 was 'ox', and is now 'be'", overrides=[ours])
    publish(source, vocabulary=[*SPECIALS, "[unused0]", *VOCABULARY[6:]])
    assert start(ours) == []


def test_field_that_the_user_sets_is_used(source, export, start):
    publish(source)
    assert start("model.config.hidden_act=relu") == []
    assert_same(transformers_logits(export), transformers_logits(source, hidden_act="relu"))


def test_fields_of_a_recipe_do_not_change_a_trained_model():
    named, given = "model.init_from=someone/encoder", "model.config.mlp_dropout=0.1"
    assert "rope_parameters" in load_config("ettin-17m").model.config
    for overrides in ([named, given], [given, named]):
        assert load_config("ettin-17m", overrides).model.config == {"mlp_dropout": 0.1}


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
@pytest.mark.parametrize(("layers", "fragment"), [(1, "would not use"), (3, "would be random")])
def test_config_with_other_layers_than_the_weights_is_refused(
    source, refused, class_name, objective, layers, fragment
):
    edit_config(publish(source, class_name), num_hidden_layers=layers)
    refused("model.init_from", fragment, "and 15 more", ACCEPT, overrides=objective)


def test_one_missing_tensor_is_refused_until_the_user_accepts_it(
    workspace, source, export, start, refused
):
    tensors = tensors_in(publish(source))
    del tensors[lost := "bert.encoder.layer.1.output.LayerNorm.weight"]
    write_tensors(source, tensors)
    refused(f"would be random: {lost}.", overrides=[workspace.with_eval], command="evaluate")
    refused(f"would be random: {lost}.")
    assert start(ACCEPT) == []
    assert_same(tensors_in(export), tensors | {lost: torch.ones(16)})


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"position_embedding_type": "relative_key"}, 'position_embedding_type "relative_key"'),
        ({"position_embedding_type": "alibi"}, 'position_embedding_type "alibi"'),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"auto_map": {"AutoModel": "other.Model"}}, "model.trust_code_from"),
    ],
)
def test_field_that_transformers_would_ignore_is_refused(source, refused, fields, fragment):
    edit_config(publish(source), **fields)
    refused("model.init_from", fragment, ACCEPT)


def test_adapter_and_quantized_weights_are_refused(workspace, source, refused):
    tensors, name = tensors_in(publish(source)), "bert.encoder.layer.0.output.dense.weight"
    write_tensors(source, tensors | {name: (100 * tensors[name]).to(torch.int8)})
    refused("are quantized")
    workspace.write("source/adapter_config.json", "{}")
    refused("the adapter in", "merge_and_unload")


def test_leftovers_in_published_files_are_no_reason_to_refuse(source, export, start):
    tensors = tensors_in(publish(source, "ElectraForMaskedLM", embedding_size=16))
    leftovers = {
        "electra.embeddings.position_ids": torch.arange(64)[None],
        "electra.embeddings_project.weight": torch.ones(16, 16),
    }
    write_tensors(source, tensors | leftovers)
    edit_config(source, position_embedding_type="absolute")
    assert start() == []
    assert_same(tensors_in(export), tensors)


def test_new_head_can_be_trained_but_not_evaluated(workspace, source, start, refused):
    publish(source, "BertForSequenceClassification")
    refused("lacks cls.predictions.", overrides=[workspace.with_eval], command="evaluate")
    assert start() == []


@pytest.mark.parametrize("positions", [64, 80])
def test_untied_output_layer_is_never_tied(workspace, source, export, start, positions):
    publish(source, tie_word_embeddings=False)
    tied = f"model.config={{tie_word_embeddings: true, max_position_embeddings: {positions}}}"
    assert start(tied) == []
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


@pytest.mark.parametrize(("shares", "expected"), [(True, "tied"), (False, "untied")])
def test_default_embeddings_are_those_of_the_source(workspace, source, start, shares, expected):
    publish_pair(source, shares_embeddings=shares)
    assert start("objective.name=rtd") == []
    assert f"embeddings: {expected}" in (workspace.root / "out/config.yaml").read_text()
    assert_same(read_weights(workspace.root / "out/export"), read_weights(source))


def test_trained_generator_keeps_its_embeddings_beside_a_new_discriminator(workspace, source):
    publish(source, "ElectraForMaskedLM", embedding_size=8, max_position_embeddings=256)
    options = [f"objective={{name: rtd, generator_init_from: {source}}}", *FROZEN]
    out = workspace.train("out", *options, "model.config.embedding_size=8")
    assert_same(tensors_in(out / "export/generator"), tensors_in(source))


@pytest.mark.parametrize("embeddings", ["tied", "untied", "disentangled"])
def test_pair_that_fits_its_kind_of_embeddings_is_kept(source, export, start, embeddings):
    publish_pair(source, shares_embeddings=embeddings == "tied")
    assert start("objective.name=rtd", f"objective.embeddings={embeddings}") == []
    for network in ("", "generator"):
        torch.testing.assert_close(tensors_in(export / network), tensors_in(source / network))


def test_generator_with_other_ids_is_refused(workspace, source, refused):
    publish_pair(source)
    swapped = [*SPECIALS, *reversed(VOCABULARY[5:])]
    other = publish(workspace.root / "other", "ElectraForMaskedLM", swapped, embedding_size=8)
    options = [f"objective={{name: rtd, generator_init_from: {other}}}"]
    refused("objective.generator_init_from: ", "66 of the word embeddings", overrides=options)


@pytest.mark.parametrize(
    ("class_name", "objective", "stale"),
    [
        ("BertForPreTraining", [], "cls.seq_relationship."),
        ("RobertaModel", [], "no head"),
        ("BertForPreTraining", CONTRASTIVE, "cls."),
        ("BertForPreTraining", ["objective.name=rtd"], "cls."),
        ("ModernBertForSequenceClassification", [], "classifier."),
    ],
)
def test_export_has_the_pooler_and_no_untrained_head_after_the_source_is_gone(
    workspace, source, export, class_name, objective, stale
):
    model_class = getattr(transformers, class_name)
    before = model_class.from_pretrained(publish(source, class_name)).state_dict()
    before = {name: tensor.clone() for name, tensor in before.items()}
    options = [*starting_from(source), *objective, "optimizer={name: adamw, weight_decay: 0.5}"]
    assert warnings_of(workspace.run("train", *options, "train.steps=1")) == []
    shutil.rmtree(source)
    assert warnings_of(workspace.run("train", *options, "train.steps=2")) == []

    model, report = model_class.from_pretrained(export, output_loading_info=True)
    tied = {"cls.predictions.decoder.weight"}
    assert {*report["missing_keys"]} - tied == {n for n in before if n.startswith(stale)} - tied
    for name, tensor in model.state_dict().items():
        if "pooler" in name or name.endswith("embeddings.weight"):
            assert torch.equal(tensor, before[name]) == ("pooler" in name), name


def test_old_pickle_with_old_names_is_loaded(source, export, start):
    expected = tensors_in(publish(source))
    old_names = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in transformers.BertForMaskedLM.from_pretrained(source)
        .state_dict()
        .items()
    }
    torch.save(old_names, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert start() == []
    assert_same(tensors_in(export), expected)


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
    assert start(f"{key}.rope_theta=3") == []
    assert start(f"{key}.rope_theta=3", "train.steps=2") == []
    assert_same(
        transformers_logits(export), transformers_logits(source, rope_parameters=rotations(3.0))
    )
    assert not torch.allclose(transformers_logits(export), transformers_logits(source))


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ("num_hidden_layers: 1000000", "num_hidden_layers: expected a whole number above 0 and at"),
        ("hidden_size: 1000000000000", "hidden_size: expected"),
        ("intermediate_size: 1000000000", "at most 262,144"),
        ("vocab_size: 1000000000", "at most 16,777,216"),
        ("max_position_embeddings: 1000000000", "at most 1,048,576"),
        ("hidden_size: 32768, vocab_size: 16000000, intermediate_size: 262144", "GB of memory"),
    ],
)
def test_absurd_size_is_refused_before_anything_is_built(workspace, fields, fragment):
    assert_refused(workspace.run("train", f"model.config={{{fields}}}"), "model.config", fragment)
