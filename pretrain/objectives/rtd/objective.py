"""Replaced token detection, as in ELECTRA (Clark et al., 2020) and DeBERTa-v3 (He et al., 2021).

A small generator fills in masked tokens by sampling, and the discriminator predicts whether each
token was replaced. The first loss is averaged over masked tokens, and the second over real tokens.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForMaskedLM

from pretrain.data.examples.base import Rows
from pretrain.data.tokenizer.base import Tokenizer, Vocabulary
from pretrain.errors import SettingError
from pretrain.models.architectures.registry import architecture_of
from pretrain.models.head import at_least_float32
from pretrain.models.source import ModelSource
from pretrain.objectives.base import Batch, Outcome, token_names
from pretrain.objectives.masked import (
    MaskedObjective,
    encoder_inputs,
    masked_pass,
    pad_tokens,
    padded_count,
)
from pretrain.objectives.masking import choose_positions, masked_batch, position_keys
from pretrain.objectives.rtd.discriminator import (
    HISTOGRAM_SIZE,
    build_discriminator,
    detection_logits,
    detection_metrics,
    histogram,
)
from pretrain.objectives.rtd.generator import (
    GENERATOR_FOLDER,
    check_generator,
    embedding_tables,
    embeddings_of_source,
    generator_source,
    gumbel_noise,
    report_start,
    sample_tokens,
    share_embeddings,
)
from pretrain.objectives.rtd.options import RtdOptions

COLLAPSED_RECALL = 0.01
COLLAPSED_AUC = 0.55


class ReplacedTokenDetection(MaskedObjective):
    Options = RtdOptions
    default_architecture = "electra"
    prefetches_batches = handles_packed_rows = allows_sparse_gradients = True

    def __init__(self, options: RtdOptions, source: ModelSource, vocabulary: Vocabulary) -> None:
        super().__init__(options, source, vocabulary)
        self.term_weights = {"mlm": options.mlm_weight, "rtd": options.rtd_weight}
        self.discriminator = build_discriminator(source)
        generator = generator_source(source, options)
        self.generator = generator.build(AutoModelForMaskedLM)
        report_start(generator, source)
        share_embeddings(self.generator, self.discriminator, options.embeddings, source)

    @classmethod
    def resolve(cls, options: RtdOptions, source: ModelSource, config: Any) -> dict[str, Any]:
        """The options' own defaults are ELECTRA's, and other model types follow DeBERTa-v3."""
        defaults = {key: getattr(options, key.partition(".")[2]) for key in options.keys_from_model}
        if source.config.model_type != "electra":
            is_narrow = (
                "generator_width" in options.model_fields_set and options.generator_width < 1
            )
            defaults = {
                "objective.generator_width": 1.0,
                "objective.generator_depth": 0.5,
                "objective.embeddings": "untied" if is_narrow else "disentangled",
            }
        if embeddings := embeddings_of_source(source, options):
            defaults["objective.embeddings"] = embeddings
        return defaults

    @classmethod
    def check(cls, options: RtdOptions, source: ModelSource) -> None:
        if reason := _why_unsuitable(source.config):
            raise SettingError(
                "objective.name",
                f"rtd cannot train a {source.config.model_type} model: {reason}. Set this key to "
                "mlm, or choose another model.",
            )
        generator_source(source, options)  # This refuses a mismatched one.

    @classmethod
    def extra_models(cls, options: RtdOptions) -> dict[str, str]:
        name = options.generator_init_from
        return super().extra_models(options) | ({"generator_init_from": name} if name else {})

    @classmethod
    def check_second_models(
        cls, options: Any, source: ModelSource, config: Any, tokenizer: Tokenizer
    ) -> None:
        super().check_second_models(options, source, config, tokenizer)
        check_generator(options, source, config, tokenizer)

    def networks(self) -> dict[str, Any]:
        return {"": self.discriminator, GENERATOR_FOLDER: self.generator}

    @property
    def predictor(self) -> Any:
        return self.generator

    def export_values(self) -> dict[Tensor, Tensor]:
        if self.options.embeddings != "disentangled":
            return {}
        tables = zip(
            embedding_tables(self.discriminator), embedding_tables(self.generator), strict=True
        )
        return {table.weight: (table.weight + shared.weight).detach() for table, shared in tables}

    def make_batch(self, rows: Rows) -> Batch:
        chosen = choose_positions(rows, self.vocabulary, self.options)
        mask_ratio = self.options.mask_token_ratio
        batch = masked_batch(rows, chosen, self.vocabulary, mask_ratio, random_ratio=0.0)
        batch.counts["rtd"] = int(rows.attention_mask.sum())
        # The noise is hundreds of numbers for each masked token, so the device computes it.
        keys = torch.from_numpy(position_keys(rows, "sample")[chosen].view(np.int64))
        batch.extras["sample_keys"] = keys
        return batch

    def forward(self, batch: Batch) -> Outcome:
        inputs, positions = encoder_inputs(batch), batch.extras["masked_positions"]
        token_count = padded_count(batch)
        masked_ids, keys = (
            pad_tokens(batch.extras[name], token_count) for name in ("masked_ids", "sample_keys")
        )
        noise = gumbel_noise(keys, self.generator.config.vocab_size)
        sample = partial(self._sample, masked_ids, noise)
        masked = masked_pass(self.generator, batch, sample)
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

    def statistic_sizes(self) -> dict[str, int]:
        return super().statistic_sizes() | {"detection": HISTOGRAM_SIZE}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        logits, replaced = outcome.outputs["logits"], outcome.outputs["replaced"]
        detection = histogram(logits, replaced, batch.inputs["attention_mask"])
        return super().statistics(batch, outcome) | {"detection": detection}

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        return super().metrics(totals, counts) | detection_metrics(totals["detection"])

    def sample_lines(
        self, batch: Batch, outputs: Mapping[str, Tensor], tokenizer: Any
    ) -> list[str]:
        (guesses,) = super().sample_lines(batch, outputs, tokenizer)
        # The discriminator reads the generator's samples, which need not be its best guesses.
        length = int(batch.inputs["attention_mask"].sum())
        tokens = token_names(tokenizer, outputs["corrupted_ids"][0, :length])
        for position, logit in enumerate(outputs["logits"][0, :length].tolist()):
            if outputs["replaced"][0, position]:
                tokens[position] = f"[{tokens[position]}: {'caught' if logit > 0 else 'missed'}]"
            elif logit > 0:
                tokens[position] = f"[{tokens[position]}: false alarm]"
        return [f"generator:     {guesses}", f"discriminator: {' '.join(tokens)}"]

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


def _why_unsuitable(config: Any) -> str | None:
    architecture = architecture_of(config)
    if architecture.has_decoder:
        return "it has a decoder as well as an encoder, and a discriminator is an encoder alone"
    if not architecture.has_plain_embeddings:
        return "its embeddings carry quantization scales, and cannot be added to a generator's"
    if not architecture.can_drop_layers:
        return "its first layers alone are not a valid model, so they cannot be the generator"
    return None


def _fill_in(input_ids: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    # torch's deterministic mode would refuse `Tensor.put`.
    return input_ids.flatten().index_copy(0, positions, tokens).view_as(input_ids)
