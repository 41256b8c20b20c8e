"""Tests of a radio map with no survey, which must assume nothing about the hardware's RSSI."""

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import Report
from blepos.core.site import Anchor
from blepos.sim.propagation import Propagation
from blepos.training.radio_map.train import train_unsurveyed_map
from tests.support import filter_positions, run_pipeline
from tools.common.sites import create_house_site

SITE = create_house_site()
SITE = replace(SITE, anchors=SITE.anchors | {"hall": Anchor(x=6, y=7.5, z=0.5, floor="ground")})
GROUND_ANCHORS = [id for id, anchor in SITE.anchors.items() if anchor.floor == "ground"]


@pytest.fixture(scope="module")
def model():
    return train_unsurveyed_map(replace(SITE, walls=[]))


@pytest.fixture(scope="module")
def walk_reports():
    """Two weak tags that cross the two floors, and are often out of the other floor's range."""
    rng, propagation, reports = np.random.default_rng(0), Propagation(SITE), []
    xy = np.linspace((1, 1), (11, 7), 60)
    for floor in 0, 1:
        rssi_dbm = rng.normal(propagation.compute_mean_rssi(xy, floor) - 15, 4).round()
        reports += [
            Report(
                second,
                second,
                f"tag{floor}",
                propagation.anchors[anchor],
                [0],
                [rssi_dbm[second, anchor]],
            )
            for second, anchor in np.argwhere(rssi_dbm > -93).tolist()
        ]
    return sorted(reports, key=lambda report: report.time)


@pytest.mark.parametrize("offset_db", [-15, 15])
def test_common_rssi_offset_changes_no_zone(model, walk_reports, offset_db):
    shifted = [replace(r, rssi_dbm=[r.rssi_dbm[0] + offset_db]) for r in walk_reports]
    expected, actual = (run_pipeline(model, reports) for reports in (walk_reports, shifted))
    assert len({position.zone for position in expected}) >= 4
    assert [position.zone for position in actual] == [position.zone for position in expected]


def test_weak_tag_is_on_floor_of_anchors_that_receive_it(model):
    rng = np.random.default_rng(0)
    for _ in range(4):
        means_dbm = rng.permutation([-85, -88, -90, -93])
        reports = [
            Report(second, second, "tag", anchor, [0], [round(rng.normal(dbm, 2))])
            for second in range(30)
            for anchor, dbm in zip(GROUND_ANCHORS, means_dbm, strict=True)
        ]
        assert {position.floor for position in run_pipeline(model, reports)} == {"ground"}


def test_output_is_independent_of_batching(model, walk_reports):
    pipeline = Pipeline(model)
    events = [event for report in walk_reports for event in pipeline.push([report])]
    assert filter_positions(events + pipeline.finish()) == run_pipeline(model, walk_reports)
