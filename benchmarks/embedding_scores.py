"""STS-B's Spearman correlation and SciFact's nDCG at 10, by sentence-transformers' evaluators."""

import gzip
import json
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation


def records(path: Path) -> list[dict[str, Any]]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return list(map(json.loads, content.splitlines()))


def stsb_score(model: SentenceTransformer, data: Path) -> float:
    pairs = records(data / "stsb/test.jsonl")
    firsts, seconds, labels = ([p[f] for p in pairs] for f in ("sentence1", "sentence2", "score"))
    evaluator = evaluation.EmbeddingSimilarityEvaluator(firsts, seconds, labels)
    return float(evaluator(model)["spearman_cosine"])


def scifact_score(model: SentenceTransformer, data: Path) -> float:
    relevant: dict[str, set[str]] = {}
    for line in (data / "scifact/qrels/test.tsv").read_text().splitlines()[1:]:
        relevant.setdefault(line.split()[0], set()).add(line.split()[1])
    queries = {each["_id"]: each["text"] for each in records(data / "scifact/queries.jsonl")}
    documents = records(data / "scifact/corpus.jsonl.gz")
    corpus: dict[str, Any] = {each["_id"]: f"{each['title']} {each['text']}" for each in documents}
    evaluator = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, batch_size=8)
    return float(evaluator(model)["cosine_ndcg@10"])
