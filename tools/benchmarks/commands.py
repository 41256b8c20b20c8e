"""Execution of the `blepos` command, with measurement of its time and memory."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tools.common.sites import DEMO_MODEL


@dataclass
class Checkout:
    """The checkout whose commands are timed. `--beside` selects another one."""

    python: str = sys.executable
    demo_model: Path = DEMO_MODEL


TARGET_CHECKOUT = Checkout()
# On Linux a child inherits its parent's peak memory figure, so the command must report its own.
_MEASUREMENT_SCRIPT = """
import atexit, sys
from blepos.cli import main
peak = lambda: open('/proc/self/status').read().split('VmHWM:')[1].split()[0]
atexit.register(lambda: print(peak(), file=sys.stderr))
sys.exit(main())
"""


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: bytes

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s, {self.cpu_s:6.2f} s of processor, {self.peak_mb:4.0f} MB"


def measure_command(*arguments: object) -> ResourceUsage:
    """Run `blepos` with `arguments`, and return its resource usage and output."""
    start_s, cpu_s = time.monotonic(), sum(os.times()[2:4])
    command = [TARGET_CHECKOUT.python, "-P", "-c", _MEASUREMENT_SCRIPT, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, check=True)
    wall_s, cpu_s = time.monotonic() - start_s, sum(os.times()[2:4]) - cpu_s
    return ResourceUsage(wall_s, cpu_s, int(process.stderr.split()[-1]) / 1024, process.stdout)


def print_result(label: str, *metrics: object) -> None:
    print(f"  {label:44}", ", ".join(map(str, metrics)), flush=True)
