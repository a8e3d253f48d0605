"""Starting from a model on the hub. A stand-in on loopback plays the hub."""

import errno
import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

from pretrain.checkpoint.store import Checkpoints
from pretrain.config.model import ModelConfig
from pretrain.config.registry import REFUSED_ARCHITECTURES
from pretrain.models.source import open_source
from pretrain.training.inputs import load_inputs
from support.custom_model import publish_custom_model, write_code
from support.hub import running_hub
from support.published import edit_config, publish, starting_from, tensors_in
from support.sentence_models import publish_dense_model, to_early_layout
from support.workspace import CONTRASTIVE, VOCABULARY, assert_refused

NAME = "someone/tiny"


@pytest.fixture
def hub(workspace, monkeypatch):
    """The client read the environment when it was imported, so its settings are replaced."""
    with running_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", huggingface_hub.HfApi(hub.url))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workspace.root / "hub-cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(workspace.root / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # The client would wait at least a second before each retry.
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None)
        )
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        hub.commit = hub.publish(NAME, publish(workspace.root / "first"))
        yield hub


def publish_newer(workspace, hub, revision="main"):
    return hub.publish(NAME, publish(workspace.root / "newer", seed=1), revision)


def fetched(name):
    source = open_source(name, ModelConfig())
    source.fetch_weights()
    return source.folder


def inputs_for(workspace, name=NAME):
    return load_inputs(workspace.config(*starting_from(name)))


def test_model_that_automodel_cached_gets_the_tokenizer_of_its_commit(workspace, hub):
    transformers.AutoModel.from_pretrained(NAME)
    publish_newer(workspace, hub)
    # The client gives up after six tries, and hides the error when it has something cached.
    hub.refusals += [429, 503] * 4
    inputs = inputs_for(workspace)
    assert inputs.tokenizer.vocabulary.size == 71
    assert inputs.hub_commits == {"model.init_from": hub.commit}


def test_what_transformers_cached_is_enough_offline(workspace, hub, monkeypatch):
    transformers.AutoModel.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    workspace.train("out", *starting_from(NAME))


def test_partly_cached_embedding_model_is_refused_while_the_hub_is_out_of_reach(workspace, hub):
    hub.publish("owner/dense", publish_dense_model(workspace.root / "dense"))
    transformers.AutoModel.from_pretrained("owner/dense")
    transformers.AutoTokenizer.from_pretrained("owner/dense")
    options = [*starting_from("owner/dense"), *CONTRASTIVE, "data.max_length=20"]
    hub.refusals += [403] * 100  # A proxy answers in this way.
    assert_refused(workspace.run("prepare", *options), "may lack files", "HF_HUB_OFFLINE=1")
    hub.refusals.clear()
    assert workspace.run("prepare", *options).status == 0
    hub.refusals += [403] * 100
    assert (workspace.train("out", *options) / "export/2_Dense/model.safetensors").exists()
    assert len(hub.refusals) == 100


def test_embedding_model_comes_with_the_weights_of_its_modules(workspace, hub):
    folder = to_early_layout(publish_dense_model(workspace.root / "early"))
    hub.publish("owner/early", folder)
    config = workspace.config(*starting_from("owner/early"), "objective.name=contrastive")
    dense = load_inputs(config).build_objective().export_modules()["2_Dense"]
    torch.testing.assert_close(dense.state_dict(), torch.load(folder / "2_Dense/pytorch_model.bin"))


@pytest.mark.parametrize("refusals", [[429], [429, 503, 502, 429]])
def test_busy_hub_is_asked_again(workspace, hub, refusals):
    hub.refusals += refusals
    assert inputs_for(workspace).hub_commits == {"model.init_from": hub.commit}
    assert not hub.refusals


def test_the_wait_that_the_hub_asks_for_is_kept(hub, monkeypatch):
    def sleep(seconds):
        if seconds >= 55:  # The stand-in's RateLimit header gives this time.
            hub.refusals.clear()

    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=sleep))
    hub.refusals += [429] * 100
    assert fetched(NAME).name == hub.commit


def test_weights_of_a_subfolder_are_fetched_only_for_a_run_that_uses_them(workspace, hub):
    beside = publish(workspace.root / "first/second", seed=1)
    hub.publish("someone/pair", workspace.root / "first")
    source = open_source("someone/pair", ModelConfig())
    assert not any(path.endswith("second/model.safetensors") for _, path in hub.requests)
    assert source.load_subfolder("third") is None
    torch.testing.assert_close(
        tensors_in(source.load_subfolder("second").folder), tensors_in(beside)
    )


@pytest.mark.parametrize("is_partly_cached", [False, True])
def test_hub_that_stays_busy_is_not_blamed_on_the_config(workspace, hub, is_partly_cached):
    if is_partly_cached:  # The files that these leave out may say how the model pools.
        transformers.AutoModel.from_pretrained(NAME)
        transformers.AutoTokenizer.from_pretrained(NAME)
    hub.refusals += [429] * 100
    result = workspace.run("prepare", *starting_from(NAME))
    assert (result.status, "too busy" in result.stderr) == (1, True)


def test_a_full_cache_is_named(workspace, hub, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fill_the_disk)
    result = workspace.run("prepare", *starting_from(NAME))
    assert result.status != 0
    assert f"cannot write to {constants.HF_HUB_CACHE}: No space left" in result.stderr


def test_gated_model_names_the_token_that_opens_it(workspace, hub, monkeypatch):
    hub.tokens[NAME] = "made-up"
    assert_refused(workspace.run("prepare", *starting_from(NAME)), "is a gated model", "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert workspace.run("prepare", *starting_from(NAME)).status == 0


def test_revision_is_a_branch_a_tag_or_a_commit(workspace, hub):
    newer = publish_newer(workspace, hub, "refs/pr/2")
    for revision, commit, folder in [
        ("refs/pr/2", newer, "newer"),
        (hub.commit, hub.commit, "first"),
    ]:
        inputs = inputs_for(workspace, f"{NAME}@{revision}")
        assert inputs.hub_commits == {"model.init_from": commit}
        expected = tensors_in(workspace.root / folder)
        torch.testing.assert_close(tensors_in(inputs.source.folder), expected)
    assert_refused(workspace.run("prepare", *starting_from(f"{NAME}@v9")), "tag or commit 'v9'")
    assert_refused(workspace.run("prepare", *starting_from("someone/else")), "Check the name")


def test_resume_keeps_the_commit_of_the_first_launch(workspace, hub):
    out = workspace.train("out", *starting_from(NAME), "train.steps=1")
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert publish_newer(workspace, hub) == fetched(NAME).name
    workspace.train("out", *starting_from(NAME), "train.steps=2")
    state = json.loads((Checkpoints(out).path(2) / "state.json").read_text())
    assert state["hub_commits"] == {"model.init_from": hub.commit}
    assert hub.commit in (out / "export/README.md").read_text()


def test_model_with_only_a_pickle_is_fetched(workspace, hub):
    folder = workspace.root / "first"
    torch.save(tensors_in(folder), folder / "pytorch_model.bin")
    hub.publish("someone/both", folder)
    (folder / "model.safetensors").unlink()
    hub.publish("someone/old", folder)
    assert not (fetched("someone/both") / "pytorch_model.bin").exists()
    workspace.train("out", *starting_from("someone/old"))


def test_workers_that_start_together_send_each_request_once(hub):
    with ThreadPoolExecutor(4) as workers:
        folders = set(workers.map(lambda _: fetched(NAME), range(4)))
    assert [folder.name for folder in folders] == [hub.commit]
    assert ("GET", f"/{NAME}/resolve/{hub.commit}/model.safetensors") in hub.requests
    assert set(Counter(hub.requests).values()) == {1}


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        *(({"model_type": name}, reason) for name, reason in REFUSED_ARCHITECTURES.items()),
        ({"model_type": "gpt2"}, "'gpt2' is not a type of masked language model"),
        ({"model_type": "mobilebert"}, "with trigram_input true: a row's last token"),
        ({"model_type": "custom", "auto_map": {"AutoModel": "custom.Model"}}, "needs custom code"),
    ],
)
def test_model_is_refused_before_its_weights_are_downloaded(workspace, hub, fields, fragment):
    edit_config(workspace.root / "first", **fields)
    hub.publish("someone/other", workspace.root / "first")
    assert_refused(workspace.run("train", *starting_from("someone/other")), fragment)
    files = {path.rpartition("/")[2] for _, path in hub.requests if "/resolve/" in path}
    assert files == {"config.json"}


def test_code_from_the_hub_runs_only_at_a_named_commit(workspace, hub, private_modules):
    folder = publish_custom_model(workspace.root / "custom", workspace.root / "ran")
    commit = hub.publish("someone/custom", folder)
    write_code(folder, workspace.root / "newer ran")
    newer = hub.publish("someone/custom", folder)
    options = ["model={config: null, init_from: someone/custom}"]
    for name in ("someone/custom", "someone/custom@main"):
        result = workspace.run("train", *options, f"model.trust_code_from={name}")
        assert_refused(result, "names no commit", f"someone/custom@{newer}")
    assert not any(path.endswith((".py", ".safetensors")) for _, path in hub.requests)
    workspace.train("out", *options, f"model.trust_code_from=someone/custom@{commit}")
    assert [path.name for path in workspace.root.glob("*ran")] == ["ran"]


def test_frozen_model_that_does_not_fit_is_refused_before_any_weights(workspace, hub):
    backwards = [*VOCABULARY[:5], *reversed(VOCABULARY[5:])]
    hub.publish("someone/unfit", publish(workspace.root / "unfit", vocabulary=backwards))
    hub.publish("someone/fit", publish(workspace.root / "fit", seed=1))
    options = [*starting_from(NAME), "objective.name=support.distillation:Distill"]

    def repositories_of_weights():
        return {path.split("/")[2] for _, path in hub.requests if path.endswith(".safetensors")}

    result = workspace.run("prepare", *options, "objective.teacher=someone/unfit")
    assert_refused(result, "objective.teacher", "to other tokens")
    assert not repositories_of_weights()
    load_inputs(workspace.config(*options, "objective.teacher=someone/fit"))
    assert repositories_of_weights() == {"tiny", "fit"}


@pytest.mark.parametrize(
    ("objective", "fields", "cause"),
    [
        ("distill_mlm", {"vocabulary": [*VOCABULARY[:-1], "zo"]}, "lacks 1 of the student's"),
        ("distill_mlm", {"class_name": "BertModel"}, "predicts no masked tokens"),
        ("distill_embeddings", {"class_name": "BertForSequenceClassification"}, "is a reranker"),
    ],
)
def test_an_unfit_teacher_costs_no_download_of_weights(workspace, hub, objective, fields, cause):
    hub.publish("someone/unfit", publish(workspace.root / "unfit", **fields))
    taught = f"objective={{name: {objective}, teacher: someone/unfit}}"
    assert_refused(workspace.run("train", *starting_from(NAME), taught), cause)
    assert not any(path.endswith(".safetensors") for _, path in hub.requests)


def test_a_resume_keeps_the_commit_of_its_teacher(workspace, hub):
    options = [f"objective={{name: distill_embeddings, teacher: {NAME}}}", "train.batch_size=4"]
    whole = workspace.train("whole", *options, "train.steps=3")
    out = workspace.train("out", *options)
    publish_newer(workspace, hub)
    shutil.rmtree(workspace.root / "hub-cache")
    workspace.train("out", *options, "train.steps=3")
    torch.testing.assert_close(tensors_in(out / "export"), tensors_in(whole / "export"))
    assert hub.commit in (out / "export/README.md").read_text()


def test_repository_without_weights_is_refused(workspace, hub):
    (workspace.root / "first/model.safetensors").unlink()
    hub.publish("someone/empty", workspace.root / "first")
    assert_refused(workspace.run("prepare", *starting_from("someone/empty")), "or weights")
