"""`tokenizer.add_tokens` and `learn_tokens`, as transformers loads their export."""

import json
import random

import pytest
from transformers import AutoTokenizer

from pretrain.config.schema import DataConfig
from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.split import RunData
from pretrain.data.tokenizer.export import ExportedTokenizer
from pretrain.data.tokenizer.extension import read_words
from pretrain.errors import InputError
from pretrain.training.inputs import load_inputs
from support.vocabularies import TOKENIZERS, known_lines
from support.workspace import assert_refused

WORDS = ["iban", "ibank", "overdraft", "top-up", "c++", "3ds", "überweisung", "refund"]
PLACES = ["{}", "{} is", "my {} is", "({})", "{}.", "a, {}, b", '"{}"', "a/{}?", "a {0} {0}"]
OTHER_TEXTS = [
    "Taliban ibans iban2 2iban my_iban iban_a ibané ibanks",
    "overdrafts top-ups c++a 33ds überweisungen refunds",
    " a  b\n\nthe (bank).",
    *known_lines(5),
]


def extended(folder, text, **settings):
    (folder / "train.txt").write_text(text, encoding="utf-8")
    data = DataConfig(train=[str(folder / "train.txt")], cache_dir=str(folder / "cache"))
    config = TokenizerConfig(source=str(folder / "base"), **settings)
    return RunData(data).choose_tokenizer(config, None, None)


@pytest.fixture(scope="module", params=TOKENIZERS)
def versions(request, tmp_path_factory):
    """The tokenizer before the words were added, the run's, and the exported one."""
    folder, before = tmp_path_factory.mktemp("words"), TOKENIZERS[request.param]()
    before.save_pretrained(folder / "base")
    in_run = extended(folder, "my iban", add_tokens=WORDS)
    ExportedTokenizer(in_run.transformers, 64, 1, 1).save_pretrained(folder / "export")
    return before, in_run, AutoTokenizer.from_pretrained(folder / "export")


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def test_a_new_word_is_one_ordinary_token_wherever_it_stands(versions):
    _, in_run, after = versions
    for word, text in ((word, place.format(word)) for word in WORDS for place in PLACES):
        encoded = after(text, add_special_tokens=False, return_offsets_mapping=True)
        covered = [text[start:end].strip() for start, end in encoded.offset_mapping]
        assert covered.count(word) == text.count(word), (text, covered)
        assert set(encoded.input_ids) <= set(in_run.vocabulary.ordinary_ids)
        assert in_run.encode_batch([text])[0].ids == encoded.input_ids
        assert after.convert_tokens_to_ids(after.tokenize(text)) == encoded.input_ids


def test_decoding_gives_the_text_back(versions):
    before, _, after = versions
    for text in (place.format(word) for word in WORDS for place in PLACES):
        decoded = after.decode(ids_of(after, text))
        if hasattr(before, "do_lower_case"):  # WordPiece keeps neither spacing nor accents.
            assert decoded.replace(" ", "") == text.replace(" ", "").replace("ü", "u")
        else:
            assert decoded == " " * (before.decode(ids_of(before, "a")) == " a") + text


def test_other_text_and_known_forms_keep_their_ids(versions):
    before, _, after = versions
    for text in [*OTHER_TEXTS, "my refund was sent"]:
        assert after(text).input_ids == before(text).input_ids, text


def test_random_mixtures_decode_as_before(versions):
    before, _, after = versions
    rng = random.Random(0)
    parts = [*WORDS, "top", "ban", "s", "2", "é", *" " * 8, *"\n.(-'_", after.mask_token]
    for text in ("".join(rng.choices(parts, k=rng.randint(1, 8))) for _ in range(500)):
        old, new = ids_of(before, text), ids_of(after, text)
        assert "".join(after.decode(new).split()) == "".join(before.decode(old).split()), text
        assert new.count(after.unk_token_id) <= old.count(after.unk_token_id), text


def test_a_new_word_follows_the_casing_of_the_tokenizer(versions):
    before, _, after = versions
    is_uncased = ids_of(before, "A") == ids_of(before, "a")
    expected = ids_of(after, "my iban") if is_uncased else ids_of(before, "my IBAN")
    assert ids_of(after, "my IBAN") == expected


def test_a_mask_takes_the_place_of_a_new_word(versions):
    after = versions[2]
    expected = ids_of(after, "my iban overdraft")
    expected[-2] = after.mask_token_id
    assert ids_of(after, f"my {after.mask_token} overdraft") == expected


@pytest.mark.parametrize("family", TOKENIZERS)
def test_the_words_that_save_the_most_tokens_are_learned(tmp_path, family):
    before = TOKENIZERS[family]()
    before.save_pretrained(tmp_path / "base")
    # Each letter is a token. So "xyzxyzxyz" saves more than "qq", which is more frequent.
    text = "a bank " * 50 + "(xyzxyzxyz), " * 3 + "qq " * 4 + "jjj " * 9 + "12345 " * 9 + "z" * 35
    after = extended(tmp_path, text, learn_tokens=2).transformers
    lengths = {word: len(ids_of(after, f" {word}")) for word in ("xyzxyzxyz", "jjj")}
    assert lengths == {"xyzxyzxyz": 1, "jjj": 1}
    for other in ("a qq", "a 12345", "z" * 35):
        assert ids_of(after, other) == ids_of(before, other)


def test_learning_is_repeatable_and_never_sees_held_out_text(workspace):
    words = [f"zz{a}{b}" for a in "bcdfg" for b in "aeiou"]
    TOKENIZERS["wordpiece"]().save_pretrained(workspace.root / "base")
    workspace.write("train.txt", "".join(f"{word} {word}\n\n" for word in words))
    settings = [f"tokenizer={{source: {workspace.root}/base, learn_tokens: 99}}", "data.eval=0.3"]
    first, second = (
        load_inputs(workspace.config(*settings, f"data.cache_dir={workspace.root}/{name}"))
        for name in ("one", "two")
    )
    assert first.tokenizer.token_ids == second.tokenizer.token_ids
    corpus = first.examples("eval").corpus
    held_out = set(
        first.tokenizer.transformers.decode(corpus.read(0, corpus.length).tokens).split()
    )
    assert held_out & set(words)
    assert set(words) & first.tokenizer.token_ids.keys() == set(words) - held_out


def test_tokens_per_word_are_reported_from_the_cache_too(workspace):
    workspace.write("train.txt", "bas bas ba de\n")  # "bas" is two tokens.
    for _ in range(2):
        printed = workspace.run("prepare", "tokenizer.add_tokens=[bas, BAS, de]").stdout
        assert "1.500 before, 1.000 after" in printed
        assert "Added 1 of the 3 words" in printed


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "iban\nüber".encode()),
        ("windows.txt", "iban \r\n\r\n\tüber\r\niban\r\n".encode("utf-8-sig")),
        ("notepad.txt", "iban\r\nüber\r\n".encode("utf-16")),
        ("commented.txt", "# Banking, in short\niban\rüber\r".encode()),
        ("quoted.csv", '"iban"\n"über"\n'.encode()),
        ("list.json", json.dumps(["iban", "über"], indent=2).encode()),
        ("added_tokens.json", json.dumps({"iban": 30522, "über": 30523}).encode()),
    ],
)
def test_a_file_is_read_as_people_save_it(workspace, name, content):
    assert list(read_words(str(workspace.write(name, content)))) == ["iban", "über"]


def test_empty_rows_are_skipped_and_names_keep_their_commas(workspace):
    names = ["2,4-D", "N,N-dimethylamine", "2',3'-dideoxy"]
    path = workspace.write("words.csv", "\n".join([*names, ",", ";;", '""', '"ab,c"']))
    assert list(read_words(str(path))) == [*names, "ab,c"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"iban\ndirect debit\n", r"words.txt:2: expected one word"),
        (b"iban\t12\n", r"words.txt:1: expected one word"),
        (b"iban,12\n", r"words.txt:1: .* several words or columns"),
        (b"covid19,7\n", r"words.txt:1: .* several words or columns"),
        (b'"iban","overdraft"\n', r"words.txt:1: .* several words or columns"),
        (b"'iban','overdraft'\n", r"words.txt:1: .* several words or columns"),
        (b'"iban";12\n', r"words.txt:1: .* several words or columns"),
        (b"iban\n401,\n", r"words.txt:2: .* several words or columns"),
        (b"a\n##ing\n", r"words.txt:2: .* subword"),
        ("ib\u200ban".encode(), r"words.txt:1: .* invisible"),
        (
            b"iban\n\xfcber\n",
            r"words.txt:2: byte 0xfc is not UTF-8\. Save the file as UTF-8 text\.$",
        ),
        (b"\n\n", "holds no word"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(workspace, content, expected):
    with pytest.raises(InputError, match=expected):
        read_words(str(workspace.write("words.txt", content)))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("iban", "[overdraft, iban]"),
        ("{a: b}", "expected a list"),
        ("[iban, '[MASK]']", "tokenizer.add_tokens.1: [MASK] is one of the special tokens"),
    ],
)
def test_a_bad_value_is_refused(workspace, value, expected):
    assert_refused(workspace.run("prepare", f"tokenizer.add_tokens={value}"), expected)
