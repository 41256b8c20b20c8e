"""Checks that docs/schemas is up to date and matches the published payloads."""

import json
import subprocess
import sys
from collections import Counter

from jsonschema import Draft202012Validator
from paho.mqtt.client import topic_matches_sub

from blepos.core.identity import IdentityResolver
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import Record
from blepos.receivers.readings import PlainReadings
from tests.support import ROOT, wait_until

SCHEMAS = ROOT / "docs/schemas"
SCHEMA_BY_PATTERN = {
    "blepos/position/+": "position",
    "blepos/last/+": "position",
    "blepos/node/+/health": "health",
    "blepos/event/+": "event",
    "blepos/occupancy/+": "occupancy",
    "blepos/anchor/+": "anchor",
    "blepos/reports/+": "batch",
    "blepos/node/+/response/+": "response",
    "blepos/node/+/home_assistant/+": "home-assistant",
}


def load_validator(name):
    """Return a validator for schema `name` that also rejects undeclared fields."""
    schema = json.loads((SCHEMAS / f"{name}.json").read_text())
    Draft202012Validator.check_schema(schema)
    for definition in schema["$defs"].values():
        definition["additionalProperties"] = False
    return Draft202012Validator(schema)


def test_committed_schemas_match_generated_schemas(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tools.maintenance.generate_schemas", tmp_path], check=True, cwd=ROOT
    )
    generated, committed = (
        {f.name: f.read_text() for f in d.iterdir()} for d in (tmp_path, SCHEMAS)
    )
    assert committed == generated, "run `python -m tools.maintenance.generate_schemas`"


def test_all_published_payloads_match_their_schemas(harness):
    def get_messages(pattern):
        return [m for m in list(harness.messages) if topic_matches_sub(pattern, m.topic)]

    harness.start_broker()
    harness.start_simulator()
    harness.start_service(
        config='node = {name = "only", share = 0}\nmqtt.requests = true\nhome_assistant = {}\n'
        'tags.keys.id = "c0de00000001"'
    )
    wait_until(harness.get_positions)
    for operation in ("probe", "nonsense"):
        harness.publish(f"blepos/node/only/request/{operation}", '{"id": 1}')
    wait_until(
        lambda: (
            all(map(get_messages, SCHEMA_BY_PATTERN)) and len(get_messages("+/+/+/response/+")) == 2
        )
    )

    unchecked_topics = {m.topic for m in get_messages("blepos/#") if m.payload[:1] in (b"{", b"[")}
    for pattern, name in SCHEMA_BY_PATTERN.items():
        schema = load_validator(name)
        for message in get_messages(pattern):
            schema.validate(json.loads(message.payload))
            unchecked_topics.discard(message.topic)
        assert not schema.is_valid({"no such field": 0})
    assert [topic for topic in unchecked_topics if "/request/" not in topic] == []


def test_reading_schema_is_consistent_with_decoder():
    valid_reading = {"tag": "keys", "anchor": "attic", "rssi": -60.5}
    valid_payloads = [valid_reading, [valid_reading, valid_reading | {"channel": 39, "antenna": 3}]]
    changes = {"tag": " "}, {"anchor": 7}, {"rssi": "-60"}, {"channel": 5}, {"antenna": 16}
    invalid_payloads = [{"tag": "keys"}, *(valid_reading | change for change in changes)]
    decoder, schema = InputDecoder(None, IdentityResolver(), Counter()), load_validator("reading")
    for payload in valid_payloads + invalid_payloads:
        data = json.dumps(payload).encode()
        reports = decoder.decode_record(
            Record.from_message(0, PlainReadings.code, "blepos/reading", data)
        ).reports
        assert schema.is_valid(payload) == (payload in valid_payloads)
        assert bool(reports) == (payload not in invalid_payloads[:3])  # a valid RSSI is still used
