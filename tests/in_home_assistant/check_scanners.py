"""From stub proxies, through the integration and the service, to the Room entity."""

import itertools
import json
import re
import signal
import subprocess
import tomllib

import pytest

from blepos.core.identity import derive_irk_id, generate_private_address
from tests.in_home_assistant.conftest import KEYS_ADDRESS, KEYS_TAG_NAME, PROXIES
from tests.support import wait_until

UNLISTED_ADDRESS, UNLISTED_PRIVATE_ADDRESS = "D0:0D:00:00:00:99", "55:44:33:22:11:00"
KEY, OTHER_KEY = (bytes.fromhex(digits * 4) for digits in ("ec0234a3", "0123abcd"))
UUID = "5a1c0e7742b94d0f8c3361aa90d2e4b7"
IBEACON = f"0201061aff4c000215{UUID}00010007c5"
BTHOME_93_PERCENT, EDDYSTONE_2950_MV = "0816d2fc400005015d", "1116aafe20000b86" + "00" * 10
# Apple's manufacturer data. Home Assistant passes type 10 to its callbacks, but not 0C or 16.
APPLE_DATA = {"0c": "0c0400112233", "10": "100400112233", "16": "160400112233"}


def make_apple_advertisement(apple_type):
    return f"02011a09ff4c00{APPLE_DATA[apple_type]}"


def make_private_address(key, number):
    return bytes.fromhex(generate_private_address(key, bytes([0x41, 0, number]))).hex(":").upper()


def get_broker_traffic(home):
    return (
        b"\n".join(m.topic.encode() + m.payload for m in home.messages).lower().replace(b":", b"")
    )


def read_anchor_zones(home):
    site = tomllib.loads((home.blepos_directory / "site.toml").read_text())
    return {a["name"]: (a.get("zone"), a.get("floor")) for a in site["anchors"].values()}


def test_config_flow_accepts_only_valid_unique_prefix(home):
    assert home.assistant.run_config_flow("blepos", {"prefix": "a/#"}) == {"prefix": "bad_prefix"}
    assert home.assistant.run_config_flow("blepos", {"prefix": " house/blepos/ "}) == "create_entry"
    assert (
        home.assistant.run_config_flow("blepos", {"prefix": "house/blepos"}) == "already_configured"
    )
    for payload in (b"\xff", "[]", '{"sender": 1}', "[" * 5000):
        for topic in ("wanted", "addresses"):
            home.publish(f"house/blepos/scanners/{topic}", payload)
    request = {"sender": "me", "ids": ["\0"], "others": False, "has_keys": False}

    def is_served():
        home.publish("house/blepos/scanners/wanted", json.dumps(request))
        return any('"me"' in payload for payload in home.get_payloads("house/blepos/scanners/list"))

    wait_until(is_served)


def test_areas_define_zones_without_survey_and_track_changes(home):
    home.set_up_integrations()
    home.assistant.update_device("Kitchen proxy", "Kitchen", "Downstairs", 0)
    home.assistant.update_device("Sofa", "Living Room", "Downstairs", 0)
    home.assistant.update_device("Bedside", "Bedroom", "Upstairs", 1)
    home.assistant.set_entry_loaded("blepos", False)
    home.assistant.set_entry_loaded("blepos", True)
    home.write_config({KEYS_TAG_NAME: f'id = "{KEYS_ADDRESS}"'})
    home.start_daemon()
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa", BTHOME_93_PERCENT)
    home.set_nearest_proxy(UNLISTED_ADDRESS, "Sofa")
    home.wait_for_states(
        KEYS_TAG_NAME, room="Living Room", floor="Downstairs", presence="home", battery="93.0"
    )
    home.wait_for_states("Anchor Sofa", connectivity="on")
    assert read_anchor_zones(home)["Bedside"] == ("Bedroom", "Upstairs")
    home.set_nearest_proxy(KEYS_ADDRESS, "Bedside")
    home.wait_for_states(KEYS_TAG_NAME, room="Bedroom", floor="Upstairs")

    home.assistant.update_device("Bedside", "Nursery", "Upstairs", 1, name="Cot")
    home.wait_for_states(KEYS_TAG_NAME, room="Nursery")
    home.wait_for_states("Anchor Cot", connectivity="on")
    home.wait_for_states("Bedroom", occupancy=None)
    assert read_anchor_zones(home)["Cot"] == ("Nursery", "Upstairs")
    assert b"d00d00000099" not in get_broker_traffic(home)

    for proxy in PROXIES:
        home.assistant.set_entry_loaded(proxy, False)
    home.wait_for_states(
        KEYS_TAG_NAME, room="unavailable", presence="unavailable", last_room="Nursery"
    )
    home.wait_for_states("Anchor Sofa", connectivity="off")
    for proxy in PROXIES:
        home.assistant.set_entry_loaded(proxy, True)
    home.wait_for_states(KEYS_TAG_NAME, room="Nursery")
    assert "away" not in home.get_payloads("blepos/zone/")


def test_phones_and_beacons_are_tracked_across_address_rotation(home):
    home.set_up_integrations()
    home.set_nearest_proxy(make_private_address(OTHER_KEY, 0), "Sofa")
    home.send_advertisements()
    assert (
        home.assistant.run_config_flow("private_ble_device", {"irk": OTHER_KEY.hex()})
        == "create_entry"
    )
    tags = {
        "phone": f'irk = "{KEY[::-1].hex()}"',
        "watch": f'id = "{derive_irk_id(OTHER_KEY)}"',  # only Home Assistant has its key
        "android": f'id = "iBeacon:{UUID}-1-7"',
        "tablet": 'id = "0A0B0C0D-42B9-4D0F-8C33-61AA90D2E4B7"',  # any major and minor
        "cat": f'id = "{KEYS_ADDRESS}"',
    }
    home.write_config(tags)
    home.start_daemon()
    for number, (proxy, (_, area)) in enumerate(PROXIES.items()):
        home.advertisers.clear()
        home.set_nearest_proxy(make_private_address(KEY, number), proxy)
        home.set_nearest_proxy(make_private_address(OTHER_KEY, number), proxy)
        home.set_nearest_proxy(f"6{number}:00:00:00:00:0{number}", proxy, IBEACON)
        other_beacon = IBEACON.replace(UUID[:8], "0a0b0c0d")
        home.set_nearest_proxy(f"7{number}:00:00:00:00:0{number}", proxy, other_beacon)
        home.set_nearest_proxy(KEYS_ADDRESS, proxy, EDDYSTONE_2950_MV)
        home.set_nearest_proxy(UNLISTED_PRIVATE_ADDRESS, proxy)
        for tag in tags:
            home.wait_for_states(tag, room=area)
    home.wait_for_states("cat", volts="2.95", battery=None)
    home.wait_for_states("Bedroom", occupancy="on", count="5")
    assert home.assistant.get_entity("Bedroom.count")["attributes"]["tags"] == sorted(tags)
    traffic = get_broker_traffic(home)
    assert b"554433221100" not in traffic
    assert not any(k.hex()[:6].encode() in traffic for k in (KEY, KEY[::-1], OTHER_KEY))

    del tags["phone"]
    home.write_config(tags, 'site = "site.toml"')
    home.daemon.send_signal(signal.SIGHUP)
    home.wait_for_states("phone", room=None)
    home.advertise_until(
        lambda: make_private_address(KEY, 2) not in collect_forwarded_addresses(home)
    )


def test_iphone_is_tracked_from_packets_that_reach_no_callback(home):
    home.set_up_integrations()
    home.write_config({"phone": f'irk = "{KEY.hex()}"'})
    home.start_daemon()
    for number, (proxy, apple_type) in enumerate(zip(PROXIES, ("0c", "16", "0c"), strict=True)):
        advertisement = make_apple_advertisement(apple_type)
        home.advertisers.clear()
        home.set_nearest_proxy(make_private_address(KEY, number), proxy, advertisement)
        home.set_nearest_proxy(UNLISTED_PRIVATE_ADDRESS, proxy, advertisement)
        home.wait_for_states("phone", room=PROXIES[proxy][1])
    assert b"554433221100" not in get_broker_traffic(home)

    diagnostics = home.assistant.get_diagnostics()
    assert diagnostics["forwarding"]["packet_counts"].keys() == {"poll"}
    assert [scanner["alive"] for scanner in diagnostics["scanners"]] == [True] * 3
    assert not re.search(r"(?i)[0-9a-f]{2}:[0-9a-f]{2}|[0-9a-f]{8}|sofa|kitchen", str(diagnostics))


@pytest.mark.parametrize("is_local", [False, True], ids=["proxy", "local adapter"])
def test_each_apple_packet_is_forwarded_once(home, is_local):
    def get_forwarded_rssi():
        devices = map(json.loads, home.get_payloads("blepos/scanners/device"))
        return [rssi for device in devices for _, rssi in device["levels"]]

    def send_request():
        request = {"sender": "me", "ids": ["c0de00000001"], "others": False, "has_keys": False}
        home.publish("blepos/scanners/wanted", json.dumps(request))

    home.set_up_integrations()
    home.assistant.add_local_adapter("AA:00:00:00:00:09")
    wait_until(
        lambda: send_request() or '"me"' in "".join(home.get_payloads("blepos/scanners/list"))
    )
    home.advertise_for(1)  # the first poll of a local adapter only records its state
    expected_rssi = list(range(-90, -72))
    for rssi, apple_type in zip(expected_rssi, itertools.cycle(APPLE_DATA)):
        send_request()
        if is_local:
            home.assistant.inject_adapter_packet(KEYS_ADDRESS, rssi, APPLE_DATA[apple_type])
        else:
            advertisement = make_apple_advertisement(apple_type)
            home.assistant.inject_packets([("Sofa", KEYS_ADDRESS, rssi, advertisement)])
        wait_until(lambda rssi=rssi: rssi in get_forwarded_rssi())
        home.advertise_for(0.3)  # a poll must also see the packets that a callback delivered
    assert get_forwarded_rssi() == expected_rssi


def collect_forwarded_addresses(home):
    """Return the addresses in the next 50 device messages."""
    home.messages.clear()
    home.advertise_until(lambda: len(home.get_payloads("blepos/scanners/device")) >= 50)
    return {
        json.loads(payload)["address"] for payload in home.get_payloads("blepos/scanners/device")
    }


def test_unlisted_devices_are_forwarded_only_during_tag_discovery(home):
    home.set_up_integrations()
    home.assistant.update_device("Sofa", "Living Room")
    home.write_config({KEYS_TAG_NAME: f'id = "{KEYS_ADDRESS}"'})
    home.set_nearest_proxy(KEYS_ADDRESS, "Sofa")
    home.set_nearest_proxy(UNLISTED_ADDRESS, "Bedside")
    home.start_daemon()
    home.wait_for_states(KEYS_TAG_NAME, room="Living Room")
    assert b"d00d00000099" not in get_broker_traffic(home)

    arguments = "--config", home.blepos_directory / "blepos.toml", "--seconds", 8
    doctor = home.start_blepos("doctor", *arguments, stdout=subprocess.PIPE, text=True)
    home.advertise_until(lambda: doctor.poll() is not None)
    assert "d00d00000099" in doctor.stdout.read().replace(":", "").lower()
    home.advertise_until(lambda: collect_forwarded_addresses(home) == {KEYS_ADDRESS})


def test_undetected_proxy_outage_does_not_mark_tag_away(home):
    home.set_up_integrations()
    home.write_config({KEYS_TAG_NAME: f'id = "{KEYS_ADDRESS}"'})
    home.start_daemon()
    for number in range(1, 6):
        home.set_nearest_proxy(KEYS_ADDRESS[:-1] + str(number), "Sofa")
    home.wait_for_states(KEYS_TAG_NAME, room="Living Room")
    home.advertisers.clear()
    home.wait_for_states(KEYS_TAG_NAME, room="unavailable")
    assert "away" not in home.get_payloads("blepos/zone/")
    home.set_nearest_proxy(KEYS_ADDRESS, "Bedside")
    home.wait_for_states(KEYS_TAG_NAME, room="Bedroom")
