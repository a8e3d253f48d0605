import subprocess
import sys
from pathlib import Path

import pytest

from pretrain.config.loader import load_config, shipped_configs
from pretrain.config.reference import render_reference
from support.workspace import assert_refused, run_command

BASE = "output_dir: out\ntokenizer: {source: vocab.txt}\ndata: {train: train.txt}\n"


@pytest.fixture
def write(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    return lambda text, name="a.yaml": workspace.write(name, text).relative_to(workspace.root)


@pytest.mark.parametrize(("text", "value"), [("5e-4", 0.0005), ("1.0e6", 1e6), ("0.00001", 1e-5)])
def test_numbers_are_numbers_in_files_and_overrides(write, text, value):
    assert load_config(write(BASE + f"optimizer: {{lr: {text}}}")).optimizer.lr == value
    assert load_config(write(BASE), [f"optimizer.lr={text}"]).optimizer.lr == value
    fields = load_config(write(BASE), [f"model.config.layer_norm_eps={text}"]).model.config
    assert fields == {"layer_norm_eps": value}


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1.0e6", "01000000"])
def test_counts_accept_exponents_and_underscores(write, text):
    steps = load_config(write(BASE + f"train: {{steps: {text}}}")).train.steps
    assert (steps, type(steps)) == (1_000_000, int)


@pytest.mark.parametrize("name", ["no", "1.10", "2026-01-02", "a b", "*x"])
def test_text_stays_text(write, name):
    assert load_config(write(BASE), [f"output_dir={name}"]).output_dir == str(Path.cwd() / name)


def test_text_copied_from_a_web_page_reads_the_same(write):
    text = BASE + "optimizer:\n  lr: 0.1\n  betas:\n  - 0.5\n  - 0.6\n"
    copied = text.replace("\n  ", "\n\xa0\xa0").replace("lr: ", "lr:\xa0").replace("- ", "-\xa0")
    assert load_config(write(copied, "b.yaml")) == load_config(write(text))
    assert_refused(run_command("train", write(f"```yaml\n{text}```")), "a.yaml:1", "backticks")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_reads_the_same(write, encoding):
    saved = BASE.replace("\n", "\r\n").encode(encoding)
    assert load_config(write(saved, "b.yaml")) == load_config(write(BASE))


@pytest.mark.parametrize(
    ("text", "line", "fragments"),
    [
        ("optimizer:\n  learning_rate: 1", 5, ["'optimizer.learning_rate'", "'optimizer.lr'?"]),
        ("train:\n  steps: 1\n  bach_size: 2", 6, ["Did you mean 'train.batch_size'?"]),
        ("train:\n  micro_batch_size: 2", 5, ["Did you mean 'execution.micro_batch_size'?"]),
        ("batch_size: 2", 4, ["Did you mean 'train.batch_size'?"]),
        ("train.steps: 2", 4, ["nest the parts"]),
        ("train:\n  steps: 1\n  steps: 2", 6, ["repeated key 'train.steps'", "a.yaml:5"]),
        ("data: {}", 4, ["repeated key 'data'"]),
        ("train:\n  steps: true", 5, ["train.steps: expected a whole number, got 'true'"]),
        ("train:\n  steps: 1.5", 5, ["expected a whole number"]),
        ("train:\n  steps: 1e400", 5, ["too large"]),
        ("train:\n  batch_size: 0", 5, ["at least 1"]),
        ("train:\n  batch_size:", 5, ["got no value"]),
        ("train: 5", 4, ["expected a mapping"]),
        ("optimizer:\n  lr: 0,001", 5, ["with a point"]),
        ("optimizer:\n  lr: .nan", 5, ["expected a number"]),
        ("optimizer:\n  betas: [0.9]", 5, ["too short"]),
        ("optimizer:\n  name: adam", 5, ["Did you mean 'adamw'?"]),
        ("optimizer: adamw", 4, ["expected a mapping, such as {name: ...}"]),
        ("optimizer:\n  name: my:Adam", 5, ["one of 'adamw', 'lamb', 'sgd', ", "got 'my:Adam'"]),
        ("model:\n  architecture: bret", 5, ["Did you mean 'bert'?", "Use one of: albert, "]),
        ("model:\n  architecture: fnet", 5, ["Fourier transform mixes the padding"]),
        ("optimizer:\n  momentum: 0.9", 5, ["option of sgd", "optimizer.name is adamw"]),
        ("objective:\n  mask_prob: 15", 5, ["at most 1"]),
        ("execution:\n  precision: half", 5, ["'fp32', 'bf16', 'fp16' or 'fp64'"]),
        ("execution:\n  threads: true", 5, ["'auto' or a number"]),
        ("train:\n  steps: 1\n  epochs: 1", 6, ["'train.steps' is set too"]),
        ("train: {steps: 9}\nschedule:\n  total_steps: 5", 6, ["decay ends after step 5"]),
        ("train:\n\tsteps: 1", 5, ["spaces in place of tabs"]),
        ("train: {steps: 1\nseed: 1", 5, ["not YAML", "began on line 4"]),
        ("extends: quickstrat", 4, ["Did you mean 'quickstart'?"]),
        ("extends: a.yaml", 4, ["circle"]),
        ("seed: &a [*a]", 4, ["contains itself"]),
        ("objective:\n  sentence_task: nsp", 5, ["Set data.segments to 2"]),
        ("objective:\n  name: contrastiv", 5, ["Did you mean 'contrastive'?"]),
        ("schedule:\n  decay_ratio: 0.2", 5, ["only the wsd schedule"]),
        ("train: {batch_size: 2}", 4, ["Set train.steps or train.epochs"]),
    ],
)
def test_error_gives_file_line_and_remedy(write, text, line, fragments):
    assert_refused(run_command("train", write(BASE + text)), f"a.yaml:{line}: ", *fragments)


def test_missing_corpus_error_gives_the_line_and_the_nearest_file(write):
    result = run_command("train", write(BASE.replace("train.txt", "trian.txt")), "train.steps=1")
    assert_refused(result, "a.yaml:3: data.train: no file matches", "Did you mean 'train.txt'?")


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["train.steps=many"], "override 'train.steps=many': train.steps"),
        (["train.steps"], "Write dotted.key=value"),
        (["--steps", "3"], "unrecognized arguments: --steps"),
        (["train.steps=1", "-np", "0"], "from 1 up"),
        (["train.steps=1", "-H", "localhost:2"], "Add -np"),
        (["train.steps=1", "-np", "3", "-H", "localhost:2"], "2 slots for 3 workers"),
        (["train.steps=1", "tokenizer.source=missing.txt"], "there is no 'missing.txt'"),
        (["train.steps=1", "data.cache_dir=vocab.txt/cache"], "not a folder that you can write"),
        (["train.steps=1", "output_dir=vocab.txt"], "not a folder that you can write"),
    ],
)
def test_bad_arguments_are_refused(write, arguments, fragment):
    assert_refused(run_command("train", write(BASE), *arguments), fragment)


def test_alias_bomb_is_refused(write):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]" for n in range(1, 12)]
    assert_refused(run_command("train", write("\n".join(["k0: &k0 x", *levels]))), "100,000 values")


def test_extends_merges_and_errors_name_the_file_that_set_the_key(write):
    write(BASE + "train: {steps: 5, batch_size: 7}\nseed: 3", "sub/base.yaml")
    child = write("extends: base.yaml\ntrain: {steps: 6}", "sub/child.yaml")
    config = load_config(child)
    assert (config.train.steps, config.train.batch_size, config.seed) == (6, 7, 3)
    write(BASE + "seed: x", "sub/base.yaml")
    assert_refused(run_command("train", child), "sub/base.yaml:4: seed")


def test_setting_one_alternative_replaces_the_inherited_other():
    overrides = ["train.epochs=2", "tokenizer.source=a/b", "schedule.warmup_steps=3"]
    config = load_config("quickstart", overrides)
    assert (config.train.steps, config.tokenizer.train, config.schedule.warmup_ratio) == (None,) * 3
    assert config.train.epochs == 2


def test_null_removes_an_inherited_model_field():
    fields = load_config("quickstart", ["model.config.hidden_size=null"]).model.config
    assert "hidden_size" not in fields
    assert fields["num_hidden_layers"] == 2


def test_changing_a_name_drops_only_the_old_kinds_options(write):
    path = write(BASE + "optimizer: {lr: 0.5, betas: [0.8, 0.9]}")
    optimizer = load_config(path, ["optimizer.name=sgd"]).optimizer
    assert optimizer.model_dump(exclude_none=True) == {
        "name": "sgd",
        "lr": 0.5,
        "weight_decay": 0,
        "momentum": 0,
    }


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_config_loads(name):
    assert load_config(name).output_dir.endswith(name)


def test_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs/config.md").read_text() == render_reference()


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["train", "quickstart", "sede=1"], ["train", "quickstart", "data.train=/none"]],
)
def test_help_and_config_errors_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pretrain", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (0 if arguments == ["--help"] else 2)
    assert "pretrain.cli.main" in imported
    assert not imported & {"torch", "transformers", "horovod"}


def test_tabs_are_spaces_except_in_quotes_and_a_tilde_is_home(write):
    text = BASE.replace(": ", ":\t").replace("\n", "\t# note\n\t\n") + "seed:\t3\t"
    assert load_config(write(text, "b.yaml")) == load_config(write(BASE), ["\ufeffseed=3"])
    assert load_config(write(BASE), ['output_dir="~/a\tb"']).output_dir == f"{Path.home()}/a\tb"
