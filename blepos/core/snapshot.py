"""The state that is carried across a restart. Its fields are serialised."""

from msgspec import Struct

from blepos.core.people import PersonState, TagActivity
from blepos.core.reception_gaps import ReceptionGaps
from blepos.core.stationarity import Baseline


class TagSnapshot(Struct):
    """A listed tag's zone, and what has been estimated about its detections."""

    name: str
    zone: str | None
    zone_entry_time: float
    baseline: Baseline | None  # None unless it was stationary
    gaps: ReceptionGaps
    holds_zone: bool = True  # whether it keeps `zone` for as long as it has not moved


class Snapshot(Struct):
    """The state of the pipeline and of the people."""

    installation: str = ""  # identifies the broker and prefix, if there is no configuration file
    model_version: str = ""  # identifies the model and site that gave the zones
    tags: dict[str, TagSnapshot] = {}  # by id
    activities: dict[str, TagActivity] = {}  # by tag name
    people: dict[str, PersonState] = {}  # by name
