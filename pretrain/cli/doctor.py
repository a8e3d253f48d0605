"""pretrain doctor"""

from __future__ import annotations

from argparse import Namespace

from pretrain.distributed.doctor import run_doctor


def run(arguments: Namespace) -> int:
    run_doctor()
    return 0
