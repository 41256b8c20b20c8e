"""Reduces motion sensor events to those that can label the segments of a sample."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from blepos.core.records import MotionEvent
from blepos.storage.sample.segment import Segment

MAX_MOTION_EVENTS = 20_000  # the newest are kept
MAX_MOTION_SENSORS = 100  # the most active are kept
_MARGIN_S = 180.0  # about a segment; covers a sensor's hold time


def select_motion_events(
    events: Iterable[MotionEvent], segments: Iterable[Segment]
) -> list[MotionEvent]:
    """Return the `events` within `_MARGIN_S` of any of `segments`, in time order.

    An activation is kept or dropped whole, so that the durations of the others stay true.
    """
    spans = sorted((segment.start - _MARGIN_S, segment.end + _MARGIN_S) for segment in segments)
    starts, latest_ends = [start for start, _ in spans], [*accumulate((e for _, e in spans), max)]

    def overlaps_segment(activation: list[MotionEvent]) -> bool:
        count = bisect_right(starts, activation[-1].time)
        return count > 0 and latest_ends[count - 1] >= activation[0].time

    activations = filter(overlaps_segment, _group_activations(sorted(set(events))))
    selected = sorted(chain.from_iterable(activations))
    sensors = dict(Counter(event.sensor for event in selected).most_common(MAX_MOTION_SENSORS))
    return [event for event in selected if event.sensor in sensors][-MAX_MOTION_EVENTS:]


def _group_activations(events: list[MotionEvent]) -> Iterator[list[MotionEvent]]:
    """Yield each sensor's `events` in groups that end with an "off" event, or with the last one."""
    open_groups: dict[str, list[MotionEvent]] = {}
    for event in events:
        open_groups.setdefault(event.sensor, []).append(event)
        if not event.is_on:
            yield open_groups.pop(event.sensor)
    yield from open_groups.values()
