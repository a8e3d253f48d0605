"""A run that a release stopped midway goes on as it would have under that release.

Each release wrote its folder `fixtures/runs-VERSION`. Release 0.2.0 is commit d48d500, and 0.3.0 is
f75f18c. The folders are never regenerated or edited. Each run's folder has these files:

    run.yaml                          the config, beside the made-up text that it names
    out/                              the output folder as the release left it, without tensorboard/
    expected.jsonl                    metrics.jsonl, after the same release had resumed to the end
    expected-best.json                best/best.json at that point, if the run keeps a best model
    expected-best-after-rewind.json   best/best.json, after the release had rewound out/ to step 4

The models that some runs started from are not kept, because a resume does not need them. The tests
use only the command line and the files on disk, except that they draw dropout as the release did.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from pretrain.checkpoint.store import Checkpoints
from pretrain.config.keys import flatten
from support.launching import TESTS
from support.released_dropout import draw_as_released
from support.workspace import assert_logs_as_stored, assert_refused, read_metrics, run_command

FIXTURES = TESTS / "fixtures"
# The step after which each run was stopped.
STOPPED_AT = {
    # A trained WordPiece tokenizer, on text with both composed and decomposed accents.
    "runs-0.2.0/accents": 3,
    # Whole-word masks on Chinese text, whose word boundaries changed in release 0.3.0.
    "runs-0.2.0/changed-words": 3,
    # LAMB on tables that start at zero, for which this release had no minimum step.
    "runs-0.2.0/lamb": 3,
    # Named corpora with weights, a held-out fraction, and a length in epochs.
    "runs-0.2.0/mix": 3,
    # A sentence-transformers model with CLS pooling, which this release pooled by mean.
    "runs-0.2.0/pairs": 3,
    # Sentence-order prediction on a prepared folder, whose text is gone.
    "runs-0.2.0/prepared": 3,
    # It extends the electra-small recipe.
    "runs-0.2.0/rtd": 3,
    # Whole-word masks with a trained BPE tokenizer.
    "runs-0.2.0/whole-words": 3,
    # Listed and learned words on a trained model, while only the embeddings train.
    "runs-0.3.0/added-words": 3,
    # The best models are those of steps 3 and 6, and neither step has a checkpoint.
    "runs-0.3.0/best": 7,
    # One of three checks has failed. The best model by the probe stays that of step 0.
    "runs-0.3.0/early-stopping": 3,
    # StableAdamW, three of the four averaged steps, and half of a log window.
    "runs-0.3.0/last-average": 10,
    # Two segments, next-sentence prediction and dropout.
    "runs-0.3.0/nsp": 4,
    # Packed rows in ModernBERT, with a phase, Muon, a moving average and dropout.
    "runs-0.3.0/packed-muon": 4,
    # Hard negatives, prompts, a learned temperature and dropout.
    "runs-0.3.0/pairs": 3,
    # The phases start at steps 6, 9 and 16. A batch ramp and a mask ramp are under way.
    "runs-0.3.0/phases": 10,
    # It extends the encoder-tiny recipe.
    "runs-0.3.0/recipe": 5,
    # DeBERTa with the generator's defaults for that type, and LAMB on tables that start at zero.
    "runs-0.3.0/rtd-lamb": 4,
    # A sentence-transformers model that is continued whole, with its prompts and dropout.
    "runs-0.3.0/sentence-model": 3,
    # Format 3: pinned best models of a moving average, a recipe, and data that changed at step 5.
    "runs-0.4.0/pinned": 7,
}
# For each run with dropout, whether it is contrastive.
WITH_DROPOUT = {
    "runs-0.3.0/nsp": False,
    "runs-0.3.0/packed-muon": False,
    "runs-0.3.0/pairs": True,
    "runs-0.3.0/sentence-model": True,
}


@pytest.fixture
def enter_copy_of(tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))

    return enter


def succeed(*arguments):
    result = run_command(*arguments)
    assert result.status == 0, result.stderr
    return result.stdout


def assert_resumes_as_the_release_did(name, step):
    with pytest.MonkeyPatch.context() as patch:
        if name in WITH_DROPOUT:
            draw_as_released(patch, is_contrastive=WITH_DROPOUT[name])
        stdout = succeed("train", "run.yaml")
    (line,) = (line for line in stdout.splitlines() if "Resuming from" in line)
    assert f"step-{step:08d}" in line
    (expected := Path("expected")).mkdir()
    shutil.copy("expected.jsonl", expected / "metrics.jsonl")
    assert_logs_as_stored(Path("out"), expected)
    if Path("expected-best.json").exists():
        assert_best_is("expected-best.json")


def assert_best_is(expected_file):
    best, expected = (
        json.loads(Path(p).read_text()) for p in ("out/best/best.json", expected_file)
    )
    assert (best["step"], best["metric"]) == (expected["step"], expected["metric"])
    assert best["value"] == pytest.approx(expected["value"], rel=1e-5)


def assert_loads_with_weights_of(folder, stored):
    weights = [load_file(Path(each, "model.safetensors")) for each in (folder, stored)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    model, report = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
    assert all(key.startswith("pooler.") for key in report["missing_keys"])
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("ba be bi", return_tensors="pt")
    assert model(**inputs).last_hidden_state.isfinite().all()


def test_every_stored_run_is_tested():
    assert {str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("runs-*/*")} == {*STOPPED_AT}


@pytest.mark.parametrize("name", sorted(STOPPED_AT.keys() - {"runs-0.2.0/changed-words"}))
def test_stored_run_resumes_as_its_release_resumed_it(enter_copy_of, name):
    enter_copy_of(name)
    assert_resumes_as_the_release_did(name, STOPPED_AT[name])


def test_a_run_whose_words_are_now_found_differently_goes_on_once_that_is_accepted(enter_copy_of):
    enter_copy_of("runs-0.2.0/changed-words")
    refused = run_command("train", "run.yaml")
    assert_refused(
        refused, "files or the way they are read", "release 0.2.0", "--accept-changed-data"
    )
    assert "starts afresh at step 4" in succeed("train", "run.yaml", "--accept-changed-data")
    expected = map(json.loads, Path("expected.jsonl").read_text().splitlines())
    assert [row.get("lr") for row in read_metrics(Path("out"))] == [
        row.get("lr") for row in expected
    ]


@pytest.mark.parametrize(("name", "text"), [("0.3.0/phases", "web.txt"), ("0.2.0/mix", "web.txt")])
def test_a_stored_run_in_tokens_or_epochs_keeps_its_steps_on_other_data(enter_copy_of, name, text):
    enter_copy_of(f"runs-{name}")
    Path(text).write_text(Path(text).read_text() * 3)
    if name == "0.2.0/mix":  # The checkpoint cannot tell the run's length from the schedule's.
        result = run_command(
            "train", "run.yaml", "schedule.total_steps=60", "--accept-changed-data"
        )
        assert_refused(result, "train.epochs", "Set train.steps")
    succeed("train", "run.yaml", "--accept-changed-data")
    expected = [json.loads(line) for line in Path("expected.jsonl").read_text().splitlines()]
    for key in ("step", "lr", "batch_size", "max_length"):
        assert [row.get(key) for row in read_metrics(Path("out"))] == [r.get(key) for r in expected]


@pytest.mark.parametrize("name", STOPPED_AT)
def test_the_migration_gives_a_value_to_every_key_of_today(name):
    """Otherwise a change of that key's default would move the stored run."""
    checkpoint = Checkpoints(FIXTURES / name / "out").newest()
    stored = flatten(checkpoint.state.config_as_given)
    complete = flatten(checkpoint.config.model_dump(mode="json"))
    corpora = ("data.train.", "data.eval.")  # The reading options of a corpus are null if unset.
    assert [key for key in complete if key not in stored and not key.startswith(corpora)] == []


def test_a_branch_of_a_stored_run_gets_the_best_model_up_to_its_step(enter_copy_of):
    enter_copy_of(name := "runs-0.3.0/early-stopping")
    succeed("branch", "run.yaml", "--step", 3, "--decay-steps", 2, "--into", "decay")
    assert_loads_with_weights_of("decay/best", FIXTURES / name / "out/best")
    assert [pinned.step for pinned in Checkpoints("decay").pinned()] == [0]
    assert not Checkpoints("out").pinned()


def test_rewind_brings_back_a_pinned_best_model(enter_copy_of):
    enter_copy_of(name := "runs-0.4.0/pinned")
    succeed("rewind", "run.yaml", "--step", 4)
    (pinned,) = (FIXTURES / name).glob("out/checkpoints/best-00000003-*")
    assert_loads_with_weights_of("out/best", pinned / "average/model")


def test_rewind_brings_back_the_earlier_best_model_and_the_run_goes_on(enter_copy_of):
    enter_copy_of(name := "runs-0.3.0/best")
    succeed("rewind", "run.yaml", "--step", 4)
    assert_best_is("expected-best-after-rewind.json")
    assert_loads_with_weights_of("out/best", FIXTURES / name / "out/best-history/step-00000003")
    assert_resumes_as_the_release_did(name, 4)


@pytest.mark.parametrize("name", STOPPED_AT)
def test_export_of_a_stored_checkpoint_loads_in_transformers(enter_copy_of, name):
    enter_copy_of(name)
    checkpoint = f"out/checkpoints/step-{STOPPED_AT[name]:08d}"
    succeed("export", checkpoint, "exported")
    # A moving average is exported at any step, and a mean of the last steps only once it is whole.
    weights = "average/model" if name.endswith(("/packed-muon", "/pinned")) else "model"
    assert_loads_with_weights_of("exported", FIXTURES / name / checkpoint / weights)


def test_export_of_a_stored_best_model_loads_in_transformers(enter_copy_of):
    enter_copy_of(name := "runs-0.3.0/best")
    succeed("export", "out/best", "exported")
    assert_loads_with_weights_of("exported", FIXTURES / name / "out/best")


def test_a_stored_run_goes_on_taking_every_labelled_pair(enter_copy_of):
    """That release read no labels, so with these it would have stored the same run."""
    enter_copy_of(name := "runs-0.3.0/pairs")
    records = map(json.loads, Path("pairs.jsonl").read_text().splitlines())
    labelled = (json.dumps(record | {"label": n % 2}) + "\n" for n, record in enumerate(records))
    Path("pairs.jsonl").write_text("".join(labelled))
    assert_resumes_as_the_release_did(name, STOPPED_AT[name])
