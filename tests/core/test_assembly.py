"""Tests of grouping reports into advertisements."""

import math
from collections import Counter

import pytest

from blepos.core import presence
from blepos.core.presence import PresenceTracker
from blepos.core.records import Report
from blepos.core.settings import Settings


class RecordingTracker(PresenceTracker):
    """A presence tracker that records what its listener receives."""

    def __init__(self, *arguments):
        super().__init__(*arguments, self)
        self.advertisements, self.expiries = [], []

    def handle_advertisement(self, tag, time, reports):
        self.advertisements.append(reports)

    def handle_expiry(self, tag, time):
        self.expiries.append((tag.id, time))


@pytest.fixture
def dropped():
    return Counter()


@pytest.fixture
def tracker(dropped):
    """A presence tracker whose tag has been detected by the anchors a, b and c."""
    tracker = RecordingTracker("abcd", Settings(names={"listed": "keys"}), dropped)
    for anchor in "abc":
        tracker.push([make_report(0, anchor)])
    tracker.advance(0.06)
    assert drain_anchor_lists(tracker) == ["abc"]
    return tracker


def make_report(time, anchor, delay_s=0.0, tag="tag", rssi_dbm=(-60, -61, -62, -63)):
    return Report(time + delay_s, time, tag, anchor, (0, 1, 2, 0), rssi_dbm)


def drain_anchor_lists(tracker):
    advertisements, tracker.advertisements = tracker.advertisements, []
    return ["".join(report.anchor for report in reports) for reports in advertisements]


def test_advertisement_is_released_when_expected_anchors_have_reported(tracker):
    tracker.push([make_report(0.1, "c")])
    tracker.push([make_report(0.102, "a")])
    assert drain_anchor_lists(tracker) == []
    tracker.push([make_report(0.101, "b", delay_s=0.01)])
    tracker.push([make_report(0.101, "d", delay_s=0.01)])
    tracker.advance(0.101 + 0.01)
    assert drain_anchor_lists(tracker) == ["cabd"]
    assert tracker.deadline == math.inf


def test_missing_anchor_is_awaited_for_three_advertisements(tracker):
    waited = []
    for time in (0.1, 0.2, 0.3, 0.4):
        tracker.push([make_report(time, "a")])
        tracker.push([make_report(time, "b")])
        waited.append(tracker.deadline == pytest.approx(time + 0.05))
        tracker.advance(time + 0.06)
    assert waited == [True, True, True, False]
    assert drain_anchor_lists(tracker) == ["ab"] * 4


def test_late_report_is_merged_into_next_advertisement(tracker):
    for anchor in "ab":
        tracker.push([make_report(0.1, anchor)])
    tracker.push([make_report(0.1, "c", delay_s=1.5)])
    tracker.advance(1.7)
    assert drain_anchor_lists(tracker) == ["ab"]
    for anchor in "abc":
        tracker.push([make_report(1.8, anchor)])
    tracker.advance(1.8)
    assert drain_anchor_lists(tracker) == ["cabc"]


def test_stale_and_repeated_reports_are_counted(tracker, dropped):
    tracker.push([make_report(0, "a", delay_s=0.07)])
    tracker.push([make_report(0.1, "b", delay_s=3)])
    tracker.advance(4)
    assert drain_anchor_lists(tracker) == []
    assert dropped == {"repeated": 1, "stale": 1}


def test_a_split_report_is_merged_by_antenna(tracker):
    tracker.push([make_report(0.1, "a", rssi_dbm=(-60, -61, -110, -110))])
    tracker.push([make_report(0.106, "a", rssi_dbm=(-110, -61, -62, -63))])
    tracker.advance(0.2)
    (reports,) = tracker.advertisements
    assert [v for r in reports for v in r.rssi_dbm if v > -110] == [-60, -61, -62, -63]


def test_a_tag_that_advertises_every_20_ms_gets_a_record_for_each(tracker):
    for index in range(10):
        for anchor in "abc":
            tracker.push([make_report(0.1 + index * 0.02, anchor)])
    tracker.advance(0.3)
    assert drain_anchor_lists(tracker) == ["abc"] * 10


def test_inactive_tag_expires(tracker):
    tracker.advance(29.9)
    assert tracker.expiries == []
    tracker.advance(31)
    assert tracker.expiries == [("tag", 31)]


def test_listed_tag_is_admitted_when_tag_limit_is_reached(tracker, dropped, monkeypatch):
    monkeypatch.setattr(presence, "MAX_TAGS", 10)
    for index in range(100):
        tracker.push([make_report(1, "a", tag=str(index))])
    tracker.push([make_report(1, "a", tag="listed")])
    tracker.advance(2)
    assert [reports[0].tag for reports in tracker.advertisements] == [*"012345678", "listed"]
    assert dropped == {"too_many_tags": 91}
