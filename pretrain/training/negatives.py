"""Warning at the start of a contrastive run if its batches make poor negatives."""

import logging

from pretrain.config.objectives import ContrastiveOptions
from pretrain.objectives.contrastive.duplicates import count_anchors_with_duplicates
from pretrain.training.timeline import StepPlan

log = logging.getLogger(__name__)

MOST_ANCHORS_CHECKED = 1024  # Of a larger batch only the start is read, which finds fewer.
FREQUENT_DUPLICATES = 0.05  # This is a fraction of the anchors.


def warn_of_poor_negatives(step: StepPlan) -> None:
    options, example_count = step.phase.config.objective, len(step.examples)
    if step.phase.config.data.one_corpus_per_batch and step.phase.data.mix:
        example_count = min(corpus.example_count for corpus in step.phase.data.mix)
    if step.batch_size == 1:
        log.warning("In a batch of 1, no other example is a negative. Raise train.batch_size.")
    elif isinstance(options, ContrastiveOptions) and options.mask_duplicates:
        return
    elif step.batch_size > example_count:
        log.warning(
            "A batch of %d from %d examples repeats some, which are then their own negatives. "
            "Lower train.batch_size.",
            *(step.batch_size, example_count),
        )
    elif isinstance(options, ContrastiveOptions):
        _warn_of_duplicates(step)


def _warn_of_duplicates(step: StepPlan) -> None:
    draws = step.draws(range(min(step.batch_size, MOST_ANCHORS_CHECKED)))
    count = count_anchors_with_duplicates(step.rows(draws))
    if count >= FREQUENT_DUPLICATES * len(draws):
        log.warning(
            "In step %d, %d of %d anchors have their own positive under another row, where it "
            "counts as a negative. Set objective.mask_duplicates=true to leave those out.",
            *(step.number, count, len(draws)),
        )
