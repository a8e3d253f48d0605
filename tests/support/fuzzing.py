"""Mutated corpora and prepared folders, each of which must load or get a message with its place.

For a longer run than the tests', under a memory cap:

    PYTHONPATH=tests python -m support.fuzzing SECONDS [FIRST_SEED]
"""

import io
import itertools
import json
import logging
import os
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.ipc

from pretrain.config.corpora import ReadingOptions
from pretrain.config.loader import load_config
from pretrain.data.examples.base import Draws
from pretrain.data.readers.discovery import corpora_of
from pretrain.data.readers.documents import read_fragments
from pretrain.data.readers.formats import as_input_file
from pretrain.data.readers.input_file import Reader
from pretrain.data.readers.pair_layouts import holds_pairs
from pretrain.errors import InputError
from pretrain.training.inputs import load_inputs
from support.corpora import PACKERS, as_parquet, saved_as
from support.damage import edit_header, expected_checksums, files_under, forge_manifest
from support.launching import TESTS
from support.workspace import CONTRASTIVE, SEGMENTS, Workspace

FRAGMENTS = [
    *(bytes([byte]) for byte in b"\"',;\t|\r\n\0\\{}[]:<> -.9\xff\xfe\x80\xe9"),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\\ud800", b"\\u0000", b"null", b"NaN", b"1e999", b"{}"),
    *(b"[]", b'sep="\n', b"sep=\\\n", b"sep= \n", b"text", b"</doc>", b"\\N{", b"\xff" * 8),
    *(b"[" * 2000, b"9" * 5000, b'{"a":' * 500, b"\xe2\x80\xa8", b"\x1f\x8b", b"---\n"),
]
VALUES = [
    None,
    True,
    -1,
    0,
    1,
    16,
    2**40,
    2**70,
    0.5,
    "",
    "..",
    "/x",
    "\ud800",
    "a" * 300,
    [],
    {},
    [[]],
    {"a": 1},
]
OPTIONS = {
    "bad_records": ["skip"],
    "document": ["blank_line", "line", "record", "file"],
    "encoding": ["cp1252", "utf-16", "utf-16-be", "utf-32", "shift_jis", "utf-7", "iso2022_jp"],
    "keep_newlines": [True],
    "text_field": ["text", "meta.title", ["anchor", "positive", "negatives"]],
    "format": ["text", "json", "jsonl", "csv", "tsv", "parquet", "wikiextractor"],
}


def mutate(rng, content):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.choice([0, *(rng.randint(0, len(content)) for _ in range(6))])
        end = at + rng.choice([0, 1, 1, 4, 8, 40, len(content)])
        other = rng.randint(0, len(content))
        fillers = [b"", rng.randbytes(min(end - at, 8)), content[other : other + 30]]
        content = content[:at] + rng.choice(fillers + rng.sample(FRAGMENTS, 4)) + content[end:]
    return content


def mutate_fields(rng, fields):
    while True:
        key = rng.choice(list(fields) if isinstance(fields, dict) else range(len(fields)))
        if not (isinstance(fields[key], (dict, list)) and fields[key] and rng.random() < 0.8):
            break
        fields = fields[key]
    if rng.random() < 0.2:
        del fields[key]
    else:
        fields[key] = json.loads(json.dumps(rng.choice(VALUES)))


def corpus_samples():
    rows = [
        {"text": text, "meta": {"title": "t"}, "anchor": "a", "positive": "b", "negatives": ["c"]}
        for text in ('Grüße, "du"\n\n  zwei', "字 😀", "a;b\tc")
    ]
    table, stream = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with pyarrow.ipc.new_stream(stream, table.schema) as writer:
        writer.write(table)
    return saved_as(rows) | {
        "txt": "Grüße\n  zwei\n\ndrei\n".encode(),
        "wiki": b'<doc id="1" url="u" title="T">\nT\n\na b\n</doc>\n' * 2,
        "binary.parquet": as_parquet([{"text": b"a b"}, {"text": None}]),
        "arrow": stream.getvalue(),
        "dataset": b'{"_data_files": [{"filename": "a.txt"}]}',
        "card": b"---\nconfigs:\n- data_files:\n  - {split: test, path: [a*]}\n---\n",
    }


def outcome_of(load, place):
    try:
        load()
    except InputError as error:
        if str(place) in str(error) or str(error).startswith("data."):
            return "refused"
        raise
    return "loaded"


class CorpusFuzzer:
    def __init__(self, workspace):
        self.workspace, self.samples = workspace, corpus_samples()
        self.data = workspace.config(f"data.train={workspace.write('set/a.txt', 'a').parent}").data

    def __call__(self, seed):
        rng = random.Random(seed)
        suffix, content = rng.choice(list(self.samples.items()))
        if suffix in ("dataset", "card"):
            return self._list_folder(suffix, mutate(rng, content))
        content = mutate(rng, content)
        if rng.random() < 0.1:
            content = content.decode(errors="replace").encode(rng.choice(["utf-16", "utf-32-be"]))
        if rng.random() < 0.15:
            content = rng.choice(list(PACKERS.values()))(content)
            content = rng.choice([content, mutate(rng, content)])
        options = {"format": "wikiextractor"} if suffix == "wiki" else {}
        options |= {
            key: rng.choice(values) for key, values in OPTIONS.items() if rng.random() < 0.2
        }
        path = self.workspace.write(f"a.{suffix}", content)
        is_pairs = options.get("format", suffix) not in ("text", "txt") and rng.random() < 0.25
        file = as_input_file(
            path, ReadingOptions(**options), is_pairs=is_pairs, joins_lines=rng.random() < 0.5
        )

        def load():
            holds_pairs(file)
            for fragment in read_fragments(Reader(file, is_quiet=True)):
                assert (
                    fragment.text.encode()
                )  # The tokenizer needs text without half a surrogate pair.

        return outcome_of(load, path)

    def _list_folder(self, kind, content):
        files = {"README.md": content}
        if kind == "dataset":
            files = {"state.json": content, "dataset_info.json": b"{}"}
        paths = [self.workspace.write(f"set/{name}", each) for name, each in files.items()]
        corpus = corpora_of(self.data, "train")[""]
        try:
            return outcome_of(lambda: (corpus.input_files(), corpus.report_contents()), "set")
        finally:
            for path in paths:
                path.unlink()


class PreparedFolderFuzzer:
    """Most mutations get matching checksums, since the others never get past those."""

    def __init__(self, workspace):
        root, self.workspace, self.cases = workspace.root, workspace, []
        nsp = [SEGMENTS, "objective.sentence_task=nsp", workspace.data("documents.txt")]
        for number, options in enumerate([[], nsp, [*CONTRASTIVE, workspace.data("pairs.jsonl")]]):
            assert workspace.run("prepare", *options, "--out", root / str(number)).status == 0
            self.cases.append((root / str(number), workspace.config_file, options))
        old = TESTS / "fixtures/prepared-1"
        self.cases.append((old / "prepared", str(old / "run.yaml"), []))

    def __call__(self, seed):
        rng, folder = random.Random(seed), self.workspace.root / "mutated"
        original, config_file, options = rng.choice(self.cases)
        shutil.rmtree(folder, ignore_errors=True)
        files = files_under(shutil.copytree(original, folder))
        path = rng.choice(files + [folder / "prepared.json"] * 4)
        self._mutate(rng, folder, path, can_forge=config_file == self.workspace.config_file)
        more = [f"data.prepared={folder}", f"data.max_length={rng.choice([16, 48])}"]
        config = load_config(config_file, [*options, *more, f"data.cache_dir={folder}-cache"])

        def load():
            examples = load_inputs(config).examples("train")
            indices = np.arange(len(examples))
            draws = Draws(indices, indices.astype(np.uint64))
            examples.estimate_lengths(draws)
            examples.rows(draws)

        return outcome_of(load, folder)

    @staticmethod
    def _mutate(rng, folder, path, can_forge):
        content = path.read_bytes()
        if rng.random() < 0.2 or not content:
            path.write_bytes(mutate(rng, content))
        elif path.suffix == ".bin":
            number = rng.choice([-1, 0, 1, 2**62, -(2**63), rng.randrange(2000)])
            at = rng.randrange(len(content)) // 8 * 8
            changed = content[:at] + struct.pack("<q", number) + content[at + 8 :]
            path.write_bytes(changed[: len(content)])
            if can_forge:
                header = next(path.parent.glob("*.json"))
                path.with_name("checksums.bin").write_bytes(expected_checksums(header))
        elif "checksum" in (fields := json.loads(content)):
            edit_header(path, lambda fields: mutate_fields(rng, fields))
        else:
            mutate_fields(rng, fields)
            path.write_text(json.dumps(fields))
        if can_forge and path.name != "prepared.json":
            forge_manifest(folder)


def main(seconds, first_seed=0):
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    for kind in (CorpusFuzzer, PreparedFolderFuzzer):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            fuzz, outcomes = kind(Workspace.create(Path(folder))), Counter()
            logging.disable()
            deadline = time.monotonic() + seconds / 2
            for seed in itertools.takewhile(
                lambda _, end=deadline: time.monotonic() < end, itertools.count(first_seed)
            ):
                try:
                    outcomes[fuzz(seed)] += 1
                except KeyboardInterrupt:
                    raise
                except BaseException as error:  # A panic in a Rust library is no `Exception`.
                    frames = traceback.extract_tb(error.__traceback__)
                    ours = [frame for frame in frames if "/pretrain/" in frame.filename] or frames
                    place = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}"
                    outcomes[place] += 1
                    if outcomes[place] == 1:
                        print(f"seed {seed}: {place}: {error!r:.300}", flush=True)
            print(kind.__name__, dict(outcomes), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
