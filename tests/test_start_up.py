"""A command imports only the slow libraries that it uses, and looks at their objects only once."""

import json
import sys

import pytest

from pretrain import api
from support.launching import run_process

pytestmark = pytest.mark.slow

SLOW_MODULES = {"torch", "transformers", "sympy", "torch._dynamo", "scipy", "sklearn"}
COMMAND = "from pretrain.cli.main import main; assert main() == 0"


def result_after(code, expression, *arguments):
    script = f"import gc, json, sys; {code}; print(json.dumps({expression}))"
    result = run_process([sys.executable, "-c", script, *arguments])
    assert result.status == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def slow_imports(code, *arguments):
    return SLOW_MODULES.intersection(result_after(code, "list(sys.modules)", *arguments))


def test_the_caller_of_train_imports_no_slow_library(workspace):
    code = "import pretrain.api; pretrain.api.train(sys.argv[1], sys.argv[2:])"
    assert slow_imports(code, *workspace.arguments("train", "out")[1:]) == set()


def test_every_public_name_is_found_and_no_other():
    assert dir(api) == sorted(api.__all__)
    assert all(getattr(api, name).__module__.startswith("pretrain.") for name in api.__all__)
    assert not hasattr(api, "torch")


def test_an_export_imports_no_model_code(workspace):
    arguments = ["export", workspace.train("out"), workspace.root / "exported"]
    assert slow_imports(COMMAND, *arguments) == {"torch", "transformers"}


def test_a_retrieval_probe_does_without_scikit_learn(workspace):
    probes = f"probes={{faq: {{kind: retrieval, test: {workspace.root / 'pairs.jsonl'}}}}}"
    assert "sklearn" not in slow_imports(COMMAND, *workspace.arguments("train", "out", probes))


def test_training_collects_garbage_as_usual_but_not_among_the_imports(workspace):
    state = "[gc.get_threshold() == usual, gc.get_freeze_count(), len(gc.get_objects())]"
    code, arguments = f"usual = gc.get_threshold(); {COMMAND}", workspace.arguments("train", "out")
    is_usual, frozen, others = result_after(code, state, *arguments)
    assert is_usual
    assert frozen > 5 * others
