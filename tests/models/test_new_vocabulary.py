"""Trained weights under a larger vocabulary, or under another one, as they reach the export."""

import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoTokenizer

from pretrain.config.registry import ARCHITECTURES
from pretrain.training.inputs import load_inputs
from pretrain.training.trainer import all_but_embeddings
from support.vocabularies import TOKENIZERS, known_lines, save_model
from support.workspace import SPECIALS, VOCABULARY, assert_refused, read_metrics, read_weights

MODELS = {
    "bert": ("wordpiece", "bert", {}),
    "untied bert": ("wordpiece", "bert", {"tie_word_embeddings": False}),
    "bert with spare rows": ("unigram", "bert", {"vocab_size": 200}),
    "factorized electra": ("wordpiece", "electra", {"embedding_size": 8}),
    "roberta": ("byte-level", "roberta", {}),
}
ADDED = "tokenizer.add_tokens=[overdraft, iban]"
NEW = "model.new_vocabulary=true"


@pytest.fixture
def workspace(workspace):
    workspace.write("train.txt", "".join(f"{line} overdraft iban\n" for line in known_lines(20)))
    return workspace


def starting_from(workspace, *overrides):
    model = f"model={{init_from: {workspace.root}/model, config: null}}"
    return [model, "tokenizer.source=null", *overrides]


def untrained_export(workspace, *overrides):
    return (
        workspace.train("out", *starting_from(workspace, "optimizer.lr=0", *overrides)) / "export"
    )


def load(folder, auto_class=AutoModelForMaskedLM):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def token_tensors(model):
    output = model.get_output_embeddings()
    return [model.get_input_embeddings().weight, *(output.parameters() if output else ())]


def assert_starts_from(new_model, new_id, old_model, old_ids):
    for new, old in zip(token_tensors(new_model), token_tensors(old_model), strict=True):
        torch.testing.assert_close(new[new_id], old[old_ids].mean(dim=0))


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("name", MODELS)
def test_an_added_word_starts_from_its_former_pieces(workspace, name):
    family, model_type, fields = MODELS[name]
    before = TOKENIZERS[family]()
    old = save_model(workspace.root / "model", before, model_type, **fields)
    export = untrained_export(workspace, ADDED)
    new, after = load(export), AutoTokenizer.from_pretrained(export)
    assert new.config.vocab_size == max(len(after), old.config.vocab_size)
    assert new.config.tie_word_embeddings == old.config.tie_word_embeddings
    # Under RoBERTa's class, the space before a new word is a token of its own.
    for text in ("overdraft", *[" overdraft", " iban"] * (family != "byte-level")):
        (new_id,) = ids_of(after, text)
        assert_starts_from(new, new_id, old, ids_of(before, text))
    inputs = before("my bank card was sent", return_tensors="pt")
    logits = [model(**inputs).logits[..., : len(before)] for model in (new, old)]
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize("keeps_model_tokenizer", [True, False])
def test_a_larger_tokenizer_grows_the_table(workspace, keeps_model_tokenizer):
    tokenizer = TOKENIZERS["wordpiece"]()
    old, pieces = save_model(workspace.root / "model", tokenizer, "bert"), ids_of(tokenizer, "iban")
    tokenizer.add_tokens(["iban", "€"])
    tokenizer.save_pretrained(workspace.root / "larger")
    for path in (
        [] if keeps_model_tokenizer else list((workspace.root / "model").glob("tokenizer*"))
    ):
        path.unlink()
    new = load(untrained_export(workspace, f"tokenizer.source={workspace.root}/larger"))
    assert new.config.vocab_size == len(tokenizer)
    assert_starts_from(new, -2, old, pieces)
    assert_starts_from(new, -1, old, slice(None))  # This one has no known piece.


@pytest.mark.parametrize("embeddings", ["tied", "untied", "disentangled"])
def test_the_generator_gets_the_new_rows_too(workspace, embeddings):
    before, folder = TOKENIZERS["wordpiece"](), workspace.root / "model"
    old = save_model(folder, before, "electra", "AutoModelForPreTraining", embedding_size=8)
    generator = save_model(folder / "generator", before, "electra", embedding_size=8, hidden_size=8)
    export = untrained_export(
        workspace, ADDED, f"objective={{name: rtd, embeddings: {embeddings}}}"
    )
    assert_starts_from(load(export, AutoModelForPreTraining), -1, old, ids_of(before, "iban"))
    if embeddings == "tied":
        generator.get_input_embeddings().weight.data = old.get_input_embeddings().weight.data
    assert_starts_from(load(export / "generator"), -1, generator, ids_of(before, "iban"))


def test_a_generator_that_is_copied_from_the_discriminator_gets_them_too(workspace):
    before = TOKENIZERS["byte-level"]()
    old = save_model(workspace.root / "model", before, "roberta")
    export = untrained_export(
        workspace, NEW, "tokenizer.train.vocab_size=400", "objective.name=rtd"
    )
    new_id = AutoTokenizer.from_pretrained(export).get_vocab()["Ġoverdraft"]
    generator = load(export / "generator")
    assert_starts_from(generator, new_id, old, ids_of(before, " overdraft"))
    tables = (model.get_input_embeddings().weight for model in (load(export, AutoModel), generator))
    torch.testing.assert_close(*tables)


@pytest.mark.parametrize(
    ("old_family", "new_family", "model_type"),
    [
        ("byte-level", "wordpiece", "roberta"),
        ("wordpiece", "byte-level", "roberta"),
        ("wordpiece", "unigram", "bert"),
        ("unigram", "byte-level", "bert"),
    ],
)
def test_shared_tokens_compute_what_they_did(workspace, old_family, new_family, model_type):
    before, given = TOKENIZERS[old_family](), TOKENIZERS[new_family]()
    old = save_model(workspace.root / "model", before, model_type)
    given.save_pretrained(workspace.root / "other")
    export = untrained_export(workspace, NEW, f"tokenizer.source={workspace.root}/other")
    new, after = load(export), AutoTokenizer.from_pretrained(export)
    assert (new.config.vocab_size, new.config.pad_token_id) == (len(given), given.pad_token_id)
    assert after.model_max_length == 64 - (before.pad_token_id + 1) * (model_type == "roberta")

    def logits_of_shared_tokens(model, tokenizer):
        texts = [f" my bank{tokenizer.mask_token} was sent", " the card"]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model(**inputs).logits[..., inputs.input_ids[0]]

    torch.testing.assert_close(
        logits_of_shared_tokens(new, after), logits_of_shared_tokens(old, before)
    )


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_model_type_computes_the_same_under_reordered_ids(shared_workspace, model_type):
    workspace, folder = shared_workspace, shared_workspace.root / model_type
    # The padding id moves from 1 to 0, and the table grows by a row.
    first = [*SPECIALS[1::-1], *VOCABULARY[2:]]
    second = [*SPECIALS, "bas", *reversed(VOCABULARY[len(SPECIALS) :])]
    old_file, new_file = (
        workspace.write(name, "\n".join(tokens))
        for name, tokens in (("1.txt", first), ("2.txt", second))
    )
    sizes = "{hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2}"
    new_model = [f"model={{architecture: {model_type}, config: null}}", f"model.config={sizes}"]
    start = load_inputs(workspace.config(*new_model, f"tokenizer.source={old_file}"))
    old = start.build_objective().model.eval()
    for parameter in old.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    old.save_pretrained(folder)
    start.tokenizer.transformers.save_pretrained(folder)
    changed = [f"model={{init_from: {folder}, config: null}}", NEW, f"tokenizer.source={new_file}"]
    objective = load_inputs(workspace.config(*changed)).build_objective().eval()

    def logits(model, tokens):
        ids = torch.tensor([[tokens.index(t) for t in ("[CLS]", "ba", "[MASK]", "ko", "[SEP]")]])
        return model(input_ids=ids).logits[..., [tokens.index(token) for token in first]]

    torch.testing.assert_close(logits(objective.model, second), logits(old, first))
    frozen = set(all_but_embeddings(objective))
    for name, parameter in objective.named_parameters():
        is_trained = parameter.requires_grad and parameter not in frozen
        assert is_trained == (len(second) in parameter.shape), name


def test_other_tokens_start_from_their_pieces(workspace):
    before = TOKENIZERS["wordpiece"]()
    old = save_model(workspace.root / "model", before, "bert")
    export = untrained_export(workspace, NEW, "tokenizer.train={algorithm: bpe, vocab_size: 400}")
    new, ids = load(export), AutoTokenizer.from_pretrained(export).get_vocab()
    expected = {"Ġoverdraft": ["over", "##draft"], "an": ["##a", "##n"], ".": ["."], "b": ["##b"]}
    for token, pieces in expected.items():
        assert_starts_from(new, ids[token], old, before.convert_tokens_to_ids(pieces))


@pytest.mark.parametrize("change", ["words", "vocabulary"])
def test_a_moved_prepared_folder_a_resume_and_an_evaluation_agree(workspace, change):
    root = workspace.root
    save_model(root / "model", TOKENIZERS["byte-level"](), "roberta")
    words = workspace.write("words.txt", "iban\n")
    changes = {"words": [], "vocabulary": [NEW, "tokenizer.train.vocab_size=60"]}[change]
    settings = starting_from(workspace, *changes, f"tokenizer.add_tokens={words}", "train.steps=3")
    settings += [
        "tokenizer.learn_tokens=1",
        "train.embeddings_only_steps=2",
        "optimizer.name=adamw",
    ]
    settings += [f"data.eval={workspace.write('eval.txt', 'my iban is over the overdraft')}"]
    whole = workspace.train("whole", *settings)
    loss = f"{read_metrics(whole)[-1]['eval/loss']:.4f}"[:-1]
    assert loss in workspace.run("evaluate", whole / "export", *settings, name="none").stdout

    assert workspace.run("prepare", *settings, "--out", root / "prepared").status == 0
    prepared = [*settings, f"data.prepared={shutil.move(root / 'prepared', root / 'moved')}"]
    workspace.write("words.txt", "other\n")
    assert_refused(workspace.run("train", *prepared), "another tokenizer.add_tokens")
    words.unlink()
    workspace.train("resumed", *prepared, "train.steps=1")
    changed = workspace.run("train", *prepared, "tokenizer.learn_tokens=2", name="resumed")
    assert_refused(changed, "tokenizer.learn_tokens")
    shutil.rmtree(root / "model")
    resumed = workspace.train("resumed", *prepared)
    exports = [read_weights(run / "export") for run in (whole, resumed)]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_a_named_model_is_evaluated_with_its_own_vocabulary(workspace):
    save_model(workspace.root / "model", TOKENIZERS["wordpiece"](), "bert")
    settings = [workspace.root / "model", *starting_from(workspace, workspace.with_eval)]
    plain = workspace.run("evaluate", *settings)
    changed = workspace.run("evaluate", *settings, NEW, "tokenizer.train.vocab_size=60")
    assert (changed.status, changed.stdout) == (0, plain.stdout)


def test_a_run_resumes_after_its_file_of_words_has_moved(workspace):
    save_model(workspace.root / "model", TOKENIZERS["wordpiece"](), "bert")
    workspace.write("train.txt", "iban overdraft moneys\n" * 20)
    settings = starting_from(workspace, "tokenizer.learn_tokens=1")
    for steps, name in ((1, "here.txt"), (2, "there.txt")):
        words = f"tokenizer.add_tokens={workspace.write(name, 'iban')}"
        out = workspace.train("out", *settings, words, f"train.steps={steps}")
    assert read_metrics(out)[-1]["step"] == 2


def test_a_new_vocabulary_needs_its_key_and_both_tokenizers(workspace):
    save_model(workspace.root / "model", TOKENIZERS["wordpiece"](), "bert")
    trained = starting_from(workspace, "tokenizer.train.vocab_size=60")
    assert_refused(workspace.run("train", *trained), NEW)
    assert_refused(workspace.run("train", NEW), "model.init_from")
    assert_refused(workspace.run("train", *starting_from(workspace, NEW)), "tokenizer.source")
    for path in list((workspace.root / "model").glob("tokenizer*")):
        path.unlink()
    assert_refused(workspace.run("train", *trained, NEW), "has no tokenizer", "vocab.txt")
