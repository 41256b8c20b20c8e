"""Bytes whose meaning is known from the rig's firmware and the coordinator's manual."""

import pytest

from firmware_protocol import (
    READY,
    Command,
    Decoder,
    Heartbeat,
    Mode,
    Packet,
    Prompt,
    Report,
    commands,
    encode,
    logger,
)
from firmware_protocol.messages import BAUD, REPORTS_PER_S, unpack

EUI = "000D6F000E29384D"
PAYLOAD = bytes.fromhex("424c4c0a 00 be5ca7ced7fe0100 09a80700 00000101 be92bbb0")
REPORT = Report(EUI, 0x1FED7CEA75CBE, 501769, (0, 0, 1, 1), (-66, -110, -69, -80))


def build_frame(payload, suffix=b""):
    return b"\r\nUCAST:%s,%02X=%s%s\r\n" % (EUI.encode(), len(payload), payload, suffix)


def test_report_frame_round_trips():
    assert Decoder().feed(build_frame(PAYLOAD)) == [REPORT]
    assert encode(REPORT) == build_frame(PAYLOAD)


def test_uart_capacity_is_209_reports_per_second():
    assert BAUD // 10 // len(encode(REPORT)) == REPORTS_PER_S == 209


def test_link_quality_suffix_is_skipped():
    assert Decoder().feed(build_frame(PAYLOAD, b",-61,FF")) == [REPORT]


def test_heartbeat_frame_is_decoded():
    assert Decoder().feed(build_frame(b"BLL\n\1")) == [Heartbeat(EUI, Mode.SELF)]


def test_interleaved_prompts_and_reports_are_decoded_in_order():
    stream = b">" + build_frame(PAYLOAD) + b"\r\nSEQ:1F\r\n\r\nERROR:A1\r\n\r\nOK\r\n"
    prompts = [Prompt("SEQ:1F"), Prompt("ERROR:A1"), Prompt("OK")]
    assert Decoder().feed(stream) == [READY, REPORT, *prompts]


def test_foreign_payload_is_delimited_by_length_and_not_parsed():
    stream = b"\r\nRX:0000,C091,07:>\r\nOK\r\n\r\n"
    assert Decoder().feed(stream) == [Packet("RX:0000,C091", b">\r\nOK\r\n")]


@pytest.mark.parametrize(
    "payload",
    [
        b"BLL\n\0AT+UCASTB:19,000D6F0",
        PAYLOAD[:4] + b"\2" + PAYLOAD[5:],
        PAYLOAD[:17] + b"\3" + PAYLOAD[18:],
        PAYLOAD[:24] + b"\0",
        PAYLOAD[:24],
        b"BLL\n\2",
    ],
    ids=["garbage", "mode", "channel", "level", "length", "heartbeat's mode"],
)
def test_invalid_payload_is_dropped_and_counted(payload):
    decoder = Decoder()
    assert unpack(EUI, payload) is None
    assert decoder.feed(build_frame(payload) + build_frame(PAYLOAD)) == [REPORT]
    assert decoder.bad_frames == 1


def test_flow_control_bytes_are_skipped_between_frames_and_kept_within():
    report, decoder = REPORT._replace(clock_ms=0x1113), Decoder()
    assert decoder.feed(b"\x13" + encode(report) + b"\x11" + encode(report)) == [report] * 2
    assert decoder.skipped_bytes == 2


def test_commands_encode_to_known_bytes():
    assert commands.BROADCAST.encode() == b"AT+BCASTB:0C,00\r"
    assert commands.filter_address(REPORT.address).encode().hex() == "4246410abe5ca7ced7fe0100"
    assert commands.RESET_CLOCK.encode() == b"BTR\n" + bytes(8)
    assert [commands.set_mode(mode).name for mode in Mode] == ["BRP", "BSP"]
    assert Command.decode(b"BFE\n") == commands.FILTER_ON


def test_datagrams_match_known_bytes():
    eui = bytes.fromhex("4d38290e006f0d00")
    assert logger.encode_datagram(REPORT) == PAYLOAD[:5] + eui + PAYLOAD[5:]
    assert logger.encode_datagram(Heartbeat(EUI)) == b"BLL\n\0" + eui
    assert logger.decode_datagram(b"BCN\n" + bytes(8)) == logger.SUBSCRIBE
    assert logger.decode_datagram(b"BLL\n") is None


def test_log_row_is_parsed_and_formatted():
    line = "01:02:03:004,1C0DE00000001,A,B,C,D" + ",0,1,2,0,-50,-51,-52,-110" * 4
    row = logger.LogRow.parse(line.split(","))
    assert (row.clock_ms, row.address) == (3_723_004, 0x1C0DE00000001)
    assert (row.channels[3], row.rssi_dbm[3]) == ([0, 1, 2, 0], [-50, -51, -52, -110])
    assert row.format() == line + "\r\n"


def test_invalid_log_row_raises_with_cause():
    with pytest.raises(ValueError, match="3 columns"):
        logger.LogRow.parse(["1", "2", "3"])
    with pytest.raises(ValueError, match="'noon' is not a time"):
        logger.LogRow.parse(["noon"] + ["1"] * 37)
