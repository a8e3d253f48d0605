"""Reading the files of probes in every format, refusing bad ones, and scoring given embeddings."""

import gzip
import json
import math

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from pretrain.callbacks import probes as scoring
from pretrain.errors import InputError
from pretrain.probes.registry import read_probes
from pretrain.probes.similarity_function import SimilarityFunction
from support.probes import write_probes

TEXTS, LABELS = ["café, open", "two\nlines", "shut"], [1, 0, 1]
RECORDS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
CSV = 'text,label\n"café, open",1\n"two\nlines",0\nshut,1\n'
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read(workspace, *overrides):
    config = workspace.config(*overrides)
    return read_probes(config.probes, config.data)


def classification(workspace, path, keys=""):
    return read(
        workspace, f"probes.p={{kind: classification, train: {path}, test: {path}, {keys}}}"
    )


def parquet(records):
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream)
    return stream.getvalue().to_pybytes()


def arrow(records):
    stream, table = pyarrow.BufferOutputStream(), pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue().to_pybytes()


NESTED = [{"text": record["text"], "meta": {"y": record["label"]}} for record in RECORDS]
SAME_TASK = {
    "clean.csv": (CSV, ""),
    "excel.csv": ('\ufeffText;Label\r\ncafé, open;1\r\n"two\r\nlines";0\r\nshut ; 1\r\n;\r\n', ""),
    "pandas.csv": (',text,label\n0,"café, open",1.0\n1,"two\nlines",0.0\n2,shut,1.0\n', ""),
    "utf16.tsv": ('text\tlabel\ncafé, open\t1\n"two\nlines"\t0\nshut\t1'.encode("utf-16"), ""),
    "western.csv": (CSV.encode("cp1252"), "encoding: cp1252"),
    "table.txt": (CSV, "format: csv"),
    "damaged.csv": (CSV + "no label,\n,1\n", "bad_records: skip"),
    "array.json": (json.dumps(RECORDS, indent=2), ""),
    "lines.jsonl.gz": (gzip.compress(JSONL.encode()), ""),
    "table.parquet": (parquet(RECORDS), ""),
    "nested.parquet": (parquet(NESTED), "label_field: meta.y"),
    "table.arrow": (arrow(RECORDS), ""),
}


@pytest.mark.parametrize("name", SAME_TASK)
def test_every_format_gives_the_same_task(shared_workspace, name):
    content, keys = SAME_TASK[name]
    probe = classification(shared_workspace, shared_workspace.write(name, content), keys)["p"]
    assert list(probe.texts.values()) == [TEXTS * 2]
    assert probe.targets == [["1", "0", "1"]] * 2


def test_a_folder_may_have_an_empty_part_and_several_columns_are_joined(workspace):
    workspace.write("parts/part-0.csv", "title,body,label\n")
    workspace.write("parts/part-1.csv", "title,body,label\na,b,TRUE\n,c,false\n")
    workspace.write("parts/part-2.jsonl", '{"title": "d", "body": null, "label": true}\n')
    probe = classification(workspace, workspace.root / "parts", "text_field: [title, body]")["p"]
    assert list(probe.texts.values()) == [["a b", "c", "d"] * 2]
    assert probe.targets[0] == ["true", "false", "true"]


def test_similarities_may_be_booleans_or_have_a_decimal_comma(workspace):
    rows = "sentence1;sentence2;score\na;b;3,5\na;c;0,125\na;d;TRUE\na;e;-2e-1\n"
    path = workspace.write("a.csv", rows)
    probe = read(workspace, f"probes.p={{kind: similarity, test: {path}}}")["p"]
    assert probe.targets == [3.5, 0.125, 1, -0.2]


HEADER, QRELS = "sentence1,sentence2,score\n", "query-id\tcorpus-id\tscore\n"
REFUSED = [
    ("topics.train", "a.csv", "text,label\n", "a.csv has no usable records"),
    ("topics.train", "a.jsonl", "\n", "a.jsonl has no usable records"),
    ("topics.train", "a.txt", CSV, "no columns. Give it a suffix such as .csv"),
    ("topics.train", "a.csv", "text,label\nba,0\nda,0\n", "every text has the label '0'"),
    ("topics.train", "a.csv", CSV + "ba,\n", "a.csv:6: 'label' is empty"),
    ("topics.train", "a.csv", CSV + ",1\n", "set probes.topics.bad_records=skip"),
    ("topics.train", "a.csv", CSV.encode("cp1252"), "probes.topics.encoding=cp1252"),
    ("topics.train", "a.jsonl", JSONL + '{"text": "ba"}', "a.jsonl:4: no 'label' among"),
    ("topics.train", "a.jsonl", '{"text": "ba", "label": [1, 2]}', "'label' holds a list"),
    ("topics.train", "a.jsonl", '{"text": "ba", "label": NaN}', "'label' is empty"),
    ("topics.train", "a.jsonl", '{"text": 3, "label": 1}', "'text' holds '3', not text"),
    ("topics.train", "a.json", '["ba", "da"]', "expected a record with fields"),
    ("topics.test", "a.parquet", parquet([{"text": "ba", "y": 1}]), "among ['text', 'y']"),
    ("alike.test", "a.csv", HEADER + "a,b,high\n", "a.csv:2: 'score' holds 'high', not a number"),
    ("alike.test", "a.csv", HEADER + 'a,b,"1,250"\n', "'score' holds '1,250', not a number"),
    ("alike.test", "a.csv", HEADER + "a,b,1\nc,d,1\n", "every record has the label 1"),
    ("alike.test", "a.csv", HEADER + "q1,b,1\nq2,d,0\n", "'sentence1' holds ids"),
    ("search.qrels", "a.tsv", QRELS + "q99\td1\t1\n", "'q99' does not occur in probes.search.quer"),
    ("search.qrels", "a.tsv", QRELS + "q1\td99\t1\n", "no document is relevant"),
    ("search.qrels", "a.tsv", QRELS + "q1\td1\t0\n", "no document is relevant"),
    ("search.qrels", "a.txt", "q1 Q0 d1 1 9.5 run\n", "not clear what the columns"),
    ("search.corpus", "a.csv", "_id,text\nd1,ba\nd1,da\n", "a.csv:3: an earlier record has the id"),
]


@pytest.mark.parametrize(("key", "name", "content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_with_its_key_and_cause(
    shared_workspace, key, name, content, message
):
    change = f"probes.{key}={shared_workspace.write(name, content)}"
    with pytest.raises(InputError) as caught:
        read(shared_workspace, *write_probes(shared_workspace.root), change)
    assert str(caught.value).startswith(f"probes.{key}: ")
    assert message in str(caught.value)


@pytest.fixture
def pairs(shared_workspace):
    path = shared_workspace.write("found.csv", "anchor,positive\nq,a\nq,b\nr,b\ns,c\ns,c\n")
    return read(shared_workspace, f"probes.p={{kind: retrieval, test: {path}, top_k: 2}}")["p"]


def score_embeddings(probe, embeddings):
    return scoring.score_embeddings(probe, embeddings, SimilarityFunction("cosine"))


def test_repeated_texts_of_pairs_are_one_query_or_document(pairs):
    assert pairs.texts == {"anchor": ["q", "r", "s"], "candidate": ["a", "b", "c"]}
    # The relevant documents are in places 1 and 3 for q, in place 2 for r, and in place 1 for s.
    queries, documents = np.array([[3, 1, 2], [3, 2, 1], [1, 2, 3]]), np.diag([1, 1, 9])
    second = 1 / math.log2(3)
    assert score_embeddings(pairs, {"anchor": queries, "candidate": documents}) == pytest.approx(
        {
            "ndcg_at_2": (1 / (1 + second) + second + 1) / 3,
            "recall_at_2": (1 / 2 + 1 + 1) / 3,
            "recall_at_1": (1 / 2 + 0 + 1) / 3,
        }
    )


def test_a_collapsed_model_scores_at_chance_and_a_diverged_one_has_no_score(pairs):
    scores = score_embeddings(pairs, dict.fromkeys(pairs.texts, np.ones((3, 4))))
    assert (scores["recall_at_1"], scores["recall_at_2"]) == pytest.approx((1 / 3, 2 / 3))
    scores = score_embeddings(pairs, dict.fromkeys(pairs.texts, np.full((3, 4), np.nan)))
    assert [math.isnan(score) for score in scores.values()] == [True] * 3


FLAG_EMBEDDING = [
    {"query": "who", "pos": ["a b", "c d"], "neg": ["x"]},
    {"query": "why", "pos": ["e f"], "neg": []},
]
TEVATRON = [
    {
        "query": record["query"],
        "positive_passages": [{"title": text[0], "text": text[2]} for text in record["pos"]],
    }
    for record in FLAG_EMBEDDING
]
SAME_PAIRS = {
    "flag.json": (json.dumps(FLAG_EMBEDDING), ""),
    "flag.csv": ("question,pos\nwho,\"['a b', 'c d']\"\nwhy,['e f']\n", ""),
    "tevatron.parquet": (parquet(TEVATRON), ""),
    "arrays.jsonl": ('["who", "a b"]\n["who", "c d"]\n["why", "e f"]\n', "header: false"),
    "bare.tsv": ("who\ta b\nwho\tc d\nwhy\te f\n", "header: false"),
    "labelled.csv": (
        "question,label,answer\nwho,1,a b\nwho,0,e f\nwho,1,c d\nhow,0,x\nwhy,1,e f\n",
        "text_field: [question, answer]",
    ),
    "graded.jsonl": (
        '{"query": "who", "docs": ["a b", "x", "c d"], "scores": [2, 1, 3]}\n'
        '{"query": "why", "docs": ["e f"], "scores": [2]}',
        "match_labels: 2+",
    ),
    "swapped.csv": ("a b,who\nc d,who\ne f,why\n", "header: false, text_field: [1, 0]"),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_retrieval_reads_the_layouts_that_training_reads(shared_workspace, name):
    content, keys = SAME_PAIRS[name]
    path = shared_workspace.write(name, content)
    probe = read(shared_workspace, f"probes.p={{kind: retrieval, test: {path}, {keys}}}")["p"]
    assert probe.texts == {"anchor": ["who", "why"], "candidate": ["a b", "c d", "e f"]}
    assert probe.targets == [[[0, 1], [1, 1]], [[2], [1]]]


@pytest.mark.parametrize(("name", "key"), [("graded.jsonl", "match_labels"), ("bare.tsv", "")])
def test_an_error_about_pairs_gives_the_probes_key(shared_workspace, name, key):
    path = shared_workspace.write(name, SAME_PAIRS[name][0])
    with pytest.raises(InputError, match=rf"probes\.p\.{key}"):
        read(shared_workspace, f"probes.p={{kind: retrieval, test: {path}}}")


def beir(workspace, name, qrels, keys=""):
    corpus = workspace.write("c.csv", "_id,text\na,ba\nb,be\nc,bi\nd,bo\n")
    queries = workspace.write("q.csv", "_id,text\na,ba\nq,da\nr,fa\n")
    files = f"corpus: {corpus}, queries: {queries}, qrels: {workspace.write(name, qrels)}"
    return read(workspace, f"probes.p={{kind: retrieval, top_k: 2, {files}, {keys}}}")["p"]


JUDGED = [{"doc_id": "b", "query_id": "q", "relevance": 2, "iteration": "0"}]
SAME_JUDGMENTS = {
    "trec.tsv": ("q\t0\tb\t2\n", ""),
    "spaces.tsv": ("q Q0 b 2\n", ""),
    "qrels.txt": ("q 0  b 2\r\n\r\n", ""),
    "titled.tsv": ("Our judgments\n\nq\t0\tb\t2\t\n", ""),
    "bare.csv": ("q,b,2\n", ""),
    "other.tsv": ("qid\tcid\tscore\nq\tb\t2\n", ""),
    "pandas.csv": (",topic,document,value\n0,q,b,2\n", ""),
    "judged.parquet": (parquet(JUDGED), ""),
    "named.csv": ("v,w,x,y,z\nb,2,q,0,0\n", "text_field: [x, v], label_field: w"),
}


@pytest.mark.parametrize("name", SAME_JUDGMENTS)
def test_judgments_are_read_under_any_header_or_none(shared_workspace, name):
    probe = beir(shared_workspace, name, *SAME_JUDGMENTS[name])
    assert (probe.texts["anchor"], probe.targets) == (["da"], [[[1], [2]]])


def test_scores_count_missing_documents_and_leave_out_the_query_itself(workspace):
    probe = beir(workspace, "a.tsv", QRELS + "a\tb\t1\nq\tgone\t2\nq\tc\t1\nr\td\t0\n")
    # The best documents are a and then b for the query a, and d and then c for the others.
    queries = np.array([[4, 3, 2, 1], [1, 2, 3, 4], [1, 2, 3, 4]])
    second = 1 / math.log2(3)
    assert score_embeddings(probe, {"anchor": queries, "candidate": np.eye(4)}) == pytest.approx(
        {
            "ndcg_at_2": (1 + second / (2 + second) + 0) / 3,
            "recall_at_2": (1 + 1 / 2 + 0) / 3,
            "recall_at_1": (1 + 0 + 0) / 3,
        }
    )
    assert probe.chance == pytest.approx(
        {
            "ndcg_at_2": ((1 + second) / 3 + (1 + second) / 4 / (2 + second)) / 3,
            "recall_at_2": (2 / 3 + 2 / 4 / 2) / 3,
            "recall_at_1": (1 / 3 + 1 / 4 / 2) / 3,
        }
    )
    assert beir(workspace, "b.tsv", "a\ta\n").targets == [[[0], [1]]]  # This one is judged.


def test_a_corpus_and_its_queries_may_have_no_header(workspace):
    files = {"corpus": "7\tba\n8\tbe\n", "queries": "1\tda\n", "qrels": "1\t0\t8\t1\n"}
    keys = ", ".join(f"{k}: {workspace.write(f'{k}.tsv', text)}" for k, text in files.items())
    probe = read(workspace, f"probes.p={{kind: retrieval, header: false, {keys}}}")["p"]
    assert probe.texts == {"anchor": ["da"], "candidate": ["ba", "be"]}
    assert probe.targets == [[[1], [1]]]


@pytest.mark.parametrize(
    ("labels", "keys", "kept"),
    [
        ("0 -1 1 2", "", "0 1 2"),
        ("yes - no ?", "", "yes no"),
        ("-1 1", "", "-1 1"),
        ("-2 -1 0 1 2", "", "-2 -1 0 1 2"),
        ("0 -1 1", "", None),
        ("a NA b", "", None),
        ("0 -1 1", "ignore_labels: -1", "0 1"),
        ("0 -1 1", "ignore_labels: []", "0 -1 1"),
    ],
)
def test_a_mark_for_no_label_is_not_a_class(shared_workspace, labels, keys, kept):
    rows = "".join(f"ba,{label}\n" for label in labels.split())
    path = shared_workspace.write("marks.csv", "text,label\n" + rows)
    if kept:
        assert classification(shared_workspace, path, keys)["p"].targets == [kept.split()] * 2
    else:
        with pytest.raises(InputError, match=r"probes\.p\.ignore_labels: .* may be a class"):
            classification(shared_workspace, path, keys)


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_rows_with_tabs_may_have_more_cells_than_are_read(workspace, suffix):
    rows = 'x\t4.5\t"ba\tbe, bi\tfrom\there\nx\t-1\tda\tde\nx\t0.0\t"fa" fe\tfi"\nx\t2\tga\tge\n'
    keys = "header: false, text_field: [2, 3], label_field: 1"
    path = workspace.write(f"a.{suffix}", rows)
    probe = read(workspace, f"probes.p={{kind: similarity, test: {path}, {keys}}}")["p"]
    assert probe.texts == {"anchor": ['"ba', '"fa" fe', "ga", "be, bi", 'fi"', "ge"]}
    assert probe.targets == [4.5, 0, 2]


def test_labelled_table_may_have_no_header(workspace):
    path = workspace.write("bare.csv", CSV.partition("\n")[2])
    probe = classification(workspace, path, "header: false, text_field: 0, label_field: 1")["p"]
    assert list(probe.texts.values()) == [TEXTS * 2]
    assert probe.targets == [["1", "0", "1"]] * 2
