"""Tests that positions do not depend on how a serial byte stream is chunked or padded."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos.receivers.clocks import ArrivalClockAligner
from blepos.sim.rig import simulate_site
from tests.support import decode_reports, run_pipeline, simulate_reads


@pytest.fixture(scope="module")
def baseline(demo_model):
    timed_reads = simulate_reads(simulate_site(demo_model.site, 2, reports_per_s=0), 2)
    timed_reads = [(now, data) for now, data in timed_reads if data]
    return timed_reads, run_pipeline(demo_model, decode_reports(timed_reads))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 200), max_size=12).map(sorted))
def test_arbitrary_chunking_gives_same_positions(demo_model, baseline, split_offsets):
    timed_reads, expected = baseline
    chunks = [
        (now, data[a:b])
        for now, data in timed_reads
        for a, b in pairwise([0, *split_offsets, None])
    ]
    assert run_pipeline(demo_model, decode_reports(chunks)) == expected != []


@settings(max_examples=25)
@given(st.lists(st.binary(max_size=60), min_size=1, max_size=8))
def test_noise_between_frames_does_not_change_positions(demo_model, baseline, noise_chunks):
    timed_reads, expected = baseline
    noisy_reads = [
        (now, data + noise_chunks[n % len(noise_chunks)])
        for n, (now, data) in enumerate(timed_reads)
    ]
    assert run_pipeline(demo_model, decode_reports(noisy_reads)) == expected != []


def test_repeated_clock_reset_is_not_treated_as_delay():
    clocks = ArrivalClockAligner()
    for tenths in range(100):
        stamp_ms = tenths % 60 * 100
        assert clocks.align_timestamp("a", stamp_ms, tenths / 10) == pytest.approx(tenths / 10)
