"""A failed component appears in /healthz, `doctor`, the web UI and the health topic."""

import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from blepos.storage.history.writer import HistoryWriter
from tests.support import run_blepos, wait_until
from tests.web.harness import WebHarness

pytestmark = pytest.mark.long


def get_healthz(served: WebHarness) -> tuple[int, str]:
    with served.send_request("GET", "/healthz") as response:
        return response.status, response.read().decode()


def run_doctor(served: WebHarness) -> subprocess.CompletedProcess[str]:
    config = served.working_directory / "blepos.toml"
    return run_blepos("doctor", "--config", config, "--mqtt", served.url, "--seconds", 2)


def write_config(directory: Path, text: str) -> None:
    (directory / "blepos.toml").write_text(f"{text}\n[readings]\n[tags.keys]\nid = 'k1'\n")


def test_missing_history_directory_is_reported_until_it_is_created(web_harness, phone):
    write_config(web_harness.working_directory, "[history]\nfile = 'absent/history.db'")
    web_harness.start_broker()
    web_harness.start_web_service("--readings")
    (failure,) = wait_until(lambda: web_harness.wait_for_health()["failed_components"])
    assert failure["component"] == "history" and "absent" in failure["cause"]
    message = f"the history component is not working: {failure['cause']}"
    assert get_healthz(web_harness) == (503, f"{message}\n")
    assert f"WRONG {message.partition('; ')[0]}" in run_doctor(web_harness).stdout
    phone.goto(web_harness.web_url)
    banner = phone.get_by_role("alert").filter(has_text="history component")
    expect(banner).to_contain_text(failure["cause"])
    phone.get_by_text("History", exact=True).tap()
    expect(phone.get_by_text("The history is not being written")).to_be_visible()

    (web_harness.working_directory / "absent").mkdir()
    wait_until(lambda: get_healthz(web_harness) == (200, "ok\n"))
    expect(banner).to_have_count(0)
    wait_until(lambda: not web_harness.wait_for_health()["failed_components"])


def test_zeroed_history_is_reported_by_doctor_and_quarantined_by_service(web_harness):
    write_config(web_harness.working_directory, "[history]")
    HistoryWriter(path := web_harness.working_directory / "history.db").close()
    with path.open("r+b") as file:
        file.write(bytes(4096))
    web_harness.start_broker()
    result = run_doctor(web_harness)
    assert result.returncode == 1 and "the history is damaged" in result.stdout
    web_harness.start_web_service("--readings")
    wait_until(path.with_name("history.db.damaged-1").exists)
    wait_until(lambda: path.exists() and "history" not in get_healthz(web_harness)[1])
    assert "it is now history.db.damaged-1" in web_harness.read_log()


def test_doctor_reports_failure_of_running_service_and_ignores_stale_health(web_harness):
    (web_harness.working_directory / "file").touch()
    write_config(web_harness.working_directory, "record = 'file/captures'")
    web_harness.start_broker()
    service = web_harness.start_web_service("--readings")

    def publish_reading_and_get_failures() -> list[dict[str, str]]:
        web_harness.publish("blepos/reading", '{"tag": "k1", "anchor": "hall", "rssi": -60}')
        return web_harness.wait_for_health()["failed_components"]

    wait_until(publish_reading_and_get_failures)
    assert "WRONG the recording component is not working" in run_doctor(web_harness).stdout
    service.kill()
    wait_until(lambda: web_harness.get_payloads("blepos/status")[-1] == "offline")
    assert "component" not in run_doctor(web_harness).stdout
