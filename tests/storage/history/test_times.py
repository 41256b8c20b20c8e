"""Tests of time parsing, in a time zone with daylight saving."""

import time
from contextlib import suppress
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blepos import History, InputError
from blepos.storage.history.times import format_iso_time, parse_time
from tests.storage.history.helpers import make_position, write_history

NOW = datetime.fromisoformat("2025-10-27T09:30+01:00").timestamp()  # a Monday, after DST ends


@pytest.fixture(autouse=True, scope="module")
def central_european_timezone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", "2025-10-27T09:30:00+01:00"),
        ("yesterday", "2025-10-26T00:00:00+02:00"),
        (" Yesterday  14:00 ", "2025-10-26T14:00:00+01:00"),
        ("2pm yesterday", "2025-10-26T14:00:00+01:00"),
        ("saturday at 12:05 am", "2025-10-25T00:05:00+02:00"),
        ("monday noon", "2025-10-27T12:00:00+01:00"),
        ("last monday", "2025-10-20T00:00:00+02:00"),
        ("8:15", "2025-10-27T08:15:00+01:00"),
        ("yesterday 24:00", "2025-10-27T00:00:00+01:00"),
        ("90 minutes ago", "2025-10-27T08:00:00+01:00"),
        ("an hour ago", "2025-10-27T08:30:00+01:00"),
        ("2025-07-01 9:00", "2025-07-01T09:00:00+02:00"),
        ("20250701", "2025-07-01T00:00:00+02:00"),
        ("2025-10-26T00:30:00Z", "2025-10-26T02:30:00+02:00"),
        ("2025-10-26 02:30 +01:00", "2025-10-26T02:30:00+01:00"),
        ("1750000000.5", "2025-06-15T17:06:40+02:00"),
    ],
)
def test_human_readable_time_parses_to_expected_timestamp(text, expected):
    assert format_iso_time(parse_time(text, NOW)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("yesterday 2:30", r"came twice.*02:30:00\+02:00 or .*02:30:00\+01:00"),
        ("2025-03-30T02:30", "never came"),
        ("1750000000000", "in seconds"),
        *(
            (text, "not a time")
            for text in ("", "01/02/2025", "25:00", "13pm", "2025-02-30", "nan")
        ),
    ],
)
def test_ambiguous_or_invalid_time_is_rejected(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_time(text, NOW)


@given(
    st.lists(st.sampled_from([*"0129:-+ TZ.", "0001-01-01", "9999-12-31", "today", "pm", "d ago"]))
)
def test_arbitrary_text_gives_formattable_time_or_input_error(tokens):
    with suppress(InputError):
        assert format_iso_time(parse_time("".join(tokens), NOW))


def test_daily_dwell_has_25_hours_when_dst_ends(tmp_path):
    start = parse_time("2025-10-25 23:00", NOW)
    write_history(tmp_path / "h", [make_position(start), make_position(start + 28 * 3600)])
    history = History(tmp_path / "h")
    days = history.dwell(daily=True)
    assert [(row.day.day, row.seconds / 3600) for row in days] == [(25, 1), (26, 25), (27, 2)]
    assert history.dwell(start=date(2025, 10, 26), end=datetime(2025, 10, 27))[0].seconds == 90_000
