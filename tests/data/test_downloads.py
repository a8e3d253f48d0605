"""Corpora as other programs write them: splits, tables, archives and WikiExtractor's output."""

import gzip
import io
import json
import re
import tarfile
from itertools import product

import pyarrow
import pyarrow.parquet
import pytest

from pretrain.checkpoint.migrate import upgrade_config
from pretrain.config.schema import Config
from pretrain.errors import InputError
from pretrain.training.inputs import _run_data, load_inputs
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


def files_found(workspace, pattern, *overrides, split="train", below=None):
    config = workspace.config(f"data.{split}={json.dumps(str(pattern))}", *overrides)
    corpus = _run_data(config).corpora(split, config.data)[""]
    return [str(file.path.relative_to(below or pattern)) for file in corpus.input_files()]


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
        (["corpus.txt", "de.txt"], ["corpus_test.txt", "test.de", "wiki_valid.txt"]),
        (["all.jsonl"], ["squad-dev.jsonl", "squad_test.csv"]),
        (["train_test_split/train.txt"], ["train_test_split/test.txt"]),
        (["train/train-0.parquet"], ["test/train-0.parquet"]),
        (["latest.txt", "contest.txt", "test results.txt", "devices/value.txt"], []),
        (["Turing_test.txt", "Bullet_train.txt", "Paris.txt", "Rome.txt", "Oslo.txt"], []),
        (["web_development.jsonl", "test_results.csv", "cooking.jsonl"], []),
        (["main.go", "main_test.go", "test/a.py"], []),
        (["test.txt"], []),
    ],
    ids=lambda names: names[0] if names else "none",
)
def test_a_folder_leaves_out_its_held_out_splits(workspace, wanted, others):
    folder = workspace.root / "dev [1]/test"
    for name in wanted + others:
        workspace.write(folder / name, "ba")
    if others:
        workspace.write(folder / "README.md", CARD)
    assert files_found(workspace, folder) == sorted(wanted)
    assert {*files_found(workspace, folder, "data.all_files=true")} >= {*wanted, *others}


def test_each_split_takes_its_files_from_one_folder_and_a_named_file_is_read(workspace):
    for name, words in {"train": "ba", "test": "be be"}.items():
        workspace.write(f"set/{name}-0.txt", words)
    folder = workspace.root / "set"
    printed = workspace.run("prepare", f"data={{train: {folder}/*.txt, eval: {folder}}}").stdout
    for split, tokens, other in [("train", "1 token", "test"), ("eval", "2 tokens", "train")]:
        assert f"data.{split}: 1 example from 1 file, 1 document, 1 line, {tokens}" in printed
        assert re.search(f"data.{split} leaves out .*: {folder}/{other}-0.txt", printed)
    for name in ("test*", "test-0.txt"):
        assert files_found(workspace, folder / name, below=folder) == ["test-0.txt"]
    assert files_found(workspace, folder, "data.eval=0.5") == ["train-0.txt"]


def test_a_glob_leaves_out_the_files_of_held_out_text_and_of_probes_tests(workspace):
    a, b, c, d = (workspace.write(f"set/{name}.csv", "text\nba") for name in "abcd")
    (link := workspace.root / "link.csv").symlink_to(b)
    probe = f"probes.p={{kind: classification, train: {c}, test: {d}}}"
    options = [f"data.eval={{near: {link}}}", probe]
    assert files_found(workspace, a.with_name("*"), *options, below=a.parent) == ["a.csv", "c.csv"]
    assert files_found(workspace, b, *options, below=a.parent) == ["b.csv"]
    with pytest.raises(InputError, match="only files that are held out"):
        files_found(workspace, a.with_name("b*"), *options)


@pytest.mark.parametrize("output", ["out", "."])
def test_a_run_inside_its_training_folder_reads_only_the_text_and_resumes(workspace, output):
    root = workspace.root
    for name in ("eval.txt", "documents.txt", "pairs.jsonl", "genome.fasta"):
        (root / name).unlink()
    workspace.write("older/config.yaml", "seed: 1")
    workspace.write("older/metrics.jsonl", '{"step": 1}')
    for name in ("slurm-12.out", "train.log", "compare.png"):
        workspace.write(name, "ba")
    workspace.write("README", "ba")  # The records that the run writes must not displace it.
    for steps in (1, 2):
        result = workspace.run("train", f"data.train={root}", f"train.steps={steps}", name=output)
        (root / output / "held-out-samples.log").write_text("ba")
        assert "41 examples from 2 files" in result.stdout, result.stderr
    assert "Resuming" in result.stdout
    workspace.write("notes.yaml", "title: ba")
    elsewhere = [f"output_dir={root}/next", "data.cache_dir=null"]
    assert files_found(workspace, root, *elsewhere)[-2:] == ["notes.yaml", "train.txt"]


def test_a_run_of_an_earlier_release_keeps_the_files_that_it_began_with(workspace):
    for name in ("train", "test"):
        workspace.write(f"set/{name}.txt", "ba be\nbi" + " bo" * len(name))
    options = [f"data.train={workspace.root}/set", f"data.eval={workspace.root}/set/test.txt"]
    stored = workspace.config(*options).model_dump(mode="json")
    del stored["data"]["all_files"], stored["data"]["eval_copies"]
    config = Config.model_validate(upgrade_config(stored))
    inputs = load_inputs(config)
    assert [len(inputs.examples(split)) for split in ("train", "eval")] == [4, 2]


@pytest.mark.parametrize(
    "log",
    ["_delta_log/0.json", ".hoodie/1.commit", "metadata/v2.metadata.json", "_versions/1.manifest"],
)
def test_a_table_with_a_log_is_refused_from_any_side(workspace, log):
    workspace.write(f"lake/table/{log}", "{}")
    part = workspace.write("lake/table/data/a.parquet", as_parquet([{"text": "ba"}]))
    lake = workspace.root / "lake"
    for pattern in (".", "table", "table/data", "table/data/*.parquet", "**/*.parquet"):
        with pytest.raises(InputError, match="is a table's log"):
            files_found(workspace, lake / pattern)
    assert files_found(workspace, part, below=part.parent) == ["a.parquet"]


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
        assert files_found(workspace, pattern, "data.all_files=true", below=table) == data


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
        "tokenizer.train={algorithm: wordpiece, vocab_size: 50}",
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
