"""Giving every worker worker 0's checkpoint, whether or not their hosts share a file system."""

import logging
import socket
from contextlib import ExitStack
from pathlib import Path

import torch

from pretrain.checkpoint.state import STATE_FILE, DamagedCheckpointError, check_file_name
from pretrain.checkpoint.store import Checkpoint, Checkpoints
from pretrain.distributed.group import Group
from pretrain.errors import SettingError
from pretrain.files import atomic_folder, value_digest

log = logging.getLogger(__name__)

RECEIVED_FOLDER = ".received"
BYTES_AT_A_TIME = 1 << 26


def agree_on_checkpoint(output_dir: str, group: Group) -> Checkpoint | None:
    """Worker 0 checks the files and chooses the checkpoint, and the others use its choice."""
    checkpoints = Checkpoints(output_dir)
    _check_none_is_ahead(checkpoints, group)
    local = checkpoints.newest() if group.rank == 0 else None
    chosen = group.gather_values(
        "checkpoint", local and [local.step, value_digest(local.state.model_dump())]
    )[0]
    if chosen is None:
        return None
    local = local or _open_if_same(checkpoints.path(chosen[0]), chosen[1])
    if not any(group.gather_values("lacks checkpoint", local is None)):
        return local
    log.info("Sending the checkpoint of step %d to the hosts that cannot see it.", chosen[0])
    copy = Path(output_dir) / RECEIVED_FOLDER
    is_receiver = local is None and group.local_rank == 0
    with ExitStack() as stack:
        _send(local, stack.enter_context(atomic_folder(copy)) if is_receiver else None, group)
    group.gather_values("checkpoint received", None)
    return local or Checkpoint.open(copy, check_files=is_receiver)


def _check_none_is_ahead(checkpoints: Checkpoints, group: Group) -> None:
    latest = [max(checkpoints.steps(), default=0), socket.gethostname()]
    by_rank = group.gather_values("latest steps", latest)
    step, host = max(by_rank)
    if step > by_rank[0][0]:
        raise SettingError(
            "output_dir",
            f"{host} has a checkpoint of step {step}, which worker 0 on {by_rank[0][1]} cannot "
            f"see. Name {host} first, or copy its {checkpoints.folder.parent} there.",
        )


def _open_if_same(folder: Path, digest: str) -> Checkpoint | None:
    try:
        checkpoint = Checkpoint.open(folder, check_files=False)
    except DamagedCheckpointError:
        return None
    return checkpoint if value_digest(checkpoint.state.model_dump()) == digest else None


def _send(local: Checkpoint | None, target: Path | None, group: Group) -> None:
    paths = {}
    if local and group.rank == 0:
        paths = {name: local.folder / name for name in [*local.state.files, STATE_FILE]}
    sizes = group.gather_values("sizes", {n: path.stat().st_size for n, path in paths.items()})[0]
    for name, size in sizes.items():
        check_file_name(name)
        if target:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).touch()
        for start in range(0, size, BYTES_AT_A_TIME):
            count = min(BYTES_AT_A_TIME, size - start)
            block = torch.empty(count, dtype=torch.uint8)
            content = block.numpy().data
            if paths:
                with paths[name].open("rb") as source:
                    source.seek(start)
                    source.readinto(content)
            group.broadcast("checkpoint bytes", block)
            if target:
                with (target / name).open("ab") as copy:
                    copy.write(content)
