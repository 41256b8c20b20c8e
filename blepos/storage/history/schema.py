"""The history database's schema and connection handling.

Times are stored in ticks of 0.1 s, and lengths in decimetres.
"""

import math
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from blepos.core.ids import escape_control_characters
from blepos.errors import InputError
from blepos.storage.files import reject_special_file, write_atomically
from blepos.storage.locks import is_locked

SCHEMA_VERSION = 2
APPLICATION_ID = int.from_bytes(b"blph")
TICKS_PER_S = DM_PER_M = 10
MIN_TICK, MAX_TICK = -(2**60), 2**60
SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")  # of SQLite's auxiliary files

_BUSY_TIMEOUT_S = 10.0
_PAGE_BYTES = 4096
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
-- Ongoing visits are stored here, so that extending them for all tags writes one page.
-- A person has one row per tag, so that deleting a tag deletes the visits derived from it.
CREATE TABLE tags (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
    zone INTEGER, entered INTEGER, until INTEGER
);
-- Names are not unique: a zone can be renamed to the name of an earlier zone.
CREATE TABLE zones (number INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE INDEX zones_by_name ON zones (name);
-- A tag's visits never overlap. `cut` marks one ended by a shutdown or by loss of reception.
CREATE TABLE stays (
    tag INTEGER, entered INTEGER, length INTEGER NOT NULL, zone INTEGER NOT NULL,
    cut INTEGER NOT NULL, PRIMARY KEY (tag, entered)
) WITHOUT ROWID;
-- Site coordinates are scale × point + (x, y), so a new origin or scale rewrites no path.
CREATE TABLE frames (
    number INTEGER PRIMARY KEY, floor TEXT, scale REAL NOT NULL DEFAULT 1,
    x REAL NOT NULL DEFAULT 0, y REAL NOT NULL DEFAULT 0
);
-- Points are a MessagePack array: time, x, y and accuracy, delta-encoded.
-- A row with no points records only a floor.
CREATE TABLE paths (
    tag INTEGER, start INTEGER, frame INTEGER NOT NULL, points BLOB NOT NULL,
    PRIMARY KEY (tag, start)
) WITHOUT ROWID;
"""
_UPGRADE_TO_VERSION_2 = """
BEGIN IMMEDIATE;
-- The state of expiry: the confirmed time, and the age of each archived copy.
CREATE TABLE retention (key TEXT PRIMARY KEY, seconds REAL NOT NULL) WITHOUT ROWID;
PRAGMA user_version = 2;
COMMIT;
"""
_SELECT_TIME_RANGE = """
SELECT min(coalesce((SELECT min(entered) FROM stays WHERE tag = number), entered)), max(coalesce(
    until, (SELECT entered + length FROM stays WHERE tag = number ORDER BY entered DESC LIMIT 1)
)) FROM tags
"""
_SELECT_OVERLAPPING_VISITS = """
SELECT entered, entered + length, zone, cut FROM stays
WHERE tag = :tag AND entered <= :end AND entered + length >= :start AND entered >= coalesce(
    (SELECT max(entered) FROM stays WHERE tag = :tag AND entered <= :start), :start
) ORDER BY entered
"""

_decode_deltas = msgspec.msgpack.Decoder(list[int]).decode

PathPoint = tuple[int, int, int, int]  # time, x, y, accuracy


class VisitRow(NamedTuple):
    """A stored visit. Times are in ticks, and `zone` is a row id of the `zones` table."""

    entered: int
    until: int
    zone: int
    cut: bool


class CorruptHistoryError(InputError):
    """The history database is corrupt. `cause` is the message without its remedy."""

    def __init__(self, path: Path, detail: object) -> None:
        self.cause = (
            f"{path}: the history is damaged ({escape_control_characters(str(detail))[:100]})"
        )
        super().__init__(f"{self.cause}; restore it from a backup")


def to_ticks(time: float) -> int:
    """Convert `time` in seconds to ticks, rounding down with a tolerance for float error.

    A stored time is therefore never later than the actual time.
    """
    return math.floor(min(max(time * TICKS_PER_S + 1e-3, MIN_TICK), MAX_TICK))


def encode_points(points: Sequence[PathPoint]) -> bytes:
    """Delta-encode `points` as MessagePack. Times are relative to the first point."""
    origin = [(point[0], 0, 0, 0) for point in points[:1]]
    steps = (zip(*pair, strict=True) for pair in pairwise([*origin, *points]))
    return msgspec.msgpack.encode([new - old for step in steps for old, new in step])


def decode_points(start: int, data: bytes) -> list[PathPoint]:
    """Decode the result of `encode_points`. `start` is the first point's time in ticks."""
    deltas = _decode_deltas(data)
    times, xs, ys, accuracies = (accumulate(deltas[field::4]) for field in range(4))
    return list(zip([start + time for time in times], xs, ys, accuracies, strict=False))


def query_overlapping_visits(
    db: sqlite3.Connection, tag: int, start: int, end: int
) -> Iterator[VisitRow]:
    """Return the finished visits of `tag` that intersect [`start`, `end`], by two index seeks."""
    return map(
        VisitRow._make,
        db.execute(_SELECT_OVERLAPPING_VISITS, {"tag": tag, "start": start, "end": end}),
    )


def query_time_range(db: sqlite3.Connection) -> list[float]:
    """Return the first and last stored times in seconds, or an empty list if there is no visit."""
    ticks = db.execute(_SELECT_TIME_RANGE).fetchone()
    return [tick / TICKS_PER_S for tick in ticks if isinstance(tick, int)]


def open_database(path: Path, *, writable: bool = False) -> sqlite3.Connection:
    """Open the history database at `path`. If `writable` is true, create or upgrade it.

    Call this inside `translate_errors`. A file that is not a history database is not modified.
    """
    reject_special_file(path)
    if path.is_dir():
        raise InputError(f"{path}: is a directory; give a file's name, such as history.db")
    if not (path.exists() and path.stat().st_size):
        if not writable:
            raise InputError(
                f"{path}: there is no history here; put [history] in blepos.toml to keep one"
            )
        _create_database(path.resolve())
    uri = f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}"
    db = sqlite3.connect(
        uri, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        if query_integer(db, "PRAGMA application_id") != APPLICATION_ID:
            if query_integer(db, "SELECT count(*) FROM sqlite_schema WHERE name = 'zones_by_name'"):
                raise CorruptHistoryError(path, "its application id is wrong")
            raise _make_not_a_history_error(path)
        if (version := query_integer(db, "PRAGMA user_version")) > SCHEMA_VERSION:
            raise InputError(
                f"{path}: a history of format {version}, from a newer version of blepos; "
                f"this one reads up to format {SCHEMA_VERSION}, so upgrade it"
            )
        if writable:
            db.execute("PRAGMA secure_delete = ON")  # overwrite deleted data
            if version < SCHEMA_VERSION:
                db.executescript(_UPGRADE_TO_VERSION_2)
    except BaseException:
        db.close()
        raise
    return db


def query_integer(db: sqlite3.Connection, query: str, *values: object) -> int:
    """Return the integer that `query` selects, or 0 if there is no row or it is NULL."""
    return int((db.execute(query, values).fetchone() or [0])[0] or 0)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Re-raise SQLite and decoding errors with `path` and a remedy in the message."""
    try:
        yield
    except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            if path.stat().st_size % _PAGE_BYTES == 0:  # a database consists of whole pages
                raise CorruptHistoryError(path, "its first page is not valid") from None
            raise _make_not_a_history_error(path) from None
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            raise CorruptHistoryError(path, error) from None
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            raise InputError(f"{path}: {error}; check its permissions, or use sudo") from None
        remedy = "try again" if code == sqlite3.SQLITE_BUSY else "check the disk and its free space"
        raise OSError(f"{path}: {error}; {remedy}") from None


def truncate_wal(db: sqlite3.Connection, path: Path) -> None:
    """Checkpoint and truncate the write-ahead log, which holds copies of deleted rows."""
    with translate_errors(path):
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@contextmanager
def write_transaction(db: sqlite3.Connection, path: Path) -> Iterator[None]:
    """Run the block in an immediate transaction, with errors translated."""
    with translate_errors(path), db:
        db.execute("BEGIN IMMEDIATE")
        yield


def get_lock_path(path: Path) -> Path:
    """Return the path of the writer's lock file.

    It is a separate file because closing any descriptor of the database would release SQLite's
    locks.
    """
    return Path(f"{path.resolve()}.lock")


def has_writer(path: Path) -> bool:
    """Return whether a process has the database at `path` open for writing."""
    return is_locked(get_lock_path(path))


def _create_database(path: Path) -> None:
    for suffix in SIDECAR_SUFFIXES:  # a deleted database's log would be replayed into this one
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    with closing(sqlite3.connect(":memory:")) as db, write_atomically(path) as file:
        db.executescript(_SCHEMA + _UPGRADE_TO_VERSION_2)
        os.fchmod(file.fileno(), 0o600)
        file.write(db.serialize())


def _make_not_a_history_error(path: Path) -> InputError:
    return InputError(f"{path}: not a history; move it, or name another")
