"""Benchmarks of a small warehouse's history: file size, service overhead and query time."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import blepos as api
from blepos.core.ids import normalize_anchor_id
from blepos.core.pipeline import Pipeline
from blepos.core.records import Position, Report
from blepos.sim.propagation import Propagation
from blepos.sim.rig import simulate_site
from blepos.storage.history.journal import MAX_FLUSH_INTERVAL_S, Journal
from blepos.storage.history.reader import HistoryQuery, read_history
from blepos.storage.history.schema import TICKS_PER_S
from blepos.storage.history.writer import HistoryWriter
from blepos.storage.site import read_site
from blepos.web.history.queries import query_heat_map, query_paths, query_timelines
from tools.benchmarks.commands import measure_command, print_result
from tools.benchmarks.testbed import open_testbed, run_actions
from tools.common.sites import DEMO_MODEL, DEMO_SITE, collect_events, generate_reads

TAG_COUNT, MOVING_S, DAY_S = 30, 8 * 3600, 86_400
FIRST_DAY = 1_700_000_000
SAMPLE_S = 240  # of simulated positions, which are repeated to fill the day
SERVICE_S = 65


def benchmark_history(work_directory: Path) -> None:
    _measure_size_and_queries(work_directory)
    _measure_service_overhead(work_directory)


def _measure_size_and_queries(work_directory: Path) -> None:
    site, model, path = read_site(DEMO_SITE), api.load_model(DEMO_MODEL), work_directory / "days.db"
    pipeline_events = collect_events(
        simulate_site(site, TAG_COUNT, reports_per_s=0), Pipeline(model), SAMPLE_S
    )
    moving = [event for event in pipeline_events if isinstance(event, Position)]
    ids = sorted({position.id for position in moving})
    stationary = [
        e
        for e in Pipeline(model).push(_generate_stationary_reports(model, ids))
        if isinstance(e, Position)
    ]
    journal = Journal({id: id for id in ids})
    with closing(HistoryWriter(path)) as writer:
        for label, sample, start, end in [
            ("moving", moving, 0, MOVING_S),
            ("still", stationary, MOVING_S, DAY_S),
        ]:
            before = _get_database_size(path)
            for now, batch in _repeat_sample(sample, FIRST_DAY + start, FIRST_DAY + end):
                journal.handle_events(batch)
                writer.write(journal.drain_entries(now))
            bytes_per_tag_hour = (
                (_get_database_size(path) - before) / TAG_COUNT / ((end - start) / 3600)
            )
            print_result(f"a {label} tag", f"{bytes_per_tag_hour / 1000:.1f} kB an hour")
        journal.interrupt_visits(now)
        writer.write(journal.drain_entries(now))
    for first_day, days in ((1, 30), (30, 300)):
        _repeat_first_day(path, range(first_day, days))
        times = np.random.default_rng(0).uniform(FIRST_DAY, FIRST_DAY + days * DAY_S, 500).tolist()
        history_api, start_cpu_s = api.History(path), time.process_time()
        assert all(history_api.at(when, tag=ids[7]) for when in times)
        per_query_ms = (time.process_time() - start_cpu_s) / len(times) * 1000
        print_result(
            f"{TAG_COUNT} tags, {days} days",
            f"{_get_database_size(path) / 1e6:.0f} MB",
            f"at(): {per_query_ms:.2f} ms",
        )
        print_result("  history at", measure_command("history", "at", times[0], "--file", path))
        if days == 30:
            _measure_other_operations(path, ids)


def _measure_other_operations(path: Path, ids: list[str]) -> None:
    start, end = FIRST_DAY + 9 * DAY_S, FIRST_DAY + 10 * DAY_S
    day = "--tag", ids[7], "--from", start, "--to", end, "--file", path
    for subcommand in ("visits", "dwell", "track", "track --csv", "track --json"):
        print_result(
            f"  history {subcommand}, a tag's day",
            measure_command("history", *subcommand.split(), *day),
        )
    for run_query, tags in [(query_timelines, ids), (query_heat_map, ids), (query_paths, [])]:
        with read_history(path) as reader:
            start_cpu_s = time.process_time()
            run_query(reader, HistoryQuery(tags, (), start, end))
            cpu_s = time.process_time() - start_cpu_s
            print_result(
                f"  the page's {run_query.__name__}, all tags", f"{cpu_s:.2f} s of processor"
            )
    (path.parent / "blepos.toml").write_text(f"[history]\nfile = '{path.name}'\n")
    backup, moved = path.with_name("backup.zip"), path.with_name("moved")
    usage = measure_command("backup", backup, "--config", path.parent)
    print_result("  backup", usage, f"a file of {backup.stat().st_size / 1e6:.0f} MB")
    print_result("  restore", measure_command("restore", backup, "--config", moved))
    print_result(
        "  history forget", measure_command("history", "forget", "--tag", ids[7], "--config", moved)
    )


def _generate_stationary_reports(model: api.Model, ids: list[str]) -> Iterator[Report]:
    """Yield reports of stationary tags, with realistic noise that makes their positions drift."""
    propagation, rng = Propagation(model.site), np.random.default_rng(0)
    rssi_dbm = propagation.levels_dbm(rng.uniform((1, 1), (15, 9), (len(ids), 2)), 0)
    for now in np.arange(0, SAMPLE_S, 0.5).tolist():
        for id, by_anchor in zip(ids, rssi_dbm, strict=True):
            for anchor, antennas in zip(propagation.anchors, by_anchor, strict=True):
                channels = rng.integers(3, size=4)
                dbm = rng.normal(antennas[range(4), channels], 2).round()
                yield Report(
                    now, now, id, normalize_anchor_id(anchor), channels.tolist(), dbm.tolist()
                )


def _repeat_sample(
    sample: list[Position], start: int, end: int
) -> Iterator[tuple[int, list[Position]]]:
    """Yield `sample` repeatedly from `start` to `end`, in the service's batch size.

    Its first half is omitted, because the tracks are still converging.
    """
    batch_s, half_s = int(MAX_FLUSH_INTERVAL_S), SAMPLE_S // 2
    batch_starts_s = range(half_s, SAMPLE_S, batch_s)
    batches = [
        [p for p in sample if batch_start_s <= p.time < batch_start_s + batch_s]
        for batch_start_s in batch_starts_s
    ]
    for index, now in enumerate(range(start, end, batch_s)):
        shift_s = now - batch_starts_s[index % len(batch_starts_s)]
        batch = [
            replace(p, time=p.time + shift_s, still_since=p.still_since and p.still_since + shift_s)
            for p in batches[index % len(batch_starts_s)]
        ]
        yield now + batch_s, batch


def _repeat_first_day(path: Path, days: range) -> None:
    """Copy the first day to `days` in time order, so that pages fill as they do in the service."""
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA temp_store = MEMORY")
        for table, time_column, other_columns in [
            ("stays", "entered", "length, zone, cut"),
            ("paths", "start", "frame, points"),
        ]:
            end = (FIRST_DAY + DAY_S) * TICKS_PER_S
            db.execute(
                f"CREATE TEMP TABLE day AS SELECT * FROM {table} WHERE {time_column} < "
                f"{end} ORDER BY 2"
            )
            query = f"INSERT INTO {table} SELECT tag, {time_column} + ?, {other_columns} FROM day"
            db.executemany(query, [[day * DAY_S * TICKS_PER_S] for day in days])
            db.execute("DROP TABLE day")


def _get_database_size(path: Path) -> int:
    with closing(sqlite3.connect(path)) as db:
        return int(
            db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
        )


def _measure_service_overhead(work_directory: Path) -> None:
    """Run services with and without history concurrently, so that machine load affects both."""
    for tags in (3, TAG_COUNT, 10 * TAG_COUNT):
        traffic = [*generate_reads(simulate_site(read_site(DEMO_SITE), tags), SERVICE_S)]
        listed = "".join(f"[tags.t{n}]\nid = '{0xC0DE00000001 + n:x}'\n" for n in range(tags))
        with open_testbed(work_directory) as testbed:
            services, actions = [], []
            for name, table in (("without", ""), ("with", f"[history]\nfile = '{tags}.db'\n")):
                port, port_actions = testbed.create_serial_port(traffic)
                flags = "--serial", port, "--model", DEMO_MODEL, "--prefix", f"blepos/node/{name}"
                status = f"blepos/node/{name}/status"
                services.append(testbed.start_service(*flags, config=table + listed, status=status))
                actions += port_actions
            baseline_load, history_load = run_actions(actions, *services).loads
            assert len(api.History(work_directory / f"{tags}.db").tags()) > 0.9 * tags
            extra_mb = services[1].read_peak_mb() - services[0].read_peak_mb()
            usage = (
                f"{baseline_load:.1%} → {history_load:.1%} of a core "
                f"({history_load / baseline_load - 1:+.1%})"
            )
            print_result(f"the service, {tags} tags on one UART", usage, f"{extra_mb:+.1f} MB")
