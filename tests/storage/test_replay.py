"""A replay finds the gaps of a recording, however the recording is divided into batches."""

from itertools import batched
from pathlib import Path

import pytest

from blepos.core.pipeline import Pipeline
from blepos.core.records import Status
from blepos.core.settings import Settings
from blepos.storage.replay import replay_recording
from tests.core.helpers import HALL, MODEL, make_reports


@pytest.mark.parametrize("batch_size", [1, 2, 7, 1000])
def test_gaps_are_clock_resets_and_outages_up_to_the_first_status(batch_size):
    inputs = [
        *make_reports(HALL, 0, 5),
        *make_reports(HALL, 200, 205),  # too short for an outage
        *make_reports(HALL, 1000, 1005),
        Status(2000.0, "hall", True),
        *make_reports(HALL, 3000, 3005),  # the status shows that the receiver was running
        *make_reports(HALL, 10, 15),
    ]
    recording = batched(inputs, batch_size, strict=False)
    batches = list(replay_recording(Pipeline(MODEL), Settings(), recording, Path("recording")))
    gaps = [(batches[i - 1].now, batch.now) for i, batch in enumerate(batches) if batch.is_gap]
    assert gaps == [(204, 1000), (1004, 2000), (3004, 10)]
