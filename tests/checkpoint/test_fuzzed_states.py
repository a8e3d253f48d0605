"""A stored state of any format, with any field changed, is migrated or refused with a message."""

import hashlib
import json
import random
from collections import Counter
from pathlib import Path

from pretrain.checkpoint.resume import check_fixed_keys, inherit
from pretrain.checkpoint.store import Checkpoint
from pretrain.config.loader import config_from_mapping
from pretrain.errors import InputError

STATES = sorted((Path(__file__).parent.parent / "fixtures").rglob("checkpoints/*/state.json"))
VALUES = [None, True, 0, -1, 2**70, 1e308, 0.5, "", "x", "../x", [], [[]], [1], {}, {"name": []}]


def outcome(seed, folder):
    rng = random.Random(seed)
    state = json.loads(rng.choice(STATES).read_bytes())
    del state["state_digest"]
    parent, key = state, rng.choice([*state, *["config"] * len(state)])
    while isinstance(value := parent[key], dict | list) and value and rng.random() < 0.8:
        parent, key = value, rng.choice(list(value) if isinstance(value, dict) else [0, -1])
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(VALUES)
    digest = hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:32]
    (folder / "state.json").write_text(json.dumps(state | {"state_digest": digest}))
    try:
        checkpoint = Checkpoint.open(folder, check_files=False)
        config = inherit(config_from_mapping({"output_dir": str(folder)}), checkpoint).validate()
        check_fixed_keys(config, config.objective, checkpoint)
    except InputError:
        return "refused"
    return "opened"


def test_a_changed_field_opens_or_is_refused(tmp_path):
    outcomes = Counter(outcome(seed, tmp_path) for seed in range(400))
    assert min(outcomes["opened"], outcomes["refused"]) > 40
