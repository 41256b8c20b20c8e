"""Recording of survey points, zones and walks, in simulated time."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from blepos.application.survey.coverage import compute_gaps_m, plan_grid, suggest_next_point
from blepos.application.survey.recording import FixedLabelRecording, WalkRecording
from blepos.core.identity import IdentityResolver
from blepos.core.ids import normalize_anchor_id
from blepos.core.records import Location, Report, ZoneInfo
from blepos.errors import InputError
from blepos.receivers.espresense import Espresense
from blepos.receivers.health import AnchorHealthMonitor
from blepos.receivers.input_decoder import InputDecoder
from blepos.receivers.inputs import DecodedInput, Record
from blepos.sim.propagation import Propagation
from blepos.sim.rig import simulate_site
from blepos.storage.recordings import read_reports
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.reader import read_surveys
from tests.support import simulate_reads
from tools.accuracy.walk_labels import SCHEDULES, measure_label_errors, simulate_leg

TAG = "c0de00000001"


@pytest.fixture
def survey_directory(tmp_path):
    return SurveyDirectory(tmp_path / "survey")


def generate_rig_inputs(site, seconds, faults=()):
    decoder = InputDecoder(None, IdentityResolver(), Counter())
    for now, data in simulate_reads(simulate_site(site, 2, faults=faults), seconds):
        yield now, decoder.decode_record(Record(now, 0, data))


def make_mqtt_input(now, mean_over_s=0.0):
    reports = [Report(now, now, TAG, a, (0,), (-70.5,), None, mean_over_s) for a in "abc"]
    return DecodedInput(Record(now, Espresense.code, b""), reports)


def record_until_complete(recording, timed_inputs):
    for now, decoded in timed_inputs:
        recording.handle_input(decoded)
        if recording.is_complete:
            recording.close()
            return now
    return None


def test_point_recording_contains_one_tag_and_loads_as_survey(survey_directory, demo_model):
    recording = FixedLabelRecording(
        survey_directory, TAG, Location(1.5, -2), 0, on_rig=True, seconds=3
    )
    assert 3 <= record_until_complete(recording, generate_rig_inputs(demo_model.site, 5)) < 3.5
    (entry,) = survey_directory.list_entries()
    assert (entry.kind, entry.finished, entry.positions) == ("point", True, [Location(1.5, -2)])
    assert entry.anchors == set(demo_model.anchors)
    survey = read_surveys([survey_directory.path], demo_model.site)
    assert survey.points.tolist() == [[1.5, -2, 0]]
    assert len(survey.time) == pytest.approx(3 / 0.105 * 16, rel=0.15)


@pytest.mark.parametrize(
    ("period_s", "mean_over_s", "expected_s"), [(5, 0, 25), (5, 15, 35), (9, 0, 45)]
)
def test_point_recording_with_slow_receivers_waits_for_enough_reports(
    survey_directory, period_s, mean_over_s, expected_s
):
    recording = FixedLabelRecording(survey_directory, TAG, Location(0, 0), 0, on_rig=False)
    timed_inputs = (
        (now, make_mqtt_input(now, mean_over_s)) for now in range(period_s, 99, period_s)
    )
    assert record_until_complete(recording, timed_inputs) == expected_s


def test_inactive_anchor_and_tag_are_detected_promptly(survey_directory, demo_model):
    detected_recording, undetected_recording = (
        FixedLabelRecording(survey_directory, tag, Location(0, 0), 0, True)
        for tag in (TAG, "other")
    )
    anchor_tracker = AnchorHealthMonitor()
    # The fault starts at 5 s.
    for now, decoded in generate_rig_inputs(demo_model.site, 8, ["stuck"]):
        for listener in (anchor_tracker, detected_recording, undetected_recording):
            listener.handle_input(decoded)
        if now < 5:
            assert (
                detected_recording.get_inactive_anchors(anchor_tracker, demo_model.anchors, now)
                == []
            )
    last_anchor = normalize_anchor_id([*demo_model.site.anchors][-1])
    assert set(detected_recording.get_inactive_anchors(anchor_tracker, ["absent"], 8)) == {
        "absent",
        last_anchor,
    }
    assert [
        recording.is_tag_inactive(8) for recording in (detected_recording, undetected_recording)
    ] == [False, True]
    undetected_recording.close()
    assert len(survey_directory.list_entries()) == 1  # no empty file is created


def test_interrupted_zone_recording_is_saved_and_undo_keeps_file(survey_directory):
    recording = FixedLabelRecording(
        survey_directory, TAG, ZoneInfo("=kitchen, east"), 0, on_rig=False
    )
    recording.handle_input(make_mqtt_input(1))
    (entry,) = survey_directory.list_entries()  # the file is still open, as after SIGKILL
    assert (entry.finished, entry.zone) == (False, ZoneInfo("=kitchen, east"))
    assert "'=kitchen" in entry.path.read_text()
    recording.close()
    assert survey_directory.undo_entry() == entry
    assert survey_directory.list_entries() == []
    assert len(list(survey_directory.path.rglob("*.csv"))) == 1
    assert survey_directory.get_next_number() == 2
    with pytest.raises(InputError, match="nothing to undo"):
        survey_directory.undo_entry()


def test_walk_interpolates_positions_between_waypoints(survey_directory):
    walk = WalkRecording(survey_directory, TAG, Location(0, 0), 0, on_rig=False)
    for now in range(1, 9):
        walk.handle_input(make_mqtt_input(now))
        if now in (2, 6):
            walk.add_waypoint(Location(2, now - 2), now)
    walk.close()
    (entry,) = survey_directory.list_entries()
    positions = {r.time: r.ground_truth[:2] for r in read_reports(entry.path, None, Counter())}
    assert positions == {1: (1, 0), 2: (2, 0), 3: (2, 1), 4: (2, 2), 5: (2, 3), 6: (2, 4)}


@pytest.mark.parametrize(
    ("x", "is_contiguous", "expected_reason"),
    [(8, False, "sight"), (99, True, "quick"), (3.5, True, "long")],
)
def test_implausible_walk_segment_is_discarded_and_walk_continues(
    survey_directory, x, is_contiguous, expected_reason
):
    walk = WalkRecording(survey_directory, TAG, Location(0, 0), 0, on_rig=False)
    for now in range(1, 25):  # all reports arrive before any waypoint
        walk.handle_input(make_mqtt_input(now))
    assert walk.add_waypoint(Location(2, 0), 2) is None
    assert expected_reason in walk.add_waypoint(Location(x, 0), 20, is_contiguous)
    assert walk.add_waypoint(Location(x, 2), 22) is None
    walk.close(24)
    reports = (
        r for e in survey_directory.list_entries() for r in read_reports(e.path, None, Counter())
    )
    assert {r.time: r.ground_truth[:2] for r in reports} == {
        1: (1, 0),
        2: (2, 0),
        21: (x, 1),
        22: (x, 2),
    }
    assert (walk.discarded_s, walk.entry_numbers) == (20, [1, 2])


@pytest.mark.parametrize(
    ("schedule", "min_even_error_m"),
    [
        ("25 s stop at the start", 7),
        ("15 s stop on the way", 4),
        ("even, 0.4 m/s", 0),
        ("even, 1 m/s", 0),
    ],
)
def test_walk_labels_follow_stops_that_the_readings_show(demo_model, schedule, min_even_error_m):
    propagation = Propagation(demo_model.site)
    legs = [simulate_leg(propagation, SCHEDULES[schedule], 0.1, seed) for seed in range(4)]
    saved_m, even_m = map(np.concatenate, zip(*map(measure_label_errors, legs), strict=True))
    assert even_m.max() >= min_even_error_m
    assert saved_m.mean() < 0.6
    assert len(saved_m) > 0.85 * len(even_m)


def test_walk_segment_without_reports_saves_nothing(survey_directory):
    walk = WalkRecording(survey_directory, TAG, Location(0, 0), 0, on_rig=False)
    assert [walk.add_waypoint(Location(x, 0), time) for x, time in ((0, 4), (5, 12))] == [None] * 2
    walk.close(12)
    assert survey_directory.list_entries() == []


def test_zone_recording_excludes_reports_after_end_time(survey_directory):
    recording = FixedLabelRecording(survey_directory, TAG, ZoneInfo("kitchen"), 0, on_rig=False)
    for now in range(1, 9):
        recording.handle_input(make_mqtt_input(now))
    recording.close(3.5)
    assert {
        r.time for r in read_reports(survey_directory.list_entries()[0].path, None, Counter())
    } == {1, 2, 3}


def test_grid_order_is_short_and_suggested_point_is_in_unsurveyed_area(demo_model):
    positions = plan_grid(demo_model.site)
    assert sum(math.dist(a[:2], b[:2]) for a, b in pairwise(positions)) < 2.2 * len(positions)
    west_points = [point for point in positions if point.x < 8]
    assert compute_gaps_m(west_points, west_points).max() == 0
    assert suggest_next_point(demo_model.site, None, west_points).x > 11
