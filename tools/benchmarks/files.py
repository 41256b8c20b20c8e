"""Benchmarks of `--help`, of `replay` for each file format, and of the Python API."""

import time
from collections import Counter
from pathlib import Path

import blepos as api
from blepos.cli import COMMANDS
from blepos.core.site import Site
from blepos.receivers.inputs import Record
from blepos.sim.rig import simulate_site
from blepos.storage.capture import CaptureWriter
from blepos.storage.recordings import read_reports
from blepos.storage.site import read_site
from tools.benchmarks.commands import measure_command, print_result
from tools.common.sites import DEMO_MODEL, DEMO_SITE, generate_reads


def benchmark_start(_: Path) -> None:
    for command in ([], *([name] for name in COMMANDS)):
        print_result(" ".join(["blepos", *command, "--help"]), measure_command(*command, "--help"))


def benchmark_replay(work_directory: Path) -> None:
    site = read_site(DEMO_SITE)
    for tags, seconds in ((1, 360), (1, 3600), (20, 60), (200, 60)):
        dump, capture = write_traffic(site, tags, seconds, work_directory / f"{tags}-{seconds}")
        kinds = {"serial dump": dump, "capture": capture}
        for kind, export_format in (("rig log", "log"), ("readings table", "readings")):
            kinds[kind] = dump.with_suffix(f".{export_format}")
            measure_command("export", capture, "--as", export_format, "--output", kinds[kind])
        for kind, path in kinds.items():
            print_result(
                f"{kind}, {tags} tags, {seconds} s",
                measure_command("replay", path, "--model", DEMO_MODEL),
            )
    for rows in (1_000, 10_000):
        rssi_rows = (
            ",".join(str(-55 - row * n % 35) for n in (1, 3, 7, 11)) for row in range(rows)
        )
        (table := work_directory / "wide.csv").write_text(
            "\n".join([",".join(site.anchors), *rssi_rows])
        )
        print_result(
            f"wide table, {rows} rows", measure_command("replay", table, "--model", DEMO_MODEL)
        )


def benchmark_python(work_directory: Path) -> None:
    model = api.load_model(DEMO_MODEL)
    for tags in (20, 200):
        _, capture = write_traffic(model.site, tags, 10, work_directory / str(tags))
        readings = [
            api.Reading(r.tag, r.anchor, rssi, channel, antenna, time=r.arrival)  # type: ignore[arg-type]
            for r in read_reports(capture, None, Counter())
            for antenna, (rssi, channel) in enumerate(zip(r.rssi_dbm, r.channels, strict=True))
        ]
        for batch_size in (1, 16, 1000):
            tracker, start_cpu_s = api.Tracker(model), time.process_time()
            for start_index in range(0, len(readings), batch_size):
                tracker.push(readings[start_index : start_index + batch_size])
            per_reading_us = (time.process_time() - start_cpu_s) / len(readings) * 1e6
            print_result(
                f"{tags} tags, {batch_size} readings a push", f"{per_reading_us:.1f} µs a reading"
            )


def write_traffic(site: Site, tags: int, seconds: float, stem: Path) -> tuple[Path, Path]:
    """Write the same simulated traffic as a serial dump and as a capture, and return both paths."""
    dump, capture = stem.with_suffix(".dump"), stem.with_suffix(".capture")
    writer = CaptureWriter(capture)
    with dump.open("wb") as file:
        for now, data in generate_reads(simulate_site(site, tags, reports_per_s=0), seconds):
            if data:
                file.write(data)
                writer.write(Record(now, 0, data))
    writer.close()
    return dump, capture
