"""Benchmarks of three coordinators: in one service, and as three gateways with two workers."""

import math
import time
from pathlib import Path

import numpy as np

from blepos.sim.rig import Simulator, simulate_site
from blepos.storage.site import read_site
from tools.benchmarks.commands import print_result
from tools.benchmarks.service import DURATION_S, describe_usage
from tools.benchmarks.testbed import Service, Testbed, open_testbed, run_actions
from tools.common.sites import DEMO_MODEL, DEMO_SITE, generate_reads


def benchmark_gateways(work_directory: Path) -> None:
    site = read_site(DEMO_SITE)
    first, second, *other_anchors = site.anchors
    for tags in (50, 500):
        simulators = [
            simulate_site(site, tags, reports_per_s=0, anchors=anchors)
            for anchors in ([first], [second], other_anchors)
        ]
        streams = [[*generate_reads(simulator, DURATION_S)] for simulator in simulators]
        for start_services in (_start_single_service, _start_gateways_and_workers):
            with open_testbed(work_directory) as testbed:
                serial_ports = [testbed.create_serial_port(stream) for stream in streams]
                services = start_services(testbed, [port for port, _ in serial_ports]) | {
                    "mosquitto": testbed.broker
                }
                actions = [action for _, actions in serial_ports for action in actions]
                start_unix_s, _, loads = run_actions(actions, *services.values())
                for (name, service), load in zip(services.items(), loads, strict=True):
                    print_result(f"{tags} tags, {name}", *describe_usage(service, load))
                print_result(
                    f"{tags} tags, their positions",
                    *_describe_accuracy(testbed, simulators[0], start_unix_s),
                )
                if worker := services.get("worker 1"):
                    print_result(
                        "a killed worker is back in", f"{_measure_restart_s(testbed, worker):.2f} s"
                    )


def _start_single_service(testbed: Testbed, ports: list[str]) -> dict[str, Service]:
    flags = [flag for port in ports for flag in ("--serial", port)]
    return {"one service": testbed.start_service(*flags, "--model", DEMO_MODEL)}


def _start_gateways_and_workers(testbed: Testbed, ports: list[str]) -> dict[str, Service]:
    workers = {
        f"worker {shard_index}": _start_worker(testbed, shard_index) for shard_index in (0, 1)
    }
    return workers | {
        f"gateway {index}": _start_node(testbed, f"gateway{index}", "", "--serial", port)
        for index, port in enumerate(ports)
    }


def _start_worker(testbed: Testbed, shard_index: int) -> Service:
    return _start_node(
        testbed, f"worker{shard_index}", f"share = {shard_index}\nshares = 2", "--model", DEMO_MODEL
    )


def _start_node(testbed: Testbed, name: str, node_config: str, *flags: object) -> Service:
    config = f'[node]\nname = "{name}"\n{node_config}'
    return testbed.start_service(*flags, config=config, status=f"blepos/node/{name}/status")


def _measure_restart_s(testbed: Testbed, worker: Service) -> float:
    killed_s = time.monotonic()
    worker.process.kill()
    _start_worker(testbed, 1)
    return time.monotonic() - killed_s


def _describe_accuracy(
    testbed: Testbed, simulator: Simulator, start_unix_s: float
) -> tuple[str, ...]:
    errors_m = [
        math.dist((p["x"], p["y"]), simulator.truth(p["tag"], p["time"] - start_unix_s)[:2])
        for p in testbed.get_positions()
    ]
    mean_m, p95_m = np.mean(errors_m), np.quantile(errors_m, 0.95)
    return str(len(errors_m)), f"mean error {mean_m:.2f} m", f"95% within {p95_m:.2f} m"
