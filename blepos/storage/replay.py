"""Replays a recording through the pipeline."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blepos.core.method import Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import CLOCK_RESET_S, Event, Input, Position, Status
from blepos.core.settings import Settings
from blepos.errors import InputError
from blepos.receivers.captured import InitialState
from blepos.storage.history.times import format_iso_time

# If a recording has no anchor statuses, a longer period without input may be a receiver outage.
_MIN_GAP_S = 300.0


class ReplayBatch(NamedTuple):
    """The events that a replay produced up to `now`."""

    events: list[Event]
    now: float  # on the recording's clock
    is_gap: bool = False  # no data since the previous `now`; the events are only inferred


def create_replay_pipeline(
    model: Model, settings: Settings, state: InitialState, dropped: Counter[str] | None = None
) -> Pipeline:
    """Return a pipeline that starts as the service did when it saved `state` in a capture."""
    if state.tags is not None:
        settings = settings.hide_passers_by()
    pipeline = Pipeline(model, settings, dropped, state.calibration)
    pipeline.restore_snapshots(state.tags or {})
    return pipeline


def replay_recording(
    pipeline: Pipeline, settings: Settings, recording: Iterable[Sequence[Input]], path: Path
) -> Iterator[ReplayBatch]:
    """Push `recording` through `pipeline`, and yield the events. `path` is for error messages."""
    min_gap_s = max(_MIN_GAP_S, settings.away_after_s or 0, *settings.away_after_s_by_tag.values())
    now, report_count, has_statuses = math.nan, 0, False
    for batch in recording:
        types = [*map(type, batch)]
        report_count += len(batch) - (status_count := types.count(Status))
        arrivals = [now, *[input.arrival for input in batch]]  # input i follows arrivals[i]
        steps_s = np.diff(np.fromiter(arrivals, float, len(arrivals)))
        is_gap = steps_s < 0
        if not has_statuses:
            end_index = types.index(Status) + 1 if status_count else len(batch)
            is_gap[:end_index] |= steps_s[:end_index] > min_gap_s
            has_statuses = status_count > 0
        start_index, now = 0, arrivals[-1]
        for index in np.flatnonzero(is_gap).tolist():
            gap_start, gap_end = arrivals[index : index + 2]
            events = pipeline.push(batch[start_index:index]) + pipeline.finish()
            yield ReplayBatch(events, gap_start)
            yield ReplayBatch(pipeline.advance(gap_end), gap_end, is_gap=True)
            start_index = index
        yield ReplayBatch(pipeline.push(batch[start_index:]) + pipeline.advance(now), now)
    _require_usable_reports(path, report_count, pipeline.dropped)
    yield ReplayBatch(pipeline.finish(), now)


def filter_replay(
    batches: Iterable[ReplayBatch], ids: Collection[str], start: float, end: float, path: Path
) -> Iterator[ReplayBatch]:
    """Yield the events of the tags `ids` (all if empty) between `start` and `end`.

    The events equal those of an unfiltered replay. Iteration stops once the clock first passes
    `end`.
    """
    has_position, first_time = False, math.inf
    for events, now, is_gap in batches:
        first_time = min(first_time, now, *(event.time for event in events[:1]))
        events = [e for e in events if start <= e.time <= end and (not ids or e.id in ids)]
        has_position = has_position or any(isinstance(event, Position) for event in events)
        yield ReplayBatch(events, min(now, end), is_gap)
        if now > end + CLOCK_RESET_S:
            break
    if not has_position:
        time_range = f"begins at {format_iso_time(first_time)} ({first_time:.0f})"
        time_range += "" if now > end else f" and ends at {format_iso_time(now)} ({now:.0f})"
        raise InputError(f"{path}: no position fits --tag, --from and --to; it {time_range}")


def _require_usable_reports(path: Path, report_count: int, dropped: Counter[str]) -> None:
    if not report_count:
        raise InputError(f"{path}: holds no readings; check that a tag was being heard")
    if dropped["unknown_anchor"] == report_count:
        raise InputError(f"{path}: none of its anchors is in the model; use this site's model")
    if dropped["unlisted_tag"] == report_count:
        raise InputError(f"{path}: none of its tags is listed; check the ids under [tags]")
