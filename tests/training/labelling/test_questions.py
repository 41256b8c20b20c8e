"""The choice of questions, and the labels that their answers give."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blepos.core.records import MotionEvent
from blepos.core.site import Site
from blepos.storage.dataset import Dataset, LabelInterval, LabelSource
from blepos.storage.sample.segment import READING_DTYPE, Segment
from blepos.training.labelling.inference import infer_labels
from blepos.training.labelling.questions import MIN_GAIN, choose_questions, rank_questions
from blepos.training.labelling.status import assess_zones
from tools.common.household import FIRST_DAY
from tools.common.motion_sensors import Family

pytestmark = pytest.mark.long

ZONES_WITHOUT_ANCHORS = "hall", "bathroom", "landing"


def collect_answers(site, family, dataset, counts):
    for count in counts:
        questions = choose_questions(site, dataset, count)
        answers = [family.answer_question(*question[:3]) for question in questions]
        dataset = replace(dataset, answers=dataset.answers + answers)
    return dataset


@pytest.fixture(scope="module")
def answered(site, family, dataset):
    return collect_answers(site, family, dataset, [4, 4, 4])


def test_twelve_answers_label_most_readings_and_add_zones(site, family, answered):
    labelled = infer_labels(site, answered)
    correct, incorrect = family.score_labels(labelled)
    assert correct > 0.5
    assert incorrect < 0.05
    # Twelve answers label about half of the time in these zones (0.49 with this seed).
    assert family.score_labels(labelled, ZONES_WITHOUT_ANCHORS)[0] > 0.4
    assert set(labelled.source) == {LabelSource.NONE, LabelSource.ANSWER}
    weight = labelled.weight[labelled.is_labelled]
    assert 0.5 < weight.min() < weight.max() <= 1


def test_questions_are_long_enough_and_do_not_overlap(answered):
    assert len(answered.answers) == 12
    assert min(answer.end - answer.start for answer in answered.answers) >= 30
    assert all(a.end <= b.start or b.end <= a.start for a, b in combinations(answered.answers, 2))


def test_questions_do_not_depend_on_the_rssi_scale(site, dataset):
    readings = dataset.readings._replace(rssi_dbm=dataset.readings.rssi_dbm + 16)
    (expected,) = choose_questions(site, dataset, 1)
    (actual,) = choose_questions(site, replace(dataset, readings=readings), 1)
    assert actual[:4] == expected[:4]


def test_gain_falls_below_the_threshold_after_enough_answers(site, family, answered):
    assert choose_questions(site, replace(answered, answers=[]), 1)[0].gain > 4 * MIN_GAIN
    saturated = collect_answers(site, family, answered, [20, 20])
    assert choose_questions(site, saturated, 1)[0].gain < MIN_GAIN


def test_contradiction_is_asked_again_and_outvoted(site, family, answered):
    first = next(answer for answer in answered.answers if answer.zone in ZONES_WITHOUT_ANCHORS)
    (gain_before,) = (q.gain for q in rank_questions(site, answered, [first]))
    contradicted = replace(answered, answers=[*answered.answers, first._replace(zone="attic")])
    (gain_after,) = (q.gain for q in rank_questions(site, contradicted, [first]))
    assert gain_after > 1.5 * gain_before
    resolved = collect_answers(site, family, contradicted, [4])
    assert first.zone in {answer.zone for answer in resolved.answers[-4:]}
    labelled = infer_labels(site, resolved)
    assert "attic" not in {zone.zone for zone in labelled.zones}
    assert any("'attic'" in reason and "outweighs" in reason for reason in labelled.ignored)


def test_not_sure_lowers_the_gain_and_labels_nothing(site, dataset):
    (question,) = choose_questions(site, dataset, 1)
    interval = LabelInterval(*question[:3], None)
    unsure = replace(dataset, answers=[interval])
    assert rank_questions(site, unsure, [interval])[0].gain < 0.7 * question.gain
    assert choose_questions(site, unsure, 1)[0].start != question.start
    assert not infer_labels(site, unsure).is_labelled.any()


def test_ranking_omits_intervals_without_readings_and_orders_the_zones(site, answered):
    known = answered.answers[0]
    candidates = [known._replace(tag="other"), known._replace(start=0, end=60), known]
    (question,) = rank_questions(site, answered, candidates)
    assert question.zones[0] == question.suggested_zone == known.zone


def test_answer_without_readings_is_reported(site, dataset):
    labelled = infer_labels(site, replace(dataset, answers=[LabelInterval("phone", 0, 60, "hall")]))
    assert not labelled.is_labelled.any()
    assert "no readings of that tag" in labelled.ignored[0]


def test_answers_for_one_tag_label_a_weaker_tag(site, family):
    both = Family(
        family.home, family.movers, {"phone": family.movers[0], "watch": family.movers[1]}
    )
    dataset = both.build_dataset({"watch": -10})
    starts = FIRST_DAY + np.arange(40) * 700.0
    answers = [both.answer_question("phone", start, start + 30) for start in starts]
    labelled = infer_labels(site, replace(dataset, answers=answers))
    correct, incorrect = both.score_labels(labelled.select_segments(labelled.tag == 1))
    assert correct > 0.4
    assert incorrect < 0.1


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 60), st.sampled_from([0, 0.3, 2]), st.booleans()),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 3),
    st.sampled_from([0, 8]),
)
def test_tiny_or_constant_recordings_give_valid_results(shapes, anchor_count, std_db):
    rng, segments = np.random.default_rng(0), []
    for index, (count, interval_s, is_first_tag) in enumerate(shapes):
        readings = np.zeros(count, READING_DTYPE)
        readings["after_s"] = np.arange(count) * interval_s
        readings["anchor"] = rng.integers(anchor_count, size=count)
        readings["dbm"] = rng.normal(-70, std_db, count)
        anchors, tag = [*"abc"[:anchor_count]], "one" if is_first_tag else "two"
        segments.append(
            Segment(tag, 200.0 * index, anchors, [0] * anchor_count, {}, readings.tobytes())
        )
    dataset, site = Dataset.from_segments(segments), Site("Home")
    assert all(0 <= question.gain <= 1 for question in choose_questions(site, dataset, 3))
    assert assess_zones(site, dataset).zones == []
    dataset.answers = [LabelInterval("one", 0, 500, "Hall")]
    dataset.motion = [MotionEvent(5, "a", "hall", True), MotionEvent(9, "b", "attic", False)]
    assert len(infer_labels(site, dataset).time) == len(dataset.time)
    assert [status.zone for status in assess_zones(site, dataset).zones] == ["attic", "Hall"]
