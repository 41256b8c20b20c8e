"""The sd_notify protocol: readiness and watchdog notifications to systemd."""

import asyncio
import os
import socket
from contextlib import suppress


def send_notification(state: str) -> None:
    """Send `state` to `NOTIFY_SOCKET`, if that is set. Socket errors are ignored."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
            notify_socket.setblocking(False)
            notify_socket.sendto(
                state.encode(), "\0" + address[1:] if address[0] == "@" else address
            )


async def run_watchdog() -> None:
    """Send a keep-alive every half `WATCHDOG_USEC`. Return immediately if that is unset."""
    period_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 / 2
    while period_s:
        send_notification("WATCHDOG=1")
        await asyncio.sleep(period_s)
