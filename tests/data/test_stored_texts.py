"""Shards that keep the text of each line beside its tokens."""

import json

import pytest

from pretrain.data.store import writer
from pretrain.data.store.prepared import save_prepared
from pretrain.errors import SettingError
from pretrain.training.inputs import load_inputs
from support.corpora import saved_as
from support.workspace import made_up_lines

LINES = made_up_lines(30, seed=7)


def corpus_of(inputs, split="train", with_texts=True):
    def build(split):
        return Texts(split.corpus(with_texts=True)) if with_texts else split.examples()

    return build(inputs.run_data.split(split, inputs.config.data, inputs.tokenizer, None, build))


class Texts:
    def __init__(self, corpus):
        self.corpus = corpus
        self.lines = [s.text_of(n) for s in corpus.shards for n in range(s.counts["lines"])]


def test_each_line_with_a_token_keeps_its_whole_text(workspace, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_CHARACTERS", 100)
    # The long line's first and last fragments have no token, since the tokenizer drops a bell.
    long_line = "\a " * 9000 + "Ba  bé " * 5000 + "\a " * 9000
    lines = ["Ba Ünknown 語", long_line, *LINES]
    path = workspace.write("own.txt", "\n".join(["\a", lines[0], "", "\a", *lines[1:], "\a"]))
    inputs = load_inputs(workspace.config(f"data.train={path}"))
    with_texts, without = corpus_of(inputs), corpus_of(inputs, with_texts=False)
    assert with_texts.lines == lines
    assert with_texts.corpus.digest != without.corpus.digest
    folders = (each.corpus.shards[0].folder for each in (with_texts, without))
    assert [json.loads((f / "shard.json").read_text())["format_version"] for f in folders] == [3, 2]


def test_texts_follow_fractions_copies_and_named_corpora_into_a_prepared_folder(workspace):
    first = workspace.write("first.txt", "\n".join(LINES[:10]))
    second = workspace.write("second.txt", "\n".join(LINES[10:20]))
    held_out = workspace.write("held.txt", "\n".join(LINES[8:12] + LINES[20:] + LINES[:1]))
    options = [f"data.train={{a: {first}, b: {second}}}", "data={eval_copies: remove}"]
    inputs = load_inputs(workspace.config(*options, "data={eval: 0.3, document: line}"))
    parts = [corpus_of(inputs, split).lines for split in ("train", "eval")]
    assert all(parts)
    assert sorted(parts[0] + parts[1]) == sorted(LINES[:20])

    options.append(f"data.eval={held_out}")
    inputs, folder = load_inputs(workspace.config(*options)), workspace.root / "prepared"
    assert corpus_of(inputs, "eval").lines == LINES[20:]
    save_prepared(folder, inputs.run_data.opened, [], inputs.tokenizer, inputs.config.tokenizer)
    assert json.loads((folder / "prepared.json").read_text())["format_version"] == 3
    for path in (first, second, held_out):
        path.unlink()
    inputs = load_inputs(workspace.config(*options, f"data.prepared={folder}"))
    assert [corpus_of(inputs, s).lines for s in ("train", "eval")] == [LINES[:20], LINES[20:]]


def test_a_prepared_folder_without_texts_is_refused(workspace):
    folder = workspace.root / "prepared"
    assert workspace.run("prepare", "--out", folder).status == 0
    inputs = load_inputs(workspace.config(f"data.prepared={folder}"))
    with pytest.raises(SettingError, match=r"needs its texts too\. Prepare it again"):
        corpus_of(inputs)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("record", "texts"),
    [
        (
            {"id": "q1", "anchor": "ba be", "positive": "bi bo", "negatives": ["da de", "bi bo"]},
            ["ba be", "bi bo", "da de"],
        ),
        ({"sentence1": "ba be", "sentence2": "bi bo", "score": 0.2}, ["ba be", "bi bo"]),
        ({"sentence1": "ba be", "sentence2": "bi bo", "note": "da de di"}, ["ba be", "bi bo"]),
        ({"anchor": "ba be", "positive": "bi bo", "note": "da de di"}, ["ba be", "bi bo"]),
        ({"_id": "7", "title": "ba be", "text": "bi bo"}, ["bi bo"]),
    ],
)
def test_each_text_of_a_pair_is_a_line(workspace, suffix, record, texts):
    path = workspace.write(f"own.{suffix}", saved_as([record])[suffix])
    assert corpus_of(load_inputs(workspace.config(f"data.train={path}"))).lines == texts


def test_the_fields_that_are_named_are_one_line(workspace):
    path = workspace.write("own.jsonl", json.dumps({"title": "ba be", "text": "bi\nbo"}))
    config = workspace.config(f"data={{train: {path}, text_field: [title, text]}}")
    assert corpus_of(load_inputs(config)).lines == ["ba be bi bo"]
