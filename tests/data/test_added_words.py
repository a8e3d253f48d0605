"""`tokenizer.add_tokens` and `learn_tokens`, as transformers loads their export."""

import json
import random

import pytest
from transformers import AutoTokenizer

from pretrain.config.schema import DataConfig
from pretrain.config.tokenizer import TokenizerConfig
from pretrain.data.split import RunData
from pretrain.data.tokenizer.export import ExportedTokenizer
from pretrain.data.tokenizer.word_lists import read_words
from pretrain.errors import InputError
from pretrain.training.inputs import load_inputs
from support.vocabularies import TOKENIZERS, known_lines
from support.workspace import assert_refused

WORDS = ["iban", "ibank", "overdraft", "top-up", "c++", "3ds", "überweisung", "refund"]
SYMBOLS = ["🦔", "☀️", "<q>", "</q>", "电池", "锂电池", "電車", "กาแฟ"]
FAMILIES = TOKENIZERS | {"stock RoBERTa": TOKENIZERS["byte-level"]}
PLACES = ["{}", "{} is", "my {} is", "({})", "{}.", "a, {}, b", '"{}"', "a/{}?", "a {0} {0}"]
OTHER_TEXTS = [
    "Taliban ibans iban2 2iban my_iban iban_a ibané ibanks",
    "overdrafts top-ups abc++ 33ds überweisungen refunds",
    " a  b\n\nthe (bank).",
    *known_lines(5),
]


def extended(folder, text, **settings):
    (folder / "train.txt").write_text(text, encoding="utf-8")
    data = DataConfig(train=[str(folder / "train.txt")], cache_dir=str(folder / "cache"))
    config = TokenizerConfig(source=str(folder / "base"), **settings)
    return RunData(data).choose_tokenizer(config, None, None)


@pytest.fixture(scope="module", params=FAMILIES)
def versions(request, tmp_path_factory):
    """The tokenizer before the words were added, the run's, and the exported one."""
    folder, before = tmp_path_factory.mktemp("words"), FAMILIES[request.param]()
    words = [word for word in WORDS if word.isascii() or request.param != "stock RoBERTa"]
    before.save_pretrained(folder / "base")
    in_run = extended(folder, "my iban", add_tokens=words + SYMBOLS)
    ExportedTokenizer(in_run.transformers, 64, 1, 1).save_pretrained(folder / "export")
    return before, in_run, AutoTokenizer.from_pretrained(folder / "export")


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def is_roberta(tokenizer):
    """Its class allows nothing but transformers' own added tokens."""
    return type(tokenizer).__name__ == "RobertaTokenizer"


def test_emoji_tags_and_words_without_spaces_match_beside_letters(versions):
    _, in_run, after = versions
    for symbol in SYMBOLS:
        (new_id,) = ids_of(after, symbol)
        assert new_id in in_run.vocabulary.ordinary_ids
        for text in (
            f"my{symbol}{symbol}bank",
            f"买{symbol}了 {symbol}",
            f"iban{symbol}iban{symbol}",
        ):
            assert ids_of(after, text).count(new_id) == 2, text
            assert in_run.encode_batch([text])[0].ids == ids_of(after, text)


def test_a_word_matches_beside_chinese_characters_and_emoji(versions):
    after = versions[2]
    cases = {"🦔iban🦔iban": "iban"}
    if not is_roberta(after):
        cases |= {"我的iban是 iban吗": "iban", "☀️ibanをibanは": "iban", "c++17 or c++20": "c++"}
    for text, word in cases.items():
        offsets = after(text, return_offsets_mapping=True).offset_mapping
        assert [text[start:end].strip() for start, end in offsets].count(word) == 2, text


def test_roberta_with_new_words_takes_options_as_it_does_after_add_tokens(tmp_path):
    TOKENIZERS["byte-level"]().save_pretrained(tmp_path / "base")
    in_run = extended(tmp_path, "my iban", add_tokens=["iban"])
    ExportedTokenizer(in_run.transformers, 64, 1, 1).save_pretrained(tmp_path / "export")
    stock, exported = (
        AutoTokenizer.from_pretrained(tmp_path / name, add_prefix_space=True)
        for name in ("base", "export")
    )
    stock.add_tokens(["iban"])
    words = ["my", "iban", "was", "sent"]
    found = exported(words, is_split_into_words=True)
    assert found.input_ids == stock(words, is_split_into_words=True).input_ids
    assert found.tokens()[1:-1] == ["Ġmy", "iban", "Ġwas", "Ġsent"]


def test_a_new_word_is_one_ordinary_token_wherever_it_stands(versions):
    _, in_run, after = versions
    words = [word for word in WORDS if word not in ("refund", "überweisung") * is_roberta(after)]
    for word, text in ((word, place.format(word)) for word in words for place in PLACES):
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
    if not is_roberta(after):
        expected[-2] = after.mask_token_id
        assert ids_of(after, f"my {after.mask_token} overdraft") == expected


@pytest.mark.parametrize("family", TOKENIZERS)
def test_the_words_that_save_the_most_tokens_are_learned(tmp_path, family):
    before = TOKENIZERS[family]()
    before.save_pretrained(tmp_path / "base")
    # Each letter is a token. So "xyzxyzxyz" saves more than "qq", which is more frequent.
    text = "a bank " * 50 + "(xyzxyzxyz), " * 3 + "qq " * 4 + "jjj " * 9 + "12345 " * 9 + "z" * 35
    after = extended(tmp_path, text, learn_tokens=2, min_count=1).transformers
    lengths = {word: len(ids_of(after, word)) for word in ("xyzxyzxyz", "jjj")}
    assert lengths == {"xyzxyzxyz": 1, "jjj": 1}
    for other in ("a qq", "a 12345", "z" * 35):
        assert ids_of(after, other) == ids_of(before, other)


def test_roberta_learns_only_words_that_save_a_token_and_decode_rightly(tmp_path):
    TOKENIZERS["byte-level"]().save_pretrained(tmp_path / "base")
    after = extended(tmp_path, "a banks jjj üüü " * 3, learn_tokens=9, min_count=1)
    assert {"banks", "jjj", "üüü"} & after.token_ids.keys() == {"jjj"}  # "banks" has two pieces.


def test_no_word_is_learned_from_a_rare_string(tmp_path):
    TOKENIZERS["wordpiece"]().save_pretrained(tmp_path / "base")
    lines = [f"{n} jjj{' qqq' * (n < 4)}" for n in range(5)] + ["a xxx"] * 20 + ["zzz " * 20]
    after = extended(tmp_path, "\n".join(lines), learn_tokens=9)
    assert {"jjj", "qqq", "xxx", "zzz"} & after.token_ids.keys() == {"jjj"}


def test_learning_is_repeatable_and_never_sees_held_out_text(workspace):
    words = [f"zz{a}{b}" for a in "bcdfg" for b in "aeiou"]
    TOKENIZERS["wordpiece"]().save_pretrained(workspace.root / "base")
    workspace.write("train.txt", "".join(f"{word} {word}\n\n" for word in words))
    settings = [f"tokenizer={{source: {workspace.root}/base, learn_tokens: 99}}", "data.eval=0.3"]
    settings.append("tokenizer.min_count=1")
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
        ("quoted.csv", '"word"\n"iban"\n"über"\n'.encode()),
        ("titled.txt", "Tokens\niban\nüber".encode()),
        ("counts.txt", "iban\t12\nüber\t7".encode()),
        ("spaces.txt", "iban 12\nüber 7".encode()),
        ("uniq.txt", "     12 iban\n      7 über".encode()),
        ("counts.csv", "iban,12\nüber,7".encode()),
        ("excel.csv", 'Begriff;Anzahl;Anteil\n"iban";12;0,6\nüber;7;0,4'.encode()),
        ("pandas.csv", ",Begriff\n0,iban\n1,über".encode()),
        ("titled.tsv", "search term\tcount\niban\t12\nüber\t7".encode()),
        ("most_common.json", json.dumps([["iban", 12], ["über", 7]]).encode()),
        ("list.json", json.dumps(["iban", "über"], indent=2).encode()),
        ("added_tokens.json", json.dumps({"iban": 30522, "über": 30523}).encode()),
    ],
)
def test_a_file_is_read_as_people_save_it(workspace, name, content):
    assert list(read_words(str(workspace.write(name, content)))) == ["iban", "über"]


def test_empty_rows_are_skipped_and_names_keep_their_commas(workspace):
    names = ["2,4-D", "N,N-dimethylamine", "2',3'-dideoxy"]
    path = workspace.write("words.txt", "\n".join([*names, ",", ";;", '""', '"ab,c"']))
    assert list(read_words(str(path))) == [*names, "ab,c"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"iban\ndirect debit\n", r"words.txt:2: expected one word"),
        (b"direct debit\niban\n", r"words.txt:1: expected one word"),
        (b"iban\nWindows 10\n", r"words.txt:2: expected one word"),
        (b"iban\t12\ncard\tnoun\n", r"words.txt:2: .* several words or columns"),
        (b"this is a corpus\nof whole long sentences\n\xfc", r"words.txt:1: expected one word"),
        (b'"iban","overdraft"\n', r"words.txt:1: .* several words or columns"),
        (b"'iban','overdraft'\n", r"words.txt:1: .* several words or columns"),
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


def test_a_table_whose_header_is_unclear_is_refused(workspace):
    with pytest.raises(InputError, match=r"words.csv:1: 'Begriff' may be a header or a word"):
        read_words(str(workspace.write("words.csv", "Begriff\niban\n")))


def test_a_resume_refuses_an_edited_list_but_not_one_that_has_moved_or_gone(workspace):
    def run(steps, name):
        setting = f"tokenizer.add_tokens={workspace.root / name}"
        return workspace.run("train", setting, f"train.steps={steps}")

    path = workspace.write("words.txt", "bas\ndes\n")
    assert run(1, "words.txt").status == 0
    path.unlink()
    assert run(2, "words.txt").status == 0
    for content in ("bas\n", "bas\ndes\nkis\n"):
        path.write_text(content)
        assert_refused(run(3, "words.txt"), "tokenizer.add_tokens: cannot resume")
    workspace.write("moved.txt", "# Plurals\nbas\ndes")
    assert "Resuming from" in run(3, "moved.txt").stdout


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
