import gc
import signal

import pytest

from blepos.cli import main
from tests.service.conftest import harness  # noqa: F401


@pytest.fixture
def run_cli(capfd):
    """A function that runs the CLI in this process, for speed, and asserts its exit `code`."""

    def run_command(*arguments, code=0):
        assert main([*map(str, arguments)]) == code, capfd.readouterr().err
        return capfd.readouterr()

    threshold, handler = gc.get_threshold(), signal.getsignal(signal.SIGTERM)
    yield run_command
    gc.set_threshold(*threshold)
    signal.signal(signal.SIGTERM, handler)
