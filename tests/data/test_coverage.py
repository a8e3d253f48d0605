"""Text that the tokenizer would lose, and the text of special tokens."""

import json

import pytest
from transformers import AutoTokenizer

from pretrain.training.inputs import load_inputs
from support.custom_tokenizers import tokenizer_setting
from support.published_tokenizers import save_esm
from support.workspace import SEP, assert_refused, made_up_lines

LINES = made_up_lines(40, seed=1)


@pytest.fixture(autouse=True)
def _default_limit(workspace):
    path = workspace.root / "run.yaml"
    path.write_text(path.read_text().replace("  max_unknown_share: 1\n", ""))


def first_line(inputs):
    corpus = inputs.examples("train").corpus
    return corpus.read(*corpus.lines_of(0)[0]).tokens.tolist()


def test_unknown_text_is_counted_in_characters(workspace):
    workspace.write("train.txt", "ba " * 100 + "x" * 50)  # One token of 101 is unknown.
    for _ in range(2):  # The second time, the shard comes from the cache.
        assert_refused(workspace.run("prepare"), "20.0% of the characters", "max_unknown_share")
    assert workspace.run("prepare", "data.max_unknown_share=0.21").status == 0


def test_a_few_unknown_characters_are_accepted(workspace):
    workspace.write("train.txt", "ba " * 12 + "x")  # One token of 13, but one character of 25.
    assert workspace.run("prepare").status == 0


def test_a_stray_special_token_stays_text(workspace):
    workspace.write("train.txt", "\n".join(["ba [SEP] de", "[SEP] fu", *LINES]))
    assert SEP not in first_line(load_inputs(workspace.config()))


def test_a_special_token_in_one_line_of_each_long_record_is_refused(workspace):
    records = [{"text": "\n".join([f"{line} [SEP] de", *LINES])} for line in LINES[:5]]
    path = workspace.write("a.jsonl", "\n".join(map(json.dumps, records)))
    result = workspace.run("prepare", f"data={{train: {path}, layout: blocks}}")
    assert_refused(result, "5 of its 5 documents contain [SEP]")


@pytest.mark.parametrize("kind", ["vocab.txt", "unlike training", "roberta", "esm"])
def test_frequent_special_tokens_are_read_as_the_config_says(workspace, kind):
    if kind == "esm":
        save_esm(workspace.root / "esm")
        setting, text = f"tokenizer.source={workspace.root}/esm", "LAG<cls><cls>V<unk>A"
    else:
        setting = tokenizer_setting(workspace, kind)
        text = "ba </s>de <mask> <unk>" if kind == "roberta" else "ba [SEP]de [MASK] [UNK]"
    workspace.write("train.txt", f"{text}\n" * 6)
    assert_refused(workspace.run("prepare", setting), "6 of its 6 lines", "data.special_tokens")
    as_text = workspace.config(setting, "data={special_tokens: text, max_unknown_share: 1}")

    options = [setting, "data.special_tokens=token"]
    exported = AutoTokenizer.from_pretrained(workspace.train("out", *options) / "export")
    expected = exported.encode(text, add_special_tokens=False)
    assert first_line(load_inputs(workspace.config(*options))) == expected
    assert first_line(load_inputs(as_text)) != expected
    assert "Resuming from" in workspace.run("train", setting, "train.steps=3").stdout


def test_prepared_data_must_have_read_special_tokens_in_the_same_way(workspace):
    folder = workspace.root / "prepared"
    assert workspace.run("prepare", "--out", folder).status == 0
    result = workspace.run("train", f"data={{prepared: {folder}, special_tokens: token}}")
    assert_refused(result, "special_tokens")
