"""The service's subprocess gives advice for every kind of site that can learn."""

import pytest

from blepos.core.site import Anchor, Site, Zone
from blepos.storage.advice import AdviceRequest
from blepos.storage.dataset import LabelInterval
from blepos.storage.edits.site import format_site_toml
from blepos.training.advice import compute_advice
from tests.training.test_validation import ROOMS, TOUR, make_rows, write_table

POSITIONED_ANCHORS = {room: Anchor(x=4.0 * index, y=1.0) for index, room in enumerate(ROOMS)}
OUTLINES = {
    room: Zone([(4 * n - 2, 0), (4 * n + 2, 0), (4 * n + 2, 3), (4 * n - 2, 3)])
    for n, room in enumerate(ROOMS)
}


@pytest.mark.parametrize("seconds", [20, 900])
@pytest.mark.parametrize(
    ("site", "expected_zones"),
    [
        (Site("Zones", anchors={room: Anchor(zone=room) for room in ROOMS}), ROOMS),
        (Site("One anchor", anchors={"hall": Anchor(zone="hall")}), ["hall"]),
        (Site("Outlines", anchors=POSITIONED_ANCHORS, zones=OUTLINES), ROOMS),
        (Site("No zones", anchors=POSITIONED_ANCHORS), []),
    ],
)
def test_status_lists_zones_and_only_a_candidate_is_chosen(tmp_path, site, expected_zones, seconds):
    (site_path := tmp_path / "site.toml").write_text(format_site_toml(site))
    recording = write_table(tmp_path / "day.csv", make_rows(TOUR * 5)[: seconds * len(ROOMS)])
    candidates = [LabelInterval("band", 0, 20, None), LabelInterval("other", 0, 20, None)]
    advice = compute_advice(AdviceRequest([], [str(recording)], str(site_path), candidates))
    assert sorted(zone["zone"] for zone in advice.zone_status["zones"]) == sorted(expected_zones)
    assert advice.candidate in (None, candidates[0])
