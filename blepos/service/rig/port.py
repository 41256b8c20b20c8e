"""A non-blocking serial port on the asyncio event loop."""

import asyncio
import errno
import grp
import os
import stat
import termios
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import serial

from blepos.errors import InputError
from firmware_protocol.messages import BAUD

_IN_USE_ERRNOS = errno.EAGAIN, errno.EBUSY
_REMEDIES = {
    errno.ENOENT: "no such port; plug the coordinator in, and look in /dev/serial/by-id",
    errno.EPERM: "not allowed by the service's unit; add a DeviceAllow= line for its driver",
    **dict.fromkeys(
        _IN_USE_ERRNOS, "in use; stop the other program that has it open (`fuser` names it)"
    ),
    **dict.fromkeys(
        (errno.EIO, errno.ENXIO, errno.ENODEV), "its device does not respond; plug it in again"
    ),
}


class PortError(InputError):
    """An input cannot be opened, or was disconnected."""


class PortInUseError(PortError):
    """Another process has locked the port."""

    pass


class Port:
    def __init__(self, path: str) -> None:
        self._path = path
        self._listener: tuple[Callable[[bytes], None], asyncio.Future[Exception]] | None = None
        self._open_serial()
        self.device = os.fstat(self._serial.fileno())

    def close(self) -> None:
        self._unregister_reader()
        if self._serial.is_open:
            # Otherwise close() blocks for up to 30 s on output that a stalled adapter never drains.
            with suppress(termios.error):
                self._serial.reset_output_buffer()
            self._serial.close()

    def reopen(self) -> None:
        """Close and reopen the port, which can reset a stalled adapter."""
        self.close()
        self._open_serial()
        if not os.path.samestat(self.device, os.fstat(self._serial.fileno())):
            raise PortError(f"{self._path}: leads to another device now; check its cable")

    async def read_forever(self, on_data: Callable[[bytes], None]) -> NoReturn:
        """Call `on_data` with each read. Raise PortError when the port is disconnected."""
        failure = asyncio.get_running_loop().create_future()
        self._listener = on_data, failure
        self._register_reader()
        try:
            raise await failure
        finally:
            self._listener = None
            self._unregister_reader()

    def write(self, data: bytes) -> None:
        # A failed write appears as a command timeout, and `read_forever` reports a disconnection.
        # pyserial's write() would busy-wait while the output buffer is full.
        with suppress(OSError):
            os.write(self._serial.fileno(), data)

    def _open_serial(self) -> None:
        try:
            self._serial = serial.Serial(self._path, BAUD, timeout=0, exclusive=True)
        except (OSError, termios.error) as error:
            cause = _REMEDIES.get(error.args[0], f"not a serial port ({error}); check the path")
            if error.args[0] == errno.EACCES:
                cause = f"no permission; {_get_permission_remedy(self._path)}"
            error_type = PortInUseError if error.args[0] in _IN_USE_ERRNOS else PortError
            raise error_type(f"{self._path}: {cause}") from None
        # An FTDI chip buffers input for 16 ms by default. Other ports do not support this setting.
        with suppress(ValueError, NotImplementedError):
            self._serial.set_low_latency_mode(True)
        self._register_reader()

    def _register_reader(self) -> None:
        if self._listener:
            descriptor = self._serial.fileno()
            asyncio.get_running_loop().add_reader(
                descriptor, self._handle_readable, descriptor, *self._listener
            )

    def _unregister_reader(self) -> None:
        if self._serial.is_open:
            asyncio.get_running_loop().remove_reader(self._serial.fileno())

    def _handle_readable(
        self, descriptor: int, on_data: Callable[[bytes], None], failure: asyncio.Future[Exception]
    ) -> None:
        """Read in the event loop's callback, since waking a task would cost more than the read."""
        if failure.done():
            return
        try:
            on_data(self._read_bytes(descriptor))
        except Exception as error:
            failure.set_result(error)

    def _read_bytes(self, descriptor: int) -> bytes:
        try:
            if data := os.read(descriptor, 1 << 16):
                return data
        except OSError:
            pass
        # This also happens if a program that ignores the lock has consumed the data.
        raise PortError(
            f"{self._path}: the port has gone; check its cable, and that nothing else reads it"
        )


def _get_permission_remedy(path: str) -> str:
    """Return advice on how to get access to the device at `path`.

    Most ports belong to group `dialout`, but Raspberry Pi OS assigns FTDI ports to `plugdev`.
    """
    try:
        device = Path(path).stat()
        group = grp.getgrgid(device.st_gid).gr_name
    except OSError, KeyError:
        return "`ls -lL` shows whose it is"
    if not device.st_mode & stat.S_IWGRP or device.st_gid == 0:
        return "only its owner may use it, so give it to the dialout group with a udev rule"
    return (
        f"add this user to the {group} group, and log in again; "
        "for the service, add that group to SupplementaryGroups= in its unit"
    )
