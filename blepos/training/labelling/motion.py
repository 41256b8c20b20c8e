"""Evidence from motion sensors about the zone of each cluster, and how far to trust each sensor.

A tag's time is divided into windows. If the tag is carried in a sensor's zone, the sensor is active
for most of a window. That is compared with how often the same sensor is as active at other times,
so other people, pets, long hold times and stuck sensors weaken the evidence without biasing it.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from scipy.special import expit

from blepos.core.records import MotionEvent
from blepos.training.labelling.clusters import Clusters
from blepos.training.labelling.frames import Frames
from blepos.training.labelling.trees import ZoneTrees

_MIN_GROUP_SIMILARITY = 0.7  # a change between less similar clusters is a move
_WINDOW_S = 60.0
_MAX_TIME_FROM_MOVE_S = 180.0  # after which the tag may be on a table, or its carrier asleep
_ACTIVITY_LEAD_S, _ACTIVITY_TRAIL_S = 3.0, 20.0  # the activity that one detection implies
_CONTEXT_S = 30.0
_CONTEXT_BIN_COUNT = 3
_CONTEXT_WEIGHT = 0.6
_MISS_LIKELIHOOD = 0.05
_SHARPNESS = 5.0
_NULL_WINDOW_COUNT = 2000
_LEAK_PROBABILITY = 0.1  # that a sensor sees a cluster in another zone, through an open door
_MAX_WINDOWS_PER_CLUSTER = 4.0  # more would show blind spots and open doors, and not the zone
_MIN_TAG_LOG_BAYES_FACTOR = 3.0  # unrelated sensors reach it with a probability of about e⁻³


class SensorEvidence(NamedTuple):
    """What one sensor shows about the clusters that one tag visits."""

    sensor: str
    zone_index: int
    tag: int
    log_ratio: np.ndarray  # per cluster: log p(events | in the zone) − log p(events | not in it)
    trust: float = 0.0  # the probability that the sensor responds to this tag's carrier

    @property
    def is_trusted(self) -> bool:
        return self.trust > 0.5


class _Activity(NamedTuple):
    """The cumulative time for which a sensor has shown activity, as a piecewise linear function."""

    time: np.ndarray
    total_s: np.ndarray

    def compute_fraction(self, start: np.ndarray, duration_s: np.ndarray | float) -> np.ndarray:
        """Return the active fraction of each interval of `duration_s` from `start`."""
        active_s = np.interp(start + duration_s, *self) - np.interp(start, *self)
        fraction: np.ndarray = active_s / duration_s
        return fraction


def compute_sensor_evidence(
    frames: Frames, clusters: Clusters, events: Iterable[tuple[MotionEvent, int]]
) -> list[SensorEvidence]:
    """Return the evidence for each sensor and tag. `events` pairs each event with a zone index."""
    events_by_sensor = defaultdict[tuple[str, int], list[MotionEvent]](list)
    for event, zone_index in events:
        events_by_sensor[event.sensor, zone_index].append(event)
    if not events_by_sensor:
        return []
    first_frames, is_near_move = _split_into_windows(frames, clusters)
    window_s = np.add.reduceat(frames.duration_s, first_frames)[is_near_move].round(3)
    membership = np.add.reduceat(clusters.membership, first_frames)[is_near_move]
    membership /= membership.sum(axis=1, keepdims=True)
    first_frames = first_frames[is_near_move]
    window_start, window_tag = frames.start[first_frames], frames.tag[first_frames]
    evidence = []
    for key, sensor_events in sorted(events_by_sensor.items()):
        activity = _compute_activity(sensor_events)
        # Outside this period the sensor may not have been installed.
        first_time, last_time = activity.time[0] - _WINDOW_S, activity.time[-1] + _WINDOW_S
        is_frame_covered = (frames.start >= first_time) & (frames.start <= last_time)
        is_window_covered = (window_start >= first_time) & (window_start <= last_time)
        for tag in np.unique(frames.tag).tolist():
            (rows,) = (is_window_covered & (window_tag == tag)).nonzero()
            null_start = frames.start[is_frame_covered & (frames.tag == tag)]
            null_start = null_start[:: len(null_start) // _NULL_WINDOW_COUNT + 1]
            ratios = _compute_log_ratios(activity, window_start[rows], window_s[rows], null_start)
            window_count = _compute_information(window_s[rows]) @ membership[rows]
            divisor = (window_count / _MAX_WINDOWS_PER_CLUSTER).clip(1)
            evidence.append(SensorEvidence(*key, tag, ratios @ membership[rows] / divisor))
    return evidence


def estimate_trust(
    evidence: list[SensorEvidence], trees: ZoneTrees, log_likelihood: np.ndarray
) -> list[SensorEvidence]:
    """Return `evidence` with its trust, given the other sources' `log_likelihood`.

    Trust is the posterior probability from a Bayes factor against "unrelated to this tag". It is
    the lesser of that for the one sensor, and that for all of the tag's useful sensors together.
    """

    def compute_log_factors(groups: list[list[SensorEvidence]]) -> list[float]:
        """Return the log Bayes factor of each of `groups`, given all the others."""
        combined = add_sensor_evidence(log_likelihood, chain.from_iterable(groups))
        total, zeros = trees.compute_log_evidence(combined), np.zeros_like(combined)
        return [
            total - trees.compute_log_evidence(combined - add_sensor_evidence(zeros, group))
            if any(item.log_ratio.any() for item in group)
            else 0.0
            for group in groups
        ]

    log_factors = compute_log_factors([[item] for item in evidence])
    useful = [item for item, factor in zip(evidence, log_factors, strict=True) if factor > 0]
    tags = sorted({item.tag for item in evidence})
    by_tag = [[item for item in useful if item.tag == tag] for tag in tags]
    tag_log_odds = dict(zip(tags, compute_log_factors(by_tag), strict=True))
    return [
        item._replace(
            trust=float(expit(min(factor, tag_log_odds[item.tag] - _MIN_TAG_LOG_BAYES_FACTOR)))
        )
        for item, factor in zip(evidence, log_factors, strict=True)
    ]


def add_sensor_evidence(
    log_likelihood: np.ndarray, evidence: Iterable[SensorEvidence]
) -> np.ndarray:
    """Return a copy of `log_likelihood`, clusters × zones, with `evidence` added."""
    total = log_likelihood.copy()
    for item in evidence:
        other_zone = np.log1p(_LEAK_PROBABILITY * np.expm1(item.log_ratio))
        total += other_zone[:, None]
        total[:, item.zone_index] += item.log_ratio - other_zone
    return total


def _split_into_windows(frames: Frames, clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's first frame, and whether the window is near a move of the tag.

    A window ends at a move, at the end of a run, or after `_WINDOW_S`.
    """
    group = np.zeros(1, int)
    if len(clusters.duration_s) > 1:
        distance = squareform(1 - clusters.same_zone_probability, checks=False)
        group = fcluster(linkage(distance, "average"), 1 - _MIN_GROUP_SIMILARITY, "distance")
    group_membership = clusters.membership @ np.eye(group.max() + 1, dtype=np.float32)[group]
    is_run_start = np.diff(frames.run, prepend=-1) != 0
    is_move = (np.diff(group_membership.argmax(axis=1), prepend=-1) != 0) & ~is_run_start
    is_visit_start = is_move | is_run_start
    visit = is_visit_start.cumsum() - 1
    elapsed_s = frames.start - frames.start[is_visit_start][visit]
    remaining_s = frames.start[np.roll(is_visit_start, -1)][visit] - frames.start
    starts_with_move = is_move[is_visit_start]
    ends_with_move = np.roll(starts_with_move, -1)
    is_near_move = starts_with_move[visit] & (elapsed_s < _MAX_TIME_FROM_MOVE_S)
    is_near_move |= ends_with_move[visit] & (remaining_s < _WINDOW_S)
    is_first = is_visit_start | (np.diff(elapsed_s // _WINDOW_S, prepend=0) != 0)
    return np.flatnonzero(is_first), is_near_move[is_first]


def _compute_activity(events: list[MotionEvent]) -> _Activity:
    """Return the activity that one sensor's `events` show.

    Motion lasts from an `on` until the hold time before the next `off`. The hold time is estimated
    from the shortest pulses. The longest are truncated, since their `off` may have been lost.
    """
    # An `on` that repeats is kept: either it is a new detection, or the sensor is still on.
    events = sorted(events, key=lambda event: event.time)
    pulses = [(on.time, end.time - on.time) for on, end in pairwise(events) if on.is_on]
    if events[-1].is_on:
        pulses.append((events[-1].time, 0.0))
    if not pulses:
        return _Activity(np.array([events[0].time]), np.zeros(1))
    on_time, duration_s = np.array(pulses).T
    short_s, long_s = np.quantile(duration_s, [0.1, 0.9], method="lower")
    motion_s = (duration_s.clip(max=long_s) - 0.9 * short_s).clip(0)
    start = on_time - _ACTIVITY_LEAD_S
    end = np.minimum(on_time + motion_s + _ACTIVITY_TRAIL_S, np.append(start[1:], np.inf))
    total_s = (end - start).cumsum()
    return _Activity(np.c_[start, end].ravel(), np.c_[total_s - (end - start), total_s].ravel())


def _compute_log_ratios(
    activity: _Activity, start: np.ndarray, duration_s: np.ndarray, null_start: np.ndarray
) -> np.ndarray:
    """Return each window's log-likelihood ratio of "in the sensor's zone" to "unrelated".

        ratio = g(x) / E g(x),    g(x) = ε + exp(−β (1 − x))

    x is the active fraction of the window, and β grows with its `duration_s`. E is the mean over
    windows of the same duration at `null_start`, so an unrelated sensor's ratio has mean 1. E is
    partly conditioned on the activity just before and after, so that one long coincidence with
    another person's activity does not count once for each window.
    """
    log_ratios = np.zeros(len(start))
    for length_s in np.unique(duration_s).tolist():
        (rows,) = (duration_s == length_s).nonzero()
        all_start, count = np.r_[start[rows], null_start], len(rows)
        sharpness = _SHARPNESS * _compute_information(length_s)
        inactive = 1 - activity.compute_fraction(all_start, length_s)
        score = _MISS_LIKELIHOOD + np.exp(-sharpness * inactive)
        log_ratios[rows] = np.log(score[:count]) - (1 - _CONTEXT_WEIGHT) * np.log(score.mean())
        for context_start in all_start - _CONTEXT_S, all_start + length_s:
            context = activity.compute_fraction(context_start, _CONTEXT_S)
            bins = (context * _CONTEXT_BIN_COUNT).astype(int).clip(0, _CONTEXT_BIN_COUNT - 1)
            expected = np.bincount(bins, score) / np.bincount(bins).clip(1)
            log_ratios[rows] -= _CONTEXT_WEIGHT / 2 * np.log(expected[bins[:count]])
    return log_ratios


def _compute_information[T: (float, np.ndarray)](duration_s: T) -> T:
    """Return how much a window of `duration_s` shows, from 0 to 1: a short one may be a mistake."""
    return duration_s / (duration_s + _ACTIVITY_TRAIL_S)
