"""A suspended service receives no input, so the suspension must not make tags away."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

from blepos.core.method import Calibration
from blepos.core.records import AWAY, Report, ZoneChange
from blepos.service.clock import Clock
from blepos.service.pipeline_runner import PipelineRunner
from blepos.storage.config import Config


def test_away_timeout_starts_at_end_of_suspension(monkeypatch, demo_model):
    now_s, events = [100.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now_s[0])
    monkeypatch.setattr(time, "time", lambda: 1.8e9 + now_s[0])

    async def run_scenario():
        clock, installation = Clock(), SimpleNamespace(model=demo_model, config=Config())
        runner = PipelineRunner(installation, clock, Counter(), Calibration(), events.extend)
        now = clock.now()
        runner.push_inputs([Report(now, now, "cat", a, [0], [-60]) for a in demo_model.anchors])
        for step_s in [1, 60] + [1] * 40:
            now_s[0] += step_s
            runner._process_batch()

    asyncio.run(run_scenario())
    (away_time,) = [e.time for e in events if isinstance(e, ZoneChange) and e.zone == AWAY]
    assert away_time - 1.8e9 == 100 + 61 + 31
