"""Output of the simulated tags' true positions as CSV."""

import asyncio
import csv
from itertools import count
from typing import TextIO

from blepos.sim.simulation import Simulation

HEADER = "time,tag,x,y,floor"
INTERVAL_S = 0.1


async def write_truth(simulator: Simulation, file: TextIO, start_unix_s: float) -> None:
    """Write the true positions of a running `simulator` to `file`, until cancelled.

    `start_unix_s` is the simulation's time 0.
    """
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(HEADER.split(","))
    for step in count(int(simulator.now_s / INTERVAL_S)):
        time_s = step * INTERVAL_S
        if (lead_s := time_s - simulator.now_s) > 0:
            file.flush()
        while lead_s > 0:
            await asyncio.sleep(max(lead_s, 0.005))
            lead_s = time_s - simulator.now_s
        for tag in simulator.tags:
            x, y, floor = simulator.truth(tag, time_s)
            writer.writerow([f"{start_unix_s + time_s:.3f}", tag, f"{x:.3f}", f"{y:.3f}", floor])
