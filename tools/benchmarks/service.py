"""Benchmarks of the running service: start-up, latency, CPU and memory for each input kind."""

import time
from bisect import bisect
from functools import partial
from pathlib import Path

import numpy as np
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from blepos.sim.fleet import Fleet
from blepos.sim.rig import simulate_site
from blepos.storage.site import read_site
from tools.benchmarks.commands import TARGET_CHECKOUT, print_result
from tools.benchmarks.testbed import Service, TimedAction, open_testbed, run_actions
from tools.common.sites import DEMO_SITE, generate_reads

DURATION_S = 15
_TRACK_ALL_CONFIG = "track_unlisted = true"


def generate_traffic(tags: int) -> list[tuple[float, bytes]]:
    return [*generate_reads(simulate_site(read_site(DEMO_SITE), tags, reports_per_s=0), DURATION_S)]


def benchmark_service(work_directory: Path) -> None:
    for tags in (0, 1, 5, 100, 1000):
        with open_testbed(work_directory) as testbed:
            port, actions = testbed.create_serial_port(generate_traffic(tags))
            daemon = testbed.start_service(
                "--serial", port, "--model", TARGET_CHECKOUT.demo_model, config=_TRACK_ALL_CONFIG
            )
            _, max_lag_s, (load,) = run_actions(actions, daemon)
            rate = len(testbed.get_positions()) / DURATION_S
            lag_text = f"{max_lag_s:.2f} s behind at worst"
            rate_text = (
                f"{rate:.0f} positions a second, at {load / rate * 1e3:.2f} ms" if rate else "idle"
            )
            print_result(f"{tags} tags", *describe_usage(daemon, load), rate_text, lag_text)
    print_result("start → online", f"{daemon.start_s:.2f} s")
    _measure_latency(work_directory)


def _measure_latency(work_directory: Path) -> None:
    with open_testbed(work_directory) as testbed:
        port, actions = testbed.create_serial_port(generate_traffic(1))
        daemon, write_times = (
            testbed.start_service(
                "--serial",
                port,
                "--model",
                TARGET_CHECKOUT.demo_model,
                "--interval",
                0,
                config=_TRACK_ALL_CONFIG,
            ),
            [],
        )
        timestamp_actions: list[TimedAction] = [
            (due_s, lambda: write_times.append(time.time())) for due_s, _ in actions
        ]
        run_actions([*timestamp_actions, *actions], daemon)
        arrivals = [arrival_s for arrival_s, _ in testbed.get_messages("blepos/position/")]
    delays_ms = [
        (arrival_s - write_times[bisect(write_times, arrival_s) - 1]) * 1000
        for arrival_s in arrivals
    ]
    median_ms, p95_ms = np.quantile(delays_ms, [0.5, 0.95])
    print_result(
        "last byte → subscriber", f"median {median_ms:.1f} ms", f"95% within {p95_ms:.1f} ms"
    )


def benchmark_receivers(work_directory: Path) -> None:
    for message_format, flag in (
        ("espresense", "--espresense"),
        ("openmqttgateway", "--openmqttgateway"),
        ("json", "--readings"),
    ):
        for tags in (9, 90, 250):
            fleet = Fleet(read_site(DEMO_SITE), message_format, tags, every_s=1.0)
            with open_testbed(work_directory) as testbed:
                sender = Client(CallbackAPIVersion.VERSION2)
                sender.connect("127.0.0.1", testbed.port)
                actions = [
                    (time_s, partial(sender.publish, topic, payload))
                    for time_s, _, topic, payload in fleet.advance(DURATION_S)
                ]
                daemon = testbed.start_service(
                    flag, "--model", TARGET_CHECKOUT.demo_model, config=_TRACK_ALL_CONFIG
                )
                (load,) = run_actions(actions, daemon).loads
                label = (
                    f"{message_format}, {tags} tags, {len(actions) / DURATION_S:.0f} messages a "
                    "second"
                )
                print_result(
                    label,
                    *describe_usage(daemon, load),
                    f"{load * DURATION_S / len(actions) * 1e6:.0f} µs each",
                )


def describe_usage(daemon: Service, load: float) -> tuple[str, str]:
    return f"{load:.1%} of a core", f"{daemon.read_peak_mb():.0f} MB"
