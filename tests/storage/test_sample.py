"""Tests of the learning sample: segmentation, eviction and storage."""

import stat
import threading
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import pytest

from blepos.core.records import MotionEvent, Report, Status
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.dataset import Dataset, LabelInterval
from blepos.storage.sample import reservoir, segment
from blepos.storage.sample.motion import select_motion_events
from blepos.storage.sample.reader import read_unlabelled_data
from blepos.storage.sample.reservoir import SegmentReservoir
from blepos.storage.sample.schema import (
    SAMPLE_NAME,
    StoredSample,
    delete_tag_from_sample,
    edit_sample,
    read_sample,
    write_sample,
)
from blepos.storage.sample.segment import Segmenter

FORMAT_1_SAMPLE = Path(__file__).parents[1] / "formats/learning-1.sample"


def make_reports(start, seconds, tag="tag", strongest_anchor="a", period=5):
    return [
        Report(time, time, tag, anchor, [0], [-50.0 if anchor == strongest_anchor else -80.0])
        for time in range(start, start + seconds, period)
        for anchor in "ab"
    ]


def split_into_segments(inputs):
    segmenter = Segmenter(Counter())
    return [*segmenter.push_inputs(inputs), *segmenter.flush_segments()]


def write_table(path, reports):
    rows = (f"{r.time},{r.tag},{r.anchor},{r.rssi_dbm[0]}\n" for r in reports)
    path.write_text("time,tag,anchor,rssi\n" + "".join(rows))
    return path


def test_recording_within_limits_is_retained_completely_and_in_order(tmp_path):
    reports = sorted(
        make_reports(0, 300) + make_reports(100, 60, "other", "b"), key=lambda report: report.time
    )
    data = read_unlabelled_data([write_table(tmp_path / "life.csv", reports)], Site(""))
    is_target_tag = data.tag[data.readings.row] == 1
    assert data.time[is_target_tag].tolist() == [r.time for r in reports if r.tag == "tag"]
    assert data.readings.rssi_dbm[is_target_tag].tolist() == [-50, -80] * 60
    assert data.is_continuation.tolist() == [False, True, False, True, True]


def test_reading_directory_retains_only_requested_tag(tmp_path):
    write_table(tmp_path / "monday.csv", make_reports(0, 60))
    write_table(tmp_path / "tuesday.csv", make_reports(0, 60, "stranger"))
    (tmp_path / "notes.txt").write_text("Two days at home.\n")
    data = read_unlabelled_data([tmp_path], Site(""), tags=["tag"])
    assert (len(data.tag), data.dropped["unlisted_tag"], len(data.ignored)) == (1, 24, 1)
    with pytest.raises(InputError, match="no --tag is heard"):
        read_unlabelled_data([tmp_path], Site(""), tags=["nobody"])


def test_eviction_thins_largest_stratum_and_favours_recent_segments(monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_SEGMENTS", 30)
    sample = SegmentReservoir(
        split_into_segments(
            make_reports(0, 1200, strongest_anchor="b") + make_reports(1200, 3 * 86_400, period=60)
        )
    )
    starts = [s.start for s in sample.segments]
    assert len(starts) == 30
    assert sum(start < 1200 for start in starts) == 10
    by_day = Counter((start - 1200) // 86_400 for start in starts[10:])
    assert 0 < by_day[0] < by_day[2]


def test_reading_count_is_bounded_with_many_tags(monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_READINGS", 3000)
    monkeypatch.setattr(segment, "MAX_OPEN_READINGS", 1000)
    reports = sorted(
        (r for n in range(100) for r in make_reports(0, 240, f"t{n}")), key=lambda r: r.time
    )
    assert max(s.reading_count for s in split_into_segments(reports)) == 10
    assert (
        2900
        < sum(s.reading_count for s in SegmentReservoir(split_into_segments(reports)).segments)
        <= 3000
    )


def test_anchor_offline_during_part_of_segment_is_marked_offline():
    inputs = [
        *make_reports(0, 60),
        Status(60, "b", False),
        Status(90, "b", True),
        *make_reports(90, 150),
    ]
    assert Dataset.from_segments(split_into_segments(inputs)).alive.tolist() == [
        [1, -1],
        [1, 1],
    ]


def test_rotating_addresses_and_short_segments_are_excluded():
    rotating = [Report(t, t, "phone", "a", [0], [-60], rotates=True) for t in range(60)]
    assert split_into_segments(rotating) == split_into_segments(make_reports(0, 4, period=1)) == []


def test_sample_file_is_private_and_tag_can_be_deleted(tmp_path):
    path = tmp_path / SAMPLE_NAME
    write_sample(
        path,
        StoredSample(
            split_into_segments(make_reports(0, 60))
            + split_into_segments(make_reports(0, 60, "other"))
        ),
    )
    delete_tag_from_sample(tmp_path, "other")
    assert [s.tag for s in read_sample(path).segments] == ["tag"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_concurrent_writers_lose_no_updates(tmp_path):
    def add_deletions(name):
        for number in range(5):
            with edit_sample(tmp_path / SAMPLE_NAME) as sample:
                sample.deletion_times[f"{name}{number}"] = 0

    writers = [threading.Thread(target=add_deletions, args=[name]) for name in "abc"]
    for step in threading.Thread.start, threading.Thread.join:
        [*map(step, writers)]
    assert len(read_sample(tmp_path / SAMPLE_NAME).deletion_times) == 15


def test_format_1_sample_is_readable():
    data = read_unlabelled_data([FORMAT_1_SAMPLE], Site(""))
    assert (data.anchors, len(data.time), data.relocation_times) == (["a", "b"], 120, {"a": 50.0})
    assert data.changes == [AnchorChange("swapped", ("a", "b"), 100.0)]


def test_corrupted_sample_is_rejected_or_valid(tmp_path):
    """The checksum is recomputed, so that the corruption reaches the later validation."""
    header, _, body = FORMAT_1_SAMPLE.read_bytes().partition(b"\n")
    rng, path, rejected_count = Random(0), tmp_path / "sample", 0
    for _ in range(200):
        payload = bytearray(body[4:])
        payload[rng.randrange(len(payload))] = rng.randrange(256)
        path.write_bytes(header + b"\n" + zlib.crc32(payload).to_bytes(4, "little") + payload)
        rejected_count += 1
        with suppress(InputError):
            data = read_unlabelled_data([path], Site(""))
            assert np.isfinite(data.time).all()
            assert (data.readings.rssi_dbm < 0).all()
            rejected_count -= 1
    assert 0 < rejected_count < 200
    path.write_bytes(FORMAT_1_SAMPLE.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        read_sample(path)


def test_format_2_sample_is_readable():
    path = FORMAT_1_SAMPLE.with_stem("learning-2")
    data = read_unlabelled_data([path], Site(""))
    assert (len(data.time), read_sample(path).confirmed_time) == (120, 300.0)
    assert data.motion == [(10.0, "pir", "hall", True), (40.5, "pir", "hall", False)]
    assert data.anchor_offsets_db == {"b": 20.0}


def test_answered_segments_are_not_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_SEGMENTS", 20)
    path = write_table(tmp_path / "day.csv", make_reports(0, 86_400, "aabbccddeeff", period=30))
    short = LabelInterval("AA:BB:CC:DD:EE:FF", 5000, 5060, "hall")
    long = LabelInterval("aabbccddeeff", 20_000, 50_000, None)
    data = read_unlabelled_data([path], Site(""), answers=[short, long])
    assert data.answers == [short._replace(tag="aabbccddeeff"), long]
    assert {5010, 5040} <= {*data.time}
    assert np.histogram(data.time, 8, (long.start, long.end))[0].all()
    assert len(data.tag) <= 20 + 2 + 9


def test_motion_far_from_segments_is_dropped_in_whole_activations():
    def make_activation(start, end, sensor="pir"):
        return [MotionEvent(start, sensor, "hall", True), MotionEvent(end, sensor, "hall", False)]

    segments = split_into_segments(make_reports(5000, 60))
    kept = make_activation(1000, 5010) + make_activation(5100, 9000)
    dropped = make_activation(0, 30) + make_activation(9500, 9530) + make_activation(10, 4000, "b")
    assert select_motion_events(dropped + kept + kept, segments) == kept
