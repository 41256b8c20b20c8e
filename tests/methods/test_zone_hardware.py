"""The zone method with unlike receivers and tags, in a simulated flat."""

import math
from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, Report
from blepos.core.settings import Settings
from blepos.core.site import Anchor, Floor, Site, Wall, Zone
from blepos.methods.zones.links import LinkParameters, LinkTracker, StepReadings
from blepos.methods.zones.offsets import OffsetEstimator, OffsetParameters
from blepos.methods.zones.selection import ZoneSelection, ZoneSelector, ZoneSelectorParameters
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.sim.hardware import HARDWARE_FAULTS, ReceiverHardware
from blepos.sim.propagation import Propagation
from blepos.training.zones.train import fit_zone_model
from tests.methods.test_zone_filter import make_unlabelled_data
from tests.support import filter_positions, run_pipeline

# Four zones in a row, each 5 m wide, with one anchor each.
ZONES = ["kitchen", "hall", "study", "bedroom"]
SITE = Site(
    "Flat",
    anchors={key: Anchor(x=2.5 + 5 * n, y=0.3, zone=ZONES[n]) for n, key in enumerate("abcd")},
    walls=[Wall([(x, -1), (x, 5)], 12) for x in (5, 10, 15)],
)
ROUTE, VISIT_S = [0, 1, 2, 3, 2, 1, 0, 3, 1, 3], 90


def simulate_route(faults=(), seed=0, tag="tag", period_s=1.0):
    """Return the reports of a tag that moves about in each zone of ROUTE for VISIT_S."""
    rng, times = np.random.default_rng(seed), np.arange(0, VISIT_S * len(ROUTE), period_s)
    centre_x = 2.5 + 5 * np.take(ROUTE, (times // VISIT_S).astype(int))
    xy = np.c_[centre_x + 2 * np.sin(times / 3 + seed), 2 + 1.5 * np.sin(times / 4)]
    rssi_dbm = rng.normal(Propagation(SITE).levels_dbm(xy)[:, :, 0, 0], 2).round()
    reports = [
        Report(time, time, tag, anchor, [0], [dbm])
        for time, row in zip(times.tolist(), rssi_dbm.tolist(), strict=True)
        for anchor, dbm in zip("abcd", row, strict=True)
    ]
    # The largest offset goes to an end of the flat: an anchor that never loses the tag shows none.
    return ReceiverHardware(faults, "bacd", seed).process_reports(reports)


def compute_hit_rate(model, reports, start_s=0):
    positions = [p for p in run_pipeline(model, reports) if p.time >= start_s]
    return np.mean([p.zone == ZONES[ROUTE[int(p.time // VISIT_S)]] for p in positions])


def shift_rssi(reports, shift_db):
    return [replace(r, rssi_dbm=[r.rssi_dbm[0] + shift_db]) for r in reports]


def repeat_readings(rssi_by_anchor, start_s, end_s):
    return [
        Report(time, time, "tag", anchor, [0], [dbm])
        for time in range(start_s, end_s)
        for anchor, dbm in rssi_by_anchor.items()
    ]


@pytest.fixture(scope="module")
def unsurveyed_model():
    return build_unsurveyed_model(SITE)


@pytest.mark.parametrize("fault", HARDWARE_FAULTS)
def test_unsurveyed_model_is_accurate_with_each_hardware_fault(unsurveyed_model, fault):
    # The offsets are known once the tag has been at both ends of the flat.
    hit_rate = compute_hit_rate(unsurveyed_model, simulate_route([fault]), 5 * VISIT_S)
    # With one reading in 10 s, the delay is about a quarter of each visit.
    assert hit_rate > (0.65 if fault == "sparse" else 0.88)


@pytest.mark.parametrize("shift_db", [-12, 15])
def test_shift_of_all_readings_changes_no_position(unsurveyed_model, shift_db):
    reports = [r for r in simulate_route(["mixed-rates"]) if r.rssi_dbm[0] < -25]
    shifted_reports = shift_rssi(reports, shift_db)
    assert run_pipeline(unsurveyed_model, shifted_reports) == run_pipeline(
        unsurveyed_model, reports
    )


@pytest.mark.long
def test_shift_of_all_readings_changes_no_zone_after_learning():
    def get_zones(shift_db):
        dataset = make_unlabelled_data(shift_rssi(simulate_route(seed=1), shift_db))
        positions = run_pipeline(
            fit_zone_model(SITE, dataset), shift_rssi(simulate_route(), shift_db)
        )
        return [position.zone for position in positions]

    assert get_zones(-12) == get_zones(8)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["offsets", "sparse", "mixed-rates"])
def test_learning_does_not_lower_hit_rate(unsurveyed_model, fault):
    model = fit_zone_model(SITE, make_unlabelled_data(simulate_route([fault], seed=1)))
    reports = simulate_route([fault])
    assert compute_hit_rate(model, reports) >= compute_hit_rate(unsurveyed_model, reports) - 0.01


@pytest.mark.long
def test_slow_stationary_tag_in_training_data_does_not_delay_fast_tag():
    keys = [replace(r, tag="keys") for r in repeat_readings({"a": -60, "b": -75}, 0, 3000)]
    keys = [report for report in keys if report.time % 10 == 0]
    reports = sorted(simulate_route(seed=1) + keys, key=lambda report: report.time)
    model = fit_zone_model(SITE, make_unlabelled_data(reports))
    assert compute_hit_rate(model, simulate_route()) > 0.95


def test_weak_readings_never_give_zone_whose_anchor_has_none():
    floors = {"ground": Floor(0), "upper": Floor(3)}
    anchors = {key: Anchor(zone=key, floor="ground" if key < "e" else "upper") for key in "abcdefg"}
    model = build_unsurveyed_model(Site("House", floors=floors, anchors=anchors))
    reports = repeat_readings({"a": -93, "b": -85, "c": -90, "d": -91}, 0, 300)
    assert {(p.zone, p.floor) for p in run_pipeline(model, reports)} == {("b", "ground")}


def test_unsurveyed_model_gives_elsewhere_at_measured_limit_of_range(unsurveyed_model):
    route, end_s = simulate_route(), VISIT_S * len(ROUTE)
    route += repeat_readings({"d": -70}, end_s, end_s + 20)
    garden = [r for r in repeat_readings({"d": -96}, end_s + 20, end_s + 200) if r.time % 3 == 0]
    inside = repeat_readings({"d": -60, "c": -75}, end_s + 200, end_s + 230)
    positions = run_pipeline(unsurveyed_model, route + garden + inside)
    zones = [zone for zone, _ in groupby(p.zone for p in positions if p.time > end_s - 10)]
    assert zones == ["bedroom", None, "bedroom"]


@settings(max_examples=5, deadline=None)
@given(st.lists(st.integers(0, 3000), max_size=20))
def test_shared_offsets_do_not_depend_on_batch_boundaries(unsurveyed_model, boundaries):
    routes = (simulate_route(["offsets"], seed, f"tag{seed}", period_s=2) for seed in (0, 1))
    reports = sorted((r for route in routes for r in route), key=lambda report: report.time)
    pipeline, events = Pipeline(unsurveyed_model), []
    for start, end in pairwise([0, *sorted(boundaries), len(reports)]):
        events += pipeline.push(reports[start:end])
    events += pipeline.advance(math.inf)
    assert filter_positions(events) == run_pipeline(unsurveyed_model, reports)


def test_renamed_zone_is_published_at_once_under_its_new_name():
    model = fit_zone_model(SITE, make_unlabelled_data(simulate_route(period_s=2)))
    site = replace(SITE, anchors=SITE.anchors | {"a": replace(SITE.anchors["a"], zone="Cuisine")})
    for before, after in (
        (model, model.adapt_to_site(site)),
        (build_unsurveyed_model(SITE), build_unsurveyed_model(site)),
    ):
        pipeline, rssi_dbm = Pipeline(before), {"a": -50, "b": -68, "c": -85}
        pipeline.push(repeat_readings(rssi_dbm, 0, 30))
        events = pipeline.reconfigure(after, Settings())
        events += pipeline.push(repeat_readings(rssi_dbm, 30, 40))
        assert {event.zone for event in events if isinstance(event, Position)} == {"Cuisine"}


def test_zone_is_renamed_by_its_outline_but_never_merged():
    outline = Zone([(0, 0), (5, 0), (5, 4)])
    model = build_unsurveyed_model(replace(SITE, zones={"hall": outline}))

    def list_names(anchor_zone, zones):
        anchors = SITE.anchors | {"b": replace(SITE.anchors["b"], zone=anchor_zone)}
        site = replace(SITE, anchors=anchors, zones=zones)
        return [zone.zone for zone in model.adapt_to_site(site).zones]

    assert list_names(None, {"lobby": outline}) == ["bedroom", "lobby", "kitchen", "study"]
    assert list_names("study", {}) == ["bedroom", "hall", "kitchen", "study"]


def test_each_link_gets_its_own_report_interval():
    tracker, intervals_s = LinkTracker(3, LinkParameters()), np.array([[0.5, 5, 20]])
    state = tracker.create_state()
    for time in np.arange(0, 900, 0.5):
        is_received = time % intervals_s == 0
        readings = StepReadings(is_received, -70.0 * is_received, np.zeros((1, 3)))
        links = tracker.update(state, np.array([[0.5]]), readings)
    assert links.interval_s == pytest.approx(intervals_s, rel=0.15)


@pytest.mark.parametrize(("marginal_dbm", "expected_db"), [(-75, 20), (-50, 0)])
def test_offset_follows_floor_but_not_outage(marginal_dbm, expected_db):
    estimator = OffsetEstimator(np.zeros(3), OffsetParameters())
    for anchor, floor_dbm in enumerate([marginal_dbm, -95, -95]):
        is_received = np.tile(np.arange(3) == anchor, (20, 1))
        for rssi_dbm, rate in (floor_dbm, 0.1), (-50, 1.0):
            readings = StepReadings(is_received, rssi_dbm * is_received, np.zeros((20, 3)))
            estimator.add_readings(readings, np.where(is_received, rate, 1.0))
    estimator.update_offsets()
    assert estimator.offset_db.tolist() == [expected_db, 0, 0]


def test_selector_needs_larger_lead_after_long_visit():
    selector, selected_zones = ZoneSelector([1, 1, 1], ZoneSelectorParameters()), []
    for visit_s in 5, 500:
        selection = ZoneSelection(zone_index=0, visit_s=visit_s)
        selector.select_zone(selection, [0.02, 0.97, 0.01], 0.5)
        selected_zones.append(selection.zone_index)
    assert selected_zones == [1, 0]
