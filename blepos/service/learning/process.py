"""Runs training and the choice of a question in a subprocess, at the lowest priority."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from blepos.errors import InputError
from blepos.storage.advice import Advice, AdviceRequest
from blepos.storage.training_result import TrainingMessage, TrainingResult

_COMMAND = "nice", "-n", "19", sys.executable, "-P", "-m"
_MAX_LINE_BYTES = 1_000_000
_MAX_ERROR_LENGTH = 2000


async def run_training_process(
    arguments: Iterable[object], directory: Path, on_progress: Callable[[TrainingMessage], None]
) -> TrainingResult:
    """Return the result of `blepos train` with `arguments`, calling `on_progress` until then."""

    def handle_line(line: bytes) -> TrainingResult | None:
        if not (message := msgspec.json.decode(line, type=TrainingMessage)).result:
            on_progress(message)
        return message.result

    return await _run_module(["blepos", "train", "--json", *arguments], directory, handle_line)


async def run_advice_process(request: AdviceRequest, directory: Path) -> Advice:
    """Return the advice for `request`."""
    (path := directory / "request.json").write_bytes(msgspec.json.encode(request))
    decode = msgspec.json.Decoder(Advice).decode
    return await _run_module(["blepos.training.advice", path], directory, decode)


async def _run_module[T](
    arguments: list[object], directory: Path, handle_line: Callable[[bytes], T | None]
) -> T:
    """Run `python -m` with `arguments`, and return the first result of `handle_line` on its output.

    Its temporary files go to `directory`. Raises InputError with the cause on failure. Cancellation
    terminates the subprocess.
    """
    with TemporaryFile(dir=directory) as stderr_file:
        process = await asyncio.create_subprocess_exec(
            *_COMMAND,
            *map(str, arguments),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=stderr_file,
            limit=_MAX_LINE_BYTES,
            process_group=0,
            env=os.environ | {"TMPDIR": str(directory)},
        )
        assert process.stdout
        result = None
        try:
            while not result and (line := await process.stdout.readline()):
                result = handle_line(line)
            exit_code = await process.wait()
        finally:
            with suppress(ProcessLookupError):  # includes its workers, which clean up on SIGTERM
                os.killpg(process.pid, signal.SIGTERM)
            await process.communicate()
        if result and not exit_code:
            return result
        stderr_file.seek(0)
        raise InputError(_describe_failure(exit_code, stderr_file.read().decode(errors="replace")))


def _describe_failure(exit_code: int, stderr_text: str) -> str:
    if exit_code == -signal.SIGKILL or "MemoryError" in stderr_text or "SIGKILL" in stderr_text:
        return (
            "training was killed, most likely because it ran out of memory; train on a larger "
            "machine"
        )
    last_message = stderr_text.strip().rpartition("blepos: " if exit_code == 2 else "\n")[2]
    return last_message[:_MAX_ERROR_LENGTH] or f"training failed, with the status {exit_code}"
