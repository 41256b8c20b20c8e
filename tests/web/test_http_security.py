"""Authentication and input validation, over real HTTP."""

import asyncio
import io
import json
import socket
import stat
from collections import Counter

import pytest
from PIL import Image

from blepos.core.records import Position
from blepos.storage.config import WebConfig
from blepos.storage.edits.plan_images import MAX_UPLOAD_BYTES, sanitize_image
from blepos.web import server
from blepos.web.access import AccessControl
from blepos.web.viewer import Viewer
from tests.web.harness import WebHarness, make_image

IRK = "ec0234a357c8ad05341010a60a397d9b"
CONFIG = f"""
[web]
hosts = ["tags.example"]
read_token_file = "read.token"
[tags.phone]
irk = "{IRK}"
[tags.watch]
id = "irk:{IRK[::-1][1:]}0"
"""
UPLOAD_PATH = "/api/plan"


@pytest.fixture(scope="module")
def secured_harness(tmp_path_factory):
    with WebHarness(tmp_path_factory.mktemp("guarded")) as served:
        (served.working_directory / "blepos.toml").write_text(CONFIG)
        (served.working_directory / "site.toml").write_text(
            'name = "x"\nplan = { image = "blepos.toml", metres_per_pixel = 1 }\n'
        )
        served.start_web_service()
        yield served
        assert served.token not in served.read_log()


def test_private_routes_require_token(secured_harness):
    assert stat.S_IMODE((secured_harness.working_directory / "web.token").stat().st_mode) == 0o600
    assert "web.token" in secured_harness.read_log()
    private = ["GET /api/stream", "GET /api/plan", "GET /metrics", "POST /api/plan"]
    private += [f"POST /api/{path}" for path in ("site", "config", "survey/begin", "train/start")]
    for request in private:
        for invalid_authorization in (
            "",
            "Bearer ",
            "Bearer ä",
            f"Bearer {secured_harness.token[:-1]}",
            secured_harness.token,
        ):
            assert (
                secured_harness.get_http_status(
                    *request.split(), Authorization=invalid_authorization
                )
                == 401
            )
    assert secured_harness.get_http_status("GET", "/api/stream") == 200
    assert (
        b'blepos_dropped_total{reason="refused_request"}'
        in secured_harness.send_request("GET", "/metrics").read()
    )
    public = [
        secured_harness.get_http_status("GET", p, Authorization="")
        for p in ("/", "/static/main.js", "/healthz")
    ]
    assert public == [200, 200, 503]  # unhealthy: no serial port or broker


def test_read_token_reads_metrics_and_api_v1_only(secured_harness):
    path = secured_harness.working_directory / "read.token"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    allowed = ["GET /metrics", "GET /api/v1/positions", "GET /api/v1/zones"]
    denied = ["GET /api/stream", "GET /api/plan", "GET /api/v1/../stream", "POST /api/v1/zones"]
    denied += [f"POST /api/{path}" for path in ("backup", "backup/restore", "config", "levels")]
    headers = {"Authorization": f"Bearer {path.read_text().strip()}"}
    statuses = {r: secured_harness.get_http_status(*r.split(), **headers) for r in allowed + denied}
    assert statuses == dict.fromkeys(allowed, 200) | dict.fromkeys(denied, 403) | {
        "GET /api/v1/../stream": 404,
        "POST /api/v1/zones": 405,
    }


@pytest.mark.parametrize(
    "path", ["ports", "picking", "train/stop", "learning/now", "levels", "undo", "site", "import"]
)
def test_deeply_nested_json_is_rejected(secured_harness, path):
    body = '{"a": ' + "[" * 45_000 + "]" * 45_000 + "}"
    assert secured_harness.get_http_status("POST", f"/api/{path}", body) == 400


def test_host_and_origin_are_checked(secured_harness):
    edit = "POST", "/api/site", '{"edit": "name", "name": "y"}'
    assert secured_harness.get_http_status("GET", "/", Host="other.example") == 403
    assert (
        secured_harness.get_http_status(*edit, Host="other.example", Origin="http://other.example")
        == 403
    )
    for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
        assert secured_harness.get_http_status(*edit, Origin=origin) == 403
    assert (
        secured_harness.get_http_status("GET", "/api/stream", **{"Sec-Fetch-Site": "cross-site"})
        == 403
    )
    assert (
        secured_harness.get_http_status(*edit, Host="tags.example", Origin="https://tags.example")
        == 200
    )
    assert (
        "default-src 'none'"
        in secured_harness.send_request("GET", "/").headers["Content-Security-Policy"]
    )


def test_malformed_request_does_not_log_token(secured_harness):
    with socket.create_connection(("127.0.0.1", secured_harness.web_port)) as client:
        client.sendall(
            f"GET / HTTP/1.1\r\nAuthorization: Bearer {secured_harness.token}\0\r\n\r\n".encode()
        )
        assert b" 400 " in client.recv(99)
    assert secured_harness.token not in secured_harness.read_log()


def test_irks_and_unrelated_files_are_not_exposed(secured_harness):
    state = secured_harness.get_state()
    assert [(tag["name"], tag["id"]) for tag in state["listed"]] == [
        ("phone", None),
        ("watch", None),
    ]
    assert IRK not in json.dumps(state)
    assert IRK[:-1] not in secured_harness.post_json(
        "config", edit="tag", name="other", irk=IRK[:-1]
    )
    for path in ("/api/plan?image=blepos.toml", "/api/plan?image=web.token", "/static/../feed.py"):
        assert secured_harness.get_http_status("GET", path) in (400, 403, 404)


@pytest.mark.parametrize(
    ("make_upload", "expected_message"),
    [
        (lambda: b"", "not a whole PNG"),
        (lambda: b'<svg xmlns="http://www.w3.org/2000/svg"/>', "not a whole PNG"),
        (lambda: make_image((400, 400))[:-200], "not a whole PNG"),
        (lambda: make_image((8000, 8000), mode="1"), "megapixels"),
        (lambda: bytes(MAX_UPLOAD_BYTES + 1), "over 20 MB"),
    ],
)
def test_invalid_uploads_are_rejected(secured_harness, make_upload, expected_message):
    def list_files():  # the service saves the tags' state at any time
        return {p for p in secured_harness.working_directory.iterdir() if "state" not in p.name}

    before = list_files()
    assert (
        expected_message
        in json.load(secured_harness.send_request("POST", UPLOAD_PATH, make_upload()))["error"]
    )
    assert list_files() == before


def test_uploaded_photo_is_rotated_and_stripped_of_metadata(secured_harness):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker"})  # orientation: rotated by 90°
    image = secured_harness.upload_plan(make_image((40, 20), "JPEG", exif=exif) + b"<script>")
    stored_image = secured_harness.send_request("GET", f"/api/plan?image={image}").read()
    assert Image.open(io.BytesIO(stored_image)).size == (20, 40)
    assert b"maker" not in stored_image
    assert b"<script>" not in stored_image


def test_16_bit_greyscale_image_keeps_its_intensities():
    (image := Image.new("I;16", (3, 1))).putdata([0, 0x8000, 0xFFFF])
    image.save(data := io.BytesIO(), "PNG")
    stored_image = Image.open(io.BytesIO(sanitize_image(data.getvalue()).data))
    assert stored_image.convert("L").tobytes() == bytes([0, 128, 255])


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[" * 50_000,
        b'{"edit": "name", "name": "\xff"}',
        '{"edit": "anchor", "id": "a", "x": 1e99, "y": 0}',
        '{"edit": "anchor", "id": "a", "x": 1}',
        '{"edit": "zone", "name": "away", "polygon": [[0, 0], [1, 0], [1, 1]]}',
        '{"edit": "zone", "name": "bow", "polygon": [[0, 0], [1, 1], [1, 0], [0, 1]]}',
        '{"edit": "plan", "image": "web.token", "metres_per_pixel": 1, "corner": [0, 0]}',
        '{"edit": "floor", "name": "../up", "z": 3, "first": "ground"}',
        '{"edit": "name", "name": "%s"}' % ("x" * 200_000),
    ],
    ids=range(10),
)
def test_invalid_edit_does_not_modify_site(secured_harness, body):
    before = (secured_harness.working_directory / "site.toml").read_text()
    with secured_harness.send_request("POST", "/api/site", body) as response:
        assert response.status in (400, 413)
        assert "site.toml" not in json.load(response)["error"]
    assert (secured_harness.working_directory / "site.toml").read_text() == before


def test_stalled_client_is_disconnected_without_delaying_others(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "WRITE_TIMEOUT_S", 0.5)
    viewer = Viewer(AccessControl(WebConfig("127.0.0.1:0"), tmp_path), dropped := Counter())
    address = viewer.access.bind_socket().getsockname()

    async def open_stream():
        reader, writer = await asyncio.open_connection(*address, limit=2**22)
        token = (tmp_path / "web.token").read_text().strip()
        headers = f"Host: localhost\r\nAuthorization: Bearer {token}"
        writer.write(f"GET /api/stream HTTP/1.0\r\n{headers}\r\n\r\n".encode())
        await reader.readuntil(b"\n\n")
        return reader, writer

    async def main():
        server_task = asyncio.create_task(viewer.server.run())
        (_, stalled), (reader, healthy) = await open_stream(), await open_stream()
        stalled.transport.pause_reading()
        step = 0
        while not dropped:
            step += 1
            viewer.feed.handle_events(
                Position(f"{n}", step, 1, 2, 3, None, None, 4) for n in range(2000)
            )
            assert b'"time":%d,' % step in await reader.readuntil(b"\n\n")
        assert (dropped, viewer.feed.subscriber_count) == ({"stalled_browser": 1}, 1)
        for writer in (stalled, healthy):
            writer.close()
        server_task.cancel()

    asyncio.run(asyncio.wait_for(main(), 60))
