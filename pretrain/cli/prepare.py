"""pretrain prepare"""

from __future__ import annotations

from argparse import Namespace

from pretrain.cli.common import checked_config
from pretrain.data.files import cache_dir


def run(arguments: Namespace) -> int:
    with checked_config(arguments) as config:
        from pretrain.training.preparation import gather_materials
        from pretrain.training.reports import describe_data

        materials = gather_materials(config)
        describe_data(
            materials.examples("train"), materials.examples("eval") if config.data.eval else None
        )
    print(f"tokenizer: {materials.tokenizer.vocabulary.size:,} entries")
    print(f"Prepared in {cache_dir(config.data)}")
    return 0
