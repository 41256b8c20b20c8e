"""Tests of the stationarity detector."""

import math
import random

import pytest

from blepos.core.records import Report
from blepos.core.stationarity import StationarityDetector
from tests.support import REAL_DATA
from tools.accuracy import stillness as real

FIRST_RSSI_DBM, SECOND_RSSI_DBM = [-60, -72, -81, -66], [-67, -66, -75, -71]


def run_detector(rssi_at, seconds, period_s, noise_db=3.0):
    """Return the detector's output by time, for noisy samples of `rssi_at(time)`."""
    rng, detector, since_by_time = random.Random(0), StationarityDetector(), {}
    for index in range(int(seconds / period_s)):
        time = index * period_s
        rssi_dbm = [rng.gauss(dbm, noise_db) for dbm in rssi_at(time)]
        reports = [Report(time, time, "t", f"{a}", [0], [dbm]) for a, dbm in enumerate(rssi_dbm)]
        since_by_time[time] = detector.update(time, reports)
    return since_by_time


@pytest.mark.parametrize("period_s", [1, 5])
def test_stationary_start_time_is_stable_for_six_hours(period_s):
    since_by_time = run_detector(
        lambda time: FIRST_RSSI_DBM if time < 100 else SECOND_RSSI_DBM, 6 * 3600, period_s
    )
    assert since_by_time[20] is None
    assert since_by_time[90] < 15
    assert since_by_time[130] is None
    assert 100 <= since_by_time[300] <= 135
    assert {since for time, since in since_by_time.items() if time >= 300} - {None} == {
        since_by_time[300]
    }
    assert list(since_by_time.values()).count(None) * period_s < 200


def test_brief_shadowing_does_not_reset_stationary_start_time():
    def rssi_at(time):
        return (
            SECOND_RSSI_DBM
            if 400 <= time < 430
            else [FIRST_RSSI_DBM[0] - 15 * (200 <= time < 210), *FIRST_RSSI_DBM[1:]]
        )

    since_by_time = run_detector(rssi_at, 600, 1)
    assert (since_by_time[215], since_by_time[428], since_by_time[599]) == (
        since_by_time[100],
        None,
        since_by_time[100],
    )


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings")
def test_real_recordings_are_classified_as_stationary_or_moving():
    standing = sorted((REAL_DATA / "brno/corridor").iterdir())[::10]
    walks = (REAL_DATA / "tetam/walks").iterdir()
    assert real.compute_still_fraction([*map(real.read_run, standing)]) > 0.98
    assert real.compute_still_fraction([*map(real.read_run, walks)]) < 0.02


def test_slow_receivers_detect_slow_movement():
    def rssi_at(time):  # 20 dB back and forth in two minutes, as on a slow walk
        return [dbm + 10 * math.sin(time / 20 + i) for i, dbm in enumerate(FIRST_RSSI_DBM)]

    since_by_time = run_detector(rssi_at, 3600, 5)
    assert sum(since is not None for since in since_by_time.values()) < 0.1 * len(since_by_time)


@pytest.mark.parametrize("period_s", [1, 5, 10])
def test_noisy_tag_is_stationary_once_its_noise_is_measured(period_s):
    since_by_time = run_detector(lambda _: FIRST_RSSI_DBM, 3600, period_s, noise_db=7)
    assert sum(since is None for since in since_by_time.values()) * period_s < 600
