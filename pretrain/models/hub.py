"""Finds the local folder of a model, and downloads it from the Hugging Face Hub if necessary."""

from collections.abc import Callable
from pathlib import Path

from pretrain.errors import InputError, SettingError
from pretrain.hub import SMALL_FILES, download
from pretrain.models.sentence_folder import MODULES_FILE, readable_modules, transformer_folder
from pretrain.models.weights import check_weights

GENERATOR_FOLDER = "generator"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # In order of preference.


def fetch_model(name: str, key: str, check_config: Callable[[Path], object] | None = None) -> Path:
    """The folder of the model `name`. Errors name `key`, the config key that it came from.

    `check_config` gets a folder with config.json, and can raise before any weights are downloaded.
    """
    is_local = Path(name).exists()
    if check_config and not is_local:
        folder = download(name, key, ["config.json", MODULES_FILE], _has_config)
        # The config.json of an early sentence-transformers model is not its transformer's.
        if _has_config(folder) and not any(first.path for first in readable_modules(folder)[:1]):
            check_config(folder)
    folder = transformer_folder(Path(name) if is_local else _from_hub(name, key))
    if not _is_complete(folder):
        inner = next((sub for sub in ("export", "model") if _is_complete(folder / sub)), None)
        remedy = (
            f"Did you mean {folder / inner}?" if inner else "Name a transformers model's folder."
        )
        raise SettingError(key, f"{name} lacks config.json or weights. {remedy}")
    try:
        check_weights(folder)
        check_weights(folder / GENERATOR_FOLDER)
    except InputError as error:
        raise SettingError(key, str(error)) from error
    return folder


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").exists()


def _is_complete(folder: Path) -> bool:
    folder = transformer_folder(folder)
    return _has_config(folder) and any(any(folder.glob(w)) for w in _WEIGHTS)


def _from_hub(name: str, key: str) -> Path:
    for weights in _WEIGHTS:
        patterns = [*SMALL_FILES, weights, f"{GENERATOR_FOLDER}/{weights}"]
        folder = download(name, key, patterns, _is_complete)
        if any(folder.glob(weights)):
            break
    # Each module of a sentence-transformers model has its own weights, in either format.
    modules = [m for m in readable_modules(folder) if m.kind not in ("Pooling", "Normalize")]
    for path in filter(None, (module.path for module in modules)):
        for weights in _WEIGHTS:
            download(name, key, [f"{path}/{weights}"], lambda _: True)
            if any((folder / path).glob(weights)):
                break
    return folder
