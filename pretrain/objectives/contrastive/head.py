"""The pooling and the dense layers that turn a transformer's token states into a text's embedding.

The modules have the same tensors, under the same names, as those of sentence-transformers.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.errors import InputError
from pretrain.models.sentence_folder import modules_folder
from pretrain.models.weights import read_weights
from pretrain.objectives.contrastive.sentence_model import Dense, Layer, LayerNorm, SentenceModel


def pool(hidden: Tensor, mask: Tensor, mode: str) -> Tensor:
    """`mask` marks the tokens to pool. Each row has at least one, and its padding is at the end."""
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, -torch.inf).max(dim=1).values
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = (mask if mode == "cls" else mask * positions).argmax(dim=1, keepdim=True)
        return hidden.take_along_dim(chosen[..., None], dim=1)[:, 0]
    weights = (mask * positions if mode == "weightedmean" else mask).to(hidden.dtype)
    summed, total = (hidden * weights[..., None]).sum(dim=1), weights.sum(dim=1, keepdim=True)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class DenseLayer(nn.Module):
    def __init__(self, config: Dense) -> None:
        super().__init__()
        sizes = config.in_features, config.out_features
        self.linear = nn.Linear(*sizes, bias=config.bias)
        self.activation = getattr(nn, config.activation)()
        self.residual: nn.Module | None = None
        if config.use_residual:
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(embeddings))
        return output if self.residual is None else output + self.residual(embeddings)


class NormalizeLayer(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=1)


class SentenceHead(nn.Module):
    """Its embeddings have the direction of the export's, and unit length, as the cosine needs."""

    def __init__(self, model: SentenceModel, transformer: Path | None, dtype: torch.dtype) -> None:
        """`transformer` is the folder of the source's transformer, if the model is not new."""
        super().__init__()
        self.model = model
        # For anchors and for candidates, the number of first tokens that the pooling leaves out.
        self.skipped_tokens: dict[str, int] = {}
        self.layers = nn.ModuleList(map(_build, model.layers.values())).to(dtype)
        for path, layer in zip(model.layers, self.layers, strict=True):
            if layer.state_dict():
                assert transformer is not None
                _load(layer, modules_folder(transformer) / path)

    def forward(self, hidden: Tensor, mask: Tensor, view: str) -> Tensor:
        if count := self.skipped_tokens.get(view):
            # The last token always stays, so that there is something to pool.
            first = (mask.sum(dim=1, keepdim=True) - 1).clamp(max=count)
            mask = mask * (torch.arange(mask.shape[1], device=mask.device) >= first)
        if self.model.pooling == ("mean",) and not self.layers_with_weights():
            # The sum has the direction of the mean, and normalizing keeps only the direction.
            embeddings = (hidden * mask[..., None]).sum(dim=1)
        else:
            embeddings = torch.cat([pool(hidden, mask, mode) for mode in self.model.pooling], dim=1)
        # A low temperature magnifies 16-bit rounding errors, and these layers are small.
        with torch.autocast(hidden.device.type, enabled=False):
            for layer in self.layers:
                if not (layer is self.layers[-1] and isinstance(layer, NormalizeLayer)):
                    embeddings = layer(embeddings)
        return F.normalize(embeddings[:, : self.model.settings.truncate_dim], dim=1)

    def layers_with_weights(self) -> dict[str, nn.Module]:
        """They are listed by their subfolder in an export."""
        layers = zip(self.model.exported_paths(), self.layers, strict=True)
        return {path: layer for path, layer in layers if not isinstance(layer, NormalizeLayer)}


def _build(config: Layer) -> nn.Module:
    if isinstance(config, Dense):
        return DenseLayer(config)
    if isinstance(config, LayerNorm):
        layer = nn.Sequential()
        layer.add_module("norm", nn.LayerNorm(config.dimension))
        return layer
    return NormalizeLayer()


def _load(layer: nn.Module, folder: Path) -> None:
    tensors = read_weights(folder)
    found, needed = (
        {name: list(tensor.shape) for name, tensor in sorted(each.items())}
        for each in (tensors, layer.state_dict())
    )
    if found != needed:
        raise InputError(
            f"{folder} has the tensors {found}, but its config.json needs {needed}. Download or "
            "copy the model again."
        )
    layer.load_state_dict(tensors)
