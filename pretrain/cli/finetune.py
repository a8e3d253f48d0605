"""pretrain finetune"""

from __future__ import annotations

import json
import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json

from pretrain.checkpoint.output_folder import EXPORT_FOLDER
from pretrain.checkpoint.store import Checkpoints
from pretrain.cli.common import check_exists, checking_config, resumed_source
from pretrain.cli.evaluate import checkpoint_at
from pretrain.cli.launching import launch_time, relaunch, requested_placement, take_from_environment
from pretrain.config.loader import ConfigSource, read_config
from pretrain.config.schema import Config, ExecutionConfig
from pretrain.distributed.environment import join_group
from pretrain.errors import DivergedError, SettingError
from pretrain.files import write_atomically

if TYPE_CHECKING:
    from pretrain.finetune.entries import Model

log = logging.getLogger(__name__)

# A recipe or a checkpoint chose these for pretraining, so they apply only if the user set them.
_PRETRAINING_KEYS = ("micro_batch_size", "micro_batch_tokens", "compile", "vocabulary_chunk_size")


def run_finetune(arguments: Namespace) -> int:
    names = list(dict.fromkeys(map(os.path.expanduser, arguments.model)))
    source = take_from_environment() or sweep_source(
        read_config(arguments.config, arguments.overrides), names
    )
    with checking_config(source, []) as config:
        if not config.labelled_probes():
            raise SettingError(
                "probes",
                "none has labels to train on. Add one, as in probes: {intents: {kind: "
                "classification, train: a.csv, test: b.csv}}.",
            )
        if placement := requested_placement(arguments):
            # The workers check the rest, so that this process needs no memory for torch.
            return relaunch(arguments, source, placement, *(f"--model={name}" for name in names))
        group = join_group()
        from pretrain.finetune import report
        from pretrain.finetune.sweep import run_sweep

        models, folder = _models(config, names), Path(config.output_dir, "finetune")
        for name in sorted(config.probes.keys() - config.labelled_probes()):
            log.info("The probe %s has no `train`, so only pretrain probe scores it.", name)
        unset = (
            key for key in _PRETRAINING_KEYS if f"execution.{key}" not in source.settings.user_keys
        )
        changes = {f"execution.{key}": getattr(ExecutionConfig(), key) for key in unset}
        config = config.with_values(changes | {"output_dir": str(folder)})
        results = run_sweep(config, models, group, launch_time(arguments))
    if group.rank == 0:
        # JSON has no NaN, so such a value becomes null.
        documents = json.loads(to_json(report.as_documents(results), inf_nan_mode="null"))
        lines = "".join(f"{json.dumps(document)}\n" for document in documents)
        write_atomically(folder / "results.jsonl", lines)
        report.draw_scores(results, folder / "scores.png")
        log.info("%s\nThe picture and the best models are in %s", report.as_text(results), folder)
        print(lines, end="", flush=True)
    group.gather_values("reported", None)  # A worker that exits ends the whole group.
    if entry := next((result.entry for result in results if result.kept_seed is None), None):
        raise DivergedError(
            f"at every rate, a trial of {entry.model.name} on {entry.task_name} has diverged. Set "
            "finetune.rates to lower values."
        )
    return 0


def sweep_source(source: ConfigSource, names: Sequence[str]) -> ConfigSource:
    """With named models, a config needs no model, tokenizer or text of its own."""
    source = resumed_source(source)
    for name in names:
        check_exists("--model", os.path.expanduser(name))
    if not names:
        return source
    data = source.settings.values.get("data")
    text = [] if isinstance(data, dict) and "train" in data else ["data.train=."]
    model = f"model.init_from={json.dumps(names[0], ensure_ascii=False)}"
    return source.with_overrides([model, *text])


def _models(config: Config, names: Sequence[str]) -> list[Model]:
    """Without names, they are the run's result and the model that it started from."""
    from pretrain.export.model import is_export_of
    from pretrain.finetune.entries import Model

    def named(name: str) -> Model:
        checkpoint = checkpoint_at(name)
        return Model(name, str(checkpoint.exported.model_folder) if checkpoint else name)

    def as_started(model: Model) -> Model:
        if not (layers := config.model.keep_layers):
            return model
        return Model(f"{model.name} (keep_layers {layers})", model.source, keep_layers=layers)

    if names:
        return list(map(named, names))
    export, start = Path(config.output_dir, EXPORT_FOLDER), config.model.init_from
    checkpoint = Checkpoints(config.output_dir).newest()
    if checkpoint and not is_export_of(checkpoint.exported, export):
        result = named(_short(checkpoint.folder))
    elif export.is_dir():
        result = named(_short(export))
    elif start:
        log.info("%s has no run yet, so only model.init_from is fine-tuned.", config.output_dir)
        return [as_started(named(start))]
    else:
        raise SettingError(
            "output_dir", f"{config.output_dir} has no model. Train first, or add --model NAME."
        )
    if not start:
        return [result, Model("untrained", result.source, is_untrained=True)]
    commit = checkpoint and checkpoint.state.hub_commits.get("model.init_from")
    pinned = f"{start.partition('@')[0]}@{commit}" if commit else start
    return [result, as_started(Model(_short(start), pinned))]


def _short(name: Path | str) -> str:
    path = Path(name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else name)
