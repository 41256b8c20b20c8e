"""Real-time execution of a simulator on a pseudo-terminal."""

import asyncio
import os
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blepos.errors import InputError
from blepos.sim.rig import Simulator

_POLL_S = 0.004  # shorter than a report's transmission time on the real UART
_MAX_STEP_S = 0.2  # a simulator that falls behind must still yield to other tasks
_WRITE_TIMEOUT_S = 0.5
_MAX_BACKLOG_BYTES = 4 * 2**20


async def serve_simulator(
    simulator: Simulator, link: Path, epoch_unix_s: float | None = None
) -> None:
    """Serve `simulator` on a pseudo-terminal, with a symlink at `link`, until cancelled.

    `epoch_unix_s` is the simulation's time 0, and defaults to now.
    """
    start_s = time.monotonic() - (0.0 if epoch_unix_s is None else time.time() - epoch_unix_s)
    with _open_pty() as (descriptor, device), _create_symlink(link, device):
        backlog, last_write_s = bytearray(), 0.0
        while True:
            now_s = time.monotonic() - start_s
            backlog += simulator.advance(min(now_s, simulator.now_s + _MAX_STEP_S))
            with suppress(BlockingIOError):
                simulator.receive(os.read(descriptor, 4096))
            with suppress(BlockingIOError):
                while backlog:
                    del backlog[: os.write(descriptor, backlog)]
                    last_write_s = now_s
            # As on a real serial line, unread output is lost.
            if now_s - last_write_s > _WRITE_TIMEOUT_S or len(backlog) > _MAX_BACKLOG_BYTES:
                backlog.clear()
            await asyncio.sleep(_POLL_S)


@contextmanager
def _open_pty() -> Iterator[tuple[int, Path]]:
    # Keep the slave end open, so that hosts can connect and disconnect without a hang-up.
    master_fd, slave_fd = os.openpty()
    try:
        tty.setraw(slave_fd)
        os.set_blocking(master_fd, False)
        yield master_fd, Path(os.ttyname(slave_fd))
    finally:
        os.close(master_fd)
        os.close(slave_fd)


@contextmanager
def _create_symlink(link: Path, device: Path) -> Iterator[None]:
    if not link.parent.is_dir():
        raise InputError(f"{link}: there is no folder {link.parent}; make it first")
    if link.is_symlink() and (not link.exists() or _is_sibling_device(link.readlink(), device)):
        link.unlink()  # left by a simulator that was killed
    try:
        link.symlink_to(device)
    except FileExistsError:
        raise InputError(f"{link}: already exists; remove it, or choose another path") from None
    try:
        yield
    finally:
        if link.is_symlink() and link.readlink() == device:
            link.unlink()


def _is_sibling_device(path: Path, device: Path) -> bool:
    """Return whether `path` and `device` differ only in a trailing number, as pseudo-terminals
    do.
    """
    return str(path).rstrip("0123456789") == str(device).rstrip("0123456789")
