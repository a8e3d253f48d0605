"""The README.md of an export: what the model is, its figures and curves, and its config."""

import json
from pathlib import Path
from typing import Any

import yaml

from pretrain.checkpoint.card_history import (
    PROBE_PREFIXES,
    history_sections,
    logged_history,
    write_curves,
)
from pretrain.config.publishing import without_folders, without_own_options
from pretrain.errors import InputError, first_line
from pretrain.models.sentence_folder import MODULES_FILE
from pretrain.storage import value_digest, write_atomically

_CHECKSUM_LINE = "<!-- Rewritten at each export until you edit it. {} -->\n"


def write_model_card(
    folder: Path, state: dict[str, Any], average: str | None = None, output_dir: Path | None = None
) -> None:
    """`state` is the checkpoint's state.json. A README.md that the user wrote or edited is kept."""
    path = folder / "README.md"
    if path.exists():
        *body, last_line = path.read_text("utf-8", "replace").splitlines(keepends=True) or [""]
        if last_line != _CHECKSUM_LINE.format(value_digest("".join(body))):
            return
    # This imports torch, which the commands that only read a checkpoint's state do without.
    from pretrain.models.transformers4 import transformers4_note

    model_class = model_class_in(folder)
    note = transformers4_note(json.loads((folder / "config.json").read_bytes()))
    history = logged_history(output_dir, state)
    sections = history_sections(history, _held_out(state), write_curves(folder, history))
    code = loading_code(folder, '"path/to/this/folder"')
    text = _render(state, model_class, code, note, average, list(sections))
    write_atomically(path, text + _CHECKSUM_LINE.format(value_digest(text)))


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


def describe_average(record: dict[str, float]) -> str:
    """`record` is what a checkpoint's state.json says about its average."""
    if "ema_decay" in record:
        return f"the moving average of the weights with a decay of {record['ema_decay']}"
    first, last, count = record["first_step"], record["last_step"], record["count"]
    if count == 1:
        return f"the weights of step {last}"
    return f"the mean of the weights of {count} evenly spaced steps from {first} to {last}"


def model_class_in(folder: Path) -> str:
    path = folder / "config.json"
    try:
        return str(json.loads(path.read_bytes())["architectures"][0])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} names no model class ({first_line(error)}). Restore that file."
        ) from error


def _held_out(state: dict[str, Any]) -> dict[str, float]:
    """The latest evaluation may be of an earlier step, and would then describe other weights."""
    return state.get("held_out", {}) if state.get("held_out_step") == state["step"] else {}


def _render(
    state: dict[str, Any],
    model_class: str,
    code: list[str],
    note: str | None,
    average: str | None,
    sections: list[str],
) -> str:
    config = _publishable(state["config"])
    objective = config["objective"]["name"]
    held_out = {
        n: value for n, value in _held_out(state).items() if not n.startswith(PROBE_PREFIXES)
    }
    figures = {
        "steps": f"{state['step']:,}",
        "examples a step": _batch_sizes(config),
        **{f"commit of `{key}`": commit for key, commit in state.get("hub_commits", {}).items()},
        "tokens trained on": f"{state['tokens']:,}",
        **{f"`{name}`": f"{value:,.4f}".removesuffix(".0000") for name, value in held_out.items()},
    }
    measured = f"The held-out figures are from step {state['step']}."
    unmeasured = "This step was not evaluated on held-out text."
    if average:
        measured = f"This model is {average}. The held-out figures were measured on it."
        unmeasured = f"This model is {average}. It was not evaluated on held-out text."
    elif state.get("exports_average"):
        unmeasured = (
            "This model has the last step's weights, not their average, and was not evaluated."
        )
    return "\n".join(
        [
            "---\nlibrary_name: transformers\ntags: [horovod-pretrain]\n---\n",
            f"# {model_class}\n",
            f"Pretrained by horovod-pretrain {state['written_by']} with the objective",
            f"`{objective}`, and not fine-tuned. It reflects the text that it was trained on.\n",
            f"```python\n{code[0]}\n",
            *code[1:],
            "```\n",
            *([f"{note}\n"] if note else []),
            "## Figures\n\n| | |\n| --- | --- |",
            *(f"| {name} | {value} |" for name, value in figures.items()),
            f"\n{measured if held_out else unmeasured}\n",
            *sections,
            "## Config\n\nPaths are cut to their last part. The options of an objective or an",
            "optimizer of the user's own are left out.\n",
            f"```yaml\n{yaml.safe_dump(config, sort_keys=False, allow_unicode=True)}```\n\n",
        ]
    )


def _batch_sizes(config: dict[str, Any]) -> str:
    sections = [config["train"], *(phase.get("train", {}) for phase in config.get("phases", []))]
    sizes = [section["batch_size"] for section in sections if "batch_size" in section]
    is_constant = len(sizes) == 1 and isinstance(sizes[0], int)
    return f"{sizes[0]:,}" if is_constant else "changing, as the config below says"


def _publishable(stored: dict[str, Any]) -> dict[str, Any]:
    """The card may be published, so it shows neither the user's folders nor possible secrets."""
    config: dict[str, Any] = without_folders(without_own_options(stored))
    for section in (config, config["data"]):
        for key in ("output_dir", "cache_dir", "prepared"):
            section.pop(key, None)
    return config
