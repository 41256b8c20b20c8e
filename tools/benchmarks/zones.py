"""Benchmarks of zone models: `train` and `replay` for 9 and 90 zones, and `train --learn`."""

from pathlib import Path

import numpy as np

from tools.benchmarks.commands import measure_command, print_result

_SITES = {"9 rooms, 6 receivers": (9, 6), "90 rooms, 60 receivers": (90, 60)}
_SURVEY_S, _VISIT_S = 90, 150


def benchmark_rooms(work_directory: Path) -> None:
    for name, size in _SITES.items():
        survey = _write_recording(
            work_directory / "survey.csv", *size, np.arange(size[0])[None], _SURVEY_S, True
        )
        usage = measure_command("train", survey, "--output", model := work_directory / "model")
        print_result(f"train, {name}", usage, f"model {model.stat().st_size / 1e6:.1f} MB")
        start_s = measure_command(
            "replay", _write_walks(work_directory, size, 1, 1), "--model", model
        ).cpu_s
        for tags, visit_count in (1, 40), (100, 1):
            usage = measure_command(
                "replay", _write_walks(work_directory, size, tags, visit_count), "--model", model
            )
            per_position_us = (usage.cpu_s - start_s) / (tags * visit_count - 1) / _VISIT_S * 1e6
            print_result(
                f"replay there, {tags} tags", usage, f"{per_position_us:.0f} µs a position"
            )


def benchmark_rooms_learning(work_directory: Path) -> None:
    """Time `train --learn`. The smaller recording already fills the sample, as a week does."""
    survey = _write_recording(
        work_directory / "survey.csv", 9, 6, np.arange(9)[None], _SURVEY_S, True
    )
    for visit_count in 130, 1300:
        flags = (
            "--learn",
            _write_walks(work_directory, (9, 6), 3, visit_count),
            "--output",
            work_directory / "model",
        )
        print_result(
            f"train --learn, {3 * visit_count * _VISIT_S / 3600:.0f} hours",
            measure_command("train", survey, *flags),
        )


def _write_walks(work_directory: Path, size: tuple[int, int], tags: int, visit_count: int) -> Path:
    visits = np.random.default_rng(0).integers(size[0], size=(tags, visit_count))
    return _write_recording(work_directory / "walks.csv", *size, visits, _VISIT_S, False)


def _write_recording(
    path: Path, zone_count: int, anchor_count: int, visits: np.ndarray, visit_s: int, labelled: bool
) -> Path:
    """Write a packet per second from tags making `visits` to 4 × 4 m zones of a square building."""
    rng, side = np.random.default_rng(1), int(np.ceil(zone_count**0.5))
    corners = 4 * (np.arange(zone_count) % side + 1j * (np.arange(zone_count) // side))
    anchor_positions = corners[np.linspace(0, zone_count - 1, anchor_count).astype(int)]
    with path.open("w") as file:
        file.write("time,tag,anchor,rssi" + ",zone" * labelled + "\n")
        for visit_index, zone_index in enumerate(visits.T):
            positions = corners[zone_index] + rng.uniform(0, 4, (visit_s, len(zone_index), 2)) @ [
                1,
                1j,
            ]
            distance_m = abs(positions[..., None] - anchor_positions) + 1
            dbm = rng.normal(-52 - 22 * np.log10(distance_m) - 1.3 * distance_m, 4).astype(int)
            file.writelines(
                f"{visit_index * visit_s + s},t{tag},a{a},{dbm[s, tag, a]}"
                f"{f',r{zone_index[tag]}' * labelled}\n"
                for s, tag, a in np.argwhere(dbm > -97).tolist()
            )
    return path
