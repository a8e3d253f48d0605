"""The probes of tags and minimal pairs, the baselines without a network, and the loss per byte."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import ndcg_score
from transformers import AutoModelForMaskedLM, AutoTokenizer

from support.probes import CORPUS, QRELS, QUERIES, SIMILAR, write_probes, write_records
from support.tasks import SENTENCES, as_probe, first_pieces, seqeval_scores, write_tasks
from support.workspace import CONTRASTIVE, WORDS, assert_refused, read_metrics

_rng = random.Random(1)
PAIRS = [
    [" ".join(_rng.choices(WORDS, k=n % 5 + 1 + 60 * (n == 7))) for _ in "ab"] for n in range(30)
]


@pytest.fixture(scope="module")
def grammar(shared_workspace):
    records = [{"sentence_good": good, "sentence_bad": bad} for good, bad in PAIRS]
    path = write_records(shared_workspace.root / "blimp.jsonl", records)
    return f"probes.grammar={{kind: minimal_pairs, test: {path}}}"


@pytest.fixture(scope="module")
def run(shared_workspace, grammar):
    """The last metrics, the tokenizer and the model."""
    root = shared_workspace.root
    probes = [*write_probes(root), as_probe(write_tasks(root), "tagging"), grammar]
    out = shared_workspace.train("out", *probes, shared_workspace.with_eval)
    loaders = AutoTokenizer, AutoModelForMaskedLM
    return read_metrics(out)[-1], *(each.from_pretrained(out / "export") for each in loaders)


@torch.no_grad()
def test_minimal_pairs_are_scored_by_masking_each_token_in_turn(run):
    metrics, tokenizer, model = run

    def likelihood(text):
        ids = torch.tensor(tokenizer.encode(text))
        places = torch.arange(1, len(ids) - 1)
        copies = ids.repeat(len(places), 1).scatter(1, places[:, None], tokenizer.mask_token_id)
        return model(copies).logits.log_softmax(-1)[places - 1, places, ids[places]].sum().item()

    expected = np.mean([likelihood(good) > likelihood(bad) for good, bad in PAIRS])
    assert 0 < expected < 1
    assert metrics["probe/grammar/accuracy"] == expected
    assert metrics["probe_baseline/grammar/accuracy"] == 0.5  # Both have as many letters.


def test_minimal_pairs_need_a_model_that_predicts_tokens(shared_workspace, grammar):
    result = shared_workspace.run("train", grammar, *CONTRASTIVE, name="refused")
    assert_refused(result, "probes.grammar: it needs a model that predicts tokens")


@torch.no_grad()
def test_tags_are_fitted_on_first_pieces_and_compared_with_each_words_most_frequent_tag(run):
    metrics, tokenizer, model = run

    def states(words):
        ids, firsts = first_pieces(tokenizer, words)
        return model.bert(ids).last_hidden_state[0, firsts].numpy()

    rows = np.concatenate([states(words) for words, _ in SENTENCES["train"]])
    tagged = [pair for each in SENTENCES["train"] for pair in zip(*each, strict=True)]
    mean, deviation = rows.mean(0), rows.std(0)
    fitted = LogisticRegression(max_iter=200).fit((rows - mean) / deviation, [t for _, t in tagged])

    def usual(word):
        return (Counter(tag for w, tag in tagged if w == word) or Counter("O")).most_common(1)[0][0]

    sentences, tags = map(list, zip(*SENTENCES["test"], strict=True))
    for prefix, predicted in {
        "probe": [fitted.predict((states(s) - mean) / deviation).tolist() for s in sentences],
        "probe_baseline": [list(map(usual, words)) for words in sentences],
    }.items():
        for name, score in seqeval_scores(tags, predicted).items():
            assert metrics[f"{prefix}/tagging/{name}"] == pytest.approx(score)


def test_the_baselines_are_bm25_and_tf_idf(run):
    metrics = run[0]
    documents = [" ".join(parts).split() for parts in CORPUS.values()]
    mean_length = np.mean(list(map(len, documents)))

    def bm25(word, document):
        found, count = sum(word in each for each in documents), document.count(word)
        rarity = math.log(1 + (len(documents) - found + 0.5) / (found + 0.5))
        return rarity * 2.2 * count / (count + 1.2 * (0.25 + 0.75 * len(document) / mean_length))

    scores = [[sum(bm25(w, d) for w in QUERIES[q].split()) for d in documents] for q in QRELS]
    gains = [[QRELS[query].get(id_, 0) for id_ in CORPUS] for query in QRELS]
    assert metrics["probe_baseline/search/ndcg_at_4"] == pytest.approx(
        ndcg_score(gains, scores, k=4)
    )

    counts = np.array([[t.split().count(w) for w in WORDS] for *pair, _ in SIMILAR for t in pair])
    rows = counts * (1 + np.log((1 + len(counts)) / (1 + (counts > 0).sum(0))))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    expected = spearmanr((rows[::2] * rows[1::2]).sum(1), [score for *_, score in SIMILAR])[0]
    assert metrics["probe_baseline/alike/spearman"] == pytest.approx(expected)
    assert metrics["probe_baseline/topics/accuracy"] > 0.7 > metrics["probe_chance/topics/accuracy"]


def test_the_loss_per_byte_is_that_of_the_tokens_over_the_size_of_the_file(shared_workspace, run):
    metrics, tokenizer, _ = run
    text = (shared_workspace.root / "eval.txt").read_text()
    expected = metrics["eval/loss"] * len(tokenizer.tokenize(text)) / len(text.encode())
    assert metrics["eval/loss_per_byte"] == pytest.approx(expected)
    result = shared_workspace.run("evaluate")
    assert result.status == 0, result.stderr
    evaluated = json.loads(result.stdout)
    assert evaluated["eval/loss_per_byte"] == pytest.approx(expected)
