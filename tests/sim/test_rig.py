"""The coordinator and the anchors, with no faults."""

from collections import Counter

import numpy as np
import pytest

from blepos.core.ids import format_address
from blepos.core.site import Anchor, Site
from blepos.errors import InputError
from blepos.sim.propagation import Propagation
from blepos.sim.rig import simulate_site
from blepos.sim.tags import FIRST_ADDRESS
from firmware_protocol import NOT_HEARD_DBM, Command, Decoder, Heartbeat, Mode, Prompt, Report
from firmware_protocol.commands import (
    COORDINATOR_EUI,
    FILTER_OFF,
    FILTER_ON,
    RESET_CLOCK,
    filter_address,
    set_mode,
)


@pytest.mark.parametrize(
    ("written", "responses"),
    [
        (b"AT\r", ["OK"]),
        (b"ats04?\r\n", [COORDINATOR_EUI, "OK"]),
        (b"AT+N\r", ["+N=COO,20,3,5A17,3C9E41D07B62A8F5", "OK"]),
        (b"ATS12=0C11\rATS12?\r", ["OK", "0C11", "OK"]),
        (b"ATS10A=1\rATS10?\r", ["OK", "0400", "OK"]),
        (b"ATS04=00\rATS12=zz\rAT+BCASTB:\r", ["ERROR:05"] * 3),
        (b"AT+DANCE\r\xff\xfe\r", ["ERROR:02"] * 2),
        (b"AT+BCASTB:0C,00\rBTR", [">"]),
        (b"AT+BCASTB:0C,00\r" + Command("XYZ", 13).encode(), [">", "OK"]),
    ],
)
def test_at_commands_receive_expected_responses(create_host, written, responses):
    host = create_host()
    host.rig.receive(written)
    assert [prompt.text for prompt in host.read_messages(0.1, Prompt)] == responses


def test_prompt_register_bit_appends_hop_rssi_and_lqi(create_host):
    host = create_host()
    host.rig.receive(b"ATS0F6=1\r")
    assert host.rig.advance(1).endswith(b",-52,FF\r\n")


def test_ninth_broadcast_in_eight_seconds_is_rejected(create_host):
    host = create_host()
    host.broadcast_commands(*map(filter_address, range(1, 10)))
    responses = [prompt.text for prompt in host.read_messages(8, Prompt)]
    assert responses == [">", "OK"] * 8 + [">", "ERROR:A1"]
    assert host.anchors[0].filter_address == 8
    host.broadcast_commands(filter_address(9))
    assert host.anchors[0].filter_address == 9


def test_address_filter_passes_only_configured_address(create_host):
    host = create_host(3)
    host.broadcast_commands(FILTER_ON)
    assert Counter(m.sender for m in host.read_messages(4.1, Heartbeat)) == dict.fromkeys(
        host.rig.anchors, 2
    )
    assert not host.read_messages(1, Report)
    host.broadcast_commands(filter_address(FIRST_ADDRESS + 1))
    assert {report.address for report in host.read_messages(1, Report)} == {FIRST_ADDRESS + 1}
    host.broadcast_commands(FILTER_OFF)
    assert {format_address(r.address) for r in host.read_messages(1, Report)} == set(host.rig.tags)


def test_clocks_differ_until_reset_and_then_drift_apart(create_host):
    host = create_host()
    assert np.diff(sorted(anchor.read_clock_ms(0) for anchor in host.anchors)).min() > 1000
    host.broadcast_commands(RESET_CLOCK)
    timestamp_counts = Counter(report.clock_ms for report in host.read_messages(1, Report))
    assert max(timestamp_counts) < 1000
    assert timestamp_counts.most_common(1)[0][1] == 4
    assert 0 < np.ptp([anchor.read_clock_ms(3600) for anchor in host.anchors]) <= 72


def test_mode_change_pauses_anchors_and_drops_commands(create_host):
    host = create_host()
    host.broadcast_commands(set_mode(Mode.SELF), FILTER_ON)
    assert not host.read_messages(3.35, (Report, Heartbeat))
    assert host.read_messages(1, Heartbeat) == [
        Heartbeat(eui, Mode.SELF) for eui in host.rig.anchors
    ]
    assert not host.anchors[0].filter_on
    host.broadcast_commands(set_mode(Mode.REMOTE))
    host.read_messages(0.35)  # the tag still sends its pending reports
    assert not host.read_messages(1.4, Report)
    assert host.read_messages(0.3, Report)
    host.broadcast_commands(set_mode(Mode.REMOTE))
    assert len(host.read_messages(0.5, Report)) > 12


def test_interval_hop_rate_and_miss_rate_match_parameters(create_host):
    host = create_host()
    reports = [r for r in host.read_messages(60, Report) if r.sender == host.anchors[0].eui]
    assert set(np.diff([report.clock_ms for report in reports])) <= set(range(99, 112))
    rssi_dbm = np.array([report.rssi_dbm for report in reports])
    channels = np.array([report.channels for report in reports])
    detected = rssi_dbm > NOT_HEARD_DBM
    assert 0.02 < 1 - detected.mean() < 0.05
    assert rssi_dbm[detected].min() >= -97
    assert not channels[~detected].any()
    hopped = (np.diff(channels, axis=0) != 0)[detected[1:] & detected[:-1]]
    assert hopped.mean() == pytest.approx(105 / 133, abs=0.03)


def test_rssi_matches_true_position_and_tag_gain(create_host, office_site):
    host = create_host(3, seed=5)
    host.broadcast_commands(RESET_CLOCK)
    propagation, errors_db = Propagation(office_site), {tag: [] for tag in host.rig.tags}
    for report in host.read_messages(5, Report):
        tag = format_address(report.address)
        xy = np.array([host.rig.truth(tag, report.clock_ms / 1000)[:2]])
        cells = propagation.levels_dbm(xy)[0, propagation.anchors.index(report.sender)]
        errors_db[tag] += list(report.rssi_dbm - cells[range(4), report.channels])
    for errors, gain_offset_db in zip(errors_db.values(), [0, 0, -4], strict=True):
        assert np.median(abs(np.array(errors) - gain_offset_db)) < 0.9


def test_saturated_uart_drops_reports_evenly_and_still_responds(create_host):
    host = create_host(20)
    host.read_messages(1)
    reports = host.read_messages(10, Report)
    assert len(reports) == pytest.approx(2090, abs=1)
    assert min(Counter(report.sender for report in reports).values()) > 400
    host.rig.receive(b"AT\r")
    assert host.read_messages(0.5, Prompt) == [Prompt("OK")]
    assert host.rig.uart.lost_frames > 0


def test_zero_reports_per_second_disables_rate_limit(create_host):
    assert len(create_host(1000, reports_per_s=0).read_messages(0.5, Report)) > 17_000


def test_output_depends_on_seed_and_not_on_step_size(create_host):
    whole, stepped = (create_host(8, faults=["late", "cut"]).rig for _ in range(2))
    stream = whole.advance(3)
    assert b"".join(stepped.advance(n / 77) for n in range(232)) == stream
    assert create_host(8, faults=["late", "cut"], seed=1).rig.advance(3) != stream


def test_large_site_reports_from_most_anchors_with_tags_on_all_floors(tower_site):
    rig = simulate_site(tower_site, 1000)
    assert len({message.sender for message in Decoder().feed(rig.advance(2))}) > 80
    assert {rig.truth(tag, 0)[2] for tag in rig.tags} == set(tower_site.floors)


@pytest.mark.parametrize(
    ("anchors", "cause"),
    [({"a": Anchor()}, "no anchor with x and y"), ({"hall": Anchor(x=0, y=0)}, "not an EUI")],
)
def test_site_without_valid_rig_anchors_raises_input_error(anchors, cause):
    with pytest.raises(InputError, match=cause):
        simulate_site(Site("Bare", anchors=anchors))
