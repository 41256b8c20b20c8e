"""Simulated MQTT receivers."""

import json
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.cli import main
from blepos.errors import InputError
from blepos.sim.fleet import Fleet
from blepos.sim.message_formats import MESSAGE_FORMATS
from blepos.sim.privacy import IRK
from blepos.sim.propagation import Propagation
from tests.service.conftest import harness  # noqa: F401
from tests.support import wait_until

TAG = "c0de00000001"


@pytest.fixture(scope="module")
def house_site(office_site):
    return replace(
        office_site, anchors={a.name.replace("-", "_"): a for a in office_site.anchors.values()}
    )


def collect_messages(fleet, seconds):
    return [(p.topic, json.loads(p.payload)) for p in fleet.advance(seconds)]


@pytest.mark.parametrize("form", MESSAGE_FORMATS)
def test_each_message_format_reports_rssi_of_propagation_model(house_site, form):
    fleet = Fleet(house_site, form, 1, every_s=0.25)
    fleet.hold(TAG, 8, 5)
    rssi_by_anchor = {name: [] for name in house_site.anchors}
    for _, receiver, topic, payload in fleet.advance(6):
        reading = json.loads(payload)
        if TAG in topic.lower() or form == "json":
            rssi_by_anchor[receiver].append(reading["rssi"] + reading.get("rxAdj", 0))
    true_dbm = Propagation(house_site).levels_dbm(np.array([[8.0, 5.0]]))[0, :, 0].mean(axis=1)
    assert [np.mean(each) for each in rssi_by_anchor.values()] == pytest.approx(true_dbm, abs=4)
    assert min(map(len, rssi_by_anchor.values())) > 5


def test_espresense_has_expected_interval_offsets_and_auxiliary_messages(house_site):
    fleet = Fleet(house_site, "espresense", 1)
    fleet.hold(TAG, 8, 5)
    messages = collect_messages(fleet, 30)
    counts = Counter(topic for topic, _ in messages)
    assert 6 <= counts[f"espresense/devices/{TAG}/south_west"] <= 12
    assert {p["rxAdj"] for topic, p in messages if TAG in topic} == {0, 2}
    assert counts["espresense/devices/node:south_east/south_west"] >= 6
    assert any(topic.count("/") == 4 for topic in counts)
    assert any(topic.count("/") == 3 and "rssi" not in p for topic, p in messages)
    assert fleet.status_topics["south_west"] == "espresense/rooms/south_west/status"


def test_espresense_3_sends_integer_rssi_without_offset(house_site):
    readings = [
        p for topic, p in collect_messages(Fleet(house_site, "espresense-v3", 1), 1) if TAG in topic
    ]
    assert readings
    assert all(type(p["rssi"]) is int and "rxAdj" not in p for p in readings)


def test_openmqttgateway_uses_uppercase_addresses_and_custom_prefix(house_site):
    fleet = Fleet(house_site, "openmqttgateway", 1, every_s=1, prefix="a/b")
    assert (
        dict(collect_messages(fleet, 3))["a/b/south_west/BTtoMQTT/C0DE00000001"]["id"]
        == "C0:DE:00:00:00:01"
    )
    assert fleet.status_topics["south_west"] == "a/b/south_west/LWT"


def test_json_format_reports_every_antenna_and_channel(house_site):
    topics, payloads = zip(*collect_messages(Fleet(house_site, "json", 1), 1), strict=True)
    assert set(topics) == {"blepos/reading"}
    cells = {(reading["antenna"], reading["channel"]) for each in payloads for reading in each}
    assert cells == {(antenna, channel) for antenna in range(4) for channel in (37, 38, 39)}


def test_espresense_identifies_rotating_tag_by_irk(house_site):
    messages = collect_messages(
        Fleet(house_site, "espresense", 1, every_s=1, faults=["rotating"]), 10
    )
    assert len({p["mac"] for topic, p in messages if f"/irk:{IRK}/" in topic}) == 3
    assert not any(TAG in topic for topic, _ in messages)


def test_output_is_independent_of_advance_step_size(house_site):
    whole, stepped = (Fleet(house_site, "theengs", every_s=1, faults=["loss"]) for _ in range(2))
    assert whole.advance(3) == [p for step in range(301) for p in stepped.advance(step / 100)] != []


def test_unsupported_fault_or_invalid_anchor_id_raises_input_error(house_site):
    with pytest.raises(InputError, match="no fault 'cut'"):
        Fleet(house_site, "json", faults=["cut"])
    with pytest.raises(InputError, match="cannot be in a topic"):
        Fleet(replace(house_site, anchors={"a/b": house_site.anchors["south_west"]}), "json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mqtt mqtt://127.0.0.1:1", "needs --as"),
        ("--link rig --as json", "add --mqtt"),
        ("--mqtt mqtt://127.0.0.1:1 --as json --link rig", "are the rig's"),
        ("--mqtt mqtt://127.0.0.1:1 --as json --prefix a/#", "not a topic"),
        ("--link rig --epoch 5", "date +%s"),
        ("--link rig --steer --tags 0", "no tag to move"),
    ],
)
def test_invalid_simulate_options_exit_2(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["simulate", "--site", "site.toml", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_simulate_command_publishes_accepts_steering_and_goes_offline(
    harness,  # noqa: F811
    office_site_path,
    stop_signal,
):
    truth_path = harness.directory / "truth.csv"
    harness.start_broker()
    process = harness.start_blepos(
        *("simulate", "--site", office_site_path, "--mqtt", harness.url, "--as", "espresense"),
        *("--every", 0.2, "--steer", "--truth", truth_path, "--fault", "flat-battery"),
        stdin=subprocess.PIPE,
    )
    process.stdin.write(b"attic\n30.5,2\n")
    process.stdin.flush()

    def get_statuses(received):
        return sorted(
            {m.topic: m.payload for m in received if m.topic.endswith("/status")}.values()
        )

    wait_until(lambda: harness.get_payloads(f"espresense/devices/{TAG}/"))
    wait_until(lambda: f"{TAG},30.5" in truth_path.read_text())
    late_subscription = harness.subscribe()
    wait_until(lambda: get_statuses(late_subscription) == [b"offline"] + [b"online"] * 3)
    process.send_signal(stop_signal)
    wait_until(lambda: get_statuses(late_subscription) == [b"offline"] * 4)
    assert process.wait(30) == (0 if stop_signal == signal.SIGTERM else -stop_signal)
    assert "there is no zone 'attic'" in harness.read_log()
    assert not [m for m in harness.messages if m.topic.endswith("/000d6f000e292df9")]
