"""Tests of the method of Polak et al. (2021), as the service runs it."""

import io
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from sklearn.ensemble import RandomForestClassifier

from blepos.cli import main
from blepos.core.pipeline import Pipeline
from blepos.core.readings import Readings
from blepos.core.records import Position
from blepos.core.settings import Settings
from blepos.errors import InputError
from blepos.methods.polak.model import extract_last_pairs
from blepos.research.methods.polak_forest import PolakForest
from blepos.research.methods.recording import Recording
from blepos.sim.survey import write_survey
from blepos.storage.model_file import read_model, write_model
from blepos.storage.recordings import read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys

SITE_PATH = Path(__file__).parents[2] / "models/demo/site.toml"
SITE = read_site(SITE_PATH)
METHOD = PolakForest(trees=20, missing="drop")


@pytest.fixture(scope="module")
def survey_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("paper") / "survey.csv"
    write_survey(SITE, path, spacing_m=4, seconds=3)
    return path


@pytest.fixture(scope="module")
def recording(survey_path):
    return Recording.from_survey(read_surveys([survey_path], SITE))


@pytest.fixture(scope="module")
def model(recording):
    return METHOD.train_model(SITE, recording, seed=3)


def run_in_batches(model, reports, batch_size=10**6):
    pipeline, events = Pipeline(model, Settings(interval_s=0)), []
    for start in range(0, len(reports), batch_size):
        events += pipeline.push(reports[start : start + batch_size])
    return [event for event in events + pipeline.finish() if type(event) is Position]


def test_sample_is_first_rssi_per_channel_of_last_two_advertisements():
    time, anchor, channel, rssi_dbm = np.array(
        [
            (0.0, 0, 2, -50),  # three advertisements ago
            (0.0, 1, 1, -70),  # but the last that this anchor received
            (0.1, 0, 0, -51),
            (0.1, 0, 0, -52),
            (0.2, 0, 0, -53),
            (0.2, 0, 1, -54),
        ]
    ).T
    zeros = np.zeros(6, int)
    readings = Readings(zeros, anchor.astype(int), zeros, channel.astype(int), rssi_dbm, zeros)
    assert extract_last_pairs(readings, time, (1, 2)).tolist() == [
        [-51, -54, -110, -110, -70, -110]
    ]


@pytest.mark.parametrize("one_anchor", [False, True])
def test_served_forest_matches_scikit_learn(recording, one_anchor, tmp_path):
    if one_anchor:  # points then have identical samples, so leaves have several classes
        recording = recording.select(recording.readings.anchor == 0)
        recording = recording.select(recording.readings.channel == 0)
    with (path := tmp_path / "paper.model").open("wb") as file:
        write_model(METHOD.train_model(SITE, recording, seed=3), file)
    model = read_model(path)
    _, features, labels, points = METHOD.build_training_set(recording)
    reference_forest = RandomForestClassifier(20, random_state=3).fit(features, labels)
    query_features = (features + np.random.default_rng(0).integers(-6, 7, features.shape)).astype(
        "f"
    )

    assert (model.class_indices.shape[1] > 1) == one_anchor
    np.testing.assert_allclose(
        model.predict_probabilities(query_features),
        reference_forest.predict_proba(query_features),
        atol=1e-12,
    )
    np.testing.assert_array_equal(
        model.select_positions(model.predict_probabilities(query_features))[:, :3],
        points[reference_forest.predict(query_features)],
    )


def test_positions_are_survey_points_independently_of_batching(model, survey_path):
    reports = list(read_reports(survey_path, SITE, Counter()))[:500]
    truth = {round(report.time, 3): report.ground_truth[:2] for report in reports}
    single_batch_positions = run_in_batches(model, reports)
    assert len(single_batch_positions) > 0.4 * len(truth)
    assert np.mean([(fix.x, fix.y) == truth[fix.time] for fix in single_batch_positions]) > 0.97
    assert min(fix.accuracy for fix in single_batch_positions) >= 0.2
    assert run_in_batches(model, reports, batch_size=7) == single_batch_positions


def test_inactive_anchor_gives_positions_only_with_imputation(model, recording, survey_path):
    reports = list(read_reports(survey_path, SITE, Counter()))[:100]
    reports = [report for report in reports if report.anchor != model.anchors[0]]
    imputing_model = PolakForest(trees=5, missing="fill").train_model(SITE, recording, seed=0)
    assert run_in_batches(model, reports) == []
    assert {fix.anchors for fix in run_in_batches(imputing_model, reports)} == {3}


def test_model_with_inconsistent_arrays_is_rejected(model, tmp_path):
    write_model(structs.replace(model, points=model.points[:1]), file := io.BytesIO())
    (path := tmp_path / "bad.model").write_bytes(file.getvalue())
    with pytest.raises(InputError, match="damaged"):
        read_model(path)


def test_train_makes_a_model_that_replay_serves_without_scikit_learn(survey_path, tmp_path, capsys):
    output = str(tmp_path / "paper.model")
    train = ["train", "--site", str(SITE_PATH), "--output", output, "--method", "polak-forest"]
    assert main(train) == 2
    assert "learns from a survey" in capsys.readouterr().err
    assert main([*train, str(survey_path), "--param", "trees=6"]) == 0
    assert "places left out" in capsys.readouterr().out
    assert len(read_model(Path(output)).forest.roots) == 6

    script = (
        "import sys; from blepos.cli import main; "
        "sys.exit(main() or 'sklearn' in sys.modules or 'scipy' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "replay", survey_path, "--model", output]
    assert len(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()) > 40
