"""All modifications of a history database. Recorded visits are never overwritten."""

import heapq
import math
from bisect import bisect
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from pathlib import Path
from sqlite3 import DatabaseError

from blepos.core.records import AWAY, Position
from blepos.errors import InputError
from blepos.storage.history.journal import (
    PERSON_PREFIX,
    JournalEntry,
    SpanEnd,
    VisitSpan,
    format_person_id,
)
from blepos.storage.history.schema import (
    DM_PER_M,
    MAX_TICK,
    TICKS_PER_S,
    VisitRow,
    encode_points,
    get_lock_path,
    open_database,
    query_integer,
    query_overlapping_visits,
    query_time_range,
    to_ticks,
    translate_errors,
    truncate_wal,
    write_transaction,
)
from blepos.storage.locks import hold_lock

_MAX_POINTS_PER_ROW = 64  # a longer row would need an overflow page
_WAL_FRACTION, _MAX_WAL_BYTES = 0.05, 4_000_000  # the write-ahead log's part of the size limit
_TRIM_THRESHOLD_FRACTION = 0.8  # reserves space for the log, which grows during trimming
_TRIM_FRACTION = 0.05  # of the rows, deleted per trimming iteration
_MIN_FREE_TICKS = 3600 * TICKS_PER_S  # a shorter gap between stored visits is not recorded into

_INSERT_FINISHED_VISIT = """
INSERT OR IGNORE INTO stays
SELECT number, entered, until - entered, zone, :cut FROM tags
WHERE number = :tag AND until > entered
"""
_DELETE_BEFORE_STATEMENTS = (
    "DELETE FROM paths WHERE tag = :tag AND start < :time",
    """UPDATE stays SET entered = :time, length = entered + length - :time
    WHERE tag = :tag AND entered < :time AND entered + length > :time""",
    "DELETE FROM stays WHERE tag = :tag AND entered < :time",
    "UPDATE tags SET entered = min(:time, until) WHERE number = :tag AND entered < :time",
)
_SELECT_EMPTY_TAGS = """
SELECT id FROM tags WHERE zone IS NULL AND NOT EXISTS (SELECT 1 FROM stays WHERE tag = number)
AND NOT EXISTS (SELECT 1 FROM paths WHERE tag = number)
"""
_SELECT_ROW_TIMES = "SELECT start FROM paths UNION ALL SELECT entered FROM stays"


class HistoryWriter:
    """The exclusive writer of the history database at `path`. Each write is atomic."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.overlap_s = 0.0  # total time skipped because it was already recorded
        if not path.parent.is_dir():
            raise InputError(f"{path}: there is no directory {path.parent}; make it first")
        with translate_errors(path), ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(get_lock_path(path)))
            except BlockingIOError:
                raise InputError(
                    f"{path}: another blepos is writing to it; stop that, or name another file"
                ) from None
            self._db = stack.enter_context(closing(open_database(path, writable=True)))
            self._db.execute("PRAGMA journal_mode = WAL")  # readers do not block the writer
            self._db.execute("PRAGMA synchronous = NORMAL")  # no fsync per batch, to spare SD cards
            with write_transaction(self._db, path):
                for tag in self._list_tag_row_ids():  # the previous writer may have been killed
                    self._finish_visit(tag, cut=True)
            self._stack = stack.pop_all()

    def close(self) -> None:
        with self._stack, suppress(DatabaseError):  # a reader may hold a lock
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA journal_mode = DELETE")  # leaves a single portable file

    def update_names(self, tags: Mapping[str, str], zones: Iterable[str]) -> None:
        """Store the current name of each id in `tags`, and register `zones`.

        A registered zone is valid in queries even if no tag has visited it.
        """
        with write_transaction(self._db, self.path):
            query = "UPDATE tags SET name = :name WHERE id = :id AND name != :name"
            self._db.executemany(query, [{"id": id, "name": name} for id, name in tags.items()])
            for zone in zones:
                self._get_or_create_zone(zone)

    def write(self, entries: Collection[JournalEntry]) -> None:
        """Write `entries`.

        An absence is stored only after a visit, so a deleted tag that stays away does not return.
        """
        with write_transaction(self._db, self.path):
            row_ids = dict(self._db.execute("SELECT id, number FROM tags"))
            for entry in entries:
                if entry.id not in row_ids:
                    if all(span.zone == AWAY for span in entry.spans) and not query_integer(
                        self._db, "SELECT 1 FROM tags WHERE name = ?", entry.name
                    ):
                        continue
                    query = "INSERT INTO tags (id, name) VALUES (?, ?)"
                    row_ids[entry.id] = self._db.execute(query, entry[:2]).lastrowid
                self._add_entry(row_ids[entry.id], entry)

    def delete_tags(self, ids: Collection[str]) -> None:
        """Delete the data of the tags `ids`, and the visits of people that derive from them."""
        with write_transaction(self._db, self.path):
            row_ids = [
                [row_id]
                for id, row_id in self._db.execute("SELECT id, number FROM tags")
                if id in ids or (id.startswith(PERSON_PREFIX) and id.split("/", 2)[-1] in ids)
            ]
            for clause in ("paths WHERE tag", "stays WHERE tag", "tags WHERE number"):
                self._db.executemany(f"DELETE FROM {clause} = ?", row_ids)
        truncate_wal(self._db, self.path)

    def transform_floor(self, floor: str | None, origin: tuple[float, float], scale: float) -> None:
        """Map each stored point p on `floor` to (p − `origin`) × `scale`."""
        self._execute_update(
            "UPDATE frames SET scale = scale * :k, x = (x - :x) * :k, y = (y - :y) * :k "
            "WHERE floor IS :floor",
            k=scale,
            x=origin[0] * DM_PER_M,
            y=origin[1] * DM_PER_M,
            floor=floor,
        )

    def rename_floor(self, old: str | None, new: str | None) -> None:
        self._execute_update("UPDATE frames SET floor = :new WHERE floor IS :old", old=old, new=new)

    def rename_zone(self, old: str, new: str) -> None:
        self._execute_update("UPDATE zones SET name = :new WHERE name = :old", old=old, new=new)

    def rename_person(self, old: str, new: str) -> None:
        self._execute_update(
            "UPDATE OR IGNORE tags SET name = :new, id = :prefix || substr(id, length(:old) + 2) "
            "WHERE name = :old",
            old=PERSON_PREFIX + old,
            new=PERSON_PREFIX + new,
            prefix=format_person_id(new),
        )

    def get_time_range(self) -> list[float]:
        """Return the first and last stored times, or an empty list if there is no visit."""
        with translate_errors(self.path):
            return query_time_range(self._db)

    def find_free_range(
        self, start: float, duration_s: float = 0.0, ignored_range: tuple[float, float] = (1, 0)
    ) -> tuple[float, float]:
        """Return the first time range from `start` that has no visit and fits `duration_s`.

        Visits that begin within `ignored_range` do not count.
        """
        start_tick, (ignored_start, ignored_end) = to_ticks(start), map(to_ticks, ignored_range)
        required_ticks = to_ticks(duration_s) + _MIN_FREE_TICKS
        with write_transaction(self._db, self.path):
            tags = self._list_tag_row_ids()
            for tag in tags:
                self._finish_visit(tag, cut=True)
            for visit in heapq.merge(
                *(query_overlapping_visits(self._db, tag, start_tick, MAX_TICK) for tag in tags)
            ):
                if ignored_start <= visit.entered <= ignored_end:
                    continue
                if visit.entered >= to_ticks(start) + required_ticks:
                    return start, visit.entered / TICKS_PER_S
                start = max(start, visit.until / TICKS_PER_S)
        return start, math.inf

    def move_range(self, start: float, end: float, new_start: float) -> None:
        """Move the visits and paths that begin in [`start`, `end`] to a range from `new_start`."""
        start_tick, end_tick, parking_ticks = to_ticks(start), to_ticks(end), MAX_TICK // 2
        with write_transaction(self._db, self.path):
            tags = self._list_tag_row_ids()
            # Two moves, since a direct one could collide with a key that has yet to be moved.
            for base_ticks, shift_ticks in [
                (0, parking_ticks),
                (parking_ticks, to_ticks(new_start) - start_tick - parking_ticks),
            ]:
                bounds = start_tick + base_ticks, end_tick + base_ticks
                for table, column in [("stays", "entered"), ("paths", "start")]:
                    self._db.executemany(
                        f"UPDATE OR REPLACE {table} SET {column} = {column} + ? "
                        f"WHERE tag = ? AND {column} BETWEEN ? AND ?",
                        [(shift_ticks, tag, *bounds) for tag in tags],
                    )

    def read_retention_state(self) -> dict[str, float]:
        """Return the result of the last `write_retention_state`."""
        with translate_errors(self.path):
            return dict(self._db.execute("SELECT key, CAST(seconds AS REAL) FROM retention"))

    def write_retention_state(self, state: Mapping[str, float]) -> None:
        with write_transaction(self._db, self.path):
            self._db.execute("DELETE FROM retention")
            self._db.executemany("INSERT INTO retention VALUES (?, ?)", state.items())

    def delete_before(self, time: float) -> None:
        """Delete the data before `time`, clipping visits that span it."""
        with write_transaction(self._db, self.path):
            values = [{"tag": tag, "time": to_ticks(time)} for tag in self._list_tag_row_ids()]
            for query in _DELETE_BEFORE_STATEMENTS:
                self._db.executemany(query, values)
            empty_tags = self._db.execute(_SELECT_EMPTY_TAGS).fetchall()
            self._db.executemany("DELETE FROM tags WHERE id = ?", empty_tags)
        truncate_wal(self._db, self.path)

    def enforce_size_limit(self, max_bytes: float) -> bool:
        """Delete the oldest data that exceeds `max_bytes`, and return whether there was any."""
        db, trimmed = self._db, False
        with translate_errors(self.path):
            page_bytes = query_integer(db, "PRAGMA page_size")
            wal_bytes = int(min(_WAL_FRACTION * max_bytes, _MAX_WAL_BYTES))
            db.execute(f"PRAGMA wal_autocheckpoint = {wal_bytes // page_bytes}")
            db.execute(f"PRAGMA journal_size_limit = {wal_bytes}")
            while (
                query_integer(db, "PRAGMA page_count") * page_bytes
                > _TRIM_THRESHOLD_FRACTION * max_bytes
            ):
                if not (
                    row_count := query_integer(db, f"SELECT count(*) FROM ({_SELECT_ROW_TIMES})")
                ):
                    break
                query = (
                    f"{_SELECT_ROW_TIMES} ORDER BY 1 LIMIT 1 OFFSET "
                    f"{int(_TRIM_FRACTION * row_count)}"
                )
                self.delete_before((query_integer(db, query) + 1) / TICKS_PER_S)
                trimmed = True
        return trimmed

    def _execute_update(self, query: str, **values: object) -> None:
        with write_transaction(self._db, self.path):
            self._db.execute(query, values)

    def _list_tag_row_ids(self) -> list[int]:
        return [tag for (tag,) in self._db.execute("SELECT number FROM tags")]

    def _add_entry(self, tag: int, entry: JournalEntry) -> None:
        first_span = entry.spans[0]
        query = "SELECT 1 FROM tags, zones ON zone = zones.number WHERE id = ? AND until = ?"
        query += " AND zones.name = ?"
        is_continuation = bool(
            query_integer(self._db, query, entry.id, to_ticks(first_span.start), first_span.zone)
        )
        if not is_continuation:
            self._finish_visit(tag, cut=True)
        if entry.points:
            times = [to_ticks(point.time) for point in entry.points]
            existing_visits = query_overlapping_visits(self._db, tag, min(times), max(times))
            boundaries = [boundary for visit in existing_visits for boundary in visit[:2]]
            new_points = (
                p for p, t in zip(entry.points, times, strict=True) if not bisect(boundaries, t) % 2
            )
            self._add_points(tag, new_points)
        for span in entry.spans:
            self._add_span(tag, span, is_continuation)
            is_continuation = False

    def _add_span(self, tag: int, span: VisitSpan, is_continuation: bool) -> None:
        """Write the parts of `span` that no stored visit of `tag` covers."""
        start, end, zone = (
            to_ticks(span.start),
            to_ticks(span.end),
            self._get_or_create_zone(span.zone),
        )
        for existing_visit in list(query_overlapping_visits(self._db, tag, start, end)):
            if (overlap := min(existing_visit.until, end) - max(existing_visit.entered, start)) > 0:
                self._update_current_visit(
                    tag, VisitRow(start, existing_visit.entered, zone, True), is_continuation
                )
                self._finish_visit(tag, cut=True)
                start, is_continuation = existing_visit.until, False
                self.overlap_s += overlap / TICKS_PER_S
        if is_continuation or start <= end:
            self._update_current_visit(tag, VisitRow(start, end, zone, False), is_continuation)
        if span.ending != SpanEnd.ONGOING:
            self._finish_visit(tag, cut=span.ending == SpanEnd.INTERRUPTED)

    def _update_current_visit(self, tag: int, visit: VisitRow, is_continuation: bool) -> None:
        self._db.execute(
            "UPDATE tags SET entered = iif(?, entered, ?), until = ?, zone = ? WHERE number = ?",
            (is_continuation, *visit[:3], tag),
        )

    def _finish_visit(self, tag: int, cut: bool) -> None:
        self._db.execute(_INSERT_FINISHED_VISIT, {"tag": tag, "cut": cut})
        query = "UPDATE tags SET zone = NULL, entered = NULL, until = NULL WHERE number = ?"
        self._db.execute(query, [tag])

    def _add_points(self, tag: int, positions: Iterable[Position]) -> None:
        for (floor, _), group in groupby(positions, lambda p: (p.floor, p.x is None)):
            floor_positions, frame = list(group), self._get_or_create_frame(floor)
            for start_index in range(0, len(floor_positions), _MAX_POINTS_PER_ROW):
                points = [
                    (
                        to_ticks(p.time),
                        _to_decimetres(p.x),
                        _to_decimetres(p.y),
                        _to_decimetres(p.accuracy or 0),
                    )
                    for p in floor_positions[start_index : start_index + _MAX_POINTS_PER_ROW]
                    if p.x is not None and p.y is not None
                ]
                row = tag, to_ticks(floor_positions[start_index].time), frame, encode_points(points)
                self._db.execute("INSERT OR REPLACE INTO paths VALUES (?, ?, ?, ?)", row)

    def _get_or_create_zone(self, name: str) -> int:
        row_id = query_integer(self._db, "SELECT number FROM zones WHERE name = ?", name)
        return row_id or self._insert_row("INSERT INTO zones (name) VALUES (?)", name)

    def _get_or_create_frame(self, floor: str | None) -> int:
        query = "SELECT number FROM frames WHERE floor IS ? AND (scale, x, y) = (1, 0, 0)"
        row_id = query_integer(self._db, query, floor)
        return row_id or self._insert_row("INSERT INTO frames (floor) VALUES (?)", floor)

    def _insert_row(self, query: str, value: object) -> int:
        return self._db.execute(query, [value]).lastrowid or 0


def _to_decimetres(metres: float) -> int:
    return round(metres * DM_PER_M)
