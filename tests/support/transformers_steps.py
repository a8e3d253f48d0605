"""A trainer's step beside that of the stock models."""

import pytest
import torch
import torch.nn.functional as F

from pretrain.distributed.group import SingleWorker
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer


def trainer_for(workspace, *overrides):
    config = workspace.config("train.max_grad_norm=null", *overrides)
    return Trainer(plan_run(config), SingleWorker())


def gradient_of(module):
    return torch.cat([p.grad.flatten().cpu().double() for p in module.parameters()])


def transformers_step(trainer):
    """transformers' own forward pass and losses on the whole batch, in a copy with no fast path."""
    device = trainer.hardware.device
    stock = trainer.plan.inputs.build_objective().to(device)
    batch = stock.make_batch(trainer.plan.train_examples.rows(trainer.plan.step(1).draws())).to(
        device
    )
    networks, inputs = stock.networks(), batch.inputs
    if "generator" not in networks:
        loss = networks[""](**inputs).loss
    else:
        with torch.no_grad():
            sampled = stock(batch).outputs
        corrupted = inputs | {"input_ids": sampled["corrupted_ids"], "labels": sampled["replaced"]}
        found = networks[""](**corrupted | {"labels": None}).logits
        real = inputs["attention_mask"] == 1
        detection = F.binary_cross_entropy_with_logits(
            found[real], corrupted["labels"][real].to(found)
        )
        loss = networks["generator"](**inputs).loss + 50 * detection
    loss.backward()
    return loss.item(), gradient_of(stock)


def assert_step_is_that_of_transformers(trainer, tolerance):
    result = trainer.compute_step(1)
    loss, expected = transformers_step(trainer)
    assert result.loss == pytest.approx(loss, rel=tolerance)
    assert (gradient_of(trainer.objective) - expected).norm() < tolerance * expected.norm()
