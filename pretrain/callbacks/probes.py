"""Scores the probes. The workers share the encoding, and worker 0 fits and scores.

The micro-batches depend only on the texts and their size, and so do not depend on the worker count.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from threadpoolctl import threadpool_limits
from torch import Tensor

from pretrain.callbacks.base import Callback
from pretrain.checkpoint.state import State
from pretrain.config.probes import (
    BASELINE_PREFIX,
    CHANCE_PREFIX,
    METRIC_PREFIX,
    STEP_0_PREFIX,
    metric_at_size,
    score_name,
)
from pretrain.data.examples.labelled import NO_LABEL, Row, sentence_rows, stack_rows, text_rows
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.distributed.group import Group
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import usable_positions
from pretrain.models.encoder import hidden_states
from pretrain.objectives.base import Batch, Objective
from pretrain.probes.base import LIKELIHOOD, PLAIN, WORDS, Embeddings, Probe
from pretrain.probes.similarity_function import SimilarityFunction
from pretrain.training.evaluation import evaluating
from pretrain.training.hardware import Hardware
from pretrain.update.gathering import gather_views

log = logging.getLogger(__name__)

BATCHES_PER_ROUND = 8  # The micro-batches that a worker encodes between two checks for a stop.
ScoresByDigest = Mapping[str, Mapping[str, float]]


class Probes(Callback):
    class State(BaseModel):
        at_step_0: dict[str, dict[str, float]] = {}  # The scores, by the digest of each task.

    def on_start(self) -> None:
        for name, probe in self.plan.probes.items():
            if self.step and probe.digest not in self.state.at_step_0:
                log.info("The probe %s is new or has changed, so it has no score at step 0.", name)

    def evaluate(self) -> dict[str, float]:
        trainer, probes = self.trainer, self.plan.probes
        encoder = TextEncoder(
            trainer.objective,
            self.plan.inputs.tokenizer,
            self.plan.step(self.step).stage.config.micro_batch_size,
            trainer.hardware,
            trainer.group,
            self.run.stop.interrupt_evaluation,
        )
        similarity = SimilarityFunction(trainer.objective.similarity_function)
        # The scores of step 0 are what the trained model is compared with.
        trainer.objective.switch_to(self.plan.objective_at(self.step or self.plan.step_count))
        scores = score_probes(probes, encoder, similarity)
        trainer.objective.switch_to(self.plan.objective_at(self.step))
        if self.step == 0:
            self.state.at_step_0 = scores_by_digest(probes, scores)
        return scores | metrics_of_tasks(probes, self.state.at_step_0, STEP_0_PREFIX)


@dataclass(frozen=True)
class TextEncoder:
    """Every worker must make the same calls. `between_batches` is called equally often on each."""

    objective: Objective
    tokenizer: Tokenizer
    micro_batch_size: int
    hardware: Hardware
    group: Group
    between_batches: Callable[[], None] = lambda: None

    def embed(self, texts: Sequence[str], role: str, max_length: int) -> NDArray[np.float32]:
        """Returns the rows of the texts on worker 0, and no rows on the other workers."""
        group, distinct = self.group, sorted(set(texts), key=lambda text: (-len(text), text))
        batches, start = [], 0
        while start < len(distinct):  # Short texts fill a micro-batch of about as many tokens.
            length = min(max_length, len(distinct[start]) // 2 + 2)
            batches.append(distinct[start : start + self.micro_batch_size * max_length // length])
            start += len(batches[-1])
        round_size, parts = BATCHES_PER_ROUND * group.size, []
        with evaluating(self.objective, self.hardware):
            for first in range(0, len(batches), round_size):
                self.between_batches()
                numbers = range(len(batches))[first : first + round_size][group.rank :: group.size]
                local = {n: self._encode(batches[n], role, max_length) for n in numbers}
                gathered, _ = gather_views({role: local}, group, "probe", like=torch.empty(0))
                if group.rank == 0:
                    parts.append(gathered[role].numpy())
        if group.rank:
            return np.empty(0, np.float32)
        counts = [text.count("\t") + 1 if role == WORDS else 1 for text in distinct]
        rows = dict(zip(distinct, np.split(np.concatenate(parts), np.cumsum(counts)), strict=False))
        return np.concatenate([rows[text] for text in texts])

    def _encode(self, texts: Sequence[str], role: str, max_length: int) -> Tensor:
        network = self.objective.networks()[""]
        if role == LIKELIHOOD:  # Truncation might remove all that sets a pair's sentences apart.
            inputs = self._tokenize(texts, usable_positions(network.config))
            return self.objective.log_likelihoods(inputs)[:, None]
        if role == WORDS:
            words = [text.split("\t") for text in texts]
            rows = sentence_rows(
                words, [[0] * len(each) for each in words], self.tokenizer, max_length
            )
            inputs = self._inputs(list(chain(*rows)), max_length)
            return hidden_states(network, inputs)[inputs["marks"] != NO_LABEL]
        tokenize = partial(self._tokenize, max_length=max_length)
        return self.objective.embed_texts(texts, "text" if role == PLAIN else role, tokenize)

    def _tokenize(self, texts: Sequence[str], max_length: int) -> dict[str, Tensor]:
        rows, _ = text_rows([[text] for text in texts], self.tokenizer, max_length)
        return {name: t for name, t in self._inputs(rows, max_length).items() if name != "marks"}

    def _inputs(self, rows: Sequence[Row], max_length: int) -> dict[str, Tensor]:
        arrays = map(
            torch.from_numpy, stack_rows(rows, self.tokenizer.vocabulary.pad_id, max_length)
        )
        inputs = dict(zip(("input_ids", "attention_mask", "marks"), arrays, strict=True))
        return Batch(inputs, {}).to(self.hardware.device).inputs


def score_probes(
    probes: Mapping[str, Probe], encoder: TextEncoder, similarity: SimilarityFunction
) -> dict[str, float]:
    """Every worker must call this, and all get the scores and their baselines."""
    group = encoder.group
    metrics: dict[str, float] = {}
    for name, probe in probes.items():
        if len(set(group.gather_values("probe digests", probe.digest))) > 1:
            raise SettingError(
                f"probes.{name}", "its files differ between the hosts. Copy the same ones to each."
            )
        embeddings = {
            role: encoder.embed(texts, role, probe.config.max_length)
            for role, texts in probe.texts.items()
        }
        sizes = probe.config.sizes_among(encoder.objective.embedding_sizes)
        local = None if group.rank else _all_scores(probe, embeddings, sizes, similarity)
        for prefix, scores in group.gather_values("probe scores", local)[0].items():
            metrics |= _named(prefix, name, scores)
    return metrics


def _all_scores(
    probe: Probe, embeddings: Embeddings, sizes: Sequence[int], similarity: SimilarityFunction
) -> dict[str, dict[str, float]]:
    """By their prefixes: the scores and the baselines, also for each size of the embeddings."""
    scores = score_embeddings(probe, embeddings, similarity)
    chance, baseline = dict(probe.chance), dict(probe.baseline)
    for size in sizes:
        shortened = {role: rows[:, :size] for role, rows in embeddings.items()}
        for metric, value in score_embeddings(probe, shortened, similarity).items():
            name = metric_at_size(metric, size)
            scores[name], chance[name], baseline[name] = value, chance[metric], baseline[metric]
    return {METRIC_PREFIX: scores, CHANCE_PREFIX: chance, BASELINE_PREFIX: baseline}


def score_embeddings(
    probe: Probe, embeddings: Embeddings, similarity: SimilarityFunction
) -> dict[str, float]:
    if not all(np.isfinite(rows).all() for rows in embeddings.values()):
        return dict.fromkeys(probe.config.metrics, math.nan)
    # The limit covers only libraries that are loaded, and scikit-learn loads SciPy's BLAS.
    import scipy.linalg  # noqa: F401

    # The thread count would change the rounding, and a worker's cores depend on the worker count.
    with threadpool_limits(1, user_api="blas"):
        return probe.score(embeddings, similarity)


def scores_by_digest(probes: Mapping[str, Probe], metrics: Mapping[str, float]) -> ScoresByDigest:
    """In this form a score is found again only for the same task, even under another name."""
    prefixes = {probe.digest: score_name(name, "") for name, probe in probes.items()}
    return {
        digest: {n.removeprefix(prefix): v for n, v in metrics.items() if n.startswith(prefix)}
        for digest, prefix in prefixes.items()
    }


def metrics_of_tasks(
    probes: Mapping[str, Probe], scores: ScoresByDigest, prefix: str
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, probe in probes.items():
        metrics |= _named(prefix, name, scores.get(probe.digest, {}))
    return metrics


def _named(prefix: str, probe_name: str, scores: Mapping[str, float]) -> dict[str, float]:
    return {score_name(probe_name, metric, prefix): value for metric, value in scores.items()}


def stored_step_0_metrics(probes: Mapping[str, Probe], state: State) -> dict[str, float]:
    with suppress(ValueError):
        scores = Probes.State(**state.callbacks.get("probes", {})).at_step_0
        return metrics_of_tasks(probes, scores, STEP_0_PREFIX)
    return {}
