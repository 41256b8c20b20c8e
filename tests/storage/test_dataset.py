"""Tests of `Dataset`: selection, concatenation and labelling preserve every reading's meaning."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from blepos.core.records import Report
from blepos.core.site import Site, Zone
from blepos.storage.dataset import (
    UNLABELLED,
    Dataset,
    LabelInterval,
    LabelSource,
    concatenate_datasets,
)
from blepos.storage.sample.segment import Segmenter
from blepos.storage.survey.reader import read_labelled_data
from firmware_protocol import NOT_HEARD_DBM


def make_unlabelled(reports):
    segmenter = Segmenter(Counter())
    return Dataset.from_segments([*segmenter.push_inputs(reports), *segmenter.flush_segments()])


def make_random_reports(rng, tags="pq", anchors="abc"):
    return [
        Report(time, time, rng.choice(tags), rng.choice(anchors), [0], [rng.randrange(-90, -40)])
        for time in range(600)
    ]


def list_rows(dataset):
    """Return each reading's tag, time, anchor, RSSI, zone, source and weight, sorted."""
    zones = [*(zone.zone.lower() for zone in dataset.zones), ""]
    readings = dataset.readings
    columns = readings.row, dataset.time, readings.anchor, readings.rssi_dbm
    return sorted(
        (
            dataset.tag_ids[dataset.tag[row]],
            time,
            dataset.anchors[anchor],
            rssi_dbm,
            zones[dataset.zone_index[row]],
            dataset.source[row],
            dataset.weight[row],
        )
        for row, time, anchor, rssi_dbm in zip(*columns, strict=True)
    )


@pytest.mark.parametrize("seed", range(10))
def test_each_reading_gets_last_interval_that_contains_it(seed):
    rng = Random(seed)
    dataset = make_unlabelled(make_random_reports(rng))
    intervals = [
        LabelInterval(rng.choice("pqr"), start, start + rng.randrange(200), zone, rng.random())
        for zone in ["hall", "Study", None, "Hall", "attic", "study"]
        for start in [rng.randrange(600)]
    ]
    expected = []
    for tag, time, *reading, _, _, _ in list_rows(dataset):
        labels = [
            (i.zone.lower(), LabelSource.ANSWER, i.weight)
            for i in intervals
            if i.zone and i.tag == tag and i.start <= time <= i.end
        ]
        expected.append((tag, time, *reading, *[("", LabelSource.NONE, 0), *labels][-1]))
    labelled = dataset.label_intervals(intervals, LabelSource.ANSWER)
    assert list_rows(labelled) == expected
    assert len(labelled.zones) == len({row[4] for row in expected} - {""})
    whole_recording = LabelInterval("p", 0, 600, "porch")
    relabelled = labelled.label_intervals([whole_recording], LabelSource.MOTION)
    assert [row for row in list_rows(relabelled) if row[5] == LabelSource.ANSWER] == [
        row for row in expected if row[4]
    ]


@pytest.mark.parametrize("seed", range(5))
def test_concatenation_and_selection_are_inverse(seed):
    rng = Random(seed)
    unlabelled = make_unlabelled(make_random_reports(rng, "qr", "dcb"))
    intervals = [LabelInterval("p", 0, 300, "study"), LabelInterval("q", 100, 600, "hall", 0.5)]
    labelled = make_unlabelled(make_random_reports(rng)).label_intervals(
        intervals, LabelSource.SURVEY
    )
    survey = labelled.select_zone_labelled()
    joined = concatenate_datasets([survey, unlabelled])
    assert list_rows(joined.select_zone_labelled()) == list_rows(survey)
    assert list_rows(selected := joined.select_unlabelled()) == list_rows(unlabelled)
    assert (selected.anchors, selected.tag_ids) == (["b", "c", "d"], ["q", "r"])
    assert (selected.recording_index == unlabelled.recording_index).all()
    assert (joined.alive[~joined.is_labelled, joined.anchors.index("a")] == -1).all()
    assert joined.select_coordinate_labelled() is None


def test_survey_labels_have_coordinates_zones_and_sources(tmp_path):
    header = "time,tag,anchor,rssi,x,y,zone\n"
    (tmp_path / "0001-point.csv").write_text(header + "1,t,a,-60,1,1,\n2,t,a,-61,9,9,\n")
    (tmp_path / "0002-correction.csv").write_text(header + "3,t,a,-62,,,hall\n")
    (tmp_path / "0003-answer.csv").write_text(header + "4,t,a,-63,,,attic\n")
    site = Site("Home", zones={"Hall": Zone([(0, 0), (3, 0), (3, 3), (0, 3)])})
    dataset = read_labelled_data([tmp_path], site).to_dataset()
    assert [zone.zone for zone in dataset.zones] == ["Hall"]
    assert dataset.zone_index.tolist() == [0, UNLABELLED, 0]
    assert dataset.source.tolist() == [LabelSource.SURVEY] * 2 + [LabelSource.CORRECTION]
    assert np.isnan(dataset.points[:, 0]).tolist() == [False, False, True]


def test_reports_of_several_antennas_are_reassembled():
    reports = [
        Report(time, time, "p", "a", [0, 0, 2], [-60.0, NOT_HEARD_DBM, -70.0]) for time in (0, 9, 9)
    ]
    dataset = make_unlabelled(reports)
    assert dataset.readings.to_reports(dataset.time, "p", dataset.anchors) == reports
