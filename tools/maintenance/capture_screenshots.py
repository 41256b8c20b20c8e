"""Write the manual's screenshots, from the household demo in Chromium.

python -m tools.maintenance.capture_screenshots [DIRECTORY]
"""

import argparse
import io
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from time import sleep
from urllib.parse import urlsplit

from PIL import Image
from playwright.sync_api import Locator, Page, ViewportSize, sync_playwright

PHONE_VIEWPORT = ViewportSize(width=390, height=720)
LAPTOP_VIEWPORT = ViewportSize(width=1100, height=640)
_SCALE_FACTOR = 1.5
_PALETTE_SIZE = 128
_TIMEOUT_MS = 180_000  # the first question needs data and a training process
_CONNECT_ATTEMPT_COUNT = 120
_MAX_QUESTION_COUNT = 5
# If the request is refused, the service asks by itself later.
_REQUEST_QUESTION_SCRIPT = """import("./static/api.js")
    .then(({ post }) => post("question/next")).then(() => null, () => null)"""
_TOAST_SELECTOR = "#toast span"


@contextmanager
def run_household_demo() -> Iterator[str]:
    """Run `blepos demo --household` on a free port, and yield the web UI's URL with its token."""
    command = sys.executable, "-m", "blepos", "demo", "--household", "--web", "127.0.0.1:0"
    with (
        TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        try:
            output = ""
            while not (match := re.search(r"The map is at (\S+)\n", output)):
                if process.poll() is not None:
                    raise SystemExit(f"the demo exited with status {process.returncode}: {output}")
                sleep(0.2)
                log.seek(0)
                output = log.read()
            yield match[1]
        finally:
            process.terminate()


def open_web_ui(page: Page, url: str) -> None:
    """Load `url` in `page`, once the demo's server accepts requests."""
    page.set_default_timeout(_TIMEOUT_MS)
    address = urlsplit(url)
    for _ in range(_CONNECT_ATTEMPT_COUNT):
        with suppress(ConnectionRefusedError):
            socket.create_connection((address.hostname, address.port)).close()
            break
        sleep(0.5)
    page.goto(url)
    page.get_by_role("heading", name="People").wait_for()


def press_button(page: Page, name: str) -> None:
    page.get_by_role("button", name=re.compile(f"^{name}")).last.click()


def write_screenshot(page: Page, path: Path) -> None:
    """Write the viewport of `page` to `path` as a palette PNG."""
    page.locator(_TOAST_SELECTOR).wait_for(state="detached")
    page.mouse.move(0, 0)
    image = Image.open(io.BytesIO(page.screenshot(animations="disabled"))).convert("RGB")
    image.quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, 4).save(path, optimize=True)
    print(f"Wrote {path}", file=sys.stderr)


def wait_for_question(page: Page, tag: str) -> Locator:
    """Return the card of a question about `tag`, after answering any others with "Not sure"."""
    card = page.get_by_role("region", name="Question")
    for _ in range(_MAX_QUESTION_COUNT):
        card.locator("button:enabled").first.wait_for()
        if tag in card.locator("header").inner_text():
            return card
        press_button(page, "Not sure")
        page.locator(_TOAST_SELECTOR).wait_for()
        page.evaluate(_REQUEST_QUESTION_SCRIPT)
    raise SystemExit(f"none of {_MAX_QUESTION_COUNT} questions was about {tag!r}; run it again")


def capture_screens(page: Page, output_directory: Path) -> None:
    """Operate the demo's web UI in `page`, and write each screenshot to `output_directory`."""
    question_card = wait_for_question(page, "keys")
    write_screenshot(page, output_directory / "question.png")
    question_card.get_by_role("button", name="study").click()
    page.locator(_TOAST_SELECTOR).wait_for()

    press_button(page, "Set up")
    press_button(page, "Receivers$")
    write_screenshot(page, output_directory / "receivers.png")
    press_button(page, "Tags")
    press_button(page, "my phone")
    write_screenshot(page, output_directory / "name-tag.png")
    press_button(page, "Cancel")
    press_button(page, "Add a phone")
    page.get_by_role("radio", name="Android phone").check()
    press_button(page, "Next")
    page.get_by_role("radio", name="Me", exact=True).check()
    write_screenshot(page, output_directory / "phone-guide.png")
    press_button(page, "Cancel")

    page.set_viewport_size(LAPTOP_VIEWPORT)
    press_button(page, "Train")
    page.get_by_text("From answers").wait_for()
    write_screenshot(page, output_directory / "room-status.png")
    press_button(page, "Live")
    page.locator(".room", has_text="study").get_by_text("keys").wait_for()
    write_screenshot(page, output_directory / "live.png")

    page.set_viewport_size(PHONE_VIEWPORT)
    press_button(page, "History")
    page.get_by_role("slider").wait_for()
    write_screenshot(page, output_directory / "history.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", nargs="?", type=Path, default=Path("docs/images"))
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise SystemExit("chromium is not on PATH; install it")
    with run_household_demo() as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport=PHONE_VIEWPORT, device_scale_factor=_SCALE_FACTOR)
        open_web_ui(page, url)
        capture_screens(page, output_directory)


if __name__ == "__main__":
    main()
