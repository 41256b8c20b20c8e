"""Rig operations requested over MQTT and through the original logger's UDP protocol."""

import json
import math
import shutil
import socket

import pytest
from paho.mqtt import publish

from blepos.cli.components import create_daemon
from blepos.errors import InputError
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.service.rig import anchor_settings, udp_logger
from blepos.sim.rig import simulate_site
from blepos.storage.config import Config, LoggerConfig, MqttConfig, TagConfig
from blepos.storage.config import Serial as SerialReceiver
from firmware_protocol import Command, Heartbeat, Mode, Report
from firmware_protocol.commands import FILTER_ON, filter_address
from firmware_protocol.logger import DEBUG, SUBSCRIBE, decode_datagram
from tests.service.rig_harness import RigHarness
from tests.support import DEMO_MODEL, filter_positions, run_blepos, wait_until

SECOND_TAG_ADDRESS = 0x1_C0DE_0000_0002


@pytest.fixture
def rig_harness(tmp_path):
    with RigHarness(tmp_path / "rig") as rig_harness:
        yield rig_harness


def publish_requests(harness, operation, *payloads, retain=False):
    messages = [(f"blepos/request/{operation}", payload, 1, retain) for payload in payloads]
    publish.multiple(messages, "127.0.0.1", harness.port)


def send_request(harness, operation, payload):
    harness.messages.clear()
    publish_requests(harness, operation, payload)
    return json.loads(wait_until(lambda: harness.get_payloads(f"blepos/response/{operation}"))[0])


def test_valid_requests_are_executed_and_get_responses(
    rig_harness, harness, demo_model, monkeypatch
):
    monkeypatch.setattr(anchor_settings, "SEARCH_TIMEOUT_S", 0.2)
    harness.start_broker()
    rig_harness.start_simulator(simulate_site(demo_model.site, 2))
    model = shutil.copy(DEMO_MODEL, harness.directory)
    tags = {"keys": TagConfig("1c0de00000002")}
    daemon = rig_harness.start_service(
        mqtt=MqttConfig(harness.url, requests=True), model=model, tags=tags
    )
    wait_until(lambda: daemon.mqtt.connection.connected)

    port = {"port": str(rig_harness.serial_link), "kept": True, "filter": "c0de00000002"}
    response = send_request(harness, "filter", '{"id": "a", "tag": "keys"}')
    assert response == {"ok": True, "id": "a", "ports": [port]}
    assert rig_harness.get_filter_addresses() == {SECOND_TAG_ADDRESS}

    assert send_request(harness, "reload", "") == {"ok": True}
    (harness.directory / DEMO_MODEL.name).write_bytes(b"")
    response = send_request(harness, "reload", '{"id": 7}')
    assert (response["ok"], response["id"]) == (False, 7)
    assert "demo.model" in response["error"]

    assert "was not heard" in send_request(harness, "filter", '{"tag": "aabbccddeeff"}')["error"]
    wait_until(lambda: rig_harness.get_command_names()[-4:-1] == ["BFD", "BFA", "BFE"])
    assert rig_harness.get_filter_addresses() == {SECOND_TAG_ADDRESS}


def test_invalid_requests_are_counted_and_not_executed(rig_harness, harness, demo_model):
    harness.start_broker()
    publish_requests(harness, "mode", '{"mode": "self"}', retain=True)
    rig_harness.start_simulator(simulate_site(demo_model.site, 1))
    dropped = rig_harness.start_service(mqtt=MqttConfig(harness.url, requests=True)).dropped
    wait_until(lambda: dropped["retained_request"])
    for operation, payload, cause in [
        ("mode", '{"id": 1, "mode": "selfish"}', "selfish"),
        ("mode", '{"id": 1, "mode": "self", "port": "elsewhere"}', "no such serial port"),
        ("sync", '{"id": 1, "prot": "x"}', "prot"),
        ("snyc", '{"id": 1}', "did you mean 'sync'"),
        ("filter", b'{"tag": "\xff"}', "invalid request"),
        ("filter", "[" * 1000, "invalid request"),
    ]:
        response = send_request(harness, operation, payload)
        assert cause in response["error"]
        assert response.get("id") == (1 if "id" in str(payload) else None)
    publish_requests(harness, "mode", json.dumps({"mode": "self", "id": "x" * 2000}))
    publish_requests(harness, "mode", *["?"] * 30)
    wait_until(lambda: dropped["malformed_request"] + dropped["frequent_request"] == 36)
    assert dropped["huge_request"] == 1
    assert dropped["frequent_request"] >= 20
    assert "BSP" not in rig_harness.get_command_names()


def test_self_mode_set_via_service_yields_positions_and_is_restored_after_reboot(
    rig_harness, demo_model
):
    simulator = simulate_site(demo_model.site, 1)
    simulator.hold(simulator.tags[0], 4, 3)
    rig_harness.start_simulator(simulator)
    events = []
    (listener := Component()).handle_events = events.extend
    rig_harness.start_service(model=str(DEMO_MODEL)).components.add_components([listener])
    result = run_blepos("anchors", "mode", "self", "--serial", rig_harness.serial_link)
    assert result.returncode == 0
    assert "keeps them so" in result.stdout
    (eui,) = simulator.tags

    def is_positioned():
        x, y, _ = simulator.truth(eui, simulator.now_s)
        latest_positions = [event for event in filter_positions(events)[-1:] if event.tag == eui]
        return any(
            position.anchors == 4 and math.dist((position.x, position.y), (x, y)) < 2
            for position in latest_positions
        )

    wait_until(is_positioned)

    rig_harness.broadcasts.clear()
    rig_harness.anchors[0].reboot(simulator.now_s - 2)
    wait_until(lambda: "BTR" in rig_harness.get_command_names())
    assert rig_harness.get_command_names() == ["BSP", "BFD", "BTR"]
    assert {anchor.mode for anchor in rig_harness.anchors} == {Mode.SELF}
    assert rig_harness.are_clocks_synchronised()


def test_udp_logger_can_subscribe_and_send_commands(rig_harness, demo_model, monkeypatch):
    def subscribe_and_receive():
        logger.sendto(SUBSCRIBE.encode(), address)
        try:
            return decode_datagram(logger.recv(99))
        except TimeoutError:
            return None

    monkeypatch.setattr(udp_logger, "MAX_SUBSCRIBERS", 1)
    rig_harness.start_simulator(simulator := simulate_site(demo_model.site, 2))
    address = "127.0.0.1", reserve_port()
    daemon = rig_harness.start_service(logger=LoggerConfig("{}:{}".format(*address)))
    with (
        socket.socket(type=socket.SOCK_DGRAM) as logger,
        socket.socket(type=logger.type) as other_client,
    ):
        logger.settimeout(0.2)
        report = wait_until(subscribe_and_receive)
        assert isinstance(report, Report)
        assert report.sender in simulator.anchors
        valid_datagram = filter_address(7).encode()
        for datagram in (
            b"",
            valid_datagram[:-1],
            valid_datagram * 9,
            Command("XYZ").encode(),
            DEBUG.encode(),
        ):
            other_client.sendto(datagram, address)
        for command in (SUBSCRIBE, filter_address(7), FILTER_ON):
            other_client.sendto(command.encode(), address)
        wait_until(lambda: rig_harness.get_filter_addresses() == {7})
        assert (daemon.dropped["bad_datagram"], daemon.dropped["too_many_subscribers"]) == (4, 1)

        rig_harness.broadcasts.clear()
        rig_harness.anchors[0].filter_on = False
        logger.settimeout(30)
        while not isinstance(decode_datagram(logger.recv(99)), Heartbeat):
            pass
        wait_until(lambda: "BTR" in rig_harness.get_command_names())
        assert "BFD" not in rig_harness.get_command_names()
        assert rig_harness.get_filter_addresses() == {7}


@pytest.mark.parametrize("listen", [":50000", "127.0.0.1", "127.0.0.1:x", "239.255.0.200:5", "[:"])
def test_invalid_logger_listen_address_is_rejected(listen):
    with pytest.raises(InputError, match=r"logger\.listen"):
        create_daemon(
            Installation(
                lambda: Config(serial=[SerialReceiver("absent")], logger=LoggerConfig(listen))
            )
        )
