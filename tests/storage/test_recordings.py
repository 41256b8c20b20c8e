"""Tests of reading tables, rig logs and survey directories."""

import gzip
import unicodedata
from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import firmware_protocol as wire
from blepos.core.records import Location
from blepos.core.site import Anchor, Floor, Site
from blepos.errors import InputError
from blepos.storage.config import Config, TagConfig
from blepos.storage.recordings import read_inputs
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.reader import read_surveys
from firmware_protocol.logger import LogRow
from tests.support import ROOT

SITE = Site("Site", anchors={"000000000101": Anchor("door"), "B8:27:EB:45:21:C2": Anchor("a1")})
TABLE = """time,tag,anchor,rssi,channel,x,y
1700000000.5,fed7cea75cbe,000000000101,-70.5,0,1.5,2
1700000001.25,fed7cea75cbe,b827eb4521c2,-61,2,1.5,2
"""
ISO_TIMESTAMP = datetime.fromtimestamp(1700000000.5, UTC).isoformat()


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.csv"):
        (tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else content.encode(errors="surrogateescape")
        )
        return [r for batch in read_inputs(tmp_path / name, SITE, read.dropped) for r in batch]

    read.dropped = Counter()
    return read


def make_rig_log(*clocks_ms):
    anchors, channels = ["A1", "A2", "A3", "A4"], [[0, 1, 2, 0]] * 4
    rows = (
        LogRow(ms, 0x1FED7CEA75CBE, anchors, channels, [[-60, -61, -110, -63]] * 4)
        for ms in clocks_ms
    )
    return "".join(row.format() for row in rows)


def test_readings_table_parses_to_expected_reports(read):
    assert [
        (r.time, r.tag, r.anchor, r.channels, r.rssi_dbm, r.ground_truth) for r in read(TABLE)
    ] == [
        (1700000000.5, "fed7cea75cbe", "101", [0], [-70.5], Location(1.5, 2)),
        (1700000001.25, "fed7cea75cbe", "b827eb4521c2", [2], [-61], Location(1.5, 2)),
    ]


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ", "),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", ",\r\n,,,\r\n\r\n"),
        TABLE.encode("utf-8-sig"),
        TABLE.encode("utf-16"),
        gzip.compress(TABLE.encode(), mtime=0),
        TABLE.upper(),
        "Survey, second floor\n\n" + TABLE,
        TABLE.rstrip(),
        TABLE + TABLE.splitlines()[0],
        TABLE.replace("1700000000.5", ISO_TIMESTAMP),
        TABLE.replace("fed7cea75cbe", "FE:D7:CE:A7:5C:BE"),
        TABLE.replace("000000000101", "101"),
        TABLE.replace("000000000101", "Door"),
        TABLE.replace("-61,2", "-61,39"),
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in TABLE.splitlines()),
        TABLE + "\ufeff" + TABLE.splitlines()[0] + "\n",
        "Room, second floor\nSensor,ESP32\n" + TABLE,
        TABLE.replace("1700000000.5", "1700000000500").replace("1700000001.25", "1700000001250"),
        TABLE.replace("1700000000.5", "1700000000500000000"),
        TABLE.replace("1700000000.5", "1.700000000500000000e+09"),
        TABLE.replace("time,tag,anchor", "time,beacon,sensor"),
        TABLE.replace(
            "time,tag,anchor,rssi,channel,x,y", "Timestamp,MAC,Gateway ID,RSSI (dBm),ch,pos_x,Y [m]"
        ),
        TABLE.replace("x,y", "x_cm,y_cm").replace("1.5,2", "150,200"),
        TABLE.replace("000000000101", "101.0"),
        TABLE.replace(",y", ",y,floor,zone"),
    ],
    ids=range(28),
)
def test_table_format_variants_give_same_reports(read, content):
    assert read(content) == read(TABLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("000000000101", "1.01E+11", "line 2.*spreadsheet"),
        ("-61", "loud", "line 3.*'loud'"),
        ("1700000000.5", "01/02/2024 10:00", "line 2.*ISO 8601"),
        ("1700000000.5", "1.7E+12", "line 2.*spreadsheet has rounded"),
        ("-61,2", "-61,7", "line 3.*channel"),
        ("-70.5", "-70,5", "line 2.*8 columns"),
        ("rssi", "level", "no rssi column.*--columns, such as level=rssi"),
        ("channel", "tag", "line 1.*two columns"),
        ("-61", "1" * 100_000, "line 3.*limit"),
        (TABLE, "a shopping list\n", "not a rig log"),
        (TABLE, "", "not a rig log"),
        ("fed7cea75cbe", "t" * 201, "line 2.*limit of 200"),
        ("1.5,2\n", '1.5,"2\n', "line 2.*quotation mark is not closed"),
        ("b827", "\udcfc", "line 3.*CSV UTF-8"),
        (TABLE, "x,y,1.01E+11\n", "line 1.*spreadsheet"),
        (TABLE, "time,a1\n45244.92594,-60\n45244.92595,-60\n45244.92596,-60\n", "days"),
    ],
    ids=range(16),
)
def test_invalid_table_error_names_file_and_line(read, old, new, cause):
    with pytest.raises(InputError, match=f"file.csv.*{cause}"):
        read(TABLE.replace(old, new))


def test_truncated_first_and_last_lines_are_counted_as_dropped(read):
    assert len(read(make_rig_log(0, 105, 210)[9:-30])) == 4
    assert read.dropped == {"title_lines": 1, "cut_ending": 1}


@pytest.mark.parametrize("padding", [b"", bytes(99)])
@pytest.mark.parametrize(
    "complete_text",
    [
        make_rig_log(0, 105).replace("-63", "-110"),
        TABLE.replace(",2\n", ",2.75\n"),
        "time,tag,anchor,rssi,zone\n1,t,a1,-60,Küche\n2,t,a1,-60,Küche\n",
    ],
    ids=["log", "places", "zones"],
)
def test_last_line_truncated_at_any_byte_is_dropped(read, complete_text, padding):
    preceding_lines, last_line = complete_text.encode().rstrip().rsplit(b"\n", 1)
    expected = read(preceding_lines + b"\n")
    for kept_bytes in range(1, len(last_line)):
        # A partial character followed by zeros is invalid UTF-8.
        splits_character = last_line[kept_bytes] >> 6 == 0b10
        assert (
            read(
                preceding_lines + b"\n" + last_line[:kept_bytes] + padding * (not splits_character)
            )
            == expected
        )
        assert read.dropped["cut_ending"] == kept_bytes


def test_log_address_in_scientific_notation_is_rejected(read):
    with pytest.raises(InputError, match=r"line 1.*spreadsheet"):
        read(make_rig_log(0).replace("1FED7CEA75CBE", "1.00E+12"))


def test_nfd_and_nfc_names_give_same_reports(read):
    table = "time,tag,anchor,rssi\n1,Zoë,café,-60\n"
    assert read(unicodedata.normalize("NFD", table)) == read(table)


@pytest.mark.parametrize("id", ["001234567890", "0004123456789012", "0042"])
def test_tag_id_without_leading_zeros_matches_listed_tag(tmp_path, id):
    (path := tmp_path / "a.csv").write_text(TABLE.replace("fed7cea75cbe", id.lstrip("0")))
    (reports,) = read_inputs(
        path, SITE, Counter(), Config(tags={"a": TagConfig(id)}).build_identities()
    )
    assert {report.tag for report in reports} == {id}
    assert len(read_surveys([path], SITE, tags=[id]).time) == 2


def test_survey_resaved_by_spreadsheet_gives_same_entries(tmp_path):
    original = ROOT / "tests/formats/survey-1"
    for file in original.glob("*.csv"):
        rows = (line.rstrip(",").replace(",", ";") for line in file.read_text().splitlines())
        (tmp_path / file.name).write_text("\r\n".join(rows).replace(".", ","), "utf-8-sig")
        (tmp_path / f"{file.name}.bak").write_text(file.read_text())
    (tmp_path / "points.csv").write_text("x,y\n1,1\n")
    (tmp_path / "plan.svg").write_text("<svg>" * 30_000)
    actual, expected = (
        [e[:-1] for e in SurveyDirectory(p).list_entries()] for p in (tmp_path, original)
    )
    assert actual == expected
    actual, expected = (read_surveys([path], SITE) for path in (tmp_path, original))
    assert actual.time.tolist() == expected.time.tolist()
    assert len(actual.ignored) == len(expected.ignored) + 5


def test_antenna_rows_of_one_anchor_merge_into_one_report(read):
    rows = "1,t,door,-60,0\n1,t,door,-62,2\n1,t,a1,-70,1\n"
    rssi_values = [report.rssi_dbm for report in read("time,tag,anchor,rssi,antenna\n" + rows)]
    assert rssi_values == [[-60, -110, -62], [-110, -70]]


def test_wide_table_parses_to_expected_reports(read):
    reports = read(
        ";doorc2;b827eb4521c2;a1c0;dist_x;dist_y;device;note\n"
        "0;-60;-70;100;1;2;phone;ok\n1;;-110;-80;1;2;phone;\n"
    )
    assert [(r.time, r.anchor, *r.channels, *r.rssi_dbm) for r in reports] == [
        (60, "101", 2, -60),
        (60, "b827eb4521c2", 0, -70),
        (120, "b827eb4521c2", 0, -80),
    ]
    assert {(report.tag, report.ground_truth) for report in reports} == {("phone", Location(1, 2))}
    assert read.dropped["text_columns"] == 1


def test_log_times_handle_late_rows_clock_reset_and_midnight(read):
    reports = read(make_rig_log(70_000, 68_500, 70_105, 100, 86_399_950, 55))[::4]
    assert [r.time for r in reports] == [70, 68.5, 70.105, 0.1, 86_399.95, 86_400.055]
    assert [r.arrival for r in reports][:4] == [70, 70, 70.105, 0.1]
    assert {r.tag for r in reports} == {"fed7cea75cbe"}


@pytest.mark.parametrize(
    "rows",
    [
        [(time, anchor) for anchor in "abc" for time in range(20)],
        [(time, anchor) for time in range(20, 0, -1) for anchor in "abc"],
    ],
)
def test_table_not_sorted_by_time_is_rejected(read, rows):
    with pytest.raises(InputError, match="sort them by time"):
        read("time,tag,anchor,rssi\n" + "".join(f"{t},t,{a},-60\n" for t, a in rows))


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([TABLE, make_rig_log(0, 105)]),
    st.integers(0, 300),
    st.binary(max_size=6),
    st.integers(0, 9),
)
def test_arbitrary_corruption_gives_reports_or_input_error(
    read, original, offset, inserted_bytes, removed_count
):
    try:
        reports = read(
            original.encode()[:offset]
            + inserted_bytes
            + original.encode()[offset + removed_count :]
        )
    except InputError as error:
        assert "file.csv" in str(error)
    else:
        assert all(len(r.channels) == len(r.rssi_dbm) and max(r.channels) < 3 for r in reports)


def test_survey_takes_positions_from_file_names_and_floors_from_directories(tmp_path):
    site = Site("House", floors={"Ground": Floor(0), "top": Floor(3)})
    for name in ("ground/dist.1.5mX0.9m.txt", "top/dist.-2mX0m.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(make_rig_log(0))
    (tmp_path / "notes.txt").write_text("the door was open")
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\xff\xe0" * 50)
    survey = read_surveys([tmp_path], site)
    assert survey.points.tolist() == [[1.5, 0.9, 0], [-2, 0, 1]]
    assert len(survey.time) == 2 * 12
    assert len(survey.ignored) == 2
    (tmp_path / "top/somewhere.txt").write_text(make_rig_log(0))
    with pytest.raises(InputError, match=r"somewhere.*no place"):
        read_surveys([tmp_path], site)


def test_survey_dump_with_several_tags_requires_tag_option(tmp_path):
    reports = (wire.Report("A" * 16, address, 0, (0,) * 4, (-60,) * 4) for address in (1, 2, 2))
    (tmp_path / "dist.1m.bin").write_bytes(b"".join(map(wire.encode, reports)))
    with pytest.raises(InputError, match=r"--tag \(most heard: 000000000002"):
        read_surveys([tmp_path], SITE)
    assert len(read_surveys([tmp_path], SITE, tags=["00:00:00:00:00:01"]).time) == 4
