"""Playback of a rig log."""

import pytest

from blepos.errors import InputError
from blepos.sim.rig import simulate_log
from firmware_protocol import Decoder, Heartbeat, Report


def test_playback_preserves_row_timing_and_timestamps(write_log, office_site):
    rig, decoder = simulate_log(write_log([70_000, 70_105, 72_000, 70_210])), Decoder()
    first_reports = decoder.feed(rig.advance(0.1))
    assert set(first_reports) == {
        Report(eui, 0x1AABBCCDDEEFF, 70_000, (0, 1, 2, 0), (-40,) * 4)
        for eui in office_site.anchors
    }
    assert [report.clock_ms for report in decoder.feed(rig.advance(1.9))] == [70_105] * 4
    assert sorted(r.clock_ms for r in decoder.feed(rig.advance(3))) == [70_210] * 4 + [72_000] * 4
    assert {type(message) for message in decoder.feed(rig.advance(9))} == {Heartbeat}
    assert rig.tags == ["aabbccddeeff"]


def test_clock_reset_in_log_does_not_change_playback_rate(write_log):
    rig = simulate_log(write_log([70_000, 5, 110, 9_000_000]))
    counts = [len(Decoder().feed(rig.advance(until_s))) for until_s in (0.1, 0.2, 0.3, 0.4)]
    assert counts == [4, 4, 4, 4]


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "cause"),
    [
        (b",-41,-41\r", b"\r", "line 2: 36 columns"),
        (b"-41", b"41", "at 0.105 s, a level"),
        (b"2,0,-41", b"2,7,-41", "line 2: a channel"),
        (b"D6F000E285E00", b"hall", "the anchor 'hall' is not an EUI"),
        (b"00:00:00:105", b"noon", "line 2: .* is not a time"),
    ],
)
def test_invalid_row_error_reports_its_location(write_log, valid_text, invalid_text, cause):
    path = write_log([0, 105])
    path.write_bytes(path.read_bytes().replace(valid_text, invalid_text))
    with pytest.raises(InputError, match=f"dist.1m.txt[,:] {cause}"):
        simulate_log(path).advance(1)


def test_empty_log_raises_input_error(write_log):
    with pytest.raises(InputError, match="not a rig log"):
        simulate_log(write_log([]))
