"""The simulator on a real pseudo-terminal, and the `simulate` command."""

import asyncio
import csv
import os
import signal
import subprocess
import sys
import time

import pytest
import serial

from blepos.cli import main
from blepos.errors import InputError
from blepos.sim.rig import simulate_site
from blepos.sim.terminal import serve_simulator
from firmware_protocol import READY, Decoder, Prompt, Report
from firmware_protocol.commands import BROADCAST, RESET_CLOCK

pytestmark = pytest.mark.long

TIMEOUT_S = 30


@pytest.fixture
def start_simulator(tmp_path):
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "blepos", "simulate", *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stderr.close()


def read_port_messages(port):
    decoder = Decoder()
    while data := port.read(port.in_waiting or 1):
        yield from decoder.feed(data)


def run_while_serving(rig, link, action):
    async def run():
        server_task = asyncio.create_task(serve_simulator(rig, link))
        await asyncio.sleep(0)
        return server_task.result() if server_task.done() else await asyncio.to_thread(action)

    return asyncio.run(run())


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_simulate_command_serves_port_writes_truth_and_exits_on_signal(
    start_simulator, office_site_path, tmp_path, stop_signal
):
    before_s = time.time()
    process = start_simulator(
        "--site", office_site_path, "--link", "rig", "--tags", 2, "--truth", "truth.csv"
    )
    assert "simulating" in process.stderr.readline()
    with serial.Serial(str(tmp_path / "rig"), timeout=TIMEOUT_S) as port:
        stream = read_port_messages(port)
        assert next(m for m in stream if isinstance(m, Report)).clock_ms >= 60_000
        port.write(BROADCAST.encode())
        assert READY in stream
        port.write(RESET_CLOCK.encode())
        assert Prompt("OK") in stream
        assert any(isinstance(m, Report) and 200 < m.clock_ms < 60_000 for m in stream)
    process.send_signal(stop_signal)
    assert process.wait(TIMEOUT_S) == 0
    assert not (tmp_path / "rig").is_symlink()
    rows = list(csv.DictReader((tmp_path / "truth.csv").read_text().splitlines()))
    assert ",".join(rows[0]) == "time,tag,x,y,floor"
    assert {row["tag"] for row in rows} == {"c0de00000001", "c0de00000002"}
    assert all(before_s < float(row["time"]) < time.time() for row in rows)


def test_simulate_command_plays_log(start_simulator, write_log, tmp_path):
    process = start_simulator("--log", write_log(range(0, 60_000, 105)), "--link", "rig")
    process.stderr.readline()
    with serial.Serial(str(tmp_path / "rig"), timeout=TIMEOUT_S) as port:
        assert (
            next(m for m in read_port_messages(port) if isinstance(m, Report)).address
            == 0x1AABBCCDDEEFF
        )


def test_simulate_command_overwrites_survey_only_with_force(
    start_simulator, office_site_path, tmp_path
):
    (survey := tmp_path / "survey.csv").write_text("a day's work")
    arguments = "--site", office_site_path, "--survey", survey, "--spacing", 4
    rejected_process = start_simulator(*arguments)
    assert rejected_process.wait(TIMEOUT_S) == 2
    assert "add --force" in rejected_process.stderr.read()
    assert survey.read_text() == "a day's work"
    assert (
        start_simulator(*arguments, "--force", "--link", "rig", "--seconds", 0.1).wait(TIMEOUT_S)
        == 0
    )
    assert survey.read_text().startswith("time,tag,anchor")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--site site.toml", "--link is missing"),
        ("--log rig.txt --link rig --truth truth.csv", "--truth needs a site"),
        ("--site site.toml --link rig --truth site.toml", "give --truth its own"),
        ("--site site.toml --survey survey.csv --dwell 1e9", "over the limit"),
    ],
)
def test_incompatible_options_exit_2(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["simulate", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_unread_terminal_output_is_dropped(office_site, tmp_path):
    rig, link = simulate_site(office_site, 200, reports_per_s=0), tmp_path / "rig"
    rig.receive(BROADCAST.encode() + RESET_CLOCK.encode())

    def read_late():
        deadline_s = time.monotonic() + TIMEOUT_S
        while rig.now_s < 1.5 and time.monotonic() < deadline_s:
            time.sleep(0.02)
        with serial.Serial(str(link), timeout=TIMEOUT_S) as port:
            return next(m for m in read_port_messages(port) if isinstance(m, Report))

    assert run_while_serving(rig, link, read_late).clock_ms > 1000
    assert not link.is_symlink()


def test_a_stale_link_is_replaced(create_host, tmp_path):
    (link := tmp_path / "rig").symlink_to(tmp_path / "gone")
    assert run_while_serving(create_host().rig, link, link.is_char_device)
    assert not os.path.lexists(link)


@pytest.mark.parametrize("name", ["notes", "shortcut"])
def test_existing_file_or_unrelated_symlink_is_not_replaced(create_host, tmp_path, name):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "shortcut").symlink_to("notes")
    with pytest.raises(InputError, match="already exists"):
        run_while_serving(create_host().rig, tmp_path / name, list)
    assert (tmp_path / name).read_text() == "mine"
