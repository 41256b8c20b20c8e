"""The data that every trainer takes: readings in segments, with optional weighted labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from blepos.core.method import STEP_S
from blepos.core.readings import Readings
from blepos.core.records import MotionEvent, ZoneInfo
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.sample.segment import READING_DTYPE, Segment
from blepos.storage.survey.zones import normalize_zone_name

UNLABELLED = -1  # the zone index of a segment without a zone

_MAX_CONTINUATION_GAP_S = 30.0  # between two segments of one recording
_MIN_STATIONARY_STEPS = 4
_SEGMENT_COLUMNS = "points", "tag", "recording_index", "zone_index", "source", "weight", "alive"


class LabelSource(IntEnum):
    """The origin of a segment's label."""

    NONE = 0
    SURVEY = 1
    CORRECTION = 2
    ANSWER = 3
    MOTION = 4
    ANCHOR = 5  # inferred from the zone of an anchor


class LabelInterval(NamedTuple):
    """The zone of the tag with the id `tag` from `start` to `end`. None means "not sure"."""

    tag: str
    start: float
    end: float
    zone: str | None
    weight: float = 1.0


def _create_empty_array() -> np.ndarray:
    return np.zeros(0)


@dataclass
class Dataset:
    """Readings in segments. A segment is one tag's readings under one label, or under none.

    With coordinates a segment is one survey point, so a walk has about one reading per segment.
    Unlabelled segments are sampled for diversity, so a zone's fraction of them is not the fraction
    of the time spent there. A per-segment array that is omitted gets the values of a survey.
    """

    anchors: list[str]  # keys
    readings: Readings  # `row` is the segment index
    time: np.ndarray  # per reading
    points: np.ndarray  # per segment: x, y and the floor index, or NaN
    tag: np.ndarray  # per segment: an index into `tag_ids`
    _: KW_ONLY
    tag_ids: list[str] = field(default_factory=list)
    # Per segment: equal for the segments of one tag's continuous recording.
    recording_index: np.ndarray = field(default_factory=_create_empty_array)
    zones: list[ZoneInfo] = field(default_factory=list)
    zone_index: np.ndarray = field(default_factory=_create_empty_array)  # or UNLABELLED
    source: np.ndarray = field(default_factory=_create_empty_array)  # a LabelSource
    weight: np.ndarray = field(default_factory=_create_empty_array)  # 0 to 1; 0 if unlabelled
    # Segments × anchors: 1 if online, −1 if offline or absent, 0 if unknown.
    alive: np.ndarray = field(default_factory=_create_empty_array)
    answers: list[LabelInterval] = field(default_factory=list)  # about unlabelled segments
    motion: list[MotionEvent] = field(default_factory=list)  # in time order
    changes: list[AnchorChange] = field(default_factory=list)  # previously detected
    # By anchor: the latest `Report.offset_db`, if it is not zero.
    anchor_offsets_db: dict[str, float] = field(default_factory=dict)
    # When the site file last moved each anchor.
    relocation_times: dict[str, float] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    ignored: list[str] = field(default_factory=list)  # skipped inputs, each with the reason

    def __post_init__(self) -> None:
        count = len(self.tag)
        defaults = {
            "recording_index": np.arange(count),
            "zone_index": np.full(count, UNLABELLED),
            "source": np.full(count, LabelSource.SURVEY, np.int8),
            "weight": np.ones(count),
            "alive": np.zeros((count, 0), np.int8),
        }
        for name, default in defaults.items():
            if not len(getattr(self, name)):
                setattr(self, name, default)
        if (missing_count := len(self.anchors) - self.alive.shape[1]) > 0:
            self.alive = np.pad(self.alive, [(0, 0), (0, missing_count)])
        self.tag_ids = self.tag_ids or [str(index) for index in range(self.tag.max(initial=-1) + 1)]

    @classmethod
    def from_segments(cls, segments: Iterable[Segment]) -> Self:
        """Return `segments`, which must not be empty, unlabelled and sorted by tag and time."""
        by_tag = sorted(segments, key=attrgetter("tag", "start"))
        by_time = sorted(by_tag, key=attrgetter("start"))
        mean_over_s = {a: m for s in by_time for a, m in zip(s.anchors, s.mean_over_s, strict=True)}
        anchors, count = sorted(mean_over_s), len(by_tag)
        packed = np.frombuffer(b"".join(segment.packed for segment in by_tag), READING_DTYPE)
        row = np.arange(count, dtype=np.int32).repeat([s.reading_count for s in by_tag])
        anchor_indices = [np.searchsorted(anchors, s.anchors)[s.readings["anchor"]] for s in by_tag]
        anchor = np.concatenate(anchor_indices, dtype=np.int16)
        windows_s = np.array([mean_over_s[key] for key in anchors], np.float16)
        columns = packed["antenna"].copy(), packed["channel"].copy(), packed["dbm"].astype("f4")
        start, end = np.array([(segment.start, segment.end) for segment in by_tag]).T
        tag_ids, tag = np.unique([segment.tag for segment in by_tag], return_inverse=True)
        is_restart = (np.diff(tag) != 0) | (abs(start[1:] - end[:-1]) >= _MAX_CONTINUATION_GAP_S)
        offsets_db = {key: s.offsets_db.get(key) for s in by_time for key in s.anchors}
        codes = {True: 1, False: -1, None: 0}
        return cls(
            anchors,
            Readings(row, anchor, *columns, windows_s[anchor]),
            start[row] + packed["after_s"],
            np.full((count, 3), np.nan),
            tag,
            tag_ids=tag_ids.tolist(),
            recording_index=np.r_[0, is_restart.cumsum()],
            source=np.full(count, LabelSource.NONE, np.int8),
            weight=np.zeros(count),
            anchor_offsets_db={key: db for key, db in offsets_db.items() if db},
            alive=np.array([[codes[s.alive.get(key)] for key in anchors] for s in by_tag], np.int8),
        )

    @property
    def has_coordinates(self) -> bool:
        """Whether every segment has coordinates."""
        return not np.isnan(self.points).any()

    @property
    def is_labelled(self) -> np.ndarray:
        """A mask of the segments that have coordinates or a zone."""
        return np.asarray(self.source != LabelSource.NONE)

    @property
    def is_continuation(self) -> np.ndarray:
        """A mask of the segments that continue the preceding segment's recording."""
        return np.asarray(np.diff(self.recording_index, prepend=-1) == 0)

    @cached_property
    def start(self) -> np.ndarray:
        """The time of each segment's first reading."""
        np.minimum.at(start := np.full(len(self.tag), np.inf), self.readings.row, self.time)
        return start

    @cached_property
    def end(self) -> np.ndarray:
        """The time of each segment's last reading."""
        np.maximum.at(end := np.full(len(self.tag), -np.inf), self.readings.row, self.time)
        return end

    @property
    def duration_hours(self) -> float:
        """The total duration of the segments."""
        return float((self.end - self.start).clip(0).sum() / 3600)

    @property
    def mean_over_s(self) -> np.ndarray:
        """Each anchor's RSSI averaging window, as in `Report`."""
        windows_s = np.zeros(len(self.anchors))
        windows_s[self.readings.anchor] = self.readings.mean_over_s
        return windows_s

    @property
    def sensitivity_dbm(self) -> float:
        """The anchors' sensitivity, estimated as the 0.1% quantile of the RSSI."""
        return float(np.quantile(self.readings.rssi_dbm, 0.001))

    def count_readings(self) -> np.ndarray:
        """Return the number of readings in each segment."""
        np.add.at(counts := np.zeros(len(self.tag), int), self.readings.row, 1)
        return counts

    def list_detected_anchors(self) -> list[str]:
        """Return the keys of the anchors that have a reading."""
        return [self.anchors[index] for index in np.unique(self.readings.anchor)]

    def get_step_indices(self) -> np.ndarray:
        """Return the index of the time step that each reading falls in."""
        return np.asarray(self.time // STEP_S, np.int64)

    def get_point_steps(self) -> np.ndarray:
        """Return the sorted, unique (segment, time step) pairs that have readings."""
        row, step = self.readings.row, self.get_step_indices()
        first_indices = np.flatnonzero(np.diff(row, prepend=-1) | np.diff(step, prepend=0))
        return np.unique(np.column_stack([row[first_indices], step[first_indices]]), axis=0)

    def get_stationary_mask(self) -> np.ndarray:
        """Return, for each survey point, whether the tag was stationary there and not walking."""
        return np.bincount(self.get_point_steps()[:, 0]) >= _MIN_STATIONARY_STEPS

    def select_segments(self, mask: np.ndarray) -> Self:
        """Return the segments in `mask`, with rows, tags, recordings and zones renumbered.

        If all are selected, the readings are not copied.
        """
        readings, time = self.readings, self.time
        if not mask.all():
            is_selected = mask[readings.row]
            readings, time = readings.select_subset(is_selected), time[is_selected]
            readings = readings._replace(row=(mask.cumsum(dtype=np.int32) - 1)[readings.row])
        columns = {name: getattr(self, name)[mask] for name in _SEGMENT_COLUMNS}
        used_tags, columns["tag"] = np.unique(columns["tag"], return_inverse=True)
        columns["recording_index"] = np.unique(columns["recording_index"], return_inverse=True)[1]
        used_zones = np.union1d(columns["zone_index"], [UNLABELLED])
        columns["zone_index"] = used_zones.searchsorted(columns["zone_index"]) + UNLABELLED
        tag_ids = [self.tag_ids[index] for index in used_tags]
        zones = [self.zones[index] for index in used_zones[1:]]
        return replace(self, readings=readings, time=time, tag_ids=tag_ids, zones=zones, **columns)

    def select_readings(self, mask: np.ndarray) -> Self:
        """Return the readings in `mask`, without the segments that become empty."""
        subset = replace(self, readings=self.readings.select_subset(mask), time=self.time[mask])
        return subset.select_segments(subset.count_readings() > 0)

    def select_unlabelled(self) -> Self | None:
        """Return the unlabelled segments, if any, with only their anchors, in sorted order."""
        if self.is_labelled.all():
            return None
        subset = self.select_segments(~self.is_labelled)
        return subset.reindex_anchors(sorted(subset.list_detected_anchors()))

    def select_coordinate_labelled(self) -> Self | None:
        """Return the segments that have coordinates, if any."""
        return self._select_labelled(~np.isnan(self.points[:, 0]))

    def select_zone_labelled(self) -> Self | None:
        """Return the segments that have a zone, if any, without their coordinates."""
        subset = self._select_labelled(self.zone_index != UNLABELLED)
        return subset and replace(subset, points=np.full(subset.points.shape, np.nan))

    def reindex_anchors(self, anchors: list[str]) -> Self:
        """Return a copy whose anchor axis is `anchors`, without the readings of other anchors."""
        if anchors == self.anchors:
            return self
        index_by_key = {key: index for index, key in enumerate(anchors)}
        new_indices = np.array([index_by_key.get(key, -1) for key in self.anchors], np.int16)
        alive = np.full((len(self.tag), len(anchors)), -1, np.int8)
        (kept_indices,) = (new_indices >= 0).nonzero()
        alive[:, new_indices[kept_indices]] = self.alive[:, kept_indices]
        readings = self.readings._replace(anchor=new_indices[self.readings.anchor])
        reindexed = replace(self, anchors=anchors, readings=readings, alive=alive)
        is_kept = readings.anchor >= 0
        return reindexed if is_kept.all() else reindexed.select_readings(is_kept)

    def label_intervals(self, intervals: Iterable[LabelInterval], source: LabelSource) -> Self:
        """Return a copy in which the unlabelled readings within `intervals` have their zones.

        Segments are split at the bounds. Where intervals overlap, the later one applies. One with
        no zone or no weight is skipped, and a zone that is not in `zones` is added.
        """
        intervals = [i for i in intervals if i.zone and i.weight > 0 and i.tag in self.tag_ids]
        if not intervals:
            return self
        row = self.readings.row
        label_number = np.zeros(len(row), np.int32)  # 0, or 1 + an index into `intervals`
        for tag, id in enumerate(self.tag_ids):
            (indices,) = ((self.tag == tag) & ~self.is_labelled)[row].nonzero()
            indices = indices[self.time[indices].argsort(kind="stable")]
            time = self.time[indices]
            for number, interval in enumerate(intervals, start=1):
                if interval.tag == id:
                    first = time.searchsorted(interval.start)
                    label_number[indices[first : time.searchsorted(interval.end, "right")]] = number

        # An unlabelled segment's readings are consecutive, so each change of label splits it.
        is_split = (np.diff(label_number, prepend=0) != 0) & (np.diff(row, prepend=-1) == 0)
        part_index = is_split.cumsum() * ~self.is_labelled[row]
        keys = row.astype(np.int64) * (len(row) + 1) + part_index
        _, first_indices, new_row = np.unique(keys, return_index=True, return_inverse=True)
        columns = {name: getattr(self, name)[row[first_indices]] for name in _SEGMENT_COLUMNS}
        zones, zone_indices = _merge_zones(
            [*self.zones, *(ZoneInfo(i.zone or "") for i in intervals)]
        )
        (new_segments,) = label_number[first_indices].nonzero()
        interval_index = label_number[first_indices[new_segments]] - 1
        columns["zone_index"][new_segments] = len(self.zones) + interval_index
        columns["zone_index"] = zone_indices[columns["zone_index"]]
        columns["source"][new_segments] = source
        columns["weight"][new_segments] = np.array([i.weight for i in intervals])[interval_index]
        readings = self.readings._replace(row=new_row.astype(np.int32))
        labelled = replace(self, readings=readings, zones=zones, **columns)
        return labelled.select_segments(np.ones(len(first_indices), bool))

    def _select_labelled(self, mask: np.ndarray) -> Self | None:
        if not mask.any():
            return None
        return replace(self.select_segments(mask), answers=[], motion=[], changes=[])


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return the segments of all `datasets`, joining anchors and tags by id and zones by name."""
    if len(datasets) == 1:
        return datasets[0]
    anchors = [*dict.fromkeys(key for dataset in datasets for key in dataset.anchors)]
    tag_ids = sorted({id for dataset in datasets for id in dataset.tag_ids})
    zones, zone_indices = _merge_zones([zone for dataset in datasets for zone in dataset.zones])
    parts: list[Dataset] = []
    segment_count = zone_count = recording_count = 0
    for dataset in datasets:
        part = dataset.reindex_anchors(anchors)
        own_zone_indices = np.r_[zone_indices[zone_count:][: len(part.zones)], UNLABELLED]
        parts.append(
            replace(
                part,
                readings=part.readings._replace(row=part.readings.row + segment_count),
                tag=np.searchsorted(tag_ids, part.tag_ids)[part.tag],
                recording_index=part.recording_index + recording_count,
                zone_index=own_zone_indices[part.zone_index],
            )
        )
        segment_count += len(part.tag)
        zone_count += len(part.zones)
        recording_count += int(part.recording_index.max()) + 1
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("time", *_SEGMENT_COLUMNS)
    }
    return Dataset(
        anchors,
        Readings(*map(np.concatenate, zip(*(part.readings for part in parts), strict=True))),
        tag_ids=tag_ids,
        zones=zones,
        answers=[*dict.fromkeys(answer for part in parts for answer in part.answers)],
        motion=sorted({event for part in parts for event in part.motion}),
        changes=[*dict.fromkeys(change for part in parts for change in part.changes)],
        anchor_offsets_db={key: db for p in parts for key, db in p.anchor_offsets_db.items()},
        relocation_times={key: t for part in parts for key, t in part.relocation_times.items()},
        dropped=sum((part.dropped for part in parts), Counter[str]()),
        ignored=[*dict.fromkeys(reason for part in parts for reason in part.ignored)],
        **columns,
    )


def _merge_zones(zones: list[ZoneInfo]) -> tuple[list[ZoneInfo], np.ndarray]:
    """Return the distinct `zones` by normalised name, and each one's index among them.

    The indices end with UNLABELLED, so that indexing them with UNLABELLED preserves it.
    """
    keys = np.array([normalize_zone_name(zone.zone) for zone in zones], object)
    _, first_indices, indices = np.unique(keys, return_index=True, return_inverse=True)
    return [zones[index] for index in first_indices], np.r_[indices, UNLABELLED]
