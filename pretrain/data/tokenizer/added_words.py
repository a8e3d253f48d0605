"""Adding whole words to a tokenizer.json, with only the steps that the tokenizers library has.

A plain new entry would also match inside other words: `iban` would change `ibans` and `Taliban`.
Each family needs a different guard against that. Every step that is added here acts only where a
new word stands as a word, so all other text keeps its ids.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

from pretrain.data.tokenizer.folders import Settings, steps_of
from pretrain.data.tokenizer.spelling import END_MARK, SPACE_MARK, Speller

# These are the characters that the library takes for part of a word, under `single_word`.
WORD_CHARACTER = r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}]"
_WORD_START, _WORD_END = f"(?<!{WORD_CHARACTER})", f"(?!{WORD_CHARACTER})"
SEPARATOR = "\ufdd1"  # Like the end mark, this character never occurs in a text.
_STEPS_KEYS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


class NewWord(NamedTuple):
    """Where tokens hold their space, a word has two forms, and one may be a token already."""

    text: str  # This is under the tokenizer's casing.
    lacks_spaced_form: bool
    lacks_bare_form: bool


def with_words(speller: Speller, settings: Settings, words: Sequence[NewWord]) -> Settings:
    """`settings` are those of the tokenizer that `speller` describes. They are not changed."""
    if speller.family == "wordpiece":
        return _with_added_tokens(settings, [word.text for word in words])
    if speller.family == "byte-level":
        adds_space = speller.encoder.encode("a").ids == speller.encoder.encode(" a").ids
        return _extend_byte_level(settings, words, adds_space)
    return _extend_unigram(settings, words)


def _extend_byte_level(settings: Settings, words: Sequence[NewWord], adds_space: bool) -> Settings:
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
    normalizers = []
    if adds_space:  # The pre-tokenizer adds this space only after the added tokens are matched.
        any_word = _any_of(word.text for word in words) + _WORD_END
        normalizers += [  # The library cannot replace an empty match at the start of a text.
            {"type": "Prepend", "prepend": SEPARATOR},
            _replace(rf"\A{SEPARATOR}(?=(?>{any_word})(?!{END_MARK}))", " "),
            _replace(rf"\A{SEPARATOR}", ""),
        ]
    if marked:
        # ModernBERT has tokens for runs of spaces, which leave no space for the next word.
        takes_runs = any(token["content"] == "  " for token in settings["added_tokens"])
        start = _WORD_START + ("(?:(?<! )|(?<=  ))" if takes_runs else "(?<! )")
        normalizers.append(_replace(rf"{start}{_any_of(marked)}{_WORD_END}\K{END_MARK}?", END_MARK))
    if spaced:
        normalizers.append(_replace(rf"(?<=\S) (?={_any_of(spaced)}{_WORD_END})", f"{SEPARATOR} "))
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
    settings = _with_steps(settings, "decoder", after=[_replace(END_MARK, "")])
    return _with_added_tokens(settings, tokens)


def _extend_unigram(settings: Settings, words: Sequence[NewWord]) -> Settings:
    """The forms of a word are tokens that end in a mark, which only the normalizer writes.

    Added tokens would not do, because SentencePiece puts a space before the text that follows one.
    """
    any_word = _WORD_START + _any_of(word.text for word in words)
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
    mark_end = _replace(rf"{any_word}{_WORD_END}\K", END_MARK)
    settings = _with_steps(settings, "normalizer", after=[mark_end])
    settings = _with_steps(settings, "pre_tokenizer", after=splitters)
    return _with_steps(settings, "decoder", before=[_replace(END_MARK, "")])


def _with_added_tokens(settings: Settings, contents: Iterable[str]) -> Settings:
    """They are matched in the normalized text. They are not special, so they can be masked."""
    vocabulary, added = settings["model"]["vocab"], list(settings["added_tokens"])
    ids = vocabulary | {token["content"]: token["id"] for token in added}
    next_id = max(ids.values()) + 1
    options = dict.fromkeys(("lstrip", "rstrip", "special"), False)
    options |= {"single_word": True, "normalized": True}
    for content in contents:
        added.append({"id": ids.get(content, next_id), "content": content, **options})
        next_id += content not in ids
    return settings | {"added_tokens": added}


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
