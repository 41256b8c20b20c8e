"""Questions, answers, corrections and motion events in a running service."""

import json
import re
import threading
import time
from collections import Counter
from random import Random

import pytest

from blepos.core.records import Report
from blepos.core.site import Anchor, Site
from blepos.storage.edits.site import format_site_toml
from blepos.storage.model_file import read_model
from blepos.storage.sample.reader import read_unlabelled_data
from blepos.storage.sample.schema import SAMPLE_NAME, StoredSample, read_sample, write_sample
from blepos.storage.sample.segment import Segmenter
from blepos.storage.survey.directory import SurveyDirectory
from tests.service.test_learning import get_learning_status, send_request, start_service
from tests.service.test_schemas import load_validator
from tests.support import wait_until

ANCHORS = "kitchen", "hall", "bedroom"
SITE = Site("Home", anchors={name: Anchor(zone=name) for name in ANCHORS})
RSSI_BY_ROOM = {
    "kitchen": (-52, -78, -88),
    "hall": (-77, -54, -79),
    "bedroom": (-88, -76, -53),
    "study": (-90, -76, -91),  # has no receiver
}
CONFIG = """site = "site.toml"
{top_level}
[readings]
[learning]
question_interval_minutes = 0.1
quiet_hours = []
{learning}
[tags.phone]
id = "aa:bb:cc:00:00:01"
"""
TAG_ID = "aabbcc000001"
ALLOW_REQUESTS = "[mqtt]\nrequests = true"


def write_learning_sample(directory):
    """Write a learning sample of two hours in all the rooms, half of it in the study."""
    rng, start = Random(0), int(time.time()) - 10_000
    rooms = ["study", "kitchen", "study", "hall", "study", "bedroom"] * 4
    reports = [
        Report(now, now, TAG_ID, anchor, [0], [round(rng.gauss(dbm, 2))])
        for now in range(start, start + 300 * len(rooms))
        for anchor, dbm in zip(ANCHORS, RSSI_BY_ROOM[rooms[(now - start) // 300]], strict=True)
    ]
    segmenter = Segmenter(Counter())
    segments = [*segmenter.push_inputs(reports), *segmenter.flush_segments()]
    write_sample(directory / SAMPLE_NAME, StoredSample(segments))


@pytest.fixture
def move_tag(harness):
    """A function that sets the room whose readings a thread keeps publishing."""
    (harness.directory / "site.toml").write_text(format_site_toml(SITE))
    harness.start_broker()
    rooms, stopped, rng = [], threading.Event(), Random(1)

    def publish_readings():
        while not stopped.wait(0.3):
            readings = [
                {"tag": TAG_ID, "anchor": anchor, "rssi": round(rng.gauss(dbm, 2))}
                for room in rooms[-1:]
                for anchor, dbm in zip(ANCHORS, RSSI_BY_ROOM[room], strict=True)
            ]
            harness.publish("blepos/reading", json.dumps(readings))

    (thread := threading.Thread(target=publish_readings)).start()
    yield rooms.append
    stopped.set()
    thread.join()


def get_zone(harness):
    return [None, *harness.get_payloads("blepos/zone/phone")][-1]


def get_question(harness):
    return json.loads(["", *harness.get_payloads("blepos/question")][-1] or "null")


def list_model_zones(harness):
    path = harness.directory / "site.model"
    return {zone.zone for zone in read_model(path).list_zones()} if path.exists() else None


@pytest.mark.long
def test_answer_adds_room_and_its_removal_undoes_that(harness, move_tag):
    write_learning_sample(harness.directory)
    move_tag("study")
    start_service(harness, CONFIG.format(top_level="", learning=""))  # requests are not enabled
    question = wait_until(lambda: get_question(harness), 120)
    load_validator("question").validate(question)
    assert question["text"] == "Which room is phone in now?"
    assert (question["tag"], question["ongoing"], question["can_add_zone"]) == ("phone", True, True)
    assert sorted(question["zones"]) == sorted(ANCHORS)
    assert json.loads(harness.fetch_retained_messages()["blepos/question"]) == question

    id = question["question"]
    assert "no longer open" in send_request(harness, "answer", question=id - 1, zone="hall")
    assert "another meaning" in send_request(harness, "answer", question=id, zone="Away")
    assert send_request(harness, "answer", question=id, zone=" study ") is None
    assert "no longer open" in send_request(harness, "answer", question=id, zone="hall")
    wait_until(lambda: get_zone(harness) == "study")
    assert "" in harness.get_payloads("blepos/question")
    wait_until(lambda: list_model_zones(harness) == {*ANCHORS, "study"}, 120)
    for room in "kitchen", "study":  # leaving ends the override, so the model finds it again
        move_tag(room)
        wait_until(lambda room=room: get_zone(harness) == room)

    SurveyDirectory(harness.directory / "survey").undo_entry(1)
    wait_until(lambda: list_model_zones(harness) == {*ANCHORS} and get_zone(harness) != "study")
    assert get_learning_status(harness)["state"] != "held"
    harness.publish("blepos/request/reload", "{}")
    assert send_request(harness, "answer", question=id, zone="hall")
    assert not harness.get_payloads("blepos/response/reload")


@pytest.mark.long
def test_question_is_asked_on_request_and_withdrawn_when_tag_is_unlisted(harness, move_tag):
    write_learning_sample(harness.directory)
    move_tag("study")
    config = CONFIG.format(top_level=ALLOW_REQUESTS, learning="questions = false")
    start_service(harness, config)
    wait_until(lambda: len(harness.get_positions()) > 15)
    assert get_question(harness) is None
    assert send_request(harness, "ask") is None
    zone = get_zone(harness)
    assert send_request(harness, "answer", zone="") is None
    (entry,) = SurveyDirectory(harness.directory / "survey").list_entries()
    assert (entry.kind, entry.zone, get_zone(harness)) == ("answer", None, zone)

    assert send_request(harness, "remove_label", number=entry.number) is None
    assert "no answer or correction 1" in send_request(harness, "remove_label", number=1)
    assert send_request(harness, "ask") is None
    wait_until(lambda: get_question(harness))
    (harness.directory / "blepos.toml").write_text(config.replace(":01", ":02"))
    assert send_request(harness, "reload") is None
    wait_until(lambda: not get_question(harness))


@pytest.mark.long
def test_removed_correction_is_undone_even_after_learning_is_turned_off(harness, move_tag):
    move_tag("bedroom")
    start_service(harness, CONFIG.format(top_level=ALLOW_REQUESTS, learning="questions = false"))
    wait_until(lambda: get_zone(harness) == "bedroom" and len(harness.get_positions()) > 10)
    assert send_request(harness, "correct", tag="phone", zone="hall") is None
    assert send_request(harness, "correct", tag="phone", zone="kitchen") is None  # replaces it
    (entry,) = SurveyDirectory(harness.directory / "survey").list_entries()
    assert (entry.kind, entry.zone.zone) == ("correction", "kitchen")
    wait_until(lambda: get_learning_status(harness)["replaced"], 120)
    assert get_zone(harness) == "kitchen"
    assert read_model(harness.directory / "site.model").labelled_s.any()

    config = (harness.directory / "blepos.toml").read_text()
    (harness.directory / "blepos.toml").write_text(
        re.sub(r"\[learning\].*?(?=\[tags)", "", config, flags=re.S)
    )
    assert send_request(harness, "reload") is None
    wait_until(lambda: harness.get_payloads("blepos/learning")[-1] == "")
    assert send_request(harness, "remove_label", number=entry.number) is None
    wait_until(lambda: not read_model(harness.directory / "site.model").labelled_s.any())
    wait_until(lambda: get_zone(harness) == "bedroom")
    position_count = len(harness.get_positions())
    wait_until(lambda: len(harness.get_positions()) > position_count + 6)
    assert {p["zone"] for p in harness.get_positions()[position_count + 2 :]} == {"bedroom"}


@pytest.mark.long
def test_motion_reaches_sample_and_captures(harness, move_tag):
    move_tag("hall")
    harness.publish("blepos/motion", '{"sensor": "old", "zone": "hall", "state": "on"}', True)
    service = start_service(
        harness, CONFIG.format(top_level='record = "captures"', learning="questions = false")
    )
    for state, position_count in ("on", 8), ("off", 24):
        harness.publish(
            "blepos/motion", json.dumps({"sensor": "pir", "zone": "Hall", "state": state})
        )
        wait_until(lambda count=position_count: len(harness.get_positions()) > count)
    service.terminate()
    service.wait()
    motion = read_sample(harness.directory / SAMPLE_NAME).motion
    assert [event[1:] for event in motion] == [("pir", "Hall", True), ("pir", "Hall", False)]
    assert read_unlabelled_data([harness.directory / "captures"], SITE).motion == motion
