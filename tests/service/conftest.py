"""A test harness that runs a real broker, MQTT subscribers and blepos subprocesses."""

import itertools
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from blepos.service.mqtt.embedded_broker import reserve_port
from tests.support import COMMAND, DEMO_MODEL, DEMO_SITE, wait_until

MOSQUITTO_PATH = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin")
KITCHEN_RSSI = {"south-west": -82, "south-east": -72, "north-east": -50, "north-west": -76}
EMBEDDED_BROKER_SCRIPT = """
import asyncio, sys
from blepos.service.mqtt.embedded_broker import run_embedded_broker
async def main():
    async with run_embedded_broker(int(sys.argv[1])):
        await asyncio.Event().wait()
asyncio.run(main())
"""


class ServiceHarness:
    """Starts and stops the subprocesses of one test, and records the broker's messages."""

    def __init__(self, directory):
        self.directory, self.serial_link, self.port = directory, directory / "rig", reserve_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        (directory / "log").touch()
        self._target_positions = itertools.cycle([(2.3, 2.2), (13.6, 7.7)])
        self.messages, self._processes, self._clients = [], [], []

    def start_process(self, *command, **options):
        """Start `command` with its stderr appended to the log. `options` are passed to `Popen`."""
        with (self.directory / "log").open("a") as log:
            self._processes.append(subprocess.Popen([*map(str, command)], stderr=log, **options))
        return self._processes[-1]

    def start_blepos(self, *arguments, **options):
        return self.start_process(*COMMAND, *arguments, **options)

    def start_broker(self, extra_config=""):
        """Start Mosquitto, or else the embedded broker, and subscribe to all topics."""
        if MOSQUITTO_PATH:
            (config := self.directory / "mosquitto.conf").write_text(
                f"user root\nper_listener_settings true\nlistener {self.port} 127.0.0.1\n"
                f"allow_anonymous true\n{extra_config}"
            )
            broker = self.start_process(MOSQUITTO_PATH, "-c", config)
        elif extra_config:
            pytest.skip("needs mosquitto")
        else:
            broker = self.start_process(sys.executable, "-c", EMBEDDED_BROKER_SCRIPT, self.port)
        wait_until(self._is_broker_listening)
        self.messages = self.subscribe()
        return broker

    def subscribe(self, pattern="#"):
        """Subscribe a new client to `pattern`, and return the list that it appends messages to."""
        client, messages, acknowledgements = (
            Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False),
            [],
            [],
        )
        client.on_message = lambda _client, _data, message: messages.append(message)
        client.on_subscribe = lambda *_: acknowledgements.append(True)
        client.connect("127.0.0.1", self.port)
        client.subscribe(pattern, qos=1)
        client.loop_start()
        self._clients.append(client)
        wait_until(lambda: acknowledgements)
        return messages

    def unsubscribe(self):
        self._clients[0].unsubscribe("#")

    def start_simulator(self, *options, **popen_options):
        arguments = "--site", DEMO_SITE, "--link", self.serial_link, *options
        simulator = self.start_blepos("simulate", *arguments, **popen_options)
        wait_until(self.serial_link.exists)
        return simulator

    def start_service(self, *options, config="", model=DEMO_MODEL, serial=True, **popen_options):
        """Start `blepos run` with `options` and the TOML text `config`, and return the process."""
        (path := self.directory / "blepos.toml").write_text(config)
        flags = [*["--serial", self.serial_link] * serial, *(["--model", model] if model else [])]
        flags += [] if "url" in config else ["--mqtt", self.url]
        return self.start_blepos("run", "--config", path, *flags, *options, **popen_options)

    def publish(self, topic, payload, retain=False):
        self._clients[-1].publish(topic, payload, 1, retain).wait_for_publish()

    def fetch_retained_messages(self):
        """Return the retained payloads that a new subscriber receives, by topic."""
        messages = self.subscribe()
        self.publish("end", "of the retained messages")
        wait_until(lambda: any(message.topic == "end" for message in messages))
        return {message.topic: message.payload.decode() for message in messages if message.retain}

    def get_payloads(self, topic_prefix):
        return [m.payload.decode() for m in self.messages if m.topic.startswith(topic_prefix)]

    def get_positions(self, prefix="blepos"):
        return [json.loads(payload) for payload in self.get_payloads(f"{prefix}/position/")]

    def wait_for_health(self):
        return json.loads(wait_until(lambda: self.get_payloads("blepos/health"))[-1])

    def get_anchor_health(self):
        """Return the latest health message of each anchor, by anchor name."""
        return {a["name"]: a for a in map(json.loads, self.get_payloads("blepos/anchor/"))}

    def move_tag_and_wait(self, simulator, tag="c0de00000001"):
        """Move the tag of a `--steer` `simulator`, and wait for two positions within 3 m of it."""
        target, start_s, initial_count = (
            next(self._target_positions),
            time.monotonic(),
            len(self.get_positions()),
        )
        simulator.stdin.write(b"%g,%g\n" % target)
        simulator.stdin.flush()

        def is_at_target():
            latest_positions = [p for p in self.get_positions()[initial_count:] if p["tag"] == tag][
                -2:
            ]
            return len(latest_positions) == 2 and all(
                math.dist((p["x"], p["y"]), target) < 3 for p in latest_positions
            )

        wait_until(is_at_target)
        print(f"found after {time.monotonic() - start_s:.1f} s")

    def publish_until_positioned(self, *tags, rssi_by_anchor=KITCHEN_RSSI, prefix="blepos"):
        """Publish JSON readings of `tags` until each has a new position."""
        initial_count = len(self.get_positions(prefix))

        def publish_and_check():
            readings = [
                {"tag": t, "anchor": a, "rssi": rssi_by_anchor[a]}
                for t in tags
                for a in rssi_by_anchor
            ]
            self.publish(f"{prefix}/reading", json.dumps(readings))
            return {
                position["id"] for position in self.get_positions(prefix)[initial_count:]
            } >= set(tags)

        wait_until(publish_and_check)

    def read_log(self):
        return (self.directory / "log").read_text()

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
        for client in self._clients:
            client.loop_stop()

    def _is_broker_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def harness(tmp_path):
    harness = ServiceHarness(tmp_path)
    yield harness
    harness.close()
    assert "Traceback" not in harness.read_log()
