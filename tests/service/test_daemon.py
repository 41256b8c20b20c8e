"""`blepos run` with a pseudo-terminal as input and a real broker as output."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import trustme

from blepos.service.mqtt.embedded_broker import reserve_port
from tests.support import DEMO_MODEL, ROOT, run_blepos, run_replay, wait_until

KEYS_TAG_CONFIG = '[tags.keys]\nid = "C0:DE:00:00:00:01"\n'


def test_replay_of_recorded_run_yields_identical_positions(harness):
    harness.start_broker()
    daemon = harness.start_service("--record", harness.directory / "captures")
    wait_until(lambda: harness.get_payloads("blepos/status"))
    simulator = harness.start_simulator(
        "--seconds", 5, "--fault", "late", "loss", "noise", "cut", "split"
    )
    assert simulator.wait(60) == 0
    (capture,) = (harness.directory / "captures").iterdir()
    replayed_positions = run_replay(capture)
    wait_until(lambda: len(harness.get_positions()) >= len(replayed_positions))
    assert len(replayed_positions) > 15
    assert harness.get_positions() == replayed_positions
    assert abs(replayed_positions[-1]["time"] - time.time()) < 120
    daemon.terminate()
    assert daemon.wait(30) == 0
    wait_until(lambda: harness.get_payloads("blepos/status") == ["online", "offline"])


def test_zone_and_last_are_retained_for_listed_tags_only(harness):
    harness.start_broker()
    config = f'track_unlisted = true\naway_after_s = 2\n{KEYS_TAG_CONFIG}[tags.lost]\nid = "x"'
    harness.start_service("--readings", config=config, serial=False)
    harness.publish_until_positioned("c0de00000001", "c0de00000002")
    wait_until(lambda: harness.get_payloads("blepos/zone/keys")[-1:] == ["away"])
    latest_position = harness.get_payloads("blepos/position/keys")[-1]
    wait_until(lambda: harness.get_payloads("blepos/last/keys")[-1] == latest_position)
    wait_until(lambda: harness.get_payloads("blepos/zone/lost") == ["away"])
    retained = {
        topic.removeprefix("blepos/")
        for topic in harness.fetch_retained_messages()
        if "anchor" not in topic
    }
    assert {topic for topic in retained if not topic.startswith("occupancy/")} == {
        *("status", "health", "zone/keys", "zone/lost", "last/keys"),
        *("available/keys", "available/lost"),
    }


def test_service_without_model_publishes_health_and_warns_of_uart_load(harness):
    harness.start_broker()
    harness.start_simulator("--fault", "passers-by", "noise")
    harness.start_service(model=None)
    wait_until(lambda: "UART is nearly full" in harness.read_log())
    health = harness.wait_for_health()
    assert health["model"] is None
    assert health["serial"][0]["connected"]
    assert health["dropped"]["noise_bytes"] > 0
    assert harness.get_positions() == []


def test_tls_connection_requires_trusted_certificate_and_valid_password(harness):
    authority, port, directory = trustme.CA(), reserve_port(), harness.directory
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        directory / "own.pem"
    )
    (directory / "users").write_text("blepos:secret\n")
    if shutil.which("mosquitto_passwd"):
        subprocess.run(["mosquitto_passwd", "-U", directory / "users"], check=True)
    harness.start_broker(
        f"listener {port} 127.0.0.1\ncertfile {directory}/own.pem\nkeyfile {directory}/own.pem\n"
        f"password_file {directory}/users\n"
    )
    mqtt_config = (
        f'[mqtt]\nurl = "mqtts://127.0.0.1:{port}"\nusername = "blepos"\npassword_file = "word"\n'
    )

    (directory / "word").write_text("mistaken\n")
    harness.start_service(config=mqtt_config)
    wait_until(lambda: "not trusted" in harness.read_log())
    harness.start_service(config=mqtt_config + 'ca_file = "ca.pem"')
    wait_until(lambda: "refused the login" in harness.read_log())
    assert harness.get_payloads("blepos/status") == []
    (directory / "word").write_text("secret\n")
    harness.start_service(config=mqtt_config + 'ca_file = "ca.pem"')
    wait_until(lambda: harness.get_payloads("blepos/status") == ["online"])
    assert not re.search("secret|mistaken", harness.read_log())


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_accepts_ca_without_key_usage_and_still_verifies_certificate(harness):
    """The certificates are made as `man mosquitto-tls` describes."""
    directory, port = harness.directory, reserve_port()
    new_ca = "req -new -x509 -days 2 -extensions v3_ca -nodes -subj /CN=ca"
    for arguments in (
        f"{new_ca} -keyout ca.key -out ca.crt",
        f"{new_ca} -keyout other.key -out other.crt",
        "req -new -nodes -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt -days 2",
    ):
        command = ["openssl", *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    harness.start_broker(
        f"listener {port} 127.0.0.1\nallow_anonymous true\n"
        f"certfile {directory}/server.crt\nkeyfile {directory}/server.key\n"
    )
    config = '[mqtt]\nurl = "mqtts://{}:{}"\nca_file = "{}"'
    harness.start_service(config=config.format("localhost", port, "other.crt"))
    wait_until(lambda: f"is signed by {directory}/other.crt" in harness.read_log())
    harness.start_service(config=config.format("127.0.0.1", port, "ca.crt"))
    wait_until(lambda: "IP address mismatch" in harness.read_log())
    assert harness.get_payloads("blepos/status") == []
    harness.start_service(config=config.format("localhost", port, "ca.crt"))
    wait_until(lambda: harness.get_payloads("blepos/status") == ["online"])


def test_record_output_is_replayable(harness):
    harness.start_simulator("--tags", 2)
    result = run_blepos(
        "record",
        "--serial",
        harness.serial_link,
        "--output",
        harness.directory / "c",
        "--seconds",
        2,
    )
    assert result.returncode == 0
    assert "from 4 anchors" in result.stderr
    assert {p["tag"] for p in run_replay(harness.directory / "c")} == {
        "c0de00000001",
        "c0de00000002",
    }


def test_replay_to_broker_uses_separate_topic_prefix(harness, demo_model):
    harness.start_broker()
    rows = (f"{t},a/#,{anchor},-65\n" for t in range(3) for anchor in demo_model.anchors)
    (path := harness.directory / "table.csv").write_text("time,tag,anchor,rssi\n" + "".join(rows))
    assert run_replay(path, "--mqtt", harness.url, "--speed", 10) == []
    wait_until(lambda: harness.get_payloads("blepos-replay/status") == ["online", "offline"])
    assert harness.get_positions("blepos-replay") == run_replay(path)
    topic_levels = {tuple(message.topic.split("/")) for message in harness.messages}
    assert {level[0] for level in topic_levels} == {"blepos-replay"}
    assert ("blepos-replay", "position", "a%2F%23") in topic_levels

    result = run_blepos(
        "replay", path, "--model", DEMO_MODEL, "--mqtt", harness.url, "--prefix", "x", "--speed", 0
    )
    assert result.returncode == 0
    new_subscriber_messages = harness.subscribe()
    assert {message.topic for message in wait_until(lambda: new_subscriber_messages)} == {
        "x/status"
    }


def test_readme_subscriber_example_prints_positions(harness):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) <= 20  # it logs in, and handles replays and models of zones
    harness.start_broker()
    harness.start_simulator("--tags", 1)
    harness.start_service(config=KEYS_TAG_CONFIG)
    script = code.replace("1883", str(harness.port))
    subscriber = harness.start_process(
        sys.executable, "-u", "-c", script, stdout=subprocess.PIPE, text=True
    )
    wait_until(harness.get_positions)
    assert re.match(r"keys is in .+ at \(\d", subscriber.stdout.readline())


def test_demo_prints_positions_of_all_tags(tmp_path):
    result = run_blepos("demo", "--seconds", 4, cwd=tmp_path)
    assert result.returncode == 0
    assert "Traceback" not in result.stderr
    tags = {json.loads(line)["tag"] for line in result.stdout.splitlines()}
    assert tags == {"keys", "trolley", "badge", "laptop"}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_demo_exits_0_on_signal_with_external_client_connected(harness, signal_number):
    demo = harness.start_blepos("demo", "--web", "127.0.0.1:0", stdout=subprocess.PIPE)
    assert demo.stdout.readline()
    port = int(re.search(r"-p (\d+)", harness.read_log())[1])
    with socket.create_connection(("127.0.0.1", port)):
        demo.send_signal(signal_number)
        demo.communicate(timeout=60)
    assert demo.returncode == 0


def test_sigterm_before_connack_exits_0(harness):
    with socket.create_server(("127.0.0.1", harness.port)) as slow_broker:
        daemon = harness.start_service()
        connection, _ = slow_broker.accept()
        with connection:
            connection.recv(999)
            daemon.terminate()
            connection.sendall(b"\x20\x02\x00\x00")  # CONNACK
            assert daemon.wait(30) == 0
