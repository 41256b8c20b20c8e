"""Benchmark of the web UI in Chromium, without a GPU."""

import secrets
import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from blepos.service.mqtt.embedded_broker import reserve_port
from tools.benchmarks.commands import print_result
from tools.benchmarks.service import describe_usage, generate_traffic
from tools.benchmarks.testbed import open_testbed, run_actions
from tools.common.sites import DEMO_MODEL

_RECORD_FRAMES_SCRIPT = """() => {
  window.frames_ms = [];
  const note = (now) => { frames_ms.push(now); requestAnimationFrame(note); };
  requestAnimationFrame(note);
}"""


def benchmark_page(work_directory: Path) -> None:
    for tags in (20, 200):
        with open_testbed(work_directory) as testbed, sync_playwright() as playwright:
            (port, actions), address = (
                testbed.create_serial_port(generate_traffic(tags)),
                f"127.0.0.1:{reserve_port()}",
            )
            (work_directory / "web.token").write_text(token := secrets.token_hex())
            daemon = testbed.start_service(
                "--serial", port, "--model", DEMO_MODEL, "--web", address
            )
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
            )
            tab = browser.new_page(viewport={"width": 1280, "height": 800})
            tab.goto(f"http://{address}/#token={token}")
            tab.evaluate(_RECORD_FRAMES_SCRIPT)
            (load,) = run_actions(actions, daemon).loads
            median_ms, p95_ms = np.quantile(np.diff(tab.evaluate("frames_ms")), [0.5, 0.95])
            frames = f"frames {median_ms:.0f} ms apart", f"95% within {p95_ms:.0f} ms"
            print_result(f"{tags} tags, one browser", *describe_usage(daemon, load), *frames)
