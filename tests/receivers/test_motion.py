"""Tests of the decoding of the `motion` topic."""

import json
from collections import Counter

import pytest

from blepos.core.identity import IdentityResolver
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import Record
from blepos.receivers.motion import MotionSensors

VALID_FIELDS = {"sensor": "binary_sensor.pir", "zone": " Living  Room", "state": "ON"}


def decode_message(fields, dropped):
    payload = json.dumps(fields).encode()
    record = Record.from_message(12.5, MotionSensors.code, "blepos/motion", payload)
    return InputDecoder(None, IdentityResolver(), dropped).decode_record(record)


def test_message_gives_event_and_no_pipeline_input():
    decoded = decode_message(VALID_FIELDS | {"extra": 1}, Counter())
    assert decoded.motion == (12.5, "binary_sensor.pir", "Living Room", True)
    assert not decoded.inputs


@pytest.mark.parametrize(
    "changes",
    [{"state": "unavailable"}, {"zone": " "}, {"zone": "Away"}, {"zone": "x" * 101}, {"sensor": 3}],
)
def test_invalid_message_is_counted(changes):
    assert decode_message(VALID_FIELDS | changes, dropped := Counter()).motion is None
    assert dropped == {"malformed_message": 1}
