"""A file as people save it gives the same text as the clean file, or an error with its line."""

import json
import random
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest

from pretrain.data.readers import input_file
from pretrain.data.readers import json as json_records
from pretrain.data.readers.formats import as_input_file, read_records
from pretrain.errors import InputError
from support.corpora import PACKERS, as_parquet, as_table, read_back, saved_as

DOCUMENTS = [["Grüße, „Welt“", 'er sagte "ja"; gut'], ["café €5"], ["zwei\tWörter", "ende"]]
ROWS = [{"id": n, "Text": "\n".join(d), "url": f"a/{n}"} for n, d in enumerate(DOCUMENTS)]
FILES = saved_as(ROWS) | {"txt": "\n\n".join(map("\n".join, DOCUMENTS)).encode()}
TEXTUAL = [suffix for suffix in FILES if suffix != "parquet"]


@pytest.mark.parametrize("suffix", FILES)
def test_every_format_compressed_or_not_gives_the_same_documents(workspace, suffix):
    assert read_back(workspace.write(f"a.{suffix}", FILES[suffix]))[0] == DOCUMENTS
    for packing, pack in PACKERS.items():
        two_members = pack(FILES[suffix][:9]) + pack(FILES[suffix][9:])
        for name in (f"b.{suffix}.{packing}".upper(), f"misnamed.{suffix}"):
            assert read_back(workspace.write(name, two_members))[0] == DOCUMENTS


@pytest.mark.parametrize("suffix", TEXTUAL)
def test_every_encoding_and_line_ending_gives_the_same_documents(workspace, suffix):
    clean = FILES[suffix].decode().replace("\r\n", "\n")
    encodings = [(name, None) for name in ("utf-8-sig", "utf-16", "utf-32")]
    encodings += [("cp1252", "windows-1252"), ("utf-16-be", "utf-16-be"), ("utf-8-sig", "cp1252")]
    for ending in ("\n", "\r\n", "\r"):
        for content in (clean.rstrip("\n"), f"\n{clean}\n\n"):
            for encoding, setting in encodings:
                path = workspace.write(
                    f"a.{suffix}", content.replace("\n", ending).encode(encoding)
                )
                assert read_back(path, encoding=setting)[0] == DOCUMENTS


@pytest.mark.parametrize("suffix", [suffix for suffix in TEXTUAL if suffix != "txt"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_joined_with_cat_lose_and_gain_nothing(workspace, suffix, encoding):
    for content in (FILES[suffix].decode(), FILES[suffix].decode().rstrip()):
        documents, counts = read_back(workspace.write(f"a.{suffix}", content.encode(encoding) * 3))
        assert documents == DOCUMENTS * 3
        assert counts["byte_order_marks"] >= 2
        assert counts.get("repeated_headers", 0) == 2 * suffix.endswith("sv")


@pytest.mark.parametrize("seed", range(25))
def test_any_text_survives_any_format_at_any_buffer_size(workspace, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(input_file, "CHUNK_CHARACTERS", rng.randint(40, 90))
    monkeypatch.setattr(json_records, "READ_AHEAD_CHARACTERS", rng.randint(1, 60))
    letters = "ab é字😀  \"',;\t|\\{}[]:#\u2028\u2029\x85\x0b\x0c\x1c"

    def line():
        return "x" + "".join(rng.choices(letters, k=rng.choice([0, 3, 30, 300])))

    documents = [[line() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 12))]
    rows = [{"a": line(), "text": "\n".join(lines), "n": 1.5} for lines in documents]
    files = saved_as(rows) | {"txt": "\n\n".join(map("\n".join, documents)).encode()}
    for suffix, content in files.items():
        assert read_back(workspace.write(f"a.{suffix}", content))[0] == documents, suffix


@pytest.mark.parametrize("seed", range(10))
def test_a_mangled_file_is_read_or_refused_and_never_crashes(workspace, seed):
    rng, refusals = random.Random(seed), []
    for suffix, content in [
        *FILES.items(),
        *((f"csv.{n}", p(FILES["csv"])) for n, p in PACKERS.items()),
    ]:
        for _ in range(12):
            at = rng.randrange(len(content))
            mangled = content[:at] + rng.choice([b"", b'"', b"\n", b"\xff", b"\0", b"]"])
            path = workspace.write(f"a.{suffix}", mangled + content[at + 1 :] * rng.randint(0, 1))
            try:
                read_back(path, bad_records=rng.choice(["error", "skip"]))
            except InputError as error:
                refusals.append(str(error).startswith(str(path)))
    assert len(refusals) > 20
    assert all(refusals)


@pytest.mark.parametrize(
    ("name", "content", "options", "expected", "counts"),
    [
        (
            "a.csv",
            "My export\n\nid;text\n1;a, b\n;\n2;c",
            {},
            ["a, b", "c"],
            {"title_lines": 2, "empty_records": 1},
        ),
        ("a.csv", "Title,,\nid,body,n\n1,a b,2\n2,c,3", {}, ["a b", "c"], {"title_lines": 1}),
        ("a.csv", "sep=;\nid;text\n1;a,b", {}, ["a,b"], {"title_lines": 1}),
        ("a.csv", 'id, text\n1, "a, b"', {}, ["a, b"], {}),
        ("a.csv", ",sentence,day\n0,a b,2020-01-02", {}, ["a b"], {}),
        ("a.csv", "text\nNA\nnull\n007", {}, ["NA", "null", "007"], {}),
        ("a.csv", "text\n", {}, [], {}),
        ("a.csv", 'id,body\n1,"a\nText\nb"\n2,c', {}, ["a Text b", "c"], {}),
        ("a.tsv", "id\tbody\n1\ta, text, b\n2\tc", {}, ["a, text, b", "c"], {}),
        ("a.tsv", "body\na, b\nc, d", {}, ["a, b", "c, d"], {}),
        ("a.tsv", "Title\nid\ttext\n1\ta", {}, ["a"], {"title_lines": 1}),
        ("a.csv", "My export\ntext\na", {}, ["a"], {"title_lines": 1}),
        ("a.csv", "text,n\na,1\nN,Text\n2,b", {}, ["a", "b"], {"repeated_headers": 1}),
        ("a.txt", "\ufffd é \ufffd", {}, ["\ufffd é \ufffd"], {}),
        ("a.txt.gz", "a b", {}, ["a b"], {}),
        ("a.txt", '{"a": 1}\nis JSON', {}, ['{"a": 1} is JSON'], {}),
        ("a.txt", '"Yes."\n["a"]', {}, ['"Yes." ["a"]'], {}),
        ("a.txt", '{"a": 1}', {"format": "text"}, ['{"a": 1}'], {}),
        ("a.tsv", 'text\tn\n"a\t1\nb" c\t2\n"d" e\t3', {}, ['"a', 'b" c', '"d" e'], {}),
        ("a.tsv", 'text\n"a\nb"', {"format": "tsv-unquoted"}, ['"a', 'b"'], {}),
        (
            "a.jsonl",
            '{"text":null}\n\n{"text":""}\n{"text":NaN}\n{"TEXT":"a"}',
            {},
            ["a"],
            {"empty_records": 3, "blank_lines": 1},
        ),
        ("a.jsonl", '{"n": 1, "body": "a"}', {}, ["a"], {}),
        ("a.jsonl", '{"m": {"body": "a"}, "text": "b"}', {"text_field": "m.body"}, ["a"], {}),
        ("a.jsonl", '{"title": "a", "body": "b"}', {"text_field": ["title", "body"]}, ["a b"], {}),
        ("a.json", '["a", null, "b"]', {}, ["a", "b"], {"empty_records": 1}),
        (
            "a.parquet",
            as_parquet([{"s": "a", "n": 1}, {"s": None, "n": 2}]),
            {},
            ["a"],
            {"empty_records": 1},
        ),
        ("wiki_00", '{"text": "a"}', {"format": "jsonl"}, ["a"], {}),
        ("a.txt", "a\nb\n\nc", {"document": "line"}, ["a", "b", "c"], {"blank_lines": 1}),
        ("a.txt", "a\nb\n\nc", {"document": "file"}, ["a b c"], {"blank_lines": 1}),
        (
            "a.json",
            '["a\\n", "b\\n", "", "c"]',
            {"document": "blank_line"},
            ["a b", "c"],
            {"blank_lines": 1},
        ),
        ("a.txt", "привет".encode("cp1251"), {"encoding": "cp1251"}, ["привет"], {}),
        (
            "a.txt",
            "日本語の文章です".encode("shift_jis"),
            {"encoding": "sjis"},
            ["日本語の文章です"],
            {},
        ),
    ],
)
def test_what_is_read_and_what_is_counted(workspace, name, content, options, expected, counts):
    documents, counted = read_back(workspace.write(name, content), **options)
    assert (list(map(" ".join, documents)), counted) == (expected, counts)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\n\n\xe9\n\nb", "a.txt:3: byte 0xe9 is not UTF-8.*encoding=cp1252"),
        ("a.txt", "a\n\n\ud800\n\nb".encode("utf-16", "surrogatepass"), "a.txt:3: .* not UTF-16"),
        ("a.jsonl", '{"text":"a"}\n{"text":"x\n{"text":"b"}', "a.jsonl:2: not JSON"),
        ("a.jsonl", '[INFO] go\n{"text":"a"}\n{"text":"b"}', "a.jsonl:1: not JSON"),
        ("a.jsonl", b'{"text":"a"}\n{"text":"\xff"}\n{"text":"b"}', "a.jsonl:2: byte 0xff"),
        ("a.jsonl", '{"text":"a"}\n{"body":"x"}\n{"text":"b"}', r"a.jsonl:2: no 'text'.*'body'"),
        ("a.jsonl", '{"text":"a"}\n{"text":["x"]}\n{"text":"b"}', ":2: 'text' holds a list"),
        ("a.jsonl", '{"text":"a"}\n{"text":"\\ud83d"}\n{"text":"b"}', ":2: .* half a surrogate"),
        ("a.jsonl", '{"text":"a"}\n' + "[" * 9999 + '\n{"text":"b"}', ":2: .*nested too deep"),
        ("a.json", '[{"text":"a"},\n{"text":5},\n{"text":"b"}]', "a.json:2: 'text'"),
        ("a.json", '[{"text":"a"},{"text":5},{"text":"b"}]', "a.json, record 2: 'text'"),
        ("a.csv", "n,text\n1,a\n2,x, y\n3,b", "a.csv:3: 3 cells for 2 columns"),
        ("a.csv", 'n,text\n1,a\n2,"x" y\n3,b', "a.csv:3: .*double its quotes"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_record_is_named_or_if_asked_skipped_and_counted(workspace, name, content, message):
    path = workspace.write(name, content)
    with pytest.raises(InputError, match=message):
        read_back(path)
    documents, counts = read_back(path, bad_records="skip")
    assert (documents, counts["bad_records"]) == ([["a"], ["b"]], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"title": "a", "body": "b", "n": 1}', r"a.jsonl:1: .*\['title', 'body'\]"),
        ("a.json", '{"data": [{"text": "a"}]}', r"It may be in \['data'\]"),
        ("a.jsonl", '{"id": "a", "paragraphs": ["b"]}', r"may be in \['id', 'paragraphs'\]"),
        ("a.parquet", as_parquet([{"id": "a", "body": None}]), r"may be in \['id', 'body'\]"),
        ("a.csv", "body\nhello\ntext\nmore", "a.csv:3: this may be the header"),
        ("a.csv", "你好世界\n我们去公园\n", "a.csv:1: this looks like data"),
        ("a.csv", ",0\n0,a b\n1,c d\n", "a.csv:1: this looks like data"),
        ("a.csv", 'n,text,m\n1,"a,1\n2,b,2\n3,c,3\n4,d"\n', "a.csv:2: a quote opens here"),
        ("a.txt.gz", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json:3: not JSON"),
        ("a.json", '[\n{"text": "a"},\n', "ends inside its array"),
        ("a.csv", "1,what a film\n0,so dull\n", "a.csv:1: this looks like data"),
        ("a.csv", "what a film\nso dull\n", "a.csv:1: this looks like data"),
        ("a.csv", "kind,body\nimage,a\ntext,b\n", "a.csv:3: this may be the header"),
        ("a.csv", 'n,text\n1,"a\n2,b\n3,c\n', "a.csv:2: a quote opens here"),
        ("a.tsv", 'text\n"a\nb"\n', "a.tsv:2: a quote here may"),
        *(("a.txt", FILES[n], "data.format=jsonl") for n in ("jsonl", "json", "indented.json")),
        ("a.txt", b"\n# A dump\n" + FILES["jsonl"], "data.format=jsonl"),
        ("a.txt", "{'text': 'a'}\n{'text': 'b'}", "data.format=jsonl"),
        *(("a.txt", FILES[name], f"data.format={name}") for name in ("csv", "tsv")),
        ("a.jsonl", '{"text": "a"}\n{"text": 1}\n{"text": 2}', "most of this file"),
        ("a.txt", b"PK\x03\x04", "zip archive"),
        ("a.parquet", FILES["parquet"][:-9], "cannot be read as parquet"),
        *((f"a.txt.{n}", pack(b"abc\n" * 99)[:-5], "cut short") for n, pack in PACKERS.items()),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_what_is_ambiguous_or_broken_cannot_even_be_skipped(workspace, name, content, message):
    with pytest.raises(InputError, match=message):
        read_back(workspace.write(name, content), bad_records="skip")


def test_a_misspelt_field_gets_a_suggestion(workspace):
    with pytest.raises(InputError, match="Did you mean 'url'"):
        read_back(workspace.write("a.parquet", FILES["parquet"]), text_field="urls")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "indented.json", "csv", "parquet"])
def test_a_record_over_the_limit_is_refused(workspace, monkeypatch, suffix):
    monkeypatch.setattr(input_file, "MAX_RECORD_CHARACTERS", 100_000)
    fits, too_long = (saved_as([{"text": "a " * n}])[suffix] for n in (49_000, 70_000))
    assert len(read_back(workspace.write(f"a.{suffix}", fits))[0][0][0]) == 98_000
    with pytest.raises(InputError, match="100,000 characters at most"):
        read_back(workspace.write(f"a.{suffix}", too_long))


def test_large_records_of_parquet_are_read_a_few_at_a_time(workspace):
    text, path = "ab " * 1_000_000, workspace.root / "a.parquet"
    column = pyarrow.DictionaryArray.from_arrays([0] * 200, [text])
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), path, **options)
    before = pyarrow.total_allocated_bytes()
    for record in islice(read_records(input_file.Reader(as_input_file(path))), 12):
        assert record.fields == {"text": text}
        assert pyarrow.total_allocated_bytes() - before < 50_000_000


def test_arrow_can_be_named_as_the_format(workspace):
    table = pyarrow.table({"text": ["a", "b"]})
    with pyarrow.ipc.new_file(path := workspace.root / "a.feather", table.schema) as file:
        file.write_table(table)
    assert read_back(path, format="arrow")[0] == [["a"], ["b"]]


def test_pairs_in_every_format_and_under_any_names(workspace):
    expected = [["a", "b", "c", "d, e"], ["f", "g"]]
    rows = [{"Anchor": a, "positive": p, "negatives": rest} for a, p, *rest in expected]
    for suffix, content in saved_as(rows).items():
        path = workspace.write(f"a.{suffix}.gz", PACKERS["gz"](content))
        assert read_back(path, is_pairs=True)[0] == expected, suffix
    path = workspace.write("b.csv", as_table([{"wrong": "c", "answer": "b", "query": "a"}], ";"))
    fields = ["query", "answer", "wrong"]
    assert read_back(path, is_pairs=True, text_field=fields)[0] == [["a", "b", "c"]]
    path = workspace.write("numpy.csv", "anchor,positive,negatives\na,b,['c' 'd']")
    assert read_back(path, is_pairs=True)[0] == [["a", "b", "c", "d"]]
    path = workspace.write("c.jsonl", json.dumps(rows[1]) + '\n{"anchor": "a"}')
    assert read_back(path, True, bad_records="skip") == ([["f", "g"]], {"bad_records": 1})
