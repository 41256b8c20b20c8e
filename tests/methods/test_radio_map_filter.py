"""Tests of the radio-map filter: the outside, walls, dead anchors and zone probabilities."""

import math
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import Report, Status
from blepos.core.settings import Settings
from blepos.core.site import Door, Site, Wall, Zone
from blepos.methods.radio_map.filter import Belief, FilterInput, FilterParameters, GridFilter
from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.likelihood import PatchFits
from blepos.methods.radio_map.locator import Locator, LocatorParameters
from blepos.methods.radio_map.motion import Barriers, MotionParameters
from blepos.methods.radio_map.summary import BeliefSummarizer, SummaryParameters
from blepos.methods.zone_geometry import ZoneOutlines
from blepos.methods.zone_selection import CoverageSelector, ZoneState
from blepos.sim.reporting import REPORTING_POLICIES
from tests.methods.test_drift import apply_offsets
from tests.methods.test_site_alignment import TRANSFORMS, transform_site
from tests.support import filter_positions, run_pipeline, simulate_walk

GRID = np.mgrid[0.25:8:0.5, 0.25:4:0.5].reshape(2, -1).T
EAST = GRID[:, 0] > 4
WALL = Wall([(4, 0), (4, 4)])


def make_rectangle(left, bottom, right, top):
    return Zone([(left, bottom), (right, bottom), (right, top), (left, top)])


def simulate_stationary(model, point, seconds=8, seed=0, period=0.4, **options):
    rng = np.random.default_rng(seed)
    return simulate_walk(model.site, lambda _: point, seconds, rng, period=period, **options)


def make_patch(site, zone=-1, prior=1):
    prior, floors = np.float32(prior * np.ones(len(GRID))), np.zeros(len(GRID), int)
    barriers = Barriers(site, MotionParameters())
    motion = barriers.build_motion_model(GRID, floors, prior, zone + floors, 0.5)
    return SimpleNamespace(index=0, prior=prior, motion=motion)


def compute_final_probability(patch, start, target_mask, odds):
    """Return the probability of `target_mask` after 10 s of evidence with `odds` in its favour.

    The belief is initially concentrated at `start`.
    """
    squared_m2 = ((GRID - start) ** 2).sum(axis=1)
    cost = [8 * squared_m2] + [squared_m2 / 4 - 2 * np.log(odds) * target_mask] * 20
    belief, grid_filter = Belief(), GridFilter(1.4, False, FilterParameters())
    inputs = [FilterInput(belief, elapsed_s, 5) for elapsed_s in [math.inf] + [0.5] * 20]
    probabilities = grid_filter.update_beliefs(inputs, [patch] * 21, np.float32(cost))
    return probabilities[-1, target_mask].sum()


@pytest.mark.parametrize("point", [(8, 23), (-13, 2), (24, 18), (29, 9), (3, -13)])
def test_tag_outside_site_has_no_zone(demo_model, point):
    last = run_pipeline(demo_model, simulate_stationary(demo_model, point))[-1]
    assert last.zone is None
    assert last.accuracy > 5
    assert 0.3 < last.probability < 0.7  # it could be a very weak tag inside


def test_weak_rssi_at_one_anchor_gives_no_zone(demo_model):
    reports = [Report(t, t, "tag", demo_model.anchors[0], [0], [-99]) for t in range(20)]
    assert {position.zone for position in run_pipeline(demo_model, reports)} == {None}


def test_zone_much_smaller_than_radius_is_not_selected():
    zones = CoverageSelector(
        Site("S", zones={"room": make_rectangle(0, 0, 5, 4), "desk": make_rectangle(0, 0, 1, 1)})
    )
    probabilities = {"desk": 0.7, "room": 0.95, None: 0.05}
    selections = [
        zones.select_zone(ZoneState(), probabilities, 1, radius_m) for radius_m in (1, 5, 30)
    ]
    assert selections == [("desk", 0.7), ("room", 0.95), (None, 0.05)]


def test_improbable_large_zone_does_not_replace_zone_too_small_for_radius():
    zones = {"hall": make_rectangle(0, 0, 20, 2), "closet": make_rectangle(0, 2, 2, 4)}
    probabilities = {"closet": 0.6, "hall": 0.05, None: 0.35}
    selector = CoverageSelector(Site("S", zones=zones))
    assert selector.select_zone(ZoneState(), probabilities, 1, 10) == (None, 0.35)


def test_prior_is_stationary_distribution_of_motion_model():
    patch = make_patch(Site("Open"), prior=np.where(EAST, 0.2, 1))
    assert patch.prior @ patch.motion.transition == pytest.approx(patch.prior, rel=0.02)
    assert not patch.motion.barriers.any()


def test_crossing_wall_requires_more_evidence_than_door():
    walled, door = Site("S", walls=[WALL]), Site("S", walls=[WALL], doors=[Door((4, 2))])
    assert compute_final_probability(make_patch(walled), (3.3, 2), EAST, odds=6) < 0.3
    assert compute_final_probability(make_patch(walled), (3.3, 2), EAST, odds=200) > 0.9
    assert compute_final_probability(make_patch(door), (3.3, 2), EAST, odds=6) > 0.6


def test_entering_nonadjacent_zone_requires_strong_evidence():
    zone = np.digitize(GRID[:, 0], [3.5, 5])
    unconstrained_probability = compute_final_probability(
        make_patch(Site("S")), (2, 2), zone == 2, odds=30
    )
    assert (
        compute_final_probability(make_patch(Site("S"), zone), (2, 2), zone == 2, odds=30)
        < unconstrained_probability / 2
    )
    barriers = np.unpackbits(make_patch(Site("S"), zone).motion.barriers, axis=1, count=len(GRID))
    assert barriers[zone == 0][:, zone == 2].all()
    assert not barriers[zone == 1].any()


def test_walls_and_doors_added_after_training_affect_motion_model(demo_model):
    def count_barriers(**site_changes):
        model = demo_model.adapt_to_site(replace(demo_model.site, **site_changes))
        return np.unpackbits(
            Locator(model, LocatorParameters())
            .patches.get_patch(model.patches.patch_of_cell[0])
            .motion.barriers
        ).sum()

    assert count_barriers(walls=[]) < count_barriers(doors=[Door((7, 2), 2)]) < count_barriers()


def test_missed_detections_count_only_for_live_anchors(demo_model):
    nearest, *others = demo_model.anchors
    reports = [r for r in simulate_stationary(demo_model, (1.4, 1.2), 14) if r.anchor == nearest]
    dead, alive = (
        run_pipeline(demo_model, [*(Status(0, other, state) for other in others), *reports])[-1]
        for state in (False, True)
    )
    assert (dead.zone, alive.zone) == ("workshop", None)
    assert alive.accuracy > 2 * dead.accuracy


def test_stationary_tag_is_stable_with_theengs_reports(demo_model):
    paths_m = []
    for seed, point in enumerate([(5.1, 2.2), (11.3, 7.7), (8.2, 5.1)]):
        received_reports = REPORTING_POLICIES["theengs"](seed).process_reports(
            simulate_stationary(demo_model, point, 120, seed, period=0.8)
        )
        positions = [(p.x, p.y) for p in run_pipeline(demo_model, received_reports) if p.time > 60]
        paths_m.append(sum(math.dist(*pair) for pair in pairwise(positions)))
    assert np.mean(paths_m) < 3


def test_zone_probability_is_calibrated(demo_model):
    rng, zones = np.random.default_rng(0), ZoneOutlines(demo_model.site)
    points = rng.uniform((0, 0), (16, 10), (250, 2))
    reports = [
        report
        for index, point in enumerate(points)
        for report in simulate_stationary(
            demo_model, point, 2, index, start=3 * index, tag=str(index)
        )
    ]
    last = [*{position.tag: position for position in run_pipeline(demo_model, reports)}.values()]
    truth = zones.find_zones(points, np.zeros(len(points), int))[0]
    is_correct = np.array(
        [p.zone == zones.names[zone] for p, zone in zip(last, truth, strict=True)]
    )
    predicted = np.array([position.probability for position in last])
    for band in (predicted < 0.9, predicted >= 0.9):
        assert band.sum() > 20
        assert is_correct[band].mean() == pytest.approx(predicted[band].mean(), abs=0.1)


def test_track_survives_reload_with_different_anchors_and_origin(demo_model):
    reports, pipeline = simulate_stationary(demo_model, (5.1, 2.2), 30), Pipeline(demo_model)
    before = filter_positions(pipeline.push(reports[:-8]))[-1]
    shift = TRANSFORMS["shifted"]
    origin = shift(complex(*demo_model.grid.origin))
    retrained = replace(
        demo_model,
        site=transform_site(demo_model.site, shift),
        anchors=["other", *demo_model.anchors[1:]],
        grid=replace(demo_model.grid, origin=(origin.real, origin.imag)),
    )
    pipeline.reconfigure(retrained, Settings())
    one_anchor = [report for report in reports[-8:] if report.anchor == demo_model.anchors[1]]
    after = filter_positions(pipeline.push(one_anchor) + pipeline.finish())[-1]
    assert after.anchors == 3
    assert complex(after.x, after.y) == pytest.approx(shift(complex(before.x, before.y)), abs=0.1)


@pytest.fixture(scope="module")
def walks(demo_model):
    """Short straight walks, each as a function from time to position, and its reports."""
    rng, simulated_walks = np.random.default_rng(0), []
    for start, end in rng.uniform((0, 0), (16, 10), (30, 2, 2)):

        def position_at(seconds, start=start, end=end):
            return start + (end - start) * seconds / 30

        simulated_walks.append(
            (position_at, simulate_walk(demo_model.site, position_at, 6, rng, period=0.25))
        )
    return simulated_walks


def test_forest_locates_tag_when_radio_map_is_uninformative(demo_model):
    radio = demo_model.radio
    uninformative_map = replace(
        radio, rssi_error_db=radio.rssi_error_db + 300, feature_db=radio.feature_db * 0
    )
    model, points = (
        replace(demo_model, radio=uninformative_map),
        [(2, 2), (14, 2), (2, 8), (14, 8), (8, 5)],
    )
    last = [run_pipeline(model, simulate_stationary(demo_model, point))[-1] for point in points]
    assert np.mean([math.dist((p.x, p.y), at) for p, at in zip(last, points, strict=True)]) < 3


def test_filter_attenuates_single_outlier_frame(demo_model):
    locator, ones = (
        Locator(demo_model, LocatorParameters()),
        np.ones((1, len(demo_model.anchors)), np.float32),
    )
    empty_cells = np.zeros((1, *demo_model.shape), np.float32)

    def locate_x(state, x, since_s=0.5):
        rssi_dbm = demo_model.radio.rssi_dbm[[demo_model.grid.find_cell(x, 21, 0)]]
        fingerprints = Fingerprints(empty_cells, rssi_dbm, 9 * ones, 12 * ones)
        return locator.locate_fingerprints([FilterInput(state, since_s, 0.5)], fingerprints)[0].x

    state = Belief()
    before = [locate_x(state, 20) for _ in range(6)][-1]
    unfiltered = locate_x(Belief(), 24, math.inf)
    assert before < locate_x(state, 24) < (before + unfiltered) / 2 + 0.5 < unfiltered


@pytest.mark.parametrize(("offset_db", "max_error_m"), [(0, 1.3), (18, 3.2)])
def test_moving_tags_are_tracked_despite_one_offset_anchor(
    demo_model, walks, offset_db, max_error_m
):
    errors_m = []
    for index, (position_at, reports) in enumerate(walks):
        offset_reports = apply_offsets(reports, {demo_model.anchors[index % 4]: offset_db})
        errors_m += [
            math.dist((p.x, p.y), position_at(p.time))
            for p in run_pipeline(demo_model, offset_reports)
        ]
    assert np.mean(errors_m) < max_error_m


def test_radius_covers_second_peak_in_unsurveyed_zone(demo_model):
    """With 90% of the belief at one surveyed cell, the radius must reach the other 10%."""
    surveyed_count = demo_model.grid.surveyed_count
    outline = make_rectangle(16, 0, 26, 10)
    model = replace(demo_model, site=replace(demo_model.site, zones={"annex": outline}))
    locator = Locator(model, LocatorParameters())
    x, y = np.subtract((15, 5), model.grid.origin)
    patch = locator.patches.get_patch(model.patches.patch_of_cell[model.grid.find_cell(x, y, 0)])
    near, far = (np.hypot(*(patch.points[:, :2] - (x + dx, y)).T).argmin() for dx in (0, 7))
    assert (
        model.patches.cells[patch.index, near]
        < surveyed_count
        <= model.patches.cells[patch.index, far]
    )
    probabilities = np.zeros((1, len(patch.prior)), np.float32)
    probabilities[0, [near, far]] = 0.9, 0.1
    fits = PatchFits(*np.full((3, *probabilities.shape), 4, np.float32))
    (estimate,) = BeliefSummarizer(model, SummaryParameters()).summarize_beliefs(
        probabilities, [patch], patch.terms[None], fits, [4], [0.0]
    )
    distance_m = math.dist((estimate.x, estimate.y), patch.points[far, :2])
    assert estimate.std_m * model.radius_scale < distance_m < estimate.tail_radius_m
