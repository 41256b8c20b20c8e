"""Home Assistant's discovery and state messages. tests/in_home_assistant uses a real instance."""

import json
import re
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from blepos.core.records import Availability, Position, ZoneChange
from blepos.service.home_assistant.discovery import Discovery
from blepos.service.home_assistant.tag_state import TagState, TagStateTracker
from blepos.service.topics import Topics
from tests.support import DEMO_MODEL, ROOT, wait_until

pytestmark = pytest.mark.long

KEYS_NAME = "Zoë's keys"
# Shards 1, 0, 0.
TAG_IDS = {KEYS_NAME: "c0de00000004", "cat": "c0de00000001", "bag": "c0de00000002"}
KITCHEN_RSSI = {"d6f000e29384d": -82, "d6f000e285e00": -72, "d6f000e29165a": -50}


def write_config(harness, *tags, extra_config="", name="blepos", model=DEMO_MODEL, ids=TAG_IDS):
    lines = [f'model = "{model}"' if model else "", "away_after_s = 2", extra_config]
    lines += ["track_unlisted = true", f'mqtt.url = "{harness.url}"', "readings = {}"]
    lines += [] if "home_assistant" in extra_config else ["home_assistant = {}"]
    lines += [f'tags."{tag}".id = "{ids[tag]}"' for tag in tags]
    (path := harness.directory / f"{name}.toml").write_text("\n".join(lines))
    return path


def start_service(harness, *tags, **options):
    return harness.start_blepos("run", "--config", write_config(harness, *tags, **options))


def get_latest_payloads(harness):
    return {m.topic: m.payload for m in list(harness.messages)}


def get_devices(
    harness, kind="Tag", state_topic_pattern="blepos/(home_assistant|anchor|occupancy)/"
):
    """Return the device configs of `kind` whose state topic matches `state_topic_pattern`, by
    name.
    """
    configs = [
        json.loads(p)
        for t, p in get_latest_payloads(harness).items()
        if p and "/device/blepos_" in t
    ]
    matching_configs = [
        c for c in configs if "device" in c and re.match(state_topic_pattern, c["state_topic"])
    ]
    return {c["device"]["name"]: c for c in matching_configs if c["device"]["model"] == kind}


def get_device_state(harness, name, kind="Tag"):
    topic = get_devices(harness, kind).get(name, {}).get("state_topic")
    return json.loads(get_latest_payloads(harness).get(topic) or "{}")


def get_entities(device):
    return {key: entity for key, entity in device["components"].items() if "unique_id" in entity}


def publish_readings(harness, id, rssi_by_anchor=KITCHEN_RSSI):
    readings = [
        {"tag": id, "anchor": anchor, "rssi": rssi} for anchor, rssi in rssi_by_anchor.items()
    ]
    harness.publish("blepos/reading", json.dumps(readings))


def test_devices_are_announced_republished_and_removed(harness):
    def is_in_kitchen():
        publish_readings(harness, "a passer-by")
        publish_readings(harness, TAG_IDS[KEYS_NAME])
        return get_device_state(harness, KEYS_NAME).get("room") == "kitchen"

    other_prefix = 'home_assistant.prefix = "found"'
    broker, daemon = (
        harness.start_broker(),
        start_service(harness, KEYS_NAME, "cat", extra_config=other_prefix),
    )
    wait_until(lambda: is_in_kitchen() and get_device_state(harness, KEYS_NAME)["x"])
    assert get_device_state(harness, KEYS_NAME)["presence"] == "home"
    assert get_device_state(harness, KEYS_NAME)["x"] > 10
    wait_until(
        lambda: (
            is_in_kitchen()
            and get_device_state(harness, "kitchen", "Room").get("tags") == [KEYS_NAME]
        )
    )
    wait_until(lambda: get_device_state(harness, "Anchor north-east", "Anchor").get("alive"))
    assert get_devices(harness).keys() == {KEYS_NAME, "cat"}
    keys, cat = get_devices(harness)[KEYS_NAME], get_devices(harness)["cat"]
    disabled = {
        key for key, e in get_entities(keys).items() if not e.get("enabled_by_default", True)
    }
    assert disabled == {"x", "y", "probability", "nearest_anchor", "rssi"}
    wait_until(
        lambda: (
            get_device_state(harness, KEYS_NAME)["room"]
            == get_device_state(harness, "cat").get("room")
            == "away"
        )
    )
    away_state = get_device_state(harness, KEYS_NAME)
    assert (away_state["presence"], away_state["x"], away_state["last_room"]) == (
        "not_home",
        None,
        "kitchen",
    )
    assert away_state["last_seen"] == max(
        p["time"] for p in harness.get_positions() if p["tag"] == KEYS_NAME
    )

    def is_state_republished():
        return get_device_state(harness, KEYS_NAME) == away_state and get_device_state(
            harness, "Anchor north-east", "Anchor"
        )

    broker.kill()
    broker.wait(30)
    harness.start_broker()
    wait_until(is_state_republished)
    harness.messages.clear()
    harness.publish("homeassistant/status", "online")
    wait_until(is_state_republished)

    write_config(harness, KEYS_NAME, "bag", extra_config=other_prefix)
    daemon.send_signal(signal.SIGHUP)
    cat_topics = [f"found/device/{cat['device']['identifiers'][0]}/config", cat["state_topic"]]
    wait_until(
        lambda: all(
            get_latest_payloads(harness).get(topic) == b""
            for topic in [*cat_topics, "blepos/zone/cat"]
        )
    )
    wait_until(lambda: "bag" in get_devices(harness))
    retained = harness.fetch_retained_messages()
    assert [topic for topic in retained if "cat" in topic] == []
    assert json.loads(retained[keys["state_topic"]]) == away_state


def test_restart_clears_own_stale_devices_and_keeps_foreign_devices(harness):
    harness.start_broker()
    daemon = start_service(harness, KEYS_NAME, "cat")
    other_daemon = start_service(
        harness, "cat", extra_config='mqtt.prefix = "blepos/shed"', name="shed"
    )
    wait_until(
        lambda: len(get_devices(harness)) == 2 and get_devices(harness, "Room", "blepos/shed/")
    )
    cat = get_devices(harness)["cat"]
    wait_until(lambda: get_devices(harness, "Room"))
    for process in (daemon, other_daemon):
        process.kill()
    wait_until(lambda: get_latest_payloads(harness)["blepos/status"] == b"offline")
    foreign_configs = {
        "homeassistant/device/lamp/config": '{"state_topic": "lamp/state"}',
        "homeassistant/device/blepos_odd/config": '{"state_topic": 5}',
    }
    for topic, payload in {**foreign_configs, cat["state_topic"]: "{}"}.items():
        harness.publish(topic, payload, retain=True)
    (harness.directory / "site.toml").write_text(
        'name = "Home"\nanchors = {a.zone="A", b.zone="B"}'
    )

    start_service(harness, KEYS_NAME, model=None, extra_config='site = "site.toml"')
    wait_until(
        lambda: (
            "cat" not in get_devices(harness)
            and get_latest_payloads(harness)[cat["state_topic"]] == b""
        )
    )
    wait_until(lambda: "x" not in get_entities(get_devices(harness)[KEYS_NAME]))
    wait_until(lambda: get_devices(harness, "Room").keys() == {"A", "B"})
    assert get_devices(harness)[KEYS_NAME]["components"]["x"] == {"platform": "sensor"}
    assert foreign_configs.items() <= harness.fetch_retained_messages().items()
    assert list(get_devices(harness, state_topic_pattern="blepos/shed/")) == ["cat"]
    assert get_devices(harness, "Room", "blepos/shed/")


def test_second_process_on_same_prefix_clears_no_topics(harness):
    harness.start_broker()
    start_service(harness, "cat")
    wait_until(lambda: get_device_state(harness, "cat").get("room") == "away")
    start_service(harness, "bag", name="second", model=ROOT / "tests/formats/zones-1.model")
    wait_until(lambda: get_device_state(harness, "bag").get("room") == "away")
    assert [message.topic for message in harness.messages if not message.payload] == []


def test_worker_adopts_tag_and_last_zone_of_removed_worker(harness):
    def start_worker(name, share, shares, *tags):
        node = f'node = {{name = "{name}", share = {share}, shares = {shares}}}'
        return start_service(harness, *tags, extra_config=node, name=name)

    def get_owned_devices(name):
        return get_devices(harness, state_topic_pattern=f"blepos/node/{name}/")

    harness.start_broker()
    first_worker, second_worker = (
        start_worker("w0", 0, 2, KEYS_NAME, "cat"),
        start_worker("w1", 1, 2, KEYS_NAME),
    )
    wait_until(
        lambda: [*get_owned_devices("w0")] == ["cat"] and [*get_owned_devices("w1")] == [KEYS_NAME]
    )
    old_state_topic = get_owned_devices("w1")[KEYS_NAME]["state_topic"]
    for process in (first_worker, second_worker):
        process.terminate()
        process.wait(30)
    previous_state = {"room": "hall", "last_room": "hall", "last_seen": 1000.0, "battery": 40}
    harness.publish(old_state_topic, json.dumps(previous_state), retain=True)

    start_worker("w0", 0, 1, KEYS_NAME, "cat")
    wait_until(
        lambda: (
            len(get_owned_devices("w0")) == 2
            and get_latest_payloads(harness)[old_state_topic] == b""
        )
    )
    wait_until(lambda: "battery" in get_entities(get_owned_devices("w0")[KEYS_NAME]))
    adopted_state = wait_until(
        lambda: get_latest_payloads(harness).get(get_owned_devices("w0")[KEYS_NAME]["state_topic"])
    )
    assert json.loads(adopted_state)["last_room"] == "hall"


def test_anchor_removed_from_site_is_removed_from_home_assistant(harness):
    def write_site(*ids):
        anchors = "".join(f'anchors.{id}.zone = "{id}"\n' for id in ids)
        (harness.directory / "site.toml").write_text(f'name = "Home"\n{anchors}')

    def get_anchor_names():
        return {name.removeprefix("Anchor ") for name in get_devices(harness, "Anchor")}

    harness.start_broker()
    for id, status in {"hall": "online", "den": "online", "attic": "offline"}.items():
        harness.publish(f"blepos/reading/{id}/status", status, retain=True)
    write_site("hall", "den", "attic")
    daemon = start_service(harness, model=None, extra_config='site = "site.toml"')
    wait_until(lambda: get_anchor_names() == {"hall", "den", "attic"})
    write_site("hall", "den")
    daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: get_anchor_names() == get_devices(harness, "Room").keys() == {"hall", "den"})
    harness.publish("blepos/reading/porch/status", "online")
    assert wait_until(lambda: "porch" in get_anchor_names() and get_anchor_names()) == {
        "hall",
        "den",
        "porch",
    }


@pytest.mark.parametrize("is_running", [True, False])
def test_history_forget_clears_last_room_of_tag_and_owner(harness, is_running):
    def get_state_payloads():
        payloads = get_latest_payloads(harness)
        return [payloads[topic] for topic in payloads if topic.startswith("blepos/home_assistant/")]

    harness.start_broker()
    path = write_config(harness, "cat", extra_config='history = {}\npeople.Ann.tags = ["cat"]')
    daemon = harness.start_blepos("run", "--config", path)
    wait_until(
        lambda: (
            publish_readings(harness, TAG_IDS["cat"])
            or get_device_state(harness, "Ann", "Person").get("room") == "kitchen"
        )
    )
    wait_until(lambda: get_device_state(harness, "Ann", "Person").get("room") == "away")
    assert [b"kitchen" in payload for payload in get_state_payloads()] == [True, True]
    if not is_running:
        daemon.terminate()
        daemon.wait(30)
    assert harness.start_blepos("history", "forget", "--tag", "cat", "--config", path).wait(60) == 0
    wait_until(lambda: not any(b"kitchen" in payload for payload in get_state_payloads()))


def count_state_changes(
    tag, times, get_x=lambda _: None, zone="hall", floor=None, still_since=None
):
    """Apply a position at each of `times`, and return the number of state changes."""
    return sum(
        tag.apply_event(
            Position("t", t, get_x(t), get_x(t) and 0, 1, floor, zone, 4, 1, still_since)
        )
        for t in times
    )


def test_coordinate_updates_are_throttled():
    tag = TagStateTracker("id")
    assert count_state_changes(tag, range(60), lambda t: 1 + t % 2 * 0.4) == 1
    assert count_state_changes(tag, range(60, 120), lambda t: t) == 6
    assert tag.apply_event(ZoneChange("t", "attic"))
    assert count_state_changes(tag, range(120, 180), lambda t: 110, "attic", "upper") == 1
    assert astuple(tag.state)[:8] == ("home", "attic", "upper", 110, 0, None, "attic", 0)
    assert count_state_changes(tag, range(180, 240), zone=None) == 1
    assert astuple(tag.state)[:8] == ("home", "elsewhere", None, None, None, None, "attic", 0)


def test_stationary_tag_has_about_100_daily_updates_and_exact_last_seen():
    tag, day = TagStateTracker("id"), range(1000, 87_400, 10)
    assert count_state_changes(tag, day[:30], still_since=1000) == 1
    assert tag.state.still_since is None
    assert count_state_changes(tag, day[30:], still_since=1000) == 96
    assert tag.state.still_since == 1000
    assert sum(tag.update_measurement("battery", 80 + t % 3, t) for t in day) <= 24
    assert tag.apply_event(Availability("t", False, 90_000, "id"))
    assert (tag.state.room, tag.state.last_seen) == ("hall", day[-1])


def make_tracker_in_bedroom():
    """Return a tracker with a 180 s timeout, whose tag went from the hall to the bedroom."""
    tag = TagStateTracker("id", not_home_after_s=180)
    tag.apply_event(Availability("t", True, 0, "id"))
    count_state_changes(tag, [0])
    count_state_changes(tag, [10, 100], zone="bedroom")
    return tag


def get_visit(tag):
    return tag.state.presence, tag.state.previous_room, tag.state.presumed_room, tag.state.since


def test_short_silence_changes_neither_tracker_nor_presumed_room():
    tag = make_tracker_in_bedroom()
    tag.apply_event(ZoneChange("t", "away", 130, left="bedroom"))
    assert not tag.advance_timeout(149, 279)
    assert (tag.state.room, *get_visit(tag)) == ("away", "home", "hall", "bedroom", 10)
    tag.apply_event(ZoneChange("t", "bedroom", 279, left="away"))
    assert not tag.advance_timeout(1000, 1279)
    assert get_visit(tag) == ("home", "hall", "bedroom", 10)


def test_not_home_timeout_runs_from_last_position_and_pauses_in_outage():
    tag = make_tracker_in_bedroom()
    tag.apply_event(ZoneChange("t", "away", 130, left="bedroom"))
    tag.apply_event(Availability("t", False, 130, "id"))
    assert not tag.advance_timeout(1000, 1130)
    tag.apply_event(Availability("t", True, 1130, "id"))
    assert not tag.advance_timeout(149, 1279)
    assert tag.advance_timeout(1, 1280)
    assert not tag.advance_timeout(1, 1281)
    assert get_visit(tag) == ("not_home", "bedroom", "away", 1280)


def test_restart_keeps_visit_whichever_arrives_first():
    retained_state = make_tracker_in_bedroom().state
    restatement = ZoneChange("t", "bedroom", 500, left="bedroom")
    restored_first, restated_first = TagStateTracker("id"), TagStateTracker("id")
    restored_first.restore_state(retained_state)
    for tag in (restored_first, restated_first):
        tag.apply_event(restatement)
    restated_first.restore_state(retained_state)
    assert get_visit(restored_first) == get_visit(restated_first) == ("home", "hall", "bedroom", 10)


def test_nearest_anchor_ignores_noise_and_expired_readings():
    tag, change_count = TagStateTracker("id"), 0
    for time in range(600):
        tag.signals.add_reading("sofa", -60 + 4 * (-1) ** time, time)
        tag.signals.add_reading("desk", -61 - 4 * (-1) ** time, time)
        change_count += count_state_changes(tag, [time])
    assert (tag.state.nearest_anchor, change_count) == ("sofa", 2)
    tag.signals.add_reading("porch", -90, 700)
    count_state_changes(tag, [700])
    assert (tag.state.nearest_anchor, tag.state.rssi) == ("porch", -90)


def test_retained_last_seen_is_restored_only_if_newer():
    tag = TagStateTracker("id")
    assert tag.restore_state(TagState("home", "den", last_room="den", last_seen=50, volts=3))
    assert tag.restore_state(TagState(last_seen=60))
    assert not tag.restore_state(TagState(last_room="attic", last_seen=40))
    assert tag.state == TagState(last_room="den", last_seen=60, volts=3)
    count_state_changes(tag, [70])
    assert not tag.restore_state(TagState(last_room="attic", last_seen=65))


@given(st.sets(st.tuples(st.text("a/_"), st.sampled_from(["tag", "anchor"]), st.text("aA _-é猫"))))
def test_arbitrary_names_yield_valid_unique_device_ids(names):
    ids = {Discovery("ha", p, Topics(p, [])).build_device_id(kind, name) for p, kind, name in names}
    assert len(ids) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", id) for id in ids)


def test_site_with_floors_adds_floor_entity():
    discovery = Discovery("ha", "blepos", Topics("blepos", []))
    device = json.loads(
        discovery.build_tag_config("keys", TagState(), True, has_coordinates=False).payload
    )
    assert {"floor", "x", "battery"} & get_entities(device).keys() == {"floor"}
