"""With `data.keep_newlines`, a document has the ids that transformers gives its text."""

import json
import random

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pretrain.data.examples.base import Draws
from pretrain.data.readers import input_file
from pretrain.data.store import writer
from pretrain.training.inputs import load_inputs
from support.corpora import saved_as
from support.workspace import CLS, SEP, SPECIALS, assert_refused


def source_code(rng):
    def line():
        indent = rng.choice(["", "", "    ", "        ", "\t"])
        words = rng.choices(["if", "x", "=", "größe", "(1,", "2):", " ", "字"], k=rng.randint(1, 9))
        return indent + "y " + " ".join(words) + rng.choice(["\n", "\n", "\n\n", "\n  \n\n"])

    code = "\n" * rng.randint(0, 1) + "".join(line() for _ in range(rng.randint(1, 30)))
    return rng.choice([code, code.rstrip()])


RNG = random.Random(0)
SOURCES = [source_code(RNG) for _ in range(6)]


@pytest.fixture(scope="module", params=[False, True], ids=["gpt-2", "prefix space"])
def tokenizer_folder(request, tmp_path_factory):
    tokenizer = tokenizers.ByteLevelBPETokenizer(add_prefix_space=request.param, trim_offsets=True)
    tokenizer.train_from_iterator(SOURCES, 330, special_tokens=SPECIALS, show_progress=False)
    roles = dict(zip(("pad", "unk", "cls", "sep", "mask"), SPECIALS, strict=True))
    reference = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        **{f"{role}_token": token for role, token in roles.items()},
    )
    assert (
        "ĊĠĠĠ" in reference.get_vocab()
    )  # A token spans a line break and the indentation after it.
    reference.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def transformers_ids(folder, texts):
    return AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False)["input_ids"]


def open_examples(workspace, folder, path, *overrides):
    settings = [f"tokenizer.source={folder}", f"data={{train: {path}, keep_newlines: true}}"]
    return load_inputs(workspace.config(*settings, *overrides)).examples("train")


def rows_of(examples):
    indices = np.arange(len(examples))
    rows = examples.rows(Draws(indices, indices.astype(np.uint64)))
    return [
        r[m == 1][1:-1].tolist() for r, m in zip(rows.input_ids, rows.attention_mask, strict=True)
    ]


@pytest.mark.parametrize("layout", ["blocks", "lines", "documents"])
def test_every_format_gives_the_ids_of_transformers(
    workspace, monkeypatch, tokenizer_folder, layout
):
    monkeypatch.setattr(input_file, "CHUNK_CHARACTERS", 25)
    monkeypatch.setattr(writer, "BATCH_CHARACTERS", 300)
    files = saved_as([{"text": code} for code in SOURCES])
    paths = [
        workspace.write(f"a.{suffix}", files[suffix]) for suffix in ("jsonl", "csv", "parquet")
    ]
    for number, code in enumerate(SOURCES):
        workspace.write(f"code/{number}.py", code.replace("\n", "\r\n" if number % 2 else "\n"))
    expected = transformers_ids(tokenizer_folder, SOURCES)
    for path in paths + [workspace.root / "code"] * (layout != "lines"):
        examples = open_examples(workspace, tokenizer_folder, path, f"data.layout={layout}")
        stream = examples.corpus.read(0, examples.corpus.length).tokens.tolist()
        assert stream == [token for ids in expected for token in (*ids, SEP)]
        in_rows = [token for row in rows_of(examples) for token in row if token not in (CLS, SEP)]
        assert in_rows == [token for ids in expected for token in ids]
        if layout == "lines":
            assert rows_of(examples) == [
                ids[n : n + 46] for ids in expected for n in range(0, len(ids), 46)
            ]


def test_rows_end_at_line_breaks(workspace, tokenizer_folder):
    lines = ["if x\n", "x = (1, 2):\n", "if größe\n", "x = x"]
    path = workspace.write("a.py", "".join(lines))
    reference = AutoTokenizer.from_pretrained(tokenizer_folder)
    longest = max(map(len, transformers_ids(tokenizer_folder, lines)))
    options = ["data.layout=documents", f"data.max_length={longest + 3}"]
    examples = open_examples(workspace, tokenizer_folder, path, *options)
    assert examples.corpus.counts["lines"] == 4
    assert (
        [reference.decode(row)[-1] for row in rows_of(examples)[:-1]]
        == ["\n"] * (len(examples) - 1)
        != []
    )


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ("{layout: lines}", ["if x\n", "    x\n\n", "y\n"]),
        ("{layout: documents, document: blank_line}", ["if x\n    x\n", "y\n"]),
        ("{layout: documents, document: line}", ["if x\n", "    x\n", "y\n"]),
        ("{layout: documents, document: file}", ["if x\n    x\n\ny\n"]),
    ],
)
def test_other_rules_keep_each_lines_break(workspace, tokenizer_folder, options, texts):
    paths = [workspace.write("a.txt", "if x\n    x\n\ny\n")]
    if "document:" in options and "document: line" not in options:
        paths.append(workspace.write("a.json", json.dumps(["if x", "    x\n", "", "y"])))
    for path in paths:
        examples = open_examples(workspace, tokenizer_folder, path, f"data={options}")
        assert rows_of(examples) == transformers_ids(tokenizer_folder, texts)


def test_a_trained_tokenizer_learns_line_breaks_and_a_corpus_can_opt_out(workspace):
    path = workspace.write("a.jsonl", saved_as([{"text": code} for code in SOURCES])["jsonl"])
    corpora = f"{{code: {path}, prose: {{files: {path}, keep_newlines: false}}}}"
    options = ["tokenizer.train={algorithm: bpe, vocab_size: 330}", "data.keep_newlines=true"]
    inputs = load_inputs(workspace.config(*options, f"data.train={corpora}"))
    code, prose = (inputs.examples("train", name).corpus for name in ("code", "prose"))
    expected = transformers_ids(inputs.tokenizer.folder, SOURCES)
    assert code.read(0, code.length).tokens.tolist() == [t for ids in expected for t in (*ids, SEP)]
    assert "\n" not in inputs.tokenizer.transformers.decode(prose.read(0, prose.length).tokens)
    assert any(token.startswith("Ċ") and len(token) > 1 for token in inputs.tokenizer.token_ids)


@pytest.mark.parametrize(
    "tokenizer", [[], ["tokenizer.train={algorithm: unigram, vocab_size: 60}"]]
)
def test_a_tokenizer_without_line_breaks_is_refused(workspace, tokenizer):
    result = workspace.run("prepare", "data.keep_newlines=true", *tokenizer)
    assert_refused(result, "data.keep_newlines", "no token for a line break")
