"""Trains one student with `distill_mlm`, and with `mlm` for the same time, and fine-tunes both.

    python -m benchmarks.small_masked_model DATA train.txt held-out.txt --minutes 5

DATA has the folders ud-ewt and wnut17. The student is the teacher with fewer layers. The two runs
are side by side, on one core each. A short trial of each gives the steps that fill the time. Stock
transformers scores the held-out text. Results are kept. See docs/small-models.md.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.scored_runs import score_export
from benchmarks.small_embedding_model import kept, timed

TRIAL_STEPS = 12


def write_config(objective: str, given: argparse.Namespace) -> Path:
    entities = {part: f"{given.data}/wnut17/{part}.conll" for part in ("train", "dev", "test")}
    words = {
        "train": f"{given.data}/ud-ewt/dev.conllu.gz",
        "test": f"{given.data}/ud-ewt/test.conllu.gz",
    }
    config = {
        "output_dir": str(given.folder / objective),
        "model": {"init_from": given.teacher, "keep_layers": given.layers},
        "data": {"train": str(given.train)},
        "objective": {"name": objective}
        | ({} if objective == "mlm" else {"teacher": given.teacher}),
        "train": {"batch_size": 16},
        "execution": {"threads": 1, "log_every": 1},
    }
    (path := Path(given.folder, f"{objective}.yaml")).write_text(json.dumps(config))
    config["probes"] = {
        "POS": {"kind": "tagging"} | words,
        "entities": {"kind": "tagging"} | entities,
    }
    config["finetune"] = {"rates": [2e-4], "seeds": given.seeds, "epochs": 2}
    (given.folder / f"{objective}-tasks.yaml").write_text(json.dumps(config))
    return path


def train(objective: str, given: argparse.Namespace) -> dict[str, float]:
    words, trial = (
        ["pretrain", "train", write_config(objective, given)],
        given.folder / f"{objective}-trial",
    )
    timed([*words, f"train.steps={TRIAL_STEPS}", f"output_dir={trial}"])
    rows = list(map(json.loads, (trial / "metrics.jsonl").read_text().splitlines()))
    step_seconds = (rows[-1]["seconds"] - rows[1]["seconds"]) / (TRIAL_STEPS - 2)
    steps = round(60 * given.minutes / step_seconds)
    return {"steps": steps} | timed([*words, f"train.steps={steps}"])


def finetune(objective: str, given: argparse.Namespace) -> dict[str, float]:
    config, model = given.folder / f"{objective}-tasks.yaml", given.folder / objective / "export"
    command = [sys.executable, "-m", "pretrain", "finetune", str(config), f"--model={model}"]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {"POS": found["finetune/POS/accuracy"], "entities": found["finetune/entities/f1"]}


def measure(objective: str, given: argparse.Namespace) -> dict[str, float]:
    out = given.folder / objective
    row = kept(out.with_suffix(".train.json"), partial(train, objective, given))
    row |= kept(out.with_suffix(".tasks.json"), partial(finetune, objective, given))
    return row | {"held-out loss": score_export(out / "export", given.held_out).loss}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("data", "train", "held_out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--teacher", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=2, help="of each fine-tuning")
    parser.add_argument("--folder", type=Path, default=Path("runs/small-masked-model"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    objectives = ("distill_mlm", "mlm")
    with ThreadPoolExecutor(2) as threads:
        rows = list(threads.map(partial(measure, given=given), objectives))
    print(f"| | {' | '.join(rows[0])} |\n|{' --- |' * (1 + len(rows[0]))}")
    for objective, row in zip(objectives, rows, strict=True):
        print(f"| `{objective}` | {' | '.join(f'{value:,.4g}' for value in row.values())} |")


if __name__ == "__main__":
    main()
