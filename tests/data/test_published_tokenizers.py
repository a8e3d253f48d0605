"""The tokenizers of published encoders give the ids that transformers gives."""

import random
import shutil

import pytest
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, EsmTokenizer

from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.export import ExportedTokenizer
from pretrain.data.tokenizer.loading import load_tokenizer
from support.custom_tokenizers import edit_json
from support.published_tokenizers import ESM_TOKENS, PUBLISHED, TEXTS, save_esm
from support.workspace import assert_refused, read_weights


def load(source):
    return load_tokenizer(TokenizerConfig(), str(source), "tokenizer.source", source.parent / "c")


def rows_of(tokenizer, texts):
    roles = tokenizer.vocabulary
    return [[roles.cls_id, *each.ids, roles.sep_id] for each in tokenizer.encode_batch(texts)]


@pytest.mark.parametrize("name", PUBLISHED)
def test_training_and_the_export_give_the_ids_of_the_original(tmp_path, name):
    PUBLISHED[name](folder := tmp_path / "model")
    original, tokenizer = AutoTokenizer.from_pretrained(folder), load(folder)
    expected = original(TEXTS)["input_ids"]
    assert rows_of(tokenizer, TEXTS) == expected

    ExportedTokenizer(tokenizer.transformers, 64, 1, 1).save_pretrained(
        export := tmp_path / "export"
    )
    shutil.copy(folder / "config.json", export)
    exported = AutoTokenizer.from_pretrained(export)
    assert exported(TEXTS)["input_ids"] == expected
    assert exported(*TEXTS[:2])["input_ids"] == original(*TEXTS[:2])["input_ids"]
    assert exported.get_vocab() == original.get_vocab()
    assert exported.mask_token_id == original.mask_token_id
    # A resume reads the tokenizer from these files, and so does a run that starts from the export.
    assert Tokenizer(export).encoder_digest == tokenizer.encoder_digest
    assert load(export).vocabulary_digest == tokenizer.vocabulary_digest


@pytest.mark.parametrize("name", ["esm", "esm with codons"])
def test_esm_tokenizer_agrees_with_the_python_one_on_random_text(tmp_path, name):
    PUBLISHED[name](folder := tmp_path / "model")
    rng, parts = random.Random(0), [*"ACGT" * 4, *"LMNXJ*.-acé<> \t\n", "<null_1>", "<null"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(500)]
    assert rows_of(load(folder), texts) == EsmTokenizer.from_pretrained(folder)(texts)["input_ids"]


def test_esm_keeps_its_class_in_the_export_unless_rows_have_token_types(tmp_path):
    save_esm(folder := tmp_path / "model")
    reference = load(folder).transformers
    ExportedTokenizer(reference, 64, 1, segments=1).save_pretrained(tmp_path / "one")
    assert type(AutoTokenizer.from_pretrained(tmp_path / "one")) is EsmTokenizer
    assert (tmp_path / "one/vocab.txt").read_text().split() == ESM_TOKENS
    ExportedTokenizer(reference, 64, 2, segments=2).save_pretrained(tmp_path / "two")
    pair = AutoTokenizer.from_pretrained(tmp_path / "two")("LA", "G")
    assert (pair["input_ids"], pair["token_type_ids"]) == ([0, 4, 5, 2, 6, 2], [0, 0, 0, 0, 1, 1])


def test_tokens_that_a_user_added_to_esm_keep_their_ids(tmp_path):
    save_esm(folder := tmp_path / "model")
    original = EsmTokenizer.from_pretrained(folder)
    original.add_tokens(["J", "pS"])
    original.add_special_tokens({"extra_special_tokens": ["<chain>"]})
    original.save_pretrained(folder)
    tokenizer = load(folder)
    assert rows_of(tokenizer, ["LJpSS<chain>A"]) == [[0, 4, 33, 34, 8, 35, 5, 2]]
    assert 35 in tokenizer.vocabulary.special_ids


def test_the_vocabulary_file_of_esm_can_be_named_alone(tmp_path):
    save_esm(folder := tmp_path / "model")
    assert rows_of(load(folder / "vocab.txt"), ["LAG"]) == [[0, 4, 5, 6, 2]]


def test_an_esm_tokenizer_without_a_last_token_is_refused(workspace):
    save_esm(folder := workspace.root / "model")
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    assert_refused(workspace.run("prepare", f"tokenizer.source={folder}"), folder, "no eos token")


@pytest.mark.parametrize(("name", "corpus"), [("esm", "genome.fasta"), ("eurobert", "train.txt")])
def test_a_model_without_a_separator_token_continues_and_resumes(workspace, name, corpus):
    PUBLISHED[name](folder := workspace.root / "model")
    original = AutoTokenizer.from_pretrained(folder)
    config = AutoConfig.for_model(
        name,
        vocab_size=len(original),
        pad_token_id=original.pad_token_id,
        mask_token_id=original.mask_token_id,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    options = [f"model={{init_from: {folder}, config: null}}", "tokenizer=null"]
    options += [workspace.data(corpus)]
    expected = read_weights(workspace.train("direct", *options) / "export")
    workspace.train("out", *options, "train.steps=1")
    resumed = workspace.run("train", *options)
    assert "Resuming from" in resumed.stdout
    assert "Tokenizing" not in resumed.stdout
    found = read_weights(export := workspace.root / "out/export")
    assert all(found[key].equal(tensor) for key, tensor in expected.items())
    exported = AutoTokenizer.from_pretrained(export)
    assert exported(TEXTS, padding=True)["input_ids"] == original(TEXTS, padding=True)["input_ids"]
