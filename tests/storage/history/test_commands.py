"""Tests of `blepos history` and `blepos replay --history`."""

import csv
import io
import json
import os
import subprocess
from itertools import groupby, pairwise

import numpy as np
import pytest

from blepos import History
from blepos.storage.site import read_site
from tests.storage.history.helpers import make_position, write_history
from tests.support import COMMAND, DEMO_MODEL, DEMO_SITE, simulate_walk

START_TIME = 1_750_000_000
FORMULA = "=cmd|' /C calc'!A0"


def parse_json_lines(output):
    return [json.loads(line) for line in output.out.splitlines()]


def write_walks(path, *walks):
    """Write a readings table of 30 s walks across the demo site, each given as (tag, start
    time).
    """
    site, rng = read_site(DEMO_SITE), np.random.default_rng(1)
    reports = [
        report
        for tag, start in walks
        for report in simulate_walk(
            site, lambda s: (2 + 0.4 * s, 7.5), 30, rng, start=start, period=0.5, tag=tag
        )
    ]
    with path.open("w") as file:
        file.write("time,tag,anchor,antenna,channel,rssi\n")
        for r in sorted(reports, key=lambda report: report.time):
            for antenna, channel_and_rssi in enumerate(zip(r.channels, r.rssi_dbm, strict=True)):
                print(r.time, r.tag, r.anchor, antenna, *channel_and_rssi, sep=",", file=file)
    return path


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("walks") / "walks.csv"
    return write_walks(path, ("cat", START_TIME), ("dog", START_TIME), ("cat", START_TIME + 3600))


def test_replay_writes_history_consistent_with_positions(run_cli, recording, tmp_path):
    replay_arguments = "replay", recording, "--model", DEMO_MODEL
    positions = parse_json_lines(run_cli(*replay_arguments, "--history", db := tmp_path / "h.db"))
    assert positions == parse_json_lines(run_cli(*replay_arguments))
    visits = parse_json_lines(run_cli("history", "visits", "--file", db, "--json", "--tag", "dog"))
    dog_positions = [p for p in positions if p["tag"] == "dog"]
    changes = [next(group) for _, group in groupby(dog_positions, lambda p: p["zone"])]
    assert len(visits) > 1 and all(a["left"] == b["entered"] for a, b in pairwise(visits))
    assert [(v["zone"], v["entered"]) for v in visits] == [(p["zone"], p["time"]) for p in changes]

    (row,) = parse_json_lines(
        run_cli("history", "at", dog_positions[20]["time"], "--file", db, "--json", "--tag", "dog")
    )
    assert (row["x"], row["y"]) == pytest.approx(
        (dog_positions[20]["x"], dog_positions[20]["y"]), abs=1
    )
    # An hour without any input is a gap: neither a visit nor an absence.
    gap_rows = parse_json_lines(run_cli("history", "at", START_TIME + 1800, "--file", db, "--json"))
    assert [(row["tag"], row["zone"]) for row in gap_rows] == [("cat", None), ("dog", None)]

    before = History(db).dwell()
    assert (
        "already" in run_cli(*replay_arguments, "--history", db).err
        and History(db).dwell() == before
    )


def test_inactivity_shorter_than_away_timeout_is_not_a_gap(run_cli, recording, tmp_path):
    (config := tmp_path / "blepos.toml").write_text("[tags.tom]\nid = 'cat'\naway_after_s = 7200")
    run_cli(
        "replay", recording, "--model", DEMO_MODEL, "--config", config, "--history", tmp_path / "h"
    )
    (row,) = History(tmp_path / "h").at(START_TIME + 1800)
    assert (row.tag, row.zone) == ("tom", "kitchen")


def test_tag_and_time_filters_select_subset_of_full_replay(run_cli, recording, tmp_path):
    replay_arguments = "replay", recording, "--model", DEMO_MODEL
    range_arguments = "--from", "2025-06-15T15:06:50Z", "--to", START_TIME + 20
    expected = [
        p
        for p in parse_json_lines(run_cli(*replay_arguments))
        if p["tag"] == "cat" and 10 <= p["time"] - START_TIME <= 20
    ]
    assert (
        parse_json_lines(
            run_cli(
                *replay_arguments, "--tag", "cat", *range_arguments, "--history", tmp_path / "h"
            )
        )
        == expected
        != []
    )
    assert History(tmp_path / "h").tags() == ["cat"]
    assert sum(row.seconds for row in History(tmp_path / "h").dwell()) == pytest.approx(10, abs=1)
    assert "it begins at 2025-06-1" in run_cli(*replay_arguments, "--tag", "rat", code=2).err


def test_history_is_complete_when_stdout_pipe_is_closed(recording, tmp_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    arguments = "replay", recording, "--model", DEMO_MODEL, "--history", tmp_path / "h"
    subprocess.run([*COMMAND, *arguments], stdout=write_fd, check=True)
    os.close(write_fd)
    assert History(tmp_path / "h").track()[-1].time > START_TIME + 3620


@pytest.fixture
def config_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blepos.toml").write_text("[history]\n[tags.dog]\nid = 'd1'\n")
    events = [
        make_position(START_TIME + s, zone, id=id)
        for s, zone in [(0, "hall"), (3700, "+1"), (3705, "+1")]
        for id in ("k1", "d1")
    ]
    write_history(tmp_path / "history.db", events, names={"k1": FORMULA, "d1": "dog"})
    return tmp_path


@pytest.mark.parametrize("query", [["at", START_TIME + 3701], ["visits"], ["dwell"], ["track"]])
def test_output_formats_have_same_rows_and_csv_escapes_formulas(run_cli, config_directory, query):
    lines, table = (
        parse_json_lines(run_cli("history", *query, "--json")),
        run_cli("history", *query).out,
    )
    csv_rows = list(csv.DictReader(io.StringIO(run_cli("history", *query, "--csv").out)))
    assert len(lines) == len(csv_rows) == table.count("\n") - 1 > 1
    assert [list(row) for row in csv_rows] == [list(row) for row in lines]
    assert {row["tag"] for row in csv_rows} == {f"'{FORMULA}", "dog"} and FORMULA in table
    assert "'+1" in {row["zone"] for row in csv_rows}


def test_table_output_is_human_readable(run_cli, config_directory):
    assert run_cli("history", "dwell", "--tag", "d1", "--zone", "hall").out.split() == [
        *("tag", "zone", "time", "spent", "visits"),
        *("dog", "hall", "1:01:40", "1"),
    ]
    assert "(not known)" in run_cli("history", "at", "--tag", "dog", "yesterday", "14:00").out
    assert "covers 2025-06-1" in run_cli("history", "visits", "--from", "today").err


def test_forget_command_deletes_tag(run_cli, config_directory):
    assert "Forgot dog" in run_cli("history", "forget", "--tag", "dog").err
    assert History(config_directory / "history.db").tags() == [FORMULA]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("visits --tag dgo", "did you mean 'dog'"),
        ("visits --from today --to yesterday", "is not after"),
        ("at teatime", "not a time"),
        ("track yesterday", "use --from"),
        ("at --file absent.db", "there is no history"),
        ("at --file blepos.toml", "not a history"),
        ("forget", "give --tag"),
        ("forget --tag dog --to today", "removes all"),
        ("forget --tag dgo", "nothing is kept"),
    ],
)
def test_invalid_history_query_exits_2_without_modifying_database(
    run_cli, config_directory, arguments, cause
):
    before = {path: path.read_bytes() for path in config_directory.iterdir()}
    output = run_cli("history", *arguments.split(), code=2)
    assert cause in output.err and (output.out, output.err.count("\n")) == ("", 1)
    assert {path: path.read_bytes() for path in config_directory.iterdir()} == before
