"""Faults that other trainers have had, planted in the product from outside.

Each function takes a `pytest.MonkeyPatch` and the group of real Horovod workers.
"""

import contextlib
import dataclasses
import math

import pytest
import torch

from pretrain.config.loader import load_config
from pretrain.config.optimizers import AveragingConfig
from pretrain.models.attention import Attention
from pretrain.models.layout import Layout
from pretrain.optim import adamw, averaging, lamb, muon, stable_adamw
from pretrain.optim.lamb import Lamb
from pretrain.training import plan
from pretrain.training.hardware import Hardware
from pretrain.training.trainer import Trainer
from pretrain.update import step
from pretrain.update.gradients import GradientSum
from pretrain.update.totals import StepTotals
from pretrain.verify.run import verify


def verify_with(group, fault, config_file, overrides):
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            globals()[fault](patch, group)
        return verify(load_config(config_file, overrides), group, step_count=2)


def verify_on_a_cpu_with_bf16(group, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
        return verify_with(group, *arguments)


def _around(patch, owner, name):
    """Replace `owner.name` by the decorated function, which gets the original first."""
    original = getattr(owner, name)
    return lambda new: patch.setattr(owner, name, lambda *a, **k: new(original, *a, **k))


def _running_update(patch):
    """A list whose last element is the `Update` that is computing."""
    updates = []

    @_around(patch, step.Update, "compute")
    def _(compute, update, *arguments):
        updates.append(update)
        return compute(update, *arguments)

    return updates


def _shrink(tensor, limit):
    if limit is not None:
        tensor *= limit / max(tensor.norm().item(), limit)


def pieces_attend_to_each_other(patch, group):
    @_around(patch, Attention, "__init__")
    def _(initialize, self, layout, *others):
        initialize(self, Layout(layout.marks != 0, layout.device, is_packed=False), *others)


def positions_do_not_restart(patch, group):
    patch.setattr(Layout, "position_ids", lambda *_: None)


def average_instead_of_sum(patch, group):
    @_around(patch, type(group), "sum_in_place")
    def _(sum_in_place, self, tensors):
        sum_in_place(self, tensors)
        if "gradient" in tensors:
            tensors["gradient"].div_(self.size)


def reduced_twice(patch, group):
    @_around(patch, type(group), "sum_in_place")
    def _(sum_in_place, self, tensors):
        sum_in_place(self, tensors)
        if "gradient" in tensors:
            sum_in_place(self, {"again": tensors["gradient"]})


def limit_not_scaled(patch, group):
    updates = _running_update(patch)
    _around(patch, step, "clip_factor")(lambda factor, norm, _: factor(norm, updates[-1].max_norm))


def clip_before_reduction(patch, group):
    updates = _running_update(patch)
    patch.setattr(step, "clip_factor", lambda norm, limit: 1.0)

    @_around(patch, GradientSum, "reduce")
    def _(reduce, self, *arguments, **options):
        _shrink(self.flat, updates[-1].max_norm)
        return reduce(self, *arguments, **options)


def clip_per_tensor(patch, group):
    updates = _running_update(patch)

    def clip_each(norm, limit):
        for view in updates[-1].gradients.views:
            _shrink(view, limit)
        return 1.0

    patch.setattr(step, "clip_factor", clip_each)


def one_count_for_both_terms(patch, group):
    patch.setattr(
        StepTotals, "divisors", lambda self, *_: dict.fromkeys(self.terms, self.counts["rtd"])
    )


def divided_again_by_accumulation(patch, group):
    @_around(patch, step.Update, "compute")
    def _(compute, update, micro_batches, losses):
        add = GradientSum.add.__get__(update.gradients)
        update.gradients.add = lambda terms, scale: add(
            [t / len(micro_batches) for t in terms], scale
        )
        return compute(update, micro_batches, losses)


def tied_weights_counted_twice(patch, group):
    updates = _running_update(patch)

    @_around(patch, step, "gradient_norm")
    def _(norm, flat):
        word_embeddings = updates[-1].gradients.views[0]
        return math.hypot(norm(flat), word_embeddings.norm().item())


def dropout_seeded_by_rank(patch, group):
    _around(patch, Hardware, "seed_dropout")(
        lambda seed, self, value: seed(self, value + group.rank)
    )


def logged_mean_of_means(patch, group):
    @_around(patch, StepTotals, "record")
    def _(record, self, index, sums, divisors):
        record(self, index, sums, self.divisors(index, "local"))


def replica_drifts(patch, group):
    @_around(patch, Trainer, "take_step")
    def _(take_step, trainer):
        result = take_step(trainer)
        if group.rank == 1:
            next(trainer.objective.parameters()).data[0, 0] += 1e-7  # The padding token's row.
        return result


def floats_summed_in_bitwise_mode(patch, group):
    patch.setattr(step, "FixedPointSum", GradientSum)


def gather_that_does_not_sum(patch, group):
    """Each worker keeps only the gradient that its own anchors gave the embeddings."""

    @_around(patch, type(group), "sum_in_place")
    def _(sum_in_place, self, tensors):
        sum_in_place(self, {n: t for n, t in tensors.items() if n != "embeddings gradient"})


def hashes_of_one_worker(patch, group):
    """A worker knows only its own pairs, so it misses the duplicates of other workers' pairs."""

    @_around(patch, type(group), "sum_in_place")
    def _(sum_in_place, self, tensors):
        sum_in_place(self, {n: t for n, t in tensors.items() if n != "extras"})


def loss_times_worker_count(patch, group):
    @_around(patch, step.Update, "compute")
    def _(compute, update, micro_batches, coupled):
        def patched(*arguments):
            return {t: s * update.group.size for t, s in coupled.summed_losses(*arguments).items()}

        return compute(update, micro_batches, dataclasses.replace(coupled, summed_losses=patched))


def rate_scaled_by_worker_count(patch, group):
    @_around(patch, Trainer, "apply_update")
    def _(apply_update, trainer, *rate):
        before = [p.detach().clone() for p in trainer.objective.parameters()]
        apply_update(trainer, *rate)
        for parameter, old in zip(trainer.objective.parameters(), before, strict=True):
            parameter.data = old + trainer.group.size * (parameter.data - old)


def _lamb_at(patch, factor):
    @_around(patch, Lamb, "_step_group")
    def _(step_group, self, parameters, group):
        step_group(self, parameters, group | {"lr": factor * group["lr"]})


def lamb_at_three_times_the_rate(patch, group):
    _lamb_at(patch, 3)


def lamb_at_rate_zero(patch, group):
    _lamb_at(patch, 0)


def lamb_without_its_least_norm(patch, group):
    patch.setattr(lamb, "USUAL_INITIAL_SIZE", 0)


def _adamw_groups(patch, change):
    @_around(patch, adamw, "weight_decay_groups")
    def _(groups_of, module, weight_decay):
        matrices, others = groups_of(module, weight_decay)
        change(module, matrices, others)
        return [matrices, others]


def one_bias_decays(patch, group):
    def move(module, matrices, others):
        bias = module.generator.generator_predictions.dense.bias
        others["params"] = [p for p in others["params"] if p is not bias]
        matrices["params"].append(bias)

    _adamw_groups(patch, move)


def embeddings_do_not_decay(patch, group):
    _adamw_groups(
        patch, lambda _, matrices, others: others["params"].append(matrices["params"].pop(0))
    )


def default_epsilon(patch, group):
    _adamw_groups(patch, lambda _, *groups: [each.update(eps=1e-8) for each in groups])


def wrong_second_beta(patch, group):
    _adamw_groups(patch, lambda _, *groups: [each.update(betas=(0.9, 0.98)) for each in groups])


def muon_iterates_in_bf16(patch, group):
    _around(patch, muon, "orthogonalize")(lambda iterate, x: iterate(x.bfloat16()).to(x.dtype))


def muon_iterates_four_times(patch, group):
    patch.setattr(muon, "ITERATIONS", 4)


def muon_without_nesterov(patch, group):
    _around(patch, muon.Muon, "_directions")(
        lambda directions, self, batch, momentum: directions(self, batch, math.sqrt(momentum))
    )


def muon_takes_a_head(patch, group):
    _around(patch, muon, "hidden_matrices")(
        lambda hidden, module: {
            *hidden(module),
            module.generator.generator_predictions.dense.weight,
        }
    )


def muon_matrix_without_an_owner(patch, group):
    _around(patch, muon, "assign_to_workers")(lambda assign, costs, count: assign(costs, count + 1))


def stable_adamw_never_clips(patch, group):
    _around(patch, stable_adamw, "_excesses")(lambda excesses, *given: excesses(*given).fill_(1))


def _average_built_with(patch, change):
    @_around(patch, averaging.WeightAverage, "__init__")
    def _(build, average, options, module, step_count):
        build(average, options.model_copy(update=change), module, step_count)


def average_with_another_decay(patch, group):
    _average_built_with(patch, {"ema_decay": 0.9989})


def average_differs_on_one_worker(patch, group):
    _average_built_with(patch, {"ema_decay": 0.99} if group.rank == 2 else {})


def mean_of_one_step_too_many(patch, group):
    _average_built_with(patch, {"last": 11})


def mean_of_every_step(patch, group):
    _average_built_with(patch, {"every": 1})


def average_before_the_optimizer(patch, group):
    add = averaging.WeightAverage.add
    patch.setattr(averaging.WeightAverage, "add", lambda average, step: None)

    @_around(patch, Trainer, "apply_update")
    def _(apply_update, trainer, *rate):
        add(trainer.average, trainer.step)
        apply_update(trainer, *rate)


def average_is_not_exported(patch, group):
    patch.setattr(AveragingConfig, "is_exported", lambda *_: False)


def training_goes_on_from_the_average(patch, group):
    @_around(patch, Trainer, "exported_weights")
    def _(exported_weights, trainer):
        trainer.average._swap()
        return contextlib.nullcontext()


def cosine_in_place_of_linear(patch, group):
    _around(patch, plan, "rate_factor")(
        lambda factor, schedule, step: factor(schedule.model_copy(update={"name": "cosine"}), step)
    )


def schedule_one_step_ahead(patch, group):
    _around(patch, plan, "rate_factor")(lambda factor, schedule, step: factor(schedule, step + 1))


def rope_of_a_phase_ignored(patch, group):
    patch.setattr(Trainer, "prepare_for", lambda trainer, step: None)


def rate_of_a_phase_ignored(patch, group):
    @_around(patch, plan.Plan, "learning_rate")
    def _(learning_rate, self, step):
        factor = self.config.optimizer.lr / self.timeline.stage_at(step).config.optimizer.lr
        return learning_rate(self, step) * factor


def buffer_differs(patch, group):
    @_around(patch, Trainer, "__init__")
    def _(build, trainer, *arguments):
        build(trainer, *arguments)
        trainer.objective.register_buffer("offset", torch.tensor(float(trainer.group.rank == 2)))
