"""Labels: spelling them in one way, and deciding which labelled pairs match."""

import math
import re
from collections.abc import Mapping, Sequence

from pretrain.config.values import describe
from pretrain.data.readers.fields import (
    LIKE_NEGATIVES,
    checked_text,
    field_of,
    is_blank,
    is_tag,
    required_field,
)
from pretrain.data.readers.input_file import InputFile, Place
from pretrain.errors import InputError

# Under these names, 1 and true mean that the texts match.
_MATCH_NAME = re.compile(
    r"(.*\.)?((is|gold|similarity|relevance|relatedness)[ _-]?)?(labels?|scores?|target|y|gold"
    r"|match|same|sim(ilar(ity)?)?|rel(evant|evance|ated(ness)?)?|duplicate|paraphrase|correct"
    r"|selected|positive|judge?ment)",
    re.IGNORECASE,
)
# Under these, they may mean anything, as they do in `spam_label` and in `not_relevant`.
LIKE_LABEL = re.compile(
    rf"(.*[ _.-])?(labels?|score|rating|grade|relevan(t|ce)|similarity)|{_MATCH_NAME.pattern}",
    re.IGNORECASE,
)
_YES_OR_NO = re.compile(r"(?P<yes>\+?1([.,]0+)?|true|yes)|(-1|0)([.,]0+)?|false|no", re.IGNORECASE)
VERDICT = re.compile(
    r"(no[nt]?[ _-]?|ir|in|un|dis|mis)?(entail(ment|s)|contradict(ion|s)|neutral|relevant|match"
    r"|duplicate|similar|related|paraphrase|correct|same|different|pos(itive)?|neg(ative)?|good|bad)"
    rf"|{_YES_OR_NO.pattern}",
    re.IGNORECASE,
)
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def as_label(name: str, value: object) -> str:
    """Formats write a label or an id differently, so 3, "3" and 3.0 are one, as are booleans."""
    if is_blank(value):
        raise ValueError(f"'{name}' is empty. Fill it in.")
    if isinstance(value, (list, dict, bytes)):
        raise ValueError(
            f"'{name}' holds {describe(value)}. It must be one string, number or boolean."
        )
    text = checked_text(name, str(value)).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0", text) else text


def number_in(label: str) -> float:
    """The result is NaN if the label is not a number."""
    if not _MAY_BE_THOUSANDS.fullmatch(label):
        label = label.replace(",", ".")  # Many countries' spreadsheets write a decimal comma.
    try:
        return float({"true": "1", "false": "0"}.get(label.lower(), label))
    except ValueError:
        return math.nan


def as_number(name: str, value: object) -> float:
    if not math.isfinite(number := number_in(as_label(name, value))):
        raise ValueError(
            f"'{name}' holds {describe(value)}, not a number. Write it as in 3 or 0.75."
        )
    return number


def is_among(label: str, wanted: Sequence[str]) -> bool:
    """`4+` stands for every number from 4 up."""
    number = number_in(label)
    return any(
        label.casefold() == each.casefold()
        or number == number_in(each)
        or (each.endswith("+") and number >= number_in(each[:-1]))
        for each in wanted
    )


def _labels_in(value: object) -> list[object]:
    """A table's cell may hold a list as JSON, Python or NumPy prints it."""
    if isinstance(value, str) and value.startswith("["):
        return list(re.findall(r"""[^\s,'"\[\]]+""", value))
    return value if isinstance(value, list) else [value]


class PairLabels:
    """Finds the field that says whether a pair matches, and refuses to guess what a label means."""

    def __init__(self, file: InputFile, has_negatives: bool, names_positive: bool) -> None:
        """The flags say that the file has a field of negatives, and one that is called positive."""
        self.section, self.wanted = file.section, file.options.match_labels
        self.are_ignored = self.wanted == ["all"]
        self.field = None if self.are_ignored else file.options.label_field
        self.has_negatives, self.names_positive = has_negatives, names_positive
        # A field that might hold labels does no harm while it has a single value, which is here.
        self.doubtful: dict[str, str | None] = {}

    def look_among(self, unused: Mapping[str, Sequence[object]]) -> None:
        """`unused` has the first values of fields that are not a part of the pair."""
        if self.field or self.are_ignored:
            return
        ranks = {}
        for name, values in unused.items():
            items = (item for value in values for item in _labels_in(value))
            labels = [str(item).strip() for item in items if not is_blank(item)]
            if labels and self._may_be_labels(name, labels):
                self.doubtful[name] = None
                is_binary = all(map(_YES_OR_NO.fullmatch, labels))
                is_clear = name.isdecimal() and is_binary and is_among("1", labels)
                if _MATCH_NAME.fullmatch(name) or is_clear:
                    ranks[name] = (name.isdecimal(), "label" not in name.lower(), not is_binary)
        best = min(ranks, key=ranks.__getitem__, default=None)
        if len(self.doubtful) == 1 and (best or self.wanted):
            best = next(iter(self.doubtful))
        elif best and best.isdecimal():
            best = None
        if best:
            self.field, self.doubtful = best, {}

    def _may_be_labels(self, name: str, labels: Sequence[str]) -> bool:
        def all_match(pattern: str) -> bool:
            return all(re.fullmatch(pattern, label) for label in labels)

        if all(map(VERDICT.fullmatch, labels)):
            return not re.search("(_|^(doc|[pq])?)(id|idx|index|rank)$|^unnamed|^$", name.lower())
        if self.has_negatives and not self.wanted:
            return False  # Beside negatives, a score is a teacher's and changes no text's role.
        if LIKE_LABEL.fullmatch(name) and not LIKE_NEGATIVES.search(name):
            return "label" in name.lower() or is_tag(labels) or all_match(r"[!-~]{1,40}")
        if name.isdecimal():
            if labels == [str(n + 1) for n in range(len(labels))]:
                return False  # These are the numbers of the rows.
            return all_match(r"-?\d([.,]\d+)?|10") or (is_tag(labels) and len(set(labels)) > 1)
        is_graded = all_match(r"-?\d([.,]\d+)?") and not all_match(r"-?\d(\.0)?")
        return is_graded and not self.names_positive

    def matches(self, place: Place, record: Mapping[str, object], count: int) -> list[bool]:
        """Whether each of the record's `count` candidates matches its anchor."""
        for name in self.doubtful:
            self._check_constant(place, name, field_of(record, name))
        if not self.field:
            return [True] * count
        remedy = f"Add it. If every pair matches, set {self.section}.match_labels=all."
        value = required_field(record, self.field, remedy)
        labels = [as_label(self.field, label) for label in _labels_in(value)]
        matches = [self._is_match(place, label) for label in labels]
        if len(matches) not in (1, count):
            raise ValueError(
                f"'{self.field}' has {len(matches)} labels for {count} texts. Give each text one."
            )
        return matches * (count // len(matches))

    def _check_constant(self, place: Place, name: str, value: object) -> None:
        for label in (str(item) for item in _labels_in(value) if not is_blank(item)):
            if (first := self.doubtful[name]) not in (None, label):
                raise InputError(
                    f"{place}: '{name}' has values such as {describe(first)} and "
                    f"{describe(label)}, which may say whether a pair matches. If they do, set "
                    f"{self.section}.label_field={name}, and name the labels of matches in "
                    f"{self.section}.match_labels. If every pair matches, set that to all."
                )
            self.doubtful[name] = label

    def _is_match(self, place: Place, label: str) -> bool:
        if self.wanted:
            return is_among(label, self.wanted)
        if answer := _YES_OR_NO.fullmatch(label):
            return bool(answer["yes"])
        key = f"{self.section}.match_labels"
        raise InputError(
            f"{place}: '{self.field}' holds {describe(label)}, so it is not clear which pairs "
            f"match. Name the labels of those that do, as in {key}=entailment, or the lowest "
            f"score, as in {key}=4+. If every pair matches, set {key}=all."
        )
