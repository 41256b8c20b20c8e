"""`blepos export`: round trips, rejected input and overwrite protection."""

import csv
import resource
from collections import Counter

import pytest

from blepos.cli import main
from blepos.core.records import Location, ZoneInfo
from blepos.sim.rig import simulate_site
from blepos.sim.survey import write_survey
from blepos.storage.recordings import read_reports
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys
from firmware_protocol import NOT_HEARD_DBM, Mode
from firmware_protocol.logger import LogRow
from tests.support import DEMO_SITE, REAL_DATA, run_blepos

SITE = read_site(DEMO_SITE)
EUIS = sorted(SITE.anchors)


@pytest.fixture
def run_export(tmp_path, monkeypatch, capsys):
    """A function that runs `blepos export`, checks its exit code and returns its stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, expected_exit_code=0):
        assert (
            main(["export", *arguments.replace("SITE", str(DEMO_SITE)).split()])
            == expected_exit_code
        )
        assert not list(tmp_path.glob(".*"))
        return capsys.readouterr().err

    return run_command


def count_readings(path):
    """Return a multiset of the detected readings in the recording at `path`."""
    return Counter(
        (round(r.time, 3), r.tag, r.anchor, antenna, channel, dbm, r.ground_truth)
        for r in read_reports(path, SITE, Counter())
        for antenna, (channel, dbm) in enumerate(zip(r.channels, r.rssi_dbm, strict=True))
        if dbm > NOT_HEARD_DBM
    )


def make_rig_log(*rows):
    """Return a rig log with one line for each (channels, RSSI values) pair in `rows`."""
    lines = (
        LogRow(1000 + 105 * n, 0x1AABBCCDDEEFF, EUIS, [channels] * 4, [rssi_values] * 4).format()
        for n, (channels, rssi_values) in enumerate(rows)
    )
    return "".join(lines).encode()


def make_readings_table(anchors=EUIS, tag="aabbccddeeff", more_columns="", more=""):
    """Return a CSV table with one reading of `tag` from each of `anchors`."""
    rows = "".join(f"1,{tag},{anchor},-60{more}\n" for anchor in anchors)
    return f"time,tag,anchor,rssi{more_columns}\n{rows}"


def test_survey_round_trips_through_logs(run_export, tmp_path):
    write_survey(SITE, tmp_path / "survey.csv", spacing_m=5, seconds=1)
    run_export("survey.csv --as log --output logs")
    assert "dist.3mX2.5m.txt" in {path.name for path in (tmp_path / "logs").iterdir()}
    (tmp_path / "logs/notes").write_text("a windy day")
    assert "Ignored" in run_export("logs --as readings --output back.csv")
    assert count_readings(tmp_path / "back.csv") == count_readings(tmp_path / "survey.csv")


def test_log_round_trips_through_readings_byte_for_byte(run_export, tmp_path):
    log = make_rig_log(([0, 0, 1, 2], [-66, -110, -69, -80]), ([2, 1, 0, 0], [-50, -51, -52, -110]))
    (tmp_path / "log.txt").write_bytes(log)
    run_export("log.txt --as readings --output table.csv")
    run_export("table.csv --as log --output back.txt")
    assert (tmp_path / "back.txt").read_bytes() == log


def test_log_merges_split_reports_and_omits_incomplete_advertisements(run_export, tmp_path):
    stderr_by_fault = {}
    for fault in ("drift", "split", "loss"):
        (tmp_path / fault).write_bytes(simulate_site(SITE, 2, faults=[fault]).advance(12))
        stderr_by_fault[fault] = run_export(
            f"{fault} --as log --output {fault}.txt --tag C0:DE:00:00:00:02"
        )
    complete, reassembled, lossy = (
        Counter(reading[1:] for reading in count_readings(tmp_path / f"{fault}.txt").elements())
        for fault in stderr_by_fault
    )
    assert {reading[0] for reading in complete} == {"c0de00000002"}
    assert (complete & reassembled).total() > 0.98 * complete.total()
    assert 0.7 < lossy.total() / complete.total() < 0.9
    assert "advertisements that not all four anchors heard" in stderr_by_fault["loss"]


def test_floors_round_trip_as_subdirectories(run_export, tmp_path):
    (tmp_path / "site.toml").write_text('name = "s"\n[floors.up]\nz = 3\n')
    (tmp_path / "in.csv").write_text(
        make_readings_table(more_columns=",x,y,floor", more=",-1.25,20,up")
    )
    run_export("in.csv --as log --output logs")
    assert (tmp_path / "logs/up/dist.-1.25mX20m.txt").exists()
    run_export("logs --as readings --output back.csv --site site.toml")
    assert {reading[-1] for reading in count_readings(tmp_path / "back.csv")} == {
        Location(-1.25, 20, "up")
    }


def test_readings_export_preserves_zones_and_escapes_formulas(run_export, tmp_path):
    (tmp_path / "in.csv").write_text(
        make_readings_table(tag="=1+1", more_columns=",zone", more=",hall")
    )
    run_export("in.csv --as readings --output out.csv")
    labels = {(reading[1], reading[-1]) for reading in count_readings(tmp_path / "out.csv")}
    assert labels == {("=1+1", ZoneInfo("hall"))}
    assert ",'=1+1," in (tmp_path / "out.csv").read_text()


def test_features_combine_two_advertisements_and_load_as_survey(run_export, tmp_path):
    first, second = ([0, 1, 1, 0], [-60, -61, -62, -110]), ([2, 0, 0, 0], [-70, -71, -72, -73])
    (tmp_path / "dist.1.5mX2m.txt").write_bytes(make_rig_log(first, second, first, first))
    assert "Left out 1 " in run_export(
        "dist.1.5mX2m.txt --as features --output out.csv --site SITE"
    )
    header, row = (tmp_path / "out.csv").read_text().splitlines()
    assert header.startswith(";south-westc0;south-westc1;south-westc2;south-eastc0;")
    assert row == "0;" + "-60.0;-62.0;-70.0;" * 4 + "1.5;2.0;00:00:01:000"
    survey = read_surveys([tmp_path / "out.csv"], SITE)
    assert (len(survey.time), survey.points.tolist()) == (12, [[1.5, 2, 0]])
    run_export("dist.1.5mX2m.txt --as features --output out.csv --keep-incomplete --force")
    assert "\n2;-60.0;-62.0;;" in (tmp_path / "out.csv").read_text()


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the published recordings")
def test_export_reproduces_published_log_and_features(run_export, tmp_path):
    def read_rows(path):
        return {row[-1]: row[1:13] for row in csv.reader(path.read_text().split(), delimiter=";")}

    log = REAL_DATA / "brno/lab106/dist.10mX3.1m.txt"
    run_export(f"{log} --as log --output logs")
    assert (tmp_path / "logs" / log.name).read_bytes() == log.read_bytes()
    run_export(f"{log} --as features --output out.csv --site {REAL_DATA}/brno/site.toml")
    exported_rows, published_rows = (
        read_rows(tmp_path / "out.csv"),
        read_rows(REAL_DATA / "brno/tables/lab7106_clean.csv"),
    )
    assert sum(
        exported_rows[time] == published_rows.get(time) for time in exported_rows
    ) > 0.8 * len(exported_rows)


@pytest.mark.parametrize(
    ("table", "arguments", "expected_message"),
    [
        (make_readings_table(EUIS[:3]), "log", "has 3 anchors"),
        (make_readings_table("wxyz"), "log", "not an EUI"),
        (make_readings_table(tag="keys"), "log", "not an address"),
        (make_readings_table(tag="D6F00C0DE0001"), "log", "has a `number`"),
        (make_readings_table(more_columns=",zone", more=",hall"), "log", "names zones"),
        (
            make_readings_table(more_columns=",x,y,floor", more=",1,1,../up"),
            "log",
            "cannot name a folder",
        ),
        (
            make_readings_table(EUIS[:3]) + f"2,aabbccddeeff,{EUIS[3]},-60\n",
            "log",
            "would be empty",
        ),
        (make_readings_table("a") + "9,aabbccddeeff,b,-60\n", "features", "--keep-incomplete"),
        (make_readings_table(), "readings --tag keys", "not heard"),
        (make_readings_table() + "2,keys,a,loud\n", "readings", "line 6"),
    ],
)
def test_unrepresentable_input_exits_2_without_output(
    run_export, tmp_path, table, arguments, expected_message
):
    (tmp_path / "in.csv").write_text(table)
    assert expected_message in run_export(
        f"in.csv --output out --as {arguments}", expected_exit_code=2
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "mode"), [("dist.1m.bin", Mode.REMOTE), ("dump", Mode.SELF)])
def test_ambiguous_tags_require_tag_option(run_export, tmp_path, name, mode):
    (tmp_path / name).write_bytes(simulate_site(SITE, 2, mode=mode).advance(1))
    assert "name one with --tag" in run_export(
        f"{name} --as log --output out", expected_exit_code=2
    )


def test_export_never_overwrites_inputs_or_unforced_outputs(run_export, tmp_path):
    (tmp_path / "in.csv").write_text(make_readings_table(more_columns=",x,y", more=",1,2"))
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/dist.9m.txt").write_text("old")
    assert "add --force" in run_export("in.csv --as log --output logs", expected_exit_code=2)
    assert "overlaps" in run_export(
        "in.csv --as readings --output in.csv --force", expected_exit_code=2
    )
    assert "overlaps" in run_export(
        "logs --as readings --output logs/all.csv", expected_exit_code=2
    )
    (notes := tmp_path / "logs/notes").write_text("mine")
    assert "would be lost" in run_export(
        "in.csv --as log --output logs --force", expected_exit_code=2
    )
    notes.unlink()
    run_export("in.csv --as log --output logs --force")
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["dist.1mX2m.txt"]


def test_write_failure_reports_path_and_leaves_no_partial_file(tmp_path):
    rows = "".join(f"{n},t,a,-60\n" for n in range(2000))
    (tmp_path / "in.csv").write_text("time,tag,anchor,rssi\n" + rows)
    argv = "export", tmp_path / "in.csv", "--as", "readings", "--output", tmp_path / "out.csv"
    result = run_blepos(
        *argv, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
    )
    assert (result.returncode, f"{tmp_path}/out.csv: File too large" in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
