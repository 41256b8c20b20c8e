"""Tests that ids, keys and messages mean here what they mean to the programs that write them."""

import base64
import random
from collections import Counter

import pytest

from blepos.core.identity import parse_irk, redact_secrets
from blepos.core.records import Report
from blepos.core.site import Anchor, Site
from blepos.receivers.espresense import Espresense
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.readings import PlainReadings
from blepos.storage.config import Config, TagConfig, validate_tags
from tests.receivers.test_intake import (
    BEACON,
    IRK,
    PRIVATE_ADDRESS,
    UUID,
    decode_tag_ids,
    make_espresense_message,
    make_gateway_message,
    make_intake,
    make_message,
)

NOW = 1_800_000_000.0
KEY = bytes.fromhex(IRK)
HEX_SPELLINGS = [
    KEY.hex(","),
    KEY.hex(",").upper().replace(",", ", "),
    f"hex:{KEY.hex(',')}",
    f'"IRK"=hex:{KEY[:8].hex(",")},\\\n  {KEY[8:].hex(",")}',
    f"<{KEY.hex(' ', 4)}>",
    ", ".join(f"0x{byte:02x}" for byte in KEY),
    f"0x{IRK}",
]


@pytest.mark.parametrize("text", HEX_SPELLINGS)
def test_key_notations_are_accepted_as_irk(text):
    assert parse_irk(text) == KEY


@pytest.mark.parametrize(
    "text",
    [
        *HEX_SPELLINGS,
        str(list(KEY)),
        base64.b64encode(KEY).decode().rstrip("="),
        base64.urlsafe_b64encode(b"\xfb\xff" + KEY[2:]).decode(),
    ],
)
def test_key_notations_are_rejected_as_id_without_being_echoed(text):
    (error,) = validate_tags({"phone": TagConfig(text)})
    assert "IRK" in error
    assert text not in error


def test_random_keys_in_registry_notation_are_redacted():
    rng = random.Random(0)
    for key in (rng.randbytes(16) for _ in range(300)):
        assert redact_secrets(f"id = {key.hex(',')};") == "id = ***;"


@pytest.mark.parametrize("id", ["living_room_tablet_tag", "KitchenDrawerKeyFob001", UUID])
def test_long_ids_are_not_taken_for_keys(id):
    assert not [*validate_tags({"tag": TagConfig(id)})]


@pytest.mark.parametrize("id", [UUID, UUID.upper(), f"iBeacon:{UUID}"])
def test_uuid_alone_matches_one_ibeacon(id):
    tag = TagConfig(id)
    assert not [*validate_tags({"phone": tag})]
    other_beacon = BEACON.replace("-3-12", "-3-13")
    messages = [
        make_espresense_message(BEACON),
        make_gateway_message(uuid=UUID, major=3, minor=12),
        make_espresense_message(other_beacon, mac="e0a1b2c3d4e6"),
    ]
    assert decode_tag_ids(make_intake(phone=tag), *messages) == [*tag.ids * 2, other_beacon]
    table_report = Report(0, 0, BEACON, "hall", [0], [-60])
    identities = Config(tags={"phone": tag}).build_identities()
    assert [report.tag for report in identities.resolve_reports([table_report])] == tag.ids


@pytest.mark.parametrize("value", ["nan", "-nan", "inf", "-inf", "ovf", "NaN", "Infinity"])
def test_non_finite_value_in_another_field_keeps_the_reading(value):
    payload = f'{{"id":"inf nan","name":"a \\" nan","rssi":-71,"distance":{value},"raw":{value}}}'
    record = make_message(Espresense.code, "espresense/devices/keys/hall", payload.encode())
    decoded = make_intake().decode_record(record)
    assert [(report.tag, *report.rssi_dbm) for report in decoded.reports] == [("inf nan", -71)]
    assert decoded.advertised_names == (("inf nan", 'a " nan'),)


def test_non_finite_rssi_is_malformed():
    record = make_message(Espresense.code, "espresense/devices/keys/hall", b'{"rssi":nan}')
    assert not make_intake(dropped := Counter()).decode_record(record).reports
    assert dropped == {"malformed_message": 1}


@pytest.mark.parametrize(
    ("anchor_ids", "expected"), [(["Кухня", "hall"], ["кухня"]), (["Кухня", "Зал"], []), ([], [])]
)
def test_empty_node_name_matches_the_only_anchor_without_ascii_letters(anchor_ids, expected):
    session = Espresense.session_class(0, "nodes")
    site = Site("Home", anchors=dict.fromkeys(anchor_ids, Anchor()))
    decoder = InputDecoder(site, Config().build_identities(), session.dropped)
    record = make_message(Espresense.code, "espresense/devices/keys/", {"rssi": -70})
    assert [report.anchor for report in decoder.decode_record(record).reports] == expected
    causes = " ".join(diagnostic.cause for diagnostic in session.get_diagnostics(site))
    assert ("no ASCII letters" in causes) == (not expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"id": "58:2D:34:10:20:30"}, False),
        ({"id": "00:1A:7D:DA:71:13"}, False),
        ({"id": PRIVATE_ADDRESS}, True),
        ({"id": "58:2D:34:10:20:30", "mac_type": 1}, True),
        ({"id": PRIVATE_ADDRESS, "mac_type": 0}, False),
    ],
)
def test_address_with_vendor_prefix_is_public_unless_its_type_differs(fields, expected):
    (report,) = make_intake().decode_record(make_gateway_message(**fields)).reports
    assert report.rotates == expected


def decode_reading_times(decoder, arrival, *times):
    readings = [{"tag": "keys", "anchor": "hall", "rssi": -60, "time": time} for time in times]
    record = make_message(PlainReadings.code, "blepos/reading", readings, arrival)
    return [report.time for report in decoder.decode_record(record).reports]


@pytest.mark.parametrize("time", [NOW - 1, (NOW - 1) * 1000, "2027-01-15T07:59:59Z"])
def test_plain_reading_is_dated_by_its_time(time):
    assert decode_reading_times(make_intake(), NOW, time, NOW) == [NOW - 1, NOW]


def test_backlog_of_old_readings_is_counted_as_stale():
    decoder = make_intake(dropped := Counter())
    for index in range(590):
        assert not decode_reading_times(decoder, NOW + index / 50, NOW - 600 + index)
    assert decode_reading_times(decoder, NOW + 12, NOW + 12) == [NOW + 12]
    assert dropped == {"stale": 590}


@pytest.mark.parametrize("offset_s", [-3600, 45, -NOW])
def test_constantly_wrong_clock_is_corrected(offset_s):
    decoder = make_intake()
    times = [decode_reading_times(decoder, NOW + s, NOW + s + offset_s) for s in range(20)]
    assert times[6:] == [[NOW + s] for s in range(6, 20)]


def test_invalid_time_is_malformed():
    assert not decode_reading_times(make_intake(dropped := Counter()), NOW, "last night")
    assert dropped == {"malformed_message": 1}
