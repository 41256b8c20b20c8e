"""Other commands' access to a serial port that the service holds."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections import Counter

import pytest

from blepos.receivers.readings import PlainReadings
from blepos.service.inputs import Inputs
from blepos.service.rig import port_sharing
from blepos.service.rig.port import PortError
from blepos.service.rig.shared_port import ACCEPT, REJECT, get_socket_address
from blepos.sim.rig import simulate_site
from blepos.storage.config import Config, MqttConfig
from blepos.storage.config import Serial as SerialReceiver
from tests.service.rig_harness import DROP_PRIVILEGES_SCRIPT, RigHarness
from tests.support import DEMO_MODEL, run_replay, wait_until


@pytest.fixture
def rig_harness(tmp_path, demo_model):
    with RigHarness(tmp_path / "rig") as rig_harness:
        rig_harness.start_simulator(simulate_site(demo_model.site, 3))
        yield rig_harness


def connect_client(rig_harness):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(30)
    wait_until(lambda: client.connect_ex(get_socket_address(rig_harness.serial_link.stat())) == 0)
    return client


def test_commands_can_share_port_but_second_service_cannot(rig_harness, harness):
    rig_harness.start_service(model=str(DEMO_MODEL))
    wait_until(rig_harness.are_clocks_synchronised)
    port_arguments, pipe_options = (
        ("--serial", rig_harness.serial_link),
        {"stdout": subprocess.PIPE, "text": True},
    )
    list_process = harness.start_blepos(
        "anchors", "list", "--json", *port_arguments, **pipe_options
    )
    doctor = harness.start_blepos(
        "doctor", "--model", DEMO_MODEL, "--seconds", 3, *port_arguments, **pipe_options
    )
    record = harness.start_blepos(
        "record", "--output", harness.directory / "c", "--seconds", 1, *port_arguments
    )
    harness.start_service()
    wait_until(lambda: "in use; stop the other program" in harness.read_log())
    assert record.wait(30) == 0
    assert len({position["tag"] for position in run_replay(harness.directory / "c")}) == 3
    anchors = json.loads(list_process.communicate(timeout=30)[0])["anchors"]
    assert [(a["heard"], a["mode"]) for a in anchors] == [(True, "remote")] * 4
    assert {anchor["name"] for anchor in anchors} >= {"north-west"}
    assert "through the running service" in doctor.communicate(timeout=30)[0]
    assert doctor.returncode == 0


def test_slow_malformed_and_excess_clients_are_disconnected(rig_harness, monkeypatch):
    monkeypatch.setattr(port_sharing, "MAX_BACKLOG_BYTES", 500)
    daemon = rig_harness.start_service()
    for malformed_request in (b"{\n", b'{"op": "format"}\n', b"x" * 5000):
        with connect_client(rig_harness) as client:
            client.sendall(malformed_request)
            wait_until(lambda: daemon.dropped["malformed_request"])
            del daemon.dropped["malformed_request"]
    clients = [connect_client(rig_harness) for _ in range(port_sharing.MAX_CLIENTS + 1)]
    assert [client.recv(1)[0] for client in clients[-2:]] == [ACCEPT, REJECT]
    clients[0].sendall(b'{"op": "filter", "tag": "nobody"}\n' * 1000)  # never reads the replies
    wait_until(lambda: daemon.dropped["slow_client"])
    for client in clients:
        client.close()
    with connect_client(rig_harness) as client:
        assert wait_until(lambda: client.recv(999).count(b"UCAST") or not client.recv(1))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_only_users_with_device_permission_are_accepted(rig_harness):
    def get_handshake_type(groups):
        script = (
            f"import socket\n{DROP_PRIVILEGES_SCRIPT.format(groups=groups)}s = "
            "socket.socket(socket.AF_UNIX)\n"
            f"s.connect({get_socket_address(rig_harness.serial_link.stat())!r}); "
            "print(s.recv(1)[0])"
        )
        return int(subprocess.check_output([sys.executable, "-c", script], timeout=30))

    os.chown(rig_harness.serial_link, 0, 4242)
    rig_harness.serial_link.chmod(0o660)
    rig_harness.start_service()
    connect_client(rig_harness).close()
    assert [get_handshake_type([4241]), get_handshake_type([7, 4242])] == [REJECT, ACCEPT]


def test_inputs_without_retry_raise_immediately(harness):
    def run_inputs(config):
        asyncio.run(Inputs(config, None, print, Counter(), retry=False).run())

    with pytest.raises(PortError, match="no such port"):
        run_inputs(Config(serial=[SerialReceiver(str(harness.serial_link))]))
    with pytest.raises(PortError, match="cannot be reached"):
        run_inputs(Config(mqtt=MqttConfig(harness.url), readings=PlainReadings()))
