"""Corpora as other programs write them: splits, tables, archives and WikiExtractor's output."""

import gzip
import io
import json
import tarfile
from itertools import product

import pyarrow
import pyarrow.parquet
import pytest

from pretrain.data.readers.discovery import corpora_of
from pretrain.errors import InputError
from pretrain.training.inputs import load_inputs
from support.corpora import PACKERS, as_parquet, read_back
from support.workspace import CONTRASTIVE, assert_refused

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: a/*}
  - {split: test, path: [b/*]}
---
"""


def corpus_files(workspace, pattern):
    return corpora_of(workspace.config(f"data.train={json.dumps(pattern)}").data, "train")[""]


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (
            ["data/train-00000-of-00002.txt"],
            ["data/test-00000-of-00001.txt", "data/validation-0.txt"],
        ),
        (["wiki.train.raw"], ["wiki.valid.raw", "wiki.test.raw"]),
        (["training/0.txt"], ["dev/0.txt", "Testing/0.txt", "split=val/0.txt"]),
        (["eng.train"], ["eng.testa", "eng.testb"]),
        (["newsTrain.txt"], ["newsEval.txt", "TESTSET.txt", "held-out.txt", "dev_clean.txt"]),
        (["c4-0001.txt"], ["c4-validation.00000-of-00008.txt.gz", "test/a.txt", "val2017.txt"]),
        (["a/0.jsonl"], ["b/0.jsonl"]),
        (["latest.txt", "contest.txt", "test results.txt", "devices/value.txt"], []),
    ],
    ids=lambda names: names[0] if names else "none",
)
def test_files_of_other_splits_are_named(workspace, monkeypatch, wanted, others):
    monkeypatch.setattr(
        "logging.Logger.warning", lambda _, text, *values: warnings.append(text % values)
    )
    warnings, folder = [], workspace.root / "dev [1]/test"
    for name in wanted + others:
        workspace.write(folder / name, "ba")
    workspace.write(folder / "README.md", CARD)
    corpus_files(workspace, str(folder)).report_contents()
    assert [name for name in wanted + others if f"{folder}/{name}" in "".join(warnings)] == others


def test_other_splits_draw_a_warning_unless_they_are_asked_for_by_name(workspace):
    for name, word in {"train": "ba", "test": "be"}.items():
        workspace.write(f"set/{name}-0.txt", word)
    folder = workspace.root / "set"
    for pattern in (folder, folder / "*.txt"):
        assert (
            f"evaluation: {folder}/test-0.txt."
            in workspace.run("prepare", f"data.train={pattern}").stderr
        )
    assert (
        f"training: {folder}/train-0.txt." in workspace.run("prepare", f"data.eval={folder}").stderr
    )
    for name in ("train*", "test*", "test-0.txt"):
        assert workspace.run("prepare", f"data.train={folder}/{name}").stderr == ""


@pytest.mark.parametrize("suffix", ["parquet", "txt"])
def test_a_table_writers_files_are_left_out(workspace, suffix):
    data = [f"_day=1/part-0.{suffix}", f"_posts/a.{suffix}", f"metadata/b.{suffix}"]
    bookkeeping = [
        *("_SUCCESS", "_started_77", "_committed_77", "_committed_vacuum9", "_day=1_$folder$"),
        *("_delta_log/00.json", "_delta_log/10.checkpoint.parquet", "_spark_metadata/0"),
        *(f"_temporary/0/part-0.{suffix}", "_day=1/_committed_78", "_day=1/part-0.crc"),
        *("old/metadata/v1.metadata.json", "old/metadata/snap-1.avro"),
    ]
    for name in data + bookkeeping:
        workspace.write(f"table/{name}", "x")
    table = workspace.root / "table"
    for pattern in (table, table / "*", table / f"**/*.{suffix}"):
        files = corpus_files(workspace, str(pattern)).input_files()
        assert [str(file.path.relative_to(table)) for file in files] == data


@pytest.mark.parametrize(
    "state",
    ["[" * 9999, json.dumps({"_data_files": [{"filename": "a" * 300}]})],
    ids=["deep", "long"],
)
def test_a_saved_dataset_with_a_damaged_list_of_files_is_refused(workspace, state):
    workspace.write("saved/dataset_info.json", "{}")
    folder = workspace.write("saved/state.json", state).parent
    assert_refused(workspace.run("prepare", f"data.train={folder}"), folder)


def article(number, title, *paragraphs):
    text = "\n\n".join([title, *paragraphs])
    tag = f'<doc id="{number}" url="https://a.test/?curid={number}" title="{title}">'
    return f"{tag}\n{text}\n\n</doc>\n"


ARTICLES = article(1, "ba", "be bi", "bo") + article(2, "da", "de")


@pytest.mark.parametrize("layout", ["blocks", "lines"])
def test_wikiextractors_articles_are_documents_without_tags(workspace, layout):
    def digest(path, *more):
        config = workspace.config(f"data.train={path}", f"data.layout={layout}", *more)
        return load_inputs(config).examples("train").corpus.digest

    expected = digest(workspace.write("plain.txt", "ba\nbe bi\nbo\n\nda\nde\n"))
    tagged = workspace.write("AA/wiki_00", ARTICLES)
    assert digest(tagged) == digest(tagged, "data.format=wikiextractor") == expected
    assert (
        digest(workspace.write("wiki.bz2", PACKERS["bz2"](ARTICLES.encode("utf-16")))) == expected
    )
    assert digest(tagged, "data.format=text") != expected


def test_a_trained_tokenizer_never_sees_wikiextractors_tags(workspace):
    options = [
        f"data.train={workspace.write('wiki_00', ARTICLES)}",
        "tokenizer.train.vocab_size=50",
    ]
    assert "<" not in load_inputs(workspace.config(*options)).tokenizer.token_ids


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARTICLES + article(3, "fa", "fe")[:-9], r":15: the file ends inside"),
        (article(3, "fa", "fe")[:-8] + ARTICLES, r":1: this article has no </doc>"),
        (ARTICLES + "stray\n", r":15: this text is outside"),
    ],
    ids=["cut", "unclosed", "stray"],
)
def test_a_broken_article_is_named_or_skipped(workspace, content, message):
    path = workspace.write("wiki_00", content)
    with pytest.raises(InputError, match=message):
        read_back(path, format="wikiextractor")
    documents, counts = read_back(path, format="wikiextractor", bad_records="skip")
    assert (documents, counts["bad_records"]) == ([["ba", "be bi", "bo"], ["da", "de"]], 1)


@pytest.mark.parametrize("name", ["text", "body"])
@pytest.mark.parametrize(
    "kind", [pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary(5)], ids=str
)
def test_text_in_a_binary_column_is_read(workspace, name, kind):
    column = pyarrow.array(["café".encode(), None, b"a b c", b"caf\xe9!"], kind)
    pyarrow.parquet.write_table(pyarrow.table({name: column}), path := workspace.root / "a.parquet")
    with pytest.raises(InputError, match=f"record 4: '{name}' holds bytes that are not text"):
        read_back(path, text_field=name)
    assert read_back(path, bad_records="skip")[0] == [["café"], ["a b c"]]


def test_pairs_and_other_encodings_in_binary_columns_are_read(workspace):
    rows = [{"anchor": b"a", "positive": b"caf\xe9", "negatives": [b"c"]}]
    path = workspace.write("a.parquet", as_parquet(rows))
    assert read_back(path, is_pairs=True, encoding="cp1252")[0] == [["a", "café", "c"]]


@pytest.mark.parametrize(
    "tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
def test_a_tar_archive_is_called_one_under_any_name(workspace, tar_format):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w", format=tar_format) as archive:
        archive.add(workspace.root / "train.txt", "train.txt")
    for packing, pack in (PACKERS | {"": bytes}).items():
        for suffix in ("", ".jsonl", ".csv", ".parquet"):
            path = workspace.write(f"a{suffix}.{packing}".strip("."), pack(content.getvalue()))
            with pytest.raises(InputError, match="is an archive of files"):
                read_back(path, bad_records="skip")
    with pytest.raises(InputError, match="zip archive"):
        read_back(workspace.write("a.gz", gzip.compress(b"PK\x03\x04")))


@pytest.mark.parametrize(
    ("name", "first_line"),
    [
        *product(["a.jsonl", "a.json"], ['{"text": "x', "\0\0\0", 'x"}']),
        ("a.jsonl", '{"text": "x",'),
        ("a.jsonl", "[INFO] go"),
    ],
)
def test_a_broken_first_line_of_jsonl_is_skipped(workspace, name, first_line):
    for texts in (["a"], ["a", "b " * 20_000, "c"]):
        lines = [first_line, *(json.dumps({"text": text}) for text in texts)]
        path = workspace.write(name, "\n".join(lines))
        with pytest.raises(InputError, match=name):
            read_back(path)
        expected = [[text] for text in texts], {"bad_records": 1}
        assert read_back(path, bad_records="skip") == expected


@pytest.mark.parametrize("first_line", ["{", "[", '[{"text": "x"', '["x'])
def test_a_first_line_that_opens_a_longer_value_cannot_be_skipped(workspace, first_line):
    path = workspace.write("a.jsonl", first_line + '\n{"text": "a"}' * 2)
    with pytest.raises(InputError, match=r"a\.jsonl:\d: not JSON .* Fix the syntax"):
        read_back(path, bad_records="skip")


@pytest.mark.parametrize("content", ['[\n{"text": "a"}\n]', '[\n{"text": "a"}]', '{\n"text": "a"}'])
def test_json_that_spans_lines_is_not_taken_for_a_broken_line(workspace, content):
    assert read_back(workspace.write("a.jsonl", content), bad_records="skip") == ([["a"]], {})


@pytest.mark.parametrize("key", ["train", "eval", "train.b"])
def test_text_of_only_unknown_tokens_is_refused(workspace, key):
    path = workspace.write("greek.txt", "λόγος και ψυχή\nκόσμος\n")
    both = f"data.train={{a: {workspace.root}/train.txt, b: {path}}}"
    result = workspace.run("train", both if "." in key else f"data.{key}={path}")
    assert_refused(result, f"data.{key}: every token of this text is the unknown token")
    assert not (workspace.root / "out").exists()


def test_pairs_of_only_unknown_tokens_are_refused(workspace):
    path = workspace.write("a.jsonl", json.dumps({"anchor": "λόγος", "positive": "ψυχή"}))
    assert_refused(workspace.run("prepare", *CONTRASTIVE, f"data.train={path}"), "unknown token")
