"""mosquitto, `blepos run` and a real Home Assistant. `.ci/home-assistant` runs these checks."""

import json
import os
import re
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path
from select import select

import pytest

from tests.service.conftest import ServiceHarness
from tests.support import ROOT, wait_until

TEST_DIRECTORY = Path(__file__).parent
TIMEOUT_S = 120  # reached only if a check hangs
PROXIES = {
    "Kitchen proxy": ("AA:00:00:00:00:01", "Kitchen"),
    "Sofa": ("AA:00:00:00:00:02", "Living Room"),
    "Bedside": ("AA:00:00:00:00:03", "Bedroom"),
}
KEYS_TAG_NAME, KEYS_ADDRESS = "Zoë's keys", "C0:DE:00:00:00:01"
CAT_ADDRESS = "C0:DE:00:00:00:02"
TAGS = {KEYS_TAG_NAME: f'id = "{KEYS_ADDRESS}"', "猫": f'id = "{CAT_ADDRESS}"'}
FLAGS_ONLY_ADVERTISEMENT = "020106"  # in hex
# Excludes Home Assistant's warnings about a killed broker, high load and its own race conditions.
INTEGRATION_ERROR_PATTERN = re.compile(
    r"custom_components[./]blepos|^ERROR .*blepos[_/]"
    r"|^\w+ homeassistant\.\S*(automation|template|sensor|device_tracker|mqtt\.(models|entity))"
)


class HomeAssistantClient:
    """Runs assistant.py, and forwards method calls to its `HomeAssistantDriver`."""

    def __init__(self, directory, *ports):
        self._log_path = directory / "log"
        # Isolated mode (-I) prevents PYTHONPATH from exposing the checkout's custom_components.
        command = [
            os.environ["HOME_ASSISTANT_PYTHON"],
            "-I",
            TEST_DIRECTORY / "assistant.py",
            directory,
            *map(str, ports),
        ]
        with self._log_path.open("a") as log:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)

    def __getattr__(self, method):
        return partial(self._call_method, method)

    def _call_method(self, method, *arguments, **options):
        print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
        is_ready = select([self.process.stdout], [], [], 3 * TIMEOUT_S)[0]
        reply = is_ready and self.process.stdout.readline()
        assert reply, self._log_path.read_text()
        return json.loads(reply)


class HomeAssistantHarness(ServiceHarness):
    """A broker, the service and Home Assistant.

    `advertisers` maps each advertising address to its nearest proxy and its advertisement.
    """

    def __init__(self, directory, http_port=None):
        super().__init__(directory)
        self.http_port = http_port
        self.advertisers, self.blepos_directory, self.ha_directory = (
            {},
            directory / "blepos",
            directory / "assistant",
        )
        self.blepos_directory.mkdir()
        shutil.copytree(ROOT / "custom_components", self.ha_directory / "custom_components")
        shutil.copytree(
            TEST_DIRECTORY / "stub_proxy", self.ha_directory / "custom_components/stub_proxy"
        )
        shutil.copytree(ROOT / "blueprints", self.ha_directory / "blueprints")
        (self.ha_directory / "configuration.yaml").touch()
        self.broker = self.start_broker()
        self.start_assistant()

    def start_assistant(self):
        self.assistant = HomeAssistantClient(
            self.ha_directory, *filter(None, (self.port, self.http_port))
        )
        self._processes.append(self.assistant.process)

    def restart_assistant(self):
        self.assistant.process.communicate()
        self.start_assistant()

    def set_up_integrations(self, proxies=PROXIES):
        """Set up a stub for each of `proxies`, then the blepos integration."""
        for name, (address, area) in proxies.items():
            self.assistant.run_config_flow(
                "stub_proxy", {"name": name, "address": address, "area": area}
            )
        assert self.assistant.run_config_flow("blepos", {"prefix": "blepos"}) == "create_entry"

    def write_config(self, tags, *extra_lines):
        lines = [*extra_lines, f'mqtt.url = "{self.url}"', "home_assistant = {}"]
        lines += ["home_assistant_scanners = {}", "[tags]"]
        lines += [f'"{name}" = {{{keys}}}' for name, keys in tags.items()]
        (self.blepos_directory / "blepos.toml").write_text("\n".join(lines) + "\n")

    def start_daemon(self, *options):
        self.daemon = self.start_blepos(
            "run", "--config", self.blepos_directory / "blepos.toml", *options
        )

    def set_nearest_proxy(self, address, proxy, data=FLAGS_ONLY_ADVERTISEMENT):
        self.advertisers[address] = proxy, data

    def send_advertisements(self):
        self.assistant.inject_packets(
            [
                (proxy, address, -55 if proxy == nearest else -88, data)
                for address, (nearest, data) in self.advertisers.items()
                for proxy in PROXIES
            ]
        )

    def advertise_until(self, condition):
        """Wait until `condition` returns a true value, while every tag keeps advertising."""
        return wait_until(lambda: self.send_advertisements() or condition(), TIMEOUT_S)

    def wait_for_states(self, device, **states):
        """Wait until the entities of `device` have `states`; None means that one does not exist."""
        actual_states = {}

        def states_match():
            all_states = self.assistant.get_states()
            actual_states.update({key: all_states.get(f"{device}.{key}") for key in states})
            return actual_states == states

        try:
            self.advertise_until(states_match)
        except AssertionError:
            pytest.fail(
                f"{device} shows {actual_states}, not "
                f"{states}\n{self.read_log()}{self.read_assistant_log()}"
            )

    def advertise_for(self, duration_s):
        """Keep advertising for `duration_s`, in which something must not happen."""
        deadline = time.monotonic() + duration_s
        self.advertise_until(lambda: time.monotonic() > deadline)

    def read_assistant_log(self):
        return (self.ha_directory / "log").read_text()


@pytest.fixture
def http_port():
    """The port of Home Assistant's frontend. A module that needs one overrides this fixture."""
    return


@pytest.fixture
def home(tmp_path, http_port):
    home = HomeAssistantHarness(tmp_path, http_port)
    yield home
    lines = home.read_assistant_log().splitlines()
    home.close()
    assert "Traceback" not in home.read_log()
    assert [line for line in lines if INTEGRATION_ERROR_PATTERN.search(line)] == []
