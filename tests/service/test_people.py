"""Tests of people, occupancy and the state across a restart, through a real broker."""

import json
import signal

import pytest

from blepos.receivers.forwarded import get_shard_index
from tests.service.conftest import KITCHEN_RSSI
from tests.support import DEMO_MODEL, run_replay, wait_until

TAGS_CONFIG = 'away_after_s = 3\ntags.watch.id = "w"\ntags.phone.id = "p"\ntags.dog.id = "d"\n'
CONFIG = TAGS_CONFIG + 'people.Ann.tags = ["phone", "watch"]\n'


def start_service(harness, config=CONFIG):
    return harness.start_service("--readings", config=config, serial=False)


def get_latest(harness, topic):
    payloads = [m.payload for m in list(harness.messages) if m.topic == f"blepos/{topic}"]
    return json.loads(payloads[-1] or "{}") if payloads else {}


def publish_readings(harness, tag, rssi_by_anchor):
    readings = [{"tag": tag, "anchor": a, "rssi": dbm} for a, dbm in rssi_by_anchor.items()]
    harness.publish("blepos/reading", json.dumps(readings))


@pytest.mark.long
def test_person_leaves_with_the_watch_while_phone_and_dog_stay(harness):
    def is_away():
        harness.publish_until_positioned("p", "d")
        return get_latest(harness, "person/Ann").get("zone") == "away"

    harness.start_broker()
    start_service(harness)
    harness.publish_until_positioned("p", "d", "w")
    wait_until(lambda: get_latest(harness, "occupancy/kitchen").get("count") == 3)
    assert get_latest(harness, "occupancy/kitchen")["people"] == ["Ann"]
    wait_until(is_away)
    assert get_latest(harness, "person/Ann")["tag"] == "watch"
    wait_until(lambda: get_latest(harness, "occupancy/kitchen")["people"] == [])
    assert get_latest(harness, "occupancy/kitchen")["tags"] == ["dog", "phone"]


@pytest.mark.long
def test_restart_causes_no_event_except_for_a_tag_that_left(harness):
    def get_transitions(tag):
        events = map(json.loads, harness.get_payloads(f"blepos/event/{tag}"))
        return [(event["left"], event["entered"]) for event in events]

    def has_dog_left():
        publish_readings(harness, "w", KITCHEN_RSSI)
        return len(get_transitions("dog")) == 2

    harness.start_broker()
    daemon = start_service(harness)
    harness.publish_until_positioned("w", "d")
    before = wait_until(lambda: get_latest(harness, "person/Ann"))
    daemon.terminate()
    assert daemon.wait(30) == 0
    assert (harness.directory / "tag-state.json").stat().st_mode & 0o777 == 0o600
    harness.start_service(
        "--readings", "--record", harness.directory / "captures", config=CONFIG, serial=False
    )
    position_count = len(harness.get_positions())
    wait_until(has_dog_left)
    live_positions = harness.get_positions()[position_count:]
    replayed_positions = run_replay(
        harness.directory / "captures", "--config", harness.directory / "blepos.toml"
    )
    assert replayed_positions[: len(live_positions)] == live_positions != []
    assert get_transitions("dog") == [(None, "kitchen"), ("kitchen", "away")]
    assert get_transitions("watch") == [(None, "kitchen")]
    states = list(map(json.loads, harness.get_payloads("blepos/person/Ann")))
    assert {(state["zone"], state["since"]) for state in states} == {("kitchen", before["since"])}
    people = [json.loads(p)["people"] for p in harness.get_payloads("blepos/occupancy/kitchen")]
    assert [] not in people[people.index(["Ann"]) :]


@pytest.mark.long
def test_occupancy_is_unavailable_while_every_receiver_is_offline(harness):
    def set_status(status):
        for anchor in KITCHEN_RSSI:
            harness.publish(f"blepos/reading/{anchor}/status", status, retain=True)

    def get_availability():
        return {get_latest(harness, f"occupancy/{z}").get("available") for z in ("kitchen", "hall")}

    harness.start_broker()
    set_status("online")
    start_service(harness, CONFIG.replace("= 3", "= 60"))
    harness.publish_until_positioned("w")
    set_status("offline")
    wait_until(lambda: get_availability() == {False})
    wait_until(lambda: get_latest(harness, "person/Ann")["available"] is False)
    assert get_latest(harness, "occupancy/kitchen")["people"] == ["Ann"]
    set_status("online")
    wait_until(lambda: get_availability() == {True})


@pytest.mark.long
def test_reload_adds_and_removes_a_person(harness):
    def reload_config(config):
        (harness.directory / "blepos.toml").write_text(config)
        daemon.send_signal(signal.SIGHUP)

    harness.start_broker()
    harness.publish("blepos/person/Removed", '{"zone": "kitchen"}', retain=True)
    daemon = start_service(harness, TAGS_CONFIG)
    wait_until(lambda: harness.get_payloads("blepos/zone/phone") == ["away"])
    reload_config(CONFIG)
    wait_until(lambda: get_latest(harness, "person/Ann").get("zone") == "away")
    reload_config(TAGS_CONFIG)
    wait_until(lambda: not get_latest(harness, "person/Ann"))
    assert not [topic for topic in harness.fetch_retained_messages() if "/person/" in topic]


@pytest.mark.long
def test_first_worker_locates_people_by_the_tags_of_other_workers(harness):
    tag = next(tag for tag in "abcde" if get_shard_index(tag, 2) == 1)
    config = f'tags.watch.id = "{tag}"\npeople.Ann.tags = ["watch"]\n'
    harness.start_broker()
    for index in range(2):
        (path := harness.directory / f"worker{index}.toml").write_text(
            f'{config}node = {{name = "n{index}", share = {index}, shares = 2}}\n'
            + "readings = {}\n" * (index == 0)
        )
        harness.start_blepos("run", "--config", path, "--model", DEMO_MODEL, "--mqtt", harness.url)

    def is_located():
        publish_readings(harness, tag, KITCHEN_RSSI)
        return get_latest(harness, "occupancy/kitchen").get("people") == ["Ann"]

    wait_until(is_located)
    assert get_latest(harness, "person/Ann")["tag"] == "watch"
