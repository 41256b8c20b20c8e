"""Tests of sleeping tags, anchors outside the model, passers-by and floods of statuses."""

import pytest

from blepos.core.liveness import AnchorLiveness
from blepos.core.pipeline import Pipeline
from blepos.core.records import Status
from blepos.core.settings import Settings
from tests.core.helpers import (
    BEDROOM,
    HALL,
    MODEL,
    ZONES,
    get_transitions,
    make_exit_reports,
    make_reports,
)
from tests.support import filter_positions

LISTED = Settings(names={"tag": "watch"})


def run_until(reports, end, settings=LISTED):
    pipeline = Pipeline(MODEL, settings)
    return pipeline.push(reports) + pipeline.advance(end)


def get_away_times(events):
    return [event.time for event in events if getattr(event, "zone", None) == "away"]


@pytest.mark.parametrize("offset_db", [-15, 0, 15])
@pytest.mark.parametrize("awake_s", [15, 100])
def test_first_sleep_of_45_s_changes_nothing(awake_s, offset_db):
    rssi_dbm = [dbm + offset_db for dbm in BEDROOM]
    reports = make_reports(rssi_dbm, 0, awake_s) + make_reports(rssi_dbm, awake_s + 45, 200)
    events = run_until(reports, 200)
    assert get_transitions(events) == [(None, "bedroom")]
    assert filter_positions(events)[-1].still_since < 10


@pytest.mark.parametrize("offset_db", [-5, 0, 15])
def test_tag_that_fades_out_is_away_after_the_base_timeout(offset_db):
    reports = make_reports([dbm + offset_db for dbm in HALL], 0, 100)
    events = run_until(reports + make_exit_reports(100, offset_db=offset_db), 1000)
    assert get_away_times(events) == [145]


def test_tag_that_stops_at_full_strength_is_away_after_two_minutes():
    assert get_away_times(run_until(make_reports(BEDROOM, 0, 100), 1000)) == [220]


def test_long_sleep_is_learned_and_does_not_delay_a_departure():
    reports = [r for start in range(0, 3000, 600) for r in make_reports(BEDROOM, start, start + 60)]
    reports += make_reports(HALL, 3000, 3020) + make_exit_reports(3020)
    assert get_away_times(run_until(reports, 9000)) == [180, 3065]


def test_absence_after_fading_is_not_learned_as_sleep():
    reports = make_reports(HALL, 0, 100) + make_exit_reports(100) + make_reports(HALL, 900, 1000)
    assert get_away_times(run_until(reports, 9000)) == [145, 1120]


def test_outage_is_not_learned_as_sleep():
    outage = [
        Status(t, anchor, alive) for t, alive in [(100, False), (900, True)] for anchor in ZONES
    ]
    reports = make_reports(BEDROOM, 0, 100) + outage + make_reports(BEDROOM, 900, 1000)
    assert get_away_times(run_until(reports, 9000)) == [1120]


def test_configured_timeout_is_exact():
    settings = Settings(away_after_s=20, names=LISTED.names)
    assert get_away_times(run_until(make_reports(BEDROOM, 0, 100), 1000, settings)) == [120]


@pytest.mark.parametrize(("anchor", "zone"), [("unknown", "elsewhere"), ("new", "kitchen")])
def test_anchor_outside_the_model_proves_presence(anchor, zone):
    unmodelled_reports = make_reports([-55], 50, 400, anchors=[anchor])
    reports = make_reports(HALL, 0, 50) + unmodelled_reports + make_reports(BEDROOM, 400, 410)
    events = run_until(reports, 410)
    assert get_transitions(events) == [(None, "hall"), ("hall", zone), (zone, "bedroom")]
    assert sum(80 <= position.time < 400 for position in filter_positions(events)) == 320
    assert get_transitions(run_until(unmodelled_reports, 900)) == [(None, zone), (zone, "away")]


def test_anchor_outside_the_model_changes_nothing_while_the_others_receive():
    reports = make_reports(HALL, 2, 100)
    all_reports = make_reports([-55], 0, 100, anchors=["unknown"]) + reports
    events = run_until(sorted(all_reports, key=lambda report: report.time), 100)
    assert filter_positions(events) == filter_positions(run_until(reports, 100))


@pytest.mark.parametrize("rssi_dbm", [(-93, -95, -97), (-86, -95, -97)])
def test_unlisted_passer_by_has_no_event(rssi_dbm):
    reports = make_reports(rssi_dbm, 0, 50)
    assert run_until(reports, 1000, Settings(require_entry=True)) == []
    assert run_until(reports, 1000, Settings(require_entry=True, names=LISTED.names)) != []


def test_unlisted_tag_is_published_from_its_entry_until_it_leaves():
    outside = -93, -95, -97
    reports = make_reports(outside, 0, 300) + make_reports(HALL, 300, 310)
    events = run_until(reports + make_reports(outside, 310, 320), 999, Settings(require_entry=True))
    assert events[0].time == 300
    assert get_transitions(events) == [(None, "hall"), ("hall", "elsewhere"), ("elsewhere", "away")]


def test_flood_of_statuses_neither_grows_the_table_nor_displaces_known_anchors():
    liveness = AnchorLiveness({"hall"})
    for index in range(20_000):
        liveness.update_status(Status(0, f"flood{index}", True))
    liveness.update_status(Status(1, "hall", False))
    assert liveness.alive == {"hall": False}
