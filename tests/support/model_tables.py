"""Rewrites the tables in docs/models.md: PYTHONPATH=tests python -m support.model_tables"""

import re
from pathlib import Path

from transformers import CONFIG_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from pretrain.config import registry
from pretrain.models.architectures.registry import ARCHITECTURES

_GENERATED = re.compile(r"(<!-- Generated: (\w+) -->\n).*?(<!-- End -->)", re.DOTALL)


def with_current_tables(page: str) -> str:
    tables = {"supported": _supported_table(), "refused": _refused_table()}
    return _GENERATED.sub(lambda found: found[1] + tables[found[2]] + found[3], page)


def _supported_table() -> str:
    rows = []
    for name in registry.ARCHITECTURES:
        architecture = ARCHITECTURES[name]
        model_class = MODEL_FOR_MASKED_LM_MAPPING[CONFIG_MAPPING[name]]
        abilities = (
            not architecture.has_decoder
            and architecture.has_plain_embeddings
            and architecture.can_drop_layers,
            architecture.can_be_causal,
            architecture.layers is not None,
            architecture.can_add_positions,
            not architecture.why_all_layers_stay,
            model_class.supports_gradient_checkpointing,
        )
        rows.append([f"`{name}`", *("yes" * bool(can) for can in abilities), architecture.note])
    head = ["`rtd`", "`clm`", "fast path", "more positions", "fewer layers", "checkpointing"]
    return _table(["type", *head, "notes"], rows)


def _refused_table() -> str:
    reasons = {f"`{name}`": reason for name, reason in registry.REFUSED_ARCHITECTURES.items()}
    for name in registry.ARCHITECTURES:
        for required in ARCHITECTURES[name].requirements:
            value = str(required.value).lower()
            reasons[f"`{name}`, unless `{required.name}` is `{value}`"] = required.reason
    rows = [[name, f"{reason[0].upper()}{reason[1:]}."] for name, reason in reasons.items()]
    return _table(["type", "reason"], rows)


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


if __name__ == "__main__":
    path = Path("docs/models.md")
    path.write_text(with_current_tables(path.read_text("utf-8")), "utf-8")
