"""The symptom of each injected fault, as observed by a host."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from blepos.errors import InputError
from blepos.sim.faults import FAULTS
from blepos.sim.privacy import compute_private_address
from blepos.sim.tags import FIRST_ADDRESS
from blepos.sim.uart import simulate_baud_mismatch
from firmware_protocol import NOT_HEARD_DBM, Heartbeat, Prompt, Report
from firmware_protocol.commands import (
    ASK_NETWORK,
    FILTER_OFF,
    FILTER_ON,
    RESET_CLOCK,
    filter_address,
)


def get_timestamps_ms(reports, anchor):
    return np.array([report.clock_ms for report in reports if report.sender == anchor.eui])


@pytest.fixture
def baseline_messages(create_host):
    return create_host().read_messages(20)


def test_no_faults_produce_no_corruption_or_loss(create_host):
    host = create_host(3)
    assert all(isinstance(message, Report) for message in host.read_messages(30))
    assert (host.decoder.bad_frames, host.decoder.skipped_bytes) == (0, 0)
    assert host.rig.uart.lost_frames == 0


def test_cut_fault_truncates_some_frames(create_host, baseline_messages):
    host = create_host(faults=["cut"])
    assert (
        0.95 * len(baseline_messages) < len(host.read_messages(20, Report)) < len(baseline_messages)
    )
    assert host.decoder.bad_frames > 0


def test_noise_fault_adds_bytes_without_losing_reports(create_host, baseline_messages):
    host = create_host(faults=["noise"])
    assert host.read_messages(20, Report) == baseline_messages
    assert host.decoder.skipped_bytes > 50


def test_garbage_fault_adds_bad_frames_without_losing_reports(create_host, baseline_messages):
    host = create_host(faults=["garbage"])
    stream = host.rig.advance(20)
    assert host.decoder.feed(stream) == baseline_messages
    assert host.decoder.bad_frames == stream.count(b"=BLL\n\0AT+UCASTB:19") > 0


def test_stuck_fault_disables_last_anchor_after_one_bad_frame(create_host):
    host = create_host(faults=["stuck"])
    assert len({message.sender for message in host.read_messages(5.5)}) == 4
    assert {message.sender for message in host.read_messages(30)} == set(list(host.rig.anchors)[:3])
    assert host.decoder.bad_frames == 1


def test_underflow_fault_produces_timestamp_just_below_wraparound(create_host):
    host = create_host(faults=["underflow"])
    timestamps_ms = get_timestamps_ms(host.read_messages(6), host.anchors[0])
    assert timestamps_ms.max() >= 2**32 - 6
    assert timestamps_ms[timestamps_ms.argmax() + 1] < 110


def test_wild_stamp_fault_offsets_few_timestamps_by_minutes(create_host, baseline_messages):
    pairs = zip(
        create_host(faults=["wild-stamp"]).read_messages(20), baseline_messages, strict=True
    )
    offsets_ms = [abs(a.clock_ms - b.clock_ms) for a, b in pairs if a != b]
    assert 0 < len(offsets_ms) < 20
    assert min(offsets_ms) >= 600_000


def test_reboot_fault_resets_clock_and_filter_of_first_anchor(create_host):
    host = create_host(2, faults=["reboot"])
    host.broadcast_commands(filter_address(FIRST_ADDRESS), FILTER_ON)
    host.read_messages(5.1)
    reports = host.read_messages(3)
    assert 1400 <= get_timestamps_ms(reports, host.anchors[0])[0] < 1510
    unfiltered = {r.sender for r in reports if isinstance(r, Report) and r.address != FIRST_ADDRESS}
    assert unfiltered == {host.anchors[0].eui}


def test_missed_reset_fault_leaves_second_anchor_clock_unchanged(create_host):
    host = create_host(faults=["missed-reset"])
    host.broadcast_commands(RESET_CLOCK)
    assert {r.sender for r in host.read_messages(1, Report) if r.clock_ms > 1000} == {
        host.anchors[1].eui
    }


def test_drift_fault_makes_second_anchor_clock_gain(create_host):
    host = create_host(faults=["drift"])
    host.broadcast_commands(RESET_CLOCK)
    reports = host.read_messages(40, Report)
    first, second = (get_timestamps_ms(reports, anchor)[370] for anchor in host.anchors[:2])
    assert second - first == pytest.approx(12, abs=2)


def test_wrap_fault_wraps_every_anchor_clock(create_host):
    host = create_host(faults=["wrap"])
    reports = host.read_messages(7)
    for anchor in host.anchors:
        steps_ms = np.diff(get_timestamps_ms(reports, anchor))
        assert steps_ms.min() < 0
        assert (steps_ms % 2**32).max() < 112


def test_split_fault_divides_reports_without_losing_readings(create_host, baseline_messages):
    def count_readings(reports):
        return Counter(
            (report.sender, *reading)
            for report in reports
            for reading in zip(range(4), report.channels, report.rssi_dbm, strict=True)
            if reading[2] > NOT_HEARD_DBM
        )

    host = create_host(faults=["split"])
    reports = host.read_messages(20.2)
    assert count_readings(reports) >= count_readings(baseline_messages)
    assert 1 <= np.diff(get_timestamps_ms(reports, host.anchors[0])).min() <= 6


def test_overflow_fault_drops_21_consecutive_reports_of_one_anchor(create_host, baseline_messages):
    lost = set(baseline_messages) - set(create_host(faults=["overflow"]).read_messages(20))
    assert len(lost) == 21
    assert len({report.sender for report in lost}) == 1
    assert np.ptp([report.clock_ms for report in lost]) < 21 * 110


def test_loss_fault_drops_about_5_percent_of_reports(create_host, baseline_messages):
    assert (
        0.92 < len(create_host(faults=["loss"]).read_messages(20)) / len(baseline_messages) < 0.98
    )


def test_pause_fault_stops_output_for_3_and_9_seconds(create_host):
    arrivals_s = [time_s for time_s, _ in create_host(faults=["pause"]).read_timed_reports(40)]
    assert [round(b - a) for a, b in pairwise(arrivals_s) if b - a > 0.2] == [3, 9]


def test_late_fault_delays_some_reports_by_seconds(create_host):
    host = create_host(faults=["late"])
    host.broadcast_commands(RESET_CLOCK)
    delays_s = np.array([time_s - r.clock_ms / 1000 for time_s, r in host.read_timed_reports(30)])
    assert 0.005 < (delays_s > 0.1).mean() < 0.04
    assert 1.5 < delays_s.max() < 3.2


def test_mute_fault_ignores_commands_and_keeps_reporting(create_host):
    host = create_host(faults=["mute"])
    host.broadcast_commands(FILTER_ON)
    assert not host.read_messages(1, Prompt)
    assert host.read_messages(1, Report)


def test_passers_by_fault_floods_uart_until_filter_is_enabled(create_host):
    host = create_host(faults=["passers-by"])
    reports = host.read_messages(5, Report)
    assert len(reports) > 1000
    assert len({report.address for report in reports}) > 100
    host.broadcast_commands(filter_address(FIRST_ADDRESS), FILTER_ON)
    host.read_messages(1)
    assert [report.address for report in host.read_messages(1, Report)][:32] == [FIRST_ADDRESS] * 32


def test_wrong_baud_fault_garbles_output_and_ignores_commands(create_host):
    host = create_host(faults=["wrong-baud"])
    host.broadcast_commands(FILTER_ON)
    assert not host.read_messages(2)
    assert host.decoder.skipped_bytes > 5000
    assert not host.anchors[0].filter_on
    assert simulate_baud_mismatch(b"\x00\xff\x55") == b"\x00\xe0" + b"\xe0" * 5


def test_no_network_fault_rejects_broadcasts_and_sends_no_reports(create_host):
    host = create_host(faults=["no-network"])
    host.rig.receive(ASK_NETWORK.encode())
    host.broadcast_commands(RESET_CLOCK)
    assert host.read_messages(5) == list(map(Prompt, ["+N=NoPAN", "OK", ">", "ERROR:93"]))


def test_flat_battery_fault_disables_last_anchor(create_host):
    host = create_host(faults=["flat-battery"])
    assert {message.sender for message in host.read_messages(5)} == set(list(host.rig.anchors)[:3])


def test_dead_antenna_fault_disables_exactly_one_antenna(create_host):
    host = create_host(faults=["dead-antenna"])
    reports = host.read_messages(2, Report)
    active_antennas = {
        (r.sender, n) for r in reports for n in range(4) if r.rssi_dbm[n] > NOT_HEARD_DBM
    }
    assert len(active_antennas) == 15
    assert (host.anchors[0].eui, 2) not in active_antennas


def test_filtered_fault_sends_only_heartbeats_until_filter_is_disabled(create_host):
    host = create_host(faults=["filtered"])
    assert {type(message) for message in host.read_messages(3)} == {Heartbeat}
    host.broadcast_commands(FILTER_OFF)
    assert host.read_messages(1, Report)


def test_moved_fault_attenuates_second_anchor_by_10_db(create_host, baseline_messages):
    host = create_host(faults=["moved"])
    before = {(r.sender, r.clock_ms): max(r.rssi_dbm) for r in baseline_messages}
    drops = {
        (r.sender, before[r.sender, r.clock_ms] - max(r.rssi_dbm)) for r in host.read_messages(3)
    }
    assert drops == set(zip(host.rig.anchors, (0, 10, 0, 0), strict=True))


def test_rotating_fault_produces_resolvable_private_addresses(create_host):
    assert compute_private_address(0x708194) == 0x2_7081_940D_FBAA  # the specification's example
    addresses = {r.address for r in create_host(2, faults=["rotating"]).read_messages(10, Report)}
    addresses.remove(FIRST_ADDRESS + 1)
    assert len(addresses) == 3
    assert all(a == compute_private_address(a >> 24 & 0x3FFFFF | 0x400000) for a in addresses)


def test_all_transient_faults_combined_still_deliver_reports(create_host):
    assert len(create_host(faults=FAULTS).read_messages(30, Report)) > 3000


def test_unknown_fault_name_raises_input_error(create_host):
    with pytest.raises(InputError, match="no fault 'rain'; use one of: cut, noise"):
        create_host(faults=["rain"])
