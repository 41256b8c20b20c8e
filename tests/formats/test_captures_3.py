"""A frozen capture of format 3, which added motion events. Never regenerate it."""

from pathlib import Path

from blepos.core.site import Site
from blepos.storage.sample.reader import read_unlabelled_data

START_TIME = 1.8e9


def test_capture_gives_readings_and_motion_events():
    data = read_unlabelled_data([Path(__file__).with_name("service-3.capture")], Site(""))
    assert data.readings.rssi_dbm.tolist() == [-60, -65, -70, -75]
    assert data.motion == [
        (START_TIME + 5.5, "pir", "Hall", True),
        (START_TIME + 15.5, "pir", "Hall", False),
    ]
    assert not data.dropped
