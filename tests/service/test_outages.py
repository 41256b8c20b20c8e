"""Fault injection into the real service. After each fault, tracking resumes without a restart."""

import asyncio
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
from paho.mqtt.client import MQTTMessage

from blepos.service.mqtt.broker import Broker
from blepos.service.mqtt.client import BrokerError, Client
from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.service.topics import Message
from blepos.storage.config import MqttConfig
from tests.support import DEMO_MODEL, run_replay, wait_until

KEYS_TAG_CONFIG = '[tags.keys]\nid = "c0de00000001"\n'
# Runs the service with signal handlers: SIGUSR1 steps the wall clock, and SIGUSR2 blocks the event
# loop.
FAULT_INJECTION_SCRIPT = """
import signal, sys, time
from blepos.cli import main
real_time, steps, offset = time.time, iter([1e8, -3e8]), [0]
time.time = lambda: real_time() + sum(offset)
signal.signal(signal.SIGUSR1, lambda *_: offset.append(next(steps)))
signal.signal(signal.SIGUSR2, lambda *_: time.sleep(99))
sys.exit(main())
"""


def start_steered_simulator(harness, *options):
    return harness.start_simulator("--tags", 1, "--steer", *options, stdin=subprocess.PIPE)


def start_instrumented_service(harness, **popen_options):
    (config := harness.directory / "blepos.toml").write_text(KEYS_TAG_CONFIG)
    flags = (
        "--serial",
        harness.serial_link,
        "--model",
        DEMO_MODEL,
        "--mqtt",
        harness.url,
        "--config",
        config,
    )
    return harness.start_process(
        sys.executable, "-c", FAULT_INJECTION_SCRIPT, "run", *flags, **popen_options
    )


@pytest.mark.parametrize(
    "faults",
    [
        "cut noise garbage split loss late overflow wild-stamp",
        "underflow reboot missed-reset drift wrap",
        "stuck pause",
    ],
)
def test_tracking_continues_under_rig_faults(harness, faults):
    harness.start_broker()
    harness.start_service()
    wait_until(lambda: harness.get_payloads("blepos/status"))
    simulator = start_steered_simulator(harness, "--fault", *faults.split())
    faults_active_time = time.time() + 6  # all faults have started by then
    wait_until(lambda: time.time() > faults_active_time)
    harness.move_tag_and_wait(simulator)
    if "stuck" in faults:
        wait_until(
            lambda: [a["alive"] for a in harness.get_anchor_health().values()].count(False) == 1
        )
        assert "an anchor is silent" in harness.read_log()


def test_service_waits_for_port_and_broker_and_reconnects_to_both(harness):
    daemon = harness.start_service()
    wait_until(
        lambda: "no such port" in harness.read_log() and "cannot be reached" in harness.read_log()
    )
    broker, simulator = harness.start_broker(), start_steered_simulator(harness)
    harness.move_tag_and_wait(simulator)

    simulator.terminate()
    simulator.wait(30)
    wait_until(lambda: "port has gone" in harness.read_log())
    simulator = start_steered_simulator(harness, "--seed", 1, "--fault", "mute")
    harness.move_tag_and_wait(simulator)

    broker.kill()
    broker.wait(30)
    harness.start_broker()
    harness.move_tag_and_wait(simulator)
    assert harness.fetch_retained_messages()["blepos/status"] == "online"
    assert harness.read_log().count("no such port") <= 2
    daemon.kill()
    wait_until(lambda: harness.get_payloads("blepos/status")[-1:] == ["offline"])


def test_hung_broker_receives_no_stale_positions_after_resuming(harness):
    broker, simulator = harness.start_broker(), start_steered_simulator(harness)
    daemon = harness.start_service("--interval", 0, "--record", harness.directory / "captures")
    harness.move_tag_and_wait(simulator)
    descriptor_count = len(os.listdir(f"/proc/{daemon.pid}/fd"))  # noqa: PTH208
    broker.send_signal(signal.SIGSTOP)
    stop_time = time.time()
    wait_until(lambda: "does not answer" in harness.read_log())
    broker.send_signal(signal.SIGCONT)
    resume_time = time.time()
    harness.move_tag_and_wait(simulator)
    assert [
        p for p in harness.get_positions() if stop_time + 1.5 < p["time"] < resume_time - 2.5
    ] == []
    (capture,) = (harness.directory / "captures").iterdir()
    assert len([p for p in run_replay(capture) if stop_time + 1.5 < p["time"] < resume_time]) > 4
    wait_until(lambda: harness.fetch_retained_messages()["blepos/status"] == "online")
    wait_until(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) <= descriptor_count)  # noqa: PTH208


@pytest.mark.long
def test_slow_broker_causes_dropped_positions_with_priority_for_listed_tags(harness):
    def forward_data(source, sink, pause_s):
        with suppress(OSError):
            while data := source.recv(400):
                sink.sendall(data)
                time.sleep(pause_s)

    harness.start_broker()
    simulator = harness.start_simulator("--tags", 40, "--rate", 0, "--steer", stdin=subprocess.PIPE)
    with socket.create_server(("127.0.0.1", port := reserve_port())) as proxy:
        config = f'track_unlisted = true\n{KEYS_TAG_CONFIG}[mqtt]\nurl = "mqtt://127.0.0.1:{port}"'
        harness.start_service("--interval", 0, config=config)
        proxy.settimeout(30)
        with (
            proxy.accept()[0] as client_socket,
            socket.create_connection(("127.0.0.1", harness.port)) as broker_socket,
        ):
            for relay_arguments in (
                (client_socket, broker_socket, 0.02),
                (broker_socket, client_socket, 0),
            ):
                threading.Thread(target=forward_data, args=relay_arguments, daemon=True).start()
            wait_until(lambda: "unsent_positions" in harness.wait_for_health()["dropped"])
            harness.move_tag_and_wait(simulator, "keys")
            assert harness.wait_for_health()["broker_connections"] == 1
    tags = [position["tag"] for position in harness.get_positions()]
    assert tags.count("keys") > 1.5 * tags.count("c0de00000002")


def test_rejected_login_is_retried_and_logged_once(harness):
    port, password_path = reserve_port(), harness.directory / "users"
    password_path.touch(0o600)
    broker = harness.start_broker(f"listener {port} 127.0.0.1\npassword_file {password_path}\n")
    simulator = start_steered_simulator(harness)
    harness.start_service(config=f'mqtt.url = "mqtt://blepos:secret@127.0.0.1:{port}"')
    wait_until(lambda: harness.read_log().count("not authorised") >= 2)
    subprocess.run(["mosquitto_passwd", "-b", password_path, "blepos", "secret"], check=True)
    broker.send_signal(signal.SIGHUP)
    harness.move_tag_and_wait(simulator)
    assert harness.read_log().count("refused the login") == 1
    assert "secret" not in harness.read_log()


def test_online_status_is_restored_after_late_last_will(harness):
    harness.start_broker()
    harness.start_service()
    wait_until(lambda: "broker connected" in harness.read_log())
    harness.publish("blepos/status", "offline", retain=True)
    wait_until(lambda: harness.get_payloads("blepos/status") == ["online", "offline", "online"])


def test_tracking_continues_after_wall_clock_steps_of_years(harness):
    harness.start_broker()
    simulator, daemon = start_steered_simulator(harness), start_instrumented_service(harness)
    harness.move_tag_and_wait(simulator, "keys")
    for offset_s in (1e8, -2e8):
        daemon.send_signal(signal.SIGUSR1)
        harness.move_tag_and_wait(simulator, "keys")
        assert abs(harness.get_positions()[-1]["time"] - time.time() - offset_s) < 60
    assert "away" not in harness.get_payloads("blepos/zone/keys")
    assert '"alive":false' not in "".join(harness.get_payloads("blepos/anchor/"))
    assert len(harness.get_payloads("blepos/last/keys")) >= 3


def test_blocked_event_loop_stops_watchdog_notifications(harness):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0blepos-test-{harness.port}")
        systemd.settimeout(30)
        notify_environment = {
            "NOTIFY_SOCKET": f"@blepos-test-{harness.port}",
            "WATCHDOG_USEC": "100000",
        }
        daemon = start_instrumented_service(harness, env=os.environ | notify_environment)
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        daemon.send_signal(signal.SIGUSR2)
        systemd.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                systemd.recv(99)
    assert daemon.poll() is None


@pytest.mark.long
def test_recording_resumes_after_disk_space_is_freed(harness):
    harness.start_broker()
    simulator, capture_directory = (
        start_steered_simulator(harness),
        harness.directory / "disk/captures",
    )
    capture_directory.parent.write_text("blocks mkdir, like a read-only disk")
    daemon = harness.start_service("--record", capture_directory)
    harness.move_tag_and_wait(simulator)
    capture_directory.parent.unlink()
    (capture,) = wait_until(lambda: list(capture_directory.glob("*")))

    unlimited = resource.RLIM_INFINITY
    size_limit = max(capture.stat().st_size, len(harness.read_log())) + 3001
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (size_limit, unlimited))
    wait_until(lambda: "File too large" in harness.read_log())
    harness.move_tag_and_wait(simulator)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    recovery_time = time.time()
    wait_until(lambda: capture.stat().st_size > size_limit + 3000)
    daemon.kill()
    assert run_replay(capture)[-1]["time"] > recovery_time
    assert harness.read_log().count("not recording") == 2


def test_reload_applies_valid_files_and_rejects_invalid_files(harness):
    def reload_and_expect(expected):
        initial_count = harness.read_log().count(expected)
        daemon.send_signal(signal.SIGHUP)
        wait_until(lambda: harness.read_log().count(expected) > initial_count)

    harness.start_broker()
    harness.publish("blepos/last/removed-while-stopped", "{}", retain=True)
    simulator, config = start_steered_simulator(harness), harness.directory / "blepos.toml"
    model = shutil.copy(DEMO_MODEL, harness.directory / "site.model")
    daemon = harness.start_service(config=KEYS_TAG_CONFIG, model=model)
    harness.move_tag_and_wait(simulator, "keys")

    config.write_text("intervall = 1")
    reload_and_expect("did you mean 'interval'")
    config.write_text(KEYS_TAG_CONFIG.replace("keys", "wallet"))
    model.write_bytes(DEMO_MODEL.read_bytes()[:999])
    reload_and_expect("the model is damaged")
    harness.move_tag_and_wait(simulator, "keys")

    shutil.copy(DEMO_MODEL, model)
    reload_and_expect('"reloaded"')
    harness.move_tag_and_wait(simulator, "wallet")
    retained_topics = {
        topic
        for topic in harness.fetch_retained_messages()
        if "/zone/" in topic or "/last/" in topic
    }
    assert retained_topics == {"blepos/zone/wallet", "blepos/last/wallet"}


def test_disconnect_with_pending_message_raises_no_unhandled_exception(harness):
    async def abort_with_pending_message():
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
        async with Broker(MqttConfig(harness.url)).open_session(None) as client:
            client.abort_connection()
            client.send_messages(Message("topic", b"", qos=0))
            with pytest.raises(BrokerError):
                await client.raise_on_disconnect()
            await asyncio.sleep(0)

    faults = []
    harness.start_broker()
    asyncio.run(abort_with_pending_message())
    assert faults == []


def test_broker_that_requires_a_client_id_accepts_the_service(harness):
    port = reserve_port()
    harness.start_broker(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nallow_zero_length_clientid false\n"
    )
    harness.start_service(config=f'mqtt.url = "mqtt://127.0.0.1:{port}"')
    wait_until(lambda: harness.get_payloads("blepos/status") == ["online"])


def test_burst_of_messages_is_received_completely_and_in_order(harness):
    async def receive_burst():
        broker = Broker(MqttConfig(harness.url))
        async with (
            broker.open_client(on_message=received.append, dropped=dropped) as subscriber,
            broker.open_client() as publisher,
            asyncio.timeout(60),
        ):
            await subscriber.subscribe("burst")
            publisher.send_messages(*messages)
            while len(received) < len(messages):  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    received, dropped = [], Counter()
    messages = [Message("burst", b"%d" % index, qos=0) for index in range(5000)]
    harness.start_broker("max_queued_messages 0\n")
    harness.unsubscribe()
    asyncio.run(receive_burst())
    assert (received, dropped) == (messages, {})


def test_full_incoming_queue_drops_and_counts_the_oldest_messages(monkeypatch):
    async def receive_without_yielding():
        client = Client(received.append, dropped, hostname="127.0.0.1")
        for index in range(5):
            client._on_message(client._client, None, MQTTMessage(topic=b"%d" % index))
        await asyncio.sleep(0.01)

    received, dropped = [], Counter()
    monkeypatch.setattr("blepos.service.mqtt.client.MAX_INCOMING_MESSAGES", 3)
    asyncio.run(receive_without_yielding())
    assert [message.topic for message in received] == ["2", "3", "4"]
    assert dropped == {"unread_messages": 2}


def test_socket_closed_before_a_pending_write_is_not_watched(harness):
    async def close_with_pending_write():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, fault: faults.append(fault))
        async with Broker(MqttConfig(harness.url)).open_client() as client:
            descriptor = client._client.socket().fileno()
            client.send_messages(Message("topic", b"", qos=0))
            client._client._sock_close()  # as a failed read does, in the same loop iteration
            with socket.socket() as other_socket:
                assert other_socket.fileno() == descriptor
                await asyncio.sleep(0.01)
                assert not loop.remove_writer(descriptor)

    faults = []
    harness.start_broker()
    asyncio.run(close_with_pending_write())
    assert faults == []


def test_cancellation_before_connack_raises_no_unhandled_exception():
    async def connect(port):
        async with Broker(MqttConfig(f"mqtt://127.0.0.1:{port}")).open_client():
            pytest.fail("the server sends no CONNACK")

    async def cancel_during_handshake():
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
        streams = asyncio.Queue()
        server = await asyncio.start_server(lambda *pair: streams.put_nowait(pair), "127.0.0.1", 0)
        task = asyncio.create_task(connect(server.sockets[0].getsockname()[1]))
        reader, writer = await streams.get()
        await reader.read(1)
        await asyncio.sleep(0.1)
        task.cancel()
        await reader.read()  # until the client has shut the connection down
        await asyncio.sleep(0.05)
        writer.close()
        server.close()
        assert task.cancelled()

    faults = []
    asyncio.run(cancel_during_handshake())
    assert faults == []
