"""Label outlier detection on a real survey."""

from dataclasses import replace

import numpy as np
import pytest

from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys
from blepos.training.radio_map.train import train_radio_map
from tests.support import REAL_DATA

pytestmark = pytest.mark.long


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings")
def test_point_mislabelled_far_from_all_others_is_excluded():
    site = read_site(REAL_DATA / "tetam/site.toml")
    survey = read_surveys([REAL_DATA / "tetam/survey.csv"], site)
    stops = survey.points.copy()
    stops[np.isclose(stops[:, :2], (2.59, 0.17)).all(axis=1), 0] = 25.9
    _, report = train_radio_map(site, replace(survey, points=stops))
    assert [
        outlier.labelled_position[:2].round(2).tolist() for outlier in report.label_outliers
    ] == [[25.9, 0.17]]
