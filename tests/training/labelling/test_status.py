"""The status of each zone, and the next step."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from blepos.storage.dataset import LabelSource
from blepos.training.labelling.status import assess_zones
from tools.common.household import FIRST_DAY


@pytest.fixture(scope="module")
def surveyed(family, dataset):
    starts = np.arange(FIRST_DAY, FIRST_DAY + 8 * 3600, 10.0)
    intervals = [family.answer_question("phone", start, start + 10) for start in starts]
    return dataset.label_intervals(intervals, LabelSource.SURVEY).select_zone_labelled()


def test_short_recording_advises_waiting(site, dataset):
    status = assess_zones(site, dataset.select_segments(dataset.start < FIRST_DAY + 200))
    assert status.next_step.action == "wait"
    assert {zone.zone for zone in status.zones} == set(site.anchors)


def test_unlabelled_home_has_unnamed_time_and_advises_an_answer(site, dataset):
    status = assess_zones(site, dataset)
    assert status.next_step.action == "answer"
    assert 0.15 < status.unnamed_fraction < 0.5  # a third of the zones have no anchor
    assert all(zone.sources == ["receiver"] for zone in status.zones)
    fractions = [zone.time_fraction for zone in status.zones]
    assert sum(fractions) + status.unnamed_fraction == pytest.approx(1, abs=0.01)
    assert msgspec.to_builtins(status)["next_step"]["zone"] is None


def test_sources_name_each_kind_of_evidence(site, family, dataset):
    answer = family.answer_question("phone", FIRST_DAY + 60, FIRST_DAY + 70)
    dataset = replace(dataset, answers=[answer], motion=family.simulate_sensors(30))
    sources = {zone.zone: zone.sources for zone in assess_zones(site, dataset).zones}
    assert {"answer", "motion"} <= set(sources[answer.zone])
    assert "receiver" not in sources["bathroom"]


def test_surveyed_zones_are_mostly_known(site, surveyed):
    status = assess_zones(site, surveyed)
    assert all("survey" in zone.sources for zone in status.zones)
    assert sum(zone.state == "known" for zone in status.zones) >= 7
    assert status.unnamed_fraction == 0


def test_zone_that_no_tag_has_visited_gets_a_walk(site, surveyed):
    office_index = [zone.zone for zone in surveyed.zones].index("office")
    status = assess_zones(site, surveyed.select_segments(surveyed.zone_index != office_index))
    assert (status.next_step.action, status.next_step.zone) == ("walk", "office")
    assert next(zone for zone in status.zones if zone.zone == "office").confidence is None


def test_home_with_two_receivers_has_confusions_and_gets_another(site, surveyed):
    anchors = {name: site.anchors[name] for name in ("kitchen", "living")}
    status = assess_zones(
        msgspec.structs.replace(site, anchors=anchors), surveyed.reindex_anchors([*anchors])
    )
    assert status.next_step.action == "add_receiver"
    assert status.next_step.zone not in anchors
    worst = status.confusions[0]
    first = next(zone for zone in status.zones if zone.zone == worst.zones[0])
    assert worst.zones[1] in first.confused_with
