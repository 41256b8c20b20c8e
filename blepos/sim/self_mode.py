"""Self mode: the anchors' antennas advertise, and the tags report what they receive."""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site
from blepos.sim.anchor import SimulatedAnchor, create_running_anchor
from blepos.sim.propagation import ANTENNAS
from blepos.sim.receivers import BleReceivers
from blepos.sim.source import ADVERTISING_INTERVAL_S, Reception
from blepos.sim.tags import SimulatedTags
from firmware_protocol import NOT_HEARD_DBM
from firmware_protocol.messages import SELF_ADDRESSES, SELF_OPEN_S


class TagReport(NamedTuple):
    """One anchor's antennas as received by one tag. `reception` has the first one's time."""

    send_time_s: float
    sender: SimulatedAnchor  # a tag uses the same board and clock as an anchor
    reception: Reception


class _PendingReport(NamedTuple):
    opened_s: float
    channels: list[int]
    rssi_dbm: list[int]


class SelfModeTags:
    """The tags acting as receivers, which collect each anchor's antennas into one report."""

    def __init__(
        self, site: Site, tags: SimulatedTags, losses_db: list[list[int]], seed: int
    ) -> None:
        self._tags, self.euis = tags, tags.euis
        self._addresses = list(map(assign_self_mode_addresses(site).__getitem__, tags.anchors))
        self._losses_db = np.array(losses_db)[..., None]
        self._rng = np.random.default_rng([seed, 2])
        self._receivers = BleReceivers(len(tags.euis), self._rng)
        self._next_s = np.full((len(tags.anchors), ANTENNAS), -np.inf)
        self._pending: dict[tuple[int, int], _PendingReport] = {}  # by tag and anchor
        self._get_sender = cache(
            lambda tag: create_running_anchor(
                tags.euis[tag].upper(), random.Random(f"tag {seed} {tag}")
            )
        )

    def generate_reports(
        self, from_s: float, until_s: float, is_advertising: Sequence[bool]
    ) -> Iterator[TagReport]:
        """Yield the reports sent from `from_s` to `until_s`. `is_advertising` has a flag per
        anchor.
        """
        if any(is_advertising) and self.euis:
            for reading in self._generate_readings(from_s, until_s, is_advertising):
                yield from self._add_reading(*reading)
        for link, report in list(self._pending.items()):
            if report.opened_s + SELF_OPEN_S < until_s:
                yield self._close_report(link, report.opened_s + SELF_OPEN_S)

    def _generate_readings(
        self, from_s: float, until_s: float, is_advertising: Sequence[bool]
    ) -> Iterator[tuple[float, tuple[int, int], int, int, int]]:
        idle = self._next_s < from_s
        self._next_s[idle] = from_s + self._rng.uniform(
            0, ADVERTISING_INTERVAL_S[0], int(idle.sum())
        )
        anchor, antenna = np.nonzero((self._next_s < until_s) & np.array(is_advertising)[:, None])
        time_s = self._next_s[anchor, antenna]
        self._next_s[anchor, antenna] += self._rng.uniform(*ADVERTISING_INTERVAL_S, len(time_s))
        tag = np.arange(len(self.euis))
        # A tag has one receiver.
        channel = self._receivers.get_channels(time_s[:, None], tag)[..., 0]
        cells_dbm = self._tags.compute_rssi((from_s + until_s) / 2) - self._losses_db
        rssi_dbm = self._receivers.measure_rssi(
            cells_dbm[tag, anchor[:, None], antenna[:, None], channel]
        )
        for event in time_s.argsort().tolist():
            event_time_s, source, slot = (
                float(time_s[event]),
                int(anchor[event]),
                int(antenna[event]),
            )
            for tag_index in np.flatnonzero(rssi_dbm[event] > NOT_HEARD_DBM).tolist():
                reading = int(channel[event, tag_index]), int(rssi_dbm[event, tag_index])
                yield event_time_s, (tag_index, source), slot, *reading

    def _add_reading(
        self, time_s: float, link: tuple[int, int], antenna: int, channel: int, dbm: int
    ) -> Iterator[TagReport]:
        if (report := self._pending.get(link)) and report.opened_s + SELF_OPEN_S < time_s:
            yield self._close_report(link, report.opened_s + SELF_OPEN_S)
        empty = _PendingReport(time_s, [0] * ANTENNAS, [NOT_HEARD_DBM] * ANTENNAS)
        report = self._pending.setdefault(link, empty)
        if report.rssi_dbm[antenna] == NOT_HEARD_DBM:
            report.channels[antenna], report.rssi_dbm[antenna] = channel, dbm
            if NOT_HEARD_DBM not in report.rssi_dbm:
                yield self._close_report(link, time_s)

    def _close_report(self, link: tuple[int, int], send_time_s: float) -> TagReport:
        (tag, anchor), (opened_s, channels, rssi_dbm) = link, self._pending.pop(link)
        reception = Reception(opened_s, anchor, self._addresses[anchor], channels, rssi_dbm)
        return TagReport(send_time_s, self._get_sender(tag), reception)


def assign_self_mode_addresses(site: Site) -> dict[str, int]:
    """Return each anchor's self-mode address by id.

    Anchors without a number take the unused numbers from 0 to 3 in order, and then 5.
    """
    address_by_id = {f"{address:x}": address for address in SELF_ADDRESSES}
    assigned = {
        id: address_by_id.get(normalize_anchor_id(id))
        if anchor.number is None
        else SELF_ADDRESSES[anchor.number]
        for id, anchor in site.anchors.items()
        if anchor.x is not None
    }
    unused = (address for address in SELF_ADDRESSES[:4] if address not in assigned.values())
    available_addresses = chain(unused, repeat(SELF_ADDRESSES[-1]))
    return {id: address or next(available_addresses) for id, address in assigned.items()}
