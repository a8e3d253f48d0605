"""What a run decides and says on a GPU, as far as a described card can show it."""

import logging
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pretrain.config.loader import load_config
from pretrain.config.schema import ExecutionConfig
from pretrain.distributed import network
from pretrain.distributed.group import SimulatedGroup, SingleWorker
from pretrain.distributed.horovod_group import HorovodGroup
from pretrain.errors import SettingError
from pretrain.install import build
from pretrain.launcher import worker_pool
from pretrain.training import hardware
from pretrain.training.hardware import GpuTiming, idle_warning
from pretrain.training.plan import plan_run
from support.launching import BIN, run_process
from support.transformers_steps import trainer_for
from support.workspace import CONTRASTIVE, MODERNBERT, run_command


@pytest.fixture
def cards(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("pretrain"), "propagate", True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def describe(count=1, name="NVIDIA H100 80GB HBM3", capability=(9, 0)):
        answers = {
            "device_count": lambda: count,
            "set_device": lambda device: None,
            "get_device_name": lambda device: name,
            "get_device_capability": lambda device: capability,
            "get_device_properties": lambda device: SimpleNamespace(uuid=f"GPU-{device.index}"),
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, answer)

    yield describe
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.backends.cuda.enable_cudnn_sdp(True)


def claim(group=None, **settings):
    return hardware.claim_hardware(ExecutionConfig(threads=1, **settings), group or SingleWorker())


def one_host(rank, size, card_count, has_nccl):
    gpus = [[other, f"GPU-{other % card_count}"] for other in range(size)]
    place = {"rank": rank, "local_rank": rank, "size": size, "local_size": size}
    return SimpleNamespace(
        **place, has_nccl=has_nccl, shares_gpus=False, gather_values=lambda *_: gpus
    )


@pytest.mark.parametrize(
    ("count", "capability", "expected"),
    [(1, (9, 0), "bf16"), (1, (7, 0), "fp32"), (0, None, "fp32")],
)
def test_automatic_precision_follows_the_card(cards, monkeypatch, count, capability, expected):
    cards(count, capability=capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert claim().precision == expected


@pytest.mark.parametrize("has_nccl", [True, False])
def test_three_workers_may_share_one_card_through_the_host(cards, caplog, has_nccl):
    cards(1)
    group = one_host(2, 3, card_count=1, has_nccl=has_nccl)
    assert (claim(group).device, group.shares_gpus) == (torch.device("cuda", 0), True)
    assert "3 workers share 1 GPU" in caplog.text


def test_workers_with_a_card_each_use_nccl_or_are_refused(cards):
    cards(3)
    group = one_host(2, 3, card_count=3, has_nccl=True)
    assert (claim(group).device, group.shares_gpus) == (torch.device("cuda", 2), False)
    with pytest.raises(SettingError, match="install-horovod --nccl"):
        claim(one_host(2, 3, card_count=3, has_nccl=False))


def test_simulated_workers_do_not_count_as_sharing(cards, caplog):
    cards(1)
    claim(SimulatedGroup(512))
    assert "share" not in caplog.text


def test_a_run_turns_off_cudnn_attention(shared_workspace):
    torch.backends.cuda.enable_cudnn_sdp(True)
    trainer_for(shared_workspace)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_bitwise_mode_is_deterministic_and_fills_no_memory(cards):
    cards()
    claim(bitwise=True)
    assert torch.are_deterministic_algorithms_enabled()
    assert not torch.utils.deterministic.fill_uninitialized_memory


def test_fp32_is_rated_against_the_cards_best(cards):
    cards()
    assert hardware.peak_flops(ExecutionConfig(), claim(precision="fp32")) == 989e12


@pytest.mark.parametrize(
    ("timing", "key"),
    [
        (GpuTiming(0.001, 0.05, 0.20), None),
        (GpuTiming(0.001, 1.45, 1.50), None),  # The host is held back by a full queue.
        (GpuTiming(0.001, 0.05, 0.0503), "execution.micro_batch_size from 16"),
        (GpuTiming(0.1, 0.05, 0.20), "execution.prefetch_processes=2"),
    ],
)
def test_a_waiting_gpu_is_warned_of_with_the_key_to_change(timing, key):
    warning = idle_warning(
        [timing, GpuTiming(9, 9, 9), timing], ExecutionConfig(micro_batch_size=16)
    )
    assert key in warning if key else warning is None


def test_one_horovod_worker_copies_nothing_to_the_host():
    """A meta tensor has no values, so any copy of it fails."""
    script = (
        "import torch; from pretrain.distributed.environment import join_group\n"
        "join_group().sum_in_place({'gradient': torch.ones(9, device='meta')})\n"
        "print(type(join_group()).__name__)"
    )
    launcher = [BIN / "horovodrun", "--gloo", "-np", 1]
    result = run_process([*launcher, "-H", "localhost:1", BIN / "python", "-c", script])
    assert (result.status, HorovodGroup.__name__ in result.stdout) == (0, True), result.stderr


@pytest.mark.parametrize(
    ("text", "expected"), [("NCCL_SOCKET_IFNAME=ib0\n", None), ("# NCCL_SOCKET_IFNAME=x\n", "eth1")]
)
def test_the_sites_nccl_interface_is_not_overridden(monkeypatch, tmp_path, text, expected):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\n" + text)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    network.suggest_to_nccl("eth1")
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected


def test_the_launcher_shows_an_nccl_error_and_hides_a_lost_connection():
    start = "[0]: Horovod background loop uncaught exception: "
    assert not worker_pool._PEER_EXIT_NOISE.search(
        start + "ncclCommInitRank failed: unhandled system error"
    )
    assert worker_pool._PEER_EXIT_NOISE.search(
        start + "[gloo/transport/tcp/pair.cc:589] Connection closed by peer"
    )


def test_a_gpu_without_a_cuda_toolkit_gets_a_build_without_nccl(cards, monkeypatch, tmp_path):
    cards()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(build, "installed_version", lambda: "0.28.1+gloo.b1")
    recipes = []
    monkeypatch.setattr("pretrain.cli.setup.install_horovod", lambda r, *_: recipes.append(r))
    assert "install-horovod --nccl" in run_command("install-horovod").stderr
    run_command("install-horovod", "--nccl")
    assert [recipe.cuda_architectures for recipe in recipes] == [(), ("90",)]


def test_flops_count_a_local_layers_window(workspace):
    settings = [*MODERNBERT, "model.config.num_hidden_layers=3", "objective.mask_prob=1"]
    stock = plan_run(workspace.config(*settings)).inputs.build_objective()
    stock.model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        stock.model(torch.ones(1, 40, dtype=torch.int64)).logits.sum().backward()
    out_of_window = sum(abs(query - key) > 4 for query in range(40) for key in range(40))
    expected = counter.get_total_flops() - 2 * out_of_window * 12 * 16  # Two layers are local.
    assert stock.count_training_flops(np.array([40])) == pytest.approx(expected, rel=1e-3)


def test_flops_count_each_text_of_a_pair_alone(workspace):
    full_rows = ["objective.pairs=dropout", "data={layout: blocks, max_length: 32}"]
    workspace.write("train.txt", "ba " * 30 * 20)
    trainer = trainer_for(workspace, *CONTRASTIVE, *full_rows)
    per_token = 6 * 2 * (4 * 16 * 16 + 2 * 16 * 24 + 2 * 32 * 16)
    assert trainer.take_step().flops == 2 * 11 * 32 * per_token


@pytest.mark.parametrize("name", ["bert-base", "electra-base", "modernbert-base"])
def test_gpu_recipes_have_the_released_models(name):
    released, for_gpus = load_config(name), load_config(f"{name}-gpu")
    assert (for_gpus.model, for_gpus.tokenizer) == (released.model, released.tokenizer)
