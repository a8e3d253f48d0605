"""The interface of an objective. It only sums its losses, and never sees the worker count."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.examples.base import ExampleSet
from pretrain.data.split import Split
from pretrain.data.tokenizer.base import BYTE_OF_LETTER, Tokenizer, Vocabulary
from pretrain.errors import SettingError
from pretrain.models.encoder import mean_pooled_states
from pretrain.models.flops import training_flops
from pretrain.models.layout import inputs_to_device, to_device
from pretrain.models.source import ModelSource, require_trained
from pretrain.objectives.frozen import FrozenModules
from pretrain.objectives.options import ObjectiveOptions
from pretrain.objectives.sentence_head import SentenceHead, Tokenize
from pretrain.objectives.sentence_model import SentenceModel, continued_model


@dataclass(frozen=True)
class Batch:
    """Some examples, ready for the model, with the count that each loss term is averaged over."""

    inputs: dict[str, Tensor]  # As transformers takes them, with one example per row.
    counts: dict[str, int]
    extras: dict[str, Tensor] = field(default_factory=dict)
    scheduled: Mapping[str, Any] = field(default_factory=dict)  # As in its `Rows`.

    def to(self, device: torch.device) -> Batch:
        moved = replace(self, inputs={}).map(lambda tensor: to_device(tensor, torch.device(device)))
        return replace(moved, inputs=inputs_to_device(self.inputs, torch.device(device)))

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        inputs, extras = (
            {n: change(t) for n, t in part.items()} for part in (self.inputs, self.extras)
        )
        return replace(self, inputs=inputs, extras=extras)


@dataclass(frozen=True)
class Outcome:
    """Each term's loss, summed over the batch, and any outputs that evaluation needs."""

    summed_losses: dict[str, Tensor]
    outputs: dict[str, Tensor] = field(default_factory=dict)


class Objective(torch.nn.Module, ABC):
    """An objective owns the networks, as submodules, and defines their losses."""

    Options: type[Any] = (
        ObjectiveOptions  # The keys that the config's `objective` section may have.
    )
    default_architecture = "bert"
    term_weights: dict[str, float]
    # For each option that names a frozen model, such as a teacher, the auto class that builds it.
    frozen_models: ClassVar[Mapping[str, Any]] = {}
    # Similarity and retrieval probes also score the embeddings cut to each of these sizes.
    embedding_sizes: Sequence[int] = ()
    sample_count = 4  # The held-out examples that `samples` gets at each evaluation.
    # The held-out metrics that need every prediction at once. `scores` returns them.
    score_names: ClassVar[Sequence[str]] = ()
    # The term that is the loss of a predicted token, if any. `log_likelihoods` then works too.
    token_term: str | None = None

    # A subclass may change `make_batch` and `forward`, so it does not inherit these three promises.
    # `make_batch` changes nothing, and reads nothing that training changes. So it can run ahead.
    prefetches_batches = False
    # The documents of a packed row are kept apart, as `rows.document_ids` marks them.
    handles_packed_rows = False
    # Nothing reads the embeddings' gradient, so a CPU need not allocate the whole table for it.
    allows_sparse_gradients = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for promise in ("prefetches_batches", "handles_packed_rows", "allows_sparse_gradients"):
            setattr(cls, promise, vars(cls).get(promise, False))

    def __init__(self, options: Any, source: ModelSource, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.options = options
        self.vocabulary = vocabulary
        # They are not submodules, so they stay in eval mode, and are not trained, saved or counted.
        self.frozen: dict[str, Any] = {}
        for key in self.frozen_models:
            if name := getattr(options, key):
                model = self.build_frozen(key, source.load(name, f"objective.{key}"))
                self.frozen[key] = model.eval().requires_grad_(False)
                network = model.networks()[""] if isinstance(model, Objective) else model
                if not source.accepts_differences:
                    require_trained(network, f"objective.{key}")
        is_named = str(source.folder) in map(str, vars(options).values())
        self._frozen_modules = FrozenModules(None if is_named else str(source.folder))
        if carried := self._carried_model(source):
            head = SentenceHead(carried, source.folder, source.dtype)
            self._frozen_modules.sentence_head = head.eval().requires_grad_(False)

    def build_frozen(self, key: str, source: ModelSource) -> Any:
        return source.build(self.frozen_models[key])

    @classmethod
    def _carried_model(cls, source: ModelSource) -> SentenceModel | None:
        """The source's pooling, dense layers and prompts, unless the class has a use of its own."""
        hooks = ("embed_texts", "export_files", "export_modules")
        if any(getattr(cls, hook) is not getattr(Objective, hook) for hook in hooks):
            return None
        return model if (model := continued_model(source)) and not model.left_out else None

    def finish_building(self, tokenizer: Tokenizer) -> None:
        """Treat the modules that the constructor has frozen like those in `self.frozen`."""
        if head := self._frozen_modules.sentence_head:
            head.use_tokenizer(tokenizer)
        exported = [*self.networks().values(), *self.export_modules().values()]
        self._frozen_modules.take_from(self, exported)

    @property
    def frozen_digests(self) -> dict[str, str]:
        return self._frozen_modules.digests

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()
        return self

    def named_buffers(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint stores these, so they include the frozen tensors that have no source."""
        yield from super().named_buffers(*arguments, **options)
        yield from self._frozen_modules.tensors_to_save()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` calls this, so the frozen models follow the objective to its device and dtype."""
        for model in (*self.frozen.values(), *self._frozen_modules):
            model._apply(fn)
        super()._apply(fn, recurse)
        return self

    # These class methods run before any worker starts, in this order.

    @classmethod
    def check_config(cls, config: Any) -> None:
        """Raise `SettingError` if the class cannot work with the config, whatever its options."""
        if config.data.layout == "packed" and not cls.handles_packed_rows:
            raise SettingError(
                "data.layout",
                f"{cls.__name__} might let the documents of a packed row attend to each other. Set "
                "this key to documents. Or run the model with pretrain.api.hidden_states, and set "
                "handles_packed_rows = True in that class.",
            )

    @classmethod
    def resolve(cls, options: Any, source: ModelSource, config: Any) -> dict[str, Any]:
        """For a new run, the defaults of `Options.keys_from_model` that suit this model."""
        return {}

    @classmethod
    def default_rate(cls, model_config: Any) -> float | None:
        """The default of `optimizer.lr`, if the usual one does not suit this loss."""
        return None

    @classmethod
    def reads_pairs(cls, options: Any) -> bool | None:
        """Whether the files hold pairs of texts. None lets their content decide."""
        return False

    @classmethod
    def lowercases(cls, options: Any, source: ModelSource) -> bool:
        """Whether texts are lowercased before the model's tokenizer reads them."""
        return bool((model := cls._carried_model(source)) and model.lowercase)

    @classmethod
    def check(cls, options: Any, source: ModelSource) -> None:
        """Raise `SettingError` if the model is unsuitable."""

    @classmethod
    def extra_models(cls, options: Any) -> dict[str, str]:
        """The models that the run loads besides `model.init_from`, by their options."""
        return {key: name for key in cls.frozen_models if (name := getattr(options, key))}

    @classmethod
    def check_second_models(
        cls, options: Any, source: ModelSource, config: Any, tokenizer: Tokenizer
    ) -> None:
        """Refuse a trained model besides the main one, if the run would use it in another way."""
        for key in cls.frozen_models:
            if name := getattr(options, key):
                frozen = source.load(name, f"objective.{key}")
                frozen.check_tokenizer(tokenizer, config.tokenizer)

    @classmethod
    def examples(cls, options: Any, split: Split) -> ExampleSet:
        return split.examples()

    @classmethod
    def check_training(cls, inputs: Any, examples: Any) -> None:
        """Refuse a new run whose examples suit the loss badly. `inputs` are its `RunInputs`."""

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """This is called once, straight after the constructor."""

    def switch_to(self, name: str) -> None:
        """Compute the objective of this name from now on, if phases may change `objective.name`."""

    @property
    def held_out_weights(self) -> dict[str, float]:
        """The terms that evaluation reports, with their weights in `eval/loss`."""
        return self.term_weights

    @abstractmethod
    def networks(self) -> dict[str, Any]:
        """The transformers models, by their subfolder in an export. The main model's is ""."""

    def extra_heads(self) -> list[Any]:
        """Further models on the main model's encoder. They are trained and saved, not exported."""
        return []

    def frozen_networks(self) -> list[Any]:
        """The transformers models that are only run, and that get the fast forward pass too."""
        return []

    @abstractmethod
    def make_batch(self, rows: Any) -> Batch:
        """Every random choice for a row must be derived from that row's entry in `rows.keys`."""

    @abstractmethod
    def forward(self, batch: Batch) -> Outcome: ...

    def embed_texts(self, texts: Sequence[str], role: str, tokenize: Tokenize) -> Tensor:
        """An embedding of each text, for probes. `role` is "anchor", "candidate" or "text"."""
        if head := self._frozen_modules.sentence_head:
            return head.embed(self.networks()[""], texts, role, tokenize)
        return mean_pooled_states(self.networks()[""], tokenize(texts))

    @property
    def similarity_function(self) -> str:
        """How the export compares those embeddings."""
        head = self._frozen_modules.sentence_head
        return head.model.similarity_function if head else "cosine"

    def count_training_flops(self, lengths: NDArray[np.int64]) -> float:
        """The FLOPs of a forward and backward pass on these lengths, for `flop_utilization`."""
        return sum(training_flops(network, lengths) for network in self.networks().values())

    def step_flops(self, lengths: NDArray[np.int64], scheduled: Mapping[str, Any]) -> float:
        """`count_training_flops`, corrected for the step's values of the scheduled options."""
        return self.count_training_flops(lengths)

    def statistic_sizes(self) -> dict[str, int]:
        """The length of each vector that `statistics` returns."""
        return {}

    def statistics(self, batch: Batch, outcome: Outcome) -> dict[str, Tensor]:
        """Sums that evaluation adds up over all batches and workers."""
        return {}

    def metrics(self, totals: dict[str, Tensor], counts: dict[str, int]) -> dict[str, float]:
        """The evaluation metrics other than the losses, computed from the summed statistics."""
        return {}

    def predictions(self, batch: Batch, outcome: Outcome) -> list[tuple[Any, Any]]:
        """The label and the prediction of each example, as values that JSON can hold."""
        return []

    @staticmethod
    def scores(labels: Sequence[Any], predicted: Sequence[Any], /) -> dict[str, float]:
        return {}

    def log_likelihoods(self, inputs: dict[str, Tensor]) -> Tensor:
        """How likely the model finds each row, for probes."""
        raise NotImplementedError

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        """A warning for the user, if these evaluation metrics are a bad sign after the warm-up."""
        return None

    def samples(self, batches: Iterable[Batch], tokenizer: Any) -> Iterator[str]:
        """Lines that show the predictions for `sample_count` batches of one example each."""
        yield from ()

    def describe_example(self, batch: Batch, row: int, tokenizer: Any) -> Iterator[str]:
        """The lines that `pretrain inspect` prints. `tokenizer` is transformers'."""
        inputs = batch.inputs
        if "input_ids" in inputs:
            tokens = real_tokens(tokenizer, inputs, row)
            if "labels" in inputs and inputs["labels"].shape == inputs["input_ids"].shape:
                for position, label in enumerate(inputs["labels"][row, : len(tokens)]):
                    if label >= 0:
                        tokens[position] = (
                            f"[{tokens[position]}|{token_names(tokenizer, label[None])[0]}]"
                        )
            yield " ".join(tokens)
        yield from (f"{name}: {t[row].item()}" for name, t in inputs.items() if t.ndim == 1)

    def export_files(self, max_length: int) -> dict[str, Any]:
        """JSON documents to put in the export, by path."""
        head = self._frozen_modules.sentence_head
        return head.model.files(self.networks()[""]) if head else {}

    def export_modules(self) -> dict[str, torch.nn.Module]:
        """Modules other than the networks whose tensors the export holds, by their subfolder."""
        head = self._frozen_modules.sentence_head
        return head.layers_with_weights() if head else {}

    def export_values(self) -> dict[Tensor, Tensor]:
        """The values to export for parameters that transformers needs in another form."""
        return {}


class CoupledObjective(Objective):
    """An objective in which each example's loss depends on the embeddings of all the others."""

    views: tuple[str, ...]
    # The int64 vectors in `batch.extras` that `loss` needs for the whole global batch. They are
    # gathered like the embeddings, and `loss` finds them in `embeddings` under the same names.
    gathered_extras: tuple[str, ...] = ()
    # Whether `encode` keeps its dropout for held-out text, since nothing else sets the views apart.
    evaluates_with_dropout = False

    @classmethod
    def check_config(cls, config: Any) -> None:
        super().check_config(config)
        if config.train.loss_normalization == "local":
            raise SettingError(
                "train.loss_normalization",
                "'local' has no meaning for a loss that couples the whole batch. Set it to global.",
            )

    @classmethod
    def reads_pairs(cls, options: Any) -> bool | None:
        return None

    @abstractmethod
    def encode(self, batch: Batch, view: str) -> Tensor:
        """One embedding for each text of the view. No embedding may depend on another text."""

    @abstractmethod
    def loss(
        self, batch: Batch, embeddings: Mapping[str, Tensor], rows: Mapping[str, slice]
    ) -> Outcome:
        """The losses of `batch`. `rows` locates its rows in the global batch's `embeddings`."""

    def forward(self, batch: Batch) -> Outcome:
        """The losses of `batch` if it is the whole global batch."""
        embeddings = {view: self.encode(batch, view) for view in self.views}
        rows = {view: slice(0, len(each)) for view, each in embeddings.items()}
        extras = {name: batch.extras[name] for name in self.gathered_extras}
        return self.unrounded_loss(batch, embeddings | extras, rows)

    def encode_held_out(self, batch: Batch, view: str) -> Tensor:
        """The objective must be in eval mode."""
        if not self.evaluates_with_dropout:
            return self.encode(batch, view)
        try:
            return self.train().encode(batch, view)
        finally:
            self.eval()

    def unrounded_loss(
        self, batch: Batch, embeddings: Mapping[str, Tensor], rows: Mapping[str, slice]
    ) -> Outcome:
        """Run `loss` outside autocast, since a low temperature magnifies 16-bit rounding errors."""
        with torch.autocast(next(self.parameters()).device.type, enabled=False):
            return self.loss(batch, embeddings, rows)


def ratio(part: float | Tensor, whole: float | Tensor) -> float:
    return float(part) / float(whole) if whole else 0.0


def token_names(tokenizer: Any, ids: Tensor) -> list[str]:
    """A model may have more rows in its vocabulary than the tokenizer has tokens."""
    names = [token or "?" for token in tokenizer.convert_ids_to_tokens(ids.tolist())]
    is_byte_level = tokenizer.convert_tokens_to_string(["Ã¼"]).strip() == "ü"
    return list(map(_as_letters, names)) if is_byte_level else names


def _as_letters(token: str) -> str:
    """A byte-level token keeps its marks for whitespace. A part of a letter is shown as bytes."""
    if not BYTE_OF_LETTER.keys() >= set(token):
        return token
    codes = ((letter, BYTE_OF_LETTER[letter]) for letter in token)
    parts = (letter.encode() if byte <= ord(" ") else bytes([byte]) for letter, byte in codes)
    return b"".join(parts).decode(errors="backslashreplace")


def real_tokens(
    tokenizer: Any, inputs: Mapping[str, Tensor], row: int, prefix: str = ""
) -> list[str]:
    """The tokens of one row of `inputs`, without its padding."""
    ids, mask = inputs[f"{prefix}input_ids"][row], inputs.get(f"{prefix}attention_mask")
    return token_names(tokenizer, ids if mask is None else ids[mask[row] == 1])
