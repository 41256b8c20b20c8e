"""Averages readings over frames: consecutive intervals of a few report intervals each."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from blepos.storage.dataset import UNLABELLED, Dataset

_MIN_FRAME_S = 3.0
_REPORTS_PER_FRAME = 2.5
_MAX_GAP_S = 60.0  # within a run; five frames if that is longer
_MIN_LINK_GAP_S = 0.05  # a shorter gap is between the readings of one advertisement
_MIN_GAP_COUNT = 8  # to estimate a link's report interval
_SMOOTHING_FRAMES = 0.65  # the standard deviation of the kernel, for a link with no empty frames
_FULL_DETECTION_RATE = 0.4  # a higher rate of reception says nothing more about the distance
_FLOOR_MARGIN_DB = 3.0


class Frames(NamedTuple):
    """Columns with one row per frame, sorted by tag, recording and time."""

    start: np.ndarray
    duration_s: np.ndarray
    tag: np.ndarray  # an index into the dataset's `tag_ids`
    run: np.ndarray  # increases at each gap in a recording
    segment: np.ndarray  # the dataset's segment of the latest reading
    strength_db: np.ndarray  # frames × anchors: the mean RSSI above the weakest, 0 if none
    detection_rate: np.ndarray  # frames × anchors: 0 to 1
    is_online: np.ndarray  # frames × anchors

    @property
    def end(self) -> np.ndarray:
        """The end time of each frame."""
        end: np.ndarray = self.start + self.duration_s
        return end

    def select_interval(self, tag: int, start: float, end: float) -> np.ndarray:
        """Return the indices of the frames of `tag` that overlap the time from `start` to `end`."""
        return np.flatnonzero((self.tag == tag) & (self.end > start) & (self.start <= end))


def compute_frames(dataset: Dataset) -> Frames | None:
    """Return the frames of the segments that are unlabelled or have a zone, or None if too few."""
    is_usable = ~dataset.is_labelled | (dataset.zone_index != UNLABELLED)
    rssi_dbm = dataset.readings.rssi_dbm
    floor_dbm = float(np.quantile(rssi_dbm, 0.01)) - _FLOOR_MARGIN_DB
    parts: list[Frames] = []
    for tag in np.unique(dataset.tag[is_usable]):
        is_selected = is_usable & (dataset.tag == tag)
        indices = np.flatnonzero(is_selected[dataset.readings.row])
        if part := _compute_tag_frames(dataset, indices, floor_dbm):
            run_count = parts[-1].run[-1] + 1 if parts else 0
            parts.append(part._replace(run=part.run + run_count))
    return Frames(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def _compute_tag_frames(dataset: Dataset, indices: np.ndarray, floor_dbm: float) -> Frames | None:
    """Return the frames of one tag's readings at `indices`, without runs of a single frame."""
    recording = dataset.recording_index[dataset.readings.row[indices]]
    order = np.lexsort((dataset.time[indices], recording))
    indices, recording = indices[order], recording[order]
    time, anchor = dataset.time[indices], dataset.readings.anchor[indices]
    strength_db = (dataset.readings.rssi_dbm[indices] - floor_dbm).clip(0)
    anchor_count = len(dataset.anchors)
    interval_s = _estimate_link_intervals_s(time, anchor, strength_db, anchor_count)
    if np.isnan(interval_s).all():
        return None
    interval_s[np.isnan(interval_s)] = np.nanmin(interval_s)
    frame_s = max(_MIN_FRAME_S, _REPORTS_PER_FRAME * interval_s.min())

    is_first = np.diff(time, prepend=-np.inf) > max(_MAX_GAP_S, 5 * frame_s)
    is_first[1:] |= np.diff(recording) != 0
    reading_run, run_start = is_first.cumsum() - 1, time[is_first]
    offset = ((time - run_start[reading_run]) / frame_s).astype(int)
    frame_counts = offset[np.roll(is_first, -1)] + 1
    first_frames = frame_counts.cumsum() - frame_counts
    frame = first_frames[reading_run] + offset
    run = np.arange(len(run_start)).repeat(frame_counts)
    (kept,) = (frame_counts[run] > 1).nonzero()
    if not len(kept):
        return None

    # Runs are separated by zeros, so that the kernel does not reach from one into the next.
    expected_count = frame_s / interval_s
    kernel_frames = _SMOOTHING_FRAMES * (2 / expected_count).clip(1, 4)
    padding = int(4 * kernel_frames.max()) + 1
    padded_frame, padded_kept = frame + padding * reading_run, kept + padding * run[kept]
    coverage = np.bincount(padded_kept, minlength=padded_frame[-1] + 1).astype(float)
    mean_db, detection_rate = np.zeros((2, len(kept), anchor_count), np.float32)
    for index in np.unique(anchor):
        is_own = anchor == index
        counts = np.bincount(padded_frame[is_own], minlength=len(coverage))
        sums_db = np.bincount(padded_frame[is_own], strength_db[is_own], len(coverage))
        columns = np.stack([counts, sums_db, coverage])
        smoothed = gaussian_filter1d(columns, kernel_frames[index], mode="constant")
        count, sum_db, frame_count = smoothed[:, padded_kept]
        mean_db[:, index] = sum_db / count.clip(1e-9)
        detection_rate[:, index] = (count / frame_count / expected_count[index]).clip(max=1)

    latest_reading = frame.searchsorted(kept, "right") - 1
    segment = dataset.readings.row[indices[latest_reading]]
    return Frames(
        run_start[run[kept]] + (kept - first_frames[run[kept]]) * frame_s,
        np.full(len(kept), frame_s),
        dataset.tag[segment],
        run[kept],
        segment,
        mean_db,
        detection_rate,
        dataset.alive[segment] >= 0,
    )


def _estimate_link_intervals_s(
    time: np.ndarray, anchor: np.ndarray, strength_db: np.ndarray, anchor_count: int
) -> np.ndarray:
    """Return each anchor's median gap between readings, or NaN if it has too few.

    Only the gaps after its stronger readings count, since the others include lost packets.
    """
    interval_s = np.full(anchor_count, np.nan)
    for index in np.unique(anchor):
        (indices,) = (anchor == index).nonzero()
        gaps_s, previous_db = np.diff(time[indices]), strength_db[indices[:-1]]
        if (is_valid := gaps_s > _MIN_LINK_GAP_S).sum() >= _MIN_GAP_COUNT:
            is_valid &= previous_db >= np.median(previous_db[is_valid])
            interval_s[index] = np.median(gaps_s[is_valid])
    return interval_s


def compute_features(strength_db: np.ndarray, detection_rate: np.ndarray) -> np.ndarray:
    """Return `strength_db`, scaled towards 0 where `detection_rate` is low."""
    features: np.ndarray = strength_db.clip(0) * (detection_rate / _FULL_DETECTION_RATE).clip(max=1)
    return features
