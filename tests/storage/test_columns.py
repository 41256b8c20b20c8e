"""Tests of tables with nonstandard column names or no header."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from blepos.core.records import Location
from blepos.core.site import Anchor, Floor, Site
from blepos.errors import InputError
from blepos.storage.recordings import read_reports
from blepos.storage.survey.reader import read_labelled_data, read_surveys
from blepos.storage.tables.header import ColumnNames

SITE = Site("Site", anchors={"door": Anchor(), "desk": Anchor()})
ROWS = "1.5,door,keys,-70,1,2\n2.5,desk,keys,-61,1,2\n"
EXPECTED_READINGS = [
    (1.5, "keys", "door", -70, Location(1, 2)),
    (2.5, "keys", "desk", -61, Location(1, 2)),
]


@pytest.fixture
def read(tmp_path):
    def read(text, columns=None, site=SITE):
        (path := tmp_path / "keys.csv").write_text(text)
        names = columns and ColumnNames.parse(columns)
        reports = read_reports(path, site, read.dropped, None, names)
        return [(r.time, r.tag, r.anchor, *r.rssi_dbm, r.ground_truth) for r in reports]

    read.dropped = Counter()
    return read


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("time,sensor,beacon,rssi,x,y\n" + ROWS, None),
        ("ts,mac_sensor,mac_beacon,rss,coord_x,coord_y\n" + ROWS, None),
        ("time,beacon,phone,signal,x,y\n" + ROWS, None),
        ("time,receiver,rssi,x,y\n" + ROWS.replace("keys,", ""), None),
        ("time,beacon,device,rssi,x,y\n" + ROWS, "beacon=anchor"),
        ("Zeit,Ort,Wer,Pegel,x,y\n" + ROWS, "zeit=time, Ort=anchor,wer=tag,pegel=rssi"),
        ("time,tag,anchor,rssi,x,y\n" + ROWS, "tag=anchor,anchor=tag"),
        (ROWS, "time,anchor,tag,rssi,x,y"),
        (ROWS.replace(",", "  "), "time,anchor,tag,rssi,x,y"),
        (ROWS.replace("\n", ",0.3,-0.9\n"), "time,anchor,tag,rssi,x,y"),
        ("A title\na,b,c,d,e,f\n" + ROWS, "time,anchor,tag,rssi,x,y"),
        (ROWS, "time,anchor,,rssi,x,y"),
        ("1500,door,-70,100,200\n2500,desk,-61,100,200\n", "time_ms,anchor,rssi,x_cm,y_cm"),
        ("1.5,1,2,-70,\n2.5,1,2,,-61\n", "time,x,y,door,desk"),
        ("time,x,y,RSSI_door,desk rssi\n1.5,1,2,-70,\n2.5,1,2,,-61\n", None),
        ("t,e,n,a,b,c\n1.5,1,2,-70,,-50\n2.5,1,2,,-61,-50\n", "e=x,n=y,a=door,b=desk,c="),
    ],
)
def test_column_aliases_and_overrides_give_standard_readings(read, text, columns):
    assert read(text, columns) == EXPECTED_READINGS


@pytest.mark.parametrize(
    ("text", "columns", "remedy"),
    [
        ("time,beacon,device,rssi,x,y\n" + ROWS, None, "beacon=anchor"),
        ("time,sensor,gateway,rssi,x,y\n" + ROWS, None, "both 'sensor' and 'gateway'"),
        ("time,beacon,sensor,rssi,x,y\n" + ROWS, None, "beacon=anchor,sensor=tag"),
        ("time,anchor,who,rssi,x,y\n" + ROWS, None, "who=tag"),
        ("time,ort,wer,pegel,x,y\n" + ROWS, None, "pegel=rssi"),
        ("time,ort,tag,rssi,x,y\n" + ROWS, "anchor=ort", "wrong way round.*ort=anchor"),
        ("stamp,x,y,door\n1,1,1,-60\n", "stmp=time", "did you mean 'stamp'"),
        (ROWS, "time,rssi,tag,anchor", "check their order"),
        (ROWS.replace("1.5", "soon"), "time,anchor,tag,rssi", "line 1.*'soon'"),
        ("x,y,door,turn\n" + "0,0,-60,-90\n0,0,-60,90\n" * 3, None, "'turn' has 3 figures.*turn=$"),
        ("x,y,a,b\n0,0,-60,\n0,0,-60,#REF!\n0,0,-60,-70\n", None, "'b' has both text and levels"),
        (ROWS.replace("-70", "loud"), "time,anchor,tag,rssi,x,y", "line 1.*'loud'"),
        pytest.param("x,y" + ",a" * 4000 + "\n", None, "limit of 4,000 columns", id="wide"),
        pytest.param("x,y,a" + "_" * 90_000 + "\n", None, "limit of 200", id="long"),
        ("x,y,a,b\n0,0,60,70\n", None, "in dBm"),
        ("time,door\n" + "".join(f"{n * 105},-60\n" for n in range(30)), None, "time=time_ms"),
    ],
)
def test_ambiguous_table_is_rejected_with_remedy(read, text, columns, remedy):
    with pytest.raises(InputError, match=f"keys.csv.*{remedy}"):
        read(text, columns)


def test_non_rssi_columns_are_not_treated_as_anchors(read):
    rows = "0,0,-60,-70,-90,1,-59,\n0,0,-61,0,-45,7,-59,a door slams\n0,0,-62,12,-30,9,-59,\n"
    reports = read("x,y,a,b,Azimuth,building,tx_power,notes\n" + rows, site=None)
    assert Counter(anchor for _, _, anchor, *_ in reports) == {"a": 3, "b": 1}
    assert +read.dropped == {"other_columns": 1, "text_columns": 1, "impossible_level": 2}


def test_site_anchor_name_takes_precedence_over_column_alias(read):
    site = Site("Site", anchors={"room": Anchor(), "gateway": Anchor()})
    reports = read("time,room,gateway\n1,-60,-70\n", site=site)
    assert [anchor for _, _, anchor, *_ in reports] == ["room", "gateway"]


def test_survey_keeps_row_labels_and_reports_unlabelled_rows(tmp_path):
    site = Site("Site", floors={"0": Floor(0), "3": Floor(9)}, retired={"old": "new"})
    (path := tmp_path / "walk.csv").write_text(
        "time,tag,anchor,rssi,x,y,floor,mean_over_s\n"
        "1,t,old,-60,1,2,3.0,15\n2,t,old,-61,,,,15\n3,t,new,-62,NaN,NaN,NaN\n4,t,new,-63,2,2,0.0\n"
    )
    survey = read_surveys([path], site)
    assert survey.points.tolist() == [[1, 2, 1], [2, 2, 0]]
    assert survey.readings.mean_over_s.tolist() == [15, 0]
    assert (survey.anchors, survey.readings.anchor.tolist()) == (["new"], [0, 0])
    assert survey.ignored == [f"{path}: 2 of its 4 readings, which have no place"]


def test_zone_survey_records_tag_and_recording_of_each_walk(tmp_path):
    site = Site("Site", retired={"old": "new"})
    for name, zone in ("a", "101"), ("b", "101.0"):
        rows = f"1,t,old,-60,{zone}\n2,t,old,-60,hall\n"
        (tmp_path / f"{name}.csv").write_text("time,tag,anchor,rssi,room\n" + rows)
    survey = read_labelled_data([tmp_path], site).to_zone_survey()
    assert [survey.zones[zone_index].zone for zone_index in survey.zone_index] == [
        "101",
        "hall",
    ] * 2
    assert (survey.recording_index.tolist(), survey.tag.tolist()) == ([0, 0, 1, 1], [0] * 4)
    assert survey.anchors == ["new"]


def test_invalid_utf8_late_in_file_is_rejected_with_line_number(tmp_path):
    rows = "time,tag,anchor,rssi,zone\n" + "1,t,a,-60,hall\n" * 3000 + "2,t,a,-60,Küche\n" * 2
    (tmp_path / "walk.csv").write_text(rows, "cp1252")
    with pytest.raises(InputError, match="line 3002: not text in UTF-8"):
        read_labelled_data([tmp_path], SITE)


COLUMN_NAMES = (
    "time time_ms tag anchor rssi x y x_cm zone floor beacon device sensor door a channel -"
)
COLUMN_NAME_STRATEGY = st.sampled_from(COLUMN_NAMES.split())


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(COLUMN_NAME_STRATEGY, min_size=2, max_size=7),
    st.lists(st.sampled_from(["-60", "1", "door", "", "1e400"]), min_size=1, max_size=8),
    st.none()
    | st.lists(COLUMN_NAME_STRATEGY, min_size=2, max_size=6).map(",".join)
    | st.lists(
        st.tuples(COLUMN_NAME_STRATEGY, COLUMN_NAME_STRATEGY).map("=".join), min_size=1, max_size=3
    ).map(",".join),
)
def test_arbitrary_header_and_columns_give_reports_or_input_error(read, header, cells, columns):
    try:
        reports = read(f"{','.join(header)}\n{','.join(cells)}\n", columns)
    except InputError as error:
        assert "keys.csv" in str(error)
    except ValueError as error:
        assert "name every column" in str(error)
    else:
        assert all(tag and anchor for _, tag, anchor, *_ in reports)
