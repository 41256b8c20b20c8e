"""Retained topics stay accurate, and peripheral failures do not stop the service."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import structlog

from blepos.errors import InputError
from blepos.logs import configure_logging
from blepos.service.mqtt.broker import Broker
from blepos.storage.config import MqttConfig
from tests.support import COMMAND, DEMO_MODEL, DEMO_SITE, wait_until

pytestmark = pytest.mark.long

KEYS_TAG_CONFIG = '[tags.keys]\nid = "k"\n'


def start_readings_service(harness, config=KEYS_TAG_CONFIG, **options):
    return harness.start_service("--readings", config=config, serial=False, **options)


def test_zone_events_and_occupancy_are_published_and_state_is_retained_after_stop(harness):
    harness.start_broker()
    daemon = start_readings_service(
        harness, f'{KEYS_TAG_CONFIG}away_after_s = 2\n[tags.dog]\nid = "d"\n'
    )
    harness.publish_until_positioned("k", "d")
    kitchen_topic = "blepos/occupancy/kitchen"
    both_tags = '{"count":2,"tags":["dog","keys"],"people":[],"available":true}'
    wait_until(lambda: both_tags in harness.get_payloads(kitchen_topic))
    wait_until(lambda: len(harness.get_payloads("blepos/event/keys")) == 2)
    enter_event, leave_event = map(json.loads, harness.get_payloads("blepos/event/keys"))
    assert (enter_event["left"], enter_event["entered"]) == (None, "kitchen")
    assert (leave_event["tag"], leave_event["id"], leave_event["left"], leave_event["entered"]) == (
        "keys",
        "k",
        "kitchen",
        "away",
    )
    assert leave_event["seconds"] == pytest.approx(
        leave_event["time"] - enter_event["time"], abs=0.1
    )

    daemon.terminate()
    assert daemon.wait(30) == 0
    retained = harness.fetch_retained_messages()
    assert retained[kitchen_topic] == '{"count":1,"tags":["dog"],"people":[],"available":true}'
    assert (retained["blepos/zone/dog"], retained["blepos/available/dog"]) == ("kitchen", "offline")
    assert not any("/event/" in topic for topic in retained)


def test_service_without_model_marks_retained_zone_unavailable(harness):
    harness.start_broker()
    harness.publish("blepos/zone/keys", "kitchen", retain=True)
    harness.publish("blepos/available/keys", "online", retain=True)
    start_readings_service(harness, model=None)
    wait_until(lambda: harness.get_payloads("blepos/available/keys") == ["online", "offline"])
    assert harness.fetch_retained_messages()["blepos/zone/keys"] == "kitchen"


def test_second_process_clears_no_topics_and_cleared_topics_are_republished(harness):
    harness.start_broker()
    start_readings_service(harness, f"away_after_s = 600\n{KEYS_TAG_CONFIG}")
    harness.publish_until_positioned("k")
    second_daemon = harness.start_blepos(
        "run", "--readings", "--model", DEMO_MODEL, "--mqtt", harness.url
    )
    wait_until(lambda: "have conflicting settings" in harness.read_log())
    second_daemon.terminate()
    wait_until(lambda: harness.get_payloads("blepos/status")[-2:] == ["offline", "online"])
    assert "" not in harness.get_payloads("blepos/zone/keys") + harness.get_payloads(
        "blepos/last/keys"
    )
    harness.publish("blepos/zone/keys", "", retain=True)
    wait_until(lambda: harness.get_payloads("blepos/zone/keys")[-2:] == ["", "kitchen"])


def test_tags_of_vacant_shard_are_unavailable(harness):
    def build_node_arguments(name, extra_config=""):
        (path := harness.directory / f"{name}.toml").write_text(
            f'site = "{DEMO_SITE}"\n{KEYS_TAG_CONFIG}[node]\nname = "{name}"\n{extra_config}'
        )
        return "run", "--config", path, "--mqtt", harness.url

    harness.start_broker()
    harness.start_blepos(*build_node_arguments("gateway"), "--readings")
    worker = harness.start_blepos(
        *build_node_arguments("worker", "share = 0"), "--model", DEMO_MODEL
    )
    harness.publish_until_positioned("k")
    wait_until(lambda: harness.get_payloads("blepos/available/keys")[-1:] == ["online"])
    wait_until(lambda: harness.get_payloads("blepos/zone/keys"))
    worker.send_signal(signal.SIGKILL)
    wait_until(lambda: harness.fetch_retained_messages()["blepos/available/keys"] == "offline")
    assert harness.fetch_retained_messages()["blepos/zone/keys"] == "kitchen"


def test_message_burst_is_received_without_loss(harness):
    harness.start_broker("max_queued_messages 0\n")
    harness.unsubscribe()
    start_readings_service(harness)
    wait_until(lambda: harness.read_log().count("broker connected") == 2)
    line = b'{"tag":"passer-by","anchor":"south-west","rssi":-70}\n'
    command = shutil.which("mosquitto_pub"), "-p", str(harness.port), "-t", "blepos/reading", "-l"
    subprocess.run([*command, "-h", "127.0.0.1"], input=line * 30_000, check=True, timeout=60)
    harness.messages = harness.subscribe("blepos/health")
    wait_until(lambda: harness.wait_for_health()["dropped"].get("unlisted_tag") == 30_000)


def test_messages_dropped_by_acl_are_logged(harness):
    (acl := harness.directory / "acl").write_text(
        "topic readwrite blepos/status\ntopic read blepos/#\n"
    )
    harness.start_broker(f"acl_file {acl}\n")
    start_readings_service(harness)
    wait_until(lambda: "access list denies our topics" in harness.read_log())


def test_log_write_failure_does_not_stop_service(harness):
    harness.start_broker()
    command = [*COMMAND, "run", "--readings", "--model", DEMO_MODEL, "--mqtt", harness.url]
    with (
        Path("/dev/full").open("w") as full_device,
        subprocess.Popen(command, stderr=full_device) as daemon,
    ):
        try:
            harness.publish_until_positioned("c0de00000001")
            assert harness.wait_for_health()["faults"]["a line of the log was lost"]
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_warning_rate_limit_does_not_suppress_errors(capfd):
    configure_logging()
    for number in range(1000):
        structlog.get_logger().warning("an anchor is silent", cause=number)
    structlog.get_logger().error("not reloaded")
    structlog.reset_defaults()
    lines = capfd.readouterr().err.splitlines()
    assert (len(lines), json.loads(lines[-1])["event"]) == (101, "not reloaded")


@pytest.mark.parametrize("password", ["2024#abc", "a/b?c", "p@ss:w[0]rd", "80"])
def test_url_password_is_never_parsed_as_host_or_echoed(password):
    broker = Broker(MqttConfig(f"mqtt://user:{password}@host"))
    assert (broker.name, broker._password) == ("mqtt://host:1883", password)
    with pytest.raises(InputError) as exception_info:
        Broker(MqttConfig(f"mqtt://user:{password}#"))
    assert password not in str(exception_info.value)
