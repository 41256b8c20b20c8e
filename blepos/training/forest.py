"""Converts scikit-learn forests to the flat arrays that the service uses for inference."""

import numpy as np
from sklearn.ensemble import BaseEnsemble

from blepos.methods.forest import Forest


def flatten_forest(forest: BaseEnsemble) -> Forest:
    """Return the trees of `forest` as one node array, in which each leaf is its own child."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
    is_leaf = children[:, :1] < 0
    children += roots.repeat([tree.node_count for tree in trees])[:, None]
    exact_threshold = np.concatenate([tree.threshold for tree in trees])
    # Features are float32, so a threshold rounded down to float32 gives the same split.
    threshold = exact_threshold.astype(np.float32)
    threshold = np.where(threshold > exact_threshold, np.nextafter(threshold, -np.inf), threshold)
    value = np.concatenate([tree.value.reshape(tree.node_count, -1) for tree in trees])
    return Forest(
        roots=roots.astype(np.int32),
        feature=np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int16),
        threshold=threshold,
        children=np.where(is_leaf, np.arange(len(is_leaf))[:, None], children).astype(np.int32),
        value=(value * is_leaf).astype(np.float32),
        depth=max(tree.max_depth for tree in trees),
    )
