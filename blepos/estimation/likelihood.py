"""The Gaussian likelihood of RSSI residuals that share an unknown gain.

A tag's gain, or the shadowing by a body, adds the same g ~ N(0, s²) to the RSSI at every anchor.
For residuals r = g + noise, where the noise has the precision w, marginalising g gives

    −2 log p = Σ w r² − (Σ w r)² / (Σ w + 1/s²) + log(1 + s² Σ w) − Σ log w + constant

A *cost* is this value, or the terms of it that differ between the alternatives being compared.
"""

import numpy as np


def subtract_gain_term(
    square_sum: np.ndarray, residual_sum: np.ndarray, gain_precision: np.ndarray
) -> np.ndarray:
    """Return Σ w r² − (Σ w r)² / (Σ w + 1/s²), in the shape of its second term.

    `square_sum` is Σ w r², `residual_sum` is Σ w r, and `gain_precision` is Σ w + 1/s².
    """
    cost: np.ndarray = np.square(residual_sum) / gain_precision
    np.subtract(square_sum, cost, out=cost)
    return cost


def compute_residual_cost(
    residual_db: np.ndarray, precision: np.ndarray, gain_std_db: float
) -> np.ndarray:
    """Return the terms of the cost that depend on `residual_db`, whose last axis is the anchor."""
    weighted = residual_db * precision
    gain_precision = precision.sum(axis=-1) + gain_std_db**-2
    return subtract_gain_term(np.vecdot(weighted, residual_db), weighted.sum(-1), gain_precision)


def build_precision_matrix(precision: np.ndarray, gain_std_db: float) -> np.ndarray:
    """Return the anchors × anchors matrix P for which rᵀ P r is `compute_residual_cost`."""
    gain_precision = precision.sum() + gain_std_db**-2
    return np.diag(precision) - np.outer(precision, precision) / gain_precision


def compute_pairwise_cost(
    rssi_db: np.ndarray,
    row_precision: np.ndarray,
    mean_db: np.ndarray,
    gain_std_db: float,
    mean_precision: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole cost and the posterior mean gain of every row under every mean.

    `rssi_db` and `row_precision` are rows × anchors, with a precision of 0 where there is no
    detection. `mean_db` and `mean_precision` are means × anchors. w is the product of the two
    precisions. The squares are expanded into matrix products, so in single precision the caller
    must centre the RSSI near 0.
    """
    if mean_precision is None:
        mean_precision = np.ones_like(mean_db[:1])
    weighted_rssi, weighted_mean = row_precision * rssi_db, mean_precision * mean_db
    total_precision = row_precision @ mean_precision.T
    gain_precision = total_precision + gain_std_db**-2
    residual_sum = weighted_rssi @ mean_precision.T - row_precision @ weighted_mean.T
    cost = row_precision @ (weighted_mean * mean_db).T - 2 * weighted_rssi @ weighted_mean.T
    cost += (weighted_rssi * rssi_db) @ mean_precision.T
    cost = subtract_gain_term(cost, residual_sum, gain_precision)

    is_detected = row_precision > 0
    log_precision = np.log(np.where(is_detected, row_precision, 1)).sum(axis=1, keepdims=True)
    log_precision = log_precision + is_detected @ np.log(mean_precision).T
    cost += np.log1p(total_precision * gain_std_db**2) - log_precision
    return cost, residual_sum / gain_precision
