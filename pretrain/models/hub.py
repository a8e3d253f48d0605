"""Finding the local folder of some weights, fetching it from the hub if need be."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from pretrain.errors import SettingError, first_line

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*"]


def fetch_model(name: str, key: str) -> Path:
    """`key` is the setting that gave `name`."""
    folder = Path(name) if Path(name).exists() else _from_hub(name, key)
    if not _is_complete(folder):
        inner = next((sub for sub in ("export", "model") if _is_complete(folder / sub)), None)
        remedy = (
            f"Did you mean {folder / inner}?" if inner else "Name a transformers model's folder."
        )
        raise SettingError(key, f"{name} lacks config.json or weights. {remedy}")
    for path in [*folder.glob(_WEIGHTS[0]), *folder.glob(f"generator/{_WEIGHTS[0]}")]:
        try:
            safe_open(path, "pt")  # Reads the header, and checks the file's length against it.
        except (SafetensorError, OSError) as error:
            raise SettingError(
                key, f"{path} is damaged ({first_line(error)}). Fetch it again."
            ) from error
    return folder


def _is_complete(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(any(folder.glob(w)) for w in _WEIGHTS)


def _from_hub(name: str, key: str) -> Path:
    # The local copy comes first, so that training needs no network and never changes revision.
    for weights in _WEIGHTS:
        with suppress(OSError, ValueError):
            if _is_complete(folder := _snapshot(name, weights, local_only=True)):
                return folder
    log.info("Fetching %s.", name)
    try:
        for weights in _WEIGHTS:
            if _is_complete(folder := _snapshot(name, weights, local_only=False)):
                break
    except Exception as error:  # The hub's client raises its HTTP library's types too.
        raise SettingError(
            key,
            f"'{name}' is no folder here, and the hub did not supply it ({first_line(error)}). "
            "Check the name; on a machine without internet, run 'pretrain prepare' where there is "
            "some.",
        ) from error
    return folder


def _snapshot(name: str, weights: str, local_only: bool) -> Path:
    patterns = [*_SMALL_FILES, weights, f"generator/{weights}"]
    return Path(
        snapshot_download(
            name,
            allow_patterns=patterns,
            ignore_patterns=_OTHER_FORMATS,
            local_files_only=local_only,
        )
    )
