"""The similarity of embeddings, by the function that a sentence-transformers model names."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DECIMALS = 12  # Identical texts must tie, and rounding errors would rank them.
_NORM_OF_DISTANCE = {"manhattan": 1, "euclidean": 2}
Rows = NDArray[np.float64]


@dataclass(frozen=True)
class SimilarityFunction:
    """It compares rows that `prepared` has returned. A distance counts as a negative similarity."""

    name: str = "cosine"

    def prepared(self, embeddings: NDArray[np.float32]) -> Rows:
        rows = embeddings.astype(np.float64)
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows / np.where(norms, norms, 1) if self.name == "cosine" else rows

    def of_each_pair(self, left: Rows, right: Rows) -> Rows:
        if norm := _NORM_OF_DISTANCE.get(self.name):
            return np.asarray(-np.linalg.norm(left - right, norm, axis=1))
        return np.asarray((left * right).sum(axis=1).round(DECIMALS))

    def of_all_pairs(self, left: Rows, right: Rows) -> Rows:
        from scipy.spatial.distance import cdist

        if norm := _NORM_OF_DISTANCE.get(self.name):
            return np.asarray(-cdist(left, right, "minkowski", p=norm))
        return (left @ right.T).round(DECIMALS)
