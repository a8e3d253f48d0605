"""Exports give the same token ids and logits in transformers 4.57 as in 5, or their card says so.

launch/test.sh installs 4.57 in a folder of its own. TRANSFORMERS_4_FOLDER names another folder.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.activations import ACT2FN

from pretrain.export.card import transformers4_note
from support import transformers_outputs
from support.published import fields_in, publish, starting_from
from support.workspace import CONTRASTIVE, ELECTRA, MODERNBERT

OLDER = Path(os.environ.get("TRANSFORMERS_4_FOLDER") or Path(sys.prefix, "transformers-4.57"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OLDER.is_dir(), reason="launch/test.sh has not installed 4.57"),
]

ROBERTA, UNTIED = "model.architecture=roberta", "model.config.tie_word_embeddings=false"
ROPE = "model.config.rope_parameters"
TOKENIZERS = {
    name: ["tokenizer=null", f"tokenizer.train={{algorithm: {name}, vocab_size: {size}}}"]
    for name, size in {"wordpiece": 60, "bpe": 300, "unigram": 60}.items()
}
MODELS = {
    "bert": [UNTIED],
    "roberta": [ROBERTA, UNTIED, *TOKENIZERS["bpe"]],
    "electra": [*ELECTRA, *TOKENIZERS["wordpiece"]],
    "modernbert": [*MODERNBERT, *TOKENIZERS["unigram"]],
    "modernbert-custom-pattern": [
        *MODERNBERT,
        "model.config.num_hidden_layers=3",
        "model.config.layer_types=[full_attention, sliding_attention, full_attention]",
        f"{ROPE}={{full_attention: {{rope_theta: 30}}, sliding_attention: {{rope_theta: 4}}}}",
    ],
    "continued": starting_from("{root}/published"),
    "continued-contrastive": [*starting_from("{root}/published"), *CONTRASTIVE],
}
INEXPRESSIBLE = {
    "layer_types": [*MODERNBERT, "model.config.layer_types=[sliding_attention, full_attention]"],
    "rope_parameters": [*MODERNBERT, f"{ROPE}.full_attention={{rope_type: linear, factor: 4.0}}"],
}
EXPORTS = [*MODELS, "electra/generator"]


@pytest.fixture(scope="module")
def exports(shared_workspace):
    root = shared_workspace.root
    publish(root / "published", "BertForPreTraining")
    folders = {}
    for name, options in (MODELS | INEXPRESSIBLE).items():
        options = [option.replace("{root}", str(root)) for option in options]
        folders[name] = shared_workspace.train(name, *options, "train.steps=1") / "export"
    return folders | {"electra/generator": folders["electra"] / "generator"}


@pytest.fixture(scope="module")
def older(shared_workspace, exports):
    """What transformers 4.57 gives for each export, and the activations that it has."""
    result_file = shared_workspace.root / "older.pt"
    command = [sys.executable, "-P", transformers_outputs.__file__, result_file, *exports.values()]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLDER)}, check=True, timeout=300)
    version, activations, results = torch.load(result_file)
    assert version.startswith("4.57.")
    return {name: results[str(path)] for name, path in exports.items()} | {"acts": activations}


@pytest.mark.parametrize("name", EXPORTS)
def test_both_releases_give_the_same_outputs(exports, older, name):
    expected = transformers_outputs.model_outputs(exports[name])
    assert isinstance(older[name]["model_outputs"], dict), older[name]["model_outputs"]
    torch.testing.assert_close(older[name]["model_outputs"], expected)
    assert ("pooler" in expected) == name.startswith("continued")
    assert transformers4_note(fields_in(exports[name])) is None


@pytest.mark.parametrize("name", EXPORTS)
def test_both_releases_give_the_same_token_ids(exports, older, name):
    assert older[name]["token_ids"] == transformers_outputs.token_ids(exports[name])


@pytest.mark.parametrize("field", INEXPRESSIBLE)
def test_model_that_version_4_computes_wrongly_gets_a_note(exports, older, field):
    ours, theirs = transformers_outputs.model_outputs(exports[field]), older[field]["model_outputs"]
    assert not torch.allclose(theirs["AutoModel"], ours["AutoModel"], atol=1e-3)
    assert f"its `{field}` in" in (exports[field] / "README.md").read_text()


def test_activation_that_version_4_lacks_gets_a_note(exports, older):
    fields = fields_in(exports["bert"])
    noted = {name for name in ACT2FN if transformers4_note(fields | {"hidden_act": name})}
    assert noted == set(ACT2FN) - set(older["acts"])


def test_export_of_an_earlier_release_gets_a_note(exports):
    fields = fields_in(exports["modernbert-custom-pattern"])
    earlier = {n: value for n, value in fields.items() if not n.endswith(("_theta", "_n_layers"))}
    assert "`layer_types` and `rope_parameters`" in transformers4_note(earlier)
