"""Detects a changed anchor from the RSSI between anchors, which needs no tag movement."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from statistics import fmean, median, pstdev

from blepos.core.method import DRIFT_ALARM_DB
from blepos.core.records import Report
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.sample.schema import LinkRssi

WINDOW_S = 600.0
_WINDOW_COUNT = 3  # a change must persist this long, unlike shadowing by a person
_MIN_READINGS = 5  # per link and window
_MAX_LINKS = 2500
_BASELINE_ADAPTATION_RATE = 0.02  # per window; absorbs changes such as moved furniture
_MIN_CHANGED_FRACTION = 0.6  # of an anchor's links; a door affects fewer
_MAX_OFFSET_STD_DB = 3.0  # across an anchor's links, for a change to count as a uniform offset

_Link = tuple[str, str]  # transmitter, receiver


class AnchorLinkMonitor:
    """Compares each link's windowed mean RSSI with a slowly adapting baseline."""

    def __init__(self, baseline_dbm: LinkRssi) -> None:
        self._baseline = {(a, b): dbm for a, row in baseline_dbm.items() for b, dbm in row.items()}
        self._totals = defaultdict[_Link, list[float]](lambda: [0.0, 0])
        self._window_start: float | None = None
        self._windows: list[tuple[float, dict[_Link, float]]] = []

    @property
    def baseline_dbm(self) -> LinkRssi:
        table: LinkRssi = {}
        for (transmitter, receiver), dbm in self._baseline.items():
            table.setdefault(transmitter, {})[receiver] = round(dbm, 1)
        return table

    def process_reports(self, reports: Iterable[Report]) -> list[AnchorChange]:
        """Accumulate `reports` and return any detected changes. A report's tag is the transmitting
        anchor.
        """
        changes = []
        for report in reports:
            if (
                self._window_start is None
                or not -WINDOW_S < report.arrival - self._window_start < WINDOW_S
            ):
                changes += self._close_window()
                self._window_start = report.arrival
            if (link := (report.tag, report.anchor)) in self._totals or len(
                self._totals
            ) < _MAX_LINKS:
                self._totals[link][0] += report.rssi_dbm[0]
                self._totals[link][1] += 1
        return changes

    def _close_window(self) -> list[AnchorChange]:
        means = {
            link: total / count
            for link, (total, count) in self._totals.items()
            if count >= _MIN_READINGS
        }
        self._totals.clear()
        self._windows = [*self._windows, (self._window_start or 0, means)][-_WINDOW_COUNT:]
        window_means = {
            link: [window[link] for _, window in self._windows]
            for link in means
            if sum(link in window for _, window in self._windows) == _WINDOW_COUNT
        }
        # Evaluate only stable links, or a partly observed change would be misclassified.
        current = {
            link: median(dbm)
            for link, dbm in window_means.items()
            if max(dbm) - min(dbm) < DRIFT_ALARM_DB
        }
        if len(current) < 0.8 * len(window_means):
            return []
        change = _classify_change(self._baseline, current, since=self._windows[0][0])
        for link, dbm in window_means.items():
            if link in self._baseline or len(self._baseline) < _MAX_LINKS:
                baseline = self._baseline.get(link, dbm[-1])
                has_changed = change and set(link) & set(change.anchors)
                self._baseline[link] = (
                    dbm[-1]
                    if has_changed
                    else baseline + _BASELINE_ADAPTATION_RATE * (dbm[-1] - baseline)
                )
        return [change] if change else []


def _classify_change(
    baseline: dict[_Link, float], current: dict[_Link, float], since: float
) -> AnchorChange | None:
    """Return the anchor change that explains the step from `baseline` to `current`, or None."""
    step_db = {link: current[link] - baseline[link] for link in current.keys() & baseline.keys()}
    changed_links = {link for link, db in step_db.items() if abs(db) >= DRIFT_ALARM_DB}
    suspects = []
    for anchor in sorted({receiver for _, receiver in changed_links}):
        incoming_links = [link for link in step_db if link[1] == anchor]
        if len(incoming_links) > 1 and len(
            changed_links.intersection(incoming_links)
        ) >= _MIN_CHANGED_FRACTION * len(incoming_links):
            suspects.append(anchor)
    if not suspects:
        return None
    for pair in combinations(sorted({anchor for link in changed_links for anchor in link}), 2):
        if set(pair) & set(suspects) and _is_swap(pair, baseline, current, changed_links):
            return AnchorChange("swapped", pair, since)
    if not (
        candidates := [
            suspect for suspect in suspects if all(suspect in link for link in changed_links)
        ]
    ):
        # Other links may have changed too, for example because of a door.
        candidates = suspects if len(suspects) == 1 else []
    if len(candidates) != 1:
        return AnchorChange("unclear", tuple(suspects), since)
    incoming_steps_db = [db for (_, receiver), db in step_db.items() if receiver == candidates[0]]
    if pstdev(incoming_steps_db) < _MAX_OFFSET_STD_DB:
        return AnchorChange("shifted", (candidates[0],), since, round(fmean(incoming_steps_db), 1))
    return AnchorChange("moved", (candidates[0],), since)


def _is_swap(
    pair: tuple[str, str],
    baseline: dict[_Link, float],
    current: dict[_Link, float],
    changed_links: set[_Link],
) -> bool:
    """Return whether each anchor of `pair` now has the other's baseline RSSI."""
    counterpart = {pair[0]: pair[1], pair[1]: pair[0]}
    errors = [
        (abs(dbm - baseline[swapped_link]), abs(dbm - baseline[link]))
        for link, dbm in current.items()
        if (swapped_link := (counterpart.get(link[0], link[0]), counterpart.get(link[1], link[1])))
        != link
        and swapped_link in baseline
        and link in baseline
    ]
    explains_all = all(set(link) & set(pair) for link in changed_links)
    return explains_all and 2 * sum(error_pair[0] for error_pair in errors) < sum(
        error_pair[1] for error_pair in errors
    )
