"""Checkpoints that are damaged or come from a stranger, and what a model card may show."""

import hashlib
import json
import os
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.workspace import assert_refused, run_command

CHECKPOINT = "checkpoints/step-00000002"
ADAMW = "optimizer={name: adamw, lr: 0.001}"


@pytest.fixture(scope="module")
def trained(shared_workspace):
    return shared_workspace.train("trained", ADAMW, shared_workspace.with_eval)


@pytest.fixture
def checkpoint(trained, workspace):
    return shutil.copytree(trained / CHECKPOINT, workspace.root / "out" / CHECKPOINT)


def forge(checkpoint, change=lambda state: None):
    """Edit state.json and give it matching checksums, as anyone can."""
    state = json.loads((checkpoint / "state.json").read_text())
    del state["state_digest"]
    for name in state["files"]:
        state["files"][name] = hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()
    change(state)
    digest = hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:32]
    (checkpoint / "state.json").write_text(json.dumps(state | {"state_digest": digest}))


def export(checkpoint):
    return run_command("export", checkpoint, checkpoint.parents[2] / "exported")


@pytest.mark.parametrize("name", ["../../../key", "model/../../../../key", "{root}/key"])
def test_a_listed_name_that_leaves_the_folder_is_refused(workspace, checkpoint, name):
    digest = hashlib.sha256(workspace.write("key", "secret").read_bytes()).hexdigest()
    forge(checkpoint, lambda s: s["files"].update({name.format(root=workspace.root): digest}))
    for result in (export(checkpoint), workspace.run("train", ADAMW, "train.steps=3")):
        assert_refused(result, "state.json", "not the name of a file inside the checkpoint")


@pytest.mark.parametrize("name", ["model/config.json", "model", "state.json"])
def test_a_listed_link_is_refused(workspace, checkpoint, name):
    (checkpoint / name).symlink_to((checkpoint / name).rename(workspace.root / "outside"))
    assert_refused(export(checkpoint), "symbolic link")
    assert not (workspace.root / "exported").exists()


def test_only_listed_files_are_exported(workspace, trained, checkpoint):
    (checkpoint / "model/key").symlink_to(workspace.write("key", "secret"))
    (checkpoint / "model/setup.py").write_text("print()")
    assert export(checkpoint).status == 0
    assert set(os.listdir(workspace.root / "exported")) == set(os.listdir(trained / "export"))


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/tokenizer.json"])
def test_a_checkpoint_that_does_not_list_a_needed_file_is_refused(workspace, checkpoint, name):
    forge(checkpoint, lambda state: state["files"].pop(name))
    assert_refused(export(checkpoint), "does not list")
    assert not (workspace.root / "exported").exists()


def test_a_listed_file_in_a_hidden_folder_is_refused(workspace, checkpoint):
    path = workspace.write(f"out/{CHECKPOINT}/model/.git/config", "[core]")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    forge(checkpoint, lambda state: state["files"].update({"model/.git/config": digest}))
    assert_refused(export(checkpoint), "hidden folder")


def test_evaluating_a_checkpoint_neither_imports_nor_writes_what_it_names(workspace, checkpoint):
    elsewhere = workspace.root / "elsewhere"
    forge(checkpoint, lambda s: s["config"]["data"].update(cache_dir=str(elsewhere)))
    assert run_command("evaluate", checkpoint).status == 0
    assert not elsewhere.exists()
    forge(checkpoint, lambda s: s["config"].update(objective={"name": "antigravity:Fly"}))
    assert_refused(run_command("evaluate", checkpoint), "would run its code")


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors, key: tensors.update({key: torch.zeros(1)}),
        lambda tensors, key: tensors.update({"nothing/exp_avg": torch.zeros(1)}),
        lambda tensors, key: tensors.pop(key),
    ],
)
def test_an_optimizer_state_that_does_not_fit_is_refused(workspace, checkpoint, change):
    path = checkpoint / "optimizer.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, next(key for key in tensors if key.endswith("/exp_avg")))
    save_file(tensors, path)
    forge(checkpoint)
    assert_refused(workspace.run("train", ADAMW, "train.steps=3"), path)


@pytest.mark.parametrize(
    ("section", "key"), [("model", "architecture"), ("schedule", "total_steps")]
)
def test_a_stored_config_that_is_not_resolved_is_refused(workspace, checkpoint, section, key):
    forge(checkpoint, lambda state: state["config"][section].pop(key))
    assert_refused(workspace.run("train", ADAMW, "train.steps=3"), "state.json", key)


def test_the_card_leaves_out_the_options_of_an_own_objective(workspace, checkpoint):
    options = {"name": "mine:Distill", "teacher_token": "hf_abc", "login": {"password": "pw1"}}
    forge(checkpoint, lambda state: state["config"].update(objective=options))
    assert export(checkpoint).status == 0
    card = (workspace.root / "exported/README.md").read_text()
    assert "mine:Distill" in card
    assert not any(secret in card for secret in ("hf_abc", "pw1"))
    assert "weight_decay" in card


def test_a_model_type_that_an_own_objective_built_is_exported(workspace, checkpoint):
    path = checkpoint / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "ernie"}))
    forge(checkpoint)
    assert export(checkpoint).status == 0
    assert (workspace.root / "exported/config.json").read_text() == path.read_text()


def test_escape_sequences_are_shown_as_text(workspace):
    name = "a\x1b]0;title\x07\x9b2J.txt"
    workspace.write(f"texts/{name}", "ba be bi\n")
    shown = workspace.run("prepare", f"data.train={workspace.root}/texts").stdout
    workspace.write(f"texts/{name}", b"ba \xff be\n")
    shown += workspace.run("prepare", f"data.train={workspace.root}/texts").stderr
    assert shown.count("a\\x1b]0;title\\x07\\x9b2J.txt") >= 2
    shown += run_command("init", "quickstart", workspace.root / name).stdout
    assert not set(shown) & set("\x1b\x07\x9b")


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places_in(value[key])


def spoil_a_field(state, rng):
    top_level = [(state, key) for key in state]
    holder, key = rng.choice(rng.choice([top_level, list(places_in(state))]))
    holder[key] = rng.choice([None, -1, 0, 10**30, 1.5, float("nan"), "", "x", "\0", [], {}, [[]]])
    if rng.random() < 0.2:
        del holder[key]


def spoil_a_file(checkpoint, rng):
    path = rng.choice(sorted(p for p in checkpoint.rglob("*.*") if p.name != "state.json"))
    if path.suffix == ".json" and rng.random() < 0.7:
        document = json.loads(path.read_text())
        spoil_a_field(document, rng)
        path.write_text(json.dumps(document))
        return
    content = bytearray(path.read_bytes())
    content[rng.randrange(min(len(content), 2000))] = rng.randrange(256)
    path.write_bytes(content[: rng.choice([None, rng.randrange(len(content))])])


# FUZZ_ROUNDS=2000 searches for longer.
@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ROUNDS", 30))))
def test_a_fuzzed_checkpoint_loads_or_gets_a_message(workspace, checkpoint, seed):
    rng = random.Random(seed)
    if seed % 2:
        forge(checkpoint, lambda state: spoil_a_field(state, rng))
    else:
        spoil_a_file(checkpoint, rng)
        forge(checkpoint)
    for result in (export(checkpoint), workspace.run("train", ADAMW, "train.steps=3")):
        assert result.status == 0 or (result.status == 2 and str(workspace.root) in result.stderr)
