"""Attention within sequences and windows, beside a softmax over the whole flattened batch."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrain.models import attention
from pretrain.models.layout import packed_layout, padded_layout
from support.reference import relative_error

# FlashAttention works in blocks of 128, and torch gives longer sequences to other kernels.
LONG = {
    "full": [[300], [300]],
    "padded": [[300], [5], [131], [200]],
    "packed": [[140, 9, 151], [1, 260, 3], [300]],
}
SHORT = {"full": [[60], [60]], "padded": [[60], [7], [33]], "packed": [[20, 40], [3, 9, 31]]}
KERNELS = [
    *((kernel, "cpu") for kernel in ("groups", "one group", "bf16")),
    *(pytest.param(k, "cuda", marks=pytest.mark.gpu) for k in ("groups", "one group", "flash")),
]
on_each_kernel = pytest.mark.parametrize(("kernel", "device"), KERNELS, indirect=True)


@pytest.fixture
def kernel(request, monkeypatch):
    for name in ("CPU_CALL_COST", "GPU_CALL_COST"):
        monkeypatch.setattr(attention, name, 0 if request.param == "groups" else math.inf)
    return request.param


def sequence_numbers(rows):
    """Each sequence has its own number, and padding has zero."""
    numbers, count = torch.zeros(len(rows), max(map(sum, rows)), dtype=torch.long), 0
    for row, lengths in zip(numbers, rows, strict=True):
        own = torch.arange(count + 1, (count := count + len(lengths)) + 1)
        row[: sum(lengths)] = own.repeat_interleave(torch.tensor(lengths))
    return numbers


def attend(heads, rows, kernel, rate, window, is_causal=False):
    """The output at the real tokens. `heads` is [3, tokens of the batch, heads, size]."""
    numbers = sequence_numbers(rows).to(heads.device)
    is_packed = any(len(row) > 1 for row in rows)
    layout = packed_layout(numbers) if is_packed else padded_layout(numbers > 0)
    ours = attention.Attention(layout, heads[0, 0].numel(), kernel == "flash", is_causal)
    output = ours(tuple(map(ours.arrange, heads)), 0.3, rate, window)
    assert output.isfinite().all()
    return output[ours.find(numbers.flatten().nonzero()[:, 0])]


def plain_attention(heads, rows, window, factors=1, is_causal=False):
    numbers = sequence_numbers(rows).flatten()
    query, key, value = heads.cpu().double()[:, numbers > 0].transpose(1, 2)
    numbers = numbers[numbers > 0]
    places = torch.arange(len(numbers))
    visible = (numbers == numbers[:, None]) & ((places - places[:, None]).abs() <= (window or 999))
    visible = visible.tril() if is_causal else visible
    weights = (query @ key.mT * 0.3).masked_fill(~visible, -math.inf).softmax(dim=-1)
    return (weights * factors @ value).transpose(0, 1).flatten(1)


def random_heads(rows, kernel, device, size):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if kernel in ("flash", "bf16") else torch.float32
    count = sequence_numbers(rows).numel()
    return torch.randn(3, count, 2, size, dtype=dtype).to(device).requires_grad_()


def assert_same_output_and_gradient(actual, expected, heads):
    results = [
        {
            "output": output.detach().cpu().double(),
            "gradient": torch.autograd.grad(output.square().sum(), heads)[0].cpu().double(),
        }
        for output in (actual, expected)
    ]
    assert relative_error(*results) < (2e-2 if heads.dtype == torch.bfloat16 else 1e-5)


@on_each_kernel
@pytest.mark.parametrize("window", [None, 3, 64])
@pytest.mark.parametrize("layout", LONG)
@pytest.mark.parametrize("is_causal", [False, True], ids=["bidirectional", "causal"])
def test_a_token_attends_within_its_sequence_and_window(device, kernel, layout, window, is_causal):
    heads = random_heads(LONG[layout], kernel, device, 16)
    actual = attend(heads, LONG[layout], kernel, 0.0, window, is_causal)
    expected = plain_attention(heads, LONG[layout], window, is_causal=is_causal)
    assert_same_output_and_gradient(actual, expected, heads)


@on_each_kernel
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("layout", SHORT)
def test_dropout_has_its_rate_and_one_mask_for_both_passes(device, kernel, layout, window):
    rows = SHORT[layout]
    heads = random_heads(rows, kernel, device, 64)
    numbers = sequence_numbers(rows)
    columns = torch.arange(numbers.shape[1]).expand_as(numbers)
    # With equal scores and one-hot values, the output shows which weights were dropped.
    probe = torch.zeros(heads.shape)
    probe[2] = torch.eye(64)[columns.flatten(), None]
    torch.manual_seed(1)
    shown = attend(probe.to(heads), rows, kernel, 0.1, window).cpu().unflatten(1, (2, 64)) > 0
    visible = plain_attention(probe, rows, window).unflatten(1, (2, 64)) > 0
    count = int(visible.sum())
    assert abs(1 - shown.sum() / count - 0.1) < 4 * math.sqrt(0.09 / count)

    factors = shown.transpose(0, 1)[..., columns[numbers > 0]] / 0.9
    torch.manual_seed(1)
    actual = attend(heads, rows, kernel, 0.1, window).cpu()
    factors *= 0.9 / (1 - round(0.1 * 2**16) / 2**16) if device == "cpu" else 1
    assert_same_output_and_gradient(actual, plain_attention(heads, rows, window, factors), heads)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.size = max(self.size, tensor.untyped_storage().nbytes())
        return result


def test_a_long_row_in_bf16_stores_no_attention_weights():
    rows = [[4096]]
    with LargestTensor() as largest:
        attend(random_heads(rows, "bf16", "cpu", 8), rows, "bf16", 0.0, None).sum().backward()
    assert largest.size < 4096 * 4096


def test_uneven_lengths_take_few_shapes_and_little_padding():
    lengths = list(range(1, 257))
    layout = padded_layout(sequence_numbers([[length] for length in lengths]) > 0)
    groups = attention.Attention(layout, 4096, False).groups
    assert len(groups) == 48  # 16 lengths up to 16, and 8 for each doubling after that.
    assert sum(group.count * group.length for group in groups) < 1.05 * sum(lengths)


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize(("piece", "window"), [(None, 64), (64, None)], ids=["window", "pieces"])
def test_memory_follows_the_window_or_the_pieces(device, piece, window, rate):
    sizes = []
    for length in (2048, 8192):
        rows = [[piece] * (length // piece) if piece else [length]]
        with LargestTensor() as largest:
            attend(
                random_heads(rows, "groups", device, 8), rows, "groups", rate, window
            ).sum().backward()
        sizes.append(largest.size)
    assert sizes[1] < 4.1 * sizes[0]
