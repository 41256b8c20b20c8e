"""Tests of a node that reads 20 dB high and says so in `rxAdj`, as an ESP32-S3 does."""

import json
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.pipeline import Pipeline
from blepos.core.site import Anchor, Site
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.receivers.espresense import Espresense
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import Record
from blepos.storage.config import Config
from blepos.storage.edits.site import format_site_toml
from blepos.storage.model_file import read_model, write_model
from blepos.storage.sample.schema import StoredSample, write_sample
from blepos.storage.sample.segment import Segmenter
from blepos.training.inputs import TrainingRequest
from blepos.training.train import train_model
from tests.support import filter_positions

ZONES = "hall", "kitchen", "study"
SITE = Site("Home", anchors={zone: Anchor(zone=zone) for zone in ZONES})


def simulate_reports(zone, stated_db=20, start_time=1.8e9, duration_s=60):
    """Return the decoded reports of a tag in `zone`. The kitchen's node states `stated_db`."""
    decoder = InputDecoder(SITE, Config().build_identities(), Counter())
    rng, reports = np.random.default_rng(int(start_time)), []
    for second in range(duration_s):
        for node in ZONES:
            raw_dbm = rng.normal(-62 if node == zone else -76, 1.5) + 20 * (node == "kitchen")
            offset_db = stated_db * (node == "kitchen")
            payload = json.dumps({"rssi": raw_dbm - offset_db, "rxAdj": offset_db}).encode()
            topic = f"espresense/devices/keys/{node}"
            record = Record.from_message(start_time + second, Espresense.code, topic, payload)
            reports += decoder.decode_record(record).reports
    return reports


def get_published_zones(model, reports):
    return {position.zone for position in filter_positions(Pipeline(model).push(reports))}


@pytest.mark.parametrize("zone", ZONES)
def test_model_with_no_survey_applies_stated_offset(zone):
    assert get_published_zones(build_unsurveyed_model(SITE), simulate_reports(zone)) == {zone}


def test_learned_model_keeps_its_offset_when_node_is_retuned(tmp_path):
    segmenter, segments = Segmenter(Counter()), []
    for index, zone in enumerate(ZONES * 2):
        segments += segmenter.push_inputs(simulate_reports(zone, 20, 1.8e9 + 120 * index, 120))
    write_sample(tmp_path / "sample", StoredSample(segments + segmenter.flush_segments()))
    (tmp_path / "site.toml").write_text(format_site_toml(SITE))
    request = TrainingRequest(recordings=[tmp_path / "sample"], site=tmp_path / "site.toml")
    with (tmp_path / "model").open("wb") as file:
        write_model(train_model(request)[0], file)
    model = read_model(tmp_path / "model")
    assert model.stated_offsets_db == {"hall": 0, "kitchen": 20, "study": 0}
    for zone in ZONES:
        assert get_published_zones(model, simulate_reports(zone, stated_db=0)) == {zone}


def test_released_survey_model_ignores_stated_offset(demo_model):
    report = simulate_reports("hall")[0]
    reports = [replace(report, anchor=anchor) for anchor in demo_model.anchors]

    def estimate_positions(reports):
        pipeline = Pipeline(demo_model)
        return filter_positions(pipeline.push(reports) + pipeline.finish())

    expected = estimate_positions(reports)
    assert expected
    assert estimate_positions([replace(reports[0], offset_db=20), *reports[1:]]) == expected
