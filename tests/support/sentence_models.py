"""Tiny embedding models, written and run by sentence-transformers alone."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support.published import publish
from support.workspace import VOCABULARY, made_up_lines

PROMPTS = {"query": "ba be ", "document": "bi ", "clustering": "bo "}
TEXTS = [*made_up_lines(8, seed=5), "Ba BE bi", "ba be " * 40]


def publish_sentence_model(folder, *layers, pooling="cls", include_prompt=True, **settings):
    """Its tokenizer keeps capitals, and its texts are cut to 20 tokens."""
    publish(folder, "BertModel", vocabulary=None)
    entries = {token: id_ for id_, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=entries, do_lower_case=False).save_pretrained(folder)
    generator = torch.Generator().manual_seed(1)
    for parameter in torch.nn.ModuleList(layers).parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    first = [
        modules.Transformer(str(folder), max_seq_length=20),
        modules.Pooling(16, pooling, include_prompt),
    ]
    model = SentenceTransformer(modules=[*first, *layers], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return folder


def publish_dense_model(folder, **settings):
    layers = modules.Dense(16, 8), modules.Normalize()
    return publish_sentence_model(folder, *layers, prompts=PROMPTS, **settings)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def to_early_layout(folder):
    """Rewrite `publish_dense_model`'s folder as the library's first releases would have."""
    (transformer := folder / "0_Transformer").mkdir()
    for path in [*folder.glob("tokenizer*"), folder / "config.json", folder / "model.safetensors"]:
        path.rename(transformer / path.name)
    (folder / "sentence_bert_config.json").unlink()
    shutil.rmtree(folder / "3_Normalize")
    weights = folder / "2_Dense/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    paths = ["0_Transformer", "1_Pooling", "2_Dense", "3_Normalize"]
    documents = {
        "config.json": {"__version__": "0.3.9"},
        "modules.json": [
            {"idx": n, "name": str(n), "path": p, "type": f"sentence_transformers.models.{p[2:]}"}
            for n, p in enumerate(paths)
        ],
        "0_Transformer/sentence_distilbert_config.json": {
            "max_seq_length": 12,
            "do_lower_case": True,
        },
        "1_Pooling/config.json": {
            "word_embedding_dimension": 16,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def stock_embeddings(folder):
    model = SentenceTransformer(str(folder), device="cpu")
    ways = {
        "anchor": model.encode_query,
        "candidate": model.encode_document,
        "without a prompt's name": model.encode,
    }
    return {name: encode(TEXTS, convert_to_tensor=True) for name, encode in ways.items()}


def assert_same_first_gradient(trainer, model):
    """`model` holds the gradient of sentence-transformers' loss on the trainer's first batch."""
    trainer.compute_step(1)
    theirs = dict(model[0].auto_model.named_parameters())
    for name, parameter in trainer.objective.encoder.named_parameters():
        if theirs[name].grad is not None:
            torch.testing.assert_close(parameter.grad, theirs[name].grad, rtol=1e-3, atol=1e-5)
