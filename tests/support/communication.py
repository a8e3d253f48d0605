"""Jobs that watch or disturb the sums of real workers."""

import random
import time

import pytest
import torch

from pretrain.config.loader import load_config
from pretrain.distributed import shared_memory
from pretrain.distributed.group import WorkerLostError
from pretrain.errors import PretrainError
from pretrain.objectives.mlm.objective import MaskedLanguageModel
from pretrain.training.evaluation import evaluate
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer
from pretrain.update.step import Update
from support.toy_updates import Tokens


def _trainer(group, config_file, overrides):
    return Trainer(plan_run(load_config(config_file, overrides)), group)


def _weights(trainer):
    return {name: p.detach().clone() for name, p in trainer.objective.named_parameters()}


def two_steps(group, config_file, overrides, disturbance=None):
    """The weights afterwards, and the order of the second step's calls and its backward pass."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        if disturbance in ("shared memory", "unreachable memory", "unknown neighbours"):
            patch.setattr(shared_memory, "MIN_BYTES", 1)
        if (
            disturbance == "unknown neighbours"
        ):  # As when a launcher does not say how many are local.
            patch.setattr(group, "local_size", group.local_rank + 1)
        trainer = _trainer(group, config_file, overrides)
        if disturbance == "unreachable memory" and group.rank == 1:
            trainer.update.gradients._buffer._address[0] = "/proc/self/fd/0"  # Some other file.
        if disturbance == "delays":
            for parameter in trainer.objective.parameters():
                parameter.register_hook(lambda _: time.sleep(random.SystemRandom().random() / 200))
        trainer.take_step()
        for name in ("allreduce_async_", "allgather_async"):

            def watched(*arguments, real=getattr(group.hvd, name), **options):  # noqa: B008
                calls.append(options["name"])
                return real(*arguments, **options)

            patch.setattr(group.hvd, name, watched)
        trainer.update.after_backward = lambda: calls.append("end of backward")
        trainer.take_step()
    return {"weights": _weights(trainer), "calls": calls, "tokens": trainer.token_count}


def partly_summed(group, config_file, overrides):
    """Half of the last worker's gradient stays its own, as after an aborted NCCL kernel."""
    trainer, sum_in_place = _trainer(group, config_file, overrides), group.sum_in_place
    trainer.take_step()
    before = _weights(trainer)

    def aborted(tensors):
        local = {name: tensor.clone() for name, tensor in tensors.items()}
        sum_in_place(tensors)
        for name in {"gradient", "fixed point"} & tensors.keys():
            if group.rank == group.size - 1:
                tensors[name][: len(local[name]) // 2] = local[name][: len(local[name]) // 2]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "sum_in_place", aborted)
        with pytest.raises(WorkerLostError) as failure:
            trainer.take_step()
    is_unchanged = all(torch.equal(before[name], t) for name, t in _weights(trainer).items())
    return str(failure.value), trainer.step, is_unchanged


def reentrant_backward(group):
    weight = torch.nn.Parameter(torch.ones(3))
    update = Update([weight], group, {"term": 1.0}, overlap=True)

    def losses(_):
        value = torch.ones(3, requires_grad=True)
        for _ in range(2):
            value = torch.utils.checkpoint.checkpoint(
                lambda x: x * weight, value, use_reentrant=True
            )
        return {"term": value.sum()}

    with pytest.raises(PretrainError) as failure:
        update.compute([Tokens(1)], losses)
    update.gradients.reduce(1.0)  # Waits for the sum that has been started.
    return str(failure.value)


def broadcast_bytes(group):
    data = torch.tensor([0, 255, 7], dtype=torch.uint8) + group.rank
    group.broadcast("bytes", data)
    return data.tolist()


def evaluated_rows(group, config_file, overrides):
    """The held-out metrics, and how many rows this worker encoded for them."""
    trainer, counts = _trainer(group, config_file, overrides), []
    embeddings = trainer.objective.networks()[""].get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0])))
    plan = trainer.plan
    examples = plan.eval_parts or plan.eval_examples
    return evaluate(plan.config, trainer.objective, examples, trainer.hardware, group), sum(counts)


class FailsToSum(MaskedLanguageModel):
    """From step 3 on, Horovod refuses the workers' sum, although all of them are alive."""

    def __init__(self, options, source, vocabulary):
        super().__init__(options, source, vocabulary)
        self.passes_left = 0 if source.is_checkpoint else 2

    def forward(self, batch):
        from pretrain.distributed.environment import join_group

        self.passes_left -= 1
        if self.passes_left < 0:
            group = join_group()
            group.sum_in_place({"lasting": torch.zeros(1 + group.rank)})
        return super().forward(batch)
