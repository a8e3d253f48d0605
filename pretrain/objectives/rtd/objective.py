"""Replaced token detection, as in ELECTRA (Clark et al., 2020) and DeBERTa-v3 (He et al., 2021).

A small generator fills in masked tokens by sampling, and the discriminator predicts whether each
token was replaced. The first loss is averaged over masked tokens, and the second over real tokens.
"""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForMaskedLM

from pretrain.config.objectives import RtdOptions
from pretrain.config.ramps import final_value
from pretrain.data.examples.base import ExampleSet, Rows
from pretrain.data.split import Split
from pretrain.data.tokenizer.base import Vocabulary
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of
from pretrain.models.flops import training_flops
from pretrain.models.hub import GENERATOR_FOLDER
from pretrain.models.kernels.vocabulary import at_least_float32
from pretrain.models.loading import ModelSource
from pretrain.objectives.base import Batch, Objective, Outcome, ratio
from pretrain.objectives.lazy_tensors import LazyTensors
from pretrain.objectives.masked_pass import encoder_inputs, masked_pass, pad_tokens, padded_count
from pretrain.objectives.masking import (
    choose_positions,
    mask_prob_of,
    masked_batch,
    position_keys,
    warn_about_unknown_words,
)
from pretrain.objectives.mlm.objective import count_correct
from pretrain.objectives.rtd.discriminator import build_discriminator, detection_logits
from pretrain.objectives.rtd.generator import (
    differing_embeddings,
    disentangle_embeddings,
    embedding_tables,
    generator_source,
    report_start,
    tie_embeddings,
)
from pretrain.objectives.rtd.metrics import HISTOGRAM_SIZE, detection_metrics, histogram
from pretrain.objectives.rtd.sampling import gumbel_noise, sample_tokens

log = logging.getLogger(__name__)

COLLAPSED_RECALL = 0.01
COLLAPSED_AUC = 0.55


class ReplacedTokenDetection(Objective):
    Options = RtdOptions
    default_architecture = "electra"
    prefetches_batches = True
    handles_packed_rows = True

    def __init__(self, options: RtdOptions, source: ModelSource, vocabulary: Vocabulary) -> None:
        options = options.for_architecture(source.config.model_type)
        super().__init__(options, source, vocabulary)
        self.term_weights = {"mlm": options.mlm_weight, "rtd": options.rtd_weight}
        self.discriminator = build_discriminator(source)
        generator = generator_source(source, options)
        self.generator = generator.build(AutoModelForMaskedLM)
        report_start(generator, source)
        if options.embeddings == "tied":
            if generator.folder and (
                replaced := differing_embeddings(self.generator, self.discriminator)
            ):
                log.warning(
                    "The generator in %s has embeddings of its own, which are replaced by the "
                    "discriminator's: %s. To keep them, set objective.embeddings to untied or "
                    "disentangled.",
                    *(generator.folder, ", ".join(replaced)),
                )
            tie_embeddings(self.generator, self.discriminator)
        elif options.embeddings == "disentangled":
            disentangle_embeddings(self.generator, self.discriminator, source.folder is not None)

    @classmethod
    def check(cls, options: RtdOptions, source: ModelSource) -> None:
        if reason := architecture_of(source.config).why_no_rtd:
            raise SettingError(
                "objective.name",
                f"rtd cannot train a {source.config.model_type} model: {reason}. Set this key to "
                "mlm, or choose another model.",
            )
        generator_source(source, options)  # This downloads it, and refuses a mismatched one.

    @classmethod
    def examples(cls, options: RtdOptions, split: Split) -> ExampleSet:
        examples = split.examples()
        warn_about_unknown_words(options, split, examples.corpus)
        return examples

    def networks(self) -> dict[str, Any]:
        return {"": self.discriminator, GENERATOR_FOLDER: self.generator}

    def export_values(self) -> dict[Tensor, Tensor]:
        if self.options.embeddings != "disentangled":
            return {}
        tables = zip(
            embedding_tables(self.discriminator), embedding_tables(self.generator), strict=True
        )
        return {own.weight: (own.weight + shared.weight).detach() for own, shared in tables}

    def make_batch(self, rows: Rows) -> Batch:
        chosen = choose_positions(rows, self.vocabulary, self.options)
        mask_ratio = self.options.mask_token_ratio
        batch = masked_batch(rows, chosen, self.vocabulary, mask_ratio, random_ratio=0.0)
        batch.counts["rtd"] = int(rows.attention_mask.sum())
        # The noise is hundreds of numbers for each masked token, so the device computes it.
        keys = torch.from_numpy(position_keys(rows, "sample")[chosen].view(np.int64))
        noise = partial(_noise, self.generator.config.vocab_size)
        extras = LazyTensors(batch.extras | {"sample_keys": keys}, {"noise": noise})
        return Batch(batch.inputs, batch.counts, extras, batch.mask_prob)

    def forward(self, batch: Batch) -> Outcome:
        inputs, positions = encoder_inputs(batch), batch.extras["masked_positions"]
        token_count = padded_count(self.generator, batch, mask_prob_of(batch, self.options))
        masked_ids, noise = (
            pad_tokens(batch.extras[n], token_count) for n in ("masked_ids", "noise")
        )
        sample = partial(self._sample, masked_ids, noise)
        masked = masked_pass(self.generator, batch, token_count, sample)
        assert masked.token_values is not None

        original_ids = _fill_in(inputs["input_ids"], positions, batch.extras["masked_ids"])
        corrupted_ids = _fill_in(inputs["input_ids"], positions, masked.token_values)
        replaced = corrupted_ids != original_ids  # A correctly sampled token is an original.

        corrupted = inputs | {"input_ids": corrupted_ids}
        logits = at_least_float32(detection_logits(self.discriminator, corrupted))
        losses = F.binary_cross_entropy_with_logits(logits, replaced.to(logits), reduction="none")
        summed_loss = (losses * inputs["attention_mask"]).sum()
        masked.outputs.update(
            corrupted_ids=corrupted_ids, replaced=replaced, logits=logits.detach()
        )
        return Outcome({"mlm": masked.loss, "rtd": summed_loss}, masked.outputs)

    def _sample(self, masked_ids: Tensor, noise: Tensor, logits: Tensor, tokens: slice) -> Tensor:
        """Sample a replacement for each of the masked tokens in the slice `tokens`."""
        if self.options.temperature != 1 or self.options.disallow_correct:
            logits = logits / self.options.temperature
            if self.options.disallow_correct:
                logits.scatter_(1, masked_ids[tokens, None], -math.inf)
        return sample_tokens(logits, noise[tokens])

    def count_training_flops(
        self, lengths: NDArray[np.int64], mask_prob: float | None = None
    ) -> float:
        head_ratio = final_value(self.options.mask_prob) if mask_prob is None else mask_prob
        generator = training_flops(self.generator, lengths, head_ratio)
        return generator + training_flops(self.discriminator, lengths)

    def statistic_sizes(self) -> dict[str, int]:
        return {"correct": 1, "detection": HISTOGRAM_SIZE}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        logits, replaced = outcome.outputs["logits"], outcome.outputs["replaced"]
        return {
            "correct": count_correct(batch, outcome),
            "detection": histogram(logits, replaced, batch.inputs["attention_mask"]),
        }

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        accuracy = ratio(totals["correct"], counts["mlm"])
        return {"masked_accuracy": accuracy, **detection_metrics(totals["detection"])}

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        recall, auc = metrics["discriminator_recall"], metrics["discriminator_auc"]
        if not (metrics["replaced_share"] and recall < COLLAPSED_RECALL and auc < COLLAPSED_AUC):
            return None
        size = "width" if self.discriminator.config.model_type == "electra" else "depth"
        return (
            f'The discriminator has collapsed to "always original" (recall {recall:.3f}, AUC '
            f"{auc:.2f}). If this persists, lower optimizer.lr or objective.generator_{size}, or "
            "lengthen the warm-up."
        )


def _noise(vocab_size: int, extras: Mapping[str, Tensor]) -> Tensor:
    return gumbel_noise(extras["sample_keys"], vocab_size)


def _fill_in(input_ids: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    # torch's deterministic mode would refuse `Tensor.put`.
    return input_ids.flatten().index_copy(0, positions, tokens).view_as(input_ids)


OBJECTIVE = ReplacedTokenDetection
