"""A survey sorted by time, and the time points at which a method is trained or tested."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from blepos.core.assembly import ADVERTISEMENT_WINDOW_S
from blepos.core.liveness import DEFAULT_AWAY_AFTER_S
from blepos.core.pipeline import compute_next_due_time
from blepos.core.readings import Readings
from blepos.core.records import ELSEWHERE, ZoneInfo
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.storage.dataset import Dataset
from blepos.storage.survey.zones import find_zone_names
from blepos.training.radio_map.samples import assign_path_ids

MAX_WINDOW_S = 60.0
_RELOCATION_GAP_S = 2.0  # a change of position after a gap this long starts a new run
_MOMENTS_PER_BATCH = 2048

# Arguments: readings whose `row` is a moment index, their times, and (moment count, anchor count).
Statistic = Callable[[Readings, np.ndarray, tuple[int, int]], np.ndarray]


@dataclass(frozen=True)
class Recording:
    """A survey's readings, sorted by path and time.

    A path is one stationary segment or one walk of one tag. A run is a part of a path with no long
    gap. With only zone labels, a path is one tag in one file, and a stop is its visit to one zone.
    All arrays except `stops`, `tag` and `zone_labels` have one row per reading.
    """

    anchors: list[str]
    stops: np.ndarray  # (x, y, floor index); NaN with only zone labels
    tag: np.ndarray  # per stop
    readings: Readings  # `row` is the stop index
    time: np.ndarray  # as recorded
    clock: np.ndarray  # monotonic; separates runs by more than any window
    path: np.ndarray
    run: np.ndarray
    advertisement: np.ndarray
    walking: np.ndarray
    zone_labels: list[ZoneInfo] = field(default_factory=list)  # per stop, if no coordinates

    @classmethod
    def from_survey(cls, survey: Dataset) -> Self:
        if survey.has_coordinates:
            path, stops, zone_labels, relocation_gap_s = (
                assign_path_ids(survey),
                survey.points,
                [],
                _RELOCATION_GAP_S,
            )
        else:
            path, stops = (
                survey.recording_index[survey.readings.row],
                np.full((len(survey.zone_index), 3), np.nan),
            )
            zone_labels, relocation_gap_s = (
                [survey.zones[zone_index] for zone_index in survey.zone_index],
                DEFAULT_AWAY_AFTER_S,
            )
        order = np.lexsort((survey.time, path))
        readings, time, path = survey.readings.select_subset(order), survey.time[order], path[order]
        step_s, moved = np.diff(time, prepend=time[0]), mark_changes(readings.row)
        is_start = mark_changes(path) | (
            step_s > np.where(moved, relocation_gap_s, DEFAULT_AWAY_AFTER_S)
        )
        run = is_start.cumsum() - 1
        clock = np.where(is_start, 2 * MAX_WINDOW_S, step_s).cumsum()
        walking = (np.bincount(run, moved & ~is_start) > 0)[run]
        columns = time, clock, path, run, _index_advertisements(clock), walking
        return cls(survey.anchors, stops, survey.tag, readings, *columns, zone_labels)

    @property
    def has_coordinates(self) -> bool:
        return not self.zone_labels

    def get_zone_names(self, site: Site) -> np.ndarray:
        """Return the zone name of each stop."""
        names = [zone_label.zone for zone_label in self.zone_labels] or find_zone_names(
            site, self.stops
        )
        return np.array([name or ELSEWHERE for name in names], object)

    @property
    def tag_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.tag[self.readings.row])))

    @property
    def report_interval_s(self) -> float:
        """The median interval between one anchor's reports."""
        order = np.lexsort((self.clock, self.readings.anchor))
        gaps_s = np.diff(self.clock[order])
        gaps_s = gaps_s[(gaps_s > 0) & (gaps_s <= DEFAULT_AWAY_AFTER_S)]
        return float(np.median(gaps_s)) if len(gaps_s) else 0.0

    def select(self, mask: np.ndarray) -> Self:
        names = "time", "clock", "path", "run", "advertisement", "walking"
        columns = {name: getattr(self, name)[mask] for name in names}
        return replace(self, readings=self.readings.select_subset(mask), **columns)

    def to_survey(self) -> Dataset:
        """Return the recording as a `Dataset`, without the stops that have no readings."""
        used_stops, stop = np.unique(self.readings.row, return_inverse=True)
        tag = np.unique(self.tag[used_stops], return_inverse=True)[1]
        readings = self.readings._replace(row=stop.astype(np.int32))
        return Dataset(self.anchors, readings, self.time, self.stops[used_stops], tag)

    def to_zone_survey(self, site: Site) -> Dataset:
        """Return the recording as a `Dataset`, without the stops that have no readings.

        A stop with coordinates is labelled with the zone of `site` that contains it.
        """
        zone = self.get_zone_names(site)
        zoned = self.select((zone != ELSEWHERE)[self.readings.row])
        if not len(zoned.time):
            raise InputError("no surveyed place is in a zone; give a --site with zones")
        used_stops, first_index, walk = np.unique(
            zoned.readings.row, return_index=True, return_inverse=True
        )
        names, zone_index = np.unique(zone[used_stops], return_inverse=True)
        floors = dict(self.zone_labels) or {
            name: site_zone.floor for name, site_zone in site.zones.items()
        }
        zone_labels = [ZoneInfo(name, floors[name]) for name in names]
        tag, path = (
            np.unique(n, return_inverse=True)[1]
            for n in (self.tag[used_stops], zoned.path[first_index])
        )
        readings = zoned.readings._replace(row=walk.astype(np.int32))
        points = np.full((len(tag), 3), np.nan)
        return Dataset(
            self.anchors,
            readings,
            zoned.time,
            points,
            tag,
            zones=zone_labels,
            zone_index=zone_index,
            recording_index=path,
        )

    def group_survey_points(self, walk_bin_m: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct survey points, and each stop's index into them.

        The stops of a walk are grouped into grid cells of size `walk_bin_m`.
        """
        used_stops, first_index = np.unique(self.readings.row, return_index=True)
        points = self.stops[used_stops] * (1, 1, FLOOR_SEPARATION_M)
        grid_points = np.rint(points / walk_bin_m) * walk_bin_m
        grouped_points = np.where(self.walking[first_index, None], grid_points, points)
        survey_points, point_index = np.unique(grouped_points.round(3), axis=0, return_inverse=True)
        point_of_stop = np.zeros(len(self.stops), np.intp)
        point_of_stop[used_stops] = point_index
        return survey_points, point_of_stop

    def sample_at_interval(self, interval_s: float, warm_up_s: float = 0.0) -> Moments:
        """Return the moments at which the service would publish, after `warm_up_s` of each run."""
        end_indices = find_group_ends(self.advertisement)
        is_start = mark_changes(self.run[end_indices])
        is_due, due_s = [], -np.inf
        for time, is_new_run in zip(
            self.time[end_indices].tolist(), is_start.tolist(), strict=True
        ):
            is_due.append(is_new_run or time >= due_s)
            if is_due[-1]:
                due_s = compute_next_due_time(-np.inf if is_new_run else due_s, time, interval_s)
        end_indices = end_indices[is_due]
        clock = self.clock[end_indices]
        is_warmed_up = (
            clock - np.maximum.accumulate(clock * mark_changes(self.run[end_indices])) >= warm_up_s
        )
        # Keep at least one moment per run.
        is_warmed_up[find_group_ends(self.run[end_indices])] = True
        return self._create_moments(end_indices[is_warmed_up], interval_s)

    def sample_each_second(self, interval_s: float) -> Moments:
        """Return a moment at the end of each second that has readings, except a run's first."""
        second = np.ceil(self.time)
        end_indices = find_group_ends((mark_changes(second) | mark_changes(self.run)).cumsum())
        is_warmed_up = ~mark_changes(self.run[end_indices])
        # Keep at least one moment per run.
        is_warmed_up[find_group_ends(self.run[end_indices])] = True
        moments, second = (
            self._create_moments(end_indices[is_warmed_up], interval_s),
            second[end_indices[is_warmed_up]],
        )
        return replace(moments, time=second, clock=moments.clock + (second - moments.time))

    def sample_pairs(self) -> Moments:
        """Return a moment at every second advertisement, and at the last one of each run."""
        end_indices = find_group_ends(self.advertisement)
        run = self.run[end_indices]
        is_pair_end = (np.arange(len(end_indices)) - np.searchsorted(run, run)) % 2 == 1
        is_pair_end[find_group_ends(run)] = True
        return self._create_moments(end_indices[is_pair_end], 0.0)

    def _create_moments(self, end_indices: np.ndarray, interval_s: float) -> Moments:
        columns = self.readings.row, self.run, self.time, self.clock
        return Moments(self, interval_s, *(column[end_indices] for column in columns))


@dataclass(frozen=True)
class Moments:
    """The time points of `recording` at which a position is estimated."""

    recording: Recording
    interval_s: float
    stop: np.ndarray
    run: np.ndarray
    time: np.ndarray
    clock: np.ndarray

    def __len__(self) -> int:
        return len(self.stop)

    def select(self, mask: np.ndarray) -> Self:
        names = "stop", "run", "time", "clock"
        return replace(self, **{name: getattr(self, name)[mask] for name in names})

    @property
    def truth(self) -> np.ndarray:
        return np.asarray(self.recording.stops[self.stop])

    @property
    def points(self) -> np.ndarray:
        return np.asarray(self.truth * (1, 1, FLOOR_SEPARATION_M))

    def aggregate_readings(self, statistic: Statistic, window_s: float) -> np.ndarray:
        """Return a row per moment: `statistic` of the readings in the preceding `window_s`."""
        recording, batches = self.recording, []
        for clock in np.array_split(self.clock, len(self) // _MOMENTS_PER_BATCH + 1):
            start, end = np.searchsorted(recording.clock, [clock - window_s, clock], "right")
            row = np.arange(len(clock)).repeat(end - start)
            index = np.arange(len(row)) + (end - (end - start).cumsum())[row]
            readings = recording.readings.select_subset(index)._replace(row=row)
            shape = len(clock), len(recording.anchors)
            batches.append(statistic(readings, recording.time[index], shape))
        return np.concatenate(batches)


def compute_mean_rssi(readings: Readings, time: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return each anchor's mean in dB over antennas, channels and time; NaN if not detected."""
    link = np.ravel_multi_index((readings.row, readings.anchor), shape)
    return compute_cell_means(link, readings.rssi_dbm, shape)


def compute_cell_means(cell: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the mean of `values` per cell, or NaN. `cell` is each value's flat index in
    `shape`.
    """
    total, count = (np.bincount(cell, weights, shape[0] * shape[1]) for weights in (values, None))
    denominator: np.ndarray = np.where(count, count, np.nan)
    return np.asarray(total / denominator).reshape(shape)


def mark_changes(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first of `values` and of each that differs from its predecessor."""
    return np.asarray(np.diff(values, prepend=np.nan) != 0)


def find_group_ends(values: np.ndarray) -> np.ndarray:
    """Return the last index of each group of consecutive equal `values`."""
    return np.flatnonzero(np.diff(values, append=np.nan))


def _index_advertisements(clock: np.ndarray) -> np.ndarray:
    """Return each reading's advertisement index, grouping `clock` into windows of `WINDOW_S`."""
    is_start, window_start_s = np.zeros(len(clock), bool), -np.inf
    first_indices = np.flatnonzero(mark_changes(clock))
    for index, time in zip(first_indices.tolist(), clock[first_indices].tolist(), strict=True):
        if time > window_start_s + ADVERTISEMENT_WINDOW_S:
            is_start[index], window_start_s = True, time
    return np.asarray(is_start.cumsum() - 1)
