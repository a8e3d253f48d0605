"""Labels: spelling them in one way, and deciding which labelled pairs match."""

import math
import re
from collections.abc import Mapping, Sequence

from pretrain.config.values import describe
from pretrain.data.readers.fields import checked_text, field_of, is_blank, is_tag, required_field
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
VERDICT = re.compile(
    r"(no[nt]?[ _-]?|ir|in|un|dis|mis)?(entail(ment|s)|contradict(ion|s)|neutral|relevant|match"
    r"|duplicate|similar|related|paraphrase|correct|same|different|pos(itive)?|neg(ative)?|good|bad)"
    r"|true|false|y(es)?|no?|[+-]?[01]([.,]0+)?|-0[.,]\d+",
    re.IGNORECASE,
)
MOST_CLASSES = 5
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
        return float({"true": 1, "false": 0, "yes": 1, "no": 0}.get(label.lower(), label))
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


def labels_in(value: object) -> list[object]:
    """A table's cell may hold a list as JSON, Python or NumPy prints it."""
    if isinstance(value, str) and value.startswith("["):
        return list(re.findall(r"""[^\s,'"\[\]]+""", value))
    return value if isinstance(value, list) else [value]


def _distinct(value: object) -> set[str]:
    return {str(label).strip() for label in labels_in(value) if not is_blank(label)}


class PairLabels:
    """Finds the field that says whether a pair matches, and refuses to guess what a label means."""

    def __init__(self, file: InputFile, has_negatives: bool) -> None:
        self.section, self.wanted = file.section, file.options.match_labels
        self.are_ignored, self.has_negatives = self.wanted == ["all"], has_negatives
        self.field = None if self.are_ignored else file.options.label_field
        self.is_first_the_match = False  # A list with a reranker's scores starts with its positive.
        # A field that only might hold labels does no harm until it has shown a second value.
        self.doubtful: dict[str, set[str]] = {}

    def look_among(self, others: Mapping[str, Sequence[object]]) -> None:
        """`others` has the first values of the fields that hold neither texts nor ids."""
        if self.field or self.are_ignored:
            return
        clear = []
        for name, values in others.items():
            labels = set().union(*map(_distinct, values))
            numbers = set(map(number_in, labels))
            is_binary = numbers <= {-1, 0, 1}
            # Beside negatives, a score is a teacher's, and changes no text's role.
            if not labels or (self.has_negatives and not (is_binary or self.wanted)):
                continue
            has_decimals = any(number % 1 for number in numbers)
            are_lists = any(len(labels_in(value)) > 1 for value in values)
            if (
                name.lower() in ("score", "scores")
                and are_lists
                and has_decimals
                and not self.wanted
            ):
                self.is_first_the_match = True
                continue
            is_like = bool(LIKE_LABEL.fullmatch(name) or (name.isdecimal() and is_tag(values)))
            # Whole numbers above 1 are usually counts, unless their column has no name or decimals.
            has_scale = name.isdecimal() or has_decimals
            are_like = [
                VERDICT.fullmatch(n) or (has_scale and 0 <= number_in(n) <= 10) for n in labels
            ]
            # Among a few classes, one that sounds like a verdict is enough.
            is_like = is_like or (any if len(labels) <= MOST_CLASSES else all)(are_like)
            if self.wanted or is_like:
                self.doubtful[name] = set()
                if _MATCH_NAME.fullmatch(name) or (name.isdecimal() and is_binary and 1 in numbers):
                    clear.append(name)
        if len(self.doubtful) == 1 and self.wanted:
            clear = [*self.doubtful]
        if clear and (len(self.doubtful) == 1 or not clear[0].isdecimal()):
            self.field, self.doubtful = min(clear, key=lambda n: "label" not in n.lower()), {}

    def matches(self, place: Place, record: Mapping[str, object], count: int) -> list[bool]:
        """Whether each of the record's `count` candidates matches its anchor."""
        key = f"{self.section}.match_labels"
        for name, seen in self.doubtful.items():
            seen |= _distinct(field_of(record, name))
            if len(seen) > 1:
                raise InputError(
                    f"{place}: '{name}' has values such as {sorted(seen)[:3]!s:.80}, which may "
                    f"say whether a pair matches. If so, set {self.section}.label_field={name}, "
                    f"and name the labels of matches in {key}. If all pairs match, set {key}=all."
                )
        if not self.field:
            return [True] + [not self.is_first_the_match] * (count - 1)
        value = required_field(record, self.field, f"If all pairs match, set {key}=all.")
        labels = [as_label(self.field, label) for label in labels_in(value)]
        for label in () if self.wanted else labels:
            if number_in(label) not in (-1, 0, 1):
                raise InputError(
                    f"{place}: '{self.field}' holds {describe(label)}, so it is not clear which "
                    f"pairs match. Name their labels, as in {key}=entailment, or their lowest "
                    f"score, as in {key}=4+. If all pairs match, set {key}=all."
                )
        if len(labels) not in (1, count):
            raise ValueError(
                f"'{self.field}' has {len(labels)} labels for {count} texts. Give each text one."
            )
        return [is_among(label, self.wanted or ["1"]) for label in labels] * (count // len(labels))
