"""Small tokenizers and models of each family, built with the stock libraries alone."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

KNOWN = [
    "my",
    "the",
    "bank",
    "card",
    "is",
    "over",
    "draft",
    "top",
    "up",
    "ban",
    "a",
    "b",
    "refund",
    "tal",
    "money",
    "was",
    "sent",
]
LETTERS = "abcdefghijklmnopqrstuvwxyzABINT0123456789üé()\"'.,:?/_-+"
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def known_lines(count=60):
    rng = random.Random(0)
    return [" ".join(["a", *rng.choices(KNOWN, k=rng.choice([2, 5, 9]))]) for _ in range(count)]


def wordpiece():
    letters = [letter for letter in LETTERS if letter.isascii() and not letter.isupper()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *KNOWN, *letters, "##draft", "##ban"]
    tokens = dict.fromkeys([*tokens, *(f"##{letter}" for letter in letters)])
    return transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})


def byte_level(add_prefix_space=False):
    """The words are known only after a space, except for "a" and "b"."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        special_tokens=[*ROBERTA_SPECIALS, "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    trained.train_from_iterator(known_lines(), trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    return transformers.RobertaTokenizer(model["vocab"], merges, add_prefix_space=add_prefix_space)


def unigram():
    """As in DeBERTa-v3, the mask token comes after the pieces."""
    pieces = [*(f"▁{word}" for word in KNOWN), "draft", "ban", "▁", *LETTERS]
    vocabulary = [(token, 0.0) for token in ROBERTA_SPECIALS]
    vocabulary += [(piece, -5 - n / 100) for n, piece in enumerate(pieces)]
    return transformers.XLMRobertaTokenizer(vocab=vocabulary)


TOKENIZERS = {
    "wordpiece": wordpiece,
    "byte-level": byte_level,
    "byte-level with a prefix": lambda: byte_level(add_prefix_space=True),
    "unigram": unigram,
}


def save_model(folder, tokenizer, model_type, auto_class="AutoModelForMaskedLM", **fields):
    """Every weight is random, so that a bias or a row in the wrong place shows."""
    fields = {
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "max_position_embeddings": 64,
        **fields,
    }
    config = transformers.AutoConfig.for_model(model_type, **fields)
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
