"""Radio map training, on simulated surveys."""

import io
import math
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from blepos.core.site import Anchor, Floor, Site, Wall, Zone
from blepos.errors import InputError
from blepos.methods.radio_map.forest_prediction import compute_forest_features
from blepos.sim.reporting import REPORTING_POLICIES
from blepos.sim.survey import write_survey
from blepos.storage.model_file import write_model
from blepos.storage.survey.reader import read_surveys
from blepos.training.forest import flatten_forest
from blepos.training.radio_map.position_forest import train_position_forest
from blepos.training.radio_map.samples import preprocess_survey
from blepos.training.radio_map.train import train_radio_map, train_unsurveyed_map
from tests.support import run_pipeline, simulate_walk

pytestmark = pytest.mark.long

CORNERS = [(0, 0), (10, 0), (10, 6), (0, 6)]
SITE = Site(
    "Room",
    anchors={f"A{n}": Anchor(x=x, y=y) for n, (x, y) in enumerate(CORNERS)},
    zones={"room": Zone(CORNERS)},
)
TEST_POSITIONS = [(x + 0.13, y + 0.37) for x in range(1, 10, 2) for y in (1, 3, 5)]


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    path = tmp_path_factory.mktemp("room") / "survey.csv"
    write_survey(SITE, path, spacing_m=1.5)
    return read_surveys([path], SITE)


def measure_mean_error_m(model, origin=(0, 0), site=SITE):
    rng, errors_m = np.random.default_rng(1), []
    for position in TEST_POSITIONS:
        last = run_pipeline(
            model, simulate_walk(site, lambda _, position=position: position, 2, rng, period=0.2)
        )[-1]
        errors_m.append(math.dist((last.x, last.y), np.add(position, origin)))
    return np.mean(errors_m)


def compute_baseline_error_m():
    """Return the mean error of always estimating the centre of `SITE`."""
    return np.mean([math.dist(position, (5, 3)) for position in TEST_POSITIONS])


def write_survey_rows(path, rows):
    path.write_text("time,tag,anchor,rssi,channel,antenna,x,y\n" + "".join(rows))
    return path


def format_survey_rows(reports, position_at):
    for r in reports:
        x, y = position_at(r.time)
        for antenna, (channel, rssi) in enumerate(zip(r.channels, r.rssi_dbm, strict=True)):
            yield f"{r.time:.3f},{r.tag},{r.anchor},{rssi},{channel},{antenna},{x:.3f},{y:.3f}\n"


def test_flattened_forest_matches_scikit_learn_predictions(demo_model):
    forest = train_position_forest(
        demo_model.grid, demo_model.radio, demo_model.centres, None, seed=0
    )
    rng = np.random.default_rng(0)
    rssi_dbm = rng.normal(-70, 10, (2000, 4)).astype(np.float32)
    features = compute_forest_features(
        rssi_dbm, rng.random(rssi_dbm.shape) < 0.9, demo_model.centres
    )
    # Values exactly on a threshold are where float32 rounding could change the split.
    tree = forest.estimators_[0].tree_
    splits = np.flatnonzero(tree.feature >= 0)[:500]
    features[np.arange(len(splits)), tree.feature[splits]] = tree.threshold[splits]
    votes = flatten_forest(forest).predict_per_tree(features)
    assert votes.mean(axis=1) == pytest.approx(forest.predict(features), abs=1e-4)


def test_training_is_reproducible_and_predicted_error_matches_measured(survey):
    files = []
    for seed in (1, 0, 0):
        model, report = train_radio_map(SITE, survey, seed)
        write_model(model, file := io.BytesIO())
        files.append(file.getvalue())
    assert files[0] != files[1] == files[2]
    assert measure_mean_error_m(model) < 0.6 * compute_baseline_error_m()
    assert report.validation.errors_m.mean() == pytest.approx(measure_mean_error_m(model), rel=0.5)
    assert report.misplaced_anchors == report.label_outliers == []


def test_trains_in_national_grid_without_anchor_coordinates(survey):
    grid_origin = (600_000, 5_400_000)
    translated_survey = replace(survey, points=survey.points + np.array([*grid_origin, 0]))
    model, _ = train_radio_map(Site("Bare"), translated_survey)
    assert measure_mean_error_m(model, grid_origin) < 0.6 * compute_baseline_error_m()


def test_directional_antennas_give_bearing_from_single_anchor(tmp_path, monkeypatch):
    """The mean RSSI alone would give only the distance from the anchor."""
    monkeypatch.setattr("blepos.sim.propagation.FRONT_DB", 10)
    site = structs.replace(SITE, anchors={"A0": Anchor(x=5, y=3)})
    write_survey(site, tmp_path / "survey.csv", spacing_m=1, seconds=2.5)
    model, _ = train_radio_map(site, read_surveys([tmp_path / "survey.csv"], site))
    assert measure_mean_error_m(model, site=site) < 0.65 * compute_baseline_error_m()


def test_report_lists_misplaced_anchor_and_anchor_without_readings(survey):
    anchors = SITE.anchors | {"A0": Anchor("door", 10, 5), "A9": Anchor("spare")}
    site = structs.replace(SITE, anchors=anchors)
    model, report = train_radio_map(site, survey)
    text = "\n".join(report.format_lines(site))
    assert "door looks misplaced" in text
    assert "spare heard nothing" in text
    assert measure_mean_error_m(model) < 0.6 * compute_baseline_error_m()


def test_mislabelled_point_is_reported_and_excluded(survey):
    stops = survey.points.copy()
    true_position, stops[0, :2] = tuple(stops[0, :2]), (9.1, 5.2)
    model, report = train_radio_map(SITE, replace(survey, points=stops))
    assert [outlier.labelled_position[:2].tolist() for outlier in report.label_outliers] == [
        [9.1, 5.2]
    ]
    assert "(9.1, 5.2) in room is set aside" in "".join(report.format_lines(SITE))
    last = run_pipeline(
        model, simulate_walk(SITE, lambda _: true_position, 2, np.random.default_rng(0))
    )[-1]
    assert math.dist((last.x, last.y), true_position) < 3


@pytest.mark.parametrize(("scale", "unit"), [(100, "centimetres"), (1e-5, "degrees")])
def test_coordinates_in_wrong_unit_are_rejected(survey, scale, unit):
    with pytest.raises(InputError, match=unit):
        train_radio_map(Site("Bare"), replace(survey, points=survey.points * scale))
    anchors = {f"A{n}": Anchor(x=x * scale, y=y * scale) for n, (x, y) in enumerate(CORNERS)}
    with pytest.raises(InputError, match=unit):
        train_unsurveyed_map(Site("Other unit", anchors=anchors))


def test_perimeter_survey_predicts_error_for_whole_site(tmp_path, demo_model):
    site, rng = demo_model.site, np.random.default_rng(0)
    corners = np.array([(0.5, 0.5), (15.5, 0.5), (15.5, 9.5), (0.5, 9.5), (0.5, 0.5)])

    def position_at(time):
        return [np.interp(time, [0, 15, 24, 39, 48], axis) for axis in corners.T]

    rows = format_survey_rows(simulate_walk(site, position_at, 48, rng, period=0.2), position_at)
    model, report = train_radio_map(
        site, read_surveys([write_survey_rows(tmp_path / "edge.csv", rows)], site)
    )
    test_positions = rng.uniform((0, 0), (16, 10), (40, 2))
    estimates = [
        run_pipeline(model, simulate_walk(site, lambda _, p=p: p, 2, rng, period=0.3))[-1]
        for p in test_positions
    ]
    errors_m = np.linalg.norm([(p.x, p.y) for p in estimates] - test_positions, axis=1)
    assert report.mean_m == pytest.approx(errors_m.mean(), rel=0.3)
    assert report.mean_m > 1.3 * report.validation.errors_m.mean()
    assert 1.5 < report.worst_areas[0].y < 8.5


def test_walks_by_two_tags_train_despite_invalid_readings(tmp_path):
    rng, paths = np.random.default_rng(0), []
    for gain_db, rows_y in ((0, (0.5, 2.5, 4.5)), (-9, (1.5, 3.5, 5.5))):

        def position_at(time, rows_y=rows_y):
            return 5 - 5 * math.cos(time * math.pi / 12), rows_y[int(time // 12)]

        rows = [
            *format_survey_rows(
                simulate_walk(SITE, position_at, 36, rng, gain_db=gain_db, tag=f"t{gain_db}"),
                position_at,
            )
        ]
        rows[::500] = [f"1,t{gain_db},a0,7,0,0,1,1\n"] * len(rows[::500])
        paths.append(write_survey_rows(tmp_path / f"{gain_db}.csv", rows))
    survey = read_surveys(paths, SITE)
    model, _ = train_radio_map(SITE, survey)
    assert survey.dropped["impossible_level"] > 10
    assert model.radio.gain_std_db == pytest.approx(4.5, abs=1)
    assert len(model.reference_points.points) == 0
    assert measure_mean_error_m(model) < 0.6 * compute_baseline_error_m()


def test_walks_with_overlapping_timestamps_are_not_merged(tmp_path):
    rng, paths = np.random.default_rng(0), []
    for x in (0.5, 9.5):

        def position_at(time, x=x):
            return x, time / 2

        paths.append(
            write_survey_rows(
                tmp_path / f"{x}.csv",
                format_survey_rows(simulate_walk(SITE, position_at, 10, rng), position_at),
            )
        )
    both, first, second = (
        preprocess_survey(read_surveys(p, SITE))[1] for p in (paths, paths[:1], paths[1:])
    )
    assert both.points.tolist() == first.points.tolist() + second.points.tolist()
    separate_dbm = np.vstack([first.fingerprints.rssi_dbm, second.fingerprints.rssi_dbm])
    assert both.fingerprints.rssi_dbm == pytest.approx(separate_dbm)


def test_slow_receiver_survey_is_validated_on_complete_fingerprints(tmp_path):
    rng, rows, cadence = np.random.default_rng(0), [], REPORTING_POLICIES["espresense"](0)
    for index, position in enumerate((x, y) for x in range(0, 11, 2) for y in range(0, 7, 2)):
        reports = simulate_walk(
            SITE, lambda _, position=position: position, 30, rng, start=index * 63, period=1
        )
        rows += format_survey_rows(
            cadence.process_reports(reports), lambda _, position=position: position
        )
    survey = read_surveys([write_survey_rows(tmp_path / "slow.csv", rows)], SITE)
    assert np.mean(preprocess_survey(survey)[1].fingerprints.weight > 0) > 0.95
    model, report = train_radio_map(SITE, survey)
    assert measure_mean_error_m(model) < 0.7 * compute_baseline_error_m()
    assert report.validation.errors_m.mean() < 0.7 * compute_baseline_error_m()


def test_floor_is_estimated_with_and_without_its_survey(tmp_path):
    floors = {"upper": Floor(3), "ground": Floor(0)}
    house = Site(
        "House",
        floors=floors,
        anchors={
            f + id: structs.replace(a, floor=f) for f in floors for id, a in SITE.anchors.items()
        },
        zones={f"{floor} room": Zone(CORNERS, floor) for floor in floors},
    )
    write_survey(house, tmp_path / "survey.csv", spacing_m=2)
    survey = read_surveys([tmp_path / "survey.csv"], house)
    model, _ = train_radio_map(house, survey)
    rng = np.random.default_rng(0)
    for position in TEST_POSITIONS[::3]:
        below = simulate_walk(house, lambda _, p=position: p, 3, rng, floor=0)
        above = simulate_walk(house, lambda _, p=position: p, 4, rng, floor=1, start=3)
        estimates = run_pipeline(model, below + above)
        assert (estimates[4].floor, estimates[4].zone) == ("ground", "ground room")
        assert (estimates[-1].floor, estimates[-1].zone) == ("upper", "upper room")

    below = survey.points[survey.readings.row, 2] == 0
    readings, stops = survey.readings.select_subset(below), survey.points[:, 2] == 0
    ground = replace(
        survey, readings=readings, time=survey.time[below], points=survey.points[stops]
    )
    model, report = train_radio_map(house, replace(ground, tag=survey.tag[stops]))
    assert "no survey of floor upper" in "".join(report.format_lines(house))
    for position in TEST_POSITIONS[::3]:
        last = run_pipeline(
            model, simulate_walk(house, lambda _, p=position: p, 3, rng, floor=1, period=0.3)
        )[-1]
        assert last.floor == "upper"
        assert last.zone != "ground room"


def test_unsurveyed_model_with_zone_polygons_outperforms_proximity():
    outlines = {
        f"{x}{y}": [(x + dx, y + dy) for dx, dy in [(0, 0), (4, 0), (4, 4), (0, 4)]]
        for x in (0, 4, 8)
        for y in (0, 4)
    }
    anchor_positions = {
        "00": (0.3, 1),
        "40": (6, 0.3),
        "80": (11.7, 1),
        "04": (1, 7.7),
        "84": (11.7, 7),
    }
    configured_site = Site(
        "Flat",
        anchors={name: Anchor(x=x, y=y) for name, (x, y) in anchor_positions.items()},
        zones={name: Zone(corners) for name, corners in outlines.items()},
    )
    model, rng = train_unsurveyed_map(configured_site), np.random.default_rng(0)
    true_site = structs.replace(
        configured_site,
        walls=[Wall([(4, 0), (4, 8)]), Wall([(8, 0), (8, 8)]), Wall([(0, 4), (12, 4)])],
    )
    model_hits = proximity_hits = 0
    for name, corners in [*outlines.items()] * 7:
        position = rng.uniform(corners[0], corners[2])
        received = REPORTING_POLICIES["espresense"](0).process_reports(
            simulate_walk(true_site, lambda _, p=position: p, 12, rng, period=1, gain_db=-9)
        )
        model_hits += run_pipeline(model, received)[-1].zone == name
        proximity_hits += max(received[-5:], key=lambda report: report.rssi_dbm).anchor == name
    assert not model.has_survey
    assert model_hits > max(proximity_hits, 0.7 * 42)


def test_unsurveyed_model_outperforms_baseline_and_requires_two_anchors():
    assert measure_mean_error_m(train_unsurveyed_map(SITE)) < 0.7 * compute_baseline_error_m()
    with pytest.raises(InputError, match="x and y for two anchors"):
        train_unsurveyed_map(Site("Bare"))


@pytest.mark.parametrize("test_positions", [[(0, 0), (1, 0), (2, 0)], [(0, 0), (0.6, 0), (0, 0.6)]])
def test_three_point_survey_trains(tmp_path, test_positions):
    rows = [
        f"{n},t,A{n % 2},{-50 - 5 * n},0,0,{x},{y}\n" for n, (x, y) in enumerate(test_positions)
    ]
    model, report = train_radio_map(
        Site("Tiny"), read_surveys([write_survey_rows(tmp_path / "s.csv", rows)], Site("Tiny"))
    )
    assert "3 points are too few" in next(report.format_lines(Site("Tiny")))
    assert math.isfinite(measure_mean_error_m(model))


@pytest.mark.parametrize(
    ("test_positions", "expected_message"),
    [([(0, 0), (1, 0)], "2 of the 3 points"), ([(0, 0), (1, 0), (9e5, 0)], "spans")],
)
def test_survey_with_too_few_points_or_excessive_span_is_rejected(
    tmp_path, test_positions, expected_message
):
    rows = [f"{n},t,A0,-60,0,0,{x},{y}\n" for n, (x, y) in enumerate(test_positions)]
    with pytest.raises(InputError, match=expected_message):
        train_radio_map(SITE, read_surveys([write_survey_rows(tmp_path / "s.csv", rows)], SITE))
