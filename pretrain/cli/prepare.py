"""pretrain prepare"""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from pretrain.cli.common import checked_config
from pretrain.data.files import cache_dir
from pretrain.storage import check_unused


def run(arguments: Namespace) -> int:
    target: Path | None = arguments.out and arguments.out.resolve()
    if target:
        check_unused(target, "--out: ")
    with checked_config(arguments) as config:
        from pretrain.data.prepared import write_prepared
        from pretrain.training.data_reports import describe_data
        from pretrain.training.preparation import gather_materials

        materials = gather_materials(config)
        train = materials.examples("train")
        held_out = materials.examples("eval") if config.data.eval else None
        describe_data(train, held_out, materials.parts("train"), materials.parts("eval"))
    print(f"tokenizer: {materials.tokenizer.vocabulary.size:,} entries")
    if target:
        write_prepared(target, materials.opened, materials.tokenizer, config)
        print(f"Prepared in {target}. Move that folder anywhere, and add data.prepared=FOLDER.")
    else:
        print(f"Prepared in {config.data.prepared or cache_dir(config.data)}")
    return 0
