"""The systemd unit, example configuration and install script, in a temporary root directory."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from blepos.storage.config import read_config
from tests.service.conftest import MOSQUITTO_PATH, ServiceHarness

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SYSTEMD_DIRECTORY = REPOSITORY_ROOT / "systemd"
UNIT_PATH = "etc/systemd/system/blepos.service"

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")

# A stub for venv and pip, which are slow and need the network.
FAKE_PYTHON = """#!/bin/sh
[ "$1" != -c ] || { [ -z "$OLD_PYTHON" ] && echo "$0"; exit; }
[ "$1" != --version ] || exit "${VERSION_EXIT_CODE:-0}"
case "$2" in
venv)
    for directory; do :; done
    mkdir -p "$directory/bin" && cp "$0" "$directory/bin/python" &&
        echo "$0" > "$directory/interpreter" ;;
pip)
    [ -z "$PIP_FAILS" ] || exit 1
    echo "$@" >> "${0%/*}/pip.log" && cp "$0" "${0%/*}/blepos"
    case "$*" in *" uv") cp "$FAKE_UV" "${0%/*}/uv" ;; esac ;;
esac
"""
FAKE_UV = """#!/bin/sh
[ -z "$UV_FAILS" ] || exit 1
case "$2" in
install) install -D "$(command -v python3)" "$UV_PYTHON_INSTALL_DIR/bin/python3.15" ;;
find) echo "$UV_PYTHON_INSTALL_DIR/bin/python3.15" ;;
esac
"""
# The service starts only from the environment that has the file `legacy`, if START_FAILS is set.
FAKE_SYSTEMCTL = """#!/bin/sh
[ "$1" = restart ] || exit 0
if [ -e "$SCRATCH_ROOT/opt/blepos/legacy" ]; then version=old; else version=new; fi
echo "$version" >> "$0.log"
[ -z "$START_FAILS" ] || [ "$version" = old ]
"""


def run_command(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def root_directory(tmp_path):
    return tmp_path / "scratch root"


@pytest.fixture
def run_installer(tmp_path, root_directory):
    python = tmp_path / "python"
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)
    # A strict umask must not make the code unreadable to the service's user.
    script = ("sh", "-c", 'umask 077; exec "$@"', "sh", SYSTEMD_DIRECTORY / "install.sh")
    return lambda **environment: run_command(
        *script, "--root", root_directory, PYTHON=str(python), **environment
    )


def get_permissions(path):
    return path.stat().st_mode & 0o777


@needs_systemd
@pytest.mark.parametrize("key", ["WatchdogSec", "WatchdogSeconds"])
def test_systemd_verify_accepts_unit_and_rejects_misspelt_key(tmp_path, key):
    unit = tmp_path / "blepos.service"
    # `systemd-analyze verify` requires the executable to exist.
    text = (
        (SYSTEMD_DIRECTORY / unit.name).read_text().replace("/opt/blepos/bin/blepos", "/bin/true")
    )
    unit.write_text(text.replace("WatchdogSec", key))
    result = run_command("systemd-analyze", "verify", "--recursive-errors=no", "--man=no", unit)
    assert (result.returncode == 0) == (key == "WatchdogSec"), result.stderr


@needs_systemd
def test_unit_exposure_score_is_at_most_1_6():
    unit = SYSTEMD_DIRECTORY / "blepos.service"
    result = run_command("systemd-analyze", "security", "--offline=true", "--threshold=16", unit)
    assert result.returncode == 0, result.stdout + result.stderr


def test_unit_enables_watchdog_and_does_not_restart_on_exit_2():
    lines = set((SYSTEMD_DIRECTORY / "blepos.service").read_text().splitlines())
    assert lines >= {
        "Type=notify",
        "WatchdogSec=30",
        "Restart=on-failure",
        "RestartPreventExitStatus=2",
    }


@needs_systemd
def test_fresh_install_creates_files_with_expected_permissions(run_installer, root_directory):
    result = run_installer()
    assert result.returncode == 0, result.stderr
    unit = (root_directory / UNIT_PATH).read_text()
    for path in re.search("ExecStart=/(.+) run --config /(.+)", unit).groups():
        assert (root_directory / path).is_file()
    assert get_permissions(root_directory / re.search("LoadCredential=.+:/(.+)", unit)[1]) == 0o600
    assert (
        get_permissions(root_directory / "var/lib/private")
        == get_permissions(root_directory / "var/lib/blepos")
        == 0o700
    )
    assert get_permissions(root_directory / "var/lib/blepos/blepos.toml") == 0o600
    assert get_permissions(root_directory / "opt/blepos/bin") == 0o755
    assert (root_directory / "usr/local/bin/blepos").samefile(
        root_directory / "opt/blepos/bin/blepos"
    )
    assert (
        root_directory / "etc/systemd/system/multi-user.target.wants/blepos.service"
    ).is_symlink()


@needs_systemd
def test_reinstall_upgrades_and_preserves_user_files(run_installer, root_directory):
    assert run_installer().returncode == 0
    user_files = [
        root_directory / "var/lib/blepos" / name for name in ("blepos.toml", "site.model")
    ]
    user_files.append(root_directory / "etc/blepos/mqtt.password")
    for path in (*user_files, root_directory / UNIT_PATH):
        path.write_text("mine")
    assert run_installer().returncode == 0
    assert [path.read_text() for path in user_files] == ["mine"] * 3
    assert get_permissions(root_directory / "etc/blepos/mqtt.password") == 0o600
    assert (root_directory / UNIT_PATH).read_text() == (
        SYSTEMD_DIRECTORY / "blepos.service"
    ).read_text()
    calls = (root_directory / "opt/blepos/bin/pip.log").read_text().splitlines()
    # One call: the second run builds a new environment, and removes the first.
    assert [call.endswith(str(REPOSITORY_ROOT)) for call in calls] == [True]
    assert len([*root_directory.glob("opt/blepos-runtime/environment.*")]) == 1


@pytest.fixture
def upgrade(
    tmp_path: Path, root_directory: Path
) -> Callable[..., subprocess.CompletedProcess[str]]:
    """Return a function that runs install.sh, with no PYTHON, over a 0.2.0 installation."""
    for name in ("opt/blepos/legacy", "var/lib/private/blepos/history.db", UNIT_PATH):
        (root_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / name).write_text("old")
    (bin_directory := tmp_path / "bin").mkdir()
    scripts = {"bin/python3": FAKE_PYTHON, "uv": FAKE_UV, "systemctl": FAKE_SYSTEMCTL}
    for name, script in scripts.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    # PATH has only these commands, so that a real uv or python3.15 is never found.
    commands = "chmod cp dirname getconf install ln mkdir mktemp mv realpath rm stat systemctl"
    for name in commands.split():
        (bin_directory / name).symlink_to(shutil.which(name))
    return partial(
        run_command,
        SYSTEMD_DIRECTORY / "install.sh",
        "--root",
        root_directory,
        PATH=str(bin_directory),
        PYTHON="",
        FAKE_UV=str(tmp_path / "uv"),
        SYSTEMCTL=str(tmp_path / "systemctl"),
        SCRATCH_ROOT=str(root_directory),
    )


@needs_systemd
@pytest.mark.parametrize("source", ["system", "uv on PATH", "uv from PyPI"])
def test_upgrade_rebuilds_environment_with_python_3_15(upgrade, tmp_path, root_directory, source):
    if source == "uv on PATH":
        shutil.copy(tmp_path / "uv", tmp_path / "bin")
    result = upgrade(OLD_PYTHON="" if source == "system" else "yes")
    assert result.returncode == 0, result.stderr
    runtime = root_directory / "opt/blepos-runtime"
    expected = tmp_path / "bin/python3" if source == "system" else runtime / "python/bin/python3.15"
    assert (root_directory / "opt/blepos/interpreter").read_text().strip() == str(expected)
    assert (runtime / "uv").exists() == (source == "uv from PyPI")
    assert not [*root_directory.rglob("legacy")]
    assert (root_directory / "var/lib/blepos/history.db").read_text() == "old"
    assert (tmp_path / "systemctl.log").read_text().split() == ["new"]


@needs_systemd
@pytest.mark.parametrize(
    ("variables", "message", "expected_restarts"),
    [
        ({"OLD_PYTHON": "yes", "UV_FAILS": "yes"}, "uv could not provide", []),
        ({"PYTHON": "false"}, "is not Python 3.15", []),
        ({"PIP_FAILS": "yes"}, "pip failed", []),
        ({"VERSION_EXIT_CODE": "1"}, "does not run", []),
        ({"START_FAILS": "yes"}, "previous one is restored", ["new", "old"]),
    ],
)
def test_failed_upgrade_keeps_previous_installation(
    upgrade, tmp_path, root_directory, variables, message, expected_restarts
):
    (restart_log := tmp_path / "systemctl.log").touch()
    result = upgrade(**variables)
    assert result.returncode == 1
    assert message in result.stderr
    for name in ("opt/blepos/legacy", "var/lib/private/blepos/history.db", UNIT_PATH):
        assert (root_directory / name).read_text() == "old"
    assert not [*root_directory.glob("opt/blepos-runtime/environment.*")]
    assert restart_log.read_text().split() == expected_restarts


@needs_systemd
def test_pip_failure_exits_1_without_enabling_unit(run_installer, root_directory):
    result = run_installer(PIP_FAILS="yes")
    assert result.returncode == 1
    assert "pip failed" in result.stderr
    assert not (root_directory / "etc").exists()


@pytest.mark.parametrize("arguments", [["--root"], ["--root", ""], ["--rot", "x"]])
def test_invalid_installer_arguments_exit_2(arguments):
    # PYTHON=false prevents installation into the real root even if argument validation is broken.
    assert run_command(SYSTEMD_DIRECTORY / "install.sh", *arguments, PYTHON="false").returncode == 2


def test_example_config_loads_without_model_and_uses_unit_credential():
    config = read_config(SYSTEMD_DIRECTORY / "blepos.toml")
    assert config.serial
    assert config.web.listen.startswith("127.0.0.1:")
    assert config.load_site_and_model()[1] is None
    name = re.search("LoadCredential=(.+):", (SYSTEMD_DIRECTORY / "blepos.service").read_text())[1]
    assert config.mqtt.password_file == f"/run/credentials/blepos.service/{name}"


def test_example_config_loads_with_all_keys_uncommented(tmp_path):
    path = tmp_path / "blepos.toml"
    path.write_text(re.sub(r"(?m)^#(?=\S)", "", (SYSTEMD_DIRECTORY / path.name).read_text()))
    config = read_config(path)
    assert config.model == str(tmp_path / "site.model")
    assert config.record == str(tmp_path / "captures")
    assert config.tags


def test_exec_reload_sends_sighup():
    command = re.search("ExecReload=(.+)", (SYSTEMD_DIRECTORY / "blepos.service").read_text())[1]
    with subprocess.Popen(["sleep", "60"]) as service:
        run_command(*shlex.split(command.replace("$$", "$")), MAINPID=str(service.pid))
        assert service.wait() == -signal.SIGHUP


@pytest.mark.skipif(not MOSQUITTO_PATH, reason="needs mosquitto")
def test_acl_restricts_each_user_to_its_topics(tmp_path):
    # An unknown directive would stop the broker. The users are tested without passwords.
    lines = (SYSTEMD_DIRECTORY / "mosquitto.conf").read_text().splitlines()
    other_lines = [line for line in lines if not re.match("listener|allow_|password_|acl_", line)]
    (acl := tmp_path / "acl").write_text((SYSTEMD_DIRECTORY / "mosquitto.acl").read_text())
    expected_recipients = {
        ("receiver", "espresense/devices/a/b"): {"blepos", "homeassistant", "receiver"},
        ("receiver", "home/a/BTtoMQTT/b"): {"blepos", "homeassistant", "receiver"},
        ("receiver", "blepos/reading"): {"blepos", "homeassistant", "viewer"},
        ("receiver", "blepos/position/forged"): set(),
        ("viewer", "blepos/position/forged"): set(),
        ("homeassistant", "homeassistant/status"): {"blepos", "homeassistant", "receiver"},
        ("blepos", "homeassistant/device/a/config"): {"blepos", "homeassistant"},
        ("blepos", "blepos/position/keys"): {"blepos", "homeassistant", "viewer"},
    }
    harness, clients, recipients = (
        ServiceHarness(tmp_path),
        {},
        {publication: set() for publication in expected_recipients},
    )

    def record_recipient(_client, username, message):
        recipients[message.payload.decode(), message.topic].add(username)

    try:
        harness.start_broker("\n".join([*other_lines, f"acl_file {acl}\n"]))
        for username in ("blepos", "receiver", "homeassistant", "viewer"):
            clients[username] = client = Client(CallbackAPIVersion.VERSION2, userdata=username)
            client.username_pw_set(username)
            client.on_message = record_recipient
            client.connect("127.0.0.1", harness.port)
            client.subscribe("#")
            client.loop_start()
            client.publish("nowhere", qos=1).wait_for_publish(30)  # confirms the subscription
        for username, topic in expected_recipients:
            clients[username].publish(topic, username, qos=1).wait_for_publish(30)
        for client in clients.values():
            client.publish("nowhere", qos=1).wait_for_publish(30)  # flushes earlier messages
    finally:
        for client in clients.values():
            client.disconnect()
        harness.close()
    assert recipients == expected_recipients
