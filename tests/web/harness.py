"""The harness and browser helpers of the web UI's tests."""

import io
import json
import re
import subprocess
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from PIL import Image, ImageDraw
from playwright.sync_api import TimeoutError as PlaywrightTimeout

from blepos.service.mqtt.embedded_broker import reserve_port
from blepos.storage.site import read_site
from tests.service.conftest import ServiceHarness
from tests.support import DEMO_SITE, wait_until

HTML_INJECTION = "<img src=x onerror=a()>"
TOKENS_BY_PORT = {}  # the pages of the `create_phone` fixture are signed in with these


class WebHarness(ServiceHarness):
    """A service harness with a web UI port, a working directory and an HTTP client."""

    def __init__(self, directory):
        super().__init__(directory)
        self.working_directory, self.web_port, self.token = directory / "home", reserve_port(), None
        self.web_url = f"http://127.0.0.1:{self.web_port}/"
        self.working_directory.mkdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        assert "Traceback" not in self.read_log()

    def start_web_service(self, *options, command=("run",), bare=False):
        """Start `command` with the web UI, wait until it serves, and return its process.

        No broker listens at the configured address unless the test starts one. With `bare`, no
        input or broker option is added.
        """
        start_count = self.read_log().count("serving the page")
        inputs = ["--serial", self.serial_link] * ("--readings" not in options) + [
            "--mqtt",
            self.url,
        ]
        web = "--web", f"127.0.0.1:{self.web_port}"
        arguments = *command, *web, *(inputs if command == ("run",) and not bare else ()), *options
        process = self.start_blepos(*arguments, cwd=self.working_directory)
        wait_until(
            lambda: self.read_log().count("serving the page") > start_count or process.poll()
        )
        assert process.poll() is None, self.read_log()
        fields = json.loads(re.findall(r".*serving the page.*", self.read_log())[-1])
        path = fields.get("token_file")
        self.token = Path(path).read_text().strip() if path else fields["link"].partition("=")[2]
        TOKENS_BY_PORT[self.web_port] = self.token
        return process

    def start_steered_simulator(self, *options):
        """Start the simulator; return a function that sends its first tag a steering command."""
        simulator = self.start_blepos(
            "simulate", "--site", DEMO_SITE, "--steer", *options, stdin=subprocess.PIPE, bufsize=0
        )

        def send_command(line):
            executed_count = self.read_log().count('"steered"')
            simulator.stdin.write(f"{line}\n".encode())
            wait_until(lambda: self.read_log().count('"steered"') > executed_count)

        return send_command

    def send_request(self, method, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.web_port, timeout=60)
        auth_headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        connection.request(method, path, body, auth_headers | {"Connection": "close"} | headers)
        return connection.getresponse()

    def get_http_status(self, method, path, body=None, **headers):
        with self.send_request(method, path, body, **headers) as response:
            return response.status

    def post_json(self, path, **body):
        """POST `body` to `/api/<path>`, and return the error message, or None on success."""
        with self.send_request("POST", f"/api/{path}", json.dumps(body)) as response:
            return None if response.status == 200 else json.load(response)["error"]

    def save_change(self, path, **body):
        """POST `body` to `/api/<path>`, and return the change id that `undo` accepts."""
        with self.send_request("POST", f"/api/{path}", json.dumps(body)) as response:
            return json.load(response)["change"]

    def upload_plan(self, data, metres_per_pixel=0.02, corner=(0, 10)):
        image = json.load(self.send_request("POST", "/api/plan", data))["image"]
        plan = {"image": image, "metres_per_pixel": metres_per_pixel, "corner": corner}
        assert not self.post_json("site", edit="plan", **plan)
        return image

    def iter_frames(self):
        with self.send_request("GET", "/api/stream") as stream:
            yield from (json.loads(line[6:]) for line in stream if line.strip())

    def get_state(self):
        return next(self.iter_frames())["state"]

    def wait_for_state(self, condition):
        """Return the state once it satisfies `condition`, reading one stream to limit the load."""
        state, frames = {}, self.iter_frames()
        wait_until(lambda: state.update(next(frames)["state"]) or condition(state))
        return state


def make_image(size=(40, 30), image_format="PNG", mode="RGB", **options):
    Image.new(mode, size).save(data := io.BytesIO(), image_format, **options)
    return data.getvalue()


def make_demo_plan_upload():
    """Return a file upload of the demo's walls, 16 × 10 m, drawn with no margin."""
    drawing = ImageDraw.Draw(image := Image.new("RGB", (801, 501), "white"))
    for wall in read_site(DEMO_SITE).walls:
        drawing.line([(50 * x, 500 - 50 * y) for x, y in wall.line], "black", 7)
    image.save(data := io.BytesIO(), "PNG")
    return {"name": "plan.png", "mimeType": "image/png", "buffer": data.getvalue()}


def press_button(page, name, exact=True):
    page.get_by_role("button", name=name, exact=exact).last.tap()


def submit_dialog(page, **fields):
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(str(value))
    dialog.locator(".primary").tap()
    dialog.wait_for(state="detached")


def get_screen_position(page, x, y):
    """Return the screen coordinates of the site position (`x`, `y`), after the map renders."""
    return page.evaluate(
        """async (place) => {
            const { camera } = await import("./static/map/camera.js");
            for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
            const box = document.getElementById("map").getBoundingClientRect();
            const [left, top] = camera.pixel(place);
            return [box.left + left, box.top + top];
        }""",
        [x, y],
    )


def tap_map(page, x, y):
    """Tap the site position (`x`, `y`), after the double-tap guard has expired."""
    page.locator("#shield").wait_for(state="detached")
    page.touchscreen.tap(*get_screen_position(page, x, y))


def double_tap(page, name):
    """Tap the button `name` twice, the second time just after the UI has replaced it."""
    button = page.get_by_role("button", name=name, exact=True)
    button.hover()
    box = button.bounding_box()
    center = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.touchscreen.tap(*center)
    with suppress(PlaywrightTimeout):
        button.wait_for(state="detached", timeout=150)
    page.touchscreen.tap(*center)


def drag_on_map(page, start, end):
    page.locator("#shield").wait_for(state="detached")
    page.mouse.move(*get_screen_position(page, *start))
    page.mouse.down()
    page.mouse.move(*get_screen_position(page, *end), steps=3)
    page.mouse.up()


def set_hidden(page, is_hidden):
    """Set `document.hidden`, as a screen lock does. A headless browser never sets it."""
    page.evaluate(
        """(value) => {
            Object.defineProperty(document, "hidden", { value, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        is_hidden,
    )


def get_drawn_tags(page):
    """Return the drawn position of each tag, in metres."""
    return page.evaluate(
        """import("./static/map/tags.js").then(({ marksHere }) =>
            Object.fromEntries(marksHere().map(({ tag, at }) => [tag, at])))"""
    )
