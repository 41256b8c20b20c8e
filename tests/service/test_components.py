"""Service components: fault isolation, reconfiguration and persistence across restarts."""

import asyncio
import shutil
from collections import Counter

import pytest
from structlog.testing import capture_logs

from blepos import logs
from blepos.core.method import AnchorOffset, TagGain
from blepos.errors import InputError
from blepos.service import calibration
from blepos.service import component as part
from blepos.service.component import Component, ComponentGroup, OptionalComponent
from blepos.service.daemon import Daemon
from blepos.service.installation import Installation
from blepos.service.topics import ComponentFailure
from blepos.storage.config import Config, TagConfig
from blepos.storage.default_paths import apply_default_paths
from tests.support import DEMO_MODEL


class CountingComponent(Component):
    def __init__(self, calls, name="", fails=False):
        self.calls, self.name, self.fails = calls, name, fails

    def count_call(self, method_name):
        self.calls[self.name + method_name] += 1
        if self.fails:
            raise KeyError(method_name)

    async def run(self):
        self.count_call("run")
        try:
            await asyncio.Event().wait()
        finally:
            self.count_call("stop")

    def handle_events(self, events):
        self.count_call("handle_events")


async def wait_until_async(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def test_failing_component_is_logged_counted_and_restarted(monkeypatch):
    monkeypatch.setattr(part, "_MIN_RETRY_DELAY_S", 0.001)
    monkeypatch.setattr(logs, "FAULT_COUNTS", faults := Counter())
    calls = Counter()
    group = ComponentGroup(CountingComponent(calls, "bad ", fails=True), CountingComponent(calls))

    async def run_scenario():
        task = asyncio.create_task(group.run())
        await wait_until_async(lambda: calls["bad run"] >= 3)
        group.handle_events([])
        assert (calls["run"], calls["stop"], calls["handle_events"]) == (1, 0, 1)
        task.cancel()

    with capture_logs() as log_entries:
        asyncio.run(run_scenario())
    assert faults.total() == len(log_entries) == calls["bad run"] + 1


def test_optional_component_is_recreated_when_settings_change():
    calls, settings = Counter(), [None]
    optional_component = OptionalComponent(
        lambda: settings[0], lambda name: CountingComponent(calls, name)
    )

    async def run_scenario():
        task = asyncio.create_task(optional_component.run())
        for settings[0], expected in [("a ", "a run"), ("b ", "b run"), (None, "b stop")]:
            optional_component.handle_reload()
            await wait_until_async(lambda expected=expected: calls[expected])
            optional_component.handle_reload()
        task.cancel()

    asyncio.run(run_scenario())
    assert calls == {
        f"{name} {method_name}": 1
        for name in "ab"
        for method_name in ("run", "handle_events", "stop")
    }


def test_reload_with_missing_model_path_keeps_current_model(tmp_path):
    path = [shutil.copy(DEMO_MODEL, tmp_path / "mine.model")]
    installation = Installation(lambda: apply_default_paths(Config(model=str(path[0])), tmp_path))
    model, path[0] = installation.model, tmp_path / "mnie.model"
    with pytest.raises(InputError, match="mnie"):
        asyncio.run(installation.reload_files())
    assert installation.model is model is not None


def test_calibration_persists_across_restart_except_for_unlisted_tags(
    tmp_path, monkeypatch, demo_model
):
    def create_daemon():
        config = Config(model=str(DEMO_MODEL), track_unlisted=True, tags={"keys": TagConfig("k")})
        return Daemon(Installation(lambda: config, tmp_path / "blepos.toml"))

    async def run_briefly():
        task = asyncio.create_task(daemon.calibration.run())
        await asyncio.sleep(0)
        task.cancel()

    monkeypatch.setattr(calibration, "_MIN_UPTIME_S", 0)
    daemon, anchor = create_daemon(), demo_model.anchors[1]
    learned_calibration = daemon.pipeline_runner.pipeline.calibration
    learned_calibration.tag_gains |= {"k": TagGain(-8, 12), "unlisted": TagGain(3, 5)}
    surveyed_dbm = demo_model.radio.rssi_dbm[: demo_model.grid.surveyed_count, 1]
    learned_calibration.drift[anchor] = AnchorOffset(-10, float(surveyed_dbm.mean(dtype=float)))
    asyncio.run(run_briefly())

    (file,) = tmp_path.iterdir()
    assert file.stat().st_mode & 0o077 == 0
    restarted_pipeline = create_daemon().pipeline_runner.pipeline
    assert (
        restarted_pipeline.calibration.tag_gains,
        restarted_pipeline.get_anchor_offsets_db(),
    ) == (
        {"k": TagGain(-8, 12)},
        {anchor: -10},
    )
    file.write_text('{"drift": {"a": {"db": 1e9')
    assert create_daemon().pipeline_runner.pipeline.get_anchor_offsets_db() == {}


def test_exception_is_reported_until_component_recovers(monkeypatch):
    monkeypatch.setattr(part, "_MIN_RETRY_DELAY_S", 0.001)
    monkeypatch.setattr(part, "RECOVERY_PERIOD_S", 0.01)
    calls = Counter()
    component = CountingComponent(calls, fails=True)
    components = ComponentGroup(OptionalComponent(lambda: "enabled", lambda _: component))
    expected = {ComponentFailure("service", "unexpected KeyError; the log has the traceback")}

    async def run_components():
        task = asyncio.create_task(components.run())
        await wait_until_async(lambda: set(components.get_failures()) == expected)
        components.handle_events([])
        component.fails = False
        await wait_until_async(lambda: not component.get_failures())
        assert set(components.get_failures()) == expected  # `follow` has not succeeded yet
        await wait_until_async(
            lambda: components.handle_events([]) or not components.get_failures()
        )
        task.cancel()

    with capture_logs():
        asyncio.run(run_components())
