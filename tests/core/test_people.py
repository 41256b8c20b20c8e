"""Tests of locating a person by the tag that moved last."""

from itertools import islice, pairwise
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos.core.people import PeopleTracker
from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, ZoneChange
from blepos.core.settings import Settings
from blepos.errors import InputError
from blepos.storage.config import read_config
from tests.core.helpers import BEDROOM, HALL, KITCHEN, MODEL, make_exit_reports, make_reports
from tests.support import REAL_DATA
from tools.accuracy import people as real

TAGS_BY_PERSON = {"Ann": ["phone", "watch"]}
SETTINGS = Settings(names={tag: tag for tag in ("phone", "watch", "dog")})


def make_route(tag, *stops):
    """Return the reports of `tag` for `stops`, each an RSSI vector and its end time."""
    starts = [0, *(end for _, end in stops)]
    return [
        report
        for (rssi_dbm, end), start in zip(stops, starts, strict=False)
        for report in (make_reports(rssi_dbm, start, end, tag) if rssi_dbm else ())
    ]


def run_routes(*routes):
    reports = sorted((report for route in routes for report in route), key=lambda r: r.time)
    return Pipeline(MODEL, SETTINGS).push(reports)


def get_zones(events):
    """Return the successive zones of the person, with the time at which each was entered."""
    states = PeopleTracker(TAGS_BY_PERSON).handle_events(events)
    return list(dict.fromkeys((state.zone, state.since) for state in states))


def test_phone_on_a_charger_and_a_pet_do_not_hold_the_person():
    zones = get_zones(
        run_routes(
            make_route("phone", (HALL, 100), (KITCHEN, 900)),
            make_route("watch", (HALL, 100), (KITCHEN, 200), (HALL, 300), (BEDROOM, 900)),
            make_route("dog", (HALL, 500), (KITCHEN, 900)),
        )
    )
    assert [zone for zone, _ in zones] == ["hall", "kitchen", "hall", "bedroom"]
    assert [since for _, since in zones] == pytest.approx([0, 100, 200, 300], abs=20)


def test_person_follows_the_phone_once_it_is_picked_up():
    phone = make_route("phone", (BEDROOM, 400), (KITCHEN, 600))
    watch = make_route("watch", (HALL, 100), (BEDROOM, 600))
    assert get_zones(run_routes(phone, watch))[-1] == ("kitchen", pytest.approx(400, abs=20))


def test_person_leaves_and_returns_with_the_watch():
    watch = make_route("watch", (HALL, 100)) + make_exit_reports(100, "watch")
    watch += make_reports(HALL, 800, 900, "watch")
    zones = get_zones(run_routes(make_route("phone", (KITCHEN, 900)), watch))
    assert zones[-2:] == [("away", 145), ("hall", 800)]


def test_stationary_phone_that_switches_off_and_on_changes_nothing():
    phone = make_route("phone", (KITCHEN, 300), (None, 700), (KITCHEN, 900))
    watch = make_route("watch", (HALL, 100), (BEDROOM, 900))
    assert get_zones(run_routes(phone, watch))[-1] == ("bedroom", pytest.approx(100, abs=20))


def test_renamed_tag_remains_the_active_one():
    tracker = PeopleTracker(TAGS_BY_PERSON)
    phone, watch = (
        make_route("phone", (KITCHEN, 200)),
        make_route("watch", (HALL, 100), (BEDROOM, 200)),
    )
    tracker.handle_events(run_routes(phone, watch))
    tracker.rename_tags({"watch": "band"})
    tracker.reconfigure({"Ann": ["phone", "band"]})
    (state,) = tracker.handle_events([ZoneChange("band", "bedroom", 200, "watch", "bedroom")])
    assert (state.tag, state.zone) == ("band", "bedroom")


def test_estimate_that_alternates_at_one_location_is_no_movement():
    def make_position(tag, time, zone, still_since):
        return Position(tag, time, None, None, None, None, zone, 3, 0.9, still_since)

    events = []
    for time in range(600):
        is_disturbed = 400 <= time < 430
        phone_zone = "hall" if 200 <= time < 210 or is_disturbed else "kitchen"
        events += [
            make_position("phone", time, phone_zone, None if is_disturbed else 0),
            make_position(
                "watch", time, "hall" if time < 50 else "bedroom", 60 if time > 90 else None
            ),
        ]
    assert get_zones(events)[-1][0] == "bedroom"


@settings(max_examples=20, deadline=None)
@given(st.lists(st.integers(0, 2000), max_size=5))
def test_states_do_not_depend_on_batch_boundaries(boundaries):
    events = run_routes(
        make_route("phone", (HALL, 60), (KITCHEN, 150)),
        make_route("watch", (HALL, 90), (BEDROOM, 150)),
    )
    tracker, indices = PeopleTracker(TAGS_BY_PERSON), [0, *sorted(boundaries), None]
    batches = (events[start:end] for start, end in pairwise(indices))
    states = [state for batch in batches for state in tracker.handle_events(batch)]
    assert states == PeopleTracker(TAGS_BY_PERSON).handle_events(events)


@pytest.mark.parametrize(
    ("people", "message"),
    [
        ('people.Ann.tags = ["wach"]', "did you mean 'watch'"),
        ('people.Ann.tags = ["watch"]\npeople.Bo.tags = ["watch"]', "Ann carries 'watch' too"),
        ('people."A/B".tags = []', "printable characters"),
    ],
)
def test_invalid_people_are_rejected(tmp_path, people, message):
    (path := tmp_path / "blepos.toml").write_text(f'tags.watch.id = "w"\n{people}')
    with pytest.raises(InputError, match=message):
        read_config(path)


@pytest.mark.long
@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings")
def test_person_is_within_two_points_of_the_carried_tag_in_a_real_house():
    pairs = islice(real.iter_pairs(REAL_DATA), 3)
    scores = [real.score_pair(walk, events) for _, walk, events in pairs]
    assert fmean(carried - person for carried, person in scores) <= 0.02
