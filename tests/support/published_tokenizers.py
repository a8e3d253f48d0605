"""Small tokenizers in the files that published models have, made with the libraries alone."""

import itertools
import json

from tokenizers import Regex, decoders, pre_tokenizers, processors

from support.custom_tokenizers import byte_level, sentencepiece_model
from support.workspace import VOCABULARY

# This is the vocab.txt of every ESM-2 model.
ESM_TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-"]
ESM_TOKENS += ["<null_1>", "<mask>"]
TEXTS = [
    "ba des fu. mi",
    " Ba  de\tfu, 12345 ",
    "ﬁ café ① 東京 😀",
    "MKTAYIAKQR",
    "MKJJT*A mk\tT-.XBUZO<null_1>J L",
    "ACGTACGTNACGTTTA",
]


def _write(folder, model_type, files):
    folder.mkdir()
    for name, content in {"config.json": {"model_type": model_type}, **files}.items():
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def save_esm(folder, tokens=ESM_TOKENS):
    settings = {"tokenizer_class": "EsmTokenizer"}
    _write(folder, "esm", {"vocab.txt": "\n".join(tokens), "tokenizer_config.json": settings})


def save_esm_with_codons(folder):
    codons = map("".join, itertools.product("ACGT", repeat=3))
    save_esm(folder, ["<unk>", "<pad>", "<mask>", "<cls>", "<eos>", *codons, *"ACGTN"])


def save_deberta_v3(folder):
    """Its SentencePiece model lacks the mask token, which transformers appends."""
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]"}
    model = sentencepiece_model(pad_id=0, bos_id=1, eos_id=2, unk_id=3, unk_piece="[UNK]", **pieces)
    settings = {"do_lower_case": False, "vocab_type": "spm"}
    _write(folder, "deberta-v2", {"spm.model": model, "tokenizer_config.json": settings})


def save_albert(folder):
    symbols = ["[CLS]", "[SEP]", "[MASK]"]
    model = sentencepiece_model(pad_id=0, unk_id=1, bos_id=-1, eos_id=-1, control_symbols=symbols)
    _write(folder, "albert", {"spiece.model": model})


def save_xlm_roberta(folder):
    _write(folder, "xlm-roberta", {"sentencepiece.bpe.model": sentencepiece_model()})


def save_camembert(folder):
    _write(folder, "camembert", {"sentencepiece.bpe.model": sentencepiece_model()})


def save_distilbert(folder):
    files = {"vocab.txt": "\n".join(VOCABULARY), "tokenizer_config.json": {"do_lower_case": True}}
    _write(folder, "distilbert", files)


def save_mpnet(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *VOCABULARY, "<mask>"]
    files = {"vocab.txt": "\n".join(tokens), "tokenizer_config.json": {"do_lower_case": True}}
    _write(folder, "mpnet", files)


def save_eurobert(folder):
    """It has no cls, separator or unknown token, and its config pads with the last token."""
    first, last, mask = "<|begin_of_text|>", "<|end_of_text|>", "<|mask|>"
    tokenizer = byte_level([])
    tokenizer.add_special_tokens([first, last, mask, "<|reserved_special_token_2|>"])
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    template = processors.TemplateProcessing(
        single=f"{first} $A {last}",
        pair=f"{first} $A {last} $B:1 {last}:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (first, last)],
    )
    offsets = processors.ByteLevel(trim_offsets=False)
    tokenizer.post_processor = processors.Sequence([offsets, template])
    roles = {"bos_token": first, "eos_token": last, "pad_token": last, "mask_token": mask}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": settings}
    _write(folder, "eurobert", files)


PUBLISHED = {
    "esm": save_esm,
    "esm with codons": save_esm_with_codons,
    "deberta-v3": save_deberta_v3,
    "albert": save_albert,
    "xlm-roberta": save_xlm_roberta,
    "camembert": save_camembert,
    "distilbert": save_distilbert,
    "mpnet": save_mpnet,
    "eurobert": save_eurobert,
}
