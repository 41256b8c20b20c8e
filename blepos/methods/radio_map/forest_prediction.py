"""The forest's input features, and the aggregation of its trees' predictions."""

import numpy as np

from blepos.methods.forest import Forest

_UNDETECTED_DBM = np.array(-200, np.float32)
_MIN_RELATIVE_DB = np.array(-70, np.float32)  # relative to the strongest anchor
# An anchor's centroid weight falls by a factor of e per this many dB, roughly as 1 / distance.
_CENTROID_SCALE_DB = np.array(7, np.float32)


def compute_forest_features(
    rssi_dbm: np.ndarray, detected: np.ndarray, centres: np.ndarray
) -> np.ndarray:
    """Return the weighted centroid of `centres`, the strongest RSSI, and `rssi_dbm` relative to it.

    Relative RSSI is invariant to the tag's gain. The centroid lets a tree halve a large site at
    each split.
    """
    rssi_dbm = np.where(detected, rssi_dbm, _UNDETECTED_DBM)
    strongest_dbm = np.maximum.reduce(rssi_dbm, axis=1, keepdims=True)
    relative_db = np.maximum(rssi_dbm - strongest_dbm, _MIN_RELATIVE_DB)
    weights = np.exp(relative_db / _CENTROID_SCALE_DB)
    centroid = (weights[:, None] @ centres)[:, 0] / np.add.reduce(weights, axis=1, keepdims=True)
    return np.concatenate((centroid, strongest_dbm, relative_db), axis=1, dtype=np.float32)


def predict_points(forest: Forest, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the trees' median point for `features`, and their mean squared distance from it."""
    predictions = forest.predict_per_tree(features).swapaxes(1, 2).astype(np.float32, order="C")
    predictions.sort()
    median = predictions[..., predictions.shape[2] // 2]
    deviations = (predictions[:, :2] - median[:, :2, None]).reshape(len(predictions), -1)
    return median, np.vecdot(deviations, deviations) / predictions.shape[2]
