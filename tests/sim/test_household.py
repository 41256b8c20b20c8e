"""Tests of the simulated household's routines and motion sensors."""

import json
from collections import defaultdict

import numpy as np
import pytest

from blepos.sim.household import MOTION_TOPIC, HouseholdFleet
from blepos.storage.site import read_site
from tests.support import ROOT

SITE = read_site(ROOT / "blepos/cli/household.toml")


def collect_motion_events(fleet, duration_s):
    publications = (p for step in range(2 * duration_s) for p in fleet.advance(step / 2))
    return [(p.time_s, json.loads(p.payload)) for p in publications if p.topic == MOTION_TOPIC]


@pytest.mark.long
def test_sensor_turns_on_only_while_a_tag_is_in_its_zone():
    fleet = HouseholdFleet(SITE, 1, ["living room", "kitchen", "hall"], 1.0)
    states_by_zone = defaultdict(list)
    for time_s, event in collect_motion_events(fleet, 200):
        states_by_zone[event["zone"]].append(event["state"])
        xy = np.array([fleet.truth(fleet.tags[0], time_s)[:2]])
        assert (
            event["state"] == "off" or SITE.zones[event["zone"]].compute_signed_distance_m(xy) > 0
        )
    assert len(states_by_zone) >= 2
    assert all(
        states == ["on", "off"] * (len(states) // 2) + ["on"] * (len(states) % 2)
        for states in states_by_zone.values()
    )


def test_steered_tag_stays_where_it_is_held_and_triggers_no_sensor():
    fleet = HouseholdFleet(SITE, 1, ["kitchen"], 1.0)
    fleet.hold(fleet.tags[0], 9, 2)
    assert collect_motion_events(fleet, 60) == []
    assert np.allclose(fleet.truth(fleet.tags[0], 60)[:2], (9, 2), atol=0.05)
