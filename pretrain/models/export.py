"""Writing networks as folders that stock transformers loads."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


def save_networks(networks: Mapping[str, Any], tokenizer: Any, folder: Path) -> None:
    """Save each network, with the tokenizer, in the subfolder that is its key."""
    for subfolder, network in networks.items():
        network.save_pretrained(folder / subfolder)
        tokenizer.save_pretrained(folder / subfolder)


def weights_digest(module: torch.nn.Module) -> str:
    """SHA-256 of every parameter's bytes, in order."""
    digest = hashlib.sha256()
    for parameter in module.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
