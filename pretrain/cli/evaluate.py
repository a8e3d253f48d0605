"""pretrain evaluate and pretrain probe"""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pretrain.cli.common import check_exists, checking_config, hiding_warnings
from pretrain.cli.evaluated_model import (
    EvaluatedModel,
    load_model,
    model_names,
    read_request,
    require_model,
)
from pretrain.cli.launching import relaunch, requested_placement
from pretrain.config.schema import Config
from pretrain.distributed.environment import join_group
from pretrain.distributed.group import Group, SingleWorker
from pretrain.errors import SettingError
from pretrain.monitoring.metrics import IS_AVERAGE, as_json, format_scores

if TYPE_CHECKING:
    from pretrain.probes.base import Probe

log = logging.getLogger(__name__)

# A named model keeps its own sizes and tokenizer, so that any model can be compared with the run's.
_MODEL_AS_IT_IS = [
    *("model.architecture=null", "model.config=null", "model.new_vocabulary=false"),
    *("tokenizer=null", "data.prepared=null"),
]


def run_evaluate(arguments: Namespace) -> int:
    source, is_named = read_request(arguments)
    with checking_config(source, ["eval"]) as config:
        if not config.data.eval:
            raise SettingError("data.eval", "there is nothing to evaluate on. Name held-out text.")
        require_model(config)
        if placement := requested_placement(arguments):
            with hiding_warnings():
                load_model(config, is_named, SingleWorker()).inputs.examples("eval")
            return relaunch(arguments, source, placement, *[str(config.model.init_from)] * is_named)
        _evaluate(config, is_named, join_group())
    return 0


def _evaluate(config: Config, is_named: bool, group: Group) -> None:
    from pretrain.training.evaluation import evaluate, warning_about
    from pretrain.training.hardware import claim_hardware, explaining_out_of_memory
    from pretrain.training.trainer import attach_encoders

    model = load_model(config, is_named, group)
    model.announce()
    inputs, hardware = model.inputs, claim_hardware(config.execution, group)
    with explaining_out_of_memory(config.execution):
        objective = inputs.build_objective().to(hardware.device)
        attach_encoders(objective, config.execution)
        examples = inputs.parts("eval") or inputs.examples("eval")
        metrics = evaluate(inputs.config, objective, examples, hardware, group)
    if warning := warning_about(objective, metrics):
        log.warning(warning)
    _print(model, metrics, group)


def run_probe(arguments: Namespace) -> int:
    check_exists("--model", arguments.model)
    words = [*arguments.overrides, *filter(None, [arguments.model])]
    if model_names(words):
        words = _MODEL_AS_IT_IS + words
    source, is_named = read_request(Namespace(**vars(arguments) | {"overrides": words}))
    with checking_config(source, []) as config:
        if not config.probes:
            raise SettingError(
                "probes",
                "the config has none. Add one, as in probes: {intents: {kind: classification, "
                "train: a.csv, test: b.csv}}.",
            )
        require_model(config)
        if placement := requested_placement(arguments):
            with hiding_warnings():
                _load_probes(config, is_named, SingleWorker())
            return relaunch(arguments, source, placement, *[str(config.model.init_from)] * is_named)
        _score(config, is_named, join_group())
    return 0


def _load_probes(
    config: Config, is_named: bool, group: Group
) -> tuple[dict[str, Probe], EvaluatedModel]:
    from pretrain.probes.registry import check_probes_fit, read_probes

    # As in training, the probes keep the row length that the run began with.
    model = load_model(config, is_named, group, takes_last_row_length=False)
    probes = read_probes(config.probes, model.inputs.config.data)
    check_probes_fit(probes, model.inputs.source.config)
    return probes, model


def _score(config: Config, is_named: bool, group: Group) -> None:
    from pretrain.callbacks.probes import TextEncoder, score_probes, stored_step_0_metrics
    from pretrain.models.source_warnings import warn_about_encoder
    from pretrain.training.hardware import claim_hardware, explaining_out_of_memory
    from pretrain.training.trainer import attach_encoders

    probes, model = _load_probes(config, is_named, group)
    model.announce()
    inputs, hardware = model.inputs, claim_hardware(config.execution, group)
    with explaining_out_of_memory(config.execution):
        with hiding_warnings():  # They are about training and exporting the heads.
            objective = inputs.build_objective().to(hardware.device)
        if inputs.source.folder and not model.checkpoint:
            warn_about_encoder(objective.networks()[""], inputs.source.folder)
        attach_encoders(objective, config.execution)
        encoder = TextEncoder(objective, inputs.tokenizer, config.execution, hardware, group)
        metrics = score_probes(probes, encoder)
    if model.checkpoint:
        metrics |= stored_step_0_metrics(probes, model.checkpoint.state)
    log.info("\n".join(format_scores(metrics)))
    _print(model, metrics, group)


def _print(model: EvaluatedModel, metrics: Mapping[str, float], group: Group) -> None:
    is_average = model.checkpoint and model.checkpoint.exported.average
    if group.rank == 0:
        print(as_json({"step": model.step, **metrics, **({IS_AVERAGE: 1} if is_average else {})}))
