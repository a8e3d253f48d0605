"""The modules of an objective that are only run: no dropout, no count, and if possible no copy."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from pretrain.objectives.sentence_head import SentenceHead


@dataclass
class FrozenModules:
    # A resume finds other weights under this name, because its source is the checkpoint.
    changing_name: str | None = None
    sentence_head: SentenceHead | None = None  # The source's, which the export gets unchanged.
    # A resume loads these modules again, so a checkpoint stores only a digest of each.
    digests: dict[str, str] = field(default_factory=dict)
    _modules: list[Module] = field(default_factory=list)
    _to_save: dict[str, Module] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Module]:
        yield from self._modules
        if self.sentence_head:
            yield self.sentence_head

    def take_from(self, objective: Module, exported: list[Module]) -> None:
        """A frozen child of the objective stays its attribute, but stops being a submodule."""
        inner = {part for module in exported for part in module.modules()} - set(exported)
        in_export = {parameter for module in exported for parameter in module.parameters()}
        for name, module in list(objective.named_modules(remove_duplicate=False))[1:]:
            parameters = set(module.parameters())
            if not parameters or module in inner or any(p.requires_grad for p in parameters):
                continue
            self._modules.append(module.eval())
            inner |= set(module.modules()) - {module}
            if name in objective._modules and not parameters & in_export:
                vars(objective)[name] = objective._modules.pop(name)
                if self._has_own_source(module):
                    self.digests[f"objective.{name}"] = _digest(module)
                else:
                    self._to_save[name] = module

    def tensors_to_save(self) -> Iterator[tuple[str, Tensor]]:
        for name, module in self._to_save.items():
            yield from module.named_parameters(name)
            yield from module.named_buffers(name)

    def _has_own_source(self, module: Module) -> bool:
        """Whether it was loaded by name. A resume could not rebuild a copy of the first weights."""
        if name := getattr(module, "name_or_path", None):
            return bool(name != self.changing_name)
        children = [child for child in module.children() if list(child.parameters())]
        has_tensors = list(module.parameters(recurse=False))
        return not has_tensors and all(map(self._has_own_source, children))


def _digest(module: Module) -> str:
    digest = hashlib.sha256()
    for name, parameter in module.named_parameters():
        if "pooler." not in name:  # transformers draws one anew if the files lack it.
            digest.update(parameter.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
