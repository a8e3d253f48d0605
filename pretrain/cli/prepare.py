"""pretrain prepare"""

from __future__ import annotations

from argparse import Namespace

from pretrain.cli.common import checked_config
from pretrain.data.files import cache_dir


def run(arguments: Namespace) -> int:
    with checked_config(arguments) as config:
        from pretrain.training.preparation import gather_materials
        from pretrain.training.reports import describe_examples

        materials = gather_materials(config)
        for split in ("train", "eval") if config.data.eval else ("train",):
            describe_examples(split, materials.examples(split))
    print(f"tokenizer: {materials.tokenizer.vocabulary.size:,} entries")
    print(f"Prepared in {cache_dir(config.data)}")
    return 0
