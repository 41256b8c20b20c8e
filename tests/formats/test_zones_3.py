"""A frozen zone model of format 3, for a synthetic house. Never regenerate it."""

from pathlib import Path

from blepos.core.records import Report
from blepos.storage.model_file import read_model
from tests.support import run_pipeline

FIXTURE_DIRECTORY = Path(__file__).parent


def test_format_3_zone_model_tracks_tag_across_surveyed_and_unsurveyed_zones():
    rssi_dbm = [(-55, -75, -80)] * 10 + [(-70, -68, -75)] * 10 + [(-80, -55, -70)] * 10
    reports = [
        Report(time, time, "tag", anchor, [0], [dbm])
        for time, row in enumerate(rssi_dbm)
        for anchor, dbm in zip("abc", row, strict=True)
    ]
    positions = run_pipeline(model := read_model(FIXTURE_DIRECTORY / "zones-3.model"), reports)
    assert [p.zone for p in positions[9::10]] == ["kitchen", "hall", "study"]
    assert model.components.is_fallback.any()
