"""Tokenizers as users bring them, made with the libraries alone."""

import io
import json

import sentencepiece
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import BertTokenizer, PreTrainedTokenizerFast, RobertaTokenizer

from support.workspace import SPECIALS, VOCABULARY, made_up_lines

ROLES = dict(
    zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], SPECIALS, strict=True)
)
LINES = [f"{line}." for line in made_up_lines(60, seed=1)]


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def byte_level(special_tokens, add_prefix_space=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(LINES, trainer)
    return tokenizer


def save_without_template(folder):
    vocabulary = {token: number for number, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ROLES).save_pretrained(folder)


def save_unlike_training(folder):
    """Everything that a tokenizer adds around the text is set otherwise than training has it."""
    tokenizer = byte_level([*SPECIALS[:4], AddedToken("[MASK]", rstrip=True)], True)
    tokenizer.model.dropout = 0.5
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A [SEP] [CLS]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.enable_truncation(5, direction="left")
    tokenizer.enable_padding(direction="left", length=70)
    reference = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=["input_ids"], model_max_length=5, **ROLES
    )
    reference.save_pretrained(folder)


def save_roberta(folder):
    model = json.loads(byte_level(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]).to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    RobertaTokenizer(model["vocab"], merges, model_max_length=9000).save_pretrained(folder)


def save_with_added_special_tokens(folder):
    reference = BertTokenizer({token: number for number, token in enumerate(VOCABULARY)})
    reference.add_special_tokens({"extra_special_tokens": ["<phone>"]})
    reference.add_tokens(["kilo"])
    reference.save_pretrained(folder)


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def save_sentencepiece(folder):
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())


CUSTOM_TOKENIZERS = {
    "without template": save_without_template,
    "unlike training": save_unlike_training,
    "roberta": save_roberta,
    "added special tokens": save_with_added_special_tokens,
    "sentencepiece": save_sentencepiece,
}


def tokenizer_setting(workspace, kind):
    """The override for one of `CUSTOM_TOKENIZERS`, a trained algorithm, or `vocab.txt`."""
    if kind in CUSTOM_TOKENIZERS:
        CUSTOM_TOKENIZERS[kind](workspace.root / "custom")
        return f"tokenizer.source={workspace.root}/custom"
    if kind == "vocab.txt":
        return f"tokenizer.source={workspace.root}/vocab.txt"
    return f"tokenizer.train={{algorithm: {kind}, vocab_size: 330}}"
