"""Basis functions that limit the size and shape of corrections to one anchor's map."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from blepos.training.radio_map.path_loss import PathLoss

# Prior standard deviations of an anchor's offset and of its smooth correction field.
_SURVEYED_STD_DB = 2.0, 1.2  # between two days
_UNSURVEYED_STD_DB = 5.0, 2.5  # between boards of one model, and of shadowing
_NEW_ANCHOR_STD_DB = 15.0, 2.5  # wide, because the survey tag's gain is unknown
_SLOPE_STD_FACTOR = 0.3  # of the survey prior: an unconstrained slope would stretch the map
_LENGTH_SCALE_M = 4.0
_KNOT_COUNT, _KNOT_CANDIDATE_COUNT = 64, 500
_AXIS_SCALE = np.array([1, 1, 100])


@dataclass(frozen=True)
class CorrectionBasis:
    """An offset, a Gaussian process on `knots` and, for an unsurveyed anchor, path loss terms."""

    knots: np.ndarray
    whitening: np.ndarray
    offset_db: float
    path_loss: PathLoss | None

    @classmethod
    def from_map(
        cls,
        cell_points: np.ndarray,
        rssi_dbm: np.ndarray,
        path_loss: PathLoss | None,
        is_new_anchor: bool,
    ) -> Self:
        """Return a basis with knots among the `cell_points` where `rssi_dbm` is strongest."""
        offset_db, field_db = (
            _NEW_ANCHOR_STD_DB
            if is_new_anchor
            else _UNSURVEYED_STD_DB
            if path_loss
            else _SURVEYED_STD_DB
        )
        knots = _select_knots(
            cell_points[np.argsort(-rssi_dbm, kind="stable")[:_KNOT_CANDIDATE_COUNT]]
        )
        root = np.linalg.cholesky(_compute_matern_kernel(knots, knots) + 1e-4 * np.eye(len(knots)))
        return cls(knots, field_db * np.linalg.inv(root).T, offset_db, path_loss)

    def build_design_matrix(self, points: np.ndarray) -> np.ndarray:
        """Return points × terms, scaled so that each coefficient has unit prior variance."""
        terms = [np.full((len(points), 1), self.offset_db)]
        terms.append(_compute_matern_kernel(points, self.knots) @ self.whitening)
        if self.path_loss:
            point_terms, knot_terms = (
                self.path_loss.predict_rssi(positions)[1][:, 1:]
                for positions in (points, self.knots)
            )
            point_terms[:, 0] = (point_terms[:, 0] - knot_terms[:, 0].mean()) * _SLOPE_STD_FACTOR
            terms.append(point_terms)
        return np.hstack(terms, dtype=np.float32)


def _compute_matern_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the Matérn 3/2 correlation between the points `a` and `b`."""
    scaled = np.minimum(cdist(a * _AXIS_SCALE, b * _AXIS_SCALE) * 3**0.5 / _LENGTH_SCALE_M, 30)
    return np.asarray((1 + scaled) * np.exp(-scaled))


def _select_knots(points: np.ndarray) -> np.ndarray:
    """Return up to `_KNOT_COUNT` of `points` by farthest-point sampling."""
    knots, gap_m = [], np.full(len(points), np.inf)
    for _ in range(min(_KNOT_COUNT, len(points))):
        knots.append(points[gap_m.argmax()])
        gap_m = np.minimum(gap_m, np.linalg.norm(points - knots[-1], axis=1))
    return np.array(knots)
