"""Basic behaviour and error reporting of the `blepos` subcommands."""

import csv
import math
import subprocess
import sys

import numpy as np
import pytest

from blepos.cli import main
from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.sim.rig import simulate_site
from tests.support import DEMO_MODEL, DEMO_SITE, run_blepos, run_replay, simulate_reads


@pytest.fixture
def readings_table(tmp_path, demo_model):
    rows = (f"{t},=1+1,{anchor},-65\n" for t in range(3) for anchor in demo_model.anchors)
    (tmp_path / "table.csv").write_text("time,tag,anchor,rssi\n" + "".join(rows))
    return tmp_path / "table.csv"


def test_replay_of_serial_dump_emits_one_position_per_advertisement(tmp_path, demo_model):
    simulator = simulate_site(demo_model.site, 2, faults=["noise", "wrap"])
    (tmp_path / "dump").write_bytes(
        b"".join(data for _, data in simulate_reads(simulator, 20))[17:]
    )
    positions = run_replay(tmp_path / "dump", "--interval", 0)
    assert len(positions) == pytest.approx(2 * 20 / 0.105, rel=0.03)
    true_positions = [
        simulator.truth(p["tag"], p["time"] - positions[0]["time"])[:2] for p in positions
    ]
    assert (
        np.mean(
            [math.dist((p["x"], p["y"]), t) for p, t in zip(positions, true_positions, strict=True)]
        )
        < 2
    )
    assert (
        " ".join(positions[0])
        == "tag time x y accuracy floor zone anchors probability still_since id"
    )


def test_csv_output_matches_json_and_escapes_formulas(readings_table):
    result = run_blepos("replay", readings_table, "--model", DEMO_MODEL, "--format", "csv")
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [float(row["x"]) for row in rows] == [
        position["x"] for position in run_replay(readings_table)
    ]
    assert {row["tag"] for row in rows} == {"'=1+1"}


def test_train_writes_model_and_prints_expected_error(tmp_path, readings_table, capsys):
    survey, model = str(tmp_path / "survey.csv"), str(tmp_path / "m")
    assert (
        run_blepos("simulate", "--site", DEMO_SITE, "--survey", survey, "--spacing", 3).returncode
        == 0
    )
    assert main(["train", survey, "--site", str(DEMO_SITE), "--output", model]) == 0
    assert "Expected error over the whole site" in capsys.readouterr().out
    assert len(run_replay(readings_table, "--model", model)) == 3


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("replay absent --model {model}", "absent: no such file"),
        ("replay absent --model {model}", "no such file"),
        ("replay table.csv", "needs a model"),
        ("replay table.csv --model table.csv", "not a blepos model"),
        ("replay strange.csv --model {model}", "none of its anchors is in the model"),
        ("replay table.csv --model {model} --mqtt mqtt://127.0.0.1:{port}", "cannot be reached"),
        ("run --model {model}", "nothing to listen to"),
        ("run --serial p --model absent", "absent: no such file"),
        ("run --serial p --mqtt http://me:secret@broker", "not a broker's URL"),
        ("run --serial p --mqtt mqtt://me:secret", "not a broker's URL"),
        ("run --serial p --mqtt mqtt://broker:port", "not a broker's URL"),
        ("run --serial p --prefix a/#", "not a topic"),
        ("run --serial p --record table.csv", "table.csv"),
        ("run --config absent", "absent: no such file"),
        ("record --serial absent --output out", "no such port"),
        ("record --serial table.csv --output out", "not a serial port"),
        ("train table.csv --site {site} --output out", "no place"),
        ("simulate --site {site} --link rig --truth table.csv", "not a file of true"),
        ("train --site table.csv --output out", "not valid TOML"),
        ("train --site {site} --output table.csv", "is not a model"),
        ("train --site {site} --output absent/out", "no folder"),
    ],
)
def test_invalid_input_exits_2_with_one_message_and_modifies_no_file(
    readings_table, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(readings_table.parent)
    (readings_table.parent / "strange.csv").write_text("time,tag,anchor,rssi\n1,t,other,-60\n")
    files_before = {path: path.read_bytes() for path in readings_table.parent.iterdir()}
    argv = (
        w.format(model=DEMO_MODEL, site=DEMO_SITE, port=reserve_port()) for w in arguments.split()
    )
    result = run_blepos(*argv)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_message in result.stderr
    assert "secret" not in result.stderr
    assert {path: path.read_bytes() for path in readings_table.parent.iterdir()} == files_before


def test_run_and_replay_do_not_import_training_libraries():
    code = "import sys, blepos.cli.run, blepos.cli.replay; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" in modules
    assert not {"sklearn", "scipy", "joblib", "matplotlib", "amqtt"} & set(modules)
    assert not {"aiohttp", "tomlkit", "prometheus_client", "cryptography"} & set(modules)
