"""`blepos doctor`: each diagnosis in simulated time, and some through the real command."""

import asyncio
import json
import os
import re
import subprocess
import sys

import pytest
import serial
from msgspec.structs import replace

from blepos.receivers.espresense import Espresense
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import RIG_CODE, Record
from blepos.receivers.openmqttgateway import OpenMqttGateway
from blepos.receivers.rig.diagnostics import ProbeResult, RigDiagnosticSession
from blepos.service.doctor.collection import discover_receivers
from blepos.service.doctor.diagnosis import Observations, diagnose_observations
from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.sim.faults import FAULTS
from blepos.sim.fleet import Fleet
from blepos.sim.rig import simulate_site
from blepos.storage.config import Config, MqttConfig, TagConfig
from firmware_protocol import Mode, Prompt
from firmware_protocol.commands import ASK_NETWORK
from tests.service.rig_harness import DROP_PRIVILEGES_SCRIPT, RigHarness
from tests.support import DEMO_MODEL, DEMO_SITE, run_blepos, wait_until

FIRST_TAG, SECOND_TAG = "c0de00000001", "c0de00000002"


def get_causes(observations, model, config=None, tag=None, severity="wrong"):
    """Return the causes of the findings with `severity`, by subject."""
    findings = list(diagnose_observations(observations, config or Config(), model.site, model, tag))
    assert all(finding.remedy for finding in findings if finding.verdict != "ok")
    return {finding.subject: finding.cause for finding in findings if finding.verdict == severity}


def observe_rig(simulator, seconds=4, **probe_fields):
    inspection, prompts = RigDiagnosticSession(0, "anchors"), []
    decoder = InputDecoder(None, Config().build_identities(), inspection.dropped)
    simulator.receive(ASK_NETWORK.encode())
    for now in (step / 100 for step in range(seconds * 100)):
        inspection.handle_input(
            decoded := decoder.decode_record(Record(now, RIG_CODE, simulator.advance(now)))
        )
        prompts += [m.text for m in decoded.messages if isinstance(m, Prompt)]
    inspection.end_session(seconds)
    network = next(("COO" in text for text in prompts if text.startswith("+N=")), None)
    inspection.probe = ProbeResult(
        has_network=network, owned_by_service=bool(probe_fields), **probe_fields
    )
    return Observations([inspection])


def observe_receivers(fleets, receiver_type, seconds, rename=lambda topic: topic):
    inspection = receiver_type.session_class(0, receiver_type.description)
    decoder = InputDecoder(None, Config().build_identities(), inspection.dropped)
    messages = [
        (0, topic, b"offline" if name in fleet.offline_receivers else b"online")
        for fleet in fleets
        for name, topic in fleet.status_topics.items()
    ]
    sent_messages = [message for fleet in fleets for message in fleet.advance(seconds)]
    messages += sorted(
        (m.time_s, m.topic, m.payload) for m in sent_messages if m.topic.count("/") == 3
    )
    for now, topic, payload in messages:
        if not topic.endswith("telemetry"):
            inspection.handle_input(
                decoder.decode_record(
                    Record.from_message(now, receiver_type.code, rename(topic), payload)
                )
            )
    inspection.end_session(seconds)
    return Observations(receivers=[inspection])


@pytest.mark.parametrize(
    ("fault", "seconds", "subject", "expected_text"),
    [
        ("wrong-baud", 3, "baud", "wrong baud rate"),
        ("no-network", 3, "network", "no ZigBee network"),
        ("flat-battery", 3, "silent", "north-west (000D6F000E292DF9) is silent"),
        ("stuck", 12, "silent", "north-west (000D6F000E292DF9) has been silent"),
        ("dead-antenna", 3, "antenna", "antenna 2 (counting from 0) of south-west"),
        ("filtered", 3, "filter", "a filter for an absent address"),
    ],
)
def test_each_rig_fault_yields_exactly_one_matching_finding(
    demo_model, fault, seconds, subject, expected_text
):
    observations = observe_rig(simulate_site(demo_model.site, 2, faults=[fault]), seconds)
    ((actual_subject, cause),) = get_causes(observations, demo_model).items()
    assert actual_subject == subject
    assert expected_text in cause


@pytest.mark.parametrize("seed", range(4))
def test_tolerated_faults_yield_no_errors(demo_model, seed):
    faults = [fault for fault in FAULTS if fault not in ("stuck", "passers-by")]
    observations = observe_rig(
        simulate_site(demo_model.site, 2, faults=faults[seed::2], seed=seed), 12
    )
    assert get_causes(observations, demo_model) == {}


def test_saturated_uart_yields_note_not_error(demo_model):
    observations = observe_rig(simulate_site(demo_model.site, 12), 3)
    assert get_causes(observations, demo_model) == {}
    assert (
        "with 12 tags heard, so the tags share"
        in get_causes(observations, demo_model, severity="note")["uart"]
    )


def test_clock_offset_finding_names_cause(demo_model):
    def get_clock_cause(severity, *resets_s):
        simulator = simulate_site(demo_model.site, 1)
        for anchor, reset_s in zip(simulator.anchors.values(), resets_s, strict=True):
            anchor.reset_s = reset_s
        return get_causes(observe_rig(simulator, 2), demo_model, severity=severity)["clocks"]

    assert "not reset together" in get_clock_cause("note", None, None, None, None)
    assert "0.5 s apart: south-west" in get_clock_cause("note", -0.5, 0, 0, 0)
    assert "agree" in get_clock_cause("ok", 0, 0, 0, 0)
    observations = observe_rig(
        simulate_site(demo_model.site, 1), 3, unresponsive_anchors=["000D6F000E29384D"]
    )
    assert "south-west" in get_causes(observations, demo_model)["commands"]


def test_filtered_tag_is_distinguished_from_absent_tag(demo_model):
    def get_errors(filtered_tag, config=None, tag=None, **probe_fields):
        simulator = simulate_site(demo_model.site, 3)
        for anchor in simulator.anchors.values():
            anchor.filter_on, anchor.filter_address = (
                bool(filtered_tag),
                int(f"1{filtered_tag}", 16),
            )
        return get_causes(observe_rig(simulator, 3, **probe_fields), demo_model, config, tag)

    assert (
        f"only {FIRST_TAG}: the anchors' filter may hide"
        in get_errors(FIRST_TAG, tag=SECOND_TAG)["filter"]
    )
    assert "filter hides" in get_errors(FIRST_TAG, tag=SECOND_TAG, filter=FIRST_TAG)["filter"]
    assert get_errors(FIRST_TAG, tag=FIRST_TAG) == {}
    listed_config = Config(tags={"keys": TagConfig(FIRST_TAG), "cat": TagConfig("aabbccddeeff")})
    ((topic, cause),) = get_errors("", listed_config).items()
    assert topic == "tags"
    summary, _, other_tags = cause.partition(": ")
    assert summary == "cat was not heard, though others were"
    assert sorted(other_tags.split(", ")) == ["c0de00000002", "c0de00000003", "keys"]


def test_model_anchor_mismatch_is_reported(demo_model):
    observations = observe_rig(simulate_site(demo_model.site, 1), 3)
    mismatched_model = replace(demo_model, anchors=["hall", "attic", "porch"])
    assert list(get_causes(observations, mismatched_model)) == ["model"]
    assert "made for other anchors" in get_causes(observations, mismatched_model)["model"]
    partial_model = replace(demo_model, anchors=demo_model.anchors[1:])
    assert "lacks" in get_causes(observations, partial_model, severity="note")["model"]


def test_mode_errors_and_unresponsive_coordinator_are_reported(demo_model):
    simulator = simulate_site(demo_model.site, 1, mode=Mode.SELF)
    assert "stand for no anchor" in get_causes(observe_rig(simulator), demo_model)["model"]
    simulator = simulate_site(demo_model.site, 0, mode=Mode.SELF)
    assert "ZigBee radio" in get_causes(observe_rig(simulator), demo_model)["mode"]
    simulator = simulate_site(demo_model.site, 1, mode=Mode.SELF)
    simulator.anchors["000D6F000E29384D"].reboot(-2)
    assert "south-west" in get_causes(observe_rig(simulator), demo_model)["mode"]
    observations = observe_rig(simulate_site(demo_model.site, 1, faults=["mute"]))
    assert "does not answer" in get_causes(observations, demo_model, severity="note")["commands"]


def test_mqtt_receiver_faults_yield_matching_findings(demo_model):
    def get_errors(message_format, receiver_type, seconds, tags=1, **options):
        fleet = Fleet(demo_model.site, message_format, tags, **options)
        return get_causes(observe_receivers([fleet], receiver_type, seconds), demo_model)

    nodes, gateways = Espresense, OpenMqttGateway
    assert get_errors("espresense", nodes, 15) == get_errors("theengs", gateways, 30) == {}
    assert get_errors("openmqttgateway", gateways, 30, every_s=1.1) == {}
    assert list(get_errors("openmqttgateway", gateways, 70)) == ["scans"]
    assert list(get_errors("espresense", nodes, 15, tags=0)) == ["readings"]
    offline = get_errors("espresense", nodes, 15, faults=["flat-battery"])
    assert offline == {"offline": "north-west (000D6F000E292DF9) is offline"}
    assert list(get_causes(observe_receivers([], nodes, 15), demo_model)) == ["receivers"]


def test_default_espresense_settings_yield_report_interval_advice(demo_model):
    def get_notes(message_format):
        observations = observe_receivers(
            [Fleet(demo_model.site, message_format, 2)], Espresense, 15
        )
        return [
            f
            for f in diagnose_observations(observations, Config(), None, None, None)
            if f.verdict == "note"
        ]

    (note,) = get_notes("espresense")
    assert "1000 to espresense/rooms/*/skip_ms/set" in note.remedy
    assert get_notes("espresense-fast") == []


def test_all_detected_tags_are_listed_by_descending_rssi(demo_model):
    observations = observe_receivers([Fleet(demo_model.site, "espresense", 15)], Espresense, 6)
    rssi_values = re.findall(
        r"c0de\w{8} \((-\d+) dBm", get_causes(observations, demo_model, severity="ok")["tags"]
    )
    assert len(rssi_values) == 15
    assert rssi_values == sorted(rssi_values, key=int, reverse=True)


def test_theengs_gateways_sharing_default_name_are_reported(demo_model):
    def observe_gateways(*anchors):
        fleet = Fleet(demo_model.site, "theengs", 1, anchors=anchors)
        return observe_receivers([fleet], OpenMqttGateway, 30, use_default_name)

    def use_default_name(topic):
        return "home/TheengsGateway/" + topic.split("/", 2)[2]

    assert "several gateways" in get_causes(observe_gateways(), demo_model)["names"]
    assert (
        "default name"
        in get_causes(observe_gateways("000D6F000E29384D"), demo_model, severity="note")["names"]
    )


def test_doctor_on_healthy_rig_exits_0_without_side_effects(harness, demo_model):
    harness.start_broker()
    with RigHarness(harness.serial_link) as rig_harness:
        rig_harness.start_simulator(simulate_site(demo_model.site, 2))
        flags = "--model", DEMO_MODEL, "--mqtt", harness.url, "--tag", FIRST_TAG, "--seconds", 1
        result = run_blepos("doctor", "--serial", harness.serial_link, *flags)
    assert result.returncode == 0
    assert "accepts the login" in result.stdout
    assert result.stdout.endswith("All is well.\n")
    assert rig_harness.broadcasts == []
    assert [(m.topic, m.payload) for m in harness.messages] == [("blepos/blepos-doctor", b"")]


def test_doctor_reports_topics_denied_by_acl(harness):
    restricted_port, acl_path = reserve_port(), harness.directory / "acl"
    acl_path.write_text("topic read #\ntopic readwrite blepos/#\n")
    harness.start_broker(
        f"listener {restricted_port} 127.0.0.1\nallow_anonymous true\nacl_file {acl_path}\n"
    )
    (config := harness.directory / "blepos.toml").write_text("[readings]\n[home_assistant]")
    result = run_blepos(
        "doctor",
        "--config",
        config,
        "--mqtt",
        f"mqtt://127.0.0.1:{restricted_port}",
        "--seconds",
        1,
    )
    assert "sends to homeassistant/device/#\n" in result.stdout


def test_receiver_types_are_discovered_from_status_topics(harness):
    harness.start_broker()
    harness.publish("espresense/rooms/hall/status", "online", retain=True)
    harness.publish("home/attic/LWT", "online", retain=True)
    discovered = asyncio.run(discover_receivers(MqttConfig(harness.url), 1))
    assert discovered == {"espresense": ["hall"], "openmqttgateway": ["attic"]}


def test_doctor_reports_each_port_and_broker_failure(harness):
    restricted_port = reserve_port()
    harness.start_broker(f"listener {restricted_port} 127.0.0.1\nallow_anonymous false\n")
    harness.start_simulator()
    ports = "--serial", harness.serial_link, "--serial", harness.directory / "absent"
    with serial.Serial(str(harness.serial_link), exclusive=True):
        result = run_blepos(
            "doctor", *ports, "--mqtt", f"mqtt://me:secret@127.0.0.1:{restricted_port}", "--json"
        )
    assert result.returncode == 1
    causes = [json.loads(line)["cause"] for line in result.stdout.splitlines()]
    for cause, expected_text in zip(
        causes, ("in use", "no such port", "refused the login"), strict=True
    ):
        assert cause.endswith(expected_text)
    assert "secret" not in result.stdout + result.stderr


def test_doctor_reports_permission_error_and_unreachable_broker(demo_model, harness):
    script = "import sys, encodings.idna, concurrent.futures.thread, locale, shutil\n"
    script += "import blepos.cli.doctor\n"  # import before dropping privileges
    script += DROP_PRIVILEGES_SCRIPT.format(groups=[]) if os.geteuid() == 0 else ""
    script += "sys.exit(blepos.cli.main())"
    with RigHarness(harness.serial_link) as rig_harness:
        rig_harness.start_simulator(simulate_site(demo_model.site, 1))
        harness.serial_link.chmod(0o060 if os.geteuid() == 0 else 0)
        if os.geteuid() == 0:
            os.chown(harness.serial_link, 0, 1)
        group = harness.serial_link.group()
        flags = "doctor", "--serial", harness.serial_link.resolve(), "--mqtt", harness.url
        command = sys.executable, "-c", script, *flags
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    expected_remedy = (
        f"add this user to the {group} group" if os.geteuid() == 0 else "only its owner"
    )
    assert f"no permission\n      -> {expected_remedy}" in result.stdout
    assert "cannot be reached" in result.stdout


def test_doctor_and_record_work_with_mqtt_receivers(harness):
    harness.start_broker()
    fleet = "--as", "espresense", "--every", 0.2, "--fault", "flat-battery"
    harness.start_blepos("simulate", "--site", DEMO_SITE, "--mqtt", harness.url, *fleet)
    wait_until(lambda: harness.get_payloads("espresense/devices"))
    flags = "--espresense", "--mqtt", harness.url, "--seconds", 1
    record = harness.start_blepos("record", *flags, "--output", harness.directory / "c")
    result = run_blepos("doctor", *flags)
    assert result.returncode == 1
    assert "3 receivers sent readings" in result.stdout
    assert "000D6F000E292DF9 is offline" in result.stdout
    assert record.wait(30) == 0
    assert "from 3 anchors" in harness.read_log()


def test_doctor_reads_utf_16_configuration(tmp_path):
    (config := tmp_path / "blepos.toml").write_text('[[serial]]\nport = "absent"', "utf-16")
    result = run_blepos("doctor", "--config", config, "--seconds", 0.1)
    assert "no such port" in result.stdout
    assert "Traceback" not in result.stderr
