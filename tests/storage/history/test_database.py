"""Tests of the history journal, writer, reader and retention."""

import math
import sqlite3
import time
from contextlib import closing, suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos import History, InputError
from blepos.core.records import Availability, ZoneChange
from blepos.storage.history import journal as limits
from blepos.storage.history.journal import Journal
from blepos.storage.history.reader import HistoryQuery, read_history
from blepos.storage.history.schema import decode_points, encode_points, open_database
from blepos.storage.history.writer import HistoryWriter
from tests.storage.history.helpers import TAG_NAMES, RecorderHarness, make_position, write_history
from tests.support import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


def read_visit_tuples(path, **filters):
    return [(v.zone, v.entered, v.left, v.cut) for v in History(path).visits(**filters)]


def make_circular_walk(start, seconds, id="k1"):
    return [
        make_position(t, "ab"[int(t / 20) % 2], 10 * math.cos(t / 10), 10 * math.sin(t / 10), id)
        for t in np.arange(start, start + seconds, 0.5).tolist()
    ]


def test_outage_and_shutdown_are_gaps_but_away_is_a_visit(path):
    write_history(
        path,
        [
            make_position(100),
            ZoneChange("keys", "shed", 110, "k1"),
            make_position(110.4, "shed", x=9.0),
        ],
        # Flushed after reception was lost.
        [make_position(120, "shed", x=9.0), make_position(129, id="d1")],
        [Availability("keys", False, 130, "k1"), Availability("keys", True, 200, "k1")],
        [
            make_position(205, "shed"),
            make_position(235, "shed"),
            ZoneChange("keys", "away", 240, "k1"),
            make_position(300, id="d1"),
        ],
    )
    assert read_visit_tuples(path, tag="keys") == [
        ("hall", 100, 110, False),
        ("shed", 110, 120, True),
        ("shed", 205, 235, False),  # until it was last received
        ("away", 235, 300, True),
    ]
    locations = {t: History(path).at(t, tag="keys")[0] for t in (99, 105, 115, 125, 202, 250, 301)}
    assert [(row.zone, row.x) for row in locations.values()] == [
        *[(None, None), ("hall", 1), ("shed", 9), (None, None)],
        *[(None, None), ("away", None), (None, None)],
    ]
    dwell_rows = History(path).dwell(tag="k1", start=105, end=250)
    assert [(row.zone, row.seconds, row.visits) for row in dwell_rows] == [
        ("shed", 40, 2),
        ("away", 15, 1),
        ("hall", 5, 1),
    ]


def test_database_is_private_and_stores_listed_tags_under_current_names(path):
    write_history(
        path,
        [
            make_position(0),
            make_position(0, id="stranger"),
            make_position(5),
            make_position(5, id="stranger"),
        ],
    )
    with closing(HistoryWriter(path)) as writer:
        writer.update_names({"k1": "car keys"}, ["vault"])
        assert {file.stat().st_mode & 0o077 for file in path.parent.iterdir()} == {0}
    assert [visit.tag for visit in History(path).visits()] == ["car keys"]
    assert list(path.parent.iterdir()) == [path] and b"stranger" not in path.read_bytes()
    assert History(path).visits(zone="vault") == []
    with pytest.raises(InputError, match="did you mean 'vault'"):
        History(path).visits(zone="valt")


def test_thinned_path_is_within_tolerance_of_positions(path):
    positions = make_circular_walk(1000, 300)
    write_history(path, positions[:77], positions[77:])
    assert len(History(path).track()) < 0.6 * len(positions)
    with read_history(path) as history:
        for position in positions:
            (row,) = history.query_locations(position.time, HistoryQuery())
            assert row.zone == position.zone
            assert (
                math.dist((row.x, row.y), (position.x, position.y))
                < limits.MIN_POINT_DISTANCE_M + 0.1
            )
        assert sum(history.compute_heatmap(HistoryQuery(), 1.0).values()) == pytest.approx(299.5)


def test_stationary_tag_with_noisy_positions_stores_few_points(path):
    coordinates = np.random.default_rng(1).uniform(0, 2.5, (7200, 2)).tolist()
    write_history(
        path,
        [make_position(100 + n / 2, "a", *xy, still_since=0) for n, xy in enumerate(coordinates)],
    )
    assert 6 <= len(History(path).track()) <= 31


def test_zone_only_positions_store_floor_without_coordinates(path):
    write_history(
        path,
        [
            make_position(0),
            make_position(5, x=None, y=None, floor="up"),
            make_position(9, x=None, y=None, floor="up"),
        ],
    )
    assert [(p.time, p.floor, p.x) for p in History(path).track()] == [
        (0, None, 1),
        (5, "up", None),
    ]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(2, 90)), min_size=1, max_size=4))
def test_overlapping_writes_are_counted_once(tmp_path_factory, runs):
    path = tmp_path_factory.mktemp("twice") / "history.db"
    for start, seconds in runs:
        positions = make_circular_walk(start, seconds + 0.5)
        write_history(path, *(positions[n : n + 25] for n in range(0, len(positions), 25)))
    covered = {second for start, seconds in runs for second in range(start, start + seconds)}
    history = History(path)
    assert sum(row.seconds for row in history.dwell()) == len(covered)
    assert all(a.left <= b.entered for a, b in pairwise(history.visits()))
    assert all(a.time < b.time for a, b in pairwise(history.track()))


@given(st.lists(st.tuples(*[st.integers(-(10**12), 10**12)] * 4), min_size=1))
def test_point_encoding_round_trips(points):
    assert decode_points(points[0][0], encode_points(points)) == points


def test_visit_is_ongoing_only_while_writer_is_open(path):
    now, journal = time.time(), Journal(TAG_NAMES)
    with closing(HistoryWriter(path)) as writer:
        journal.handle_events([make_position(now - 9)])
        writer.write(journal.drain_entries(now - 5))
        assert read_visit_tuples(path)[0][2:] == (None, False)
        assert History(path).at("now")[0].zone == "hall"
        with pytest.raises(InputError, match="another blepos is writing"):
            HistoryWriter(path)
    assert read_visit_tuples(path)[0][2:] == (pytest.approx(now - 5, abs=0.1), True)
    assert History(path).at("now")[0].zone is None


def test_clock_step_adds_no_dwell_time(path):
    journal = Journal(TAG_NAMES)
    journal.handle_events(
        [make_position(9, id="d1"), make_position(10, id="d1"), ZoneChange("dog", "away", 10, "d1")]
    )
    journal.handle_events([make_position(10), make_position(20)])
    journal.interrupt_visits(21, resume=9021)
    journal.handle_events([make_position(9022), make_position(9030)])
    with closing(HistoryWriter(path)) as writer:
        writer.write(journal.drain_entries(9030))
    assert [(row.zone, row.seconds) for row in History(path).dwell()] == [
        ("away", 20),
        ("hall", 1),
        ("hall", 18),
    ]


def test_stored_paths_reflect_floor_transform_and_renames(path):
    write_history(path, [make_position(0, x=5.0, y=7.0), make_position(9, x=5.0, y=7.0)])
    with closing(HistoryWriter(path)) as writer:
        writer.transform_floor(None, (1, 2), 2.0)
        writer.rename_floor(None, "ground")
        writer.rename_zone("hall", "lobby")
    write_history(
        path,
        [
            make_position(20, "lobby", 3.0, 3.0, floor="ground"),
            make_position(21, "lobby", floor="ground"),
        ],
    )
    assert [(p.zone, p.floor, p.x, p.y) for p in History(path).track()] == [
        ("lobby", "ground", 8, 10),
        ("lobby", "ground", 3, 3),
    ]


def test_retention_deletes_expired_data_and_clips_visits(path):
    write_history(
        path,
        [
            make_position(0, id="d1"),
            make_position(9, id="d1"),
            *(make_position(t) for t in range(0, 200_001, 500)),
        ],
    )
    RecorderHarness(path, keep_days=1).save_positions([make_position(200_100)])
    # Age is measured from the newest record until the service has run.
    assert read_visit_tuples(path)[0][:3] == ("hall", 200_000 - 86_400, 200_000)
    assert History(path).tags() == ["keys"] and History(path).track()[0].time >= 113_600


def test_size_limit_deletes_oldest_data(path):
    recorder, sizes = RecorderHarness(path, max_mb=0.3), []
    for start in range(0, 60_000, 100):
        recorder.save_positions(make_circular_walk(start, 100))
        sizes.append(sum(f.stat().st_size for f in path.parent.iterdir() if "shm" not in f.name))
    first, *_, last = History(path).visits()
    assert 220_000 < max(sizes) < 300_000
    assert 5000 < first.entered < 40_000 and last.entered == 59_980


def test_deleted_tag_is_erased_and_pending_entries_are_discarded(path):
    recorder = RecorderHarness(path)
    recorder.save_positions(make_circular_walk(0, 50) + make_circular_walk(0, 50, "d1"))
    recorder.journal.handle_events(make_circular_walk(50, 5, "d1"))
    recorder.journal.forget_tags(["d1"])
    recorder.store.delete_tags(["d1"], 55)
    assert not any(b"dog" in file.read_bytes() for file in path.parent.iterdir())
    recorder.save_positions([ZoneChange("dog", "away", 56, "d1"), make_position(58, "a")])
    assert History(path).tags() == ["keys"]
    recorder.save_positions([make_position(60, id="d1"), make_position(69, id="d1")])
    assert read_visit_tuples(path, tag="dog", zone="hall") == [("hall", 60, 69, True)]
    assert (
        History(path).at(65, tag="dog")[0].x == 1 and len(read_visit_tuples(path, tag="keys")) == 3
    )


def test_pending_entries_are_written_after_full_disk_recovers(path):
    recorder = RecorderHarness(path)
    recorder.save_positions(make_circular_walk(0, 10))
    # Caps the file at its current size.
    recorder.store._writer._db.execute("PRAGMA max_page_count = 1")
    recorder.save_positions(make_circular_walk(10, 3000))
    assert len(read_visit_tuples(path)) == 1
    recorder.store._writer._db.execute("PRAGMA max_page_count = 1000000")
    recorder.save_positions(make_circular_walk(3010, 10))
    assert sum(row.seconds for row in History(path).dwell()) == 3019.5


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:12_000],
        lambda data: bytes(4096) + data[4096:],
        lambda data: b"\xff" * 4096 + data[4096:],
        lambda data: data[:68] + b"xxxx" + data[72:],
    ],
    ids=["truncated", "zeroed", "erased", "application id"],
)
def test_corrupt_database_is_quarantined_and_recreated(path, corrupt):
    write_history(path, make_circular_walk(0, 3000))
    path.write_bytes(corrupt_data := corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        History(path).visits()
    recorder = RecorderHarness(path)
    recorder.save_positions(make_circular_walk(4000, 10))
    recorder.save_positions(make_circular_walk(4010, 10))
    assert path.with_name("history.db.damaged-1").read_bytes() == corrupt_data
    assert read_visit_tuples(path) == [("a", 4000, 4019.5, True)]


@pytest.mark.parametrize("kind", ["text", "database", "newer"])
def test_unrelated_or_newer_file_is_not_modified(path, kind):
    if kind == "newer":
        write_history(path, make_circular_walk(0, 5))
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 3")
    if kind == "text":
        path.write_text("name = 'My site'\n")
    original_data = path.read_bytes()
    RecorderHarness(path).save_positions(make_circular_walk(10, 5))
    assert path.read_bytes() == original_data and list(path.parent.iterdir()) == [path]
    with pytest.raises(InputError, match="newer version" if kind == "newer" else "not a history"):
        History(path)


@settings(max_examples=30)
@given(st.integers(0, 7), st.integers(-150, 20), st.integers(1, 255))
def test_corrupted_byte_gives_result_or_input_error(tmp_path_factory, page, offset, xor_mask):
    data = bytearray((ROOT / "tests/formats/history-1.db").read_bytes())
    data[(4096 * page + offset) % len(data)] ^= xor_mask  # a page's rows are at its end
    (path := tmp_path_factory.mktemp("changed") / "history.db").write_bytes(data)
    with suppress(InputError):
        history = History(path)
        assert len(history.at(105) + history.visits() + history.dwell() + history.track()) < 20
    RecorderHarness(path).save_positions([make_position(200), make_position(209)])


def test_reader_connection_cannot_write(path):
    write_history(path, make_circular_walk(0, 5))
    with closing(open_database(path)) as db, pytest.raises(sqlite3.Error, match="readonly"):
        db.execute("DELETE FROM stays")


def test_single_detection_is_a_visit(path):
    write_history(path, [make_position(10)], [ZoneChange("keys", "away", 40, "k1")])
    assert read_visit_tuples(path) == [("hall", 10, 10.1, False), ("away", 10.1, 40, True)]


def test_format_1_is_upgraded_and_format_2_is_readable(path):
    original = History(ROOT / "tests/formats/history-1.db")
    path.write_bytes((ROOT / "tests/formats/history-1.db").read_bytes())
    RecorderHarness(path).store.close([], 130)
    with closing(open_database(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
    for upgraded in (History(path), History(ROOT / "tests/formats/history-2.db")):
        assert upgraded.visits(tag="keys") == original.visits(tag="keys") != []
        assert upgraded.track() == original.track()
    assert [(v.tag, v.zone) for v in upgraded.visits(tag="Ann")] == [("person/Ann", "hall")]
