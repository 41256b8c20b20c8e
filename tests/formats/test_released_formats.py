"""A frozen file of each released format. Never regenerate them: add new files instead."""

from collections import Counter
from pathlib import Path

import pytest

from blepos.core.records import Location, ZoneInfo
from blepos.core.site import Site
from blepos.storage.recordings import read_reports
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.reader import read_surveys
from tests.support import run_replay

FIXTURE_DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize("model", ["forest-1.model", "polak-forest-1.model"])
def test_format_1_capture_and_model_give_expected_position(model):
    last_position = run_replay(
        FIXTURE_DIRECTORY / "1.capture", "--model", FIXTURE_DIRECTORY / model
    )[-1]
    assert (
        last_position["tag"],
        last_position["x"],
        last_position["y"],
        last_position["zone"],
    ) == (
        "c0de00000001",
        2.5,
        1.5,
        "cupboard",
    )
    assert last_position["time"] == pytest.approx(1.8e9 + 2, abs=0.5)


def test_format_1_zone_model_gives_expected_zone():
    last_position = run_replay(
        FIXTURE_DIRECTORY / "1.capture", "--model", FIXTURE_DIRECTORY / "zones-1.model"
    )[-1]
    assert (
        last_position["tag"],
        last_position["x"],
        last_position["accuracy"],
        last_position["zone"],
    ) == (
        "c0de00000001",
        None,
        None,
        "east",
    )


def test_format_1_mqtt_capture_decodes_every_message_type():
    reports = read_reports(FIXTURE_DIRECTORY / "mqtt-1.capture", None, dropped := Counter())
    assert [(r.tag, r.anchor[-1], [*r.channels], [*r.rssi_dbm]) for r in reports] == [
        ("irk:6c86d9b76b3f", "0", [0], [-51.5]),
        ("c0de00000002", "1", [0], [-52]),
        ("trolley", "2", [1], [-53]),
        ("c0de00000004", "3", [0, 2], [-54, -55]),
    ]
    assert not +dropped


def test_format_1_survey_can_be_resumed_and_read():
    directory = SurveyDirectory(FIXTURE_DIRECTORY / "survey-1")
    assert [
        (entry.positions, entry.zone, entry.finished) for entry in directory.list_entries()
    ] == [
        ([Location(1, 1)], None, True),
        ([Location(3, 2)], None, True),
        ([], ZoneInfo("cupboard"), False),
    ]
    assert directory.get_next_number() == 5
    assert read_surveys([directory.path], Site("")).points.tolist() == [[1, 1, 0], [3, 2, 0]]
