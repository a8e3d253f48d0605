"""The keys of the probes, and the names of their scores. Every score is better when higher."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from pretrain.config.corpora import Encoding, FieldName, Labels, numbers_as_names
from pretrain.config.values import Count, FilePatterns, Integer, OneOrMore, Section, Text

METRIC_PREFIX = "probe/"
# The baselines of a score have its name, with one of these in place of its prefix.
STEP_0_PREFIX, CHANCE_PREFIX, BASELINE_PREFIX = "probe_step_0/", "probe_chance/", "probe_baseline/"
TEACHER_PREFIX = "probe_teacher/"
BASELINES = {
    "teacher": TEACHER_PREFIX,
    "step 0": STEP_0_PREFIX,
    "chance": CHANCE_PREFIX,
    "no network": BASELINE_PREFIX,
}
OF_TEACHER = "_of_teacher"  # A teacher's held-out metric has the student's name, and then this.


def _two_fields(value: object) -> object:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("expected the names of two columns, as in [question, answer].")
    return numbers_as_names(value)


_TwoFields = Annotated[list[Text], BeforeValidator(_two_fields)]
_Fields = Annotated[OneOrMore[Text], BeforeValidator(numbers_as_names)]


class ProbeBase(Section):
    """A small labelled task that is [scored on the frozen encoder](monitoring.md#probes) at each
    evaluation. You can add, change and remove probes when you resume a run."""

    kind: Literal["classification", "similarity", "retrieval", "tagging", "minimal_pairs"]
    """It decides which other keys exist."""
    max_length: Annotated[Integer, Field(ge=3)] | None = None
    """Texts are truncated to this many tokens. The default is `data.max_length`. A sentence to tag
    is divided into rows of this length instead, and minimal pairs are read whole."""
    format: Literal["jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet", "conll"] | None = None
    """By default, the suffix of each file decides its format."""
    header: bool | None = None
    """`false` says that CSV and TSV files have no header, or that JSON records are arrays.
    `text_field` and `label_field` then count the columns from 0."""
    encoding: Encoding | None = None
    """The encoding of every file that has no byte-order mark, such as `cp1252`. The default is
    UTF-8."""
    bad_records: Literal["error", "skip"] | None = None
    """A record that cannot be used is an error by default. `skip` drops and counts it."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """The last part of the name of each score."""
        raise NotImplementedError

    def sizes_among(self, sizes: Sequence[int]) -> Sequence[int]:
        """The Matryoshka sizes at which it is scored too. Only some kinds compare embeddings."""
        return sizes if self.kind in ("similarity", "retrieval") else ()


class ClassificationProbe(ProbeBase):
    """Fits a logistic regression, and scores `accuracy` and `macro_f1`."""

    train: FilePatterns
    """The labelled texts to fit on: a file, a folder, a glob pattern, or a list of those."""
    test: FilePatterns
    """The labelled texts to score. Each of their labels must occur in `train`."""
    dev: FilePatterns | None = None
    """`pretrain finetune` chooses its rate on these texts. The default is a tenth of `train`."""
    text_field: _Fields = Field(default=["text"])
    """The column that holds the text. Several columns are joined with spaces, but fine-tuning reads
    two as a pair."""
    label_field: FieldName = "label"
    """The column that holds the label: a string, a number or a boolean."""
    ignore_labels: Labels | None = None
    """The marks of records that have no label and are left out, or `[]` for none. By default, the
    usual marks are left out, and one that may also be a class is refused."""
    label_names: Labels | None = None
    """The names of classes that the files give as numbers, from 0 on."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("accuracy", "macro_f1")


class SimilarityProbe(ProbeBase):
    """Scores `spearman`, the rank correlation of the model's similarities with the labels."""

    test: FilePatterns
    """The labelled pairs of texts: a file, a folder, a glob pattern, or a list of those."""
    train: FilePatterns | None = None
    """With these pairs, `pretrain finetune` trains the objective `regression` on the task."""
    dev: FilePatterns | None = None
    """It chooses its rate on these pairs. The default is a tenth of `train`."""
    text_field: _TwoFields = Field(default=["sentence1", "sentence2"])
    """The two columns that hold the texts."""
    label_field: FieldName = "score"
    """The column that says how similar they are: a number or a boolean."""
    ignore_labels: Labels | None = None
    """The marks of pairs that have no score, as in a classification probe."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("spearman",)


class RetrievalProbe(ProbeBase):
    """Ranks a corpus by similarity, and scores `ndcg_at_K`, `recall_at_K` and `recall_at_1`.
    It takes either `test`, or the three files of a BEIR dataset."""

    test: FilePatterns | None = None
    """Pairs of a query and a text that answers it. All of those texts form the corpus."""
    text_field: _Fields | None = None
    """The columns of the query and its answer in `test`, [as for training](data.md#pairs), or of
    their ids in `qrels`."""
    label_field: FieldName | None = None
    """The column of `test` that says whether a pair matches, or that of the scores in `qrels`."""
    match_labels: Labels | None = None
    """The labels of the pairs in `test` that match, as in `data.match_labels`."""
    corpus: FilePatterns | None = None
    """BEIR's documents, with the fields `_id`, `text` and perhaps `title`."""
    queries: FilePatterns | None = None
    """BEIR's queries, with the fields `_id` and `text`. Only those in `qrels` are scored."""
    qrels: FilePatterns | None = None
    """The judgments: a query's id, a document's id and a score, or TREC's four columns."""
    top_k: Count = 10
    """The K in the names of the scores: how many of the first results count."""

    @property
    def metrics(self) -> tuple[str, ...]:
        names = (f"ndcg_at_{self.top_k}", f"recall_at_{self.top_k}", "recall_at_1")
        return tuple(dict.fromkeys(names))

    @model_validator(mode="after")
    def _check_layout(self) -> RetrievalProbe:
        beir = {"corpus": self.corpus, "queries": self.queries, "qrels": self.qrels}
        missing = [key for key, files in beir.items() if not files]
        if len(missing) != (len(beir) if self.test else 0):
            raise ValueError(
                "give either test, a file of queries with their positives, or all three of corpus, "
                "queries and qrels."
            )
        if self.qrels and (self.match_labels or (self.text_field and len(self.text_field) != 2)):
            raise ValueError("qrels takes no match_labels, and two columns of ids in text_field.")
        return self


class TaggingProbe(ProbeBase):
    """Fits a logistic regression on each word, and scores `f1`, `precision`, `recall` and
    `accuracy`."""

    train: FilePatterns
    """The [tagged sentences](finetuning.md#labelled-files) to fit on."""
    test: FilePatterns
    """The tagged sentences to score."""
    dev: FilePatterns | None = None
    """`pretrain finetune` chooses its rate on these. The default is a tenth of `train`."""
    text_field: _Fields | None = None
    """The column that holds the words. The default is `tokens`, `words` or `text`."""
    label_field: FieldName | None = None
    """The column that holds the tags. The default is `tags`, `ner_tags`, `labels` or `label`."""
    label_names: Labels | None = None
    """The names of tags that the files give as numbers, from 0 on."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("f1", "precision", "recall", "accuracy")


class MinimalPairsProbe(ProbeBase):
    """Scores `accuracy`: how often the right sentence of a pair is likelier than the wrong one."""

    test: FilePatterns
    """The pairs of sentences, such as BLiMP's files."""
    text_field: _TwoFields = Field(default=["sentence_good", "sentence_bad"])
    """The columns of the right sentence and of the wrong one."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("accuracy",)


PROBE_KINDS: dict[str, type[ProbeBase]] = {
    "classification": ClassificationProbe,
    "similarity": SimilarityProbe,
    "retrieval": RetrievalProbe,
    "tagging": TaggingProbe,
    "minimal_pairs": MinimalPairsProbe,
}


def score_name(probe_name: str, metric: str, prefix: str = METRIC_PREFIX) -> str:
    return f"{prefix}{probe_name}/{metric}"


def metric_at_size(metric: str, size: int) -> str:
    """The name of a metric that is measured on the first `size` dimensions of the embeddings."""
    return f"dim_{size}_{metric}"


def probe_metric_names(probes: Mapping[str, ProbeBase], sizes: Sequence[int] = ()) -> list[str]:
    """The names of all scores that the probes give, such as `probe/intents/accuracy`."""
    names = []
    for name, probe in probes.items():
        shortened = [metric_at_size(m, n) for n in probe.sizes_among(sizes) for m in probe.metrics]
        names += [score_name(name, metric) for metric in (*probe.metrics, *shortened)]
    return names


def _kind_of(probe: Any) -> str:
    kind = probe.get("kind") if isinstance(probe, dict) else getattr(probe, "kind", None)
    return f"<{kind}>"


def _check_names(probes: Any) -> Any:
    """A probe that is set to null is removed."""
    example = "{intents: {kind: classification, train: a.csv, test: b.csv}}"
    if not isinstance(probes, dict) or isinstance(probes.get("kind"), str):
        raise ValueError(f"each probe needs a name, as in {example}.")
    for name in probes:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(
                f"'{name}' cannot be part of a metric's name. Use letters, digits, _ and -."
            )
    return {name: probe for name, probe in probes.items() if probe is not None}


ProbeConfig = Annotated[
    Annotated[ClassificationProbe, Tag("<classification>")]
    | Annotated[SimilarityProbe, Tag("<similarity>")]
    | Annotated[RetrievalProbe, Tag("<retrieval>")]
    | Annotated[TaggingProbe, Tag("<tagging>")]
    | Annotated[MinimalPairsProbe, Tag("<minimal_pairs>")],
    Discriminator(
        _kind_of,
        custom_error_type="probe_kind",
        custom_error_message=f"set its kind to one of {', '.join(PROBE_KINDS)}.",
    ),
]
Probes = Annotated[
    dict[str, ProbeConfig],
    BeforeValidator(_check_names),
    AfterValidator(lambda probes: dict(sorted(probes.items()))),
]
