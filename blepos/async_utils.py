"""Asyncio helpers that run a command until it completes or is cancelled."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress


def run_until_stopped(
    coroutine: Coroutine[None, None, None], timeout_s: float | None = None
) -> None:
    """Run `coroutine` in a new event loop until it returns or is cancelled.

    SIGTERM, SIGINT and the expiry of `timeout_s` all cancel it, so that it can clean up.
    """

    async def run_with_cancellation() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(coroutine)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, task.cancel)
        if timeout_s is not None:
            loop.call_later(timeout_s, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run_with_cancellation())
    except ExceptionGroup as group:  # the first exception is the root cause of the others
        first_error: Exception = group
        while isinstance(first_error, ExceptionGroup):
            first_error = first_error.exceptions[0]
        raise first_error from None


async def wait_for_first[T](*coroutines: Coroutine[None, None, T]) -> T:
    """Return the result of the first of `coroutines` to complete, and cancel the others.

    Its exception is raised unwrapped, whereas a TaskGroup would raise an ExceptionGroup.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
