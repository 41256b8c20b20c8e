"""`blepos questions`, and `train` with `--labels` and `--motion`."""

import json
import re

import numpy as np
import pytest

from blepos.cli import main
from blepos.core.records import Position
from blepos.storage.model_file import read_model
from tests.support import run_pipeline
from tools.common.household import Household
from tools.common.motion_sensors import Family, write_inputs
from tools.common.sites import create_house_site


@pytest.fixture(scope="module")
def family():
    return Family.simulate(Household(create_house_site()), 4 * 3600, person_count=2)


@pytest.fixture(scope="module")
def inputs(family, tmp_path_factory):
    return write_inputs(family, tmp_path_factory.mktemp("inputs"))


def run_command(capsys, *arguments):
    exit_code = main([*map(str, arguments)])
    return exit_code, *capsys.readouterr()


def compute_hit_rate(family, model_path):
    """Return the hit rate on new readings along the route that the tag took."""
    reports = family.home.generate_reports(family.tags["phone"], "phone")
    events = run_pipeline(read_model(model_path), reports)
    positions = [event for event in events if isinstance(event, Position)]
    time = np.array([position.time for position in positions])
    is_hit = family.get_true_zones("phone", time) == [position.zone for position in positions]
    return np.average(is_hit[:-1], weights=np.diff(time))


@pytest.mark.long
def test_answers_and_motion_each_improve_the_model(family, inputs, tmp_path, capsys):
    arguments = "--site", inputs.site, "--learn", inputs.recording
    (labels := tmp_path / "labels.csv").write_text("tag,from,to,zone\n")
    for _ in range(2):
        options = "--labels", labels, "--count", 6, "--json"
        _, output, _ = run_command(capsys, "questions", *arguments, *options)
        questions = [*map(json.loads, output.splitlines())]
        assert len(questions) == 6
        with labels.open("a") as file:
            for question in questions:
                answer = family.answer_question(question["tag"], question["from"], question["to"])
                print(*answer[:3], answer.zone or "", sep=",", file=file)
    start, nodes = family.tags["phone"]
    true_zones = family.get_true_zones("phone", start + np.arange(len(nodes)))
    limit_without_labels = np.isin(true_zones, [*family.home.site.anchors]).mean()
    for options in ["--labels", labels], ["--motion", inputs.motion]:
        model_path = tmp_path / "home.model"
        assert run_command(capsys, "train", *arguments, *options, "--output", model_path)[0] == 0
        assert compute_hit_rate(family, model_path) > limit_without_labels + 0.05


@pytest.mark.long
def test_learned_duration_includes_readings_with_inferred_labels(inputs, tmp_path, capsys):
    arguments = "--site", inputs.site, "--learn", inputs.recording, "--motion", inputs.motion
    _, output, _ = run_command(capsys, "train", *arguments, "--output", tmp_path / "home.model")
    learned_minutes = int(re.search(r"It learned from (\d+) min", output)[1])
    assert learned_minutes == pytest.approx(4 * 60, rel=0.1)


def test_questions_are_a_table_by_default(inputs, capsys):
    exit_code, output, _ = run_command(capsys, "questions", "--learn", inputs.recording)
    heading, *rows = output.splitlines()
    assert (exit_code, heading.split()[:3]) == (0, ["tag", "from", "to"])
    assert [row.split()[0] for row in rows] == ["phone"] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("questions", "--learn: "),
        ("questions --learn day.csv --count 101", "--count: over the limit of 100"),
        ("train --site site.toml --labels a.csv --output out", "--labels: it describes a"),
        ("train --site site.toml --motion a.csv --output out", "--motion: it describes a"),
    ],
)
def test_invalid_options_exit_2(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exit_code, output, error = run_command(capsys, *arguments.split())
    assert (exit_code, output) == (2, "")
    assert message in error
