"""A new architecture, optimizer or objective is one file and one line in config/registry.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support.workspace import Workspace, read_metrics

PACKAGE = Path(__file__).parent.parent / "pretrain"

CONVBERT = """
from pretrain.models.architectures.base import Architecture

ARCHITECTURE = Architecture(new_fields=lambda config: {"embedding_size": 6})
"""
NADAM = """
import torch
from pretrain.optim.parameter_groups import weight_decay_groups

def build(options, module):
    groups = weight_decay_groups(module, options.weight_decay)
    return torch.optim.NAdam(groups, options.lr, options.betas, options.eps)
"""
ADAGRAD = """
import torch
from pretrain.config.optimizers import OptimizerBase

class Options(OptimizerBase):
    initial_sum: float = 0.0

def build(options, module):
    return torch.optim.Adagrad(
        module.parameters(), options.lr, initial_accumulator_value=options.initial_sum
    )
"""
DOUBLED = """
from pretrain.objectives.mlm.objective import MaskedLanguageModel

class Doubled(MaskedLanguageModel):
    def __init__(self, options, source, vocabulary):
        super().__init__(options, source, vocabulary)
        self.term_weights = {"mlm": 2.0}
"""
SCALED = """
from pretrain.objectives.mlm.options import MlmOptions
from pretrain.objectives.mlm.objective import MaskedLanguageModel

class Scaled(MaskedLanguageModel):
    class Options(MlmOptions):
        scale: float = 1.0

    def __init__(self, options, source, vocabulary):
        super().__init__(options, source, vocabulary)
        self.term_weights = {"mlm": options.scale}
"""
# Each addition is a file, the start of a list in the registry, and the entry to insert there.
ADDITIONS = [
    ("models/architectures/convbert.py", CONVBERT, "ARCHITECTURES = (", '"convbert"'),
    ("optim/nadam.py", NADAM, "OPTIMIZERS", '"nadam": optimizers.AdamOptions'),
    ("optim/adagrad.py", ADAGRAD, "OPTIMIZERS", '"adagrad": optimizers.CustomOptimizerOptions'),
    (
        "objectives/doubled.py",
        DOUBLED,
        "OBJECTIVES",
        '"doubled": (MlmOptions, "pretrain.objectives.doubled:Doubled")',
    ),
    (
        "objectives/scaled.py",
        SCALED,
        "OBJECTIVES",
        '"scaled": (None, "pretrain.objectives.scaled:Scaled")',
    ),
]
EXISTING_KEYS = ["model.architecture=convbert", "optimizer.name=nadam", "objective.name=doubled"]
OWN_KEYS = ["optimizer={name: adagrad, initial_sum: 1e6}", "objective={name: scaled, scale: 3}"]
TRAINED = [
    ("existing", [*EXISTING_KEYS, "train.steps=1"]),
    ("own", [*OWN_KEYS, "train.steps=1"]),
    ("own", [*OWN_KEYS, "train.steps=2"]),  # This resumes the run above.
]
REFUSED = {
    "optimizer.name=nadan": "Did you mean 'nadam'?",
    "objective.name=doubld": "Did you mean 'doubled'?",
    "optimizer={name: nadam, momentum: 0.9}": "option of sgd and muon, and optimizer.name is nadam",
    "optimizer={name: adagrad, initial_sun: 1}": "Did you mean 'initial_sum'?",
    "objective={name: scaled, scal: 1}": "Did you mean 'scale'?",
}
RUN_COMMANDS = """
import json, sys
from support.workspace import run_command

print(json.dumps([vars(run_command(*arguments)) for arguments in json.loads(sys.argv[1])]))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The output root and each command's result, from one process on an extended package."""
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(PACKAGE, root / "pretrain")
    registry = package / "config/registry.py"
    lines = registry.read_text().splitlines()
    for path, source, start, entry in ADDITIONS:
        (package / path).write_text(source)
        number = next(n for n, line in enumerate(lines) if line.startswith(start))
        opening = start if start.endswith("(") else lines[number]
        lines[number] = lines[number].replace(opening, f"{opening}\n    {entry},")
    registry.write_text("\n".join(lines))

    workspace = Workspace.create(root)
    commands = [workspace.arguments("train", name, *options) for name, options in TRAINED]
    commands += [workspace.arguments("train", "refused", override) for override in REFUSED]
    output = subprocess.check_output(
        [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)],
        cwd=root,
        env=os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{Path(__file__).parent}"},
    )
    results = json.loads(output.splitlines()[-1])
    for result in results[: len(TRAINED)]:
        assert result["status"] == 0, result["stderr"]
    return root, dict(zip(REFUSED, results[len(TRAINED) :], strict=True))


def optimizer_state(output_dir, step):
    return load_file(output_dir / f"checkpoints/step-{step:08}/optimizer.safetensors")


@pytest.mark.slow
def test_new_kinds_that_use_existing_keys_train(runs):
    output_dir = runs[0] / "existing"
    (row,) = read_metrics(output_dir)
    assert row["loss"] == pytest.approx(2 * row["loss/mlm"])
    fields = json.loads((output_dir / "export/config.json").read_text())
    assert (fields["model_type"], fields["embedding_size"]) == ("convbert", 6)
    assert "model.generator_lm_head.bias/mu_product" in optimizer_state(output_dir, 1)  # NAdam's.


def test_new_kinds_that_declare_their_own_keys_train_and_resume(runs):
    output_dir = runs[0] / "own"
    rows = read_metrics(output_dir)
    assert [row["loss"] / row["loss/mlm"] for row in rows] == pytest.approx([3, 3])
    assert optimizer_state(output_dir, 2)["model.cls.predictions.bias/sum"].min() >= 1e6


@pytest.mark.parametrize("override", REFUSED)
def test_a_mistake_in_a_new_name_or_key_gets_a_hint(runs, override):
    result = runs[1][override]
    assert result["status"] == 2
    assert REFUSED[override] in result["stderr"]
