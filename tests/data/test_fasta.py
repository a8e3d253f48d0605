"""FASTA files, from their bytes to the rows of every layout."""

import bz2
import gzip
import lzma
import random
import shutil
import textwrap
import tracemalloc
from collections import Counter
from itertools import groupby

import numpy as np
import pytest

from pretrain.config.corpora import ReadingOptions
from pretrain.data.readers.discovery import corpora_of
from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import HoldOut, Reader
from pretrain.data.sampler.order import evaluation_draws
from pretrain.training.inputs import load_inputs
from support.published_tokenizers import ESM_TOKENS, save_esm
from support.workspace import SPECIALS, assert_refused, read_weights

CHARACTERS = "tokenizer.train.algorithm=character"
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


def random_sequences(lengths, letters=AMINO_ACIDS):
    rng = random.Random(0)
    return ["".join(rng.choices(letters, k=length)) for length in lengths]


def fasta(sequences, width=60, end=""):
    def wrapped(text):
        return "".join(f"{text[n : n + width]}\n" for n in range(0, len(text), width))

    return "".join(f">sp|P{n}| 5'->3' é\n{wrapped(s + end)}" for n, s in enumerate(sequences))


def documents(path, counts=None, hold_out=None, **options):
    reader = Reader(
        as_input_file(path, ReadingOptions(format="fasta", **options), hold_out=hold_out)
    )
    reader.counts = Counter() if counts is None else counts
    by_document = groupby(read_fragments(reader), lambda fragment: fragment.document_number)
    return ["".join(fragment.text for fragment in some) for _, some in by_document]


PROTEINS = random_sequences([130, 1, 60, 12, 45, 200])
PLAIN = fasta(PROTEINS)
FORMS = {
    "wrapped": PLAIN,
    "not wrapped": fasta(PROTEINS, 1000),
    "lower case": PLAIN.lower(),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "byte-order marks": PLAIN.replace(">sp", "\ufeff>sp"),
    "UTF-16": PLAIN.encode("utf-16"),
    "blank lines": "\n" + PLAIN.replace("\n", " \n\n"),
    "comments": "# made by >me\n" + PLAIN.replace("é\n", "é\n; a > note\n"),
    "final stars": fasta(PROTEINS, end="*"),
    "blocks of ten": "".join(f">a\n {' '.join(textwrap.wrap(s, 10))}\n" for s in PROTEINS),
    "joined without final newlines": "".join(fasta([s]).rstrip() for s in PROTEINS),
    "very long headers": PLAIN.replace("é", "ABC " * 10_000),
    "empty records": PLAIN.replace(">sp", ">empty\n>sp") + ">last",
    "gzip in blocks": gzip.compress(PLAIN[:100].encode()) + gzip.compress(PLAIN[100:].encode()),
    "bz2": bz2.compress(PLAIN.encode()),
    "xz": lzma.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sequences(workspace, form):
    assert documents(workspace.write("a.fa", FORMS[form])) == PROTEINS


def test_gaps_and_inner_stops_stay_and_what_is_dropped_is_counted(workspace):
    path, counts = workspace.write("a.fa", ">a\nMK-t.\nA*\nC*\n>b\n>c\nW\n"), Counter()
    assert documents(path, counts) == ["MK-T.A*C", "W"]
    assert +counts == {"stop_marks": 1, "empty_records": 1}


@pytest.mark.parametrize("width", [70, 10**7])
def test_a_chromosome_is_read_in_bounded_memory(workspace, width):
    path = workspace.write("a.fa", fasta(["ACGTN" * 600_000], width))
    reader = Reader(as_input_file(path, ReadingOptions(format="fasta")))
    next(read_fragments(reader))  # The first use imports the tables of the encodings.
    tracemalloc.start()
    try:
        sizes = [len(fragment.text) for fragment in read_fragments(reader)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes == [16_380] * 183 + [2460]
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("content", "line", "cause", "remedy"),
    [
        ("\nMy proteins\n>a\nMK\n", 2, "before the first '>' header", "put a header above it"),
        ("ACGT\nACGT\n", 1, "before the first '>' header", "data.format=text"),
        ("@read1\nACGT\n+\n>III\n", 1, "FASTQ", "seqtk seq -A"),
        ("@HD\tVN:1.6\n", 1, "SAM", "samtools fasta"),
        ("LOCUS       AB1\n", 1, "GenBank", "SeqIO.convert"),
        ("# STOCKHOLM 1.0\n", 1, "alignment", "SeqIO.convert"),
        (">P1;CRAB\nAlpha chain\nMDIT*\n", 1, "PIR", "SeqIO.convert"),
        (">a\nMK\nsp|P1\nMK\n", 3, "'|'", "start it with '>'"),
        (">a\nAC\n61 acgt\n", 3, "'6'", "Remove that"),
        (">a\nMKß\n", 2, "'ß'", "Remove that"),
        (gzip.compress(b">a\nMK\n")[:-6], 1, "cut short", "copy it again"),
    ],
)
def test_bad_input_is_refused_with_its_place(workspace, content, line, cause, remedy):
    path = workspace.write("a.fa", content)
    result = workspace.run("prepare", CHARACTERS, f"data.train={path}")
    assert_refused(result, f"{path}:{line}: ", cause, remedy)


def test_a_bad_record_can_be_skipped_but_fastq_cannot(workspace):
    content, counts = b"title\n>a\nMK\nM1\nMK\n>b \xff\nAC\n>c\nA\xffC\n>d\nW\n>e\nY", Counter()
    path = workspace.write("a.fa", content)
    assert documents(path, counts, bad_records="skip") == ["AC", "W", "Y"]
    assert +counts == {"bad_records": 3}
    reads = workspace.write("reads.txt", "@read1\nACGT\n+\n>III\n")
    result = workspace.run("prepare", f"data.train={reads}", "data.bad_records=skip")
    assert_refused(result, "FASTQ")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.FASTA", ">a\nmk\n", "fasta"),
        ("a.fna.gz", gzip.compress(b">a\nAC\n"), "fasta"),
        ("a.faa.bz2", bz2.compress(b">a\nMK\n"), "fasta"),
        ("a.txt", PLAIN, "fasta"),
        ("a.pep", ">a\r\nMK*\r\n" * 3, "fasta"),
        ("genome", "; note\n>a\n" + "acgt" * 5, "fasta"),
        ("family.afa", ">a\n--mk\n", "fasta"),
        ("family.aln", ">a\n--MKTAY---IAKQR..QISFVKSHFSRQ\n", "fasta"),
        ("family.txt", ">a\n--MKtay---IAK\n>b\n-------MKTAYI\n", "fasta"),
        ("rule.md", "> A quotation\n" + "-" * 60, "text"),
        ("mail.txt", "> Shall we?\nYes\n", "text"),
        ("notes.md", "# Title\n> A quotation\n\n" + "-" * 60, "text"),
        ("persian.fa", "این یک جمله است.\n", "text"),
    ],
)
def test_fasta_is_recognized_by_its_suffix_or_its_start(workspace, name, content, expected):
    data = workspace.config(f"data.train={workspace.write(name, content)}").data
    assert corpora_of(data, "train")[""].recognized_files()[0].format == expected


def test_indexes_and_notes_beside_fasta_are_left_out_and_other_text_is_refused(workspace):
    for name in ("a.fa.fai", "a.dict", "README.md"):
        workspace.write(f"genome/{name}", "chr1\t1000\n")
    folder = workspace.write("genome/a.fa", PLAIN).parent
    result = workspace.run("prepare", CHARACTERS, f"data.train={folder}")
    assert "1 file, 6 documents, 6 lines, 448 tokens" in result.stdout
    workspace.write("genome/genes.gff", "chr1\tgene\n")
    assert_refused(workspace.run("prepare", CHARACTERS, f"data.train={folder}"), "genes.gff")


def texts_of_rows(workspace, *options, split="train"):
    inputs = load_inputs(workspace.config(*options))
    examples = inputs.examples(split)
    rows = examples.rows(evaluation_draws(0, len(examples), None))
    real = (ids[mask == 1] for ids, mask in zip(rows.input_ids, rows.attention_mask, strict=True))
    return [
        "".join(inputs.tokenizer.transformers.convert_ids_to_tokens(ids.tolist())) for ids in real
    ]


@pytest.mark.parametrize("layout", ["lines", "documents", "packed", "blocks"])
def test_every_layout_has_the_sequences_between_esms_special_tokens(workspace, layout):
    save_esm(workspace.root / "esm")
    path = workspace.write("a.faa", fasta(PROTEINS, 7, "*").lower())
    options = [f"tokenizer.source={workspace.root}/esm", "data.max_length=256"]
    rows = texts_of_rows(workspace, *options, f"data.train={path}", f"data.layout={layout}")
    if layout == "blocks":
        joined = "".join(row.removeprefix("<cls>").removesuffix("<eos>") for row in rows)
        assert joined == "<eos>".join(PROTEINS)
    else:
        found = "".join(rows).replace("<eos>", "<eos> ").split()
        assert sorted(found) == sorted(f"<cls>{protein}<eos>" for protein in PROTEINS)
        assert len(rows) == (2 if layout == "packed" else 6)


def test_a_vocabulary_of_letters_as_words_gives_a_token_for_each_residue(workspace):
    vocabulary = workspace.write("letters.txt", "\n".join([*SPECIALS, *AMINO_ACIDS]))
    path = workspace.write("a.faa", fasta(PROTEINS))
    options = [f"tokenizer.source={vocabulary}", "data.max_length=256", f"data.train={path}"]
    assert texts_of_rows(workspace, *options) == [f"[CLS]{protein}[SEP]" for protein in PROTEINS]


def test_random_replacements_are_letters_of_esm(workspace):
    save_esm(workspace.root / "esm")
    path = workspace.write("a.faa", fasta(random_sequences([46] * 200)))
    options = [f"tokenizer.source={workspace.root}/esm", f"data.train={path}"]
    options += ["objective.mask_prob=0.9", "train.batch_size=200"]
    assert workspace.run("inspect", *options, "--save", workspace.root / "b.npz").status == 0
    batch = np.load(workspace.root / "b.npz")
    inputs = {ESM_TOKENS[id_] for id_ in batch["input_ids"][batch["labels"] >= 0]}
    assert inputs == {"<mask>", *AMINO_ACIDS, *"XBUZO.-"}


@pytest.mark.parametrize("masking", ["word", "span"])
def test_each_letter_of_a_short_sequence_counts_as_a_word(workspace, masking):
    path = workspace.write("a.faa", fasta(random_sequences([20] * 100)))
    options = [CHARACTERS, f"data.train={path}", f"objective.masking={masking}"]
    options += ["objective.mask_prob=0.2", "train.batch_size=100"]
    assert workspace.run("inspect", *options, "--save", workspace.root / "b.npz").status == 0
    chosen = np.load(workspace.root / "b.npz")["labels"] >= 0
    assert (chosen.sum(axis=1) == 4).all()
    # Of 4 letters that are chosen singly among 20, 0.6 have a chosen one to their left.
    neighbours = (chosen[:, 1:] & chosen[:, :-1]).sum(axis=1).mean()
    assert neighbours > 1.5 if masking == "span" else neighbours < 1


def test_a_held_out_fraction_takes_whole_proteins_in_any_form(workspace):
    proteins = random_sequences([30] * 200)
    path = workspace.write("a.faa", fasta(proteins) + fasta(proteins, 7, "*").lower())
    train, held_out = (documents(path, hold_out=HoldOut(0.2, side)) for side in (False, True))
    assert sorted(train + held_out) == sorted(proteins * 2)
    assert not set(train) & set(held_out)
    assert 40 < len(held_out) < 120


def test_a_held_out_fraction_takes_stretches_of_a_chromosome(workspace):
    [chromosome] = random_sequences([500_000], "ACGT")
    path = workspace.write("a.fna", fasta([chromosome]))
    train, held_out = (documents(path, hold_out=HoldOut(0.3, side)) for side in (False, True))
    parts = sorted(train + held_out, key=chromosome.index)
    assert "".join(parts) == chromosome
    assert parts[::2] in (train, held_out)  # Neighbours in the same split stay one document.
    assert 50_000 < sum(map(len, held_out)) < 250_000


def test_a_prepared_folder_and_a_resume_train_the_same_weights(workspace):
    path = workspace.write("a.fna.gz", gzip.compress(fasta(random_sequences([90] * 30)).encode()))
    options = [CHARACTERS, f"data={{train: {path}, eval: 0.3}}", "train.steps=3"]
    expected = read_weights(workspace.train("direct", *options) / "export")
    assert workspace.run("prepare", *options, "--out", workspace.root / "ready").status == 0
    path.unlink()
    shutil.rmtree(workspace.root / "cache")
    options.append(f"data.prepared={workspace.root}/ready")
    workspace.train("out", *options, "train.steps=1")
    found = read_weights(workspace.train("out", *options) / "export")
    assert all(found[name].equal(tensor) for name, tensor in expected.items())
