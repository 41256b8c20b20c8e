"""Tests of tracking single tags through the demo site."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import ZoneChange
from blepos.core.site import Site, Zone
from blepos.estimation.gain import GainEstimator
from blepos.methods.zone_geometry import ZoneOutlines
from tests.support import run_pipeline, simulate_walk

BETWEEN_POINTS = [(x + 0.1, y + 0.2) for x in range(1, 15, 3) for y in (1, 3, 5, 8)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def simulate_stationary(model, point, seconds, rng, **options):
    return simulate_walk(model.site, lambda _: point, seconds, rng, **options)


def measure_errors_and_radii(
    model, rng, transform_report=lambda report: report, seconds=2, period=0.25, **options
):
    results = []
    for point in BETWEEN_POINTS:
        reports = filter(
            None,
            map(
                transform_report,
                simulate_stationary(model, point, seconds, rng, period=period, **options),
            ),
        )
        last = run_pipeline(model, reports)[-1]
        results.append((math.dist((last.x, last.y), point), last.accuracy))
    return np.transpose(results)


# Until it has moved, a tag 10 dB weaker can resemble one outside; the next test covers such tags.
@pytest.mark.parametrize("gain_db", [0, -6, 10])
def test_tag_with_any_gain_is_located_between_survey_points(demo_model, rng, gain_db):
    errors_m, radii_m = measure_errors_and_radii(demo_model, rng, gain_db=gain_db)
    assert errors_m.mean() < 1.7
    assert np.mean(errors_m <= radii_m) >= 0.85
    assert radii_m.min() > 0.5  # none was matched to a reference point


def test_very_weak_tag_is_located_accurately_after_gain_estimation(demo_model, rng):
    def position_at(seconds):
        return BETWEEN_POINTS[int(seconds / 5) * 7 % len(BETWEEN_POINTS)]

    positions = run_pipeline(
        demo_model, simulate_walk(demo_model.site, position_at, 200, rng, gain_db=-14, period=0.4)
    )
    late = [p for p in positions if p.time > 100 and p.time % 5 > 3]
    assert np.mean([math.dist((p.x, p.y), position_at(p.time)) for p in late]) < 1.7


def test_error_is_under_2_m_with_5_s_report_interval(demo_model, rng):
    errors_m, _ = measure_errors_and_radii(demo_model, rng, seconds=30, period=5)
    assert errors_m.mean() < 2


def test_the_radius_grows_as_the_evidence_worsens(demo_model, rng):
    def radius_m(change):
        return np.median(measure_errors_and_radii(demo_model, rng, change)[1])

    first, second, *_ = demo_model.anchors
    baseline = radius_m(lambda r: r)
    three = radius_m(lambda r: r.anchor != first and r)
    one = radius_m(lambda r: r.anchor == second and r)
    outside = radius_m(lambda r: replace(r, rssi_dbm=[-94, -95, -110, -93]))
    assert baseline < three < one
    assert outside > 3 * baseline


def test_reference_point_is_matched_exactly(demo_model, rng):
    for point in [(0.5, 0.5), (4.5, 7.5), (12.5, 2.5)]:
        positions = run_pipeline(
            demo_model, simulate_stationary(demo_model, point, 3, rng, gain_db=-5)
        )
        assert {(p.x, p.y) for p in positions[2:]} == {point}


def test_stationary_tag_has_stable_position(demo_model, rng):
    positions = run_pipeline(demo_model, simulate_stationary(demo_model, (5.1, 2.2), 30, rng))
    assert np.ptp([(p.x, p.y) for p in positions[10:]], axis=0).max() < 0.25


@pytest.mark.parametrize("start", [(1.5, 1.5), (1.1, 1.2)])
def test_a_tag_that_reappears_elsewhere_is_found_within_3_s(demo_model, rng, start):
    first_reports = simulate_stationary(demo_model, start, 10, rng)
    second_reports = simulate_stationary(demo_model, (14.1, 8.2), 3, rng, start=10)
    last, reference = (
        run_pipeline(demo_model, first_reports + second_reports)[-1],
        run_pipeline(demo_model, second_reports)[-1],
    )
    assert math.dist((last.x, last.y), (reference.x, reference.y)) < 0.5


def test_walk_is_tracked_with_one_event_per_zone(demo_model, rng):
    reports = simulate_walk(demo_model.site, lambda s: (min(1 + s, 14), 2.2), 18, rng)
    lags_m = [1 + p.time - p.x for p in run_pipeline(demo_model, reports) if 2 < p.time < 12]
    assert abs(np.mean(lags_m)) < 1.5
    changes = [e.zone for e in Pipeline(demo_model).push(reports) if isinstance(e, ZoneChange)]
    assert changes == ["workshop", "meeting"]


def test_zone_of_tag_on_boundary_does_not_oscillate(demo_model, rng):
    reports = simulate_stationary(demo_model, (5.1, 2.2), 60, rng)
    xs = [position.x for position in run_pipeline(demo_model, reports)]
    line = float(np.median(xs)) + 0.005
    zones = {"west": (-1, line), "east": (line, 17)}
    zones = {n: Zone([(a, -1), (b, -1), (b, 11), (a, 11)]) for n, (a, b) in zones.items()}
    model = replace(demo_model, site=replace(demo_model.site, zones=zones))
    positions = run_pipeline(model, reports)[10:]
    assert len({position.zone for position in positions}) == 1
    assert positions[-1].probability < 0.8


def test_smallest_zone_is_selected_and_outside_is_none():
    outer_zone = Zone([(0, 0), (4, 0), (4, 2), (2, 2), (2, 4), (0, 4)])
    zones = ZoneOutlines(
        Site("L", zones={"room": outer_zone, "desk": Zone([(0, 0), (1, 0), (0, 1)])})
    )
    zone_indices, _ = zones.find_zones(np.array([(0.2, 0.2), (3, 1), (3, 3)]), np.zeros(3, int))
    assert [zones.names[zone] for zone in zone_indices] == ["desk", "room", None]


def test_gain_is_estimated_only_from_distinct_positions():
    stationary, weak, normal = GainEstimator(), GainEstimator(), GainEstimator()
    for step in range(40):
        stationary.add_observation(0, 0, -8)
        weak.add_observation(step, 0, -8)
        normal.add_observation(step, 0, 0.8)
    assert (stationary.gain_offset_db, weak.gain_offset_db, normal.gain_offset_db) == pytest.approx(
        (0, -8, 0), abs=0.2
    )
