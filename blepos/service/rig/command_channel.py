"""Sends commands to the coordinator one at a time, within its broadcast rate limit."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

from blepos.receivers.rig.diagnostics import NO_NETWORK_MESSAGE
from firmware_protocol import READY, Command, Prompt
from firmware_protocol.commands import ASK_NETWORK, BROADCAST, BROADCAST_WINDOW_S, MAX_BROADCASTS

_RESPONSE_TIMEOUT_S = 1.0
_BROADCAST_GAP_S = 0.2  # prevents reordering of broadcasts
_MAX_ATTEMPTS = 3  # a program killed mid-command leaves the coordinator awaiting a payload
_MAX_BUSY_ATTEMPTS, _BUSY_DELAY_S = 12, 1.0  # longer in total than the rate-limit window


class CommandError(Exception):
    """A command failed. The message gives the cause and the remedy."""


class _BadResponseError(CommandError):
    """The response was missing or unexpected, so a retry may succeed."""

    pass


class _RateLimitError(CommandError):
    pass


_ERRORS = {
    "ERROR:93": (CommandError, NO_NETWORK_MESSAGE),
    "ERROR:A1": (
        _RateLimitError,
        "the coordinator refuses more broadcasts; stop whatever else sends them",
    ),
}


class CommandChannel:
    """Serialises and retries commands. `is_responsive` is whether the latest one succeeded."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.is_responsive: bool | None = None
        self._write = write
        self._lock = asyncio.Lock()
        self._pending_response: tuple[str, asyncio.Future[str]] | None = None
        self._broadcast_times_s = deque([-math.inf] * MAX_BROADCASTS, maxlen=MAX_BROADCASTS)

    def handle_prompt(self, prompt: Prompt) -> None:
        """Complete the pending command if `prompt` is its response, and otherwise ignore it."""
        if self._pending_response:
            expected_prefix, response = self._pending_response
            if not response.done() and prompt.text.startswith((expected_prefix, "ERROR")):
                response.set_result(prompt.text)

    async def broadcast_command(self, command: Command) -> None:
        """Broadcast `command`. Anchors do not acknowledge, so success means only "sent"."""

        async def send_once() -> None:
            due_s = (
                max(self._broadcast_times_s[0] + BROADCAST_WINDOW_S, self._broadcast_times_s[-1])
                + _BROADCAST_GAP_S
            )
            await asyncio.sleep(max(due_s - time.monotonic(), 0))
            await self._send_and_await_response(BROADCAST.encode(), READY.text)
            await self._send_and_await_response(command.encode(), "OK")
            self._broadcast_times_s.append(time.monotonic())

        await self._run_with_retries(send_once)

    async def has_network(self) -> bool:
        return (
            await self._run_with_retries(
                lambda: self._send_and_await_response(ASK_NETWORK.encode(), "+N=")
            )
            != "+N=NoPAN"
        )

    async def _run_with_retries[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        attempts_left, busy_attempts_left = _MAX_ATTEMPTS, _MAX_BUSY_ATTEMPTS
        async with self._lock:
            while True:
                try:
                    result = await attempt()
                except CommandError as error:
                    if isinstance(error, _RateLimitError) and (
                        busy_attempts_left := busy_attempts_left - 1
                    ):
                        await asyncio.sleep(_BUSY_DELAY_S)  # a previous program exhausted the limit
                    elif not (
                        isinstance(error, _BadResponseError)
                        and (attempts_left := attempts_left - 1)
                    ):
                        self.is_responsive = False
                        raise
                else:
                    self.is_responsive = True
                    return result

    async def _send_and_await_response(self, data: bytes, expected_prefix: str) -> str:
        """Write `data` and return the response, which must start with `expected_prefix`."""
        response: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._pending_response = expected_prefix, response
        self._write(data)
        try:
            async with asyncio.timeout(_RESPONSE_TIMEOUT_S):
                text = await response
        except TimeoutError:
            raise _BadResponseError(
                "the coordinator does not answer; check its cable and baud rate"
            ) from None
        if not text.startswith(expected_prefix):
            default_cause = f"the coordinator answers {text}; check that it is an ETRX357"
            error_type, cause = _ERRORS.get(text, (_BadResponseError, default_cause))
            raise error_type(cause)
        return text
