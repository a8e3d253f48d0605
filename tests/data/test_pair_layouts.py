"""Files of pairs as sentence-transformers, FlagEmbedding and Tevatron lay them out."""

import io
import json
import re
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.feather
import pytest

from pretrain.config.corpora import ReadingOptions
from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import Reader
from pretrain.data.readers.pair_layouts import check_is_plain_text, holds_pairs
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
    "texts": (PAIRS, lambda a, p, n: {"id": "a1", "text": p[0], "query": a}),
    "one field": (PAIRS, lambda a, p, n: {"set": [a, *p]}),
    "labelled list": (
        LISTS,
        lambda a, p, n: {"query": a, "docs": n + p, "labels": [0] * len(n) + [1] * len(p)},
    ),
    "labelled passages": (
        LISTS,
        lambda a, p, n: {
            "query": a,
            "passages": [{"text": text, "is_selected": int(text in p)} for text in n + p],
        },
    ),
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


def records_in(path, **options):
    records, file = {}, as_input_file(path, ReadingOptions(**options), is_pairs=True)
    for fragment in read_fragments(Reader(file)):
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
    path = workspace.write("b.jsonl", '["ba", "b\n["da", "de"]\n["fa"]\n["da", "de"]\n')
    assert read_back(path, True, bad_records="skip") == ([["da", "de"]] * 2, {"bad_records": 2})
    assert read_back(path, True, bad_records="skip", text_field=[1, 0])[0] == [["de", "da"]] * 2


@pytest.mark.parametrize(
    ("suffix", "delimiter"), [("tsv", "\t"), ("tsv", ";"), ("csv", ","), ("csv", ";")]
)
def test_columns_without_a_header_are_counted_from_zero(workspace, suffix, delimiter):
    rows = [["0", "1", "2"], ["1", "ba be.", "bi"], ["0", "da", "de di"]]
    path = workspace.write(
        f"a.{suffix}", "\ufeff" + "".join(delimiter.join(r) + "\r\n" for r in rows)
    )
    pairs, _ = read_back(path, True, header=False, text_field=[2, 1], match_labels="all")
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


CANDIDATES = [("ba", "be bi"), ("da", "de di"), ("fa", "fe fi")]


def labelled(name, labels):
    return [
        {"s1": anchor, name: label, "s2": text}
        for (anchor, text), label in zip(CANDIDATES, labels, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "labels", "options"),
    [
        ("label", [0, 1, 0], {}),
        ("score", [0.0, 1.0, 0.0], {}),
        ("Target", [-1, 1, -1], {}),
        ("is_duplicate", [False, True, False], {}),
        ("relevant", ["0", "1", "0"], {}),
        ("match", ["No", "Yes", "no"], {}),
        ("checked", [0, 1, 0], {"label_field": "checked"}),
        ("label", [2, 0, 1], {"match_labels": 0}),
        ("relation", ["neutral", "Entailment", "contradiction"], {"match_labels": "entailment"}),
        ("score", [3.9, 4.0, 0.5], {"match_labels": "4+"}),
    ],
    ids=str,
)
def test_pairs_labelled_as_non_matches_are_left_out_and_counted(workspace, name, labels, options):
    for suffix, content in in_every_format(labelled(name, labels)).items():
        path = workspace.write(f"a.{suffix}", content)
        found = read_back(path, True, text_field=["s1", "s2"], **options)
        assert found == ([["da", "de di"]], {"non_matches": 2}), suffix
        assert len(records_in(path, text_field=["s1", "s2"], match_labels="all")) == 3


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("label", [1, 0, 2]),
        ("score", [1.0, 0.0, 0.8]),
        ("gold_label", ["entailment", "neutral", "contradiction"]),
        ("label", ["a fit", "no fit", "a fit"]),
        ("cosine", [0.9, 0.1, 0.5]),
        ("is_negative", [1, 0, 1]),
        ("not_relevant", [True, True, False]),
        ("type", ["positive", "hard_negative", "positive"]),
        ("class", [0, 2, 1]),
        ("accepted", ["Y", "N", "Y"]),
        ("relation", ["entailment", "-", "neutral"]),
        ("annotation", ["relevant", "partially relevant", "not relevant"]),
    ],
    ids=str,
)
def test_an_unclear_label_is_refused_and_cannot_be_skipped(workspace, name, labels):
    first, *others = labelled(name, labels)
    rows = [first] * 120 + others  # A file may be sorted by its labels.
    for suffix in ("jsonl", "csv", "parquet"):
        path = workspace.write(f"a.{suffix}", saved_as(rows)[suffix])
        with pytest.raises(InputError, match=rf"'{name}' .* data\.match_labels"):
            records_in(path, text_field=["s1", "s2"], bad_records="skip")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '["ba", "be", 0]\n["da", "de", 1]', {}),
        ("a.jsonl", '{"texts": ["ba", "be"], "label": 0}\n{"texts": ["da", "de"], "label": 1}', {}),
        ("a.tsv", "ba\tbe\t0\nda\tde\t1", {"header": False}),
        ("a.tsv", "0\tba\tbe\n1\tda\tde\tx", {"header": False, "text_field": [1, 2]}),
        ("a.tsv", "ba\tbe\tbad\nda\tde\tgood", {"header": False, "match_labels": "good"}),
        ("a.csv", "anchor,positive\nda,de", {"label_field": "y", "match_labels": "4+"}),
        ("a.csv", ",query,text,year,weight\n0,da,de,1999,12.5", {}),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_labels_are_found_without_a_name_and_not_taken_as_negatives(
    workspace, name, content, options
):
    assert records_in(workspace.write(name, content), **options) == [("da", ["de"], [])]


def test_labels_beside_a_nested_list_and_a_teachers_scores_beside_negatives(workspace):
    found = {"query": "ba", "found": {"is_selected": [0, 1], "body": ["be", "bi"]}}
    scored = {"query": "ba", "positive": "bi", "negative": "be", "score": 7.5}
    for row, fields in ((found, ["query", "found.body"]), (scored, None)):
        for suffix in ("jsonl", "parquet"):
            path = workspace.write(f"a.{suffix}", saved_as([row])[suffix])
            assert records_in(path, text_field=fields) == [("ba", ["bi"], ["be"])]


def test_queries_and_a_corpus_in_one_object_are_joined_by_id(workspace):
    dataset = {
        "queries": {"q1": "ba", "q2": "da"},
        "corpus": {"d1": "de", "d2": "be", "d3": "bi"},
        "relevant_docs": {"q1": ["d2", "d3"], "q2": ["d1"]},
    }
    path = workspace.write("a.json", json.dumps(dataset, indent=1))
    assert holds_pairs(as_input_file(path))
    assert records_in(path) == [("ba", ["be", "bi"], []), ("da", ["de"], [])]
    with pytest.raises(InputError, match=r"'relevant_docs' must map .*'d1'"):
        records_in(
            workspace.write("b.json", json.dumps(dataset | {"corpus": {"d2": "", "d3": ""}}))
        )


def as_a_run_reads(path, **options):
    """The pairs, or None for plain text."""
    file = as_input_file(path, ReadingOptions(**options))
    return records_in(path, **options) if holds_pairs(file) else check_is_plain_text(file)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "english,german\nba,be"),
        ("a.jsonl", '{"title": "ba", "text": "be"}'),
        ("a.jsonl", '{"translation": {"en": "ba", "de": "be"}}'),
        ("a.jsonl", '{"answers": {"text": ["be"]}, "question": "ba"}'),
        ("a.jsonl", '["11", "ba", "be"]\n["12", "da", "de"]'),
        ("a.jsonl", '["q1", "ba", "be"]\n["q2", "da", "de"]'),
        ("a.csv", "query,positive,negative\nba,be,d23"),
        ("a.jsonl", '{"set": ["ba", "be", "bi"]}'),
        ("a.csv", "set\n\"['ba', 'be', 'bi']\""),
    ],
    ids=range(9),
)
def test_a_file_that_may_be_meant_in_another_way_is_refused_with_advice_that_works(
    workspace, name, content
):
    path = workspace.write(name, content)
    with pytest.raises(InputError) as caught:
        as_a_run_reads(path)
    advised = re.search(r"data\.text_field=\[(.*?)\]", str(caught.value))[1].split(", ")
    assert as_a_run_reads(path, text_field=advised)[0] == ("ba", ["be"], [])


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "a.tsv",
            "11\t25\t37\n12\t26\t38",
            {"header": False, "text_field": [0, 1, 2]},
            "are ids",
        ),
        ("a.tsv", "q1\tD-25\nq2\tD-26", {"header": False}, "are ids"),
        (
            "a.jsonl",
            '{"query": "ba be", "pos": ["9f3a-77c0"], "neg": []}',
            {},
            "'pos' holds .* ids",
        ),
        ("a.jsonl", "[11, 25]\n[12, 26]", {}, "are ids"),
        ("a.csv", "qid,pid\nq1,p1", {}, "hold ids"),
        ("a.tsv", "query\tanswer\nba\tbe", {"header": False}, "data.header=true"),
        ("a.txt", "ba be\tbi\nda\tde di\n", {}, "data.format=tsv"),
        ("a.csv", "anchor,positive,z\nba,be,1", {"label_field": "y"}, "no 'y' among"),
        ("a.jsonl", '{"query": "ba", "docs": ["be"], "labels": [1, 0]}', {}, "2 labels for 1"),
    ],
    ids=range(9),
)
def test_what_is_no_pair_of_texts_is_refused(workspace, name, content, options, message):
    with pytest.raises(InputError, match=message):
        as_a_run_reads(workspace.write(name, content), **options)


def test_ids_tags_and_metadata_beside_a_text_are_no_second_text(workspace):
    row = {"id": "a1", "url": "https://example.org/a", "hash": "f00d", "source": "web"}
    rows = [row | {"text": text, "meta": {"title": text}} for text in ("ba be", "da de")]
    assert as_a_run_reads(workspace.write("a.json", json.dumps(rows))) is None


def test_a_run_reports_the_labels_and_refuses_a_second_text(workspace):
    path = workspace.write("a.jsonl", as_jsonl(labelled("label", [1, 0, 1])))
    assert_refused(prepare(workspace, path), "data.text_field=[s1, s2]")
    folder, fields = workspace.root / "prepared", "data.text_field=[s1, s2]"
    for options in (["--out", folder], [f"data.prepared={folder}"]):
        result = prepare(workspace, path, fields, *options)
        assert "2 examples" in result.stdout
        assert "pairs labelled as non-matches left out: 1" in result.stdout
        assert "anchor from 's1', positive from 's2', labels from 'label'\n" in result.stdout
    assert_refused(
        prepare(workspace, path, fields, "data.match_labels=4+"), "no pair has the label"
    )


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_a_record_of_too_many_values_is_refused_before_it_is_parsed(workspace, suffix):
    record = '{"text": "ba", "x": [' + "{}," * 6_000_000 + "{}]}"
    content = {"jsonl": f"\n{record}", "json": f"[\n{record}]", "csv": f"text,x\n{record}"}
    with pytest.raises(InputError, match=rf"a\.{suffix}:2: .* 4,194,304 delimiters or brackets"):
        read_back(workspace.write(f"a.{suffix}", content[suffix]), bad_records="skip")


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
