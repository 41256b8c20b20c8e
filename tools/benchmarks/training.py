"""Benchmarks of `train`, `evaluate`, each method and `plan`, and of a site with 100 anchors."""

import json
import math
import statistics
import subprocess
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Anchor, Site, Zone
from blepos.research.methods.registry import create_methods
from blepos.sim.propagation import Propagation
from blepos.sim.rig import simulate_site
from blepos.sim.survey import write_survey
from blepos.storage.edits.site import format_site_toml
from blepos.storage.site import read_site
from tools.benchmarks.commands import TARGET_CHECKOUT, measure_command, print_result
from tools.benchmarks.files import write_traffic
from tools.common.sites import DEMO_SITE, create_large_site

_SPACINGS_M = {"160 points": 1.0, "1,600 points": 1 / math.sqrt(10)}
_SINGLE_POSITION_SCRIPT = """
import json, pathlib, sys, time, timeit
from blepos.core.pipeline import Pipeline
from blepos.core.records import Report
from blepos.storage.model_file import read_model
model, reports = map(pathlib.Path, sys.argv[1:])
pushes = [[Report(*fields) for fields in push] for push in json.loads(reports.read_text())]
def follow(model=read_model(model)):
    list(map(Pipeline(model).push, pushes))
print(min(timeit.repeat(follow, timer=time.process_time, number=1, repeat=3)) / len(pushes) * 1e6)
"""


def benchmark_train(work_directory: Path) -> None:
    for size, spacing_m in _SPACINGS_M.items():
        survey = _create_survey_file(read_site(DEMO_SITE), work_directory, spacing_m)
        print_result(
            f"train, {size}", *_measure_training(survey, DEMO_SITE, work_directory / "model")
        )
        print_result(f"evaluate, {size}", measure_command("evaluate", survey, "--site", DEMO_SITE))
    for name, site in (
        ("the demo's site", DEMO_SITE),
        ("100 anchors", _write_site_file(create_large_site(), work_directory)),
    ):
        print_result(f"plan --add 2, {name}", measure_command("plan", "--site", site, "--add", 2))


def benchmark_methods(work_directory: Path) -> None:
    """Time two-fold cross-validation of each method."""
    surveys = [
        _create_survey_file(read_site(DEMO_SITE), work_directory, m)
        for m in (2.0, 2 / math.sqrt(10))
    ]
    for name in create_methods(["all"], {}):
        flags = "--site", DEMO_SITE, "--method", name, "--folds", 2, "--jobs", 1
        print_result(
            f"{name}, 40 and 400 points", *(measure_command("evaluate", s, *flags) for s in surveys)
        )


def benchmark_sizes(work_directory: Path) -> None:
    """Time `train` on sites with many anchors, many zones, or few readings per anchor."""
    for name, site, spacing_m, seconds in (
        ("80 × 50 m, 40 anchors", _create_hall_site(80, 50, 8, 5), 2.5, 2.0),
        ("200 anchors", _create_hall_site(100, 50, 20, 10), 4.0, 0.6),
    ):
        survey = _create_survey_file(site, work_directory, spacing_m, seconds)
        print_result(
            f"train, {name}",
            *_measure_training(
                survey, _write_site_file(site, work_directory), work_directory / "model"
            ),
        )
    site = _create_hall_site(120, 60, 16, 10)
    site = msgspec.structs.replace(site, anchors=dict([*site.anchors.items()][:157]))
    print_result(
        "train, 1,400 × 157 wide table",
        *_measure_training(
            *_write_wide_table(site, 1400, work_directory), work_directory / "model"
        ),
    )


def benchmark_alone(work_directory: Path) -> None:
    """Time one pipeline call per position, as in a service with few tags."""
    for name, metres_per_s in (("walking", 1.0), ("at rest", 0.0)):
        (path := work_directory / "reports.json").write_text(
            json.dumps(generate_single_tag_reports(metres_per_s))
        )
        command = [
            TARGET_CHECKOUT.python,
            "-P",
            "-c",
            _SINGLE_POSITION_SCRIPT,
            str(TARGET_CHECKOUT.demo_model),
            str(path),
        ]
        per_position_us = float(subprocess.run(command, capture_output=True, check=True).stdout)
        print_result(f"a position that comes alone, {name}", f"{per_position_us:.0f} µs")


def benchmark_large(work_directory: Path) -> None:
    site, model = create_large_site(), work_directory / "model"
    survey = _create_survey_file(site, work_directory, spacing_m=2.5, seconds=2.0)
    print_result(
        "train, 3 floors, 100 anchors",
        *_measure_training(survey, _write_site_file(create_large_site(), work_directory), model),
    )
    dump, _ = write_traffic(site, 50, 20, work_directory / "traffic")
    usage = measure_command("replay", dump, "--model", model, "--interval", 0)
    positions = [json.loads(line) for line in usage.output.splitlines()]
    print_result(
        "replay there, 50 tags", usage, f"{usage.cpu_s / len(positions) * 1e6:.0f} µs a position"
    )
    truth = simulate_site(site, 50, reports_per_s=0).truth
    start_s = min(p["time"] for p in positions)  # a dump uses its first anchor's clock
    pairs = [(p, truth(p["tag"], p["time"] - start_s)) for p in positions]
    mean_m = statistics.fmean(
        math.dist((p["x"], p["y"]), true_position[:2]) for p, true_position in pairs
    )
    print_result(
        "its positions",
        f"mean error {mean_m:.2f} m",
        f"right floor {statistics.fmean(p['floor'] == t[2] for p, t in pairs):.1%}",
        f"{statistics.fmean(p['anchors'] for p in positions):.0f} anchors a tag",
    )


def _create_survey_file(
    site: Site, work_directory: Path, spacing_m: float, seconds: float = 3.0
) -> Path:
    write_survey(site, path := work_directory / f"survey-{spacing_m:.2f}.csv", spacing_m, seconds)
    return path


def _measure_training(survey: Path, site: Path, model: Path) -> tuple[object, str]:
    usage = measure_command("train", survey, "--site", site, "--output", model)
    return usage, f"model {model.stat().st_size / 1e6:.1f} MB"


def _create_hall_site(width_m: float, depth_m: float, columns: int, rows: int) -> Site:
    anchor_positions = product(
        np.linspace(2, width_m - 2, columns), np.linspace(2, depth_m - 2, rows)
    )
    anchors = {f"a{n}": Anchor(x=float(x), y=float(y)) for n, (x, y) in enumerate(anchor_positions)}
    corners = [(0, 0), (width_m, 0), (width_m, depth_m), (0.0, depth_m)]
    return Site("Hall", anchors=anchors, zones={"hall": Zone(corners)})


def _write_wide_table(site: Site, rows: int, work_directory: Path) -> tuple[Path, Path]:
    """Write one reading per in-range anchor at `rows` random positions, and the site file."""
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, site.zones["hall"].polygon[2], (rows, 2))
    rssi_dbm = Propagation(site).compute_mean_rssi(xy) + rng.normal(
        -25, 4, (rows, len(site.anchors))
    )
    table = np.column_stack([np.where(rssi_dbm > -97, rssi_dbm.round(), 100), xy])
    header = ",".join([*site.anchors, "x", "y"])
    np.savetxt(path := work_directory / "wide.csv", table, "%g", ",", header=header, comments="")
    return path, _write_site_file(site, work_directory)


def generate_single_tag_reports(metres_per_s: float) -> list[list[tuple[Any, ...]]]:
    """Return half-second batches of reports from a tag that circles the demo office."""
    rng, propagation = np.random.default_rng(0), Propagation(read_site(DEMO_SITE))
    time_s = np.arange(5000) / 10
    angle = 1 + time_s * metres_per_s / 5.5
    cells_dbm = propagation.levels_dbm(np.c_[8 + 7 * np.cos(angle), 5 + 4 * np.sin(angle)])
    channels: np.ndarray = rng.integers(3, size=cells_dbm.shape[:3])
    measured_dbm = rng.normal(np.take_along_axis(cells_dbm, channels[..., None], 3)[..., 0], 0.9)
    reports = [
        (now, now, "tag", normalize_anchor_id(anchor), *readings)
        for now, *columns in zip(
            time_s.tolist(), channels.tolist(), measured_dbm.round().tolist(), strict=True
        )
        for anchor, *readings in zip(propagation.anchors, *columns, strict=True)
    ]
    return [reports[start : start + 20] for start in range(0, len(reports), 20)]


def _write_site_file(site: Site, work_directory: Path) -> Path:
    (path := work_directory / "site.toml").write_text(format_site_toml(site))
    return path
