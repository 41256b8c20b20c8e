"""Queries on a history database. They can run concurrently with its writer."""

import heapq
import math
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from blepos.core.identity import normalize_identity
from blepos.core.ids import normalize_name
from blepos.core.records import AWAY, ELSEWHERE
from blepos.errors import InputError
from blepos.storage.history.journal import MAX_FLUSH_INTERVAL_S, PERSON_PREFIX
from blepos.storage.history.schema import (
    DM_PER_M,
    MAX_TICK,
    MIN_TICK,
    TICKS_PER_S,
    CorruptHistoryError,
    VisitRow,
    decode_points,
    has_writer,
    open_database,
    query_overlapping_visits,
    query_time_range,
    to_ticks,
    translate_errors,
)
from blepos.storage.toml import suggest_name

_STALE_AFTER_S = 2 * MAX_FLUSH_INTERVAL_S  # a visit not extended for this long may have ended
_MAX_SUGGESTIONS = 100
_SELECT_PATH_ROWS = """
SELECT start, frame, points FROM paths WHERE tag = :tag AND start <= :end AND start >= coalesce(
    (SELECT max(start) FROM paths WHERE tag = :tag AND start <= :start), :start
) ORDER BY start
"""


class Whereabouts(Struct, gc=False):
    """A tag's location at `time`. During a gap in the history, `zone` is None too."""

    tag: str
    time: float
    zone: str | None = None
    floor: str | None = None
    x: float | None = None
    y: float | None = None
    accuracy: float | None = None


class Visit(Struct, gc=False):
    """One continuous period that a tag spent in a zone."""

    tag: str
    zone: str
    entered: float
    left: float | None  # None while the visit is ongoing
    seconds: float
    cut: bool  # whether `left` is only when the service stopped or lost reception


class Dwell(Struct, gc=False, omit_defaults=True):
    """A tag's total time and visit count in a zone, on `day` if that is set."""

    tag: str
    zone: str
    seconds: float
    visits: int
    day: date | None = None


class HistoryQuery(NamedTuple):
    """A filter on the history. Empty `tags` or `zones` match all; a tag is a name or an id."""

    tags: Collection[str] = ()
    zones: Collection[str] = ()
    start: float = -math.inf
    end: float = math.inf


class _TagRow(NamedTuple):
    row_id: int
    id: str
    name: str
    # The unfinished visit; `cut` is false if it is known to be ongoing.
    current_visit: VisitRow | None


# time, floor, x, y, accuracy.
_TrackPoint = tuple[int, str | None, float | None, float | None, float | None]


@contextmanager
def read_history(path: Path) -> Iterator[HistoryReader]:
    """Yield a reader of the database at `path`. All its queries see one consistent snapshot."""
    with translate_errors(path), closing(open_database(path)) as db:
        db.execute("BEGIN")
        try:
            yield HistoryReader(db, path)
        except UnicodeEncodeError:  # caused by the terminal's encoding, not the database
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            # SQLite has no checksums, so corruption may appear only as an invalid row.
            raise CorruptHistoryError(path, repr(error)) from error


class HistoryReader:
    """Runs queries within one read transaction. Create it with `read_history`."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db, self._path, self.has_active_writer = db, path, has_writer(path)
        self._zones: dict[int, str] = dict(db.execute("SELECT number, name FROM zones"))
        self._frames = {frame_id: frame for frame_id, *frame in db.execute("SELECT * FROM frames")}
        self._tags: list[_TagRow] = []
        now = to_ticks(time.time() + 1 / TICKS_PER_S)
        for *tag, zone, entered, end_tick in db.execute("SELECT * FROM tags ORDER BY name"):
            is_ongoing = (
                zone
                and self.has_active_writer
                and abs(now - end_tick) < _STALE_AFTER_S * TICKS_PER_S
            )
            end_tick = max(now, end_tick) if is_ongoing else end_tick
            has_visit = zone and (is_ongoing or end_tick > entered)  # a visit can start at shutdown
            visit = VisitRow(entered, end_tick, zone, not is_ongoing) if has_visit else None
            self._tags.append(_TagRow._make([*tag, visit]))

    def list_tag_names(self) -> list[str]:
        return list(dict.fromkeys(tag.name for tag in self._tags))

    def find_tag_ids(self, tag: str) -> list[str]:
        """Return the ids for `tag`: a tag's name, else a tag's id, else a person's name.

        A person, and a name that was reassigned to a new device, can have several.
        """
        name, id = normalize_name(tag), normalize_identity(tag)
        return (
            [row.id for row in self._tags if row.name == name]
            or [row.id for row in self._tags if row.id == id]
            or [row.id for row in self._tags if row.name == PERSON_PREFIX + name]
        )

    def get_time_range(self) -> tuple[float, float] | None:
        """Return the first and last recorded times, or None if the history is empty."""
        visits = [tag.current_visit for tag in self._tags if tag.current_visit]
        times = [*query_time_range(self._db), *(visit.until / TICKS_PER_S for visit in visits)]
        return (min(times), max(times)) if times else None

    def query_locations(self, time: float, query: HistoryQuery) -> list[Whereabouts]:
        """Return the location at `time` of each tag that matches `query`."""
        locations: dict[str, Whereabouts] = {}
        tick, zones = to_ticks(time), self._select_zones(query)
        for tag in self._select_tags(query):
            locations.setdefault(tag.name, Whereabouts(tag.name, time))
            for visit in list(self._iter_visits(tag, tick, tick))[-1:]:
                zone, points = self._zones[visit.zone], list(self._iter_points(tag, tick, tick))
                position = points[-1][1:] if points and zone != AWAY else ()
                locations[tag.name] = Whereabouts(tag.name, time, zone, *position)
        return [row for row in locations.values() if not zones or row.zone in zones]

    def query_visits(self, query: HistoryQuery) -> Iterator[Visit]:
        """Return the visits that overlap the range of `query`, unclipped, by entry time."""

        def iter_tag_visits(tag: _TagRow) -> Iterator[Visit]:
            for visit in self._iter_matching_visits(tag, query):
                entered, end_time = visit.entered / TICKS_PER_S, visit.until / TICKS_PER_S
                left = None if visit is tag.current_visit and not visit.cut else end_time
                seconds = (visit.until - visit.entered) / TICKS_PER_S
                yield Visit(
                    tag.name, self._zones[visit.zone], entered, left, seconds, bool(visit.cut)
                )

        return heapq.merge(
            *map(iter_tag_visits, self._select_tags(query)), key=lambda visit: visit.entered
        )

    def query_dwell_times(self, query: HistoryQuery, *, daily: bool = False) -> list[Dwell]:
        """Return the time per tag and zone, clipped to the range of `query`.

        If `daily` is true, totals are per local day, which can have 23 or 25 hours.
        """
        totals: dict[tuple[str, date | None, str], list[int]] = defaultdict(lambda: [0, 0])
        start, end = to_ticks(query.start), to_ticks(query.end)
        for tag in self._select_tags(query):
            day, midnight = None, MIN_TICK if daily else MAX_TICK
            for visit in self._iter_matching_visits(tag, query):
                start_tick, end_tick = max(visit.entered, start), min(visit.until, end)
                while start_tick < end_tick:
                    if start_tick >= midnight:
                        day, midnight = _get_day_and_end_tick(start_tick)
                    total = totals[tag.name, day, self._zones[visit.zone]]
                    total[:] = total[0] + min(end_tick, midnight) - start_tick, total[1] + 1
                    start_tick = midnight
        rows = [
            Dwell(tag, zone, length / TICKS_PER_S, visits, day)
            for (tag, day, zone), (length, visits) in totals.items()
        ]
        return sorted(rows, key=lambda row: (row.tag, row.day or date.min, -row.seconds))

    def query_track(self, query: HistoryQuery) -> Iterator[Whereabouts]:
        """Return the path points that match `query`, in time order.

        A point applies until the tag's next point or the end of its visit.
        """

        def iter_tag_points(tag: _TagRow) -> Iterator[Whereabouts]:
            for start_tick, _, zone, point in self._iter_path_intervals(tag, query):
                yield Whereabouts(tag.name, start_tick / TICKS_PER_S, zone, *point[1:])

        return heapq.merge(
            *map(iter_tag_points, self._select_tags(query)), key=lambda row: row.time
        )

    def compute_heatmap(
        self, query: HistoryQuery, cell_m: float
    ) -> dict[tuple[str | None, int, int], float]:
        """Return the seconds spent in each grid cell of side `cell_m`, by floor, column and row."""
        totals = Counter[tuple[str | None, int, int]]()
        for tag in self._select_tags(query):
            for start_tick, end_tick, _, (_, floor, x, y, _) in self._iter_path_intervals(
                tag, query
            ):
                if x is not None and y is not None:
                    totals[floor, int(x // cell_m), int(y // cell_m)] += end_tick - start_tick
        return {cell: length / TICKS_PER_S for cell, length in totals.items()}

    def _select_tags(self, query: HistoryQuery) -> list[_TagRow]:
        ids = set()
        for tag in query.tags:
            if not (matching_ids := self.find_tag_ids(tag)):
                remedy = suggest_name(tag, self.list_tag_names()[:_MAX_SUGGESTIONS])
                raise InputError(f"{self._path}: has no tag {normalize_identity(tag)!r}; {remedy}")
            ids.update(matching_ids)
        return [tag for tag in self._tags if not ids or tag.id in ids]

    def _select_zones(self, query: HistoryQuery) -> set[str]:
        known_zones = dict.fromkeys([*self._zones.values(), AWAY, ELSEWHERE])
        zones = {zone if zone in known_zones else normalize_name(zone) for zone in query.zones}
        for zone in zones - known_zones.keys():
            raise InputError(
                f"{self._path}: has no zone {zone!r}; {suggest_name(zone, known_zones)}"
            )
        return zones

    def _iter_visits(self, tag: _TagRow, start: int, end: int) -> Iterator[VisitRow]:
        current_visit = tag.current_visit
        finished_visits = query_overlapping_visits(self._db, tag.row_id, start, end)
        if current_visit and current_visit.entered <= end and current_visit.until >= start:
            return heapq.merge(finished_visits, [current_visit])
        return finished_visits

    def _iter_matching_visits(self, tag: _TagRow, query: HistoryQuery) -> Iterator[VisitRow]:
        start, end, zones = to_ticks(query.start), to_ticks(query.end), self._select_zones(query)
        for visit in self._iter_visits(tag, start, end):
            is_selected = not zones or self._zones[visit.zone] in zones
            if is_selected and visit.until > start and visit.entered < end:
                yield visit

    def _iter_points(self, tag: _TagRow, start: int, end: int) -> Iterator[_TrackPoint]:
        """Yield the points of `tag` up to `end`, from the row that applies at `start`."""
        rows = self._db.execute(_SELECT_PATH_ROWS, {"tag": tag.row_id, "start": start, "end": end})
        for row_start, frame, data in rows:
            floor, scale, x0, y0 = self._frames[frame]
            if not (points := decode_points(row_start, data)):
                yield row_start, floor, None, None, None
            is_transformed = (scale, x0, y0) != (1, 0, 0)
            for tick, x, y, radius in points:
                if tick > end:
                    return
                if is_transformed:
                    x, y = round(scale * x + x0), round(scale * y + y0)
                    radius = round(scale * radius)
                yield tick, floor, x / DM_PER_M, y / DM_PER_M, radius / DM_PER_M

    def _iter_path_intervals(
        self, tag: _TagRow, query: HistoryQuery
    ) -> Iterator[tuple[int, int, str, _TrackPoint]]:
        """Yield the start tick, end tick, zone and point of each interval of the path of `tag`."""
        start, end = to_ticks(query.start), to_ticks(query.end)
        points = self._iter_points(tag, start, end)
        current_point, next_point = None, next(points, None)
        for visit in self._iter_matching_visits(tag, query):
            start_tick, end_tick = max(visit.entered, start), min(visit.until, end)
            zone = self._zones[visit.zone]
            while start_tick < end_tick and zone != AWAY:
                while next_point and next_point[0] <= start_tick:
                    current_point, next_point = next_point, next(points, None)
                interval_end = min(next_point[0], end_tick) if next_point else end_tick
                if current_point:
                    yield start_tick, interval_end, zone, current_point
                start_tick = interval_end


def _get_day_and_end_tick(tick: int) -> tuple[date, int]:
    day = date.fromtimestamp(tick // TICKS_PER_S)
    return day, to_ticks(datetime.combine(day + timedelta(1), datetime.min.time()).timestamp())
