"""A model whose estimates are predictable, for tests of the pipeline's own logic."""

import random

from blepos.core.method import Estimate, Model, Positioner, create_positioner
from blepos.core.records import Report, ZoneChange, ZoneInfo
from blepos.core.site import Anchor, Site

ZONES = "bedroom", "hall", "kitchen"
BEDROOM, HALL, KITCHEN = (-55, -75, -85), (-75, -55, -72), (-85, -74, -56)
MIN_INSIDE_DBM = -88


class StrongestAnchorModel(Model, frozen=True):
    """Each anchor is named after its zone."""

    def list_zones(self):
        return [ZoneInfo(zone) for zone in ZONES]


class StrongestAnchorPositioner(Positioner):
    def estimate_positions(self, steps):
        for index, step in enumerate(steps):
            report = max(step.reports, key=lambda report: report.rssi_dbm[0])
            zone = report.anchor if report.rssi_dbm[0] >= MIN_INSIDE_DBM else None
            yield Estimate(index, None, None, None, None, zone, len(step.reports), 0.9)


create_positioner.register(StrongestAnchorModel, lambda *_: StrongestAnchorPositioner())
MODEL = StrongestAnchorModel(Site("home", anchors={"new": Anchor(zone="kitchen")}), list(ZONES))


def make_reports(rssi_dbm, start, end, tag="tag", interval_s=1, anchors=ZONES, noise_db=1.5):
    """Return noisy reports from `start` to `end`. `rssi_dbm` may be a function of the time."""
    rng = random.Random(start)
    return [
        Report(time, time, tag, anchor, [0], [rng.gauss(dbm, noise_db)])
        for time in map(float, range(start, end, interval_s))
        for anchor, dbm in zip(
            anchors, rssi_dbm(time) if callable(rssi_dbm) else rssi_dbm, strict=True
        )
    ]


def make_exit_reports(start, tag="tag", offset_db=0):
    """Return 15 s of reports of a tag that fades out from the hall."""

    def get_rssi_dbm(time):
        return [dbm + offset_db - 2 * (time - start) for dbm in HALL]

    return make_reports(get_rssi_dbm, start, start + 15, tag)


def get_transitions(events):
    return [(event.left, event.zone) for event in events if isinstance(event, ZoneChange)]
