"""`tokenizer.train.algorithm: character`, on prose and on sequences."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from pretrain.data.sampler.order import evaluation_draws
from pretrain.training.inputs import load_inputs
from support.workspace import MASK, SPECIALS, UNK

CHARACTERS = "tokenizer.train.algorithm=character"
PROSE = ["The café isn't [MASK], 2 km away.", "東京 😀  हिन्दी"]


def inputs_for(workspace, content, *options, name="train.txt"):
    path = workspace.write(name, content)
    return load_inputs(workspace.config(CHARACTERS, f"data.train={path}", *options))


def tokens_of_rows(inputs):
    examples = inputs.examples("train")
    rows = examples.rows(evaluation_draws(0, len(examples), None))
    real = (ids[mask == 1] for ids, mask in zip(rows.input_ids, rows.attention_mask, strict=True))
    return [inputs.tokenizer.transformers.convert_ids_to_tokens(ids[1:-1].tolist()) for ids in real]


def test_each_character_of_prose_is_one_token(workspace):
    inputs = inputs_for(workspace, "\n".join(PROSE))
    assert tokens_of_rows(inputs) == list(map(list, PROSE))
    assert inputs.tokenizer.token_ids.keys() == {*SPECIALS, *"".join(PROSE)}


def test_lowercasing_and_stripping_accents_are_on_request(workspace):
    inputs = inputs_for(workspace, "Café À", "tokenizer={lowercase: true, strip_accents: true}")
    assert tokens_of_rows(inputs) == [list("cafe a")]


def test_the_rarest_characters_are_unknown_if_the_vocabulary_is_full(workspace):
    inputs = inputs_for(workspace, "abcdefghij " * 9 + "xyz", "tokenizer.train.vocab_size=16")
    assert inputs.tokenizer.token_ids.keys() == {*SPECIALS, *"abcdefghij "}
    assert inputs.tokenizer.encode_batch(["xyz"])[0].ids == [UNK] * 3


def test_line_breaks_can_be_kept(workspace):
    code, options = "if a:\n\tb\n", "data={keep_newlines: true, layout: documents}"
    assert tokens_of_rows(inputs_for(workspace, code, options)) == [list(code)]


def test_a_space_separates_lines_that_have_none_and_is_never_drawn(workspace):
    inputs = inputs_for(workspace, "CCO\nCc1\n", "data.layout=blocks")
    assert tokens_of_rows(inputs) == [list("CCO Cc1")]
    drawn = inputs.tokenizer.vocabulary.ordinary_ids.tolist()
    assert inputs.tokenizer.transformers.convert_ids_to_tokens(drawn) == list("1COc")


def test_word_masking_takes_whole_words_of_prose(workspace):
    path = workspace.write("train.txt", "ab cde fg hij kl mno pq\n" * 50)
    options = [CHARACTERS, f"data.train={path}", "objective={masking: word, mask_prob: 0.3}"]
    assert workspace.run("inspect", *options, "--save", workspace.root / "b.npz").status == 0
    chosen = np.load(workspace.root / "b.npz")["labels"][:, 1:-1] >= 0
    words = np.split(chosen, [2, 6, 9, 13, 16, 20], axis=1)
    assert all((word.all(axis=1) == word.any(axis=1)).all() for word in words)
    assert chosen.any(axis=1).all()


@pytest.mark.parametrize(
    ("name", "content", "typed", "expected"),
    [
        ("a.txt", "The café is open.", "The c[MASK]fé [MASK]s", "The c?fé ?s"),
        ("a.txt", "CCO\nCc1", "Cc [MASK]O", "Cc ?O"),
        ("a.fna", ">chr1 xyz\nacgtn\nACGT", "acGT\nn [MASK] A", "ACGTN?A"),
    ],
)
def test_the_export_gives_the_ids_of_training(workspace, name, content, typed, expected):
    ids = inputs_for(workspace, content, name=name).tokenizer.token_ids
    options = [CHARACTERS, f"data.train={workspace.root / name}", "train.steps=1"]
    exported = AutoTokenizer.from_pretrained(workspace.train("out", *options) / "export")
    inner = [MASK if character == "?" else ids[character] for character in expected]
    assert exported(typed)["input_ids"] == [ids["[CLS]"], *inner, ids["[SEP]"]]
    assert exported.decode(inner) == expected.replace("?", "[MASK]")
    if name == "a.fna":
        assert exported.get_vocab().keys() == {*SPECIALS, *"ACGTN"}
    assert "Tokenizing" not in workspace.run("train", *options, "train.steps=2").stdout
