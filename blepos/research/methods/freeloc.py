"""FreeLoc: fingerprints of pairwise RSSI order, which do not depend on the tag's gain."""

from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from blepos.core.readings import Readings
from blepos.research.methods.base import (
    Count,
    Examples,
    Grid,
    OnLevels,
    Predict,
    rank_anchors,
    select_best_points,
)
from blepos.research.methods.recording import compute_mean_rssi, mark_changes
from blepos.training.radio_map.samples import WALK_BIN_M

_PEAK_WIDTH_DB = 5  # readings further than this from the mode are ignored


def compute_peak_rssi(readings: Readings, time: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return each anchor's mean over the readings near its mode. The strongest mode wins a tie."""
    link = np.ravel_multi_index((readings.row, readings.anchor), shape)
    loss_db = np.rint(-readings.rssi_dbm).astype(np.intp)
    bin_keys, count = np.unique(link * 256 + loss_db, return_counts=True)
    bin_link, bin_db = np.divmod(bin_keys[np.lexsort((-count, bin_keys // 256))], 256)
    peak_db, is_mode = np.zeros(shape[0] * shape[1]), mark_changes(bin_link)
    peak_db[bin_link[is_mode]] = bin_db[is_mode]
    is_near_peak = abs(loss_db - peak_db[link]) <= _PEAK_WIDTH_DB
    return compute_mean_rssi(readings.select_subset(is_near_peak), time[is_near_peak], shape)


class Freeloc(OnLevels, frozen=True):
    """A point's score counts the anchor pairs with a − b > `delta` in both survey and query."""

    delta: Annotated[float, Meta(ge=0, le=100)] = 10.0  # in dB
    flagged: Count = 2  # a candidate point must share one of this many strongest anchors

    grid: ClassVar[Grid] = {"delta": range(1, 16)}
    statistic = staticmethod(compute_peak_rssi)

    def learn(self, examples: Examples) -> Predict:
        survey_points, weaker, flags = self._build_fingerprints(examples)

        def predict(rssi_dbm: np.ndarray) -> np.ndarray:
            match_count = sum(
                self._find_weaker_anchors(rssi_dbm, anchor).astype(np.float32) @ stored.T
                for anchor, stored in enumerate(weaker)
            )
            is_candidate = self._flag_strongest_anchors(rssi_dbm) @ flags.T
            points = select_best_points(np.where(is_candidate, match_count, -1), survey_points)
            return np.where(is_candidate.any(axis=1, keepdims=True), points, np.nan)

        return predict

    def _build_fingerprints(self, examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Build a fingerprint per tag and survey point, and merge each point's by union."""
        recording = examples.recording
        survey_points, point_of_stop = recording.group_survey_points(WALK_BIN_M)
        stop, tag_count, anchors = (
            recording.readings.row,
            recording.tag.max() + 1,
            recording.anchors,
        )
        visits, visit = np.unique(
            point_of_stop[stop] * tag_count + recording.tag[stop], return_inverse=True
        )
        readings = recording.readings._replace(row=visit)
        rssi_dbm = self.preprocess_rssi(
            compute_peak_rssi(readings, recording.time, (len(visits), len(anchors)))
        )
        first_indices = np.flatnonzero(mark_changes(visits // tag_count))
        weaker = np.array(
            [self._find_weaker_anchors(rssi_dbm, anchor) for anchor in range(len(anchors))]
        )
        flags = np.logical_or.reduceat(self._flag_strongest_anchors(rssi_dbm), first_indices)
        return survey_points, np.logical_or.reduceat(weaker, first_indices, axis=1), flags

    def _find_weaker_anchors(self, rssi_dbm: np.ndarray, anchor: int) -> np.ndarray:
        threshold_dbm: np.ndarray = rssi_dbm[:, [anchor]] - self.delta
        return np.asarray(rssi_dbm < threshold_dbm)

    def _flag_strongest_anchors(self, rssi_dbm: np.ndarray) -> np.ndarray:
        return np.asarray((rank_anchors(rssi_dbm) < self.flagged) & np.isfinite(rssi_dbm))
