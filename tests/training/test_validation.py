"""Tests of the validation of a candidate model, and of the decisions that training bases on it."""

import numpy as np
import pytest
from msgspec.structs import replace

import blepos
from blepos.core.site import Anchor, Site
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.storage.edits.site import format_site_toml
from blepos.storage.sample.reader import read_unlabelled_data
from blepos.storage.survey.reader import read_labelled_data
from blepos.training import train
from blepos.training.inputs import TrainingRequest, read_dataset
from blepos.training.validation import Score, Validation, validate_model
from blepos.training.zones.train import train_zone_model

ROOMS = "hall", "kitchen", "study"
SITE = Site("Home", anchors={room: Anchor(zone=room) for room in ROOMS})
SWAPPED_SITE = replace(
    SITE, anchors=SITE.anchors | {"hall": Anchor(zone="study"), "study": Anchor(zone="hall")}
)


def make_rows(visits, tag="band", interval_s=1, start=0, margin_db=15, seed=0):
    """Return table rows for `visits` of (room, seconds). A room's anchor leads by `margin_db`."""
    rng, rooms = np.random.default_rng(seed), [room for room, s in visits for _ in range(s)]
    return [
        (
            start + second,
            tag,
            anchor,
            round(rng.normal(-80 + margin_db * (anchor == room), 4)),
            room,
        )
        for second, room in enumerate(rooms)
        for anchor in ROOMS
        if second % interval_s == 0
    ]


def write_table(path, rows):
    lines = (",".join(map(str, row)) for row in sorted(rows))
    path.write_text("\n".join(["time,tag,anchor,rssi,zone", *lines]))
    return path


def read_survey(path, rows):
    return read_labelled_data([write_table(path, rows)], SITE).to_dataset()


TOUR = [(room, 60) for room in ROOMS]


def test_wrong_model_loses_on_labelled_and_on_unlabelled_data(tmp_path):
    right, wrong = map(build_unsurveyed_model, (SITE, SWAPPED_SITE))
    labelled = read_survey(path := tmp_path / "tour.csv", make_rows(TOUR))
    validation = validate_model(wrong, right, labelled)
    assert validation.reference.hit_rate > 0.9
    assert validation.candidate.hit_rate == pytest.approx(1 / 3, abs=0.05)
    assert "the right room" in validation.find_regression()
    assert validate_model(right, wrong, labelled).find_regression() is None

    unlabelled = read_unlabelled_data([path], SITE)
    assert "clearest rooms" in validate_model(wrong, right, unlabelled).find_regression()
    assert validate_model(right, wrong, unlabelled, supervised=right).find_regression() is None


def test_false_changes_are_counted_with_and_without_labels(tmp_path):
    model = build_unsurveyed_model(SITE)
    rows = make_rows([("hall", 40), ("study", 10)] * 4 + [("hall", 40)], margin_db=25)
    path = tmp_path / "flicker.csv"

    def count_false_changes(dataset):
        return validate_model(model, model, dataset).candidate.false_change_count

    assert count_false_changes(read_survey(path, rows)) == 0
    assert count_false_changes(read_unlabelled_data([path], SITE)) == 4
    assert count_false_changes(read_survey(path, [(*row[:4], "hall") for row in rows])) == 4


@pytest.mark.parametrize(
    ("count", "hours", "is_rejected"), [(5, 1, False), (14, 1, True), (14, 8, False)]
)
def test_only_significant_rise_of_false_changes_is_a_regression(count, hours, is_rejected):
    validation = Validation(Score(0.9, None, 1, count), Score(0.9, None, 1, 3), hours)
    assert bool(validation.find_regression()) is is_rejected


@pytest.mark.parametrize(
    ("loss", "error", "is_rejected"),
    [(0.01, 0, False), (0.04, 0.01, True), (0.04, 0.03, False), (0.08, 0.2, True)],
)
def test_hit_rate_tolerance_grows_with_standard_error_up_to_limit(loss, error, is_rejected):
    validation = Validation(Score(0.9 - loss, None, 1, 0), Score(0.9, None, 1, 0), 1, error)
    assert bool(validation.find_regression()) is is_rejected


@pytest.mark.long
def test_slow_stationary_tag_does_not_lower_hit_rate_of_fast_tag(tmp_path):
    survey = write_table(tmp_path / "survey.csv", make_rows(TOUR, margin_db=8))
    rows = make_rows(TOUR * 2, start=1000, margin_db=8, seed=1)
    rows += make_rows([("study", 3600)], "keys", interval_s=10, start=1000, margin_db=8, seed=2)
    surveyed, _ = blepos.train_model(survey)
    learned, _ = blepos.train_model(survey, learn=write_table(tmp_path / "day.csv", rows))
    test_data = read_survey(tmp_path / "test.csv", make_rows(TOUR * 5, margin_db=8, seed=3))
    validation = validate_model(learned, surveyed, test_data)
    assert validation.candidate.hit_rate > max(validation.reference.hit_rate - 0.01, 0.9)


@pytest.fixture
def request_with_recording(tmp_path):
    (site := tmp_path / "site.toml").write_text(format_site_toml(SITE))
    return TrainingRequest(
        site=site, recordings=[write_table(tmp_path / "day.csv", make_rows(TOUR * 2))]
    )


def test_harmful_learning_is_left_out(request_with_recording, monkeypatch):
    def train_with_swapped_zones(site, dataset, *arguments):
        return train_zone_model(SWAPPED_SITE if dataset else site, dataset, *arguments)

    assert train.train_model(request_with_recording)[1].learned
    monkeypatch.setattr(train, "train_zone_model", train_with_swapped_zones)
    model, result = train.train_model(request_with_recording)
    assert (result.learned, len(model.components)) == (False, 0)
    assert "is left out: in a trial" in result.lines[-1]


@pytest.mark.long
def test_new_model_is_compared_with_model_in_use(request_with_recording, tmp_path, monkeypatch):
    assert train.train_model(request_with_recording)[1].passed_comparison is None
    blepos.save_model(build_unsurveyed_model(SITE), path := tmp_path / "in-use.model")
    request = replace(request_with_recording, reference=path)
    assert train.train_model(request)[1].passed_comparison

    monkeypatch.setattr(train, "train_zone_model", lambda *_: train_zone_model(SWAPPED_SITE, None))
    _, result = train.train_model(replace(request, surveys=request.recordings, recordings=()))
    assert result.passed_comparison is False
    assert result.lines[-1].startswith("The model in use is better")


def test_sensor_zone_gets_spelling_of_site(request_with_recording, tmp_path):
    (motion := tmp_path / "motion.csv").write_text(
        "time,sensor,zone,state\n5,a,Living Room,on\n6,b,Attic,on"
    )
    site = Site("Home", anchors={"hall": Anchor(zone="living_room")})
    dataset = read_dataset(replace(request_with_recording, motion=motion), site)
    assert [event.zone for event in dataset.motion] == ["living_room", "Attic"]
