"""A local testbed: mosquitto, a subscriber, pseudo-terminals and services."""

import json
import os
import shutil
import socket
import subprocess
import time
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from blepos.service.mqtt.embedded_broker import reserve_port
from tools.benchmarks.commands import TARGET_CHECKOUT

TimedAction = tuple[float, Callable[[], object]]  # seconds from the start, and the callback


class Service(NamedTuple):
    process: subprocess.Popen[bytes]
    start_s: float  # time until it was online

    def read_cpu_s(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def read_peak_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


class Testbed:
    def __init__(self, work_directory: Path, stack: ExitStack) -> None:
        self.port, self._work_directory, self._stack = reserve_port(), work_directory, stack
        (config := work_directory / "mosquitto.conf").write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
        )
        mosquitto = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
        self.broker = Service(self._spawn_process(mosquitto, "-c", config), 0)
        _wait_until(self._is_broker_listening)
        topics = ("-t", "blepos/position/+", "-t", "blepos/status", "-t", "blepos/node/+/status")
        with (work_directory / "heard").open("wb") as output_file:
            self._spawn_process(
                "mosquitto_sub", "-p", self.port, "-F", "%U %t %p", *topics, stdout=output_file
            )

    def start_service(
        self, *flags: object, config: str = "", status: str = "blepos/status"
    ) -> Service:
        """Start `blepos run` with `flags` and `config`, and wait until `status` is online."""
        (path := self._work_directory / "blepos.toml").write_text(config)
        url, start_unix_s = f"mqtt://127.0.0.1:{self.port}", time.time()
        process = self._spawn_process(
            TARGET_CHECKOUT.python,
            "-P",
            "-m",
            "blepos",
            "run",
            "--config",
            path,
            "--mqtt",
            url,
            *flags,
        )
        online = _wait_until(
            lambda: [
                t for t, text in self.get_messages(status) if t > start_unix_s and text == "online"
            ]
        )
        return Service(process, online[0] - start_unix_s)

    def create_serial_port(
        self, reads: Iterable[tuple[float, bytes]]
    ) -> tuple[str, list[TimedAction]]:
        """Return a pseudo-terminal's path, and the timed actions that write `reads` to it."""
        master_fd, slave_fd = os.openpty()
        tty.setraw(slave_fd)
        self._stack.callback(os.close, slave_fd)
        write = self._stack.enter_context(os.fdopen(master_fd, "wb", buffering=0)).write
        return os.ttyname(slave_fd), [(now, partial(write, data)) for now, data in reads if data]

    def get_messages(self, topic: str) -> list[tuple[float, str]]:
        """Return (arrival time, payload) for each received message whose topic starts with
        `topic`.
        """
        lines = (
            line.split(" ", 2)
            for line in (self._work_directory / "heard").read_text().split("\n")[:-1]
        )
        return [
            (float(arrival_s), text) for arrival_s, name, text in lines if name.startswith(topic)
        ]

    def get_positions(self) -> list[dict[str, Any]]:
        return [json.loads(text) for _, text in self.get_messages("blepos/position/")]

    def _spawn_process(self, *command: object, stdout: Any = None) -> subprocess.Popen[bytes]:
        process = subprocess.Popen([*map(str, command)], stdout=stdout, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _is_broker_listening(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


@contextmanager
def open_testbed(work_directory: Path) -> Iterator[Testbed]:
    with ExitStack() as stack:
        yield Testbed(work_directory, stack)


class RunResult(NamedTuple):
    start_unix_s: float
    max_lag_s: float  # the longest delay of an action, caused by a full port buffer
    loads: list[float]  # each service's CPU use, as a fraction of one core


def run_actions(actions: Iterable[TimedAction], *services: Service) -> RunResult:
    """Run `actions` at their scheduled times, and measure the CPU load of `services`."""
    actions = sorted(actions, key=lambda action: action[0])
    time.sleep(1)  # for the ports to be opened
    before_s, start_unix_s, max_lag_s = (
        [service.read_cpu_s() for service in services],
        time.time(),
        0.0,
    )
    for due_s, callback in actions:
        time.sleep(max(start_unix_s + due_s - time.time(), 0))
        callback()
        max_lag_s = max(time.time() - start_unix_s - due_s, max_lag_s)
    spent_s = [
        service.read_cpu_s() - cpu_s for service, cpu_s in zip(services, before_s, strict=True)
    ]
    loads = [cpu_s / (time.time() - start_unix_s) for cpu_s in spent_s]
    time.sleep(0.5)
    return RunResult(start_unix_s, max_lag_s, loads)


def _wait_until(condition: Callable[[], Any]) -> Any:
    for _ in range(3000):
        if value := condition():
            return value
        time.sleep(0.01)
    raise TimeoutError("a broker or a service did not start")
