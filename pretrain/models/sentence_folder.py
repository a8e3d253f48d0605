"""Finds the transformer and the other modules in the folder of a sentence-transformers model."""

from pathlib import Path, PurePosixPath
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from pretrain.errors import InputError

MODULES_FILE = "modules.json"

Document = TypeVar("Document")


class ListedModule(BaseModel):
    """An entry of modules.json."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        """The name of one of the library's classes, or the full name of any other class."""
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type

    def __str__(self) -> str:
        if not self.path or self.path.endswith(self.kind):
            return self.path or self.kind
        return f"{self.path} ({self.kind})"


def listed_modules(folder: Path) -> list[ListedModule]:
    """The list is empty unless `folder` is a sentence-transformers model."""
    modules = read_document(folder / MODULES_FILE, list[ListedModule], if_missing="[]")
    for module in modules:
        if (path := PurePosixPath(module.path)).is_absolute() or ".." in path.parts:
            raise InputError(
                f"{folder / MODULES_FILE} lists {module.path!r}, which is not inside that folder. "
                "Download the model again, from a source that you trust."
            )
    return modules


def readable_modules(folder: Path) -> list[ListedModule]:
    """A damaged list counts as empty here. Only a run that continues the modules refuses it."""
    try:
        return listed_modules(folder)
    except InputError:
        return []


def transformer_folder(folder: Path) -> Path:
    """Early releases of the library kept the transformer in a subfolder, like 0_Transformer."""
    modules = readable_modules(folder)
    if modules and (folder / modules[0].path / "config.json").is_file():
        return folder / modules[0].path
    return folder


def modules_folder(transformer: Path) -> Path:
    """The folder with modules.json. This undoes `transformer_folder`."""
    has_list = (transformer / MODULES_FILE).exists()
    if not has_list and transformer_folder(transformer.parent) == transformer:
        return transformer.parent
    return transformer


def sentence_files(transformer: Path) -> list[Path]:
    """The files with the list of modules, their settings and weights, and the prompts."""
    folder = modules_folder(transformer)
    files = [folder / MODULES_FILE, folder / "config_sentence_transformers.json"]
    files += sorted(transformer.glob("sentence_*_config.json"))
    for module in readable_modules(folder)[1:]:
        path = folder / module.path
        weights = sorted([*path.glob("model*.safetensors")] or path.glob("pytorch_model*.bin"))
        files += [path / "config.json", *weights]
    return [path for path in files if path.is_file()]


def read_document(path: Path, kind: type[Document], if_missing: str | None = None) -> Document:
    try:
        is_optional = if_missing is not None and not path.exists()
        text = str(if_missing) if is_optional else path.read_text("utf-8-sig", errors="replace")
        return TypeAdapter(kind).validate_json(text)
    except OSError as error:
        cause = error.strerror
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
    raise InputError(f"cannot read {path} ({cause}). Download or copy the model again.")
