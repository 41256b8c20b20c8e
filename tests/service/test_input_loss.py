"""Loss of input makes tags unavailable, not away. A 3 s away timeout keeps these tests short."""

import json
import subprocess
import time

from tests.support import DEMO_MODEL, DEMO_SITE, wait_until

KEYS_TAG_CONFIG = '[tags.keys]\nid = "c0de00000001"\naway_after_s = 3\n'


def wait_for_availability(harness, availability):
    wait_until(lambda: harness.get_payloads("blepos/available/keys")[-1:] == [availability])


def assert_zone_is_held(harness, health_topic="blepos/health"):
    """Assert that the tag is unavailable, and not away once the service is past the away
    timeout.
    """
    start_time = time.time()
    wait_for_availability(harness, "offline")
    wait_until(
        lambda: any(
            json.loads(p)["time"] > start_time + 4 for p in harness.get_payloads(health_topic)
        )
    )
    assert harness.fetch_retained_messages()["blepos/zone/keys"] != "away"


def start_espresense_nodes(harness):
    flags = "--site", DEMO_SITE, "--mqtt", harness.url, "--as", "espresense", "--every", 0.2
    return harness.start_blepos("simulate", *flags, "--tags", 1, stdin=subprocess.DEVNULL)


def test_unplugged_rig_holds_zone_until_reconnected(harness):
    harness.start_broker()
    simulator = harness.start_simulator("--tags", 1)
    harness.start_service(config=KEYS_TAG_CONFIG)
    wait_until(harness.get_positions)
    simulator.terminate()
    assert_zone_is_held(harness)
    harness.start_simulator("--tags", 0)
    wait_for_availability(harness, "online")
    wait_until(lambda: harness.get_payloads("blepos/zone/keys")[-1] == "away")


def test_zone_is_held_while_all_receivers_are_offline(harness):
    harness.start_broker()
    simulator = start_espresense_nodes(harness)
    harness.start_service("--espresense", config=KEYS_TAG_CONFIG, serial=False)
    wait_until(harness.get_positions)
    simulator.kill()
    assert_zone_is_held(harness)
    start_espresense_nodes(harness)
    wait_for_availability(harness, "online")


def test_broker_outage_does_not_mark_tag_away(harness):
    broker = harness.start_broker()
    simulator = start_espresense_nodes(harness)
    harness.start_service("--espresense", config=KEYS_TAG_CONFIG, serial=False)
    # A node whose status has not arrived yet would count as possibly working after the outage.
    wait_until(lambda: sum(position["anchors"] == 4 for position in harness.get_positions()) > 3)
    broker.kill()  # first, so that no node's last will is published
    broker.wait()
    simulator.kill()
    stop_s = time.monotonic()
    wait_until(lambda: time.monotonic() > stop_s + 5)  # the duration of the outage
    harness.start_broker()
    wait_for_availability(harness, "offline")
    assert "away" not in wait_until(lambda: harness.get_payloads("blepos/zone/keys"))


def test_zone_is_held_after_gateway_is_killed(harness):
    def start_node(name, node_config, *flags):
        (path := harness.directory / f"{name}.toml").write_text(
            f'{KEYS_TAG_CONFIG}[node]\nname = "{name}"\n{node_config}'
        )
        return harness.start_blepos("run", "--config", path, "--mqtt", harness.url, *flags)

    harness.start_broker()
    harness.start_simulator("--tags", 1)
    gateway = start_node("gateway", "", "--serial", harness.serial_link)
    start_node("worker", "share = 0", "--model", DEMO_MODEL)
    wait_until(harness.get_positions)
    gateway.kill()
    assert_zone_is_held(harness, "blepos/node/worker/health")
