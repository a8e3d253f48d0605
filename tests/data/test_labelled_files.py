"""Tagged sentences in each form in which they are published, and the mistakes in such files."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrain.errors import InputError
from pretrain.probes.registry import read_probes
from support.tasks import as_conll
from support.workspace import assert_refused

SENTENCES = [
    (["#", "Zoë", "Li", '"left', "#tag"], ["O", "B-PER", "I-PER", "O", "O"]),
    (["1", "=", "Rome"], ["O", "O", "B-LOC"]),
]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
CLEAN = as_conll(SENTENCES)
NUMBERED = [{"tokens": w, "ner_tags": list(map(NAMES.index, t))} for w, t in SENTENCES]
CONLL_2003 = "-DOCSTART- -X- -X- O\n\n" + as_conll(SENTENCES, gap=" NN I-NP ")
CONLLU = "".join(
    "# sent_id = 1\n#text = a b\n1-2\tboth"
    + "\t_" * 8
    + "\n"
    + "".join(
        f"{n}\t{w}\t_\t{t}\tx" + "\t_" * 5 + "\n"
        for n, (w, t) in enumerate(zip(*s, strict=True), 1)
    )
    + "9.1\telided\t_\tVERB"
    + "\t_" * 6
    + "\n\n"
    for s in SENTENCES
)
WITH_NAMES = f"label_names={json.dumps(NAMES)}"


def read(workspace, name, content, *keys):
    path = workspace.write(name, content)
    probe = (
        f"probes.p={{kind: tagging, train: {workspace.write('clean.conll', CLEAN)}, test: {path}}}"
    )
    config = workspace.config(probe, *(f"probes.p.{key}" for key in keys))
    records = read_probes(config.probes, config.data)["p"].task.parts["test"]
    return [(record.texts, record.label) for record in records]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


FORMS = {
    "tabs.conll": [as_conll(SENTENCES, separator="\t\n\n")],
    "windows.conll": [("\ufeff" + CLEAN.replace("\n", " \r\n").rstrip()).encode()],
    "utf-16.conll": [CLEAN.encode("utf-16")],
    "eng.train": [CONLL_2003],
    "comments.txt": ["# id 7 domain=en\n" + CONLL_2003.partition("\n\n")[2]],
    "ud.conllu.gz": [gzip.compress(CONLLU.encode())],
    "lists.jsonl": [as_lines({"words": words, "labels": tags} for words, tags in SENTENCES)],
    "spaces.jsonl": [as_lines({"text": " ".join(w), "tags": " ".join(t)} for w, t in SENTENCES)],
    "numbers.jsonl": [as_lines(NUMBERED), WITH_NAMES],
    "numbers.parquet": [as_parquet(NUMBERED), WITH_NAMES],
    "pandas.csv": [
        "tokens,tags\n"
        + "".join('"{}","{}"\n'.format(str(w).replace('"', '""'), t) for w, t in SENTENCES)
    ],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sentences(workspace, name):
    assert read(workspace, name, *FORMS[name]) == SENTENCES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.conll",
            CLEAN.replace("Li\tI-PER", "Li"),
            ":3: this line has 1 column, and the others have 2",
        ),
        ("a.conll", "a\tb\tO\n" + CLEAN, ":1: this line has 3 columns"),
        ("a.conllu", CONLLU.replace("\tx", "", 1), ":4: this line has 9 columns"),
        ("a.conll", CLEAN.replace("I-PER", "I_PER"), ":3: the tag 'I_PER' is not O"),
        ("a.conll", CLEAN.replace("B-LOC", "B-ORG"), ":9: the label 'B-ORG' does not occur in"),
        (
            "a.jsonl",
            as_lines([{"tokens": ["a", "b"], "tags": ["O"]}]),
            ":1: it has 2 words and 1 tags",
        ),
        ("a.jsonl", as_lines(NUMBERED), ":1: the tags are numbers"),
        ("a.conll", CLEAN.replace("-", "_"), ":2: the tag 'B_PER' is not O"),
        ("a.tsv", "word\ttag\na\tO\n", "set probes.p.format=conll"),
    ],
)
def test_a_mistake_is_refused_with_its_place(workspace, name, content, message):
    with pytest.raises(InputError) as refusal:
        read(workspace, name, content)
    assert name in str(refusal.value)
    assert message in str(refusal.value)


def test_a_bad_line_is_skipped_with_its_whole_sentence(workspace):
    content = CLEAN.replace("Li\tI-PER", "Li")
    assert read(workspace, "a.conll", content, "bad_records=skip") == SENTENCES[1:]


def test_a_known_entity_may_have_a_prefix_that_training_lacks(workspace):
    train, test = (
        workspace.write("a.conll", CLEAN),
        workspace.write("b.conll", "ba B-LOC\nbe I-LOC\n"),
    )
    workspace.train("out", "objective.name=tagging", f"data={{train: {train}, eval: {test}}}")
    metrics = json.loads(workspace.run("evaluate").stdout)
    assert (metrics["eval/count/tagging"], metrics["eval/recall"]) == (1, 0)


@pytest.mark.parametrize(
    ("objective", "held_out", "message"),
    [
        ("classification", "text,label\nba,1\nbe,7\n", "b.csv:3: the label '7' does not occur"),
        (
            "regression",
            "text,label\nba,1\nbe,high\n",
            "b.csv:3: 'label' holds 'high', not a number",
        ),
        ("classification", "text,label\n" + "ba [SEP] be,1\n" * 9, "data.special_tokens=token"),
    ],
)
def test_a_bad_record_of_an_objective_is_refused(workspace, objective, held_out, message):
    train = workspace.write("a.csv", "text,label\nba,0\nbe,1\n")
    data = f"data={{train: {train}, eval: {workspace.write('b.csv', held_out)}}}"
    assert_refused(workspace.run("train", f"objective.name={objective}", data), message)
