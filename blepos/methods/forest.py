"""A random forest stored as flat arrays, and evaluated with NumPy alone."""

from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct

MAX_DEPTH = 200
_MAX_LISTED_NODES = 30_000  # as lists, a node takes about 130 bytes
_MAX_PYTHON_TRAVERSALS = 40  # rows × trees up to which pure Python is faster than NumPy


class Forest(Struct, frozen=True, dict=True):
    """The nodes of all trees in one list. A leaf is its own child, so traversal stops there."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray  # nodes × 2: the child for feature ≤ threshold, then for > threshold
    value: np.ndarray  # nodes × outputs
    depth: int

    def __post_init__(self) -> None:
        nodes = np.arange(len(self.feature))[:, None]
        is_leaf = (self.children == nodes).all(axis=1, keepdims=True)
        is_forward_edge = (nodes < self.children) & (self.children < len(nodes))
        if not (is_leaf | is_forward_edge).all() or not 0 <= self.depth <= MAX_DEPTH:
            raise ValueError("its forest has a cycle, an invalid child index or an invalid depth")

    def predict_per_tree(self, features: np.ndarray) -> np.ndarray:
        """Return each tree's output for `features`, as rows × trees × outputs.

        The mean over trees equals scikit-learn's `predict`.
        """
        row_count, feature_count = features.shape
        if 0 < row_count * len(self.roots) <= _MAX_PYTHON_TRAVERSALS:
            leaves = np.array([*map(self._find_leaves, features.tolist())], np.intp)
            return np.asarray(self.value.take(leaves, axis=0))
        row_starts = np.arange(0, row_count * feature_count, feature_count)[:, None]
        nodes = np.tile(self.roots, (row_count, 1))
        for _ in range(self.depth):
            split_values = features.take(self.feature.take(nodes) + row_starts)
            nodes = self.children.take(2 * nodes + (split_values > self.threshold.take(nodes)))
        return np.asarray(self.value.take(nodes, axis=0))

    def _find_leaves(self, features: list[float]) -> list[int]:
        """Return the leaf index that one row of `features` reaches in each tree."""
        leaves, (roots, feature, threshold, below, above) = [], self._views
        for node in roots:
            while True:
                child = above[node] if features[feature[node]] > threshold[node] else below[node]
                if child == node:
                    break
                node = child
            leaves.append(node)
        return leaves

    @cached_property
    def _views(self) -> list[Any]:
        """The arrays as lists, or if large as memory views. Python reads both faster."""
        arrays = self.roots, self.feature, self.threshold, *self.children.T
        if len(self.feature) <= _MAX_LISTED_NODES:
            return [array.tolist() for array in arrays]
        return [memoryview(np.array(array, array.dtype.name)) for array in arrays]
