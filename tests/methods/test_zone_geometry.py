"""Tests of the zones of a model with coordinates: without outlines, and across site edits."""

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.records import ZoneChange
from blepos.core.settings import Settings
from blepos.core.site import Anchor, Floor, Site, Zone
from blepos.methods.zone_geometry import ZoneGeometry
from tests.support import filter_positions, run_pipeline, simulate_walk

ANCHOR_ZONES = "workshop", "meeting", "kitchen", "office"


def simulate_stationary(model, point, duration_s):
    return simulate_walk(
        model.site, lambda _: point, duration_s, np.random.default_rng(0), period=0.4
    )


def find_zone(site, point, floor=0):
    names, coverage = ZoneGeometry(site).compute_coverage(np.array([point]), np.array([floor]), 0.1)
    return names[coverage[0].argmax()]


def test_anchor_zone_covers_nearest_area_outside_outlines():
    site = Site(
        "House",
        floors={"down": Floor(0), "up": Floor(3)},
        anchors={
            "a": Anchor(x=0, y=0, zone="hall", floor="down"),
            "b": Anchor(x=6, y=0, zone="Study", floor="down"),
            "c": Anchor(x=0, y=4, zone="den", floor="down"),
        },
        zones={"study": Zone([(2, -1), (7, -1), (7, 1), (2, 1)], "down")},
    )
    points = [(1, 0), (2.5, 0), (1, 3), (8, 0), (-9, 0)]
    assert [find_zone(site, point) for point in points] == ["hall", "study", "den", None, None]
    assert find_zone(site, (1, 0), floor=1) is None


@pytest.mark.parametrize("has_coordinates", [True, False])
def test_site_without_outlines_publishes_zone_of_nearest_anchor(demo_model, has_coordinates):
    anchors = demo_model.site.anchors
    zoned = {
        id: replace(anchors[id], zone=zone) for id, zone in zip(anchors, ANCHOR_ZONES, strict=True)
    }
    if not has_coordinates:
        zoned = {id: replace(anchor, x=None, y=None) for id, anchor in zoned.items()}
    model = demo_model.adapt_to_site(replace(demo_model.site, anchors=zoned, zones={}))
    assert {info.zone for info in model.list_zones()} == {*ANCHOR_ZONES}
    for anchor, zone in zip(anchors.values(), ANCHOR_ZONES, strict=True):
        point = 0.8 * np.array([anchor.x, anchor.y]) + 0.2 * np.array([8, 5])
        last = run_pipeline(model, simulate_stationary(demo_model, point, 4))[-1]
        assert last.zone == zone
        assert last.probability > 0.7


def test_site_without_zones_publishes_no_probability(demo_model):
    model = demo_model.adapt_to_site(replace(demo_model.site, zones={}))
    last = run_pipeline(model, simulate_stationary(demo_model, (5.1, 2.2), 2))[-1]
    assert (last.zone, last.probability) == (None, None)


@pytest.mark.parametrize(("new_name", "expected"), [("studio", "studio"), (None, "elsewhere")])
def test_renamed_or_removed_zone_never_gives_neighbour(demo_model, new_name, expected):
    reports, pipeline = simulate_stationary(demo_model, (5.1, 2.2), 60), Pipeline(demo_model)
    assert filter_positions(pipeline.push(reports[:-100]))[-1].zone == "workshop"
    zones = dict(demo_model.site.zones)
    outline = zones.pop("workshop")
    zones |= {new_name: outline} if new_name else {}
    pipeline.reconfigure(
        demo_model.adapt_to_site(replace(demo_model.site, zones=zones)), Settings()
    )
    events = pipeline.push(reports[-100:])
    assert [event.zone for event in events if isinstance(event, ZoneChange)] == [expected]
    assert {position.zone for position in filter_positions(events)} == {new_name}
