"""The keys of `pretrain finetune`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from pretrain.config.values import BatchSize, Count, OneOrMore, Positive, Section

_Rates = Annotated[OneOrMore[Positive], BeforeValidator(lambda x: [x] if type(x) is float else x)]


class FinetuneConfig(Section):
    """How [`pretrain finetune`](finetuning.md#the-sweep) trains a model on the labelled probes."""

    rates: _Rates | None = None
    """The peak learning rates to try. By default the sweep starts with three that suit each model's
    size, and adds up to three more for as long as the best one is at its edge."""
    seeds: Annotated[Count, Field(le=100)] = 3
    """Each rate is tried with this many seeds, which count up from `seed`."""
    epochs: Positive = 3.0
    """The length of each trial in passes over the task's training data."""
    max_steps: Count | None = None
    """A trial has at most this many steps, however large the task is."""
    batch_size: BatchSize = 32
    """The texts, pairs or sentences in one step."""
