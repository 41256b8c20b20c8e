"""Splits readings into stationary segments, during which a tag's RSSI is constant.

A segment lasts from one step of a walk to a long rest. A stationary tag keeps one position's
shadowing and fading, so its thousands of readings are one observation. For the same reason, similar
segments share a total weight of 1.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from blepos.core.readings import Readings
from blepos.estimation.report_interval import MAX_READING_COUNT, estimate_report_interval_s
from blepos.estimation.stationarity import compute_change_chi_squared
from blepos.storage.dataset import Dataset
from blepos.storage.sample.segment import SEGMENT_DURATION_S

MAX_SEGMENTS = 1600
_FRAME_S = 3.0  # the distance walked in this time is about the position error
_READING_STD_DB = 4.0  # about the mean at one position
_DRIFT_STD_DB = 1.5  # of a stationary tag's mean RSSI, as people move around it
_MOTION_THRESHOLD = 1.4  # the mean squared z-score at which a segment ends
_MAX_STATIONARY_DEVIATION_DB = 4.5  # RMS, between a quarter of a window and the whole
_MIN_SIMILAR_WINDOWS, _MAX_COMPARED_WINDOWS = 2.5, 500  # a window is similar to itself
_CHUNK_SIZE = 128  # rows of the similarity matrix, to limit memory
_SIMILARITY_SCALE_DB = 2.5  # segments differ by less at one position, and by more between two


class StationarySegments(NamedTuple):
    """The mean RSSI vector of each stationary segment."""

    rssi_dbm: np.ndarray  # segments × anchors, NaN if undetected
    reading_counts: np.ndarray  # segments × anchors
    start_time: np.ndarray
    tag: np.ndarray

    @classmethod
    def from_unlabelled(cls, unlabelled: Dataset) -> Self:
        """Segment `unlabelled`, dropping segments no longer than the receivers' averaging window.

        A running mean of a moving tag does not correspond to any one position.
        """
        min_duration_s = float(np.median(unlabelled.mean_over_s))
        return cls.from_readings(
            unlabelled.readings,
            unlabelled.time,
            unlabelled.tag,
            len(unlabelled.anchors),
            min_duration_s,
        )

    @classmethod
    def from_readings(
        cls,
        readings: Readings,
        time: np.ndarray,
        tag: np.ndarray,
        anchor_count: int,
        min_duration_s: float = 0.0,
    ) -> Self:
        """Return the segments longer than `min_duration_s`, sorted by start time.

        `readings.row` identifies a continuous run of one tag, and `tag` has an entry per run.
        """
        link = readings.row[:MAX_READING_COUNT].astype(np.int64) * anchor_count
        link += readings.anchor[:MAX_READING_COUNT]
        frame_s = max(_FRAME_S, 1.5 * estimate_report_interval_s(link, time))
        frames_per_window = max(int(SEGMENT_DURATION_S / frame_s), 1)
        start = np.full(len(tag), np.inf)
        np.minimum.at(start, readings.row, time)
        window, frame = np.divmod(
            ((time - start[readings.row]) / frame_s).astype(np.int64), frames_per_window
        )
        span = window.max() + 1
        window_keys, window = np.unique(readings.row * span + window, return_inverse=True)
        cell, shape = (
            (window * frames_per_window + frame) * anchor_count + readings.anchor,
            (-1, frames_per_window, anchor_count),
        )
        # Deep, short fades bias a mean of amplitudes less than a mean of decibels.
        amplitude, count = (
            np.bincount(cell, weights, len(window_keys) * frames_per_window * anchor_count)
            .astype("f4")
            .reshape(shape)
            for weights in (10 ** (readings.rssi_dbm / 20), None)
        )
        run, window_offset = np.divmod(window_keys, span)
        is_segment_start = _find_segment_starts(amplitude, count)
        window_means = cls(
            _compute_mean_dbm(amplitude.sum(1), count.sum(1)), count.sum(1), start[run], tag[run]
        )
        is_segment_start[_find_stationary_windows(window_means, amplitude, count), 1:] = False
        start_frames = np.flatnonzero(is_segment_start)
        duration_s = np.add.reduceat(count.sum(axis=2).ravel() > 0, start_frames) * frame_s
        amplitude, count = (
            np.add.reduceat(a.reshape(-1, anchor_count), start_frames) for a in (amplitude, count)
        )
        run, window_offset = (
            run[start_frames // frames_per_window],
            window_offset[start_frames // frames_per_window],
        )
        start_time = (
            start[run]
            + (window_offset * frames_per_window + start_frames % frames_per_window) * frame_s
        )
        segments = cls(_compute_mean_dbm(amplitude, count), count, start_time, tag[run])
        order = np.argsort(start_time, kind="stable")
        return segments.select_rows(order[duration_s[order] > min_duration_s])

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in self))

    def subsample_rows(self, max_count: int = MAX_SEGMENTS) -> Self:
        """Return at most `max_count` evenly spaced segments."""
        total = len(self.start_time)
        return self.select_rows(np.linspace(0, total - 1, min(max_count, total)).astype(int))

    def append_rows(self, others: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(self, others, strict=True)))

    def reindex_anchors(self, target_keys: list[str], source_keys: list[str]) -> Self:
        """Return the segments with a column for each of `target_keys` instead of `source_keys`."""
        columns = np.array(
            [source_keys.index(key) if key in source_keys else -1 for key in target_keys], int
        )
        reading_counts = self.reading_counts[:, columns] * (columns >= 0)
        rssi_dbm = np.where(reading_counts > 0, self.rssi_dbm[:, columns], np.nan)
        return self._replace(rssi_dbm=rssi_dbm, reading_counts=reading_counts)

    def mask_anchors(self, anchors: Iterable[int]) -> Self:
        """Return the segments with the anchor indices `anchors` marked as undetected."""
        keep_mask = ~np.isin(np.arange(self.reading_counts.shape[1]), [*anchors])
        rssi_dbm = np.where(keep_mask, self.rssi_dbm, np.nan)
        return self._replace(rssi_dbm=rssi_dbm, reading_counts=self.reading_counts * keep_mask)

    @property
    def detected(self) -> np.ndarray:
        return np.asarray(self.reading_counts > 0)

    @property
    def noise_variance_db2(self) -> np.ndarray:
        """The variance of each mean RSSI about the true mean at its position."""
        return np.asarray(_READING_STD_DB**2 / np.maximum(self.reading_counts, 1))

    def count_similar(self, others: StationarySegments) -> np.ndarray:
        """Return, for each segment, the approximate number of `others` at the same position."""
        chunks = (
            self.select_rows(slice(start, start + _CHUNK_SIZE))
            for start in range(0, len(self.start_time), _CHUNK_SIZE)
        )
        return np.concatenate(
            [np.zeros(0), *(chunk._compute_similarity(others).sum(axis=1) for chunk in chunks)]
        )

    def _compute_similarity(self, others: StationarySegments) -> np.ndarray:
        """Return a matrix against `others` that is near 1 for the same position, and near 0
        otherwise.
        """
        (a, detected_a), (b, detected_b) = (
            (np.where(s.detected, s.rssi_dbm, 0), s.detected.astype(float)) for s in (self, others)
        )
        intersection_count = detected_a @ detected_b.T
        union_count = detected_a.sum(axis=1)[:, None] + detected_b.sum(axis=1) - intersection_count
        mean_db2 = (a**2 @ detected_b.T + detected_a @ b.T**2 - 2 * a @ b.T) / np.maximum(
            intersection_count, 1
        )
        return np.asarray(
            np.exp(-((mean_db2 / _SIMILARITY_SCALE_DB**2) ** 2))
            * (2 * intersection_count > union_count)
        )

    def compute_weights(self) -> np.ndarray:
        """Return weights that sum to about 1 over the segments at each position."""
        return np.asarray(1 / np.maximum(self.count_similar(self), 1))


def _find_segment_starts(amplitude: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return a windows × frames mask of where the RSSI departs from the current segment's mean."""
    is_segment_start = np.zeros(count.shape[:2], bool)
    amplitude_sum, segment_count = np.zeros((2, *count[:, 0].shape), np.float32)
    for frame in range(count.shape[1]):
        frame_amplitude, frame_count = amplitude[:, frame], count[:, frame]
        is_comparable = (frame_count > 0) & (segment_count > 0)
        step_db = np.nan_to_num(
            _compute_mean_dbm(frame_amplitude, frame_count)
            - _compute_mean_dbm(amplitude_sum, segment_count)
        )
        pooled_count = frame_count * segment_count / (frame_count + segment_count).clip(1)
        chi_squared = compute_change_chi_squared(
            step_db, pooled_count, _READING_STD_DB**2, _DRIFT_STD_DB**2
        )
        has_moved = chi_squared >= _MOTION_THRESHOLD * is_comparable.sum(axis=1)
        is_segment_start[:, frame] = has_moved = has_moved & frame_count.any(axis=1)
        amplitude_sum[has_moved] = segment_count[has_moved] = 0
        amplitude_sum, segment_count = amplitude_sum + frame_amplitude, segment_count + frame_count
    return is_segment_start


def _find_stationary_windows(
    window_means: StationarySegments, amplitude: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """Return a mask of the windows that are steady and similar to others.

    These are not split, so people who pass a stationary tag do not end its segment.
    """
    is_stationary = (
        window_means.count_similar(window_means.subsample_rows(_MAX_COMPARED_WINDOWS))
        >= _MIN_SIMILAR_WINDOWS
    )
    for quarter in np.array_split(np.arange(count.shape[1]), 4):
        quarter_count = count[:, quarter].sum(axis=1)
        deviation_db = np.nan_to_num(
            _compute_mean_dbm(amplitude[:, quarter].sum(axis=1), quarter_count)
            - window_means.rssi_dbm
        )
        is_stationary &= (deviation_db**2).sum(axis=1) <= _MAX_STATIONARY_DEVIATION_DB**2 * (
            quarter_count > 0
        ).sum(axis=1)
    return np.asarray(is_stationary & count[:, 0].any(axis=1))


def _compute_mean_dbm(amplitude: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return the summed `amplitude` divided by `count`, in dBm, or NaN where `count` is 0."""
    mean_amplitude: np.ndarray = np.where(count > 0, amplitude / count.clip(1), np.nan)
    return np.asarray(20 * np.log10(mean_amplitude))
