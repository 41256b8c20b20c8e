"""Entity states across restarts and removals."""

import re
import signal

from tests.in_home_assistant.conftest import CAT_ADDRESS, KEYS_ADDRESS, KEYS_TAG_NAME, PROXIES, TAGS
from tests.support import DEMO_MODEL


def kill_process(process):
    process.kill()
    process.wait()


def test_entities_survive_restarts_and_stationary_tag_adds_no_rows(home):
    def make_list_count_condition(count):
        return lambda: len(home.get_payloads("blepos/scanners/list")) >= count

    home.set_up_integrations()
    home.write_config(TAGS, "away_after_s = 10")
    home.start_daemon()
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    home.wait_for_states(
        KEYS_TAG_NAME, presence="home", room="Living Room", last_room="Living Room", x=None
    )
    home.wait_for_states("猫", presence="not_home", room="away", last_seen="unknown")
    home.wait_for_states("Living Room", occupancy="on", count="1")
    home.wait_for_states("Kitchen", occupancy="off", count="0")
    for proxy in ("Sofa", "Bedside", "Kitchen proxy"):
        home.wait_for_states(f"Anchor {proxy}", connectivity="on")
    row_count = home.assistant.count_state_rows()
    home.advertise_until(
        make_list_count_condition(len(home.get_payloads("blepos/scanners/list")) + 4)
    )
    assert home.assistant.count_state_rows() == row_count

    home.advertisers.clear()
    home.wait_for_states(KEYS_TAG_NAME, presence="not_home", room="away", last_room="Living Room")
    home.wait_for_states("Living Room", occupancy="off")
    retained_states = {
        key: home.assistant.get_states()[f"{KEYS_TAG_NAME}.{key}"]
        for key in ("last_room", "last_seen")
    }
    assert retained_states["last_seen"].endswith("+00:00")
    kill_process(home.daemon)
    home.wait_for_states(KEYS_TAG_NAME, room="unavailable", **retained_states)
    home.start_daemon()
    home.wait_for_states(KEYS_TAG_NAME, room="away", **retained_states)
    home.set_nearest_proxy(CAT_ADDRESS, "Bedside")
    home.wait_for_states("猫", room="Bedroom")

    kill_process(home.broker)
    home.wait_for_states("猫", room="unavailable")
    home.broker = home.start_broker()
    home.wait_for_states("猫", room="Bedroom")
    home.wait_for_states(KEYS_TAG_NAME, room="away", **retained_states)

    home.restart_assistant()
    home.set_nearest_proxy(CAT_ADDRESS, "Kitchen proxy")
    home.wait_for_states("猫", room="Kitchen")
    home.wait_for_states(KEYS_TAG_NAME, room="away", **retained_states)
    assert home.get_payloads("blepos/zone/猫").count("away") == 0


def test_entities_are_removed_with_their_tag_anchor_or_model(home):
    def wait_for_state_while_reporting(key, pattern):
        def state_matches():
            home.publish_until_positioned("c0de00000001")
            return re.fullmatch(pattern, home.assistant.get_states().get(key) or "")

        home.advertise_until(state_matches)

    home.write_config(TAGS, f'model = "{DEMO_MODEL}"', "readings = {}")
    home.start_daemon()
    wait_for_state_while_reporting(f"{KEYS_TAG_NAME}.room", "kitchen")
    home.wait_for_states(KEYS_TAG_NAME, x="disabled", floor=None)
    home.assistant.enable_entity(f"{KEYS_TAG_NAME}.x")
    home.assistant.set_entry_loaded("broker", False)
    home.assistant.set_entry_loaded("broker", True)
    wait_for_state_while_reporting(f"{KEYS_TAG_NAME}.x", r"1\d\.\d+")
    wait_for_state_while_reporting("Anchor north-east.connectivity", "on")

    (home.blepos_directory / "site.toml").write_text(
        'name = "Home"\nanchors = {a.zone = "A", b.zone = "B"}'
    )
    home.daemon.terminate()
    home.daemon.wait()
    home.write_config({KEYS_TAG_NAME: TAGS[KEYS_TAG_NAME]}, 'site = "site.toml"', "readings = {}")
    home.start_daemon()
    home.wait_for_states("猫", room=None)
    home.wait_for_states(KEYS_TAG_NAME, x=None, y=None)
    home.wait_for_states("kitchen", occupancy=None)
    home.wait_for_states("Anchor north-east", connectivity=None)
    home.wait_for_states("Anchor a", connectivity="off")
    (home.blepos_directory / "site.toml").write_text(
        'name = "Home"\nanchors = {c.zone = "A", b.zone = "B"}'
    )
    home.daemon.send_signal(signal.SIGHUP)
    home.wait_for_states("Anchor a", connectivity=None)


def test_person_has_entities_and_is_counted_in_rooms_and_home_zone(home):
    def wait_for_home_count(count):
        home.advertise_until(lambda: home.assistant.get_state("zone.home") == count)

    home.set_up_integrations()
    person = f'people."Zoë".tags = ["{KEYS_TAG_NAME}"]'
    home.write_config(TAGS, "away_after_s = 8", "not_home_after_s = 16", person)
    home.start_daemon()
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    home.set_nearest_proxy(CAT_ADDRESS, "Bedside")
    home.wait_for_states("Zoë", presence="home", room="Living Room", tag="disabled")
    home.wait_for_states("猫", room="Bedroom")
    home.wait_for_states("Living Room", occupancy="on", count="1")
    home.wait_for_states("Bedroom", occupancy="off", count="0")
    assert home.assistant.get_entity("Bedroom.count")["attributes"]["tags"] == ["猫"]
    assert home.assistant.get_entity("Living Room.count")["attributes"]["people"] == ["Zoë"]
    tracker_id = home.assistant.get_entity("Zoë.presence")["id"]
    home.assistant.set_up_component(
        "person", [{"id": "zoe", "name": "Zoë", "device_trackers": [tracker_id]}]
    )
    wait_for_home_count("1")

    for proxy in PROXIES:
        home.assistant.set_entry_loaded(proxy, False)
    home.wait_for_states("Living Room", occupancy="unavailable", count="unavailable")
    home.wait_for_states("Zoë", room="unavailable", last_room="Living Room")
    for proxy in PROXIES:
        home.assistant.set_entry_loaded(proxy, True)
    home.wait_for_states("Living Room", occupancy="on")
    wait_for_home_count("1")

    del home.advertisers[KEYS_ADDRESS]
    home.wait_for_states("Zoë", room="away", presence="home")
    for device in ("Zoë", KEYS_TAG_NAME):
        home.wait_for_states(device, room="away", presence="not_home")
    wait_for_home_count("0")
    assert home.assistant.get_state("person.zoe") == "not_home"

    home.write_config(TAGS, 'site = "site.toml"')
    home.daemon.send_signal(signal.SIGHUP)
    home.wait_for_states("Zoë", room=None, presence=None)
    home.wait_for_states("Bedroom", occupancy="on", count="1")


def test_room_has_area_and_floor_and_signal_entities_start_disabled(home):
    home.set_up_integrations()
    home.assistant.update_device("Sofa", "Living Room", "Ground Floor", 0)
    (home.blepos_directory / "site.toml").write_text(
        f'name = "Home"\nanchors."{PROXIES["Sofa"][0]}".zone = "living_room"\n'
    )
    home.write_config(TAGS, 'site = "site.toml"')
    home.start_daemon()
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    disabled_states = dict.fromkeys(("probability", "nearest_anchor", "rssi"), "disabled")
    home.wait_for_states(KEYS_TAG_NAME, room="living_room", **disabled_states)
    room = home.assistant.get_entity(f"{KEYS_TAG_NAME}.room")
    assert room["id"] == "sensor.zoe_s_keys_room"
    assert [
        room["attributes"][key] for key in ("area_id", "area_name", "floor_id", "floor_name")
    ] == ["living_room", "Living Room", "ground_floor", "Ground Floor"]

    for key in disabled_states:
        home.assistant.enable_entity(f"{KEYS_TAG_NAME}.{key}")
    home.assistant.set_entry_loaded("broker", False)
    home.assistant.set_entry_loaded("broker", True)
    home.wait_for_states(KEYS_TAG_NAME, nearest_anchor="Sofa", rssi="-55")
    assert 50 < int(home.assistant.get_states()[f"{KEYS_TAG_NAME}.probability"]) <= 100
