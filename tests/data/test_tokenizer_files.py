"""Tokenizer files as they are published, when they are damaged, and when they are untrusted."""

import json
import shutil

import pytest
import sentencepiece
from huggingface_hub import constants
from transformers import AutoTokenizer, BertTokenizer

from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.tokenizer.base import Tokenizer
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import InputError
from pretrain.files import file_digest, value_digest
from pretrain.training.inputs import load_inputs
from support.custom_tokenizers import (
    edit_json,
    save_with_added_special_tokens,
    save_without_template,
    sentencepiece_model,
)
from support.workspace import SPECIALS, VOCABULARY, assert_refused, run_command

CASED = [*SPECIALS, "Oslo", "oslo", "Ås", "as"]
BERT_CONFIG = '{"model_type": "bert"}'


def load(workspace, source, **options):
    cache = workspace.root / "cache"
    return load_tokenizer(TokenizerConfig(**options), str(source), "tokenizer.source", cache)


def tokens(tokenizer, text):
    return tokenizer.transformers.convert_ids_to_tokens(tokenizer.encode_batch([text])[0].ids)


@pytest.mark.parametrize("settings", [None, '{"model_max_length": 512}'])
@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json"])
def test_a_cased_model_that_does_not_say_so_keeps_its_capitals(workspace, name, settings):
    folder = workspace.write("model/config.json", BERT_CONFIG).parent
    reference = BertTokenizer({token: n for n, token in enumerate(CASED)}, do_lower_case=False)
    content = "\n".join(CASED) if name == "vocab.txt" else reference.backend_tokenizer.to_str()
    workspace.write(f"model/{name}", content)
    if settings:
        workspace.write("model/tokenizer_config.json", settings)
    assert tokens(load(workspace, folder), "Oslo Ås") == ["Oslo", "Ås"]
    assert tokens(load(workspace, folder, lowercase=True), "Oslo") == ["oslo"]


def test_an_old_folder_that_names_no_class_is_read_by_its_files(workspace):
    folder = workspace.write("model/config.json", '{"hidden_size": 16}').parent
    workspace.write("model/vocab.txt", "\n".join(CASED))
    assert tokens(load(workspace, folder), "Oslo") == ["Oslo"]


def test_a_folder_that_says_to_lowercase_capitals_is_refused_until_the_config_decides(workspace):
    workspace.write("model/config.json", BERT_CONFIG)
    workspace.write("model/vocab.txt", "\n".join(CASED))
    folder = workspace.write("model/tokenizer_config.json", '{"do_lower_case": true}').parent
    source = f"tokenizer.source={folder}"
    assert_refused(workspace.run("prepare", source), "tokenizer.lowercase=false")
    for lowercase, expected in ((True, "oslo"), (False, "Oslo")):
        config = workspace.config(source, f"tokenizer.lowercase={lowercase}")
        assert tokens(load_inputs(config).tokenizer, "Oslo") == [expected]


def test_only_added_special_tokens_are_read_from_a_corpus(workspace):
    save_with_added_special_tokens(folder := workspace.root / "custom")
    expected = ["ba", "<phone>", "[", "mask", "]", "[", "sep", "]"]
    assert tokens(load(workspace, folder), "ba <phone> [MASK] [SEP]") == expected


@pytest.mark.parametrize("names_the_file", [False, True])
@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("spiece.model", "AlbertTokenizer"),
        ("spm.model", "DebertaV2Tokenizer"),
        ("sentencepiece.bpe.model", "XLMRobertaTokenizer"),
        ("tokenizer.model", "AlbertTokenizer"),
    ],
)
def test_a_sentencepiece_model_loads_as_in_transformers(
    workspace, name, class_name, names_the_file
):
    ids = {} if "XLM" in class_name else {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
    model = sentencepiece_model(control_symbols=["[CLS]", "[SEP]", "[MASK]"], **ids)
    path = workspace.write(f"custom/{name}", model)
    workspace.write("custom/tokenizer_config.json", json.dumps({"tokenizer_class": class_name}))
    expected = AutoTokenizer.from_pretrained(path.parent)("ba des Fu.", add_special_tokens=False)
    tokenizer = load(workspace, path if names_the_file else path.parent)
    assert tokenizer.encode_batch(["ba des Fu."])[0].ids == expected["input_ids"]
    assert len(set(expected["input_ids"])) > 3


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_a_lone_sentencepiece_model_gives_the_ids_of_sentencepiece(workspace, model_type):
    model, text = sentencepiece_model(model_type=model_type), "ba  des fu. mi"
    tokenizer = load(workspace, workspace.write("custom/mine.model", model))
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert tokenizer.encode_batch([text])[0].ids == original.encode(text)
    roles = tokenizer.vocabulary
    assert (roles.cls_id, roles.sep_id) == (original.bos_id(), original.eos_id())
    assert {roles.pad_id, roles.mask_id} == {len(original), len(original) + 1}


def test_a_hub_name_can_end_in_a_revision(workspace, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workspace.root / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for branch, commit in {"main": "a" * 40, "older": "b" * 40}.items():
        repository = "hub/models--someone--words"
        workspace.write(f"{repository}/refs/{branch}", commit)
        workspace.write(f"{repository}/snapshots/{commit}/config.json", BERT_CONFIG)
        workspace.write(
            f"{repository}/snapshots/{commit}/vocab.txt", "\n".join([*SPECIALS, branch])
        )
    assert "main" in load(workspace, "someone/words").token_ids
    assert "older" in load(workspace, "someone/words@older").token_ids


def plant_code(folder, marker):
    """Name code in the tokenizer's settings. Running it would create `marker`."""
    (folder / "planted.py").write_text(f"open({str(marker)!r}, 'w')\nclass Planted: pass\n")
    auto_map = {"AutoTokenizer": ["planted.Planted", "planted.Planted"]}
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Planted")


@pytest.mark.parametrize("place", ["source", "model", "prepared", "checkpoint"])
def test_untrusted_code_is_not_run_offered_or_exported(workspace, monkeypatch, place):
    root, questions = workspace.root, []
    monkeypatch.setattr("builtins.input", lambda question="": questions.append(question) or "y")
    if place == "prepared":
        assert workspace.run("prepare", "--out", root / "prepared").status == 0
        plant_code(root / "prepared/tokenizer", root / "ran")
        # Its author can make the manifest agree with the files, so this opens them directly.
        assert Tokenizer(root / "prepared/tokenizer").token_ids["ba"] == VOCABULARY.index("ba")
        exports = []
    elif place == "checkpoint":
        checkpoint = workspace.train("out") / "checkpoints/step-00000002"
        plant_code(checkpoint / "model", root / "ran")
        state, name = (
            json.loads((checkpoint / "state.json").read_text()),
            "model/tokenizer_config.json",
        )
        state["files"][name] = file_digest(checkpoint / name)
        del state["state_digest"]
        edit_json(checkpoint / "state.json", **state, state_digest=value_digest(state))
        (checkpoint / "model/planted.py").rename(root / "planted.py")
        assert run_command("export", checkpoint, root / "copy").status == 0
        (root / "planted.py").rename(checkpoint / "model/planted.py")
        result = workspace.run("train", "train.steps=3")
        assert "Resuming from" in result.stdout
        exports = [root / "copy", root / "out/export"]
    else:
        folder = workspace.train("first") / "export"
        plant_code(folder, root / "ran")
        model = [f"model={{init_from: {folder}, config: null}}", "tokenizer=null"]
        result = workspace.run(
            "train", *(model if place == "model" else [f"tokenizer.source={folder}"])
        )
        assert "That code is not run" in result.stdout
        exports = [root / "out/export"]
    assert (questions, (root / "ran").exists()) == ([], False)
    for export in exports:
        assert "lanted" not in (export / "tokenizer_config.json").read_text()


@pytest.mark.parametrize("entry", ["vocab", "init_inputs", "fast_tokenizer_files", "link"])
def test_an_untrusted_tokenizer_cannot_read_a_file_elsewhere(workspace, entry):
    private = workspace.write("private/notes.txt", "[UNK]\nsecret\n")
    private_json = workspace.write("private/tokenizer.1.0.json", "")
    BertTokenizer({"[UNK]": 0, "secret": 1}).backend_tokenizer.save(str(private_json))
    values = {
        "vocab": str(private),
        "init_inputs": [str(private)],
        "fast_tokenizer_files": ["../private/tokenizer.1.0.json"],
    }
    settings = {"tokenizer_class": "BertTokenizer", entry: values.get(entry)}
    folder = workspace.write("custom/tokenizer_config.json", json.dumps(settings)).parent
    if entry == "link":
        (folder / "vocab.txt").symlink_to(private)
        assert_refused(workspace.run("prepare", f"tokenizer.source={folder}"), "links to", private)
        (folder / "vocab.txt").unlink()
    (folder / "vocab.txt").symlink_to(workspace.root / "vocab.txt")  # The hub's cache has links.
    assert list(load(workspace, folder).token_ids.keys() ^ set(VOCABULARY)) == []


def test_untrusted_templates_and_paths_are_not_saved(workspace):
    save_without_template(folder := workspace.root / "custom")
    templates = [{"name": "../../planted", "template": "planted"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates, gguf_file="planted")
    (folder / "chat_template.jinja").write_text("planted")
    workspace.train("out", f"tokenizer.source={folder}")
    shutil.rmtree(folder)
    saved = [path for path in workspace.root.rglob("*") if path.suffix in (".json", ".jinja")]
    assert [path for path in saved if "planted" in path.read_text()] == []


def with_huge_id(text):
    document = json.loads(text)
    document["model"]["vocab"]["ba"] = 4_000_000_000
    return json.dumps(document)


def with_bad_character_map(text):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": "AAAA"}
    return json.dumps(json.loads(text) | {"normalizer": normalizer})


def with_bad_template(text):
    document = json.loads(text)
    document["post_processor"]["pair"].append({"SpecialToken": {"id": "absent", "type_id": 0}})
    return json.dumps(document)


@pytest.mark.parametrize(
    ("name", "damage", "fragment"),
    [
        ("tokenizer.json", with_bad_template, "no entry found"),
        ("tokenizer.json", lambda text: text[:200], "tokenizer.json is damaged"),
        ("tokenizer.json", lambda text: "{}", "it lacks 'added_tokens'"),
        ("tokenizer.json", with_huge_id, "4,000,000,000"),
        ("tokenizer.json", with_bad_character_map, "precompiled_charsmap"),
        ("tokenizer_config.json", lambda text: "[]", "tokenizer_config.json is damaged"),
        ("tokenizer_config.json", lambda text: text.replace("mask_token", "x"), "no mask token"),
        ("tokenizer_config.json", lambda text: '{"tokenizer_class": "AutoModel"}', "AutoModel"),
    ],
)
def test_a_damaged_tokenizer_is_named(workspace, name, damage, fragment):
    save_without_template(folder := workspace.root / "custom")
    source = f"tokenizer.source={folder}"
    cached = load(workspace, folder).folder / name
    cached.write_text(damage(cached.read_text()))
    assert f"{cached} is damaged" in workspace.run("prepare", source).stderr  # It is built again.
    (folder / name).write_text(damage((folder / name).read_text()))
    assert_refused(workspace.run("prepare", source), folder, fragment)


def test_a_missing_file_and_a_damaged_sentencepiece_model_are_named(workspace):
    cached = load(workspace, workspace.root / "vocab.txt").folder
    (cached / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json is missing"):
        Tokenizer(cached)
    path = workspace.write("custom/spiece.model", sentencepiece_model()[:100])
    for settings in ("{}", '{"tokenizer_class": "AlbertTokenizer"}'):
        workspace.write("custom/tokenizer_config.json", settings)
        result = workspace.run("prepare", f"tokenizer.source={path}")
        assert_refused(result, "spiece.model is not a SentencePiece model")


def test_a_tokenizer_that_fails_on_the_text_is_named(workspace):
    save_without_template(folder := workspace.root / "custom")
    path = folder / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text())["model"] | {"unk_token": "absent"})
    workspace.write("train.txt", "ba xyz")
    result = workspace.run("prepare", f"tokenizer.source={folder}")
    assert result.status == 2
    assert "cannot encode the text" in result.stderr


def test_a_tokenizer_that_only_its_own_code_can_read_is_refused(workspace):
    folder = workspace.write("model/vocab.txt", "\n".join(VOCABULARY)).parent
    workspace.write("model/tokenizer_config.json", "{}")
    plant_code(folder, workspace.root / "ran")
    assert_refused(workspace.run("prepare", f"tokenizer.source={folder}"), "auto_map")
