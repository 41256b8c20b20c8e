"""The tables of answers and of motion events."""

import gzip

import pytest

from blepos.core.records import MotionEvent
from blepos.core.site import Site, Zone
from blepos.errors import InputError
from blepos.storage.dataset import LabelInterval
from blepos.storage.tables import events
from blepos.storage.tables.events import read_answers, read_motion_events

SITE = Site("Home", zones={"Kitchen": Zone([(0, 0), (1, 0), (1, 1)])})
ANSWERS = "tag,from,to,zone\nphone,1800000000,1800000030.5,kitchen\nphone,1800000100,1800000130,\n"


@pytest.mark.parametrize(
    "content",
    [
        ANSWERS.encode(),
        ANSWERS.encode("utf-16"),
        gzip.compress(ANSWERS.encode()),
        (ANSWERS + ANSWERS).encode(),
        ANSWERS.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
        b"My answers\n\nTag\tStart time\tEnd (ms)\tRoom\tNote\n"
        b"phone\t2027-01-15T09:00+01:00\t1800000030500\t KITCHEN \tcooking\n\t\t\t\t\n"
        b"phone\t2027-01-15 08:01:40\t1800000130000",
    ],
    ids=["plain", "utf-16", "gzip", "concatenated", "semicolons", "spreadsheet"],
)
def test_answers_are_equal_in_every_spelling(tmp_path, content):
    (path := tmp_path / "answers.csv").write_bytes(content)
    assert read_answers(path, SITE) == [
        LabelInterval("phone", 1800000000, 1800000030.5, "Kitchen"),
        LabelInterval("phone", 1800000100, 1800000130, None),
    ]


def test_table_with_only_a_header_has_no_answers(tmp_path):
    (path := tmp_path / "answers.csv").write_text("tag,from,to,zone\n")
    assert read_answers(path, SITE) == []


def test_motion_events_are_sorted_and_keep_repeated_states(tmp_path):
    (path := tmp_path / "motion.csv").write_text(
        "state,time,entity_id,area\nON,9,pir\xa0,Attic\non,5,pir,attic\n,7,pir,attic\n"
        "unavailable,12,pir,attic\n"
    )
    expected = [MotionEvent(time, "pir", "Attic", time < 12) for time in (5, 9, 12)]
    assert read_motion_events(path, SITE) == expected


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_answers, "", "no header with the columns tag,from,to,zone"),
        (read_answers, "tag,from,zone\n", "no header with the columns tag,from,to,zone"),
        (read_answers, "tag,from,to,zone,zone\n", "line 1: two columns are called 'zone'"),
        (read_answers, ANSWERS + "phone,9,5,hall\n", "line 4: `to` is '5', which is before"),
        (read_answers, ANSWERS + "phone,soon,5,hall\n", "line 4: time is 'soon'"),
        (read_answers, ANSWERS + ",1,5,hall\n", "line 4: the tag is empty"),
        (read_answers, ANSWERS + "phone,1,5,5,hall\n", "line 4: 5 columns"),
        (read_answers, ANSWERS + 'phone,1,5,"hall\nphone,6,9,hall\n', "unexpected end of data"),
        (read_answers, ANSWERS + "phone,1,5,Away\n", "another meaning"),
        (read_motion_events, "time,sensor,zone,state\n1,pir,hall,maybe\n", "line 2: state is"),
        (read_motion_events, "time,sensor,zone,state\n1,pir,,on\n", "line 2: the zone is empty"),
    ],
)
def test_invalid_table_error_names_the_file_and_cause(tmp_path, read, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(path, SITE)


def test_table_over_the_row_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MAX_ANSWERS", 1)
    (path := tmp_path / "answers.csv").write_text(ANSWERS)
    with pytest.raises(InputError, match="over the limit of 1 rows"):
        read_answers(path, SITE)
