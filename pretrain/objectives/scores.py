"""The scores of a supervised task, from its labels and a model's predictions.

scikit-learn and SciPy are imported only when they are needed, since that takes a second.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from pretrain.data.readers.tasks import ENTITY_TAG


def class_scores(labels: Sequence[Any], predicted: Sequence[Any]) -> dict[str, float]:
    from sklearn.metrics import accuracy_score, f1_score

    # The user cannot act on scikit-learn's remarks, such as that there are many classes.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return {
            "accuracy": float(accuracy_score(labels, predicted)),
            "macro_f1": float(f1_score(labels, predicted, average="macro")),
        }


def correlations(labels: Any, predicted: Any) -> dict[str, float]:
    """They are NaN if all predictions are the same."""
    from scipy.stats import pearsonr, spearmanr

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return {
            "spearman": float(spearmanr(predicted, labels).statistic),
            "pearson": float(pearsonr(predicted, labels).statistic if len(labels) > 1 else "nan"),
        }


def tag_scores(
    tags: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Each sentence has a list. An entity is right only if its type and both of its ends are."""
    expected, found = _entities(tags), _entities(predicted)
    right = len(expected & found)
    pairs = [pair for both in zip(tags, predicted, strict=True) for pair in zip(*both, strict=True)]
    return {
        "f1": 2 * right / max(1, len(expected) + len(found)),
        "precision": right / max(1, len(found)),
        "recall": right / max(1, len(expected)),
        "accuracy": sum(tag == guess for tag, guess in pairs) / len(pairs),
    }


def _entities(sentences: Sequence[Sequence[str]]) -> set[tuple[int, str, int, int]]:
    """The sentence, the type, and the first and last word of each entity.

    As in CoNLL's scorer, an I- tag that continues no entity begins one. Tags without prefixes, such
    as parts of speech, stand for one word each.
    """
    distinct = {tag for tags in sentences for tag in tags}
    has_prefixes = all(map(ENTITY_TAG.fullmatch, distinct))
    entities: list[tuple[int, str, int, int]] = []
    for number, tags in enumerate(sentences):
        open_type = None
        for position, tag in enumerate(tags):
            prefix, kind = (tag[0], tag[2:]) if has_prefixes or tag == "O" else ("S", tag)
            if prefix in "IMEL" and kind == open_type:
                entities[-1] = (*entities[-1][:3], position)
            elif prefix != "O":
                entities.append((number, kind, position, position))
            open_type = kind if prefix in "BIM" else None
    return set(entities)
