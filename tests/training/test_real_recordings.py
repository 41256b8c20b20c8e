"""Radio map errors on real recordings, with bounds that fail if any one feature is removed."""

from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.storage.recordings import read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys
from blepos.training.radio_map.train import train_radio_map
from tests.support import REAL_DATA, run_pipeline

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings"),
]


def train_on_dataset(name, survey_pattern):
    site = read_site(REAL_DATA / name / "site.toml")
    model, report = train_radio_map(
        site, read_surveys(sorted((REAL_DATA / name).glob(survey_pattern)), site)
    )
    assert report.label_outliers == []
    return model


def load_reports(path, model):
    return [*read_reports(path, model.site, Counter())]


def measure_errors_m(model, reports):
    estimates = np.array([(p.time, p.x, p.y) for p in run_pipeline(model, reports)])
    rows = np.searchsorted([report.time for report in reports], estimates[:, 0] - 1e-3)
    return np.hypot(*(estimates[:, 1:] - [reports[row].ground_truth[:2] for row in rows]).T)


def test_error_is_bounded_for_slow_robot_in_flat():
    model = train_on_dataset("flat", "survey.csv")
    assert measure_errors_m(model, load_reports(REAL_DATA / "flat/walk.csv", model)).mean() < 0.95


def test_error_is_bounded_for_office_walks_with_and_without_anchor_offset():
    model = train_on_dataset("tetam", "survey.csv")
    walks = [load_reports(path, model) for path in sorted((REAL_DATA / "tetam/walks").iterdir())]
    assert np.concatenate([measure_errors_m(model, walk) for walk in walks]).mean() < 1.245

    def add_offset(report):
        return replace(report, rssi_dbm=[report.rssi_dbm[0] + 15])

    offset_errors = [
        measure_errors_m(model, [add_offset(r) if r.anchor == anchor else r for r in walk])
        for walk, anchor in zip(walks, model.anchors, strict=False)
    ]
    assert np.concatenate(offset_errors).mean() < 2.0


def test_error_is_bounded_for_corridor_on_another_day():
    model, errors = train_on_dataset("brno", "corridor/*X0.9m.txt"), []
    for log in sorted((REAL_DATA / "brno/corridor-other-day").iterdir()):
        x = float(log.name.removeprefix("dist.").partition("m")[0])
        errors.append(abs(run_pipeline(model, load_reports(log, model)[:160])[-1].x - x))
    assert np.mean(errors) < 0.98


def test_offset_is_attributed_only_to_changed_anchor():
    model, reports, start = train_on_dataset("tetam", "survey.csv"), [], 0.0
    offset_anchor = model.anchors[7]
    for path in sorted((REAL_DATA / "tetam/walks").iterdir()) * 2:
        walk = sorted(load_reports(path, model), key=lambda report: report.time)
        for report in walk:
            time = start + report.time - walk[0].time
            rssi_dbm = [
                dbm + 10 * (report.anchor == offset_anchor and time > 300)
                for dbm in report.rssi_dbm
            ]
            reports.append(replace(report, arrival=time, time=time, rssi_dbm=rssi_dbm))
        start = reports[-1].time + 1
    pipeline, flagged_anchors = Pipeline(model), set()
    for batch_start in range(0, len(reports), 200):
        pipeline.push(reports[batch_start : batch_start + 200])
        flagged_anchors |= {
            anchor for anchor, db in pipeline.get_anchor_offsets_db().items() if abs(db) >= 6
        }
    assert flagged_anchors == {offset_anchor}
