"""The README.md of an export: what the model is, its metrics and curves, and its config."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pretrain.checkpoint.output_folder import METRICS_FILE
from pretrain.checkpoint.state import State
from pretrain.checkpoint.store import Weights
from pretrain.config.keys import shareable
from pretrain.config.probes import BASELINES, METRIC_PREFIX
from pretrain.errors import InputError, first_line
from pretrain.export.comparison import Comparison
from pretrain.files import value_digest, write_atomically
from pretrain.models.architectures.registry import ARCHITECTURES
from pretrain.models.sentence_folder import MODULES_FILE
from pretrain.monitoring.curves import draw_curves
from pretrain.monitoring.metrics import Row, headline_metrics, metric_names, sample_rows

log = logging.getLogger(__name__)

CURVES_FILE = "training-curves.png"
FEWEST_STEPS_DRAWN = 20  # A shorter run is a trial, which should not have to wait for a picture.
PROBE_PREFIXES = (METRIC_PREFIX, *BASELINES.values())
_NEWER_ACTIVATIONS = ("hardswish", "sqrtsoftplus")
_MOST_PANELS = 12
_MOST_EVALUATIONS_LISTED = 11
_CHECKSUM_LINE = "<!-- Rewritten at each export until you edit it. {} -->\n"


def write_model_card(folder: Path, weights: Weights) -> None:
    """A README.md that the user wrote or edited is kept."""
    path = folder / "README.md"
    if path.exists():
        *body, last_line = path.read_text("utf-8", "replace").splitlines(keepends=True) or [""]
        if last_line != _CHECKSUM_LINE.format(value_digest("".join(body))):
            return
    fields = json.loads((folder / "config.json").read_bytes())
    note = "\n\n".join(filter(None, [_causal_note(fields), transformers4_note(fields)]))
    history = _logged_history(weights.output_dir, weights.state)
    sections = _history_sections(history, weights.state.held_out, _write_curves(folder, history))
    code = loading_code(folder, '"path/to/this/folder"')
    text = _render(
        weights, model_class_in(folder), code, note, [*_teacher_section(weights.state), *sections]
    )
    write_atomically(path, text + _CHECKSUM_LINE.format(value_digest(text)))


def _causal_note(fields: Mapping[str, Any]) -> str | None:
    if not fields.get("is_causal"):
        return None
    note = (
        "This model predicts the next token. transformers ignores its `is_causal` wherever it "
        "builds an attention mask, so pad on the right and do not pass the tokenizer's mask."
    )
    if "sliding_attention" not in (fields.get("layer_types") or ()):
        return note
    return f"""{note} The local layers need these masks:

```python
earlier = input_ids.new_ones(1, 1, input_ids.shape[1], input_ids.shape[1]).tril().bool()
near = earlier.triu(-model.config.sliding_window)
masks = {{"full_attention": earlier, "sliding_attention": near}}
logits = model(input_ids, attention_mask=masks).logits
```"""


def transformers4_note(fields: Mapping[str, Any]) -> str | None:
    """A note for the model card, if version 4 would misread the config.json that holds `fields`."""
    names = []
    with suppress(KeyError, TypeError, ZeroDivisionError):  # Any model type or file may come here.
        names += ARCHITECTURES[fields["model_type"]].misread_fields(fields)
    names += [n for n, value in fields.items() if value in _NEWER_ACTIVATIONS]
    if fields.get("is_causal"):
        names.append("is_causal")
    if "rope_parameters" not in fields and "relative" in str(fields.get("position_embedding_type")):
        names.append("position_embedding_type")  # Only version 4 has relative positions in BERT.
    if not names:
        return None
    return (
        "Load this model with transformers 5 or later. Version 4 does not read its "
        f"`{'` and `'.join(names)}` in the same way, and would give other outputs or fail."
    )


def loading_code(folder: Path, quoted_path: str) -> list[str]:
    """The lines of Python that load the export in `folder`. The first one has the imports."""
    if (folder / MODULES_FILE).exists():  # transformers would skip the pooling and dense layers.
        return [
            "from sentence_transformers import SentenceTransformer",
            f"model = SentenceTransformer({quoted_path})",
        ]
    model_class = model_class_in(folder)
    return [
        f"from transformers import AutoTokenizer, {model_class}",
        f"tokenizer = AutoTokenizer.from_pretrained({quoted_path})",
        f"model = {model_class}.from_pretrained({quoted_path})",
    ]


def model_class_in(folder: Path) -> str:
    path = folder / "config.json"
    try:
        return str(json.loads(path.read_bytes())["architectures"][0])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} names no model class ({first_line(error)}). Restore that file."
        ) from error


def _render(
    weights: Weights, model_class: str, code: list[str], note: str | None, sections: list[str]
) -> str:
    state, average = weights.state, weights.average
    config = shareable(weights.config.model_dump(mode="json"))
    objective = weights.config.objectives_until(state.step)
    held_out = {n: value for n, value in state.held_out.items() if not n.startswith(PROBE_PREFIXES)}
    size = config["train"]["batch_size"]
    is_constant = isinstance(size, int) and not any("train" in phase for phase in config["phases"])
    table = {
        "steps": f"{state.step:,}",
        "examples a step": f"{size:,}" if is_constant else "changing, as the config below says",
        **{f"commit of `{key}`": commit for key, commit in state.hub_commits.items()},
        "tokens trained on": f"{state.tokens:,}",
        **{f"`{name}`": f"{value:,.4f}".removesuffix(".0000") for name, value in held_out.items()},
    }
    measured = f"The held-out metrics are from step {state.step}."
    unmeasured = "This step was not evaluated on held-out text."
    if average:
        measured = f"This model is {average}. The held-out metrics were measured on it."
        unmeasured = f"This model is {average}. It was not evaluated on held-out text."
    elif state.exports_average:
        unmeasured = (
            "This model has the last step's weights, not their average, and was not evaluated."
        )
    return "\n".join(
        [
            "---\nlibrary_name: transformers\ntags: [horovod-pretrain]\n---\n",
            f"# {model_class}\n",
            f"Trained by horovod-pretrain {state.written_by} with the objective",
            f"`{objective}`. It reflects the text that it was trained on.\n",
            f"```python\n{code[0]}\n",
            *code[1:],
            "```\n",
            *([f"{note}\n"] if note else []),
            "## Results\n\n| | |\n| --- | --- |",
            *(f"| {name} | {value} |" for name, value in table.items()),
            f"\n{measured if held_out else unmeasured}\n",
            *sections,
            "## Config\n\nPaths are cut to their last part. The options of a custom objective or",
            "optimizer are left out.\n",
            f"```yaml\n{yaml.safe_dump(config, sort_keys=False, allow_unicode=True)}```\n\n",
        ]
    )


def _logged_history(output_dir: Path | None, state: State) -> list[Row]:
    """The log up to the checkpoint's step. It is empty if the log is gone, or is another run's."""
    if not (output_dir and (output_dir / METRICS_FILE).is_file()):
        return []
    rows = sample_rows(output_dir / METRICS_FILE, state.step)
    if rows and rows[-1]["step"] == state.step:
        return rows if rows[-1]["tokens"] == state.tokens else []
    return rows if rows and rows[-1]["tokens"] <= state.tokens else []


def _write_curves(folder: Path, history: Sequence[Row]) -> bool:
    """Returns whether `folder` now has a picture."""
    metrics = headline_metrics(metric_names(history))[:_MOST_PANELS]
    (folder / CURVES_FILE).unlink(missing_ok=True)
    if metrics and history[-1]["step"] >= FEWEST_STEPS_DRAWN:
        try:
            draw_curves({"": history}, metrics, "steps", folder / CURVES_FILE)
        except (ImportError, ValueError, OverflowError) as error:  # The weights matter more.
            log.info("The model card has no picture of the curves (%s).", first_line(error))
    return (folder / CURVES_FILE).exists()


def _history_sections(
    history: Sequence[Row], held_out: Mapping[str, float], has_picture: bool
) -> Iterator[str]:
    """`held_out` has the metrics of the exported weights. Without them, no value is printed."""
    if scores := [name for name in held_out if name.startswith(METRIC_PREFIX)]:
        yield "## Probes\n\nThese tasks were scored on the frozen encoder. Higher is better.\n"
        prefixes = {"this model": METRIC_PREFIX} | BASELINES
        del prefixes["teacher"]  # A teacher has a section of its own.
        rows = [
            [
                f"`{name}`",
                *(
                    _cell(held_out.get(name.replace(METRIC_PREFIX, p, 1)))
                    for p in prefixes.values()
                ),
            ]
            for name in scores
        ]
        yield _table([["score", *prefixes], *rows])
    columns = headline_metrics(held_out)
    evaluations = [row for row in history if row.keys() & columns]
    if has_picture or len(evaluations) > 1:
        yield "## Curves\n"
    if has_picture:
        yield f"![The run's metrics against its steps]({CURVES_FILE})\n"
    if len(evaluations) > 1:
        rows = [
            [f"{row['step']:,}", *(_cell(row.get(name)) for name in columns)]
            for row in _evenly_chosen(evaluations, _MOST_EVALUATIONS_LISTED)
        ]
        yield _table([["step", *(f"`{name}`" for name in columns)], *rows])


def _teacher_section(state: State) -> Iterator[str]:
    with suppress(ValueError):  # Only a run with a teacher has a comparison.
        comparison = Comparison.model_validate(state.callbacks.get("teacher", {}).get("comparison"))
        yield "## Beside its teacher\n\nThe config below names the teacher.\n"
        yield _table(comparison.table(state.held_out))
        yield f"{comparison.method}\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _evenly_chosen(rows: Sequence[Row], count: int) -> list[Row]:
    numbers = {round(n * (len(rows) - 1) / (count - 1)) for n in range(count)}
    return [rows[number] for number in sorted(numbers)]


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
