"""`pretrain prepare`: tokenize the data, summarize it, and optionally copy it to a folder."""

from argparse import Namespace

from pretrain.cli.common import checking_config, new_folder, source_and_checkpoint
from pretrain.cli.console import show
from pretrain.config.schema import DataConfig
from pretrain.data.readers.discovery import cache_dir, corpora_of
from pretrain.errors import SettingError


def run_prepare(arguments: Namespace) -> int:
    target = new_folder(arguments.out, "--out: ") if arguments.out else None
    source, checkpoint = source_and_checkpoint(arguments)
    with checking_config(source) as config:
        from pretrain.data.store.prepared import save_prepared
        from pretrain.monitoring.data_summary import describe_data
        from pretrain.training.inputs import load_inputs
        from pretrain.training.plan import plan_with

        inputs = load_inputs(config, checkpoint)
        train = inputs.examples("train")
        held_out = inputs.examples("eval") if config.data.eval else None
        plan = plan_with(inputs, checkpoint)  # This prepares the training data of every stage.
        for stage in plan.timeline.stages:
            plan.held_out_at(stage.first_step)
        if target:
            _check_names_keep_their_files([stage.config.data for stage in plan.timeline.stages])
        if config.data.prepared and not target:  # A copy is checked as it is made.
            for shard in (
                shard for _, shards in inputs.run_data.opened.values() for shard in shards
            ):
                for arrays in (shard.arrays, *shard.indexes.values()):
                    arrays.check()
        describe_data(train, held_out, inputs.parts("train"), inputs.parts("eval"))
    print(f"tokenizer: {inputs.tokenizer.vocabulary.size:,} entries")
    if target:
        save_prepared(
            target, inputs.run_data.opened, config.data, inputs.tokenizer, config.tokenizer
        )
        show(f"Prepared in {target}. You can move that folder. Set data.prepared to its path.")
    else:
        show(f"Prepared in {config.data.prepared or cache_dir(config.data)}")
    return 0


def _check_names_keep_their_files(stages: list[DataConfig]) -> None:
    first_meanings: dict[str, object] = {}
    for corpus in (corpus for data in stages for corpus in corpora_of(data, "train").values()):
        meaning = corpus.patterns, corpus.options
        if first_meanings.setdefault(corpus.key, meaning) != meaning:
            raise SettingError(
                "phases",
                f"{corpus.key} has other files in a later phase, and a prepared folder holds one "
                "corpus for each name. Give those files a new name: {NAME: {files: ...}}.",
            )
