"""What a config without an `execution` section gets."""

import pytest
import torch
import yaml

from benchmarks.step_counts import counting_graphs
from pretrain.config.schema import ExecutionConfig
from pretrain.distributed.group import SimulatedGroup, SingleWorker
from pretrain.training import defaults
from pretrain.training.hardware import claim_hardware
from pretrain.training.plan import plan_run
from support.workspace import assert_refused

AUTO = "execution={micro_batch_size: auto, precision: auto, device: auto}"
BASE = "model.config={num_hidden_layers: 12, hidden_size: 768, vocab_size: 30522}"
LARGE = "model.config={num_hidden_layers: 24, hidden_size: 1024, vocab_size: 30522}"
ROWS = ["data={layout: blocks, max_length: 256}", "train.batch_size=1024"]


def planned(workspace, monkeypatch, gpu_count, *settings):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    return plan_run(workspace.config(AUTO, *ROWS, *settings)).config


def stored_execution(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["execution"]


@pytest.mark.parametrize(
    ("gpu_count", "settings", "size"),
    [
        (1, [BASE], 16384 // 256),
        (8, [BASE], 16384 // 256),
        (1, [BASE, "data.max_length=64"], 16384 // 64),
        (1, [LARGE], 8192 // 256),
        (1, [], 32768 // 256),
        (1, [BASE, "train.batch_size=300"], 38),  # 8 parts, and not 5.
        (1, [BASE, "train.batch_size=20"], 20),
        (0, [BASE], 2048 // 256),
        (0, [], 4096 // 256),
        (0, [BASE, "data.layout=lines"], 8192 // 256),
        (0, [BASE, "objective.name=contrastive"], 8192 // 256),
        (0, ["train.batch_size=9"], 5),
        (0, ["execution.micro_batch_tokens=100"], 1),
        (1, [BASE, "train.loss_normalization=local"], 16),
    ],
)
def test_the_micro_batch_has_a_number_of_tokens(
    shared_workspace, monkeypatch, gpu_count, settings, size
):
    config = planned(shared_workspace, monkeypatch, gpu_count, *settings)
    assert config.execution.micro_batch_size == size


def test_a_phase_with_longer_rows_keeps_the_tokens(shared_workspace, monkeypatch):
    phases = "phases=[{start_step: 2, data: {max_length: 256}}]"
    config = planned(shared_workspace, monkeypatch, 0, "data.max_length=32", phases)
    assert [config.after(step).execution.micro_batch_size for step in (1, 2)] == [128, 16]


@pytest.mark.parametrize(
    ("gpu_count", "settings", "compiles"),
    [
        (1, ["train.steps=100"], False),
        (1, ["train.steps=10000"], True),
        (1, ["train.steps=10000", "execution.bitwise=true"], True),
        (1, ["train.steps=10000", "execution.compile=false"], False),
        (1, ["train.steps=10000", "objective.name=support.custom_objectives:Tagger"], False),
        (1, ["train.steps=10000", "model.architecture=albert"], False),
        (0, ["train.steps=1"], False),
        (0, ["train.steps=100"], True),
        (0, ["train.steps=100", "execution.precision=fp32"], False),
    ],
)
def test_a_run_compiles_if_it_is_long_enough(
    shared_workspace, monkeypatch, gpu_count, settings, compiles
):
    config = planned(shared_workspace, monkeypatch, gpu_count, BASE, *settings)
    assert config.execution.compile is compiles


def test_a_resume_keeps_the_choices_of_the_start(workspace, monkeypatch):
    text = (workspace.root / "run.yaml").read_text()
    workspace.write("run.yaml", text[: text.index("execution:")])
    monkeypatch.setattr(defaults, "CPU_TOKENS", (25, 25))
    first = stored_execution(workspace.train("out", "execution.device=cpu"))
    assert (first["micro_batch_size"], first["compile"]) == (2, False)
    monkeypatch.setattr(defaults, "CPU_TOKENS", (4096, 4096))
    monkeypatch.setattr(defaults, "CPU_FLOPS_TO_COMPILE", 0)
    resumed = workspace.run("train", "train.steps=3")
    assert (resumed.status, resumed.stderr) == (0, "")
    assert stored_execution(workspace.root / "out") == first
    with counting_graphs() as graphs:
        new = stored_execution(workspace.train("new", "execution.device=cpu"))
    assert (new["micro_batch_size"], new["compile"], bool(graphs)) == (6, True, True)


@pytest.mark.parametrize(
    ("features", "other_worker", "expected"),
    [
        ({"amx_bf16": True}, True, "bf16"),
        ({"avx512_bf16": True}, True, "bf16"),
        ({"avx512_bf16": True}, False, "fp32"),
        ({"avx512_f": True, "avx512_bf16": False}, True, "fp32"),
    ],
)
def test_cpus_use_bf16_if_all_of_them_have_it(monkeypatch, features, other_worker, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    group = SingleWorker() if other_worker else SimulatedGroup(2)
    if not other_worker:
        monkeypatch.setattr(group, "gather_values", lambda _, value: [value, False])
    assert claim_hardware(ExecutionConfig(device="cpu", threads=1), group).precision == expected


@pytest.mark.parametrize("setting", ["micro_batch_size=0", "micro_batch_size=big", "compile=maybe"])
def test_a_wrong_value_names_its_key(shared_workspace, setting):
    result = shared_workspace.run("train", f"execution.{setting}")
    assert_refused(result, f"execution.{setting.partition('=')[0]}: ")


def test_compiling_without_a_compiler_names_the_remedy(workspace, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = workspace.run("train", "execution.compile=true")
    assert_refused(result, "execution.compile", "compiler", "false")
