"""Tests of the whole pipeline on the simulated rig's output."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos.core.pipeline import Pipeline
from blepos.core.records import Report
from blepos.core.settings import Settings
from blepos.sim.faults import FAULTS
from blepos.sim.rig import simulate_site
from tests.support import decode_reports, filter_positions, run_pipeline, simulate_reads

EVERY_ADVERTISEMENT = Settings(interval_s=0)


@pytest.fixture(scope="module")
def traffic(demo_model):
    simulator = simulate_site(demo_model.site, 3, faults=["late", "loss", "split"])
    return decode_reports(simulate_reads(simulator, 12))


@settings(max_examples=12)
@given(st.lists(st.integers(0, 1300), max_size=60), st.sampled_from([0, 0.5, 2]))
def test_output_is_independent_of_batching_and_advance_calls(
    demo_model, traffic, split_indices, interval_s
):
    pipeline, events = Pipeline(demo_model, Settings(interval_s)), []
    for start, end in pairwise([0, *sorted(split_indices), len(traffic)]):
        events += pipeline.push(traffic[start:end])
        if 0 < end < len(traffic) and traffic[end - 1].arrival < traffic[end].arrival:
            events += pipeline.advance((traffic[end - 1].arrival + traffic[end].arrival) / 2)
    positions = filter_positions(events + pipeline.finish())
    assert positions
    assert positions == run_pipeline(demo_model, traffic, Settings(interval_s))


def test_no_position_depends_on_a_later_report(demo_model, traffic):
    half = filter_positions(Pipeline(demo_model).push(traffic[: len(traffic) // 2]))
    assert len(half) > 30
    assert half == run_pipeline(demo_model, traffic)[: len(half)]


@pytest.mark.parametrize(("interval_s", "count"), [(0.25, 48), (0.5, 24), (3, 4)])
def test_position_rate_matches_interval(demo_model, traffic, interval_s, count):
    positions = run_pipeline(demo_model, traffic, Settings(interval_s))
    assert len(positions) == pytest.approx(3 * count, abs=3)


@pytest.mark.parametrize("fault", sorted(FAULTS))
def test_each_fault_gives_one_accurate_position_per_advertisement(demo_model, fault):
    simulator = simulate_site(demo_model.site, 3, faults=[fault])
    positions = run_pipeline(
        demo_model, decode_reports(simulate_reads(simulator, 24)), EVERY_ADVERTISEMENT
    )
    late = [p for p in positions if p.tag in simulator.tags and p.time > 16]
    advertisements = 3 * 8 / 0.105
    assert (0.3 if fault == "passers-by" else 0.93) < len(late) / advertisements < 1.02
    errors_m = [math.dist((p.x, p.y), simulator.truth(p.tag, p.time)[:2]) for p in late]
    assert np.mean(errors_m) < 2.5


def test_noise_between_frames_changes_no_position(demo_model):
    clean = simulate_reads(simulate_site(demo_model.site, 2, reports_per_s=0), 5)
    rng = np.random.default_rng(0)
    noisy = [(now, data + rng.bytes(40)) for now, data in clean]
    assert (
        run_pipeline(demo_model, decode_reports(noisy))
        == run_pipeline(demo_model, decode_reports(clean))
        != []
    )


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.floats(-50, 1e5) | st.floats(0, 0.3),
            st.sampled_from("xy"),
            st.integers(0, 3),
            st.lists(st.tuples(st.integers(0, 2), st.integers(-128, 127)), min_size=1, max_size=5),
        ),
        max_size=40,
    ),
    st.sampled_from([0, 0.5]),
)
def test_any_readings_give_finite_positions_near_the_site(demo_model, rows, interval_s):
    reports, now = [], 0.0
    for step_s, tag, anchor, readings in rows:
        now += step_s
        reports.append(
            Report(now, now, tag, demo_model.anchors[anchor], *zip(*readings, strict=True))
        )
    for position in run_pipeline(demo_model, reports, Settings(interval_s)):
        assert -17 <= position.x <= 33
        assert -17 <= position.y <= 27
        assert 0 < position.accuracy < math.inf


def test_invalid_readings_are_dropped_and_counted(demo_model):
    pipeline, anchor = Pipeline(demo_model), demo_model.anchors[0]
    invalid_reports = [
        Report(0, 0, "t", anchor, (0, 0, 0), (-110, -110, 3)),
        Report(0, 0, "t", "x", (0,), (-60,)),
    ]
    assert pipeline.push(invalid_reports) + pipeline.finish() == []
    assert +pipeline.dropped == {"not_heard": 2, "impossible_level": 1, "unknown_anchor": 1}


@pytest.mark.parametrize(("unlisted", "others"), [(False, 0), (True, 2)])
def test_listed_tags_are_named(demo_model, traffic, unlisted, others):
    listed_settings = Settings(names={"c0de00000001": "keys"}, track_unlisted=unlisted)
    tags = {position.tag for position in run_pipeline(demo_model, traffic, listed_settings)}
    assert "keys" in tags
    assert len(tags) == 1 + others


def test_inactive_tag_becomes_away_once_after_timeout(demo_model, traffic):
    pipeline = Pipeline(demo_model, Settings(away_after_s=10))
    pipeline.push(traffic)
    pipeline.finish()
    assert pipeline.advance(21.5) == []
    assert [(e.tag, e.zone, e.time) for e in pipeline.advance(23)] == [
        (t, "away", 22) for t in dict.fromkeys(r.tag for r in traffic)
    ]
    assert pipeline.advance(100) == []
    assert pipeline.tag_count == 0


def test_backward_clock_step_resets_state(demo_model, traffic):
    once = run_pipeline(demo_model, traffic)
    assert run_pipeline(demo_model, traffic + traffic) == once + once
