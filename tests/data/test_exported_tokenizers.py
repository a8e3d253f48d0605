"""The tokenizer in an export, as transformers loads it."""

import json
import shutil

import pytest
from transformers import AutoModel, AutoTokenizer, pipeline

from pretrain.data.sampler.order import evaluation_draws
from pretrain.training.inputs import load_inputs
from support.custom_tokenizers import CUSTOM_TOKENIZERS, LINES, tokenizer_setting
from support.launching import TESTS
from support.workspace import ELECTRA, MODERNBERT, run_command

KINDS = ["wordpiece", "bpe", "unigram", "vocab.txt", *CUSTOM_TOKENIZERS]
ROBERTA = "model.architecture=roberta"


def settings_of(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())


def inputs_of(rows):
    """Each row's model inputs, with its padding."""
    names = ["input_ids", "attention_mask", "token_type_ids"]
    arrays = {name: array for name in names if (array := getattr(rows, name)) is not None}
    return [
        {n: array[row].tolist() for n, array in arrays.items()} for row in range(len(rows.keys))
    ]


@pytest.mark.parametrize("segments", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_exported_tokenizer_returns_the_inputs_that_training_used(workspace, kind, segments):
    workspace.write("train.txt", "\n".join(LINES))
    document = [
        "ba kilo des fu",
        "mi nos <phone> ta" if kind == "added special tokens" else "mi nos ta",
    ]
    workspace.write("eval.txt", "\n".join(document))
    options = [tokenizer_setting(workspace, kind), f"data.segments={segments}", "train.steps=1"]
    export = workspace.train("out", *options) / "export"
    exported = AutoTokenizer.from_pretrained(export)

    for layout in ("lines", "documents", "blocks"):
        config = workspace.config(*options, workspace.with_eval, f"data.layout={layout}")
        examples = load_inputs(config).examples("eval")
        trained = inputs_of(examples.rows(evaluation_draws(0, len(examples), None)))
        texts = document if layout == "lines" else [" ".join(document)]
        for text, row in zip(texts, trained, strict=True):
            # Training cuts a pair at a random space, so every such cut is tried.
            pairs = [(text[:n], text[n:]) for n in range(len(text)) if text[n] == " "]
            padding = {"padding": "max_length", "max_length": len(row["input_ids"])}
            given = [exported(*t, **padding) for t in (pairs if segments == 2 else [(text,)])]
            assert row in [{name: inputs.get(name) for name in row} for inputs in given]
            if segments == 1:  # Without token types, the model takes them to be zero.
                assert not any(given[0].get("token_type_ids", []))

    # transformers 4.57 has no other classes in common with 5, and fails on the list that 5 saves.
    settings = settings_of(export)
    portable = ["PreTrainedTokenizerFast", "BertTokenizer", "RobertaTokenizer"]
    assert settings["tokenizer_class"] in portable
    assert "extra_special_tokens" not in settings
    assert settings.get("add_prefix_space", False) == (
        kind in ("bpe", "unigram", "unlike training", "sentencepiece")
    )
    assert settings["model_max_length"] == 256


@pytest.mark.parametrize("kind", KINDS)
def test_a_typed_mask_replaces_a_word_as_it_does_in_training(workspace, kind):
    workspace.write("train.txt", "\n".join(LINES))
    export = workspace.train("out", tokenizer_setting(workspace, kind), "train.steps=1") / "export"
    exported = AutoTokenizer.from_pretrained(export)
    # To SentencePiece's normalizer, whatever follows a mask is a new word.
    for ending in [" fu."] if kind == "sentencepiece" else [" fu.", "."]:
        whole = exported(f"ba de{ending}")["input_ids"]
        start, end = (len(exported(text)["input_ids"]) - 1 for text in ("ba", "ba de"))
        typed = exported(f"ba {exported.mask_token}{ending}")["input_ids"]
        assert typed == [*whole[:start], exported.mask_token_id, *whole[end:]]


@pytest.mark.slow
def test_the_fill_mask_gets_every_memorized_word(workspace):
    lines = ["old owls hunt mice.", "two cats chase birds.", "some bees visit flowers."]
    workspace.write("train.txt", "\n".join(lines * 8))
    options = [
        "tokenizer={train: {vocab_size: 400}, min_count: 1}",
        "model.config={hidden_size: 32, num_hidden_layers: 1, initializer_range: 0.05}",
        "optimizer={name: adamw, lr: 0.01}",
        "train={steps: 120, batch_size: 24}",
        "execution={micro_batch_size: 24, log_every: 120}",
    ]
    fill = pipeline("fill-mask", str(workspace.train("out", *options) / "export"), device="cpu")
    for line in lines:
        for word in line.removesuffix(".").split():
            assert fill(line.replace(word, "[MASK]"))[0]["token_str"] == f" {word}"


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("bpe", [ROBERTA], 255),  # RoBERTa's positions begin after the padding id.
        ("roberta", [ROBERTA, "model.config.type_vocab_size=1"], 254),
        ("wordpiece", ELECTRA, 256),
        ("vocab.txt", [*MODERNBERT, "model.config.max_position_embeddings=100"], 100),
        ("vocab.txt", ["model.config.type_vocab_size=1"], 256),
    ],
)
def test_a_truncated_pair_fills_the_model_exactly(workspace, kind, options, expected):
    out = workspace.train("out", tokenizer_setting(workspace, kind), *options, "train.steps=1")
    folders = [path.parent for path in (out / "export").rglob("model.safetensors")]
    assert len(folders) == 1 + (options == ELECTRA)
    for folder in folders:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer("ba " * 300, "de " * 300, truncation=True, return_tensors="pt")
        assert AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.shape[1] == expected


def test_the_length_limit_grows_with_the_positions(workspace):
    first = workspace.train("first", "model.config.max_position_embeddings=50") / "export"
    options = [f"model={{init_from: {first}, config: null}}", "tokenizer=null"]
    second = workspace.train("second", *options, "model.config.max_position_embeddings=90")
    assert [settings_of(f)["model_max_length"] for f in (first, second / "export")] == [50, 90]


def test_roberta_keeps_its_pair_format_unless_training_had_pairs(workspace):
    export = workspace.train("out", tokenizer_setting(workspace, "roberta")) / "export"
    exported = AutoTokenizer.from_pretrained(export, add_prefix_space=True)
    assert exported.decode(exported("ba", "de")["input_ids"]) == "<s> ba</s></s> de</s>"


@pytest.mark.parametrize("kind", ["bpe", "unlike training", "added special tokens"])
def test_a_resume_from_the_exported_tokenizer_tokenizes_nothing_again(workspace, kind):
    setting = tokenizer_setting(workspace, kind)
    workspace.train("out", setting)
    result = workspace.run("train", setting, "train.steps=3")
    assert "Resuming from" in result.stdout
    assert "Tokenizing" not in result.stdout


def test_the_export_of_a_stored_run_of_format_1_states_its_length_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/format-1", tmp_path / "copy"))
    assert run_command("export", "out", "exported").status == 0
    assert run_command("train", "run.yaml").status == 0
    for name in ("exported", "exported/generator", "out/export", "out/export/generator"):
        folder = tmp_path / "copy" / name
        positions = json.loads((folder / "config.json").read_text())["max_position_embeddings"]
        assert AutoTokenizer.from_pretrained(folder).model_max_length == positions
