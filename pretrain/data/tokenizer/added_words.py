"""Adding tokens to a tokenizer, with only the steps that the tokenizers library has.

An emoji, a tag such as `<e1>`, or a word of a script without spaces matches anywhere, as an added
token of transformers does. Any other word must not match inside a longer one: `iban` would change
`ibans` and `Taliban`. Each family needs a different guard against that. Every step that is added
here acts only where a new word stands as a word, so all other text keeps its ids.
"""

import copy
import json
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

import tokenizers
from transformers import PreTrainedTokenizerFast

from pretrain.data.tokenizer.folders import ROLES, Settings, steps_of
from pretrain.data.tokenizer.spelling import END_MARK, SPACE_MARK, Speller
from pretrain.data.tokenizer.word_boundaries import ABUGIDAS, HAN, SYLLABARIES

# These are the characters that the library takes for part of a word, under `single_word`.
WORD_CHARACTER = r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}]"
# These leave out the scripts without spaces, and the two characters that emoji are composed with.
_LETTER = f"[{WORD_CHARACTER}&&[^{HAN}{SYLLABARIES}{ABUGIDAS}\ufe0f\u200d]]"
_BOUNDARY = f"(?:(?<!{_LETTER})|(?!{_LETTER}))"
_LETTER_AT_AN_END = tokenizers.normalizers.Replace(tokenizers.Regex(f"^{_LETTER}|{_LETTER}$"), "")
SEPARATOR = "\ufdd1"  # Like the end mark, this character never occurs in a text.
_STEPS_KEYS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


class NewWord(NamedTuple):
    """Where tokens hold their space, a word has two forms, and one may be a token already."""

    text: str  # This is under the tokenizer's casing.
    lacks_spaced_form: bool
    lacks_bare_form: bool


def needs_guard(text: str) -> bool:
    """Whether the text could be part of a longer word."""
    return bool(_LETTER_AT_AN_END.normalize_str(text) != text)


def is_like_bytes(text: str) -> bool:
    """Whether a byte-level decoder would take this added token for bytes, as it does "über"."""
    return "\x7f" < max(text, default="") <= "\u0143"


def keeps_class(original: Any, texts: Iterable[str]) -> bool:
    """Only RoBERTa's class obeys `add_prefix_space`, and it would drop any step that was added.

    Under it, the space before a new word stays a token, as it does after `add_tokens`.
    """
    is_roberta = type(original).__name__ == "RobertaTokenizer" and not original.add_prefix_space
    return is_roberta and not any(map(is_like_bytes, texts))


def with_words(original: Any, speller: Speller, words: Sequence[NewWord], is_stock: bool) -> Any:
    """Return an extended copy of the transformers tokenizer. With `is_stock`, no step is added."""
    is_bytes = speller.family == "byte-level"
    guarded = [w for w in words if needs_guard(w.text) or (is_bytes and is_like_bytes(w.text))]
    settings = json.loads(original.backend_tokenizer.to_str())
    tokens = [word.text for word in guarded]
    if not guarded or is_stock:
        extended = copy.deepcopy(original)
    else:
        if is_bytes:
            adds_space = speller.encoder.encode("a").ids == speller.encoder.encode(" a").ids
            settings, tokens = _extend_byte_level(settings, guarded, adds_space)
        elif speller.family == "unigram":
            settings, tokens = _extend_unigram(settings, guarded), []
        else:
            settings = _with_steps(settings, "normalizer", after=_set_apart(guarded, " "))
        extended = _for_transformers(settings, original)
    extended.add_tokens([tokenizers.AddedToken(token, single_word=True) for token in tokens])
    guarded_texts = {word.text for word in guarded}
    extended.add_tokens([word.text for word in words if word.text not in guarded_texts])
    return extended


def _set_apart(words: Sequence[NewWord], separator: str) -> list[Settings]:
    """Write `separator` where `single_word` would reject a word, as beside a Chinese character."""
    any_word = _any_of(word.text for word in words) + _BOUNDARY
    return [
        _replace(rf"(?<={WORD_CHARACTER}){_BOUNDARY}(?= ?{any_word})", separator),
        _replace(rf"{_BOUNDARY}(?>{any_word}{END_MARK}?)\K(?={WORD_CHARACTER})", separator),
    ]


def _for_transformers(settings: Settings, original: Any) -> PreTrainedTokenizerFast:
    """Classes such as `XLMRobertaTokenizer` build their steps anew, and would drop added ones."""
    roles = {f"{role}_token": getattr(original, f"{role}_token") for role in ROLES}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(settings)),
        model_input_names=original.model_input_names,
        clean_up_tokenization_spaces=original.clean_up_tokenization_spaces,
        extra_special_tokens=[t for t in original.all_special_tokens if t not in roles.values()],
        **{name: token for name, token in roles.items() if token},
    )


def _extend_byte_level(
    settings: Settings, words: Sequence[NewWord], adds_space: bool
) -> tuple[Settings, list[str]]:
    """The forms of a word are the added tokens " iban" and "iban", so decoding keeps the space.

    `single_word` would reject " iban" after a letter. So the normalizer puts a separator before
    that space, and the pre-tokenizer removes it again.

    A bare form is usually the plain word. But that would also match after a space where the spaced
    form is an old token, and the decoder would take letters such as "ü" for bytes. In such cases
    the token ends in a mark, which the normalizer writes only if no space comes before the word.

    The library normalizes the added tokens too, so each step must leave those as they are.
    """
    spaced = [word.text for word in words if word.lacks_spaced_form]
    plain = dict.fromkeys(text for text in spaced if text.isascii() and not adds_space)
    marked = [word.text for word in words if word.lacks_bare_form and word.text not in plain]
    any_word = _any_of(word.text for word in words) + _BOUNDARY
    normalizers = []
    if adds_space:  # The pre-tokenizer adds this space only after the added tokens are matched.
        normalizers += [  # The library cannot replace an empty match at the start of a text.
            {"type": "Prepend", "prepend": SEPARATOR},
            _replace(rf"\A{SEPARATOR}(?=(?>{any_word})(?!{END_MARK}))", " "),
            _replace(rf"\A{SEPARATOR}", ""),
        ]
    if marked:
        # ModernBERT has tokens for runs of spaces, which leave no space for the next word.
        takes_runs = any(token["content"] == "  " for token in settings["added_tokens"])
        start = _BOUNDARY + ("(?:(?<! )|(?<=  ))" if takes_runs else "(?<! )")
        normalizers.append(_replace(rf"{start}{_any_of(marked)}{_BOUNDARY}\K{END_MARK}?", END_MARK))
    normalizers += _set_apart(words, SEPARATOR)
    tokens = [*(f" {text}" for text in spaced), *plain, *(text + END_MARK for text in marked)]
    splitters = [_split(f"[{SEPARATOR}{END_MARK}]", "Removed")]
    for step in steps_of(settings["pre_tokenizer"]):
        if step.get("add_prefix_space"):  # It would add a space after each new word too.
            first_space = {"replacement": " ", "prepend_scheme": "first", "split": False}
            splitters.append({"type": "Metaspace", **first_space})
            step = step | {"add_prefix_space": False}
        splitters.append(step)
    settings = settings | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters}}
    settings = _with_steps(settings, "normalizer", after=normalizers)
    return _with_steps(settings, "decoder", after=[_replace(END_MARK, "")]), tokens


def _extend_unigram(settings: Settings, words: Sequence[NewWord]) -> Settings:
    """The forms of a word are tokens that end in a mark, which only the normalizer writes.

    Added tokens would not do, because SentencePiece puts a space before the text that follows one.
    """
    any_word = _BOUNDARY + _any_of(word.text for word in words)
    forms = {SPACE_MARK + word.text: word.lacks_spaced_form for word in words}
    forms |= {word.text: word.lacks_bare_form for word in words}
    splitters = [_split(f"{SPACE_MARK}?{any_word}{END_MARK}", "Isolated")]
    if known := [form for form, is_new in forms.items() if not is_new]:
        splitters.append(_split(rf"\A{_any_of(known)}\K{END_MARK}", "Removed"))
    entries = list(settings["model"]["vocab"])
    # A token's id is its position in the list, so added tokens with later ids must enter it first.
    lowest_score = min(score for _, score in entries)
    later = sorted((t["id"], t["content"]) for t in settings["added_tokens"])
    entries += [[content, lowest_score] for id_, content in later if id_ >= len(entries)]
    entries += [[form + END_MARK, 0.0] for form, is_new in forms.items() if is_new]
    settings = settings | {"model": settings["model"] | {"vocab": entries}}
    mark_end = _replace(rf"{any_word}{_BOUNDARY}\K", END_MARK)
    settings = _with_steps(settings, "normalizer", after=[mark_end])
    settings = _with_steps(settings, "pre_tokenizer", after=splitters)
    return _with_steps(settings, "decoder", before=[_replace(END_MARK, "")])


def _with_steps(
    settings: Settings,
    part: str,
    before: Collection[Settings] = (),
    after: Collection[Settings] = (),
) -> Settings:
    steps = [*before, *steps_of(settings[part]), *after]
    return settings | {part: {"type": "Sequence", _STEPS_KEYS[part]: steps}}


def _replace(pattern: str, content: str) -> Settings:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _split(pattern: str, behavior: str) -> Settings:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _any_of(words: Iterable[str]) -> str:
    """A pattern that tries longer words first. It is a tree, so that long lists stay fast."""
    branches = []
    for _, group in groupby(sorted(set(words), reverse=True), key=lambda word: word[:1]):
        same_start = list(group)
        prefix = commonprefix(same_start)  # noqa: RUF071 - these are words, not paths.
        escaped = "".join("\\" * (c in r"\^$.|?*+()[]{}") + c for c in prefix)
        rests = [word.removeprefix(prefix) for word in same_start]
        branches.append(escaped + (_any_of(rests) if len(rests) > 1 else ""))
    return f"(?:{'|'.join(branches)})"
