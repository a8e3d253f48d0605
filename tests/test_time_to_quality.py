"""The time-to-quality benchmark: how it tunes the baseline, scores an export, and concludes."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForMaskedLM

from benchmarks.scored_runs import Run, Score, score_export
from benchmarks.time_to_quality import Row, check_comparable, tune_rate, verdict
from support.workspace import MODERNBERT, VOCABULARY


def row(tokens, losses):
    return Row("1M", "run", tokens, [], losses)


@pytest.mark.parametrize("ideal", [4e-4, 2e-3, 1e-2])
def test_tuning_goes_on_until_the_best_rate_has_a_worse_one_on_each_side(ideal):
    losses = tune_rate(lambda rate: abs(math.log(rate / ideal)), 2e-3)
    assert min(losses, key=losses.get) == pytest.approx(ideal, rel=0.05)
    assert min(losses) < ideal / 1.4
    assert max(losses) > ideal * 1.4


def test_tuning_leaves_rates_that_diverge():
    losses = tune_rate(lambda rate: math.nan if rate > 1e-3 else -rate, 2e-3)
    assert min(losses, key=losses.get) == 8.9e-4


def test_verdict_names_the_shortest_length_whose_mean_is_good_enough():
    baseline = row(300, [4.0, 4.1, 4.2])
    lucky, enough, longer = row(60, [3.9, 4.3, 4.3]), row(75, [4.3, 4, 3.9]), row(100, [3, 3, 3])
    assert "on 25% of the tokens" in verdict(baseline, [longer, enough, lucky])
    assert "does not reach" in verdict(baseline, [lucky])


@pytest.mark.parametrize("recipe", [Score(1, 106, "same"), Score(1, 100, "other")])
def test_larger_model_or_other_masks_are_refused(recipe):
    check_comparable(Score(1, 100, "same"), Score(1, 105, "same"))
    with pytest.raises(SystemExit, match="The recipe"):
        check_comparable(Score(1, 100, "same"), recipe)


def test_finished_run_is_reused_until_its_settings_or_its_text_change(workspace):
    def run(text, *settings):
        text, settings = workspace.root / text, (*MODERNBERT, *settings)
        return Run(workspace.config_file, settings, text, text, workspace.root / "kept", "cpu")

    score = run("documents.txt").score()
    (folder,) = (path for path in (workspace.root / "kept").iterdir() if path.is_dir())
    shutil.rmtree(folder)
    shutil.copy(workspace.root / "documents.txt", workspace.root / "moved.txt")
    assert run("moved.txt").score() == score
    assert not folder.exists()
    others = [run("train.txt"), run("documents.txt", "seed=1")]
    assert len({folder, *(other.output_dir for other in others)}) == 3


def test_exports_are_scored_on_the_same_masks_in_nats(workspace):
    export, text = workspace.train("out", *MODERNBERT) / "export", workspace.root / "documents.txt"
    trained = score_export(export, text)
    model = AutoModelForMaskedLM.from_pretrained(export)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    model.save_pretrained(export)
    uniform = score_export(export, text)
    assert uniform.masks_sha256 == trained.masks_sha256
    assert uniform.loss == pytest.approx(math.log(len(VOCABULARY)))
    assert trained.loss != pytest.approx(uniform.loss)
