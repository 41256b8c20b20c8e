"""Benchmarks of `train --learn` on a week's sample, and on recordings of two lengths."""

from pathlib import Path

from blepos.storage.sample.schema import StoredSample, write_sample
from tools.accuracy.simulated_weeks import (
    INITIAL_MODELS,
    Week,
    prepare_training_arguments,
    simulate_ordinary_week,
)
from tools.benchmarks.commands import measure_command, print_result
from tools.common.household import DAY_S, FIRST_DAY, Household
from tools.common.sites import create_house_site

_HOURS = 24, 240  # of one tag; the first already fills the sample


def benchmark_daily(work_directory: Path) -> None:
    home, model = Household(create_house_site()), work_directory / "model"
    simulate_ordinary_week(week := Week(home))
    write_sample(sample := work_directory / "sample", StoredSample(week.sample.segments))
    inputs = {
        initial_model: prepare_training_arguments(home, initial_model, work_directory)
        for initial_model in INITIAL_MODELS
    }
    for initial_model, arguments in inputs.items():
        usage = measure_command("train", *arguments, "--learn", sample, "--output", model)
        print_result(f"a week's sample, {initial_model}", usage)
    for hours in _HOURS:
        reading_count = _write_recording(home, hours, path := work_directory / "life.csv")
        usage = measure_command("train", *inputs["rooms"], "--learn", path, "--output", model)
        print_result(f"a table of {reading_count:,} readings, rooms", usage)


def _write_recording(home: Household, hours: int, path: Path) -> int:
    reading_count = 0
    with path.open("w") as file:
        file.write("time,tag,anchor,rssi\n")
        for day in range(hours // 8):
            reports = home.generate_reports(
                home.simulate_resident(FIRST_DAY + day * DAY_S, 8 * 3600), "person"
            )
            file.writelines(f"{r.time:.2f},{r.tag},{r.anchor},{r.rssi_dbm[0]}\n" for r in reports)
            reading_count += len(reports)
    return reading_count
