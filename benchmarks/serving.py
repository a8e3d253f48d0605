"""The speed and the scores of embedding models in torch, in ONNX Runtime, and there in int8.

    python -m benchmarks.serving DATA sentence-transformers/all-MiniLM-L6-v2 runs/small/export

DATA has the folders stsb and scifact. This needs only sentence-transformers with its ONNX backend,
and so runs in the environment that docs/small-models.md sets up. The models take turns.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

from benchmarks.embedding_scores import records, scifact_score, stsb_score

BATCH_SIZE, BATCH_COUNT = 16, 40


def runtimes(
    name: str, folder: Path, processor: str
) -> dict[str, tuple[SentenceTransformer, Path]]:
    """Each way to run the model, with the file of its weights."""
    plain = SentenceTransformer(name, device="cpu")
    plain.save(str(folder), create_model_card=False)
    onnx = SentenceTransformer(str(folder), backend="onnx")
    onnx.save(str(folder), create_model_card=False)
    export_dynamic_quantized_onnx_model(onnx, processor, str(folder))
    (small,) = folder.glob("onnx/model_q*.onnx")
    choice = {"file_name": f"onnx/{small.name}"}
    return {
        "torch": (plain, folder / "model.safetensors"),
        "ONNX": (onnx, folder / "onnx/model.onnx"),
        "ONNX int8": (SentenceTransformer(str(folder), backend="onnx", model_kwargs=choice), small),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument(
        "--processor", default="avx512_vnni", choices=["avx512_vnni", "avx2", "arm64"]
    )
    given = parser.parse_args()
    texts = [pair["sentence1"] for pair in records(given.data / "stsb/test.jsonl")]
    with tempfile.TemporaryDirectory() as root:
        models = {
            (name, runtime): each
            for number, name in enumerate(given.models)
            for runtime, each in runtimes(name, Path(root, str(number)), given.processor).items()
        }
        times: dict[tuple[str, str], list[float]] = {key: [] for key in models}
        for key in [*models] * 2:
            for first in range(BATCH_COUNT):
                started = time.perf_counter()
                models[key][0].encode(texts[first :: len(texts) // BATCH_SIZE][:BATCH_SIZE])
                times[key].append(time.perf_counter() - started)
        print(f"| model | runtime | MB | ms a batch | STS-B | SciFact |\n|{' --- |' * 6}")
        for key, (model, file) in models.items():
            costs = f"{file.stat().st_size / 1e6:.0f} | {1000 * statistics.median(times[key]):.1f}"
            scores = f"{stsb_score(model, given.data):.4f} | "
            scores += f"{scifact_score(model, given.data):.4f}" if "int8" in key[1] else ""
            print(f"| {' | '.join(key)} | {costs} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
