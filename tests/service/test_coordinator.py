"""Anchor configuration and port recovery, against the simulator on a pseudo-terminal."""

import json
import os
from collections import Counter

import pytest
from structlog.testing import capture_logs

from blepos.service.inputs import Inputs, parse_filter_target
from blepos.service.rig import command_channel, coordinator
from blepos.service.rig.configuration_drift import ConfigurationDriftDetector
from blepos.sim.rig import simulate_site
from blepos.storage.config import Config, TagConfig
from blepos.storage.config import Serial as SerialReceiver
from firmware_protocol import Heartbeat, Mode, Report
from firmware_protocol.commands import BROADCAST, FILTER_OFF
from tests.service.rig_harness import RigHarness
from tests.support import run_blepos, wait_until

SECOND_TAG_ADDRESS = 0x1_C0DE_0000_0002


@pytest.fixture
def rig_harness(tmp_path):
    with RigHarness(tmp_path / "rig") as rig_harness:
        yield rig_harness


def test_stale_filter_is_disabled_and_stepped_clock_is_reset(demo_model, rig_harness):
    rig_harness.start_simulator(simulate_site(demo_model.site, 2, faults=["filtered"]))
    rig_harness.start_service()
    wait_until(
        lambda: (
            rig_harness.are_clocks_synchronised() and rig_harness.get_filter_addresses() == {None}
        )
    )
    rig_harness.anchors[0].reset_s = None
    wait_until(rig_harness.are_clocks_synchronised)
    assert rig_harness.get_command_names() == ["BFD", "BTR"] * 2


def test_filter_is_reapplied_after_anchor_reboot(demo_model, rig_harness):
    rig_harness.start_simulator(simulate_site(demo_model.site, 3))
    rig_harness.start_service({"filter": "c0de00000002"})
    wait_until(lambda: rig_harness.get_filter_addresses() == {SECOND_TAG_ADDRESS})
    rig_harness.anchors[0].filter_on, rig_harness.anchors[0].filter_address = False, 0
    wait_until(lambda: rig_harness.get_filter_addresses() == {SECOND_TAG_ADDRESS})


def test_unresponsive_coordinator_still_delivers_reports(demo_model, rig_harness, monkeypatch):
    monkeypatch.setattr(command_channel, "_RESPONSE_TIMEOUT_S", 0.05)
    rig_harness.start_simulator(simulate_site(demo_model.site, 1, faults=["mute"]))
    daemon = rig_harness.start_service()
    wait_until(lambda: daemon.inputs.coordinators[0].command_channel.is_responsive is False)
    wait_until(lambda: len(daemon.monitor.anchor_tracker.anchors) == 4)


def test_inactive_port_is_reopened_and_logged_once(rig_harness, monkeypatch):
    monkeypatch.setattr(coordinator, "INACTIVITY_TIMEOUT_S", 0.1)
    monkeypatch.setattr(coordinator, "_INACTIVITY_CHECK_INTERVAL_S", 0.05)
    (inactive_master, inactive_slave), (active_master, active_slave) = os.openpty(), os.openpty()
    rig_harness.serial_link.symlink_to(os.ttyname(inactive_slave))
    decoded_inputs, config = [], Config(serial=[SerialReceiver(str(rig_harness.serial_link))])
    inputs = Inputs(config, None, decoded_inputs.append, Counter(), passive=True)
    with capture_logs() as logs:
        rig_harness.start_task(inputs.run())
        port, serial_instances = wait_until(lambda: inputs.coordinators[0].port), set()
        wait_until(lambda: serial_instances.add(port._serial) or len(serial_instances) > 3)
        assert sum("silent" in log["event"] for log in logs) == 1
        (new_link := rig_harness.serial_link.with_name("other")).symlink_to(
            os.ttyname(active_slave)
        )
        new_link.replace(rig_harness.serial_link)
        wait_until(lambda: os.write(active_master, b"\r\nOK\r\n") and decoded_inputs)
    for descriptor in (inactive_master, inactive_slave, active_master, active_slave):
        os.close(descriptor)


def test_filter_command_detects_address_type_despite_stale_filter(demo_model, rig_harness):
    rig_harness.start_simulator(simulate_site(demo_model.site, 2, faults=["filtered"]))
    result = run_blepos(
        "anchors", "filter", "C0:DE:00:00:00:02", "--serial", rig_harness.serial_link
    )
    assert result.returncode == 0
    assert rig_harness.get_filter_addresses() == {SECOND_TAG_ADDRESS}
    assert rig_harness.get_command_names() == ["BFD", "BFA", "BFE"]


def test_sync_command_retries_after_rate_limit_and_partial_command(demo_model, rig_harness):
    simulator = simulate_site(demo_model.site, 1)
    simulator.receive((BROADCAST.encode() + FILTER_OFF.encode()) * 8 + BROADCAST.encode())
    simulator.advance(6.5)
    rig_harness.start_simulator(simulator)
    assert run_blepos("anchors", "--serial", rig_harness.serial_link, "sync").returncode == 0
    assert rig_harness.are_clocks_synchronised()


def test_failed_anchors_command_reports_cause_and_exit_code(demo_model, rig_harness):
    rig_harness.start_simulator(simulate_site(demo_model.site, 1, faults=["no-network"]))
    result = run_blepos("anchors", "sync", "--json", "--serial", rig_harness.serial_link)
    assert result.returncode == 1
    assert "no ZigBee network" in json.loads(result.stdout)["error"]
    result = run_blepos("anchors", "filter", "kyes", "--serial", rig_harness.serial_link)
    assert result.returncode == 2
    assert "'kyes' is not an address" in result.stderr


def test_thirteenth_hex_digit_is_parsed_as_address_type():
    config = Config(
        tags={"keys": TagConfig("1C0DE00000002"), "cat": TagConfig("c0:de:00:00:00:02")}
    )
    targets = [parse_filter_target(config, tag) for tag in ("keys", "cat", "0c0de00000002")]
    assert {target.id for target in targets} == {"c0de00000002"}
    assert [target.address for target in targets] == [SECOND_TAG_ADDRESS, None, 0xC0DE00000002]


def test_drift_detector_ignores_timestamp_outliers_and_limits_attempts():
    def make_report(clock_ms, address=SECOND_TAG_ADDRESS):
        return Report("A", address, clock_ms, (0,) * 4, (-60,) * 4)

    def detect_drift(*messages, now_s=0, mode=Mode.REMOTE):
        return detector.detect_drift(messages, now_s, mode, SECOND_TAG_ADDRESS, 60)

    detector = ConfigurationDriftDetector()
    assert not detect_drift(
        *[make_report(9), make_report(9), make_report(58_000)] * 2, Heartbeat("A")
    )
    assert not detect_drift(make_report(5, 0xA01), Heartbeat("A", Mode.SELF), mode=Mode.SELF)
    assert detect_drift(make_report(60_000, 7)) == detect_drift(*[make_report(9)] * 3) == {"A"}
    assert (
        detect_drift(Heartbeat("A"), mode=Mode.SELF)
        == detect_drift(make_report(60_000), mode=Mode.SELF)
        == {"A"}
    )
    assert [detector.register_attempt({"A"}) for _ in range(4)] == [True] * 3 + [False]
    assert detector.get_noncompliant_anchors(1) == ["A"]
    assert detector.register_attempt(detect_drift(make_report(9, 7), now_s=20))
