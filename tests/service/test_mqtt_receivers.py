"""The service and CLI with MQTT receivers and no serial port."""

import json
import subprocess

import pytest

from tests.support import DEMO_MODEL, DEMO_SITE, run_blepos, run_replay, wait_until

IRK = "ec0234a357c8ad05341010a60a397d9b"  # the IRK of the simulator's rotating tag
TABLE_BY_FORMAT = {"espresense-v3": "espresense", "theengs": "openmqttgateway", "json": "readings"}


def start_receivers(harness, message_format, *options):
    flags = (
        "--site",
        DEMO_SITE,
        "--mqtt",
        harness.url,
        "--as",
        message_format,
        "--every",
        0.2,
        "--steer",
    )
    return harness.start_blepos("simulate", *flags, *options, stdin=subprocess.PIPE)


def start_service(harness, *flags, config=""):
    (path := harness.directory / "blepos.toml").write_text(config)
    return harness.start_blepos(
        "run", "--config", path, "--model", DEMO_MODEL, "--mqtt", harness.url, *flags
    )


@pytest.mark.parametrize("message_format", ["espresense-v3", "openmqttgateway", "theengs", "json"])
def test_each_receiver_type_yields_positions_and_liveness_from_status(harness, message_format):
    harness.start_broker()
    simulator = start_receivers(harness, message_format, "--tags", 1)
    start_service(
        harness,
        f"--{TABLE_BY_FORMAT.get(message_format, message_format)}",
        config='[tags.keys]\nid = "C0:DE:00:00:00:01"',
    )
    harness.move_tag_and_wait(simulator, "keys")
    wait_until(
        lambda: [anchor["alive"] for anchor in harness.get_anchor_health().values()] == [True] * 4
    )
    simulator.kill()
    wait_until(
        lambda: [anchor["alive"] for anchor in harness.get_anchor_health().values()] == [False] * 4
    )


@pytest.mark.long
def test_rotating_address_resolves_to_one_tag_without_leaking_irk(harness):
    harness.start_broker()
    config = f'track_unlisted = true\n[espresense]\n[tags.phone]\nirk = "{IRK}"'
    daemon = start_service(
        harness,
        "--serial",
        harness.serial_link,
        "--record",
        harness.directory / "kept",
        config=config,
    )
    wait_until(lambda: harness.get_payloads("blepos/status"))
    mqtt_simulator = start_receivers(harness, "espresense", "--tags", 1, "--fault", "rotating")
    wait_until(lambda: len(harness.get_positions()) > 3)
    assert any(IRK in message.topic for message in harness.messages)
    mqtt_simulator.terminate()
    initial_count = len(harness.get_positions())
    harness.start_simulator("--tags", 1, "--fault", "rotating", "--seconds", 5).wait(60)
    assert len(harness.get_positions()) > initial_count + 6
    daemon.terminate()
    daemon.wait(30)

    assert {position["tag"] for position in harness.get_positions()} == {"phone"}
    (capture,) = (harness.directory / "kept").iterdir()
    published_data = [
        m.topic.encode() + m.payload for m in harness.messages if m.topic.startswith("blepos/")
    ]
    assert IRK.encode() not in b"".join(
        [*published_data, capture.read_bytes(), harness.read_log().encode()]
    )
    replayed_positions = run_replay(capture, "--config", harness.directory / "blepos.toml")
    assert replayed_positions[: len(harness.get_positions())] == harness.get_positions()


def test_invalid_messages_are_counted_and_skipped(harness, demo_model):
    harness.start_broker()
    reading = json.dumps({"tag": "a/b#", "anchor": demo_model.anchors[0], "rssi": -60})
    harness.publish("blepos/reading", reading.replace("a/b#", "stored"), retain=True)
    start_service(harness, "--readings", "--espresense")
    wait_until(lambda: harness.read_log().count("broker connected") == 2)
    harness.publish("blepos/reading", b"\xff{")
    harness.publish("blepos/reading", reading + " " * 300_000)
    harness.publish("espresense/devices/keys/hall", '{"distance": 6}')
    harness.publish("blepos/reading", reading)
    assert [position["tag"] for position in wait_until(harness.get_positions)] == ["a/b#"]
    assert harness.get_payloads("blepos/position/a%2Fb%23")
    expected_counts = {
        f"{kind}_message": 1 for kind in ("retained", "malformed", "huge", "foreign")
    }
    wait_until(lambda: harness.wait_for_health()["dropped"] == expected_counts)


@pytest.mark.long
def test_zone_survey_and_training_yield_zones_without_coordinates(harness):
    harness.start_broker()
    simulator = start_receivers(harness, "espresense-v3", "--tags", 1)
    (config := harness.directory / "home.toml").write_text(
        f'[mqtt]\nurl = "{harness.url}"\n[espresense]\n[tags.phone]\nid = "c0de00000001"'
    )
    for zone, position_line in (("study", b"2,2\n"), ("kitchen", b"14,8\n")):
        simulator.stdin.write(position_line)
        simulator.stdin.flush()
        result = run_blepos(
            "survey", "--config", config, "--zone", zone, "--seconds", 3, cwd=harness.directory
        )
        assert f"Saved {zone}" in result.stderr
    result = run_blepos("train", "survey", "--output", "home.model", cwd=harness.directory)
    assert result.returncode == 0, result.stderr
    harness.start_blepos("run", "--config", config, "--model", harness.directory / "home.model")
    wait_until(lambda: harness.get_payloads("blepos/zone/phone")[-1:] == ["kitchen"])
    simulator.stdin.write(b"2,2\n")
    simulator.stdin.flush()
    wait_until(lambda: harness.get_payloads("blepos/zone/phone")[-1:] == ["study"])
    assert {(position["x"], position["y"]) for position in harness.get_positions()} == {
        (None, None)
    }
