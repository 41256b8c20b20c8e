"""Text commands that control the first tag of a simulation."""

import asyncio
import os
import re
from select import select

import structlog

from blepos.errors import InputError
from blepos.sim.simulation import Simulation

_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*"
_HOLD_PATTERN = re.compile(rf"{_NUMBER},{_NUMBER}(?:,\s*(.+))?")
_WALK_PATTERN = re.compile(rf"walk {_NUMBER},{_NUMBER}")
_USAGE = "give X,Y or X,Y,FLOOR or walk X,Y or a zone's name or free"
_MAX_LINE_BYTES = 4096
_POLL_S = 0.02

log = structlog.get_logger()


def execute_command(simulation: Simulation, command: str) -> None:
    """Apply `command` to the first tag of `simulation`. Raises InputError if it is invalid."""
    tag = simulation.tags[0]
    if match := _HOLD_PATTERN.fullmatch(command):
        simulation.hold(tag, float(match[1]), float(match[2]), match[3])
    elif match := _WALK_PATTERN.fullmatch(command):
        simulation.walk(tag, float(match[1]), float(match[2]))
    elif command == "free":
        simulation.release(tag)
    else:
        simulation.wander(tag, command)


async def process_commands(simulation: Simulation, descriptor: int) -> None:
    """Execute each line read from `descriptor`, until end of file."""
    pending, at_eof = b"", False
    while not at_eof:
        await asyncio.sleep(_POLL_S)
        # Poll, because the event loop cannot watch a regular file.
        if select([descriptor], [], [], 0)[0]:
            at_eof = not (data := os.read(descriptor, _MAX_LINE_BYTES))
            *lines, pending = (pending[:_MAX_LINE_BYTES] + (data or b"\n")).split(b"\n")
            for command in filter(None, (line.decode(errors="replace").strip() for line in lines)):
                try:
                    execute_command(simulation, command)
                    log.info("steered", order=command)
                except InputError as error:
                    log.warning("order ignored", cause=str(error), remedy=_USAGE)
