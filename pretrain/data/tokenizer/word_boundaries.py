"""Finding words where a tokenizer's word boundaries are wrong.

WordPiece takes each Chinese character for a word, even if spaces mark longer words. Byte-level BPE
ends a word at each vowel sign of Hindi. Unigram takes a whole sentence without spaces for one word.
So in such text the boundaries come from the characters: a word that spaces mark is whole, and where
the words are unknown, each token is a word.

Chinese, Japanese and Thai also have spaces between phrases and around foreign words. A stretch
between spaces is therefore a word only if it is short. Lengths are counted in Chinese characters.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# These are the scripts that have no spaces between words, as ranges for a regular expression.
HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# These are the Japanese kana, Bopomofo and Yi.
SYLLABARIES = "\u3041-\u312f\u31f0-\u31ff\uff66-\uff9f\ua000-\ua48f"
# These are Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts, Balinese and Javanese.
ABUGIDAS = "\u0e00-\u109f\u1780-\u17ff\u1950-\u19ff\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9df"

LONGEST_USUAL_WORD = 4
LONGEST_SEGMENTED_WORD = 10  # This applies in a line that a word segmenter has put spaces in.
LONGEST_LONE_WORD = 30  # This counts the characters of any script, in a line with few spaces.

_LETTER_LENGTHS = {f"[{HAN}]": 1.0, f"[{SYLLABARIES}]": 0.5, f"[{ABUGIDAS}]": 0.4}
_SPACE, _OTHER, _LETTER, _MARK, _UNSPACED_LETTER = range(5)
_JOINERS = "\u200c\u200d"
# This leaves out Latin, Greek, Cyrillic and the common symbols, which keeps such text fast.
_UNUSUAL = re.compile(
    f"[\u0300-\u036f\u0483-\u0489\u0591-\u1dff{_JOINERS}\u2c00-\uabff\uf900-\uffdf{HAN}"
    "\U00010000-\U0001efff]"
)


def needs_correction(text: str) -> bool:
    """Whether `correct_word_starts` could change anything in this text."""
    return _has_few_spaces(text) or not (text.isascii() or _UNUSUAL.search(text) is None)


def _has_few_spaces(text: str) -> bool:
    """Whether the average stretch between spaces is too long to be a word."""
    text = text.strip()
    return len(text) > LONGEST_LONE_WORD * (text.count(" ") + 1)


def correct_word_starts(
    texts: Sequence[str],
    token_counts: NDArray[np.int64],
    offsets: NDArray[np.int64],
    word_starts: NDArray[np.bool_],
) -> tuple[NDArray[np.bool_], int]:
    """Return whether each token starts a word, and the number of tokens in unknown words.

    `offsets` has a row for each token, with its first character and its end in its text.
    """
    sizes = np.array([len(text) + 1 for text in texts])
    kinds, letter_lengths = _classify("".join(f"{text}\n" for text in texts))
    is_unknown = _find_unknown_words(kinds, letter_lengths, sizes)

    text_starts = np.repeat(np.cumsum(sizes) - sizes, token_counts)
    starts, ends = (offsets + text_starts[:, None]).T
    before, after = kinds[starts - 1], kinds[starts]
    lower, higher = np.minimum(before, after), np.maximum(before, after)
    # The bytes of one character, and a letter and its accents, always stay together.
    may_start = (starts >= np.r_[0, ends[:-1]]) & (after != _MARK) & (lower != _SPACE)
    # A Latin word inside a Chinese sentence keeps the boundaries that the tokenizer gave it.
    is_latin = (lower == _LETTER) & (higher == _LETTER)
    is_inside_word = (lower >= _LETTER) & ~is_latin
    word_starts = (word_starts & ~is_inside_word) | (is_unknown[starts] & may_start & ~is_latin)
    word_starts |= np.diff(text_starts, prepend=-1) != 0

    # A stretch of DNA, for example, is one long word to every tokenizer.
    has_few_spaces = np.repeat(list(map(_has_few_spaces, texts)), token_counts)
    firsts = np.flatnonzero(word_starts)
    word_sizes = ends[np.r_[firsts[1:], len(ends)] - 1] - starts[firsts]
    is_overlong = (word_sizes > LONGEST_LONE_WORD)[np.cumsum(word_starts) - 1] & has_few_spaces
    word_starts |= is_overlong & may_start & (higher >= _LETTER)
    return word_starts, int(np.count_nonzero(is_unknown[ends - 1] | is_overlong))


def _find_unknown_words(
    kinds: NDArray[Any], letter_lengths: NDArray[Any], line_sizes: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """For each character, whether the stretch between spaces that holds it is more than a word."""
    is_text = kinds != _SPACE
    begins = is_text & ~np.roll(is_text, 1)
    begins[0] = begins[0] or not begins.any()  # Text of nothing but spaces is one empty stretch.
    stretches = np.maximum(np.cumsum(begins) - 1, 0)
    lengths = np.bincount(stretches, letter_lengths).round(1)
    lines = np.searchsorted(np.cumsum(line_sizes), np.flatnonzero(begins), side="right")

    def count_in_line(flags: NDArray[np.bool_]) -> NDArray[Any]:
        return np.asarray(np.bincount(lines, flags)[lines])

    is_unspaced = lengths > 0
    is_short = is_unspaced & (lengths <= LONGEST_USUAL_WORD)
    follows_unspaced = np.r_[False, is_unspaced[:-1] & (np.diff(lines) == 0)]
    is_segmented = (2 * count_in_line(is_short) > count_in_line(is_unspaced)) & (
        count_in_line(is_unspaced & follows_unspaced) > 0
    )
    is_lone = np.bincount(lines)[lines] == 1
    limits = np.select([is_lone, is_segmented], [0, LONGEST_SEGMENTED_WORD], LONGEST_USUAL_WORD)
    return np.asarray((lengths > limits)[stretches] & is_text)


def _classify(text: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The kind of each character, and what it adds to the length of a word without spaces."""
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    present = np.flatnonzero(np.bincount(codes))
    kinds, lengths = np.zeros(present[-1] + 1, np.int8), np.zeros(present[-1] + 1)
    kinds[present], lengths[present] = zip(*map(_describe, present.tolist()), strict=True)
    return kinds[codes], lengths[codes]


@cache
def _describe(code: int) -> tuple[int, float]:
    character = chr(code)
    category = unicodedata.category(character)
    if character.isspace():
        return _SPACE, 0
    is_part_of_emoji = "\ufe00" <= character <= "\ufe0f"
    if character in _JOINERS or (category in ("Mn", "Mc") and not is_part_of_emoji):
        return _MARK, 0
    if not character.isalnum():
        return _OTHER, 0
    for script, length in _LETTER_LENGTHS.items():
        if re.match(script, character):
            return _UNSPACED_LETTER, length
    return _LETTER, 0
