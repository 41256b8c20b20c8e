"""Tests whether the difference between two mean RSSI vectors exceeds that of a stationary tag."""

import numpy as np


def compute_change_chi_squared(
    change_db: np.ndarray,
    reading_count: np.ndarray,
    reading_variance_db2: np.ndarray | float,
    drift_variance_db2: np.ndarray | float,
) -> np.ndarray:
    """Return χ² = Σ change² / (drift variance + reading variance / count) over the last axis.

    For a stationary tag its mean is the number of anchors with a `reading_count` above 0. To
    compare means of m and n readings, pass the count m n / (m + n). `drift_variance_db2` is that of
    the true mean over the time between them, and so sets the time scale of the test.
    """
    precision = reading_count / (reading_count * drift_variance_db2 + reading_variance_db2)
    chi_squared: np.ndarray = np.vecdot(change_db * change_db, precision)
    return chi_squared
