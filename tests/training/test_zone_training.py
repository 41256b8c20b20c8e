"""Zone-only surveys, from their files through training to the pipeline's events."""

import io
import json
import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from blepos.cli import main
from blepos.core.pipeline import Pipeline
from blepos.core.records import Report, ZoneChange, ZoneInfo
from blepos.core.settings import Settings
from blepos.core.site import Anchor, Floor, Site, Wall, Zone
from blepos.errors import InputError
from blepos.sim.reporting import REPORTING_POLICIES
from blepos.sim.survey import write_survey
from blepos.storage.model_file import read_model, write_model
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_labelled_data
from blepos.training.zones import train as zone_training
from tests.support import filter_positions, run_pipeline, simulate_walk

# Four zones in a row, each 5 m wide. The hall has no receiver.
ZONES = ["Kitchen", "hall", "study", "bedroom"]
FLAT_SITE = Site(
    "Flat",
    anchors={"a": Anchor(x=1, y=0), "b": Anchor(x=12, y=4), "c": Anchor(x=19, y=0)},
    walls=[Wall([(x, -1), (x, 5)], 7) for x in (5, 10, 15)],
)
EMPTY_SITE = Site("Home")
HEADER = "time,tag,anchor,rssi,channel,antenna,x,y,floor,zone\n"


def get_zone_centre(zone):
    return 2.5 + 5 * ZONES.index(zone), 2.0


def simulate_reports(position_at, seconds, cadence="espresense", **options):
    reports = simulate_walk(
        FLAT_SITE, position_at, seconds, np.random.default_rng(0), period=0.5, **options
    )
    for report in reports:
        report.rssi_dbm = [*map(float, report.rssi_dbm)]
    return REPORTING_POLICIES[cadence](0).process_reports(reports) if cadence else reports


def write_walk_survey(path, zone, seconds=100, cadence="espresense", label=None):
    x, y = get_zone_centre(zone)
    reports = simulate_reports(
        lambda t: (x + 2 * math.sin(t / 3), y + 1.7 * math.sin(t / 4)), seconds, cadence
    )
    path.write_text(
        HEADER
        + "".join(
            f"{r.time},tag,{r.anchor},{rssi},0,{antenna},,,,{label or zone}\n"
            for r in reports
            for antenna, rssi in enumerate(r.rssi_dbm)
        )
    )


def write_labelled_rows(path, *labels):
    """Write one reading for each of `labels`, which hold the CSV cells x,y,floor,zone."""
    rows = (f"{time},tag,a,-60,0,0,{label}\n" for time, label in enumerate(labels))
    path.write_text(HEADER + "".join(rows))
    return path


@pytest.fixture(scope="module")
def survey_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flat")
    for zone in ZONES:
        write_walk_survey(directory / f"{zone}.csv", zone)
    return directory


@pytest.fixture(scope="module")
def survey(survey_directory):
    return read_labelled_data([survey_directory], EMPTY_SITE).to_zone_survey()


@pytest.fixture(scope="module")
def model(survey):
    return zone_training.train_zone_model(EMPTY_SITE, survey)[0]


@pytest.fixture(scope="module")
def two_tag_reports():
    first_tag_reports, second_tag_reports = (
        simulate_reports(lambda t: (t / 3, 2), 60),
        simulate_reports(lambda t: (20 - t / 3, 1), 60, tag="other"),
    )
    return sorted(first_tag_reports + second_tag_reports, key=lambda report: report.arrival)


def collect_events(model, reports):
    pipeline = Pipeline(model)
    return pipeline.push(reports) + pipeline.advance(math.inf)


def get_zone_changes(events):
    return [event.zone for event in events if isinstance(event, ZoneChange)]


def run_train_command(capsys, *arguments):
    exit_code = main(["train", *map(str, arguments)])
    return exit_code, *capsys.readouterr()


@pytest.mark.parametrize(("gain_db", "dead_anchor"), [(0, ""), (-10, ""), (8, ""), (0, "c")])
def test_zone_is_estimated_with_or_without_a_receiver_in_it(model, gain_db, dead_anchor):
    for zone in ZONES[:2] if dead_anchor else ZONES:
        reports = simulate_reports(lambda _, zone=zone: get_zone_centre(zone), 30, gain_db=gain_db)
        last = run_pipeline(model, [r for r in reports if r.anchor != dead_anchor])[-1]
        assert (last.x, last.y, last.accuracy, last.zone) == (None, None, None, zone)


def test_walk_emits_each_zone_once_then_away(model):
    assert get_zone_changes(
        collect_events(model, simulate_reports(lambda t: (min(2 + t / 8, 18), 2), 160))
    ) == [
        *ZONES,
        "away",
    ]


def test_first_position_waits_for_slow_receivers_until_timeout(model):
    reports = [Report(time, time, "tag", "a", [0], [-50]) for time in range(0, 20, 2)]
    assert run_pipeline(model, reports)[0].time == 6


def test_dead_receiver_is_excluded_from_anchor_count(model):
    reports = [
        r
        for r in simulate_reports(lambda _: get_zone_centre("hall"), 60)
        if r.anchor != "c" or r.time < 20
    ]
    estimates = run_pipeline(model, reports)
    assert {p.anchors for p in estimates if 10 < p.time < 30} == {3}
    assert {p.anchors for p in estimates if p.time > 40} == {2}


def test_zone_change_with_rig_is_detected_within_four_seconds(tmp_path):
    for zone in ZONES:
        write_walk_survey(tmp_path / f"{zone}.csv", zone, 45, cadence=None)
    model, report = zone_training.train_zone_model(
        EMPTY_SITE, read_labelled_data([tmp_path], EMPTY_SITE).to_zone_survey()
    )
    estimates = run_pipeline(
        model, simulate_reports(lambda t: get_zone_centre("hall" if t < 10 else "study"), 20, None)
    )
    assert {p.zone for p in estimates if 3 < p.time < 10} == {"hall"}
    assert {p.zone for p in estimates if p.time > 14} == {"study"}
    assert report.hit_rate > 0.85


@settings(max_examples=10)
@given(st.lists(st.integers(0, 90), max_size=40))
def test_events_are_independent_of_batch_boundaries(model, two_tag_reports, batch_boundaries):
    pipeline, events = Pipeline(model), []
    for start, end in pairwise([0, *sorted(batch_boundaries), len(two_tag_reports)]):
        events += pipeline.push(two_tag_reports[start:end])
    assert len(filter_positions(events)) > 30
    assert events + pipeline.advance(math.inf) == collect_events(model, two_tag_reports)


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.floats(-50, 1e5) | st.floats(0, 3), st.sampled_from("abc"), st.integers(-128, 9)
        )
    )
)
def test_arbitrary_readings_give_surveyed_zone_or_none(model, rows):
    reports, now = [], 0.0
    for step_s, anchor, dbm in rows:
        now += step_s
        reports.append(Report(now, now, "tag", anchor, [0], [dbm]))
    with np.errstate(invalid="raise", over="raise", divide="raise"):
        estimates = run_pipeline(model, reports, Settings(0))
    assert all(p.zone in [*ZONES, None] and p.anchors for p in estimates)


def test_unrelated_site_does_not_change_events(model, two_tag_reports):
    site = Site("Drawn", zones={"all": Zone([(0, 0), (20, 0), (20, 4)])})
    assert collect_events(structs.replace(model, site=site), two_tag_reports) == collect_events(
        model, two_tag_reports
    )


def test_same_input_and_seed_give_identical_model(survey, model):
    files = [io.BytesIO() for _ in range(3)]
    retrained = (zone_training.train_zone_model(EMPTY_SITE, survey, seed)[0] for seed in (0, 1))
    for trained_model, file in zip([model, *retrained], files, strict=True):
        write_model(trained_model, file)
    assert files[0].getvalue() == files[1].getvalue() != files[2].getvalue()


def test_model_with_inconsistent_shapes_is_rejected(model, tmp_path):
    corrupted = structs.replace(model, zones=[*model.zones])
    corrupted.zones.pop()
    with (tmp_path / "model").open("wb") as file:
        write_model(corrupted, file)
    with pytest.raises(InputError, match=r"damaged.*shape"):
        read_model(tmp_path / "model")


def test_report_lists_confused_short_and_missing_zones(survey_directory, tmp_path):
    write_walk_survey(tmp_path / "twin.csv", "study", label="twin")
    write_walk_survey(tmp_path / "brief.csv", "bedroom", 10)
    site = Site(
        "Flat",
        floors={"ground": Floor(0)},
        anchors={"a": Anchor(), "b": Anchor(), "z": Anchor(name="spare")},
        zones={name: Zone([(0, 0), (1, 0), (1, 1)], "ground") for name in ("kitchen", "attic")},
    )
    paths = [tmp_path, survey_directory / "study.csv", survey_directory / "Kitchen.csv"]
    model, report = zone_training.train_zone_model(
        site, read_labelled_data(paths, site).to_zone_survey()
    )
    text = "\n".join(report.format_lines())
    assert 0.5 < report.hit_rate < 0.8  # three zones are tested: one right, two half right
    assert "study is taken for twin" in text
    assert "kitchen is taken" not in text
    assert "or more: bedroom (has" in text
    assert "never named: attic." in text
    assert "Anchor spare heard nothing" in text
    assert "Anchor 'c' is in the survey but not in the site" in text
    last = run_pipeline(model, simulate_reports(lambda _: get_zone_centre("Kitchen"), 20))[-1]
    assert (last.zone, last.floor) == ("kitchen", "ground")


def test_one_reading_per_zone_trains_without_hit_rate(tmp_path):
    survey = read_labelled_data(
        [write_labelled_rows(tmp_path / "s.csv", ",,,a", ",,,b")], EMPTY_SITE
    ).to_zone_survey()
    assert zone_training.train_zone_model(EMPTY_SITE, survey)[1].hit_rate is None
    with pytest.raises(InputError, match="only the room 'a'"):
        zone_training.train_zone_model(EMPTY_SITE, replace(survey, zones=survey.zones[:1]))


def test_zone_names_are_normalised_for_case_whitespace_and_unicode(tmp_path):
    names = "Küche  1", "küche 1 ", "KU\u0308CHE 1", "hall"
    path = write_labelled_rows(tmp_path / "s.csv", *(f",,,{name}" for name in names), ",,up,Hall")
    survey = read_labelled_data([path], EMPTY_SITE).to_zone_survey()
    assert survey.zones == [ZoneInfo("hall", "up"), ZoneInfo("Küche 1")]
    assert survey.zone_index[survey.readings.row].tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        ([",,,Away "], "'Away' another meaning"),
        ([",,,elsewhere"], "'elsewhere' another meaning"),
        ([",,,a\x1bb"], "control character"),
        ([",,up,bath", ",,down,bath"], "its own name"),
        ([f",,,zone{number}" for number in range(101)], "limit of 100 zones"),
    ],
)
def test_invalid_labels_are_rejected_with_file_name(tmp_path, labels, expected_message):
    with pytest.raises(InputError, match=f"s.csv.*{expected_message}"):
        read_labelled_data([write_labelled_rows(tmp_path / "s.csv", *labels)], EMPTY_SITE)


def test_mixed_survey_reports_ignored_readings(tmp_path):
    write_labelled_rows(tmp_path / "points.csv", "1,1,,", "1,2,,", "9,9,,")
    write_labelled_rows(tmp_path / "walks.csv", ",,,hall", ",,,study")
    write_labelled_rows(tmp_path / "empty.csv")
    site = Site("Drawn", zones={"Hall": Zone([(0, 0), (3, 0), (3, 3), (0, 3)])})
    labelled = read_labelled_data([tmp_path], site)
    point_survey, zones = labelled.to_coordinate_survey(), labelled.to_zone_survey()
    assert not labelled.is_mostly_zones
    assert len(point_survey.points) == 3
    assert "empty.csv: holds no readings" in point_survey.ignored[0]
    assert point_survey.ignored[1].startswith("2 readings with a zone but no x and y (Hall, study)")
    assert zones.zone_index[zones.readings.row].tolist() == [0, 0, 0, 1]
    assert zones.ignored[1].startswith("1 readings with an x and a y in no zone")


def test_zone_survey_trains_without_site_file(survey_directory, tmp_path, capsys):
    output, point = tmp_path / "home.model", write_labelled_rows(tmp_path / "point.csv", "1,1,,")
    exit_code, out, _ = run_train_command(
        capsys, survey_directory, point, "--output", output, "--json"
    )
    *stages, last = map(json.loads, out.splitlines())
    assert exit_code == 0
    assert stages[0] == {"stage": "Reading", "done": 0, "total": 5}
    assert stages[-1] == {"stage": "Training", "done": 4, "total": 4}
    lines, hit_rate = last["result"].pop("lines"), last["result"].pop("hit_rate")
    assert (last["result"]["kind"], last["result"]["mean_m"]) == ("zones", None)
    assert 0.8 < hit_rate <= 1
    assert lines[2].startswith("Expected hit rate")
    assert "--method forest" in lines[-1]

    assert main(["replay", str(survey_directory / "study.csv"), "--model", str(output)]) == 0
    position = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (position["x"], position["zone"]) == (None, "study")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train walks.csv --method forest --output out", "names zones but gives no x and y"),
        ("train points.csv --output out", "needs the site's file"),
        ("train points.csv --method zones --output out", "in no zone of the site"),
        ("train --method zones --output out", "learns from a survey"),
        ("train --output out", "nothing to learn from"),
    ],
)
def test_unsuitable_survey_exits_2_without_output_file(
    tmp_path, monkeypatch, capsys, command, expected_message
):
    monkeypatch.chdir(tmp_path)
    write_labelled_rows(tmp_path / "walks.csv", ",,,hall", ",,,study")
    write_labelled_rows(tmp_path / "points.csv", "1,1,,")
    assert main(command.split()) == 2
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_untimed_wide_table_trains_and_replays_one_estimate_per_row(tmp_path, capsys):
    rng, table = np.random.default_rng(0), tmp_path / "wide.csv"
    rssi_by_zone = {"hall": (-50, -80), "study": (-80, -50)}
    zones = [*rssi_by_zone] * 12
    rows = (",".join([zone, *map(str, rng.normal(rssi_by_zone[zone], 3))]) for zone in zones)
    table.write_text("\n".join(["Zone,south-west,south-east", *rows, ""]))
    exit_code, out, _ = run_train_command(capsys, table, "--output", tmp_path / "model")
    assert exit_code == 0
    assert "Expected hit rate: 100%" in out
    assert main(["replay", str(table), "--model", str(tmp_path / "model")]) == 0
    assert [json.loads(line)["zone"] for line in capsys.readouterr().out.splitlines()] == zones


def test_json_errors_match_printed_errors_for_coordinate_survey(tmp_path, capsys):
    site, table = tmp_path / "site.toml", tmp_path / "survey.csv"
    site.write_text('name = "Nook"\n[anchors]\na = { x = 0, y = 0 }\nb = { x = 2, y = 0 }\n')
    write_survey(read_site(site), table, spacing_m=1.4, seconds=0.5)
    _, out, _ = run_train_command(
        capsys, table, "--site", site, "--output", tmp_path / "model", "--json"
    )
    result = json.loads(out.splitlines()[-1])["result"]
    assert (result["kind"], result["places"], result["hit_rate"]) == ("coordinates", 12, None)
    assert f"{result['mean_m']:.2f} m on average, and under {result['p95_m']:.2f} m" in out
