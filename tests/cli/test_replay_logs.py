"""Tests of replaying the rig's logs: directories, and dates for their clocks."""

import os
from datetime import datetime

import pytest

from firmware_protocol.logger import LogRow
from tests.support import DEMO_MODEL, DEMO_SITE, run_blepos, run_replay

CLOCK_S = 14 * 3600
MIDNIGHT_S = datetime(2025, 3, 4).timestamp()


@pytest.fixture
def write_log(demo_model):
    def write_rows(path, rssi_dbm=(-50, -72, -82, -76)):
        path.parent.mkdir(exist_ok=True)
        anchors = tuple(key.upper() for key in demo_model.anchors)
        levels = tuple((level,) * 4 for level in rssi_dbm)
        rows = (
            LogRow(CLOCK_S * 1000 + 100 * index, 0x1FED7CEA75CBE, anchors, ((0,) * 4,) * 4, levels)
            for index in range(100)
        )
        path.write_text("".join(row.format() for row in rows))
        return path

    return write_rows


def test_directory_replays_each_log_in_natural_order(tmp_path, write_log):
    paths = [
        write_log(tmp_path / "dist.2.5mX1m.txt"),
        write_log(tmp_path / "dist.10mX1m.txt", (-82, -76, -50, -72)),
    ]
    write_log(tmp_path / "dist.10mX1m.txt.bak")
    (tmp_path / "notes.txt").write_text("Recorded after lunch.\n")
    assert run_replay(tmp_path) == run_replay(paths[0]) + run_replay(paths[1])


def test_directory_without_recordings_exits_2(tmp_path):
    result = run_blepos("replay", tmp_path, "--model", DEMO_MODEL)
    assert (result.returncode, "holds no recordings" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("log.txt", ["--date", "2025-03-04"]),
        ("log.txt", ["--date", "modified"]),
        ("walk_20250304.txt", []),
        ("2025-03-04/dist.1m.txt", []),
        ("2020-01-01.txt", ["--date", "2025-03-04"]),
    ],
)
def test_log_is_dated_by_option_or_file(tmp_path, write_log, name, options):
    os.utime(path := write_log(tmp_path / name), (MIDNIGHT_S + CLOCK_S + 3,) * 2)
    assert run_replay(path, *options)[0]["time"] == MIDNIGHT_S + CLOCK_S


def test_undated_log_keeps_its_clock_and_says_so(tmp_path, write_log):
    path = write_log(tmp_path / "log.txt")
    assert run_replay(path)[0]["time"] == CLOCK_S
    assert "--date" in run_blepos("replay", path, "--model", DEMO_MODEL).stderr


def test_training_rejects_logs_without_y_among_logs_with_one(tmp_path, write_log):
    for name in "dist.1mX1m.txt", "dist.2mX3m.txt", "dist.5m.txt":
        write_log(tmp_path / "survey" / name)
    options = "--site", DEMO_SITE, "--output", tmp_path / "site.model"
    result = run_blepos("train", tmp_path / "survey", *options)
    assert (result.returncode, "dist.5m.txt: its name has no y" in result.stderr) == (2, True)
