"""What each step is, in a run with phases and ramps."""

import json
import math
import random
import re
from collections import Counter
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from pretrain.training.plan import plan_run
from support.workspace import (
    CONTRASTIVE,
    ELECTRA,
    MODERNBERT,
    SPECIALS,
    Workspace,
    read_metrics,
    read_weights,
    run_command,
)

BLOCKS = "data={layout: blocks, max_length: 10}"
ADAMW = "optimizer={name: adamw, lr: 0.01}"
CORPUS_SIZES = {"a": 1600, "b": 400, "c": 100}


def column(output_dir, name):
    return [row[name] for row in read_metrics(output_dir) if "loss" in row]


def steps_of(workspace, *overrides):
    plan = plan_run(workspace.config(*overrides))
    return [
        SimpleNamespace(
            **step.settings,
            rows=step.rows,
            draws=step.draws,
            learning_rate=plan.learning_rate(step.number),
        )
        for step in map(plan.step, range(1, plan.step_count + 1))
    ]


def test_the_log_follows_the_ramps_and_the_phases(workspace):
    out = workspace.train(
        "out",
        BLOCKS,
        "train={steps: 8, batch_size: {from: 2, to: 8, steps: 3}}",
        "objective.mask_prob={from: 0.5, to: 0.25, ratio: 0.25}",
        "schedule.warmup_steps=2",
        "phases=[{start_ratio: 0.75, optimizer: {lr: 0.01}, objective: {mask_prob: 0.1}},"
        " {start_step: 5, data: {max_length: 20}}]",
        "phases.1.train.batch_size={from: 3, to: 5, steps: 2}",
    )
    sizes, lengths = [2, 4, 6, 8, 3, 4, 5, 5], [10] * 4 + [20] * 4
    assert column(out, "batch_size") == sizes
    assert column(out, "max_length") == lengths
    assert column(out, "mask_prob") == [0.5, 0.375, 0.25, 0.25, 0.25, 0.25, 0.1, 0.1]
    assert column(out, "lr") == [0, 0.05, 0.1, 0.1, 0.1, 0.1, 0.01, 0.01]
    # The last block of a corpus can be short.
    assert column(out, "tokens") == pytest.approx(np.cumsum(np.multiply(sizes, lengths)), abs=19)
    kept = sorted(path.name for path in (out / "checkpoints").iterdir())
    assert kept == ["step-00000004", "step-00000006", "step-00000008"]


def test_a_setting_that_never_changes_is_not_logged(workspace):
    out = workspace.train("out", "phases=[{start_step: 2, train: {batch_size: 4}}]")
    assert {"batch_size", "mask_prob", "max_length"} & read_metrics(out)[0].keys() == {"batch_size"}


def test_the_end_of_a_phase_is_never_pruned(workspace):
    every_step = "execution={checkpoint_every: 1, keep_last_checkpoints: 1}"
    out = workspace.train("out", every_step, "train.steps=6", "phases=[{start_step: 3}]")
    kept = sorted(path.name for path in (out / "checkpoints").iterdir())
    assert kept == ["step-00000002", "step-00000006"]


@pytest.mark.parametrize("objective", [[], ELECTRA])
def test_the_mask_rate_of_a_step_is_the_one_that_masks_it(workspace, objective):
    options = [
        *objective,
        "data={layout: blocks, max_length: 42}",
        "train.steps=4",
        "objective.mask_prob={from: 0.6, to: 0.2, steps: 2}",
        "phases=[{start_step: 4, objective: {mask_prob: 0.9}}]",
    ]
    for step, rate in enumerate([0.6, 0.4, 0.2, 0.9], 1):
        path = workspace.root / "batch.npz"
        assert workspace.run("inspect", *options, "--step", step, "--save", path).status == 0
        batch = np.load(path)
        originals = np.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])
        words = (originals >= len(SPECIALS)).sum(axis=1)
        assert (batch["labels"] >= 0).sum(axis=1) == pytest.approx(rate * words, abs=0.5)


def test_held_out_masks_stay_the_same_while_the_training_rate_changes(workspace):
    frozen = [workspace.with_eval, "optimizer.lr=0", "train.steps=4", "execution.eval_every=1"]
    plain = read_metrics(workspace.train("plain", *frozen, "objective.mask_prob=0.4"))[0]
    for name, rate in {
        "set": "objective={mask_prob: {from: 0.9, to: 0.1, steps: 2}, eval_mask_prob: 0.4}",
        "default": "objective.mask_prob={from: 0.9, to: 0.4, steps: 2}",
    }.items():
        phase = "phases=[{start_step: 4, objective: {mask_prob: 0.7}}]"
        rows = read_metrics(workspace.train(name, *frozen, rate, phase))
        assert [row["eval/loss"] for row in rows] == [plain["eval/loss"]] * 5


def test_lengths_in_tokens_end_at_the_first_step_that_reaches_them(workspace):
    steps = steps_of(
        workspace,
        BLOCKS,
        "train={tokens: 20000, batch_size: {from: 2, to: 12, tokens: 1400}}",
        "schedule={name: wsd, warmup_tokens: 500, decay_tokens: 3000}",
        "phases=[{start_tokens: 9000, data: {max_length: 30}, train: {batch_size: 5}},"
        " {start_ratio: 0.75, optimizer: {lr: 0.05}}]",
    )
    tokens = np.cumsum([step.batch_size * step.max_length for step in steps])

    def steps_until(count):
        return int((tokens < count).sum()) + 1

    assert len(steps) == steps_until(20000)
    assert [step.batch_size for step in steps].index(12) == pytest.approx(steps_until(1400), abs=1)
    assert [step.max_length for step in steps].index(30) == steps_until(9000)
    rates = [step.learning_rate for step in steps]
    assert rates.index(0.1) == steps_until(500)
    assert rates.index(0.05) == steps_until(15000)
    assert rates[steps_until(17000)] == 0.05 > rates[steps_until(17000) + 1]


def test_in_a_run_of_tokens_the_shares_are_shares_of_the_tokens(workspace):
    steps = steps_of(
        workspace,
        BLOCKS,
        "train={tokens: 1000, batch_size: 1}",
        "objective.mask_prob={from: 0.5, to: 0.1, ratio: 0.8}",
        "schedule={name: wsd, warmup_ratio: 0.2, decay_ratio: 0.4}",
        "phases=[{start_ratio: 0.4, train: {batch_size: 10}}]",
    )
    tokens_before = [*range(0, 400, 10), *range(400, 1000, 100)]
    assert [step.mask_prob for step in steps] == pytest.approx(
        [max(0.1, 0.5 - 0.4 * tokens / 800) for tokens in tokens_before]
    )
    assert [step.learning_rate for step in steps] == pytest.approx(
        [0.1 * min(tokens / 200, 1, (1000 - tokens) / 400) for tokens in tokens_before]
    )


def test_a_run_of_a_trillion_tokens_with_many_phases_is_planned_exactly(workspace):
    phases = [{"start_ratio": n / 40, "optimizer": {"lr": n}} for n in range(39, 0, -1)]
    ramp = "train={tokens: 1e12, batch_size: {from: 1000, to: 5000, steps: 4000}}"
    plan = plan_run(workspace.config(BLOCKS, ramp, f"phases={phases}"))
    rows_in_ramp = sum(range(1000, 5000))
    ends = [4000 + math.ceil((n * 10**11 // 40 - rows_in_ramp) / 5000) for n in range(1, 41)]
    assert [steps[-1] for _, steps in plan.timeline.spans()] == ends


def test_a_length_in_tokens_counts_real_tokens(workspace):
    out = workspace.train("out", "train={tokens: 4000, batch_size: 40}")
    assert column(out, "tokens")[-2] < 4000 <= column(out, "tokens")[-1]


@pytest.mark.parametrize("length", [100, 1000])
def test_shares_follow_the_length_of_the_run(workspace, length):
    steps = steps_of(
        workspace,
        f"train={{steps: {length}, batch_size: {{from: 10, to: 1010, ratio: 0.1}}}}",
        "phases=[{start_ratio: 0.7, objective: {mask_prob: {from: 0.1, to: 0.05, ratio: 0.2}}}]",
    )
    assert [step.batch_size for step in steps].index(1010) == length // 10
    rates = [step.mask_prob for step in steps]
    assert (rates.index(0.1), rates.index(0.05)) == (length * 7 // 10, length * 9 // 10)


def test_one_minus_sqrt_decays_to_its_floor(workspace):
    schedule = (
        "schedule={name: wsd, decay_shape: one_minus_sqrt, final_ratio: 0.02, decay_steps: 8}"
    )
    steps = steps_of(workspace, schedule, "train.steps=20")
    expected = [0.1] * 12 + [0.1 * (0.02 + 0.98 * (1 - math.sqrt(n / 8))) for n in range(8)]
    assert [step.learning_rate for step in steps] == pytest.approx(expected, rel=1e-12)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Corpora in which every word occurs once, so that a token's id says where it is from."""
    workspace = Workspace.create(tmp_path_factory.mktemp("numbered"))
    words = {name: [f"{name}{n}" for n in range(size)] for name, size in CORPUS_SIZES.items()}
    workspace.write("vocab.txt", "\n".join(chain(SPECIALS, *words.values())) + "\n")
    for name, own in words.items():
        separators = [" ", " ", "\n", " ", " ", " ", " ", "\n", " ", " ", " ", " ", "\n\n"]
        text = "".join(word + separators[n % 13] for n, word in enumerate(own))
        workspace.write(f"{name}.txt", text)
    return workspace


def words_of(step):
    ids = step.rows(step.draws()).input_ids
    return [[token for token in row if token >= len(SPECIALS)] for row in ids.tolist()]


def corpus_of(token):
    ends = len(SPECIALS) + np.cumsum(list(CORPUS_SIZES.values()))
    return list(CORPUS_SIZES)[int(np.searchsorted(ends, token, side="right"))]


def mix(workspace, **weights):
    entries = (f"{n}: {{files: {workspace.root}/{n}.txt, weight: {w}}}" for n, w in weights.items())
    return f"data.train={{{', '.join(entries)}}}"


def test_another_batch_size_and_skipped_batches_go_on_in_the_same_order(numbered):
    common = [BLOCKS, f"data.train={numbered.root}/a.txt"]
    (everything,) = steps_of(numbered, *common, "train={steps: 1, batch_size: 60}")
    steps = steps_of(
        numbered,
        *common,
        "train={steps: 6, batch_size: {from: 1, to: 5, steps: 2}}",
        "phases=[{start_step: 4, train: {batch_size: 7}}, {start_step: 6, skip_batches: 3}]",
    )
    rows = words_of(everything)
    drawn = [row for step in steps for row in words_of(step)]
    assert drawn == rows[: 1 + 3 + 5 + 7 + 7] + rows[23 + 21 : 23 + 28]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", ["blocks", "lines", "documents"])
def test_no_text_repeats_before_nearly_all_of_it_has_been_seen(numbered, layout, seed):
    rng = random.Random(seed)
    changes = [(rng.randint(4, 24), rng.randint(1, 4)) for _ in range(1 + seed % 3)]
    phases = [
        {"start_step": 4 + 3 * n, "data": {"max_length": length}, "train": {"batch_size": size}}
        for n, (length, size) in enumerate(changes)
    ]
    data = f"data={{train: {numbered.root}/a.txt, layout: {layout}, max_length: 8}}"
    plan = plan_run(numbered.config(data, "train={steps: 9999, batch_size: 3}", f"phases={phases}"))
    seen, rows_before, number = Counter(), 0, 0
    while max(seen.values(), default=0) < 2:
        rows = words_of(plan.step(number := number + 1))
        seen.update(token for row in rows for token in row)
        rows_before += len(rows) * (number < phases[-1]["start_step"])
    # What waits for the next epoch is at most a new row on either side of each old one.
    assert number > phases[-1]["start_step"]
    assert CORPUS_SIZES["a"] - len(seen) <= rows_before * 2 * (changes[-1][0] - 3)


def test_the_epoch_after_a_change_of_length_has_all_the_text(numbered):
    data = f"data={{train: {numbered.root}/c.txt, layout: blocks, max_length: 6}}"
    phase = "phases=[{start_step: 6, data: {max_length: 12}}]"
    steps = steps_of(numbered, data, "train={steps: 60, batch_size: 1}", phase)
    tokens = [token for step in steps for token in words_of(step)[0]]
    first_repeat = next(n for n, token in enumerate(tokens) if token in tokens[:n])
    assert any(len(set(tokens[n : n + 100])) == 100 for n in range(first_repeat + 1))


@pytest.mark.parametrize("length", [10, 14])
def test_another_mix_has_its_proportions_and_each_corpus_goes_on(numbered, length):
    added = f"c: {{files: {numbered.root}/c.txt, weight: 1}}"
    steps = steps_of(
        numbered,
        BLOCKS,
        mix(numbered, a=3, b=1),
        "train={steps: 6, batch_size: 4}",
        f"phases=[{{start_step: 3, data: {{max_length: {length}, train: {{b: null, {added}}}}}}},"
        f" {{start_step: 5, data: {{train: {{a: {{weight: 1}}, c: null,"
        f" b: {{files: {numbered.root}/b.txt, weight: 3}}}}}}}}]",
    )
    drawn = ["".join(sorted(corpus_of(row[0]) for row in words_of(step))) for step in steps]
    assert drawn == ["aaab", "aaab", "aaac", "aaac", "abbb", "abbb"]
    seen = Counter(token for step in steps for row in words_of(step) for token in row)
    assert max(seen.values()) == 1


@pytest.mark.parametrize("layout", ["blocks", "documents", "packed"])
@pytest.mark.parametrize(
    "groupings",
    [
        ["A", "[A, B]"],
        ["[A, B]", "B"],
        ["[A, B]", "{a: {files: A, weight: 4}, b: {files: B, weight: 1}}", "[B, A]"],
        ["[C, B]", "A", "{all: {files: [A, B, C]}}"],
    ],
)
def test_no_text_repeats_when_a_phase_groups_the_files_anew(numbered, layout, groupings):
    first, *later = (
        re.sub("[ABC]", lambda name: f"{numbered.root}/{name[0].lower()}.txt", files)
        for files in groupings
    )
    phases = [f"{{start_step: {4 + 3 * n}, data: {{train: {f}}}}}" for n, f in enumerate(later)]
    steps = steps_of(
        numbered,
        f"data={{train: {first}, layout: {layout}, max_length: 10}}",
        "train={steps: 10, batch_size: 5}",
        f"phases=[{', '.join(phases)}]",
    )
    seen = Counter(token for step in steps for row in words_of(step) for token in row)
    assert max(seen.values()) == 1


def test_a_corpus_goes_on_when_another_that_shared_its_file_is_removed(numbered):
    a, b = (numbered.root / name for name in ("a.txt", "b.txt"))
    common = [BLOCKS, "train={steps: 2, batch_size: 20}"]
    both = f"data.train={{all: {{files: [{a}, {b}], weight: 1}}, b: {{files: {b}, weight: 1}}}}"
    steps = steps_of(
        numbered, *common, both, "phases=[{start_step: 2, data: {train: {all: null}}}]"
    )
    alone = steps_of(numbered, *common, mix(numbered, b=1))
    assert words_of(steps[1]) == (words_of(alone[0]) + words_of(alone[1]))[10:30]


def test_weights_follow_size_to_a_power(numbered):
    steps = steps_of(
        numbered,
        BLOCKS,
        mix(numbered, a="null", b="null", c="null"),
        "data.weight_exponent=0.5",
        "train={steps: 3, batch_size: 210}",
        "phases=[{start_step: 2, data: {weight_exponent: 0}},"
        " {start_step: 3, data: {weight_exponent: 1}}]",
    )
    drawn = [Counter(corpus_of(row[0]) for row in words_of(step) if row) for step in steps]
    assert drawn[0] == pytest.approx({"a": 120, "b": 60, "c": 30}, abs=1)
    assert drawn[1] == pytest.approx({"a": 70, "b": 70, "c": 70}, abs=1)
    assert drawn[2] == pytest.approx({"a": 160, "b": 40, "c": 10}, abs=1)


def test_a_phase_that_changes_nothing_changes_no_bit(workspace):
    common = [ADAMW, "train.steps=6"]
    same = "{start_step: 4, optimizer: {lr: 0.01}, train: {batch_size: 11}, data: {max_length: 48}}"
    plain = read_weights(workspace.train("plain", *common) / "export")
    phased = read_weights(workspace.train("phased", *common, f"phases=[{same}]") / "export")
    assert all(torch.equal(plain[name], phased[name]) for name in plain)


GROWING = {
    "bert": ([], 0),
    "roberta": (["model.architecture=roberta"], 1),
    "rtd": (ELECTRA, 0),
    "disentangled rtd": ([*ELECTRA, "objective.embeddings=disentangled"], 0),
    "contrastive": (CONTRASTIVE, 0),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_position_table_grows_and_keeps_what_was_learned(workspace, name):
    options, reserved = GROWING[name]
    options = [
        *options,
        ADAMW,
        "optimizer.betas=[0.9, 0.999]",
        workspace.data("documents.txt"),
        BLOCKS,
        f"model.config.max_position_embeddings={10 + reserved}",
        "phases=[{start_step: 3, data: {max_length: 25}, optimizer: {lr: 0}}]",
    ]
    out = workspace.train("out", *options, "train.steps=3")
    before, after = (out / f"checkpoints/step-0000000{step}" for step in (2, 3))
    old, new = read_weights(before / "model"), read_weights(after / "model")
    rows = [*range(reserved), *(reserved + n % 10 for n in range(25))]
    assert any("position_embeddings" in name for name in old)
    for key, tensor in old.items():
        assert torch.equal(new[key], tensor[rows] if "position_embeddings" in key else tensor), key
    old, new = (load_file(folder / "optimizer.safetensors") for folder in (before, after))
    for key in (k for k in old if k.endswith("position_embeddings.weight/exp_avg_sq")):
        assert (new[key] >= 0.998 * old[key][rows]).all()
        assert new[key.replace("exp_avg_sq", "step")] == 3
    model = transformers.AutoModel.from_pretrained(out / "export")
    assert model(torch.full((1, 25), 7)).last_hidden_state.shape[1] == 25
    assert transformers.AutoTokenizer.from_pretrained(out / "export").model_max_length == 25
    assert workspace.run("train", *options, "train.steps=4").status == 0
    assert workspace.run("evaluate", *options).status == 0
    assert run_command("evaluate", after).status == 0


def test_the_first_evaluation_has_the_model_of_a_phase_that_starts_at_step_1(workspace):
    out = workspace.train(
        "out",
        BLOCKS,
        workspace.with_eval,
        "model.config.max_position_embeddings=10",
        "phases=[{start_step: 1, data: {max_length: 25}, optimizer: {lr: 0}}]",
    )
    first, *_, last = read_metrics(out)
    assert (first["step"], first["eval/loss"]) == (0, last["eval/loss"])


def test_a_phase_trains_with_its_rope_theta_as_stock_transformers_would(workspace):
    rope = "{rope_parameters: {full_attention: {rope_theta: 3}}}"
    options = [
        *MODERNBERT,
        "optimizer.lr=0",
        f"phases=[{{start_step: 2, model: {{config: {rope}}}}}]",
    ]
    out = workspace.train("out", *options)
    assert workspace.run("inspect", *options, "--step", 2, "--save", out / "2.npz").status == 0
    batch = {name: torch.from_numpy(array) for name, array in np.load(out / "2.npz").items()}
    load = transformers.AutoModelForMaskedLM.from_pretrained
    old, new = load(out / "checkpoints/step-00000001/model"), load(out / "export")
    assert new.config.rope_parameters["full_attention"]["rope_theta"] == 3
    sliding = (model.config.rope_parameters["sliding_attention"] for model in (old, new))
    assert next(sliding) == next(sliding)
    assert column(out, "loss")[1] == pytest.approx(new(**batch).loss.item(), rel=1e-6)
    assert column(out, "loss")[1] != pytest.approx(old(**batch).loss.item(), rel=1e-5)


def test_a_prepared_folder_holds_the_data_of_every_phase(numbered):
    added = f"b: {{files: {numbered.root}/b.txt, weight: 2}}"
    options = [
        BLOCKS,
        mix(numbered, c=1),
        "train={steps: 4, batch_size: 2}",
        f"phases=[{{start_step: 3, data: {{max_length: 16, train: {{{added}}}}}}}]",
    ]
    folder = numbered.root / "prepared"
    assert numbered.run("prepare", *options, "--out", folder).status == 0
    plain = numbered.train("plain", *options)
    (numbered.root / "b.txt").rename(numbered.root / "gone.txt")
    try:
        prepared = numbered.train("from-prepared", *options, f"data.prepared={folder}")
    finally:
        (numbered.root / "gone.txt").rename(numbered.root / "b.txt")
    assert read_metrics(prepared) == read_metrics(plain)


def test_a_contrastive_phase_can_go_from_plain_text_to_pairs(workspace):
    options = [
        *CONTRASTIVE,
        f"data={{layout: blocks, train: {workspace.root}/documents.txt}}",
        f"phases=[{{start_step: 2, data: {{train: {{pairs: {workspace.root}/pairs.jsonl}}}}}}]",
    ]
    shown = [workspace.run("inspect", *options, "--step", n, "--rows", 11).stdout for n in (1, 2)]
    assert ["negative: " in text for text in shown] == [False, True]
    folder = workspace.root / "prepared"
    assert workspace.run("prepare", *options, "--out", folder).status == 0
    prepared = workspace.train("from-prepared", *options, f"data.prepared={folder}")
    assert read_metrics(prepared) == read_metrics(workspace.train("plain", *options))


def test_a_dry_run_tries_every_phase_and_gives_its_tokens_and_hours(workspace):
    options = [
        BLOCKS,
        "model.config.max_position_embeddings=10",
        "train={steps: 1000, batch_size: {from: 2, to: 6, steps: 4}}",
        "phases=[{start_ratio: 0.9, data: {max_length: 100}, execution: {micro_batch_size: 1}}]",
        "--dry-run",
    ]
    figures = json.loads(workspace.run("train", *options, "--json").stdout)
    phases = figures["phases"]
    assert [(p["first_step"], p["last_step"]) for p in phases] == [(1, 900), (901, 1000)]
    assert [p["tokens"] for p in phases] == [(2 + 3 + 4 + 5 + 896 * 6) * 10, 100 * 6 * 100]
    assert [p["micro_batch_size"] for p in phases] == [3, 1]
    assert phases[1]["hours"] == pytest.approx(100 * phases[1]["step_seconds"] / 3600)
    assert figures["hours"] == phases[0]["hours"] + phases[1]["hours"]
    table = workspace.run("train", *options).stdout.splitlines()[-3:]
    assert "tokens" in table[0]
    assert "hours" in table[0]
    assert table[2].split()[:4] == ["901", "to", "1,000", "100"]
    assert not (workspace.root / "out").exists()
