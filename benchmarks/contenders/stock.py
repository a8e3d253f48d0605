"""The other trainers use these stock transformers models, losses and data collator."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    ElectraForPreTraining,
)

from benchmarks.job import Job


class Electra(torch.nn.Module):
    """Joins the generator and the discriminator, which transformers provides only separately."""

    def __init__(self, generator: Any, discriminator: Any) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        generator.electra.embeddings = discriminator.electra.embeddings
        generator.generator_lm_head.weight = discriminator.get_input_embeddings().weight

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Any]:
        generated = self.generator(input_ids, attention_mask=attention_mask, labels=labels)
        logits = generated.logits[labels != -100]
        return {"loss": generated.loss + self.detect(logits, input_ids, attention_mask, labels)}

    def detect(self, logits: Tensor, input_ids: Tensor, real: Tensor, labels: Tensor) -> Any:
        masked = labels != -100
        with torch.no_grad():
            # On a CPU, inverse CDF sampling is many times faster than torch.multinomial.
            cdf = logits.float().softmax(dim=-1).cumsum_(dim=-1)
            samples = torch.searchsorted(cdf, torch.rand_like(cdf[:, :1]) * cdf[:, -1:])
        corrupted = input_ids.masked_scatter(masked, samples)
        replaced = masked & (corrupted != labels)
        return 50 * self.discriminator(corrupted, attention_mask=real, labels=replaced).loss


def load_model(job: Job) -> Any:
    torch.manual_seed(job.seed)
    # In bf16 on a CPU, separate operators are faster than torch's attention function.
    is_eager = job.device == "cpu" and job.precision == "bf16"
    folder, options = job.model_folder, {"attn_implementation": "eager" if is_eager else None}
    if not (folder / "generator").exists():
        return AutoModelForMaskedLM.from_pretrained(folder, **options).train()
    generator = AutoModelForMaskedLM.from_pretrained(folder / "generator", **options)
    return Electra(generator, ElectraForPreTraining.from_pretrained(folder, **options)).train()


def collator(job: Job) -> Any:
    """The collator masks tokens, and pads a batch to its longest sequence."""
    return DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(job.model_folder))


def dataset(job: Job) -> Any:
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in job.rows()]


def loader(job: Job, rank: int, worker_count: int) -> Any:
    return torch.utils.data.DataLoader(
        dataset(job)[rank::worker_count],
        batch_size=job.micro_batch_on(worker_count)[0],
        collate_fn=collator(job),
        pin_memory=job.device == "cuda",
        num_workers=2 if job.device == "cuda" else 0,
    )


def claim_device(job: Job, local_rank: int) -> torch.device:
    if job.device == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def autocast(job: Job) -> AbstractContextManager[Any]:
    return torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16")
