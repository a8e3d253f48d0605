import numpy as np
import pytest
import torch
from scipy import stats

from pretrain.data.examples.base import Rows
from pretrain.objectives.rtd.discriminator import detection_metrics, histogram
from pretrain.objectives.rtd.generator import gumbel_noise, sample_tokens
from pretrain.randomness import derive, stream
from pretrain.training.inputs import load_inputs
from support.workspace import CLS, ELECTRA, MASK, OBJECTIVES, PAD, SEP, UNK, VOCABULARY


def build(workspace, *overrides):
    return load_inputs(workspace.config(*overrides)).build_objective()


def keys(count, name="test"):
    return derive(stream(0, name), np.arange(count))


def make_rows(lengths, width=None):
    """Rows with these numbers of ordinary tokens."""
    ids = np.full((len(lengths), width or max(lengths) + 2), PAD)
    rng = np.random.default_rng(0)
    for row, length in zip(ids, lengths, strict=True):
        row[: length + 2] = [CLS, *rng.integers(5, len(VOCABULARY), length), SEP]
    return Rows(ids, (ids != PAD).astype(np.int64), np.ones(ids.shape, bool), keys(len(lengths)))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_mask_count_follows_the_length_and_skips_special_tokens(workspace, objective):
    rows = make_rows([1, 12, 126, 40] * 50)
    rows.input_ids[3::4, 1:41:2] = [UNK, SEP] * 10
    batch = build(workspace, *OBJECTIVES[objective]).make_batch(rows)
    masked = (batch.inputs["labels"] != -100).numpy()
    assert masked.sum(axis=1).tolist() == [1, 2, 19, 3] * 50
    assert batch.counts["mlm"] == 25 * 50
    assert rows.input_ids[masked].min() > MASK
    assert np.array_equal(batch.inputs["labels"].numpy()[masked], rows.input_ids[masked])
    assert np.array_equal(batch.inputs["input_ids"].numpy()[~masked], rows.input_ids[~masked])


@pytest.mark.parametrize(("objective", "hidden", "random"), [("mlm", 0.8, 0.1), ("rtd", 0.85, 0)])
def test_masked_tokens_are_replaced_in_the_published_proportions(
    workspace, objective, hidden, random
):
    batch = build(workspace, *OBJECTIVES[objective]).make_batch(make_rows([100] * 3000))
    masked = batch.inputs["labels"] != -100
    shown, labels = batch.inputs["input_ids"][masked], batch.inputs["labels"][masked]
    assert (shown == MASK).double().mean() == pytest.approx(hidden, abs=0.006)
    swapped = (shown != MASK) & (shown != labels)
    assert swapped.double().mean() == pytest.approx(random * 65 / 66, rel=0.05)
    assert shown.min() == MASK
    assert stats.chisquare(masked.sum(dim=0)[1:-1]).pvalue > 0.001


def test_masks_change_with_the_epoch_and_not_with_the_batch(workspace):
    def labels_by_row(step, batch_size):
        path = workspace.root / "batch.npz"
        workspace.run("inspect", f"train.batch_size={batch_size}", "--step", step, "--save", path)
        saved = np.load(path)
        pairs = zip(saved["labels"], saved["attention_mask"], strict=True)
        return [tuple(labels[real == 1]) for labels, real in pairs]

    first_epoch = labels_by_row(1, 40)
    assert labels_by_row(2, 5) == first_epoch[5:10]
    assert not {row for row in labels_by_row(2, 40) if len(row) > 20} & set(first_epoch)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_more_padding_changes_no_term(workspace, objective):
    model = build(workspace, *OBJECTIVES[objective], "execution.precision=fp64")
    tight, loose = (model.make_batch(make_rows([1, 30, 9], width)) for width in (None, 200))
    assert tight.counts == loose.counts
    expected = {term: loss.item() for term, loss in model(tight).summed_losses.items()}
    actual = {term: loss.item() for term, loss in model(loose).summed_losses.items()}
    assert actual == pytest.approx(expected, rel=1e-12)


def test_vocabulary_head_gets_only_masked_positions(workspace):
    model, shapes = build(workspace), []
    head = model.networks()[""].get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, output: shapes.append(tuple(output.shape)))
    model(model.make_batch(make_rows([40, 20])))
    assert shapes == [(9, len(VOCABULARY))]


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_tiny_row_beside_a_long_one_with_extreme_logits_stays_finite(workspace, precision):
    model = build(workspace, *ELECTRA)
    bias = model.generator.generator_lm_head.bias
    bias.data = torch.where(torch.arange(len(bias)) == 9, 3e4, -3e4)
    batch = model.make_batch(make_rows([1, 254]))
    with torch.autocast("cpu", dtype=precision):
        outcome = model(batch)
    assert all(loss.isfinite() for loss in outcome.summed_losses.values())
    assert set(outcome.outputs["corrupted_ids"][batch.inputs["labels"] != -100].tolist()) == {9}


def test_correctly_sampled_token_is_labelled_original(workspace):
    model = build(workspace, *ELECTRA)
    model.generator.generator_lm_head.bias.data[9] = 1e3
    rows = make_rows([20, 20])
    rows.input_ids[0, 1:-1], rows.input_ids[1, 1:-1] = 9, 10
    assert model(model.make_batch(rows)).outputs["replaced"].sum(dim=1).tolist() == [0, 3]


def test_detection_loss_reaches_the_generator_only_through_the_shared_embeddings(workspace):
    model = build(workspace, *ELECTRA)
    model(model.make_batch(make_rows([20]))).summed_losses["rtd"].backward()
    reached = [name for name, p in model.generator.named_parameters() if p.grad is not None]
    assert len(reached) == 5
    assert all(name.startswith("electra.embeddings.") for name in reached)


@pytest.mark.parametrize("vocab_size", [2, 9, 11, 50])
def test_samples_follow_the_softmax(vocab_size):
    count = 40_000
    probabilities = np.random.default_rng(vocab_size).dirichlet(np.full(vocab_size, 3.0))
    log_probabilities = torch.tensor(probabilities).log().expand(count, -1)
    samples = sample_tokens(
        log_probabilities, gumbel_noise(torch.tensor(keys(count).view(np.int64)), vocab_size)
    )
    frequencies = np.bincount(samples, minlength=vocab_size)
    assert stats.chisquare(frequencies, probabilities * count).pvalue > 0.001


def test_nan_logits_still_give_valid_samples():
    samples = sample_tokens(torch.full((50, 11), torch.nan), gumbel_noise(torch.arange(50), 11))
    assert 0 <= samples.min() <= samples.max() < 11


@pytest.mark.parametrize(("centre", "spread"), [(0, 3), (0, 0.01), (-2, 0.3)])
def test_detection_metrics_match_a_direct_computation(centre, spread):
    rng = np.random.default_rng(0)
    replaced = rng.random(5000) < 0.2
    logits = centre + spread * (rng.normal(size=5000) + replaced)
    logits[:3] = 0, 1e-9, 200
    flagged = logits > 0
    u = stats.mannwhitneyu(logits[replaced], logits[~replaced]).statistic
    expected = {
        "replaced_share": replaced.mean(),
        "discriminator_accuracy": (flagged == replaced).mean(),
        "discriminator_precision": replaced[flagged].mean(),
        "discriminator_recall": flagged[replaced].mean(),
        "discriminator_auc": u / replaced.sum() / (~replaced).sum(),
    }
    counts = histogram(torch.tensor(logits), torch.tensor(replaced), torch.ones(len(logits)))
    assert detection_metrics(counts) == pytest.approx(expected, abs=2e-5)
