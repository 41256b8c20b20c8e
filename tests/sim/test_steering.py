"""Tag steering, and one site divided among several coordinators."""

import asyncio
import math
import os
from collections import Counter

import numpy as np
import pytest
from structlog.testing import capture_logs

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Anchor, Floor, Site, Zone
from blepos.errors import InputError
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.sim.commands import execute_command, process_commands
from blepos.sim.rig import simulate_site
from firmware_protocol import Decoder, Report
from firmware_protocol.commands import BROADCAST, RESET_CLOCK
from tests.support import simulate_reads

TAG = "c0de00000001"
SQUARE = [(0, 0), (4, 0), (4, 4), (0, 4)]
HOUSE = Site(
    "House",
    floors={"ground": Floor(0), "upstairs": Floor(3)},
    anchors={"1": Anchor(x=0, y=0, floor="ground"), "2": Anchor(x=0, y=0, floor="upstairs")},
    zones={"hall": Zone(SQUARE, "ground"), "bed room": Zone(SQUARE, "upstairs")},
)


def sample_true_positions(rig, from_s, until_s):
    return np.array([rig.truth(TAG, time_s)[:2] for time_s in np.arange(from_s, until_s, 0.1)])


def test_held_tag_sways_slightly_and_history_is_unchanged(office_site):
    rig = simulate_site(office_site, 2)
    rig.advance(8)
    past, other = sample_true_positions(rig, 0, 8), rig.truth(rig.tags[1], 20)
    rig.hold(TAG, 3.5, 2)
    assert 0.01 < np.linalg.norm(sample_true_positions(rig, 8, 20) - (3.5, 2), axis=1).max() < 0.025
    assert (sample_true_positions(rig, 0, 8) == past).all()
    assert rig.truth(rig.tags[1], 20) == other


def test_held_tag_has_strongest_rssi_on_its_floor():
    rig, decoder = simulate_site(HOUSE, 1), Decoder()
    for floor, nearer in (("upstairs", "2"), ("ground", "1")):
        execute_command(rig, f"1, 1, {floor}")
        reports = [m for m in decoder.feed(rig.advance(rig.now_s + 2)) if isinstance(m, Report)]
        assert max(reports[8:], key=lambda report: sum(report.rssi_dbm)).sender == nearer.zfill(16)
        assert rig.truth(TAG, rig.now_s)[2] == floor


def test_walk_is_linear_and_release_is_continuous(office_site):
    rig = simulate_site(office_site, 1)
    rig.hold(TAG, 2, 5)
    assert rig.walk(TAG, 8, 5) == pytest.approx(6)
    assert rig.truth(TAG, 3)[:2] == pytest.approx((5, 5))
    rig.advance(7)
    rig.release(TAG)
    positions = sample_true_positions(rig, 6, 60)
    assert np.linalg.norm(np.diff(positions, axis=0), axis=1).max() < 0.13
    assert np.linalg.norm(positions - (8, 5), axis=1).max() > 3


def test_wandering_tag_covers_zone_without_leaving_it(office_site):
    rig = simulate_site(office_site, 1)
    execute_command(rig, "kitchen")
    positions = sample_true_positions(rig, 0, 60)
    assert office_site.zones["kitchen"].compute_signed_distance_m(positions).min() > 0
    assert (np.ptp(positions, axis=0) > (4, 2.5)).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [("kitchn", "no zone 'kitchn'"), ("1,1,attic", "no floor"), ("9" * 400 + ",1", "not a place")],
)
def test_invalid_steering_command_raises_input_error(command, message):
    with pytest.raises(InputError, match=message):
        execute_command(simulate_site(HOUSE, 1), command)


def test_commands_are_read_to_eof_despite_invalid_lines():
    rig, (read_fd, write_fd) = simulate_site(HOUSE, 1), os.pipe()
    os.write(write_fd, b"bed room\r\n\xff\n\nfree\n-1,.5\nwalk 2,0.5")
    os.close(write_fd)
    with capture_logs() as logs:
        asyncio.run(process_commands(rig, read_fd))
    os.close(read_fd)
    assert Counter(entry["event"] for entry in logs) == {"steered": 4, "order ignored": 1}
    assert rig.truth(TAG, 1) == pytest.approx((0, 0.5, "upstairs"))


def test_coordinators_with_same_seed_share_advertisement_times(office_site):
    def collect_timestamps(anchors, start_s):
        rig = simulate_site(office_site, 2, seed=5, anchors=anchors, start_s=start_s)
        rig.advance(3)
        rig.receive(BROADCAST.encode() + RESET_CLOCK.encode())
        reports = [m for m in Decoder().feed(rig.advance(5)) if isinstance(m, Report)]
        received = {(r.address, r.clock_ms) for r in reports if r.clock_ms < 1900}
        return {r.sender for r in reports}, np.array(sorted(received)), rig.truth(TAG, 30)

    ids = list(office_site.anchors)
    west, east = collect_timestamps(["south-west"], 0), collect_timestamps([ids[1].lower()], 2.34)
    assert (west[0], east[0]) == ({ids[0]}, {ids[1]})
    assert len(west[1]) > 30
    assert abs(west[1] - east[1]).max() <= 1
    assert west[2] == east[2]
    with pytest.raises(InputError, match="no anchor 'attic'"):
        simulate_site(office_site, anchors=["attic"])


@pytest.mark.parametrize("faults", [[], ["wrap"]])
def test_estimated_clock_offsets_match_true_offsets(office_site, faults):
    rig, input = simulate_site(office_site, 1, faults=faults), RigStreamDecoder(Counter())
    assert input.get_clock_offsets_ms() == {}
    for now_s, data in simulate_reads(rig, 5.5):
        input.extract_reports(input.decode_messages(data), now_s)
    clocks_ms = {
        normalize_anchor_id(eui): math.remainder(anchor.read_clock_ms(5.5), 2**32)
        for eui, anchor in rig.anchors.items()
    }
    median_ms = sorted(clocks_ms.values())[1]
    true_ms = {key: clock_ms - median_ms for key, clock_ms in clocks_ms.items()}
    assert input.get_clock_offsets_ms() == pytest.approx(true_ms, abs=4)
