"""Tests of expiry under a wrong wall clock."""

import time

import pytest

from blepos.storage import retention
from blepos.storage.retention import RetentionClock, WallClockWatch

HOUR_S, DAY_S, START_TIME = 3600, 86_400, 1_800_000_000


class SimulatedStore:
    """Holds one record per hour for 30 days, on a simulated monotonic clock."""

    def __init__(self, monkeypatch):
        self.times, self.confirmed_time, self.monotonic_s = [], None, 0
        monkeypatch.setattr(retention.time, "monotonic", lambda: self.monotonic_s)

    def run_service(self, start_time, hour_count):
        clock = RetentionClock()
        for now in range(start_time, start_time + hour_count * HOUR_S, HOUR_S):
            self.confirmed_time, cutoff, _ = clock.compute_expiry(
                self.confirmed_time, now, 30 * DAY_S, self.times
            )
            self.times = [t for t in self.times if t >= cutoff] + [now]
            self.monotonic_s += HOUR_S


@pytest.fixture
def store(monkeypatch):
    (store := SimulatedStore(monkeypatch)).run_service(START_TIME - 40 * DAY_S, 40 * 24 + 1)
    return store


def test_correct_clock_expires_records_at_retention(store):
    assert min(store.times) == START_TIME - 30 * DAY_S


@pytest.mark.parametrize("wrong_time", [START_TIME + 365 * DAY_S, 0])
def test_starts_with_wrong_clock_delete_nothing_and_do_not_delay_expiry(store, wrong_time):
    original_times = set(store.times)
    for _ in range(3):
        store.run_service(wrong_time, 1)
    assert original_times <= set(store.times)
    store.run_service(START_TIME, 25)
    assert min(store.times) == START_TIME - 29 * DAY_S


def test_expiry_catches_up_after_downtime(store):
    store.run_service(START_TIME + 400 * DAY_S, 25)
    assert min(store.times) == START_TIME - 28 * DAY_S
    store.run_service(START_TIME + 401 * DAY_S, 32 * 24 + 1)
    assert min(store.times) == START_TIME + 403 * DAY_S


def test_file_without_confirmed_time_starts_at_newest_record():
    expiry = RetentionClock().compute_expiry(None, START_TIME, DAY_S, [1000, 200_000])
    assert expiry.cutoff == 200_000 - DAY_S


def test_wall_clock_step_is_measured_once():
    watch = WallClockWatch()
    assert watch.measure_step_s(time.time()) == 0
    assert watch.measure_step_s(time.time() + DAY_S) == pytest.approx(DAY_S, abs=1)
    assert watch.measure_step_s(time.time() + DAY_S) == 0
