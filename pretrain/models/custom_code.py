"""Models that need custom code, which runs only from where `model.trust_code_from` says.

That place also supplies the `auto_map`, which names the classes. So the folder of the weights,
which may be an untrusted checkpoint, chooses no code, and its Python files never run.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from transformers import CONFIG_MAPPING, dynamic_module_utils

from pretrain.errors import SettingError, first_line
from pretrain.hub import download, is_commit
from pretrain.models.architectures.base import run_vocabulary_head
from pretrain.models.config import INIT_FROM, read_custom_config, read_fields

KEY = "model.trust_code_from"
_TOLERANCE = 1e-3  # Relative to the largest output. Rounding in float32 stays far below it.


@dataclass(frozen=True)
class CustomCode:
    folder: Path
    auto_map: dict[str, str]  # For each auto class of transformers, a `module.Class` in the folder.

    @classmethod
    def fetch(cls, name: str) -> "CustomCode":
        folder = Path(name) if Path(name).exists() else _from_hub(name)
        listed = read_fields(folder, KEY).get("auto_map")
        if not (listed and isinstance(listed, dict)):
            raise SettingError(
                KEY, f"the config.json of {name} names no classes in an auto_map. Remove this key."
            )
        auto_map = {}
        for auto_name, reference in listed.items():
            repository, _, path = str(reference).rpartition("--")
            module, _, class_name = path.partition(".")
            if not (module.isidentifier() and class_name.isidentifier()):
                continue  # A tokenizer's entry is a list.
            if not (folder / f"{module}.py").is_file():
                remedy = f"Set this key to {repository}@COMMIT." if repository else "Restore it."
                raise SettingError(KEY, f"{name} lacks {module}.py, which has {path}. {remedy}")
            auto_map[auto_name] = path
        return cls(folder, auto_map)

    def read_config(self, folder: Path) -> Any:
        """The config of the weights in `folder`."""
        model_type = str(read_fields(self.folder, KEY).get("model_type"))
        is_built_in = "AutoConfig" not in self.auto_map and model_type in CONFIG_MAPPING
        config_class = CONFIG_MAPPING[model_type] if is_built_in else self._import("AutoConfig")
        return read_custom_config(folder, INIT_FROM, config_class, self.auto_map)

    def model_class(self, auto_class: Any) -> Any:
        return self._import(auto_class.__name__)

    def _import(self, auto_name: str) -> Any:
        if auto_name not in self.auto_map:
            raise SettingError(
                KEY,
                f"the auto_map in {self.folder}/config.json has no {auto_name}, which this run "
                "needs. Choose another objective or model.",
            )
        try:
            with ExitStack() as stack:
                # transformers imports a copy of the files, and the workers take turns to make it.
                with suppress(OSError, NotImplementedError):
                    stack.enter_context(FileLock(f"{dynamic_module_utils.HF_MODULES_CACHE}.lock"))
                found: Any = dynamic_module_utils.get_class_from_dynamic_module(
                    self.auto_map[auto_name], self.folder, local_files_only=True
                )
            found.register_for_auto_class(auto_name)  # Saving a model then copies its code.
        except Exception as error:  # The code can raise anything.
            raise SettingError(
                KEY,
                f"cannot import {self.auto_map[auto_name]} from {self.folder} "
                f"({first_line(error)}). Install what it needs, or name a revision that suits "
                "this version of transformers.",
            ) from error
        return found


def _from_hub(name: str) -> Path:
    repository, _, revision = name.partition("@")
    patterns = ["config.json", "*.py"] if is_commit(revision) else ["config.json"]
    folder = download(name, KEY, patterns, lambda cached: (cached / "config.json").exists())
    if not is_commit(revision):
        raise SettingError(
            KEY,
            f"'{name}' names no commit, so its owner could change the code that runs. Read the "
            f"code of the current commit, and then set this key to {repository}@{folder.name}.",
        )
    return folder


def keep_saved_classes(model: Any) -> None:
    """An export has the modules of the model and its config, so it must not name any others."""
    modules = {type(part).__module__.rpartition(".")[2] for part in (model, model.config)}
    listed = model.config.auto_map.items()
    model.config.auto_map = {n: path for n, path in listed if path.partition(".")[0] in modules}


def check_is_exact(model: Any, has_head: bool) -> None:
    """Try on this model what the tests show for the supported types. It is in evaluation mode."""
    try:
        with torch.no_grad():
            fault = _find_fault(model, has_head)
    except Exception as error:  # The code can raise anything.
        fault = f"it does not run like transformers' encoders ({first_line(error)})"
    if fault:
        raise SettingError(
            KEY, f"{type(model).__name__} cannot be trained exactly: {fault}. Name another model."
        )


def _find_fault(model: Any, has_head: bool) -> str | None:
    input_ids = torch.arange(5, 12)[None] % model.config.vocab_size
    alone = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    fillers = {"input_ids": getattr(model.config, "pad_token_id", None) or 0, "attention_mask": 0}
    padded = {n: torch.nn.functional.pad(t, (0, 5), value=fillers[n]) for n, t in alone.items()}
    hidden = model.base_model(**alone).last_hidden_state[0]
    if not _is_close(model.base_model(**padded).last_hidden_state[0, : len(hidden)], hidden):
        return "its outputs depend on the padding, and so on the other rows of the micro-batch"
    if has_head and not _is_close(
        run_vocabulary_head(model, hidden[::2]), model(**alone).logits[0, ::2]
    ):
        return "its vocabulary head gives other logits when it runs at the masked positions alone"
    return None


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
