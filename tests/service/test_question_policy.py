"""Tests of when a question may be asked, and about which intervals."""

from datetime import datetime

import pytest

from blepos.core.records import Position, ZoneChange
from blepos.service.learning.question_policy import (
    QuestionHistory,
    VisitTracker,
    format_question,
    is_quiet_time,
)
from blepos.storage.config import LearningConfig
from blepos.storage.dataset import LabelInterval

EVENING = datetime(2027, 1, 8, 23, 10).timestamp()


def push_positions(tracker, start, end, still_since=None, id="phone"):
    times = range(int(start), int(end) + 1, 10)
    events = [Position(id, t, None, None, None, None, "hall", 3, 1, still_since, id) for t in times]
    tracker.handle_events(events, {"phone"})


def push_zone_change(tracker, time, zone):
    tracker.handle_events([ZoneChange("phone", zone, time, "phone", "hall")], {"phone"})


def list_question_times(day_count, is_answered):
    settings, history, times = LearningConfig(), QuestionHistory(), []
    for now in range(int(EVENING), int(EVENING) + day_count * 86_400, 300):
        if not (
            history.compute_delay_s(now, settings.question_interval_s)
            or is_quiet_time(now, settings.quiet_hours)
        ):
            times.append(datetime.fromtimestamp(now))
            history = QuestionHistory(now, 0 if is_answered else history.unanswered_count + 1)
    return times


def test_default_schedule_asks_five_times_a_day_and_never_at_night():
    assert [time.hour for time in list_question_times(3, is_answered=True)] == [
        8,
        11,
        14,
        17,
        20,
    ] * 3


def test_ignored_questions_become_rare():
    times = list_question_times(14, is_answered=False)
    assert len(times) <= 11
    assert (times[-1] - times[-2]).days == 2


def test_question_in_the_future_delays_by_one_interval_only():
    assert QuestionHistory(EVENING + 60 * 86_400).compute_delay_s(EVENING, 100) == 100


@pytest.mark.parametrize(
    ("hours", "expected"), [((21, 8), True), ((9, 17), False), ((23, 23.5), True), ((), False)]
)
def test_quiet_hours_may_span_midnight(hours, expected):
    assert is_quiet_time(EVENING, hours) is expected


def test_night_becomes_long_visit_that_is_asked_once():
    tracker, morning = VisitTracker(), EVENING + 7.5 * 3600 + 60
    push_positions(tracker, EVENING, morning, still_since=EVENING)
    push_positions(tracker, EVENING, morning, still_since=EVENING, id="unlisted")
    assert tracker.list_long_visits(morning) == []
    push_positions(tracker, morning + 10, morning + 20)
    (visit,) = tracker.list_long_visits(morning + 3600)
    assert format_question("phone", visit, False) == "Where was phone from 23:10 to 06:40?"
    assert tracker.list_long_visits(morning + 86_400) == []
    tracker.discard_long_visit(visit)
    assert tracker.list_long_visits(morning) == []


def test_current_visit_needs_time_in_zone_and_recent_positions():
    push_positions(tracker := VisitTracker(), 1000, 1300)
    assert tracker.list_current_visits(1300, 120) == [LabelInterval("phone", 1180, 1300, None)]
    assert tracker.list_current_visits(1400, 120) == []
    push_zone_change(tracker, 1300, "study")
    push_positions(tracker, 1300, 1340)
    assert tracker.list_current_visits(1340, 120) == []
    assert tracker.get_current_interval("phone", 1340).start == 1300


def test_tag_has_left_once_it_settles_elsewhere_or_is_away():
    push_positions(tracker := VisitTracker(), 1000, 1300, still_since=1000)
    (interval,) = tracker.list_current_visits(1300, 120)
    push_zone_change(tracker, 1310, "study")  # the estimate changed, but the tag did not move
    assert not tracker.has_left(interval, 1500)
    push_positions(tracker, 1320, 1330)
    assert [tracker.has_left(interval, now) for now in (1330, 1500)] == [False, True]
    push_zone_change(tracker, 1331, "away")
    assert tracker.has_left(interval, 1331)
