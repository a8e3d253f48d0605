"""What TensorBoard's own reader finds besides the metrics, and the samples that it must not."""

import re
import textwrap

import pytest
import torch
import transformers
import yaml
from tensorboard.plugins.hparams import metadata

from pretrain.config.keys import without_custom_options
from support.trackers import tensorboard_events, tensorboard_texts
from support.workspace import CONTRASTIVE, ELECTRA


def samples_by_step(out):
    _, *parts = re.split(r"== samples of step (\d+)\n", (out / "held-out-samples.log").read_text())
    return dict(zip(map(int, parts[::2]), parts[1::2], strict=True))


def test_the_config_and_the_hyperparameters_are_those_of_the_latest_launch(workspace):
    workspace.train("out")
    out = workspace.train("out", "train.steps=3")
    texts = tensorboard_texts(out, "config")
    resolved = yaml.safe_load((out / "config.yaml").read_text())
    assert yaml.safe_load(textwrap.dedent(texts[max(texts)])) == resolved
    events = tensorboard_events(out)
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (values["train.steps"].number_value, values["optimizer.lr"].number_value) == (3, 0.1)
    assert values["optimizer.name"].string_value == "sgd"
    assert [event.step for event in events.Tensors("loss")] == [1, 2, 3]


def test_the_samples_show_the_guesses_of_the_model_of_that_step(workspace):
    all_masked = "objective={mask_prob: 0.5, mask_token_ratio: 1, random_token_ratio: 0}"
    out = workspace.train("out", workspace.with_eval, all_masked, "optimizer.lr=1")
    texts = samples_by_step(out)
    assert list(texts) == [0, 2]
    model = transformers.AutoModelForMaskedLM.from_pretrained(out / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "export")
    held_out = (workspace.root / "eval.txt").read_text().splitlines()
    rows = [line.strip() for line in texts[2].splitlines() if "[CLS]" in line]
    assert len(rows) == 4
    quoting = [p.name for p in out.rglob("*") if p.is_file() and rows[0].encode() in p.read_bytes()]
    assert quoting == ["held-out-samples.log"]
    marked = re.compile(r"\[(\S+)\|(\S+)\]")
    for row in rows:
        assert marked.sub(r"\2", row).replace(" ##", "")[6:-6] in held_out
        ids = torch.tensor(tokenizer.convert_tokens_to_ids(marked.sub("[MASK]", row).split()))
        best = model(ids[None]).logits[0, ids == tokenizer.mask_token_id].argmax(-1)
        assert tokenizer.convert_ids_to_tokens(best) == [guess for guess, _ in marked.findall(row)]


@pytest.mark.parametrize(
    ("text", "settings", "label", "count"),
    [
        ("train.txt", ELECTRA, "discriminator: [CLS]", 4),
        ("train.txt", ["data.layout=packed", "objective.mask_prob=0.4"], "|", None),
        ("pairs.jsonl", CONTRASTIVE, "nearest", 6),
    ],
)
def test_every_objective_has_samples(workspace, text, settings, label, count):
    out = workspace.train("out", workspace.data(text), *settings, "train.steps=1")
    samples = samples_by_step(out)[1].replace("[[CLS]: false alarm]", "[CLS]")
    assert samples.count(label) == count if count else samples.count(label) > 4


def test_the_options_of_a_custom_objective_are_not_shared(workspace):
    stored = workspace.config().model_dump(mode="json")
    stored["objective"] = {"name": "mine:Distill", "teacher_token": "hf_abc"}
    stored["phases"] = [{"start_step": 2, "objective": {"teacher_token": "hf_def"}}]
    assert without_custom_options(stored) == stored | {
        "objective": {"name": "mine:Distill"},
        "phases": [{"start_step": 2, "objective": {}}],
    }
