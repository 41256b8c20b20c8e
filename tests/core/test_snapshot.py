"""Tests of the pipeline's state across a restart."""

import msgspec
import pytest

from blepos.core.pipeline import Pipeline
from blepos.core.settings import Settings
from blepos.core.snapshot import Snapshot
from tests.core.helpers import BEDROOM, KITCHEN, MODEL, ZONES, get_transitions, make_reports
from tests.support import filter_positions

SETTINGS = Settings(names={"tag": "watch"})


@pytest.fixture
def tag_snapshots():
    """The stored state of a tag that has been lying in the bedroom."""
    pipeline = Pipeline(MODEL, SETTINGS)
    pipeline.push(make_reports(BEDROOM, 0, 300) + make_reports(KITCHEN, 300, 301, tag="unlisted"))
    data = msgspec.json.encode(Snapshot(tags=pipeline.create_snapshots()))
    assert b"unlisted" not in data
    return msgspec.json.decode(data, type=Snapshot).tags


def run_after_restart(tag_snapshots, reports, end):
    pipeline = Pipeline(MODEL, SETTINGS)
    pipeline.restore_snapshots(tag_snapshots)
    return pipeline.advance(400) + pipeline.push(reports) + pipeline.advance(end)


def test_stationary_tag_keeps_its_zone_although_a_far_anchor_reports_first(tag_snapshots):
    far_reports = make_reports(BEDROOM[1:], 401, 404, anchors=ZONES[1:])
    events = run_after_restart(tag_snapshots, far_reports + make_reports(BEDROOM, 404, 500), 500)
    assert get_transitions(events) == [("bedroom", "bedroom")]
    assert {(p.zone, p.still_since) for p in filter_positions(events)} == {("bedroom", 5)}


def test_tag_that_moved_has_one_transition_from_its_old_zone(tag_snapshots):
    events = run_after_restart(tag_snapshots, make_reports(KITCHEN, 401, 500), 500)
    assert get_transitions(events) == [("bedroom", "kitchen")]
    positions = filter_positions(events)
    assert {position.zone for position in positions} == {"kitchen"}
    assert positions[0].time <= 420
    assert positions[-1].still_since > 400


def test_tag_that_left_has_a_transition_to_away(tag_snapshots):
    assert get_transitions(run_after_restart(tag_snapshots, [], 521)) == [("bedroom", "away")]


@pytest.mark.parametrize("holds_zone", [True, False])
def test_only_a_changed_model_moves_a_stationary_tag(tag_snapshots, holds_zone):
    tag_snapshots["tag"].zone, tag_snapshots["tag"].holds_zone = "hall", holds_zone
    events = run_after_restart(tag_snapshots, make_reports(BEDROOM, 401, 900), 900)
    assert get_transitions(events) == [("hall", "hall" if holds_zone else "bedroom")]


def test_zone_that_the_model_lacks_is_not_restored(tag_snapshots):
    tag_snapshots["tag"].zone = "removed"
    events = run_after_restart(tag_snapshots, make_reports(BEDROOM, 401, 410), 410)
    assert get_transitions(events) == [(None, "bedroom")]
