"""Tests of the alignment of anchor clocks, by arrival time and by stream order."""

import random

import pytest

from blepos.receivers.clocks import ArrivalClockAligner, OrderClockAligner

OFFSETS_MS = {"a": 5_000, "b": 3_600_000, "c": 2**32 - 3_000, "d": 77}


def make_timestamp_ms(anchor, time, ppm=0):
    return round(time * 1000 * (1 + ppm / 1e6) + OFFSETS_MS[anchor]) % 2**32


@pytest.mark.parametrize("ppm", [-100, 0, 100])
def test_offsets_track_drift_and_wraparound_despite_delays(ppm):
    clocks, rng = ArrivalClockAligner(), random.Random(0)
    for step in range(10_000):
        time = step * 0.105
        delay = rng.uniform(0, 0.02) + 1.5 * (step > 0 and rng.random() < 0.02)
        aligned = clocks.align_timestamp("c", make_timestamp_ms("c", time, ppm), time + delay)
        assert aligned == pytest.approx(time, abs=0.02 if step < 50 else 0.012)


@pytest.mark.parametrize("clock_step_ms", [-(10**7), -20_000, -500, 500, 10**7])
def test_single_outlier_timestamp_is_ignored_and_reset_is_tracked(clock_step_ms):
    clocks = ArrivalClockAligner()
    clocks.align_timestamp("b", make_timestamp_ms("b", 0), 0)
    clocks.align_timestamp("b", make_timestamp_ms("b", 0.1) + clock_step_ms, 0.1)
    assert clocks.align_timestamp("b", make_timestamp_ms("b", 0.2), 0.23) == pytest.approx(
        0.2, abs=0.001
    )
    for step in range(3, 40):
        clocks.align_timestamp("b", make_timestamp_ms("b", step / 10) + clock_step_ms, step / 10)
    assert clocks.align_timestamp(
        "b", make_timestamp_ms("b", 4) + clock_step_ms, 4.03
    ) == pytest.approx(4, abs=0.001)


def test_dump_uses_first_anchor_clock_for_any_report_order():
    clocks, rng, time = OrderClockAligner(), random.Random(0), 0.0
    for step in range(300):
        time += 9 if step == 100 else rng.uniform(0.1, 0.11)
        order = rng.sample("abcd", 4) if step else "a"
        aligned = [
            clocks.align_timestamp(anchor, make_timestamp_ms(anchor, time), "tag")
            for anchor in order
        ]
        if step > 70 and step != 100:
            assert aligned == pytest.approx([time + 5] * 4, abs=0.003)


@pytest.mark.parametrize("rebooting", ["a", "b", "abcd"])
def test_dump_time_is_continuous_across_clock_reset(rebooting):
    clocks = OrderClockAligner()
    for step in range(400):
        time = step / 10
        stamps = {
            a: step * 100 - 20_000 if a in rebooting and step >= 200 else make_timestamp_ms(a, time)
            for a in "abcd"
        }
        aligned = [clocks.align_timestamp(anchor, stamps[anchor], "tag") for anchor in "abcd"]
    assert max(aligned) - min(aligned) < 0.003
    assert aligned[0] == pytest.approx(time + 5, abs=0.5)


def test_inactive_clock_has_no_offset():
    clocks = ArrivalClockAligner()
    clocks.align_timestamp("silent", 9_000_000, 0.0)
    for anchor, clock_ms in (("a", 1000), ("b", 1030), ("c", 990)):
        clocks.align_timestamp(anchor, clock_ms, 20.0)
    assert clocks.get_offsets_ms() == pytest.approx({"a": 0, "b": 30, "c": -10}, abs=1e-3)


def test_slow_tag_clock_in_dump_does_not_accumulate_lag():
    clocks = OrderClockAligner()
    for step in range(5000):
        clocks.align_unshared_timestamp("quick", step * 1000)
        time = clocks.align_unshared_timestamp("slow", round(step * 999.7) + 77_000)
    assert clocks.now - time < 0.6


@pytest.mark.parametrize("drift_s", [-1.5, 1.5, 8])
def test_drift_during_long_silence_is_corrected_at_first_report(drift_s):
    aligner, day_s = ArrivalClockAligner(), 86_400
    for second in range(10, 20):
        aligner.align_timestamp("anchor", second * 1000, second)
    for second in range(day_s, day_s + 3):
        clock_ms = round((second - drift_s) * 1000)
        assert aligner.align_timestamp("anchor", clock_ms, second) == pytest.approx(
            second, abs=0.01
        )
