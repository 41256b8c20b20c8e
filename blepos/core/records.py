"""The pipeline's input and output records."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

CLOCK_RESET_S = 4.0  # a larger backward step is a clock reset; rig reports are up to 3.1 s late
MAX_VALID_RSSI_DBM = -10  # stronger than a tag touching the antenna
MAX_ANTENNAS = 16

OTHER_ANCHORS = ""  # in a Status: every anchor that has no status of its own
AWAY = "away"
ELSEWHERE = "elsewhere"


class Location(NamedTuple):
    """Coordinates in metres on a floor, such as a survey point or a ground-truth position."""

    x: float
    y: float
    floor: str | None = None


class ZoneInfo(NamedTuple):
    """A zone and its floor: the label of survey data that has no coordinates."""

    zone: str
    floor: str | None = None


class Report(Struct, gc=False):
    """One anchor's measurement of one advertisement: a reading for each of its antennas."""

    arrival: float  # seconds; decreases only when the clock is set back
    time: float  # when the anchor received the advertisement, on the same clock
    tag: str
    anchor: str  # normalised by `ids.normalize_anchor_id`
    channels: Sequence[int]
    rssi_dbm: Sequence[float]  # NOT_HEARD_DBM for an antenna with a missed detection
    ground_truth: Location | ZoneInfo | None = None  # the ground truth, in a survey
    mean_over_s: float = 0.0  # the averaging window if the RSSI is a running mean, else 0
    rotates: bool = False  # whether `tag` is a rotating private address
    offset_db: float = 0.0  # how much stronger than nominal the anchor says that its RSSI is


class Status(Struct, gc=False):
    """Whether an anchor can detect tags, from its liveness signals. Valid until its next status.

    An anchor with no status, as in a table, has unknown liveness.
    """

    arrival: float
    anchor: str
    alive: bool | None  # None if it has no known fault but sends no liveness signal
    until: float = math.inf  # heartbeat deadline: the anchor is dead if none arrives by then
    away_after_s: float | None = None  # the away timeout that suits its report interval


Input = Report | Status


class MotionEvent(NamedTuple):
    """The state of a motion, occupancy or presence sensor in `zone`, from `time` onwards."""

    time: float
    sensor: str
    zone: str
    is_on: bool


class Position(Struct, gc=False):
    """A tag's published position estimate."""

    tag: str  # its name if it is listed, else its id
    time: float
    x: float | None  # x, y and accuracy are None for a zones-only model
    y: float | None
    accuracy: float | None
    floor: str | None
    zone: str | None
    anchors: int
    probability: float | None = None  # that `zone` is correct
    still_since: float | None = None
    id: str = ""


class ZoneChange(Struct, gc=False):
    """A tag entered `zone`. It is repeated with `left` equal to `zone` when a tag is renamed."""

    tag: str
    zone: str  # a zone's name, ELSEWHERE or AWAY
    time: float = 0.0
    id: str = ""
    left: str | None = None  # the previous zone, or None if it is unknown
    seconds: float | None = None  # time spent in `left`


class Availability(Struct, gc=False):
    """Whether the tag's anchors are able to detect it. While they are not, its zone is held."""

    tag: str
    available: bool
    time: float
    id: str


Event = Position | ZoneChange | Availability
