"""Anchor liveness, which determines whether missed detections imply that a tag is away."""

import math
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from blepos.core.records import OTHER_ANCHORS, Status
from blepos.core.site import MAX_ANCHORS

DEFAULT_AWAY_AFTER_S = 30.0


class AnchorLiveness:
    """The latest status of each anchor.

    If there are `known_anchors`, `alive` has only those, and other anchors cannot displace them.
    """

    def __init__(self, known_anchors: Collection[str] = ()) -> None:
        self.known_anchors = known_anchors
        self._alive: Mapping[str, bool] | None = None
        self._statuses: dict[str, Status] = {}

    @property
    def alive(self) -> Mapping[str, bool]:
        """The liveness by anchor key. It is replaced, never mutated, so a step can retain it."""
        if self._alive is None:
            statuses = self._statuses
            anchors = [*self.known_anchors, OTHER_ANCHORS] if self.known_anchors else statuses
            self._alive = {
                anchor: status.alive
                for anchor in anchors
                if (status := statuses.get(anchor)) and status.alive is not None
            }
        return self._alive

    @property
    def next_expiry(self) -> float:
        return min((s.until for s in self._statuses.values() if s.alive), default=math.inf)

    def update_status(self, status: Status) -> bool:
        """Store `status`, and return whether the anchor's liveness or away timeout changed."""
        anchor, statuses = status.anchor, self._statuses
        previous = statuses.get(anchor)
        is_known = anchor == OTHER_ANCHORS or anchor in self.known_anchors
        if not (previous or is_known) and len(statuses) >= 10 * MAX_ANCHORS:
            return False
        statuses[anchor] = status
        if not previous or previous.alive != status.alive:
            self._alive = None
            return True
        return previous.away_after_s != status.away_after_s

    def set_known_anchors(self, anchors: Collection[str]) -> None:
        self.known_anchors, self._alive = anchors, None

    def expire_heartbeats(self, now: float) -> bool:
        """Mark the anchors whose heartbeat is overdue at `now` as dead; return True if any."""
        overdue = [s for s in self._statuses.values() if s.alive and s.until <= now]
        for status in overdue:
            self.update_status(replace(status, alive=False))
        return bool(overdue)

    def shift_times(self, clock_step_s: float) -> None:
        for status in self._statuses.values():
            status.arrival += clock_step_s
            status.until += clock_step_s

    def can_any_receive(self, anchors: Iterable[str]) -> bool:
        """Return whether any of `anchors` may be able to receive."""
        statuses = [self._statuses[anchor] for anchor in anchors if anchor in self._statuses]
        if not statuses:
            return self.alive.get(OTHER_ANCHORS, True)
        return any(status.alive is not False for status in statuses)

    def was_any_alive_until(self, anchors: Collection[str], time: float) -> bool:
        """Return whether any of `anchors` was alive until `time`.

        An anchor with heartbeats counts only up to its last one, since it may have failed just
        after.
        """
        statuses = [self._statuses[anchor] for anchor in anchors if anchor in self._statuses]
        return not statuses or any(
            s.alive is not False and (s.until == math.inf or s.arrival >= time) for s in statuses
        )

    def get_away_timeout_s(self, anchor: str) -> float:
        status = self._statuses.get(anchor) or self._statuses.get(OTHER_ANCHORS)
        return (status and status.away_after_s) or DEFAULT_AWAY_AFTER_S
