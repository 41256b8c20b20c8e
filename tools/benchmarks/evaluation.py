"""Benchmarks of reading large tables, and of `evaluate` on zones."""

from pathlib import Path

import numpy as np

from tools.benchmarks.commands import measure_command, print_result

_ANCHOR_COUNT = 157
_ZONE_COUNT, _RECEIVER_COUNT, _VISIT_S = 8, 4, 45


def benchmark_reading(work_directory: Path) -> None:
    """Time the table reader, using a method whose own cost is negligible."""
    (site := work_directory / "site.toml").write_text('name = "Hall"')
    rng = np.random.default_rng(0)
    anchors = rng.uniform(0, (80, 50), (_ANCHOR_COUNT, 2))
    header = ",".join(["x", "y", *(f"beacon{index}" for index in range(_ANCHOR_COUNT))])
    for rows in 1_400, 14_000:
        xy = rng.uniform(0, (80, 50), (rows // 10, 2)).repeat(10, axis=0)
        rssi_dbm = rng.normal(_predict_rssi(xy, anchors), 4).round()
        table = np.c_[xy.round(1), np.where(rssi_dbm < -90, 100, rssi_dbm)]
        np.savetxt(
            path := work_directory / "wide.csv", table, "%g", ",", header=header, comments=""
        )
        flags = "--site", site, "--method", "linear", "--split", "time", "--jobs", 1
        print_result(
            f"a wide table, {rows:,} × {_ANCHOR_COUNT}", measure_command("evaluate", path, *flags)
        )


def benchmark_zones(work_directory: Path) -> None:
    rng = np.random.default_rng(0)
    zone_centres, receivers = (
        rng.uniform(0, 12, (count, 2)) for count in (_ZONE_COUNT, _RECEIVER_COUNT)
    )
    for minutes in 30, 300:
        (directory := work_directory / str(minutes)).mkdir()
        for person in range(3):
            zone_index = np.resize(rng.permutation(_ZONE_COUNT).repeat(_VISIT_S), 60 * minutes)
            rssi_dbm = rng.normal(_predict_rssi(zone_centres[zone_index], receivers), 4)
            rows = (
                f"{second},wrist,r{receiver},{dbm:.0f},room{zone_index[second]}\n"
                for (second, receiver), dbm in np.ndenumerate(rssi_dbm)
            )
            (directory / f"{person}.csv").write_text("time,tag,anchor,rssi,zone\n" + "".join(rows))
        flags = "--split", "surveyor", "--report", work_directory / "report", "--jobs", 1
        print_result(
            f"evaluate, three people for {minutes} minutes",
            measure_command("evaluate", directory, *flags),
        )


def _predict_rssi(xy: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    distance_m: np.ndarray = np.linalg.norm(xy[:, None] - anchors, axis=2)
    return np.asarray(-45 - 28 * np.log10(distance_m + 1))
