"""Tests that receiver outages do not mark tags as away, from records to events and captures."""

import json
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from blepos.core.method import AnchorOffset, Calibration
from blepos.core.pipeline import Pipeline
from blepos.core.records import AWAY, Availability, Position, Status, ZoneChange
from blepos.receivers.espresense import Espresense
from blepos.receivers.forwarded import ForwardedInput, encode_batch
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import RIG_CODE, Record
from blepos.receivers.openmqttgateway import OpenMqttGateway
from blepos.receivers.readings import PlainReadings
from blepos.service.clock import Clock
from blepos.service.recorder import Recorder
from blepos.sim.rig import simulate_site
from blepos.storage.capture import CaptureWriter, RotatingCaptureWriter
from blepos.storage.config import Config, TagConfig
from blepos.storage.recordings import read_initial_state, read_inputs
from firmware_protocol import Heartbeat, encode
from tests.support import simulate_reads

KEYS = "c0de00000001"
CONFIG = Config(tags={"keys": TagConfig(KEYS)})
RSSI_BY_ANCHOR = {"south-west": -82, "south-east": -72, "north-east": -50, "north-west": -76}
TOPICS = {
    Espresense: ("espresense/devices/x/{}", "espresense/rooms/{}/status"),
    OpenMqttGateway: ("home/{}/BTtoMQTT/x", "home/{}/LWT"),
    PlainReadings: ("blepos/reading", "blepos/reading/{}/status"),
}


def make_reading_records(kind, *times):
    return [
        Record.from_message(
            now, kind.code, TOPICS[kind][0].format(name), json.dumps(fields).encode()
        )
        for now in times
        for name, rssi in RSSI_BY_ANCHOR.items()
        for fields in [{"id": KEYS, "tag": KEYS, "anchor": name, "rssi": rssi}]
    ]


def make_status_records(kind, now, payload):
    return [
        Record.from_message(now, kind.code, TOPICS[kind][1].format(n), payload)
        for n in RSSI_BY_ANCHOR
    ]


def make_connection_records(code, now, connected):
    return [Record(now, code, connected=connected)]


def make_startup_records(kind):
    return make_connection_records(kind.code, 0, False) + make_connection_records(
        kind.code, 0, True
    )


def run_until(model, inputs, until):
    pipeline = Pipeline(model, CONFIG.settings)
    pipeline.register_tags([KEYS])
    return pipeline.push(inputs) + pipeline.advance(until)


def decode_records(model, records):
    return map(
        InputDecoder(model.site, CONFIG.build_identities(), Counter()).decode_record, records
    )


def compute_timeline(model, records, until=400):
    return summarize_events(
        run_until(model, [i for h in decode_records(model, records) for i in h.inputs], until)
    )


def summarize_events(events):
    """Map each second to the tag's away or availability event, omitting the initial "online"."""
    timeline = {}
    for event in events:
        if isinstance(event, Availability):
            timeline[math.ceil(event.time)] = "online" if event.available else "offline"
        elif isinstance(event, ZoneChange) and event.zone == AWAY:
            timeline[math.ceil(event.time)] = AWAY
    return {time: text for time, text in timeline.items() if time > 1 or text != "online"}


@pytest.mark.parametrize(
    ("kind", "away"), [(Espresense, 41), (PlainReadings, 41), (OpenMqttGateway, 161)]
)
def test_away_timeout_depends_on_receiver_type(demo_model, kind, away):
    records = (
        make_startup_records(kind)
        + make_status_records(kind, 0, b"online")
        + make_reading_records(kind, 0.5, 10)
    )
    assert compute_timeline(demo_model, records) == {away: AWAY}


@pytest.mark.parametrize("kind", TOPICS)
def test_away_timeout_is_suspended_while_all_receivers_are_offline(demo_model, kind):
    records = (
        make_startup_records(kind)
        + make_reading_records(kind, 0.5, 10)
        + make_status_records(kind, 12, b"offline")
    )
    records += make_status_records(kind, 200, b"online")
    away = 202 + kind.traits.away_after_s
    assert compute_timeline(demo_model, records) == {13: "offline", 201: "online", away: AWAY}


def test_away_timeout_is_suspended_while_broker_is_disconnected(demo_model):
    def simulate_outage(kind, *statuses):
        before = make_startup_records(kind) + [
            r for s in statuses for r in make_status_records(kind, 0, s)
        ]
        outage_records = make_connection_records(kind.code, 12, False) + make_connection_records(
            kind.code, 100, True
        )
        after = [r for s in statuses for r in make_status_records(kind, 110, s)]
        return compute_timeline(
            demo_model, before + make_reading_records(kind, 0.5, 10) + outage_records + after
        )

    assert simulate_outage(Espresense, b"online") == {13: "offline", 111: "online", 142: AWAY}
    assert simulate_outage(PlainReadings) == {13: "offline", 101: "online", 132: AWAY}


def test_tag_is_not_away_if_no_receiver_has_reported(demo_model):
    for records in (
        make_startup_records(Espresense),
        make_connection_records(RIG_CODE, 0, False) + make_connection_records(RIG_CODE, 0, True),
    ):
        assert compute_timeline(demo_model, records) == {1: "offline"}
    # Their status is optional.
    assert AWAY in compute_timeline(demo_model, make_startup_records(PlainReadings)).values()


def test_rig_anchor_liveness_depends_on_heartbeats(demo_model):
    def make_heartbeats(start, end):
        frames = b"".join(encode(Heartbeat(eui)) for eui in simulator.anchors)
        return [Record(now, RIG_CODE, frames) for now in range(start, end, 2)]

    simulator = simulate_site(demo_model.site, 1)
    records = [Record(now, RIG_CODE, data) for now, data in simulate_reads(simulator, 2.5)]
    assert compute_timeline(demo_model, records + make_heartbeats(4, 60), 60) == {35: AWAY}
    assert compute_timeline(demo_model, records + make_heartbeats(4, 11)) == {17: "offline"}
    assert compute_timeline(demo_model, records + make_connection_records(RIG_CODE, 3, False)) == {
        4: "offline"
    }
    leases = [
        status for decoded in decode_records(demo_model, records) for status in decoded.statuses
    ]
    assert len(leases) == 3 * len(simulator.anchors)


def test_gateway_failure_makes_its_anchors_unavailable(demo_model):
    def make_batch(now, reports):
        statuses = [Status(now, key, True) for key in demo_model.anchors]
        payload = encode_batch("west", reports, now, now, statuses)
        return Record.from_message(now, ForwardedInput.code, "blepos/reports/0", payload)

    reports = [
        r
        for decoded in decode_records(demo_model, make_reading_records(PlainReadings, 0.5))
        for r in decoded.reports
    ]
    initial_records = [*make_startup_records(ForwardedInput), make_batch(0.5, reports)]
    assert compute_timeline(demo_model, initial_records) == {7: "offline"}
    batch_without_statuses = Record.from_message(
        0.5, ForwardedInput.code, "r", encode_batch("west", reports, 0.5, 0.5)
    )
    # The worker received no statuses.
    assert compute_timeline(demo_model, [batch_without_statuses]) == {7: "offline"}
    assert compute_timeline(
        demo_model, initial_records + [make_batch(now, []) for now in range(2, 60, 2)], 60
    ) == {33: AWAY}


def test_raw_capture_preserves_connection_changes(demo_model, tmp_path):
    records = (
        make_startup_records(PlainReadings)
        + make_reading_records(PlainReadings, 0.5)
        + make_connection_records(PlainReadings.code, 5, False)
    )
    writer = CaptureWriter(tmp_path / "raw")
    for record in records:
        writer.write(record)
    writer.close()
    (inputs,) = read_inputs(tmp_path / "raw", demo_model.site, Counter())
    assert summarize_events(run_until(demo_model, inputs, 400)) == {6: "offline"}


def write_captures(directory, model, records, file_bytes=16_000_000, calibration=None):
    pipeline = Pipeline(model, CONFIG.settings, calibration=calibration)
    recorder = Recorder(directory, Counter(), SimpleNamespace(config=CONFIG), Clock(), pipeline)
    recorder._captures = RotatingCaptureWriter(directory, file_bytes)
    inputs = []
    for decoded in decode_records(model, records):
        recorder.handle_input(decoded)
        inputs += decoded.inputs
    recorder._captures.close()
    return inputs


def read_capture_inputs(path, model):
    return [input for batch in read_inputs(path, model.site, Counter()) for input in batch]


def test_service_captures_omit_unlisted_tags_and_replay_to_same_events(demo_model, tmp_path):
    simulator = simulate_site(demo_model.site, 2, faults=["passers-by", "late", "split"])
    records = [Record(now, RIG_CODE, data) for now, data in simulate_reads(simulator, 5)]
    live = write_captures(tmp_path, demo_model, records, 4000)
    unlisted_ids = {input.tag for input in live if not isinstance(input, Status)} - {KEYS}
    paths = sorted(tmp_path.iterdir())
    stored_bytes = b"".join(path.read_bytes() for path in paths)
    assert len(unlisted_ids) > 10
    assert not [
        s
        for s in unlisted_ids
        if s.encode() in stored_bytes or bytes.fromhex(s)[::-1] in stored_bytes
    ]

    events = run_until(demo_model, live, 60)
    assert sum(isinstance(event, Position) for event in events) > 5
    assert run_until(demo_model, read_capture_inputs(tmp_path, demo_model), 60) == events
    first = read_capture_inputs(paths[-1], demo_model)[:4]
    assert len(paths) > 1
    assert {status.anchor for status in first if status.alive} == {*demo_model.anchors}


def test_capture_starts_with_current_calibration(demo_model, tmp_path):
    calibration = Calibration(drift={demo_model.anchors[0]: AnchorOffset(4.5, -70)})
    write_captures(
        tmp_path, demo_model, make_reading_records(PlainReadings, 1), calibration=calibration
    )
    assert read_initial_state(tmp_path).calibration == calibration


def test_tag_is_unavailable_between_two_recorded_runs(demo_model, tmp_path):
    write_captures(
        tmp_path,
        demo_model,
        make_startup_records(PlainReadings) + make_reading_records(PlainReadings, 0.5, 10),
    )
    write_captures(
        tmp_path,
        demo_model,
        make_connection_records(PlainReadings.code, 300, False)
        + make_reading_records(PlainReadings, 305),
    )
    events = run_until(demo_model, read_capture_inputs(tmp_path, demo_model), 310)
    assert summarize_events(events) == {11: "offline", 305: "online"}


def decode_statuses(kind, get_rssi_by_anchor, duration_s):
    """Return (time, anchor, alive) after the start, for a tag that is reported every 5 s."""
    decoder, records = InputDecoder(None, CONFIG.build_identities(), Counter()), []
    for now in range(1, duration_s, 5):
        for name, rssi in get_rssi_by_anchor(now).items():
            payload = json.dumps({"id": KEYS, "tag": KEYS, "anchor": name, "rssi": rssi}).encode()
            records.append(
                Record.from_message(now, kind.code, TOPICS[kind][0].format(name), payload)
            )
    for record in make_status_records(kind, 0, b"online"):
        decoder.decode_record(record)
    statuses = [status for record in records for status in decoder.decode_record(record).statuses]
    return [(status.arrival, status.anchor, status.alive) for status in statuses]


@pytest.mark.parametrize("kind", TOPICS)
def test_anchor_that_hangs_while_online_is_dead_until_it_reports(kind):
    def get_rssi_by_anchor(now):
        is_hung = 100 < now < 600
        return {a: dbm for a, dbm in RSSI_BY_ANCHOR.items() if not (is_hung and a == "north-east")}

    (failure_time, *failure), recovery = decode_statuses(kind, get_rssi_by_anchor, 700)
    assert failure_time == pytest.approx(100 + 2 * kind.traits.away_after_s, abs=15)
    assert (failure, recovery) == (["north-east", False], (601, "north-east", True))


@pytest.mark.parametrize("later_rssi", [{}, {"south-west": -55, "south-east": -80}])
def test_anchor_whose_tag_has_gone_elsewhere_is_not_dead(later_rssi):
    def get_rssi_by_anchor(now):
        return later_rssi if 100 < now < 600 else RSSI_BY_ANCHOR

    assert decode_statuses(Espresense, get_rssi_by_anchor, 700) == []
