"""The history of people."""

from contextlib import closing

import pytest

from blepos import History
from blepos.core.people import PeopleTracker
from blepos.core.records import ZoneChange
from blepos.storage.history.writer import HistoryWriter
from tests.storage.history.helpers import make_position, write_history


@pytest.fixture
def path(tmp_path):
    """A history in which Ann's phone stays in the study, and she carries her watch out."""
    events = []
    for time in range(0, 301, 5):
        events.append(make_position(time, "study", id="phone", still_since=-500))
        if time <= 100:
            events.append(make_position(time, "study", id="watch", still_since=-500))
        elif time <= 200:
            events.append(make_position(time, "hall", id="watch"))
        elif time == 230:
            events.append(ZoneChange("watch", "away", time, "watch"))
    names, people = {"phone": "phone", "watch": "watch"}, PeopleTracker({"Ann": ["phone", "watch"]})
    write_history(tmp_path / "history.db", events[:30], events[30:], names=names, people=people)
    return tmp_path / "history.db"


def read_visits(path, name):
    return [(v.zone, v.entered, v.left) for v in History(path).visits(tag=name)]


def test_person_has_visits_of_carried_tag(path):
    # The watch takes over at its second position in the hall, which confirms the visit.
    expected = [("study", 0, 110), ("hall", 110, 200), ("away", 200, 300)]
    assert read_visits(path, "Ann") == read_visits(path, "person/Ann") == expected
    assert {row.tag: row.zone for row in History(path).at(150)} == {
        "person/Ann": "hall",
        "phone": "study",
        "watch": "hall",
    }


def test_renamed_person_loses_only_visits_of_deleted_tag(path):
    with closing(HistoryWriter(path)) as writer:
        writer.rename_person("Ann", "Anne")
        writer.delete_tags(["watch"])
    assert read_visits(path, "Anne") == [("study", 0, 110)]
    assert b"watch" not in path.read_bytes()
