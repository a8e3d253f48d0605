"""Made-up tasks for probes, and their scores computed plainly from an export."""

import csv
import json
import math
import random

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from pretrain.callbacks.probes import TextEncoder
from support.jobs import command
from support.workspace import WORDS

_rng = random.Random(0)


def _text_about(topic):
    words = WORDS[8 * topic : 8 * topic + 12]  # Neighbouring topics have words in common.
    return " ".join(_rng.choices(words, k=_rng.choice([2, 3, 5, 9, 60])))


TRAIN = [(_text_about(topic), topic) for topic in [0, 0, 1, 2] * 12]
TEST = [(_text_about(topic), topic) for topic in [0, 1, 1, 2, 2] * 6]
SIMILAR = [(_text_about(0), _text_about(n % 4), 5 - n % 4 * 1.5) for n in range(16)]
CORPUS = {f"d{n}": (WORDS[n] * (n % 2), _text_about(n % 5)) for n in range(20)}
QUERIES = {f"q{n}": _text_about(n) for n in range(6)}  # The last one has no judgment.
QRELS = {f"q{n}": {f"d{n}": 2, f"d{n + 5}": 1, f"d{n + 10}": 0} for n in range(5)}


def write_table(path, header, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return path


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_probes(root):
    """Returns the overrides that add a probe of each kind."""
    train = write_table(root / "fit.csv", ["text", "label"], TRAIN)
    test = write_table(root / "score.csv", ["text", "label"], TEST)
    similar = write_table(root / "similar.csv", ["sentence1", "sentence2", "score"], SIMILAR)
    documents = [{"_id": id_, "title": a, "text": b} for id_, (a, b) in CORPUS.items()]
    corpus = write_records(root / "corpus.jsonl", documents)
    queries = write_records(root / "q.jsonl", [{"_id": i, "text": t} for i, t in QUERIES.items()])
    judgments = [(query, *each) for query, own in QRELS.items() for each in own.items()]
    qrels = write_table(root / "qrels.tsv", ["query-id", "corpus-id", "score"], judgments, "\t")
    return [
        f"probes.topics={{kind: classification, train: {train}, test: {test}}}",
        f"probes.alike={{kind: similarity, test: {similar}}}",
        f"probes.search={{kind: retrieval, corpus: {corpus}, queries: {queries}, qrels: {qrels}}}",
        "probes.search.top_k=4",
    ]


def plain_scores(export, pooling="mean"):
    """Stock transformers embeds one text at a time, and the metrics are written out."""
    tokenizer, model = AutoTokenizer.from_pretrained(export), AutoModel.from_pretrained(export)

    @torch.no_grad()
    def embed(texts, pooling):
        inputs = [tokenizer(t, truncation=True, max_length=48, return_tensors="pt") for t in texts]
        states = [model(**each).last_hidden_state[0].double().numpy() for each in inputs]
        return np.array([s[0] if pooling == "cls" else s.mean(0) for s in states])

    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    def ranks(values):
        return [sum(o < v for o in values) + sum(o == v for o in values) / 2 for v in values]

    train, test = (embed([text for text, _ in rows], pooling) for rows in (TRAIN, TEST))
    if (export / "modules.json").exists():  # The export of an embedding model normalizes.
        train, test = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (train, test))
    train, test = ((rows - train.mean(0)) / train.std(0) for rows in (train, test))
    guesses = LogisticRegression(max_iter=1000).fit(train, [y for _, y in TRAIN]).predict(test)
    labels = np.array([y for _, y in TEST])
    f1 = [
        2 * sum((guesses == y) & (labels == y)) / (sum(guesses == y) + sum(labels == y))
        for y in range(3)
    ]
    cosines = [cosine(*embed(pair, pooling)) for *pair, _ in SIMILAR]
    documents = embed([" ".join(parts) for parts in CORPUS.values()], pooling)
    found = []
    for query, gains in QRELS.items():
        vector = embed([QUERIES[query]], pooling)[0]
        order = sorted(zip([-cosine(vector, d) for d in documents], CORPUS, strict=True))
        top = [gains.get(id_, 0) for _, id_ in order[:4]]
        dcg = sum(gain / math.log2(place + 2) for place, gain in enumerate(top))
        found.append([dcg / (2 + 1 / math.log2(3)), np.count_nonzero(top) / 2, bool(top[0]) / 2])
    names = ["probe/search/ndcg_at_4", "probe/search/recall_at_4", "probe/search/recall_at_1"]
    return {
        "probe/topics/accuracy": np.mean(guesses == labels),
        "probe/topics/macro_f1": np.mean(f1),
        "probe/alike/spearman": np.corrcoef(ranks(cosines), ranks([s for *_, s in SIMILAR]))[0, 1],
        **dict(zip(names, np.mean(found, axis=0), strict=True)),
    }


def scores_in(metrics, prefix="probe/"):
    """The metrics with this prefix, under the names of the scores."""
    return {
        "probe/" + n.removeprefix(prefix): v for n, v in metrics.items() if n.startswith(prefix)
    }


def texts_encoded(group, arguments):
    """A job that returns a command's output, and the texts that this worker encoded for it."""
    texts, tokenize = [], TextEncoder._tokenize

    def watched(encoder, batch, max_length):
        texts.extend(batch)
        return tokenize(encoder, batch, max_length)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TextEncoder, "_tokenize", watched)
        return command(group, arguments).stdout, texts
