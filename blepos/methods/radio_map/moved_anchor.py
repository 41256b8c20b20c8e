"""Approximates the radio map of an anchor that has moved since the survey."""

import numpy as np
from msgspec.structs import replace

from blepos.methods.radio_map.likelihood import RadioMap

_PATH_LOSS_ERROR_DB = 6.0  # of a distance-only model that ignores walls
UNKNOWN_FEATURE_ERROR_DB = 100.0  # large enough to make the antenna features uninformative
_HEIGHT_ABOVE_TAG_M = 1.2


def is_coordinate_correction(
    rssi_dbm: np.ndarray, before_m: np.ndarray, after_m: np.ndarray
) -> bool:
    """Return whether the survey fits the anchor's new position, so only its coordinates changed.

    `rssi_dbm` and the distances `before_m` and `after_m` have one value per grid cell.
    """
    return _fit_path_loss(rssi_dbm, after_m)[1] <= _fit_path_loss(rssi_dbm, before_m)[1]


def relocate_anchor(
    radio: RadioMap, anchor: int, before_m: np.ndarray, after_m: np.ndarray
) -> RadioMap:
    """Return `radio` with the path-loss model of `anchor` evaluated at the distances `after_m`.

    The anchor's other survey data is discarded.
    """
    rssi_dbm, error_db = radio.rssi_dbm.copy(), radio.rssi_error_db.copy()
    feature_error_db = radio.feature_error_db.copy()
    rssi_dbm[:, anchor] = (
        _build_design_matrix(after_m) @ _fit_path_loss(rssi_dbm[:, anchor], before_m)[0]
    )
    error_db[anchor] = max(error_db[anchor], _PATH_LOSS_ERROR_DB)
    feature_error_db[:, anchor] = UNKNOWN_FEATURE_ERROR_DB
    return replace(
        radio, rssi_dbm=rssi_dbm, rssi_error_db=error_db, feature_error_db=feature_error_db
    )


def _fit_path_loss(rssi_dbm: np.ndarray, distance_m: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit RSSI = a − 10 n log₁₀ d with n ≥ 0. Return (a, n) and the mean squared error."""
    design_matrix = _build_design_matrix(distance_m)
    coefficients = np.linalg.lstsq(design_matrix, rssi_dbm)[0]
    if coefficients[1] < 0:
        coefficients = np.array([rssi_dbm.mean(), 0])
    return coefficients, float(np.mean((rssi_dbm - design_matrix @ coefficients) ** 2))


def _build_design_matrix(distance_m: np.ndarray) -> np.ndarray:
    decades = np.log10(np.hypot(distance_m, _HEIGHT_ABOVE_TAG_M))
    return np.column_stack([np.ones_like(decades), -10 * decades])
