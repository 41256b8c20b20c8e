"""The reference positioning methods from the literature."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from blepos.core.readings import Readings
from blepos.core.site import Anchor, Site
from blepos.errors import InputError
from blepos.research.evaluation.compare import compare_methods
from blepos.research.evaluation.splits import split_by_time
from blepos.research.evaluation.trial import Perturbation, Trial, build_trials
from blepos.research.methods.freeloc import compute_peak_rssi
from blepos.research.methods.polygon import find_smallest_polygon
from blepos.research.methods.recording import Recording, compute_mean_rssi
from blepos.research.methods.registry import METHODS, create_methods
from blepos.sim.survey import write_survey
from blepos.storage.dataset import Dataset
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys

SITE = read_site(Path(__file__).parents[2] / "models/demo/site.toml")
FAST_PARAMETERS = {
    "polak-forest": {"trees": "10"},
    "polak-mlp": {"layers": "200", "epochs": "150"},
    "freeloc": {"delta": "3"},
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("methods") / "survey.csv"
    write_survey(SITE, path, spacing_m=3, seconds=6)
    return Recording.from_survey(read_surveys([path], SITE))


def evaluate_method(name, trials, site=SITE, **parameters):
    (outcome,) = compare_methods(site, create_methods([name], parameters), trials, jobs=1).outcomes
    return outcome


def make_recording(stops, rssi_dbm, tag=None):
    """Return a recording with a row of `rssi_dbm` per stop, 60 s apart. NaN is undetected."""
    rssi_dbm = np.array(rssi_dbm, float)
    stop, anchor = np.nonzero(np.isfinite(rssi_dbm))
    readings = Readings(stop, anchor, 0 * stop, 0 * stop, rssi_dbm[stop, anchor], 0 * stop)
    anchors = [f"r{index}" for index in range(rssi_dbm.shape[1])]
    stops = np.pad(np.array(stops, float), [(0, 0), (0, 1)])
    tag = np.array(tag or [0] * len(stops))
    return Recording.from_survey(Dataset(anchors, readings, 60.0 * stop, stops, tag))


@pytest.mark.parametrize(
    "name", [name for name in METHODS if not name.startswith(("forest", "zones"))]
)
def test_each_method_outperforms_centre_baseline(name, recording):
    trials = build_trials(recording, split_by_time(recording, 1, 0), 0.2)
    outcome = evaluate_method(name, trials, **FAST_PARAMETERS.get(name, {}))
    baseline_m = np.linalg.norm(outcome.truth - outcome.truth.mean(axis=0), axis=1).mean()
    metrics = outcome.compute_metrics(SITE)
    assert metrics["answered"] > 0.8
    # With anchors only in the corners, even the nearest one is far from the tag.
    assert metrics["mean_m"] < (1.1 if name == "proximity" else 0.75) * baseline_m
    assert metrics["model_bytes"] < recording.time.nbytes * 2  # the model does not store the survey


@pytest.mark.parametrize("name", ["freeloc", "ngram", "differential", "proximity", "weighted-knn"])
def test_only_relative_rssi_methods_are_invariant_to_tag_gain(name, recording):
    fold = split_by_time(recording, 1, 0)
    baseline, amplified = (
        evaluate_method(name, build_trials(recording, fold, 0.5, Perturbation(db))) for db in (0, 8)
    )
    assert np.allclose(baseline.estimate, amplified.estimate, atol=1e-3) == (name != "weighted-knn")


def test_geometric_methods_report_missing_anchor_coordinates(recording):
    site_without_coordinates = structs.replace(SITE, anchors={id: Anchor() for id in SITE.anchors})
    methods = create_methods(["proximity", "centroid", "trilateration", "linear"], {})
    comparison = compare_methods(
        site_without_coordinates,
        methods,
        [Trial.from_recordings(recording, recording, 2.0)],
        jobs=1,
    )
    assert [outcome.method for outcome in comparison.outcomes] == ["linear"]
    assert ["an x and a y" in reason for reason in comparison.skip_reasons.values()] == [True] * 3


def test_trilateration_is_exact_without_noise_and_downweights_noisy_anchor():
    corners = np.array([(0, 0), (10, 0), (10, 10), (0, 10), (5, 0)])
    site = Site("", anchors={f"r{n}": Anchor(x=x, y=y) for n, (x, y) in enumerate(corners)})
    rng = np.random.default_rng(0)

    def simulate_recording(xy, noise_db):
        rssi_dbm = -45 - 10 * np.log10(np.square(xy[:, None] - corners).sum(axis=2) + 1)
        return make_recording(xy, rssi_dbm + rng.normal(0, noise_db, rssi_dbm.shape))

    grid, test_points = np.indices((11, 11)).reshape(2, -1).T, rng.uniform(1, 9, (40, 2))
    clean, noisy = (
        [
            Trial.from_recordings(
                simulate_recording(grid, noise_db), simulate_recording(test_points, noise_db), 0
            )
        ]
        for noise_db in (0, [0, 0, 0, 0, 8])
    )
    assert evaluate_method("trilateration", clean, site).errors_m.max() < 0.01
    weighted = evaluate_method("trilateration", noisy, site).errors_m.mean()
    assert (
        weighted
        < evaluate_method("trilateration", noisy, site, weights="uniform").errors_m.mean() / 3
    )


@pytest.mark.parametrize("corners", [1, 2, 3, 5])
def test_smallest_polygon_matches_exhaustive_search(corners):
    def compute_perimeter_m(polygon):
        return np.linalg.norm(polygon - np.roll(polygon, 1, axis=0), axis=1).sum()

    candidates = np.random.default_rng(corners).random((corners, 4, 2))
    shortest_m = min(compute_perimeter_m(np.array(choice)) for choice in product(*candidates))
    assert compute_perimeter_m(find_smallest_polygon(candidates)) == pytest.approx(shortest_m)


def test_freeloc_rssi_ignores_readings_far_from_mode():
    rssi_dbm, zeros = np.array([-60.0, -60, -63, -85, -40]), np.zeros(5, int)
    rssi_values = compute_peak_rssi(
        Readings(zeros, zeros, zeros, zeros, rssi_dbm, zeros), zeros, (1, 2)
    )
    np.testing.assert_array_equal(rssi_values, [[-61, np.nan]])


def test_freeloc_merges_surveyors_and_gives_no_estimate_without_shared_flag():
    nan = np.nan
    rssi_values = [[-50, -70, nan, nan, nan], [-30, nan, -50, -50, nan], [-50, -70, -70, nan, -90]]
    survey = make_recording([(0, 0), (0, 0), (9, 0)], rssi_values, tag=[0, 1, 0])
    # The first test point shares three relations with the merged surveyors, and two with the other
    # point.
    test = make_recording([(0, 0), (9, 0)], [[-50, -70, -70, -70, nan], [nan, nan, nan, nan, -50]])
    outcome = evaluate_method("freeloc", [Trial.from_recordings(survey, test, 0)], flagged="1")
    np.testing.assert_array_equal(outcome.errors_m, [0, nan])


def test_strong_metric_and_strongest_option_downweight_weak_rssi():
    survey = make_recording([(0, 0), (9, 0)], [[-50, -90], [-55, -80]])
    trials = [Trial.from_recordings(survey, make_recording([(0, 0)], [[-50, -80]]), 0)]
    errors_m = [
        evaluate_method("weighted-knn", trials, k="1", **parameters).errors_m[0]
        for parameters in ({}, {"metric": "strong"}, {"strongest": "1"})
    ]
    assert errors_m == [9, 0, 0]


def test_window_contains_only_earlier_readings_of_same_stop(recording):
    test_samples = recording.sample_at_interval(0.5)
    window_mean_dbm = test_samples.aggregate_readings(compute_mean_rssi, 60.0)
    stop, anchor, _, _, rssi_dbm, _ = recording.readings
    for row in (0, 17, len(test_samples) - 1):
        in_window = (
            (stop == test_samples.stop[row])
            & (recording.time <= test_samples.time[row])
            & (anchor == 2)
        )
        assert window_mean_dbm[row, 2] == pytest.approx(rssi_dbm[in_window].mean())


@pytest.mark.parametrize(
    ("name", "parameters", "expected_message"),
    [
        ("polak-nn", {}, "did you mean 'polak-knn'"),
        ("freeloc", {"detla": "3"}, "did you mean 'delta'"),
        ("forest", {"k": "3"}, "no chosen method has it"),
        ("weighted-knn", {"k": "0"}, ">= 1"),
        ("weighted-knn", {"metric": "taxi"}, "use one of: euclidean"),
        ("freeloc", {"delta": "nan"}, "its default is 10"),
        ("mlp", {"layers": "8,x"}, "layers=8,x"),
    ],
)
def test_invalid_method_or_parameter_raises_input_error(name, parameters, expected_message):
    with pytest.raises(InputError, match=expected_message):
        create_methods([name], parameters)


def test_parameter_applies_to_every_method_that_defines_it():
    methods = create_methods(["all"], {"k": "3", "layers": "8,4"})
    assert methods.keys() == METHODS.keys()
    assert methods["polak-knn"].k == methods["differential"].k == 3
    assert methods["mlp"].layers == (8, 4)
