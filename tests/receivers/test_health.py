"""Tests of anchor health: report rate, loss and liveness."""

from collections import Counter

import pytest

from blepos.core.identity import IdentityResolver
from blepos.core.ids import normalize_anchor_id
from blepos.receivers.espresense import Espresense
from blepos.receivers.health import AnchorHealthMonitor
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import Record
from blepos.receivers.openmqttgateway import OpenMqttGateway
from blepos.sim.rig import simulate_site
from firmware_protocol import Heartbeat, encode
from tests.support import simulate_reads


def monitor_records(records):
    monitor, intake = AnchorHealthMonitor(), InputDecoder(None, IdentityResolver(), Counter())
    for record in records:
        monitor.handle_input(intake.decode_record(record))
    return monitor


def simulate_anchor_health(site, seconds, tags=3, faults=()):
    simulator = simulate_site(site, tags, faults=faults)
    monitor = monitor_records(
        Record(now, 0, data) for now, data in simulate_reads(simulator, seconds)
    )
    monitor.measure_rates(seconds, seconds)
    return [monitor.anchors[normalize_anchor_id(eui)] for eui in simulator.anchors]


@pytest.mark.parametrize(("faults", "loss"), [((), 0), (["loss"], 0.05), (["split", "late"], 0)])
def test_measured_rate_and_loss_match_simulation(demo_model, faults, loss):
    anchors = simulate_anchor_health(demo_model.site, 15, faults=faults)
    assert sum(a.loss for a in anchors) / 4 == pytest.approx(loss, abs=0.015)
    assert all(26 < a.reports_per_s < 31 and a.is_alive(15) for a in anchors)


def test_a_stuck_anchor_is_dead_within_ten_seconds(demo_model):
    # The fault starts at 5 s.
    anchors = simulate_anchor_health(demo_model.site, 13, faults=["stuck"])
    assert [anchor.is_alive(13) for anchor in anchors] == [True, True, True, False]


def test_heartbeats_alone_keep_an_anchor_alive(demo_model):
    assert all(
        a.is_alive(12) and a.loss is None
        for a in simulate_anchor_health(demo_model.site, 12, tags=0)
    )


def test_spurious_senders_are_not_registered_as_anchors():
    monitor = monitor_records(Record(0, 0, encode(Heartbeat(f"{n:016X}"))) for n in range(5000))
    assert monitor.anchors == {}


def test_receiver_liveness_matches_its_status_message():
    def make_status(payload):
        return Record.from_message(0, Espresense.code, "espresense/rooms/hall/status", payload)

    assert monitor_records([make_status(b"online")]).anchors["hall"].is_alive(86_400)
    assert (
        not monitor_records([make_status(b"online"), make_status(b"offline")])
        .anchors["hall"]
        .is_alive(0)
    )
    assert monitor_records([make_status(b"offline"), make_status(b"")]).anchors == {}


def test_gateway_becomes_anchor_only_after_detecting_tag():
    def make_message(topic, payload):
        return Record.from_message(0, OpenMqttGateway.code, f"home/{topic}", payload)

    statuses = [make_message("rf433/LWT", b"offline"), make_message("hall/LWT", b"online")]
    monitor = monitor_records(
        [*statuses, make_message("hall/BTtoMQTT/x", b'{"id": "x", "rssi": -60}')]
    )
    assert {key: health.is_alive(86_400) for key, health in monitor.anchors.items()} == {
        "hall": True
    }
