"""Frozen captures of format 2. Never regenerate them: add new files instead."""

import math
from collections import Counter
from pathlib import Path

from blepos.core.identity import IdentityResolver
from blepos.core.method import AnchorOffset
from blepos.core.records import Report, Status
from blepos.receivers.espresense import Espresense
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import RIG_CODE
from blepos.storage.recordings import read_decoded_inputs, read_initial_state

FIXTURE_DIRECTORY, START_TIME = Path(__file__).parent, 1.8e9


def decode_capture(name):
    return list(
        read_decoded_inputs(
            FIXTURE_DIRECTORY / name, InputDecoder(None, IdentityResolver(), Counter()), Counter()
        )
    )


def test_service_capture_decodes_to_expected_inputs_and_calibration():
    first, second = decode_capture("service-2.capture")
    assert [*first.inputs, *second.inputs] == [
        Status(START_TIME, "", None, math.inf, 30),
        Status(START_TIME, "hall", True, START_TIME + 6.5, 30),
        Status(START_TIME + 1, "attic", False, math.inf, 150),
        Report(START_TIME + 1, START_TIME + 0.75, "keys", "hall", [0, 2], [-60, -110]),
        Report(START_TIME + 1, START_TIME + 1, "4a0000000001", "hall", [0], [-71.25], None, 15),
    ]
    assert second.anchor_reports == [
        Report(START_TIME + 1, START_TIME + 1, "attic", "hall", [0], [-80])
    ]
    assert read_initial_state(FIXTURE_DIRECTORY / "service-2.capture").calibration.drift == {
        "hall": AnchorOffset(4.5, -70)
    }


def test_raw_capture_decodes_port_and_broker_connection_events():
    decoded = decode_capture("raw-2.capture")
    assert [(h.record.kind, h.record.port, h.record.connected) for h in decoded] == [
        (RIG_CODE, 1, False),
        (Espresense.code, 0, True),
        (RIG_CODE, 1, None),
    ]
    assert decoded[2].liveness_signals == [("d6f000e29384d", True)]
