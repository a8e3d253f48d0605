"""Packed rows in a run whose phases change the row length."""

import hashlib
import random
import shutil
from itertools import chain

import numpy as np
import pytest
from safetensors.torch import load_file

from pretrain.training.plan import plan_run
from support.workspace import SPECIALS, Workspace

CORPUS_SIZES = {"a": 900, "b": 500}


@pytest.fixture
def numbered(tmp_path):
    """Corpora in which every word occurs once, so that a token's id says where it is from."""
    workspace, rng = Workspace.create(tmp_path), random.Random(0)
    words = {name: [f"{name}{n}" for n in range(size)] for name, size in CORPUS_SIZES.items()}
    workspace.write("vocab.txt", "\n".join(chain(SPECIALS, *words.values())) + "\n")
    for name, own in words.items():
        text = "".join(word + rng.choices([" ", "\n", "\n\n"], [20, 3, 2])[0] for word in own)
        workspace.write(f"{name}.txt", text)
    return workspace


def settings_for(workspace, lengths, weights=("null", "null")):
    """Each length lasts for three steps of three rows, and the last one to the end."""
    corpora = ", ".join(
        f"{name}: {{files: {workspace.root}/{name}.txt, weight: {weight}}}"
        for name, weight in zip(CORPUS_SIZES, weights, strict=True)
    )
    phases = [{"start_step": 1 + 3 * n, "data": {"max_length": x}} for n, x in enumerate(lengths)]
    return [
        f"data={{layout: packed, max_length: {lengths[0]}, train: {{{corpora}}}}}",
        "train={steps: 999, batch_size: 3}",
        f"phases={phases[1:]}",
    ]


@pytest.mark.parametrize("weights", [("null", "null"), (1, 2)])
@pytest.mark.parametrize("lengths", [(16, 60), (40, 9), (12, 30, 12, 50), (200, 30, 60)])
def test_every_epoch_has_each_token_once(numbered, lengths, weights):
    plan = plan_run(numbered.config(*settings_for(numbered, lengths, weights)))
    drawn, number = {name: [] for name in CORPUS_SIZES}, 0
    while any(len(drawn[name]) < 3 * size for name, size in CORPUS_SIZES.items()):
        step = plan.step(number := number + 1)
        rows = step.rows(step.draws())
        assert rows.input_ids.shape[1] <= lengths[min((number - 1) // 3, len(lengths) - 1)]
        for row in rows.input_ids - len(SPECIALS):
            (is_first,) = set(row[row >= 0] < CORPUS_SIZES["a"])
            drawn["a" if is_first else "b"] += row[row >= 0].tolist()
    for (name, size), first in zip(CORPUS_SIZES.items(), (0, CORPUS_SIZES["a"]), strict=True):
        for epoch in np.reshape(drawn[name][: 3 * size], (3, size)):
            assert sorted(epoch) == list(range(first, first + size))


def test_each_piece_is_masked_at_the_rate_of_its_step(numbered):
    settings = settings_for(numbered, (16, 60))
    settings.append("objective.mask_prob={from: 0.6, to: 0.2, steps: 4}")
    for step, rate in [(1, 0.6), (4, 0.3), (5, 0.2)]:
        path = numbered.root / "batch.npz"
        assert numbered.run("inspect", *settings, "--step", step, "--save", path).status == 0
        saved = np.load(path)
        assert (saved["input_ids"].shape[1] > 16) == (step > 3)
        for labels, numbers in zip(saved["labels"], saved["document_ids"], strict=True):
            for piece in (labels[numbers == n] for n in range(1, numbers.max() + 1)):
                expected = max(1, rate * (len(piece) - 2))
                assert (piece >= 0).sum() == pytest.approx(expected, abs=0.501)


@pytest.mark.parametrize(
    ("masking", "recorded"), [("token", "4b9af1bcea398dc5"), ("span", "04d770ec194de645")]
)
def test_the_rows_and_masks_are_those_that_stored_runs_had(numbered, masking, recorded):
    """A checkpoint holds no data, so a run resumes correctly only while these stay the same."""
    settings = [*settings_for(numbered, (16, 60), (1, 2)), f"objective.masking={masking}"]
    plan, digest = plan_run(numbered.config(*settings)), hashlib.sha256()
    objective = plan.inputs.build_objective()
    for step in map(plan.step, range(1, 20)):
        inputs = objective.make_batch(step.rows(step.draws())).inputs
        for name in ("input_ids", "labels", "document_ids"):
            digest.update(inputs[name].numpy().tobytes())
    assert digest.hexdigest()[:16] == recorded


def test_a_prepared_folder_has_the_rows_of_every_phase(numbered, monkeypatch):
    settings = [*settings_for(numbered, (16, 60), (1, 2)), "train.steps=6"]
    settings.append("model.config.max_position_embeddings=16")
    from_text = numbered.train("from-text", *settings) / "export/model.safetensors"
    assert len(load_file(from_text)["bert.embeddings.position_embeddings.weight"]) == 60
    assert numbered.run("prepare", *settings, "--out", numbered.root / "prepared").status == 0
    shutil.rmtree(numbered.root / "cache")
    monkeypatch.setattr("pretrain.data.examples.packing.pack", None)
    moved = numbered.train("moved", *settings, f"data.prepared={numbered.root}/prepared")
    assert (moved / "export/model.safetensors").read_bytes() == from_text.read_bytes()
