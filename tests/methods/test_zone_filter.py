"""Each feature of the zone method, in a small synthetic house that isolates it."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import Report, Status, ZoneInfo
from blepos.core.settings import Settings
from blepos.core.site import Anchor, Door, Floor, Site, Wall, Zone
from blepos.methods.zones.adjacency import compute_zone_adjacency
from blepos.methods.zones.motion import TransitionCounts
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.sim.reporting import REPORTING_POLICIES
from blepos.storage.dataset import Dataset, concatenate_datasets
from blepos.storage.sample.segment import Segmenter
from blepos.storage.survey.reader import read_labelled_data
from blepos.training.zones import train
from blepos.training.zones.prepare import prepare_training
from tests.support import REAL_DATA, filter_positions, run_pipeline

OUT_OF_RANGE = -120
RSSI_BY_ZONE = {  # at the anchors a, b and c
    "kitchen": (-55, -75, -80),
    "hall": (-70, -68, -75),
    "study": (-80, -55, -70),
    "bath": (-80, -70, -88),
    "attic": (-80, -70, OUT_OF_RANGE),  # like the bath, except that c does not detect it
    "garden": (-74, -92, -95),
}
ZONES = [*RSSI_BY_ZONE][:5]
EMPTY_SITE = Site("Home")
ZONED_SITE = Site("Home", anchors={"a": Anchor(zone="kitchen"), "b": Anchor(zone="study")})


def simulate_visits(*visits, gain_db=0, noise_db=3, seed=0, anchors="abc", tag="tag", start=0):
    """Return reports at 2 Hz. Each of `visits` is a zone name or RSSI tuple, and its seconds."""
    locations = [location for location, seconds in visits for _ in range(2 * seconds)]
    rssi_dbm = [RSSI_BY_ZONE.get(location, location) for location in locations]
    rssi_dbm = np.random.default_rng(seed).normal(rssi_dbm, noise_db).round() + gain_db
    return [
        Report(start + n / 2, start + n / 2, tag, anchor, [0], [dbm], ZoneInfo(location))
        for n, (location, row) in enumerate(zip(locations, rssi_dbm.tolist(), strict=True))
        for anchor, dbm in zip("abc", row, strict=True)
        if dbm > -100 and anchor in anchors
    ]


def make_survey(directory, *recordings):
    for index, reports in enumerate(recordings):
        rows = (
            f"{r.time},{r.tag},{r.anchor},{r.rssi_dbm[0]},{r.ground_truth.zone}\n" for r in reports
        )
        (directory / f"{index}.csv").write_text("time,tag,anchor,rssi,zone\n" + "".join(rows))
    return read_labelled_data([directory], EMPTY_SITE).to_zone_survey()


def simulate_survey_walks(zone_names=ZONES, seconds=45, **options):
    return [
        simulate_visits((zone_name, seconds), seed=n + 1, **options)
        for n, zone_name in enumerate(zone_names)
    ]


def make_unlabelled_data(reports):
    segmenter = Segmenter(Counter())
    return Dataset.from_segments([*segmenter.push_inputs(reports), *segmenter.flush_segments()])


def get_zone_sequence(model, reports):
    return [zone for zone, _ in groupby(p.zone for p in run_pipeline(model, reports))]


def get_first_time_in_zone(estimates, zone):
    return next(p.time for p in estimates if p.zone == zone)


def compute_hit_rate(model, reports):
    truth = {report.time: report.ground_truth.zone for report in reports}
    return np.mean([p.zone == truth[p.time] for p in run_pipeline(model, reports)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train.fit_zone_model(
        EMPTY_SITE, make_survey(tmp_path_factory.mktemp("house"), *simulate_survey_walks())
    )


def test_each_zone_is_detected_within_six_seconds_with_high_probability(model):
    order = ["kitchen", "hall", "study", "bath", "attic"]
    estimates = run_pipeline(model, simulate_visits(*((zone_name, 30) for zone_name in order)))
    assert [zone for zone, _ in groupby(p.zone for p in estimates)] == order
    assert all(
        get_first_time_in_zone(estimates, zone_name) - 30 * n <= 6
        for n, zone_name in enumerate(order)
    )
    assert all(p.probability > 0.85 for p in estimates if p.time % 30 > 15)


def test_missed_detections_distinguish_two_zones(model):
    assert get_zone_sequence(model, simulate_visits(("bath", 20), ("attic", 20))) == [
        "bath",
        "attic",
    ]


def test_dead_receiver_is_inferred_and_retained_while_tag_is_away(model):
    # Without a, the kitchen and the bath have similar RSSI, and its missed detections fit neither.
    reports = simulate_visits(("study", 20), ("hall", 20), ("attic", 20), anchors="bc")
    assert get_zone_sequence(model, reports)[-3:] == ["study", "hall", "attic"]
    # Once c is inferred to be dead, its missed detections no longer favour the attic.
    first = simulate_visits(("kitchen", 20), ("study", 20), ("kitchen", 20), anchors="ab")
    later_reports = simulate_visits(("bath", 20), anchors="ab", start=200)
    assert run_pipeline(model, later_reports)[-1].probability > 0.7
    # The bath and the attic are then alike, so either has about even odds.
    assert run_pipeline(model, first + later_reports)[-1].probability < 0.55


def test_receiver_status_affects_probability_immediately(model):
    reports = simulate_visits(("attic", 10))
    alive, dead = (
        run_pipeline(model, [Status(0, "c", is_alive), *reports])[-1] for is_alive in (True, False)
    )
    assert (alive.zone, dead.zone in ("bath", "attic")) == ("attic", True)
    assert dead.probability < 0.5 < 0.85 < alive.probability


@pytest.mark.parametrize("gain_db", [-9, 9])
def test_tag_gain_is_estimated_and_stored_in_calibration(model, gain_db):
    pipeline, order = Pipeline(model, Settings(names={"tag": "keys"})), ["study", "kitchen", "hall"]
    estimates = filter_positions(
        pipeline.push(simulate_visits(*((zone_name, 30) for zone_name in order), gain_db=gain_db))
    )
    assert [p.zone for p in estimates if p.time % 30 == 29] == order
    assert pipeline.calibration.tag_gains["tag"].db == pytest.approx(gain_db, abs=3)


def test_tag_outside_has_no_zone_until_it_returns(model):
    assert get_zone_sequence(
        model, simulate_visits(("kitchen", 60), ("garden", 200), ("kitchen", 20))
    ) == [
        "kitchen",
        None,
        "kitchen",
    ]


def test_brief_body_shadowing_does_not_change_zone(model):
    reports = simulate_visits(("kitchen", 30), ("garden", 18), ("kitchen", 10))
    assert get_zone_sequence(model, reports) == ["kitchen"]
    assert (
        get_first_time_in_zone(
            run_pipeline(model, simulate_visits(("kitchen", 30), ("garden", 60))), None
        )
        < 30 + 35
    )


@pytest.mark.parametrize("period_s", [0.5, 5])
def test_weak_rssi_at_single_receiver_gives_no_zone(model, period_s):
    reports = [Report(t, t, "tag", "b", [0], [-99]) for t in np.arange(200) * period_s]
    assert get_zone_sequence(model, reports) == [None]


@pytest.mark.parametrize("period_s", [0.5, 1, 5])
def test_noisy_weak_rssi_never_gives_zone(model, period_s):
    rssi_dbm = enumerate(np.random.default_rng(0).normal(-95, 1.5, 600).round())
    reports = [Report(n * period_s, n * period_s, "t", "b", [0], [dbm]) for n, dbm in rssi_dbm]
    assert get_zone_sequence(model, reports) == [None]


def test_stationary_tag_between_zones_has_stable_zone_and_low_probability(model):
    midpoint = np.mean([RSSI_BY_ZONE["kitchen"], RSSI_BY_ZONE["hall"]], axis=0)
    oscillating_visits = [
        (tuple(midpoint + side * np.array([2, -1, -1])), 20) for side in [1, -1] * 8
    ]
    estimates = [
        p
        for p in run_pipeline(model, simulate_visits(*oscillating_visits, noise_db=1))
        if p.time > 60
    ]
    assert len([*groupby(p.zone for p in estimates)]) <= 2
    assert np.mean([p.probability for p in estimates]) < 0.8


def test_running_mean_lag_is_compensated(model):
    reports = REPORTING_POLICIES["espresense"](0).process_reports(
        simulate_visits(("kitchen", 40), ("study", 40), noise_db=1)
    )
    slow = replace(model, report_interval_s=5.0)
    reports_without_window = [replace(report, mean_over_s=0) for report in reports]
    assert (
        get_first_time_in_zone(run_pipeline(slow, reports), "study")
        < get_first_time_in_zone(run_pipeline(slow, reports_without_window), "study") - 1
    )


def make_rectangular_zone(left, right, floor=None):
    return Zone([(left, 0), (right, 0), (right, 4), (left, 4)], floor)


def test_zone_adjacency_depends_on_polygons_walls_doors_and_floors():
    zones = {
        name: make_rectangular_zone(3 * n + 0.2, 3 * n + 3, "down") for n, name in enumerate("abcd")
    }
    zones |= {name: make_rectangular_zone(3 * n, 3 * n + 3, "up") for n, name in enumerate("efg")}
    site = Site("", floors={"down": Floor(0), "up": Floor(3)}, zones=zones)

    def list_adjacent_pairs(site, names="abcdefg"):
        adjacency = compute_zone_adjacency(site, [ZoneInfo(name) for name in names])
        return " ".join(names[i] + names[j] for i, j in np.argwhere(np.triu(adjacency, 1)))

    assert list_adjacent_pairs(site) == "ab bc bf cd cf ef fg"
    walled = replace(site, walls=[Wall([(6.1, -1), (6.1, 5)], floor="down")])
    assert list_adjacent_pairs(walled, "abcd") == "ab cd"
    assert (
        list_adjacent_pairs(replace(walled, doors=[Door((6.1, 2), floor="down")]), "abcd")
        == "ab bc cd"
    )
    assert list_adjacent_pairs(site, "abcz") == "ab az bc bz cz"


def test_transition_to_distant_zone_is_slower_than_to_adjacent_zone(model):
    def measure_arrival_s(order):
        site = Site(
            "",
            zones={name: make_rectangular_zone(3 * n, 3 * n + 3) for n, name in enumerate(order)},
        )
        return get_first_time_in_zone(
            run_pipeline(model.adapt_to_site(site), simulate_visits(("bath", 40), ("attic", 40))),
            "attic",
        )

    # The motion prior costs a distant zone under a second here, so only the order is checked.
    assert measure_arrival_s(ZONES) < measure_arrival_s(["attic", *ZONES[:4]]) < 55


def test_observed_transition_speeds_up_reverse_transition(tmp_path):
    walk = simulate_visits(*((zone_name, 45) for zone_name in ZONES), seed=1)
    trained_model = train.fit_zone_model(EMPTY_SITE, make_survey(tmp_path, walk))
    model_without_transitions = replace(
        trained_model, transitions=TransitionCounts.create_empty(len(trained_model.components))
    )
    doorway = tuple(0.4 * np.array(RSSI_BY_ZONE["hall"]) + 0.6 * np.array(RSSI_BY_ZONE["kitchen"]))
    return_reports = simulate_visits(("hall", 40), (doorway, 40), noise_db=1)
    assert get_first_time_in_zone(
        run_pipeline(trained_model, return_reports), "kitchen"
    ) < get_first_time_in_zone(run_pipeline(model_without_transitions, return_reports), "kitchen")


def test_beliefs_survive_reload_with_different_zones_and_anchors(model, tmp_path):
    new_model = train.fit_zone_model(
        EMPTY_SITE,
        make_survey(tmp_path, *simulate_survey_walks(ZONES[:2] + ZONES[3:], anchors="ab")),
    )
    for zone_name in "bath", "attic":  # indistinguishable to the new model
        pipeline = Pipeline(model)
        pipeline.push(simulate_visits((zone_name, 60)))
        pipeline.reconfigure(new_model, Settings())
        assert {
            p.zone
            for p in filter_positions(pipeline.push(simulate_visits((zone_name, 5), start=60)))
        } == {zone_name}
    pipeline = Pipeline(model)
    pipeline.push(simulate_visits(("study", 20)))
    pipeline.reconfigure(new_model, Settings())
    assert (
        filter_positions(pipeline.push(simulate_visits(("hall", 6), start=20)))[-1].zone == "hall"
    )


@pytest.mark.parametrize("cadence", ["espresense", "theengs", "openmqttgateway"])
def test_unsurveyed_model_estimates_anchor_zones_at_any_report_interval(cadence):
    # Only each zone's own anchor detects the tag, weakly, so missed detections must decide.
    visits = ((-78, OUT_OF_RANGE, OUT_OF_RANGE), 300), ((OUT_OF_RANGE, -78, OUT_OF_RANGE), 300)
    reports = REPORTING_POLICIES[cadence](0).process_reports(simulate_visits(*visits))
    estimates = run_pipeline(
        build_unsurveyed_model(ZONED_SITE), reports, Settings(away_after_s=200)
    )
    assert [zone for zone, _ in groupby(p.zone for p in estimates)] == ["kitchen", "study"]
    assert get_first_time_in_zone(estimates, "study") < 300 + (
        200 if cadence == "openmqttgateway" else 30
    )


def test_unsurveyed_model_reserves_probability_for_zones_without_anchors():
    estimates = run_pipeline(
        build_unsurveyed_model(ZONED_SITE), simulate_visits(("kitchen", 60), anchors="ab")
    )
    assert estimates[-1].zone == "kitchen"
    # With no labels the estimator caps the probability below 0.9, for rooms that have no anchor.
    assert 0.5 < estimates[-1].probability <= max(p.probability for p in estimates) < 0.9


def test_unsurveyed_model_delay_is_independent_of_previous_visit_duration():
    near_dbm, far_dbm = -64, -72

    def measure_delay_s(visit_s):
        walking_visits = [
            ((near_dbm + 8, far_dbm, OUT_OF_RANGE), 10),
            ((near_dbm, far_dbm - 8, OUT_OF_RANGE), 10),
        ] * (visit_s // 20)
        reports = REPORTING_POLICIES["espresense"](0).process_reports(
            simulate_visits(*walking_visits, ((far_dbm, near_dbm, OUT_OF_RANGE), 90))
        )
        return (
            get_first_time_in_zone(
                run_pipeline(build_unsurveyed_model(ZONED_SITE), reports), "study"
            )
            - visit_s
        )

    assert measure_delay_s(400) <= measure_delay_s(20) + 1


def test_surveyed_zone_is_combined_with_anchor_zones(tmp_path):
    survey = make_survey(tmp_path, simulate_visits(("hall", 45)), simulate_visits(("kitchen", 10)))
    model, report = train.train_zone_model(ZONED_SITE, survey)
    assert (
        get_zone_sequence(model, simulate_visits(("kitchen", 20), ("hall", 20), ("study", 20)))
        == ZONES[:3]
    )
    assert "known only by a receiver in them: study." in "\n".join(report.format_lines())


def test_very_short_survey_does_not_degrade_anchor_zones(tmp_path):
    model = train.fit_zone_model(
        ZONED_SITE, make_survey(tmp_path, simulate_visits(("kitchen", 4), anchors="b"))
    )
    assert get_zone_sequence(
        model,
        simulate_visits(((-78, OUT_OF_RANGE, OUT_OF_RANGE), 200), ("study", 20), anchors="ab"),
    ) == [
        "kitchen",
        "study",
    ]


def test_single_zone_site_and_zero_duration_survey_give_model(tmp_path):
    one_zone_site = Site("", anchors={"a": Anchor(zone="Den"), "b": Anchor(zone="den")})
    assert get_zone_sequence(
        build_unsurveyed_model(one_zone_site), simulate_visits(("kitchen", 5), anchors="ab")
    ) == ["Den"]
    simultaneous_reports = simulate_visits(("kitchen", 1))[:3] + simulate_visits(("study", 1))[:3]
    model, _ = train.train_zone_model(EMPTY_SITE, make_survey(tmp_path, simultaneous_reports))
    assert model.zones == [ZoneInfo("kitchen"), ZoneInfo("study")]


def simulate_daily_routine(**options):
    return simulate_visits(
        *((zone_name, 40) for zone_name in ["kitchen", "hall", "study", "hall"] * 3), **options
    )


@pytest.mark.long
def test_self_training_adds_receiver_missing_from_survey(tmp_path):
    survey = make_survey(tmp_path, *simulate_survey_walks(ZONES[:3], anchors="ab"))
    model, report = train.train_zone_model(
        EMPTY_SITE,
        concatenate_datasets([survey, make_unlabelled_data(simulate_daily_routine(gain_db=-6))]),
    )
    assert report.unlabelled_s.all()
    assert model.anchors == ["a", "b", "c"]
    # The RSSI is at the gain of the survey tag, not that of the unlabelled data's tag.
    components = model.components
    zone_dbm = np.bincount(components.zone_index, components.weight * components.mean_dbm[2])
    assert zone_dbm == pytest.approx([-75, -80, -70], abs=3)
    assert compute_hit_rate(model, simulate_daily_routine(anchors="ac", seed=5)) > 0.9


@pytest.mark.long
def test_low_gain_tag_does_not_mislabel_zones(tmp_path):
    # At b and c, the hall's RSSI equals the kitchen's for a tag with 6 dB more gain.
    survey = make_survey(tmp_path, *simulate_survey_walks(ZONES[:3], anchors="bc"))
    _, report = train.train_zone_model(
        EMPTY_SITE,
        concatenate_datasets([survey, make_unlabelled_data(simulate_daily_routine(gain_db=-6))]),
    )
    assert report.unlabelled_s == pytest.approx([240, 120, 120], abs=20)


@pytest.mark.long
def test_stationary_tag_does_not_dominate_zone_mixture(tmp_path):
    drawer = (-62, -66, -74)
    unlabelled = make_unlabelled_data(
        simulate_visits((drawer, 1500), noise_db=1)
        + simulate_daily_routine(start=1500, tag="person")
    )
    model, report = train.train_zone_model(
        EMPTY_SITE,
        concatenate_datasets(
            [make_survey(tmp_path, *simulate_survey_walks(ZONES[:3])), unlabelled]
        ),
    )
    in_drawer = (model.components.mean_dbm.T - drawer).std(axis=1) < 2  # ignoring the tag gain
    assert report.unlabelled_s.all()
    assert 0 < model.components.weight[in_drawer].sum() < 0.4


def test_self_training_without_survey_corrects_high_gain_receiver():
    def simulate_home(seed):
        near_dbm, far_dbm, study = (
            (-52, -62, OUT_OF_RANGE),
            (-68, -66, OUT_OF_RANGE),
            (-80, -45, OUT_OF_RANGE),
        )
        return simulate_visits(
            *[(near_dbm, 6), (far_dbm, 4)] * 8,
            (study, 60),
            *[(near_dbm, 6), (far_dbm, 4)] * 8,
            seed=seed,
        ), far_dbm

    model, report = train.train_zone_model(ZONED_SITE, make_unlabelled_data(simulate_home(1)[0]))
    stationary_reports = simulate_visits(("study", 30), (simulate_home(0)[1], 30), anchors="ab")
    assert (report.unlabelled_s.all(), model.has_survey) == (True, False)
    assert run_pipeline(model, stationary_reports)[-1].zone == "kitchen"
    assert run_pipeline(build_unsurveyed_model(ZONED_SITE), stationary_reports)[-1].zone == "study"


@pytest.mark.parametrize("report_interval_s", [0.73, 0.99, 1, 1.02])
@pytest.mark.parametrize("phase_s", [0, 0.42, 0.98])
def test_slightly_staggered_reports_give_no_missed_detections(model, phase_s, report_interval_s):
    times = (
        (1.8e9 + phase_s + report_interval_s * np.arange(100)[:, None] + [0, 0.05, 0.1])
        .ravel()
        .tolist()
    )
    reports = [Report(t, t, "tag", "abc"[n % 3], [0], [-70]) for n, t in enumerate(times)]
    assert len(run_pipeline(model, reports)) <= 100
    _, samples = prepare_training(ZONED_SITE, make_unlabelled_data(reports))
    assert len(samples.steps.time) == 101  # one per advertisement, plus the remainder of the last
    # Misses are fractional: the time since a report, in units of the link's estimated interval.
    assert samples.links.misses[5:-1].sum() < 0.02 * samples.links.hits.sum()


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings")
@pytest.mark.long
def test_metrics_on_real_house_are_within_bounds():
    from blepos.research.evaluation.zone_score import ZoneScore
    from blepos.storage.recordings import read_reports

    survey = read_labelled_data([REAL_DATA / "sphere/person-1.csv"], EMPTY_SITE).to_zone_survey()
    reports = list(read_reports(REAL_DATA / "sphere/person-4.csv", None, Counter()))
    model = train.fit_zone_model(EMPTY_SITE, survey)
    estimates, truth = (
        run_pipeline(model, reports),
        {round(r.time, 3): r.ground_truth.zone for r in reports},
    )
    columns = zip(
        *((0, p.time, truth[p.time], p.zone, p.probability) for p in estimates), strict=True
    )
    metrics = ZoneScore.from_estimates(*map(np.array, columns)).compute_metrics()
    assert metrics["hit_rate"] > 0.915
    assert metrics["delay_s"] <= 4
    assert metrics["false_changes_per_hour"] < 10
    assert metrics["calibration_error"] < 0.05
    # A new tag's weak RSSI may be due to its gain, so the tag first walks through the house.
    for anchor in model.anchors:
        times = reports[-1].time + np.arange(1, 120) / 2
        weak_reports = [Report(t, t, reports[-1].tag, anchor, [0], [-99]) for t in times.tolist()]
        assert get_zone_sequence(model, reports[-2000:] + weak_reports)[-1] is None
