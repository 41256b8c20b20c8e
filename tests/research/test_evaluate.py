"""Position evaluation: metrics, data splits and the `evaluate` command."""

import csv
import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from blepos.cli import main
from blepos.core.site import Floor, Site, Zone
from blepos.research.evaluation.compare import compare_methods
from blepos.research.evaluation.outcome import Outcome
from blepos.research.evaluation.search import ParameterSearch
from blepos.research.evaluation.splits import split_by_points, split_by_time
from blepos.research.evaluation.trial import build_trials
from blepos.research.methods.base import Method
from blepos.research.methods.recording import Recording
from blepos.sim.survey import write_survey
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys
from tests.support import DEMO_MODEL

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
SITE_PATH = ROOT / "models/demo/site.toml"
SITE = read_site(SITE_PATH)
GEOTEC = ROOT.parent / "shared/data/uji-geo"


@pytest.fixture(scope="module")
def survey_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("evaluate") / "survey.csv"
    write_survey(SITE, path, spacing_m=3, seconds=4)
    return path


@pytest.fixture(scope="module")
def recording(survey_path):
    return Recording.from_survey(read_surveys([survey_path], SITE))


@pytest.fixture
def walk_path(tmp_path):
    """A two-minute walk along the hall, with RSSI that depends only on distance."""
    rows = ["time,tag,anchor,rssi,x,y"]
    for step in range(400):
        x = 1 + abs(step % 200 - 100) * 0.14 + step / 1e4
        for id, anchor in SITE.anchors.items():
            rssi_dbm = round(-46 - 20 * np.log10(np.hypot(x - anchor.x, 5 - anchor.y)))
            rows.append(f"{1000 + step * 0.3:.1f},cart,{id},{rssi_dbm},{x:.4f},5")
    (path := tmp_path / "walk.csv").write_text("\n".join(rows) + "\n")
    return path


@pytest.fixture
def run_evaluate(capsys):
    def run_command(survey, *arguments, site=SITE_PATH):
        command_line = ["evaluate", survey, "--site", site, "--jobs", "1", *arguments]
        try:
            exit_code = main([str(argument) for argument in command_line])
        except SystemExit as exit:
            exit_code = exit.code
        return exit_code, *capsys.readouterr()

    return run_command


@pytest.fixture
def evaluate_metrics(run_evaluate):
    def get_metrics(*arguments, **options):
        exit_code, out, err = run_evaluate(*arguments, "--json", **options)
        assert exit_code == 0, err
        return json.loads(out)

    return get_metrics


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_known_errors_give_expected_metrics():
    zones = {"left": Zone([(-1, -1), (2, -1), (2, 1), (-1, 1)], "low")}
    site = Site("", floors={"low": Floor(0), "high": Floor(3)}, zones=zones)
    estimate = np.array([(0, 0, 0), (1, 0, 0), (3, 4, 0), (0, 0, 1), [np.nan] * 3])
    outcome = Outcome("", np.zeros((5, 3)), estimate, np.full(5, 2.0), np.zeros((5, 1)), 0, 0, 0)
    expected = {"answered": 0.8, "exact": 0.25, "mean_m": 1.5, "median_m": 0.5, "max_m": 5}
    expected |= {"rmse_m": 6.5**0.5, "floor_hit": 0.75, "zone_hit": 0.5, "inside_radius": 0.75}
    assert {key: outcome.compute_metrics(site)[key] for key in expected} == pytest.approx(expected)


def test_default_is_forest_method_with_held_out_points(run_evaluate, survey_path):
    exit_code, out, _ = run_evaluate(survey_path, "--folds", 2)
    title, heading, row, *zone_lines = out.splitlines()
    values = dict(zip(heading.split(), row.split(), strict=False))
    assert exit_code == 0
    assert "split by points" in title
    assert (values["method"], values["answered"]) == ("forest", "100.0%")
    assert 0.3 < float(values["mean"]) < 4
    assert {line.split()[0] for line in zone_lines[3:5]} == {"forest", "proximity"}


def test_time_split_overestimates_classifier_accuracy(evaluate_metrics, survey_path):
    (point_split,) = evaluate_metrics(survey_path, "--method", "polak-knn")
    (time_split,) = evaluate_metrics(
        survey_path, "--method", "polak-knn", "--split=time", "--param=missing=drop"
    )
    assert point_split["exact"] == 0
    assert time_split["exact"] > 0.9


def test_time_split_holds_out_last_fifth_of_each_stop(recording):
    is_test = split_by_time(recording, 1, 0) == 0
    for stop in range(len(recording.stops)):
        at_stop = recording.readings.row == stop
        assert recording.time[at_stop & ~is_test].max() < recording.time[at_stop & is_test].min()
        assert 0.15 < is_test[at_stop].mean() < 0.22


def test_walk_is_split_into_spatial_blocks_across_both_passes(walk_path):
    recording = Recording.from_survey(read_surveys([walk_path], SITE))
    fold, x = split_by_points(recording, 5, 0), recording.stops[recording.readings.row, 0]
    assert 4 < np.count_nonzero(np.diff(fold[x.argsort()])) < 11


def test_test_readings_do_not_leak_into_training_or_search(recording):
    training_times = []

    class Spy(Method, frozen=True):
        offset_m: float = 9.0
        grid: ClassVar = {"offset_m": (2.0, 1.0, 3.0)}

        def fit(self, site, recording, seed):
            training_times.append(recording.time)
            return lambda moments: moments.points + np.array([self.offset_m, 0, 0])

    trial = build_trials(recording, split_by_points(recording, 3, 0), 0.5)[0]
    (outcome,) = compare_methods(
        SITE, {"spy": Spy()}, [trial], ParameterSearch("points"), jobs=1
    ).outcomes
    assert len(training_times) == 3 * 5 + 1
    assert not np.isin(np.concatenate(training_times), trial.moments.recording.time).any()
    assert outcome.parameters == [{"offset_m": 1.0}]


def test_search_keeps_explicit_parameter(evaluate_metrics, survey_path):
    arguments = "--method", "freeloc", "--method", "centroid", "--search", "--folds", 2
    freeloc, centroid = evaluate_metrics(survey_path, *arguments, "--param", "delta=2.5")
    assert [fold["delta"] for fold in freeloc["parameters"]] == [2.5, 2.5]
    assert len(centroid["parameters"]) == 2


@pytest.mark.parametrize("method", ["forest", "polak-forest"])
def test_evaluate_and_replay_give_the_same_positions(
    method, run_evaluate, survey_path, walk_path, tmp_path, capsys
):
    model, predictions = DEMO_MODEL, tmp_path / "predictions.csv"
    if method != "forest":
        model, extra = tmp_path / "site.model", ["--param", "missing=fill", "--param", "trees=5"]
        train = ["train", survey_path, "--site", SITE_PATH, "--output", model, "--method", method]
        assert main([*map(str, train), *extra]) == 0
        capsys.readouterr()
    assert main(["replay", str(walk_path), "--model", str(model)]) == 0
    replayed = {
        position["time"]: position
        for position in map(json.loads, capsys.readouterr().out.splitlines())
    }

    assert run_evaluate(walk_path, "--model", model, "--predictions", predictions)[0] == 0
    rows = read_csv_rows(predictions)
    assert len(rows) == len(replayed) - 2  # excluding the first second
    for row in rows:
        position = replayed[float(row["time"])]
        evaluated = [float(row[key]) for key in ("estimate_x", "estimate_y", "radius_m")]
        assert evaluated == [position["x"], position["y"], position["accuracy"]]


def test_methods_share_test_samples_and_predictions_match_summary(
    evaluate_metrics, survey_path, walk_path, tmp_path
):
    path, names = tmp_path / "predictions.csv", ["centroid", "linear"]
    arguments = (
        "--method",
        names[0],
        "--method",
        names[1],
        "--test",
        walk_path,
        "--predictions",
        path,
    )
    summaries = evaluate_metrics(survey_path, *arguments)
    first, second = (
        [row for row in read_csv_rows(path) if row["method"] == name] for name in names
    )
    assert [(r["time"], r["x"]) for r in first] == [(r["time"], r["x"]) for r in second]
    mean_m = np.mean([float(row["error_m"]) for row in second])
    assert summaries[1]["mean_m"] == pytest.approx(mean_m, abs=1e-3)


def test_errors_are_independent_of_job_count(evaluate_metrics, survey_path):
    serial, parallel = (
        evaluate_metrics(survey_path, "--method", "svr", "--jobs", jobs)[0] for jobs in (1, 2)
    )
    assert serial["mean_m"] == parallel["mean_m"]


def test_stress_options_and_reading_filters_affect_error(evaluate_metrics, survey_path):
    def evaluate_knn(*arguments):
        return evaluate_metrics(
            survey_path, "--method", "weighted-knn", "--split", "time", *arguments
        )[0]

    baseline = evaluate_knn()
    for change in ["--gain", -8], ["--drop-anchor", "South-West"]:
        stressed = evaluate_knn(*change)
        assert stressed["moments"] == baseline["moments"]
        assert stressed["mean_m"] > baseline["mean_m"] + 0.5
    assert (
        evaluate_knn("--channels", "37")["mean_m"]
        == evaluate_knn("--channels", "0")["mean_m"]
        != baseline["mean_m"]
    )
    assert evaluate_knn("--antennas", "1")["mean_m"] != baseline["mean_m"]


def test_dropping_all_anchors_gives_no_estimates(evaluate_metrics, survey_path):
    drop_options = [argument for id in SITE.anchors for argument in ("--drop-anchor", id)]
    methods = "--method", "polak-forest", "--method", "polak-knn", "--method", "freeloc"
    for row in evaluate_metrics(
        survey_path, *methods, "--param", "trees=2", "--split", "time", *drop_options
    ):
        assert (row["answered"], row["mean_m"]) == (0, None)


def test_device_split_scores_floors_and_reports_inapplicable_method(run_evaluate, tmp_path):
    site, wide_path, path = tmp_path / "site.toml", tmp_path / "wide.csv", tmp_path / "out.csv"
    site.write_text('name = "x"\n[floors."=1+1"]\nz = 0\n[floors.top]\nz = 3\n')
    rows = [
        f"{x},0,{floor},{device},{-50 - x - loss},{-70 + x - loss},{-80 + loss}"
        for floor, loss in [("=1+1", 0), ("top", 20)]
        for device in ("one", "two")
        for x in range(0, 10, 2)
    ]
    wide_path.write_text("\n".join(["x,y,floor,device,p,q,r", *rows, ""]))
    methods = "--method", "weighted-knn", "--method", "centroid", "--split", "device"
    exit_code, out, err = run_evaluate(
        wide_path, *methods, "--json", "--predictions", path, site=site
    )
    knn, centroid = json.loads(out)
    assert (exit_code, knn["exact"], knn["floor_hit"], knn["zone_hit"]) == (0, 1, 1, None)
    assert f"centroid cannot run: {centroid['error']}" in err
    assert {row["estimate_floor"] for row in read_csv_rows(path)} == {"'=1+1", "top"}
    assert run_evaluate(wide_path, "--method", "centroid", site=site)[0] == 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--split", "device"], "needs two tags"),
        (["--drop-anchor", "south-wst"], "did you mean 'south-west'"),
        (["--antennas", "7"], "use some of 0,1,2,3"),
        (["--param", "k"], "not a name and a value"),
        (["--gain", "nan"], "such as -8"),
        (["--folds", "1"], "from 2 to 20"),
        (["--split", "time", "--test", "x.csv"], "not allowed with"),
        (["--model", SITE_PATH], "not a blepos model"),
        (["--report", SITE_PATH], "not a folder"),
    ],
)
def test_invalid_arguments_exit_2_with_message(
    run_evaluate, survey_path, arguments, expected_message
):
    exit_code, out, err = run_evaluate(survey_path, *arguments)
    assert (exit_code, out) == (2, "")
    assert expected_message in err


def test_predictions_do_not_overwrite_other_file_types(run_evaluate, survey_path):
    before = survey_path.read_bytes()
    assert run_evaluate(survey_path, "--method", "linear", "--predictions", survey_path)[0] == 2
    assert survey_path.read_bytes() == before


def test_report_lists_options_and_inapplicable_methods(run_evaluate, tmp_path):
    (site := tmp_path / "site.toml").write_text('name = "Hall"')
    rows = "".join(f"{x},{x % 2},{-50 - x}\n" for x in range(9))
    (wide_path := tmp_path / "wide.csv").write_text("x,y,door\n" + rows)
    options = "--method", "linear", "--method", "centroid", "--gain", -3, "--report", tmp_path / "r"
    assert run_evaluate(wide_path, *options, site=site)[0] == 0
    html = (tmp_path / "r/index.html").read_text()
    assert "“linear” is" in html
    assert "centroid cannot run" in html
    assert "<dt>--gain</dt><dd>-3.0</dd>" in html


@pytest.mark.skipif(not GEOTEC.is_dir(), reason="needs the Geotec recordings")
def test_freeloc_outperforms_knn_across_real_transmit_powers(evaluate_metrics):
    methods = "--method", "freeloc", "--method", "weighted-knn", "--split", "device"
    freeloc, knn = evaluate_metrics(
        GEOTEC / "fingerprints.csv", *methods, site=GEOTEC / "site.toml"
    )
    assert freeloc["mean_m"] < 0.9 * knn["mean_m"]
