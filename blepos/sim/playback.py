"""Playback of a rig log at its recorded rate."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import structlog

from blepos.core.ids import is_address
from blepos.core.records import CLOCK_RESET_S, Report
from blepos.errors import InputError
from blepos.sim.source import ADVERTISING_INTERVAL_S, Reception, TruePosition, format_eui
from blepos.sim.trajectory import Trajectory
from blepos.storage.recordings import read_reports
from blepos.storage.tables.rows import SELF_MODE_TAG
from firmware_protocol.logger import LOG_ANCHORS, LOG_ANTENNAS, RANDOM_ADDRESS

MAX_GAP_S = 10.0  # a larger forward step is also a clock reset, or a corrupt timestamp


log = structlog.get_logger()


class LogPlayback:
    """A reception source whose time 0 is the log's first row. `tags` grows as tags appear."""

    def __init__(self, path: Path) -> None:
        self._path = path
        reports = read_reports(path, None, Counter())
        if not (first_row := list(islice(reports, LOG_ANCHORS))):
            raise InputError(f"{path}: no rows; give a log of the rig's logger")
        self._anchors = list(dict.fromkeys(report.anchor for report in first_row))
        try:
            self.anchors = [format_eui(anchor) for anchor in self._anchors]
        except ValueError as error:
            raise InputError(f"{path}: {error}; give a log of the rig's logger") from None
        self.tags = [first_row[0].tag]
        self.first_clock_ms = round(first_row[0].time * 1000)
        self._receptions = self._convert_reports(chain(first_row, reports))
        self._next_reception = next(self._receptions, None)

    def get_true_position(self, tag: str, time_s: float) -> TruePosition:
        raise InputError(f"{self._path}: a log holds no true positions; simulate a site for those")

    def get_trajectory(self, tag: str) -> Trajectory:
        raise InputError(f"{self._path}: a log's tags cannot be steered; simulate a site for that")

    def generate_receptions(
        self, until_s: float, address_filter: Collection[int] | None
    ) -> Iterable[Reception]:
        while self._next_reception and self._next_reception.time_s < until_s:
            yield self._next_reception
            self._next_reception = next(self._receptions, None)

    def _convert_reports(self, reports: Iterable[Report]) -> Iterator[Reception]:
        latest_s, start_s = 0.0, self.first_clock_ms / 1000
        for report in reports:
            if cause := self._find_playback_error(report):
                raise InputError(f"{self._path}: at {report.time:.3f} s, {cause}; give another log")
            time_s = report.time - start_s
            if not -CLOCK_RESET_S <= time_s - latest_s <= MAX_GAP_S:
                time_s = latest_s + ADVERTISING_INTERVAL_S[1]
                start_s = report.time - time_s
            latest_s = max(latest_s, time_s)
            if report.tag not in self.tags:
                self.tags.append(report.tag)
            anchor, address = self._anchors.index(report.anchor), int(report.tag, 16)
            rssi_values = [round(rssi) for rssi in report.rssi_dbm]
            yield Reception(time_s, anchor, RANDOM_ADDRESS | address, report.channels, rssi_values)
        log.info("the log has ended; the anchors stay on", path=str(self._path))

    def _find_playback_error(self, report: Report) -> str | None:
        """Return the reason why `report` cannot be played, or None."""
        if report.tag == SELF_MODE_TAG:
            return "a row of self mode, which lacks its sender's EUI"
        if report.anchor not in self._anchors:
            return f"the anchor {report.anchor} is not in the first row"
        if len(report.rssi_dbm) != LOG_ANTENNAS or not is_address(report.tag):
            return "a row that is not of a rig log"
        return "a level of 0 dBm or more" if max(report.rssi_dbm) >= 0 else None
