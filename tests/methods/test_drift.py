"""Tests of drift detection, with anchors of the demo site that deviate from its survey."""

import copy
import math
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.method import DRIFT_ALARM_DB, SuspectAnchors
from blepos.core.pipeline import Pipeline
from blepos.sim.reporting import REPORTING_POLICIES
from tests.support import filter_positions, simulate_walk

DWELL_S, HALF_DURATION_S = 10, 600
WAYPOINTS = np.random.default_rng(0).uniform(
    (0.5, 0.5), (15.5, 9.5), (2 * HALF_DURATION_S // DWELL_S + 1, 2)
)


def get_true_position(seconds):
    return WAYPOINTS[int(seconds + DWELL_S / 2) // DWELL_S]


@pytest.fixture(scope="module")
def walk_reports(demo_model):
    return simulate_walk(
        demo_model.site, get_true_position, 2 * HALF_DURATION_S, np.random.default_rng(0), period=1
    )


def apply_offsets(reports, offsets_db, until_s=math.inf):
    """Return `reports` with each anchor's entry of `offsets_db` added before `until_s`."""

    def offset_report(report):
        rssi_dbm = (
            dbm + offsets_db.get(report.anchor, 0) * (dbm > -110) for dbm in report.rssi_dbm
        )
        return replace(report, rssi_dbm=[dbm if dbm >= -97 else -110 for dbm in rssi_dbm])

    return [offset_report(report) if report.time < until_s else report for report in reports]


def get_alarms(pipeline):
    return {
        anchor: db
        for anchor, db in pipeline.get_anchor_offsets_db().items()
        if abs(db) >= DRIFT_ALARM_DB
    }


def collect_alarms(pipeline, reports):
    """Push `reports` in batches, and return every anchor that had an alarm after any batch."""
    raised = set()
    for start in range(0, len(reports), 200):
        pipeline.push(reports[start : start + 200])
        raised |= get_alarms(pipeline).keys()
    return raised


@pytest.mark.parametrize(("anchor_index", "db"), [(0, 12), (2, -12)])
def test_offset_is_detected_and_cleared_after_repair(demo_model, walk_reports, anchor_index, db):
    anchor, pipeline = demo_model.anchors[anchor_index], Pipeline(demo_model)
    reports = apply_offsets(walk_reports, {anchor: db}, HALF_DURATION_S)
    assert collect_alarms(pipeline, reports[: len(reports) // 2]) == {anchor}
    assert get_alarms(pipeline) == {anchor: pytest.approx(db, abs=3)}
    assert collect_alarms(pipeline, reports[len(reports) // 2 :]) <= {anchor}
    assert abs(pipeline.get_anchor_offsets_db().get(anchor, 0)) < 3


@pytest.mark.parametrize("db", [(0, 0, 0, 0), (-8, -8, -8, -8), (8, 8, 8, 8), (0, -200, 0, 0)])
def test_tag_gain_and_dead_anchor_raise_no_alarm(demo_model, walk_reports, db):
    pipeline, db = Pipeline(demo_model), dict(zip(demo_model.anchors, db, strict=True))
    assert not collect_alarms(pipeline, apply_offsets(walk_reports[: len(walk_reports) // 2], db))
    assert not pipeline.calibration.suspects
    assert pipeline.get_anchor_offsets_db().keys() == {anchor for anchor in db if db[anchor] > -200}


def test_offset_in_two_of_four_anchors_is_reported_as_ambiguous(demo_model, walk_reports):
    pipeline, attenuated_anchors = Pipeline(demo_model), demo_model.anchors[:2]
    assert not collect_alarms(
        pipeline,
        apply_offsets(
            walk_reports[: len(walk_reports) // 2], dict.fromkeys(attenuated_anchors, -10)
        ),
    )
    assert pipeline.calibration.suspects == SuspectAnchors(
        sorted(demo_model.anchors), swapped=False
    )


def test_swapped_anchors_are_identified_and_corrected(demo_model, walk_reports):
    first, second, *_ = demo_model.anchors
    swap_map, pipeline = {first: second, second: first}, Pipeline(demo_model)
    reports = [
        replace(r, anchor=swap_map.get(r.anchor, r.anchor))
        for r in walk_reports[: len(walk_reports) // 2]
    ]
    positions = filter_positions(pipeline.push(reports))
    assert pipeline.calibration.suspects == SuspectAnchors(sorted(swap_map), swapped=True)
    assert not get_alarms(pipeline)
    assert np.mean([math.dist((p.x, p.y), get_true_position(p.time)) for p in positions[-100:]]) < 2


def test_anchor_offsets_and_tag_gains_survive_restart(demo_model, walk_reports):
    before = Pipeline(demo_model)
    before.push(
        apply_offsets(
            walk_reports[: len(walk_reports) // 2], dict.fromkeys(demo_model.anchors[1:], 12)
        )
    )
    after = Pipeline(demo_model, calibration=copy.deepcopy(before.calibration))
    after.push(walk_reports[:40])
    assert get_alarms(after) == {demo_model.anchors[0]: pytest.approx(-12, abs=3)}
    assert after.calibration.tag_gains["tag"].db > 8


def test_stationary_tag_raises_no_alarm(demo_model):
    reports = simulate_walk(
        demo_model.site, lambda _: (6.3, 4.2), 200, np.random.default_rng(0), period=1
    )
    # Simulate an object beside the tag that shadows one anchor.
    reports = REPORTING_POLICIES["espresense-v3"](0).process_reports(
        apply_offsets(reports, {demo_model.anchors[0]: -12})
    )
    times = ((r, r.time + 200 * repetition) for repetition in range(18) for r in reports)
    pipeline = Pipeline(demo_model)
    assert not collect_alarms(pipeline, [replace(r, arrival=t, time=t) for r, t in times])


def test_tags_outside_site_raise_no_alarm(demo_model):
    def get_outside_position(seconds):
        x, y = get_true_position(seconds)
        return x, 11 + y / 3

    reports = simulate_walk(
        demo_model.site, get_outside_position, HALF_DURATION_S, np.random.default_rng(0), period=1
    )
    assert not collect_alarms(Pipeline(demo_model), reports)


def test_confirmed_offset_is_corrected_independently_of_batching(demo_model, walk_reports):
    reports = apply_offsets(walk_reports, {demo_model.anchors[1]: 15})
    single_batch, many_batches = Pipeline(demo_model), Pipeline(demo_model)
    positions = filter_positions(single_batch.push(reports))
    split_indices = [
        0,
        *sorted(np.random.default_rng(0).integers(len(reports), size=60)),
        len(reports),
    ]
    assert positions == filter_positions(
        e for a, b in pairwise(split_indices) for e in many_batches.push(reports[a:b])
    )
    assert single_batch.get_anchor_offsets_db() == pytest.approx(
        many_batches.get_anchor_offsets_db(), abs=0.01
    )

    def late_error_m(positions):
        return np.mean(
            [
                math.dist((p.x, p.y), get_true_position(p.time))
                for p in positions
                if p.time > HALF_DURATION_S
            ]
        )

    assert late_error_m(positions) < 1.15 * late_error_m(
        filter_positions(Pipeline(demo_model).push(walk_reports))
    )
