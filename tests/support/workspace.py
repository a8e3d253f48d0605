"""A folder with a made-up corpus, its vocabulary and a tiny model's config."""

import contextlib
import io
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pretrain.cli.main import main
from pretrain.config.loader import load_config, read_config
from pretrain.monitoring.metrics import TIMED_METRICS

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK = range(5)
WORDS = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
VOCABULARY = [*SPECIALS, *WORDS, "##s", "##n", "[", "]", "mask", "sep"]
ELECTRA = ["objective.name=rtd", "objective.generator_width=0.5", "model.config.embedding_size=8"]
OBJECTIVES = {"mlm": [], "rtd": ELECTRA}
CONTRASTIVE = ["objective={name: contrastive, temperature: 0.2}"]
SEGMENTS = "data={layout: documents, segments: 2, short_sequence_prob: 0.3}"
MODERNBERT = [
    "model={architecture: modernbert, config: null}",
    "model.config={hidden_size: 16, num_hidden_layers: 2, num_attention_heads: 2}",
    "model.config={local_attention: 8, initializer_range: 0.2}",
]
DROPOUT = ["model.config.hidden_dropout_prob=0.1", "model.config.attention_probs_dropout_prob=0.1"]

CONFIG = """\
output_dir: {root}/out
model:
  config:
    hidden_size: 16
    num_hidden_layers: 2
    num_attention_heads: 2
    intermediate_size: 24
    max_position_embeddings: 256
    initializer_range: 0.2
    hidden_dropout_prob: 0
    attention_probs_dropout_prob: 0
tokenizer: {{source: {root}/vocab.txt}}
data:
  train: {root}/train.txt
  cache_dir: {root}/cache
  max_length: 48
  layout: lines
  eval_copies: keep
  max_unknown_share: 1
optimizer: {{name: sgd, lr: 0.1}}
schedule: {{name: constant, warmup_steps: 0}}
train: {{steps: 2, batch_size: 11}}
execution:
  micro_batch_size: 3
  precision: fp32
  threads: 1
  log_every: 1
  device: cpu
  keep_best: null
"""


def made_up_lines(count, seed):
    """Distinct lines of very unequal length."""
    rng = random.Random(seed)
    lines = {}
    while len(lines) < count:
        length = rng.choice([1, 2, 5, 9, 20, 33])
        words = (rng.choice(WORDS) + rng.choice(["", "", "", "", "s"]) for _ in range(length))
        lines[" ".join(words)] = None
    return list(lines)


@dataclass
class Workspace:
    root: Path

    @classmethod
    def create(cls, root):
        workspace = cls(root)
        workspace.write("vocab.txt", "\n".join(VOCABULARY) + "\n")
        workspace.write("train.txt", "\n".join(made_up_lines(40, seed=1)) + "\n")
        workspace.write("eval.txt", "\n".join(made_up_lines(11, seed=2)) + "\n")
        lines = made_up_lines(90, seed=3)
        workspace.write(
            "documents.txt", "".join(f"{t}\n" + "\n" * (n % 4 == 3) for n, t in enumerate(lines))
        )
        records = [
            {
                "anchor": lines[n],
                "positive": lines[n + 1],
                "negatives": lines[n + 2 : n + 2 + n % 3],
            }
            for n in range(0, 85, 5)
        ]
        workspace.write("pairs.jsonl", "".join(json.dumps(record) + "\n" for record in records))
        rng = random.Random(4)
        bases = ("".join(rng.choices("ACGTacgt", k=rng.randrange(5, 90))) for _ in range(20))
        workspace.write("genome.fasta", "".join(f">contig\n{b[:60]}\n{b[60:]}\n" for b in bases))
        workspace.write("run.yaml", CONFIG.format(root=root))
        return workspace

    @property
    def config_file(self):
        return str(self.root / "run.yaml")

    @property
    def with_eval(self):
        return f"data.eval={self.root}/eval.txt"

    def data(self, name):
        return f"data={{train: {self.root / name}, eval: {self.root / name}}}"

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def config(self, *overrides):
        return load_config(self.config_file, overrides)

    def source(self, *overrides):
        return read_config(self.config_file, overrides)

    def arguments(self, command, name, *overrides):
        return [command, self.config_file, f"output_dir={self.root / name}", *overrides]

    def run(self, command, *overrides, name="out"):
        return run_command(*self.arguments(command, name, *overrides))

    def train(self, name, *overrides):
        result = self.run("train", *overrides, name=name)
        assert result.status == 0, result.stderr
        return self.root / name


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str


def run_command(*arguments):
    """The command line, in this process, which spares an import of transformers."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    return Result(status, stdout.getvalue(), stderr.getvalue())


def assert_refused(result, *fragments):
    assert result.status == 2, result
    assert result.stderr.count("error: ") == 1
    for fragment in fragments:
        assert str(fragment) in result.stderr


def read_metrics(output_dir):
    """The rows of metrics.jsonl, without the figures that depend on the clock."""
    rows = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if k not in TIMED_METRICS} for row in rows]


def assert_logs_as_stored(output_dir, stored_dir):
    """Today's log has every value of a stored log, and may have metrics that were added since."""
    rows, stored = read_metrics(output_dir), read_metrics(stored_dir)
    for row, expected in zip(rows, stored, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def read_weights(folder):
    return {
        f"{path.parent.relative_to(folder)}/{name}": tensor.clone()
        for path in sorted(folder.rglob("model.safetensors"))
        for name, tensor in load_file(path).items()
    }
