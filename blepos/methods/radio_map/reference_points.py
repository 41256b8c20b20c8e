"""Matches a survey point by its multipath pattern, which changes within a few centimetres."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from msgspec import Struct

from blepos.methods.radio_map.fingerprint import Fingerprints

type Match = tuple[int, float]  # the index of a reference point, and the log-odds of the match

NO_MATCH = -1, -math.inf

_CANDIDATE_MARGIN_DB = 15  # a point is indexed under every anchor within this of its strongest
_MAX_CELLS = 48
_CACHED_ANCHOR_COUNT = 64
_SAME_POINT_M = 0.05
_EPSILON = 1e-9
_BATCH_SIZE = 64  # bounds temporary memory
_UNDETECTED_DBM = -100
_CENTRE_DBM = -70  # keeps the sums of squares small enough for single precision
# Added by a cell that matches exactly: 1 dB of noise at the point, 7 dB of fading elsewhere.
_MATCH_LOG_ODDS = 1.7


class ReferencePoints(Struct, frozen=True):
    """The survey points that can be matched, with their fingerprints."""

    points: np.ndarray  # in grid coordinates
    cell_dbm: np.ndarray  # points × anchors × antennas × channels; 0 where not detected
    threshold: float  # a score that no false match reached in the survey


class ReferencePointMatcher:
    """Indexes reference points by anchor, so that the search time is independent of site size."""

    def __init__(self, reference_points: ReferencePoints) -> None:
        self._reference_points = reference_points
        _, _, antennas, channels = reference_points.cell_dbm.shape
        batches = np.array_split(
            reference_points.cell_dbm, len(reference_points.cell_dbm) // _BATCH_SIZE + 1
        )
        rssi_dbm = np.concatenate([*map(_compute_mean_rssi_dbm, batches)])
        is_candidate = rssi_dbm > rssi_dbm.max(axis=1, keepdims=True) - _CANDIDATE_MARGIN_DB
        # For each anchor, the strongest anchors at its candidates. Only their cells are compared.
        anchor_count = max(_MAX_CELLS // (antennas * channels), 1)
        self._compared_anchors = np.argsort(-(is_candidate.T @ rssi_dbm), kind="stable")[
            :, :anchor_count
        ]
        self._max_cell_count = self._compared_anchors.shape[1] * antennas * channels
        self._is_candidate, self._rssi_dbm = is_candidate, rssi_dbm
        self._get_candidates = lru_cache(_CACHED_ANCHOR_COUNT)(self._build_candidates)

    def match_rows(self, fingerprints: Fingerprints, rows: list[int]) -> dict[int, Match]:
        """Return `find_best_matches` for those `rows` with enough cells to reach the threshold."""
        min_cell_count = self._reference_points.threshold / _MATCH_LOG_ODDS
        if self._max_cell_count <= min_cell_count or not rows:
            return {}
        cell_counts = fingerprints.cell_count.tolist()
        rows = [row for row in rows if sum(cell_counts[row]) > min_cell_count]
        return self.find_best_matches(fingerprints, rows)

    def find_best_matches(
        self, fingerprints: Fingerprints, rows: Iterable[int], excluded: np.ndarray | None = None
    ) -> dict[int, Match]:
        """Return the best reference point and its score for each of `rows` that has a candidate.

        Training passes each row's own point in `excluded`.
        """
        rssi_dbm = np.where(fingerprints.weight, fingerprints.rssi_dbm, -np.inf)
        strongest_anchors = rssi_dbm.argmax(axis=1).tolist()
        rows_by_anchor: dict[int, list[int]] = {}
        for row in rows:
            rows_by_anchor.setdefault(strongest_anchors[row], []).append(row)
        matches = {}
        for anchor, group in (
            (anchor, anchor_rows[start : start + _BATCH_SIZE])
            for anchor, anchor_rows in rows_by_anchor.items()
            for start in range(0, len(anchor_rows), _BATCH_SIZE)
        ):
            if not (candidates := self._get_candidates(anchor)):
                continue
            compared, indices = self._compared_anchors[anchor], candidates.point_indices
            cell_dbm = (
                fingerprints.cell_dbm.take(group, 0).take(compared, 1).reshape(len(group), -1)
            )
            distances = candidates.compute_distances(cell_dbm)
            if excluded is not None:
                offsets_m = excluded[group, None] - self._reference_points.points[indices]
                is_excluded = np.abs(offsets_m).max(axis=2) < _SAME_POINT_M
                distances[is_excluded] = np.inf
            nearest = indices.take(distances.argmin(axis=1))
            reference_dbm = self._reference_points.cell_dbm.take(nearest, 0).take(compared, 1)
            scores = _compute_match_scores(cell_dbm, reference_dbm.reshape(cell_dbm.shape))
            if excluded is not None:
                scores[is_excluded.all(axis=1)] = -np.inf
            for row, index, score in zip(group, nearest.tolist(), scores.tolist(), strict=True):
                matches[row] = index, score
        return matches

    def _build_candidates(self, anchor: int) -> _CandidateSet | None:
        if not len(point_indices := np.flatnonzero(self._is_candidate[:, anchor])):
            return None
        links = point_indices[:, None], self._compared_anchors[anchor]
        cell_dbm = self._reference_points.cell_dbm[links]
        filled = np.where(cell_dbm, cell_dbm, self._rssi_dbm[links][..., None, None])
        return _CandidateSet(point_indices, filled.reshape(len(point_indices), -1))


class _CandidateSet:
    """The reference points to search when one particular anchor is the strongest."""

    def __init__(self, point_indices: np.ndarray, cell_dbm: np.ndarray) -> None:
        self.point_indices = point_indices
        centred_db = (cell_dbm.T - _CENTRE_DBM).astype(np.float32, order="C")
        self._terms = np.concatenate([centred_db**2, centred_db])

    def compute_distances(self, cell_dbm: np.ndarray) -> np.ndarray:
        """Return rows × points: values that rank the variances of the differences from `cell_dbm`.

        Only detected cells count. Subtracting the mean removes the tag's gain.
        """
        detected = np.sign(-cell_dbm)
        counts = np.add.reduce(detected, axis=1, keepdims=True, initial=_EPSILON)
        centred_db = cell_dbm - detected * (np.add.reduce(cell_dbm, 1, keepdims=True) / counts)
        # One product per row, because the rounding of a single product depends on the batch size.
        totals = detected[:, None] @ self._terms[cell_dbm.shape[1] :]
        distances: np.ndarray = (
            np.concatenate([detected, -2 * centred_db], 1)[:, None] @ self._terms
        )
        distances -= totals * totals / counts[:, None]
        return distances[:, 0]


def _compute_mean_rssi_dbm(cell_dbm: np.ndarray) -> np.ndarray:
    """Return points × anchors: the mean of the detected cells of `cell_dbm`."""
    cell_dbm = cell_dbm.astype(np.float32)
    total_dbm, detected = (np.einsum("ijkl->ij", each) for each in (cell_dbm, np.sign(-cell_dbm)))
    mean_dbm: np.ndarray = np.where(detected, total_dbm / np.maximum(detected, 1), _UNDETECTED_DBM)
    return mean_dbm


def _compute_match_scores(cell_dbm: np.ndarray, reference_dbm: np.ndarray) -> np.ndarray:
    """Return the log-odds that each row of `cell_dbm` was measured where `reference_dbm`'s was.

    The distribution is heavy-tailed, because a passing person disturbs a few cells.
    """
    reference_dbm = reference_dbm.astype(np.float32)
    is_shared, difference_db = np.sign(cell_dbm * reference_dbm), cell_dbm - reference_dbm
    counts = np.add.reduce(is_shared, axis=1, initial=_EPSILON)
    difference_db -= (np.vecdot(difference_db, is_shared) / counts)[:, None]
    penalties = np.log1p(difference_db * difference_db)
    scores: np.ndarray = _MATCH_LOG_ODDS * counts - np.vecdot(penalties, is_shared)
    return scores
