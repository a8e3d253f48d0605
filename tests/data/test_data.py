import os
import random
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from pretrain.data.examples.base import Draws, with_scheduled
from pretrain.data.readers import input_file
from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import Reader
from pretrain.data.sampler.order import shuffle, training_draws
from pretrain.data.store import writer
from pretrain.randomness import derive, stream
from pretrain.training.inputs import load_inputs
from support.corpora import lines_and_document_ends
from support.workspace import CLS, MASK, SEP, VOCABULARY, WORDS, assert_refused

CLEAN = "ba bes\nbi\n\nbo bu da\n"


def ids(words):
    return [VOCABULARY.index(word) for word in words.split()]


def prepare(workspace, content, *overrides):
    path = workspace.write("corpus.txt", content)
    return load_inputs(workspace.config(f"data.train={path}", *overrides)).examples("train")


def all_rows(examples):
    indices = np.arange(len(examples))
    rows = examples.rows(Draws(indices, indices.astype(np.uint64)))
    return [r[m == 1].tolist() for r, m in zip(rows.input_ids, rows.attention_mask, strict=True)]


def test_shard_keeps_lines_documents_and_word_starts(workspace):
    (shard,) = prepare(workspace, CLEAN).corpus.shards
    assert shard.tokens(0, shard.length).tolist() == ids("ba be ##s bi [SEP] bo bu da [SEP]")
    assert shard.word_starts(1, 9).tolist() == [1, 0, 1, 1, 1, 1, 1, 1]
    assert lines_and_document_ends(shard) == ([[0, 3], [3, 4], [5, 8]], [2, 3])


def test_blocks_are_full_and_separate_documents_and_files(workspace):
    workspace.write("folder/a.txt", CLEAN)
    workspace.write("folder/b.txt", "")
    workspace.write("folder/sub/c.txt", "de di do du fa")
    workspace.write("folder/.hidden", b"\xff")
    options = [f"data.train={workspace.root}/folder", "data.layout=blocks", "data.max_length=8"]
    assert all_rows(load_inputs(workspace.config(*options)).examples("train")) == [
        ids("[CLS] ba be ##s bi [SEP] bo [SEP]"),
        ids("[CLS] bu da [SEP] de di do [SEP]"),
        ids("[CLS] du fa [SEP]"),
    ]


def test_rows_get_the_scheduled_values_of_their_step(workspace):
    rows = prepare(workspace, CLEAN).rows(training_draws(0, 1, 2, 3))
    scheduled = with_scheduled(rows, {"mask_prob": 0.3, "share": 0.1})
    assert (rows.mask_prob, scheduled.mask_prob, scheduled.scheduled["share"]) == (None, 0.3, 0.1)
    assert with_scheduled("custom rows", {"share": 0.1}) == "custom rows"


def test_long_line_is_split_and_counted(workspace):
    examples = prepare(workspace, "ba\nbe bi bo bu da de di\ndo du fa\n", "data.max_length=5")
    texts = ["ba", "be bi bo", "bu da de", "di", "do du fa"]
    assert all_rows(examples) == [[CLS, *ids(words), SEP] for words in texts]
    assert examples.layout.split_line_count == 1


@pytest.mark.parametrize("seed", range(4))
def test_no_token_is_lost_at_any_buffer_boundary(workspace, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(input_file, "CHUNK_CHARACTERS", rng.randint(5, 20))
    monkeypatch.setattr(writer, "BATCH_CHARACTERS", rng.randint(40, 300))
    lines = [
        [rng.choice(WORDS) + rng.choice(["", "s"]) for _ in range(rng.randint(1, 25))]
        for _ in range(60)
    ]
    for number in range(3):
        content = "".join(" ".join(line) + rng.choice(["\n", "\n\n"]) for line in lines[number::3])
        workspace.write(f"parts/{number}.txt", content)
    words = [word for number in range(3) for line in lines[number::3] for word in line]
    expected = ids(" ".join(word[:2] + " ##s" * len(word[2:]) for word in words))
    for layout in ("blocks", "lines"):
        options = [f"data.train={workspace.root}/parts/*.txt", f"data.layout={layout}"]
        config = workspace.config(*options, f"data.max_length={rng.randint(4, 12)}")
        examples = load_inputs(config).examples("train")
        assert [t for row in all_rows(examples) for t in row if t not in (CLS, SEP)] == expected
    span = examples.corpus.read(3, examples.corpus.length)
    assert np.array_equal(span.word_starts, span.tokens != ids("##s"))
    assert examples.corpus.counts["lines"] == 60


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip("\n"),
        "\n\n" + CLEAN.replace("\n\n", "\n \t\n\n") + "\n\n",
        "\ufeffba bes\n\ufeffbi\n\ufeff\nbo bu da\n",
        CLEAN.replace("bo bu da", "bo\u2028bu \x0cda"),
        CLEAN.encode("utf-16"),
    ],
    ids=["crlf", "cr", "no final newline", "blanks", "joined with cat", "not line ends", "utf-16"],
)
def test_file_as_people_save_it_gives_the_same_corpus(workspace, content):
    assert prepare(workspace, content).corpus.digest == prepare(workspace, CLEAN).corpus.digest


@pytest.mark.parametrize(
    ("name", "content", "fragment"),
    [
        ("a.txt", b"ba\n" * 6 + b"caf\xe9\n", "a.txt:7: byte 0xe9 is not UTF-8"),
        ("a.txt", b"ba\r" * 6 + b"ba " * 9000 + b"\xe9", "a.txt:7: byte 0xe9"),
        ("a.txt", "ba".encode("utf-16-le"), "a.txt:1: a NUL byte"),
        ("a.txt", " \n\n", "hold no text"),
        ("wiki_00", '{"text": "ba"}\n', "looks like JSON"),
    ],
    ids=["latin-1", "deep in a line", "binary", "empty", "structured"],
)
def test_unreadable_text_is_refused_and_leaves_no_shard(workspace, name, content, fragment):
    override = f"data.train={workspace.write(name, content)}"
    for _ in range(2):
        assert_refused(workspace.run("prepare", override), fragment)


def test_special_tokens_in_the_corpus_stay_text(workspace):
    (row,) = all_rows(prepare(workspace, "ba [MASK] [SEP]\n"))
    assert row == ids("[CLS] ba [ mask ] [ sep ] [SEP]")
    assert MASK not in row


def test_20_megabyte_line_is_read_in_bounded_memory(workspace):
    path = workspace.write("long.txt", "bas bo " * 2_900_000 + "x" * 1_000_000)
    reader = Reader(as_input_file(path))
    tracemalloc.start()
    length = sum(len(fragment.text) for fragment in read_fragments(reader))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == path.stat().st_size
    assert peak_bytes < 1_000_000
    assert 55 <= reader.counts["cuts_inside_words"] <= 62


def test_prepare_reports_what_it_kept_split_and_skipped(workspace):
    path = workspace.write("a.txt", "\ufeffba be bi bo\n\n\x07\nzzz\n")
    result = workspace.run("prepare", f"data.train={path}", "data.max_length=5")
    assert (
        "data.train: 3 examples from 1 file, 2 documents, 2 lines, 5 tokens; "
        "blank lines skipped: 1; "
        "lines without tokens skipped: 1; byte-order marks removed: 1; unknown tokens: 1; "
        "long lines split: 1"
    ) in result.stdout


def test_only_new_or_changed_files_are_tokenized(workspace):
    def tokenized(*more):
        result = workspace.run("prepare", f"data.train={workspace.root}/parts", *more)
        return [name for name in ("a.txt", "b.txt") if f"parts/{name}" in result.stdout]

    first = workspace.write("parts/a.txt", "ba be\n")
    assert tokenized() == ["a.txt"]
    assert tokenized("data.max_length=9", "data.layout=blocks") == []
    workspace.write("parts/b.txt", "bi\n")
    assert tokenized() == ["b.txt"]
    status = first.stat()
    first.write_text("bo bu\n")
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tokenized() == ["a.txt"]
    assert tokenized("tokenizer.lowercase=false") == ["a.txt", "b.txt"]


def test_truncated_shard_is_named_and_built_again(workspace):
    (shard,) = prepare(workspace, CLEAN).corpus.shards
    os.truncate(shard.folder / "tokens.bin", 4)
    result = workspace.run("prepare", f"data.train={workspace.root}/corpus.txt")
    assert f"{shard.folder}/tokens.bin is truncated" in result.stderr
    assert all_rows(prepare(workspace, CLEAN))[-1] == ids("[CLS] bo bu da [SEP]")


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_each_epoch_takes_every_example_once_across_step_boundaries(size):
    batch_size = 7 if size < 100 else 333
    steps = range(1, 3 * size // batch_size + 2)
    drawn = np.concatenate([training_draws(0, s, batch_size, size).indices for s in steps])
    epochs = drawn[: 3 * size].reshape(3, size)
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size < 16 or len({tuple(epoch) for epoch in epochs}) == 3


def test_shuffle_sends_an_example_anywhere_equally_often():
    keys = derive(stream(0, "test"), np.arange(20_000))
    places = shuffle(np.full(len(keys), 3), 50, keys)
    assert stats.chisquare(np.bincount(places, minlength=50)).pvalue > 0.001


def test_draws_of_a_trillion_examples_need_no_table():
    indices = training_draws(0, 10**9, 64, 10**12).indices
    assert len(set(indices)) == 64
    assert 0 <= indices.min() < 10**11 < indices.max() < 10**12
