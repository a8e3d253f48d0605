"""Jobs that run the product's own training path, and watch it from outside."""

import torch

from pretrain.config.loader import load_config
from pretrain.training.preparation import plan_run
from pretrain.training.trainer import Trainer
from support.workspace import run_command


def command(group, arguments):
    result = run_command(*arguments)
    assert result.status == 0, result.stderr
    return result


def _weights(trainer):
    return {name: p.detach().cpu().clone() for name, p in trainer.objective.named_parameters()}


def observed_steps(group, config_file, overrides):
    """For each step: the weights around it, the gradient before the clip, and what was logged."""
    trainer = Trainer(plan_run(load_config(config_file, overrides)), group)
    steps = []
    reduce, forward = trainer.update.gradients.reduce, trainer.objective.forward

    def watched_reduce(*arguments, **options):
        summed = reduce(*arguments, **options)
        steps[-1]["summed_gradient"] = {
            name: (torch.zeros_like(p) if p.grad is None else p.grad).cpu().clone()
            for name, p in trainer.objective.named_parameters()
        }
        return summed

    def watched_forward(batch):
        outcome = forward(batch)
        inputs = batch.inputs
        corrupted = outcome.outputs.get("corrupted_ids", inputs["input_ids"])
        for row, length in enumerate(inputs["attention_mask"].sum(dim=1)):
            views = (inputs["input_ids"], inputs["labels"], corrupted)
            steps[-1]["rows"].append([view[row, :length].tolist() for view in views])
        return outcome

    trainer.update.gradients.reduce = watched_reduce
    trainer.objective.forward = watched_forward
    while trainer.step < trainer.plan.step_count:
        steps.append({"before": _weights(trainer), "rows": []})
        steps[-1]["result"] = trainer.take_step()
        steps[-1]["after"] = _weights(trainer)
    configs = [network.config.to_dict() for network in trainer.objective.networks().values()]
    return {"steps": steps, "configs": configs}
