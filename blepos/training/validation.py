"""Compares a candidate model with a reference by replaying data through the served pipeline.

Each model gets the same reports as it would in the service, so neither depends on an estimate,
such as a report interval, that was made from the other's training data.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from blepos.core.method import Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, Report, Status
from blepos.core.settings import Settings
from blepos.storage.dataset import Dataset, LabelSource
from blepos.storage.survey.zones import normalize_zone_name

_CLIP_S = 300.0  # clips are replayed side by side, so many short ones are faster
_MAX_CLIP_COUNT, _MAX_READING_COUNT = 48, 150_000  # of the surveys, and again of the other data
_MAX_GAP_S = 70.0  # without a reading, within a clip
_WARM_UP_S = 10.0  # at the start of a clip, or half of a shorter one; not scored
_MAX_FLICKER_S = 15.0  # with no label, a shorter visit that ends in the previous zone is false
_MAX_LAG_S = 10  # a change to a zone that was true this recently is late, and not false
_CONFIDENT_QUANTILE = 0.5  # of the supervised model's probabilities in each zone


# How much worse than the reference a candidate may measure by chance.
_MAX_SIGMAS = 2.0  # standard errors
_HIT_RATE_TOLERANCES = 0.02, 0.06  # the bounds of that many standard errors of the hit rate
_MAX_AGREEMENT_LOSS, _MAX_ERROR_RATIO = 0.07, 1.1
_MAX_ADDED_FALSE_CHANGES_PER_HOUR = 3.0  # a few more can come with a clearly higher hit rate


class Score(NamedTuple):
    """One model's results. A mean is None if the data cannot measure it."""

    hit_rate: float | None  # on the labelled seconds, by weight
    error_m: float | None  # the mean, on the seconds that have coordinates
    agreement: float | None  # with the supervised model, on unlabelled seconds where it is sure
    false_change_count: int


class Validation(NamedTuple):
    """The scores of both models on `hours` of replayed data."""

    candidate: Score
    reference: Score
    hours: float
    hit_rate_error: float = 0.0  # the standard error of the difference of the hit rates

    def find_regression(self) -> str | None:
        """Return a clause that says how the candidate is worse than the reference, or None."""
        new, old = self.candidate, self.reference
        tolerance = np.clip(_MAX_SIGMAS * self.hit_rate_error, *_HIT_RATE_TOLERANCES)
        if (loss := (old.hit_rate or 0) - (new.hit_rate or 0)) > tolerance:
            return f"it gave the right room {loss:.0%} less of the time"
        if new.error_m and old.error_m and new.error_m > old.error_m * _MAX_ERROR_RATIO:
            return f"its error was {new.error_m:.1f} m instead of {old.error_m:.1f} m"
        loss = (old.agreement or 0) - (new.agreement or 0)
        if loss > _MAX_AGREEMENT_LOSS:
            return f"it contradicted the clearest rooms {loss:.0%} more of the time"
        new_count, old_count = new.false_change_count, old.false_change_count
        noise_count = _MAX_SIGMAS * math.sqrt(new_count + old_count)
        if new_count - old_count > max(noise_count, _MAX_ADDED_FALSE_CHANGES_PER_HOUR * self.hours):
            return f"it changed room falsely {new_count} times instead of {old_count}"
        return None


class _Clips(NamedTuple):
    """Short recordings that each start at time 0 and have their index as the tag id."""

    reports: dict[tuple[str, ...], list[Report]]  # in time order, by the anchors that are absent
    clip: np.ndarray  # per scored second
    time: np.ndarray  # per scored second
    segment: np.ndarray  # per scored second: its index in the data set


class _Track(NamedTuple):
    """A model's latest position at each scored second."""

    zone: np.ndarray  # normalised names; "" for none
    probability: np.ndarray
    xy: np.ndarray  # NaN for none


def validate_model(
    candidate: Model, reference: Model, dataset: Dataset, supervised: Model | None = None
) -> Validation:
    """Return the scores of `candidate` and `reference` on a bounded sample of `dataset`.

    `supervised`, by default `reference`, is a model of the site and the labels alone. Its most
    confident estimates stand in for the labels of unlabelled segments.
    """
    clips = _cut_clips(dataset)
    names = np.array([*(normalize_zone_name(zone.zone) for zone in dataset.zones), ""], object)
    true_zone, true_xy = names[dataset.zone_index[clips.segment]], dataset.points[clips.segment, :2]
    has_zone = true_zone != ""
    weight = dataset.weight[clips.segment] * has_zone
    tracks = [_replay_clips(model, clips) for model in (candidate, reference)]
    supervised_track = _replay_clips(supervised, clips) if supervised else tracks[1]
    is_confident = _find_confident_seconds(supervised_track, ~dataset.is_labelled[clips.segment])
    errors_m = np.array([np.linalg.norm(track.xy - true_xy, axis=1) for track in tracks])
    has_error = np.isfinite(errors_m).all(axis=0)
    new, old = (
        Score(
            _compute_mean(track.zone == true_zone, weight),
            _compute_mean(np.nan_to_num(error_m), has_error),
            _compute_mean(track.zone == supervised_track.zone, is_confident),
            _count_false_changes(track.zone, true_zone, clips),
        )
        for track, error_m in zip(tracks, errors_m, strict=True)
    )
    hits = np.array([track.zone == true_zone for track in tracks], float)
    hit_rate_error = _compute_standard_error(hits[0] - hits[1], weight, clips.clip)
    return Validation(new, old, len(clips.time) / 3600, hit_rate_error)


def _compute_standard_error(values: np.ndarray, weight: np.ndarray, clip: np.ndarray) -> float:
    """Return the standard error of the weighted mean of `values`, if only clips are independent."""
    if (mean := _compute_mean(values, weight)) is None:
        return 0.0
    return float(np.linalg.norm(np.bincount(clip, weight * (values - mean))) / weight.sum())


def _compute_mean(values: np.ndarray, weight: np.ndarray) -> float | None:
    return float(np.average(values, weights=weight)) if weight.any() else None


def _count_false_changes(zone: np.ndarray, true_zone: np.ndarray, clips: _Clips) -> int:
    """Return the number of changes to a zone that the labels contradict, or that are flicker."""
    is_new_clip = np.diff(clips.clip, prepend=-1) != 0
    (starts,) = (is_new_clip | (zone != np.roll(zone, 1))).nonzero()
    count = 0
    for start, end in pairwise([*starts, len(zone)]):
        if is_new_clip[start] or not zone[start - 1]:
            continue
        if true_zone[start]:
            count += zone[start] not in true_zone[max(start - _MAX_LAG_S, 0) : end]
        elif end - start < _MAX_FLICKER_S and end < len(zone) and not is_new_clip[end]:
            count += zone[end] == zone[start - 1]
    return count


def _find_confident_seconds(track: _Track, mask: np.ndarray) -> np.ndarray:
    """Return a mask of the seconds in `mask` at which `track` is surest of each zone."""
    is_confident, mask = np.zeros_like(mask), mask & np.isfinite(track.probability)
    for zone in {*track.zone[mask]} - {""}:
        probability = track.probability[rows := mask & (track.zone == zone)]
        is_confident[rows] = probability >= np.quantile(probability, _CONFIDENT_QUANTILE)
    return is_confident


def _cut_clips(dataset: Dataset) -> _Clips:
    """Return a bounded sample of `dataset` as clips, with the seconds that are scored."""
    reports = defaultdict[tuple[str, ...], list[Report]](list)
    columns = []
    for index, (indices, is_absent) in enumerate(_select_clips(dataset)):
        readings, time = dataset.readings.select_subset(indices), dataset.time[indices]
        time = time - time[0]
        is_absent = is_absent | (dataset.alive[readings.row[0]] < 0)
        is_absent[readings.anchor] = False
        absent_anchors = tuple(compress(dataset.anchors, is_absent))
        reports[absent_anchors] += readings.to_reports(time, str(index), dataset.anchors)
        seconds = np.arange(min(_WARM_UP_S, time[-1] / 2), time[-1] + 1e-3)
        segment = readings.row[time.searchsorted(seconds, "right") - 1]
        columns.append((np.full(len(seconds), index), seconds, segment))
    for group in reports.values():
        group.sort(key=attrgetter("time"))
    return _Clips(reports, *map(np.concatenate, zip(*columns, strict=True)))


def _select_clips(dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each selected clip's reading indices in time order, and a mask of absent anchors.

    Clips are taken evenly from the surveys, and from the other recordings. An anchor is absent from
    either group if it has no reading in it.
    """
    recording = dataset.recording_index[dataset.readings.row]
    is_daily = np.isin(recording, dataset.recording_index[dataset.source != LabelSource.SURVEY])
    for mask in filter(np.any, (~is_daily, is_daily)):
        (indices,) = mask.nonzero()
        indices = indices[np.lexsort((dataset.time[indices], recording[indices]))]
        time = dataset.time[indices]
        is_start = np.diff(recording[indices], prepend=-1) != 0
        is_start |= np.diff(time, prepend=time[0]) > _MAX_GAP_S
        run_start_time = time[is_start][is_start.cumsum() - 1]
        is_start |= np.diff((time - run_start_time) // _CLIP_S, prepend=0) != 0
        clips = np.split(indices, np.flatnonzero(is_start)[1:])
        count = min(_MAX_CLIP_COUNT, math.ceil(len(clips) * _MAX_READING_COUNT / len(indices)))
        is_absent = np.ones(len(dataset.anchors), bool)
        is_absent[dataset.readings.anchor[indices]] = False
        for index in np.unique(np.linspace(0, len(clips) - 1, count).round().astype(int)):
            yield clips[index], is_absent


def _replay_clips(model: Model, clips: _Clips) -> _Track:
    """Return the track that the pipeline publishes for `clips` with `model`."""
    positions = []
    for absent_anchors, reports in clips.reports.items():
        pipeline = Pipeline(model, Settings(away_after_s=_CLIP_S))
        statuses = [Status(0, anchor, False) for anchor in absent_anchors]
        events = pipeline.push([*statuses, *reports]) + pipeline.finish()
        positions += [event for event in events if isinstance(event, Position)]
    positions.sort(key=lambda position: (int(position.id), position.time))
    zones = np.array([*(normalize_zone_name(p.zone or "") for p in positions), ""], object)
    rows = [(int(p.id), p.time, p.probability, p.x, p.y) for p in positions]
    table = np.array([*rows, (math.inf, 0, None, None, None)], float)  # the last row is for none
    keys = table[:, 0] * 2 * _CLIP_S + table[:, 1]
    latest = keys.searchsorted(clips.clip * 2 * _CLIP_S + clips.time + 1e-3) - 1
    latest[table[latest, 0] != clips.clip] = -1
    return _Track(zones[latest], table[latest, 2], table[latest, 3:])
