"""Tests of decoding MQTT receivers' messages and gateway batches, and of tag identities."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from blepos.core.identity import IdentityResolver, derive_irk_id, normalize_identity, parse_irk
from blepos.core.ids import normalize_anchor_id
from blepos.core.pipeline import Pipeline
from blepos.core.records import Report
from blepos.core.site import Anchor, Site
from blepos.errors import InputError
from blepos.receivers.espresense import Espresense
from blepos.receivers.forwarded import ForwardedInput, encode_batch
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import Record
from blepos.receivers.openmqttgateway import OpenMqttGateway
from blepos.receivers.readings import PlainReadings
from blepos.receivers.registry import RECEIVER_TYPES_BY_CODE
from blepos.storage.config import Config, TagConfig, validate_tags
from firmware_protocol import Report as WireReport
from firmware_protocol import encode
from tests.support import filter_positions

# The sample data of the Bluetooth Core Specification, volume 3, part H.
IRK, PRIVATE_ADDRESS = "ec0234a357c8ad05341010a60a397d9b", "7081940dfbaa"
UUID = "0f3a9c52-77b1-4e08-a6d4-51c2be90f713"
BEACON = f"iBeacon:{UUID}-3-12"
NODE_BEACON = "iBeacon:e5ca1ade-f007-ba11-0000-000000000000-148-3561"
SHARED_ID = "apple:1005:9-26"
MAC = "d0a1b2c3d4e5"


def make_intake(dropped=None, **tags):
    dropped = Counter() if dropped is None else dropped
    return InputDecoder(None, Config(tags=tags).build_identities(), dropped)


def make_message(source, topic, payload, arrival=10.0):
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return Record.from_message(arrival, source, topic, payload)


def make_espresense_message(id, **fields):
    fields = {"id": id, "mac": MAC, "rssi": -70} | fields
    return make_message(Espresense.code, f"espresense/devices/{id}/hall", fields)


def make_gateway_message(**fields):
    fields = {"id": "D0:A1:B2:C3:D4:E5", "rssi": -70} | fields
    return make_message(OpenMqttGateway.code, "home/Hall/BTtoMQTT/undecoded", fields)


def make_rig_record(address, address_type=3):
    report = WireReport(
        "000D6F000E29384D", address_type << 48 | int(address, 16), 5, (0,) * 4, (-60,) * 4
    )
    return Record(10.0, 0, encode(report))


def decode_tag_ids(intake, *records):
    return [report.tag for record in records for report in intake.decode_record(record).reports]


def test_espresense_decodes_measured_rssi_in_both_versions():
    (old,) = make_intake().decode_record(make_espresense_message("keys", rssi=-71)).reports
    (new,) = (
        make_intake().decode_record(make_espresense_message("keys", rssi=-91.25, rxAdj=20)).reports
    )
    assert (old.tag, old.anchor, old.rssi_dbm, old.mean_over_s) == ("keys", "hall", (-71,), 0)
    assert (new.time, new.rssi_dbm, new.mean_over_s) == (10.0, (-71.25,), 15)


def test_unlisted_shared_id_resolves_to_address():
    shared = make_espresense_message("apple:1005:9-26")
    assert decode_tag_ids(make_intake(), shared) == [MAC]
    assert decode_tag_ids(make_intake(phone=TagConfig("apple:1005:9-26")), shared) == [
        "apple:1005:9-26"
    ]


def test_irk_takes_precedence_over_shared_id():
    intake = make_intake(a=TagConfig(SHARED_ID), b=TagConfig(irk=IRK))
    records = (
        make_espresense_message(SHARED_ID, mac=PRIVATE_ADDRESS),
        make_espresense_message(SHARED_ID, mac="4000000000aa"),
    )
    assert (
        decode_tag_ids(intake, *records, *records) == [derive_irk_id(parse_irk(IRK)), SHARED_ID] * 2
    )


def test_listed_shared_id_tracks_one_device_across_address_rotation():
    intake = make_intake(dropped := Counter(), phone=TagConfig(SHARED_ID))
    first_address, second_address, other_address = "400000000001", "400000000002", "4000000000ff"
    matched = []
    for now in range(0, 120, 5):
        for mac in (
            [first_address] * (now < 40) + [second_address] * (40 <= now < 80) + [other_address]
        ):
            record = replace(make_espresense_message(SHARED_ID, mac=mac), arrival=now)
            (report,) = intake.decode_record(record).reports
            assert report.rotates == (report.tag != SHARED_ID)
            matched += [(now, mac)] * (report.tag == SHARED_ID)
    assert matched == [(t, first_address) for t in range(0, 40, 5)] + [
        (t, second_address) for t in range(50, 80, 5)
    ]
    assert dropped["shared_id"] == 24 + 2


@pytest.mark.parametrize("listed", [f"tile:{MAC}", f"known:{MAC}", f"Tile:{MAC.upper()}", MAC])
def test_id_containing_address_matches_that_address(listed):
    records = (
        make_rig_record(MAC),
        make_gateway_message(),
        make_espresense_message(f"known:{MAC}"),
        make_espresense_message(f"tile:{MAC}"),
    )
    assert (
        decode_tag_ids(make_intake(keys=TagConfig(listed)), *records)
        == [normalize_identity(listed)] * 4
    )


@pytest.mark.parametrize(
    ("requested_id", "record"),
    [
        (SHARED_ID, make_espresense_message(SHARED_ID)),
        ("D0:A1:B2:C3:D4:E5", make_espresense_message(f"tile:{MAC}")),
        (BEACON, make_gateway_message(uuid=UUID.replace("-", ""), major=3, minor=12)),
        (f"iBeacon:{UUID}-03-012", make_espresense_message(BEACON)),
        (f"irk:{IRK}", make_rig_record(PRIVATE_ADDRESS)),
    ],
)
def test_tag_given_on_command_line_resolves_like_listed_tag(requested_id, record):
    name = (config := Config()).add_tag(requested_id)
    assert decode_tag_ids(InputDecoder(None, config.build_identities(), Counter()), record) == [
        config.resolve_tag_id(name)
    ]
    assert name == requested_id or IRK not in name


@pytest.mark.parametrize(
    "id", ["iBeacon:*", f"iBeacon:{UUID}-3", f"{BEACON}00000", "apple:*", "node:hall", NODE_BEACON]
)
def test_unmatchable_id_is_rejected(id):
    (error,) = validate_tags({"keys": TagConfig(id)})
    with pytest.raises(InputError, match=re.escape(error.partition("; ")[2])):
        Config().add_tag(id)


def test_default_config_tracks_only_fixed_addresses_and_unique_ids():
    def get_tracked_ids(config):
        intake = InputDecoder(None, config.build_identities(), Counter())
        reports = [report for record in records for report in intake.decode_record(record).reports]
        return [report.tag for report in reports if config.settings.is_tracked(report)]

    phone, public = "4a0000000001", "582d34000001"
    rotating = (
        make_rig_record(phone),
        make_rig_record("0a0000000001"),
        make_espresense_message(SHARED_ID, mac=phone),
        make_espresense_message("md:0075:24", mac=phone),
        make_espresense_message(f"samsung:{phone}", mac=phone),
        make_gateway_message(id=phone),
        make_message(
            PlainReadings.code, "blepos/reading", {"tag": phone, "anchor": "a", "rssi": -60}
        ),
    )
    fixed = (
        make_rig_record(MAC),
        make_rig_record(public, address_type=0),
        make_espresense_message(public, mac=public),
        make_gateway_message(id=public, mac_type=0),
        make_espresense_message("watch", mac=phone),
        make_gateway_message(id=phone, uuid=UUID.replace("-", ""), major=3, minor=12),
    )
    records = rotating + fixed
    assert get_tracked_ids(Config()) == [MAC, public, public, public, "watch", BEACON]
    assert get_tracked_ids(Config(tags={"keys": TagConfig(MAC)})) == [MAC]
    assert get_tracked_ids(Config(tags={})) == []
    assert len(get_tracked_ids(Config(tags={}, track_unlisted=True))) == len(records)


@pytest.mark.parametrize(
    ("name", "node_slug"),
    [("Living Room", "living_room"), ("Kid's Room", "kid_s_room"), ("Café #2: up", "caf_2_up")],
)
def test_node_slug_matches_anchor_id_or_name(name, node_slug):
    def resolve_anchor(site, *model_anchors):
        record = make_message(
            Espresense.code, f"espresense/devices/keys/{node_slug}", {"rssi": -60}
        )
        return (
            InputDecoder(site, IdentityResolver(), Counter(), model_anchors)
            .decode_record(record)
            .reports[0]
            .anchor
        )

    key = normalize_anchor_id(name)
    assert resolve_anchor(Site("", anchors={name: Anchor()})) == resolve_anchor(None, key) == key
    assert resolve_anchor(Site("", anchors={"n1": Anchor(name)})) == "n1"
    assert resolve_anchor(None, key, node_slug) == node_slug


def test_node_advertisements_are_anchor_rssi_and_not_tags():
    decoded = make_intake().decode_record(make_espresense_message("node:attic", rssi=-80, rxAdj=20))
    (anchor_report,) = decoded.anchor_reports
    assert (decoded.reports, anchor_report.tag, anchor_report.anchor, anchor_report.rssi_dbm) == (
        [],
        "attic",
        "hall",
        (-60,),
    )
    node = make_gateway_message(uuid="e5ca1adef007ba110000000000000000", major=148, minor=3561)
    assert decode_tag_ids(make_intake(), node) == []


def test_battery_fields_are_decoded_with_report():
    def decode_batteries(record):
        return [*make_intake(keys=TagConfig(MAC)).decode_record(record).batteries]

    assert decode_batteries(make_espresense_message("keys", batt=0, mV=2950)) == [(MAC, 0, 2.95)]
    assert decode_batteries(make_gateway_message(volt=3.1)) == [(MAC, None, 3.1)]
    assert (
        decode_batteries(make_gateway_message(volt=0))
        == decode_batteries(make_espresense_message("keys", batt=255))
        == []
    )


@pytest.mark.parametrize(
    "invalid_value", [b"null", b'"x"', b"[1]", b"{}", b"NaN", b"1e999", b'"\xff\n"']
)
def test_valid_rssi_is_used_despite_invalid_optional_fields(invalid_value):
    for kind, topic, valid_fields, keys in [
        (Espresense, f"espresense/devices/{MAC}/hall", {}, "name batt mV distance"),
        (OpenMqttGateway, "home/hall/BTtoMQTT/x", {"id": MAC}, "uuid major mac_type volt name"),
        (PlainReadings, "blepos/reading", {"tag": MAC, "anchor": "hall"}, "channel antenna name"),
    ]:
        for key in keys.split():
            payload = (
                json.dumps(valid_fields | {"rssi": -61, key: "odd"})
                .encode()
                .replace(b'"odd"', invalid_value)
            )
            (report,) = make_intake().decode_record(make_message(kind.code, topic, payload)).reports
            assert (report.tag, report.anchor, [*report.rssi_dbm]) == (MAC, "hall", [-61])


def test_message_relayed_by_theengs_is_dropped():
    def decode_anchors(name, device, rssi, arrival):
        topic, fields = f"home/{name}/BTtoMQTT/{device}", {"id": MAC, "rssi": rssi}
        decoded = intake.decode_record(make_message(OpenMqttGateway.code, topic, fields, arrival))
        return [report.anchor for report in decoded.reports]

    intake = make_intake(dropped := Counter())
    assert decode_anchors("attic", "undecoded", -70, 10.0) == ["attic"]
    assert decode_anchors("pi", MAC, -70, 10.1) == []
    assert decode_anchors("pi", MAC, -55, 10.2) == decode_anchors("pi", MAC, -70, 15) == ["pi"]
    assert dropped == {"relayed_message": 1}


def test_reading_declares_running_mean_window():
    reading = {"tag": MAC, "anchor": "a", "rssi": -60.5}
    records = (
        make_message(PlainReadings.code, "r", reading | extra_fields)
        for extra_fields in ({}, {"mean_over_s": 8})
    )
    assert [make_intake().decode_record(record).reports[0].mean_over_s for record in records] == [
        0,
        8,
    ]


def test_gateway_tag_id_is_address_from_id_or_mac_field():
    by_uuid = make_gateway_message(id=UUID.replace("-", ""), mac="D0:A1:B2:C3:D4:E5")
    assert decode_tag_ids(make_intake(), make_gateway_message(), by_uuid) == [MAC, MAC]
    assert make_intake().decode_record(make_gateway_message()).reports[0].anchor == "hall"


@pytest.mark.parametrize("listed", [BEACON, BEACON.upper(), "D0:A1:B2:C3:D4:E5"])
def test_tag_has_same_id_from_every_receiver_type(listed):
    records = (
        make_espresense_message(BEACON),
        make_gateway_message(uuid=UUID.replace("-", ""), major=3, minor=12),
        make_gateway_message(),
        make_rig_record(MAC),
        make_message(
            PlainReadings.code, "blepos/reading", {"tag": MAC, "anchor": "a", "rssi": -60}
        ),
    )
    assert (
        decode_tag_ids(make_intake(keys=TagConfig(listed)), *records)
        == [normalize_identity(listed)] * 5
    )


@pytest.mark.parametrize(
    "tag",
    [
        TagConfig(irk=IRK),
        TagConfig(irk=bytes.fromhex(IRK)[::-1].hex().upper()),
        TagConfig(irk="m305CqYQEDQFrchXozQC7A=="),
        TagConfig(id=f"irk:{IRK}"),
    ],
)
def test_irk_in_any_encoding_resolves_for_every_receiver_type(tag):
    records = (
        make_rig_record(PRIVATE_ADDRESS),
        make_espresense_message(f"irk:{IRK}"),
        make_gateway_message(id=PRIVATE_ADDRESS),
    )
    intake, id = make_intake(phone=tag), derive_irk_id(parse_irk(IRK))
    assert decode_tag_ids(intake, *records) == [id] * 3
    assert decode_tag_ids(intake, make_rig_record("7081940dfbab")) == ["7081940dfbab"]


def test_irk_is_hashed_when_record_is_created():
    record = make_espresense_message(f"irk:{IRK}", irk=IRK.upper())
    assert IRK[:8].encode() not in record.data.lower()
    assert decode_tag_ids(make_intake(), record) == [derive_irk_id(bytes.fromhex(IRK))]


def test_plain_readings_of_one_anchor_make_one_report():
    link = {"tag": "FE:D7:CE:A7:5C:BE", "anchor": "A"}
    rows = [link | {"rssi": -60, "channel": 39}, link | {"rssi": -65.5, "antenna": 2, "channel": 1}]
    (report,) = (
        make_intake()
        .decode_record(make_message(PlainReadings.code, "blepos/reading", rows))
        .reports
    )
    assert (report.tag, report.anchor) == ("fed7cea75cbe", "a")
    assert (report.channels, report.rssi_dbm) == ([2, 0, 1], [-60, -110, -65.5])


@pytest.mark.parametrize(
    ("source", "topic"),
    [
        (Espresense.code, "espresense/rooms/hall/status"),
        (OpenMqttGateway.code, "home/Hall/LWT"),
        (PlainReadings.code, "blepos/reading/hall/status"),
    ],
)
def test_offline_status_message_is_decoded(source, topic):
    (status,) = make_intake().decode_record(make_message(source, topic, b"offline")).statuses
    assert (status.anchor, status.alive) == ("hall", False)


def test_foreign_and_malformed_messages_are_counted():
    intake = make_intake(dropped := Counter())
    foreign = (
        make_espresense_message(NODE_BEACON),
        make_espresense_message("keys", rssi=None),
        make_gateway_message(rssi=None),
    )
    bad = [b"", b"{", b"[]", b'{"rssi":"loud"}', b'{"rssi":1e999}', b'{"x":' + b"[" * 99_999]
    malformed = [
        make_message(Espresense.code, "espresense/devices/a/b", payload) for payload in bad
    ]
    assert decode_tag_ids(intake, *foreign, *malformed) == []
    assert dropped == {"foreign_message": 3, "malformed_message": 6}


def test_reports_that_worker_would_reject_are_dropped_at_intake():
    intake = make_intake(dropped := Counter())
    invalid_records = (
        make_gateway_message(mac=" "),
        make_gateway_message(mac="\0" * 60),
        make_espresense_message("keys", rssi=-200, rxAdj=-200),
        make_message(Espresense.code, "espresense/devices/keys/:", {"rssi": -60}),
    )
    assert (decode_tag_ids(intake, *invalid_records), dropped) == ([], {"malformed_message": 4})


def test_forwarded_report_age_is_independent_of_gateway_clock():
    def measure_age_s(steady_s, arrival):
        report = Report(5.0, 4.97, "tag", "a", (0, 2), (-60, -110))
        batch = encode_batch("hall", [report], 5.0, steady_s)
        (decoded_report,) = intake.decode_record(
            make_message(ForwardedInput.code, "blepos/reports/0", batch, arrival)
        ).reports
        assert (
            decoded_report.tag,
            decoded_report.anchor,
            decoded_report.channels,
            decoded_report.rssi_dbm,
        ) == (
            "tag",
            "a",
            [0, 2],
            [-60, -110],
        )
        return decoded_report.arrival - decoded_report.time

    intake = make_intake()
    assert measure_age_s(4_294_967.0, 100.0) == pytest.approx(0.03)
    assert measure_age_s(4_294_968.0, 101.0) == pytest.approx(0.03, abs=1e-3)  # wraparound
    assert measure_age_s(4_294_969.0, 107.0) == pytest.approx(5.03, abs=1e-3)  # network delay


json_values = st.recursive(
    st.none() | st.integers() | st.floats(-300, 300) | st.text(max_size=5) | st.just("a0"),
    lambda inner: st.lists(inner, max_size=6),
    max_leaves=8,
)
PAYLOAD_KEYS = [
    "id",
    "mac",
    "rssi",
    "rxAdj",
    "uuid",
    "major",
    "tag",
    "anchor",
    "antenna",
    "channel",
]


@settings(max_examples=150)
@given(
    st.sampled_from(list(RECEIVER_TYPES_BY_CODE)),
    st.dictionaries(st.sampled_from(PAYLOAD_KEYS), json_values),
    st.floats(-200, 200),
)
def test_no_message_raises_or_gives_nan(demo_model, source, fields, rssi):
    anchor = demo_model.anchors[0]
    fields = {"id": "x", "tag": "x", "anchor": anchor, "rssi": rssi} | fields
    decoded = make_intake().decode_record(
        make_message(source, f"home/{anchor}/BTtoMQTT/{anchor}", fields)
    )
    pipeline = Pipeline(demo_model)
    for position in filter_positions(pipeline.push(decoded.reports) + pipeline.finish()):
        assert abs(position.x) + abs(position.y) + position.accuracy < 1e6


def test_alias_is_case_insensitive_and_its_address_survives_reload():
    config = Config(tags={"keys": TagConfig("My-Keys")})
    intake = InputDecoder(None, config.build_identities(), Counter())
    assert decode_tag_ids(intake, make_espresense_message("my-keys")) == ["My-Keys"]
    intake.apply_configuration(None, config.build_identities())
    assert decode_tag_ids(intake, make_rig_record(MAC)) == ["My-Keys"]


def test_reading_may_identify_anchor_by_name(demo_model):
    reading = {"tag": MAC, "anchor": "South-West", "rssi": -60}
    intake = InputDecoder(demo_model.site, Config().build_identities(), Counter())
    (report,) = intake.decode_record(
        make_message(PlainReadings.code, "blepos/reading", reading)
    ).reports
    assert report.anchor == demo_model.anchors[0]
