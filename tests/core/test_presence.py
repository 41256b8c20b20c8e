"""Tests of away timeouts during anchor outages, and of state preservation across reloads."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import OTHER_ANCHORS, Availability, Report, Status, ZoneChange
from blepos.core.settings import Settings
from blepos.storage.model_file import read_model
from tests.support import DEMO_MODEL, ROOT, filter_positions, run_pipeline, simulate_walk

LISTED_SETTINGS = Settings(names={"tag": "keys"}, track_unlisted=False)


@pytest.fixture(scope="module")
def kitchen_reports(demo_model):
    """Five seconds of reports of a tag in the kitchen."""
    return simulate_walk(demo_model.site, lambda _: (13.6, 7.7), 5, np.random.default_rng(0))


@pytest.fixture
def pipeline(demo_model, kitchen_reports):
    pipeline = Pipeline(demo_model, LISTED_SETTINGS)
    pipeline.register_tags(["tag"])
    assert get_state_changes(pipeline.push(kitchen_reports)) == [True, "kitchen"]
    return pipeline


def get_state_changes(events):
    return [
        event.zone if isinstance(event, ZoneChange) else event.available
        for event in events
        if isinstance(event, ZoneChange | Availability)
    ]


def make_statuses(time, anchors, alive, **status_fields):
    return [Status(time, anchor, alive, **status_fields) for anchor in anchors]


def test_zone_is_held_during_outage_and_timeout_restarts_after(pipeline, demo_model):
    pipeline.push(make_statuses(6, demo_model.anchors, False))
    assert get_state_changes(pipeline.advance(5000)) == [False]
    pipeline.push(make_statuses(5000, demo_model.anchors, True))
    assert get_state_changes(pipeline.advance(5030)) == [True]
    (left,) = pipeline.advance(5033)
    assert (left.tag, left.id, left.left, left.zone) == ("keys", "tag", "kitchen", "away")
    assert left.seconds == pytest.approx(left.time, abs=1)


def test_availability_depends_only_on_anchors_that_detected_tag(demo_model, kitchen_reports):
    near, *others = demo_model.anchors
    pipeline = Pipeline(demo_model, LISTED_SETTINGS)
    pipeline.push(make_statuses(0, demo_model.anchors, True))
    pipeline.push(report for report in kitchen_reports if report.anchor == near)
    pipeline.push(make_statuses(6, others, False))
    assert get_state_changes(pipeline.advance(20)) == []
    pipeline.push([*make_statuses(20, others, True), Status(20, near, False)])
    assert get_state_changes(pipeline.advance(500)) == [False]


@pytest.mark.parametrize(("heartbeat_count", "expected"), [(1, [False]), (4, ["away", False])])
def test_away_requires_heartbeats_until_timeout_expires(
    demo_model, kitchen_reports, heartbeat_count, expected
):
    pipeline = Pipeline(demo_model, Settings(away_after_s=3, names=LISTED_SETTINGS.names))
    pipeline.push(kitchen_reports)
    events = []
    for time in range(5, 5 + 2 * heartbeat_count, 2):
        events += pipeline.push(make_statuses(time, demo_model.anchors, True, until=time + 6.5))
    assert get_state_changes(events + pipeline.advance(100)) == expected


@pytest.mark.parametrize(
    ("tag_timeout_s", "global_timeout_s", "expected_s"),
    [(None, None, 150), (None, 40, 40), (10, 40, 10)],
)
def test_away_timeout_precedence_is_tag_then_global_then_slowest_anchor(
    demo_model, kitchen_reports, tag_timeout_s, global_timeout_s, expected_s
):
    timeouts_by_tag = {"tag": tag_timeout_s} if tag_timeout_s else {}
    pipeline = Pipeline(
        demo_model, Settings(away_after_s=global_timeout_s, away_after_s_by_tag=timeouts_by_tag)
    )
    pipeline.push([Status(0, demo_model.anchors[0], True, away_after_s=150), *kitchen_reports])
    assert pipeline.advance(1000)[-1].time == 5 + expected_s


def test_with_no_model_or_no_input_a_listed_tag_is_unavailable_and_not_away(demo_model):
    for model, inputs in [(None, []), (demo_model, [Status(0, OTHER_ANCHORS, False)])]:
        pipeline = Pipeline(model, LISTED_SETTINGS)
        pipeline.register_tags(["tag"])
        events = pipeline.push(inputs) + pipeline.advance(1) + pipeline.advance(500)
        assert get_state_changes(events)[-1:] == [False]
        assert "away" not in get_state_changes(events)


def test_invalid_rssi_does_not_keep_tag_present(pipeline, demo_model):
    invalid_reports = [Report(t, t, "tag", demo_model.anchors[0], [0], [127]) for t in range(6, 60)]
    assert get_state_changes(pipeline.push(invalid_reports) + pipeline.advance(60)) == ["away"]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(0.1, 40), st.integers(0, 3), st.integers(0, 4)), max_size=25),
    st.floats(0.3, 50),
)
def test_events_are_independent_of_advance_calls(demo_model, rows, every_s):
    inputs, now = [Status(0, OTHER_ANCHORS, None)], 0.0
    for step_s, anchor_index, kind in rows:
        now, anchor = now + step_s, demo_model.anchors[anchor_index]
        until = now + 6.5 if kind == 2 else math.inf
        report = Report(now, now, "tag", anchor, [0], [-60])
        inputs.append(report if kind > 2 else Status(now, anchor, bool(kind), until))
    single_batch, ticking = (
        Pipeline(demo_model, LISTED_SETTINGS),
        Pipeline(demo_model, LISTED_SETTINGS),
    )
    events, tick = [], every_s
    for input in inputs:
        while tick < input.arrival:
            events, tick = events + ticking.advance(tick), tick + every_s
        events += ticking.push([input])
    assert events + ticking.advance(2000) == single_batch.push(inputs) + single_batch.advance(2000)


@pytest.mark.parametrize("path", [DEMO_MODEL, *sorted((ROOT / "tests/formats").glob("*-1.model"))])
def test_reload_of_same_model_changes_no_position(path):
    reports = simulate_walk(
        read_model(path).site, lambda s: (1 + s / 9, 2), 24, np.random.default_rng(0)
    )
    pipeline, events = Pipeline(read_model(path)), []
    for start in range(0, len(reports), 150):
        events += pipeline.push(reports[start : start + 150])
        events += pipeline.reconfigure(read_model(path), Settings())
    assert (
        filter_positions(events + pipeline.finish())
        == run_pipeline(read_model(path), reports)
        != []
    )


def test_reload_does_not_restart_away_timeout(pipeline, demo_model):
    events = []
    for time in (20, 40):
        events += pipeline.reconfigure(demo_model, LISTED_SETTINGS) + pipeline.advance(time)
    assert get_state_changes(events) == ["away"]


def test_renamed_tag_keeps_zone_and_unlisted_tag_is_removed(pipeline, demo_model):
    *_, zone = pipeline.reconfigure(demo_model, Settings(names={"tag": "wallet"}))
    assert (zone.tag, zone.zone, zone.left) == ("wallet", "kitchen", "kitchen")
    assert (
        pipeline.reconfigure(demo_model, Settings(track_unlisted=False)) + pipeline.advance(99)
        == []
    )
    assert pipeline.tag_count == 0


def test_reload_switches_to_model_with_other_anchors_and_method(
    pipeline, kitchen_reports, demo_model
):
    zones = read_model(ROOT / "tests/formats/zones-1.model")
    pipeline.reconfigure(
        replace(zones, anchors=["other", *demo_model.anchors[1:]]), LISTED_SETTINGS
    )
    later = [replace(r, arrival=r.arrival + 5, time=r.time + 5) for r in kitchen_reports]
    assert filter_positions(pipeline.push(later))[-1].x is None


def test_zone_correction_applies_until_estimate_changes(pipeline, demo_model):
    rng = np.random.default_rng(1)
    assert get_state_changes(pipeline.correct_zone("tag", "pantry")) == ["pantry"]
    stationary_events = pipeline.push(
        simulate_walk(demo_model.site, lambda _: (13.6, 7.7), 5, rng, start=5)
    )
    assert {position.zone for position in filter_positions(stationary_events)} == {"pantry"}
    moved = pipeline.push(simulate_walk(demo_model.site, lambda _: (2.3, 2.2), 10, rng, start=10))
    back = pipeline.push(simulate_walk(demo_model.site, lambda _: (13.6, 7.7), 10, rng, start=20))
    assert get_state_changes(moved)[-1] != "kitchen" == get_state_changes(back)[-1]
    with pytest.raises(LookupError):
        pipeline.correct_zone("nobody", "pantry")


def test_cancelled_correction_restores_estimated_zone_immediately(pipeline):
    pipeline.correct_zone("tag", "pantry")
    pipeline.correct_zone("tag", "attic")
    assert get_state_changes(pipeline.cancel_correction("tag")) == ["kitchen"]
    assert pipeline.cancel_correction("tag") == pipeline.cancel_correction("nobody") == []


def test_correction_of_stationary_tag_ends(pipeline, kitchen_reports):
    def push_until(start, end):
        reports = kitchen_reports[: len(kitchen_reports) // 20]
        return pipeline.push(
            replace(report, arrival=report.arrival + time, time=report.time + time)
            for time in range(start, end, 10)
            for report in reports
        )

    assert filter_positions(push_until(10, 200))[-1].still_since is not None
    pipeline.correct_zone("tag", "pantry")
    assert get_state_changes(push_until(200, 1900)) == []
    assert get_state_changes(push_until(1900, 2100)) == ["kitchen"]
