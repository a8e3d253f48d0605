"""Recall and nDCG of a ranking of a fixed corpus by cosine similarity."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pretrain.config.probes import RetrievalProbe
from pretrain.data.readers.fields import ANCHORS, POSITIVES
from pretrain.data.readers.labelled import (
    Column,
    ProbeFiles,
    as_label,
    as_number,
    as_text,
    as_text_or_nothing,
)
from pretrain.errors import SettingError
from pretrain.probes.base import COSINE_DECIMALS, Embeddings, Probe, unit_rows

QUERIES_AT_A_TIME = 64
# The queries' texts and the documents' texts by id, and each query's relevant documents with gains.
_Dataset = tuple[dict[str, str], dict[str, str], dict[str, dict[str, float]]]


class Retrieval(Probe):
    def __init__(self, config: RetrievalProbe, files: ProbeFiles) -> None:
        queries, corpus, gains = _read_pairs(config, files) if config.test else _read_beir(files)
        if len(corpus) < 2:
            raise SettingError(
                f"{files.key}.{'test' if config.test else 'corpus'}",
                "there is only one text to retrieve, so there is nothing to rank. Add more.",
            )
        numbers = {id_: number for number, id_ in enumerate(corpus)}
        self.config = config
        self.texts = {"anchor": [queries[id_] for id_ in gains], "candidate": [*corpus.values()]}
        self.targets = [
            [[numbers[id_] for id_ in relevant], list(relevant.values())]
            for relevant in gains.values()
        ]

    def describe(self) -> str:
        return f"{len(self.targets):,} queries and {len(self.texts['candidate']):,} documents"

    def score(self, embeddings: Embeddings) -> dict[str, float]:
        queries, corpus = unit_rows(embeddings["anchor"]), unit_rows(embeddings["candidate"])
        blocks = (
            (queries[start : start + QUERIES_AT_A_TIME] @ corpus.T).round(COSINE_DECIMALS)
            for start in range(0, len(queries), QUERIES_AT_A_TIME)
        )
        return self._mean_scores(chain.from_iterable(blocks))

    def score_by_chance(self) -> dict[str, float]:
        """If all documents tie, each score is its mean over all possible rankings."""
        return self._mean_scores([np.zeros(len(self.texts["candidate"]))] * len(self.targets))

    def _mean_scores(self, similarities: Iterable[NDArray[np.float64]]) -> dict[str, float]:
        from sklearn.metrics import ndcg_score

        k, rows = self.config.top_k, []
        for cosines, (documents, relevant_gains) in zip(similarities, self.targets, strict=True):
            gains = np.zeros(len(cosines))
            gains[documents] = relevant_gains
            # Only the top and the relevant documents affect a score, so the rest need no sorting.
            last = min(k + 1, len(cosines))
            is_kept = (cosines >= np.partition(cosines, -last)[-last]) | (gains > 0)
            cosines, gains = cosines[is_kept], gains[is_kept]
            ndcg = ndcg_score(gains[None], cosines[None], k=k)
            rows.append([ndcg, _recall(cosines, gains > 0, k), _recall(cosines, gains > 0, 1)])
        # With a `top_k` of 1, the two recalls are one score.
        return dict(zip(self.config.metrics, np.mean(rows, axis=0).tolist(), strict=False))


def _recall(cosines: NDArray[np.float64], is_relevant: NDArray[np.bool_], k: int) -> float:
    """Documents that tie share the places that are left, as they do in scikit-learn's nDCG."""
    ranked, found = np.sort(-cosines), -cosines[is_relevant]
    better, at_least_as_good = (
        ranked.searchsorted(found, "left"),
        ranked.searchsorted(found, "right"),
    )
    return float(np.clip((k - better) / (at_least_as_good - better), 0, 1).mean())


def _read_pairs(config: RetrievalProbe, files: ProbeFiles) -> _Dataset:
    """A text is its own id, so a query that is repeated has several relevant documents."""
    asked = config.text_field or (["0", "1"] if config.header is False else None)
    columns = [
        Column(asked[:1] if asked else ANCHORS, as_text, "text_field"),
        Column(asked[1:] if asked else POSITIVES, as_text, "text_field", has_items=True),
    ]
    gains: dict[str, dict[str, float]] = {}
    for query, positives in files.read("test", columns, lambda _, *texts: texts):
        gains.setdefault(query, {}).update(dict.fromkeys(positives, 1.0))
    return {q: q for q in gains}, {text: text for texts in gains.values() for text in texts}, gains


def _read_beir(files: ProbeFiles) -> _Dataset:
    # Published corpora have a few documents without any text.
    title = Column(["title"], as_text_or_nothing, is_optional=True)
    corpus = _texts_by_id(files, "corpus", [title, Column(["text"], as_text_or_nothing)])
    queries = _texts_by_id(files, "queries", [Column(["text"], as_text)])

    def judgment(_: str, query: str, document: str, score: float) -> tuple[str, str, float]:
        for id_, texts, part in ((query, queries, "queries"), (document, corpus, "corpus")):
            if id_ not in texts:
                raise ValueError(f"the id '{id_}' does not occur in {files.key}.{part}. Add it.")
        return query, document, score

    ids = [Column([name], as_label) for name in ("query-id", "corpus-id")]
    gains: dict[str, dict[str, float]] = {}
    for query, document, score in files.read(
        "qrels", [*ids, Column(["score"], as_number)], judgment
    ):
        if score > 0:
            gains.setdefault(query, {})[document] = score
    if not gains:
        raise SettingError(
            f"{files.key}.qrels", "no document is relevant. Give the relevant ones a score above 0."
        )
    return queries, corpus, gains


def _texts_by_id(files: ProbeFiles, part: str, columns: list[Column]) -> dict[str, str]:
    texts: dict[str, str] = {}

    def add(_: str, id_: str, *parts: str) -> None:
        text = " ".join(filter(None, parts))
        if texts.setdefault(id_, text) != text:
            raise ValueError(f"an earlier record has the id '{id_}' too. Give each its own id.")

    files.read(part, [Column(["_id", "id"], as_label), *columns], add)
    return texts
