"""pretrain install-horovod"""

from __future__ import annotations

from argparse import Namespace

from pretrain.distributed.build import choose_recipe, install_horovod
from pretrain.errors import InputError


def run(arguments: Namespace) -> int:
    if arguments.source and not arguments.source.is_file():
        raise InputError(f"--source: there is no file {arguments.source}. Check the path.")
    install_horovod(choose_recipe(arguments.nccl, arguments.cuda_arch), arguments.source)
    return 0
