"""Short runs of tools/robustness/soak.py."""

import asyncio

import pytest

from blepos.core import presence
from blepos.service.mqtt import outbox
from tools.robustness import soak

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def reduced_limits(monkeypatch):
    monkeypatch.setattr(presence, "MAX_TAGS", 300)
    monkeypatch.setattr(outbox, "MAX_QUEUE_LENGTH", 300)


def test_memory_and_accuracy_are_stable_over_sixty_days():
    samples = asyncio.run(soak.run_sixty_days(every_s=soak.DAY_S * 2, burst_s=3))
    early_sample = samples[10]
    # 280 more ids in unfilled caches.
    assert samples[-1].allocated_blocks - early_sample.allocated_blocks < 4000
    assert all(sample.position_count >= samples[0].position_count for sample in samples)
    assert all(sample.median_error_m < early_sample.median_error_m + 0.5 for sample in samples[10:])
    assert all(sample.median_error_m < early_sample.median_error_m + 0.2 for sample in samples[-5:])


def test_address_flood_has_bounded_memory_and_no_effect_on_listed_tags():
    baseline_samples, flooded_samples = (
        asyncio.run(soak.run_address_flood(8, 4, per_s)) for per_s in (0, 1500)
    )
    # After 30,000 more addresses.
    assert flooded_samples[-1].allocated_blocks - flooded_samples[2].allocated_blocks < 5000
    for baseline_sample, flooded_sample in zip(baseline_samples, flooded_samples, strict=True):
        assert flooded_sample.position_count == baseline_sample.position_count
        assert flooded_sample.mean_error_m == pytest.approx(baseline_sample.mean_error_m, abs=0.01)
