"""A tuned DDP script: a static graph, fused AdamW, and the head at masked positions only.

As the contender `tuned+compile`, it also uses torch.compile.
"""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

import torch
import torch._inductor.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders import stock
from benchmarks.job import Job
from benchmarks.turns import Clock


class MaskedOnly(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.positions = model, torch.empty(0)
        self.predictor = model.generator if isinstance(model, stock.Electra) else model
        self.predictor.base_model.register_forward_hook(self._keep_masked)

    def _keep_masked(self, module: Any, inputs: Any, output: Any) -> Any:
        return type(output)(last_hidden_state=output[0].flatten(0, 1)[self.positions][None])

    def forward(
        self, input_ids: Tensor, labels: Tensor, positions: Tensor, attention_mask: Any = None
    ) -> Any:
        self.positions = positions
        logits = self.predictor(input_ids, attention_mask=attention_mask).logits[0]
        loss = F.cross_entropy(logits, labels.flatten()[positions])
        if self.predictor is self.model:
            return loss
        return loss + self.model.detect(logits, input_ids, attention_mask, labels)


def main(job: Job) -> None:
    device = stock.claim_device(job, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if job.device == "cpu" else "nccl")
    module = MaskedOnly(stock.load_model(job)).to(device)
    if os.environ.get("BENCHMARK_VARIANT") == "compile":
        # On one worker, cutting the graph at DDP's buckets would cost time and gain nothing.
        torch._dynamo.config.optimize_ddp = dist.get_world_size() > 1
        # On a CPU, torch's own random numbers are faster than the compiler's.
        torch._inductor.config.fallback_random = job.device == "cpu"
        module.compile()
    _, count = job.micro_batch_on(dist.get_world_size())
    model = DistributedDataParallel(
        module,
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        static_graph=count == 1,  # It fails together with no_sync.
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.lr, eps=1e-6, fused=True)
    clock = Clock()
    for number, batch in enumerate(stock.loader(job, dist.get_rank(), dist.get_world_size()), 1):
        if batch["attention_mask"].all():  # Without a mask, attention can use a faster kernel.
            del batch["attention_mask"]
        batch["positions"] = (batch["labels"] != -100).flatten().nonzero()[:, 0]
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        with model.no_sync() if number % count else nullcontext():
            with stock.autocast(job):
                loss = model(**inputs)
            (loss / count).backward()
        if number % count == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            clock.step_done()


if __name__ == "__main__":
    main(Job.of_worker())
