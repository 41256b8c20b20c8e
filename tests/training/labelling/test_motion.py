"""Labels from motion sensors, in a house with two people."""

from dataclasses import replace

import numpy as np
import pytest

from blepos.core.records import MotionEvent
from blepos.storage.dataset import LabelSource
from blepos.training.labelling.inference import infer_labels
from blepos.training.labelling.status import assess_zones
from tools.common.household import FIRST_DAY, NodeTrack
from tools.common.motion_sensors import Family, simulate_sensor

ZONES_WITHOUT_ANCHORS = "hall", "bathroom", "landing"


@pytest.mark.parametrize("hold_s", [5, 30, 180])
def test_sensors_label_most_readings_despite_a_second_person(site, family, dataset, hold_s):
    labelled = infer_labels(site, replace(dataset, motion=family.simulate_sensors(hold_s)))
    correct, incorrect = family.score_labels(labelled)
    assert correct > 0.55
    assert incorrect < 0.03
    assert family.score_labels(labelled, ZONES_WITHOUT_ANCHORS)[0] > 0.25
    assert set(labelled.source) == {LabelSource.NONE, LabelSource.MOTION}


def test_lost_and_repeated_events_are_tolerated(site, family, dataset):
    events = family.simulate_sensors(30)
    counts = np.random.default_rng(0).choice([0, 1, 2], len(events), p=[0.15, 0.7, 0.15])
    motion = [event for event, count in zip(events, counts, strict=True) for _ in range(count)]
    correct, incorrect = family.score_labels(infer_labels(site, replace(dataset, motion=motion)))
    assert correct > 0.45
    assert incorrect < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_sensors_that_only_others_trigger_label_nothing(site, family, dataset, seed):
    others = Family.simulate(family.home, len(family.movers[0].node), person_count=seed + 1)
    labelled = infer_labels(site, replace(dataset, motion=others.simulate_sensors(30, seed)))
    assert not labelled.is_labelled.any()
    assert "unrelated to the moves of any tag" in labelled.ignored[0]


@pytest.mark.parametrize("period_s", [10, 300, 7 * 3600])
def test_stuck_sensor_adds_no_zone(site, family, dataset, period_s):
    times = range(FIRST_DAY, FIRST_DAY + 8 * 3600, period_s)
    stuck = [MotionEvent(time, "stuck", "attic", True) for time in times]
    motion = sorted(family.simulate_sensors(30) + stuck)
    labelled = infer_labels(site, replace(dataset, motion=motion))
    assert "attic" not in {zone.zone for zone in labelled.zones}
    assert family.score_labels(labelled)[0] > 0.55


def test_sensor_that_sees_the_next_zone_does_not_take_it(site, family, dataset):
    coverage, rng = {"kitchen": 0.4, "living": 0.4}, np.random.default_rng(0)
    others = [event for event in family.simulate_sensors(30) if event.zone != "hall"]
    hall = simulate_sensor(family.home, family.movers, "hall", 30, rng, coverage)
    labelled = infer_labels(site, replace(dataset, motion=sorted(others + hall)))
    correct, incorrect = family.score_labels(labelled, coverage)
    assert correct > 0.5
    assert incorrect < 0.05


def test_tag_left_on_a_table_is_not_given_its_owners_zone(site, family):
    node = family.movers[0].node.copy()
    for start in range(2400, len(node), 7200):
        node[start : start + 4800] = node[start]
    forgetful = Family(family.home, family.movers, {"phone": NodeTrack(FIRST_DAY, node)})
    dataset = replace(forgetful.build_dataset(), motion=family.simulate_sensors(30))
    correct, incorrect = forgetful.score_labels(infer_labels(site, dataset))
    assert correct > 0.15
    assert incorrect < 0.02


def test_trust_is_learned_for_each_tag(site, family):
    home, seconds = family.home, len(family.movers[0].node)
    tags = {
        "phone": family.movers[0],
        "cat": home.simulate_resident(FIRST_DAY, seconds),  # the sensors ignore pets
        "keys": home.simulate_stationary_tag(FIRST_DAY, seconds, home.zone_nodes["hall"], seconds),
    }
    dataset = Family(home, family.movers, tags).build_dataset()
    sensors = assess_zones(site, replace(dataset, motion=family.simulate_sensors(30))).sensors
    trusted_tags = [sensor.tag for sensor in sensors if sensor.trust > 0.5]
    assert set(trusted_tags) == {"phone"}
    assert len(trusted_tags) >= 7


def test_sensors_that_only_confirm_the_anchors_label_nothing(site, family, dataset):
    motion = [event for event in family.simulate_sensors(30) if event.zone in site.anchors]
    dataset = replace(dataset, motion=motion)
    assert any(sensor.trust > 0.9 for sensor in assess_zones(site, dataset).sensors)
    assert not infer_labels(site, dataset).is_labelled.any()
