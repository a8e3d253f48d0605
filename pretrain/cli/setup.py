"""The commands that come before a first run: install-horovod, doctor and init."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from pretrain.cli.console import show
from pretrain.config.loader import shipped_configs
from pretrain.distributed.environment import join_group
from pretrain.errors import InputError, PretrainError, did_you_mean
from pretrain.install.build import choose_settings, install_horovod, without_nccl_if_impossible
from pretrain.install.doctor import report, report_installation
from pretrain.launcher.launch import launch, run_module
from pretrain.launcher.placement import Placement


def run_install_horovod(arguments: Namespace) -> int:
    if arguments.source and not arguments.source.is_file():
        raise InputError(f"--source: there is no file {arguments.source}. Check the path.")
    settings = choose_settings(arguments.nccl, arguments.cuda_arch)
    if not (arguments.nccl or arguments.cuda_arch):
        settings = without_nccl_if_impossible(settings)
    install_horovod(settings, arguments.source, arguments.force)
    return 0


def run_init(arguments: Namespace) -> int:
    shipped = shipped_configs()
    if arguments.name is None:
        width = max(map(len, shipped)) + 2
        for name, path in shipped.items():
            print(f"{name:<{width}}{path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")
        return 0
    if arguments.name not in shipped:
        raise InputError(
            f"no config is named '{arguments.name}'.{did_you_mean(arguments.name, shipped)} "
            "To list the configs, run: pretrain init"
        )
    target: Path = arguments.file or Path(f"{arguments.name}.yaml")
    try:
        with target.open("xb") as file:
            file.write(shipped[arguments.name].read_bytes())
    except OSError as error:
        raise InputError(
            f"{target}: {error.strerror}. Choose another file: pretrain init NAME FILE"
        ) from error
    show(f"Wrote {target}. Edit it and run: pretrain train {shlex.quote(str(target))} --dry-run")
    return 0


def run_doctor(arguments: Namespace) -> int:
    report_installation()
    if launch(Placement(2), run_module(__name__)):
        raise PretrainError(
            "two workers could not sum a tensor. Run: pretrain install-horovod --force"
        )
    return 0


def _sum_on_this_worker() -> None:
    import torch

    group = join_group()
    devices = ["cpu"]
    if torch.cuda.device_count() >= group.local_size:
        torch.cuda.set_device(group.local_rank)
        devices.append("cuda")
    for device in devices:
        tensor = torch.full((1000,), group.rank + 1.0, device=device)
        group.sum_in_place({device: tensor})
        if not bool((tensor == 3).all()):
            sys.exit(f"worker {group.rank} summed 1 and 2 on the {device} and got {tensor[0]}")
        if group.rank == 0:
            report("allreduce", f"ok: 1 + 2 = {tensor[0]:.0f} on {group.size} workers ({device})")


if __name__ == "__main__":
    _sum_on_this_worker()
