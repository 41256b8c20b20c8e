"""The service side of the scanner integration. tests/in_home_assistant tests both sides."""

import json
import random
import tomllib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blepos.core.identity import generate_private_address
from blepos.receivers.home_assistant import HomeAssistantScanners, Scanner
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import Record
from blepos.service.home_assistant.areas import CopyScanners
from blepos.storage.config import Config, TagConfig
from blepos.storage.edits.toml_editor import TomlEditor
from blepos.storage.site import read_site
from tests.support import wait_until

IRK = bytes.fromhex("ec0234a357c8ad05341010a60a397d9b")
BEACON = "iBeacon:5a1c0e77-42b9-4d0f-8c33-61aa90d2e4b7-1-7"
SOFA, BED = "AA:00:00:00:00:01", "AA:00:00:00:00:02"


def decode_message(name, payload, tags=None, dropped=None, decoder=None):
    decoder = decoder or InputDecoder(
        None, Config(tags=tags or {}).build_identities(), Counter() if dropped is None else dropped
    )
    data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return decoder.decode_record(
        Record.from_message(10, HomeAssistantScanners.code, f"b/scanners/{name}", data)
    )


def test_device_id_prefers_listed_id_then_stable_id():
    def resolve_tag(address, ids, **tags):
        (report,) = decode_message(
            "device", {"address": address, "ids": ids, "levels": [[SOFA, -60]]}, tags
        ).reports
        return report.tag, report.rotates

    assert resolve_tag("C0:DE:00:00:00:01", [BEACON]) == ("c0de00000001", False)
    assert resolve_tag("C0:DE:00:00:00:01", [BEACON], a=TagConfig(BEACON)) == (BEACON, False)
    assert resolve_tag("41:00:00:00:00:01", [BEACON]) == (BEACON, False)
    assert resolve_tag("41:00:00:00:00:01", []) == ("410000000001", True)
    assert resolve_tag("70:81:94:0D:FB:AA", [], a=TagConfig(irk=IRK.hex()))[0].startswith("irk:")


@pytest.mark.parametrize(
    ("receives_packet", "rssi_dbm", "is_flagged"),
    [
        (lambda rng, _: rng.random() < 30 / 320, -65, True),
        (lambda rng, _: rng.random() < 30 / 320, -93, False),
        (lambda rng, _: rng.random() < 0.7, -65, False),
        (lambda _, second: second % 3 == 0, -65, False),
    ],
    ids=["short scan window", "distant", "lossy", "every 3 s"],
)
def test_doctor_reports_proxy_that_rarely_listens(receives_packet, rssi_dbm, is_flagged):
    def decode_at(time, name, payload):
        data = json.dumps(payload).encode()
        return decoder.decode_record(
            Record.from_message(time, HomeAssistantScanners.code, f"b/scanners/{name}", data)
        )

    scanners = [{"id": id, "name": id, "alive": True, "area": "A"} for id in (SOFA, BED)]
    for rng in map(random.Random, range(20)):
        decoder = InputDecoder(None, Config().build_identities(), Counter())
        session = HomeAssistantScanners.session_class(0, "scanners")
        session.handle_input(decode_at(0, "list", {"scanners": scanners, "senders": ["a"]}))
        for second in range(15):
            for number in range(4):
                levels = [[SOFA, -70], *[[BED, rssi_dbm]] * receives_packet(rng, second)]
                device = {"address": f"C0:DE:00:00:00:0{number}", "levels": levels}
                session.handle_input(decode_at(second, "device", device))
        session.end_session(15)
        findings = [str(d) for d in session.get_diagnostics(None) if "rarely listens" in str(d)]
        assert ["02 rarely listens" in finding for finding in findings] == [True] * is_flagged


def test_scanner_is_alive_only_while_forwarding_is_requested():
    scanners = [{"id": SOFA, "name": "", "alive": True}, {"id": BED, "name": "", "alive": False}]

    decoder = InputDecoder(None, Config().build_identities(), Counter())

    def decode_statuses(scanners, senders):
        decoded = decode_message(
            "list", {"scanners": scanners, "senders": senders}, decoder=decoder
        )
        return [(status.anchor[-1], status.alive) for status in decoded.statuses]

    assert decode_statuses(scanners, []) == []
    assert ("1", True) in decode_statuses(scanners, ["us"])
    assert ("1", False) in decode_statuses([], [])  # a restart before the status expires


json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["ids", "name", "battery", "millivolts"]), json_values))
def test_valid_rssi_is_used_despite_invalid_optional_fields(extra_fields):
    decoded = decode_message(
        "device", {"address": SOFA, "levels": [[BED, -60], [SOFA, -70]], **extra_fields}
    )
    assert [report.rssi_dbm for report in decoded.reports] == [(-60,), (-70,)]


@given(st.sampled_from(["list", "device"]), json_values | st.binary(max_size=20))
def test_malformed_payload_is_counted(name, payload):
    assert decode_message(name, payload, dropped=(dropped := Counter())).reports == []
    assert dropped == {"malformed_message": 1}


def copy_scanners(text, *scanners, previous_scanners=()):
    CopyScanners([*scanners], {scanner.id: scanner for scanner in previous_scanners}, True).apply(
        site := TomlEditor(text)
    )
    return site.text


def test_local_edit_is_overwritten_only_by_change_in_home_assistant():
    sofa, bed = Scanner(SOFA, "Proxy", True, "Living Room"), Scanner(BED, "Proxy", True, "away")
    text = f'name = "Home"\n[anchors.{SOFA.replace(":", "").lower()}]  # mine\nzone = "lounge"\n'
    first_result = copy_scanners(text, sofa, bed)
    assert first_result.startswith(text)
    assert [*tomllib.loads(first_result)["anchors"].values()] == [
        {"zone": "lounge", "name": "Proxy"},
        {"name": "Proxy 00:02", "zone": "Away"},
    ]
    renamed, moved = Scanner(SOFA, "Sofa", True, sofa.area), Scanner(SOFA, "Proxy", True, "Den")
    assert "lounge" in copy_scanners(first_result, renamed, previous_scanners=[sofa, bed])
    assert copy_scanners(
        first_result, moved, previous_scanners=[sofa, bed]
    ) == first_result.replace("lounge", "Den")
    assert copy_scanners(text, Scanner(BED, "Retired", True), previous_scanners=[bed]) == text


def test_area_maps_to_existing_zone_name_without_adding_floors():
    text = 'name = "Home"\nzones.living_room.polygon = [[0, 0], [1, 0], [1, 1]]\n'
    scanners = (
        Scanner(SOFA, "a", True, "Living Room", "Down"),
        Scanner(BED, "b", True, "Loft", "Up"),
    )
    site = tomllib.loads(copy_scanners(text, *scanners))
    assert site["anchors"] == {SOFA: {"name": "a", "zone": "living_room"}, BED: {"name": "b"}}
    assert "floors" not in site


name_strategy = st.sampled_from(["away", " ", "a", "A", SOFA, BED, "客厅"]) | st.text(max_size=3)


@given(
    st.lists(
        st.builds(
            Scanner,
            st.sampled_from([SOFA, BED]),
            name_strategy,
            st.just(True),
            name_strategy,
            name_strategy,
        )
    )
)
def test_arbitrary_scanner_names_produce_valid_site_file(tmp_path_factory, scanners):
    (path := tmp_path_factory.getbasetemp() / "scanned.toml").write_text(
        copy_scanners('name = ""', *scanners)
    )
    assert read_site(path).anchors.keys() == {scanner.id for scanner in scanners}


def test_service_requests_listed_tags_and_resolves_addresses_without_sending_irk(harness):
    def publish_scanner_list():
        scanners = [
            {"id": id, "name": area, "area": area, "alive": True}
            for id, area in {SOFA: "Lounge", BED: "Bedroom"}.items()
        ]
        harness.publish(
            "blepos/scanners/list", json.dumps({"scanners": scanners, "senders": ["x"]})
        )

    def is_in_the_bedroom():
        publish_scanner_list()
        device = {"address": "70:81:94:0D:FB:AA", "levels": [[SOFA, -88], [BED, -55]]}
        harness.publish("blepos/scanners/device", json.dumps(device))
        return "Bedroom" in harness.get_payloads("blepos/zone/phone")

    harness.start_broker()
    config = f'[home_assistant_scanners]\n[tags]\nphone.irk = "{IRK.hex()}"\nkeys.id = "{SOFA}"'
    daemon = harness.start_service(config=config, model=None, serial=False)
    request = json.loads(wait_until(lambda: harness.get_payloads("blepos/scanners/wanted"))[0])
    assert (request["ids"][0], request["others"], request["has_keys"]) == (
        "aa0000000001",
        False,
        True,
    )
    harness.publish("blepos/scanners/prands", '["708194"]')
    addresses = json.loads(wait_until(lambda: harness.get_payloads("blepos/scanners/addresses"))[0])
    assert addresses == [
        "7081940dfbaa",
        generate_private_address(IRK[::-1], bytes.fromhex("708194")),
    ]
    wait_until(is_in_the_bedroom)
    assert read_site(harness.directory / "site.toml").anchors[BED].zone == "Bedroom"
    assert not any(IRK.hex()[:8].encode() in message.payload for message in harness.messages)
    daemon.terminate()
    wait_until(lambda: json.loads(harness.get_payloads("blepos/scanners/wanted")[-1])["ids"] == [])
