"""The web UI's listen address, token and trusted peers."""

import json
import socket
import subprocess

import pytest

from blepos.errors import InputError
from blepos.storage.config import WebConfig
from blepos.web.access import AccessControl, IngressWebSettings, Permission
from tests.support import COMMAND, wait_until


def test_every_address_needs_token_and_only_loopback_has_public_metrics(tmp_path):
    def make_access_control(address):
        return AccessControl(WebConfig(f"[{address}]:8080"), tmp_path)

    addresses = "127.0.0.1", "::1", "localhost", "0.0.0.0", "::", "192.0.2.7", "pi.local"
    controls = [*map(make_access_control, addresses)]
    assert {control.get_permission("") for control in controls} == {Permission.PUBLIC}
    assert [control.has_public_metrics for control in controls] == [True] * 3 + [False] * 4
    hosts = "localhost:8080", "[::1]:8080", "192.0.2.7:8080", "other.example", "a@localhost", ""
    assert [*map(controls[0].is_allowed_host, hosts)] == [True] * 3 + [False] * 3
    (tmp_path / "web.token").write_text("")
    with pytest.raises(InputError, match="16 to 512"):
        make_access_control("0.0.0.0")


@pytest.mark.parametrize("listen", ["localhost", "127.0.0.1:99999"])
def test_invalid_listen_address_is_rejected_immediately(tmp_path, listen):
    with pytest.raises(InputError, match=listen):
        AccessControl(WebConfig(listen), tmp_path)


def test_only_add_on_trusts_ingress_peer_and_no_other_peer(tmp_path):
    peers = "172.30.32.2", "172.30.32.1", "172.30.33.2", "127.0.0.1", None
    add_on = AccessControl(IngressWebSettings("0.0.0.0:8099", ingress_peer=peers[0]), tmp_path)
    plain = AccessControl(WebConfig("0.0.0.0:8099"), tmp_path)
    assert [*map(add_on.is_ingress, peers)] == [True] + [False] * 4
    assert not any(map(plain.is_ingress, peers))
    assert add_on.get_permission("") is Permission.PUBLIC


def test_service_runs_while_web_port_is_in_use(web_harness):
    web_harness.start_broker()
    with socket.create_server(("127.0.0.1", 0)) as blocking_socket:
        web_harness.web_port = blocking_socket.getsockname()[1]
        address = f"127.0.0.1:{web_harness.web_port}"
        web_harness.start_blepos(
            "run",
            "--readings",
            "--mqtt",
            web_harness.url,
            "--web",
            address,
            cwd=web_harness.working_directory,
        )
        wait_until(lambda: f"{address} (address already in use)" in web_harness.read_log())
        assert json.loads(wait_until(lambda: web_harness.get_payloads("blepos/health"))[-1])[
            "faults"
        ]
    wait_until(lambda: "serving the page" in web_harness.read_log())
    assert web_harness.get_http_status("GET", "/") == 200


def test_loopback_service_requires_token_and_prints_link_to_pipe(web_harness):
    options = "--readings", "--mqtt", web_harness.url, "--web", f"127.0.0.1:{web_harness.web_port}"
    service = subprocess.Popen(
        [*COMMAND, "run", *options], cwd=web_harness.working_directory, stderr=subprocess.PIPE
    )
    with service:
        try:
            link = next(json.loads(line)["link"] for line in service.stderr if b"serving" in line)
            paths = "GET /metrics", "GET /healthz", "POST /api/backup", "GET /api/stream"
            statuses = [web_harness.get_http_status(*path.split()) for path in paths]
            assert statuses == [200, 503, 401, 401]  # unhealthy: there is no broker
            url, _, web_harness.token = link.partition("#token=")
            assert url == web_harness.web_url
            assert web_harness.get_http_status("GET", "/api/stream") == 200
        finally:
            service.terminate()


def test_read_token_cannot_be_the_full_token(tmp_path):
    with pytest.raises(InputError, match="holds the full token"):
        AccessControl(WebConfig(read_token_file=str(tmp_path / "web.token")), tmp_path)
