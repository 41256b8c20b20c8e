"""`blepos survey` against the simulator."""

import signal
import subprocess

import pytest

from blepos.core.records import Location
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.reader import read_surveys
from tests.support import DEMO_SITE, run_blepos, wait_until

pytestmark = pytest.mark.long


def build_arguments(harness, *extra_arguments):
    output_directory = harness.directory / "survey"
    return (
        "survey",
        "--serial",
        harness.serial_link,
        "--tag",
        "c0de00000001",
        "--output",
        output_directory,
        *extra_arguments,
    )


def read_entries(harness):
    survey_entries = SurveyDirectory(harness.directory / "survey").list_entries()
    return [(entry.positions, entry.finished) for entry in survey_entries]


def test_point_is_recorded_while_service_holds_port(harness):
    harness.start_broker()
    harness.start_simulator("--fault", "flat-battery")
    harness.start_service()
    wait_until(harness.get_positions)
    result = run_blepos(
        *build_arguments(harness, "--at=-1.5,2", "--seconds", 3, "--site", DEMO_SITE)
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("is silent") == 1
    assert "from 3 anchors" in result.stderr
    assert read_entries(harness) == [([Location(-1.5, 2)], True)]


def test_grid_survey_resumes_after_sigkill_without_data_loss(harness, demo_model):
    harness.start_simulator("--tags", 1)
    grid_arguments = build_arguments(harness, "--area", "0,0,6,2")
    first_process = harness.start_blepos(*grid_arguments, "--seconds", 0.5, stdin=subprocess.PIPE)
    first_process.communicate(b"\n\nu\n", 60)
    assert read_entries(harness) == [([Location(1, 1)], True)]

    second_process = harness.start_blepos(*grid_arguments, "--seconds", 99, stdin=subprocess.PIPE)
    second_process.stdin.write(b"\n")
    second_process.stdin.flush()
    wait_until(lambda: read_entries(harness)[1:] == [([Location(3, 1)], False)])
    second_process.kill()
    assert len(read_surveys([harness.directory / "survey"], demo_model.site).points) == 2

    result = run_blepos(*grid_arguments, "--seconds", 0.5, input="what\n\ns\n")
    assert result.stderr.count("s to skip") == 2
    assert "[2 of 3] Stand at (3, 1)" in result.stderr
    assert "The grid is done" in result.stderr
    assert [finished for _, finished in read_entries(harness)] == [True, False, True]


def test_sigint_exits_130_and_reports_saved_data(harness):
    harness.start_simulator("--tags", 1)
    survey = harness.start_blepos(*build_arguments(harness, "--at", "1,2", "--seconds", 99))
    wait_until(lambda: read_entries(harness) == [([Location(1, 2)], False)])
    survey.send_signal(signal.SIGINT)
    assert survey.wait(60) == 130
    assert "What was heard is kept" in harness.read_log()


@pytest.mark.parametrize(
    ("extra_arguments", "cause"),
    [
        (["--at", "1,2"], "no such port"),
        (["--at", "1;2"], "not 2 numbers"),
        (["--zone", "Away"], "another meaning"),
        ([], "no grid to walk"),
        (["--undo"], "nothing to undo"),
    ],
)
def test_invalid_arguments_exit_2_with_cause(harness, extra_arguments, cause):
    result = run_blepos(*build_arguments(harness, *extra_arguments))
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert read_entries(harness) == []
