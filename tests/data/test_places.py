"""`inspect` names the corpus, the file and the lines that each row came from.

Every line or record has a word of its own, so a row's words say where it must be from.
"""

import gzip
import json
import random
import re
import shutil

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from pretrain.data.examples.base import Examples
from pretrain.data.readers import input_file
from support.corpora import saved_as
from support.launching import TESTS
from support.workspace import CONTRASTIVE, SPECIALS, Workspace, run_command

WORDS = [f"w{number}x" for number in range(200)]
ALL_ROWS = ["--rows", 60, "train.batch_size=60", "data.max_length=16"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = Workspace.create(tmp_path_factory.mktemp("places"))
    workspace.write("vocab.txt", "\n".join([*SPECIALS, *WORDS]))
    return workspace


def lines_with(words, seed=0):
    """A line for each word, among blank lines and lines of a character that has no token."""
    rng = random.Random(seed)
    gaps = ["\n", "\n", "\n", "\n\n", "\n  \n\n", "\n\x07\n"]
    return "\n" + "".join(" ".join([w] * rng.choice([1, 3, 20])) + rng.choice(gaps) for w in words)


def first_lines(path, content):
    """Where each word first occurs in the file."""
    found = {}
    for number, line in enumerate(content.split("\n"), 1):
        for word in re.findall(r"w\d+x", line):
            found.setdefault(word, (str(path), number))
    return found


def inspected(workspace, *options):
    """For each row: its words, and the corpus, the file and the range of each `from` line."""
    result = workspace.run("inspect", *ALL_ROWS, *options)
    assert result.status == 0, result.stderr
    rows = []
    for row in result.stdout.split("\nrow ")[1:]:
        found = re.findall(r"(?m)^from (\S+): (.+?)(?::|, records? )(\d+)(?:-(\d+))?$", row)
        origins = [(key, name, int(first), int(last or first)) for key, name, first, last in found]
        # A masked word shows as [input|label].
        rows.append((set(re.findall(r"w\d+x(?!\|)", row)), origins))
    assert len(rows) > 3
    return rows


def assert_exact(rows, places):
    """The ranges cover the row's words and no other word, and begin and end at one of them."""
    for words, origins in rows:
        covered = {
            word
            for word, (file, line) in places.items()
            if any(name == file and first <= line <= last for _, name, first, last in origins)
        }
        assert covered == words
        ends = {(name, line) for _, name, *range_ in origins for line in range_}
        assert ends <= {places[word] for word in words}


@pytest.fixture(scope="module")
def mixed(workspace):
    """Two corpora of two files each, as the setting for them and the places of their words."""
    places = {}
    for number, name in enumerate(["a/1.txt", "a/2.txt", "b/1.txt", "b/2.txt.gz"]):
        content = lines_with(WORDS[12 * number : 12 * (number + 1)], number)
        saved = content.replace("\n", "\r\n").encode("utf-8-sig") if number else content.encode()
        path = workspace.write(name, gzip.compress(saved) if name.endswith("gz") else saved)
        places |= first_lines(path, content)
    return f"data.train={{a: {workspace.root}/a, b: {workspace.root}/b}}", places


@pytest.mark.parametrize(
    "options",
    [
        ["data.layout=lines"],
        ["data.layout=blocks"],
        ["data={layout: documents, short_sequence_prob: 0.5}"],
        ["data.layout=packed"],
        ["data={layout: documents, segments: 2}", "objective.sentence_task=nsp"],
        [*CONTRASTIVE, "objective.pairs=spans", "data.layout=documents"],
        [*CONTRASTIVE, "objective.pairs=dropout"],
        ["data={eval: 0.4, document: line}", "--eval"],
        ["data.layout=blocks", "phases=[{start_step: 2, data: {max_length: 9}}]", "--step", 2],
    ],
    ids=lambda options: " ".join(map(str, options)),
)
def test_every_layout_names_the_lines_of_its_rows(workspace, mixed, options):
    setting, places = mixed
    rows = inspected(workspace, setting, "train.batch_size=20", *options)
    assert_exact(rows, places)
    split = "eval" if "--eval" in options else "train"
    for key, name, *_ in (origin for _, origins in rows for origin in origins):
        assert key == f"data.{split}.{name.split('/')[-2]}"


RECORDS = [
    {"id": n, "text": f"{word}\n{word} {word}" if n % 3 else word}
    for n, word in enumerate(WORDS[:9])
]
RECORDS.insert(2, {"id": 99, "text": ""})


@pytest.mark.parametrize("suffix", saved_as(RECORDS))
def test_a_record_is_found_by_its_first_line_or_its_number(workspace, suffix):
    path = workspace.write(f"records.{suffix}", content := saved_as(RECORDS)[suffix])
    if suffix in ("json", "parquet"):
        places = {
            r["text"].split()[0]: (str(path), n) for n, r in enumerate(RECORDS, 1) if r["text"]
        }
    else:
        # In these two files, a record's brace and its id each have a line above its text.
        lines_above = 2 if suffix in ("indented.json", "stream.json") else 0
        lines = first_lines(path, content.decode())
        places = {word: (name, line - lines_above) for word, (name, line) in lines.items()}
    assert_exact(inspected(workspace, f"data.train={path}"), places)


def test_skipped_records_do_not_shift_the_lines_of_pairs(workspace):
    lines = [json.dumps({"anchor": f"{w} {w}", "positive": f"{w} {w}"}) for w in WORDS[:9]]
    lines[2:2] = ["{broken", "", json.dumps({"anchor": "\x07", "positive": "no token"})]
    path = workspace.write("pairs.jsonl", content := "\n".join(lines))
    rows = inspected(workspace, *CONTRASTIVE, f"data={{train: {path}, bad_records: skip}}")
    assert_exact(rows, first_lines(path, content))


def test_an_article_is_found_by_its_opening_tag(workspace):
    content = "".join(f'<doc id="1" title="{w}">\n{w}\n\n{w} {w}\n</doc>\n' for w in WORDS[:9])
    path = workspace.write("wiki_00", content)
    assert_exact(inspected(workspace, f"data.train={path}"), first_lines(path, content))


@pytest.mark.parametrize("options", [[], ["data.eval=0.5", "--eval"]])
def test_a_sequence_is_found_by_its_header(workspace, options):
    """Record n has n + 2 letters, in two lines."""
    path = workspace.write("a.fasta", "".join(f">x\nA{'C' * n}\nG\n" for n in range(13)))
    tokenizer = "tokenizer={train: {algorithm: character}}"
    result = workspace.run("inspect", *ALL_ROWS, f"data.train={path}", tokenizer, *options)
    assert result.status == 0, result.stderr
    found = re.findall(r"a\.fasta:(\d+)\n\[CLS\] (.*) \[SEP\]", result.stdout)
    assert len(found) > 3
    assert all(int(line) == 1 + 3 * (len(letters.split()) - 2) for line, letters in found)


@pytest.mark.parametrize("layout", ["lines", "documents"])
@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_text_that_keeps_its_line_breaks_has_its_lines(workspace, monkeypatch, layout, suffix):
    monkeypatch.setattr(input_file, "CHUNK_CHARACTERS", 40)
    vocabulary = {token: number for number, token in enumerate([*SPECIALS, "\n", " ", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\s"), "isolated")
    roles = {f"{token[1:-1].lower()}_token": token for token in SPECIALS}
    folder = workspace.root / "newlines"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    content = lines_with(WORDS[:20]).replace("\x07", "").lstrip()
    if suffix == "jsonl":
        parts = [f"{word} {word}\n\n  {word}" for word in WORDS[:20]]
        content = "".join(json.dumps({"text": part}) + "\n\n" for part in parts)
    path = workspace.write(f"code.{suffix}", content)
    data = f"data={{train: {path}, keep_newlines: true, layout: {layout}, document: file}}"
    rows = inspected(workspace, data, f"tokenizer.source={folder}", "data.max_length=64")
    assert_exact(rows, first_lines(path, content))


def test_a_prepared_folder_and_its_copy_know_the_places_without_the_text(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    content = lines_with(WORDS[:9])
    for name in ("one", "same"):  # These share a shard.
        workspace.write(f"raw/{name}.txt", content)
    assert workspace.run("prepare", "data.train=raw", "--out", "first").status == 0
    shutil.rmtree("raw")
    assert (
        workspace.run("prepare", "data={train: raw, prepared: first}", "--out", "copy").status == 0
    )
    rows = inspected(workspace, "data={train: raw, prepared: copy}")
    assert {origins[0][1] for _, origins in rows} == {"raw/one.txt", "raw/same.txt"}
    for row in rows:
        assert_exact([row], first_lines(row[1][0][1], content))


def test_a_prepared_folder_of_format_1_says_that_it_has_no_places(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/prepared-1", tmp_path / "copy"))
    shown = run_command("inspect", "run.yaml", "data.prepared=prepared").stdout
    assert re.search(r"from data\.train\.\w+: the file and the line are not known", shown)


def test_examples_that_cannot_be_traced_are_still_shown(workspace, monkeypatch):
    monkeypatch.setattr("pretrain.cli.data.TraceableExamples", type("Other", (Examples,), {}))
    path = workspace.write("plain.txt", lines_with(WORDS[:9]))
    assert "from an unknown place" in workspace.run("inspect", f"data.train={path}").stdout
