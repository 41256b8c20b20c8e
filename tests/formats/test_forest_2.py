"""A frozen coordinate model of format 2. Never regenerate it: add a new file instead."""

import math
from pathlib import Path

from blepos.storage.model_file import read_model
from tests.support import run_replay

FIXTURE_DIRECTORY = Path(__file__).parent


def test_format_2_forest_locates_captured_tag_and_has_unsurveyed_cells():
    last_position = run_replay(
        FIXTURE_DIRECTORY / "1.capture", "--model", FIXTURE_DIRECTORY / "forest-2.model"
    )[-1]
    assert math.dist((last_position["x"], last_position["y"]), (2.5, 1.5)) < min(
        last_position["accuracy"], 1.5
    )
    model = read_model(FIXTURE_DIRECTORY / "forest-2.model")
    assert model.has_survey
    assert not model.grid.surveyed_mask.all()
