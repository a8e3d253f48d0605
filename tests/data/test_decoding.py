"""A byte-order mark, else the declared encoding, else UTF-8."""

import tracemalloc
from itertools import product

import pytest

from pretrain.config.corpora import ReadingOptions
from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import Reader
from pretrain.errors import InputError
from support.corpora import PACKERS, read_back

GERMAN = "Die Größe der Bäume überrascht, sagt Jürgen."
RUSSIAN = "Это файл, который был сохранён много лет спустя."
JAPANESE = "これは後で保存されたファイルです。"
CHINESE = "这是一个很多年以后才保存的文件。"
CODE = "x[i]=={'ä':(~a|b)&&c};//§§ ±±± |--|--|%$#@!"
WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def lines_of(workspace, content, **options):
    documents, _ = read_back(workspace.write("a.txt", content), **options)
    return [line for document in documents for line in document]


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        *product(
            [
                ["Spaß»"],
                ["Viel Spaß»"] * 50,
                ["«Das macht", "Spaß»", "Gruß» und Fuß»"],
                ["plain text"] * 500 + ["Das macht Spaß» sagte er"] + ["more text"] * 99,
                ["« un café\xa0»", "voilà\xa0»", "ÉTÉ»"],
            ],
            ["cp1252", "latin-1"],
        ),
        (["It costs 9元."], "gbk"),
        (["学校 图片 说 谢谢 你好"], "gbk"),
        (["The garbled form of São is SÃ£o"], "cp1252"),
        (["鏂囨湰"], "gbk"),
    ],
)
def test_the_declared_encoding_holds_even_where_bytes_are_valid_utf8(workspace, lines, encoding):
    assert lines_of(workspace, "\n".join(lines).encode(encoding), encoding=encoding) == lines


@pytest.mark.parametrize(
    ("line", "declared"),
    [
        (GERMAN, "cp1252"),
        (GERMAN, "utf-7"),
        (CODE, "latin-1"),
        ("é", "cp1252"),
        (RUSSIAN, "koi8-r"),
        (JAPANESE, "shift_jis"),
        (JAPANESE, "iso-2022-jp"),
        (CHINESE, "gbk"),
        (CHINESE, "hz"),
        *((line, name) for line in (GERMAN, RUSSIAN, CHINESE) for name in WIDE_ENCODINGS),
    ],
)
@pytest.mark.parametrize("count", [1, 3000])
def test_only_a_mark_overrides_the_declared_encoding(workspace, line, declared, count):
    text = f"{line}\n" * count
    for encoding in (declared, "utf-8-sig", "utf-16", "utf-32"):
        assert lines_of(workspace, text.encode(encoding), encoding=declared) == [line] * count


@pytest.mark.parametrize(("line", "declared"), [("Noël: 5 €", "cp1252"), (RUSSIAN, "cp1251")])
def test_utf8_that_a_declared_encoding_of_single_bytes_would_garble_is_refused(
    workspace, line, declared
):
    with pytest.raises(InputError, match=f"a.txt is valid UTF-8, which data.encoding={declared}"):
        lines_of(workspace, line.encode(), encoding=declared)


@pytest.mark.parametrize(
    ("line", "encoding"), [(GERMAN, "utf-16-le"), (RUSSIAN, "utf-16-be"), (RUSSIAN, "koi8-r")]
)
def test_a_file_in_another_encoding_is_not_skipped_line_by_line(workspace, line, encoding):
    with pytest.raises(InputError, match=r"a\.txt:1: .* most of this file .* data.encoding"):
        lines_of(workspace, (f"{line}\n" * 3 + "end").encode(encoding), bad_records="skip")


def test_each_corpus_may_have_another_encoding(workspace):
    old = workspace.write("both/old.txt", GERMAN.encode("cp1252"))
    new = workspace.write("both/new.txt", "Käse für 3 €")
    options = ["tokenizer.train.algorithm=character", "objective.mask_prob=0", "--rows", 11]
    corpora = f"data.train={{old: {{files: {old}, encoding: cp1252}}, new: {new}}}"
    shown = workspace.run("inspect", corpora, *options).stdout.replace(" ", "")
    assert ("DieGrößederBäume" in shown, "Käsefür3€" in shown) == (True, True)


@pytest.mark.parametrize("declared", [None, "cp1252", "utf-16"])
def test_tiny_and_empty_files_are_read(workspace, declared):
    assert lines_of(workspace, b"", encoding=declared) == []
    for text in ("", "a", "ab", "😀", "a😀"):
        for encoding in ["utf-8-sig", "utf-16", "utf-32"] + ["utf-8"] * (not declared):
            assert "".join(lines_of(workspace, text.encode(encoding), encoding=declared)) == text


@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
def test_a_file_without_a_mark_needs_its_byte_order(workspace, encoding):
    with pytest.raises(InputError, match=rf"a\.txt:1: .*data.encoding={encoding[:6]}-le"):
        lines_of(workspace, GERMAN.encode(encoding), encoding=encoding[:6])


@pytest.mark.parametrize("compress", [bytes, PACKERS["gz"]], ids=["plain", "gzip"])
def test_a_large_file_is_decoded_in_bounded_memory(workspace, compress):
    start = (b"word " * 2000 + b"\n") * 2000
    content = start + GERMAN.encode("cp1252")
    file = as_input_file(
        workspace.write("a.txt", compress(content)), ReadingOptions(encoding="cp1252")
    )
    tracemalloc.start()
    texts = {fragment.text for fragment in read_fragments(Reader(file))}
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert texts == {"word " * 2000, GERMAN}
    assert peak_bytes < 2_000_000


@pytest.mark.parametrize("compression", PACKERS)
def test_a_compressed_file_is_decoded_from_its_start(workspace, compression):
    content = PACKERS[compression](f"{RUSSIAN}\n".encode("koi8-r") * 5000)
    assert lines_of(workspace, content, encoding="koi8-r") == [RUSSIAN] * 5000


@pytest.mark.parametrize(
    ("line", "declared"), [("ä ö ü", "cp1252"), (GERMAN, "cp1252"), (GERMAN, None), (CHINESE, None)]
)
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE_ENCODINGS])
@pytest.mark.parametrize("before", [0, 3, 6])
def test_one_bad_byte_costs_only_its_line(workspace, line, declared, encoding, before):
    is_utf8 = encoding == "utf-8"
    bad = b"\xe9" if is_utf8 else "\udc01".encode(encoding, "surrogatepass")
    head = "\ufeff" * bool(declared or not is_utf8) + f"{line}\n" * before + "a caf"
    content = head.encode(encoding) + bad + ("\n" + f"{line}\n" * (6 - before)).encode(encoding)
    with pytest.raises(InputError, match=rf"a\.txt:{before + 1}: byte 0x.. is not UTF-"):
        lines_of(workspace, content, encoding=declared)
    assert lines_of(workspace, content, encoding=declared, bad_records="skip") == [line] * 6


def test_a_bad_byte_in_the_declared_encoding_costs_only_its_line(workspace):
    content = GERMAN.encode("cp1252") + b"\n\x81\nend"
    with pytest.raises(InputError, match=r"a\.txt:2: byte 0x81 is not CP1252"):
        lines_of(workspace, content, encoding="cp1252")
    assert lines_of(workspace, content, encoding="cp1252", bad_records="skip") == [GERMAN, "end"]


def test_a_bad_byte_at_the_end_of_a_short_utf8_file_is_reported(workspace):
    with pytest.raises(InputError, match=r"a\.txt:7: byte 0xe9"):
        lines_of(workspace, "ä ö ü\n".encode() * 6 + b"\xe9")
