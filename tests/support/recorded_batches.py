"""Hashes of the examples and masks of some steps, for comparison with those of release 0.2.0.

That release wrote `fixtures/batches-0.2.0.json`. Never regenerate it.
"""

import hashlib
import json
import random
from types import SimpleNamespace

from pretrain.objectives.rtd.generator import gumbel_noise
from pretrain.training.batches import StepBatches
from pretrain.training.plan import plan_run
from support.workspace import ELECTRA, SEGMENTS, VOCABULARY, WORDS

FILE_COUNT = 45  # Enough for a joined index.
STEPS = (1, 2, 1_000_003)
CONTRASTIVE = "objective.name=contrastive"
CASES = {
    "blocks": ["data.layout=blocks"],
    "lines": [],
    "documents": ["data={layout: documents, short_sequence_prob: 0.2}"],
    "nsp": [SEGMENTS, "objective.sentence_task=nsp"],
    "nsp on lines": ["data.segments=2", "objective.sentence_task=nsp"],
    "sop with spans": [SEGMENTS, "objective={sentence_task: sop, masking: span}"],
    "words": ["data.layout=blocks", "objective.masking=word"],
    "long words": ["objective={masking: word, mask_prob: 0.01}"],
    "rtd": [*ELECTRA, SEGMENTS],
    "local": ["train.loss_normalization=local"],
    "contrastive spans": [CONTRASTIVE],
    "contrastive dropout": [CONTRASTIVE, "objective.pairs=dropout"],
    "contrastive records": [CONTRASTIVE],
}
SOURCES = ("one file", "many files", "mix")


def write_corpora(workspace):
    rng = random.Random(0)

    def line():
        count = rng.choice([1, 2, 5, 9, 20, 33, 70])
        return " ".join(rng.choice(WORDS) + "s" * rng.choice([0, 0, 0, 1, 3]) for _ in range(count))

    def record():
        negatives = [line() for _ in range(rng.randrange(3))]
        return json.dumps({"anchor": line(), "positive": line(), "negatives": negatives}) + "\n"

    def document():
        return "".join(line() + "\n" for _ in range(rng.randint(1, 6))) + "\n"

    for suffix, make in {"txt": document, "jsonl": record}.items():
        texts = ["".join(make() for _ in range(rng.randint(1, 4))) for _ in range(FILE_COUNT)]
        workspace.write(f"one/all.{suffix}", "".join(texts))
        for number, text in enumerate(texts):
            workspace.write(f"many/{number:02d}.{suffix}", text)


def plan_for(workspace, case, source):
    root, suffix = workspace.root, "jsonl" if "records" in case else "txt"
    corpora = (f"c{n}: {{files: '{root}/many/{n}?.{suffix}', weight: {0.7 + n}}}" for n in range(5))
    data = {
        "one file": f"{root}/one/all.{suffix}",
        "many files": f"{root}/many/*.{suffix}",
        "mix": f"{{{', '.join(corpora)}}}",
    }
    sizes = ["train.batch_size=107", "execution.micro_batch_size=3", "seed=7"]
    return plan_run(workspace.config(f"data.train={data[source]}", *sizes, *CASES[case]))


def examples_of(batch):
    """Each example's inputs without padding, and its sampling noise where it has any."""
    inputs = batch.inputs
    if "anchor_input_ids" in inputs:
        texts = {
            view: [
                ids[real == 1].tolist()
                for ids, real in zip(
                    inputs[f"{view}_input_ids"], inputs[f"{view}_attention_mask"], strict=True
                )
            ]
            for view in ("anchor", "candidate")
        }
        firsts = [*inputs["labels"].tolist(), None]
        return [
            [anchor, texts["candidate"][firsts[row] : firsts[row + 1]]]
            for row, anchor in enumerate(texts["anchor"])
        ]
    examples = [
        {n: (t[row][real == 1] if t.ndim > 1 else t[row]).tolist() for n, t in inputs.items()}
        for row, real in enumerate(inputs["attention_mask"])
    ]
    if "sample_keys" in batch.extras:
        all_noise = gumbel_noise(batch.extras["sample_keys"], len(VOCABULARY))
        counts = (inputs["labels"] != -100).sum(dim=1).tolist()
        for example, noise in zip(examples, all_noise.split(counts), strict=True):
            example["noise"] = noise.tolist()
    return examples


def hash_of_steps(plan, worker_count):
    objective, by_place = plan.inputs.build_objective(), []
    for rank in range(worker_count):
        group = SimpleNamespace(rank=rank, size=worker_count)
        batches = StepBatches(plan.timeline, objective, group)
        for step in STEPS:
            for micro_batch in batches.for_step(step).micro_batches:
                examples = zip(
                    micro_batch.rows.tolist(), examples_of(micro_batch.batch), strict=True
                )
                by_place += [[step, row, example] for row, example in examples]
    by_place.sort(key=lambda entry: entry[:2])
    return hashlib.sha256(json.dumps(by_place, sort_keys=True).encode()).hexdigest()
