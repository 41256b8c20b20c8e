"""Comparison of blepos from raw bytes with two runtimes that only evaluate the paper's forest."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import batched, chain
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
lazy import onnxruntime
lazy from skl2onnx import to_onnx

import firmware_protocol as wire
from blepos.sim.rig import simulate_site
from blepos.sim.source import format_eui
from blepos.storage.site import read_site
from tools.benchmarks.commands import TARGET_CHECKOUT, measure_command, print_result
from tools.benchmarks.training import generate_single_tag_reports
from tools.common.sites import DEMO_SITE, generate_reads

_TAG_COUNT, _DURATION_S = 200, 60


def benchmark_peers(work_directory: Path) -> None:
    """Time `replay` of serial dumps, start-up included, and one prediction of each runtime."""
    moving_us = _measure_position_us(_generate_moving_dump(), work_directory)
    print_result("blepos, bytes → JSON, moving tags", f"{moving_us:.0f} µs")
    simulator = simulate_site(read_site(DEMO_SITE), _TAG_COUNT, reports_per_s=0)
    dump = b"".join(data for _, data in generate_reads(simulator, _DURATION_S))
    repeated_us = _measure_position_us(dump, work_directory, "--interval", 0)
    print_result("blepos, bytes → JSON, every advertisement", f"{repeated_us:.0f} µs")

    # The paper's 1-D size: 180 trees, 71 survey points, 12 features.
    rng, labels = np.random.default_rng(0), np.arange(71).repeat(240)
    features = rng.normal(-70, 8, (71, 12))[labels] + rng.normal(0, 4, (len(labels), 12))
    features = features.round().astype(np.float32)
    forest = RandomForestClassifier(180, random_state=0).fit(features, labels)
    times_us = {"scikit-learn": _measure_prediction_us(forest.predict, features[::100])}
    if find_spec("onnxruntime"):  # its builds lag behind new Python releases
        times_us["ONNX Runtime"] = _measure_onnx_prediction_us(forest, features[::5])
    else:
        print_result("ONNX Runtime, one answer", "not installed")
    for name, per_call_us in times_us.items():
        print_result(
            f"{name}, one answer",
            f"{per_call_us:.0f} µs",
            f"{per_call_us / moving_us:.1f} × moving tags",
            f"{per_call_us / repeated_us:.1f} × every advertisement",
        )


def _generate_moving_dump() -> bytes:
    """Return a dump of tags that circle the demo office at 1 m/s, so every estimate is new."""
    anchor_count = len(read_site(DEMO_SITE).anchors)
    reports = chain.from_iterable(generate_single_tag_reports(1.0))
    advertisements = [*batched(reports, anchor_count, strict=True)]  # ten a second
    frames = []
    for index in range(10 * _DURATION_S):
        for tag_index in range(_TAG_COUNT):
            address, clock_ms = 0xC00000000000 + tag_index, 100 * index + tag_index // 2
            for *_, anchor, channels, levels_dbm in advertisements[index + 20 * tag_index]:
                rssi_dbm = tuple(map(round, levels_dbm))
                report = wire.Report(format_eui(anchor), address, clock_ms, channels, rssi_dbm)
                frames.append(wire.encode(report))
    return b"".join(frames)


def _measure_position_us(dump: bytes, work_directory: Path, *flags: object) -> float:
    """Return the CPU time per position of `blepos replay` on `dump` with `flags`."""
    (path := work_directory / "dump").write_bytes(dump)
    usage = measure_command("replay", path, "--model", TARGET_CHECKOUT.demo_model, *flags)
    return usage.cpu_s / usage.output.count(b"\n") * 1e6


def _measure_onnx_prediction_us(forest: RandomForestClassifier, rows: np.ndarray) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = to_onnx(forest, rows[:1], options={"zipmap": False}).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options)
    return _measure_prediction_us(lambda row: session.run(None, {"X": row}), rows)


def _measure_prediction_us(predict: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    start_cpu_s = time.process_time()
    for row in np.random.default_rng(0).permutation(rows):
        predict(row[None])
    return (time.process_time() - start_cpu_s) / len(rows) * 1e6
