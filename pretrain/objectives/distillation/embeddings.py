"""A student learns to give each text the teacher's embedding (Reimers and Gurevych, 2020).

Each model reads the text with its own tokenizer. The student gets the teacher's pooling, prompts
and dense layers, and before those layers a projection if it has another width. So its export can
search an index that the teacher has built.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

from pretrain.data.examples.labelled import stack_rows, text_rows
from pretrain.data.examples.prompts import row_format
from pretrain.data.examples.texts import Text, TextExamples, TextRows, TextSet
from pretrain.data.split import Split
from pretrain.data.tokenizer.base import Tokenizer, Vocabulary
from pretrain.data.tokenizer.loading import with_lowercasing
from pretrain.errors import SettingError
from pretrain.files import value_digest
from pretrain.models.architectures.registry import usable_positions
from pretrain.models.encoder import hidden_states
from pretrain.models.head import at_least_float32
from pretrain.models.layout import inputs_to_device, to_device
from pretrain.models.source import ModelSource
from pretrain.models.weights import record_of
from pretrain.objectives.base import Batch, Outcome, ratio
from pretrain.objectives.distillation.base import TEACHER_KEY, Distillation
from pretrain.objectives.distillation.options import DistillEmbeddingsOptions
from pretrain.objectives.distillation.store import CRC_BYTES, EmbeddingStore
from pretrain.objectives.options import Prompts
from pretrain.objectives.sentence_head import SentenceHead, Tokenize
from pretrain.objectives.sentence_model import (
    Dense,
    SentenceModel,
    continued_model,
    read_sentence_model,
    width_of,
)

log = logging.getLogger(__name__)

BATCH_SIZE = 64
LONGEST_DEFAULT_ROW = 512  # A micro-batch must fit the longest rows, and would be tiny beyond this.


@dataclass(frozen=True, kw_only=True)
class TextBatch(Batch):
    texts: Sequence[Text]
    text_set: TextSet


class DistillEmbeddings(Distillation):
    """The teacher is an instance of this class too, with no teacher of its own."""

    Options = DistillEmbeddingsOptions
    frozen_models: ClassVar[Mapping[str, Any]] = {"teacher": AutoModel}
    prefetches_batches = allows_sparse_gradients = True

    def __init__(
        self, options: DistillEmbeddingsOptions, source: ModelSource, vocabulary: Vocabulary
    ) -> None:
        super().__init__(options, source, vocabulary)
        self.term_weights = {"distill": 1.0}
        self.encoder = source.build(AutoModel)
        if options.teacher:
            self.head = self._head_like_teachers(source)
        else:
            self.head = SentenceHead(_teacher_model(options, source), source.folder, source.dtype)
        self._stores: dict[str, EmbeddingStore] = {}
        self._store_folder: Path | None = None
        self._embeds_texts_alone = False

    def build_frozen(self, key: str, source: ModelSource) -> "DistillEmbeddings":
        self.teacher_tokenizer = _teacher_tokenizer(self.options, source)
        options = self.options.with_values({"teacher": ""})
        return DistillEmbeddings(options, source, self.teacher_tokenizer.vocabulary)

    def _head_like_teachers(self, source: ModelSource) -> SentenceHead:
        """A student that has the same layers already, as at a resume, keeps their weights."""
        model, own = self.teacher.head.model, read_sentence_model(source)
        sizes = [
            len(model.pooling) * width_of(each) for each in (self.encoder, self.teacher.encoder)
        ]
        if needs_projection := sizes[0] != sizes[1]:
            linear = Dense(
                in_features=sizes[0],
                out_features=sizes[1],
                activation_function="torch.nn.modules.linear.Identity",
            )
            model = replace(model, layers={"projection": linear, **model.layers})
        if own and own.has_modules_of(model):
            return SentenceHead(replace(model, layers=own.layers), source.folder, source.dtype)
        if own:
            log.info("The student gets the teacher's pooling and dense layers in place of its own.")
        if needs_projection:
            new_names = [*record_of(self.encoder).new_names, "a projection to the teacher's size"]
            self.encoder.build_record = replace(record_of(self.encoder), new_names=new_names)
        head = SentenceHead(model, None, source.dtype)
        for layer, trained in zip(head.layers[::-1], self.teacher.head.layers[::-1], strict=False):
            layer.load_state_dict(trained.state_dict())
        return head

    def train(self, mode: bool = True) -> Self:
        """Dropout is off in eval mode, and the config keeps its rates for later fine-tuning."""
        super().train(mode)
        for module in () if self.options.dropout else self.encoder.modules():
            module.training = mode and getattr(module, "gradient_checkpointing", False)
        return self

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.head.use_tokenizer(tokenizer)
        if tokenizer.reads_special_tokens:
            self.teacher_tokenizer = Tokenizer(self.teacher_tokenizer.folder, True)
        self.teacher.head.use_tokenizer(self.teacher_tokenizer)

    @classmethod
    def resolve(
        cls, options: DistillEmbeddingsOptions, source: ModelSource, config: Any
    ) -> dict[str, Any]:
        if source.is_checkpoint:  # The stored run has settled all of these.
            return {}
        model = _teacher_model(options, source.load(options.teacher, TEACHER_KEY))
        assert model.max_length is not None
        return {
            "train.batch_size": None if config.scaling_rules else BATCH_SIZE,
            "data.layout": "lines",
            "data.document": "record",  # So a held-out fraction takes single lines of plain text.
            "data.max_length": min(
                model.max_length, usable_positions(source.config), LONGEST_DEFAULT_ROW
            ),
            "objective.prompts": model.settings.training_prompts,
            "objective.dropout": any("dropout" in name for name in config.model.config),
        }

    @classmethod
    def default_rate(cls, model_config: Any) -> float:
        """docs/small-models.md has the runs that this fits."""
        width = getattr(model_config, "hidden_size", 768)
        return float(f"{min(1e-3, 5e-4 * (384 / width) ** 2):.0e}")

    @classmethod
    def lowercases(cls, options: DistillEmbeddingsOptions, source: ModelSource) -> bool:
        return bool((model := read_sentence_model(source)) and model.lowercase)

    @classmethod
    def check_second_models(
        cls, options: Any, source: ModelSource, config: Any, tokenizer: Tokenizer
    ) -> None:
        teacher = source.load(options.teacher, TEACHER_KEY)
        is_classifier = "ForSequenceClassification" in str(teacher.config.architectures)
        if is_classifier and not read_sentence_model(teacher):
            teacher.refuse_difference(
                f"{options.teacher} is a reranker or a classifier, which has no embeddings to "
                "learn. Name an embedding model. contrastive can learn from a reranker's scores."
            )
        _teacher_tokenizer(options, teacher)

    @classmethod
    def examples(cls, options: DistillEmbeddingsOptions, split: Split) -> TextExamples:
        """If queries and documents have different prompts, half of the texts get each."""
        tokenizer, length = split.tokenizer, split.data.max_length
        roles = {prompt: role for role, prompt in options.prompts or Prompts()}
        formats = {
            role: row_format(tokenizer, length, prompt, "objective.prompts", "data.max_length")
            for prompt, role in roles.items()
        }
        return TextExamples(split.corpus(with_texts=True), tokenizer.vocabulary, length, formats)

    def networks(self) -> dict[str, Any]:
        return {"": self.encoder}

    def export_files(self, max_length: int) -> dict[str, Any]:
        return replace(self.head.model, max_length=max_length, query_length=None).files(
            self.encoder
        )

    def export_modules(self) -> dict[str, torch.nn.Module]:
        return self.head.layers_with_weights()

    def embed_texts(self, texts: Sequence[str], role: str, tokenize: Tokenize) -> Tensor:
        return self.head.embed(self.encoder, texts, role, tokenize)

    @property
    def similarity_function(self) -> str:
        return self.head.model.similarity_function

    def make_batch(self, rows: TextRows) -> TextBatch:
        ids, mask = torch.from_numpy(rows.input_ids), torch.from_numpy(rows.attention_mask)
        pooled = self._pooled_tokens(mask, rows.texts)
        inputs, counts = {"input_ids": ids, "attention_mask": mask}, {"distill": len(ids)}
        return TextBatch(
            inputs, counts, {"pooled": pooled}, texts=rows.texts, text_set=rows.text_set
        )

    def _pooled_tokens(self, mask: Tensor, texts: Sequence[Text]) -> Tensor:
        roles = (text.role for text in texts)
        return torch.cat(list(map(self.head.pooled_tokens, mask.split(1), roles)))

    def forward(self, batch: Batch) -> Outcome:
        assert isinstance(batch, TextBatch)
        with self.teaching():
            targets = self._targets(batch)
        hidden = at_least_float32(hidden_states(self.encoder, batch.inputs))
        embeddings = self.head.embed_states(hidden, batch.extras["pooled"])
        cosines = F.cosine_similarity(embeddings, targets)
        is_l2 = self.options.distance == "l2"
        losses = (embeddings - targets).norm(dim=1) if is_l2 else 1 - cosines
        return Outcome({"distill": losses.sum()}, {"cosines": cosines.detach()})

    def stored_bytes(self) -> int:
        size = self.head.model.embedding_size(width_of(self.encoder))
        return CRC_BYTES + size * int(self.encoder.dtype.itemsize)

    def store_targets(self, folder: Path, is_bitwise: bool) -> None:
        """An embedding's last bits depend on the texts beside it, and so on what was stored."""
        self._store_folder, self._embeds_texts_alone = folder, is_bitwise

    def _targets(self, batch: TextBatch) -> Tensor:
        texts, (digest, size, max_length) = batch.texts, batch.text_set
        if not self._store_folder:
            return self._run_teacher(texts, max_length)
        if digest not in self._stores:
            name = value_digest(
                [digest, self.options.pooling, self.options.prompts and dict(self.options.prompts)]
            )
            self._stores[digest] = EmbeddingStore(
                self._store_folder / name, size, self.stored_bytes()
            )
        store, reader = self._stores[digest], self.teacher_tokenizer.encoder_digest
        inputs = [f"{reader} {max_length} {text.content}".encode() for text in texts]
        found = list(map(store.read, (text.example for text in texts), inputs))
        missing = [row for row, embedding in enumerate(found) if not embedding]
        size = 1 if self._embeds_texts_alone else len(texts)
        for rows in (missing[start : start + size] for start in range(0, len(missing), size)):
            embeddings = self._run_teacher([texts[row] for row in rows], max_length).cpu().numpy()
            for row, embedding in zip(rows, embeddings, strict=True):
                found[row] = embedding.tobytes()
                store.write(texts[row].example, inputs[row], found[row])
        joined = torch.frombuffer(bytearray().join(found), dtype=self.encoder.dtype)
        return to_device(joined.view(len(texts), -1), self.encoder.device)

    def _run_teacher(self, texts: Sequence[Text], max_length: int) -> Tensor:
        head, tokenizer = self.teacher.head, self.teacher_tokenizer
        max_length = min(max_length, head.model.max_length)
        prompted = [[head.model.prompt_of(text.role) + text.content] for text in texts]
        rows, _ = text_rows(prompted, tokenizer, max_length)
        ids, mask, _ = map(
            torch.from_numpy, stack_rows(rows, tokenizer.vocabulary.pad_id, max_length)
        )
        pooled = self.teacher._pooled_tokens(mask, texts)
        inputs = {"input_ids": ids, "attention_mask": mask, "pooled": pooled}
        inputs = inputs_to_device(inputs, self.encoder.device)
        hidden = at_least_float32(hidden_states(self.teacher.encoder, inputs))
        embeddings: Tensor = head.embed_states(hidden, inputs["pooled"])
        return embeddings

    def statistic_sizes(self) -> dict[str, int]:
        return {"cosines": 1}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        return {"cosines": outcome.outputs["cosines"].sum()}

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        return {"mean_cosine": ratio(totals["cosines"], counts["distill"])}


def _teacher_model(options: DistillEmbeddingsOptions, teacher: ModelSource) -> SentenceModel:
    """Like sentence-transformers, this takes the plain mean of a transformer without modules."""
    remedy = " To use only its transformer, set objective.pooling."
    model = (not options.pooling and continued_model(teacher, remedy)) or SentenceModel(
        (options.pooling or "mean",), layers={}, max_length=usable_positions(teacher.config)
    )
    if options.prompts in (None, model.settings.training_prompts):
        return model
    similarity = {"similarity_fn_name": model.settings.similarity_fn_name}
    settings = model.settings.trained_with(options.prompts).model_copy(update=similarity)
    return replace(model, settings=settings)


def _teacher_tokenizer(options: DistillEmbeddingsOptions, teacher: ModelSource) -> Tokenizer:
    if not (tokenizer := teacher.tokenizer()):
        raise SettingError(
            TEACHER_KEY,
            f"{options.teacher} holds no tokenizer, so it cannot read the text. Copy the files of "
            "its tokenizer into that folder.",
        )
    lowercases = _teacher_model(options, teacher).lowercase
    return with_lowercasing(tokenizer, teacher.cache) if lowercases else tokenizer
