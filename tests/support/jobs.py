"""Jobs that run the product's own training path, and watch it from outside."""

import time

import psutil
import pytest
import torch

from pretrain.checkpoint.store import Checkpoints
from pretrain.config.loader import load_config, read_config
from pretrain.training.elastic import source_of_longest_member
from pretrain.training.plan import plan_run
from pretrain.training.trainer import Trainer
from support.workspace import run_command


def command(group, arguments):
    result = run_command(*arguments)
    assert result.status == 0, result.stderr
    return result


def steps_saved_on_entering(group, step, output_dir, arguments):
    """The checkpoints that exist when this worker begins `step`, if the disk is slow."""
    found, enter, write = [], Trainer.prepare_for, Checkpoints.write

    def watched_enter(trainer, number):
        if number == step:
            found.extend(Checkpoints(output_dir).steps())
        enter(trainer, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "prepare_for", watched_enter)
        patch.setattr(Checkpoints, "write", lambda *given: time.sleep(0.3) or write(*given))
        command(group, arguments)
    return found


def idle_writes_per_second(group):
    group.gather_values("all idle", None)
    before, started = psutil.Process().io_counters().write_count, time.monotonic()
    time.sleep(1)
    return (psutil.Process().io_counters().write_count - before) / (time.monotonic() - started)


def seed_after_joining(group, config_file):
    """Each worker has read another seed, and worker 1 has been in the job for longest."""
    source = read_config(config_file, [f"seed={10 + group.rank}"])
    return source_of_longest_member(source, int(group.rank == 1), group).validate().seed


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


def embedding_gradients(group, config_file, overrides):
    """What step 1 sends back into each text's embedding, and into the temperature."""
    trainer = Trainer(plan_run(load_config(config_file, overrides)), group)
    objective, encode = trainer.objective, trainer.objective.encode
    found = {"anchor": [], "candidate": [], "before": _weights(trainer)}

    def watched_encode(batch, view):
        embeddings = encode(batch, view)
        if embeddings.requires_grad:
            rows = zip(
                batch.inputs[f"{view}_input_ids"],
                batch.inputs[f"{view}_attention_mask"],
                strict=True,
            )
            texts = [tuple(ids[real == 1].tolist()) for ids, real in rows]
            embeddings.register_hook(
                lambda g: found[view].extend(zip(texts, g.clone(), strict=True))
            )
        return embeddings

    objective.encode = watched_encode
    found["result"] = trainer.compute_step(1)
    found["gradient"] = {
        n: p.grad.clone() for n, p in objective.named_parameters() if p.grad is not None
    }
    return found | {"config": objective.encoder.config.to_dict()}
