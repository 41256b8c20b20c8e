"""The container's entry point, with a stub Supervisor and a stub ingress on loopback."""

import asyncio
import json
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import tomllib
from argparse import Namespace
from contextlib import closing, suppress

import aiohttp
import pytest
import yaml
from aiohttp import web

from blepos.cli import container
from blepos.errors import InputError
from blepos.service.home_assistant import hot_backup
from blepos.service.home_assistant.supervisor import Supervisor
from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.storage.config import MqttConfig
from blepos.storage.history.writer import HistoryWriter
from blepos.storage.saved_state import STATE_NAME_PATTERN
from blepos.web.access import IngressWebSettings
from tests.support import DEMO_MODEL, ROOT, run_blepos, wait_until
from tests.web.harness import make_image

PEER, PREFIX, TOKEN, PASSWORD = "127.0.0.2", "/api/hassio_ingress/abc/", "a token", "p@ss/w#rd"
MAX_BUFFERED_BODY_BYTES = 16 * 2**20
REQUEST_TOPIC = "blepos/scanners/wanted"
ADD_ON = yaml.safe_load((ROOT / "config.yaml").read_text())
UPLOAD_SCRIPT = """async ([url, imageBytes, paddedSize]) => {
    const body = new Uint8Array(paddedSize), statuses = {};
    body.set(imageBytes);
    for (const method of ["POST", "PUT"])
        statuses[method] = (await fetch(url, { method, body })).status;
    return statuses;
}"""
ADD_ON_SCRIPT = """
import sys
from argparse import Namespace
from pathlib import Path
from blepos.cli.container import Supervisor, configure_logging, start_service
folder, data, web, host, peer, token = sys.argv[1:]
options = Namespace(folder=Path(folder), web=web, mqtt=None)
configure_logging()
start_service(options, Supervisor(token, host, peer, Path(data)))
"""


class StubSupervisor:
    """Serves the Supervisor's services API, its ingress, and a page that frames the add-on."""

    def __init__(self, broker_port, web_port):
        self.broker_port, self._web_port, self.non_ingress_paths = broker_port, web_port, []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_server(), self._loop).result()

    def close(self):
        for coroutine in (self._runner.cleanup(), self._session.close()):
            asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _start_server(self):
        app = web.Application(client_max_size=MAX_BUFFERED_BODY_BYTES)
        app.router.add_get("/services/mqtt", self._serve_mqtt_service)
        app.router.add_route("*", PREFIX + "{path:.*}", self._proxy_ingress)
        app.router.add_route("*", "/{path:.*}", self._serve_parent_page)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=(PEER, 0)))
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]

    async def _serve_mqtt_service(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return web.Response(status=403)
        if not self.broker_port:
            return web.json_response(
                {"result": "error", "message": "Service not enabled"}, status=400
            )
        login = {"username": "addons", "password": PASSWORD, "ssl": False, "protocol": "3.1.1"}
        data = {"host": "127.0.0.1", "port": self.broker_port, **login}
        return web.json_response({"result": "ok", "data": data})

    async def _serve_parent_page(self, request):
        self.non_ingress_paths.append(request.path)
        frame = f'<iframe src="{PREFIX}" style="width:95vw;height:95vh"></iframe>'
        return web.Response(text=frame, content_type="text/html")

    async def _proxy_ingress(self, request):
        url = f"http://127.0.0.1:{self._web_port}/{request.path_qs.removeprefix(PREFIX)}"
        # Simulate a reverse proxy, whose Host header differs from the browser's Origin.
        headers = {**request.headers, "Host": "homeassistant.example:8123"}
        for name in ("Content-Length", "Transfer-Encoding"):
            headers.pop(name, None)
        # Only a POST is streamed, with no Content-Length. `read` refuses an oversized body.
        body = request.content if request.method == "POST" else await request.read()
        upstream_request = self._session.request(
            request.method, url, headers=headers, data=body, allow_redirects=False
        )
        async with upstream_request as upstream_response:
            response = web.StreamResponse(
                status=upstream_response.status, headers=upstream_response.headers
            )
            await response.prepare(request)
            with suppress(aiohttp.ClientError, ConnectionError):
                async for chunk in upstream_response.content.iter_any():
                    await response.write(chunk)
        return response


@pytest.fixture
def stub_supervisor(web_harness):
    (web_harness.directory / "options.json").write_text("{}")
    stand_in = StubSupervisor(reserve_port(), web_harness.web_port)
    yield stand_in
    stand_in.close()


@pytest.mark.long
def test_add_on_discovers_broker_and_serves_ingress_without_token(
    web_harness, stub_supervisor, phone
):
    (users := web_harness.directory / "users").touch(0o600)
    broker = web_harness.start_broker(
        f"listener {stub_supervisor.broker_port} 127.0.0.1\npassword_file {users}\n"
    )
    subprocess.run(["mosquitto_passwd", "-b", users, "addons", PASSWORD], check=True)
    broker.send_signal(signal.SIGHUP)
    script_arguments = (
        web_harness.working_directory,
        web_harness.directory,
        f"127.0.0.1:{web_harness.web_port}",
    )
    web_harness.start_process(
        sys.executable,
        "-c",
        ADD_ON_SCRIPT,
        *script_arguments,
        f"127.0.0.1:{stub_supervisor.port}",
        PEER,
        TOKEN,
    )
    wait_until(
        lambda: web_harness.get_payloads(REQUEST_TOPIC) and "serving the" in web_harness.read_log()
    )

    spoofed_headers = {
        "X-Forwarded-For": PEER,
        "X-Ingress-Path": PREFIX,
        "X-Hass-Source": "core.ingress",
    }
    assert web_harness.get_http_status("GET", "/api/stream", **spoofed_headers) == 401
    phone.goto(f"http://127.0.0.1:{stub_supervisor.port}/")
    frame = phone.frame_locator("iframe")
    frame.get_by_role("button", name="Set up").first.tap()
    frame.get_by_role("button", name="Tags").first.tap()
    wait_until(lambda: '"others":true' in web_harness.get_payloads(REQUEST_TOPIC)[-1])

    def is_offered():
        device = {"address": "C0:DE:00:00:00:01", "levels": [["AA:00:00:00:00:01", -50]]}
        web_harness.publish("blepos/scanners/device", json.dumps(device))
        return frame.get_by_text(re.compile("c0:?de", re.I)).count()

    wait_until(is_offered)
    frame.get_by_text(re.compile("c0:?de", re.I)).first.tap()
    frame.get_by_role("dialog").locator("[name=name]").fill("keys")
    frame.get_by_role("dialog").locator(".primary").tap()
    wait_until(lambda: "c0de00000001" in web_harness.get_payloads(REQUEST_TOPIC)[-1])
    upload_statuses = phone.evaluate(
        UPLOAD_SCRIPT, [f"{PREFIX}api/plan", [*make_image()], MAX_BUFFERED_BODY_BYTES + 1]
    )
    assert upload_statuses == {"POST": 200, "PUT": 413}
    assert set(stub_supervisor.non_ingress_paths) <= {"/", "/favicon.ico"}
    saved_bytes = b"".join(
        path.read_bytes() for path in web_harness.working_directory.rglob("*") if path.is_file()
    )
    assert b"[tags.keys]" in saved_bytes
    assert PASSWORD.encode() not in saved_bytes + web_harness.read_log().encode()


def test_configuration_overrides_supervisor_except_serial_port(web_harness, stub_supervisor):
    def load_config_text(text, token=TOKEN):
        (web_harness.working_directory / "blepos.toml").write_text(text)
        supervisor = token and Supervisor(
            token, f"127.0.0.1:{stub_supervisor.port}", PEER, web_harness.directory
        )
        options = Namespace(
            folder=web_harness.working_directory, web=container.DEFAULT_LISTEN_ADDRESS, mqtt=None
        )
        return container.load_config(options, supervisor)

    mqtt_settings = load_config_text('mqtt.prefix = "ours"').mqtt
    assert (mqtt_settings.url, mqtt_settings.prefix) == (
        f"mqtt://127.0.0.1:{stub_supervisor.broker_port}",
        "ours",
    )
    assert load_config_text('mqtt.url = "mqtt://other"').mqtt == MqttConfig("mqtt://other")
    assert not isinstance(load_config_text("", token=None).web, IngressWebSettings)
    with pytest.raises(InputError, match="status 403"):
        load_config_text("", token="another")
    stub_supervisor.broker_port = None
    assert load_config_text("").mqtt == MqttConfig()
    (web_harness.directory / "options.json").write_text('{"serial_port": "/dev/serial/by-id/rig"}')
    (serial,) = load_config_text('[[serial]]\nport = "old"\nmode = "self"').serial
    assert (serial.port, serial.mode) == ("/dev/serial/by-id/rig", "self")


def start_container(web_harness, directory):
    """Start the container's service on `directory`, and return its process once it serves."""
    start_count = web_harness.read_log().count("serving the page")
    address = f"127.0.0.1:{web_harness.web_port}"
    process = web_harness.start_blepos(
        "container", "--folder", directory, "--web", address, "--mqtt", web_harness.url
    )
    wait_until(lambda: web_harness.read_log().count("serving the page") > start_count)
    return process


def run_backup_hook(name, directory):
    """Run the add-on's hook `name` on `directory`, as the Supervisor does."""
    _, *arguments = shlex.split(ADD_ON[name])
    result = run_blepos(*arguments, "--folder", directory)
    assert result.returncode == 0, result.stderr


@pytest.mark.long
def test_hot_backup_restores_history_that_was_copied_during_a_write(web_harness):
    def read_tag_names(path):
        with closing(sqlite3.connect(path)) as database:
            return [name for (name,) in database.execute("SELECT name FROM tags")]

    source, restored = web_harness.working_directory, web_harness.directory / "restored"
    (source / "blepos.toml").write_text(
        f'model = "{DEMO_MODEL}"\nreadings = {{}}\nhistory.file = "visits.db"\n'
        'tags.keys.id = "c0de00000001"'
    )
    web_harness.start_broker()
    service = start_container(web_harness, source)
    web_harness.publish_until_positioned("c0de00000001")
    wait_until(lambda: read_tag_names(source / "visits.db"))
    assert ADD_ON["backup"] == "hot"
    run_backup_hook("backup_pre", source)
    shutil.copytree(source, restored, ignore=shutil.ignore_patterns(*ADD_ON["backup_exclude"]))
    with (restored / "visits.db").open("r+b") as torn_copy:
        torn_copy.truncate(5000)
    run_backup_hook("backup_post", source)
    assert not (source / hot_backup.SNAPSHOT_NAME).exists()
    web_harness.publish_until_positioned("c0de00000001")
    assert web_harness.get_payloads("blepos/status") == ["online"]

    service.terminate()
    service.wait()
    start_container(web_harness, restored)
    assert read_tag_names(restored / "visits.db") == ["keys"]
    assert not (restored / hot_backup.SNAPSHOT_NAME).exists()


def test_snapshot_of_interrupted_backup_does_not_replace_history(tmp_path):
    HistoryWriter(path := tmp_path / "history.db").close()
    hot_backup.begin_backup(tmp_path, path)
    inode = path.stat().st_ino
    hot_backup.install_restored_snapshot(tmp_path, path)
    assert path.stat().st_ino == inode
    assert list(tmp_path.glob(".*")) == []


@pytest.mark.parametrize("config", ["history = {}", "not toml"])
@pytest.mark.parametrize("history", [None, b"", b"not a database" * 100])
def test_invalid_files_do_not_prevent_backup(tmp_path, config, history):
    (tmp_path / "blepos.toml").write_text(config)
    if history is not None:
        (tmp_path / "history.db").write_bytes(history)
    hot_backup.begin_backup(tmp_path, container._find_history_path(tmp_path))
    assert list(tmp_path.glob(".*")) == []


def test_manifests_match_package_version_and_port():
    integration = json.loads((ROOT / "custom_components/blepos/manifest.json").read_text())
    package = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert ADD_ON["version"] == integration["version"] == package["version"]
    assert container.DEFAULT_LISTEN_ADDRESS.endswith(f":{ADD_ON['ingress_port']}")
    assert {hot_backup.MARKER_NAME, STATE_NAME_PATTERN} <= set(ADD_ON["backup_exclude"])
    assert ADD_ON["schema"].keys() == {"serial_port"}
