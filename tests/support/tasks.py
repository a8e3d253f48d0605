"""Made-up supervised tasks, and an export's scores on them from other libraries."""

import random

import torch
from scipy.stats import pearsonr, spearmanr
from seqeval import metrics as seqeval
from sklearn.metrics import accuracy_score, f1_score
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

from support.probes import write_records, write_table
from support.workspace import WORDS

_rng = random.Random(5)
TOPICS = ["sports", "größe", "a b"]
MAX_LENGTH = 48


def _text(topic):
    return " ".join(_rng.choices(WORDS[8 * topic : 8 * topic + 12], k=_rng.choice([2, 3, 9, 40])))


def _sentence():
    """The first words of the vocabulary are names. Some words have two pieces, and one has none."""
    words, tags = [], []
    for _ in range(_rng.choice([2, 4, 9])):
        kind = _rng.choice([None, None, "PER", "LOC"])
        choices = {"PER": WORDS[:3], "LOC": WORDS[3:6], None: [*WORDS[6:20], "\u200b"]}[kind]
        for place in range(_rng.choice([1, 2]) if kind else 1):
            word = _rng.choice(choices)
            words.append(word + _rng.choice(["", "", "s"]) * word.isalpha())
            tags.append(f"{'I' if place else 'B'}-{kind}" if kind else "O")
    return words, tags


SIZES = {"train": 60, "dev": 12, "test": 24}
CLASSES = {p: [(_text(n % 3), TOPICS[n % 3]) for n in range(size)] for p, size in SIZES.items()}
PAIRS = {
    part: [(_text(0), _text(n % 3), 2.5 - n % 3) for n in range(size)]
    for part, size in SIZES.items()
}
SENTENCES = {part: [_sentence() for _ in range(size)] for part, size in SIZES.items()}
_FILES = {"classification": "classes-{}.csv", "regression": "pairs-{}.jsonl", "tagging": "{}.conll"}


def as_conll(sentences, gap="\t", separator="\n"):
    blocks = ("".join(f"{w}{gap}{t}\n" for w, t in zip(*each, strict=True)) for each in sentences)
    return separator.join(blocks)


def write_tasks(root):
    """For each objective, the path of each part."""
    paths = {o: {part: root / name.format(part) for part in SIZES} for o, name in _FILES.items()}
    for part in SIZES:
        write_table(paths["classification"][part], ["text", "label"], CLASSES[part])
        names = ("sentence1", "sentence2", "score")
        records = [dict(zip(names, pair, strict=True)) for pair in PAIRS[part]]
        write_records(paths["regression"][part], records)
        paths["tagging"][part].write_text(as_conll(SENTENCES[part]), encoding="utf-8")
    return paths


def training_on(paths, objective):
    files = paths[objective]
    return [
        f"objective.name={objective}",
        f"data={{train: {files['train']}, eval: {files['test']}}}",
    ]


def as_probe(paths, objective, parts=tuple(SIZES)):
    files = ", ".join(f"{part}: {paths[objective][part]}" for part in parts)
    return f"probes.{objective}={{kind: {objective.replace('regression', 'similarity')}, {files}}}"


def first_pieces(tokenizer, words):
    """A sentence's ids, and where each word begins. A word without a token is the unknown token."""
    pieces = [
        tokenizer.encode(w, add_special_tokens=False) or [tokenizer.unk_token_id] for w in words
    ]
    ids = [
        tokenizer.cls_token_id,
        *(id_ for each in pieces for id_ in each),
        tokenizer.sep_token_id,
    ]
    return torch.tensor([ids]), [1 + sum(map(len, pieces[:n])) for n in range(len(words))]


def seqeval_scores(tags, predicted):
    return {
        "f1": seqeval.f1_score(tags, predicted, zero_division=0),
        "precision": seqeval.precision_score(tags, predicted, zero_division=0),
        "recall": seqeval.recall_score(tags, predicted, zero_division=0),
        "accuracy": seqeval.accuracy_score(tags, predicted),
    }


def scores_of(folder, objective, part="test"):
    if objective == "tagging":
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model, predicted = AutoModelForTokenClassification.from_pretrained(folder), []
        for words, _ in SENTENCES[part]:
            ids, firsts = first_pieces(tokenizer, words)
            guesses = model(input_ids=ids).logits[0, firsts].argmax(dim=1).tolist()
            predicted.append([model.config.id2label[guess] for guess in guesses])
        return seqeval_scores([tags for _, tags in SENTENCES[part]], predicted)
    run = pipeline("text-classification", str(folder), truncation=True, max_length=MAX_LENGTH)
    if objective == "regression":
        predicted = [run({"text": a, "text_pair": b})["score"] for a, b, _ in PAIRS[part]]
        labels = [score for *_, score in PAIRS[part]]
        return {
            "spearman": spearmanr(predicted, labels)[0],
            "pearson": pearsonr(predicted, labels)[0],
        }
    texts, labels = zip(*CLASSES[part], strict=True)
    predicted = [each["label"] for each in run(list(texts))]
    return {
        "accuracy": accuracy_score(labels, predicted),
        "macro_f1": f1_score(labels, predicted, average="macro"),
    }
