"""Zone evaluation: the metrics, and the `evaluate` command."""

import csv
import json
import re

import numpy as np
import pytest

from blepos.cli import main
from blepos.research.evaluation.zone_score import NO_ESTIMATE, ZoneScore
from tests.support import DEMO_MODEL, REAL_DATA, ROOT

RSSI_BY_ZONE = {"hall": (-55, -85), "den": (-85, -55), "porch": (-70, -95)}  # at `east` and `west`


def score_sequence(truth, predicted, probability=np.nan, time=None, run=0):
    """Score `predicted` against `truth`: one letter per second, and "." for no estimate."""
    count = len(truth)
    zones = (
        np.array([None if z == "." else z for z in text], object) for text in (truth, predicted)
    )
    time = np.arange(count) if time is None else np.array(time)
    return ZoneScore.from_estimates(
        run + np.zeros(count), time, *zones, probability + np.zeros(count)
    )


def test_known_sequence_gives_expected_hit_rate_delay_and_false_changes():
    truth = "a" * 30 + "b" * 30 + "c" * 5 + "a" * 35
    predicted = "a" * 10 + "cc" + "a" * 22 + "b" * 33 + "A" * 33
    metrics = score_sequence(truth, predicted).compute_metrics()
    assert metrics["hit_rate"] == pytest.approx(1 - (2 + 4 + 5 + 2) / 100)
    assert metrics["hit_rate_by_zone"] == pytest.approx((61 / 65 + 26 / 30 + 0) / 3)
    assert (metrics["visits"], metrics["delay_s"]) == (2, 3)  # 4 s and 2 s; c is passed through
    assert metrics["false_changes_per_hour"] == 36  # into c, but not back out of it
    assert score_sequence(truth, predicted).to_json()["confusion_s"]["c"] == {"b": 5}


def test_zone_is_held_until_timeout_or_end_of_run():
    assert score_sequence("a" * 41, "a" + "." * 40).to_json()["confusion_s"] == {
        "a": {"a": 31, NO_ESTIMATE: 10}
    }
    assert score_sequence("aa", "a.", run=np.array([0, 1])).hit_rate == 0.5


def test_hit_rate_is_weighted_by_time():
    assert score_sequence("aaaaa", "bbbaa", time=[0.2, 0.5, 0.9, 2, 10]).hit_rate == 0.9


def test_calibration_compares_predicted_probability_with_hit_rate():
    result = score_sequence("a" * 20, "aaaaaaaabb" + "ab" * 5, np.repeat([0.8, 0.99], 10))
    assert np.allclose(result.calibration, [(0.8, 0.8, 10), (0.99, 0.5, 10)])
    assert result.compute_metrics()["calibration_error"] == pytest.approx(0.49 / 2)
    assert score_sequence("aa", "aa").compute_metrics()["calibration_error"] is None


@pytest.fixture(scope="module")
def survey_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("people"), np.random.default_rng(0)
    for person in "ab":
        rows = [
            f"{second + 0.3},wrist,{anchor},{rng.normal(dbm, 2):.0f},{zone}"
            for second, zone in enumerate(np.repeat([*RSSI_BY_ZONE], 60))
            for anchor, dbm in zip(("east", "west"), RSSI_BY_ZONE[zone], strict=True)
        ]
        (directory / f"{person}.csv").write_text(
            "\n".join(["time,tag,anchor,rssi,zone", *rows, ""])
        )
    return directory


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        return main([str(word) for word in arguments]), *capsys.readouterr()

    return run_command


def test_zone_survey_without_site_is_compared_with_proximity(run_cli, survey_directory, tmp_path):
    options = "--split", "surveyor", "--jobs", 1, "--json", "--report", tmp_path
    exit_code, out, err = run_cli("evaluate", survey_directory, *options)
    zone_result, proximity_result = json.loads(out)
    assert (exit_code, zone_result["method"], zone_result["rank"], proximity_result["method"]) == (
        0,
        "zones",
        1,
        "proximity",
    )
    assert "Evaluating zones, proximity on 2 folds" in err
    assert zone_result["rooms"]["seconds"] == proximity_result["rooms"]["seconds"] == 2 * 179
    assert zone_result["rooms"]["hit_rate"] > 0.9
    # Two anchors, two zones.
    assert proximity_result["rooms"]["hit_rate"] == pytest.approx(2 / 3, abs=0.02)
    html = (tmp_path / "index.html").read_text()
    assert re.search(r'"verdict">The best at zones is “zones”: right (9\d|100)%', html)
    assert "<dt>--split</dt><dd>surveyor</dd>" in html


def test_zones_are_scored_with_no_survey_and_with_no_labels(run_cli, survey_directory, tmp_path):
    methods = "--method", "zones-unsurveyed", "--method", "zones-unlabelled"
    arguments = "evaluate", survey_directory, *methods, "--split", "surveyor", "--jobs", 1, "--json"
    exit_code, _, err = run_cli(*arguments)
    assert exit_code == 2
    assert "no anchor has a `zone`" in err
    east_zone, west_zone = (max(RSSI_BY_ZONE, key=lambda z: RSSI_BY_ZONE[z][n]) for n in (0, 1))
    (site_path := tmp_path / "site.toml").write_text(
        f'name = "Flat"\nanchors.east.zone = "{east_zone}"\nanchors.west.zone = "{west_zone}"\n'
    )
    results = json.loads(run_cli(*arguments, "--site", site_path)[1])
    assert len(results) == 2
    for result in results:  # only the zones with an anchor can be right
        assert result["rooms"]["hit_rate"] == pytest.approx(2 / len(RSSI_BY_ZONE), abs=0.05)
        assert result["rooms"]["calibration_error"] > 0


def test_zone_model_predictions_match_replay(run_cli, survey_directory, tmp_path):
    model, predictions, test_path = tmp_path / "m", tmp_path / "p.csv", survey_directory / "b.csv"
    assert run_cli("train", survey_directory / "a.csv", "--output", model)[0] == 0
    replayed = [
        json.loads(line) for line in run_cli("replay", test_path, "--model", model)[1].splitlines()
    ]
    exit_code, out, _ = run_cli(
        "evaluate", test_path, "--model", model, "--predictions", predictions, "--jobs", 1
    )
    assert exit_code == 0
    assert "What model named in each zone" in out
    with predictions.open() as file:
        rows = [row for row in csv.DictReader(file) if row["method"] == "model"]
    assert len(rows) == 179
    for row, position in zip(rows, replayed[1:], strict=True):
        assert row["estimate_zone"] == (position["zone"] or "elsewhere")
        assert float(row["probability"] or 0) == pytest.approx(
            position["probability"] or 0, abs=1e-3
        )


def test_coordinate_model_is_scored_on_zone_only_walk(run_cli, tmp_path):
    rssi_by_anchor = {"south-west": -48, "south-east": -78, "north-east": -82, "north-west": -72}
    rows = (
        f"{n / 2},t,{a},{dbm},Workshop\n" for n in range(40) for a, dbm in rssi_by_anchor.items()
    )
    (walk_path := tmp_path / "walk.csv").write_text("time,tag,anchor,rssi,zone\n" + "".join(rows))
    rows = json.loads(
        run_cli("evaluate", walk_path, "--model", DEMO_MODEL, "--json", "--jobs", 1)[1]
    )
    assert {row["method"]: row["rooms"]["hit_rate"] for row in rows} == {"proximity": 1, "model": 1}
    assert rows[0]["mean_m"] is None


def test_segment_split_covers_every_zone_and_stress_preserves_duration(run_cli, survey_directory):
    def evaluate_zones(*options):
        arguments = (
            "evaluate",
            survey_directory / "a.csv",
            "--method",
            "proximity",
            "--json",
            "--jobs",
            1,
        )
        return json.loads(run_cli(*arguments, *options)[1])[0]["rooms"]

    baseline, without_anchor, thinned = (
        evaluate_zones(),
        evaluate_zones("--drop-anchor", "west"),
        evaluate_zones("--thin", 10),
    )
    assert baseline["seconds"] == without_anchor["seconds"] == thinned["seconds"] == 179
    assert baseline["visits"] == 2  # the folds' segments are rejoined into one walk
    assert baseline["confusion_s"]["den"].get("den", 0) > 50
    assert "den" not in without_anchor["confusion_s"]["den"]
    assert thinned["delay_s"] > baseline["delay_s"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--split", "points"], "use --split stretches"),
        (["--method", "forest"], "gives no x and y"),
        (["--split", "surveyor"], "a file from each person"),
    ],
)
def test_options_unsupported_by_zone_survey_exit_2_with_message(
    run_cli, survey_directory, options, expected_message
):
    exit_code, out, err = run_cli("evaluate", survey_directory / "a.csv", *options)
    assert (exit_code, out) == (2, "")
    assert expected_message in err


def test_zone_model_is_scored_on_zone_labels_of_mixed_survey(run_cli):
    formats = ROOT / "tests/formats"
    options = "--model", formats / "zones-1.model", "--json", "--jobs", 1
    *_, row = json.loads(run_cli("evaluate", formats / "survey-1", *options)[1])
    assert (row["method"], [*row["rooms"]["confusion_s"]]) == ("model", ["cupboard"])


def test_survey_too_short_to_split_exits_2(run_cli, tmp_path):
    (walk_path := tmp_path / "walk.csv").write_text(
        "time,anchor,rssi,zone\n1,a,-60,hall\n2,a,-70,den\n"
    )
    exit_code, _, err = run_cli("evaluate", walk_path)
    assert (exit_code, "too short" in err) == (2, True)


def test_coordinate_test_set_with_zone_survey_requires_zone_polygons(
    run_cli, survey_directory, tmp_path
):
    (walk_path := tmp_path / "walk.csv").write_text("time,tag,anchor,rssi,x,y\n1,t,east,-60,1,1\n")
    exit_code, _, err = run_cli("evaluate", survey_directory, "--test", walk_path)
    assert exit_code == 2
    assert "give a --site with the zones' outlines" in err


@pytest.mark.skipif(not (REAL_DATA / "sphere").is_dir(), reason="needs the SPHERE recordings")
def test_proximity_on_real_house_has_low_delay_and_low_hit_rate(run_cli):
    options = "--split", "surveyor", "--method", "proximity", "--json", "--jobs", 1
    zone_metrics = json.loads(run_cli("evaluate", REAL_DATA / "sphere", *options)[1])[0]["rooms"]
    assert 0.6 < zone_metrics["hit_rate"] < 0.75
    assert zone_metrics["delay_s"] < 2 < zone_metrics["false_changes_per_hour"] / 30


def test_estimate_without_probability_is_left_out_of_calibration():
    zones, probability = np.array(["a"] * 20, object), np.array([None] * 10 + [0.8] * 10)
    score = ZoneScore.from_estimates(np.zeros(20), np.arange(20), zones, zones, probability)
    metrics = score.compute_metrics()
    assert (metrics["hit_rate"], metrics["calibration_error"]) == (1, pytest.approx(0.2))
