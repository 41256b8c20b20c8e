"""The pipeline's per-tag state."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blepos.core.reception_gaps import ReceptionGaps
from blepos.core.records import Report
from blepos.core.stationarity import StationarityDetector

_WARM_UP_S = 6.0  # until a new filter has had a report from each slow anchor
_VERIFICATION_S = 20.0  # until a restored baseline has been compared with enough new reports
_CORRECTION_TIMEOUT_S = 300.0  # after this, a moving tag may really be in the estimated zone
_STATIONARY_CORRECTION_TIMEOUT_S = 1800.0  # by then, training on the correction has had its effect


@dataclass(slots=True)
class Assembly:
    """The state of the advertisement that is being assembled."""

    start_time: float = -math.inf
    newest_time: float = -math.inf
    deadline: float | None = None  # None once it is released
    reports: list[Report] = field(default_factory=list)
    latest_reports: dict[str, Report] = field(default_factory=dict)  # by anchor
    # Sets of anchors as bit masks: those of this advertisement, of the two before it, and those
    # of the three before it that have not reported yet.
    anchor_mask: int = 0
    last_mask: int = 0
    second_last_mask: int = 0
    awaited_mask: int = 0


class ZoneCorrection(NamedTuple):
    """A user's override of the estimated zone."""

    estimated_zone: str | None  # the zone that the method returned
    corrected_zone: str
    time: float

    def applies_to(self, zone: str, time: float, still_since: float | None) -> bool:
        """Return whether the correction overrides the estimate `zone` at `time`.

        It ends when the estimate changes, or at a timeout, which is shorter if the tag has moved.
        """
        is_stationary = still_since is not None and still_since <= self.time
        timeout_s = _STATIONARY_CORRECTION_TIMEOUT_S if is_stationary else _CORRECTION_TIMEOUT_S
        return zone == self.estimated_zone and time - self.time < timeout_s


@dataclass(slots=True)
class Restoration:
    """Protects a zone from before a restart against the first estimates of a new filter."""

    still_since: float | None  # while the tag stays still since then, it is in the same zone
    start_time: float | None = None  # of the first estimate
    is_restated: bool = False  # whether an event has given the zone

    def resolve_zone(
        self, saved_zone: str, zone: str, time: float, still_since: float | None
    ) -> str | None:
        """Return the zone to publish for the estimate `zone`, or None if it is too early to say."""
        if self.start_time is None:
            self.start_time = time
        elapsed_s = abs(time - self.start_time)
        has_stayed = still_since is not None and still_since == self.still_since
        if zone == saved_zone or (elapsed_s >= _WARM_UP_S and not has_stayed):
            return zone
        return saved_zone if self.is_restated or elapsed_s >= _VERIFICATION_S else None

    def is_complete(self, time: float) -> bool:
        """Return whether the filter has been running long enough at `time` to be relied on."""
        return self.start_time is not None and abs(time - self.start_time) >= 3 * _VERIFICATION_S


@dataclass(slots=True, eq=False)
class Tag:
    """The assembly, presence, scheduling and zone state of one tag."""

    id: str
    name: str

    assembly: Assembly = field(default_factory=Assembly)

    available: bool | None = None
    present: bool = True  # until its away timeout expires
    inactive_since: float = -math.inf  # its last detection, or when it became available again
    next_check_time: float = -math.inf  # its timeout need not be checked before this

    gaps: ReceptionGaps = field(default_factory=ReceptionGaps)  # updated only if it is listed
    # Reports from anchors that the model lacks, by anchor, and when it was first detected.
    unmodelled_reports: dict[str, Report] = field(default_factory=dict)
    admission_time: float = -math.inf
    is_hidden: bool = False  # no events are emitted until it has been inside the site
    inside_since: float | None = None  # while it is hidden

    slot: int = -1  # a small index, unique to it from its first step until it expires
    reports: list[Report] = field(default_factory=list)  # for the next step
    last_step_time: float = -math.inf
    next_step_time: float = -math.inf
    next_position_time: float = -math.inf
    due_time: float = -math.inf  # earlier advertisements are only buffered for the next step
    states: dict[type, Any] = field(default_factory=dict)

    zone: str | None = None  # as last published
    zone_entry_time: float = 0.0
    correction: ZoneCorrection | None = None
    restoration: Restoration | None = None
    stationarity: StationarityDetector = field(default_factory=StationarityDetector)

    def get_state[T](self, state_type: type[T]) -> T:
        """Return this tag's instance of `state_type`, creating it on first use."""
        try:
            state: T = self.states[state_type]
        except KeyError:
            state = self.states[state_type] = state_type()
        return state

    def reset_state(self) -> None:
        """Discard the step schedule and the method's state."""
        self.last_step_time = self.next_step_time = -math.inf
        self.next_position_time = self.due_time = -math.inf
        self.states = {}
