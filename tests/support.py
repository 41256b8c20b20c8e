"""Paths and helper functions shared by the test modules."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from blepos.core.ids import normalize_anchor_id
from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, Report
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.sim.propagation import Propagation

ROOT = Path(__file__).parents[1]
DEMO_SITE = ROOT / "models/demo/site.toml"
DEMO_MODEL = ROOT / "models/demo/demo.model"
REAL_DATA = ROOT.parent / "shared/data"
COMMAND = [sys.executable, "-m", "blepos"]


def run_blepos(*arguments, **options):
    """Run the CLI with `arguments` in a subprocess; `options` are passed to `subprocess.run`."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def run_replay(path, *options):
    """Replay the recording at `path` with the demo model, and return the parsed output lines."""
    result = run_blepos("replay", path, "--model", DEMO_MODEL, *options)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def wait_until(condition, timeout_s=30):
    """Poll `condition` and return its first truthy value. Fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return value


def simulate_reads(simulator, duration_s):
    """Return (time, bytes) pairs read from `simulator` at 200 Hz for `duration_s`."""
    return [(step / 200, simulator.advance(step / 200)) for step in range(int(duration_s * 200))]


def decode_reports(timed_reads, dropped=None):
    """Decode the rig's (time, bytes) pairs in `timed_reads` into reports."""
    rig = RigStreamDecoder(Counter() if dropped is None else dropped)
    return [
        report
        for now, data in timed_reads
        for report in rig.extract_reports(rig.decode_messages(data), now)
    ]


def filter_positions(events):
    return [event for event in events if isinstance(event, Position)]


def run_pipeline(model, reports, settings=None):
    """Run `reports` through a new pipeline for `model`, and return the positions."""
    pipeline = Pipeline(model, settings)
    return filter_positions(pipeline.push(reports) + pipeline.finish())


def simulate_walk(
    site, position_at, duration_s, rng, *, start=0.0, period=0.105, gain_db=0, floor=0, tag="tag"
):
    """Return `duration_s` of simulated reports of a tag at `position_at(elapsed_s)`."""
    propagation, reports = Propagation(site), []
    for index in range(int(duration_s / period)):
        now = start + index * period
        mean_rssi_dbm = (
            propagation.levels_dbm(rng.normal([position_at(now - start)], 0), floor)[0] + gain_db
        )
        for anchor, antenna_rssi_dbm in zip(propagation.anchors, mean_rssi_dbm, strict=True):
            channels = rng.integers(3, size=4)
            rssi_dbm = rng.normal(antenna_rssi_dbm[range(4), channels], 0.9).round()
            rssi_dbm[rssi_dbm < -97] = -110
            reports.append(
                Report(
                    now, now, tag, normalize_anchor_id(anchor), [*map(int, channels)], [*rssi_dbm]
                )
            )
    return reports
