"""Files of pairs as sentence-transformers, FlagEmbedding and Tevatron lay them out."""

import io
import json
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.feather
import pytest

from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import Reader
from pretrain.data.readers.pairs import holds_pairs
from pretrain.data.sampler.order import training_draws
from pretrain.errors import InputError
from pretrain.training.inputs import load_inputs
from support.corpora import as_table, read_back, saved_as
from support.workspace import CONTRASTIVE, WORDS, assert_refused


def passage(text):
    title, _, rest = text.partition(" ")
    return {"docid": "7", "title": title if rest else "", "text": rest or title}


# Each record is an anchor, its positives and its negatives.
PAIRS = [("ba be", ["bi bo"], []), ("da", ["de, di"], [])]
TRIPLETS = [("ba be", ["bi bo"], ["bu"]), ("da", ["de, di"], ['do "du"'])]
NUMBERED = [("ba be", ["bi"], WORDS[:11]), ("da", ["de"], WORDS[20:22])]
LISTS = [("ba be", ["bi bo", "bu's"], ["fa", "fe } {fi"]), ("da", ["de, di"], [])]
LAYOUTS = {
    "pairs": (PAIRS, lambda a, p, n: {"anchor": a, "positive": p[0]}),
    "questions": (PAIRS, lambda a, p, n: {"answer": p[0], "Question": a}),
    "triplets": (TRIPLETS, lambda a, p, n: {"query": a, "positive": p[0], "negative": n[0]}),
    "simcse": (TRIPLETS, lambda a, p, n: {"sent0": a, "sent1": p[0], "hard_neg": n[0]}),
    "numbered": (
        NUMBERED,
        lambda a, p, n: (
            {"anchor": a, "positive": p[0]}
            | dict(sorted((f"negative_{i + 1}", [*n, *[None] * 11][i]) for i in range(11)))
        ),
    ),
    "flagembedding": (
        LISTS,
        lambda a, p, n: {"query": a, "pos": p, "neg": n, "neg_scores": [0.5] * len(n)},
    ),
    "tevatron": (
        LISTS,
        lambda a, p, n: {
            "query_id": "3",
            "query": a,
            "positive_passages": list(map(passage, p)),
            "negative_passages": list(map(passage, n)),
        },
    ),
}


def in_every_format(rows):
    arrow = io.BytesIO()
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), arrow)
    # This is how `datasets` writes a list to CSV.
    printed = [{k: np.array(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows]
    return saved_as(rows) | {"arrow": arrow.getvalue(), "numpy.csv": as_table(printed)}


def records_in(path):
    records = {}
    for fragment in read_fragments(Reader(as_input_file(path, is_pairs=True))):
        if record := records.get(fragment.document_number):
            record[1 if fragment.is_positive else 2].append(fragment.text)
        else:
            records[fragment.document_number] = (fragment.text, [], [])
    return list(records.values())


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def prepare(workspace, path, *options):
    return workspace.run("prepare", *CONTRASTIVE, f"data.train={path}", *options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_known_layout_needs_no_setting_in_any_format(workspace, layout):
    expected, make_row = LAYOUTS[layout]
    for suffix, content in in_every_format([make_row(*record) for record in expected]).items():
        path = workspace.write(f"a.{suffix}", content)
        assert holds_pairs(as_input_file(path)), suffix
        assert records_in(path) == expected, suffix


def test_json_arrays_are_an_anchor_a_positive_and_negatives(workspace):
    rows = [[anchor, *positives, *negatives] for anchor, positives, negatives in NUMBERED]
    files = {
        "jsonl": as_jsonl(rows),
        "windows.jsonl": "\ufeff" + as_jsonl(rows).replace("\n", "\r\n\r\n"),
        "lines.json": as_jsonl(rows),
        "json": json.dumps(rows),
        "indented.json": json.dumps(rows, indent=1),
        "stream.json": "\n".join(json.dumps(row, indent=1) for row in rows),
        "nested.jsonl": as_jsonl(NUMBERED),
    }
    for suffix, content in files.items():
        path = workspace.write(f"a.{suffix}", content)
        assert holds_pairs(as_input_file(path)), suffix
        assert records_in(path) == NUMBERED, suffix
    assert records_in(workspace.write("one.jsonl", '["ba", "be"]')) == [("ba", ["be"], [])]
    assert records_in(workspace.write("one.json", json.dumps(rows[:1]))) == NUMBERED[:1]
    for name in ("texts.json", "texts.jsonl"):
        assert not holds_pairs(as_input_file(workspace.write(name, json.dumps(WORDS))))
    path = workspace.write("b.jsonl", '["ba", "b\n["da", "de"]\n["fa"]\n')
    assert read_back(path, True, bad_records="skip") == ([["da", "de"]], {"bad_records": 2})
    assert read_back(path, True, bad_records="skip", text_field=[1, 0])[0] == [["de", "da"]]


@pytest.mark.parametrize(
    ("suffix", "delimiter"), [("tsv", "\t"), ("tsv", ";"), ("csv", ","), ("csv", ";")]
)
def test_columns_without_a_header_are_counted_from_zero(workspace, suffix, delimiter):
    rows = [["0", "1", "2"], ["1", "ba be.", "bi"], ["0", "da", "de di"]]
    path = workspace.write(
        f"a.{suffix}", "\ufeff" + "".join(delimiter.join(r) + "\r\n" for r in rows)
    )
    pairs, _ = read_back(path, True, header=False, text_field=[2, 1])
    assert pairs == [["2", "1"], ["bi", "ba be."], ["de di", "da"]]
    assert read_back(path, header=False, text_field=1)[0] == [["1"], ["ba be."], ["da"]]
    path = workspace.write(f"b.{suffix}", f"1{delimiter}ba be.\n0{delimiter}da de.\n")
    with pytest.raises(InputError, match=r"data\.header=false"):
        read_back(path, text_field=1)


def test_a_single_column_without_a_header_keeps_its_commas(workspace):
    path = workspace.write("a.tsv", "ba, be\nda, de\n")
    assert read_back(path, header=False)[0] == [["ba, be"], ["da, de"]]


def test_a_named_corpus_can_have_a_header_where_the_others_have_none(workspace):
    plain, named = workspace.write("a.tsv", "ba\tbe\n"), workspace.write("b.tsv", "x\ty\nda\tde\n")
    corpora = f"{{a: {plain}, b: {{files: {named}, header: true, text_field: [y, x]}}}}"
    result = prepare(workspace, corpora, "data={header: false, text_field: [0, 1]}")
    assert "data.train.a: anchor from column 0, positive from column 1\n" in result.stdout
    assert "data.train.b: anchor from 'y', positive from 'x'\n" in result.stdout


def test_inspect_says_which_field_became_what_in_each_corpus(workspace):
    arrays = workspace.write("a.jsonl", '["ba", "be"]\n' * 20)
    records = workspace.write("b.jsonl", '{"query": "da", "pos": ["de"], "neg": ["fu"]}\n' * 20)
    result = workspace.run("inspect", *CONTRASTIVE, f"data.train={{a: {arrays}, b: {records}}}")
    assert result.status == 0, result
    assert "anchor from column 0, positive from column 1\n" in result.stdout
    assert "anchor from 'query', positive from 'pos', negatives from 'neg'\n" in result.stdout


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '{"query": "ba", "text": "be bi"}', "data.text_field=[query, text]"),
        ("a.parquet", saved_as([{"query": "ba", "text": "be bi"}])["parquet"], "[query, text]"),
        ("a.csv", "question,answer\nba,be", "a guess: anchor from 'question'"),
        ("a.jsonl", '["1", "ba", "be"]\n["2", "da", "de"]', "data.text_field=[1, 2]"),
        ("a.jsonl", '["q1", "ba", "be"]\n["q2", "da", "de"]', "a guess: anchor from column 0"),
        ("a.csv", "query,positive,negative\nba,17,23", "a guess: anchor from 'query'"),
        ("a.txt", "ba be\tbi\nda\tde di\n", "data.format=tsv"),
        ("a.txt", '["ba", "be"]\n["da", "de"]\n', "data.format=jsonl"),
        ("a.jsonl", '["ba", "be", 1]\n["da", "de", 0]', "labels in column 2"),
        ("a.csv", "anchor,positive,same\nba,be,1\nda,de,0", "labels in 'same'"),
    ],
    ids=lambda value: "" if len(value) > 12 else None,
)
def test_a_file_that_may_be_meant_in_another_way_gives_a_warning(workspace, name, content, words):
    result = prepare(workspace, workspace.write(name, content))
    assert result.status == 0
    assert result.stderr.count(words) == 1


def test_plain_text_gives_no_warning_and_unknown_pairs_are_refused(workspace):
    row = {"id": "a1", "url": "https://example.org/a", "text": "ba be", "hash": "f00d"}
    assert "warning" not in prepare(workspace, workspace.write("a.json", json.dumps(row))).stderr
    path = workspace.write("b.jsonl", '{"query": "ba", "text": "be bi"}')
    assert "warning" not in prepare(workspace, path, "objective.pairs=spans").stderr
    path = workspace.write("c.csv", "english,german\nba,be")
    for options in ([], ["objective.pairs=records"]):
        assert_refused(prepare(workspace, path, *options), "data.text_field=[english, german]")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "arrow"])
def test_unused_labels_and_negatives_are_named_at_every_launch(workspace, suffix):
    rows = [{"s1": "ba", "s2": "be", "neg_1": "bi", "neg_2": "bo", "label": n} for n in (1, 0)]
    path = workspace.write(f"a.{suffix}", in_every_format(rows)[suffix])
    folder, fields = workspace.root / "prepared", "data.text_field=[s1, s2, neg_1]"
    for options in (["--out", folder], [], [f"data.prepared={folder}"]):
        result = prepare(workspace, path, fields, *options)
        assert "labels in 'label'" in result.stderr
        assert "negatives in 'neg_2'" in result.stderr
        assert "anchor from 's1', positive from 's2', negatives from 'neg_1';" in result.stdout


def texts_by_epoch(workspace, *options, epochs=1):
    """For each epoch, the candidates of each anchor."""
    inputs = load_inputs(workspace.config(*CONTRASTIVE, *options))
    examples, decode = inputs.examples("train"), inputs.tokenizer.transformers.batch_decode
    for step in range(1, epochs + 1):
        rows = examples.rows(training_draws(0, step, len(examples), len(examples)))
        anchors, candidates = (
            decode(r.input_ids, skip_special_tokens=True) for r in (rows.anchors, rows.candidates)
        )
        groups = np.split(np.array(candidates), rows.positive_rows[1:])
        yield {anchor: group.tolist() for anchor, group in zip(anchors, groups, strict=True)}


def test_each_epoch_draws_one_positive_and_at_most_so_many_negatives(workspace):
    rows = [
        {"query": "ba", "pos": WORDS[1:4], "neg": WORDS[4:9]},
        {"query": "\x07", "pos": WORDS[:5]},
        {"query": "fa", "pos": ["fe"], "neg": ["fi"]},
    ]
    path = workspace.write("a.jsonl", as_jsonl(rows))
    options = [f"data={{train: {path}, bad_records: skip}}", "objective.max_negatives=2"]
    epochs = list(texts_by_epoch(workspace, *options, epochs=150))
    assert all(epoch["fa"] == ["fe", "fi"] and len(set(epoch["ba"])) == 3 for epoch in epochs)
    positives = Counter(epoch["ba"][0] for epoch in epochs)
    negatives = Counter(text for epoch in epochs for text in epoch["ba"][1:])
    assert positives == pytest.approx(dict.fromkeys(WORDS[1:4], 50), abs=20)
    assert negatives == pytest.approx(dict.fromkeys(WORDS[4:9], 60), abs=20)

    folder = workspace.root / "prepared"
    summary = workspace.run("prepare", *CONTRASTIVE, *options, "--out", folder).stdout
    assert "further positives to draw from: 2; hard negatives: 6" in summary
    path.unlink()
    again = texts_by_epoch(workspace, *options, f"data.prepared={folder}", epochs=5)
    assert list(again) == epochs[:5]


def test_the_digest_tells_a_second_positive_from_a_negative(workspace):
    def digest(row):
        path = workspace.write("a.jsonl", json.dumps(row))
        config = workspace.config(*CONTRASTIVE, f"data.train={path}")
        return load_inputs(config).examples("train").corpus.digest

    triplet = digest({"anchor": "ba", "positive": "be", "negative": "bi"})
    assert triplet == digest({"query": "ba", "pos": ["be"], "neg": ["bi"]})
    assert triplet != digest({"query": "ba", "pos": ["be", "bi"]})


def test_the_items_of_a_list_are_named_by_their_index(workspace):
    rows = [{"id": 1, "set": ["ba", "be", "bi"]}, {"id": 2, "set": ["da", "de"]}]
    for suffix in ("jsonl", "json", "parquet"):
        path = workspace.write(f"a.{suffix}", saved_as(rows)[suffix])
        pairs, _ = read_back(path, True, text_field=["set.1", "set.0", "set.2"])
        assert pairs == [["be", "ba", "bi"], ["de", "da"]]
        assert read_back(path, text_field="set.1")[0] == [["be"], ["de"]]
