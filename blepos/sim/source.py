"""The interface of a source of received advertisements: simulated tags or a log."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple, Protocol

from blepos.core.ids import normalize_anchor_id
from blepos.sim.trajectory import Trajectory

ADVERTISING_INTERVAL_S = (0.100, 0.110)
# Receptions are generated this far ahead, in one batch. Fixed batches also make the output
# independent of how `advance` is called.
TICK_S = 0.1

TruePosition = tuple[float, float, str | None]


class Reception(NamedTuple):
    """One advertisement at one anchor."""

    time_s: float
    anchor: int  # an index into the anchors' ids
    address: int
    channels: Sequence[int]
    rssi_dbm: Sequence[int]


class ReceptionSource(Protocol):
    """A source of the advertisements that reach the anchors' antennas."""

    anchors: list[str]
    tags: list[str]

    def generate_receptions(
        self, until_s: float, address_filter: Collection[int] | None
    ) -> Iterable[Reception]:
        """Return the new receptions before `until_s`. Those not in `address_filter` may be
        omitted.
        """

    def get_true_position(self, tag: str, time_s: float) -> TruePosition: ...

    def get_trajectory(self, tag: str) -> Trajectory: ...


def generate_ticks(start_s: float, source: ReceptionSource) -> Iterator[float]:
    """Yield the end time of each batch after `start_s`, discarding earlier batches of `source`."""
    for tick in count(1):
        if (until_s := tick * TICK_S) > start_s:
            yield until_s
        else:
            deque(source.generate_receptions(until_s, ()), maxlen=0)


def format_eui(anchor: str) -> str:
    """Return the id `anchor` as it appears in a frame. Raises ValueError if it is not an EUI."""
    key = normalize_anchor_id(anchor)
    if len(key) > 16 or key.strip("0123456789abcdef"):
        raise ValueError(f"the anchor {anchor!r} is not an EUI of up to 16 hex digits")
    return key.upper().zfill(16)
