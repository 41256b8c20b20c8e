"""The history under a wall clock that is wrong, or is set while the service runs."""

import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos import History
from tests.storage.history.helpers import RecorderHarness, make_position, write_history

NOW, DAY_S = 1_800_000_000, 86_400
WRONG_OFFSETS_S = [365 * DAY_S, 60 * DAY_S, 3600, -3600, -DAY_S, -400 * DAY_S, 100 - NOW]


def write_two_days(path):
    """Write a history that covers the two days up to a minute before `NOW`; return its visits."""
    times = range(NOW - 2 * DAY_S - 60, NOW - 59, 1800)
    write_history(path, [make_position(t, "ab"[t // 7200 % 2]) for t in times])
    return History(path).visits()


def record_visit(recorder, zone, start, seconds):
    recorder.save_positions([make_position(start, zone), make_position(start + seconds, zone)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


@pytest.mark.parametrize("offset_s", WRONG_OFFSETS_S)
def test_visits_recorded_before_clock_correction_get_their_true_times(path, offset_s):
    old_visits, recorder = write_two_days(path), RecorderHarness(path)
    record_visit(recorder, "early", NOW + offset_s, 5)
    recorder.step_clock(NOW + offset_s + 6, NOW + 6)
    record_visit(recorder, "late", NOW + 7, 5)
    recorder.stop_service(NOW + 12)
    *visits, early, late = History(path).visits()
    assert visits == old_visits
    assert [v[1:] for v in map(to_tuple, (early, late))] == [(NOW, NOW + 5), (NOW + 7, NOW + 12)]
    assert History(path).track(zone="early")[0].time == NOW


def to_tuple(visit):
    return visit.zone, visit.entered, visit.left


@pytest.mark.parametrize("offset_s", [-3600, -DAY_S, 100 - NOW])
def test_uncorrected_clock_records_after_stored_visits(path, offset_s):
    old_visits, recorder = write_two_days(path), RecorderHarness(path)
    record_visit(recorder, "new", NOW + offset_s, 5)
    recorder.stop_service(NOW + offset_s + 5)
    *visits, new_visit = History(path).visits()
    assert visits == old_visits and to_tuple(new_visit) == ("new", NOW - 60, NOW - 55)


def test_offset_of_confirmed_clock_is_removed_gradually(path):
    write_two_days(path)
    recorder = RecorderHarness(path)
    for index, start in enumerate(range(NOW - 3600, NOW + 2 * DAY_S, 3600)):
        record_visit(recorder, f"zone {index}", start, 60)
    visits = History(path).visits(start=NOW - 60)
    assert len(visits) == index + 1 and visits[-1].entered == start


def test_step_of_confirmed_clock_does_not_move_earlier_visits(path):
    recorder = RecorderHarness(path)
    record_visit(recorder, "old", NOW - 2 * DAY_S, 2 * DAY_S)
    recorder.step_clock(NOW, NOW + 60 * DAY_S)
    record_visit(recorder, "new", NOW + 60 * DAY_S + 1, 4)
    assert to_tuple(History(path).visits()[0]) == ("old", NOW - 2 * DAY_S, NOW)
    recorder.step_clock(NOW + 60 * DAY_S + 6, NOW + 6)
    assert to_tuple(History(path).visits()[1]) == ("new", NOW + 1, NOW + 5)


@settings(max_examples=25, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([0, *WRONG_OFFSETS_S]), st.booleans()), max_size=5))
def test_no_sequence_of_steps_and_restarts_loses_a_visit(tmp_path_factory, clock_settings):
    path = tmp_path_factory.mktemp("steps") / "history.db"
    old_visits, recorder, previous_offset_s = write_two_days(path), RecorderHarness(path), 0
    for index, (offset_s, is_restart) in enumerate(clock_settings):
        now = NOW + 100 * index
        if is_restart:
            recorder.stop_service(now + previous_offset_s)
            recorder = RecorderHarness(path)
        else:
            recorder.step_clock(now + previous_offset_s, now + offset_s)
        record_visit(recorder, f"zone {index}", now + offset_s + 1, 50)
        previous_offset_s = offset_s
    recorder.stop_service(NOW + 100 * len(clock_settings) + previous_offset_s)
    visits = History(path).visits()
    assert [v for v in visits if v.zone in "ab"] == old_visits
    assert [v.seconds for v in visits if v.zone not in "ab"] == [50] * len(clock_settings)
    assert all(a.left <= b.entered for a, b in pairwise(visits))


@pytest.mark.parametrize("is_recording", [True, False])
def test_idle_history_and_its_copies_expire_only_with_running_time(path, monkeypatch, is_recording):
    old_visits = write_two_days(path)
    (copy_path := path.parent / "before-restore-1/history.db").parent.mkdir()
    copy_path.write_bytes(path.read_bytes())
    store = RecorderHarness(path, is_recording).store
    for day in range(33):
        monkeypatch.setattr(time, "monotonic", lambda day=day: day * DAY_S)
        store.apply_operations([], NOW + (40 + day) * DAY_S)
        assert (History(path).visits() == old_visits) == (day <= 14)
        assert copy_path.exists() == (day <= 30)
    assert History(path).tags() == []
