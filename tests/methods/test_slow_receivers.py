"""Tests of tracking with receivers whose report interval is several seconds."""

import math
from itertools import pairwise

import numpy as np
import pytest

from blepos.core.pipeline import Pipeline
from blepos.core.readings import Readings
from blepos.core.settings import Settings
from blepos.methods.radio_map.fingerprint import FingerprintAccumulator, FingerprintParameters
from blepos.sim.reporting import REPORTING_POLICIES
from tests.support import filter_positions, run_pipeline, simulate_walk

LONG_TIMEOUT_SETTINGS = Settings(away_after_s=150)
TAG_POSITION = 5.1, 2.2


@pytest.fixture(scope="module")
def stationary_reports(demo_model):
    return simulate_walk(
        demo_model.site, lambda _: TAG_POSITION, 400, np.random.default_rng(0), period=0.5
    )


def accumulate_fingerprints(rssi_dbm, gap_s, anchors=1, mean_over_s=0):
    """Return the fingerprints after one value of `rssi_dbm` per step, from each anchor in turn."""
    step = np.arange(len(rssi_dbm))
    cells = step % anchors, 0 * step, 0 * step
    readings = Readings(step, *cells, np.float32(rssi_dbm), 0 * step + mean_over_s)
    elapsed_s = np.where(step, gap_s / anchors, np.inf)
    accumulator = FingerprintAccumulator((anchors, 1, 1), FingerprintParameters())
    return accumulator.update([0] * len(step), elapsed_s, readings)[0]


@pytest.mark.parametrize(
    ("cadence", "max_path_m"), [("espresense", 4), ("espresense-v3", 12), ("openmqttgateway", 6)]
)
def test_stationary_tag_has_stable_position_and_zone(
    demo_model, stationary_reports, cadence, max_path_m
):
    positions = [
        p
        for p in run_pipeline(
            demo_model,
            REPORTING_POLICIES[cadence](0).process_reports(stationary_reports),
            LONG_TIMEOUT_SETTINGS,
        )
        if p.time > 70
    ]
    path_m = sum(math.dist((a.x, a.y), (b.x, b.y)) for a, b in pairwise(positions))
    assert path_m / (positions[-1].time - positions[0].time) * 60 < max_path_m
    assert {p.anchors for p in positions} == {4}
    if cadence != "openmqttgateway":  # one packet a minute may indicate an adjacent zone
        assert {p.zone for p in positions} == {"workshop"}
    assert np.mean([math.dist((p.x, p.y), TAG_POSITION) <= p.accuracy for p in positions]) > 0.9


def test_output_is_independent_of_batching(demo_model, stationary_reports):
    received_reports, pipeline = (
        REPORTING_POLICIES["espresense"](0).process_reports(stationary_reports)[:120],
        Pipeline(demo_model),
    )
    events = [event for message in received_reports for event in pipeline.push([message])]
    assert filter_positions(events + pipeline.finish()) == run_pipeline(
        demo_model, received_reports
    )


def test_lag_is_compensated_only_for_declared_running_means():
    def lag_s(slope_db_s, mean_over_s):
        rssi_dbm = -80 + slope_db_s * np.arange(0, 60, 5)
        last_dbm = accumulate_fingerprints(rssi_dbm, 5, mean_over_s=mean_over_s).rssi_dbm[-1, 0]
        return (rssi_dbm[-1] - last_dbm) / slope_db_s

    packets_s = lag_s(0.2, 0)
    assert lag_s(0.21, 0) == pytest.approx(packets_s, abs=0.1)  # decimals do not imply a mean
    assert lag_s(0.2, 15) == pytest.approx(packets_s - 7.5, abs=0.3)
    assert lag_s(0.2, 6) == pytest.approx(packets_s - 3, abs=0.3)


def test_single_outlier_does_not_reset_other_anchors():
    assert accumulate_fingerprints([-80] * 24 + [-45], gap_s=2, anchors=4).weight[-1].min() > 0.5


def test_inactive_anchor_expiry_scales_with_report_interval(demo_model, stationary_reports):
    def measure_expiry_s(reports):
        reports = [r for r in reports if r.anchor != demo_model.anchors[0] or r.time < 30]
        positions = run_pipeline(demo_model, [r for r in reports if r.time < 90])
        return next(p.time for p in positions if p.time > 30 and p.anchors == 3) - 30

    assert (
        measure_expiry_s(stationary_reports)
        < 15
        < measure_expiry_s(REPORTING_POLICIES["espresense"](0).process_reports(stationary_reports))
    )


def test_anchor_with_65_s_interval_is_never_counted_as_missed():
    fingerprints = accumulate_fingerprints([-80] * 120, gap_s=65, anchors=12)
    assert fingerprints.weight[60:].min() > 0
